"""Families and RoPE scalings beyond Llama's, against Transformers. A GPU runs all but the float32 cases."""

import json

import numpy as np
import pytest
import torch
from accuracy_reference import DEVICE, Reference, load_pretrained, round_fp8
from support.integer_checkpoints import Scheme, declaration, quantize_matrix
from support.roundings import FP8_CACHE
from support.tiny_models import COMMON, LLAMA, TinyModel, random_model
from transformers import AutoConfig, DynamicCache


def named(architecture, model_type, **keys):
    return {"architectures": [architecture], "model_type": model_type} | keys


def longrope(pairs, **keys):
    short, long = ([1 + step * pair for pair in range(pairs)] for step in (0.02, 0.4))
    return {"type": "longrope", "short_factor": short, "long_factor": long} | keys


YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 64}
# Every window that is scored is longer than the original context, so Transformers too takes the long factors.
PHI3 = COMMON | named("Phi3ForCausalLM", "phi3", pad_token_id=0, original_max_position_embeddings=32)
GEMMA = {key: value for key, value in COMMON.items() if key not in ("hidden_act", "tie_word_embeddings")}
GEMMA |= {"head_dim": 80, "query_pre_attn_scalar": 48, "sliding_window": 37}
GEMMA3 = GEMMA | named("Gemma3ForCausalLM", "gemma3_text", num_hidden_layers=3, sliding_window_pattern=2)
SMALL = {key: COMMON[key] for key in ("vocab_size", "torch_dtype", "bos_token_id", "eos_token_id")}
GPT2 = SMALL | named("GPT2LMHeadModel", "gpt2", n_embd=192, n_head=3, n_layer=2, n_positions=150)
OPT = SMALL | named("OPTForCausalLM", "opt", hidden_size=192, num_attention_heads=3, num_hidden_layers=2, ffn_dim=336)
MULTIPLIERS = {"embedding_multiplier": 3.0, "residual_multiplier": 0.22, "attention_multiplier": 0.07}

CONFIGS = {
    "granite": COMMON | named("GraniteForCausalLM", "granite", logits_scaling=1.7, mlp_bias=True, **MULTIPLIERS),
    "phi3": PHI3 | {"rope_scaling": longrope(32), "sliding_window": 37},
    "phi4-mini": PHI3 | {"rope_scaling": longrope(24), "partial_rotary_factor": 0.75, "tie_word_embeddings": True},
    "gemma2": GEMMA
    | named(
        "Gemma2ForCausalLM", "gemma2", attn_logit_softcapping=3.0, final_logit_softcapping=9.0, attention_bias=True
    ),
    "gemma3": GEMMA3 | {"rope_scaling": {"rope_type": "linear", "factor": 4.0}, "rope_local_base_freq": 90.0},
    "gpt2": GPT2 | {"layer_norm_epsilon": 0.01},
    "opt": OPT,
}
VARIANTS = {
    "linear": COMMON | LLAMA | {"rope_scaling": {"type": "linear", "factor": 2.5}},
    "yarn": COMMON | LLAMA | {"rope_scaling": YARN},
    "yarn-tuned": COMMON
    | LLAMA
    | {"rope_scaling": YARN | {"beta_fast": 6, "beta_slow": 0.5, "truncate": False, "mscale": 2, "mscale_all_dim": 1}},
    "phi3-su": PHI3 | {"rope_scaling": longrope(32, type="su", attention_factor=0.8)},
    "gemma3-defaults": {key: value for key, value in GEMMA3.items() if key != "rope_theta"},
    "gpt2-scales": GPT2 | {"n_inner": 80, "scale_attn_by_inverse_layer_idx": True, "activation_function": "gelu"},
    "opt-no-bias": OPT | {"enable_bias": False, "tie_word_embeddings": False},
}


def save(quire, name):
    return quire.save(random_model((CONFIGS | VARIANTS)[name]))


@torch.no_grad()
def run(model, windows, cache=DynamicCache):
    inputs = [torch.tensor([window[:-1]], device=DEVICE) for window in windows]
    return torch.cat([model(ids, past_key_values=cache()).logits[0] for ids in inputs]).float().cpu()


def assert_matches(quire, folder, *flags, **options):
    expected = run(load_pretrained(folder), quire.windows(folder))
    np.testing.assert_allclose(quire.logits(folder, *flags, **options), expected, atol=2e-4)


@pytest.mark.parametrize("name", CONFIGS | VARIANTS)
def test_float32_matches_transformers(quire, name):
    folder = save(quire, name)
    model = load_pretrained(folder)
    expected = run(model, quire.windows(folder))
    for path in ("prefill", "decode"):
        np.testing.assert_allclose(quire.logits(folder, path=path), expected, atol=2e-4, err_msg=path)
    np.testing.assert_allclose(Reference(model, quire.windows(folder))[:].cpu(), expected, atol=2e-4)


class Fp8Cache(DynamicCache):
    def update(self, keys, values, *arguments, **options):
        rounded = (round_fp8(x.float(), torch.ones((), device=x.device)).to(x.dtype) for x in (keys, values))
        return super().update(*rounded, *arguments, **options)


