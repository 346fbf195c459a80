"""Downloads from a mock Hub, and the cache that is shared with huggingface_hub."""

import base64
import ctypes
import fcntl
import json
import os
import pty
import random
import socket
import ssl
import struct
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from pathlib import Path

import pytest
from checkpoint.mock_hub import REPO, Hub, Server, etag, tunnel_to
from support.build import program

WEIGHTS = random.Random(0).randbytes(1_000_000)
SMALL = {
    "config.json": b'{"model_type": "llama"}',
    "generation_config.json": b"{}",
    "tokenizer.json": b'{"model": {}}',
    "tokenizer_config.json": b"{}",
    "chat_template.jinja": b"",
    "additional_chat_templates/tool use.jinja": b"tools",
}
SINGLE = SMALL | {"model.safetensors": WEIGHTS}
INDEX = "model.safetensors.index.json"
SHARDS = {f"model-{i}.safetensors": WEIGHTS[i:] for i in range(6)}
SHARDED = SMALL | SHARDS | {INDEX: json.dumps({"weight_map": {name: name for name in SHARDS}}).encode()}
EXTRAS = dict.fromkeys(["README.md", "onnx/config.json", "consolidated.safetensors", "pytorch_model.bin"], b"unwanted")


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if not path.is_dir()}


class User:
    """Runs programs with a home of their own, against one Hub. Keywords in capitals are environment variables."""

    def __init__(self, home, hub):
        self.home = home
        self.cache = home / ".cache/huggingface/hub"
        self.repo = self.cache / "models--org--tiny"
        self.partial = self.repo / "blobs" / (etag("model.safetensors", WEIGHTS) + ".incomplete")
        self.environment = {"HOME": str(home), "HF_ENDPOINT": hub.front.url + "/", "HF_HUB_DISABLE_TELEMETRY": "1"}

    def start(self, model=REPO, stderr=subprocess.PIPE, **settings):
        options = [f"{key}={value}" for key, value in settings.items() if key.islower()]
        environment = self.environment | {key: str(value) for key, value in settings.items() if key.isupper()}
        command = [program("checkpoint_probe"), "locate", model, *options]
        return subprocess.Popen(
            command, env=environment, cwd=self.home, stdout=subprocess.PIPE, stderr=stderr, text=True
        )

    def finish(self, process, status=0):
        output, self.log = process.communicate(timeout=60)
        assert process.returncode == status, self.log
        return Path(output.strip())

    def locate(self, model=REPO, **settings):
        return self.finish(self.start(model, **settings))

    def error(self, model=REPO, **settings):
        self.finish(self.start(model, **settings), status=1)
        return self.log.splitlines()[-1]

    def python(self, code):
        command = [sys.executable, "-c", f"import huggingface_hub as hf\n{code}"]
        done = subprocess.run(command, env=self.environment, capture_output=True, text=True, timeout=60)
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()


@pytest.fixture
def hub():
    with Hub(SINGLE | EXTRAS) as hub:
        yield hub


@pytest.fixture
def user(tmp_path, hub):
    return User(tmp_path, hub)


@pytest.fixture
def closed_port():
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{held.getsockname()[1]}"


def ranges(hub):
    return [request.headers["Range"] for request in hub.storage.requests]


def cut_at(size, then=lambda: None):
    def answer(http):
        start = int(http.headers.get("Range", "bytes=0-")[6:-1])
        http.reply(206, {"Content-Range": f"bytes {start}-"}, WEIGHTS[start:size], length=len(WEIGHTS) - start)
        then()

    return answer


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@contextmanager
def names_that_appear(*folders):
    """Fills a set with every name that comes into the folders, however briefly."""
    libc, moved_in, created = ctypes.CDLL(None), 0x80, 0x100
    names = set()
    with open(libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC), "rb", buffering=0) as watcher:
        for folder in folders:
            folder.mkdir(parents=True)
            assert libc.inotify_add_watch(watcher.fileno(), bytes(folder), moved_in | created) >= 0
        yield names
        events = watcher.read(1 << 20)
    while events:
        end = 16 + struct.unpack_from("I", events, 12)[0]
        names.add(events[16:end].rstrip(b"\0").decode())
        events = events[end:]


