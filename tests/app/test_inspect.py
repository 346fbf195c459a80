import json
import re
import shutil
import socket
import struct
import subprocess
import sys

import pytest
from checkpoint.mock_hub import REPO, Hub
from support.build import ROOT
from support.server import Server

CPU = ["--device", "cpu"]
LISTEN = ["--host", "127.0.0.1", "--port", "0"]
LLAMA_8B = ROOT / "benchmarks/models/llama-3.1-8b-instruct-fp8"
TERABYTES = {"hidden_size": 2**19, "intermediate_size": 2**20, "head_dim": 64}
WINDOW = ["--hf-overrides", '{"architectures":["MistralForCausalLM"],"model_type":"mistral","sliding_window":40}']


def steady(text):
    """Without the figures that belong to the moment: free memory, and the scratch that the kernels have grown."""
    return re.sub(r"[\d.]+ \w+ (is )?free|runtime [\d.]+ \w+", "", text)


def copy(model, folder, *without):
    return shutil.copytree(model, folder / "model", ignore=shutil.ignore_patterns(*without))


@pytest.mark.parametrize(
    "flags",
    [
        [],
        ["-q", "fp8", "--kv-cache-dtype", "fp8", "-cc.pass_config.fuse_act_quant=false", "--max-num-seqs", 7],
        ["--kv-cache-dtype", "fp8_e5m2", "--block-size", 16, "--num-gpu-blocks-override", 5, "--max-model-len", "auto"],
        ["--dtype", "float32", "--kv-cache-memory-bytes", "1M", "--load-format", "dummy", *WINDOW],
    ],
)
def test_the_report_is_what_serve_logs(quire, app_model, flags):
    report = steady(quire.output("inspect", app_model, *CPU, *flags))
    with Server(quire.path, "serve", app_model, *CPU, *flags, env=quire.environment) as server:
        logged = re.findall(r"^\S+ \S+ info +(.*)", steady(server.log()), re.MULTILINE)
        metrics = server.request("/metrics")[1].decode()
    timed = ("Quire ", "Opened ", "Serving ")
    facts = [line for line in report.splitlines() if not line.startswith("Note: ")]
    assert facts == [line for line in logged if not line.startswith(timed)]
    for topic in ("kernel tier cpu", "self_attn [0-1]", "down_proj [0-1]", "Memory budget", "longest context"):
        assert topic in report
    blocks, size = re.search(r"in (\d+) blocks of (\d+)", report).groups()
    assert re.search(f'block_size="{size}".*num_gpu_blocks="{blocks}"', metrics)


def test_flags_reach_the_layers(quire, app_model):
    def report(*flags):
        return quire.output("inspect", app_model, *CPU, "-q", "fp8", "--kv-cache-dtype", "fp8_e5m2", *flags)

    assert re.search(r"self_attn \[0-1\]: .*fp8_e5m2 cache.*bfloat16 queries", report("--query-dtype", "model"))
    assert "fp8_e4m3 queries" in report("--query-dtype", "fp8")
    unfused = report("-cc.pass_config.enable_fusion=false")
    assert "fuse_attn_quant true, fuse_norm_quant false, fuse_act_quant false" in unfused


def test_the_cache_figures(quire, app_model):
    # A token has a key and a value of 64 in each of two layers.
    for cache, size in (("auto", 2), ("fp8", 1), ("fp8_e5m2", 1)):
        flags = ["--kv-cache-dtype", cache, "--kv-cache-memory-bytes", "40K", "--block-size", 16, "--max-model-len", 32]
        report = quire.output("inspect", app_model, *CPU, *flags)
        assert f"longest context that fits is {40 * 1024 // (2 * 64 * 2 * size)} tokens; the model allows 256" in report


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--block-size", 48], "not 48"),
        (["--kv-cache-dtype", "float16"], "float16"),
        (["--num-gpu-blocks-override", 1, "--block-size", 32], "the longest context that fits is 32 tokens"),
        (["--kv-cache-memory-bytes", "100T"], "does not fit"),
        (["--max-model-len", 257], "max_position_embeddings"),
        (["-q", "quark"], "not quantized"),
        (["--hf-overrides.intermediate_size", 128], "has the shape"),
        (["--hf-overrides.num_hidden_layers", 1], "has no use for"),
        (["--load-format", "dummy", "--hf-overrides", json.dumps(TERABYTES)], "weights do not fit"),
        ([*WINDOW, "--disable-sliding-window", "--max-model-len", 41], "window of 40"),
        (["--chat-template", "{% if %}"], "template"),
        (["--ssl-certfile", "absent.pem"], "absent.pem"),
    ],
)
def test_a_refusal_is_that_of_serve(quire, app_model, flags, cause):
    ours, theirs = (quire.refusal(command, app_model, *CPU, *LISTEN, *flags) for command in ("inspect", "serve"))
    assert cause in ours
    moment = r"but [\d.]+ \w+ of|at most .* tokens"
    assert steady(re.sub(moment, "", ours)) == steady(re.sub(moment, "", theirs))


def test_damaged_files_are_refused_as_by_serve(quire, app_model, tmp_path):
    pickled = copy(app_model, tmp_path / "pickled", "*.safetensors")
    (pickled / "pytorch_model.bin").touch()
    cut = copy(app_model, tmp_path / "cut")
    (cut / "model.safetensors").write_bytes((app_model / "model.safetensors").read_bytes()[:-20])
    for folder in (pickled, cut, copy(app_model, tmp_path / "mute", "tokenizer.json"), tmp_path):
        assert quire.refusal("inspect", folder, *CPU) == quire.refusal("serve", folder, *CPU, *LISTEN)


