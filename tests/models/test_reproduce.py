import json
import os
import subprocess
import sys

import accuracy_shape
import make_checkpoint
import pytest
from reproduce_host import memory_gb
from reproduce_plan import SHAPES
from reproduce_report import write_report
from support.build import ROOT, program

DEVICE = os.environ.get("QUIRE_TEST_DEVICE", "cpu")
TINY = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 1, "head_dim": 64}
TINY |= {"num_attention_heads": 2, "num_key_value_heads": 2, "bos_token_id": 1, "eos_token_id": 2}
FEW_EXPERTS = {"num_experts": 16, "moe_intermediate_size": 128}


def tiny_config(name, folder, **changes):
    config = json.loads((ROOT / "benchmarks/models" / name / "config.json").read_text())
    (folder / name).mkdir(parents=True)
    (folder / name / "config.json").write_text(
        json.dumps(config | TINY | (FEW_EXPERTS if "num_experts" in config else {}) | changes)
    )
    return folder / name


@pytest.mark.parametrize("shape", ["row", "block", "qwen", "moe", "awq", "mixtral"])
def test_a_made_checkpoint_passes_the_shape_check_only_as_it_is(shape, tmp_path, monkeypatch, capsys):
    def run(module, *arguments):
        monkeypatch.setattr(sys, "argv", [module.__name__, *map(str, arguments)])
        return module.main()

    run(make_checkpoint, tiny_config(SHAPES[shape].config, tmp_path, vocab_size=512), tmp_path / "made")
    arguments = [tmp_path / "made", "--max-tokens", 256, "--paths", "prefill", "--device", DEVICE]
    arguments += ["--dtype", SHAPES[shape].dtype]
    assert run(accuracy_shape, *arguments) == 0
    assert ("even shares" in capsys.readouterr().out) == (shape in ("moe", "mixtral"))
    assert run(accuracy_shape, *arguments, """--flags=--hf-overrides '{"rope_theta": 1000}'""") == 1


def test_a_second_call_measures_only_what_is_missing(tmp_path):
    tiny_config("qwen3-0.6b", tmp_path, vocab_size=30000)

    def jobs_after(runs):
        command = [sys.executable, ROOT / "benchmarks/reproduce.py", tmp_path, "--quire", program("quire")]
        command += ["--configs", tmp_path, "--work", tmp_path / "work", "--only", "qwen/single", "--runs", str(runs)]
        subprocess.run(command, check=True, timeout=300)
        records = [json.loads(line) for line in (tmp_path / "results.jsonl").read_text().splitlines()]
        assert all(record["host"] and record["card"] for record in records)
        return [(record["job"], record.get("warm")) for record in records]

    first = [("launch", False), ("single", None)]
    assert jobs_after(1) == first
    assert jobs_after(1) == first
    assert jobs_after(2) == [*first, ("launch", True), ("single", None)]
    assert "| `single` | 1 | 128 / 256 |" in (tmp_path / "report.md").read_text()


def test_memory_counts_the_heap_and_not_the_mapped_weights(tmp_path):
    (tmp_path / "w.safetensors").write_bytes(b"1" * 100_000_000)
    script = "import mmap; f = open('w.safetensors', 'r+b'); m = mmap.mmap(f.fileno(), 0); b = m[:]; print(); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-uc", script], cwd=tmp_path, process_group=0, **pipes) as process:
        process.stdout.readline()
        assert 0.1 <= memory_gb(process.pid) < 0.15
        process.communicate(b"\n")


def runs(engine, job, *rates, **changes):
    record = {"shape": "fp8", "job": job, "engine": engine, "build": "b", "host": "one", "card": "NVIDIA H200"}
    record |= {"time": "1", "tpot_ms": 5, "gap_p99_ms": 10, "ttft_p99_ms": 100, "host_memory_gb": 0.5}
    return [record | {"output_tokens_per_s": rate, "ttft_ms": rate} | changes for rate in rates]


@pytest.mark.parametrize(
    ("job", "ours", "theirs", "changes", "cells"),
    [
        ("single", [100, 420, 900], [300], {}, "420 | 300 | 1.40 | 1.4 | 77% | 1.00 | 1.00 | 3 / 1 | met"),
        ("single", [400], [300], {}, "1.33 | 1.4 | 73% | 1.00 | 1.00 | 1 / 1 | **missed**: speed"),
        ("single", [500], [400], {}, "1.25 | 1.4 | 92% | 1.00 | 1.00 | 1 / 1 | met"),
        ("single", [500], [400], {"card": "NVIDIA H100"}, "1.25 | 1.4 | 1.00 | 1.00 | 1 / 1 | **missed**: speed"),
        ("single", [500], [300], {"gap_p99_ms": 12}, "1.20 | 1.00 | 1 / 1 | **missed**: p99 gap"),
        ("single", [500], [300], {"host": "two"}, "500 | 300 | 1.4 | 92% | 1 / 1 | not compared: different hosts"),
        ("first-token", [30], [39], {}, "30.0 ms | 39.0 ms | 1.30 | 1.2 | 80% | 1.00 | 1.00 | 1 / 1 | met"),
    ],
)
def test_verdicts(job, ours, theirs, changes, cells, tmp_path):
    assert f"| {cells} |\n" in write_report(
        runs("Quire", job, *ours, **changes) + runs("vLLM", job, *theirs), tmp_path, False
    )


def test_a_shape_has_its_own_share_of_the_floor_and_limit_on_its_launch(tmp_path):
    records = runs("Quire", "single", 290, shape="mixtral") + runs("vLLM", "single", 280, shape="mixtral")
    report = write_report(records + runs("Quire", "launch", 0, shape="mixtral", start_s=16), tmp_path, False)
    assert "| 1.04 | 1.3 | 86% | 1.00 | 1.00 | 1 / 1 | met |" in report
    assert "| 16.00 s | 15 s | **missed** |" in report


def test_the_report_takes_the_newest_build_and_marks_other_hosts(tmp_path):
    records = runs("Quire", "chat", 100) + runs("Quire", "chat", 200, build="c", time="2")
    records += runs("Quire", "chat-schema", 180, build="c") + runs("Quire", "chat", 150, shape="invariant", build="d")
    records += runs("vLLM", "chat", 100, host="two") + runs("Quire", "sweep-4", 50)
    report = write_report(records, tmp_path, False)
    assert "| Cost of `chat-schema` against `chat` | 10.0% |  | under 5% | **missed** |" in report
    assert "| Cost of `--batch-invariant` on `chat` | not compared: different builds |" in report
    assert "There is no plot" in report and not (tmp_path / "sweep.svg").exists()
    assert "| 200 | 100 | 2.00 | 1.25 | 2% | 1.00 | 1.00 | 1 / 1 | met (different hosts) |" in write_report(
        records, tmp_path, True
    )
    assert "NVIDIA H200, different hosts" in (tmp_path / "sweep.svg").read_text()
