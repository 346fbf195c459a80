"""/v1/responses, through OpenAI's client."""

import itertools
import json
from typing import Literal

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from support.build import program
from support.server import SMOLLM, Server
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

TOOL = {"type": "function", "name": "weather", "description": "Today's.", "parameters": SCHEMA}
PATCH = {"type": "custom", "name": "patch", "description": "Edits a file.", "format": {"type": "text"}}
GROUP = {"type": "namespace", "name": "sky", "description": "Above us.", "tools": [TOOL]}
LOGPROBS = ["message.output_text.logprobs"]
EVENT = pydantic.TypeAdapter(ResponseStreamEvent)


@pytest.fixture(scope="module")
def server():
    with told_server() as running:
        yield running


def create(server, say=None, extra=None, **fields):
    fields = {"model": "scripted", "input": "Hi", "max_output_tokens": 2000} | fields
    return server.client.responses.create(extra_body=told(say, **extra or {}), **fields)


def without_ids(value):
    if isinstance(value, list):
        return [without_ids(item) for item in value]
    if isinstance(value, dict):
        varying = {"id", "call_id", "created_at", "cached_tokens"}
        return {key: without_ids(item) for key, item in value.items() if key not in varying}
    return value


def test_a_reply_has_the_whole_shape(server, tokenizer):
    reply = create(server, "Hello there", instructions="Be brief.", metadata={"a": "b"}, store=True)
    Response.model_validate(reply.to_dict())
    assert reply.id.startswith("resp_") and (reply.status, reply.output_text) == ("completed", "Hello there")
    assert (reply.instructions, reply.metadata, reply.store) == ("Be brief.", {"a": "b"}, False)
    assert reply.usage.output_tokens == len(tokenizer.encode("Hello there").ids) + 1
    assert reply.usage.total_tokens == reply.usage.input_tokens + reply.usage.output_tokens


@pytest.mark.parametrize(
    ("say", "fields", "types", "status"),
    [
        ('A "b"\u2028 \U0001f600', {"include": LOGPROBS, "top_logprobs": 2}, ["message"], "completed"),
        ("", {}, ["message"], "completed"),
        (" \n", {"instructions": "\u2028"}, ["message"], "completed"),
        ("One two three", {"max_output_tokens": 2}, ["message"], "incomplete"),
        ("<think>One two three four five six", {"max_output_tokens": 6}, ["reasoning"], "incomplete"),
        (THOUGHT_AND_CALLS, {"tools": [TOOL]}, ["reasoning", "message", "function_call", "function_call"], "completed"),
    ],
)
def test_a_stream_adds_up_to_the_whole_reply(server, say, fields, types, status):
    whole = create(server, say, **fields).to_dict()
    assert ([item["type"] for item in whole["output"]], whole["status"]) == (types, status)
    assert whole["incomplete_details"] == ({"reason": "max_output_tokens"} if status == "incomplete" else None)

    events = raw_events(server, "/v1/responses", {"input": "Hi", "max_output_tokens": 2000} | told(say) | fields)
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    assert events[-1]["type"] == f"response.{status}"
    assert without_ids(events[-1]["response"]) == without_ids(whole)
    for event in events:
        if "reasoning_part" not in event["type"]:  # vLLM's own
            EVENT.validate_python(event)
    for index, item in enumerate(events[-1]["response"]["output"]):
        own = [event for event in events if event.get("output_index") == index]
        assert own[-1]["item"] == item and all(event["item_id"] == item["id"] for event in own[1:-1])
        text = item["arguments"] if item["type"] == "function_call" else item["content"][0]["text"]
        assert "".join(event.get("delta", "") for event in own) == text
        if item["type"] == "message":
            scores = [score for event in own if "delta" in event for score in event["logprobs"]]
            assert scores == item["content"][0]["logprobs"]


def test_the_stream_helper_sees_the_events_in_order(server):
    request = {"model": "scripted", "input": "Hi", "tools": [TOOL], "extra_body": told(THOUGHT_AND_CALLS)}
    with server.client.responses.stream(**request) as stream:
        types = [name.removeprefix("response.") for name, _ in itertools.groupby(event.type for event in stream)]
        reply = stream.get_final_response()

    def item(text, part=None):
        inner = [f"{text}.delta", f"{text}.done"]
        return [
            "output_item.added",
            *([f"{part}.added", *inner, f"{part}.done"] if part else inner),
            "output_item.done",
        ]

    parts = item("reasoning_text", "reasoning_part") + item("output_text", "content_part")
    assert types == ["created", "in_progress", *parts, *item("function_call_arguments") * 2, "completed"]
    assert reply.output[0].content[0].text == "Two cities." and reply.output_text.strip() == "I will look."
    assert [json.loads(call.arguments) for call in reply.output[2:]] == [{"city": "Oslo"}, {"city": "Zürich"}]
    assert 0 < reply.usage.output_tokens_details.reasoning_tokens < reply.usage.output_tokens


