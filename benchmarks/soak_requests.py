"""The requests that soak.py sends. The good ones suit any chat model with a context of 1,024 tokens or more."""

import copy
import json
import random
from dataclasses import dataclass
from typing import Any

WORDS = ("the", "river", "runs", "north", "past", "seven", "old", "mills", "naïve", "日本語", "🙂", "\n", '"', "42")
LIMIT_FIELDS = ("max_tokens", "max_output_tokens")
WRONG_VALUES: tuple[Any, ...] = (
    None,
    True,
    -1,
    9999999,
    2**63,
    1e308,
    "",
    "x" * 300,
    "\0\n",
    [],
    [None],
    [[]],
    {},
    {"type": None},
)
SCHEMA = {
    "type": "object",
    "properties": {"city": {"enum": ["Oslo", "Lima"]}},
    "required": ["city"],
    "additionalProperties": False,
}
FUNCTION = {"name": "weather", "description": "The weather in a city", "parameters": SCHEMA}
TOOLS = [{"type": "function", "function": FUNCTION}]


@dataclass
class Call:
    path: str
    body: Any = None  # None makes it a GET
    expect: str = ""  # in the reply, if it is not streamed
    stream_end: str = ""  # in the last event; empty if the route has no stream
    needs_flags: bool = False  # a server may be started without it


def text(rng: random.Random) -> str:
    """Half begin alike, for the prefix cache."""
    opening = "Answer in a few words, and be plain about it. " * 8 if rng.random() < 0.5 else ""
    return opening + " ".join(rng.choices(WORDS, k=rng.randint(3, 30)))


def good_calls(rng: random.Random, model: str) -> dict[str, Call]:
    prompt, tokens = text(rng), rng.randint(4, 24)
    messages = [{"role": "user", "content": prompt}]
    base = {"model": model, "max_tokens": tokens, "temperature": rng.choice([0.7, 1.0])}

    def completion(**fields: Any) -> Call:
        return Call("/v1/completions", base | {"prompt": prompt} | fields, '"finish_reason":"', "[DONE]")

    def chat(needs_flags: bool = False, **fields: Any) -> Call:
        body = base | {"messages": messages} | fields
        return Call("/v1/chat/completions", body, '"finish_reason":"', "[DONE]", needs_flags)

    schema = {"type": "object", "properties": {f"key{rng.randrange(50)}": {"type": "boolean"}}}
    anthropic = {"model": model, "messages": messages}
    return {
        "greedy": completion(temperature=0),
        "sampled": completion(top_k=40, top_p=0.9, min_p=0.01, seed=rng.randrange(1000), n=rng.randint(1, 3)),
        "several prompts": completion(prompt=[[100, 101], [102]], return_token_ids=True),
        "penalties": completion(repetition_penalty=1.2, presence_penalty=0.5, frequency_penalty=0.5),
        "token rules": completion(logit_bias={"100": 5}, allowed_token_ids=[100, 101, 102], min_tokens=2),
        "stops": completion(stop=["e", "river"], stop_token_ids=[100], bad_words=["north"]),
        "echo": completion(echo=True, logprobs=2, truncate_prompt_tokens=16),
        "regex": completion(structured_outputs={"regex": f"[a-z]{{1,{rng.randint(2, 9)}}}"}),
        "choice": completion(guided_choice=["yes", "no"]),
        "grammar": completion(structured_outputs={"grammar": 'root ::= "a" root | "b"'}),
        "chat": chat(cache_salt=f"tenant{rng.randrange(4)}"),
        "chat logprobs": chat(logprobs=True, top_logprobs=3, n=2),
        "json object": chat(response_format={"type": "json_object"}),
        "json schema": chat(response_format={"type": "json_schema", "json_schema": {"name": "s", "schema": schema}}),
        "tools": chat(True, tools=TOOLS, tool_choice="auto"),
        "forced tool": chat(True, tools=TOOLS, tool_choice="required"),
        "thinking budget": chat(True, thinking_token_budget=2),
        "responses": Call(
            "/v1/responses", {"model": model, "input": prompt, "max_output_tokens": 16}, '"output"', '"response"'
        ),
        "messages": Call("/v1/messages", anthropic | {"max_tokens": tokens}, '"stop_reason"', "message_stop"),
        "count tokens": Call("/v1/messages/count_tokens", anthropic, '"input_tokens"'),
        "invocations": Call("/invocations", base | {"messages": messages}, '"finish_reason":"', "[DONE]"),
        "tokenize": Call("/tokenize", {"prompt": prompt, "return_token_strs": True}, '"tokens"'),
        "tokenize chat": Call("/tokenize", {"messages": messages}, '"tokens"'),
        "detokenize": Call("/detokenize", {"tokens": [100, 101, 102]}, '"prompt"'),
        "reset cache": Call("/reset_prefix_cache", {}, '"success"', needs_flags=True),
        "models": Call("/v1/models", expect='"data"'),
        "metrics": Call("/metrics", expect="vllm:"),
        "probe": Call(rng.choice(["/health", "/ping", "/version", "/load"])),
    }


def damaged(rng: random.Random, body: dict[str, Any]) -> bytes:
    """Cut short, or with one wrong value anywhere in it. It may still be valid, and then keeps its limit on tokens."""
    if not body or rng.random() < 0.2:
        whole = json.dumps(body).encode()
        return whole[: rng.randrange(len(whole))]
    body = copy.deepcopy(body)
    parent: Any = body
    key: Any = rng.choice([name for name in body if name not in LIMIT_FIELDS])
    while isinstance(child := parent[key], dict | list) and child and rng.random() < 0.7:
        parent, key = child, rng.choice(list(child) if isinstance(child, dict) else range(len(child)))
    parent[key] = rng.choice(WRONG_VALUES)
    return json.dumps(body).encode()


def post(path: str, body: bytes, length: int | None = None) -> bytes:
    head = f"POST {path} HTTP/1.1\r\nContent-Type: application/json\r\nContent-Length: {length or len(body)}\r\n\r\n"
    return head.encode() + body


NOT_HTTP = (
    b"\x16\x03\x01\x02\x00\r\n\r\n",
    b"GET /health HTTP/9.9\r\n\r\n",
    b"POST /v1/completions HTTP/1.1\r\nContent-Length: -1\r\n\r\n",
    b"POST /v1/completions HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\nzz\r\n",
)


def oversized(model_len: int) -> list[tuple[bytes, int, float]]:
    """Each with the status that it must get, and how often to send it."""
    path = "/v1/completions"
    return [
        (post(path, b"", 1 << 30), 413, 10),
        (post(path, bytes(33 << 20)), 413, 0.2),
        (post(path, b'{"prompt": "' + b"x" * (8 << 20)), 400, 0.2),
        (b"GET /health HTTP/1.1\r\nX: " + b"x" * 100_000 + b"\r\n\r\n", 431, 10),
        (post(path, b'{"prompt": ' + b"[" * 100_000), 400, 10),
        (post(path, json.dumps({f"key{i}": i for i in range(20_000)}).encode()), 400, 2),
        (post(path, json.dumps({"prompt": [100] * (model_len + 1)}).encode()), 400, 5),
        (post(path, json.dumps({"prompt": "a b " * model_len}).encode()), 400, 2),
        (post(path, b'{"prompt": "a", "n": 1000000}'), 400, 5),
    ]
