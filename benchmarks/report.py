"""Markdown tables, and the hardware that they were measured on."""

import os
import platform
import re
from pathlib import Path

import psutil


def table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)


def hardware():
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.+)", info.read_text()) if info.exists() else None
    memory = psutil.virtual_memory().total / 2**30
    name = model[1] if model else platform.processor()
    return f"{name}, {os.cpu_count()} cores, {memory:.0f} GiB, {platform.system()}"