def test_a_tool_round_trip_gives_the_prompt_of_the_same_chat(server):
    first = create(server, THOUGHT_AND_CALLS, tools=[TOOL])
    calls = first.output[2:]
    items = [
        {"role": "developer", "content": "Use tools."},
        {"role": "user", "content": [{"type": "input_text", "text": "Weather?"}]},
        *first.output,
        {"type": "function_call_output", "call_id": calls[0].call_id, "output": "Snow"},
        {
            "type": "function_call_output",
            "call_id": calls[1].call_id,
            "output": [{"type": "input_text", "text": "Sun"}],
        },
    ]
    tools = [TOOL, {"type": "web_search"}]
    seen = create(server, input=items, instructions="Be brief.", tools=tools, reasoning={"effort": "low"}).output_text

    made = [
        {"id": c.call_id, "type": "function", "function": {"name": c.name, "arguments": c.arguments}} for c in calls
    ]
    messages = [
        {"role": "system", "content": "Be brief.\n\nUse tools."},
        {"role": "user", "content": "Weather?"},
        {"role": "assistant", "reasoning": "Two cities.", "content": first.output_text, "tool_calls": made},
        {"role": "tool", "tool_call_id": calls[0].call_id, "content": "Snow"},
        {"role": "tool", "tool_call_id": calls[1].call_id, "content": "Sun"},
    ]
    function = {key: value for key, value in TOOL.items() if key != "type"}
    chat = server.chat(messages, tools=[{"type": "function", "function": function}], reasoning_effort="low")
    assert json.loads(seen) == json.loads(chat.choices[0].message.content)


def call_of(name, arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>\n"


@pytest.mark.parametrize(
    ("arguments", "text"), [({"input": '+ "é"\n'}, '+ "é"\n'), ({"input": [["a"]]}, '{"input": [["a"]]}')]
)
def test_custom_and_namespace_tools_make_a_round_trip(server, arguments, text):
    tools = [PATCH, GROUP]
    say = call_of("patch", arguments) + call_of("sky__weather", {"city": "Oslo"})
    reply = create(server, say, tools=tools)
    Response.model_validate(reply.to_dict())
    patch, weather = reply.output
    assert (patch.type, patch.name, patch.input) == ("custom_tool_call", "patch", text)
    assert (weather.type, weather.namespace, weather.name) == ("function_call", "sky", "weather")

    events = raw_events(server, "/v1/responses", {"input": "Hi", "max_output_tokens": 2000, "tools": tools} | told(say))
    assert without_ids(events[-1]["response"]) == without_ids(reply.to_dict())
    _, *deltas, done, _ = [e for e in map(EVENT.validate_python, events) if getattr(e, "output_index", None) == 0]
    assert {event.type for event in deltas} == {"response.custom_tool_call_input.delta"}
    assert "".join(event.delta for event in deltas) == done.input == text

    result = {"type": "custom_tool_call_output", "call_id": patch.call_id, "output": "Done"}
    items = [{"role": "user", "content": "Hi"}, patch, weather, result]
    seen = json.loads(create(server, input=items, tools=tools).output_text)
    shown = {tool["function"]["name"]: tool["function"]["parameters"] for tool in seen["tools"]}
    assert list(shown) == ["patch", "sky__weather"] and shown["patch"]["required"] == ["input"]
    assert [call["function"] for call in seen["messages"][1]["tool_calls"]] == [
        {"name": "patch", "arguments": {"input": text}},
        {"name": "sky__weather", "arguments": {"city": "Oslo"}},
    ]
    assert seen["messages"][2]["content"] == "Done"


@pytest.mark.parametrize(
    ("choice", "called", "arguments"),
    [
        ({"type": "custom", "name": "patch"}, "patch", {"input": "x"}),
        ({"type": "function", "name": "weather"}, "sky__weather", {"city": "Oslo"}),
        ({"type": "function", "name": "sky__weather"}, "sky__weather", {"city": "Oslo"}),
    ],
)
def test_a_choice_names_a_custom_or_namespace_tool(server, choice, called, arguments):
    reply = create(server, call_of(called, arguments).strip(), tools=[PATCH, GROUP], tool_choice=choice)
    assert [item.name for item in reply.output] == [called.removeprefix("sky__")]


def test_tool_choice_and_parallel_calls_act(server):
    def calls(say, **fields):
        return [
            item.name for item in create(server, say, tools=[TOOL], **fields).output if item.type == "function_call"
        ]

    assert calls(THOUGHT_AND_CALLS, tool_choice="none") == []
    assert calls(THOUGHT_AND_CALLS, parallel_tool_calls=False) == ["weather"]
    for choice in ("required", {"type": "function", "name": "weather"}):
        assert calls(THOUGHT_AND_NO, tool_choice=choice, max_output_tokens=100)[:1] == ["weather"]


def test_a_text_format_constrains_the_answer(server):
    class Place(pydantic.BaseModel):
        city: Literal["Oslo"]

    fields = {"model": "scripted", "input": "Hi", "max_output_tokens": 500, "extra_body": told("No.")}
    assert server.client.responses.parse(text_format=Place, **fields).output_parsed == Place(city="Oslo")


def test_sampling_and_logprobs_are_those_of_a_chat(server):
    sampling = {"temperature": 0.7, "top_p": 0.9, "top_k": 5, "seed": 3}
    part = create(server, extra=sampling, max_output_tokens=8, include=LOGPROBS, top_logprobs=3).output[0].content[0]
    chat = server.chat("Hi", max_tokens=8, logprobs=True, top_logprobs=3, **sampling).choices[0]
    assert part.text == chat.message.content and len(part.logprobs) == 8
    assert [score.to_dict() for score in part.logprobs] == [score.to_dict() for score in chat.logprobs.content]


def test_hidden_reasoning_leaves_no_trace(server):
    reply = create(server, "<think>Secret</think>Yes", {"include_reasoning": False}, include=LOGPROBS)
    assert reply.output_text == "Yes" and "Secret" not in reply.to_json()


def test_only_an_unfinished_answer_is_continued(server):
    def length(**fields):
        items = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "It is"} | fields]
        return create(server, input=items, max_output_tokens=1).usage.input_tokens

    assert length(status="incomplete") < length(status="completed") == length()


