"""Each bad request gets its error, and the next one is served."""

import json

import openai
import pytest

CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"
GOOD = {CHAT: {"messages": [{"role": "user", "content": "Hi"}]}, COMPLETIONS: {"prompt": "Hi"}}
TOOLS = [{"type": "function", "function": {"name": "look"}}]


def refusal(server, path, body, status=400, headers=None):
    got, reply = server.request(path, body, headers)
    error = json.loads(reply)["error"]
    assert (got, error["code"]) == (status, status)
    assert list(error) == ["message", "type", "param", "code"]
    server.assert_serves()
    return error


# In each case the first field is the one at fault.
OUT_OF_RANGE = [
    *({"temperature": value} for value in (-0.1, 2.1, 1e300)),
    *({"top_p": value} for value in (0, 1.1)),
    *({"min_p": value} for value in (-0.1, 1.1)),
    *({"n": value} for value in (0, 16385)),
    *({"max_tokens": value} for value in (0, -1, 32769)),
    *({"stop": value} for value in ("", ["a", ""], list("abcde"))),
    *({"stop_token_ids": value} for value in ([9999999], [-1], [5] * 129)),
    *({name: value} for name in ("presence_penalty", "frequency_penalty") for value in (-2.1, 2.1)),
    *({"logit_bias": {key: 1}} for key in ("-1", "9999999")),
    *({"allowed_token_ids": value} for value in ([], [9999999], list(range(1025)))),
    *({"bad_words": value} for value in ([""], [" "], ["a"] * 129, ["a b " * 3000])),
    *({"min_tokens": value, "max_tokens": 4} for value in (-1, 5)),
    *({"cache_salt": value} for value in ("", "a" * 1025)),
    *({"truncate_prompt_tokens": value} for value in (-2, 0, 32769)),
    *({"prompt_logprobs": value} for value in (-2, -1, 21)),
    *({"thinking_token_budget": value} for value in (-2, 5)),
    {"prompt_logprobs": 1, "stream": True},
    {"logprob_token_ids": [5]},
    {"repetition_penalty": 0},
    {"repetition_detection": {"max_pattern_size": 2}},
    {"repetition_detection": {"max_pattern_size": 2, "min_pattern_size": 3, "min_count": 2}},
    {"stream_interval": 0},
    {"structured_outputs": {}},
    {"structured_outputs": {"regex": "a", "choice": ["a"]}},
    {"guided_regex": "a", "response_format": {"type": "json_object"}},
    {"top_k": -2},
    {"allowed_token_ids": [500], "guided_choice": ["x"]},
    {"n": 2, "temperature": 0},
    {"stream_options": {"include_usage": True}, "stream": False},
]
WRONG_TYPE = [
    *({"max_tokens": value} for value in ("many", 1.5, 2**31, 1e30, True)),
    *({"stop": value} for value in (5, [5], {})),
    *({"stop_token_ids": value} for value in (5, ["a"])),
    *({"logit_bias": value} for value in ([5], {"word": 1}, {"5": "much"}, {"5.5": 1})),
    *({"response_format": value} for value in ("json", {}, {"type": "xml"}, {"type": "json_schema"})),
    {"guided_json": 5},
    {"guided_choice": "a"},
    {"bad_words": "a"},
    {"truncation_side": "middle"},
    {"priority": 2**31},
    *({"temperature": value} for value in ("hot", "", "1 1", "1e999", "[1]")),
    {"stream": 2},
    {"seed": 2**63},
    {"stream": "maybe"},
    {"stream_options": True},
    {"model": 5},
    {"request_id": "x" * 257},
]
# A value that would change the result, and a neutral one.
NOT_BUILT = {
    "use_beam_search": (True, False),
    "best_of": (2, 1),
    "suffix": ("end", ""),
    "prompt_embeds": ("AAAA", None),
    "vllm_xargs": ({"a": 1}, {}),
    "kv_transfer_params": ({"a": 1}, {}),
}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", GOOD)
def test_h1_bad_fields(server, path, stream):
    not_built = [{name: value} for name, (value, _) in NOT_BUILT.items()]
    for kind, cases in [("BadRequestError", OUT_OF_RANGE + not_built), ("Bad Request", WRONG_TYPE)]:
        for fields in cases:
            error = refusal(server, path, GOOD[path] | {"stream": stream} | fields)
            name = next(iter(fields))
            assert (error["type"], error["param"]) == (kind, name), fields
            assert name in error["message"]


@pytest.mark.parametrize("path", GOOD)
def test_neutral_values_pass(server, path):
    neutral = {name: value for name, (_, value) in NOT_BUILT.items()}
    neutral |= {"logit_bias": {}, "bad_words": [], "response_format": {"type": "text"}, "thinking_token_budget": -1}
    neutral |= {"repetition_detection": {}, "logprob_token_ids": [], "tool_choice": "auto", "length_penalty": 2}
    assert server.request(path, GOOD[path] | neutral | {"max_tokens": 1, "tools": [], "user": "me"})[0] == 200


