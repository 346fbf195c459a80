"""What reproduce.py measures, what each figure is held to, and the file of its records."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from measure import WORKLOADS

QUIRE, VLLM, LLAMA_CPP = "Quire", "vLLM", "llama.cpp"
LAUNCH, ACCURACY = "launch", "accuracy"  # the jobs that are no workloads
FP8_CACHE = ("--kv-cache-dtype", "fp8")
# `chat` with other numbers of clients. Its own 64 complete the curve.
SWEEP = {f"sweep-{clients}": replace(WORKLOADS["chat"], clients=clients) for clients in (1, 4, 16, 32, 128, 256)}
TIMED = WORKLOADS | SWEEP

# Has the job's figures, and: shape, job, engine, build, host, card, time.
Record = dict[str, Any]


@dataclass(frozen=True)
class Shape:
    title: str
    config: str | None  # a folder of benchmarks/models; None for the CPU's real model
    targets: Mapping[str, float | None]  # by workload, in times the rival's speed
    flags: tuple[str, ...] = ()
    rival: str | None = VLLM
    other_jobs: tuple[str, ...] = (ACCURACY,)
    floors: dict[str, float] = field(default_factory=dict)  # on FLOOR_CARD: tokens a second, or ms to a first token
    enough_of_floor: float = 0.9  # meets a target too
    max_launch_s: float | None = None
    dtype: str = "bfloat16"  # what Quire takes from the config
    room: float = 20e9  # bytes of disk for the checkpoint

    @property
    def jobs(self) -> list[str]:
        return [*self.targets, *self.other_jobs]


# Floors are calculated for kernels back to back, at 4.40 TB/s and 1,280 TFLOP/s of FP8, with no other cost.
FLOOR_CARD = "NVIDIA H200"
MAX_TAIL_RATIO = 1.1  # of the p99 gap and the p99 time to first token
LAUNCH_TARGET = 15
MAX_HOST_GB = 1
MAX_FIRST_REQUEST_RATIO = 1.5
MAX_COSTS = {"chat-schema": 0.05, "chat-sampling": 0.03}
MAX_INVARIANT_COST = 0.1

LLAMA = "llama-3.1-8b-instruct"
MAIN_TARGETS = {"single": 1.4, "first-token": 1.2, "few": 1.4, "chat": 1.25, "full": 1.25, "short": 1.25}
MAIN_TARGETS |= {"long": 1.1, "prefix": 2.5, "odd": 1.25}
UNTARGETED: dict[str, float | None] = {"single": None, "chat": None}


def deployed(title: str, config: str, ratios: tuple[float, float, float], **more: Any) -> Shape:
    targets = dict(zip(("single", "few", "chat"), ratios, strict=True))
    return Shape(f"{title}, FP8 cache", config, targets, FP8_CACHE, enough_of_floor=0.85, max_launch_s=15, **more)


SHAPES = {
    "fp8": Shape(
        "Llama-3.1-8B, FP8 by tensor, FP8 cache",
        f"{LLAMA}-fp8",
        MAIN_TARGETS,
        FP8_CACHE,
        other_jobs=(*MAX_COSTS, *SWEEP, LAUNCH, ACCURACY),
        floors={"single": 545, "first-token": 24, "few": 3850, "chat": 11200, "full": 21700, "short": 38100}
        | {"long": 720, "prefix": 33900},
    ),
    "invariant": Shape(
        "`--batch-invariant`",
        f"{LLAMA}-fp8",
        dict.fromkeys(["single", "first-token", "few", "chat"]),
        (*FP8_CACHE, "--batch-invariant"),
        rival=None,
    ),
    "bf16": Shape("Llama-3.1-8B, BF16", LLAMA, {"single": 1.15, "chat": 1.15}, floors={"single": 293}),
    "qwen": Shape("Qwen3-0.6B, BF16", "qwen3-0.6b", UNTARGETED),
    "row": Shape("Llama-3.1-8B, FP8 by channel and token, FP8 cache", f"{LLAMA}-fp8-row", UNTARGETED, FP8_CACHE),
    "block": Shape("Llama-3.1-8B, FP8 by block and group, FP8 cache", f"{LLAMA}-fp8-block", UNTARGETED, FP8_CACHE),
    # The floors of mixtures count the experts that random picks would reach.
    "moe": deployed(
        "Qwen3-30B-A3B, GPTQ", "qwen3-30b-a3b-gptq-int4", (2, 1.5, 1.2), dtype="float16", floors={"single": 2075}
    ),
    "awq": deployed("Qwen3-32B, AWQ", "qwen3-32b-awq", (1.8, 1.6, 1.2), dtype="float16", floors={"single": 247}),
    "mixtral": deployed(
        "Mixtral-8x7B, FP8",
        "mixtral-8x7b-instruct-fp8",
        (1.3, 1.2, 1.15),
        room=48e9,
        floors={"single": 336, "few": 805, "chat": 3840},
    ),
    "cpu": Shape(
        "On the CPU, BF16",
        None,
        {"cpu-single": 1, "cpu-first-token": 1.2, "cpu-few": 1.2},
        rival=LLAMA_CPP,
        other_jobs=(),
    ),
}


def read_records(file: Path) -> list[Record]:
    records = []
    for number, line in enumerate(file.read_text().splitlines() if file.exists() else [], 1):
        try:
            records += [json.loads(line)] if line else []
        except ValueError as error:
            raise SystemExit(f"line {number} of {file} is not JSON: {error}") from None
    return records


def matching(records: list[Record], **fields: object) -> list[Record]:
    return [record for record in records if all(record.get(name) == value for name, value in fields.items())]


def runs_of(records: list[Record], job: str, **fields: object) -> list[Record]:
    """Every start is recorded, but only a warm one is a run of `launch`."""
    return [record for record in matching(records, job=job, **fields) if record.get("warm", True)]
