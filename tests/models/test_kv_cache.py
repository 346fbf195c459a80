"""The FP8 cache and FP8 queries, on tiny models that are given the large keys of real ones."""

import re

import numpy as np
import pytest
import torch
from accuracy_reference import Reference, load_pretrained
from accuracy_runs import measure
from support.roundings import (
    E5M2_CACHE,
    FP8_CACHE,
    FP8_QUERIES,
    assert_loses_no_more_than_rounding,
    assert_rounds_alike,
    cache_scales,
)
from support.tiny_models import tiny_model

PATHS = ["prefill", "decode"]
SLOWEST = [30, 31, 62, 63]
FASTEST = [0, 1, 32, 33]


def formats(quire):
    """What the log says of each layer's attention, after the kernel's name."""
    found = {}
    for first, last, text in re.findall(r"self_attn \[(\d+)(?:-(\d+))?\]: .*; (.*)", quire.log):
        found |= dict.fromkeys(range(int(first), int(last or first) + 1), text)
    return [found[layer] for layer in range(len(found))]


def kl(quire, folder, *flags, dtype="float16", **options):
    """From Transformers in float32. By default in float16, which holds a large key far more finely than FP8 does."""
    logits = quire.logits(folder, *flags, dtype=dtype, **options)
    return measure(Reference(load_pretrained(folder), quire.windows(folder)), logits).kl


def with_channels(model, tensor, channels, value, layers=(0, 1)):
    """Sets those channels of each head in one of attention's vectors."""
    tensors = {}
    for layer in layers:
        name = f"model.layers.{layer}.self_attn.{tensor}"
        tensors[name] = model.tensors[name].clone()
        tensors[name].view(-1, 64)[:, channels] = value
    return model.changed(tensors=tensors)


def rescaled(model, kind, factor):
    """The same function, with keys that are `factor` times as large and queries as much smaller."""
    factors = {f".k_{kind}.": factor, f".q_{kind}.": 1 / factor}
    return model.changed(
        tensors={
            name: value * by for name, value in model.tensors.items() for part, by in factors.items() if part in name
        }
    )


@pytest.fixture(scope="module")
def qwen2():
    return tiny_model("qwen2", rope_theta=1e6)


@pytest.mark.parametrize(
    ("scales", "source"),
    [
        ({"k_scale": 0.005, "v_scale": 0.002}, "scales from k_scale and v_scale"),
        ({"kv_scale": 0.004}, "scales from kv_scale"),
        ({}, "scales of 1"),
    ],
    ids=["separate", "shared", "none"],
)
def test_F3_cache_scales_load_in_each_form(quire, scales, source):
    assert_rounds_alike(quire, quire.save(tiny_model("llama3").changed(tensors=cache_scales(**scales))), FP8_CACHE)
    assert [source in text and "key offsets" in text for text in formats(quire)] == [True, True]


FORMATS = {
    "e4m3": (*FP8_CACHE, "--query-dtype", "model"),  # or sm90 would use the checkpoint's query scale
    "e5m2": E5M2_CACHE,
    "queries": FP8_QUERIES,
    "both": FP8_CACHE + FP8_QUERIES,
}


@pytest.mark.parametrize(("kind", "head_size"), [("e4m3", 80), ("e5m2", 64), ("queries", 96), ("both", 128)])
def test_each_format_matches_the_emulation(quire, kind, head_size):
    scales = cache_scales(q_scale=0.031, k_scale=0.021, v_scale=0.013)
    folder = quire.save(tiny_model("qwen3", rope_theta=1e6, head_dim=head_size).changed(tensors=scales))
    for path in PATHS:
        assert_loses_no_more_than_rounding(quire, folder, "bfloat16", path, FORMATS[kind])
    if quire.device == "cpu":
        assert_rounds_alike(quire, folder, FORMATS[kind])


