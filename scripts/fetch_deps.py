#!/usr/bin/env python3
"""Put the pinned C++ libraries into a folder, without root. What is there at its pin is left alone.

Headers and archives come from conda-forge. GoogleTest comes inside xgrammar's source distribution.
"""

import argparse
import asyncio
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from rattler import Gateway, Platform, PrefixRecord, RepoDataRecord, install

CONDA_PINS = {
    "fmt": "12.1.0",
    "libboost-headers": "1.91.0",
    "libhwy": "1.4.0",
    "nlohmann_json": "3.12.0",
    "openssl": "3.0.20",
    "pcre2": "10.47",
    "pcre2-static": "10.47",
    "spdlog": "1.17.0",
    "xxhash": "0.8.3",
    "yaml-cpp": "0.8.0",
    "yaml-cpp-static": "0.8.0",
}
XGRAMMAR_PIN = "xgrammar==0.2.9 --hash=sha256:87b466bca2475e29bb0323abc62c6c33cbcbcff47e5fb800a3e2099ac9620b90"


async def fetch_conda(prefix: Path) -> None:
    specs = [f"{name}=={version}" for name, version in CONDA_PINS.items()]
    found = await Gateway().query(["conda-forge"], [Platform.current(), "noarch"], specs, recursive=False)
    newest: dict[str, RepoDataRecord] = {}
    for record in sorted((r for source in found for r in source), key=lambda r: (r.build_number, r.file_name)):
        newest[record.name.normalized] = record
    if missing := CONDA_PINS.keys() - newest.keys():
        sys.exit(f"conda-forge has no build for {Platform.current()} of: {', '.join(sorted(missing))}")
    # A newer build of the same version would replace headers for nothing, and all that includes them would recompile.
    for present in map(PrefixRecord.from_path, prefix.glob("conda-meta/*.json")):
        if CONDA_PINS.get(present.name.normalized) == str(present.version):
            newest[present.name.normalized] = present
    await install(list(newest.values()), prefix, show_progress=False)


def fetch_xgrammar(target: Path) -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "pin.txt").write_text(XGRAMMAR_PIN)
        options = ["--quiet", "--no-deps", "--no-binary", "xgrammar", "--require-hashes", "-r", "pin.txt"]
        subprocess.run([sys.executable, "-m", "pip", "download", *options], cwd=folder, check=True)
        with tarfile.open(next(folder.glob("*.tar.gz"))) as archive:
            archive.extractall(folder / "source")  # the hash has vouched for its paths
        shutil.rmtree(target, ignore_errors=True)
        shutil.move(next((folder / "source").iterdir()), target)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder.resolve()
    stamp, pins = folder / "pins.txt", f"{CONDA_PINS}\n{XGRAMMAR_PIN}\n"
    fetched = stamp.read_text() if stamp.exists() else ""
    if fetched == pins:
        return
    asyncio.run(fetch_conda(folder / "conda"))
    if XGRAMMAR_PIN not in fetched.splitlines():
        fetch_xgrammar(folder / "xgrammar")
    stamp.write_text(pins)


if __name__ == "__main__":
    main()
