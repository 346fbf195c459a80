"""What reproduce.py reads from the machine: its names, and a server's use of its memory."""

import os
import platform
import re
import shutil
import subprocess
from contextlib import suppress
from pathlib import Path


def processor() -> str:
    info = Path("/proc/cpuinfo").read_text()
    name = re.search(r"model name\s*: (.*)", info)
    widest = next((f for f in ("amx_bf16", "avx512_bf16", "avx512f", "avx2", "asimd") if f in info.split()), "scalar")
    return f"{name[1] if name else platform.machine()} ({widest}, {len(os.sched_getaffinity(0))} threads)"


def identify(gpu: bool) -> dict[str, str]:
    """The host and its card, or else its processor. Rented hosts share names, so the card's own id is part of one."""
    if gpu and shutil.which("nvidia-smi"):
        first = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")[0] or "0"
        query = ["nvidia-smi", f"--id={first}", "--query-gpu=name,uuid", "--format=csv,noheader"]
        card, uuid = subprocess.check_output(query, text=True).strip().split(", ")
        return {"host": f"{platform.node()}/{uuid[:12]}", "card": card}
    return {"host": platform.node(), "card": processor()}


def memory_gb(group: int) -> float:
    """What a process group has resident, with shared pages counted once and mapped weight files left out."""
    kib = 0
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(ProcessLookupError, FileNotFoundError):
            if os.getpgid(int(process.name)) == group:
                mappings = re.findall(r"(?ms)^([0-9a-f]+-[^\n]*).*?^Pss: +(\d+)", (process / "smaps").read_text())
                kib += sum(int(size) for head, size in mappings if not head.endswith((".safetensors", ".gguf")))
    return round(kib * 1024 / 1e9, 3)