@pytest.mark.parametrize("files", [SINGLE, SHARDED], ids=["single", "sharded"])
def test_only_what_is_needed_is_fetched_and_only_once(hub, user, files):
    commit = hub.publish({"model.safetensors": b"stray"} | files | EXTRAS)
    assert contents(user.locate(files="tokenizer")) == SMALL
    folder = user.locate(HF_HUB_ETAG_TIMEOUT=1500000000)
    assert folder == user.repo / "snapshots" / commit
    assert contents(folder) == files
    assert "Downloading the weights of org/tiny" in user.log and "100%" in user.log
    assert len(user.log.splitlines()) <= 4 and "\x1b" not in user.log

    hub.front.requests.clear()
    assert user.locate() == user.locate(revision=commit) == folder
    assert [request.path for request in hub.front.requests] == [f"/api/models/{REPO}/revision/main"]
    assert user.log == ""


VOCABULARY = {"vocab.json": b"{}", "merges.txt": b""}
OLD_SMALL = {name: content for name, content in SMALL.items() if name != "tokenizer.json"} | VOCABULARY
PICKLE = {"pytorch_model.bin": b"whole"}
PICKLES = {"pytorch_model-1.bin": b"one", "pytorch_model-2.bin": b"two"}
PICKLES["pytorch_model.bin.index.json"] = json.dumps({"weight_map": {name: name for name in PICKLES}}).encode()


@pytest.mark.parametrize(
    ("wanted", "unwanted", "load_format"),
    [
        (OLD_SMALL | PICKLE, {"tf_model.h5": b"", "training_args.bin": b""}, "auto"),
        (OLD_SMALL | PICKLES, {"pytorch_model-3.bin": b""}, "auto"),
        (SINGLE, PICKLES | VOCABULARY, "auto"),
        (SMALL | PICKLE, SHARDED, "torch"),
    ],
    ids=["single", "sharded", "newer files first", "by the flag"],
)
def test_older_files_are_fetched_only_in_place_of_the_newer(hub, user, wanted, unwanted, load_format):
    commit = hub.publish(unwanted | wanted)
    folder = user.locate(format=load_format)
    assert contents(folder) == wanted
    hub.front.requests.clear()
    assert user.locate(format=load_format, revision=commit) == folder
    assert user.locate(format=load_format, HF_HUB_OFFLINE=1) == folder
    assert not hub.front.requests


def test_a_pickle_can_be_ruled_out(hub, user):
    hub.publish(OLD_SMALL | PICKLE)
    assert "--load-format rules out its pytorch_model.bin" in user.error(format="safetensors")
    assert not hub.storage.requests
    user.locate()
    assert "lacks model.safetensors" in user.error(format="safetensors", HF_HUB_OFFLINE=1)


def test_a_terminal_gets_a_bar(user):
    screen, terminal = pty.openpty()
    user.finish(user.start(stderr=terminal))
    shown = os.read(screen, 65536)
    os.close(screen)
    os.close(terminal)
    assert b"[####################] 100% of " in shown


def test_a_new_commit_reuses_unchanged_files(hub, user):
    user.locate()
    changed = SINGLE | {"config.json": b"{ }"}
    commit = hub.publish(changed, "refs/pr/1")
    assert contents(user.locate(revision="refs/pr/1")) == changed
    assert (user.repo / "refs/refs/pr/1").read_text() == commit
    assert len(hub.storage.requests) == 1


def test_huggingface_hub_reads_our_cache(hub, user):
    folder = user.locate()
    output = user.python(
        f"""
cache = hf.scan_cache_dir()
assert not cache.warnings, cache.warnings
assert hf.try_to_load_from_cache({REPO!r}, "added_tokens.json") is hf._CACHED_NO_EXIST
assert hf.snapshot_download({REPO!r}, local_files_only=True) == hf.snapshot_download({REPO!r}, allow_patterns="model*")
print(hf.hf_hub_download({REPO!r}, "model.safetensors"), *next(iter(cache.repos)).refs)"""
    )
    assert output == f"{folder}/model.safetensors main"
    assert len(hub.storage.requests) == 1
    assert os.readlink(folder / "model.safetensors") == "../../blobs/" + user.partial.stem


