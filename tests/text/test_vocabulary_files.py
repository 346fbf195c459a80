"""Tokenizers that are stored as vocab.json and merges.txt, against what AutoTokenizer makes of the same folder."""

import json

import pytest
from support.tokenizer_cases import SAMPLES, assert_same_as, documents, fuzzed, replies
from support.vocabularies import tokenizer_folder
from tokenizers import Tokenizer, models, pre_tokenizers, trainers
from transformers import AutoTokenizer

END = "<|endoftext|>"
WORDS = [END, "<s>", "</s>", "<pad>", "<a>", "<b>", "<c>", "e\u0301!"]


def token(content, **flags):
    return {"content": content, "lstrip": False, "rstrip": False, "normalized": True, "single_word": False} | flags


def typed(content, **flags):
    return token(content, __type="AddedToken", **flags)


def write(folder, **files):
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))


def assert_as_in_transformers(folder, texts):
    theirs = AutoTokenizer.from_pretrained(folder)
    loaded = {"size": len(theirs), "bos": theirs.bos_token_id, "eos": theirs.eos_token_id}
    assert replies(folder)[0].get("result") == loaded
    assert_same_as(theirs.backend_tokenizer, folder, texts)


@pytest.fixture(scope="module")
def small():
    """Its merges cross words, so that the ids show where a text was split."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=900, initial_alphabet=alphabet, special_tokens=["<s>", "<pad>", "</s>"], show_progress=False
    )
    tokenizer.train_from_iterator(SAMPLES + fuzzed(1, 300), trainer)
    return tokenizer.model


@pytest.fixture
def folder(small, tmp_path):
    small.save(str(tmp_path))
    write(tmp_path, config={"model_type": "gpt2"})
    return tmp_path


def test_T2_the_vocabulary_of_gpt2_gives_the_ids_of_transformers(tmp_path):
    from huggingface_hub import hf_hub_download

    for name in ("vocab.json", "merges.txt", "config.json", "tokenizer_config.json"):
        (tmp_path / name).symlink_to(hf_hub_download("openai-community/gpt2", name))
    assert_as_in_transformers(tmp_path, SAMPLES + documents() + fuzzed(0, 500, [END]))


OPT = {"bos_token": typed("</s>"), "eos_token": typed("</s>"), "unk_token": typed("</s>"), "pad_token": typed("<pad>")}
OPT |= {"tokenizer_class": "GPT2Tokenizer", "errors": "replace", "add_prefix_space": False, "add_bos_token": True}
QWEN = {"tokenizer_class": "Qwen2Tokenizer"}
BY_ID = {
    "1000": token("<b>", special=True, lstrip=True),
    "901": token("<a>", special=False, rstrip=True),
    "900": token(END, special=True, normalized=False, rstrip=True),
    "1001": token("e\u0301!", special=False),
}
ADDED = {"<c>": 902, "<a>": 900, "e\u0301!": 903, "<b>": 901}
CASES = {
    "gpt2 by its model": {},
    "opt by its model": {"config": {"model_type": "opt"}},
    "qwen by its model": {"config": {"model_type": "qwen3"}},
    "class in config.json": {"config": {"model_type": "llama", "tokenizer_class": "Qwen2Tokenizer"}},
    "class over model": {"tokenizer_config": {"tokenizer_class": "Qwen2TokenizerFast"}},
    "qwen2 over class": {"config": {"model_type": "qwen2"}, "tokenizer_config": {"tokenizer_class": "GPT2Tokenizer"}},
    "opt": {
        "config": {"model_type": "opt"},
        "tokenizer_config": OPT,
        "special_tokens_map": {key: token(OPT[key]["content"]) for key in OPT if isinstance(OPT[key], dict)},
    },
    "prefix space": {"tokenizer_config": {"tokenizer_class": "GPT2TokenizerFast", "add_prefix_space": True}},
    "qwen prefix space": {"tokenizer_config": QWEN | {"add_prefix_space": True}},
    "new bos and eos": {"tokenizer_config": {"bos_token": "<a>", "add_bos_token": True, "add_eos_token": True}},
    "several roles": {
        "tokenizer_config": {
            "bos_token": typed(END, lstrip=True),
            "eos_token": "<a>",
            "pad_token": typed("<a>", rstrip=True),
        }
    },
    "no bos to add": {"tokenizer_config": {"bos_token": None, "unk_token": None, "add_bos_token": True}},
    "tokens by id": {
        "tokenizer_config": {"added_tokens_decoder": BY_ID, "additional_special_tokens": ["<b>", "<a>"]},
        "special_tokens_map": {"eos_token": "</s>"},
        "added_tokens": ADDED,
    },
    "qwen tokens by id": {
        "tokenizer_config": QWEN | {"added_tokens_decoder": BY_ID, "additional_special_tokens": ["<a>"]},
    },
    "added_tokens.json": {
        "tokenizer_config": {"additional_special_tokens": ["<b>"]},
        "special_tokens_map": {"eos_token": token("<a>", lstrip=True), "additional_special_tokens": ["<c>", "<s>"]},
        "added_tokens": ADDED,
    },
    "extras in the map": {"special_tokens_map": {"additional_special_tokens": ["<c>", "<s>"]}, "added_tokens": ADDED},
    "qwen added_tokens.json": {
        "tokenizer_config": QWEN | {"extra_special_tokens": {"image_token": "<b>"}},
        "special_tokens_map": {"pad_token": token("<pad>", rstrip=True), "additional_special_tokens": ["<c>"]},
        "added_tokens": ADDED,
    },
}


@pytest.mark.parametrize("name", CASES)
def test_M4_the_settings_act_as_in_transformers(folder, name):
    write(folder, **CASES[name])
    assert_as_in_transformers(folder, SAMPLES + [f"x  {word}  y{word}" for word in WORDS] + fuzzed(name, 200, WORDS))


def test_merges_may_lack_the_header_and_have_windows_line_ends(folder):
    header, *lines = (folder / "merges.txt").read_text().splitlines()
    assert header.startswith("#version")
    (folder / "merges.txt").write_bytes("\r\n".join(lines).encode())
    assert_as_in_transformers(folder, SAMPLES)


def test_tokenizer_json_is_preferred(folder):
    (folder / "tokenizer.json").symlink_to(tokenizer_folder("gpt2") / "tokenizer.json")
    assert replies(folder)[0]["result"]["size"] == 50257


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("tokenizer_config.json", '{"tokenizer_class": "RobertaTokenizer"}', "tokenizer_class RobertaTokenizer needs"),
        ("config.json", '{"model_type": "gpt2", "tokenizer_class": "CTRLTokenizer"}', "CTRLTokenizer needs"),
        ("config.json", '{"model_type": "llama"}', 'the model_type "llama" implies none'),
        ("tokenizer_config.json", '{"add_bos_token": "yes"}', "add_bos_token must be true or false"),
        ("vocab.json", '{"a": 0', "vocab.json is not valid JSON"),
        ("vocab.json", '["a"]', "vocab.json is not an object"),
        ("vocab.json", '{"a": "b"}', "not a token id"),
        ("merges.txt", None, "merges.txt is missing"),
        ("merges.txt", "#version: 0.2\na b c\n", 'line 2 of merges.txt is not two tokens: "a b c"'),
        ("merges.txt", "a unheard\n", 'needs the token "unheard"'),
        ("added_tokens.json", '{"<a>": null}', 'added_tokens.json gives "<a>" no token id'),
    ],
)
def test_what_is_damaged_or_not_supported_is_refused_by_name(folder, name, content, message):
    (folder / name).unlink() if content is None else (folder / name).write_text(content)
    assert message in replies(folder)[0]["error"]
