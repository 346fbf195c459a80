"""The forms that a checkpoint takes, and the ones that must end the start with a clear message."""

import json
import re

import numpy as np
import pytest
import torch
from accuracy_reference import Reference, load_pretrained
from safetensors.torch import load_file, save_file
from support.tiny_models import LLAMA3_ROPE, tiny_model
from transformers import AutoConfig

EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"
WEIGHT = "model.layers.1.mlp.up_proj.weight"


@pytest.fixture(scope="module")
def model():
    return tiny_model("llama3")


def assert_transformers_logits(quire, logits, folder):
    np.testing.assert_allclose(logits, Reference(load_pretrained(folder), quire.windows(folder))[:].cpu(), atol=1e-3)


@pytest.mark.parametrize("head", ["absent", "copy", "different"])
@pytest.mark.parametrize("tied", [True, False])
def test_M1_a_stored_head_is_used_and_a_missing_one_is_tied(quire, model, tied, head):
    stored = {"absent": None, "copy": model.tensors[EMBEDDING], "different": model.tensors[HEAD]}[head]
    logits = quire.logits(quire.save(model.changed({"tie_word_embeddings": tied}, {HEAD: stored})))
    assert bool(quire.warnings()) == ((tied, head) in [(True, "different"), (False, "absent")]), quire.log
    meant = model if head == "different" else model.changed(tensors={HEAD: model.tensors[EMBEDDING]})
    assert_transformers_logits(quire, logits, quire.save(meant))


def test_M2_the_index_decides_where_each_tensor_is(quire, model):
    folder = quire.save(model, shards=3)
    home = json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"][WEIGHT]
    decoy = {WEIGHT: torch.zeros_like(model.tensors[WEIGHT])}
    for shard in folder.glob("*.safetensors"):
        if shard.name != home:
            save_file({name: tensor.clone() for name, tensor in load_file(shard).items()} | decoy, shard)
    save_file(decoy, folder / "consolidated.safetensors")
    np.testing.assert_array_equal(quire.logits(folder), quire.logits(quire.save(model)))


@pytest.mark.parametrize("fault", ["missing", "cut short"])
def test_M2_a_damaged_shard_is_refused(quire, model, fault):
    folder = quire.save(model, shards=3)
    shard = folder / "model-00002-of-00003.safetensors"
    shard.unlink() if fault == "missing" else shard.write_bytes(shard.read_bytes()[:-2])
    message = quire.refusal(folder)
    assert shard.name in message and fault in message


@pytest.mark.parametrize(
    ("name", "tensor"),
    [
        (WEIGHT, None),
        ("model.norm.weight", None),
        (WEIGHT, torch.zeros(256, 336)),
        (EMBEDDING, torch.zeros(258, 256)),
        ("model.layers.0.input_layernorm.weight", torch.ones(255)),
        (WEIGHT, torch.zeros(336, 256, dtype=torch.int32)),
        (WEIGHT, torch.zeros(336, 256, dtype=torch.float8_e4m3fn)),
        ("model.layers.0.self_attn.q_norm.weight", torch.ones(64)),
        ("model.layers.0.mlp.down_proj.bias", torch.ones(256)),
    ],
    ids=["no weight", "no norm", "transposed", "short table", "short norm", "integers", "bare FP8", "extra", "bias"],
)
def test_M2_a_wrong_tensor_is_refused_by_name(quire, model, name, tensor):
    assert name in quire.refusal(quire.save(model.changed(tensors={name: tensor})))


def test_old_checkpoints_may_store_rope_frequencies(quire, model):
    old = model.changed(tensors={"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(32)})
    np.testing.assert_array_equal(quire.logits(quire.save(old)), quire.logits(quire.save(model)))


@pytest.mark.parametrize("family", ["llama3", "qwen3"])
def test_M3_old_and_new_spellings_of_rope_agree(quire, family):
    folder = quire.save(tiny_model(family))
    old = quire.logits(folder)
    AutoConfig.from_pretrained(folder).save_pretrained(folder)
    config = json.loads((folder / "config.json").read_text())
    assert "rope_parameters" in config and "rope_theta" not in config
    np.testing.assert_array_equal(quire.logits(folder), old)


@pytest.mark.parametrize("key", ["rope_scaling", "rope_parameters"])
def test_M3_an_unknown_rope_type_is_refused(quire, model, key):
    config = {"rope_scaling": None} | {key: LLAMA3_ROPE | {"rope_type": "spiral", "rope_theta": 700.0}}
    assert "spiral" in quire.refusal(quire.save(model.changed(config)))


def test_M6_too_little_memory_names_the_longest_context_that_fits(quire, model):
    folder = quire.save(model)
    # A token takes 2 layers x 2 heads x 64 x 2 x 2 bytes, so this is room for 192.
    flags = ["--kv-cache-memory-bytes", "200000", "--block-size", "16"]
    message = quire.refusal(folder, *flags, "--max-model-len", "500", dtype="bfloat16")
    assert re.search(r"\b500\b", message) and re.search(r"\b192\b", message) and "KiB" in message, message
    quire.refusal(folder, *flags, "--max-model-len", "193", dtype="bfloat16")
    assert quire.run(folder, *flags, "--max-model-len", "192", dtype="bfloat16") == 0, quire.log


@pytest.mark.parametrize("value", [float("nan"), float("inf"), 0.0])
@pytest.mark.parametrize("scale", ["mlp.up_proj.weight_scale", "self_attn.k_proj.input_scale", "self_attn.kv_scale"])
def test_F7_an_unusable_scale_fails_the_load(quire, model, scale, value):
    name = f"model.layers.0.{scale}"
    folder = quire.save(model.compressed(static=True).changed(tensors={name: torch.tensor([value])}))
    assert name in quire.refusal(folder, "--kv-cache-dtype", "fp8")


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ({"architectures": ["MambaForCausalLM"], "model_type": "mamba"}, "MambaForCausalLM"),
        ({"hidden_act": "mish"}, "mish"),
        ({"num_key_value_heads": 3}, "num_key_value_heads"),
    ],
)
def test_what_is_not_built_is_refused_by_name(quire, model, config, named):
    assert named in quire.refusal(quire.save(model.changed(config)))