def test_queries_are_in_fp8_by_default_only_with_a_scale_an_e4m3_cache_and_sm90(quire, qwen2):
    def fp8_queries(folder, *flags):
        assert quire.run(folder, *flags, dtype="bfloat16") == 0, quire.log
        return ["fp8_e4m3 queries" in text for text in formats(quire)]

    scales = {"model.layers.1.self_attn.q_scale": torch.tensor(0.03)}
    folder = quire.save(qwen2.changed(tensors=scales | cache_scales(kv_scale=0.02)))
    assert fp8_queries(folder, *FP8_CACHE) == [False, "tier sm90" in quire.log]
    for flags in [(), E5M2_CACHE, (*FP8_CACHE, "--query-dtype", "model")]:
        assert fp8_queries(folder, *flags) == [False, False]


@pytest.mark.parametrize("path", PATHS)
def test_F2_an_offset_removes_a_large_bias_on_slow_channels(quire, qwen2, path):
    usual = kl(quire, quire.save(qwen2), *FP8_CACHE, path=path)
    biased = quire.save(with_channels(qwen2, "k_proj.bias", SLOWEST, 100))
    assert kl(quire, biased, *FP8_CACHE, path=path) <= 1.5 * usual
    assert [text.startswith("fp8_e4m3 cache") for text in formats(quire)] == [True, True]


def test_an_offset_removes_a_constant_that_no_bias_shows(quire):
    """All embeddings share a channel, which the keys' slowest channels read."""
    model = tiny_model("mistral", rope_theta=1e6, num_hidden_layers=1)
    model.tensors["model.embed_tokens.weight"] = model.tensors["model.embed_tokens.weight"].sign() / 4
    model.tensors["model.embed_tokens.weight"][:, 0] = 0.25
    usual = kl(quire, quire.save(model), *FP8_CACHE)
    model.tensors["model.layers.0.self_attn.k_proj.weight"].view(-1, 64, 256)[:, SLOWEST, 0] = 100
    assert kl(quire, quire.save(model), *FP8_CACHE) <= 1.5 * usual


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("layer", [0, 1])
def test_F2_a_layer_with_a_large_bias_on_fast_channels_keeps_16_bits(quire, qwen2, layer, path):
    # No query reads those channels, or attention would be so sharp that nothing else showed.
    model = with_channels(qwen2, "q_proj.bias", FASTEST, 0)
    for name in (name for name in model.tensors if name.endswith("q_proj.weight")):
        model.tensors[name] = model.tensors[name].clone()
        model.tensors[name].view(-1, 64, 256)[:, FASTEST] = 0
    usual = kl(quire, quire.save(model), *FP8_CACHE, path=path)
    biased = quire.save(with_channels(model, "k_proj.bias", FASTEST, 100, [layer]))
    assert kl(quire, biased, *FP8_CACHE, path=path) < usual
    assert formats(quire)[layer].startswith("float16 cache (no FP8: its biases")
    assert formats(quire)[1 - layer].startswith("fp8_e4m3 cache")


@pytest.mark.parametrize(
    ("family", "tensor", "channels", "context", "wide"),
    [
        ("qwen2", "k_proj.bias", [24, 56], 512, False),
        ("qwen2", "k_proj.bias", [24, 56], 131072, True),
        ("qwen2", "q_proj.bias", SLOWEST, 512, True),
        ("qwen3", "k_norm.weight", SLOWEST, 512, True),
    ],
    ids=["still in a short context", "turning in a long one", "query bias", "key norm"],
)
def test_inspect_tells_which_layers_keep_16_bits(quire, family, tensor, channels, context, wide):
    model = tiny_model(family, rope_theta=1e6, max_position_embeddings=context)
    folder = quire.save(with_channels(model, tensor, channels, 100, [1]))
    # A token takes 2 x 64 bytes a KV head in FP8, and so the budget is 384 tokens unless a layer takes twice that.
    budget = 384 * 2 * 2 * 64 * model.config["num_key_value_heads"]
    quire.inspect(folder, *FP8_CACHE, "--max-model-len", 200, "--kv-cache-memory-bytes", budget)
    assert ["no FP8" in text for text in formats(quire)] == [False, wide]
    assert f"{256 if wide else 384} tokens in" in quire.log


