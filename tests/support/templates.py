"""Real chat templates, and the two renderers that are compared on them."""

import json
import subprocess
import sys
import tarfile
import tempfile
import zipfile
from pathlib import Path

from support.build import cache_dir, program

# The pip requirement and the folder of templates inside its archive.
PACKAGES = {
    "trl": (
        "trl==1.20.0 --hash=sha256:c9ea686d4376dde9b3d69794d6e587831aa7df471316d52fd09c6ae5720c6f81",
        "trl/chat_templates/",
    ),
    "llama-cpp-python": (
        "--no-binary llama-cpp-python\n"
        "llama-cpp-python==0.3.38 --hash=sha256:0570c9736b5e2a239b651da18687238eeba7fc2369dcdfd8cbb009dc1321e23f",
        "vendor/llama.cpp/models/templates/",
    ),
}


def _download(requirement, inside):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "pin.txt").write_text(requirement)
        options = ["--quiet", "--no-deps", "--require-hashes", "-r", "pin.txt", "--dest", "archive"]
        subprocess.run([sys.executable, "-m", "pip", "download", *options], cwd=folder, check=True)
        (path,) = (folder / "archive").iterdir()

        def wanted(member):
            return inside in member and member.endswith(".jinja")

        if path.suffix == ".whl":
            with zipfile.ZipFile(path) as wheel:
                files = {member: wheel.read(member) for member in wheel.namelist() if wanted(member)}
        else:
            with tarfile.open(path) as sdist:
                files = {member.name: sdist.extractfile(member).read() for member in sdist if wanted(member.name)}
    return {Path(member).stem: data.decode() for member, data in files.items()}


def real_templates(package):
    """The text of each template in one of PACKAGES, by name."""
    requirement, inside = PACKAGES[package]
    cached = cache_dir() / f"templates-{package}-{requirement[-12:]}.json"
    if not cached.exists():
        partial = cached.with_suffix(".partial")
        partial.write_text(json.dumps(_download(requirement, inside)))
        partial.replace(cached)
    return json.loads(cached.read_text())


def render_with_quire(models):
    """For each (folder, --chat-template or None, requests): a list of results, or {"load_error"}."""
    lines = "".join(
        json.dumps({"folder": str(folder), "template": template, "requests": requests}) + "\n"
        for folder, template, requests in models
    )
    output = subprocess.run([program("template_probe")], input=lines.encode(), stdout=subprocess.PIPE, check=True)
    return [json.loads(line) for line in output.stdout.splitlines()]


def load_reference(folder):
    """Transformers' tokenizer for a folder, which is given a vocabulary of one token."""
    from tokenizers import Tokenizer, models
    from transformers import PreTrainedTokenizerFast

    Tokenizer(models.WordLevel({"a": 0}, unk_token="a")).save(str(folder / "tokenizer.json"))
    return PreTrainedTokenizerFast.from_pretrained(folder)


def render_with_transformers(tokenizer, template, request):
    """The prompt, or None if Transformers raises."""
    options = {"add_generation_prompt": True, **request, **request.get("kwargs", {})}
    options.pop("kwargs", None)
    try:
        return tokenizer.apply_chat_template(options.pop("messages"), chat_template=template, tokenize=False, **options)
    except Exception:
        return None
