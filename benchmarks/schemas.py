"""Asks a server for JSON under 200 varied schemas, and counts what it accepts, finishes and gets right.

prepare FILE    writes the schemas, and whether xgrammar's Python package compiles each (needs xgrammar)
generate FILE   adds a server's replies (needs only the standard library)
check FILE      validates the replies and prints the counts (needs jsonschema)
all FILE        the three in turn
"""

import argparse
import contextlib
import json
import re
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal
from pathlib import Path
from typing import Any

from schema_set import Schema, schemas

# name, schema, compiles; then status and error, or status, finished and text.
Case = dict[str, Any]

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MIN_FINISHED = 0.9


def prepare(named: dict[str, Schema]) -> list[Case]:
    import xgrammar

    compiler = xgrammar.GrammarCompiler(xgrammar.TokenizerInfo([]), max_threads=1)

    def compiles(schema: Schema) -> bool:
        try:
            compiler.compile_json_schema(json.dumps(schema))
        except (RuntimeError, ValueError):
            return False
        return True

    return [{"name": name, "schema": schema, "compiles": compiles(schema)} for name, schema in named.items()]


@contextlib.contextmanager
def serve(program: Path, model: str, flags: list[str]) -> Iterator[str]:
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder) / "log"
        with log.open("w") as stream:
            command = [str(program), "serve", model, "--host", "127.0.0.1", "--port", "0", *flags]
            process = subprocess.Popen(command, stderr=stream)
        try:
            while not (found := re.search(r"Serving on (http://\S+)\n", log.read_text(errors="replace"))):
                if process.poll() is not None:
                    sys.exit(f"the server ended:\n{log.read_text(errors='replace')}")
                time.sleep(0.05)
            yield found[1]
        finally:
            process.terminate()
            process.wait()


def request_for(case: Case, model: str, max_tokens: int) -> dict[str, Any]:
    question = f"Give a short example of JSON that fits this schema:\n{json.dumps(case['schema'], ensure_ascii=False)}"
    return {
        "model": model,
        "messages": [{"role": "user", "content": question}],
        "response_format": {"type": "json_schema", "json_schema": {"name": "example", "schema": case["schema"]}},
        "max_tokens": max_tokens,
        "temperature": 0.7,
        "seed": 0,
    }


def generate(cases: list[Case], url: str, max_tokens: int, concurrency: int) -> list[Case]:
    with urllib.request.urlopen(f"{url}/v1/models") as reply:
        model = json.load(reply)["data"][0]["id"]

    def ask(case: Case) -> Case:
        case = {key: case[key] for key in ("name", "schema", "compiles")}
        body = json.dumps(request_for(case, model, max_tokens)).encode()
        request = urllib.request.Request(f"{url}/v1/chat/completions", body, {"Content-Type": "application/json"})
        try:
            with urllib.request.urlopen(request, timeout=3600) as reply:
                choice = json.load(reply)["choices"][0]
        except urllib.error.HTTPError as error:
            return case | {"status": error.code, "error": error.read().decode()}
        return case | {
            "status": 200,
            "finished": choice["finish_reason"] == "stop",
            "text": choice["message"]["content"],
        }

    with ThreadPoolExecutor(concurrency) as pool:
        return list(pool.map(ask, cases))


def fault(schema: Schema, text: str) -> str | None:
    """Why the text fails the schema. Numbers are read as decimals: in binary, 0.07 is no multiple of 0.01."""
    from jsonschema import Draft202012Validator

    def no_constant(name: str) -> None:
        raise ValueError(f"{name} is not JSON")

    try:
        value = json.loads(text, parse_float=Decimal, parse_constant=no_constant)
        json.dumps(value, ensure_ascii=False, default=str).encode()  # refuses half a surrogate pair
    except ValueError as error:
        return str(error)
    exact = json.loads(json.dumps(schema), parse_float=Decimal)
    validator = Draft202012Validator(exact, format_checker=Draft202012Validator.FORMAT_CHECKER)
    return next((error.message for error in validator.iter_errors(value)), None)


def check(cases: list[Case]) -> bool:
    """Prints the counts and each exception to them. Any exception is a failure, as are too few finished replies."""
    accepted = [case for case in cases if case["status"] == 200]
    finished = [case for case in accepted if case["finished"]]
    invalid = {case["name"]: found for case in finished if (found := fault(case["schema"], case["text"]))}
    refused = {case["name"]: case["error"] for case in cases if case["compiles"] and case["status"] == 400}
    wrong = {
        case["name"]: case["status"]
        for case in cases
        if case["status"] != 400 and not (case["compiles"] and case["status"] == 200)
    }
    compiled = sum(case["compiles"] for case in cases)
    print(f"{len(cases)} schemas; xgrammar compiles {compiled}")
    print(f"accepted {len(accepted)}, refused with a 400 {sum(case['status'] == 400 for case in cases)}")
    print(
        f"finished {len(finished)} ({len(finished) / max(len(accepted), 1):.1%}), valid {len(finished) - len(invalid)}"
    )
    for title, misses in (
        ("refused, though xgrammar compiles it", refused),
        ("wrong status", wrong),
        ("invalid", invalid),
    ):
        for name, detail in misses.items():
            print(f"{title}: {name}: {detail}")
    return not refused and not wrong and not invalid and len(finished) >= MIN_FINISHED * len(accepted) > 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("step", choices=["prepare", "generate", "check", "all"])
    parser.add_argument("file", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--url", help="a running server; by default one is started, and gets any unknown flags")
    parser.add_argument("--quire", type=Path, default=Path(__file__).parents[1] / "build" / "quire")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--max-tokens", type=int, default=1024)
    parser.add_argument("--concurrency", type=int, default=32)
    args, flags = parser.parse_known_args()

    if args.step in ("prepare", "all"):
        args.file.write_text(json.dumps(prepare(schemas(args.seed))))
    if args.step in ("generate", "all"):
        with contextlib.nullcontext(args.url) if args.url else serve(args.quire, args.model, flags) as url:
            cases = generate(json.loads(args.file.read_text()), url, args.max_tokens, args.concurrency)
        args.file.write_text(json.dumps(cases))
    if args.step in ("check", "all"):
        sys.exit(0 if check(json.loads(args.file.read_text())) else 1)


if __name__ == "__main__":
    main()
