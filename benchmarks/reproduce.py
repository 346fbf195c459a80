#!/usr/bin/env python3
"""Measure every serving figure of docs/performance.md, and write its tables and its plot.

    reproduce.py OUT --vllm vllm --llama-server llama-server --gguf SmolLM2-360M-Instruct-BF16.gguf
    reproduce.py OUT --only fp8/single fp8/chat bf16 '*/accuracy' --runs 1
    reproduce.py OUT --report-only

Each result is appended to OUT/results.jsonl at once, and a later call measures only what is missing there. A result
holds for one host and one build of an engine, unless another host has it for both engines. The report is OUT/report.md
and OUT/sweep.svg. The status is 1 if something could not be measured; a missed target is only reported.
"""

import argparse
import hashlib
import json
import os
import re
import shlex
import shutil
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path

from aiohttp import ClientError
from measure import Server, Workload, run_clients, serving
from reproduce_host import identify, memory_gb
from reproduce_plan import ACCURACY, LAUNCH, LLAMA_CPP, QUIRE, SHAPES, SWEEP, TIMED, VLLM, Record, read_records, runs_of
from reproduce_report import write_report

HERE = Path(__file__).resolve().parent
OPENING = Workload(clients=1, rounds=1, prompt=1000, output=32)


@dataclass
class Engine:
    name: str
    command: list[str]  # the program, then the user's flags for it

    def __post_init__(self) -> None:
        if not (program := shutil.which(self.command[0])):
            sys.exit(f"{self.name}'s program, {self.command[0]}, was not found")
        self.build = " ".join([hashlib.sha256(Path(program).read_bytes()).hexdigest()[:8], *self.command[1:]])


def make_checkpoint(args: argparse.Namespace, config: str, room: float, *flags: str) -> Path:
    """Made once for each config and writer. If the disk is short, the others that were made go first."""
    recipe = (args.configs / config / "config.json").read_bytes() + (HERE / "make_checkpoint.py").read_bytes()
    folder = args.work / f"{config}{''.join(flags)}-{hashlib.sha256(recipe).hexdigest()[:8]}"
    if not (folder / "made").exists():
        for other in list(args.work.glob("*/made")):
            if shutil.disk_usage(args.work).free < room:
                shutil.rmtree(other.parent)
        subprocess.run([sys.executable, HERE / "make_checkpoint.py", args.configs / config, folder, *flags], check=True)
        (folder / "made").touch()
    return folder


def opening_figures(server: Server) -> dict[str, float]:
    """Compares the first request after the launch's own token with five more, each on a new connection."""
    with suppress(RuntimeError):  # a 404 takes the client's own first costs, and never reaches the model
        run_clients(f"{server.url}/none", server.model, OPENING, "", range(1), 0)
    first, *later = (run_clients(server.url, server.model, OPENING, f"opening/{i}", range(1), 0)[0] for i in range(6))
    figures = {}
    for name, index in (("ttft_ms", 1), ("total_ms", -1)):
        figures[f"first_{name}"] = round(1000 * (first[index] - first[0]), 2)
        figures[f"later_{name}"] = round(1000 * statistics.median(times[index] - times[0] for times in later), 2)
    return figures


