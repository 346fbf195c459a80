#!/usr/bin/env python3
"""Compares Quire's KL from the float32 original with that of each checkpoint's own library. Exits with 1 if Quire's is
over 1.15 times as large. The folder comes from formats_write.py; no network and no quantizer is needed."""

import argparse
import json
import sys
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from accuracy_reference import Reference, load_pretrained, read_windows
from accuracy_runs import Distance, Run, add_arguments, run_all

ORIGINAL = "original"
TEXT = "text.txt"
RECORD = "library.json"
WINDOW = 1024
MAX_RATIO = 1.15


@dataclass
class Record:
    """How a checkpoint fared in the library that wrote it."""

    library: str
    kl: float
    tokens: int
    flags: list[str]  # make Quire quantize what the library did


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", nargs="+", help="formats (all in the folder)")
    add_arguments(parser, max_tokens=0)
    parser.set_defaults(paths=["prefill"])
    args = parser.parse_args()

    found = {file.parent.name: Record(**json.loads(file.read_text())) for file in args.folder.glob(f"*/{RECORD}")}
    names = args.only or sorted(found)
    if not names or not set(names) <= set(found):
        parser.error(f"{args.folder} has {', '.join(sorted(found)) or 'no formats'}: formats_write.py makes them")
    args.text = args.folder / TEXT
    args.max_tokens = args.max_tokens or found[names[0]].tokens
    if args.window != WINDOW or any(found[name].tokens != args.max_tokens for name in names):
        parser.error("--window and --max-tokens must be those that every library's figure was recorded with")

    @cache
    def reference() -> Reference:
        original = args.folder / ORIGINAL
        return Reference(load_pretrained(original), read_windows(original, args.text, WINDOW, args.max_tokens))

    runs = [Run(args.folder / name, path, found[name].flags, name) for name in names for path in args.paths]
    print(f"{'format':24} {'library':24} path      library KL   Quire KL  ratio", flush=True)
    passed = True
    for run, result in run_all(args, runs, lambda _: reference()):
        record = found[run.label]
        if isinstance(result, Distance):
            good = result.kl <= MAX_RATIO * record.kl
            figures = f"{record.kl:10.6f} {result.kl:10.6f} {result.kl / record.kl:6.3f}"
        else:
            good, figures = False, str(result)
        print(f"{run.label:24} {record.library:24} {run.path:9} {figures}  {'ok' if good else 'FAILED'}", flush=True)
        passed &= good
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