def test_we_read_the_cache_of_huggingface_hub(hub, user):
    folder = Path(user.python(f"print(hf.snapshot_download({REPO!r}))"))
    hub.front.requests.clear()
    assert user.locate(HF_HUB_OFFLINE=1) == user.locate(revision=folder.name) == folder
    assert not hub.front.requests
    assert user.locate() == folder
    assert len(hub.front.requests) == 1

    # Without this file the model would still start, and stop at the wrong tokens.
    (folder / "generation_config.json").unlink()
    assert "lacks generation_config.json" in user.error(HF_HUB_OFFLINE=1)
    assert contents(user.locate(revision=folder.name)) == SINGLE | EXTRAS


@pytest.mark.parametrize(
    ("settings", "cache"),
    [
        ({"XDG_CACHE_HOME": "x"}, "x/huggingface/hub"),
        ({"XDG_CACHE_HOME": "x", "HF_HOME": "~/h"}, "h/hub"),
        ({"HF_HOME": "h", "HUGGINGFACE_HUB_CACHE": "old"}, "old"),
        ({"HUGGINGFACE_HUB_CACHE": "old", "HF_HUB_CACHE": "new"}, "new"),
        ({"HF_HUB_CACHE": "new", "dir": "flag"}, "flag"),
    ],
)
def test_the_cache_is_where_the_environment_says(user, settings, cache):
    assert user.locate(**settings).parents[2] == user.home / cache


def test_symlinks_can_be_turned_off(user):
    folder = user.locate(HF_HUB_DISABLE_SYMLINKS="yes")
    assert contents(folder) == SINGLE and not (folder / "model.safetensors").is_symlink()


def test_a_killed_run_is_resumed(hub, user):
    killed = threading.Event()
    hub.storage_faults = [cut_at(300_000, killed.wait)]
    process = user.start()
    wait_until(lambda: user.partial.exists() and user.partial.stat().st_size == 300_000)
    process.kill()
    user.finish(process, status=-9)
    killed.set()
    assert "lacks" in user.error(HF_HUB_OFFLINE=1)
    assert contents(user.locate()) == SINGLE
    assert ranges(hub) == [None, "bytes=300000-"] and not user.partial.exists()


def test_retries_last_as_long_as_the_download_advances(hub, user):
    hub.faults = [lambda http: http.reply(503)]
    hub.storage_faults = [cut_at(size) for size in range(1000, 7000, 1000)]
    assert contents(user.locate()) == SINGLE
    assert ranges(hub) == [None] + [f"bytes={size}-" for size in range(1000, 7000, 1000)]


def test_a_stalled_download_times_out_and_resumes(hub, user):
    done = threading.Event()
    hub.storage_faults = [cut_at(1000, done.wait)]
    assert contents(user.locate(HF_HUB_DOWNLOAD_TIMEOUT=1)) == SINGLE
    done.set()
    assert "timed out" in user.log


def test_retry_after_is_obeyed(hub, user):
    hub.faults = [lambda http: http.reply(429, {"Retry-After": 1})]
    start = time.monotonic()
    user.locate()
    assert time.monotonic() - start >= 1


@pytest.mark.parametrize(
    ("headers", "body"),
    [
        ({}, WEIGHTS),
        ({"Content-Length": None}, WEIGHTS),
        ({"Content-Length": None, "Transfer-Encoding": "chunked"}, b"f4240\r\n" + WEIGHTS + b"\r\n0\r\n\r\n"),
    ],
    ids=["sized", "until closed", "chunked"],
)
def test_a_server_may_ignore_the_range(hub, user, headers, body):
    hub.storage_faults = [cut_at(1000), lambda http: http.reply(200, headers, body)]
    assert contents(user.locate()) == SINGLE
    assert len(hub.storage.requests) == 2


