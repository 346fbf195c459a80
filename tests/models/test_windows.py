"""Sliding windows against Transformers. Prefill's steps of 112 tokens are longer than one window and shorter than
another."""

import numpy as np
import pytest
import torch
from accuracy_reference import DEVICE, Reference, load_pretrained
from support.build import program
from support.roundings import FP8_CACHE, assert_loses_no_more_than_rounding
from support.server import Server
from support.tiny_models import tiny_model

PATHS = ["prefill", "decode"]
WINDOWS = {
    "mistral": {"sliding_window": 37},
    "qwen2": {"sliding_window": 16, "use_sliding_window": True, "max_window_layers": 1},
    "qwen3": {
        "sliding_window": 120,
        "use_sliding_window": True,
        "layer_types": ["sliding_attention", "full_attention"],
    },
}


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("family", WINDOWS)
def test_A3_float32_matches_transformers(quire, family, path):
    folder = quire.save(tiny_model(family, **WINDOWS[family]))
    logits = quire.logits(folder, "--block-size", "16", path=path)
    np.testing.assert_allclose(logits, Reference(load_pretrained(folder), quire.windows(folder))[:].cpu(), atol=2e-4)
    assert f"a window of {WINDOWS[family]['sliding_window']}" in quire.log


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize(("family", "flags"), [("mistral", ()), ("qwen2", FP8_CACHE), ("qwen3", ())])
def test_A3_16_bits_stay_close(quire, family, flags, path):
    assert_loses_no_more_than_rounding(
        quire, quire.save(tiny_model(family, **WINDOWS[family])), "bfloat16", path, flags
    )


def test_A3_fresh_and_cached_prompts_around_the_window_agree_with_transformers(quire):
    window = WINDOWS["mistral"]["sliding_window"]
    folder = quire.save(tiny_model("mistral", **WINDOWS["mistral"]))
    reference = load_pretrained(folder)
    flags = ["--device", quire.device, "--dtype", "float16", "--block-size", 16, "--max-num-batched-tokens", 24]
    flags += ["--max-num-seqs", 2, "--num-gpu-blocks-override", 64, "--enable-prompt-tokens-details"]
    options = {"temperature": 0, "ignore_eos": True, "return_tokens_as_token_ids": True}
    with Server(program("quire"), "serve", folder, "--served-model-name", "tiny", *flags) as server:
        for length in (window - 1, window, window + 1, 3 * window):
            prompt = torch.randint(256, (length,), generator=torch.Generator().manual_seed(length)).tolist()
            for cached in (0, (length - 1) // 16 * 16):
                reply = server.client.completions.create(
                    model="tiny", prompt=prompt, max_tokens=4, logprobs=0, extra_body=options
                )
                details = reply.usage.prompt_tokens_details
                assert (details.cached_tokens if details else 0) == cached
                logprobs = reply.choices[0].logprobs
                output = [int(token.removeprefix("token_id:")) for token in logprobs.tokens]
                with torch.no_grad():
                    logits = reference(torch.tensor([prompt + output], device=DEVICE)).logits[0, length - 1 : -1]
                expected = logits.log_softmax(-1)[range(4), output].cpu()
                np.testing.assert_allclose(logprobs.token_logprobs, expected, atol=0.015)
