"""Each family's logits against Transformers. With QUIRE_TEST_DEVICE=cuda, all but the float32 cases run on a GPU."""

import numpy as np
import pytest
import torch
from accuracy_reference import Emulation, Reference, load_pretrained
from accuracy_runs import measure
from support.tiny_models import FAMILIES, tiny_model

PATHS = ["prefill", "decode"]


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("family", FAMILIES)
def test_float32_matches_transformers(quire, family, path):
    folder = quire.save(tiny_model(family))
    logits = quire.logits(folder, path=path)
    np.testing.assert_allclose(logits, Reference(load_pretrained(folder), quire.windows(folder))[:].cpu(), atol=2e-4)


def references(quire, folder, dtype, flags):
    """Transformers in float32, without and with the roundings that the flags ask for."""
    emulation = Emulation.load(folder)
    exact = Reference(emulation.model, quire.windows(folder))
    emulation.add_roundings(dtype, fp8_cache="--kv-cache-dtype" in flags, quantize="--quantization" in flags)
    return exact, Reference(emulation.model, quire.windows(folder))


def assert_loses_no_more_than_rounding(quire, folder, dtype, path, flags=()):
    logits = quire.logits(folder, *flags, dtype=dtype, path=path)
    exact, rounded = references(quire, folder, dtype, flags)
    kl = measure(exact, logits).kl
    assert kl <= 1.5 * measure(exact, rounded).kl
    return kl


def assert_rounds_alike(quire, folder, flags):
    """In float32 only a near-tie can round another way, so Quire is far nearer the emulation than that is to exact."""
    logits = quire.logits(folder, *flags)
    exact, rounded = references(quire, folder, "float32", flags)
    assert measure(rounded, logits).kl <= 0.1 * measure(exact, rounded).kl


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize(("family", "dtype"), [*((family, "bfloat16") for family in FAMILIES), ("qwen3", "float16")])
def test_16_bits_stay_close(quire, family, dtype, path):
    assert assert_loses_no_more_than_rounding(quire, quire.save(tiny_model(family)), dtype, path) <= 0.002


def cache_scales(**scales):
    """Each layer's are different. The smallest saturate, so that a scale which is not applied shows."""
    return {
        f"model.layers.{layer}.self_attn.{name}": torch.tensor(scale * (1 + 0.3 * layer))
        for layer in range(2)
        for name, scale in scales.items()
    }


FP8_CACHE = ("--kv-cache-dtype", "fp8")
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


@pytest.mark.parametrize(
    ("scales", "source"),
    [({"k_scale": 0.005, "v_scale": 0.002}, "k_scale"), ({"kv_scale": 0.004}, "kv_scale"), ({}, "scale")],
    ids=["separate", "shared", "none"],
)
def test_F3_cache_scales_load_in_each_form(quire, scales, source):
    folder = quire.save(tiny_model("llama3").changed(tensors=cache_scales(**scales)))
    assert_rounds_alike(quire, folder, FP8_CACHE)
    assert source in quire.log.replace(str(quire.folder), "")
