import json
import re
import shutil
import socket
import subprocess
import urllib.request
from contextlib import contextmanager

import pytest

LOCAL = ["--device", "cpu", "--host", "127.0.0.1", "--port", "0"]


@contextmanager
def serving(quire, *words):
    """Yields a function from a route, and a body to post, to the reply."""
    command = [quire.path, "serve", *words, *LOCAL]
    with subprocess.Popen(command, env=quire.environment, stderr=subprocess.PIPE, text=True) as process:
        try:
            address = next((m[0] for line in process.stderr if (m := re.search(r"http://127\.0\.0\.1:\d+", line))), "")
            assert address, "the server did not start"

            def call(route, **body):
                data = json.dumps(body).encode() if body else None
                request = urllib.request.Request(address + route, data, {"Content-Type": "application/json"})
                with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=30) as reply:
                    return json.load(reply)

            yield call
            process.terminate()
            assert process.wait(timeout=30) == 0
        finally:
            process.kill()


def test_only_glibc_and_openssl_are_needed_at_start(quire):
    dynamic = subprocess.run(["readelf", "-d", quire.path], capture_output=True, text=True, check=True).stdout
    needed = set(re.findall(r"\(NEEDED\).*\[(.+?)\.so", dynamic))
    allowed = {"libc", "libm", "libdl", "libpthread", "librt", "ld-linux-x86-64", "ld-linux-aarch64"}
    assert "libc" in needed
    assert needed <= allowed | {"libssl", "libcrypto"}
    assert "RPATH" not in dynamic and "RUNPATH" not in dynamic


def test_version_and_help(quire):
    assert re.fullmatch(r"quire \d+\.\d+\.\d+\n", quire.output("--version"))
    assert "perplexity" in quire.output("--help")
    assert re.search(r"Memory:\n +--max-model-len", quire.output("serve", "--help"))


def test_flags_reach_the_running_server(quire, app_model, tmp_path):
    model = shutil.copytree(app_model, tmp_path / "model", ignore=shutil.ignore_patterns("tokenizer.json"))
    flags = ["--tokenizer", app_model, "--served-model-name", "first", "second", "--max_model_len=0.1k", "-tp", "1"]
    flags += ["--chat-template", "{{ messages[0].content }}!"]
    flags += ["--override-generation-config", '{"max_new_tokens": 3, "temperature": 0}']
    with serving(quire, model, *flags) as call:
        assert [(m["id"], m["max_model_len"]) for m in call("/v1/models")["data"]] == [("first", 100), ("second", 100)]
        request = {"model": "second", "messages": [{"role": "user", "content": "four"}], "ignore_eos": True}
        replies = [call("/v1/chat/completions", **request, max_tokens=10, seed=seed) for seed in (1, 2)]
    assert (replies[0]["usage"]["prompt_tokens"], replies[0]["usage"]["completion_tokens"]) == (5, 3)
    assert replies[0]["choices"] == replies[1]["choices"]


def test_seed_decides_the_draws(quire, app_model):
    def sample(seed):
        with serving(quire, app_model, "--seed", seed) as call:
            return call("/v1/completions", model=str(app_model), prompt="a", ignore_eos=True)["choices"][0]["text"]

    assert sample("1") == sample("1") != sample("2")


def test_bad_usage_exits_with_2(quire, app_model):
    assert "--tensor-parallel-size 2" in quire.refusal("serve", app_model, *LOCAL, "-tp", 2, status=2)
    message = quire.refusal("serve", app_model, *LOCAL, status=2, VLLM_API_KEY="hidden")
    assert "VLLM_API_KEY" in message and "hidden" not in message


def test_notices_obey_the_logging_level(quire, tmp_path):
    words = ["serve", tmp_path, *LOCAL, "--trust-remote-code"]
    assert "--trust-remote-code has no effect" in quire.run(*words).stderr
    assert len(quire.run(*words, VLLM_LOGGING_LEVEL="ERROR").stderr.splitlines()) == 1


def test_bad_model_path(quire, tmp_path):
    assert str(tmp_path / "absent") in quire.refusal("serve", tmp_path / "absent", *LOCAL)
    assert "config.json" in quire.refusal("serve", tmp_path, *LOCAL)


@pytest.mark.parametrize("name", ["config.json", "model.safetensors", "tokenizer.json"])
@pytest.mark.parametrize("damage", ["missing", "cut short"])
def test_damaged_checkpoint(quire, app_model, tmp_path, name, damage):
    path = shutil.copytree(app_model, tmp_path / "model") / name
    if damage == "missing":
        path.unlink()
    else:
        path.write_bytes(path.read_bytes()[:-20])
    assert name in quire.refusal("serve", path.parent, *LOCAL)


def test_taken_port_is_found_before_the_model_is_read(quire, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as holder:
        port = holder.getsockname()[1]
        message = quire.refusal("serve", tmp_path / "absent", *LOCAL, "--port", port)
    assert str(port) in message and "in use" in message
