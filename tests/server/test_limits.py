"""Past a limit comes a quick refusal, and other clients go on."""

import contextlib
import json
import resource
import select
import time

import pytest
from local_server import LocalServer
from support.build import SANITIZER
from support.raw_http import ENDLESS, HEALTH, post, read_reply, read_to_end
from support.server import ScriptedServer, wait_for

MIB = 1 << 20
PROMPT = {"prompt": "Hi", "max_tokens": 1}
CHUNKED = b"POST /v1/completions HTTP/1.1\r\nContent-Type: application/json\r\nTransfer-Encoding: chunked\r\n\r\n"


def status_of(server, request):
    with server.connect() as connection:
        connection.sendall(request)
        return read_reply(connection)[0]


def padded(size):
    return PROMPT | {"padding": "x" * size}


def test_the_size_of_a_body(server):
    assert server.request("/v1/completions", padded(32 * MIB - 100))[0] == 200
    assert status_of(server, b"POST /tokenize HTTP/1.1\r\nContent-Length: %d\r\n\r\n" % (32 * MIB + 1)) == 413
    assert status_of(server, CHUNKED + b"%x\r\n%s\r\n" % (MIB, bytes(MIB)) * 33) == 413


def test_the_size_of_a_header(server):
    assert server.request("/health", headers={"X-Large": "x" * 60_000})[0] == 200
    assert server.request("/health", headers={f"X-{i}": "x" for i in range(250)})[0] == 200
    assert server.request("/health", headers={f"X-{i}": "x" for i in range(257)})[0] == 431
    assert server.request("/health", headers={f"X-{i}": "x" * 1000 for i in range(70)})[0] == 431
    assert status_of(server, CHUNKED + b"1;" + b"x" * 200_000) == 400


def test_many_requests_sent_ahead_are_all_answered(server):
    with server.connect() as connection:
        ahead = b"GET /health HTTP/1.1\r\nX: %s\r\n\r\n" % (b"x" * 1000) * 300
        connection.sendall(post({"prompt": "Hi"}) + ahead + post(PROMPT, headers="Connection: close\r\n"))
        assert read_to_end(connection).count(b"HTTP/1.1 200") == 302


def test_large_bodies_share_one_budget():
    def status(size):
        return server.request("/v1/completions", padded(size))[0]

    with ScriptedServer("--total-body-bytes", 3 * MIB) as server:
        with server.connect() as promise, server.connect() as holder:
            promise.sendall(post(padded(30 * MIB))[:200])  # what is only declared costs nothing
            assert status(2 * MIB) == 200
            holder.sendall(post(padded(2 * MIB))[:-1])
            time.sleep(0.3)
            wait_for(lambda: status(2 * MIB) == 503, "a refusal")
            assert status(50_000) == 200
        wait_for(lambda: status(2 * MIB) == 200, "the budget to come back")


def test_unread_replies_share_one_budget():
    large = ENDLESS | {"max_tokens": 8000, "logprobs": 20}
    with ScriptedServer("--total-unread-bytes", MIB) as server:
        status, body = server.request("/v1/completions", large)
        assert status == 503 and b"have not read" in body
        with server.connect() as connection:
            connection.sendall(post(ENDLESS | {"stream": True, "temperature": 1, "n": 64, "logprobs": 20}))
            wait_for(lambda: "Dropped a client that had left 1." in server.log(), "the client to be dropped")
        server.wait_until_idle()
        assert server.request("/v1/completions", large | {"max_tokens": 500})[0] == 200


@pytest.fixture(scope="module")
def impatient():
    with ScriptedServer("--stall-ms", 500) as running:
        yield running


@pytest.mark.parametrize("start", [b"GET /health HTTP/1.1\r\nX: ", post(padded(1000))[:200]], ids=["header", "body"])
def test_a_trickle_does_not_hold_a_connection(impatient, start):
    with impatient.connect() as connection:
        connection.sendall(start)
        for _ in range(100):
            if select.select([connection], [], [], 0.1)[0]:
                break
            connection.sendall(b"x")
        else:
            pytest.fail("the trickle went on for 10 s")
        assert read_reply(connection)[0] == 408


