"""The short form of the fault run, which asserts its own results."""

import subprocess
import sys
from pathlib import Path


def test_short_fault_run():
    command = [sys.executable, "-m", "benchmarks.faults", "--short"]
    assert subprocess.run(command, cwd=Path(__file__).parents[1], timeout=240).returncode == 0
