"""`quire serve` with a real model, on the CPU."""

import pytest
from support.build import program
from support.server import SMOLLM, Server

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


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


def test_greedy_text_and_logprobs_agree_with_transformers():
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    with serve("--dtype", "float32") as server:
        fields = {"temperature": 0, "max_tokens": 16, "logprobs": True, "top_logprobs": 5}
        reply = server.client.chat.completions.create(
            model=SMOLLM, messages=QUESTION, extra_body={"return_token_ids": True}, **fields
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
