#!/usr/bin/env python3
"""Start an OpenAI-compatible server, time its start, run the standard workloads against it, and stop it.

    measure.py --label vllm --workloads single,chat -- vllm serve MODEL --kv-cache-dtype fp8

The server gets `--host 127.0.0.1 --port N` appended. Each result is one JSON line. Prompts are seeded random token ids
and outputs are sampled at temperature 1 to a fixed length, so every server does the same work.
"""

import argparse
import asyncio
import json
import os
import random
import signal
import socket
import statistics
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import pairwise
from pathlib import Path

import aiohttp


@dataclass(frozen=True)
class Workload:
    clients: int
    rounds: int  # requests that each client sends, one after another
    prompt: int
    output: int
    shared: int = 0  # leading prompt tokens that all requests have in common
    options: dict = field(default_factory=dict)  # further request fields
    keep_alive: bool = True  # llama.cpp closes a connection after a stream, without saying so


RECORD = {
    "type": "object",
    "properties": {"kind": {"enum": ["person", "place"]}, "name": {"type": "string"}, "count": {"type": "integer"}},
    "required": ["kind", "name", "count"],
    "additionalProperties": False,
}
SCHEMA = {"structured_outputs": {"json": {"type": "array", "items": RECORD, "minItems": 50}}}  # outlasts the output
SAMPLING = {"top_p": 0.9, "top_k": 50, "repetition_penalty": 1.1, "presence_penalty": 0.5}
WORKLOADS = {
    "single": Workload(clients=1, rounds=3, prompt=128, output=256),
    "first-token": Workload(clients=1, rounds=16, prompt=2048, output=1),
    "few": Workload(clients=8, rounds=2, prompt=512, output=256),
    "chat": Workload(clients=64, rounds=2, prompt=1000, output=256),
    "full": Workload(clients=256, rounds=1, prompt=1000, output=1000),
    "short": Workload(clients=512, rounds=3, prompt=128, output=128),
    "long": Workload(clients=16, rounds=1, prompt=16000, output=256),
    "prefix": Workload(clients=128, rounds=2, prompt=4224, output=256, shared=4096),
    "odd": Workload(clients=24, rounds=2, prompt=2500, output=300),
    "chat-schema": Workload(clients=64, rounds=2, prompt=1000, output=256, options=SCHEMA),
    "chat-sampling": Workload(clients=64, rounds=2, prompt=1000, output=256, options=SAMPLING),
    "cpu-single": Workload(clients=1, rounds=3, prompt=32, output=64, keep_alive=False),
    "cpu-first-token": Workload(clients=1, rounds=3, prompt=512, output=1, keep_alive=False),
    "cpu-few": Workload(clients=8, rounds=1, prompt=128, output=64, keep_alive=False),
}
TOKEN_IDS = range(1000, 30000)
Timing = list[float]  # when the request was sent, then when each piece of text arrived


def prompt_ids(work: Workload, seed: str, client: int, turn: int) -> list[int]:
    shared = random.Random(seed).choices(TOKEN_IDS, k=work.shared)
    return shared + random.Random(f"{seed}/{client}/{turn}").choices(TOKEN_IDS, k=work.prompt - work.shared)


async def stream(session: aiohttp.ClientSession, url: str, body: bytes, work: Workload) -> Timing:
    times, tail = [time.monotonic()], b""
    async with session.post(f"{url}/v1/completions", data=body, headers={"Content-Type": "application/json"}) as reply:
        if reply.status != 200:
            raise RuntimeError(f"status {reply.status}: {await reply.text()}")
        async for data in reply.content.iter_any():
            tail = tail[-8192:] + data
            if b'"text"' in tail[-len(data) - 5 :]:
                times.append(time.monotonic())
    last_event = [line for line in tail.splitlines() if line.startswith(b"data: {")][-1]
    if not (usage := json.loads(last_event[6:]).get("usage")):
        raise RuntimeError(f"the reply ended with {last_event!r}")
    if (usage["prompt_tokens"], usage["completion_tokens"]) != (work.prompt, work.output):
        raise RuntimeError(f"the server did other work than was asked: {usage}")
    return times


def run_clients(url: str, model: str, work: Workload, seed: str, clients: range, start_at: float) -> list[Timing]:
    fields = {"model": model, "max_tokens": work.output, "temperature": 1, "top_p": 1, "ignore_eos": True}
    fields |= {"stream": True, "stream_options": {"include_usage": True}} | work.options
    bodies = [
        [json.dumps(fields | {"prompt": prompt_ids(work, seed, client, turn)}).encode() for turn in range(work.rounds)]
        for client in clients
    ]

    async def run_all() -> list[Timing]:
        connector = aiohttp.TCPConnector(limit=0, force_close=not work.keep_alive)
        async with aiohttp.ClientSession(connector=connector) as session:

            async def run_one(queue: list[bytes]) -> list[Timing]:
                return [await stream(session, url, body, work) for body in queue]

            await asyncio.sleep(start_at - time.monotonic())
            return [timing for each in await asyncio.gather(*map(run_one, bodies)) for timing in each]

    return asyncio.run(run_all())


