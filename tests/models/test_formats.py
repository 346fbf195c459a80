"""Each FP8 format against Transformers on the dequantized weights. With QUIRE_TEST_DEVICE=cuda, on a GPU."""

import json
import re
from functools import cache

import formats
import numpy as np
import pytest
import torch
from accuracy_reference import Emulation, Reference, load_pretrained, read_windows
from accuracy_runs import measure
from formats_write import as_fnuz
from support.fp8_checkpoints import Scheme, compressed_tensors, fp8, modelopt, quantize, quark
from support.tiny_models import tiny_model

STATIC = Scheme("tensor", "static")
DYNAMIC = Scheme("channel", "token")
BLOCKS = Scheme("block", "group")
QKV = ("q_proj", "k_proj", "v_proj")
WIDE_K = {
    "ignored": ["lm_head", "model.layers.0.self_attn.k_proj"],
    "runs_with": {f"0.self_attn.{part}": None for part in QKV},
}
DEQUANTIZED = "dequantized, since the parts"
# The dialect, the scheme, the rest of `quantize`'s arguments, and what the log must say.
CASES = {
    "fp8 static": (fp8, STATIC, {}, "by tensor"),
    "fp8 dynamic": (fp8, Scheme("tensor", "token"), {}, "by tensor"),
    "F6 fp8 block": (fp8, BLOCKS, {}, "by block"),
    "compressed block": (compressed_tensors, BLOCKS, {}, "by block"),
    "compressed channel static": (compressed_tensors, Scheme("channel", "static"), {}, "by channel"),
    "compressed weights alone": (compressed_tensors, Scheme("channel", None), {}, "by channel"),
    "modelopt static": (modelopt, STATIC, {}, "by tensor"),
    "modelopt channel": (modelopt, DYNAMIC, {}, "by channel"),
    "modelopt block": (modelopt, Scheme("block", None), {}, "by block"),
    "quark channel": (quark, DYNAMIC, {}, "by channel"),
    "quark fnuz": (quark, STATIC, {"fnuz": True}, "by tensor"),
    "head": (compressed_tensors, BLOCKS, {"ignored": [], "runs_with": {"lm_head": None}}, "; dequantized"),
    "F5 one part ignored": (fp8, STATIC, WIDE_K, DEQUANTIZED),
    "F5 tensor with channel": (
        quark,
        STATIC,
        {"others": {"k_proj": DYNAMIC}, "runs_with": dict.fromkeys(QKV, "token")},
        "by channel",
    ),
    "F5 tensor with block": (
        compressed_tensors,
        BLOCKS,
        {"others": {"gate_proj": STATIC}, "runs_with": {"gate_proj": "group"}},
        "by block",
    ),
    "F5 channel with block": (
        compressed_tensors,
        BLOCKS,
        {"others": {"v_proj": DYNAMIC}, "runs_with": dict.fromkeys(QKV)},
        DEQUANTIZED,
    ),
    "F5 fused with one scale": (modelopt, STATIC, {"fused": "whole"}, "by tensor"),
    "F5 fused with a scale a part": (fp8, STATIC, {"fused": "parts"}, "by tensor"),
    "F5 fused with blocks across parts": (fp8, BLOCKS, {"fused": "whole"}, "by block"),
}


@cache
def model():
    """It has biases, and its k, v, gate, up and down all end in a partial block."""
    return tiny_model("qwen2")


def checkpoint(case):
    dialect, scheme, options, _ = CASES[case]
    return quantize(model(), dialect, scheme, **options)


def references(quire, quantized, dtype):
    """Transformers in float32 on the dequantized weights, without and with the roundings that Quire is to make."""
    folder = quire.save(quantized.dequantized)
    emulation = Emulation.load(folder)
    exact = Reference(emulation.model, quire.windows(folder))
    emulation.add_roundings(dtype, fp8_cache=False)
    for name, module in emulation.model.named_modules():
        if rounding := quantized.roundings.get(name):
            module.register_forward_pre_hook(lambda _, inputs, rounding=rounding: rounding(inputs[0]), prepend=True)
        elif isinstance(module, torch.nn.Linear):
            module.weight.copy_(module.weight.to(getattr(torch, dtype)))
    return exact, Reference(emulation.model, quire.windows(folder))


@pytest.mark.parametrize("case", CASES)
def test_float32_rounds_as_the_reference_does(quire, case):
    quantized = checkpoint(case)
    logits = quire.logits(quire.save(quantized.stored))
    exact, rounded = references(quire, quantized, "float32")
    if quantized.roundings:  # only a near-tie can round another way
        assert measure(rounded, logits).kl <= 0.1 * measure(exact, rounded).kl
    else:
        np.testing.assert_allclose(logits, exact[:].cpu(), atol=2e-4)


