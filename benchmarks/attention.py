#!/usr/bin/env python3
"""Run time_attention, then cuDNN's causal BF16 prefill on the same card, and print the ratios. Needs CUDA torch."""

import argparse
import re
import statistics
import subprocess
from pathlib import Path

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

HEADS, KV_HEADS, HEAD_SIZE = 32, 8, 128
REPEATS = 16


def cudnn_teraflops(tokens: int) -> float:
    """Timed as time_attention times: normal data, and the median of five replays, each behind another."""
    q, k, v = (
        torch.randn(1, tokens, heads, HEAD_SIZE, dtype=torch.bfloat16, device="cuda").transpose(1, 2)
        for heads in (HEADS, KV_HEADS, KV_HEADS)
    )

    def attend() -> None:
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)

    attend()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(REPEATS):
            attend()
    times = []
    for _ in range(5):
        start, end = (torch.Event("cuda", enable_timing=True) for _ in range(2))
        graph.replay()
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) / REPEATS)
    return 4 * HEADS * HEAD_SIZE * tokens * (tokens + 1) / 2 / statistics.median(times) / 1e9


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", type=Path, nargs="?", default=Path("build/time_attention"))
    output = subprocess.run([parser.parse_args().program], stdout=subprocess.PIPE, text=True, check=True).stdout
    print(output, end="")
    for tokens in (4096, 16384):
        reference = cudnn_teraflops(tokens)
        rows = re.findall(rf"^(\S+) +1 x +{tokens} of .* (\d+) TFLOP/s", output, re.MULTILINE)
        ratios = ", ".join(f"{name} {int(rate) / reference:.2f}" for name, rate in rows)
        print(f"prefill of {tokens}: cuDNN {reference:.0f} TFLOP/s; times that: {ratios}")


if __name__ == "__main__":
    main()
