"""Instructions in a role or a place that the chat template does not take."""

import json

import pytest
from support.server import ScriptedServer


def template(first=""):
    return "{% for m in messages %}" + first + "{{ m.role }}:{{ m.content }};{% endfor %}<|im_end|>"


LATE = "m.role == 'system' and not loop.first"
REFUSES = template("{% if " + LATE + " %}{{ raise_exception('System comes first.') }}{% endif %}")
DROPS = template("{% if " + LATE + " %}{% continue %}{% endif %}")
KNOWS_DEVELOPER = template("{% if m.role == 'developer' %}!{% endif %}")
MERGED = "system:A\n\nC;user:B;user:D;"


@pytest.fixture(scope="module")
def server():
    with ScriptedServer("--trust-request-chat-template", 1) as running:
        yield running


def messages(role):
    return [{"role": r, "content": c} for r, c in zip(["system", "user", role, "user"], "ABCD", strict=True)]


@pytest.mark.parametrize(
    ("source", "prompt"), [(template(), "system:A;user:B;system:C;user:D;"), (REFUSES, MERGED), (DROPS, MERGED)]
)
def test_a_later_system_message_moves_only_if_it_must(server, source, prompt):
    body = {"max_tokens": 99, "temperature": 0, "chat_template": source}
    reply = json.loads(server.request("/v1/messages", body | {"messages": messages("system")})[1])
    assert reply["content"][0]["text"] == prompt
    reply = json.loads(server.request("/v1/responses", body | {"input": messages("developer")})[1])
    assert reply["output"][0]["content"][0]["text"] == prompt


def test_a_chats_system_message_stays_in_its_place(server):
    status, body = server.request("/v1/chat/completions", {"messages": messages("system"), "chat_template": REFUSES})
    assert status == 400 and b"System comes first." in body


@pytest.mark.parametrize(
    ("source", "prompt"),
    [(template(), MERGED), (REFUSES, MERGED), (KNOWS_DEVELOPER, "system:A;user:B;!developer:C;user:D;")],
)
def test_developer_is_system_unless_the_template_knows_it(server, source, prompt):
    given = messages("developer")
    given[2]["content"] = [{"type": "text", "text": "C"}]
    assert server.chat(given, chat_template=source, max_tokens=99).choices[0].message.content == prompt
