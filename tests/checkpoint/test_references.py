"""The folder reader against the libraries that write such folders."""

import json
import subprocess

import pytest
import torch
from safetensors.torch import save_file
from support.build import program
from transformers import AutoConfig


def probe(*arguments):
    done = subprocess.run([program("checkpoint_probe"), *arguments], capture_output=True, text=True, timeout=60)
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


def test_files_of_the_safetensors_library_read_back_exactly(tmp_path):
    torch.manual_seed(0)
    known = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16, "int32": torch.int32}
    known["fp8_e4m3"] = torch.float8_e4m3fn
    others = {"I64": torch.int64, "U8": torch.uint8, "BOOL": torch.bool, "F64": torch.float64, "I8": torch.int8}
    others |= {"F8_E5M2": torch.float8_e5m2, "F8_E4M3FNUZ": torch.float8_e4m3fnuz, "C64": torch.complex64}
    tensors = {
        f"{label}.é{len(shape)}": (torch.rand(shape) * 100).to(dtype)
        for label, dtype in (known | others).items()
        for shape in [(), (7,), (3, 5), (2, 3, 1), (1, 0, 1, 2)]
    }
    save_file(tensors, tmp_path / "model.safetensors", metadata={"format": "pt"})
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')

    rows = [line.split("\t") for line in probe("tensors", tmp_path)]
    assert [row[0] for row in rows] == sorted(tensors)
    for name, shape, dtype, content in rows:
        label = name.split(".")[0]
        assert json.loads(shape) == list(tensors[name].shape)
        if label in known:
            assert (dtype, content) == (label, bytes(tensors[name].reshape(-1).view(torch.uint8).tolist()).hex())
        else:
            assert (dtype, content) == ("error", f"the tensor {name} has the type {label}, which is not supported")


def test_all_256_codes_of_e4m3fnuz_convert_to_the_values_that_torch_gives(tmp_path):
    def fnuz(codes):
        return torch.tensor(codes, dtype=torch.uint8).view(torch.float8_e4m3fnuz)

    finite = [code for code in range(256) if not fnuz([code]).float().isnan()]
    assert set(range(256)) - set(finite) == {0x80}
    tensors = {f"code {code}": fnuz([code]) for code in range(256)} | {"finite": fnuz(finite)}
    save_file(tensors, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    lines = dict(line.split("\t") for line in probe("fnuz", tmp_path))

    assert "code 128 holds a NaN" in lines["code 128"]
    assert [float(lines[f"code {code}"]) for code in finite] == fnuz(finite).float().tolist()
    # Beside 240, E4M3 lacks the last bit of the smallest values.
    nearest = fnuz(finite).float().to(torch.float8_e4m3fn).float()
    assert [float(value) for value in lines["finite"].split()] == nearest.tolist()
    assert (nearest - fnuz(finite).float()).abs().max() == 2**-10


LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
ALTERNATING = ["sliding_attention", "full_attention"] * 16
VARIANTS = [
    {},
    {"hidden_size": 1024, "num_attention_heads": 64, "tie_word_embeddings": True, "rms_norm_eps": 1e-5},
    {"head_dim": 96, "num_key_value_heads": 4, "num_hidden_layers": 3, "hidden_act": "gelu", "vocab_size": 11},
    {"rope_theta": 1e6, "rope_scaling": None},
    {"rope_theta": 5e5, "rope_scaling": LLAMA3 | {"original_max_position_embeddings": 512}},
    {"rope_theta": 3.0, "rope_parameters": LLAMA3 | {"rope_theta": 5e5, "original_max_position_embeddings": 512}},
    {"rope_scaling": LLAMA3 | {"original_max_position_embeddings": 512}, "rope_parameters": {"rope_theta": 7.0}},
]
QWEN_VARIANTS = [
    {"num_attention_heads": 16, "num_key_value_heads": None},
    {"sliding_window": 64, "max_window_layers": 0},
    {"use_sliding_window": True},
    {"use_sliding_window": True, "sliding_window": None},
    {"use_sliding_window": True, "sliding_window": 64, "max_window_layers": 5},
    {"use_sliding_window": True, "sliding_window": 64, "layer_types": ALTERNATING},
]
OWN_VARIANTS = {
    "llama": [{"num_key_value_heads": None, "head_dim": None}],
    "mistral": [{"sliding_window": None}, {"sliding_window": 64}, {"layer_types": ALTERNATING, "head_dim": 128}],
    "qwen2": QWEN_VARIANTS,
    "qwen3": QWEN_VARIANTS,
}


def as_the_probe_prints(c):
    head_dim = getattr(c, "head_dim", None) or c.hidden_size // c.num_attention_heads
    types = getattr(c, "layer_types", None) or ["sliding_attention"] * c.num_hidden_layers
    rope_keys = ["rope_theta", "factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"]
    return {
        "sizes": [c.vocab_size, c.hidden_size, c.intermediate_size, c.num_hidden_layers]
        + [c.num_attention_heads, c.num_key_value_heads, head_dim, c.max_position_embeddings],
        "eps": c.rms_norm_eps,
        "act": c.hidden_act,
        "tied": c.tie_word_embeddings,
        "windows": [(getattr(c, "sliding_window", 0) or 0) if kind == "sliding_attention" else 0 for kind in types],
        "rope": [c.rope_parameters[key] for key in rope_keys if key in c.rope_parameters],
    }


@pytest.mark.parametrize("model_type", OWN_VARIANTS)
def test_M3_configs_read_as_transformers_reads_and_rewrites_them(tmp_path, model_type):
    for variant in VARIANTS + OWN_VARIANTS[model_type]:
        architectures = {"architectures": [model_type.capitalize() + "ForCausalLM"]}
        (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type} | architectures | variant))
        reference = AutoConfig.from_pretrained(tmp_path)
        reference.save_pretrained(tmp_path / "rewritten")
        ours = [json.loads(line) for line in probe("config", tmp_path, tmp_path / "rewritten")]
        assert ours == [as_the_probe_prints(reference)] * 2, variant
