#!/usr/bin/env python3
"""Write a full-size checkpoint with seeded random weights, in the format that its config.json declares.

Every engine then loads the same files. A dummy load is no substitute: its near-zero weights draw less power, so the
GPU clocks higher, and a mixture of experts sends every token to the same few experts.

    make_checkpoint.py benchmarks/models/llama-3.1-8b-instruct-fp8 /tmp/llama [--layers 2]
"""

import argparse
import json
import string
from collections.abc import Iterator
from pathlib import Path

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
FP8_MAX = 448.0
QUERY_GAIN = 3  # makes attention peaked, as in a trained model, so that a fault in it changes the logits
Tensors = dict[str, torch.Tensor]


class Weights:
    def __init__(self, config: dict) -> None:
        self.config = config
        self.quant = config.get("quantization_config", {})
        self.dtype = getattr(torch, config["torch_dtype"])
        self.rng = torch.Generator(DEVICE).manual_seed(0)

    def normal(self, std: float, *shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=self.rng, device=DEVICE) * std

    def norm(self, name: str, size: int, gain: float = 1) -> Tensors:
        return {f"{name}.weight": (gain * (1 + self.normal(0.05, size))).to(self.dtype)}

    def plain(self, name: str, rows: int, cols: int, std: float) -> Tensors:
        return {f"{name}.weight": self.normal(std, rows, cols).to(self.dtype)}

    def linear(self, name: str, rows: int, cols: int, gain: float = 1, input_max: float = 8) -> Tensors:
        std = gain / cols**0.5
        method = self.quant.get("quant_method")
        if method is None:
            return self.plain(name, rows, cols, std)
        parts = (
            self.int4(method, rows, cols, std) if method in ("awq", "gptq") else self.fp8(rows, cols, std, input_max)
        )
        return {f"{name}.{key}": value for key, value in parts.items()}

    def fp8(self, rows: int, cols: int, std: float, input_max: float) -> Tensors:
        weight = self.normal(std, rows, cols)
        groups = self.quant.get("config_groups", {}).values()
        if block := self.quant.get("weight_block_size"):
            grid = torch.nn.functional.max_pool2d(weight.abs()[None], block, ceil_mode=True)[0] / FP8_MAX
            scale = grid.repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)[:rows, :cols]
            scales = {"weight_scale_inv": grid}
        elif any(group["weights"]["strategy"] == "channel" for group in groups):
            scale = weight.abs().amax(1, keepdim=True) / FP8_MAX
            scales = {"weight_scale": scale}
        else:
            scale = weight.abs().max().reshape(1) / FP8_MAX
            scales = {"weight_scale": scale, "input_scale": torch.tensor([input_max / FP8_MAX])}
        return {"weight": (weight / scale).clamp(-FP8_MAX, FP8_MAX).to(torch.float8_e4m3fn)} | scales

    def int4(self, method: str, rows: int, cols: int, std: float) -> Tensors:
        spread, group = 2.5, self.quant["group_size"]
        shape = (cols, rows // 8) if method == "awq" else (cols // 8, rows)
        packed = torch.zeros(shape, dtype=torch.int32, device=DEVICE)
        for shift in range(0, 32, 4):
            packed |= (self.normal(spread, *shape) + 8).round().clamp(0, 15).int() << shift
        zero_word = 0x88888888 - 2**32 if method == "awq" else 0x77777777  # GPTQ stores each zero point minus one
        parts = {
            "qweight": packed,
            "qzeros": torch.full((cols // group, rows // 8), zero_word, dtype=torch.int32),
            "scales": ((1 + self.normal(0.1, cols // group, rows)) * std / spread).half(),
        }
        if method == "gptq":
            parts["g_idx"] = torch.arange(cols, dtype=torch.int32) // group
        return parts

    def mlp(self, prefix: str, names: tuple[str, str, str], width: int, gain: float) -> Tensors:
        hidden = self.config["hidden_size"]
        gate, up, down = (f"{prefix}.{name}" for name in names)
        return (
            self.linear(gate, width, hidden)
            | self.linear(up, width, hidden)
            | self.linear(down, hidden, width, gain, 24)
        )

    def layer(self, index: int) -> Tensors:
        c, at = self.config, f"model.layers.{index}"
        hidden, heads = c["hidden_size"], c["num_attention_heads"]
        head = c.get("head_dim") or hidden // heads
        gain = (2 * c["num_hidden_layers"]) ** -0.5  # keeps the token's own embedding visible to the routers
        out = self.norm(f"{at}.input_layernorm", hidden) | self.norm(f"{at}.post_attention_layernorm", hidden)
        out |= self.linear(f"{at}.self_attn.q_proj", heads * head, hidden, QUERY_GAIN)
        out |= self.linear(f"{at}.self_attn.o_proj", hidden, heads * head, gain)
        for kind in "kv":
            out |= self.linear(f"{at}.self_attn.{kind}_proj", c["num_key_value_heads"] * head, hidden)
        if self.quant.get("kv_cache_scheme"):
            out[f"{at}.self_attn.kv_scale"] = torch.tensor(8 / FP8_MAX)
        if c["model_type"].startswith("qwen3"):
            out |= self.norm(f"{at}.self_attn.q_norm", head, QUERY_GAIN) | self.norm(f"{at}.self_attn.k_norm", head)

        usual = ("gate_proj", "up_proj", "down_proj")
        if c["model_type"] == "mixtral":
            block, names, count, width = (
                "block_sparse_moe",
                ("w1", "w3", "w2"),
                c["num_local_experts"],
                c["intermediate_size"],
            )
        elif c["model_type"] == "qwen3_moe":
            block, names, count, width = "mlp", usual, c["num_experts"], c["moe_intermediate_size"]
        else:
            return out | self.mlp(f"{at}.mlp", usual, c["intermediate_size"], gain)
        out |= self.plain(f"{at}.{block}.gate", count, hidden, hidden**-0.5)
        for expert in range(count):
            out |= self.mlp(f"{at}.{block}.experts.{expert}", names, width, gain)
        return out

    def shards(self) -> Iterator[Tensors]:
        vocab, hidden = self.config["vocab_size"], self.config["hidden_size"]
        tied, head_std = self.config.get("tie_word_embeddings"), 2 * hidden**-0.5
        # As a head, embeddings of size 1 would give all probability to the last token, whatever the layers compute.
        ends = self.plain("model.embed_tokens", vocab, hidden, head_std if tied else 1) | self.norm(
            "model.norm", hidden
        )
        if not tied:
            ends |= self.plain("lm_head", vocab, hidden, head_std)
        yield ends
        yield from map(self.layer, range(self.config["num_hidden_layers"]))


def write_tokenizer(size: int, folder: Path) -> None:
    """A byte-level BPE of made-up words, as large as the model's vocabulary."""
    tokens, merges = sorted(pre_tokenizers.ByteLevel.alphabet()), []
    stems = ["Ġ"]
    for stem in stems:  # grows as it is read, so shorter words come first
        for letter in string.ascii_lowercase[: size - len(tokens)]:
            merges.append((stem, letter))
            tokens.append(stem + letter)
            stems.append(stem + letter)
    tokenizer = Tokenizer(models.BPE({token: i for i, token in enumerate(tokens)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:"
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("config_dir", type=Path)
    parser.add_argument("output_dir", type=Path)
    parser.add_argument("--layers", type=int, help="keep only this many layers")
    args = parser.parse_args()

    config = json.loads((args.config_dir / "config.json").read_text())
    config["num_hidden_layers"] = args.layers or config["num_hidden_layers"]
    args.output_dir.mkdir(parents=True, exist_ok=True)
    (args.output_dir / "config.json").write_text(json.dumps(config, indent=2))
    write_tokenizer(config["vocab_size"], args.output_dir)

    files: dict[str, str] = {}
    count = config["num_hidden_layers"] + 1
    for number, shard in enumerate(Weights(config).shards(), 1):
        name = f"model-{number:05}-of-{count:05}.safetensors"
        save_file({key: value.cpu() for key, value in shard.items()}, args.output_dir / name, {"format": "pt"})
        files |= dict.fromkeys(shard, name)
    (args.output_dir / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))


if __name__ == "__main__":
    main()
