#!/usr/bin/env python3
"""Shows what an FP8 cache costs as keys grow, which sets the size at which a layer keeps 16 bits.

It runs in PyTorch alone, since Quire would not store the larger keys in FP8. A bias on the fastest pair of channels is
added before the keys are rounded and taken off after, so the model's function stays the same.
"""

import argparse
from functools import partial

import persuasion
import torch
from accuracy import MODELS, locate
from accuracy_attention import AttentionRounding, hadamard
from accuracy_reference import Emulation, Reference, read_windows
from accuracy_runs import measure
from torch import Tensor

USUAL_SIZE = 2  # as in src/layers/attention_format.cpp


def round_with_bias(
    rounding: AttentionRounding, product: float, q: Tensor, k: Tensor, v: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    tokens, size = k.shape[2:]
    length = (((product / USUAL_SIZE) ** 2 - USUAL_SIZE**2) * size) ** 0.5
    angles = torch.arange(tokens, device=k.device)
    bias = torch.zeros_like(k[0, 0])
    bias[:, 0], bias[:, size // 2] = length * angles.cos(), length * angles.sin()
    q, k, v = rounding(q, k + bias, v)
    return q, k - bias @ hadamard(size).to(k.device), v


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=MODELS[0], help="a folder or Hub id (SmolLM2-135M)")
    parser.add_argument("--products", type=float, nargs="+", default=[4, 6, 7, 8, 16], help="%(default)s")
    parser.add_argument("--max-tokens", type=int, default=1024, help="(%(default)s)")
    args = parser.parse_args()
    if min(args.products) < USUAL_SIZE**2:
        parser.error(f"the product is {USUAL_SIZE**2} without a bias, and cannot be less")

    folder = locate(args.model)
    windows = read_windows(folder, persuasion.text_file(), 1024, args.max_tokens)
    emulation = Emulation.load(folder)
    exact = Reference(emulation.model, windows)
    emulation.add_roundings("float32", fp8_cache=True)
    roundings = {layer.self_attn: layer.self_attn.rounding for layer in emulation.model.model.layers}
    print("product   mean KL")
    for product in args.products:
        for attention, rounding in roundings.items():
            attention.rounding = partial(round_with_bias, rounding, product)
        print(f"{product:7g} {measure(exact, Reference(emulation.model, windows)).kl:9.4f}", flush=True)


if __name__ == "__main__":
    main()