@pytest.mark.parametrize("name", CONFIGS | VARIANTS)
def test_16_bits_and_an_fp8_cache_lose_no_more_than_in_transformers(quire, name):
    folder = save(quire, name)
    model, windows = load_pretrained(folder), quire.windows(folder)
    exact = run(model, windows).log_softmax(-1)
    assert exact.exp().amax(-1).mean() < 0.9, "a model that is certain has no KL to compare"

    def kl(logits):
        return (exact.exp() * (exact - torch.as_tensor(logits).log_softmax(-1))).sum(-1).mean()

    for parameter in model.parameters():  # not the buffers, which hold RoPE's frequencies
        parameter.data = parameter.data.bfloat16()
    assert kl(quire.logits(folder, dtype="bfloat16")) <= 1.5 * kl(run(model, windows))
    assert kl(quire.logits(folder, *FP8_CACHE, dtype="bfloat16", path="decode")) <= 1.5 * kl(
        run(model, windows, Fp8Cache)
    )
    assert ("key offsets" in quire.log) == (name != "gemma2")


@pytest.mark.parametrize("name", ["phi4-mini", "gemma3"])
def test_M3_a_config_that_transformers_rewrote_reads_alike(quire, name):
    folder = save(quire, name)
    old = quire.logits(folder, dtype="bfloat16")
    AutoConfig.from_pretrained(folder).save_pretrained(folder)
    assert "rope_parameters" in json.loads((folder / "config.json").read_text())
    np.testing.assert_array_equal(quire.logits(folder, dtype="bfloat16"), old)


def test_longrope_takes_the_long_factors_only_for_a_longer_context(quire):
    model = random_model(CONFIGS["phi3"] | {"original_max_position_embeddings": 200})
    folder = quire.save(model)
    quire.inspect(folder)
    assert "LongRoPE: the short factors" in quire.log
    assert_matches(quire, folder, "--max-model-len", "200")
    rope = model.config["rope_scaling"]
    always_long = quire.save(model.changed({"rope_scaling": rope | {"short_factor": rope["long_factor"]}}))
    np.testing.assert_array_equal(quire.logits(folder, "--max-model-len", "201"), quire.logits(always_long))


@pytest.mark.parametrize(("name", "prefix"), [("gpt2", "transformer."), ("opt", "model.")])
def test_a_checkpoint_of_the_base_model_loads(quire, name, prefix):
    folder, model = save(quire, name), random_model(CONFIGS[name])
    tensors = {key.removeprefix(prefix): tensor for key, tensor in model.tensors.items()}
    if name == "gpt2":
        tensors |= {"h.0.attn.bias": torch.ones(1, 1, 150, 150).tril(), "h.0.attn.masked_bias": torch.tensor(-1e4)}
    base = quire.save(TinyModel(model.config, tensors))
    np.testing.assert_array_equal(quire.logits(base, dtype="float16"), quire.logits(folder, dtype="float16"))


@pytest.mark.parametrize(
    ("name", "config", "tensors", "message"),
    [
        ("opt", {"do_layer_norm_before": False}, {}, "do_layer_norm_before = false is not supported"),
        ("opt", {"word_embed_proj_dim": 64}, {}, "word_embed_proj_dim = 64 is not supported"),
        ("opt", {}, {"model.decoder.final_layer_norm.bias": None}, "no tensor model.decoder.final_layer_norm.bias"),
        ("gpt2", {"add_cross_attention": True}, {}, "add_cross_attention"),
        ("gpt2", {}, {"transformer.h.1.mlp.c_fc.weight": torch.zeros(768, 192)}, "but config.json implies [192, 768]"),
        ("gemma3", {"use_bidirectional_attention": True}, {}, "use_bidirectional_attention"),
        ("granite", {"residual_multiplier": 0}, {}, "residual_multiplier must be above 0"),
        ("phi3", {"rope_scaling": longrope(31)}, {}, "short_factor must be a list of 32 numbers"),
    ],
)
def test_what_cannot_run_is_refused_by_name(quire, name, config, tensors, message):
    assert message in quire.refusal(quire.save(random_model(CONFIGS[name]).changed(config, tensors)), dtype="bfloat16")


def test_only_gpt2_narrows_float32_to_float16(quire):
    for name, stored, chosen in [
        ("gpt2", None, "float16"),
        ("gpt2", "bfloat16", "bfloat16"),
        ("opt", "float32", "bfloat16"),
    ]:
        quire.inspect(quire.save(random_model(CONFIGS[name]).changed({"torch_dtype": stored})))
        assert f" in {chosen};" in quire.log


def test_gptq_packs_gpt2_as_it_packs_any_model(quire):
    model = random_model(CONFIGS["gpt2"])
    scheme = Scheme("gptq", group=64)
    stored, plain = {}, {}
    for name, weight in model.tensors.items():
        if ".c_" in name and name.endswith(".weight"):  # which alone is stored as [inputs, outputs]
            tensors, values = quantize_matrix(weight.float().T, scheme, torch.Generator().manual_seed(0))
            stored |= {name: None} | {name.removesuffix("weight") + end: tensor for end, tensor in tensors.items()}
            plain[name] = values.T.contiguous()
    folder = quire.save(model.changed({"quantization_config": declaration({"": scheme}, ["lm_head"])}, stored))
    expected = run(load_pretrained(quire.save(model.changed(tensors=plain))), quire.windows(folder))
    np.testing.assert_allclose(quire.logits(folder), expected, atol=2e-4)


def test_gemma_refuses_float16(quire):
    assert "--dtype bfloat16" in quire.refusal(save(quire, "gemma2"), dtype="float16")


def test_learned_positions_cannot_be_exceeded(quire, monkeypatch):
    monkeypatch.setenv("VLLM_ALLOW_LONG_MAX_MODEL_LEN", "1")
    assert "150 positions" in quire.refusal(save(quire, "gpt2"), "--max-model-len", "151", dtype="float16")
