#!/usr/bin/env python3
"""Makes a text file of Jane Austen's Persuasion from Debian's r-cran-janeaustenr, and prints its path."""

import subprocess
import tempfile
import zlib
from collections.abc import Iterator
from pathlib import Path

PACKAGE = "r-cran-janeaustenr"
PATH = Path(__file__).resolve().parents[1] / ".deps" / "test-data" / "persuasion.txt"


def novels(database: bytes) -> Iterator[bytes]:
    """An R lazy-load database is a run of objects, each a 4-byte length and a zlib stream."""
    while database:
        stream = zlib.decompressobj()
        vector = stream.decompress(database[4:])
        database = stream.unused_data
        lines = []
        at = 31  # past the headers of the serialization and of the vector
        while at < len(vector):
            size = int.from_bytes(vector[at + 4 : at + 8], "big")  # after 4 bytes of flags
            lines.append(vector[at + 8 : at + 8 + size])
            at += 8 + size
        yield b"\n".join(lines)


def text_file() -> Path:
    if PATH.exists():
        return PATH
    PATH.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=PATH.parent) as name:
        folder = Path(name)
        download = subprocess.run(["apt-get", "download", PACKAGE], cwd=folder, capture_output=True, text=True)
        if download.returncode != 0:
            raise RuntimeError(f"cannot download {PACKAGE} (has `apt-get update` run?): {download.stderr.strip()}")
        subprocess.run(["dpkg", "-x", next(folder.glob("*.deb")), folder], check=True)
        database = next(folder.rglob("Rdata.rdb")).read_bytes()
        draft = folder / PATH.name
        draft.write_bytes(next(novel for novel in novels(database) if novel.startswith(b"Persuasion")))
        draft.replace(PATH)
    return PATH


if __name__ == "__main__":
    print(text_file())
