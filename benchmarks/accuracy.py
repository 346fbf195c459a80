#!/usr/bin/env python3
"""Compares Quire's logits on real models with those of Transformers in float32. Exits with 1 if a bound is missed."""

import argparse
import math
import sys
from dataclasses import dataclass
from pathlib import Path

import persuasion
from accuracy_reference import Reference, load_pretrained, read_windows
from accuracy_runs import Distance, Run, add_arguments, run_all
from huggingface_hub import snapshot_download

MODELS = ["HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"]


@dataclass
class Precision:
    flags: list[str]
    max_kl: float
    min_agreement: float
    max_perplexity_change: float = math.inf

    def allows(self, distance: Distance) -> bool:
        return (
            distance.kl <= self.max_kl
            and distance.agreement >= self.min_agreement
            and abs(distance.perplexity_ratio - 1) <= self.max_perplexity_change
        )


PRECISIONS = {
    "16-bit": Precision([], 0.002, 0.97),
    "fp8": Precision(["--quantization", "fp8", "--kv-cache-dtype", "fp8"], 0.04, 0.88, 0.05),
}


def locate(model: str) -> Path:
    if Path(model).is_dir():
        return Path(model)
    return Path(snapshot_download(model, allow_patterns=["*.json", "*.safetensors"], ignore_patterns=["*/*"]))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS, help="folders or Hub ids (SmolLM2-135M and -360M)")
    parser.add_argument("--text", type=Path, help="a UTF-8 file (Persuasion, which is downloaded)")
    parser.add_argument("--precisions", nargs="+", choices=PRECISIONS, default=list(PRECISIONS), help="(both)")
    add_arguments(parser, max_tokens=20_000)
    args = parser.parse_args()
    args.text = args.text or persuasion.text_file()

    def make_reference(folder: Path) -> Reference:
        return Reference(load_pretrained(folder), read_windows(folder, args.text, args.window, args.max_tokens))

    names = {locate(model): Path(model).name for model in args.models}
    runs = [
        Run(folder, path, PRECISIONS[precision].flags, precision)
        for folder in names
        for precision in args.precisions
        for path in args.paths
    ]
    print(f"{'model':24} precision path         mean KL  same top  perplexity   ratio", flush=True)
    passed = True
    for run, result in run_all(args, runs, make_reference):
        if isinstance(result, Distance):
            good = PRECISIONS[run.label].allows(result)
            figures = (
                f"{result.kl:10.6f} {result.agreement:9.2%} {result.perplexity:11.3f} {result.perplexity_ratio:7.4f}"
            )
        else:
            good, figures = False, str(result)
        print(f"{names[run.model]:24} {run.label:9} {run.path:9} {figures}  {'ok' if good else 'FAILED'}", flush=True)
        passed &= good
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
