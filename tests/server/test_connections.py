"""HTTP itself, clients that leave or stall, and the ways in which a server ends."""

import contextlib
import json
import select
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from support.raw_http import ENDLESS, HEALTH, post, read_reply, read_to_end
from support.server import ScriptedServer, wait_for


@pytest.fixture(scope="module")
def slow():
    """One row, and ten minutes for ENDLESS or for a prompt of 30,000 tokens: only a cancel ends them in time."""
    with ScriptedServer("--rows", 1, "--step-tokens", 1, "--step-ms", 20) as running:
        yield running


def test_keep_alive_then_idle_timeout():
    with ScriptedServer("--keep-alive", 1) as server, server.connect() as connection:
        for stream in (True, False, True):
            connection.sendall(post({"prompt": "Hi", "stream": stream}))
            assert read_reply(connection)[0] == 200
        assert connection.recv(1) == b""


def test_requests_sent_ahead_are_answered_in_order(server):
    with server.connect() as connection:
        last = post({"prompt": "Hi", "request_id": "second"}, headers="Connection: close\r\n")
        connection.sendall(post({"prompt": "Hi", "request_id": "first", "stream": True}) + HEALTH + last)
        _, first, health, second = read_to_end(connection).split(b"HTTP/1.1 200 OK\r\n")
    assert b"cmpl-first" in first and b"content-length: 0" in health and b"cmpl-second" in second


def test_a_request_that_arrives_byte_by_byte(server):
    with server.connect() as connection:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        for byte in post({"prompt": "Hi"}):
            connection.sendall(bytes([byte]))
            time.sleep(0.001)
        assert read_reply(connection)[0] == 200


def test_expect_continue_and_a_chunked_body(server):
    with server.connect() as connection:
        head = "POST /v1/completions?a=b HTTP/1.1\r\nContent-Type: application/json\r\nTransfer-Encoding: chunked\r\n"
        connection.sendall(f"{head}Expect: 100-continue\r\n\r\n".encode())
        assert connection.recv(100) == b"HTTP/1.1 100 Continue\r\n\r\n"
        connection.sendall(b'a\r\n{"prompt":\r\n5\r\n"Hi"}\r\n0\r\n\r\n')
        assert read_reply(connection)[0] == 200


def test_http_1_0_gets_a_stream_without_chunks(server):
    with server.connect() as connection:
        connection.sendall(post({"prompt": "Hi", "stream": True}, version="1.0"))
        body = read_to_end(connection).split(b"\r\n\r\n")[1]
    assert body.startswith(b"data: {") and body.endswith(b"}\n\ndata: [DONE]\n\n")


def test_head_gets_no_body(server):
    with server.connect() as connection:
        connection.sendall(b"HEAD /v1/models HTTP/1.1\r\nConnection: close\r\n\r\n")
        reply = read_to_end(connection)
    assert reply.startswith(b"HTTP/1.1 200") and reply.endswith(b"\r\n\r\n")


def test_what_is_not_http_or_too_large(server):
    with server.connect() as connection:
        connection.sendall(b"\x16\x03\x01 hello\r\n\r\n")
        assert read_reply(connection)[0] == 400
    assert server.request("/health", headers={"X-Large": "x" * 100_000})[0] == 431
    status, body = server.request("/v1/completions", bytes(33 << 20))
    assert (status, json.loads(body)["error"]["code"]) == (413, 413)
    server.assert_serves()


def test_h3_a_long_prompt_holds_up_no_other_request(server):
    with server.connect() as connection:
        connection.sendall(post({"prompt": "word after word " * 1_000_000}))
        waits = []
        started = time.monotonic()
        while not select.select([connection], [], [], 0)[0]:
            sent = time.monotonic()
            assert server.request("/health")[0] == 200
            assert server.request("/v1/completions", {"prompt": "Hi", "max_tokens": 1})[0] == 200
            waits.append(time.monotonic() - sent)
        assert max(waits) < (time.monotonic() - started) / 2
        assert read_reply(connection)[0] == 400


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("phase", ["prefill", "decode"])
def test_h2_hanging_up_frees_a_running_request(slow, phase, stream):
    before = slow.counts()["output_tokens"]
    with slow.connect() as connection:
        connection.sendall(post(ENDLESS | {"stream": stream, "prompt": [1000] * (30000 if phase == "prefill" else 1)}))
        wait_for(lambda: slow.counts()["used_blocks"] > 0, "admission")
        if phase == "decode":
            wait_for(lambda: slow.counts()["output_tokens"] > before, "a token")
    slow.wait_until_idle()
    slow.assert_serves()


