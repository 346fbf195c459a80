"""Tiny checkpoints with random weights, in which every part of the architecture shows in the logits."""

import json
from dataclasses import dataclass

import torch
from accuracy_reference import FP8_MAX, to_fp8, token_scales
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM

COMMON = {
    "vocab_size": 259,  # no multiple of 8, and more than the tokenizer has
    "hidden_size": 256,
    "intermediate_size": 336,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "hidden_act": "silu",
    "rms_norm_eps": 0.01,
    "rope_theta": 700.0,
    "tie_word_embeddings": False,
    "torch_dtype": "bfloat16",
    "bos_token_id": 257,
    "eos_token_id": 258,
}
LLAMA = {"architectures": ["LlamaForCausalLM"], "model_type": "llama"}
# The original length is so short that each of the three bands has frequencies in it.
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
FAMILIES = {
    "llama3": LLAMA | {"rope_scaling": LLAMA3_ROPE},
    "llama-bias": LLAMA | {"attention_bias": True, "mlp_bias": True, "num_key_value_heads": 4},
    "mistral": {"architectures": ["MistralForCausalLM"], "model_type": "mistral", "sliding_window": None},
    # Qwen2's checkpoints name a window that they do not use.
    "qwen2": {
        "architectures": ["Qwen2ForCausalLM"],
        "model_type": "qwen2",
        "num_key_value_heads": 1,
        "sliding_window": 16,
        "use_sliding_window": False,
    },
    "qwen3": {"architectures": ["Qwen3ForCausalLM"], "model_type": "qwen3", "num_attention_heads": 6, "head_dim": 64},
}
# Attention is peaked, as in a trained model, and no two fused matrices suit one scale.
GAINS = {"q_proj": 2.0, "q_norm": 2.0, "v_proj": 0.6, "o_proj": 0.7, "up_proj": 0.6, "lm_head": 1.5}
GAINS |= {"qkv_proj": 1.4, "c_attn": 1.4}
EMBEDDINGS = ("embed_tokens", "embed_positions", "wte", "wpe")


@dataclass
class TinyModel:
    config: dict
    tensors: dict

    def changed(self, config=None, tensors=None):
        """A copy with these config keys and tensors replaced. A tensor of None is removed."""
        merged = self.tensors | (tensors or {})
        return TinyModel(self.config | (config or {}), {k: v for k, v in merged.items() if v is not None})

    def save(self, folder, shards=1):
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "config.json").write_text(json.dumps(self.config))
        tokenizer = Tokenizer(models.BPE({c: i for i, c in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, []))
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = decoders.ByteLevel()
        tokenizer.save(str(folder / "tokenizer.json"))

        files = {}
        for shard in range(shards):
            file = f"model-{shard + 1:05}-of-{shards:05}.safetensors" if shards > 1 else "model.safetensors"
            names = list(self.tensors)[shard::shards]
            save_file({name: self.tensors[name].clone() for name in names}, folder / file, {"format": "pt"})
            files |= dict.fromkeys(names, file)
        if shards > 1:
            (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
        return folder

    def compressed(self, static, ignore=()):
        """As compressed-tensors FP8: static scales per tensor, or weights per channel and inputs per token."""
        tensors = {}
        for name, weight in self.tensors.items():
            module = name.removesuffix(".weight")
            if not module.endswith("_proj") or module in ignore:
                continue
            scale = token_scales(weight.float())
            scale = scale.max().reshape(1) if static else scale
            tensors |= {name: to_fp8(weight.float(), scale), f"{module}.weight_scale": scale}
            if static:
                largest = {"o_proj": 3.1, "down_proj": 9.0}.get(module.rpartition(".")[2], 5.3)
                tensors[f"{module}.input_scale"] = torch.tensor([largest / FP8_MAX])
        fp8 = {"num_bits": 8, "type": "float", "symmetric": True}
        group = {
            "targets": ["Linear"],
            "weights": fp8 | {"strategy": "tensor" if static else "channel", "dynamic": False},
            "input_activations": fp8 | {"strategy": "tensor" if static else "token", "dynamic": not static},
        }
        quantization = {
            "quant_method": "compressed-tensors",
            "format": "float-quantized",
            "quantization_status": "compressed",
            "config_groups": {"group_0": group},
            "ignore": ["lm_head", *ignore],
        }
        return self.changed({"quantization_config": quantization}, tensors)


def tiny_model(family, **changes):
    return random_model(COMMON | FAMILIES[family] | changes)


def random_model(config):
    """The names and shapes are those that Transformers gives the config."""
    with torch.device("meta"):
        # Transformers edits the dictionaries that it is given.
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**json.loads(json.dumps(config))))
    generator = torch.Generator().manual_seed(0)
    gemma = config["model_type"].startswith("gemma")
    # Gemma multiplies its embeddings. With larger ones, its tied head would be certain of the input token.
    embedding_size = 0.04 if gemma else 0.25
    tensors = {}
    for name, parameter in model.named_parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        module, kind = name.split(".")[-2:]
        if kind == "bias":
            values = 0.2 * noise
        elif parameter.dim() == 1:
            values = (0 if gemma else 1) + 0.2 * noise
        else:
            values = noise * (embedding_size if module in EMBEDDINGS else parameter.shape[-1] ** -0.5)
        tensors[name] = (values * GAINS.get(module, 1)).bfloat16()
    return TinyModel(config, tensors)
