#!/usr/bin/env python3
"""Compares Quire's logits on real models with those of Transformers in float32. Exits with 1 if a bound is missed."""

import argparse
import json
import math
import shutil
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import persuasion
import torch
from accuracy_reference import Reference, load_pretrained, read_windows
from accuracy_runs import Distance, Run, add_arguments, run_all
from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file

MODELS = ["HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"]
KEY_BIAS = 100


@dataclass
class Precision:
    flags: list[str]
    max_kl: float
    min_agreement: float = 0
    max_perplexity_change: float = math.inf
    baseline: str = ""  # if given, max_kl bounds what is added to that one's KL
    biased: bool = False

    def allows(self, distance: Distance, baseline_kl: float) -> bool:
        return (
            distance.kl - baseline_kl <= self.max_kl
            and distance.agreement >= self.min_agreement
            and abs(distance.perplexity_ratio - 1) <= self.max_perplexity_change
        )


FP8_CACHE = ["--kv-cache-dtype", "fp8"]
PRECISIONS = {
    "16-bit": Precision([], 0.002, 0.97),
    "fp8": Precision(["--quantization", "fp8", *FP8_CACHE], 0.04, 0.88, 0.05),
    "cache": Precision(FP8_CACHE, 0.006, baseline="16-bit"),
    "bias": Precision([], 0.01, biased=True),
    "bias-cache": Precision(FP8_CACHE, 0.02, baseline="bias", biased=True),
    # E5M2's squared error is four times E4M3's, and queries round as keys do.
    "e5m2": Precision(["--kv-cache-dtype", "fp8_e5m2"], 4 * 0.006, baseline="16-bit"),
    "queries": Precision([*FP8_CACHE, "--query-dtype", "fp8"], 2 * 0.006, baseline="16-bit"),
}
FOR_EVERY_MODEL = ["16-bit", "fp8"]  # the others are for the first
DEFAULT = [*FOR_EVERY_MODEL, "cache", "bias-cache"]


def locate(model: str) -> Path:
    if Path(model).is_dir():
        return Path(model)
    return Path(snapshot_download(model, allow_patterns=["*.json", "*.safetensors"], ignore_patterns=["*/*"]))


def write_with_key_bias(source: Path, folder: Path) -> None:
    """A Llama that has no biases, with KEY_BIAS on the four channels of each key head that turn the slowest."""
    config = json.loads((source / "config.json").read_text())
    if config["model_type"] != "llama" or config.get("attention_bias"):
        sys.exit(f"the key bias needs a Llama without biases, which {source} is not: leave it out of --precisions")
    tensors = {name: tensor for file in source.glob("*.safetensors") for name, tensor in load_file(file).items()}
    for name, weight in list(tensors.items()):
        if ".self_attn." in name and name.endswith("_proj.weight"):
            bias = tensors[name.replace(".weight", ".bias")] = torch.zeros(len(weight), dtype=weight.dtype)
            if ".k_proj." in name:
                bias.view(config["num_key_value_heads"], 2, -1)[:, :, -2:] = KEY_BIAS
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config | {"attention_bias": True}))
    shutil.copyfile(source / "tokenizer.json", folder / "tokenizer.json")


def check(args: argparse.Namespace, biased: Path) -> bool:
    def make_reference(folder: Path) -> Reference:
        return Reference(load_pretrained(folder), read_windows(folder, args.text, args.window, args.max_tokens))

    names = {locate(model): Path(model).name for model in args.models}
    first = next(iter(names))
    wanted = {*args.precisions, *(PRECISIONS[label].baseline for label in args.precisions)}
    runs = [
        Run(biased if precision.biased else folder, path, precision.flags, label)
        for folder in names
        for label, precision in PRECISIONS.items()
        if label in wanted and (folder == first or label in FOR_EVERY_MODEL)
        for path in args.paths
    ]
    if any(run.model == biased for run in runs):
        write_with_key_bias(first, biased)
        names[biased] = names[first]

    results: dict[tuple[Path, str, str], Distance | RuntimeError] = {}

    def report(run: Run) -> bool:
        precision = PRECISIONS[run.label]
        result = results[run.model, run.path, run.label]
        baseline = results.get((run.model, run.path, precision.baseline))
        if isinstance(result, RuntimeError) or isinstance(baseline, RuntimeError):
            good, figures = False, str(result if isinstance(result, RuntimeError) else baseline)
        else:
            good = precision.allows(result, baseline.kl if baseline else 0)
            added = f"{result.kl - baseline.kl:.6f}" if baseline else ""
            figures = f"{result.kl:10.6f} {added:>9} {result.agreement:9.2%} {result.perplexity:11.3f}"
            figures += f" {result.perplexity_ratio:7.4f}"
        print(f"{names[run.model]:24} {run.label:10} {run.path:9} {figures}  {'ok' if good else 'FAILED'}", flush=True)
        return good

    print(f"{'model':24} precision  path         mean KL     added  same top  perplexity   ratio", flush=True)
    passed = True
    for run, result in run_all(args, list(runs), make_reference):
        results[run.model, run.path, run.label] = result
        while runs and (runs[0].model, runs[0].path, runs[0].label) in results:  # in order, so baselines come first
            passed &= report(runs.pop(0))
    return passed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS, help="folders or Hub ids (SmolLM2-135M and -360M)")
    parser.add_argument("--text", type=Path, help="a UTF-8 file (Persuasion, which is downloaded)")
    parser.add_argument(
        "--precisions",
        nargs="+",
        choices=PRECISIONS,
        default=DEFAULT,
        help=f"only {' and '.join(FOR_EVERY_MODEL)} run on more than the first model ({' '.join(DEFAULT)})",
    )
    add_arguments(parser, max_tokens=20_000)
    args = parser.parse_args()
    args.text = args.text or persuasion.text_file()
    with tempfile.TemporaryDirectory() as folder:
        return 0 if check(args, Path(folder)) else 1


if __name__ == "__main__":
    sys.exit(main())
