"""`quire chat`, `quire complete` and `quire run-batch`, against what the openai client gets from the same model."""

import json
import os
import pty
import socket
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from support.server import Server

TEMPLATE = "{% for message in messages %}{{ message.role }}={{ message.content }};{% endfor %}"
FLAGS = ["--device", "cpu", "--dtype", "float32", "--served-model-name", "tiny", "--chat-template", TEMPLATE]
FLAGS += ["--override-generation-config.temperature", "0"]


@pytest.fixture(scope="module")
def server(quire, app_model):
    with Server(quire.path, "serve", app_model, *FLAGS) as running:
        yield running


def completion(server, prompt, max_tokens):
    return server.client.completions.create(model="tiny", prompt=prompt, max_tokens=max_tokens).choices[0].text


def printed(quire, *words, stdin=b""):
    """As bytes, since a random model writes carriage returns too."""
    result = subprocess.run([quire.path, *words], env=quire.environment, input=stdin, capture_output=True, timeout=60)
    assert result.returncode == 0, result.stderr
    return result.stdout.decode()


def test_complete(quire, server):
    words = ["complete", "--url", f"{server.url}/v1/", "--max-tokens", "9"]
    assert printed(quire, *words, "-q", '-é"') == f"Using model: tiny\n{completion(server, '-é' + chr(34), 9)}\n"
    assert "(9 tokens in " in printed(quire, *words, "--stats", stdin=b"a\n")


def test_chat_keeps_the_conversation(quire, server):
    messages = [{"role": "system", "content": "None"}]
    for text in ("one", "two"):
        messages.append({"role": "user", "content": text})
        reply = server.client.chat.completions.create(model="tiny", messages=messages, max_tokens=6)
        messages.append({"role": "assistant", "content": reply.choices[0].message.content})
    words = ["chat", "--url", f"{server.url}/v1", "--system-prompt", "None", "--max-tokens", "6"]
    expected = f"Using model: tiny\n{messages[2]['content']}\n{messages[4]['content']}\n"
    assert printed(quire, *words, stdin=b"one\r\n\ntwo") == expected


def test_key_from_a_config_file_guards_the_server(quire, app_model, tmp_path):
    (tmp_path / "quire.yaml").write_text(f"model: {app_model}\napi-key: [first, second]\n")
    with Server(quire.path, "serve", "--config", tmp_path / "quire.yaml", *FLAGS) as guarded:
        words = ["complete", "--url", f"{guarded.url}/v1", "-q", "a"]
        assert "--api-key gives the key" in quire.refusal(*words)
        assert "answered 401" in quire.refusal(*words, "--api-key", "third", OPENAI_API_KEY="first")
        assert printed(quire, *words, "--api-key", "second").startswith("Using model: tiny\n")


def test_client_names_what_went_wrong(quire, server):
    assert "--url ends in /v1" in quire.refusal("chat", "--url", server.url)
    assert "--url must be" in quire.refusal("chat", "--url", f"127.0.0.1:{server.port}")
    result = quire.run("complete", "--url", f"{server.url}/v1", "--model-name", "other", "-q", "a")
    assert result.returncode == 1 and "404: The model `other` does not exist" in result.stderr
    with socket.socket() as holder:  # bound and not listening
        holder.bind(("127.0.0.1", 0))
        assert "cannot connect" in quire.refusal("chat", "--url", f"http://127.0.0.1:{holder.getsockname()[1]}/v1")


@pytest.mark.parametrize(
    ("ending", "error"),
    [("data: [DONE]", ""), ("", "ended before"), ('data: {"error": {"message": "no room"}}', "gave up: no room")],
)
def test_client_sends_its_key_and_marks_reasoning(quire, ending, error):
    keys = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            keys.append(self.headers["Authorization"])
            self.send_response(200)
            self.end_headers()
            for delta in ({"reasoning": "a", "reasoning_content": "a"}, {"reasoning_content": "b"}, {"content": "c"}):
                self.wfile.write(f": alive\r\n\r\ndata: {json.dumps({'choices': [{'delta': delta}]})}\r\n\r\n".encode())
            self.wfile.write(ending.encode())

    with HTTPServer(("127.0.0.1", 0), Handler) as mock:
        threading.Thread(target=mock.handle_request, daemon=True).start()
        url = f"http://127.0.0.1:{mock.server_port}/v1"
        result = quire.run("chat", "--url", url, "--model-name", "m", "-q", "hi", OPENAI_API_KEY="key")
    assert keys == ["Bearer key"]
    assert result.stdout.rstrip() == "Using model: m\n<think>\nab\n</think>\nc"
    assert error in result.stderr and result.returncode == bool(error)


def line(custom_id, url="/v1/completions", **body):
    return json.dumps({"custom_id": custom_id, "method": "POST", "url": url, "body": body}, ensure_ascii=False)