def test_truncation_makes_a_long_input_fit(server):
    fields = {"input": " a" * server.MODEL_LEN, "max_output_tokens": 1}
    assert create(server, truncation="auto", **fields).usage.input_tokens == server.MODEL_LEN - 1
    with pytest.raises(openai.BadRequestError, match="maximum context length"):
        create(server, **fields)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("fields", "status", "param", "words"),
    [
        ({"model": "other"}, 404, "model", "other"),
        ({"input": None}, 400, "input", "given"),
        ({"input": []}, 400, "input", "at least one"),
        ({"input": [3]}, 400, "input", "input[0]"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, 400, "input", "input_image"),
        ({"input": [{"type": "item_reference", "id": "a"}]}, 400, "input", "item_reference"),
        ({"input": [{"type": "function_call", "name": "f"}]}, 400, "input", "must be given"),
        ({"max_output_tokens": 0}, 400, "max_output_tokens", "got 0"),
        ({"temperature": -1}, 400, "temperature", "temperature"),
        ({"reasoning": {"effort": "some"}}, 400, "reasoning.effort", "one of"),
        ({"tools": [{"type": "tool_search"}]}, 400, "tools", "tool_search"),
        ({"tools": [PATCH | {"format": {"type": "grammar"}}]}, 400, "tools", "grammar"),
        ({"tools": [GROUP | {"tools": [GROUP]}]}, 400, "tools", "namespace"),
        ({"tools": [GROUP, TOOL | {"name": "sky__weather"}]}, 400, "tools", "Two tools"),
        ({"tool_choice": {"type": "web_search"}}, 400, "tool_choice", "web_search"),
        ({"n": 2}, 400, "n", "must be 1"),
        ({"prompt": {"id": "a"}}, 400, "prompt", "not supported"),
        ({"background": True}, 400, "background", "stores no"),
        ({"previous_response_id": "resp_1"}, 404, "response_id", "'resp_1' not found"),
    ],
)
def test_refusals(server, fields, status, param, words, stream):
    got, body = server.request("/v1/responses", {"input": "Hi", "stream": stream} | fields)
    error = json.loads(body)["error"]
    assert (got, error["param"]) == (status, param) and words in error["message"]


def test_the_priority_header_is_read(server):
    status, body = server.request("/v1/responses", {"input": "Hi"}, {"X-Vllm-Priority": str(2**40)})
    assert (status, json.loads(body)["error"]["param"]) == (400, "priority")


def test_no_response_is_stored(server):
    reply = create(server, "Yes", store=True)
    for call in (server.client.responses.retrieve, server.client.responses.cancel):
        with pytest.raises(openai.NotFoundError, match=f"{reply.id}.{{1,2}} not found"):
            call(reply.id)


def test_a_failure_in_a_stream_is_an_error_event(server):
    with pytest.raises(openai.InternalServerError):
        create(server, FAILS_MIDWAY)
    stream = create(server, FAILS_MIDWAY, stream=True)
    with pytest.raises(openai.APIError):
        list(stream)
    *_, error, failed = raw_events(server, "/v1/responses", {"input": "Hi"} | told(FAILS_MIDWAY))
    assert (error["type"], failed["type"], failed["response"]["status"]) == ("error", "response.failed", "failed")
    assert Response.model_validate(failed["response"]).error.message == error["message"]


def test_a_disconnect_cancels():
    assert_disconnect_cancels("/v1/responses", {"input": "Hi"})


def test_a_real_model_answers():
    with Server(program("quire"), "serve", SMOLLM, "--device", "cpu", "--max-model-len", 512) as real:
        question = "What is the capital of France?"
        reply = real.client.responses.create(model=SMOLLM, input=question, temperature=0, max_output_tokens=12)
    assert "Paris" in reply.output_text
