"""Runs `quire perplexity`, and measures how far its logits are from a reference."""

import argparse
import json
import math
import os
import shlex
import subprocess
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from accuracy_reference import DEVICE, Reference

SLICE_VALUES = 1 << 24


@dataclass
class Distance:
    kl: float  # mean KL(reference || other)
    agreement: float  # share of positions with the same top token
    perplexity: float
    perplexity_ratio: float  # over the reference's


def measure(reference: Reference, other: Reference | np.ndarray) -> Distance:
    if other.shape != reference.shape:
        raise RuntimeError(f"the logits are {other.shape}, and the reference's are {reference.shape}")
    positions, vocabulary = reference.shape
    totals = torch.zeros(4, dtype=torch.float64, device=DEVICE)
    step = math.ceil(SLICE_VALUES / vocabulary)
    for start in range(0, positions, step):
        rows = slice(start, start + step)
        p = reference[rows].log_softmax(-1)
        q = torch.as_tensor(other[rows], device=DEVICE).log_softmax(-1)
        targets = reference.targets[rows, None]
        terms = (p.exp() * (p - q), p.argmax(-1) == q.argmax(-1), p.gather(1, targets), q.gather(1, targets))
        totals += torch.stack([term.sum() for term in terms])
    kl, agreement, reference_logprob, logprob = (totals / positions).tolist()
    return Distance(kl, agreement, math.exp(-logprob), math.exp(reference_logprob - logprob))


@dataclass
class Run:
    model: Path
    path: str  # "prefill", or "decode-N" for batches of N
    flags: Sequence[str]
    label: str = ""


def path_name(name: str) -> str:
    if name != "prefill" and not (name.startswith("decode-") and name.removeprefix("decode-").isdigit()):
        raise argparse.ArgumentTypeError(f"{name} is neither prefill nor decode-N")
    return name


def add_arguments(parser: argparse.ArgumentParser, max_tokens: int) -> None:
    build = Path(__file__).resolve().parents[1] / os.environ.get("QUIRE_BUILD_DIR", "build")
    paths = ["prefill", "decode-1", "decode-8", "decode-64"]
    add = parser.add_argument
    add("--quire", type=Path, default=build / "quire", help="the program (%(default)s)")
    add("--device", choices=["cuda", "cpu"], default=DEVICE, help="Quire's (%(default)s)")
    add("--dtype", choices=["bfloat16", "float16"], default="bfloat16", help="Quire's (%(default)s)")
    add("--kernel-tier", choices=["auto", "cpu", "sm80", "sm90"], help="Quire's (the device's best)")
    add("--flags", type=shlex.split, default=[], help="more for Quire, as in --flags='--block-size 16'")
    add("--paths", type=path_name, nargs="+", default=paths, help=f"decode-N is at batch N ({' '.join(paths)})")
    add("--max-tokens", type=int, default=max_tokens, help="(%(default)s)")
    add("--window", type=int, default=1024, help="(%(default)s)")
    add("--jobs", type=int, default=1, help="runs at once; each keeps its logits in TMPDIR for a while (%(default)s)")


def save_logits(args: argparse.Namespace, run: Run, file: Path) -> float:
    """Returns Quire's own figure for the perplexity. Quire sizes its cache for one batch, so runs can share a GPU."""
    mode, _, batch = run.path.partition("-")
    command = [args.quire, "perplexity", run.model, args.text, "--json", "--save-logits", file, "--mode", mode]
    command += ["--batch-size", batch or 1, "--window", args.window, "--max-tokens", args.max_tokens]
    command += ["--device", args.device, "--dtype", args.dtype, *run.flags, *args.flags]
    command += ["--kernel-tier", args.kernel_tier] if args.kernel_tier else []
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    if result.returncode != 0:
        raise RuntimeError(f"quire ended with status {result.returncode}: {result.stderr.strip()[-600:]}")
    report = json.loads(result.stdout)
    if mode == "decode" and report["preemptions"] > 0:
        raise RuntimeError("the cache is too small for the batch, so some tokens went through prefill")
    return math.exp(report["loss"])


def run_all(
    args: argparse.Namespace, runs: list[Run], make_reference: Callable[[Path], Reference]
) -> Iterator[tuple[Run, Distance | RuntimeError]]:
    """Yields each result as it comes. A model's reference is made once, while the first runs are under way."""
    measuring = threading.Lock()

    def execute(run: Run) -> Distance | RuntimeError:
        try:
            with tempfile.TemporaryDirectory() as folder:
                file = Path(folder) / "logits.npy"
                perplexity = save_logits(args, run, file)
                reference = references[run.model].result()
                with measuring:
                    distance = measure(reference, np.load(file, mmap_mode="c"))
        except RuntimeError as error:
            return error
        if not math.isclose(perplexity, distance.perplexity, rel_tol=1e-4):
            return RuntimeError(f"quire reports a perplexity of {perplexity}; its logits give {distance.perplexity}")
        return distance

    with ThreadPoolExecutor(1) as background, ThreadPoolExecutor(args.jobs) as pool:
        models = dict.fromkeys(run.model for run in runs)
        references = {model: background.submit(make_reference, model) for model in models}
        futures = {pool.submit(execute, run): run for run in runs}
        try:
            for future in as_completed(futures):
                yield futures[future], future.result()
        finally:
            pool.shutdown(cancel_futures=True)
