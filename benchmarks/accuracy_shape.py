#!/usr/bin/env python3
"""Checks the kernels that a benchmark times, on a checkpoint of its shape with random weights and a few layers.

Quire's mean KL from a float32 PyTorch run of the dequantized weights must be at most 1.5 times that of the same run
with Quire's roundings put in. Exits with 1 otherwise.
"""

import argparse
import random
import sys
import tempfile
from pathlib import Path

from accuracy_experts import range_of_use
from accuracy_reference import Emulation, Reference, read_windows
from accuracy_runs import Distance, Run, add_arguments, measure, run_all
from tokenizers import Tokenizer

MAX_RATIO = 1.5


def random_text(model: Path, tokens: int) -> str:
    """More than enough of the vocabulary's own words."""
    tokenizer = Tokenizer.from_file(str(model / "tokenizer.json"))
    return tokenizer.decode(random.Random(0).choices(range(tokenizer.get_vocab_size()), k=2 * tokens))


def check(args: argparse.Namespace) -> bool:
    floors: dict[Path, float] = {}

    def make_reference(folder: Path) -> Reference:
        windows = read_windows(folder, args.text, args.window, args.max_tokens)
        emulation = Emulation.load(folder)
        exact = Reference(emulation.model, windows)
        if use := range_of_use(emulation.model):
            print("Experts have {:.2f} to {:.2f} even shares of the tokens".format(*use))
        emulation.add_roundings(args.dtype, args.kv_cache_dtype == "fp8", quantize=bool(args.quantization))
        rounded = measure(exact, Reference(emulation.model, windows))
        floors[folder] = rounded.kl
        print(
            f"path         mean KL  same top   ratio\nPyTorch   {rounded.kl:10.6f} {rounded.agreement:9.2%}", flush=True
        )
        return exact

    flags = ["--kv-cache-dtype", args.dtype if args.kv_cache_dtype == "16-bit" else "fp8"]
    flags += ["--quantization", args.quantization] if args.quantization else []
    passed = True
    for run, result in run_all(args, [Run(args.model, path, flags) for path in args.paths], make_reference):
        if isinstance(result, Distance):
            ratio = result.kl / floors[run.model]
            good, figures = ratio <= MAX_RATIO, f"{result.kl:10.6f} {result.agreement:9.2%} {ratio:7.3f}"
        else:
            good, figures = False, str(result)
        print(f"{run.path:9} {figures}  {'ok' if good else 'FAILED'}", flush=True)
        passed &= good
    return passed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a folder with 16-bit, FP8 or 4-bit AWQ or GPTQ weights")
    parser.add_argument("--text", type=Path, help="a UTF-8 file (random words)")
    parser.add_argument("--kv-cache-dtype", choices=["fp8", "16-bit"], default="fp8", help="(%(default)s)")
    parser.add_argument("--quantization", choices=["fp8"], help="for a 16-bit checkpoint")
    add_arguments(parser, max_tokens=2048)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if not args.text:
            args.text = Path(folder) / "words.txt"
            args.text.write_bytes(random_text(args.model, args.max_tokens).encode())
        return 0 if check(args) else 1


if __name__ == "__main__":
    sys.exit(main())
