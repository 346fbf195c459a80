"""`--profile` on the CPU, where the clock stands in for CUPTI."""

import json

import pytest
from support.server import Server

FLAGS = ["--device", "cpu", "--dtype", "float32", "--served-model-name", "tiny"]
PROMPT, OUTPUT = 100, 21


def serve_one(quire, model, *flags):
    with Server(quire.path, "serve", model, *FLAGS, *flags) as server:
        request = {"prompt": list(range(PROMPT)), "max_tokens": OUTPUT, "extra_body": {"ignore_eos": True}}
        return server.client.completions.create(model="tiny", temperature=0, **request).choices[0].text


def read_tables(path):
    """{title: {row: {column: number}}}"""
    tables = {}
    for block in path.read_text().split("\n\n")[1:]:
        heading, *rows = ((line[:40].strip(), line[40:].split()) for line in block.splitlines())
        tables[heading[0]] = {
            name: {column: float(cell.strip("%-") or 0) for column, cell in zip(heading[1], cells, strict=True)}
            for name, cells in rows
        }
    return tables


def test_report_and_trace(quire, app_model, tmp_path):
    path = tmp_path / "steps.txt"
    # A byte or a flop takes a microsecond, so each floor is the larger count.
    text = serve_one(quire, app_model, "--profile", path, "--profile-rates", "1m,1m,1m")
    assert text == serve_one(quire, app_model)
    assert "Warning" not in path.read_text()

    tables = read_tables(path)
    decode, mixed = "decode, 1 seqs", "mixed, 1 seqs, 65-128 tokens"
    assert {name: kind["steps"] for name, kind in tables["kind"].items()} == {decode: OUTPUT - 1, mixed: 1}
    for name, kind in tables["kind"].items():
        assert kind["time"] > kind["gap"] > 0
        assert sum(op["sum"] for op in tables[name].values()) == pytest.approx(kind["time"], abs=1)
    counts = {name: op["count"] for name, op in tables[decode].items() if "linear" in name or name == "attend"}
    assert counts == {
        "linear 256x128": 2,
        "attend": 2,
        "linear 128x128": 2,
        "gated_linear 512x128": 2,
        "linear 128x256": 2,
        "linear 272x128": 1,
    }

    assert tables[decode]["linear 128x256"]["floor"] == 4 * (128 * 256 + 128 + 256)
    # The mean of two layers, of which the last runs only the token that samples.
    assert tables[mixed]["linear 128x256"]["floor"] == (2 * PROMPT * 128 * 256 + 4 * (128 * 256 + 128 + 256)) / 2
    assert tables[decode]["attend"]["floor"] == 4 * 128 * (PROMPT + OUTPUT / 2 + 2)
    assert tables[mixed]["attend"]["floor"] == 4 * 128 * sum(range(PROMPT + 1))

    events = json.loads((tmp_path / "steps.txt.json").read_text())["traceEvents"]
    processes = {event["args"]["name"]: event["pid"] for event in events if event["name"] == "process_name"}
    steps = {name: [e for e in events if (e["pid"], e["name"]) == (pid, "step")] for name, pid in processes.items()}
    assert len(steps[decode]) == 3
    assert [step["dur"] for step in steps[mixed]] == pytest.approx([tables["kind"][mixed]["time"]], abs=0.01)


def test_refusals(quire, app_model, tmp_path):
    path = tmp_path / "absent" / "steps.txt"
    words = ["serve", app_model, "--host", "127.0.0.1", "--port", "0", "--profile", path]
    assert f"cannot write the profile to {path}" in quire.refusal(*words)
    assert "three rates" in quire.refusal("serve", app_model, "--profile-rates", "3t", status=2)
    assert "--profile instead" in quire.refusal("serve", app_model, "--profiler-config.profiler", "cuda", status=2)
