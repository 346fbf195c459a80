"""200 JSON schemas from a seed: realistic ones, one for each awkward keyword, random ones, and broken ones."""

import copy
import random
from typing import Any

Schema = dict[str, Any]

STRING: Schema = {"type": "string"}
INTEGER: Schema = {"type": "integer"}
NUMBER: Schema = {"type": "number"}
BOOLEAN: Schema = {"type": "boolean"}
NULL: Schema = {"type": "null"}
NAMES = ["id", "name", "title", "status", "price", "count", "tags", "owner", "city", "score", "notes", "größe", "a b"]
WORDS = ["red", "green", "open", "closed", "low", "high", "naïve", 'say "hi"', "tab\there", "日本"]
FORMATS = ["date", "time", "date-time", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri", "json-pointer"]
PATTERNS = [r"^[A-Z]{2}-\d{4}$", r"^#[0-9a-f]{6}$", r"^(yes|no|maybe)$", r"^\w{1,8}(\.\w{1,8})?$", r"^v\d\.\d{1,2}$"]


def record(required: list[str] | None = None, **properties: Schema) -> Schema:
    required = list(properties) if required is None else required
    return {"type": "object", "properties": properties, "required": required}


def array(items: Schema, **keywords: Any) -> Schema:
    return {"type": "array", "items": items} | keywords


def ref(name: str) -> Schema:
    return {"$ref": f"#/$defs/{name}"}


def between(low: float, high: float, kind: str = "integer") -> Schema:
    return {"type": kind, "minimum": low, "maximum": high}


def formatted(name: str) -> Schema:
    return STRING | {"format": name}


ADDRESS = record(["city"], street=STRING, city=STRING, zip=STRING | {"pattern": r"^\d{5}(-\d{4})?$"})
CAT = record(kind={"const": "cat"}, lives=between(0, 9))
DOG = record(kind={"const": "dog"}, good=BOOLEAN)

REALISTIC: dict[str, Schema] = {
    "person": record(name=STRING | {"minLength": 1}, age=between(0, 130), email=formatted("email")),
    "weather call": record(["city"], city=STRING, unit=STRING | {"enum": ["celsius", "fahrenheit"]}),
    "sentiment": record(label={"enum": ["positive", "negative", "neutral"]}, confidence=between(0, 1, "number")),
    "customer": record(id=formatted("uuid"), home=ref("address"), work={"anyOf": [ref("address"), NULL]})
    | {"$defs": {"address": ADDRESS}},
    "invoice": record(
        date=formatted("date"),
        lines=array(record(item=STRING, price=NUMBER | {"minimum": 0, "multipleOf": 0.01}), minItems=1, maxItems=3),
    ),
    "steps": record(steps=array(record(explanation=STRING, output=STRING)), answer=STRING)
    | {"additionalProperties": False},
    "tree": record(["value"], value=INTEGER, children=array({"$ref": "#"}, maxItems=2)),
    "linked list": ref("node") | {"$defs": {"node": record(value=NUMBER, next={"anyOf": [ref("node"), NULL]})}},
    "expression": ref("term")
    | {"$defs": {"term": {"anyOf": [INTEGER, record(op={"enum": ["+", "*"]}, left=ref("term"), right=INTEGER)]}}},
    "pet": record(pet={"oneOf": [ref("cat"), ref("dog")], "discriminator": {"propertyName": "kind"}})
    | {"$defs": {"cat": CAT, "dog": DOG}},
    "point": record(type={"const": "Point"}, at={"type": "array", "prefixItems": [NUMBER, NUMBER], "minItems": 2}),
    "scores": {"type": "object", "additionalProperties": between(0, 100)},
    "event": record(start=formatted("date-time"), length=formatted("duration"), note={"type": ["string", "null"]}),
    "link": record(url=formatted("uri") | {"minLength": 1, "maxLength": 2083}),
    "summary": record(title=STRING | {"maxLength": 60}, body=STRING | {"minLength": 10, "maxLength": 2000}),
    "draft 7": record(a={"$ref": "#/definitions/a~1b"}) | {"definitions": {"a/b": BOOLEAN}},
}

# xgrammar compiles these, but by itself does not enforce most of them.
AWKWARD: dict[str, Schema] = {
    "anything": {},
    "any object": {"type": "object"},
    "inheritance": {"allOf": [ref("base"), record(extra=BOOLEAN)], "$defs": {"base": record(id=INTEGER)}},
    "allOf bounds": {"allOf": [INTEGER, {"minimum": 10}, {"maximum": 12}]},
    "allOf enums": {"allOf": [{"enum": [1, 2, 3, "x"]}, {"enum": [3, "x", 4]}, STRING]},
    "beside $ref": ref("n") | {"maximum": 5, "$defs": {"n": INTEGER | {"minimum": 3}}},
    "beside anyOf": record([], a=INTEGER, b=INTEGER) | {"anyOf": [{"required": ["a"]}, {"required": ["b"]}]},
    "beside enum": STRING | {"enum": ["a", "bb", "ccc", 4, None], "minLength": 2, "pattern": "^b"},
    "oneOf required": record([], a=INTEGER, b=INTEGER) | {"oneOf": [{"required": ["a"]}, {"required": ["b"]}]},
    "oneOf ranges": {"oneOf": [between(0, 10), between(5, 15)]},
    "oneOf shapes": {"oneOf": [record(radius=NUMBER), record(width=NUMBER, height=NUMBER)]},
    "not type": {"type": ["string", "null", "boolean"], "not": STRING},
    "not enum": STRING | {"not": {"enum": ["", "a", "no"]}},
    "not const": between(-1, 1) | {"not": {"const": 0}},
    "if": record(country={"enum": ["US", "FR"]}, code=INTEGER)
    | {
        "if": {"properties": {"country": {"const": "US"}}},
        "then": {"properties": {"code": between(1, 9)}},
        "else": {"properties": {"code": between(100, 109)}},
    },
    "dependentRequired": record([], card=INTEGER, zip=INTEGER) | {"dependentRequired": {"card": ["zip"]}},
    "dependentSchemas": record([], a=BOOLEAN, b=INTEGER) | {"dependentSchemas": {"a": record(b=between(1, 2))}},
    "undeclared required": record(["a", "b"], a=BOOLEAN),
    "multipleOf from": INTEGER | {"minimum": 1, "multipleOf": 7},
    "multipleOf large": between(0, 10**6) | {"multipleOf": 3600},
    "multipleOf fraction": between(-2, 2, "number") | {"multipleOf": 0.25},
    "narrow range": NUMBER | {"exclusiveMinimum": 1e-8, "exclusiveMaximum": 1e-7},
    "unique enum": array({"enum": WORDS[:5]}, uniqueItems=True, minItems=2),
    "unique integers": array(between(1, 49), uniqueItems=True, minItems=6, maxItems=6),
    "unique strings": array(STRING, uniqueItems=True),
    "contains": array(between(0, 3), contains={"const": 3}, maxContains=2, maxItems=5),
    "pattern and length": STRING | {"pattern": "^[a-z]+(-[a-z]+)*$", "minLength": 5, "maxLength": 12},
    "pattern with quotes": STRING | {"pattern": r'^"[^a-z]{2}\\.\té$'},
    "lookahead": STRING | {"pattern": r"^(?=.*\d)[a-z\d]{8}$"},
    "long counted class": STRING | {"pattern": r'^[^"/é]{10,300}$'},
    "short string": STRING | {"minLength": 2, "maxLength": 3},
    "patternProperties": record(x_id=between(0, 5))
    | {"patternProperties": {"^x_[a-z]{1,2}$": INTEGER, "^y_[a-z]$": BOOLEAN}, "additionalProperties": False},
    "propertyNames": {"type": "object", "propertyNames": {"enum": ["a", "b"]}, "additionalProperties": BOOLEAN},
    "property counts": record([], a=NULL, b=NULL, c=NULL, d=NULL) | {"minProperties": 2, "maxProperties": 3},
    "extra properties": record(a=BOOLEAN) | {"additionalProperties": INTEGER},
    "unevaluated": {"allOf": [record(a=BOOLEAN)], "properties": {"b": NULL}, "unevaluatedProperties": False},
}

BROKEN: dict[str, Schema] = {
    "unknown type": {"type": "text"},
    "nested unknown type": record(a=array({"type": "float"})),
    "bare string": {"type": "object", "properties": {"name": "string"}},
    "broken pattern": STRING | {"pattern": "(["},
    "back reference": STRING | {"pattern": r"^(a)\1$"},
    "$ref to itself": {"$ref": "#"},
    "$ref loop": ref("a") | {"$defs": {"a": ref("b"), "b": ref("a")}},
    "$ref to nothing": record(a=ref("missing")),
    "empty enum": {"enum": []},
    "empty range": between(5, 1),
    "empty length": STRING | {"minLength": 5, "maxLength": 2},
    "empty count": array(INTEGER, minItems=3, maxItems=2),
    "required true": record(a=INTEGER) | {"required": True},
    "properties list": {"type": "object", "properties": [STRING]},
    "items list": {"type": "array", "items": [STRING, INTEGER]},
    "bound as text": INTEGER | {"minimum": "1"},
}


def random_leaf(rng: random.Random) -> Schema:
    low = rng.randint(-1000, 1000)
    return rng.choice(
        [
            STRING,
            INTEGER,
            NUMBER,
            BOOLEAN,
            {"type": [rng.choice(["string", "integer", "boolean"]), "null"]},
            {"enum": rng.sample(WORDS, rng.randint(1, 5))},
            {"const": rng.choice([*WORDS, 3, 2.5, [1, "a"], {"k": None}])},
            formatted(rng.choice(FORMATS)),
            STRING | {"pattern": rng.choice(PATTERNS)},
            STRING | {"minLength": rng.randint(0, 4), "maxLength": rng.choice([4, 10, 40, 255])},
            between(low, low + rng.randint(0, 5000)),
            between(low / 10, (low + rng.randint(1, 500)) / 10, "number"),
            INTEGER | {rng.choice(["minimum", "exclusiveMaximum"]): low, "multipleOf": rng.choice([1, 2, 5, 12])},
        ]
    )


def random_record(rng: random.Random, depth: int, definitions: Schema) -> Schema:
    names = rng.sample(NAMES, rng.randint(1, 4))
    properties = {name: random_schema(rng, depth - 1, definitions) for name in names}
    closed = rng.choice([{}, {"additionalProperties": False}])
    return record([name for name in names if rng.random() < 0.7], **properties) | closed


def random_schema(rng: random.Random, depth: int, definitions: Schema) -> Schema:
    kind = rng.choice(["leaf"] * 5 + ["record", "array", "anyOf", "oneOf", "allOf", "$ref"]) if depth > 0 else "leaf"
    if kind == "leaf":
        return random_leaf(rng)
    if kind == "record":
        return random_record(rng, depth, definitions)
    inner = random_schema(rng, depth - 1, definitions)
    if kind == "array":
        return array(inner, **rng.choice([{}, {"minItems": 1}, {"maxItems": 3}, {"minItems": 2, "maxItems": 4}]))
    if kind == "anyOf":
        return {"anyOf": [inner, random_leaf(rng)]}
    if kind == "oneOf":
        return {"oneOf": [record(kind={"const": "a"}, a=inner), record(kind={"const": "b"}, b=random_leaf(rng))]}
    if kind == "allOf":
        return {"allOf": [record(first=inner), record(second=random_leaf(rng))]}
    name = f"d{len(definitions)}"
    definitions[name] = inner
    return ref(name)


def schemas(seed: int = 0, count: int = 200) -> dict[str, Schema]:
    rng = random.Random(seed)
    found = REALISTIC | AWKWARD | BROKEN
    for index in range(count - len(found)):
        definitions: Schema = {}
        schema = random_record(rng, 3, definitions)
        found[f"random {index}"] = schema | ({"$defs": definitions} if definitions else {})
    return copy.deepcopy(found)
