"""How Quire stores queries, keys and values, as docs/kv-cache.md describes it, in PyTorch."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

HEADROOM = 16


def hadamard(size: int) -> Tensor:
    run = size // 2 & -(size // 2)
    step = torch.tensor([[1.0, 1.0], [1.0, -1.0]])
    matrix = torch.eye(size // 2 // run)
    for _ in range(run.bit_length() - 1):
        matrix = torch.kron(matrix, step)
    return torch.kron(step, matrix) / (2 * run) ** 0.5


@torch.no_grad()
def key_offsets(model: nn.Module) -> list[Tensor]:
    """Each layer's, as [kv_heads, 1, size]."""
    keys: list[Tensor] = []
    hooks = [
        getattr(layer.self_attn, "k_norm", layer.self_attn.k_proj).register_forward_hook(
            lambda _, inputs, output: keys.append(output)
        )
        for layer in model.model.layers
    ]
    ids = [(256 + pow(48271, n, 2**31 - 1) % 1744) % model.config.vocab_size for n in range(1, 129)]
    model.model(torch.tensor([ids], device=model.device), use_cache=False, probe=True)
    for hook in hooks:
        hook.remove()

    positions = torch.arange(min(model.config.max_position_embeddings, 8192), device=model.device)
    rotation = torch.exp(1j * positions[:, None] * model.model.rotary_emb.inv_freq.double()).mean(0)
    offsets = []
    for key in keys:
        low, high = key[0, 4:].double().mean(0).view(model.config.num_key_value_heads, 1, -1).chunk(2, -1)
        turned = torch.complex(low, high) * rotation
        offsets.append(torch.cat([turned.real, turned.imag], -1).float())
    return offsets


def stored(values: Tensor, dtype: torch.dtype, scale: Tensor | float) -> Tensor:
    largest = torch.finfo(dtype).max
    return (values / scale).clamp(-largest, largest).to(dtype).float() * scale


@dataclass
class AttentionRounding:
    queries: torch.dtype
    cache: torch.dtype
    q_scale: Tensor | float = 1
    k_scale: Tensor | float = 1
    v_scale: Tensor | float = 1
    offsets: Tensor | float = 0

    def use_fp8_cache(self, dtype: torch.dtype, offsets: Tensor, k: Tensor | None, v: Tensor | None) -> None:
        """With the checkpoint's scales, if it has any."""
        self.cache, self.offsets = dtype, offsets
        self.k_scale = 1 if k is None else k * HEADROOM
        self.v_scale = 1 if v is None else v

    def use_fp8_queries(self, q: Tensor | None) -> None:
        self.queries = torch.float8_e4m3fn
        self.q_scale = 1 if q is None else q * HEADROOM

    def __call__(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        if 1 in (self.queries.itemsize, self.cache.itemsize):
            mix = hadamard(q.shape[-1]).to(q.device)
            q, k = q @ mix, (k - self.offsets) @ mix
        return (
            stored(q, self.queries, self.q_scale),
            stored(k, self.cache, self.k_scale),
            stored(v, self.cache, self.v_scale),
        )
