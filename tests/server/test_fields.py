"""The fields that shape a prompt, its scores and the end of an output, through the official client."""

import json

import pytest
from support.server import ScriptedServer

FOX = "the brown fox"
EOS = 2
SCORES = ("tokens", "token_logprobs", "top_logprobs", "text_offset")


def choices_of(reply, stream):
    """For each index: the joined text, the joined logprobs and the finish reason."""
    joined = {}
    for chunk in reply if stream else [reply]:
        for part in chunk.choices:
            text, scores, _ = joined.get(part.index, ("", {name: [] for name in SCORES}, None))
            for name in SCORES if part.logprobs else ():
                scores[name] += getattr(part.logprobs, name)
            joined[part.index] = (text + part.text, scores, part.finish_reason)
    return [joined[index] for index in sorted(joined)]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("max_tokens", [0, 1])
@pytest.mark.parametrize("form", ["text", "ids", "texts", "lists"])
def test_l1_echo_scores_every_prompt_token(server, tokenizer, form, max_tokens, stream):
    texts = [FOX, "a"] if form in ("texts", "lists") else [FOX]
    ids = [tokenizer.encode(text).ids for text in texts]
    prompt = {"text": texts[0], "ids": ids[0], "texts": texts, "lists": ids}[form]
    reply = server.complete(prompt, echo=True, logprobs=1, max_tokens=max_tokens, stream=stream)
    for own, (text, scores, finish) in zip(ids, choices_of(reply, stream), strict=True):
        tokens = [tokenizer.decode([token]) for token in own + own[:max_tokens]]
        assert (text, scores["tokens"], finish) == ("".join(tokens), tokens, "length")
        assert scores["text_offset"] == [len("".join(tokens[:i])) for i in range(len(tokens))]
        assert (scores["token_logprobs"][0], scores["top_logprobs"][0]) == (None, None)
        rest = zip(tokens[1:], scores["token_logprobs"][1:], scores["top_logprobs"][1:], strict=True)
        assert all(top[token] == logprob <= 0 for token, logprob, top in rest)


def test_l2_scores_do_not_depend_on_the_cache_or_on_chunks(server):
    prompt = list(range(30000, 30129))

    def scores(running):
        reply = running.complete(prompt, echo=True, logprobs=2, max_tokens=0)
        assert (reply.usage.completion_tokens, reply.usage.prompt_tokens_details.cached_tokens) == (0, 0)
        return reply.choices[0].logprobs

    first = scores(server)
    assert len(first.token_logprobs) == len(prompt)
    assert len(set(first.token_logprobs)) > 100
    assert scores(server) == first
    with ScriptedServer("--rows", 4, "--step-tokens", 16) as chunked:
        assert scores(chunked) == first


def test_echo_without_logprobs_and_with_several_choices(server):
    assert server.complete(FOX, echo=True, stop=" fox").choices[0].text == FOX + "the brown"
    fields = {"echo": True, "logprobs": 0, "n": 2, "temperature": 1, "seed": 1, "max_tokens": 2}
    whole = choices_of(server.complete(FOX, **fields), False)
    assert whole == choices_of(server.complete(FOX, stream=True, **fields), True)
    assert [scores["tokens"][:3] for _, scores, _ in whole] == [["the", " brown", " fox"]] * 2


def test_prompt_logprobs(server, tokenizer):
    ids = tokenizer.encode(FOX).ids
    echoed = server.complete(FOX, echo=True, logprobs=0, max_tokens=0).choices[0].logprobs.token_logprobs
    first, *rest = server.complete(FOX, prompt_logprobs=2).choices[0].prompt_logprobs
    assert first is None
    for token, logprob, entry in zip(ids[1:], echoed[1:], rest, strict=True):
        assert list(entry) == [str(token), str(token + 1)]
        assert (entry[str(token)]["logprob"], entry[str(token)]["decoded_token"]) == (
            logprob,
            tokenizer.decode([token]),
        )
        assert entry[str(token + 1)] == {"logprob": -1.5, "rank": 2, "decoded_token": tokenizer.decode([token + 1])}

    chat = server.chat("Hi", prompt_logprobs=0, max_tokens=1, return_token_ids=True)
    assert [int(*entry) for entry in chat.prompt_logprobs[1:]] == chat.prompt_token_ids[1:]
    assert len(list(server.complete(FOX, prompt_logprobs=0, max_tokens=2, stream=True))) == 2


def test_logprob_token_ids(server, tokenizer):
    fields = {"logprob_token_ids": [700, 500], "max_tokens": 1, "return_tokens_as_token_ids": True}
    top = server.complete([900], logprobs=0, **fields).choices[0].logprobs.top_logprobs
    assert top == [{"token_id:900": -0.5, "token_id:700": -0.5, "token_id:500": -1.5}]
    entry = server.chat("Hi", logprobs=True, **fields).choices[0].logprobs.content[0]
    assert [each.token for each in entry.top_logprobs] == [entry.token, "token_id:700", "token_id:500"]


@pytest.mark.parametrize("stream", [False, True])
def test_chat_echo_repeats_the_message_that_it_continues(server, stream):
    def text(messages, **fields):
        reply = server.chat(messages, max_tokens=2, stream=stream, **fields)
        return "".join(c.choices[0].delta.content for c in reply) if stream else reply.choices[0].message.content

    started = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Well,"}]
    continued = {"add_generation_prompt": False, "continue_final_message": True}
    assert text(started, echo=True, **continued) == "Well," + text(started, **continued)
    assert text("Hi", echo=True) == text("Hi")


