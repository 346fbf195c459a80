"""Holds many streams open on the scripted server, and reports what the server spends on them.

    python benchmarks/streams.py build/scripted_server TOKENIZER_FOLDER

The time and the memory are the whole process's: sockets, frontend, scheduler and the scripted model.
"""

import argparse
import asyncio
import json
import resource
import time

from local_server import HOST, LocalServer, local_server


class Stream(asyncio.Protocol):
    """Counts one reply's events, and costs the machine little else."""

    def __init__(self) -> None:
        self.events = 0
        self.tail = b""
        self.ended = False

    def data_received(self, data: bytes) -> None:
        data = self.tail + data
        self.events += data.count(b"data: {")
        self.tail = data[-6:]
        self.ended |= b"[DONE]" in data

    def connection_lost(self, exc: Exception | None) -> None:
        self.ended = True


def chat_request(index: int) -> bytes:
    messages = [{"role": "user", "content": f"Stream {index}"}]
    body = json.dumps({"messages": messages, "stream": True, "ignore_eos": True, "temperature": 0})
    head = f"POST /v1/chat/completions HTTP/1.1\r\nContent-Type: application/json\r\nContent-Length: {len(body)}"
    return f"{head}\r\n\r\n{body}".encode()


async def measure(server: LocalServer, count: int, seconds: float) -> dict[str, float]:
    loop = asyncio.get_running_loop()
    idle_bytes = server.resident_bytes()
    async with asyncio.timeout(120):
        transports, streams = zip(
            *[await loop.create_connection(Stream, HOST, server.port) for _ in range(count)], strict=True
        )
        for index, transport in enumerate(transports):
            transport.write(chat_request(index))
        while min(stream.events for stream in streams) < 2:
            await asyncio.sleep(0.1)

    before = [stream.events for stream in streams]
    start, start_cpu = time.monotonic(), server.cpu_seconds()
    await asyncio.sleep(seconds)
    elapsed, cpu = time.monotonic() - start, server.cpu_seconds() - start_cpu
    gained = [stream.events - earlier for stream, earlier in zip(streams, before, strict=True)]
    grown = server.resident_bytes() - idle_bytes
    if min(gained) == 0 or any(stream.ended for stream in streams):
        raise RuntimeError("a stream stalled or ended")
    for transport in transports:
        transport.abort()
    return {
        "streams": count,
        "events_per_second": round(sum(gained) / elapsed),
        "server_cores": round(cpu / elapsed, 3),
        "events_per_second_per_core": round(sum(gained) / cpu),
        "bytes_per_stream": round(grown / count),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("program", help="the scripted server")
    parser.add_argument("tokenizer", help="a folder with a tokenizer and a chat template")
    parser.add_argument("--streams", type=int, default=5000)
    parser.add_argument("--seconds", type=float, default=10)
    parser.add_argument("--step-ms", type=int, default=200, help="between a stream's events")
    options = parser.parse_args()
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    flags = {
        "--rows": options.streams,
        "--step-tokens": max(8192, 8 * options.streams),
        "--blocks": 8 * options.streams,
        "--step-ms": options.step_ms,
        "--access-log": 0,
    }
    command = [options.program, options.tokenizer, *(str(word) for flag in flags.items() for word in flag)]
    with local_server(command) as server:
        print(json.dumps(asyncio.run(measure(server, options.streams, options.seconds)), indent=2))


if __name__ == "__main__":
    main()
