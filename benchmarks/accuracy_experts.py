"""A mixture of experts with a module for each matrix, as quantized checkpoints have it, so that each can be rounded."""

import re

import torch
from torch import Tensor, nn

MIXTRAL_NAMES = {"block_sparse_moe": "mlp", "w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}


def usual_name(name: str) -> str:
    return re.sub(r"\w+", lambda word: MIXTRAL_NAMES.get(word[0], word[0]), name)


class Expert(nn.Module):
    def __init__(self, hidden: int, width: int) -> None:
        super().__init__()
        self.gate_proj, self.up_proj = (nn.Linear(hidden, width, bias=False, device="meta") for _ in range(2))
        self.down_proj = nn.Linear(width, hidden, bias=False, device="meta")

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(nn.functional.silu(self.gate_proj(x)) * self.up_proj(x))


class SeparateExperts(nn.ModuleList):
    """Takes the place of Transformers' stacked experts. Its weights are still to be assigned."""

    def __init__(self, stacked: nn.Module) -> None:
        count, hidden, width = stacked.down_proj.shape
        super().__init__(Expert(hidden, width) for _ in range(count))
        self.uses = torch.zeros(count)  # the tokens that each has had

    def forward(self, x: Tensor, picks: Tensor, weights: Tensor) -> Tensor:
        total = torch.zeros_like(x)
        for number, expert in enumerate(self):
            tokens, ranks = torch.where(picks == number)
            self.uses[number] += len(tokens)
            total.index_add_(0, tokens, expert(x[tokens]) * weights[tokens, ranks, None])
        return total


def separate_experts(model: nn.Module) -> None:
    for module in list(model.modules()):
        if hasattr(module, "experts"):
            module.experts = SeparateExperts(module.experts)


def range_of_use(model: nn.Module) -> tuple[float, float] | None:
    """The tokens of the least and the most used expert of any layer so far, in even shares."""
    shares = [module.uses / module.uses.mean() for module in model.modules() if isinstance(module, SeparateExperts)]
    return (torch.cat(shares).min().item(), torch.cat(shares).max().item()) if shares else None
