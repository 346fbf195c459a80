"""Who may call and how: API keys, CORS, TLS, Unix sockets, the root path, and clients' text in headers and logs."""

import json
import shutil
import socket
import ssl
import subprocess

import openai
import pytest
from support.raw_http import ENDLESS, HEALTH, post, read_reply, read_to_end
from support.server import ScriptedServer, wait_for

KEY = {"Authorization": "Bearer first"}
PAGE = "https://page.example"
PROMPT = {"prompt": "Hi", "max_tokens": 1}


@pytest.fixture(scope="module")
def guarded():
    flags = f"""--api-key first,second --root-path /llm/ --request-id-headers 1 --dev-mode 1 --unlogged-paths /ping
        --allowed-origins {PAGE} --allowed-methods POST --allowed-headers Authorization --allow-credentials 1"""
    with ScriptedServer(*flags.split()) as running:
        yield running


def preflight(server, origin=PAGE, method="POST", headers="authorization, Content-Type"):
    asked = {"Origin": origin, "Access-Control-Request-Method": method, "Access-Control-Request-Headers": headers}
    return server.exchange("OPTIONS", "/v1/completions", headers=asked)


@pytest.mark.parametrize("root", ["", "/llm"])
def test_h4_only_five_routes_answer_without_the_key(guarded, root):
    for path in ("/health", "/ping", "/metrics", "/version", "/load"):
        assert guarded.request(root + path)[0] == 200
    closed = """/v1/completions /v1/chat/completions /v1/responses /v1/messages /v1/messages/count_tokens /v1/models
        /invocations /tokenize /detokenize /reset_prefix_cache /unknown / /health/ /health/../v1/models //health
        /v1/models?/health /llmhealth"""
    for path in closed.split():
        for method in ("GET", "POST", "OPTIONS"):
            status, _, body = guarded.exchange(method, root + path, PROMPT if method == "POST" else None)
            assert (status, json.loads(body)) == (401, {"error": "Unauthorized"}), (method, path)
    assert guarded.request(root + "/v1/completions", PROMPT, KEY)[0] == 200
    assert guarded.request(root + "/unknown", headers=KEY)[0] == 404


def test_any_listed_key_passes_and_no_other(guarded):
    for headers in (KEY, {"authorization": "bearer second"}, {"X-Api-Key": "second"}):
        assert guarded.request("/v1/models", headers=headers)[0] == 200
    for value in ("Bearer firs", "Bearer first1", "Bearer FIRST", "Bearer ", "Bearer", "first", "Basic first", ""):
        assert guarded.request("/v1/models", headers={"Authorization": value, "X-Api-Key": ""})[0] == 401
    with pytest.raises(openai.AuthenticationError):
        guarded.complete("Hi")
    assert guarded.client.with_options(api_key="second").models.list().data[0].id == "scripted"
    assert "second" not in guarded.log()


def test_h4_the_key_is_checked_before_the_body(guarded):
    with guarded.connect() as connection:
        connection.sendall(b"POST /v1/completions HTTP/1.1\r\nContent-Length: 999\r\nExpect: 100-continue\r\n\r\n")
        assert read_to_end(connection).startswith(b"HTTP/1.1 401")
    with guarded.connect() as connection:  # nor is the body taken for the next request
        connection.sendall(b"POST /tokenize HTTP/1.1\r\nContent-Length: %d\r\n\r\n%s" % (len(HEALTH), HEALTH))
        assert read_to_end(connection).count(b"HTTP/1.1") == 1


def test_cors_preflight_needs_no_key(guarded):
    status, headers, _ = preflight(guarded)
    assert status == 200
    assert {name[15:]: value for name, value in headers.items() if name.startswith("access-control-")} == {
        "allow-origin": PAGE,
        "allow-credentials": "true",
        "allow-methods": "POST",
        "allow-headers": "authorization, Content-Type",
        "expose-headers": "x-request-id",
        "max-age": "600",
    }
    for what, wrong in [
        ("origin", {"origin": PAGE + ".org"}),
        ("method", {"method": "PUT"}),
        ("header", {"headers": "x"}),
    ]:
        status, _, body = preflight(guarded, **wrong)
        assert status == 400 and f"CORS {what}".encode() in body


def test_cors_headers_are_on_replies_streams_and_refusals(guarded):
    for body, key in [(PROMPT, KEY), (PROMPT | {"stream": True}, KEY), (b"{", KEY), (PROMPT, {})]:
        headers = guarded.exchange("POST", "/v1/completions", body, key | {"Origin": PAGE})[1]
        assert (headers["access-control-allow-origin"], headers["vary"]) == (PAGE, "Origin")
    headers = guarded.exchange("GET", "/health", headers={"Origin": "https://other.example"})[1]
    assert "access-control-allow-origin" not in headers


def test_cors_is_off_by_default_and_a_star_allows_all(server):
    status, headers, _ = preflight(server)
    assert status == 400 and "access-control-allow-origin" not in headers
    with ScriptedServer("--allowed-origins", "*") as anyone:
        status, headers, _ = preflight(anyone, headers="x-anything")
        assert (status, headers["access-control-allow-origin"]) == (200, "*")


def test_request_id_headers(guarded, server):
    _, headers, body = guarded.exchange("POST", "/v1/completions", PROMPT, KEY | {"X-Request-Id": "mine"})
    assert (headers["x-request-id"], json.loads(body)["id"]) == ("mine", "cmpl-mine")
    made = {guarded.exchange("GET", path)[1]["x-request-id"] for path in ("/health", "/health", "/unknown")}
    assert len(made) == 3 and all(len(each) == 32 for each in made)
    assert "x-request-id" not in server.exchange("GET", "/health")[1]


