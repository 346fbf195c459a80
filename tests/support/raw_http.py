"""Requests and replies as bytes on a socket."""

import http.client
import json

ENDLESS = {"prompt": [1000], "temperature": 0, "max_tokens": 30000}
HEALTH = b"GET /health HTTP/1.1\r\n\r\n"


def post(fields, version="1.1", headers=""):
    body = json.dumps(fields)
    head = f"POST /v1/completions HTTP/{version}\r\nContent-Type: application/json\r\nContent-Length: {len(body)}\r\n"
    return f"{head}{headers}\r\n{body}".encode()


def read_reply(connection):
    reply = http.client.HTTPResponse(connection)
    reply.begin()
    return reply.status, reply.read()


def read_to_end(connection):
    return b"".join(iter(lambda: connection.recv(1 << 20), b""))