def test_a_slow_but_steady_body_is_taken_and_silence_is_not(impatient):
    request = post(padded(10_000))
    with impatient.connect() as connection, impatient.connect() as silent:
        for start in range(0, len(request), 500):
            connection.sendall(request[start : start + 500])
            time.sleep(0.04)
        assert read_reply(connection)[0] == 200
        assert silent.recv(1) == b""


def test_a_client_that_stops_reading_is_dropped_in_time(impatient):
    with impatient.connect() as connection:
        connection.sendall(post(ENDLESS | {"stream": True, "logprobs": 20}))
        impatient.wait_for_counts(running=1)
        impatient.wait_until_idle()
        time.sleep(0.6)
        with contextlib.suppress(ConnectionResetError):
            assert b"[DONE]" not in read_to_end(connection)


def test_past_the_most_connections_only_probes_are_served():
    with ScriptedServer("--connections", 2) as server:
        with server.connect() as first, server.connect() as second:
            for connection in (first, second):
                connection.sendall(HEALTH)
                assert read_reply(connection)[0] == 200
            status, body = server.request("/v1/completions", PROMPT)
            assert status == 503 and b"connections" in body
            assert server.request("/health")[0] == 200
            first.sendall(post(PROMPT))
            assert read_reply(first)[0] == 200
        wait_for(lambda: server.request("/v1/completions", PROMPT)[0] == 200, "room")


@pytest.mark.skipif(SANITIZER == "address", reason="UBSan needs a free file descriptor for its own checks")
def test_the_soft_limit_on_files_is_raised_and_the_hard_one_survived():
    limited = {"preexec_fn": lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (32, 128))}
    with ScriptedServer(**limited) as server:
        with contextlib.ExitStack() as stack:
            first = stack.enter_context(server.connect())
            first.sendall(HEALTH)
            assert read_reply(first)[0] == 200
            assert resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE) == (128, 128)
            for _ in range(200):
                stack.enter_context(server.connect())
            wait_for(lambda: "Too many open files" in server.log(), "the files to run out")
            first.sendall(post(PROMPT))
            assert read_reply(first)[0] == 200
        wait_for(lambda: server.request("/v1/completions", PROMPT)[0] == 200, "room")
        assert server.log().count("Too many open files") == 1


def keys(count, value=0):
    return {f"key{i:06}": value for i in range(count)}


def nested(depth, core):
    return core if depth == 0 else {"first": nested(depth - 1, core)} | keys(64)


@pytest.mark.parametrize(
    "shape", [lambda: [keys(10_000)] * 10, lambda: nested(60, [""] * 400_000)], ids=["wide", "deep"]
)
def test_the_shape_of_json_does_not_multiply_its_cost(server, shape):
    """Against a flat list of the same size."""
    process = LocalServer(server.process, server.port, None)

    def cpu_seconds(padding):
        before = process.cpu_seconds()
        assert server.request("/v1/completions", PROMPT | {"padding": padding})[0] == 200
        return process.cpu_seconds() - before

    padding = shape()
    assert cpu_seconds(padding) < 4 * cpu_seconds([""] * (len(json.dumps(padding)) // 4)) + 0.05


def test_the_members_of_an_object(server):
    def chat(arguments):
        call = {"id": "a", "type": "function", "function": {"name": "f", "arguments": json.dumps(arguments)}}
        return server.request("/tokenize", {"messages": [{"role": "assistant", "content": "", "tool_calls": [call]}]})

    assert chat(keys(10_000))[0] == 200
    for status, body in (chat(keys(10_001)), server.request("/v1/completions", PROMPT | {"padding": keys(10_001)})):
        assert status == 400 and b"more than 10000 members" in body


@pytest.mark.parametrize("between", [1, 100])
def test_of_a_repeated_key_the_last_value_counts(server, between):
    body = f'{{"prompt": "a b c", {json.dumps(keys(between))[1:-1]}, "prompt": "a"}}'
    assert json.loads(server.request("/tokenize", body.encode())[1])["count"] == 1
