"""Tool calls, reasoning and structured output on the completion routes, through the official client."""

import contextlib
import json
import re
import select

import openai
import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState
from support.raw_http import post
from support.server import ScriptedServer, wait_for

# The scripted model repeats its prompt, so with this template it wants to write the message and stop. `tail` ends the
# prompt, as a template that opens or closes the thought does.
TEMPLATE = "{{ messages[0].content }}<|im_end|>{{ tail }}"
PROPERTIES = {"zip": {"type": "string"}, "days": {"anyOf": [{"type": "integer"}, {"type": "null"}]}}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": {"type": "object", "properties": PROPERTIES}}},
    {"type": "function", "function": {"name": "now"}},
]
STRICT = [{"type": "function", "function": tool["function"] | {"strict": True}} for tool in TOOLS]
NAMED = {"type": "function", "function": {"name": "weather"}}
SCHEMA = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
FORMAT = {"type": "json_schema", "json_schema": {"name": "answer", "schema": SCHEMA}}


def call(name, arguments):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


WEATHER = ("weather", '{"zip": "é🦊", "days": 12}')
NOW = ("now", "{}")
TWO_CALLS = call(*WEATHER) + "\n" + call(*NOW)


def start(tool_parser):
    parsers = ["--tool-call-parser", tool_parser, "--reasoning-parser", "qwen3"]
    return ScriptedServer(*parsers, "--trust-request-chat-template", 1)


@pytest.fixture(scope="module")
def hermes():
    with start("hermes") as running:
        yield running


def chat(server, output, tail="", **fields):
    fields = {"chat_template": TEMPLATE, "chat_template_kwargs": {"tail": tail}, "max_tokens": 200} | fields
    return server.chat(output, **fields)


def summary(reply):
    choice = reply.choices[0]
    message = choice.message.to_dict()
    assert message.get("reasoning") == message.get("reasoning_content")
    calls = [(each.function.name, each.function.arguments) for each in choice.message.tool_calls or []]
    return message.get("reasoning"), message.get("content") or None, calls, choice.finish_reason


def answer(server, output, tail="", **fields):
    """Reasoning, content, calls and finish reason, which must be the same streamed and whole."""
    whole = chat(server, output, tail, **fields)
    state = ChatCompletionStreamState()
    for chunk in chat(server, output, tail, stream=True, stream_options={"include_usage": True}, **fields):
        state.handle_chunk(chunk)
    streamed = state.current_completion_snapshot
    assert summary(streamed) == summary(whole)
    assert streamed.usage.completion_tokens_details == whole.usage.completion_tokens_details
    return summary(whole)


@pytest.mark.parametrize("interval", [1, 2, 3, 7, 100])
def test_p1_reasoning_content_and_calls(hermes, interval):
    output = "<think>Which?</think>Let me see.\n" + TWO_CALLS
    got = answer(hermes, output, tools=TOOLS, stream_interval=interval)
    assert got == ("Which?", "Let me see.", [WEATHER, NOW], "tool_calls")


def test_p1_streamed_equals_whole_wherever_the_output_ends(hermes, tokenizer):
    output = "<think>a</think>b" + call("now", '{"c": {"d": true}}')
    for count in range(1, len(tokenizer.encode(output).ids) + 1):
        assert answer(hermes, output, tools=TOOLS, max_tokens=count, stop="</tool_calls")[3] == "length"


def test_p1_a_stop_string_cuts_the_text_before_the_parsers(hermes):
    output = "<think>a END</think>b\n" + TWO_CALLS
    assert answer(hermes, output, tools=TOOLS, stop=" END") == ("a", None, [], "stop")
    assert answer(hermes, output, tools=TOOLS, stop="</tool_call>") == ("a END", "b", [WEATHER], "tool_calls")
    assert answer(hermes, output, tools=TOOLS, stop=["<tool_calls", "</thinking"])[2] == [WEATHER, NOW]


@pytest.mark.parametrize(("choice", "finish"), [("auto", "tool_calls"), ("required", "tool_calls"), (NAMED, "stop")])
def test_p2_a_calls_head_comes_once(hermes, choice, finish):
    assert answer(hermes, call(*WEATHER), tools=TOOLS, tool_choice=choice) == (None, None, [WEATHER], finish)
    chunks = chat(hermes, call(*WEATHER), tools=TOOLS, tool_choice=choice, stream=True)
    first, *rest = [part.to_dict() for chunk in chunks for part in chunk.choices[0].delta.tool_calls or []]
    assert (first["index"], first["type"], first["function"]["name"]) == (0, "function", "weather")
    assert first["id"].startswith("chatcmpl-tool-")
    assert len(rest) > 3
    assert all((list(part), list(part["function"])) == (["index", "function"], ["arguments"]) for part in rest)