@pytest.fixture
def batch(quire, app_model, tmp_path):
    def run(data, *flags):
        (tmp_path / "in").write_bytes(data)
        (tmp_path / "out").write_text("an earlier run\n" * 100_000)
        quire.output("run-batch", "--model", app_model, *FLAGS, "-i", tmp_path / "in", "-o", tmp_path / "out", *flags)
        return [json.loads(reply) for reply in (tmp_path / "out").read_bytes().splitlines()]

    return run


def text(reply):
    assert (reply["response"]["status_code"], reply["error"]) == (200, None)
    return reply["response"]["body"]["choices"][0]["text"]


@pytest.mark.parametrize("inflight", [1, 2, 1000])
def test_batch_answers_in_order(batch, server, inflight):
    lengths = [120] + [1, 3] * 20  # the first ends last, and more than 16 times 2 replies wait for it
    lines = [line(f"r{index}", prompt=f"p{index % 3}", max_tokens=length) for index, length in enumerate(lengths)]
    replies = batch("\n".join(lines).encode(), "--max-inflight", inflight, "--max-num-queued-reqs", 1)
    assert [reply["custom_id"] for reply in replies] == [f"r{index}" for index in range(len(lines))]
    assert len({reply["id"] for reply in replies}) == len(lines)
    for index in (0, 1, 2, 40):
        assert text(replies[index]) == completion(server, f"p{index % 3}", lengths[index])


def test_bad_line_fails_alone(batch, server):
    good = line("good", prompt="a", max_tokens=3)
    bad = {
        good[:-5]: "not valid JSON",
        "[1]": "not a JSON object",
        "[" * 100_000: "nested",
        good.replace('"a"', '"\udcff"'): "UTF-8",
        good.replace("custom_id", "id"): "custom_id is missing",
        good.replace("POST", "GET"): "method must be POST",
        line("x", "/v1/nothing"): "/v1/nothing",
        line("x", prompt="a", stream=True): "cannot stream",
        line("x", prompt="a", model="other"): "`other`",
        line("x", prompt="a", temperature=-1): "temperature",
        line("x", prompt="a" * 300): "256",
    }
    chat = line("chat", "/v1/chat/completions", messages=[{"role": "user", "content": "a"}], max_tokens=2)
    first, *failed, last = batch("\n\n".join([good, *bad, chat]).encode(errors="surrogateescape"))
    assert text(first) == completion(server, "a", 3)
    assert last["response"]["body"]["object"] == "chat.completion"
    for index, (reply, cause) in enumerate(zip(failed, bad.values(), strict=True)):
        assert reply["response"]["status_code"] in (400, 404) and reply["response"]["body"] is None
        assert reply["error"]["line"] == 2 * index + 3 and cause in reply["error"]["error"]["message"]


@pytest.mark.parametrize(("encoding", "end"), [("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("utf-16-be", "\r")])
def test_batch_saved_on_other_systems(batch, server, encoding, end):
    lines = ["", line("é😀", prompt="é😀", max_tokens=4), " \t", "{", ""]
    good, bad = batch(end.join(lines).encode(encoding))
    assert (good["custom_id"], text(good), bad["error"]["line"]) == ("é😀", completion(server, "é😀", 4), 4)


def test_batch_shows_a_bar_on_a_terminal_and_reads_a_pipe(quire, app_model):
    screen, terminal = pty.openpty()
    command = [quire.path, "run-batch", app_model, *FLAGS, "-i", "/dev/stdin", "-o", "/dev/stdout"]
    with os.fdopen(screen, "rb", 0) as shown, os.fdopen(terminal, "wb") as stderr:
        environment = quire.environment | {"VLLM_LOGGING_LEVEL": "ERROR"}
        data = line("a", prompt="a").encode()
        output = subprocess.check_output(command, env=environment, input=data, stderr=stderr, timeout=60)
        assert b"] 0 of 1 requests" in shown.read(4096)
    assert json.loads(output)["custom_id"] == "a"


def test_batch_checks_its_files_first_and_spares_them(quire, tmp_path):
    source, earlier = tmp_path / "in", tmp_path / "out"
    source.write_text(line("a"))
    earlier.write_text("earlier")
    words = ["run-batch", tmp_path / "no-model"]
    assert "absent" in quire.refusal(*words, "-i", tmp_path / "absent", "-o", earlier)
    assert "absent" in quire.refusal(*words, "-i", source, "-o", tmp_path / "absent/out")
    assert "both the input and the output" in quire.refusal(*words, "-i", source, "-o", source)
    assert "no-model" in quire.refusal(*words, "-i", source, "-o", earlier)
    assert (source.read_text(), earlier.read_text()) == (line("a"), "earlier")
    source.write_text(json.dumps([json.loads(line("a"))], indent=2))
    assert "is one JSON list" in quire.refusal(*words, "-i", source, "-o", earlier)
