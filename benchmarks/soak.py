"""Starts a server, and mixes good, malformed, oversized and abandoned requests over all of its routes.

    python benchmarks/soak.py -- build/quire serve MODEL --enable-auto-tool-choice --tool-call-parser hermes

It fails unless the server stays up, answers every request as it should, keeps its memory flat, gets every cache block
back, and exits with 0 on SIGTERM. Keep a cache in host memory small: its pages count as growth when first used.
"""

import argparse
import asyncio
import contextlib
import json
import random
import statistics
import sys
import time
from collections import Counter
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from typing import Any

import aiohttp
from local_server import HOST, LocalServer, local_server
from soak_requests import NOT_HTTP, Call, damaged, good_calls, oversized, post

MIB = 1 << 20
JSON = {"Content-Type": "application/json"}
BUSY_GAUGES = ("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc")


@dataclass
class Settings:
    seconds: float = 600
    clients: int = 200
    pause: float = 1  # a client's mean rest between requests, in seconds
    timeout: float = 300  # a request that takes longer has hung
    growth_mib: float = 16  # of the median resident memory, from the run's second quarter to its last
    seed: int = 0


class WrongReply(Exception):
    pass


class Soak:
    def __init__(self, server: LocalServer, session: aiohttp.ClientSession, settings: Settings) -> None:
        self.server, self.session, self.settings = server, session, settings
        model = json.loads(server.get("/v1/models"))["data"][0]
        self.model: str = model["id"]
        self.oversized_requests = oversized(model["max_model_len"])
        self.not_offered: list[str] = []
        self.sent: Counter[str] = Counter()
        self.failures: list[str] = []
        self.memory: list[int] = []

    async def ask(self, call: Call, body: bytes | None) -> tuple[int, str]:
        async with self.session.request("POST" if body is not None else "GET", call.path, data=body) as reply:
            return reply.status, await reply.text()

    async def probe(self) -> None:
        """Leaves out what the server's flags do not offer."""
        for name, call in good_calls(random.Random(0), self.model).items():
            if call.needs_flags and (await self.ask(call, json.dumps(call.body).encode()))[0] in (400, 404):
                self.not_offered.append(name)

    def pick(self, rng: random.Random) -> Call:
        call = rng.choice([each for name, each in good_calls(rng, self.model).items() if name not in self.not_offered])
        if call.stream_end and rng.random() < 0.5:
            call.body["stream"] = True
        return call

    @contextlib.asynccontextmanager
    async def raw(self, request: bytes) -> AsyncIterator[asyncio.StreamReader]:
        reader, writer = await asyncio.open_connection(HOST, self.server.port)
        try:
            writer.write(request)
            yield reader
        finally:
            writer.transport.abort()

    async def expect_status(self, request: bytes, status: int) -> None:
        async with self.raw(request) as reader:
            if not (line := await reader.readline()).startswith(b"HTTP/1.1 %d" % status):
                raise WrongReply(f"{request[:100]!r} got {line!r}, not {status}")

    async def good(self, rng: random.Random) -> None:
        call = self.pick(rng)
        status, reply = await self.ask(call, None if call.body is None else json.dumps(call.body).encode())
        if status == 200 and call.body and call.body.get("stream"):
            data = [line[6:] for line in reply.split("\n") if line.startswith("data: ")]
            events = [json.loads(each) for each in data if each != "[DONE]"]
            failed = any(event.get("error") or event.get("type") in ("error", "response.failed") for event in events)
            answered = bool(events) and not failed and call.stream_end in data[-1]
        else:
            answered = status == 200 and call.expect in reply
        if not answered:
            raise WrongReply(f"{call.path} {json.dumps(call.body)} got {status} {reply[-300:]!r}")

    async def malformed(self, rng: random.Random) -> None:
        call = self.pick(rng)
        if call.body is None:
            return await self.expect_status(rng.choice(NOT_HTTP), 400)
        body = damaged(rng, call.body)
        status, reply = await self.ask(call, body)
        if status != 200 and not (status in (400, 404) and json.loads(reply)["error"]["message"]):
            raise WrongReply(f"{call.path} {body!r} got {status} {reply[:300]!r}")

    async def oversized(self, rng: random.Random) -> None:
        request, status, _ = rng.choices(self.oversized_requests, [each[2] for each in self.oversized_requests])[0]
        await self.expect_status(request, status)

    async def abandoned(self, rng: random.Random) -> None:
        while not (call := self.pick(rng)).stream_end:
            pass
        long = {"max_tokens": 512, "max_output_tokens": 512, "ignore_eos": True}
        request = post(call.path, json.dumps(call.body | long).encode())
        if rng.random() < 0.2:
            request = request[: rng.randrange(len(request))]
        async with self.raw(request):
            await asyncio.sleep(rng.choice([0, 0.002, 0.05, 0.5]))

    async def client(self, rng: random.Random, end: float) -> None:
        while self.server.process.poll() is None:
            await asyncio.sleep(rng.uniform(0, 2 * self.settings.pause))
            if time.monotonic() > end:
                return
            action = rng.choices([self.good, self.malformed, self.oversized, self.abandoned], [60, 20, 5, 15])[0]
            self.sent[action.__name__] += 1
            try:
                await asyncio.wait_for(action(rng), self.settings.timeout)
            except (WrongReply, aiohttp.ClientError, OSError, ValueError, LookupError) as error:
                self.failures.append(f"{action.__name__}: {error!r}")

    async def watch_memory(self, end: float) -> None:
        while time.monotonic() < end and self.server.process.poll() is None:
            self.memory.append(self.server.resident_bytes())
            await asyncio.sleep(self.settings.seconds / 200)

    async def check_idle(self) -> None:
        deadline = time.monotonic() + self.settings.timeout
        while True:
            gauges = self.server.gauges()
            busy = {name: gauges[name] for name in BUSY_GAUGES} | json.loads(self.server.get("/load"))
            if not any(busy.values()):
                return
            if time.monotonic() > deadline:
                return self.failures.append(f"still busy with no client: {busy}")
            await asyncio.sleep(0.1)

    async def run(self) -> dict[str, Any]:
        settings = self.settings
        await self.probe()
        start, start_cpu = time.monotonic(), self.server.cpu_seconds()
        end = start + settings.seconds
        clients = [self.client(random.Random(f"{settings.seed} {i}"), end) for i in range(settings.clients)]
        await asyncio.gather(self.watch_memory(end), *clients)
        if self.server.process.poll() is not None:
            return {"failures": [f"the server died:\n{self.server.log.read_text(errors='replace')[-4000:]}"]}
        await self.check_idle()

        count = len(self.memory)
        quarters = [statistics.median(self.memory[i * count // 4 : (i + 1) * count // 4 + 1]) / MIB for i in range(4)]
        if quarters[3] - quarters[1] > settings.growth_mib:
            self.failures.append(f"memory grew from {quarters[1]:.0f} to {quarters[3]:.0f} MiB")
        return {
            "requests": dict(self.sent),
            "not_offered": self.not_offered,
            "output_tokens": int(self.server.gauges()["generation_tokens_total"]),
            "server_cores": round((self.server.cpu_seconds() - start_cpu) / (time.monotonic() - start), 3),
            "median_mib_by_quarter": [round(each, 1) for each in quarters],
            "peak_mib": round(max(self.memory) / MIB, 1),
            "failure_count": len(self.failures),
            "failures": self.failures[:20],
        }


def soak(command: Sequence[str], settings: Settings) -> dict[str, Any]:
    """Returns the report. Its `failures` are empty if all went well."""

    async def drive(server: LocalServer) -> dict[str, Any]:
        connector = aiohttp.TCPConnector(limit=0)
        timeout = aiohttp.ClientTimeout(total=settings.timeout)
        async with aiohttp.ClientSession(server.url, connector=connector, headers=JSON, timeout=timeout) as session:
            return await Soak(server, session, settings).run()

    with local_server(command) as server:
        report = asyncio.run(drive(server))
    if server.process.returncode != 0:
        report["failures"].append(f"the server exited with {server.process.returncode}")
    return report


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seconds", type=float, default=Settings.seconds)
    parser.add_argument("--clients", type=int, default=Settings.clients)
    parser.add_argument("--pause", type=float, default=Settings.pause, help="a client's mean rest, in seconds")
    parser.add_argument("--timeout", type=float, default=Settings.timeout, help="of one request, in seconds")
    parser.add_argument("--growth-mib", type=float, default=Settings.growth_mib, help="that still counts as flat")
    parser.add_argument("--seed", type=int, default=Settings.seed)
    parser.add_argument("command", nargs="+", help="starts the server; --host and --port are added")
    options = vars(parser.parse_args())
    command = options.pop("command")
    report = soak(command, Settings(**options))
    print(json.dumps(report, indent=2))
    sys.exit(1 if report["failures"] else 0)


if __name__ == "__main__":
    main()