@pytest.mark.parametrize("case", CASES)
def test_16_bits_lose_no_more_than_rounding(quire, case):
    quantized = checkpoint(case)
    folder = quire.save(quantized.stored)
    exact, rounded = references(quire, quantized, "bfloat16")
    for path in ("prefill", "decode"):
        logits = quire.logits(folder, dtype="bfloat16", path=path)
        assert measure(exact, logits).kl <= 1.5 * measure(exact, rounded).kl, path
    assert CASES[case][-1] in quire.log


@pytest.mark.parametrize(
    "case",
    ["fp8 static", "F6 fp8 block", "modelopt block", "quark channel", "F5 one part ignored", "F5 tensor with block"],
)
def test_random_weights_take_the_declared_format(quire, case):
    folder = quire.save(checkpoint(case).stored)
    (folder / "model.safetensors").unlink()
    assert np.isfinite(quire.logits(folder, "--load-format", "dummy", dtype="bfloat16")).all()
    assert CASES[case][-1] in quire.log


def assert_same_logits(quire, folder, other, *flags):
    np.testing.assert_array_equal(quire.logits(folder, *flags, dtype="bfloat16"), quire.logits(other, dtype="bfloat16"))


def test_modelopt_may_declare_itself_in_its_own_file(quire):
    stored = checkpoint("modelopt static").stored
    folder = quire.save(stored.changed({"quantization_config": None}))
    settings = {"quant_algo": "FP8", "kv_cache_quant_algo": None, "exclude_modules": ["lm_head"]}
    (folder / "hf_quant_config.json").write_text(
        json.dumps({"producer": {"name": "modelopt"}, "quantization": settings})
    )
    assert_same_logits(quire, folder, quire.save(stored))


@pytest.mark.parametrize("spelling", ["act_scale", "activation_scale"])
def test_an_input_scale_has_other_names(quire, spelling):
    stored = checkpoint("fp8 static").stored
    renamed = stored.changed()
    renamed.tensors = {name.replace("input_scale", spelling): tensor for name, tensor in stored.tensors.items()}
    assert_same_logits(quire, quire.save(renamed), quire.save(stored))


def test_a_list_may_leave_the_head_out(quire):
    stored = checkpoint("fp8 static").stored
    unlisted = stored.changed({"quantization_config": fp8({"": STATIC}, [])})
    assert_same_logits(quire, quire.save(unlisted), quire.save(stored))


def test_the_fp8_flag_leaves_an_fp8_checkpoints_ignored_layers_alone(quire):
    folder = quire.save(checkpoint("F5 one part ignored").stored)
    assert_same_logits(quire, folder, folder, "--quantization", "fp8")


def test_fnuz_without_its_largest_code_is_exact(quire):
    stored = checkpoint("quark channel").stored
    assert_same_logits(quire, quire.save(stored.changed(tensors=as_fnuz(stored.tensors))), quire.save(stored))


UP = "model.layers.1.mlp.up_proj"


@pytest.mark.parametrize(
    ("name", "tensor", "said"),
    [
        (f"{UP}.weight_scale_inv", torch.ones(2, 3), "[3, 2]"),
        (f"{UP}.weight_scale_inv", torch.ones(2, 2), "[3, 2]"),
        (f"{UP}.weight_scale_inv", torch.full((3, 2), torch.nan), "finite"),
        (f"{UP}.weight", torch.zeros(336, 256), "float32"),
        (f"{UP}.weight", torch.zeros(336, 256).to(torch.float8_e5m2), "F8_E5M2"),
        (f"{UP}.weight", torch.full((336, 256), torch.nan).to(torch.float8_e4m3fnuz), "NaN"),
        (f"{UP}.input_scale", torch.ones(1), "no use"),
    ],
    ids=["transposed scales", "no edge scales", "NaN scales", "wide", "e5m2", "fnuz NaN", "undeclared scale"],
)
def test_tensors_that_contradict_the_format_are_refused_by_name(quire, name, tensor, said):
    stored = checkpoint("F6 fp8 block").stored.changed(tensors={name: tensor})
    message = quire.refusal(quire.save(stored), dtype="bfloat16")
    assert name in message and said in message


@pytest.mark.parametrize(("share", "status"), [(1.0, 0), (0.7, 1)])
def test_the_benchmark_holds_quire_to_the_recorded_figure(quire, monkeypatch, capsys, share, status):
    quantized = checkpoint("quark channel")
    original = model().save(quire.folder / formats.ORIGINAL)
    quire.text = quire.text.rename(quire.folder / formats.TEXT)
    windows = read_windows(original, quire.text, formats.WINDOW, 300)
    monkeypatch.setattr(quire, "windows", lambda _: windows)
    kl = measure(Reference(load_pretrained(original), windows), references(quire, quantized, "bfloat16")[1]).kl
    record = {"library": "torch", "kl": share * kl, "tokens": 300, "flags": []}
    (quantized.stored.save(quire.folder / "tiny") / formats.RECORD).write_text(json.dumps(record))
    monkeypatch.setattr("sys.argv", ["formats.py", str(quire.folder), "--device", "cpu"])
    assert formats.main() == status
    assert re.search(r"^tiny .* \d\.\d{3}  ", capsys.readouterr().out, re.MULTILINE)
