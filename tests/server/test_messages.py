"""/v1/messages, through Anthropic's client."""

import itertools
import json

import anthropic
import pytest
from anthropic.types import Message
from support.build import program
from support.server import SMOLLM, ScriptedServer, Server
from support.told_server import (
    FAILS_MIDWAY,
    SCHEMA,
    THOUGHT_AND_CALLS,
    THOUGHT_AND_NO,
    assert_disconnect_cancels,
    raw_events,
    told,
    told_server,
)

TOOL = {"name": "weather", "description": "Today's.", "input_schema": SCHEMA}
HI = [{"role": "user", "content": "Hi"}]
REQUEST = {"model": "scripted", "messages": HI, "max_tokens": 2000}
CACHED = {"cache_control": {"type": "ephemeral"}}


def connect(server):
    return anthropic.Anthropic(base_url=server.url, api_key="unused", max_retries=0, timeout=120)


@pytest.fixture(scope="module")
def server():
    with told_server() as running:
        yield running


@pytest.fixture(scope="module")
def client(server):
    return connect(server)


def create(client, say=None, **fields):
    return client.messages.create(extra_body=told(say), **REQUEST | fields)


def summary(message):
    content = [
        block.model_dump(include={"type", "text", "thinking", "signature", "name", "input"})
        for block in message.content
    ]
    usage = message.usage
    prompt_tokens = usage.input_tokens + usage.cache_read_input_tokens
    return content, message.stop_reason, message.stop_sequence, prompt_tokens, usage.output_tokens


@pytest.mark.parametrize(
    ("say", "fields", "types", "reason"),
    [
        ('A "b"\u2028 \U0001f600', {}, ["text"], "end_turn"),
        ("", {}, ["text"], "end_turn"),
        ("One two three", {"max_tokens": 2}, ["text"], "max_tokens"),
        ("One two three", {"stop_sequences": ["wo th"]}, ["text"], "stop_sequence"),
        (THOUGHT_AND_CALLS, {"tools": [TOOL]}, ["thinking", "text", "tool_use", "tool_use"], "tool_use"),
    ],
)
def test_a_stream_adds_up_to_the_whole_reply(client, say, fields, types, reason):
    whole = Message.model_validate(create(client, say, **fields).to_dict())
    assert ([block.type for block in whole.content], whole.stop_reason) == (types, reason)
    if reason == "stop_sequence":
        assert (whole.content[0].text, whole.stop_sequence) == ("One t", "wo th")
    if reason == "end_turn":
        assert whole.content[0].text == say
    with client.messages.stream(extra_body=told(say), **REQUEST | fields) as stream:
        assert summary(stream.get_final_message()) == summary(whole)


def test_events_come_in_order(server):
    events = raw_events(server, "/v1/messages", REQUEST | told(THOUGHT_AND_CALLS, tools=[TOOL]))
    steps = [step for step, _ in itertools.groupby((event["type"], event.get("index")) for event in events)]
    blocks = [(f"content_block_{step}", index) for index in range(4) for step in ("start", "delta", "stop")]
    assert steps == [("message_start", None), *blocks, ("message_delta", None), ("message_stop", None)]


