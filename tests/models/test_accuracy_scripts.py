import os
import sys

import accuracy
import accuracy_shape
import persuasion
import pytest
from support.tiny_models import tiny_model

DEVICE = os.environ.get("QUIRE_TEST_DEVICE", "cpu")
downloads = pytest.mark.skipif(DEVICE != "cpu", reason="needs downloads; on a GPU, run benchmarks/accuracy.py")


@pytest.fixture
def script(monkeypatch, capsys):
    """Runs a script in this process, which has PyTorch loaded. Gives its status, and the verdict of each row."""

    def run(module, *arguments):
        monkeypatch.setattr(sys, "argv", [module.__name__, *map(str, arguments), "--device", DEVICE])
        status = module.main()
        output = capsys.readouterr().out
        print(output, file=sys.stderr)  # for a failure's report
        return status, [word for word in output.split() if word in ("ok", "FAILED")]

    return run


@downloads
def test_a_real_model_in_16_bits_is_within_the_bounds(script):
    arguments = ["--max-tokens", 2048, "--paths", "prefill", "--precisions", "16-bit"]
    assert script(accuracy, accuracy.MODELS[0], *arguments) == (0, ["ok"])


@downloads
def test_a_real_model_in_fp8_loses_no_more_than_rounding(script):
    """accuracy.py's FP8 bounds are for 20,000 tokens. One window's KL falls on either side of them by chance."""
    arguments = ["--text", persuasion.text_file(), "--max-tokens", 1024, "--paths", "prefill", "--quantization", "fp8"]
    assert script(accuracy_shape, accuracy.locate(accuracy.MODELS[0]), *arguments) == (0, ["ok"])


def test_the_shape_check_tells_right_from_wrong(script, tmp_path):
    folder = tiny_model("llama3").compressed(static=True).save(tmp_path)
    arguments = [folder, "--max-tokens", 256, "--window", 128, "--paths", "prefill", "decode-8", "--jobs", 2]
    assert script(accuracy_shape, *arguments) == (0, ["ok", "ok"])
    wrong = """--flags=--hf-overrides '{"rope_theta": 1000}'"""
    assert script(accuracy_shape, *arguments, wrong) == (1, ["FAILED", "FAILED"])


def test_the_bounds_on_what_a_cache_adds_tell_right_from_wrong(script, quire):
    folder = quire.save(tiny_model("llama3", rope_theta=1e6))
    arguments = [folder, "--text", quire.text, "--paths", "prefill", "--dtype", "float16", "--jobs", 2, "--precisions"]
    assert script(accuracy, *arguments, "cache", "bias-cache") == (0, ["ok"] * 4)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(accuracy.PRECISIONS["cache"], "flags", ["--kv-cache-dtype", "fp8_e5m2", "-q", "fp8"])
        assert script(accuracy, *arguments, "cache") == (1, ["ok", "FAILED"])
