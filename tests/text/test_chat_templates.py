"""Chat templates: how they are found, what they are given, and that prompts equal Transformers'."""

import datetime
import json

import pytest
from support.templates import PACKAGES, load_reference, real_templates, render_with_quire, render_with_transformers

TOKENS = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>"}
AWKWARD = "a < b & 'c' / \"d\" \\ é 天気 🌦\u200d\u00a0\t\x01"

WEATHER = {
    "type": "function",
    "function": {
        "name": "weather",
        "description": f"Forecast: {AWKWARD}",
        "parameters": {
            "type": "object",
            "properties": {
                "place": {"type": "string", "description": "City,\nor région"},
                "unit": {"type": "string", "enum": ["°C", "°F"], "default": "°C", "description": "Unit"},
                "days": {"type": "integer", "description": "How far", "minimum": -1, "maximum": 2**64 - 1},
                "hours": {"type": "array", "items": {"type": "number", "multipleOf": 1e-5}, "description": "When"},
                "area": {"type": "object", "description": "Box", "properties": {"km": {"type": "number"}}},
            },
            "required": ["place", "days"],
        },
    },
}
CLOCK = {
    "type": "function",
    "function": {"name": "clock", "description": "The time", "parameters": {"type": "object", "properties": {}}},
}
LOOSE = {
    "type": "function",
    "function": {
        "name": "note",
        "parameters": {
            "type": "object",
            "properties": {"b": {"type": ["string", "null"]}, "A": {"anyOf": [{"type": "boolean"}, {"const": None}]}},
        },
    },
}
ARGUMENTS = {"place": AWKWARD, "days": 2, "hours": [1.0, 2.5e-7, 1e22], "area": {"z": None, "a": True}}


def message(role, content, **more):
    return {"role": role, "content": content, **more}


def call(name, arguments, id="call00001"):
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


SYSTEM, USER, ANSWER = message("system", " Be brief.\n"), message("user", "Hello?"), message("assistant", "Hi. ")
ASK = message("assistant", "", tool_calls=[call("weather", ARGUMENTS)])
ASK_TWICE = message("assistant", "Wait.", tool_calls=[call("weather", ARGUMENTS), call("clock", {}, "call00002")])
RESULT = message("tool", '{"sky": "☀"}', tool_call_id="call00001", name="weather")
SECOND_RESULT = message("tool", "12:00", tool_call_id="call00002", name="clock")
THOUGHT = message("assistant", "Four.", reasoning_content="\nTwo and two.\n")
INLINE_THOUGHT = message("assistant", "<think>\nHm.\n</think>\n\nFive.")
FINISHED = {"add_generation_prompt": False}
CONTINUED = {**FINISHED, "continue_final_message": True}

REQUESTS = {
    "user": {"messages": [USER]},
    "system": {"messages": [SYSTEM, USER]},
    "developer": {"messages": [message("developer", "Be kind."), USER]},
    "turns": {"messages": [SYSTEM, USER, ANSWER, USER]},
    "finished": {"messages": [USER, ANSWER], **FINISHED},
    "continued": {"messages": [USER, ANSWER], **CONTINUED},
    "out of turn": {"messages": [ANSWER, USER, USER, SYSTEM]},
    "empty": {"messages": [message("system", ""), message("user", ""), message("assistant", ""), USER]},
    "non-ASCII": {"messages": [message("user", f"\u3000{AWKWARD}\r\n\u2003"), message("assistant", AWKWARD), USER]},
    "tools": {"messages": [SYSTEM, USER], "tools": [WEATHER, CLOCK]},
    "loose tool": {"messages": [USER], "tools": [LOOSE]},
    "no tools": {"messages": [USER], "tools": []},
    "call": {"messages": [USER, ASK], "tools": [WEATHER], **FINISHED},
    "result": {"messages": [USER, ASK, RESULT], "tools": [WEATHER]},
    "result without tools": {"messages": [USER, ASK, RESULT]},
    "two calls": {
        "messages": [SYSTEM, USER, ASK_TWICE, RESULT, SECOND_RESULT, ANSWER, USER],
        "tools": [WEATHER, CLOCK],
    },
    "reasoning": {"messages": [USER, THOUGHT, USER, INLINE_THOUGHT, USER, THOUGHT], **FINISHED},
    "reasoned call": {"messages": [USER, {**ASK, "reasoning": "Look it up."}, RESULT], "tools": [WEATHER]},
    "thinking on": {"messages": [USER], "kwargs": {"enable_thinking": True, "reasoning_effort": "high"}},
    "thinking off": {"messages": [USER, INLINE_THOUGHT, USER], "kwargs": {"enable_thinking": False, "thinking": False}},
    "documents": {"messages": [USER], "documents": [{"title": "Één", "text": AWKWARD, "doc_id": 1}]},
}


