"""The 200 schemas under a random sampler, against xgrammar's Python package and jsonschema."""

import json
import subprocess

import pytest
from schema_set import BROKEN, schemas
from schemas import MIN_FINISHED, fault, prepare
from support.build import program
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    # A small vocabulary keeps this quick. Learnt from JSON, its tokens straddle quotes, escapes and brackets.
    folder = tmp_path_factory.mktemp("tokenizer")
    named = schemas()
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    texts = [
        json.dumps(schema, indent=indent, ensure_ascii=not indent) for schema in named.values() for indent in (None, 2)
    ]
    trainer = trainers.BpeTrainer(vocab_size=800, special_tokens=["</s>"], initial_alphabet=alphabet)
    tokenizer.train_from_iterator(texts, trainer)
    tokenizer.save(str(folder / "tokenizer.json"))

    lines = "".join(json.dumps(schema) + "\n" for schema in named.values())
    result = subprocess.run([program("grammar_probe"), folder, "10", "1024"], input=lines.encode(), capture_output=True)
    assert result.returncode == 0, result.stderr
    return [case | json.loads(line) for case, line in zip(prepare(named), result.stdout.splitlines(), strict=True)]


def test_j1_refuses_what_xgrammar_refuses_and_no_more(cases):
    errors = {case["name"]: case["error"] for case in cases if "error" in case}
    assert len(cases) == 200
    assert {case["name"] for case in cases if not case["compiles"]} == set(BROKEN)
    assert set(errors) == set(BROKEN), errors


def test_j2_outputs_finish_and_are_valid(cases):
    outputs = [(case, text) for case in cases for text in case.get("outputs", [])]
    finished = [(case, text) for case, text in outputs if text is not None]
    assert len(finished) >= MIN_FINISHED * len(outputs) > 0
    assert [(case["name"], text, found) for case, text in finished if (found := fault(case["schema"], text))] == []
