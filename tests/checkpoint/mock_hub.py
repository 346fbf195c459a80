"""A Hub, its file storage and a proxy, each on a loopback port of its own."""

import contextlib
import hashlib
import json
import select
import socket
import threading
from collections import namedtuple
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

REPO = "org/tiny"
Request = namedtuple("Request", "method path headers")


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def handle_any(self):
        self.close_connection = True
        self.server.requests.append(Request(self.command, self.path, self.headers))
        with contextlib.suppress(ConnectionError):
            self.server.answer(self)

    do_GET = do_HEAD = do_CONNECT = handle_any

    def reply(self, status, headers=None, body=b"", length=None):
        self.send_response(status)
        defaults = {"Content-Length": len(body) if length is None else length, "Connection": "close"}
        for name, value in (defaults | (headers or {})).items():
            if value is not None:
                self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass


class Server(ThreadingHTTPServer):
    request_queue_size = 32

    def __init__(self, answer, tls=None):
        super().__init__(("127.0.0.1", 0), Handler)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.answer = answer
        self.requests = []
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()


def git_hash(content):
    return hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()


def is_large(name):
    return name.endswith((".safetensors", ".bin"))


def etag(name, content):
    return hashlib.sha256(content).hexdigest() if is_large(name) else git_hash(content)


class Hub(contextlib.ExitStack):
    """Like the real one, it redirects small files within itself and large ones to another origin.

    `faults` and `storage_faults` are queues of functions, each of which answers one request in place of the server.
    """

    def __init__(self, files, tls=None):
        super().__init__()
        self.commits, self.refs, self.blobs = {}, {}, {}
        self.faults, self.storage_faults = [], []
        self.token = None  # makes the repository gated
        self.front = self.enter_context(Server(self.answer, tls))
        self.storage = self.enter_context(Server(self.answer_storage, tls))
        self.publish(files)

    def publish(self, files, ref="main"):
        commit = git_hash(repr(files).encode())
        self.commits[commit] = files
        self.refs[ref] = commit
        self.blobs |= {etag(name, content): content for name, content in files.items()}
        return commit

    def answer(self, http):
        (self.faults.pop(0) if self.faults else self.answer_normally)(http)

    def answer_normally(self, http):
        path = urlsplit(http.path).path
        if path.startswith("/api/resolve-cache/"):
            return self.send_blob(http, path.split("/")[-1], {"X-Repo-Commit": path.split("/")[-2]})
        path = path.removeprefix("/api/models")
        if not path.startswith(f"/{REPO}/"):
            return http.reply(401, {"X-Error-Code": "RepoNotFound"})
        action, revision, *name = map(unquote, path.split("/", 5)[3:])
        commit = self.refs.get(revision, revision)
        if commit not in self.commits:
            return http.reply(404, {"X-Error-Code": "RevisionNotFound"})
        files = self.commits[commit]
        if action == "revision":
            listing = {"id": REPO, "sha": commit, "siblings": [{"rfilename": name} for name in files]}
            return http.reply(200, body=json.dumps(listing).encode())
        if action == "tree":
            tree = [{"type": "file", "path": name, "size": len(c), "oid": git_hash(c)} for name, c in files.items()]
            return http.reply(200, body=json.dumps(tree).encode())
        if self.token and http.headers["Authorization"] != f"Bearer {self.token}":
            return http.reply(401, {"X-Error-Code": "GatedRepo"})
        self.resolve(http, commit, name[0])

    def resolve(self, http, commit, name):
        content = self.commits[commit].get(name)
        if content is None:
            return http.reply(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        tag = etag(name, content)
        headers = {"X-Repo-Commit": commit, "X-Linked-Etag": f'"{tag}"'}
        if is_large(name):
            location = f"{self.storage.url}/{tag}?signature=a%2Fb"
            return http.reply(302, headers | {"X-Linked-Size": len(content), "Location": location})
        http.reply(307, headers | {"Location": f"/api/resolve-cache/{commit}/{tag}"}, b"Redirecting")

    def answer_storage(self, http):
        if self.storage_faults:
            return self.storage_faults.pop(0)(http)
        tag, signature = http.path[1:].split("?")
        if signature != "signature=a%2Fb":
            return http.reply(403)
        self.send_blob(http, tag, {"ETag": '"of-the-storage"'})

    def send_blob(self, http, tag, headers):
        content = self.blobs[tag]
        headers = {"ETag": f'W/"{tag}"'} | headers
        if "Range" not in http.headers:
            return http.reply(200, headers, content)
        start = int(http.headers["Range"].removeprefix("bytes=").removesuffix("-"))
        part = f"bytes {start}-{len(content) - 1}/{len(content)}"
        http.reply(206, headers | {"Content-Range": part}, content[start:])


def tunnel_to(*servers):
    """A proxy's answer, which connects to `servers` and nowhere else."""
    allowed = {f"127.0.0.1:{server.server_port}": server.server_address for server in servers}

    def answer(http):
        if http.command != "CONNECT" or http.path not in allowed:
            return http.reply(403)
        with socket.create_connection(allowed[http.path]) as upstream:
            http.wfile.write(b"HTTP/1.1 200 Connection established\r\n\r\n")
            other = {upstream: http.connection, http.connection: upstream}
            while True:
                source = select.select(other, [], [])[0][0]
                if not (data := source.recv(65536)):
                    return
                other[source].sendall(data)

    return answer