def test_a_clients_text_stays_text_in_headers_and_the_log(guarded):
    with guarded.connect() as connection:
        connection.sendall(b'GET /a"\xc2\x9b\xe2\x80\xa8\xff{} HTTP/1.1\r\nX-Request-Id: a\r\n b: \xc2\x85\r\n\r\n')
        assert b"\r\nx-request-id: a b: ??\r\n" in connection.recv(4096)
    headers = guarded.exchange("POST", "/v1/completions", PROMPT | {"request_id": "a\r\nforged: 1"}, KEY)[1]
    assert "forged" not in headers
    guarded.request("/ping")
    guarded.request("/" + "x" * 10_000)
    assert r'"GET /a\"\x9b\u2028\xff{}" 401' in guarded.log()
    assert "/ping" not in guarded.log()
    assert all(len(line) < 400 and line[:2].isdigit() for line in guarded.log().splitlines())


def test_a_unix_socket(tmp_path_factory):
    path = tmp_path_factory.mktemp("uds") / "s"
    with socket.socket(socket.AF_UNIX) as stale:
        stale.bind(str(path))
    with ScriptedServer("--uds", path), socket.socket(socket.AF_UNIX) as connection:
        with pytest.raises(AssertionError, match="Address already in use"):
            ScriptedServer("--uds", path)
        connection.connect(str(path))
        connection.sendall(post({"prompt": "Hi", "stream": True}))
        assert read_reply(connection)[1].endswith(b"data: [DONE]\n\n")
    assert not path.exists()

    path.write_text("precious")
    with pytest.raises(AssertionError, match="Cannot listen on"):
        ScriptedServer("--uds", path)
    assert path.read_text() == "precious"
    with pytest.raises(AssertionError, match="too long"):
        ScriptedServer("--uds", path.with_name("s" * 200))


@pytest.fixture(scope="module")
def certificates(tmp_path_factory):
    """NAME.crt and NAME.key, self-signed, for `server`, `client` and `stranger`."""
    assert shutil.which("openssl"), "the TLS tests need the openssl program"
    folder = tmp_path_factory.mktemp("tls")
    for name in ("server", "client", "stranger"):
        command = f"""openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 2 -subj /CN={name}
            -addext subjectAltName=IP:127.0.0.1 -keyout {name}.key -out {name}.crt"""
        subprocess.run(command.split(), cwd=folder, check=True, capture_output=True)
    return folder


def tls_server(folder, *flags):
    return ScriptedServer("--ssl-certfile", "server.crt", "--ssl-keyfile", "server.key", *flags, cwd=folder)


def tls_context(folder, name=None):
    context = ssl.create_default_context(cafile=folder / "server.crt")
    if name:
        context.load_cert_chain(folder / f"{name}.crt", folder / f"{name}.key")
    return context


def tls_connect(server, context):
    return context.wrap_socket(server.connect(), server_hostname="127.0.0.1", suppress_ragged_eofs=False)


@pytest.mark.parametrize("version", [ssl.TLSVersion.TLSv1_2, ssl.TLSVersion.TLSv1_3])
def test_tls(certificates, version):
    context = tls_context(certificates)
    context.maximum_version = version
    with tls_server(certificates, "--stall-ms", 2000) as server, server.connect() as silent:
        server.client = server.client.with_options(http_client=openai.DefaultHttpxClient(verify=context))
        chunks = server.complete("Hello world", max_tokens=200, stream=True, padding="x" * 1_000_000)
        assert "".join(chunk.choices[0].text for chunk in chunks) == "Hello world" * 100
        large = server.complete([1000], max_tokens=2000, logprobs=20).choices[0]
        assert len(large.logprobs.top_logprobs) == 2000

        with tls_connect(server, context) as connection:
            connection.sendall(HEALTH + post({"prompt": "Hi", "stream": True}, headers="Connection: close\r\n"))
            assert read_to_end(connection).count(b"HTTP/1.1 200") == 2  # and the session is closed properly
        with tls_connect(server, context) as connection:
            connection.sendall(post(ENDLESS))
            server.wait_for_counts(running=1)
        wait_for(lambda: server.counts()["running"] == 0, "the cancel")
        assert server.counts()["output_tokens"] < ENDLESS["max_tokens"]

        with pytest.raises(OSError):
            server.request("/health")  # not encrypted
        assert silent.recv(1) == b""
        server.assert_serves()


@pytest.mark.parametrize(
    ("cert_reqs", "admitted"), [(0, {None, "client", "stranger"}), (1, {None, "client"}), (2, {"client"})]
)
def test_client_certificates(certificates, cert_reqs, admitted):
    def is_admitted(name):
        try:
            with tls_connect(server, tls_context(certificates, name)) as connection:
                connection.sendall(HEALTH)
                return read_reply(connection)[0] == 200
        except (ssl.SSLError, ConnectionError):
            return False

    with tls_server(certificates, "--ssl-ca-certs", "client.crt", "--ssl-cert-reqs", cert_reqs) as server:
        assert set(filter(is_admitted, [None, "stranger", "client"])) == admitted


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--ssl-certfile missing.crt", "--ssl-certfile missing.crt: No such file"),
        ("--ssl-keyfile client.key", "--ssl-keyfile client.key: key values mismatch"),
        ("--ssl-cert-reqs 2", "needs --ssl-ca-certs"),
        ("--ssl-ciphers none", "--ssl-ciphers none"),
    ],
)
def test_tls_settings_that_cannot_work_fail_at_start(certificates, flags, message):
    with pytest.raises(AssertionError, match=message):
        tls_server(certificates, *flags.split())