def p99(values: list[float]) -> float:
    return sorted(values)[int(0.99 * len(values))]


def run_workload(url: str, model: str, work: Workload, seed: str) -> dict[str, float]:
    processes = max(1, min(work.clients // 16, (os.cpu_count() or 2) // 2))
    start_at = time.monotonic() + 0.5
    with ProcessPoolExecutor(processes) as pool:
        shares = [range(i, work.clients, processes) for i in range(processes)]
        jobs = [pool.submit(run_clients, url, model, work, seed, share, start_at) for share in shares]
        timings = [timing for job in jobs for timing in job.result()]
    seconds = max(times[-1] for times in timings) - min(times[0] for times in timings)
    waits = [times[1] - times[0] for times in timings]
    figures = {
        "seconds": seconds,
        "output_tokens_per_s": len(timings) * work.output / seconds,
        "ttft_ms": 1000 * statistics.median(waits),
        "ttft_p99_ms": 1000 * p99(waits),
    }
    if work.output > 1:
        figures["tpot_ms"] = 1000 * statistics.median(times[-1] - times[1] for times in timings) / (work.output - 1)
        figures["gap_p99_ms"] = 1000 * p99([b - a for times in timings for a, b in pairwise(times[1:])] or [0])
    return {name: round(value, 2) for name, value in figures.items()}


def wait_for_first_token(url: str, server: subprocess.Popen, limit: float) -> str:
    deadline = time.monotonic() + limit
    while server.poll() is None and time.monotonic() < deadline:
        try:
            model = json.load(urllib.request.urlopen(f"{url}/v1/models", timeout=5))["data"][0]["id"]
            body = json.dumps({"model": model, "prompt": [1000, 1001], "max_tokens": 1}).encode()
            request = urllib.request.Request(f"{url}/v1/completions", body, {"Content-Type": "application/json"})
            urllib.request.urlopen(request, timeout=limit).read()
            return model
        except OSError:
            time.sleep(0.05)
    raise RuntimeError("the server gave no token; see its log")


def stop(server: subprocess.Popen) -> None:
    for how in (signal.SIGTERM, signal.SIGKILL):
        try:
            os.killpg(server.pid, how)
            server.wait(10)
        except (ProcessLookupError, subprocess.TimeoutExpired):
            pass


@dataclass
class Server:
    pid: int  # of its process group too
    url: str
    model: str
    start_s: float

    def measure(self, work: Workload, seed: str) -> dict[str, float]:
        """A repeat needs a seed of its own, to miss the prefix cache."""
        warm_up = replace(work, clients=min(work.clients, max(1, 16384 // work.prompt)), rounds=1, output=8)
        run_workload(self.url, self.model, warm_up, f"warm-up/{seed}")
        return run_workload(self.url, self.model, work, seed)


@contextmanager
def serving(command: list[str], log_file: str | Path, start_limit: float) -> Iterator[Server]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    url, started = f"http://127.0.0.1:{port}", time.monotonic()
    with open(log_file, "a") as log:
        command = [*command, "--host", "127.0.0.1", "--port", str(port)]
        server = subprocess.Popen(command, stdout=log, stderr=log, process_group=0)
    try:
        model = wait_for_first_token(url, server, start_limit)
        yield Server(server.pid, url, model, round(time.monotonic() - started, 2))
    finally:
        stop(server)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--label", required=True)
    parser.add_argument("--workloads", default="", help=f"comma-separated, repeats allowed, of: {', '.join(WORKLOADS)}")
    parser.add_argument("--log", default=os.devnull, help="file for the server's output")
    parser.add_argument("--start-limit", type=float, default=300, help="seconds")
    parser.add_argument("command", nargs="+")
    args = parser.parse_args()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("stopped"))  # so that the server is stopped too
    chosen = [name for name in args.workloads.split(",") if name]
    if unknown := set(chosen) - set(WORKLOADS):
        parser.error(f"unknown workloads: {', '.join(unknown)}")

    with serving(args.command, args.log, args.start_limit) as server:
        print(json.dumps({"label": args.label, "start_s": server.start_s}), flush=True)
        for number, name in enumerate(chosen):
            figures = server.measure(WORKLOADS[name], f"{name}/{chosen[:number].count(name)}")
            print(json.dumps({"label": args.label, "workload": name} | figures), flush=True)


if __name__ == "__main__":
    main()