# These lose the text of a message whose content is a string, so Quire gives them parts. The reference gets parts too.
READ_ONLY_PARTS = ("idefics2", "idefics3", "llava_next", "smolvlm")


def on_the_wire(request):
    """The request as a client sends it: arguments as JSON text, and no content beside a call."""
    request = json.loads(json.dumps(request))
    for entry in request["messages"]:
        for each in entry.get("tool_calls", []):
            each["function"]["arguments"] = json.dumps(each["function"]["arguments"])
            entry["content"] = entry["content"] or None
    return request


def in_parts(request):
    return request | {"messages": [entry | {"content": parts(entry["content"])} for entry in request["messages"]]}


def write_model(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(content if isinstance(content, str) else json.dumps(content))
    return folder


def render(folder, template, *requests):
    return render_with_quire([(folder, template, requests)])[0]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model"), {"tokenizer_config.json": TOKENS})


@pytest.fixture(scope="module")
def reference(model):
    return load_reference(model)


@pytest.mark.parametrize("package", PACKAGES)
def test_real_templates_render_as_in_transformers(package, model, reference):
    templates = real_templates(package)
    assert len(templates) > 80
    sent = [on_the_wire(request) for request in REQUESTS.values()]
    results = render_with_quire((model, template, sent) for template in templates.values())
    different, rendered = [], 0
    for (name, template), ours in zip(templates.items(), results, strict=True):
        assert isinstance(ours, list), (name, ours)
        for (case, request), result in zip(REQUESTS.items(), ours, strict=True):
            given = in_parts(request) if name.startswith(READ_ONLY_PARTS) else request
            expected = render_with_transformers(reference, template, given)
            if result.get("prompt") != expected and "strftime_now" in template:  # the clock may have moved on
                (result,) = render(model, template, on_the_wire(request))
                expected = render_with_transformers(reference, template, given)
            rendered += expected is not None
            if result.get("prompt") != expected:
                different.append((name, case, result, expected))
    total = len(templates) * len(REQUESTS)
    print(f"{package}: {len(templates)} templates, {total} cases, {rendered} rendered, {len(different)} different")
    assert not different, "\n".join(map(str, different[:5]))
    assert rendered > 0.8 * total


@pytest.mark.parametrize("package", PACKAGES)
def test_real_templates_read_text_parts(package, model):
    """Wherever a string reaches the prompt, so does the same text in parts, and not as a printed list."""
    templates = real_templates(package)
    chats = [[SYSTEM, USER], [USER, ANSWER, USER], [USER, ASK, SECOND_RESULT | {"tool_call_id": "call00001"}]]
    requests = [
        {"messages": [entry | {"content": form(f"Text{i}")} for i, entry in enumerate(chat)]}
        for chat in chats
        for form in (str, parts)
    ]
    results = render_with_quire((model, template, requests) for template in templates.values())
    for name, ours in zip(templates, results, strict=True):
        prompts = [result.get("prompt", "") for result in ours]
        for plain, listed in zip(prompts[::2], prompts[1::2], strict=True):
            assert all(f"Text{i}" in listed for i in range(3) if f"Text{i}" in plain), name
            assert "'type': 'text'" not in listed, name


def test_c1_tojson_keeps_order_and_escapes_nothing(model):
    template = "{{ tools[0] | tojson }}|{{ tools[0] | tojson(ensure_ascii=False) }}|{{ messages[0].content.strip() }}"
    tool = {"z": "< & ' / é", "a": [1, 2]}
    text = '{"z": "< & \' / é", "a": [1, 2]}'
    result = render(model, template, {"messages": [message("user", "\u3000 é\n")], "tools": [tool]})
    assert result == [{"prompt": f"{text}|{text}|é"}]


@pytest.mark.parametrize("content", [{"content": None}, {}, {"content": ""}, {"content": []}])
def test_c2_a_call_without_content_is_kept(model, reference, content):
    asked = {"role": "assistant", **content, "tool_calls": [call("weather", json.dumps(ARGUMENTS))]}
    for template in (
        real_templates("trl")["qwen2_5"],
        "{% for m in messages %}[{{ m.content }}]{{ m.tool_calls }}{% endfor %}",
    ):
        expected = render_with_transformers(reference, template, {"messages": [USER, ASK, RESULT]})
        assert "weather" in expected
        assert render(model, template, {"messages": [USER, asked, RESULT]}) == [{"prompt": expected}]


def test_empty_fields_are_absent_and_empty_arguments_are_a_map(model):
    chat = [message("assistant", "a", tool_calls=[], name=None), message("assistant", "", tool_calls=[call("f", "")])]
    template = "{{ messages[0] }} {{ messages[1].tool_calls[0].function.arguments }}"
    assert render(model, template, {"messages": chat}) == [{"prompt": "{'role': 'assistant', 'content': 'a'} {}"}]


@pytest.mark.parametrize(
    ("body", "from_text", "from_parts"),
    [
        ("{{ m.content }}", "a", "a\nb"),
        ("{% for p in m.content %}<{{ p.text }}>{% endfor %}", "<a>", "<a><b>"),
        ("{{ m.content if m.content is string else m.content | map(attribute='text') | join('+') }}", "a", "a+b"),
    ],
)
def test_content_takes_the_form_that_the_template_reads(model, body, from_text, from_parts):
    requests = [{"messages": [message("user", content)]} for content in ("a", parts("a", "b"))]
    results = render(model, "{% for m in messages %}" + body + "{% endfor %}", *requests)
    assert results == [{"prompt": from_text}, {"prompt": from_parts}]


def test_the_last_part_is_continued(model):
    template = "{% for m in messages %}{% for p in m.content %}<{{ p.text }}>{% endfor %}{% endfor %}"
    request = {"messages": [message("assistant", parts("a", "b "))], **CONTINUED}
    assert render(model, template, request) == [{"prompt": "<a><b "}]


def nested(depth):
    return json.loads("[" * depth + "]" * depth)


@pytest.mark.parametrize(
    ("request_", "param", "cause"),
    [
        ({"messages": []}, "messages", "at least one"),
        ({"messages": [USER, "a"]}, "messages", "messages[1]: a message must be an object"),
        ({"messages": [message("user", 1)]}, "messages", "'content' must be"),
        ({"messages": [message("user", [{"type": "image_url"}])]}, "messages", "'image_url' are not supported"),
        ({"messages": [message("user", [{"type": "text"}])]}, "messages", "needs a string"),
        ({"messages": [ASK | {"tool_calls": [call("f", "{")]}]}, "messages", "not valid JSON"),
        ({"messages": [ASK | {"tool_calls": [call("f", "[" * 100_000)]}]}, "messages", "nested more than"),
        ({"messages": [ASK | {"tool_calls": [{}]}]}, "messages", "needs a 'function'"),
        ({"messages": [USER], "tools": ["a"]}, "tools", "a list of objects"),
        ({"messages": [USER], "tools": [{"a": nested(200)}]}, "tools", "nested more than"),
        ({"messages": [USER], "documents": {}}, "documents", "a list of objects"),
        ({"messages": [USER], "kwargs": []}, "chat_template_kwargs", "an object"),
        ({"messages": [USER], "kwargs": {"messages": []}}, "chat_template_kwargs", "cannot set 'messages'"),
        ({"messages": [USER], "continue_final_message": True}, "continue_final_message", "cannot both"),
        ({"messages": [USER], **CONTINUED}, "continue_final_message", "drops or changes"),
        ({"messages": [SYSTEM]}, "messages", "line 2: No system."),
    ],
)
def test_a_bad_request_is_refused_alone(model, request_, param, cause):
    template = "ok\n{% if messages[0].role == 'system' %}{{ raise_exception('No system.') }}{% endif %}"
    bad, good = render(model, template, request_, {"messages": [USER]})
    assert bad["param"] == param
    assert cause in bad["error"]
    assert good == {"prompt": "ok\n"}


CONFIG, MAP = "tokenizer_config.json", "special_tokens_map.json"
NAMED = [{"name": "default", "template": "plain"}, {"name": "tool_use", "template": "tools"}]
SHOW = "{{ bos_token }}{{ eos_token }}{{ image_token }}"
AS_OBJECT = {"content": "<s>", "lstrip": False}


@pytest.mark.parametrize(
    ("files", "plain", "with_tools"),
    [
        ({"chat_template.jinja": "a\r\nb\n"}, "a\nb", "a\nb"),
        ({"chat_template.jinja": "file", CONFIG: {"chat_template": "config"}}, "file", "file"),
        ({"chat_template.jinja": "plain", "additional_chat_templates/tool_use.jinja": "tools"}, "plain", "tools"),
        ({CONFIG: {"chat_template": NAMED}}, "plain", "tools"),
        ({CONFIG: {"chat_template": NAMED[1:]}}, None, "tools"),
        ({CONFIG: {"chat_template": SHOW, "bos_token": {"__type": "AddedToken", **AS_OBJECT}}}, "<s>", "<s>"),
        ({CONFIG: {"chat_template": SHOW, "bos_token": None, "eos_token": "e", "image_token": "i"}}, "ei", "ei"),
        ({CONFIG: {"chat_template": SHOW, "extra_special_tokens": {"image_token": "i"}}}, "i", "i"),
        ({CONFIG: {"chat_template": SHOW, "bos_token": "b"}, MAP: {"bos_token": AS_OBJECT}}, "<s>", "<s>"),
        (
            {CONFIG: {"chat_template": SHOW, "bos_token": "b", "added_tokens_decoder": {}}, MAP: {"bos_token": "m"}},
            "b",
            "b",
        ),
    ],
)
def test_m4_every_form_loads(tmp_path, files, plain, with_tools):
    requests = [{"messages": [USER]}, {"messages": [USER], "tools": [CLOCK]}]
    results = render(write_model(tmp_path, files), None, *requests)
    assert [result.get("prompt") for result in results] == [plain, with_tools]
    tokenizer = load_reference(tmp_path)
    assert [render_with_transformers(tokenizer, None, request) for request in requests] == [plain, with_tools]


def test_m4_a_processors_template_loads(tmp_path):
    write_model(tmp_path, {"chat_template.json": {"chat_template": "json"}, CONFIG: {"chat_template": "config"}})
    assert render(tmp_path, None, {"messages": [USER]}) == [{"prompt": "json"}]


@pytest.mark.parametrize(
    ("files", "cause"),
    [({}, "has no chat template"), ({"chat_template.jinja": "\n{% if %}"}, "line 2: expected an expression")],
)
def test_a_model_without_a_usable_template_loads_and_refuses_chat(tmp_path, files, cause):
    (result,) = render(write_model(tmp_path, files), None, {"messages": [USER]})
    assert cause in result["error"]
    assert "--chat-template" in result["error"]


def test_the_flag_takes_a_file_a_text_or_a_name(tmp_path):
    write_model(tmp_path, {CONFIG: {"chat_template": NAMED, **TOKENS}, "mine.jinja": "{{ bos_token }}file"})
    request = {"messages": [USER]}
    assert render(tmp_path, str(tmp_path / "mine.jinja"), request) == [{"prompt": "<s>file"}]
    assert render(tmp_path, "{{ eos_token }}" * 1000, request) == [{"prompt": "</s>" * 1000}]
    assert render(tmp_path, "tool_use", request) == [{"prompt": "tools"}]
    assert "'typo.jinja' is not a file" in render(tmp_path, "typo.jinja")["load_error"]
    assert "--chat-template: line 1" in render(tmp_path, "{{ a")["load_error"]


def test_strftime_now_is_local_time(model):
    pattern = "%d %B %Y, %a %H:%M%z %%"
    before = datetime.datetime.now().strftime(pattern)
    (result,) = render(model, f"{{{{ strftime_now('{pattern}') }}}}", {"messages": [USER]})
    assert result["prompt"] in (before, datetime.datetime.now().strftime(pattern))