class Trial:
    """One engine on one shape, on this host."""

    def __init__(self, args: argparse.Namespace, shape: str, engine: Engine) -> None:
        self.args, self.engine, self.shape = args, engine, SHAPES[shape]
        self.key = {"shape": shape, "engine": engine.name, "build": engine.build}
        self.machine = identify(gpu=bool(self.shape.config))
        self.log = args.work / f"{shape}-{engine.name}.log"
        self.records = read_records(args.results)

    def record(self, job: str, figures: Record) -> None:
        now = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
        self.records.append({"job": job} | self.key | figures | self.machine | {"time": now})
        with self.args.results.open("a") as file:
            print(json.dumps(self.records[-1]), file=file)
        print(self.key["shape"], job, self.engine.name, json.dumps(figures), flush=True)

    def missing(self, job: str) -> range:
        """The numbers of the runs that are still to be made."""
        wanted = 1 if job in SWEEP or job == ACCURACY else self.args.runs
        if job == ACCURACY and self.engine.name != QUIRE:
            return range(0)

        def count(host: str, engine: str) -> int:
            key = self.key | {"engine": engine, "host": host}
            if engine in self.args.all_engines:
                key["build"] = self.args.all_engines[engine].build
            else:
                del key["build"]
            return len(runs_of(self.records, job, **key))

        # A shape without a rival is compared with another shape, so no other host's records stand in for it.
        compared = [QUIRE] if job == ACCURACY else [QUIRE, self.shape.rival or ""]
        hosts = set() if self.args.this_host else {record["host"] for record in self.records}
        if any(all(count(host, engine) >= wanted for engine in compared) for host in hosts):
            return range(0)
        return range(count(self.machine["host"], self.engine.name), wanted)

    def command(self) -> list[str]:
        program, *flags = self.engine.command
        if self.engine.name == LLAMA_CPP:
            threads = str(len(os.sched_getaffinity(0)))
            usual = f"-t {threads} -ngl 0 -np 8 -c 8192 --cache-ram 0"  # it saves no prompts, as none comes again
            return [program, "-m", self.args.gguf, *usual.split(), *flags]
        if not self.shape.config:
            return [program, "serve", self.args.cpu_model, "--device", "cpu", "--dtype", "bfloat16", *flags]
        model = str(make_checkpoint(self.args, self.shape.config, self.shape.room))
        command = [program, "serve", model, "--max-model-len", "20000", *self.shape.flags]
        if self.engine.name == VLLM:
            command = ["env", "VLLM_USE_RUST_FRONTEND=1", *command, "--gpu-memory-utilization", "0.92"]
            command += ["--dtype", "bfloat16"]  # in float16 its attention fails with an FP8 cache
        return command + flags

    def measure(self, server: Server, job: str, seed: str) -> dict[str, float]:
        for _ in range(5 if self.engine.name == LLAMA_CPP else 0):
            try:
                return server.measure(TIMED[job], seed)
            except RuntimeError as error:  # it fails a request whose sampled bytes are not UTF-8
                print(f"{job} gets other prompts, after: {error}", file=sys.stderr)
                seed += "/again"
        return server.measure(TIMED[job], seed)

    def serve(self, jobs: list[str]) -> None:
        """One start, for all that is missing of these workloads. Each gets a run before any gets another."""
        command = self.command()
        started_before = self.log.with_suffix(".started")  # so files are in the page cache, and vLLM has compiled
        with serving(command, self.log, self.args.start_limit) as server:
            opening = opening_figures(server) if self.shape.config else {}
            self.record(LAUNCH, {"warm": started_before.exists(), "start_s": server.start_s} | opening)
            started_before.touch()
            runs = [(run, job) for job in jobs for run in self.missing(job)]
            for run, job in sorted(runs, key=lambda pair: pair[0]):
                figures = self.measure(server, job, f"{job}/{run}")
                self.record(job, figures | {"host_memory_gb": memory_gb(server.pid)})

    def check_accuracy(self) -> None:
        assert self.shape.config
        program, *flags = self.engine.command
        model = make_checkpoint(self.args, self.shape.config, self.shape.room / 2, "--layers=4")
        command = [sys.executable, str(HERE / "accuracy_shape.py"), str(model), "--quire", program]
        command += ["--kv-cache-dtype", "fp8" if "fp8" in self.shape.flags else "16-bit", "--dtype", self.shape.dtype]
        command += [f"--flags={shlex.join([*self.shape.flags, *flags])}"]
        result = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        self.log.write_text(result.stdout)
        ratios = re.findall(r"(?m)^(\S+) .*% +(\S+)  (?:ok|FAILED)$", result.stdout)
        if len(ratios) != 4:
            raise RuntimeError("the check gave no figure for some path")
        figures: Record = {"passed": result.returncode == 0, "kl_ratios": {k: float(v) for k, v in ratios}}
        if use := re.search(r"Experts have (.*) even shares", result.stdout):
            figures["expert_use"] = use[1]
        self.record(ACCURACY, figures)

    def run(self, jobs: list[str]) -> None:
        if workloads := [job for job in jobs if job in TIMED and self.missing(job)]:
            self.serve(workloads)
        while LAUNCH in jobs and self.missing(LAUNCH):
            self.serve([])
        if ACCURACY in jobs and self.missing(ACCURACY):
            self.check_accuracy()