def test_p3_types_follow_the_schema():
    def output(days):
        values = f"<parameter=zip>\n00501\n</parameter>\n<parameter=days>\n{days}\n</parameter>"
        return f"<tool_call>\n<function=weather>\n{values}\n</function>\n</tool_call>"

    with start("qwen3_coder") as coder:
        for written, days in [("3", 3), ("2025-01-02", "2025-01-02")]:
            [(name, arguments)] = answer(coder, output(written), tools=TOOLS)[2]
            assert (name, json.loads(arguments)) == ("weather", {"zip": "00501", "days": days})


def test_p4_the_prompt_says_where_the_thought_stands(hermes):
    assert answer(hermes, "Hm</think>Yes", tail="<think>\n") == ("Hm", "Yes", [], "stop")
    assert answer(hermes, "Yes", tail="<think></think>") == (None, "Yes", [], "stop")
    assert answer(hermes, "one two three</think>Yes", tail="<think>", max_tokens=2) == ("one two", None, [], "length")
    assert chat(hermes, "one", tail="<think>").choices[0].message.content is None


def test_reasoning_tokens_are_counted_and_can_be_hidden(hermes):
    def counted(**fields):
        reply = chat(hermes, "one two three", tail="<think>", max_tokens=3, **fields)
        return reply.usage.completion_tokens_details.reasoning_tokens

    assert (counted(), counted(include_reasoning=False)) == (3, 3)
    assert chat(hermes, "Yes").usage.completion_tokens_details.reasoning_tokens == 0

    hidden = {"include_reasoning": False, "logprobs": True, "return_token_ids": True}
    assert answer(hermes, "<think>secret</think>Yes", **hidden) == (None, "Yes", [], "stop")
    chunks = list(chat(hermes, "<think>secret</think>Yes", stream=True, **hidden))
    choices = [chunk.choices[0] for chunk in chunks] + chat(hermes, "<think>secret</think>Yes", **hidden).choices
    assert all(choice.logprobs is None and not choice.to_dict().get("token_ids") for choice in choices)


def test_tool_choice_none_and_single_calls(hermes):
    assert answer(hermes, call(*NOW), tools=TOOLS, tool_choice="none") == (None, call(*NOW), [], "stop")
    assert answer(hermes, "Hello", tools=TOOLS) == (None, "Hello", [], "stop")
    assert answer(hermes, "Hello", tool_choice="auto") == (None, "Hello", [], "stop")
    assert answer(hermes, TWO_CALLS, tools=TOOLS, parallel_tool_calls=False)[2] == [WEATHER]


def test_a_completion_is_not_parsed(hermes):
    output = "<think>a</think>" + call(*NOW)
    assert hermes.complete(output + "<|im_end|>", max_tokens=99).choices[0].text == output


CONSTRAINTS = {
    "regex": ({"structured_outputs": {"regex": "[a-c]{3}"}}, "[a-c]{3}"),
    "choice": ({"structured_outputs": {"choice": ["yes", "no"]}}, "yes|no"),
    "grammar": ({"structured_outputs": {"grammar": 'root ::= "x" [0-9]'}}, "x[0-9]"),
    "json": ({"structured_outputs": {"json": {"enum": [1, True]}}}, r"\s*(1|true)\s*"),
    "json as text": ({"structured_outputs": {"json": '{"const": 7}', "disable_any_whitespace": True}}, "7"),
    "guided_regex": ({"guided_regex": "[a-c]{3}", "guided_decoding_backend": "outlines"}, "[a-c]{3}"),
    "guided_choice": ({"guided_choice": ["yes", "no"]}, "yes|no"),
    "guided_grammar": ({"guided_grammar": 'root ::= "x" [0-9]'}, "x[0-9]"),
    "guided_json": ({"guided_json": {"type": "null"}}, r"\s*null\s*"),
    "structural_tag": (
        {"response_format": {"type": "structural_tag", "format": {"type": "const_string", "value": "<a>"}}},
        "<a>",
    ),
}


