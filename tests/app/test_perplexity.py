import json
import re

import numpy as np
import pytest
from tokenizers import Tokenizer

WINDOW = 48
TEXT = "".join(f"Line {number}: {number**3} ½ crowns.\r\n" for number in range(12))
EXACT = ["--device", "cpu", "--dtype", "float32", "--window", WINDOW]
FP8 = "-q fp8 --kv-cache-dtype fp8 --dtype bfloat16"


@pytest.fixture(scope="module")
def text_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "text.txt"
    path.write_bytes(TEXT.encode("utf-8-sig"))
    return path


@pytest.fixture(scope="module")
def ids(app_model):
    return Tokenizer.from_file(str(app_model / "tokenizer.json")).encode(TEXT, add_special_tokens=False).ids


@pytest.fixture(scope="module")
def score(quire, app_model, text_file):
    return lambda *flags: json.loads(quire.output("perplexity", app_model, text_file, *EXACT, "--json", *flags))


@pytest.fixture(scope="module")
def prefill(score, tmp_path_factory):
    path = tmp_path_factory.mktemp("logits") / "prefill.npy"
    return score("--save-logits", path), np.load(path)


def log_softmax(logits):
    logits = logits.astype(np.float64)
    return logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)


def perplexity(logits, ids):
    targets = [token for index, token in enumerate(ids) if index % WINDOW]
    assert len(logits) == len(targets)
    return np.exp(-log_softmax(logits)[np.arange(len(targets)), targets].mean())


def test_figures_follow_from_the_saved_logits(prefill, ids):
    report, logits = prefill
    assert len(ids) % WINDOW >= 2, "the text must end in a short window"
    assert (report["tokens"], report["windows"]) == (len(ids), len(ids) // WINDOW + 1)
    assert (logits.dtype, logits.shape) == (np.float32, (report["positions"], 272))
    assert report["perplexity"] == pytest.approx(perplexity(logits, ids), rel=1e-6)
    assert report["tokens_per_second"] == pytest.approx(report["positions"] / report["seconds"])


@pytest.mark.parametrize(("tokens", "positions"), [(2, 1), (WINDOW, 47), (WINDOW + 1, 47), (WINDOW + 2, 48)])
def test_max_tokens_keeps_the_start(score, prefill, ids, tokens, positions):
    report = score("--max-tokens", tokens)
    assert (report["tokens"], report["positions"]) == (tokens, positions)
    assert report["perplexity"] == pytest.approx(perplexity(prefill[1][:positions], ids[:tokens]), rel=1e-4)


@pytest.mark.parametrize("batch_size", [1, 4, 64])
def test_decode_equals_prefill(score, prefill, tmp_path, batch_size):
    report = score("--mode", "decode", "--batch-size", batch_size, "--save-logits", tmp_path / "decode.npy")
    np.testing.assert_allclose(np.load(tmp_path / "decode.npy"), prefill[1], atol=1e-4)
    assert report["preemptions"] == 0
    # A batch takes as many steps as its first window has positions.
    firsts = range(0, report["tokens"], WINDOW * batch_size)
    assert report["steps"] == sum(min(WINDOW, report["tokens"] - first) - 1 for first in firsts)


def test_compare_follows_from_both_runs_logits(score, prefill, ids, tmp_path):
    report = score("--compare", f"{FP8} --mode decode --batch-size 3 --save-logits '{tmp_path}/second run.npy'")
    first, second = log_softmax(prefill[1]), log_softmax(np.load(tmp_path / "second run.npy"))
    divergence = (np.exp(first) * (first - second)).sum(axis=1).mean()
    agreement = (first.argmax(axis=1) == second.argmax(axis=1)).mean()
    assert divergence > 1e-4 and agreement < 1, "FP8 must change the logits"
    assert report["perplexity"] == pytest.approx(prefill[0]["perplexity"])
    assert report["compare"]["perplexity"] == pytest.approx(perplexity(second, ids), rel=1e-6)
    assert report["compare"]["kl_divergence"] == pytest.approx(divergence, rel=1e-4)
    assert report["compare"]["top_token_agreement"] == pytest.approx(agreement)


def test_table_for_equal_runs_and_no_file_is_left(quire, app_model, text_file, prefill, tmp_path):
    table = quire.output("perplexity", app_model, text_file, *EXACT, "--compare", "", TMPDIR=str(tmp_path))
    assert re.findall(r"perplexity +([\d.]+)", table) == [f"{prefill[0]['perplexity']:.4f}"] * 2
    assert re.search(r"KL divergence +0\.000000\n", table) and re.search(r"top token +100\.00%", table)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("content", "cause"),
    [(None, "No such file"), (b"ab\xffc", "not UTF-8: the first bad byte is at offset 2"), (b"a", "too short")],
)
def test_bad_file(quire, app_model, tmp_path, content, cause):
    path = tmp_path / "text.txt"
    if content:
        path.write_bytes(content)
    message = quire.refusal("perplexity", app_model, path)
    assert str(path) in message and cause in message


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--save-logits", "/no/such/folder/out.npy"], "cannot write logits to /no/such/folder/out.npy"),
        (["--max-model-len", WINDOW - 1], "lower --window"),
        (["--window", 300], "256"),
        (["--mode", "decode", "--batch-size", 4, "--max-num-seqs", 2], "--batch-size is 4"),
        (["--compare", "--hf-overrides '{\"vocab_size\": 300}'"], "the same tokenizer and vocabulary size"),
    ],
)
def test_what_cannot_run_is_refused(quire, app_model, text_file, flags, cause):
    assert cause in quire.refusal("perplexity", app_model, text_file, *EXACT, *flags)
