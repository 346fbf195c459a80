"""Flags that shape a reply or its turn, from the command line of `quire serve` to the client."""

import json
import math
import os

import pytest
from support.build import program
from support.server import SMOLLM, Server, wait_for

HI = [{"role": "user", "content": "Hi"}]
VOCABULARY = 49152


def serve(*flags, **options):
    return Server(program("quire"), "serve", SMOLLM, "--device", "cpu", "--max-model-len", 512, *flags, **options)


def complete(server, prompt, **fields):
    status, body = server.request("/v1/completions", {"prompt": prompt, "temperature": 0} | fields)
    assert status == 200, body
    return json.loads(body)["choices"][0]


@pytest.fixture(scope="module")
def flagged():
    markers = {"reasoning_start_str": "<jupyter_start>", "reasoning_end_str": " That is all."}
    flags = ["--response-role", "bot", "--stream-interval", 3, "--enable-force-include-usage", "--max-logprobs", -1]
    flags += ["--enable-log-requests", "--enable-log-outputs", "--max-log-len", 4, "--scheduling-policy", "priority"]
    flags += ["--max-num-seqs", 1, "--reasoning-config", json.dumps(markers)]
    with serve(*flags, env=os.environ | {"VLLM_LOGGING_LEVEL": "DEBUG"}) as server:
        yield server


def test_role_interval_and_forced_usage(flagged):
    request = {"model": SMOLLM, "messages": HI, "max_tokens": 8, "extra_body": {"ignore_eos": True}}
    assert flagged.client.chat.completions.create(**request).choices[0].message.role == "bot"
    chunks = list(flagged.client.chat.completions.create(stream=True, **request))
    assert chunks[0].choices[0].delta.role == "bot" and chunks[-1].choices == []
    assert [chunk.usage.completion_tokens for chunk in chunks] == [0, 1, 4, 7, 8, 8]


def test_max_log_len_cuts_prompt_and_output(flagged):
    text = complete(flagged, "Où est la gare? One two three", max_tokens=4, request_id="cut")["text"]
    assert len(text) > 4 and f'"cut", choice 0, generated {json.dumps(text[:4])}\n' in flagged.log()
    assert 'has the prompt "Où e"\n' in flagged.log()


def test_a_budget_forces_the_configured_end_marker(flagged):
    fields = {"max_tokens": 6, "thinking_token_budget": 2, "ignore_eos": True}
    assert complete(flagged, "Count.<jupyter_start>", **fields)["text"].endswith(" That is all.")
    assert "That is all." not in complete(flagged, "Count.", **fields)["text"]


def test_max_logprobs_of_minus_one_allows_the_whole_vocabulary(flagged):
    choice = complete(
        flagged, [500, 501], max_tokens=1, logprobs=100, prompt_logprobs=-1, return_tokens_as_token_ids=True
    )
    assert len(choice["logprobs"]["top_logprobs"][0]) == 100
    scores = choice["prompt_logprobs"][1].values()
    assert len(scores) == VOCABULARY and sum(math.exp(each["logprob"]) for each in scores) == pytest.approx(1, abs=1e-3)


def test_the_lowest_priority_value_runs_first(flagged):
    def queue(name, priority, tokens):  # returns once the engine has it
        fields = {"request_id": name, "priority": priority, "ignore_eos": True}
        return flagged.client.completions.create(
            model=SMOLLM, prompt="Hi", max_tokens=tokens, stream=True, extra_body=fields
        )

    with queue("holder", -9, 500) as holder:
        next(holder)
        with queue("late", 5, 1), queue("early", 1, 1):
            holder.close()
            wait_for(lambda: '"late", choice 0' in flagged.log(), "the last request")
    assert flagged.log().index('"early", choice 0') < flagged.log().index('"late", choice 0')


def test_the_logprobs_modes_agree_with_each_other():
    def scores(mode):
        with serve("--logprobs-mode", mode) as server:
            fields = {"temperature": 0.5, "top_k": 2, "logprobs": 2, "max_tokens": 1}
            return sorted(
                complete(server, "The capital of France is", **fields)["logprobs"]["top_logprobs"][0].values()
            )

    logits, raw = scores("raw_logits"), scores("raw_logprobs")
    assert logits[1] > 0 > raw[1] and raw[1] - raw[0] == pytest.approx(logits[1] - logits[0], abs=1e-3)
    scaled = [logit / 0.5 for logit in logits]
    assert scores("processed_logits") == pytest.approx(scaled, abs=1e-3)
    total = math.log(sum(map(math.exp, scaled)))
    assert scores("processed_logprobs") == pytest.approx([each - total for each in scaled], abs=1e-3)
