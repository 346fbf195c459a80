"""Real tokenizers, against the `tokenizers` library."""

import codecs
import functools
import json
import random

import pytest
from support.tokenizer_cases import SAMPLES, assert_same_as, documents, fuzzed, replies, results
from support.vocabularies import MAKERS, tokenizer_folder
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

BYTE_FALLBACK = ["mistral-normalizer", "mistral-metaspace"]


@functools.cache
def reference(name):
    return Tokenizer.from_file(str(tokenizer_folder(name) / "tokenizer.json"))


def added_tokens(name):
    return [token.content for _, token in sorted(reference(name).get_added_tokens_decoder().items())][:12]


def stream(ids, prompt=(), skip=True):
    return {"stream": ids, "prompt": list(prompt), "skip": skip}


@pytest.mark.parametrize("name", MAKERS)
def test_T2_ids_and_text_equal_the_reference(name):
    words = added_tokens(name)
    texts = SAMPLES + documents() + [f"{word}user\n{word} x" for word in words] + fuzzed(name, 2000, words)
    assert_same_as(reference(name), tokenizer_folder(name), texts)


@pytest.mark.parametrize("name", MAKERS)
def test_every_token_decodes_as_in_the_reference(name):
    size = reference(name).get_vocab_size()
    lacking = [size, size + 1000, 2**31 - 1]
    ids = [*lacking, *range(size), *lacking]
    if name in BYTE_FALLBACK:  # a word after each, so that the byte tokens do not form one run
        ids = [token for each in ids for token in (each, 1000)]
    requests = [{"decode": ids, "skip": False}, {"decode": ids, "skip": True}, {"decode": [-1], "skip": False}]
    loaded, kept, skipped, negative = (reply["result"] for reply in replies(tokenizer_folder(name), requests))
    assert loaded["size"] == size
    assert kept == reference(name).decode(ids, skip_special_tokens=False)
    assert skipped == reference(name).decode(ids, skip_special_tokens=True)
    assert negative == ""


@pytest.mark.parametrize("name", MAKERS)
def test_T5_streaming_after_any_prompt_gives_the_rest_of_the_text(name):
    tokenizer, rng = reference(name), random.Random(name)
    cases = []
    for text in SAMPLES + fuzzed(name, 500, added_tokens(name)):
        ids, skip = tokenizer.encode(text).ids, rng.random() < 0.5
        cut = rng.randint(0, len(ids))
        cases.append((ids[:cut], ids[cut:], skip))
    requests = [r for prompt, rest, skip in cases for r in (stream(prompt, skip=skip), stream(rest, prompt, skip))]
    answers = results(tokenizer_folder(name), requests)
    for (prompt, rest, skip), before, after in zip(cases, answers[::2], answers[1::2], strict=True):
        unflushed = "".join(before[:-1])
        assert unflushed + "".join(after) == tokenizer.decode(prompt + rest, skip_special_tokens=skip)


@pytest.mark.parametrize("name", BYTE_FALLBACK)
def test_T5_the_artificial_space_is_stripped_once(name):
    bos, hello, world = reference(name).encode("Hello world").ids
    requests = [stream([hello, world], prompt) for prompt in ([], [bos], [bos, hello], [hello] + [bos] * 50)]
    stripped, kept = ["Hello", " world", ""], [" Hello", " world", ""]
    assert results(tokenizer_folder(name), requests) == [stripped, stripped, kept, kept]


@pytest.mark.parametrize("name", ["smollm2", "mistral-metaspace"])
def test_T4_text_comes_no_later_than_from_the_reference(name):
    ids = reference(name).encode(" ".join(SAMPLES)).ids
    (pieces,) = results(tokenizer_folder(name), [stream(ids)])
    decoder, theirs, ours = DecodeStream(skip_special_tokens=True), "", ""
    for token, piece in zip(ids, pieces[:-1], strict=True):
        ours += piece
        if step := decoder.step(reference(name), token):
            theirs += step
            assert ours == theirs
    assert ours == theirs and pieces[-1] == ""


@pytest.mark.parametrize("name", ["gpt2", "llama3"])
def test_T4_invalid_bytes_are_replaced_as_in_the_reference(name):
    tokenizer, rng = reference(name), random.Random(name)
    broken = [i for i in range(20000) if "\ufffd" in tokenizer.decode([i])]
    cases = [rng.choices([*broken, *range(300, 320)], k=rng.randint(1, 8)) for _ in range(3000)]
    for ids, pieces in zip(cases, results(tokenizer_folder(name), map(stream, cases)), strict=True):
        assert "".join(pieces) == tokenizer.decode(ids)


