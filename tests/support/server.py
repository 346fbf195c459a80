"""Runs a server for a test, on a free port of the loopback interface."""

import functools
import http.client
import json
import re
import socket
import subprocess
import tempfile
import time
from pathlib import Path

import openai
from huggingface_hub import snapshot_download
from support.build import SANITIZER, program

REPLY_SECONDS = 600 if SANITIZER == "thread" else 120  # after which a server counts as hung

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


def wait_for(condition, what, seconds=30):
    """Returns the first true value of `condition()`."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"timed out waiting for {what}"
        time.sleep(0.005)
    return value


@functools.cache
def tokenizer_folder():
    return Path(snapshot_download(SMOLLM, allow_patterns=["tokenizer*.json", "special_tokens_map.json"]))


class Server:
    """A context manager. `command` gets `--host` and `--port` appended. `options` go to Popen."""

    def __init__(self, *command, host="127.0.0.1", port=0, start_seconds=300, **options):
        self._folder = tempfile.TemporaryDirectory()
        self._log = Path(self._folder.name) / "log"
        command = [*map(str, command), "--host", host, "--port", str(port)]
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log, **options
            )
        try:
            scheme, port = wait_for(self._find_address, "the server to start", start_seconds).groups()
        except BaseException:
            self.__exit__()
            raise
        self.port = int(port or 0)  # a Unix socket has none
        self.url = f"{scheme}://127.0.0.1:{self.port}"
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key="unused", max_retries=0, timeout=REPLY_SECONDS)

    def _find_address(self):
        assert self.process.poll() is None, f"the server ended with {self.process.returncode}:\n{self.log()}"
        return re.search(r"Serving on (https?)://(?:unix:.+|\S+:(\d+))\n", self.log())

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.terminate()
        try:
            self.process.communicate(timeout=30)
            log = self.log()
            report = re.search(r"\w+Sanitizer:|: runtime error: ", log)
            assert not report, log[report.start() :][:6000]
        finally:
            self.process.kill()
            self._folder.cleanup()

    def log(self):
        return self._log.read_text(errors="replace")

    def connect(self):
        return socket.create_connection(("127.0.0.1", self.port), timeout=30)

    def request(self, path, body=None, headers=None):
        """Returns the status and the raw body. A `body` makes it a POST: bytes, or a value to write as JSON."""
        status, _, reply = self.exchange("GET" if body is None else "POST", path, body, headers)
        return status, reply

    def exchange(self, method, path, body=None, headers=None):
        """Returns the status, the headers and the raw body."""
        if body is not None and not isinstance(body, bytes):
            body = json.dumps(body).encode()
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=REPLY_SECONDS)
        try:
            connection.request(method, path, body, {"Content-Type": "application/json"} | (headers or {}))
            reply = connection.getresponse()
            return reply.status, reply.headers, reply.read()
        finally:
            connection.close()


class ScriptedServer(Server):
    """tests/server/scripted_server.cpp, with SmolLM2's tokenizer. A greedy request gets its prompt back, repeated."""

    NAN_TRIGGER = 3
    FAULT_TRIGGER = 4
    MODEL_LEN = 32768

    def __init__(self, *flags, **options):
        super().__init__(program("scripted_server"), tokenizer_folder(), *flags, **options)

    def counts(self):
        self.process.stdin.write(b"\n")
        self.process.stdin.flush()
        return json.loads(self.process.stdout.readline())

    def wait_for_counts(self, **expected):
        wait_for(lambda: expected.items() <= self.counts().items(), f"the engine's counts to be {expected}")

    def wait_until_idle(self):
        self.wait_for_counts(running=0, waiting=0, used_blocks=0)

    def complete(self, prompt, **fields):
        """Greedy unless `fields` say otherwise. They go into the body as they are, so vLLM's own work too."""
        stream = fields.pop("stream", False)
        return self.client.completions.create(
            model="scripted", prompt=prompt, stream=stream, extra_body={"temperature": 0} | fields
        )

    def chat(self, content, **fields):
        stream = fields.pop("stream", False)
        messages = [{"role": "user", "content": content}] if isinstance(content, str) else content
        return self.client.chat.completions.create(
            model="scripted", messages=messages, stream=stream, extra_body={"temperature": 0} | fields
        )

    def assert_serves(self):
        assert self.complete("Hello world", max_tokens=2).choices[0].text == "Hello world"
