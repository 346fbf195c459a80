"""Holds logits to Transformers with Quire's roundings put in. `quire` is the fixture of tests/models."""

from itertools import pairwise

import torch
from accuracy_reference import Emulation, Reference
from accuracy_runs import measure

# A near-tie that rounds the other way moves every later token of its window, where more ties then fall differently.
SHORT_WINDOW = 11
FP8_CACHE = ("--kv-cache-dtype", "fp8")
E5M2_CACHE = ("--kv-cache-dtype", "fp8_e5m2")
FP8_QUERIES = ("--query-dtype", "fp8")


def references(quire, folder, dtype, flags):
    """Transformers in float32, without and with the roundings that the flags ask for."""
    emulation = Emulation.load(folder)
    exact = Reference(emulation.model, quire.windows(folder))
    emulation.add_roundings(
        dtype,
        fp8_cache="--kv-cache-dtype" in flags,
        quantize="--quantization" in flags,
        e5m2="fp8_e5m2" in flags,
        fp8_queries=FP8_QUERIES in pairwise(flags),
    )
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


def cache_scales(**scales):
    """Each layer's are different. A value scale under 0.004 saturates, so that it shows if it is not applied."""
    return {
        f"model.layers.{layer}.self_attn.{name}": torch.tensor(scale * (1 + 0.3 * layer))
        for layer in range(2)
        for name, scale in scales.items()
    }
