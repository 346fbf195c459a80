"""Short runs of the two benchmarks that load a server."""

import asyncio

import soak
import streams
from local_server import local_server
from support.build import SANITIZER, program
from support.server import tokenizer_folder


def scripted(flags):
    return [str(program("scripted_server")), str(tokenizer_folder()), *flags.split()]


def test_a_short_soak():
    command = scripted("--step-ms 2 --dev-mode 1 --tool-call-parser hermes --reasoning-parser deepseek_r1")
    # So short a run is all warm-up, and says nothing of leaks.
    report = soak.soak(command, soak.Settings(seconds=5, clients=40, pause=0.1, timeout=60, growth_mib=256))
    assert report["failures"] == []
    assert report["not_offered"] == []
    assert set(report["requests"]) == {"good", "malformed", "oversized", "abandoned"}


def test_every_one_of_many_streams_moves():
    with local_server(scripted("--rows 500 --step-ms 50")) as server:
        report = asyncio.run(streams.measure(server, 500, 1))
    if not SANITIZER:  # which takes memory of its own
        assert report["bytes_per_stream"] < 64_000
