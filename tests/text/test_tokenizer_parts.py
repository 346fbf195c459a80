"""Each part and option of tokenizer.json, on small tokenizers, against `tokenizers` and Transformers."""

import functools
import itertools
import json
import unicodedata

import pytest
from support.tokenizer_cases import SAMPLES, assert_same_as, documents, fuzzed, replies, results
from tokenizers import AddedToken, Regex, Tokenizer, models, processors, trainers
from tokenizers import decoders as de
from tokenizers import normalizers as no
from tokenizers import pre_tokenizers as pre

BEHAVIORS = ["removed", "isolated", "merged_with_previous", "merged_with_next", "contiguous"]
SCHEMES = ["always", "first", "never"]
BYTES = pre.ByteLevel(add_prefix_space=False, use_regex=False)


def marking_words(*steps):
    """Puts a mark before each word and merges nothing, so that the ids show every character and every cut."""
    tokenizer = Tokenizer(models.BPE({c: i for i, c in enumerate([*sorted(pre.ByteLevel.alphabet()), "§§", "◆"])}, []))
    tokenizer.pre_tokenizer = pre.Sequence([*steps, BYTES, pre.Metaspace("◆", split=False)])
    tokenizer.decoder = de.ByteLevel()
    return tokenizer


@functools.cache
def trained_model():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre.Metaspace()
    trainer = trainers.BpeTrainer(vocab_size=600, special_tokens=["<unk>", "<s>", "</s>"], show_progress=False)
    tokenizer.train_from_iterator(documents() + SAMPLES[:7], trainer)
    return json.dumps(json.loads(tokenizer.to_str())["model"])


def trained(extra_tokens=(), **options):
    model = json.loads(trained_model()) | {"unk_token": "<unk>"} | options
    for token in extra_tokens:
        model["vocab"].setdefault(token, len(model["vocab"]))
    tokenizer = Tokenizer.from_str(json.dumps({"model": model}))
    tokenizer.pre_tokenizer = pre.Metaspace()
    tokenizer.decoder = de.Metaspace()
    return tokenizer


def check(tokenizer, folder, words=(), count=150, texts=()):
    tokenizer.save(str(folder / "tokenizer.json"))
    reference = Tokenizer.from_file(str(folder / "tokenizer.json"))
    assert_same_as(reference, folder, [*SAMPLES, *texts, *fuzzed(0, count, words)])


def write(folder, name, content):
    (folder / name).write_text(json.dumps(content))


@pytest.mark.parametrize("normalizer", [no.NFC(), no.NFD(), no.NFKC(), no.NFKD(), no.Lowercase()], ids=str)
def test_T2_unicode_normalizers(normalizer, tmp_path):
    tokenizer = marking_words()
    tokenizer.normalizer = normalizer
    every = [chr(c) for c in range(0x30000) if not 0xD800 <= c < 0xE000]
    changing = [c for c in every if unicodedata.decomposition(c) or normalizer.normalize_str(c) != c]
    marks = "".join(f"a\u0345{c}\u0334\u0301" for c in every if unicodedata.combining(c))
    composed = " ".join([*changing, *map(chr, range(0xAC00, 0xD7A4, 41))])
    check(tokenizer, tmp_path, count=500, texts=[composed, unicodedata.normalize("NFD", composed), marks])


@pytest.mark.parametrize("normalizer", [
    no.Strip(),
    no.Strip(left=False),
    no.Prepend("▁"),
    no.Replace("  ", " "),
    no.Replace(Regex(r"\s+"), ""),
    no.Sequence([no.NFKC(), no.Sequence([no.Replace(Regex(" {2,}"), " "), no.Strip(right=False)]), no.Lowercase()]),
], ids=str)  # fmt: skip
def test_T2_normalizers_before_metaspace(normalizer, tmp_path):
    tokenizer = marking_words(pre.Metaspace(prepend_scheme="first"))
    tokenizer.normalizer = normalizer
    tokenizer.add_special_tokens(["<s>"])
    check(tokenizer, tmp_path, ["<s>"])