@pytest.mark.parametrize("name", CONSTRAINTS)
def test_every_choice_follows_the_constraint(server, name):
    fields, pattern = CONSTRAINTS[name]
    fields = fields | {"n": 3, "temperature": 1, "seed": 1, "max_tokens": 100}
    texts = [choice.text for choice in server.complete(["a", "b"], **fields).choices]
    texts += [choice.message.content for choice in server.chat("Hi", ignore_eos=True, **fields).choices]
    assert len(texts) == 9
    assert all(re.fullmatch(pattern, text) for text in texts), texts


@pytest.mark.parametrize("response_format", [FORMAT, {"type": "json_object"}])
def test_a_format_starts_after_the_thought(hermes, response_format):
    got = answer(hermes, 'So</think>\n{"ok": true} and more', "<think>", response_format=response_format)
    assert (got[0], type(json.loads(got[1])), got[3]) == ("So", dict, "stop")
    assert response_format != FORMAT or isinstance(json.loads(got[1])["ok"], bool)


def test_j1_a_thought_cannot_slip_past_its_constraint(hermes):
    # "</think>" is no token of this model's, and after a space it is cut differently.
    assert answer(hermes, "So </think> anything", "<think>", guided_choice=["yes"]) == ("So ", "yes", [], "stop")
    assert answer(hermes, "<think>So </think> anything", guided_choice=["yes"]) == ("So ", "yes", [], "stop")


def test_tools_with_a_format(hermes):
    def result(output, **fields):
        return answer(hermes, output, response_format=FORMAT, **fields)[1:3]

    assert result('{"ok": true}', tools=TOOLS) == ('{"ok": true}', [])
    assert result(call(*NOW), tools=TOOLS, max_tokens=30)[1] == []
    assert result('{"ok": true}', tools=STRICT) == ('{"ok": true}', [])
    assert result(call(*NOW), tools=STRICT) == (None, [NOW])
    assert result(call(*NOW), tools=TOOLS, tool_choice="required") == (None, [NOW])


BAD_SCHEMAS = [{"type": "thing"}, {"type": "object", "properties": {"a": "string"}}, {"$ref": "#"}, "{"]
BAD_CONSTRAINTS = [
    *({"structured_outputs": {"json": schema}} for schema in BAD_SCHEMAS),
    {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": BAD_SCHEMAS[0]}}},
    {"tools": TOOLS, "tool_choice": "required", "guided_json": BAD_SCHEMAS[0]},
    {"tools": STRICT, "guided_json": "{"},
    {"tools": [{"type": "function", "function": {"name": "f", "strict": True, "parameters": BAD_SCHEMAS[1]}}]},
    {"guided_regex": "(a"},
    {"guided_choice": []},
    {"guided_grammar": "root ::= missing"},
    {"response_format": {"type": "structural_tag"}},
    {"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "other"}}},
    {"tool_choice": "required"},
    {"chat_template": "{% if %}"},
]


@pytest.mark.parametrize("stream", [False, True])
def test_j1_a_bad_constraint_is_refused_before_generation(hermes, stream):
    hermes.wait_until_idle()
    steps = hermes.counts()["steps"]
    for fields in BAD_CONSTRAINTS:
        with pytest.raises(openai.BadRequestError) as caught:
            hermes.chat("Hi", stream=stream, **fields)
        assert len(caught.value.body["message"]) > 20, fields
    assert hermes.counts()["steps"] == steps
    hermes.assert_serves()


def test_a_requests_template_is_never_a_path(hermes, tmp_path):
    (tmp_path / "template").write_text("private")
    path = str(tmp_path / "template")
    assert hermes.chat("Hi", chat_template=path, return_prompt_text=True, max_tokens=1).prompt_text == path


def test_ordinary_requests_pass_grammars_that_wait_to_compile():
    # Far more work than any delay in this test could hide. It is dropped when the connections close.
    count = 300
    with ScriptedServer("--log-requests", 1) as server, contextlib.ExitStack() as stack:
        waiting = [stack.enter_context(server.connect()) for _ in range(count)]
        for number, connection in enumerate(waiting):
            properties = {f"p{number}_{i}": {"type": "string", "pattern": f"^[a-z]+{number}x{i}$"} for i in range(16)}
            connection.sendall(post({"prompt": "a", "guided_json": {"type": "object", "properties": properties}}))
        wait_for(lambda: server.log().count("structured=true") == count, "all to reach the grammar's queue")
        server.assert_serves()
        answered = select.select(waiting, [], [], 0)[0]
        assert len(answered) < count - 16  # were there one queue, at most a pool's threads would still be at work
