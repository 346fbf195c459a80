"""Published models beyond Llama's family, whole: GPT-2, and Granite with 32 experts."""

import json

import persuasion
import pytest
from accuracy import locate
from accuracy_reference import Reference, load_pretrained
from accuracy_runs import measure
from support.build import program
from support.server import Server

pytestmark = pytest.mark.slow

GPT2 = "openai-community/gpt2"
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
WEATHER = {
    "name": "get_weather",
    "description": "Gives the current weather in a city.",
    "parameters": {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]},
}


@pytest.mark.parametrize("model", [GPT2, GRANITE])
def test_perplexity_is_within_half_a_percent_of_transformers(quire, model):
    folder = locate(model)
    quire.text, quire.window, quire.tokens = persuasion.text_file(), 1024, 4096
    reference = Reference(load_pretrained(folder), quire.windows(folder))
    for path in ("prefill", "decode"):
        distance = measure(reference, quire.logits(folder, dtype="auto", path=path))
        print(model, path, distance)
        assert distance.perplexity_ratio == pytest.approx(1, abs=0.005)


@pytest.mark.parametrize("cache", ["auto", "fp8"])
def test_granite_calls_a_tool_and_uses_its_result(quire, cache):
    flags = ["--device", quire.device, "--max-model-len", 1024, "--kv-cache-dtype", cache]
    flags += ["--served-model-name", "granite", "--enable-auto-tool-choice", "--tool-call-parser", "granite"]
    messages = [{"role": "user", "content": "What is the weather in Lisbon right now?"}]
    with Server(program("quire"), "serve", locate(GRANITE), *flags) as server:

        def ask():
            tools = [{"type": "function", "function": WEATHER}]
            reply = server.client.chat.completions.create(
                model="granite", messages=messages, tools=tools, temperature=0, max_tokens=80
            )
            return reply.choices[0]

        choice = ask()
        assert choice.finish_reason == "tool_calls", choice
        [call] = choice.message.tool_calls
        assert (call.function.name, json.loads(call.function.arguments)) == ("get_weather", {"city": "Lisbon"})
        result = json.dumps({"temperature_celsius": 23, "sky": "sunny"})
        messages += [choice.message, {"role": "tool", "tool_call_id": call.id, "content": result}]
        assert "23" in ask().message.content
