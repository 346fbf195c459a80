"""What Quire's logits are compared with: Transformers in float32, as it is or with Quire's roundings put in."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from accuracy_attention import AttentionRounding, key_offsets
from accuracy_experts import separate_experts, usual_name
from safetensors.torch import load_file
from tokenizers import Tokenizer
from torch import Tensor, nn
from transformers import AttentionInterface, AutoConfig, AutoModelForCausalLM

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
FP8_MAX = 448.0
BLOCK = 128
Rounding = Callable[[Tensor], Tensor]

torch.set_float32_matmul_precision("highest")  # no TF32


def read_windows(model: Path, text: Path, size: int, max_tokens: int) -> list[list[int]]:
    """The token ids that `quire perplexity` scores."""
    tokenizer = Tokenizer.from_file(str(model / "tokenizer.json"))
    ids = tokenizer.encode(text.read_bytes().decode("utf-8-sig"), add_special_tokens=False).ids[:max_tokens]
    return [ids[start : start + size] for start in range(0, len(ids) - 1, size)]


class Reference:
    """Logits of [positions, vocabulary]. They take gigabytes, so each slice is made from the last hidden states."""

    @torch.no_grad()
    def __init__(self, model: nn.Module, windows: list[list[int]]) -> None:
        ids = [torch.tensor(window, device=DEVICE) for window in windows]
        self.targets = torch.cat([window[1:] for window in ids])
        self.hidden = torch.cat([model.base_model(window[None, :-1], use_cache=False)[0][0] for window in ids])
        self.head = model.lm_head.weight.detach()
        self.divisor = getattr(model.config, "logits_scaling", 1)
        self.cap = getattr(model.config, "final_logit_softcapping", None)
        self.shape = (len(self.hidden), len(self.head))

    def __getitem__(self, positions: slice) -> Tensor:
        logits = (self.hidden[positions] / self.divisor) @ self.head.T
        return self.cap * (logits / self.cap).tanh() if self.cap else logits


def load_pretrained(folder: Path) -> nn.Module:
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    if getattr(model.config, "attn_logit_softcapping", None):
        model.set_attn_implementation("eager")  # the default leaves the cap out
    return model.to(DEVICE).eval()


def token_scales(values: Tensor) -> Tensor:
    return values.abs().amax(-1, keepdim=True).clamp(min=1e-12) / FP8_MAX


def to_fp8(values: Tensor, scale: Tensor) -> Tensor:
    return (values / scale).clamp(-FP8_MAX, FP8_MAX).to(torch.float8_e4m3fn)


def round_fp8(values: Tensor, scale: Tensor | None = None) -> Tensor:
    """Without a scale, each row gets its own."""
    scale = token_scales(values) if scale is None else scale
    return to_fp8(values, scale).float() * scale


def round_groups(values: Tensor) -> Tensor:
    return torch.cat([round_fp8(group) for group in values.float().split(BLOCK, -1)], -1).to(values.dtype)


def by_block(weight: Tensor, scale: Tensor) -> bool:
    return scale.dim() == 2 and len(scale) < len(weight)


def widen_4_bits(tensors: dict[str, Tensor], module: str, awq: bool) -> None:
    """Replaces a module's AWQ or GPTQ (v1) tensors with its weight."""
    shifts = 4 * torch.tensor([0, 4, 1, 5, 2, 6, 3, 7] if awq else range(8), device=DEVICE)

    def unpack(words: Tensor) -> Tensor:
        return (words[..., None] >> shifts & 15).flatten(1)

    words, zero_words, scales = (tensors.pop(f"{module}.{end}") for end in ("qweight", "qzeros", "scales"))
    codes = unpack(words) if awq else unpack(words.T).T  # [inputs, outputs]
    zeros = unpack(zero_words if awq else zero_words + 0x11111111)
    groups = tensors.pop(f"{module}.g_idx", torch.arange(len(codes), device=DEVICE) * len(scales) // len(codes))
    tensors[f"{module}.weight"] = ((codes - zeros[groups]) * scales[groups]).T.contiguous()


def attention(
    module: nn.Module, q: Tensor, k: Tensor, v: Tensor, mask: None, scaling: float, **options: Any
) -> tuple[Tensor, None]:
    """Causal attention over [1, heads, tokens, size], after the module's roundings if it has any."""
    if hasattr(module, "rounding"):
        q, k, v = module.rounding(q, k, v)
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    hidden = torch.full((q.shape[2],) * 2, -torch.inf, device=q.device)
    window = None if options.get("probe") else options.get("sliding_window")
    scores = q @ k.mT * scaling + (hidden.triu(1) + hidden.tril(-(window or len(hidden))))
    return (scores.softmax(-1) @ v).transpose(1, 2), None


AttentionInterface.register("with_roundings", attention)


@dataclass
class Emulation:
    """A checkpoint in 16 bits, FP8 with FP8 inputs, AWQ or 4-bit GPTQ, with its weights widened to float32."""

    model: nn.Module
    scales: dict[str, Tensor]

    @classmethod
    def load(cls, folder: Path) -> "Emulation":
        config = json.loads((folder / "config.json").read_text())
        awq = config.pop("quantization_config", {}).get("quant_method") == "awq"
        with torch.device(DEVICE):
            model = AutoModelForCausalLM.from_config(
                AutoConfig.for_model(**config), dtype=torch.float32, attn_implementation="with_roundings"
            )
        separate_experts(model)
        tensors: dict[str, Tensor] = {}
        for file in folder.glob("*.safetensors"):
            for name, tensor in load_file(file, DEVICE).items():
                tensors[usual_name(name)] = tensor.float() if tensor.is_floating_point() else tensor
        for name in [name for name in tensors if name.endswith(".qweight")]:
            widen_4_bits(tensors, name.removesuffix(".qweight"), awq)
        scales = {name.removesuffix("_inv"): tensors.pop(name) for name in list(tensors) if "_scale" in name}
        for name, scale in scales.items():
            if name.endswith(".weight_scale"):
                weight = tensors[name.removesuffix("_scale")]
                if by_block(weight, scale):
                    rows, cols = weight.shape
                    scale = scale.repeat_interleave(BLOCK, 0).repeat_interleave(BLOCK, 1)[:rows, :cols]
                weight *= scale
        tensors.setdefault("lm_head.weight", tensors["model.embed_tokens.weight"])
        model.load_state_dict(tensors, assign=True)
        return cls(model.eval().requires_grad_(False), scales)

    def add_roundings(
        self, dtype: str, fp8_cache: bool, quantize: bool = False, e5m2: bool = False, fp8_queries: bool = False
    ) -> None:
        """Rounds wherever Quire stores a value, given --dtype, an FP8 cache in every layer and --quantization fp8."""

        def narrow(values: Tensor) -> Tensor:
            return values.to(getattr(torch, dtype)).float()

        def round_input(module: nn.Module, rounding: Rounding) -> None:
            module.register_forward_pre_hook(lambda _, inputs: rounding(inputs[0]))

        def round_output(module: nn.Module) -> None:
            module.register_forward_hook(lambda _, inputs, output: narrow(output))

        layers: dict[str, nn.Module] = {}
        round_output(self.model.model.norm)
        for name, module in self.model.model.named_modules(prefix="model"):
            if name.endswith("layernorm") or name == "model.norm":
                round_input(module, lambda residual: residual.copy_(narrow(residual)))  # the next sum reads it too
            elif name.endswith("self_attn"):
                module.rounding = AttentionRounding(getattr(torch, dtype), getattr(torch, dtype))
                layers[name] = module
            elif hasattr(module, "experts"):
                round_input(module, narrow)
                round_output(module)
            elif isinstance(module, nn.Linear):
                if quantize:
                    module.weight.copy_(round_fp8(module.weight))
                scale = self.scales.get(f"{name}.weight_scale")
                if scale is None and not quantize:
                    round_input(module, narrow)
                elif scale is not None and by_block(module.weight, scale):
                    round_input(module, round_groups)
                else:
                    round_input(module, partial(round_fp8, scale=self.scales.get(f"{name}.input_scale")))
                round_output(module)

        offsets = key_offsets(self.model) if fp8_cache else []
        for index, (name, layer) in enumerate(layers.items()):
            both = self.scales.get(f"{name}.kv_scale")
            q, k, v = (self.scales.get(f"{name}.{kind}_scale", None if kind == "q" else both) for kind in "qkv")
            if fp8_cache:
                layer.rounding.use_fp8_cache(torch.float8_e5m2 if e5m2 else torch.float8_e4m3fn, offsets[index], k, v)
            if fp8_queries:
                layer.rounding.use_fp8_queries(q)