@pytest.mark.parametrize(
    "prompt", [None, 5, "", [], [[]], [-1], [9999999], [2**32 + 5], [5, "a"], ["a", ""], ["a"] * 1025]
)
def test_h1_bad_prompts(server, prompt):
    assert refusal(server, COMPLETIONS, {"prompt": prompt})["param"] == "prompt"
    server.wait_until_idle()


@pytest.mark.parametrize(
    ("path", "fields", "named"),
    [
        (COMPLETIONS, {"logprobs": 21}, "logprobs"),
        (COMPLETIONS, {"logprobs": -1}, "logprobs"),
        (COMPLETIONS, {"prompt": [5] * 30000, "n": 16384}, "times n"),
        (CHAT, {"logprobs": True, "top_logprobs": 21}, "logprobs"),
        (CHAT, {"top_logprobs": 1}, "top_logprobs"),
        (CHAT, {"messages": None}, "messages"),
        (CHAT, {"messages": "Hi"}, "messages"),
        (CHAT, {"messages": []}, "message"),
        (CHAT, {"messages": [{"content": "Hi"}]}, "role"),
        (CHAT, {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}]}, "image_url"),
        (CHAT, {"continue_final_message": True}, "continue_final_message"),
        (CHAT, {"chat_template_kwargs": [], "reasoning_effort": "low"}, "chat_template_kwargs"),
        (CHAT, {"reasoning_effort": "some"}, "reasoning_effort"),
        (CHAT, {"tools": TOOLS}, "--enable-auto-tool-choice"),
        (CHAT, {"tools": TOOLS, "tool_choice": "required"}, "--tool-call-parser"),
        (CHAT, {"tools": TOOLS, "tool_choice": {"type": "function"}}, "tool_choice"),
        (CHAT, {"chat_template": "{{ 1 }}"}, "--trust-request-chat-template"),
        (CHAT, {"echo": True, "max_tokens": 0}, "max_tokens"),
        (COMPLETIONS, {"echo": True, "max_tokens": 0, "logprobs": 1, "logprob_token_ids": [5]}, "logprob_token_ids"),
        (COMPLETIONS, {"prompt": [5] * 30000, "n": 64, "prompt_logprobs": 20}, "prompt_logprobs"),
    ],
)
def test_h1_bad_fields_of_one_route(server, path, fields, named):
    assert named in refusal(server, path, GOOD[path] | fields)["message"]


BAD_BODIES = {
    "empty": b"",
    "cut short": b'{"prompt": "Hi\\',
    "no object": b"[1]",
    "NaN": b'{"prompt": "Hi", "temperature": NaN}',
    "overflow": b'{"prompt": "Hi", "temperature": 1e999}',
    "not UTF-8": b'{"prompt": "\xff\xfe"}',
    "half a surrogate pair": b'{"prompt": "\\ud800"}',
    "deep": b'{"prompt": "Hi", "x": ' + b"[" * 100_000 + b"]" * 100_000 + b"}",
    "wide": json.dumps({"prompt": "Hi", "x": dict.fromkeys(range(100_000))}).encode(),
}


@pytest.mark.parametrize("name", BAD_BODIES)
def test_h1_bad_json(server, name):
    assert refusal(server, COMPLETIONS, BAD_BODIES[name])["type"] == "Bad Request"


def test_brackets_in_text_are_not_nesting(server):
    assert server.complete('\\"' + "[{:" * 2000, max_tokens=1).usage.completion_tokens == 1


def test_wrong_content_type_route_method_and_model(server):
    error = refusal(server, COMPLETIONS, GOOD[COMPLETIONS], headers={"Content-Type": "text/plain"})
    assert "application/json" in error["message"]
    assert server.request(COMPLETIONS, GOOD[COMPLETIONS], {"Content-Type": "Application/JSON; charset=utf-8"})[0] == 200
    refusal(server, "/v1/embeddings", {}, status=404)
    refusal(server, COMPLETIONS, None, status=405)
    with pytest.raises(openai.NotFoundError) as caught:
        server.client.completions.create(model="other", prompt="Hi")
    assert (caught.value.type, caught.value.param) == ("NotFoundError", "model")


def test_l4_prompts_around_the_context_length(server):
    limit = server.MODEL_LEN
    shortened = server.complete([5] * (limit - 1), max_tokens=10)
    assert (shortened.usage.completion_tokens, shortened.choices[0].finish_reason) == (1, "length")
    for length in (limit, limit + 1):
        with pytest.raises(openai.BadRequestError, match=f"maximum context length is {limit}.*has {length}") as caught:
            server.complete([5] * length, stream=True)
        assert caught.value.param == "input_tokens"


def test_a_reply_too_large_to_hold(server):
    fields = {"n": 512, "max_tokens": 500, "ignore_eos": True, "logprobs": True, "top_logprobs": 20}
    assert "stream it" in refusal(server, CHAT, GOOD[CHAT] | fields)["message"]
    server.wait_until_idle()
