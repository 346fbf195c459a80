"""A few of the schemas on a real model, through the official client."""

import json
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from schema_set import BROKEN, schemas
from schemas import check, fault, generate, request_for
from support.build import program
from support.server import SMOLLM, Server

GOOD = ["weather call", "sentiment", "pet", "allOf bounds", "if", "unique enum", "short string", "multipleOf from"]
BAD = ["unknown type", "bare string", "broken pattern", "$ref to itself"]


@pytest.fixture(scope="module")
def server():
    with Server(program("quire"), "serve", SMOLLM, "--device", "cpu", "--max-model-len", 512) as running:
        yield running


def case(name):
    return {"name": name, "schema": schemas()[name], "compiles": name not in BROKEN}


def test_j2_concurrent_replies_finish_and_fit_their_schemas(server):
    def ask(name):
        return server.client.chat.completions.create(**request_for(case(name), SMOLLM, 100)).choices[0]

    with ThreadPoolExecutor(len(GOOD)) as pool:
        for name, choice in zip(GOOD, pool.map(ask, GOOD), strict=True):
            assert choice.finish_reason == "stop", choice
            assert fault(case(name)["schema"], choice.message.content) is None, choice


@pytest.mark.parametrize("name", BAD)
def test_j1_a_broken_schema_gets_a_400_with_the_reason(server, name):
    with pytest.raises(openai.BadRequestError, match="JSON schema was refused: ."):
        server.client.chat.completions.create(**request_for(case(name), SMOLLM, 100))


def test_the_benchmark_passes_right_replies_and_fails_a_wrong_one(server):
    cases = generate([case("allOf bounds"), case("unknown type")], server.url, 20, 2)
    assert check(cases)
    assert not check([cases[0] | {"text": json.dumps(13)}])
    assert not check([cases[0], cases[1] | {"compiles": True, "error": "it cannot be enforced"}])
