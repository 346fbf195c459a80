"""A request's rules on a real model, against Transformers' logits processors."""

from support.build import program
from support.server import SMOLLM, Server

PROMPT = "The capital of France is Paris. The capital of France is"
TOKENS = 12


def test_repetition_penalty_and_bad_words_agree_with_transformers():
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    torch.set_num_threads(1)  # on a busy machine, threads that wait for each other are far slower
    tokenizer = AutoTokenizer.from_pretrained(SMOLLM)
    model = AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32)
    prompt = tokenizer.encode(PROMPT)

    def spellings(word):
        """vLLM also bans a word after a space, if that takes as many tokens."""
        bare, spaced = tokenizer.encode(word), tokenizer.encode(" " + word)
        assert len(bare) == len(spaced)
        return [bare, spaced]

    def reference(repetition_penalty=1.0, bad_words=()):
        ids = model.generate(
            torch.tensor([prompt]),
            do_sample=False,
            max_new_tokens=TOKENS,
            repetition_penalty=repetition_penalty,
            bad_words_ids=[tokens for word in bad_words for tokens in spellings(word)] or None,
        )
        return ids[0, len(prompt) :].tolist()

    words = ["Paris", "a country"]
    cases = [{}, {"repetition_penalty": 1.3}, {"bad_words": words}, {"repetition_penalty": 1.3, "bad_words": words}]
    expected = [reference(**case) for case in cases]
    assert len({tuple(tokens) for tokens in expected}) == len(cases), "each rule must change the output"

    flags = ["--device", "cpu", "--dtype", "float32", "--max-model-len", 512]
    with Server(program("quire"), "serve", SMOLLM, *flags) as server:
        for case, tokens in zip(cases, expected, strict=True):
            reply = server.client.completions.create(
                model=SMOLLM,
                prompt=prompt,
                temperature=0,
                max_tokens=TOKENS,
                extra_body={"return_token_ids": True} | case,
            )
            assert reply.choices[0].token_ids == tokens, case