def test_a_tool_round_trip_gives_the_prompt_of_the_same_chat(server, client):
    first = create(client, THOUGHT_AND_CALLS, tools=[TOOL])
    thought, text, *calls = first.content
    assert thought.thinking == "Two cities." and [call.input for call in calls] == [
        {"city": "Oslo"},
        {"city": "Zürich"},
    ]
    results = [
        {"type": "tool_result", "tool_use_id": calls[0].id, "content": "Snow"},
        {"type": "text", "text": "Go on."} | CACHED,
        {"type": "tool_result", "tool_use_id": calls[1].id, "content": [{"type": "text", "text": "Sun"}]},
    ]
    fields = {
        "model": "scripted",
        "system": [
            {"type": "text", "text": "x-anthropic-billing-header: cch=1;"},
            {"type": "text", "text": "Be brief."} | CACHED,
        ],
        "messages": [*HI, {"role": "assistant", "content": first.content}, {"role": "user", "content": results}],
        "tools": [TOOL | CACHED],
    }
    # The beta client adds ?beta=true, as coding agents do.
    seen = client.beta.messages.create(max_tokens=2000, metadata={"user_id": "a"}, extra_body=told(), **fields)

    made = [
        {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": json.dumps(call.input)}}
        for call in calls
    ]
    messages = [
        {"role": "system", "content": "Be brief."},
        *HI,
        {"role": "assistant", "reasoning": "Two cities.", "content": text.text, "tool_calls": made},
        {"role": "tool", "tool_call_id": calls[0].id, "content": "Snow"},
        {"role": "tool", "tool_call_id": calls[1].id, "content": "Sun"},
        {"role": "user", "content": "Go on."},
    ]
    function = {"name": "weather", "description": "Today's.", "parameters": SCHEMA}
    chat = server.chat(messages, tools=[{"type": "function", "function": function}])
    assert json.loads(seen.content[0].text) == json.loads(chat.choices[0].message.content)

    again = create(client, **fields).usage
    count = client.beta.messages.count_tokens(**fields).input_tokens
    assert count == chat.usage.prompt_tokens == again.input_tokens + again.cache_read_input_tokens
    assert again.cache_read_input_tokens > 0


def test_tool_choice_acts(client):
    def calls(say, **choice):
        reply = create(client, say, tools=[TOOL], tool_choice=choice, max_tokens=200)
        return [block.name for block in reply.content if block.type == "tool_use"]

    assert calls(THOUGHT_AND_CALLS, type="none") == []
    assert calls(THOUGHT_AND_CALLS, type="auto", disable_parallel_tool_use=True) == ["weather"]
    assert (
        calls(THOUGHT_AND_NO, type="any")[:1] == calls(THOUGHT_AND_NO, type="tool", name="weather")[:1] == ["weather"]
    )
    named = create(client, THOUGHT_AND_CALLS, tools=[TOOL], tool_choice={"type": "tool", "name": "weather"})
    assert named.stop_reason == "tool_use"


def test_a_call_that_is_cut_short_is_still_json(client, tokenizer):
    say = '<tool_call>\n{"name": "weather", "arguments": {"city": "Os'
    reply = create(client, say, tools=[TOOL], max_tokens=len(tokenizer.encode(say).ids))
    assert (reply.stop_reason, reply.content[0].type, reply.content[0].input) == ("max_tokens", "tool_use", {})


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"thinking": {"type": "enabled", "budget_tokens": 1024}}, [True, None]),
        ({"thinking": {"type": "disabled"}, "output_config": {"effort": "high"}}, [False, "none"]),
        ({"thinking": {"type": "adaptive"}, "output_config": {"effort": "high"}}, [True, "high"]),
    ],
)
def test_thinking_reaches_the_template(client, fields, expected):
    seen = json.loads(create(client, **fields).content[0].text)
    assert [seen["thinks"], seen["effort"]] == expected


def test_an_output_format_constrains_the_answer(client):
    reply = create(client, "No.", output_config={"format": {"type": "json_schema", "schema": SCHEMA}})
    assert json.loads(reply.content[0].text)["city"] in ("Oslo", "Zürich")


def test_a_final_assistant_turn_is_continued(tokenizer):
    def count(messages):
        return connect(plain).messages.count_tokens(model="scripted", messages=messages).input_tokens

    with ScriptedServer() as plain:
        assert count([*HI, {"role": "assistant", "content": ""}]) == count(HI)
        assert count([*HI, {"role": "assistant", "content": "It is"}]) == count(HI) + len(tokenizer.encode("It is").ids)


