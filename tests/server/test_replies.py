"""What the OpenAI routes answer, through the official client."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk

FOX = "the brown fox"
EOS = 2
SYSTEM = "system\nYou are a helpful AI assistant named SmolLM, trained by Hugging Face"
WITH_USAGE = {"stream": True, "stream_options": {"include_usage": True}}


def rendered(server, content, **fields):
    """The prompt that the template made."""
    length = server.chat(content, max_tokens=1, **fields).usage.prompt_tokens
    reply = server.chat(content, max_tokens=length, ignore_eos=True, skip_special_tokens=False, **fields)
    return reply.choices[0].message.content


def test_models_and_health(server):
    models = server.client.models.list().data
    assert [model.id for model in models] == ["scripted", "alias"]
    assert (models[0].object, models[0].root, models[0].max_model_len) == ("model", "scripted/model", server.MODEL_LEN)
    assert server.request("/health") == (200, b"")
    assert server.client.completions.create(model="alias", prompt=FOX).model == "scripted"


def test_completion_shape(server):
    status, body = server.request("/v1/completions", {"prompt": FOX, "temperature": 0, "max_tokens": 4, "novel": [1]})
    reply = json.loads(body)
    assert status == 200
    assert Completion.model_validate(reply).id.startswith("cmpl-")
    nulls = dict.fromkeys(["logprobs", "stop_reason", "token_ids", "prompt_logprobs", "prompt_token_ids"])
    assert reply["choices"] == [{"index": 0, "text": FOX + "the", "finish_reason": "length"} | nulls]
    counts = {"prompt_tokens": 3, "completion_tokens": 4, "total_tokens": 7}
    assert reply["usage"] == counts | {"prompt_tokens_details": {"cached_tokens": 0}}
    assert server.complete(FOX, max_tokens=None).usage.completion_tokens == 16


def test_stream_is_one_event_a_step_then_usage_then_done(server):
    _, body = server.request("/v1/completions", {"prompt": FOX, "temperature": 0, "max_tokens": 3} | WITH_USAGE)
    *events, done, end = body.split(b"\n\n")
    assert (done, end) == (b"data: [DONE]", b"")
    assert all(event.startswith(b"data: {") for event in events)
    *chunks, last = [json.loads(event[6:]) for event in events]
    steps = [(chunk["choices"][0]["text"], chunk["choices"][0]["finish_reason"], chunk["usage"]) for chunk in chunks]
    assert steps == [("the", None, None), (" brown", None, None), (" fox", "length", None)]
    assert (last["choices"], last["usage"]["completion_tokens"], last["id"]) == ([], 3, chunks[0]["id"])


def test_chat_whole_and_streamed(server):
    whole = ChatCompletion.model_validate(server.chat("Hi").to_dict())
    choice = whole.choices[0]
    assert whole.id.startswith("chatcmpl-")
    assert (choice.message.content, choice.finish_reason, choice.stop_reason) == (SYSTEM, "stop", None)

    first, *chunks, last = [ChatCompletionChunk.model_validate(c.to_dict()) for c in server.chat("Hi", **WITH_USAGE)]
    assert first.choices[0].delta.to_dict() == {"role": "assistant", "content": ""}
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == SYSTEM
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + ["stop"]
    assert (last.choices, last.usage.total_tokens) == ([], whole.usage.total_tokens)
    assert last.usage.completion_tokens == len(chunks)


def test_the_clients_own_accumulator_reads_a_chat_stream(server):
    messages = [{"role": "user", "content": "Hi"}]
    with server.client.chat.completions.stream(model="scripted", messages=messages, temperature=0) as stream:
        assert stream.get_final_completion().choices[0].message.content == SYSTEM


def test_continuous_usage(server):
    options = {"include_usage": True, "continuous_usage_stats": True}
    chunks = server.chat("Hi", max_tokens=9, max_completion_tokens=3, stream=True, stream_options=options)
    assert [chunk.usage.completion_tokens for chunk in chunks] == [0, 1, 2, 3, 3]


def test_chat_template_fields(server):
    turn = f"<|im_start|>{SYSTEM}<|im_end|>\n<|im_start|>user\nHi"
    assert rendered(server, "Hi") == turn + "<|im_end|>\n<|im_start|>assistant\n"
    assert rendered(server, "Hi", add_generation_prompt=False) == turn + "<|im_end|>\n"
    assert rendered(server, "Hi", add_generation_prompt=False, continue_final_message=True) == turn
    assert rendered(server, [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}]).startswith(turn)


def test_chat_template_sees_tools_documents_and_variables(server, tmp_path):
    template = "{{ tools[0].function.name }} {{ documents[0].text }} {{ mood }} {{ reasoning_effort }}"
    (tmp_path / "chat_template.jinja").write_text(template + " {{ enable_thinking }}")
    with type(server)("--template-folder", tmp_path) as custom:
        tools = [{"type": "function", "function": {"name": "look"}}]
        fields = {"tools": tools, "tool_choice": "none", "documents": [{"text": "page"}], "reasoning_effort": "none"}
        assert rendered(custom, "Hi", chat_template_kwargs={"mood": "calm"}, **fields) == "look page calm none False"


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("as_ids", [False, True])
def test_several_prompts_and_choices(server, tokenizer, as_ids, stream):
    texts = [FOX, "a red hen"]
    ids = [tokenizer.encode(text).ids for text in texts]
    fields = {"temperature": 1, "max_tokens": 5, "ignore_eos": True, "return_token_ids": True}
    reply = server.complete(ids if as_ids else texts, n=2, seed=7, **fields, **(WITH_USAGE if stream else {}))
    chunks = list(reply) if stream else [reply]
    assert (chunks[-1].usage.prompt_tokens, chunks[-1].usage.completion_tokens) == (6, 20)
    for index in range(4):
        parts = [choice for chunk in chunks for choice in chunk.choices if choice.index == index]
        alone = server.complete(ids[index // 2], seed=7 + index % 2, **fields).choices[0]
        assert [part.prompt_token_ids for part in parts] == [ids[index // 2]] + [None] * (len(parts) - 1)
        assert [token for part in parts for token in part.token_ids] == alone.token_ids
        assert "".join(part.text for part in parts) == alone.text == tokenizer.decode(alone.token_ids)


def test_every_sampling_field_reaches_the_model(server):
    def text(**fields):
        return server.complete(FOX, **{"temperature": 1, "seed": 1} | fields).choices[0].text

    changes = [{}, {"seed": 2}, {"temperature": 0.5}, {"top_k": 5}, {"top_p": 0.5}, {"min_p": 0.5}]
    changes += [{"seed": None}, {"seed": None}, {"seed": -1}, {"seed": -1}]
    assert len({text(**change) for change in changes}) == len(changes)
    assert text() == text(top_k=-1, top_p=1, min_p=0, max_tokens=16.0)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"stop": ["own fox"]}, ("the br", "stop", "own fox", 3)),
        ({"stop": "wn f", "include_stop_str_in_output": True}, ("the brown f", "stop", "wn f", 3)),
        ({"stop": "foxes"}, (FOX, "stop", None, 4)),
        ({"stop": "foxes", "max_tokens": 3}, (FOX, "length", None, 3)),
        ({"ignore_eos": True, "max_tokens": 5}, (FOX + "the", "length", None, 5)),
        ({"ignore_eos": True, "max_tokens": 4, "skip_special_tokens": False}, (FOX + "<|im_end|>", "length", None, 4)),
        ({"ignore_eos": True, "stop_token_ids": [EOS]}, (FOX, "stop", EOS, 4)),
    ],
)
def test_t6_t7_stops(server, tokenizer, fields, expected, stream):
    reply = server.complete([*tokenizer.encode(FOX).ids, EOS], **fields, **(WITH_USAGE if stream else {}))
    chunks = list(reply) if stream else [reply]
    parts = [choice for chunk in chunks for choice in chunk.choices]
    text = "".join(part.text for part in parts)
    assert (text, parts[-1].finish_reason, parts[-1].stop_reason, chunks[-1].usage.completion_tokens) == expected


def test_t6_a_stop_string_frees_the_engine(server):
    before = server.counts()["output_tokens"]
    server.complete(FOX, stop="fox", max_tokens=server.MODEL_LEN)
    server.wait_until_idle()
    assert server.counts()["output_tokens"] - before < server.MODEL_LEN // 2


def test_t4_every_cut_of_awkward_text(server, tokenizer):
    ids = tokenizer.encode('🦊 狐 "q" \\ \x01\t\r\n\u2028\x85é').ids
    for count in range(1, len(ids) + 1):
        streamed = "".join(chunk.choices[0].text for chunk in server.complete(ids, max_tokens=count, stream=True))
        assert streamed == server.complete(ids, max_tokens=count).choices[0].text == tokenizer.decode(ids[:count])


def test_completion_logprobs(server, tokenizer):
    ids = tokenizer.encode(FOX).ids
    scores = server.complete(FOX, max_tokens=3, logprobs=2).choices[0].logprobs
    assert scores.tokens == ["the", " brown", " fox"]
    assert (scores.token_logprobs, scores.text_offset) == ([-0.5] * 3, [0, 3, 9])
    assert scores.top_logprobs == [{tokenizer.decode([i]): -0.5, tokenizer.decode([i + 1]): -1.5} for i in ids]

    parts = [chunk.choices[0].logprobs for chunk in server.complete(FOX, max_tokens=3, logprobs=2, stream=True)]
    for name, values in scores.to_dict().items():
        assert [value for part in parts for value in getattr(part, name)] == values
    by_id = server.complete(FOX, max_tokens=1, logprobs=0, return_tokens_as_token_ids=True).choices[0].logprobs
    assert by_id.top_logprobs == [{f"token_id:{ids[0]}": -0.5}]


def test_l3_chat_logprobs_hold_real_bytes(server, tokenizer):
    prompt = rendered(server, "🦊")
    fields = {"max_tokens": len(tokenizer.encode(prompt).ids), "ignore_eos": True, "logprobs": True, "top_logprobs": 3}
    entries = server.chat("🦊", **fields).choices[0].logprobs.content
    assert b"".join(bytes(entry.bytes) for entry in entries) == prompt.encode()
    assert any("\ufffd" in entry.token for entry in entries)
    for entry in entries:
        assert [top.logprob for top in entry.top_logprobs] == [-0.5, -1.5, -2.5]
        assert entry.top_logprobs[0].bytes == entry.bytes
        assert all(top.token == bytes(top.bytes).decode(errors="replace") for top in entry.top_logprobs)
    _, *chunks = server.chat("🦊", stream=True, **fields)
    assert [entry for chunk in chunks for entry in chunk.choices[0].logprobs.content] == entries
    assert server.chat("Hi", logprobs=True).choices[0].logprobs.content[0].top_logprobs == []


def test_chat_token_ids(server, tokenizer):
    ids = tokenizer.encode(rendered(server, "Hi")).ids
    whole = server.chat("Hi", max_tokens=2, return_token_ids=True)
    assert (whole.prompt_token_ids, whole.choices[0].token_ids) == (ids, ids[:2])
    first, *chunks = server.chat("Hi", max_tokens=2, return_token_ids=True, stream=True)
    assert (first.prompt_token_ids, [chunk.choices[0].token_ids for chunk in chunks]) == (ids, [ids[:1], ids[1:2]])


def test_request_ids(server):
    assert server.complete(FOX, request_id='a"b').id == 'cmpl-a"b'
    _, body = server.request("/v1/completions", {"prompt": FOX, "request_id": "body"}, {"X-Request-Id": "header"})
    assert json.loads(body)["id"] == "cmpl-header"


def test_usage_counts_cached_tokens(server):
    prompt = list(range(20000, 20130))
    assert [server.complete(prompt).usage.prompt_tokens_details.cached_tokens for _ in range(2)] == [0, 128]


def test_concurrent_streams_get_their_own_tokens(server):
    def tokens(number):
        fields = {"prompt": [1000 + number, 2000], "temperature": 0, "max_tokens": 100, "return_token_ids": True}
        _, body = server.request("/v1/completions", fields | {"stream": True})
        return [json.loads(event[6:])["choices"][0]["token_ids"][0] for event in body.split(b"\n\n")[:-2]]

    with ThreadPoolExecutor(100) as pool:
        assert list(pool.map(tokens, range(100))) == [[1000 + number, 2000] * 50 for number in range(100)]
