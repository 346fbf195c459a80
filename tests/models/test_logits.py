"""Each family's logits against Transformers. With QUIRE_TEST_DEVICE=cuda, all but the float32 cases run on a GPU."""

import numpy as np
import pytest
from accuracy_reference import Reference, load_pretrained
from support.roundings import FP8_CACHE, assert_loses_no_more_than_rounding, assert_rounds_alike, cache_scales
from support.tiny_models import FAMILIES, tiny_model

PATHS = ["prefill", "decode"]


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("family", FAMILIES)
def test_float32_matches_transformers(quire, family, path):
    folder = quire.save(tiny_model(family))
    logits = quire.logits(folder, path=path)
    np.testing.assert_allclose(logits, Reference(load_pretrained(folder), quire.windows(folder))[:].cpu(), atol=2e-4)


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize(("family", "dtype"), [*((family, "bfloat16") for family in FAMILIES), ("qwen3", "float16")])
def test_16_bits_stay_close(quire, family, dtype, path):
    assert assert_loses_no_more_than_rounding(quire, quire.save(tiny_model(family)), dtype, path) <= 0.002


LAST_MLP = [f"model.layers.1.mlp.{name}_proj" for name in ("gate", "up", "down")]
FP8_MODELS = {
    "online": lambda: (tiny_model("qwen2"), ("--quantization", "fp8", *FP8_CACHE)),
    "static": lambda: (
        tiny_model("llama3").compressed(static=True).changed(tensors=cache_scales(k_scale=0.021, v_scale=0.013)),
        FP8_CACHE,
    ),
    "dynamic": lambda: (tiny_model("llama-bias").compressed(static=False), ()),
    "partly": lambda: (tiny_model("qwen3").compressed(static=True, ignore=LAST_MLP), ()),
}


@pytest.mark.parametrize("kind", FP8_MODELS)
def test_fp8_in_float32_matches_the_emulation(quire, kind):
    model, flags = FP8_MODELS[kind]()
    assert_rounds_alike(quire, quire.save(model), flags)


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("kind", FP8_MODELS)
def test_fp8_in_16_bits_stays_close(quire, kind, path):
    model, flags = FP8_MODELS[kind]()
    assert_loses_no_more_than_rounding(quire, quire.save(model), "bfloat16", path, flags)
