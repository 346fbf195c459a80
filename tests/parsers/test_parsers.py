"""The parsers against what real chat templates write, and their constraints against xgrammar."""

import json
import random
import subprocess

import jsonschema
import pytest
from jinja2.sandbox import ImmutableSandboxedEnvironment
from support.build import program
from support.templates import real_templates

PARSERS = ["hermes", "llama3_json", "mistral", "qwen3_coder", "pythonic", "granite"]


def parse(parser, tools, outputs, **options):
    """The constraint, and a result for each output."""
    line = json.dumps({"tool_parser": parser, "tools": tools, "outputs": outputs, **options})
    reply = json.loads(subprocess.check_output([program("parser_probe")], input=line.encode()))
    for result in reply["results"]:
        result["calls"] = [(name, json.loads(arguments)) for name, arguments in result["calls"]]
    return reply["constraint"], reply["results"]


def tool(name, properties, **more):
    parameters = {"type": "object", "properties": properties, "required": list(properties)[:2]}
    return {"type": "function", "function": {"name": name, "description": name, "parameters": parameters, **more}}


PROPERTIES = {
    "zip": {"type": "string"},
    "days": {"type": "integer"},
    "note": {"type": "string"},
    "hours": {"type": "array", "items": {"type": "number"}},
    "area": {"type": "object"},
    "live": {"type": "boolean"},
}
TOOLS = [tool("weather", {key: {**value, "description": key} for key, value in PROPERTIES.items()}), tool("clock", {})]
ARGUMENTS = {
    "zip": "00501",
    "days": -2,
    "note": ' a < b & "c" }]\n\té 天気 🌦\n',
    "hours": [1.0, 2.5e-7],
    "area": {"z": None, "in": {"a": True}},
    "live": False,
}
CALLS = [("weather", ARGUMENTS), ("clock", {})]

# The template, its parser, the token that ends its turn, and how many calls it takes.
TEMPLATES = [
    ("NousResearch-Hermes-3-Llama-3.1-8B-tool_use", "hermes", "<|im_end|>", 2),
    ("Qwen-Qwen2.5-7B-Instruct", "hermes", "<|im_end|>", 2),
    ("Qwen-Qwen3-0.6B", "qwen3_json", "<|im_end|>", 2),
    ("ibm-granite-granite-4.0", "granite4", "<|end_of_text|>", 2),
    ("meta-llama-Llama-3.1-8B-Instruct", "llama3_json", "<|eot_id|>", 1),
    ("meta-llama-Llama-3.2-3B-Instruct", "llama3_json", "<|eot_id|>", 1),
    ("mistralai-Mistral-Nemo-Instruct-2407", "mistral", "</s>", 2),
    ("Mistral-Small-3.2-24B-Instruct-2506", "mistral", "</s>", 2),
    ("mistralai-Ministral-3-14B-Reasoning-2512", "mistral", "</s>", 2),
    ("Qwen3-Coder", "qwen3_coder", "<|im_end|>", 2),
    ("Qwen3.5-4B", "qwen3_xml", "<|im_end|>", 2),
    ("NVIDIA-Nemotron-3-Nano-30B-A3B-BF16", "qwen3_coder", "<|im_end|>", 2),
    ("LFM2.5-8B-A1B", "pythonic", "<|tool_call_end|>", 2),
]


def render(name, answer=None, **variables):
    environment = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.do"])
    environment.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False, **options})
    source = real_templates("llama-cpp-python")[name]
    for mark in ("generation", "endgeneration"):
        source = source.replace(f"{{%- {mark} -%}}", "")
    return environment.from_string(source).render(
        messages=[{"role": "user", "content": "What does <think> mean?"}, *([answer] if answer else [])],
        tools=TOOLS,
        add_generation_prompt=answer is None,
        bos_token="<s>",
        eos_token="</s>",
        strftime_now=lambda _: "2026-01-01",
        **variables,
    )