@pytest.mark.parametrize("step", [
    *(pre.Split(pattern, behavior, invert)
      for pattern in (" ", Regex(r"\p{L}*")) for behavior in BEHAVIORS for invert in (False, True)),
    *(pre.Metaspace(prepend_scheme=scheme, split=split) for scheme in SCHEMES for split in (False, True)),
    *(pre.Punctuation(behavior) for behavior in BEHAVIORS),
    pre.Digits(individual_digits=True),
    pre.Digits(individual_digits=False),
    pre.Whitespace(),
    pre.WhitespaceSplit(),
    pre.CharDelimiterSplit("a"),
    pre.ByteLevel(add_prefix_space=True),
    pre.Sequence([pre.Punctuation("contiguous"), pre.ByteLevel(), pre.Split(Regex("[0-9]{3}"), "isolated")]),
    pre.Sequence([pre.WhitespaceSplit(), pre.Metaspace(prepend_scheme="first")]),
], ids=lambda step: str(step)[:90])  # fmt: skip
def test_pre_tokenizers(step, tmp_path):
    tokenizer = marking_words(step)
    tokenizer.add_special_tokens(["<s>"])
    check(tokenizer, tmp_path, ["<s>"])


@pytest.mark.parametrize("expression", [
    r"\s+|\d", r"[^\S\n]", r"\w+", r"[\w]+", r"\W", r"\b", r"\h+|\v", r"^.|.$", r"(?i)[a-k]s", r"\u00e9|\x41|\x{4ECA}",
    r"\p{Han}+|[\p{Katakana}\p{^L}]", r"\p{N}{1,3}+", r"(?:\p{L}\p{Ll}){2}?e", r"\p{N}{1,3}(?=(?:\p{N}{3})*(?!\p{N}))",
    r" ?[^(\s|[.,!?…。])]+", r"[一-龥぀-ゟ゠-ヿ]+|[\p{P}\p{S}-]+", r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{M}]+",
], ids=ascii)  # fmt: skip
def test_regular_expressions_match_as_in_oniguruma(expression, tmp_path):
    check(marking_words(pre.Split(Regex(expression), "isolated")), tmp_path)


@pytest.mark.parametrize("options", [
    {},
    {"fuse_unk": True},
    {"unk_token": None},
    {"ignore_merges": True},
    {"byte_fallback": True},
    {"byte_fallback": True, "fuse_unk": True},
], ids=str)  # fmt: skip
def test_model_options(options, tmp_path):
    some_bytes = [f"<0x{byte:02X}>" for byte in range(0xE0)]
    check(trained([*some_bytes, "▁unmergeable"], **options), tmp_path, [" unmergeable "], texts=documents())


@pytest.mark.parametrize("decoder", [
    None,
    *(de.Metaspace(prepend_scheme=scheme) for scheme in SCHEMES),
    de.Fuse(),
    de.Sequence([de.Replace(Regex("▁+"), " "), de.Fuse()]),
    de.Sequence([de.Replace("▁", " "), de.ByteFallback(), de.Fuse(), de.Strip(" ", left=2)]),
], ids=str)  # fmt: skip
def test_decoders(decoder, tmp_path):
    tokenizer = trained()
    tokenizer.decoder = decoder
    tokenizer.add_special_tokens(["<s>"])
    check(tokenizer, tmp_path, ["<s>"])


@pytest.mark.parametrize("processor", [
    processors.TemplateProcessing(single="<s> <s> $A </s>", special_tokens=[("<s>", 1), ("</s>", 2)]),
    processors.BertProcessing(("</s>", 2), ("<s>", 1)),
], ids=["template", "bert"])  # fmt: skip
def test_post_processors(processor, tmp_path):
    tokenizer = trained()
    tokenizer.post_processor = processor
    check(tokenizer, tmp_path, count=0)


