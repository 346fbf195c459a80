"""`quire bench`, against servers that the tests start. NumPy and `random` stand for vLLM, which draws with them."""

import json
import random
import socket
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
from support.server import Server

TEMPLATE = "{% for message in messages %}{{ message.role }}={{ message.content }};{% endfor %}"
MODEL_FLAGS = ["--device", "cpu", "--dtype", "float32"]
KEYS = """date endpoint_type backend label model_id tokenizer_id num_prompts request_rate burstiness max_concurrency
duration completed failed total_input_tokens total_output_tokens request_throughput request_goodput output_throughput
total_token_throughput latencies queue_times max_output_tokens_per_s max_concurrent_requests rtfx""".split()  # noqa: SIM905


@pytest.fixture(scope="module")
def server(quire, app_model):
    with Server(
        quire.path, "serve", app_model, *MODEL_FLAGS, "--served-model-name", "tiny", "--chat-template", TEMPLATE
    ) as running:
        yield running


class Script(BaseHTTPRequestHandler):
    """Streams the server's `events`, of which a number is a pause. It has no other route."""

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if not self.path.endswith("completions"):
            return self.send_error(404)
        self.server.bodies.append(body)
        self.server.headers = self.headers
        self.send_response(200)
        self.end_headers()
        for event in self.server.events:
            if isinstance(event, float):
                time.sleep(event)
            else:
                self.wfile.write(f"data: {event if isinstance(event, str) else json.dumps(event)}\n\n".encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def scripted():
    with ThreadingHTTPServer(("127.0.0.1", 0), Script) as running:
        running.port, running.bodies = running.server_port, []
        running.events = [{"choices": [{"text": "a"}]}, "[DONE]"]
        threading.Thread(target=running.serve_forever, args=(0.01,)).start()
        yield running
        running.shutdown()


@pytest.fixture
def bench(quire, app_model, tmp_path):
    """Gives the saved results, with the printed report under "report"."""

    def run(server, *flags):
        model = [] if isinstance(server, Server) else ["--model", app_model]
        saving = ["--save-result", "--save-detailed", "--result-dir", tmp_path, "--result-filename", "r.json"]
        report = quire.output("bench", "serve", "--port", server.port, *model, *saving, *flags)
        return json.loads((tmp_path / "r.json").read_text()) | {"report": report}

    return run


@pytest.mark.parametrize(("backend", "seed", "added"), [("openai", 0, 1), ("openai-chat", 2**40 + 7, len("user=;"))])
def test_random_lengths_are_numpys(bench, server, backend, seed, added):
    flags = ["--random-input-len", 41, "--random-output-len", 8, "--random-range-ratio", 0.5, "--random-prefix-len", 5]
    result = bench(server, "--backend", backend, "--seed", seed, "--num-prompts", 9, "--num-warmups", 2, *flags)
    draws = np.random.default_rng(seed)
    assert result["input_lens"] == (draws.integers(20, 61, 9) + 5 + added).tolist()
    assert result["output_lens"] == draws.integers(4, 13, 9).tolist()
    assert (result["completed"], result["failed"], result["request_rate"]) == (9, 0, "inf")
    assert result["total_output_tokens"] == sum(result["output_lens"])
    assert f"Total input tokens:                      {sum(result['input_lens']):<10}\n" in result["report"]


def test_the_measures_follow_from_the_details(bench, server):
    flags = ["--percentile-metrics", "ttft,tpot,itl,e2el", "--metric-percentiles", "25,99.9", "--goodput", "e2el:1e6"]
    result = bench(server, "--num-prompts", 12, "--input-len", 20, "--output-len", 6, *flags)
    ttft, e2el = np.array(result["ttfts"]), np.array(result["latencies"])
    measures = {"ttft": ttft, "e2el": e2el, "tpot": (e2el - ttft) / 5, "itl": np.concatenate(result["itls"])}
    for name, seconds in measures.items():
        expected = [seconds.mean(), np.median(seconds), seconds.std(), *np.percentile(seconds, [25, 99.9])]
        found = [result[f"{kind}_{name}_ms"] / 1000 for kind in ("mean", "median", "std", "p25", "p99.9")]
        assert found == pytest.approx(expected)
    rates = [
        result[key] for key in ("request_throughput", "request_goodput", "output_throughput", "total_token_throughput")
    ]
    assert np.array(rates) * result["duration"] == pytest.approx([12, 12, 72, 312])


def test_the_usual_file_has_vllms_name_and_keys(quire, server, tmp_path):
    flags = ["--num-prompts", 2, "--input-len", 8, "--output-len", 2, "--request-rate", 100, "--max-concurrency", 1]
    quire.output("bench", "serve", "--base-url", server.url, *flags, "--save-result", "--result-dir", tmp_path / "new")
    (file,) = (tmp_path / "new").glob("openai-100.0qps-concurrency1-model*-20??????-??????.json")
    measures = [f"{kind}_{name}_ms" for name in ("ttft", "tpot", "itl") for kind in ("mean", "median", "std", "p99")]
    assert set(json.loads(file.read_text())) == {*KEYS, *measures}


def test_only_chunks_with_output_are_timed(bench, scripted):
    def delta(**fields):
        return {"choices": [{"delta": fields}]}

    scripted.events = [delta(role="assistant", content=""), 0.2, delta(content="abc"), delta(content=""), 0.1]
    scripted.events += [delta(content="de"), delta(), "[DONE]"]
    flags = ["--num-prompts", 2, "--max-concurrency", 1, "--goodput", "ttft:100", "--input-len", 9]
    result = bench(scripted, "--backend", "openai-chat", *flags)
    assert min(result["ttfts"]) >= 0.2 and min(result["latencies"]) >= 0.3
    assert [len(gaps) for gaps in result["itls"]] == [2, 2]
    assert result["output_lens"] == [5, 5]  # there was no usage, so the text is counted
    assert result["queue_times"][1] >= 0.3 and result["request_goodput"] == 0


def test_requests_keep_their_rate_and_fields(bench, scripted):
    flags = ["--temperature", 0, "--top-k", 5, "--extra-body", '{"top_k": 7}', "--header", "X-A = b", "--input-len", 9]
    result = bench(scripted, "--num-prompts", 4, "--request-rate", 5, "--burstiness", "inf", *flags)
    sent = np.array(result["start_times"]) - result["queue_times"]
    assert sent[-1] - sent[0] > 0.3 and result["duration"] >= 0.8
    expected = {"temperature": 0, "top_k": 7, "ignore_eos": True, "max_tokens": 128, "repetition_penalty": 1}
    assert expected.items() <= scripted.bodies[0].items() and scripted.headers["X-A"] == "b"


def test_sharegpt_is_shuffled_filtered_and_repeated_as_by_python(bench, scripted, tmp_path):
    talks = [(f"question {i}", "a" * (i + 3)) for i in range(20)] + [
        ("hi", "long"),
        ("q" * 1024, "long"),
        ("short", "a"),
    ]
    entries = [{"conversations": [{"value": text} for text in talk]} for talk in [*talks, ("alone",)]]
    (tmp_path / "talks.json").write_text(json.dumps(entries))
    flags = ["--dataset-name", "sharegpt", "--dataset-path", tmp_path / "talks.json", "--max-concurrency", 1]
    bench(scripted, *flags, "--num-prompts", 25, "--seed", 3)
    random.Random(3).shuffle(talks)
    usable, again = [(ask, len(reply) + 1) for ask, reply in talks if ask.startswith("question")], random.Random(3)
    expected = usable + [again.choice(usable) for _ in range(5)]
    assert [(body["prompt"], body["max_tokens"]) for body in scripted.bodies] == expected
    assert "ignore_eos" not in scripted.bodies[0]


def test_custom_prompts_get_the_chat_template(bench, scripted, app_model, tmp_path):
    (tmp_path / "tokenizer.json").symlink_to(app_model / "tokenizer.json")
    (tmp_path / "chat_template.jinja").write_text(TEMPLATE)
    (tmp_path / "p.jsonl").write_text('{"prompt": "one", "output_tokens": 3}\n\n')
    flags = [
        "--dataset-name",
        "custom",
        "--dataset-path",
        tmp_path / "p.jsonl",
        "--tokenizer",
        tmp_path,
        "--num-prompts",
        0,
    ]
    bench(scripted, *flags)
    bench(scripted, *flags, "--skip-chat-template", "--custom-output-len", -1)
    assert [(body["prompt"], body["max_tokens"]) for body in scripted.bodies] == [("user=one;", 256), ("one", 3)]


def test_prefixes_repeat(bench, scripted):
    lengths = {"prefix-len": 30, "suffix-len": 10, "num-prefixes": 2, "output-len": 5}
    flags = [f"--prefix-repetition-{name}={value}" for name, value in lengths.items()]
    bench(scripted, "--dataset-name", "prefix_repetition", "--num-prompts", 7, "--max-concurrency", 2, *flags)
    prompts = [body["prompt"].encode() for body in scripted.bodies]
    assert len(set(prompts)) == 6 and len({prompt[:28] for prompt in prompts}) == 2
    assert {len(prompt) for prompt in prompts} == {40}


def test_failures_are_counted_and_named(quire, bench, server, scripted, app_model):
    result = bench(server, "--num-prompts", 8, "--input-len", 250, "--output-len", 2, "--random-range-ratio", 0.5)
    assert 0 < result["failed"] == sum("answered 400" in error for error in result["errors"]) < 8
    assert result["total_output_tokens"] == sum(result["output_lens"])

    scripted.events = [{"choices": [{"text": "a"}]}, {"error": {"message": "broke"}}]
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        for port, cause in ((scripted.port, "the server gave up: broke"), (deaf.getsockname()[1], "cannot connect")):
            run = quire.run("bench", "serve", "--port", port, "--model", app_model, "--num-prompts", 1)
            assert run.returncode == 1 and f"every request failed, the first because {cause}" in run.stderr


@pytest.mark.parametrize(
    ("flags", "status", "message"),
    [
        ("--dataset-name hf", 2, "needs Python's datasets library"),
        ("--dataset-name burstgpt", 2, "the choices are random, sharegpt, custom, prefix_repetition"),
        ("--backend tgi", 2, "the choices are openai"),
        ("--backend openai-chat --endpoint /v1/completions", 2, "does not suit --backend openai-chat"),
        ("--request-rate 0", 2, "--request-rate: '0' is not a number from"),
        ("--random-range-ratio 1", 2, "it must be under 1"),
        ("--goodput itl:5", 2, "the choices are ttft, tpot, e2el"),
        ("--use-beam-search", 2, "Quire has no beam search"),
        ("--dataset-name sharegpt", 1, "needs --dataset-path"),
        ("--dataset-path x", 1, "needs --dataset-name sharegpt or custom"),
        ("--dataset-name custom --dataset-path /dev/null", 1, "holds no usable prompt"),
        ("--dataset-name prefix_repetition --num-prompts 3", 1, "fewer than the 10 prefixes"),
        ("--random-input-len 1", 1, "allows an empty prompt"),
        ("--save-result --result-filename /dev/null/x", 1, "/dev/null/x"),
    ],
)
def test_refusals(quire, server, flags, status, message):
    assert message in quire.refusal("bench", "serve", "--port", server.port, *flags.split(), status=status)


def test_latency(quire, app_model, tmp_path):
    flags = [
        "--model",
        app_model,
        *MODEL_FLAGS,
        "--num-iters",
        3,
        "--num-iters-warmup",
        1,
        "--output-json",
        tmp_path / "r",
    ]
    report = quire.output("bench", "latency", *flags, "--output-len", 4)
    result = json.loads((tmp_path / "r").read_text())
    assert len(result["latencies"]) == 3 and result["avg_latency"] == pytest.approx(np.mean(result["latencies"]))
    assert result["percentiles"] == pytest.approx(
        {str(p): np.percentile(result["latencies"], p) for p in (10, 25, 50, 75, 90, 99)}
    )
    assert report.startswith(f"Avg latency: {result['avg_latency']} seconds\n10% percentile latency: ")
    assert "made 1792 of 2000 tokens: --max-model-len" in quire.refusal("bench", "latency", *flags, "--output-len", 250)
    assert json.loads((tmp_path / "r").read_text()) == result


def test_throughput(quire, app_model, tmp_path):
    flags = ["--num-prompts", 5, "--input-len", 20, "--output-len", 7, "--n", 2, "--output-json", tmp_path / "r"]
    report = quire.output("bench", "throughput", app_model, *MODEL_FLAGS, *flags, "--num-warmups", 1)
    assert report.endswith("Total num prompt tokens:  100\nTotal num output tokens:  70\n")
    result = json.loads((tmp_path / "r").read_text())
    seconds = result.pop("elapsed_time")
    rates = {"requests_per_second": 5 / seconds, "tokens_per_second": 170 / seconds}
    assert result == {"model_id": str(app_model), "num_requests": 5, "total_num_tokens": 170} | rates
