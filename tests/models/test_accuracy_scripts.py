import os
import sys

import accuracy
import accuracy_shape
import pytest
from support.tiny_models import tiny_model

DEVICE = os.environ.get("QUIRE_TEST_DEVICE", "cpu")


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


@pytest.mark.skipif(DEVICE != "cpu", reason="needs downloads; on a GPU, run benchmarks/accuracy.py")
def test_a_real_model_is_within_the_bounds(script):
    assert script(accuracy, accuracy.MODELS[0], "--max-tokens", 2048, "--paths", "prefill") == (0, ["ok", "ok"])


def test_the_shape_check_tells_right_from_wrong(script, tmp_path):
    folder = tiny_model("llama3").compressed(static=True).save(tmp_path)
    arguments = [folder, "--max-tokens", 256, "--window", 128, "--paths", "prefill", "decode-8", "--jobs", 2]
    assert script(accuracy_shape, *arguments) == (0, ["ok", "ok"])
    wrong = """--flags=--hf-overrides '{"rope_theta": 1000}'"""
    assert script(accuracy_shape, *arguments, wrong) == (1, ["FAILED", "FAILED"])
