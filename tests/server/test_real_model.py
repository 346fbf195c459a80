"""`quire serve` with a real model, on the CPU."""

import json
import re

import pytest
from support.build import program
from support.server import SMOLLM, Server

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
STORY = "The cat sat on the mat. The cat sat on the mat. The cat sat on the mat. The"


def serve(*flags):
    return Server(program("quire"), "serve", SMOLLM, "--device", "cpu", "--max-model-len", 512, *flags)


@pytest.mark.parametrize("flags", [[], ["--quantization", "fp8", "--kv-cache-dtype", "fp8"]], ids=["plain", "fp8"])
def test_streams_a_sensible_answer_and_repeats_a_seed(flags):
    with serve(*flags) as server:
        chat = server.client.chat.completions
        chunks = list(chat.create(model=SMOLLM, messages=QUESTION, temperature=0, max_tokens=12, stream=True))
        assert "Paris" in "".join(chunk.choices[0].delta.content for chunk in chunks)

        def story(seed):
            reply = server.client.completions.create(model=SMOLLM, prompt="Once upon a time", max_tokens=12, seed=seed)
            return reply.choices[0].text

        assert story(1) == story(1) != story(2)


@pytest.fixture(scope="module")
def real():
    parsers = ["--enable-auto-tool-choice", "--tool-call-parser", "hermes", "--reasoning-parser", "qwen3"]
    with serve("--dtype", "float32", *parsers) as server:
        yield server


def ask(server, **fields):
    body = {"temperature": 0, "max_tokens": 48} | fields
    return server.client.chat.completions.create(model=SMOLLM, messages=QUESTION, extra_body=body).choices[0]


def test_constraints_hold_a_real_model(real):
    schema = {"type": "object", "properties": {"city": {"enum": ["Rome", "Paris"]}}, "required": ["city"]}
    schema["additionalProperties"] = False
    as_json = {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}
    assert json.loads(ask(real, response_format=as_json).message.content) == {"city": "Paris"}
    assert re.fullmatch(r"\d{3}-[A-Z]{2}", ask(real, structured_outputs={"regex": r"\d{3}-[A-Z]{2}"}).message.content)
    assert ask(real, guided_choice=["It is Rome", "It is Paris"]).message.content == "It is Paris"

    tools = [{"type": "function", "function": {"name": "visit", "strict": True, "parameters": schema}}]
    choice = ask(real, tools=tools, tool_choice={"type": "function", "function": {"name": "visit"}})
    [call] = choice.message.tool_calls
    assert (call.function.name, choice.finish_reason) == ("visit", "stop")
    assert json.loads(call.function.arguments) in [{"city": "Rome"}, {"city": "Paris"}]


def test_a_budget_ends_the_thought_and_then_the_grammar_starts(real):
    messages = [*QUESTION, {"role": "assistant", "content": "<think>"}]
    fields = {"add_generation_prompt": False, "continue_final_message": True, "thinking_token_budget": 4}
    fields |= {"guided_choice": ["Rome", "Paris"], "min_tokens": 5, "temperature": 0, "max_tokens": 20}
    reply = real.client.chat.completions.create(model=SMOLLM, messages=messages, extra_body=fields)
    assert reply.choices[0].message.content in ("Rome", "Paris")
    assert reply.choices[0].message.reasoning
    assert reply.usage.completion_tokens_details.reasoning_tokens <= 4 + 2  # "</think>" is three tokens here


def test_l3_logit_rules_act_and_logprobs_stay_finite(real):
    def tokens(**fields):
        return ask(real, max_tokens=3, return_token_ids=True, **fields).token_ids

    assert tokens(logit_bias={"500": 1000}) == [500] * 3
    assert tokens(allowed_token_ids=[500, 600], logit_bias={"600": -100}) == [500] * 3
    masked = ask(real, guided_choice=["a"], temperature=1, top_k=1, logprobs=True, top_logprobs=3).logprobs.content[0]
    # This server has a reasoning parser, so the mask also lets "<think>" begin.
    assert {top.token for top in masked.top_logprobs[:2]} == {"a", "<"}
    assert masked.top_logprobs[2].logprob == -9999


def test_greedy_text_and_logprobs_agree_with_transformers(real):
    import torch
    from transformers import (
        AutoModelForCausalLM,
        AutoTokenizer,
        NoBadWordsLogitsProcessor,
        RepetitionPenaltyLogitsProcessor,
    )

    reply = real.client.chat.completions.create(
        model=SMOLLM,
        messages=QUESTION,
        extra_body={"temperature": 0, "max_tokens": 16, "logprobs": True, "top_logprobs": 5, "return_token_ids": True},
    )
    choice = reply.choices[0]

    tokenizer = AutoTokenizer.from_pretrained(SMOLLM)
    prompt = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True, return_dict=True)["input_ids"]
    assert reply.prompt_token_ids == prompt
    model = AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32)
    with torch.no_grad():
        logits = model(torch.tensor([prompt + choice.token_ids[:-1]])).logits[0, len(prompt) - 1 :]
    values, ids = logits.log_softmax(-1).topk(5)

    assert choice.token_ids == ids[:, 0].tolist()
    assert choice.message.content == tokenizer.decode(choice.token_ids, skip_special_tokens=True)
    assert choice.finish_reason == ("stop" if choice.token_ids[-1] == tokenizer.eos_token_id else "length")
    for entry, row_values, row_ids in zip(choice.logprobs.content, values.tolist(), ids.tolist(), strict=True):
        assert [top.token for top in entry.top_logprobs] == [tokenizer.decode([token]) for token in row_ids]
        assert [top.logprob for top in entry.top_logprobs] == pytest.approx(row_values, abs=1e-3)

    def complete(**fields):
        body = {"temperature": 0, "return_token_ids": True} | fields
        return real.client.completions.create(model=SMOLLM, prompt=STORY, extra_body=body).choices[0]

    def logits_along(output):
        with torch.no_grad():
            return model(torch.tensor([story + output])).logits[0, :-1]

    story = tokenizer(STORY)["input_ids"]
    echoed = complete(echo=True, logprobs=1, max_tokens=0).logprobs.token_logprobs
    expected = logits_along([]).log_softmax(-1)[range(len(story) - 1), story[1:]]
    assert echoed[1:] == pytest.approx(expected.tolist(), abs=1e-3)

    def penalize_counts(ids, row):
        counts = torch.bincount(ids[0, len(story) :], minlength=row.shape[-1])
        return row - 2 * counts - 1.5 * (counts > 0)

    plain = complete(max_tokens=24).token_ids
    banned = [tokenizer.encode(word) for word in ("cat", " cat", "the mat", " the mat")]
    for fields, rule in [
        ({"repetition_penalty": 1.5}, RepetitionPenaltyLogitsProcessor(1.5)),
        ({"bad_words": ["cat", "the mat"]}, NoBadWordsLogitsProcessor(banned)),
        ({"frequency_penalty": 2, "presence_penalty": 1.5}, penalize_counts),
    ]:
        output = complete(max_tokens=24, **fields).token_ids
        rows = logits_along(output)[len(story) - 1 :]
        chosen = [int(rule(torch.tensor([story + output[:i]]), row[None]).argmax()) for i, row in enumerate(rows)]
        assert output == chosen != plain, fields