def is_chosen(shape: str, job: str, pattern: str) -> bool:
    return fnmatch(f"{shape}/{job}", pattern if "/" in pattern else f"{pattern}/*")


def measure_all(args: argparse.Namespace) -> bool:
    commands = {QUIRE: args.quire, VLLM: args.vllm, LLAMA_CPP: args.llama_server}
    args.all_engines = {name: Engine(name, command) for name, command in commands.items() if command}
    args.work.mkdir(parents=True, exist_ok=True)
    complete = True
    for name, shape in SHAPES.items():
        jobs = [job for job in shape.jobs if any(is_chosen(name, job, pattern) for pattern in args.only)]
        for engine in args.all_engines.values():
            if not jobs or engine.name not in (QUIRE, shape.rival) or engine.name.lower() not in args.engines:
                continue
            trial = Trial(args, name, engine)
            try:
                trial.run(jobs)
            except (RuntimeError, ClientError, OSError, subprocess.CalledProcessError) as error:
                log = trial.log.read_text(errors="replace")[-3000:] if trial.log.exists() else ""
                print(f"{name} failed with {engine.name}: {error}\n{trial.log} ends:\n{log}", file=sys.stderr)
                complete = False
    return complete


def parse_arguments() -> argparse.Namespace:
    jobs = "\n".join(f"  {name:10} {' '.join(shape.jobs)}" for name, shape in SHAPES.items())
    parser = argparse.ArgumentParser(
        description=__doc__, epilog=f"shapes and jobs:\n{jobs}", formatter_class=argparse.RawDescriptionHelpFormatter
    )
    quire = HERE.parent / os.environ.get("QUIRE_BUILD_DIR", "build") / "quire"
    engines = [name.lower() for name in (QUIRE, VLLM, LLAMA_CPP)]
    work = Path(tempfile.gettempdir()) / "quire-benchmarks"
    add = parser.add_argument
    add("out", type=Path, help="the folder of the results and the report")
    add("--quire", type=shlex.split, default=[str(quire)], help=f"the program, and any more flags for it ({quire})")
    add("--vllm", type=shlex.split, help="likewise; without it vLLM is not run")
    add("--llama-server", type=shlex.split, help="likewise, for llama.cpp")
    add("--cpu-model", default="HuggingFaceTB/SmolLM2-360M-Instruct", help="a folder or Hub id (%(default)s)")
    add("--gguf", help="the same model for llama.cpp, in BF16")
    add("--only", nargs="+", default=["*"], metavar="SHAPE[/JOB]", help="wildcards are allowed (all)")
    add("--engines", nargs="+", choices=engines, default=engines, help="(all that are given)")
    add("--runs", type=int, default=3, help="of each job but the sweep and the accuracy check (%(default)s)")
    add("--this-host", action="store_true", help="also measure what only other hosts have, to compare with it here")
    add("--work", type=Path, default=work, help="for checkpoints and logs; it must not outlive the host (%(default)s)")
    add("--configs", type=Path, default=HERE / "models", help="(%(default)s)")
    add("--start-limit", type=float, default=600, help="seconds (%(default)s)")
    add("--report-only", action="store_true", help="measure nothing")
    add("--across-hosts", action="store_true", help="also compare figures of different hosts, and mark them")
    args = parser.parse_args()
    args.results = args.out / "results.jsonl"
    for pattern in args.only:
        if not any(is_chosen(name, job, pattern) for name, shape in SHAPES.items() for job in shape.jobs):
            parser.error(f"--only {pattern} matches no job; --help lists them")
    if args.llama_server and not args.gguf:
        parser.error("--llama-server needs --gguf")
    if args.report_only and not args.results.exists():
        parser.error(f"there is no {args.results}")
    return args


def main() -> int:
    args = parse_arguments()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("stopped"))  # so that the server is stopped too
    args.out.mkdir(parents=True, exist_ok=True)
    complete = args.report_only or measure_all(args)
    print(write_report(read_records(args.results), args.out, args.across_hosts))
    return 0 if complete else 1


if __name__ == "__main__":
    sys.exit(main())