@pytest.mark.parametrize("left", [b"wrong", WEIGHTS + b"more", WEIGHTS], ids=["wrong", "long", "whole"])
def test_what_an_earlier_run_left_is_checked(hub, user, left):
    user.partial.parent.mkdir(parents=True)
    user.partial.write_bytes(left)
    assert contents(user.locate()) == SINGLE
    assert bool(hub.storage.requests) == (left != WEIGHTS)


@pytest.mark.parametrize("name", ["model.safetensors", "tokenizer.json"])
def test_damaged_content_never_enters_the_cache(hub, user, name):
    tag = etag(name, SINGLE[name])
    hub.blobs[tag] = SINGLE[name][::-1]
    assert f"{name} arrived damaged" in user.error()
    assert not list((user.repo / "blobs").glob(tag + "*"))


@pytest.mark.parametrize("no_symlinks", [0, 1], ids=["symbolic links", "hard links"])
def test_starts_wait_for_another_downloader_and_leave_nothing_over(hub, user, no_symlinks):
    path = user.cache / ".locks/models--org--tiny" / (user.partial.stem + ".lock")
    path.parent.mkdir(parents=True)
    with path.open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        processes = [user.start(HF_HUB_DISABLE_SYMLINKS=no_symlinks) for _ in range(2)]
        for process in processes:
            assert any("Waiting for another process that is downloading model.safetensors" in x for x in process.stderr)
        user.partial.with_suffix("").write_bytes(WEIGHTS)
    for process in processes:
        assert contents(user.finish(process)) == SINGLE
    assert not hub.storage.requests
    assert not list(user.repo.rglob("*.incomplete"))


@pytest.mark.parametrize("no_symlinks", [0, 1], ids=["symbolic links", "hard links"])
def test_readers_of_the_cache_never_see_a_temporary_name(hub, user, no_symlinks):
    commit = hub.publish(SINGLE)
    snapshot, absent = user.repo / "snapshots" / commit, user.repo / ".no_exist" / commit
    with names_that_appear(snapshot, absent, user.repo / "refs") as names:
        user.locate(HF_HUB_DISABLE_SYMLINKS=no_symlinks)
    assert names == {"main", *os.listdir(snapshot), *os.listdir(absent)}


def test_an_entry_that_cannot_be_placed_leaves_nothing_over(hub, user):
    (user.repo / "snapshots" / hub.publish(SINGLE) / "model.safetensors").mkdir(parents=True)
    assert "/model.safetensors: Is a directory" in user.error()
    assert not list(user.repo.rglob("*.incomplete"))


def test_concurrent_starts_download_each_shard_once(hub, user):
    hub.publish(SHARDED)
    for process in [user.start() for _ in range(4)]:
        assert contents(user.finish(process)) == SHARDED
    assert len(hub.storage.requests) == len(SHARDS)


def test_the_token_goes_to_the_hub_and_nowhere_else(hub, user):
    hub.token = "hf_right"
    assert "gated" in user.error() and "set HF_TOKEN" in user.log
    assert "gated" in user.error(HF_TOKEN="hf_wrong") and "hf_wrong" not in user.log
    assert "character" in user.error(HF_TOKEN="hf_right\r\nHost: other")
    user.cache.parent.mkdir(parents=True, exist_ok=True)
    (user.cache.parent / "token").write_text("hf_right\n")
    assert "gated" in user.error(HF_HUB_DISABLE_IMPLICIT_TOKEN=1)
    assert contents(user.locate(dir="stored")) == SINGLE
    (user.cache.parent / "token").write_text("hf_wrong")
    assert contents(user.locate(dir="variable", HF_TOKEN="hf_right")) == SINGLE
    assert contents(user.locate(dir="flag", token="hf_right", HF_TOKEN="hf_wrong")) == SINGLE
    assert [request.headers["Authorization"] for request in hub.storage.requests] == [None] * 3


