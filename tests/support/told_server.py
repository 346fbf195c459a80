"""A scripted server whose model says what a request tells it to, for the APIs that reshape a chat."""

import contextlib
import json
import tempfile
from pathlib import Path

from support.server import ScriptedServer

# The greedy model repeats its prompt up to the first end token: `say`, or else all that the template was given.
TEMPLATE = (
    "{% if say is defined %}{{ say }}<|im_end|>{% endif %}"
    "{{ {'messages': messages, 'tools': tools, 'effort': reasoning_effort | default(none),"
    " 'thinks': enable_thinking | default(none)} | tojson }}<|im_end|>"
)
SCHEMA = {
    "type": "object",
    "properties": {"city": {"enum": ["Oslo", "Zürich"]}},
    "required": ["city"],
    "additionalProperties": False,
}
THOUGHT_AND_CALLS = (
    "<think>Two cities.</think>I will look.\n"
    '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>\n'
    '<tool_call>\n{"name": "weather", "arguments": {"city": "Zürich"}}\n</tool_call>\n'
)
THOUGHT_AND_NO = "<think>No call.</think>No."  # without the thought, a mask would steer the model into an endless one
FAILS_MIDWAY = "<repo_name>One two three four five"  # starts with ScriptedServer.NAN_TRIGGER


@contextlib.contextmanager
def told_server(*flags):
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "chat_template.jinja").write_text(TEMPLATE)
        parsers = ["--tool-call-parser", "hermes", "--reasoning-parser", "qwen3"]
        with ScriptedServer("--template-folder", folder, *parsers, *flags) as server:
            yield server


def told(text=None, **fields):
    """The `extra_body` of a request that gets `text` for an answer, or with None the template's input as JSON."""
    return {"temperature": 0, "chat_template_kwargs": {} if text is None else {"say": text}} | fields


def raw_events(server, path, body):
    """The data of a stream's events, each of which must be named for its type."""
    status, text = server.request(path, body | {"stream": True})
    assert status == 200 and text.endswith(b"\n\n")
    events = []
    for event in text.decode().split("\n\n")[:-1]:
        name, data = event.splitlines()
        events.append(json.loads(data.removeprefix("data: ")))
        assert name == f"event: {events[-1]['type']}"
    return events


def assert_disconnect_cancels(path, body):
    with told_server("--step-ms", 20) as server:
        for stream in (False, True):
            data = json.dumps(body | told(ignore_eos=True, stream=stream)).encode()
            head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
            with server.connect() as connection:
                connection.sendall(f"{head}Content-Length: {len(data)}\r\n\r\n".encode() + data)
                server.wait_for_counts(running=1)
            server.wait_until_idle()
