"""Two real Ray nodes. Ray's defaults reach outward, so it runs where there is only loopback."""

import sys
from pathlib import Path

from tests.support.isolation import run_isolated


def test_two_nodes():
    scenarios = Path(__file__).with_name("ray_scenarios.py")
    command = [sys.executable, "-m", "pytest", "-x", "--durations=0", str(scenarios)]
    assert run_isolated(command, timeout=280).returncode == 0
