"""Starts a server on a free port of the loopback interface, and reads its use of memory and CPU time."""

import os
import re
import subprocess
import tempfile
import time
import urllib.request
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

HOST = "127.0.0.1"


@dataclass
class LocalServer:
    process: subprocess.Popen[bytes]
    port: int
    log: Path

    @property
    def url(self) -> str:
        return f"http://{HOST}:{self.port}"

    def resident_bytes(self) -> int:
        return int(Path(f"/proc/{self.process.pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")

    def cpu_seconds(self) -> float:
        """User and system time, of all threads."""
        fields = Path(f"/proc/{self.process.pid}/stat").read_text().rpartition(")")[2].split()
        return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")

    def get(self, path: str) -> str:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(self.url + path, timeout=60) as reply:
            return str(reply.read().decode())

    def gauges(self) -> dict[str, float]:
        """The last sample of each name on the metrics page, without `vllm:`."""
        return {name: float(value) for name, value in re.findall(r"(?m)^vllm:(\w+)\{.*\} (\S+)$", self.get("/metrics"))}


@contextmanager
def local_server(command: Sequence[str], start_seconds: float = 900) -> Iterator[LocalServer]:
    """`command` gets `--host` and `--port` appended. The server ends with the block."""
    environment = {name: value for name, value in os.environ.items() if name != "VLLM_API_KEY"}
    environment["VLLM_SERVER_DEV_MODE"] = "1"
    with tempfile.NamedTemporaryFile() as output:
        log = Path(output.name)
        arguments = [*command, "--host", HOST, "--port", "0"]
        process = subprocess.Popen(arguments, stdin=subprocess.DEVNULL, stdout=output, stderr=output, env=environment)
        try:
            deadline = time.monotonic() + start_seconds
            while not (found := re.search(r"Serving on http://\S+:(\d+)\n", log.read_text(errors="replace"))):
                if process.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(f"the server did not start:\n{log.read_text(errors='replace')}")
                time.sleep(0.05)
            yield LocalServer(process, int(found[1]), log)
        finally:
            process.terminate()
            try:
                process.wait(30)
            finally:
                process.kill()