def user(*blocks):
    return {"messages": [{"role": "user", "content": list(blocks)}]}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("fields", "status", "words"),
    [
        ({"model": "other"}, 404, "other"),
        ({"max_tokens": None}, 400, "max_tokens"),
        ({"messages": []}, 400, "at least one"),
        ({"messages": [{"role": "tool", "content": "a"}]}, 400, "messages[0]: role"),
        (user({"type": "image"}), 400, "'image'"),
        (user({"type": "document"}), 400, "'document'"),
        (user({"type": "tool_result", "tool_use_id": "a", "content": [{"type": "image"}]}), 400, "'image'"),
        (user({"type": "text", "text": " a" * ScriptedServer.MODEL_LEN}), 400, "maximum context length"),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, 400, "web_search_20250305"),
        ({"tools": [TOOL], "tool_choice": {"type": "tool", "name": "other"}}, 400, "other"),
        ({"thinking": {"type": "enabled"}}, 400, "budget_tokens"),
        ({"stop_sequences": "a"}, 400, "stop_sequences"),
        ({"top_p": 2}, 400, "top_p"),
    ],
)
def test_refusals_have_anthropics_shape(server, fields, status, words, stream):
    got, body = server.request("/v1/messages", REQUEST | {"stream": stream} | fields)
    body = json.loads(body)
    assert words in body["error"].pop("message") and got == status
    kind = "not_found_error" if status == 404 else "invalid_request_error"
    assert body == {"type": "error", "error": {"type": kind}}


def test_count_tokens_refuses_in_the_same_shape(client):
    with pytest.raises(anthropic.BadRequestError, match="one of") as refusal:
        client.messages.count_tokens(model="scripted", messages=HI, output_config={"effort": "some"})
    assert refusal.value.body["type"] == "error"


def test_a_failure_in_a_stream_is_an_error_event(client):
    with pytest.raises(anthropic.InternalServerError):
        create(client, FAILS_MIDWAY)
    stream = create(client, FAILS_MIDWAY, stream=True)
    assert next(stream).type == "message_start"
    with pytest.raises(anthropic.APIStatusError, match="api_error"):
        list(stream)


def test_a_disconnect_cancels():
    assert_disconnect_cancels("/v1/messages", REQUEST | {"max_tokens": 30000})


@pytest.fixture(scope="module")
def real():
    flags = ["--device", "cpu", "--max-model-len", 512, "--reasoning-parser", "qwen3"]
    with Server(program("quire"), "serve", SMOLLM, *flags) as running:
        yield connect(running)


def ask(real, prefill, **fields):
    messages = [
        {"role": "user", "content": "What is the capital of France?"},
        {"role": "assistant", "content": prefill},
    ]
    return real.messages.create(
        model=SMOLLM, messages=messages, extra_body={"temperature": 0, "ignore_eos": True}, **fields
    )


def test_a_real_model_continues_a_prefill(real):
    assert ask(real, "The capital of France is", max_tokens=4).content[0].text.startswith(" Paris")


def test_the_budget_ends_a_real_thought(real):
    def types(budget):
        thinking = {"type": "enabled", "budget_tokens": budget}
        reply = ask(real, "<think>The capital", max_tokens=14, thinking=thinking)
        return [block.type for block in reply.content]

    assert (types(4), types(1024)) == (["thinking", "text"], ["thinking"])


def test_only_a_context_edit_that_keeps_everything_passes(server):
    def send(**edit):
        return server.request("/v1/messages", REQUEST | told("Hi") | {"context_management": {"edits": [edit]}})

    for keep in ("all", {"type": "all"}):
        assert send(type="clear_thinking_20251015", keep=keep)[0] == 200
    for kind in ("clear_thinking_20251015", "clear_tool_uses_20250919"):
        status, body = send(type=kind)
        assert status == 400 and kind.encode() in body


@pytest.mark.parametrize(("stop", "reason"), [("</tool_call>", "tool_use"), ("Oslo", "stop_sequence")])
def test_a_stop_string_spares_only_whole_calls(client, stop, reason):
    assert create(client, THOUGHT_AND_CALLS, tools=[TOOL], stop_sequences=[stop]).stop_reason == reason