def test_return_prompt_text(server):
    text = server.chat("Hi", max_tokens=1, return_prompt_text=True).prompt_text
    assert text.endswith("user\nHi<|im_end|>\n<|im_start|>assistant\n")
    assert next(iter(server.chat("Hi", max_tokens=1, return_prompt_text=True, stream=True))).prompt_text == text


def test_truncation(server):
    def kept(prompt, **fields):
        return server.complete(prompt, max_tokens=0, echo=True, **fields).choices[0].text

    assert kept(FOX, truncate_prompt_tokens=2) == " brown fox"
    assert kept(FOX, truncate_prompt_tokens=2, truncation_side="right") == "the brown"
    assert kept(FOX, truncate_prompt_tokens=3) == FOX
    longest = server.complete([500] * (server.MODEL_LEN + 9), truncate_prompt_tokens=-1).usage
    assert (longest.prompt_tokens, longest.completion_tokens) == (server.MODEL_LEN - 1, 1)


def test_min_tokens_holds_off_end_tokens_and_stop_strings(server):
    reasons = [server.complete([500, EOS], min_tokens=count).choices[0].finish_reason for count in (1, 2)]
    assert reasons == ["stop", "length"]
    assert server.complete(FOX, stop="brown", min_tokens=1).choices[0].text == "the "
    assert server.complete(FOX, stop="brown", min_tokens=2).choices[0].text == FOX + "the "


def test_repetition_detection(server):
    choice = server.complete(FOX, repetition_detection={"max_pattern_size": 3, "min_count": 2}).choices[0]
    assert (choice.text, choice.finish_reason, choice.stop_reason) == (FOX * 2, "repetition", "repetition_detected")


def test_stream_interval(server):
    chunks = server.complete(FOX, max_tokens=8, stream=True, stream_interval=3, return_token_ids=True)
    assert [len(chunk.choices[0].token_ids) for chunk in chunks] == [1, 3, 3, 1]
    chunks = server.complete(FOX, stream=True, stream_interval=9, stop="foxthe")
    assert [chunk.choices[0].text for chunk in chunks] == ["the", " brown "]


def test_cache_salt_parts_the_prefix_cache(server):
    def cached(salt):
        return server.complete(list(range(21000, 21070)), cache_salt=salt).usage.prompt_tokens_details.cached_tokens

    assert [cached(salt) for salt in ("a", "b", None, "a", "é" * 1024)] == [0, 0, 0, 64, 0]


def test_spaces_between_special_tokens_match_the_tokenizers(server, tokenizer):
    ids = [1, 1, 500, 1]
    for spaces in (False, True):
        reply = server.complete(ids, max_tokens=4, skip_special_tokens=False, spaces_between_special_tokens=spaces)
        assert reply.choices[0].text == tokenizer.decode(ids, skip_special_tokens=False)


@pytest.fixture(scope="module")
def switched():
    switches = ["--force-include-usage", "--return-tokens-as-token-ids", "--log-requests", "--log-outputs"]
    with ScriptedServer(*(word for name in switches for word in (name, 1))) as running:
        yield running


def test_the_servers_reply_switches(switched):
    chunks = list(switched.complete([500], max_tokens=2, logprobs=0, stream=True))
    assert [chunk.usage.completion_tokens for chunk in chunks] == [1, 2, 2]
    assert chunks[0].choices[0].logprobs.tokens == ["token_id:500"]
    own = switched.complete(FOX, max_tokens=1, logprobs=0, return_tokens_as_token_ids=False)
    assert own.choices[0].logprobs.tokens == ["the"]


def test_a_users_text_stays_text_in_the_log(switched):
    switched.complete("a\nERROR \x1b[2J", request_id="x\ny", max_tokens=30)
    assert 'Received request "x\\ny": prompts=1' in switched.log()
    assert 'generated "a\\nERROR \\x1b[2J' in switched.log()
    assert "\nERROR" not in switched.log()


def test_the_priority_header_outranks_the_field(switched):
    for name, header, priority in [("p1", None, 5), ("p2", "-7", -7), ("p3", "soon", 5)]:
        headers = {"X-Vllm-Priority": header} if header else {}
        switched.request("/v1/completions", {"prompt": FOX, "priority": 5, "request_id": name}, headers)
        assert f"priority={priority}," in next(line for line in switched.log().splitlines() if f'"{name}"' in line)
    status, body = switched.request("/v1/completions", {"prompt": FOX}, {"X-Vllm-Priority": str(2**31)})
    assert (status, json.loads(body)["error"]["param"]) == (400, "priority")


def test_loosely_typed_values_mean_what_they_do_in_vllm(server):
    reply = server.complete(FOX, max_tokens="2", temperature="0.0", echo="False", return_token_ids=1, logprobs=True)
    choice = reply.choices[0]
    assert len(choice.token_ids) == len(choice.logprobs.tokens) == 2 and FOX.startswith(choice.text)
    assert server.chat("Hi", max_tokens=1, logprobs=1).choices[0].logprobs.content


def test_allowed_tokens_that_fit_a_constraint_pass(server, tokenizer):
    ids = tokenizer.encode("x").ids
    assert server.complete("x", guided_regex="x+", allowed_token_ids=[500, *ids], max_tokens=2).choices[0].text == "xx"
