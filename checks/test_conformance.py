"""The black-box suite that real Ollama passes, run against Pannier."""

import os
import subprocess
import sys
from xml.etree import ElementTree

import pytest

from tests.support.reference import OLLAMA, REFERENCE, SHARED, copy_store
from tests.support.server import pannier_server


@pytest.mark.timeout(900)
def test_the_whole_suite_passes(tmp_path):
    report = tmp_path / "report.xml"
    store = copy_store(REFERENCE / "store", tmp_path / "store")
    with pannier_server(store, tmp_path / "home") as server:
        variables = {
            "CONFORMANCE_URL": server.url,
            "CONFORMANCE_CHAT_MODEL": "smol135:q8",
            "CONFORMANCE_EMBED_MODEL": "minilm",
            "CONFORMANCE_OLLAMA_CLI": str(OLLAMA),
        }
        # -B and no cache, so that nothing is written beside the suite.
        command = [sys.executable, "-B", "-m", "pytest", "-q", "-p", "no:cacheprovider"]
        command += ["--tb=short", f"--junitxml={report}", f"--basetemp={tmp_path / 'suite'}"]
        run = subprocess.run(command, cwd=SHARED / "conformance", env=os.environ | variables)
    assert run.returncode == 0, "the suite's own output is captured below"
    totals = ElementTree.parse(report).find("testsuite").attrib
    assert int(totals["tests"]) >= 115
    assert totals["skipped"] == "0"
    assert "Traceback" not in server.log()