def test_T4_byte_fallback_replaces_each_invalid_byte():
    name, rng = "mistral-metaspace", random.Random(0)
    codecs.register_error("each_byte", lambda error: ("\ufffd", error.start + 1))
    cases = [b"\xf0\x9f\x98", b"\xff", b"\xed\xa0\x80", b"\xc0\xaf", b"\n\xe4\xb8\xad\xe4\xb8"]
    cases += [bytes(rng.choices(b"A\x80\x8f\x90\xa0\xbf\xc2\xe0\xed\xf0\xf4\xf5", k=5)) for _ in range(2000)]
    every_ids = [[reference(name).token_to_id(f"<0x{byte:02X}>") for byte in case] for case in cases]
    for case, ids, pieces in zip(
        cases, every_ids, results(tokenizer_folder(name), map(stream, every_ids)), strict=True
    ):
        assert "".join(pieces) == case.decode(errors="each_byte")
        # The reference also replaces the valid characters of such a run, which a stream has sent by then.
        if not case.decode(errors="ignore"):
            assert "".join(pieces) == reference(name).decode(ids)


def test_T4_a_character_is_held_until_it_is_whole():
    name = "mistral-metaspace"
    a, b, c, d, x = (reference(name).token_to_id(f"<0x{byte:02X}>") for byte in "🫠x".encode())
    requests = [stream([a, b, c, d]), stream([a, b]), stream([c, d], prompt=[a, b]), stream([x], prompt=[a, b])]
    expected = [["", "", "", "🫠", ""], ["", "", "\ufffd\ufffd"], ["", "🫠", ""], ["x", ""]]
    assert results(tokenizer_folder(name), requests) == expected


@pytest.mark.parametrize(("name", "token", "expected"), [
    ("gpt2", "Ġthe", b" the"),
    ("gpt2", "ðŁ", b"\xf0\x9f"),
    ("gpt2", "<|endoftext|>", b"<|endoftext|>"),
    ("mistral-metaspace", "▁the", b" the"),
    ("mistral-metaspace", "<0xF0>", b"\xf0"),
])  # fmt: skip
def test_a_token_has_its_real_bytes(name, token, expected):
    assert results(tokenizer_folder(name), [{"bytes": reference(name).token_to_id(token)}]) == [list(expected)]


@pytest.mark.parametrize("name", ["smollm2", "llama3", "qwen", "mistral-normalizer"])
def test_T1_long_runs_take_near_linear_time(name):
    units = ["a", "\n", " ", " \n", "7", "\u0301\u0323", "<|"]
    texts = [unit * (131072 // len(unit)) + "x" for unit in units]
    answers = replies(tokenizer_folder(name), [{"encode": text, "special": False} for text in texts])[1:]
    assert answers[0]["result"] == reference(name).encode(texts[0], add_special_tokens=False).ids
    assert all(answer["result"] for answer in answers)
    # Each takes some hundredths of a second; quadratic work would be 10^10 steps.
    assert max(answer["cpu_seconds"] for answer in answers) < 3


def test_threads_share_a_tokenizer():
    text = "".join(documents())
    expected = reference("smollm2").encode(text).ids
    assert results(tokenizer_folder("smollm2"), [{"encode_on_threads": text}]) == [[expected] * 4]


def test_text_that_is_not_utf8_is_refused():
    texts = [b"ab\xff", b"ab\xe4\xb8", b"ab\xed\xa0\x80", b"ab\xc0\x80"]
    answers = replies(tokenizer_folder("gpt2"), [{"encode_bytes": list(text)} for text in texts])[1:]
    assert [answer["error"] for answer in answers] == ["The text is not valid UTF-8 at byte 2."] * len(texts)


def test_M4_merges_load_as_strings_and_as_pairs(tmp_path):
    file = json.loads((tokenizer_folder("gpt2") / "tokenizer.json").read_text())
    assert "type" not in file["model"] and isinstance(file["model"]["merges"][0], str)
    file["model"]["merges"] = [merge.split(" ") for merge in file["model"]["merges"]]
    (tmp_path / "tokenizer.json").write_text(json.dumps(file, sort_keys=True))  # so the merges precede the vocabulary
    assert_same_as(reference("gpt2"), tmp_path, SAMPLES)