def test_a_window_limits_the_context_only_if_it_is_disabled(quire, app_model):
    assert "contexts of 256 tokens" in quire.output("inspect", app_model, *CPU, *WINDOW)
    assert "contexts of 40 tokens" in quire.output("inspect", app_model, *CPU, *WINDOW, "--disable-sliding-window")
    assert "contexts of 256 tokens" in quire.output("inspect", app_model, *CPU, "--disable-sliding-window")


def test_config_json_is_enough(quire, app_model, tmp_path):
    bare = quire.output("inspect", copy(app_model, tmp_path, "*.safetensors", "tokenizer.json"), *CPU)
    assert steady(bare).startswith(steady(quire.output("inspect", app_model, *CPU)))
    assert "no weight files" in bare and "no tokenizer.json" in bare

    report = quire.output("inspect", LLAMA_8B, *CPU, "--max-model-len", "1k", "--hf-overrides.num_hidden_layers", 1)
    # Two tables of 128,256 by 4,096 in 16 bits, and a layer's 218 million weights in FP8.
    assert "weights 2.16 GiB" in report and "FP8 inputs with a static scale" in report


def test_it_needs_no_port_and_no_log_level(quire, app_model):
    with socket.create_server(("127.0.0.1", 0)) as holder:
        flags = ["--host", "127.0.0.1", "--port", holder.getsockname()[1], "--log-level", "error"]
        assert "Memory budget" in quire.output("inspect", app_model, *CPU, *flags)


def test_no_weight_is_downloaded(quire, app_model, tmp_path):
    with Hub({path.name: path.read_bytes() for path in app_model.iterdir()}) as hub:
        variables = {"HF_HUB_OFFLINE": "0", "HF_ENDPOINT": hub.front.url, "HF_HOME": str(tmp_path), "HF_TOKEN": ""}
        assert "no weight files" in quire.output("inspect", REPO, *CPU, "--download-dir", tmp_path, **variables)
        assert not any("safetensors" in request.path for request in hub.front.requests)


@pytest.mark.parametrize("flags", [[], ["-q", "fp8"]])
def test_no_weight_is_read(quire, app_model, tmp_path, flags):
    """The files are mapped, so each page that is read counts as resident. These are 1 GiB of holes."""
    model = copy(app_model, tmp_path, "*.safetensors")
    stored = (app_model / "model.safetensors").read_bytes()
    header = json.loads(stored[8 : 8 + struct.unpack("<Q", stored[:8])[0]])
    grown = {"intermediate_size": 2**18, "vocab_size": 2**18, "tie_word_embeddings": True}
    end = 0
    for tensor in header.values():
        tensor["shape"] = shape = [2**18 if size in (256, 272) else size for size in tensor["shape"]]
        tensor["data_offsets"] = [end, end := end + 4 * shape[0] * (shape[1:] or [1])[0]]
    text = json.dumps(header).encode()
    with (model / "model.safetensors").open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        file.truncate(file.tell() + end)
    assert end > 2**30

    def peak_mib(*words):
        # A child starts with its parent's peak, and so needs a smaller parent than pytest.
        script = "import resource as r, subprocess as s, sys; s.run(sys.argv[1:], check=True, stdout=s.DEVNULL); "
        script += "print(r.getrusage(r.RUSAGE_CHILDREN).ru_maxrss)"
        command = [sys.executable, "-c", script, quire.path, "inspect", *words, *CPU, *flags]
        command += ["--max-num-seqs", "1", "--max-num-batched-tokens", "16"]
        return int(subprocess.check_output(command, env=quire.environment)) / 1024

    assert peak_mib(model, "--hf-overrides", json.dumps(grown)) < peak_mib(app_model) + 64


def outcomes(quire, model, folder, settings, *flags):
    """What `settings` lead to as flags, from YAML and from the environment, less the name of the place at fault."""
    file = folder / "flags.yaml"
    file.write_text("".join(f"{name}: {value}\n" for name, value in settings.items()))
    variables = {"QUIRE_" + name.upper().replace("-", "_"): str(value) for name, value in settings.items()}
    hidden = {"CUDA_VISIBLE_DEVICES": ""}
    results = [
        quire.run("inspect", model, *flags, *(f"--{name}={value}" for name, value in settings.items()), **hidden),
        quire.run("inspect", model, *flags, "--config", file, **hidden),
        quire.run("inspect", model, *flags, **variables, **hidden),
    ]
    place = rf"{re.escape(str(file))}, line \d+: |QUIRE_\w+: "
    return [(result.returncode, steady(result.stdout + re.sub(place, "", result.stderr))) for result in results]


@pytest.mark.parametrize(
    ("settings", "flags", "status", "text"),
    [
        *(({"kernel-tier": "cpu", "block-size": size}, [], 0, f"blocks of {size},") for size in (16, 32, 64, 128)),
        ({"kernel-tier": "auto", "block-size": "None"}, [], 0, "kernel tier cpu"),
        ({"block-size": 8}, [], 1, "not 8"),
        ({"block-size": 256}, [], 1, "not 256"),
        ({"block-size": "16.0"}, [], 2, "'16.0' is not a whole number"),
        ({"kernel-tier": "sm90"}, [], 1, "kernel tier sm90 needs a GPU"),
        ({"kernel-tier": "sm80"}, CPU, 2, "contradicts --device cpu"),
        ({"kernel-tier": "cpu"}, ["--device", "cuda"], 2, "contradicts --device cuda"),
        ({"kernel-tier": "sm75"}, [], 2, "the choices are auto, cpu, sm80, sm90"),
    ],
)
def test_one_resolver(quire, app_model, tmp_path, settings, flags, status, text):
    as_flags, from_file, from_environment = outcomes(quire, app_model, tmp_path, settings, *flags)
    assert as_flags == from_file == from_environment
    assert as_flags[0] == status and text in as_flags[1]