def test_offline_mode_sends_nothing(hub, user):
    assert "HF_HUB_OFFLINE" in user.error(HF_HUB_OFFLINE="On")
    assert not hub.front.requests
    hub.publish(SHARDED)
    folder = user.locate(HF_HUB_OFFLINE=0)
    hub.front.requests.clear()
    assert user.locate(TRANSFORMERS_OFFLINE="TRUE") == folder
    (folder / "model-3.safetensors").resolve().unlink()
    assert "lacks model-3.safetensors" in user.error(HF_HUB_OFFLINE=1)
    assert user.locate(HF_HUB_OFFLINE=1, files="tokenizer") == folder
    assert not hub.front.requests
    assert contents(user.locate()) == SHARDED


def test_the_cache_stands_in_for_a_hub_that_fails(hub, user, closed_port):
    folder = user.locate()
    assert user.locate(HF_ENDPOINT=closed_port) == folder
    assert "Using the cached copy" in user.log and "Trying again" not in user.log
    for fault in [(500,), (401,), (200, {}, b"<html>Sign in</html>"), (200, {}, b'{"sha": "../x"}'), (302,)]:
        hub.faults = [lambda http, fault=fault: http.reply(*fault)]
        assert user.locate() == folder and "Using the cached copy" in user.log

    hub.publish(SHARDED)
    hub.token = "hf_new"
    assert user.locate() == user.locate(HF_HUB_OFFLINE=1) == folder
    del hub.refs["main"]
    assert "has no revision main" in user.error()


def test_without_a_cache_a_silent_hub_is_an_error(user, closed_port):
    assert f"cannot get org/tiny: cannot connect to {closed_port[7:]}" in user.error(HF_ENDPOINT=closed_port)
    assert user.log.count("Trying again") == 4


def test_bad_arguments_are_explained(hub, user):
    (user.home / "org/local").mkdir(parents=True)
    (user.home / "file").touch()
    assert user.locate("org/local") == Path("org/local")
    for model in ["./absent", "/absent", "a/b/c", "../a", "a b", "a--b", ""]:
        assert "neither a folder nor a Hub id" in user.error(model)
    assert "is a file" in user.error("file")
    assert "GGUF" in user.error("model.gguf")
    assert "is not a branch" in user.error(revision="../../x")
    assert "HF_ENDPOINT must be" in user.error(HF_ENDPOINT="127.0.0.1")
    assert "HF_HUB_ETAG_TIMEOUT must be" in user.error(HF_HUB_ETAG_TIMEOUT="soon")
    assert not hub.front.requests
    assert "no such folder or public model" in user.error("org/other")
    assert "has no revision v9" in user.error(revision="v9")
    assert "cannot use the cache" in user.error(dir="file")


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (SMALL | {"pytorch_model-00001-of-00002.bin": b""}, "needs pytorch_model.bin.index.json"),
        ({"q4.gguf": b""}, "q4.gguf is GGUF"),
        ({name: content for name, content in SHARDED.items() if "-3" not in name}, "has no model-3.safetensors"),
        (SMALL | {INDEX: b'{"weight_map": {"a": "../a.safetensors"}}', "../a.safetensors": b""}, "inside the model"),
        (SINGLE | {"config.json": b'{"model_type": "mamba"}'}, '"mamba" is not supported'),
    ],
)
def test_an_unusable_repository_is_refused_before_its_weights_are_fetched(hub, user, files, message):
    hub.publish(files)
    assert message in user.error(check="config")
    assert not hub.storage.requests