def model_text(name, end, calls, reasoning=None, **variables):
    """The prompt, and what the template has the model write after it."""
    listed = [
        {"id": f"call0000{i}", "type": "function", "function": {"name": name, "arguments": arguments}}
        for i, (name, arguments) in enumerate(calls)
    ]
    answer = {"role": "assistant", "content": "", "tool_calls": listed}
    if reasoning:
        answer["reasoning_content"] = reasoning
    prompt, whole = render(name, **variables), render(name, answer, **variables)
    assert whole.startswith(prompt)
    return prompt, whole[len(prompt) :].split(end)[0].removeprefix("<|tool_call_start|>")


@pytest.mark.parametrize(("name", "parser", "end", "count"), TEMPLATES)
def test_p1_p3_calls_written_by_a_template_are_recovered(name, parser, end, count):
    prompt, text = model_text(name, end, CALLS[:count], enable_thinking=False)
    _, (result,) = parse(parser, TOOLS, [text], prompt=prompt, reasoning_parser="qwen3")
    assert result == {"reasoning": "", "content": "", "calls": CALLS[:count]}


@pytest.mark.parametrize("reasoning_parser", ["qwen3", "deepseek_r1"])
@pytest.mark.parametrize(
    ("name", "parser"),
    [
        ("Qwen-Qwen3-0.6B", "hermes"),
        ("Qwen3.5-4B", "qwen3_coder"),
        ("NVIDIA-Nemotron-3-Nano-30B-A3B-BF16", "qwen3_coder"),
    ],
)
def test_p4_reasoning_written_by_a_template_is_recovered(name, parser, reasoning_parser):
    prompt, text = model_text(name, "<|im_end|>", CALLS, "I need a < b.", enable_thinking=True)
    _, (result,) = parse(parser, TOOLS, [text], prompt=prompt, reasoning_parser=reasoning_parser)
    assert (result["reasoning"].strip(), result["content"], result["calls"]) == ("I need a < b.", "", CALLS)


def test_python_literals_equal_pythons():
    generator = random.Random(1)

    def text():
        return "".join(generator.choices("a'\"\\\n\0é\x7f\u200d🙂\U000e0001=,)", k=generator.randrange(5)))

    def value(depth):
        items = [value(depth + 1) for _ in range(generator.randrange(3))] if depth < 3 else []
        number = generator.uniform(-1, 1) * 10 ** generator.randrange(-30, 30)
        return generator.choice([None, True, text(), number, int(number), items, tuple(items), {text(): items}])

    values = [value(0) for _ in range(300)]
    _, results = parse("pythonic", TOOLS, [f"[f(a={value!r})]" for value in values])
    assert [result["calls"] for result in results] == [[("f", {"a": json.loads(json.dumps(v))})] for v in values]


STRICT = [
    tool(
        "weather",
        {
            "unit": {"type": "string", "enum": ["C", "F"]},
            "days": {"type": "integer", "minimum": 1, "maximum": 9},
            "zip": {"type": "string", "pattern": "^[0-9]{5}$"},
            "note": {"type": "string"},
            "live": {"anyOf": [{"type": "boolean"}, {"type": "null"}]},
            "hours": {"type": "array", "items": {"type": "integer"}, "maxItems": 2},
        },
        strict=True,
    ),
    {"type": "function", "function": {"name": "clock", "strict": True}},
]
VOCABULARY = [chr(code) for code in range(32, 127)] + ["\n", "\t", "</parameter>", "<eos>"]
STOP = len(VOCABULARY) - 1