@pytest.mark.parametrize("flags", list(itertools.product([False, True], repeat=5)), ids=str)
def test_T2_added_token_flags(flags, tmp_path):
    options = dict(zip(["single_word", "lstrip", "rstrip", "normalized", "special"], flags, strict=True))
    tokenizer = marking_words(pre.Metaspace(prepend_scheme="first"))
    tokenizer.normalizer = no.Sequence([no.NFKC(), no.Lowercase()])
    words = ["<A>", "<A>b", "Ab", "½", "é x", "§§", "e"]
    tokenizer.add_tokens([AddedToken(word, **options) for word in words])
    tokenizer.add_tokens([AddedToken("b<", normalized=False), AddedToken(">>", normalized=True)])
    check(tokenizer, tmp_path, [*words, "<a>", "b<", ">"])


def test_T2_normalized_added_tokens_get_the_prefix_too(tmp_path):
    tokenizer = trained()
    tokenizer.pre_tokenizer = None
    tokenizer.normalizer = no.Sequence([no.Prepend("▁"), no.Replace(" ", "▁")])
    tokenizer.add_tokens([AddedToken("<s>", normalized=True, special=True), AddedToken("new word", normalized=True)])
    check(tokenizer, tmp_path, ["<s>", "new word"])


def test_T1_white_space_tokens_that_strip_take_linear_time(tmp_path):
    tokenizer = marking_words()
    tokenizer.add_tokens([AddedToken("\n", rstrip=True, normalized=False)])
    check(tokenizer, tmp_path)
    answer = replies(tmp_path, [{"encode": "\n" * 131072, "special": False}])[1]
    assert answer["result"] and answer["cpu_seconds"] < 3


def test_T1_an_expression_that_backtracks_fails_only_its_own_text(tmp_path):
    marking_words(pre.Split(Regex("(?:x+x+)+[yz]|(?:a|bc)+"), "isolated")).save(str(tmp_path / "tokenizer.json"))
    _, explosive, deep = replies(tmp_path, [{"encode": text, "special": False} for text in ("x" * 99, "a" * 131072)])
    assert "match limit" in explosive["error"]
    assert len(deep["result"]) == 1 + 131072


def test_added_tokens_are_numbered_in_order_whatever_ids_the_file_gives(tmp_path):
    tokenizer = trained()
    tokenizer.add_tokens(["<a>", "<b>"])
    file = json.loads(tokenizer.to_str())
    file["added_tokens"][0]["id"] += 7
    write(tmp_path, "tokenizer.json", file)
    assert_same_as(Tokenizer.from_file(str(tmp_path / "tokenizer.json")), tmp_path, ["<a><b>"])


def token_object(content, **flags):
    return {"content": content, "lstrip": False, "rstrip": False, "normalized": False, "single_word": False} | flags


@pytest.mark.parametrize(("config", "special_tokens_map"), [
    ({"bos_token": "<s>", "eos_token": "</s>", "add_bos_token": False, "add_eos_token": True}, {}),
    ({"bos_token": token_object("<s>", __type="AddedToken"), "eos_token": None}, {}),
    ({"eos_token": token_object("<a>", __type="AddedToken", lstrip=True), "pad_token": "<b>", "bos_token": "<c>"}, {}),
    ({"eos_token": "<s>"}, {"eos_token": token_object("</s>", rstrip=True), "additional_special_tokens": ["<b>"]}),
    ({"eos_token": "<s>", "added_tokens_decoder": {}}, {"eos_token": "</s>"}),
    ({"image_token": "<a>", "extra_special_tokens": ["<c>", "<b>"]}, {}),
    ({"eos_token": "<b>", "added_tokens_decoder": {
        "1": token_object("<s>", rstrip=True, special=True),
        "1000": token_object("<b>", special=False),
        "999": token_object("<a>", special=False),
    }}, {}),
])  # fmt: skip
def test_M4_side_files_act_as_in_transformers(config, special_tokens_map, tmp_path):
    from transformers import PreTrainedTokenizerFast

    tokenizer = trained()
    tokenizer.add_special_tokens(["<s>"])
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    write(tmp_path, "tokenizer_config.json", config)
    write(tmp_path, "special_tokens_map.json", special_tokens_map)
    theirs = PreTrainedTokenizerFast.from_pretrained(tmp_path)
    assert replies(tmp_path)[0]["result"] == {
        "size": len(theirs),
        "bos": theirs.bos_token_id,
        "eos": theirs.eos_token_id,
    }
    assert_same_as(theirs.backend_tokenizer, tmp_path, fuzzed(0, 200, ["<s>", "</s>", "<a>", "<b>", "<c>"]))