@pytest.mark.parametrize("stream", [False, True])
def test_h2_hanging_up_frees_every_queued_choice(slow, stream):
    with slow.complete(stream=True, **ENDLESS) as other:
        next(other)
        with slow.connect() as connection:
            connection.sendall(post(ENDLESS | {"stream": stream, "temperature": 1, "n": 3}))
            slow.wait_for_counts(running=1, waiting=3)
        slow.wait_for_counts(running=1, waiting=0)
        assert next(other).choices[0].finish_reason is None
    slow.wait_until_idle()


def test_a_client_that_does_not_read_is_dropped(server):
    before = server.counts()["output_tokens"]
    with server.connect() as connection:
        fields = {"stream": True, "temperature": 1, "n": 64, "logprobs": 20, "ignore_eos": True}
        connection.sendall(post(ENDLESS | fields))
        wait_for(lambda: "Dropped a client" in server.log(), "the client to be dropped")
        server.wait_until_idle()
        with contextlib.suppress(ConnectionResetError):
            assert b"[DONE]" not in read_to_end(connection)
    assert server.counts()["output_tokens"] - before < 64 * 30000 // 2
    server.assert_serves()


def test_f7_a_nan_fails_its_own_request_visibly(server):
    with pytest.raises(openai.InternalServerError, match="NaN") as caught:
        server.complete([[1000], [server.NAN_TRIGGER]], max_tokens=30000, logprobs=1)
    assert caught.value.type == "InternalServerError"
    server.wait_until_idle()

    with ScriptedServer("--step-ms", 5) as shared:
        other = shared.complete([1000], max_tokens=100, stream=True)
        chunks = []
        with pytest.raises(openai.APIError, match="NaN"):
            for chunk in shared.complete([server.NAN_TRIGGER], stream=True):
                chunks.append(chunk)
        assert (len(chunks), len(list(other))) == (3, 100)
        assert shared.request("/health")[0] == 200


@pytest.mark.parametrize(
    ("cause", "status", "message", "exit_code"),
    [
        ("fault", 500, "the scripted device was lost", 1),
        (signal.SIGTERM, 503, "shutting down", 0),
        (signal.SIGINT, 503, "shutting down", 0),
    ],
)
def test_h3_open_requests_get_an_error_before_the_exit(cause, status, message, exit_code):
    with ScriptedServer("--step-ms", 5) as server, ThreadPoolExecutor(2) as pool, server.connect() as idle:
        whole = pool.submit(server.request, "/v1/completions", ENDLESS)
        streamed = pool.submit(server.request, "/v1/completions", ENDLESS | {"stream": True})
        server.wait_for_counts(running=2)
        if cause == "fault":
            with pytest.raises(openai.InternalServerError, match=message):
                server.complete([server.FAULT_TRIGGER])
        else:
            server.process.send_signal(cause)
        assert server.process.wait(10) == exit_code
        assert idle.recv(1) == b""

        error = json.loads(whole.result()[1])
        assert (whole.result()[0], error["error"]["code"]) == (status, status)
        assert message in error["error"]["message"]
        *_, event, done, _ = streamed.result()[1].split(b"\n\n")
        assert (json.loads(event[6:]), done) == (error, b"data: [DONE]")


def test_a_taken_port_fails_and_a_freed_one_is_usable_at_once():
    with ScriptedServer() as first:
        assert first.request("/health", headers={"Connection": "close"})[0] == 200
        with pytest.raises(AssertionError, match=f"(?s)ended with 1.*Cannot listen on port {first.port}"):
            ScriptedServer(port=first.port)
    with ScriptedServer(port=first.port) as second:
        second.assert_serves()


def test_no_host_means_ipv4_and_ipv6():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("this machine has no IPv6")
    with ScriptedServer(host="") as server:
        for address in ("127.0.0.1", "::1"):
            with socket.create_connection((address, server.port)) as connection:
                connection.sendall(HEALTH)
                assert read_reply(connection)[0] == 200