class Constraint:
    def __init__(self, parser, tools, **options):
        import xgrammar

        self.xgrammar = xgrammar
        self.read = lambda outputs: parse(parser, tools, outputs, **options)
        info = xgrammar.TokenizerInfo(VOCABULARY, stop_token_ids=[STOP])
        self.grammar = xgrammar.GrammarCompiler(info, max_threads=1).compile_structural_tag(self.read([])[0])

    def accepts(self, text):
        matcher = self.xgrammar.GrammarMatcher(self.grammar)
        return matcher.accept_string(text) and matcher.accept_token(STOP)

    def sample(self, generator):
        """What a model that picks any allowed token writes. It favours those that end something."""
        matcher = self.xgrammar.GrammarMatcher(self.grammar)
        mask, text = self.xgrammar.allocate_token_bitmask(1, len(VOCABULARY)), ""
        while True:
            matcher.fill_next_token_bitmask(mask)
            words = mask[0].tolist()
            allowed = [token for token in range(len(VOCABULARY)) if words[token // 32] >> token % 32 & 1]
            weights = [20 if VOCABULARY[token] in ('"', "}", "]", ",", ">", "</parameter>") else 1 for token in allowed]
            (token,) = generator.choices(allowed, weights)
            assert matcher.accept_token(token)
            if token == STOP:
                return text
            text += VOCABULARY[token]


@pytest.mark.parametrize("parser", PARSERS)
@pytest.mark.parametrize(("choice", "parallel"), [("required", True), ("required", False), ("weather", True)])
def test_p2_whatever_a_forced_call_may_be_is_read_and_fits_its_schema(parser, choice, parallel):
    constraint = Constraint(parser, STRICT, tool_choice=choice, parallel_tool_calls=parallel)
    generator = random.Random(1)
    outputs = [constraint.sample(generator) for _ in range(25)]
    # Read with parallel calls on, so that it is the constraint that keeps them to one.
    _, results = parse(parser, STRICT, outputs, tool_choice="required")
    for output, result in zip(outputs, results, strict=True):
        assert result["content"] == "", output
        for name, arguments in result["calls"]:
            schema = STRICT[0]["function"]["parameters"] if name == "weather" else {"const": {}}
            assert jsonschema.Draft202012Validator(schema).is_valid(arguments), output
    several = choice == "required" and parallel
    assert {min(len(result["calls"]), 2) for result in results} == ({1, 2} if several else {1})
    names = {name for result in results for name, _ in result["calls"]}
    assert names == ({"weather", "clock"} if choice == "required" else {"weather"})


@pytest.mark.parametrize("parser", PARSERS)
def test_whatever_a_forced_call_without_a_strict_schema_may_be_is_read(parser):
    constraint = Constraint(parser, [tool("f", {"a": {"type": "integer"}})], tool_choice="f")
    generator = random.Random(2)
    for result in constraint.read([constraint.sample(generator) for _ in range(25)])[1]:
        ((name, arguments),) = result["calls"]
        assert (name, type(arguments), result["content"]) == ("f", dict, "")


# These templates write an id, which a model does not, or Python's notation, for which a constraint has JSON.
OWN_FORMAT = [row for row in TEMPLATES if not any(part in row[0] for part in ("Nemo-", "Small-3.2", "LFM"))]


@pytest.mark.parametrize(("name", "parser", "end", "count"), OWN_FORMAT)
def test_a_constraint_admits_the_models_own_format(name, parser, end, count):
    calls = [("weather", {"unit": "C", "days": 2, "note": "a\nb", "hours": [1, 2]}), ("clock", {})][:count]
    _, text = model_text(name, end, calls, enable_thinking=False)
    text = text.strip()
    for tools in (STRICT, [tool("weather", STRICT[0]["function"]["parameters"]["properties"]), tool("clock", {})]):
        forced = Constraint(parser, tools, tool_choice="required", reasoning_parser="qwen3")
        assert forced.accepts(text) and forced.accepts("\n\n" + text)
        assert not forced.accepts("") and not forced.accepts("No.")
        assert not forced.accepts(text.replace("weather", "other"))


@pytest.mark.parametrize("parser", PARSERS)
def test_with_auto_a_strict_tool_leaves_plain_answers_free(parser):
    free = Constraint(parser, STRICT)
    one = Constraint(parser, STRICT, parallel_tool_calls=False)
    call = Constraint(parser, STRICT, tool_choice="weather").sample(random.Random(3))
    for constraint in (free, one):
        assert constraint.accepts("It is [1] or {2} < 3.") and constraint.accepts(call)
        assert not constraint.accepts(call.replace("days", "weeks"))
    assert not one.accepts(call + call)


@pytest.mark.parametrize("parser", [parser for parser in PARSERS if parser != "pythonic"])
def test_with_parallel_calls_off_the_output_ends_after_one(parser):
    call = Constraint(parser, TOOLS, tool_choice="clock").sample(random.Random(4))
    constraint = Constraint(parser, TOOLS, parallel_tool_calls=False)
    assert constraint.accepts("Hello") and constraint.accepts(call) and not constraint.accepts(call + call)