def split_by(expression):
    return {"pre_tokenizer": {"type": "Split", "pattern": {"Regex": expression}, "behavior": "Isolated"}}


SMALLEST = {"vocab": {"a": 0, "aa": 1}, "merges": ["a a"]}


@pytest.mark.parametrize(("change", "message"), [
    ({"model": {"vocab": [["a", -1.5]], "unk_id": 0}}, "model Unigram is not supported"),
    ({"model": {"vocab": {"a": 0}, "max_input_chars_per_word": 100}}, "model WordPiece is not supported"),
    ({"model": {"type": "WordLevel", "vocab": {"a": 0}}}, "model WordLevel is not supported"),
    ({"model": None}, "has no model"),
    ({"model": SMALLEST | {"dropout": 0.1}}, "dropout is not supported"),
    ({"model": SMALLEST | {"end_of_word_suffix": "</w>"}}, "end_of_word_suffix is not supported"),
    ({"model": SMALLEST | {"merges": ["a b"]}}, 'needs the token "b"'),
    ({"model": SMALLEST | {"merges": ["a a a"]}}, "not two tokens"),
    ({"model": SMALLEST | {"merges": [["a"]]}}, "not two tokens"),
    ({"model": SMALLEST | {"merges": [["a", 1]]}}, "not a token"),
    ({"model": SMALLEST | {"vocab": {"a": -1}}}, "not a token id"),
    ({"model": SMALLEST | {"vocab": {"a": 2**31}}}, "too large"),
    ({"normalizer": {"type": "Precompiled"}}, "normalizer Precompiled is not supported"),
    ({"pre_tokenizer": {"type": "UnicodeScripts"}}, "pre-tokenizer UnicodeScripts is not supported"),
    ({"post_processor": {"type": "Other"}}, "post-processor Other is not supported"),
    ({"post_processor": {"type": "BertProcessing", "cls": ["a", 0], "sep": ["b", 9]}}, "adds the id 9"),
    ({"decoder": {"type": "WordPiece"}}, "decoder WordPiece is not supported"),
    ({"decoder": {"type": "Strip", "content": " ", "start": 1, "stop": 0}}, "decoder Strip is not supported"),
    ({"added_tokens": [{"id": 2}]}, "content must be a string"),
    (split_by("[a-z&&[^b]]"), "&& within a class is not supported"),
    (split_by("(?m:.)"), "(?m is not supported"),
    (split_by("(a"), "missing closing parenthesis"),
])  # fmt: skip
def test_what_is_damaged_or_not_supported_is_refused_by_name(change, message, tmp_path):
    write(tmp_path, "tokenizer.json", {"model": SMALLEST} | change)
    assert message in replies(tmp_path)[0]["error"]


def test_missing_and_damaged_files_are_named(tmp_path):
    assert "tokenizer.json is missing" in replies(tmp_path)[0]["error"]
    (tmp_path / "tokenizer.json").write_text('{"model": {"vocab": {"a"')
    assert "tokenizer.json is not valid JSON" in replies(tmp_path)[0]["error"]
    write(tmp_path, "tokenizer.json", {"model": SMALLEST})
    assert results(tmp_path, [{"encode": "aaa", "special": True}]) == [[1, 0]]
    (tmp_path / "tokenizer_config.json").write_text("{")
    assert "tokenizer_config.json is not a JSON object" in replies(tmp_path)[0]["error"]