def test_bad_answers_are_refused(hub, user):
    def after_listing(*reply):
        hub.faults = [hub.answer_normally, lambda http: http.reply(*reply)]

    hub.publish({"config.json": b"{}", "model.safetensors": b"", "additional_chat_templates/../../a.jinja": b""})
    for tag in ["../outside", "..", ""]:
        after_listing(200, {"ETag": tag})
        assert "no valid ETag" in user.error()
    after_listing(200, {"ETag": "a", "Content-Length": 2**60})
    assert "make room" in user.error()
    hub.faults = [lambda http: http.reply(302, {"Location": "again"})] * 11
    assert "too many times" in user.error()
    folder = user.locate()
    assert set(contents(folder.parent)) == {f"{folder.name}/config.json", f"{folder.name}/model.safetensors"}


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    """A self-signed certificate for 127.0.0.1 and one for another name, as (file, server's context)."""

    def make(name):
        path = tmp_path_factory.mktemp("tls") / "certificate.pem"
        command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=mock -addext"
        files = ["-out", path, "-keyout", path.with_suffix(".key")]
        subprocess.run([*command.split(), f"subjectAltName={name}", *files], check=True, capture_output=True)
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(path, path.with_suffix(".key"))
        return path, context

    return {"right": make("IP:127.0.0.1"), "other": make("DNS:other.invalid")}


def test_certificates_are_verified(tmp_path, hub, certificate):
    path, context = certificate["other"]
    with Hub(SINGLE, context) as secure:
        assert "IP address mismatch" in User(tmp_path, secure).error(SSL_CERT_FILE=path)
        assert not secure.front.requests
    path, context = certificate["right"]
    with Hub(SINGLE, context) as secure:
        user = User(tmp_path, secure)
        assert "is not trusted" in user.error()
        by_name = secure.front.url.replace("127.0.0.1", "localhost")
        assert "hostname mismatch" in user.error(SSL_CERT_FILE=path, HF_ENDPOINT=by_name)
        assert not secure.front.requests
        secure.faults = [lambda http: http.reply(302, {"Location": hub.front.url + http.path})]
        assert "insecure URL" in user.error(SSL_CERT_FILE=path)
        assert contents(user.locate(SSL_CERT_FILE=path)) == SINGLE


def test_https_goes_through_the_proxy(tmp_path, certificate):
    path, context = certificate["right"]
    with Hub(SINGLE, context) as hub, Server(tunnel_to(hub.front, hub.storage)) as proxy:
        user = User(tmp_path, hub)
        user.environment |= {"SSL_CERT_FILE": str(path), "HTTPS_PROXY": proxy.url.replace("//", "//me:p%40ss@")}
        assert contents(user.locate(dir="direct", NO_PROXY="other.invalid, 127.0.0.1")) == SINGLE
        assert not proxy.requests
        assert contents(user.locate(HF_TOKEN="hf_secret")) == SINGLE
        assert 2 * len(proxy.requests) == len(hub.front.requests) + len(hub.storage.requests)
        expected = ("Basic " + base64.b64encode(b"me:p@ss").decode(), None)
        assert {(r.headers["Proxy-Authorization"], r.headers["Authorization"]) for r in proxy.requests} == {expected}
        assert not any("Proxy-Authorization" in request.headers for request in hub.front.requests)

        proxy.answer = lambda http: http.reply(407)
        assert "HTTP 407" in user.error(dir="refused") and "p@ss" not in user.log
        assert "must be an http:// URL" in user.error(HTTPS_PROXY=proxy.url.replace("http", "socks5"))


def test_http_goes_through_the_proxy(hub, user, closed_port):
    # The mock also answers requests for whole URLs, as a proxy does.
    assert contents(user.locate(HF_ENDPOINT=closed_port, HTTP_PROXY=hub.front.url, files="tokenizer")) == SMALL
    assert all(request.path.startswith(closed_port) for request in hub.front.requests)


def test_a_real_tokenizer_downloads_by_name(tmp_path):
    model = "HuggingFaceTB/SmolLM2-135M-Instruct"
    command = [program("checkpoint_probe"), "locate", model, f"dir={tmp_path}", "files=tokenizer"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    files = contents(Path(done.stdout.strip()))
    assert {"config.json", "tokenizer.json", "tokenizer_config.json"} <= set(files) and "model.safetensors" not in files
    assert len(json.loads(files["tokenizer.json"])["model"]["vocab"]) == json.loads(files["config.json"])["vocab_size"]