def test_biases_that_are_fused_on_disk_count_too(quire, qwen2):
    model = with_channels(qwen2, "k_proj.bias", FASTEST, 100, [1])
    for layer in range(2):
        for kind in ("weight", "bias"):
            name = f"model.layers.{layer}.self_attn.{{}}_proj.{kind}"
            model.tensors[name.format("qkv")] = torch.cat([model.tensors.pop(name.format(part)) for part in "qkv"])
    quire.inspect(quire.save(model), *FP8_CACHE)
    assert ["no FP8" in text for text in formats(quire)] == [False, True]


@pytest.mark.parametrize("scales", [{}, {"k_scale": 0.01, "v_scale": 1.0}], ids=["no scales", "from before the norm"])
def test_keys_that_a_norm_makes_large_do_not_clip(quire, scales):
    model = tiny_model("qwen3")
    usual = kl(quire, quire.save(model), *FP8_CACHE)
    large = quire.save(rescaled(model, "norm", 1024).changed(tensors=cache_scales(**scales)))
    assert kl(quire, large, *FP8_CACHE) <= 1.5 * usual
    assert all("raised for large keys" in text for text in formats(quire))
    assert not quire.warnings()


def test_keys_that_will_clip_get_a_warning(quire):
    assert quire.run(quire.save(rescaled(tiny_model("mistral"), "proj", 1024)), *FP8_CACHE, dtype="bfloat16") == 0
    assert ["clips them at 448" in line for line in quire.warnings()] == [True, True]


def test_calibrated_scales_leave_room_for_the_transform(quire):
    """Keys and queries whose channels are all about equal, which the transform gathers into one."""
    model = tiny_model("mistral", rope_theta=1e30, num_hidden_layers=1)
    for name in ("q_proj", "k_proj"):
        weight = model.tensors[f"model.layers.0.self_attn.{name}.weight"].view(-1, 64, 256)
        weight[:] = weight[:, :1].clone() / 2
    folder = quire.save(model)

    reference = load_pretrained(folder)
    scales = {}

    def calibrate(kind):
        def hook(_, inputs, output):
            name = f"model.layers.0.self_attn.{kind}_scale"
            scales[name] = torch.maximum(output.abs().max().cpu() / 448, scales.get(name, torch.zeros(())))

        getattr(reference.model.layers[0].self_attn, f"{kind}_proj").register_forward_hook(hook)

    for kind in "qkv":
        calibrate(kind)
    Reference(reference, quire.windows(folder))
    roomy = {name: 8 * scale for name, scale in scales.items()}  # these round alike, and cannot clip
    tight, loose = (kl(quire, quire.save(model.changed(tensors=t)), *FP8_CACHE, *FP8_QUERIES) for t in (scales, roomy))
    assert tight <= 1.05 * loose


def test_no_limit_bears_on_the_offsets(quire, qwen2):
    """In steps of one token, so that a GPU sums alike in all."""
    folder = quire.save(with_channels(qwen2, "k_proj.bias", SLOWEST, 100))
    flags = [*FP8_CACHE, "--window", "8", "--max-tokens", "32", "--batch-size", "1"]
    tiny = ["--max-model-len", "9", "--max-num-seqs", "1", "--max-num-batched-tokens", "1", "--block-size", "16"]
    large = ["--max-model-len", "512", "--max-num-seqs", "8", "--max-num-batched-tokens", "512", "--block-size", "128"]
    logits = [quire.logits(folder, *flags, *limits, dtype="bfloat16", path="decode") for limits in (tiny, large)]
    np.testing.assert_array_equal(*logits)


def test_a_probe_that_meets_a_nan_leaves_no_offset(quire, qwen2):
    """The probe has tokens that the text lacks."""
    model = qwen2.changed(tensors={"model.embed_tokens.weight": qwen2.tensors["model.embed_tokens.weight"].clone()})
    folder = quire.save(model)
    usual = kl(quire, folder, *FP8_CACHE)
    unused = sorted(set(range(259)) - {token for window in quire.windows(folder) for token in window})
    model.tensors["model.embed_tokens.weight"][unused] = torch.nan
    assert kl(quire, quire.save(model), *FP8_CACHE) <= 1.5 * usual
