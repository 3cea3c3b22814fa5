"""Each way of installing gives a `pannier` that works away from the checkout."""

import os
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import httpx
import pytest

from tests.support.processes import free_port, listening
from tests.support.server import environment

ROOT = Path(__file__).resolve().parents[1]
UV = shutil.which("uv") or str(ROOT / ".tools/bin/uv")


def run(*command, cwd, env=None):
    done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """A git repository of the working tree's tracked files."""
    folder = tmp_path_factory.mktemp("repository")
    for name in run("git", "ls-files", "-z", cwd=ROOT).split("\0"):
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(ROOT / name, folder / name)
    author = ["-c", "user.name=Check", "-c", "user.email=check@example.invalid"]
    run("git", "init", cwd=folder)
    run("git", "add", ".", cwd=folder)
    run("git", *author, "commit", "--no-gpg-sign", "--message", "Working tree", cwd=folder)
    return folder


@pytest.fixture
def installer(tmp_path):
    """Tools go to `tmp_path`. With no compiler, an install that misses uv's cache fails at once."""
    return os.environ | {
        "UV_TOOL_DIR": str(tmp_path / "tools"),
        "UV_TOOL_BIN_DIR": str(tmp_path / "bin"),
        "CC": "false",
        "CXX": "false",
    }


def make_install(source, env):
    run("make", "install", f"FROM={source}", cwd=ROOT, env=env)


def assert_works(folder, store):
    """The command installed in `folder` answers a prompt, serves /ui and has RPC."""
    pannier, port, home = folder / "bin/pannier", free_port(), folder / "home"
    home.mkdir()
    env = environment(store, home, port)
    env.pop("PYTHONPATH", None)
    with (
        listening([pannier, "serve"], port, home / "server.out", env),
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=240, trust_env=False) as http,
    ):
        parameters = {"temperature": 0, "num_predict": 16}
        brief = {"model": "brief", "from": "smol", "parameters": parameters, "stream": False}
        http.post("/api/create", json=brief).raise_for_status()
        question = "What is the capital of France?"
        assert "Paris" in run(pannier, "run", "brief", question, cwd=home, env=env)
        page = http.get("/ui").raise_for_status().text
        assert "<style>" in page
        assert "ui/state" in page
        assert "with RPC" in run(pannier, "doctor", cwd=home, env=env)


def test_a_wheel(repository, installer, own_store, tmp_path):
    # uv builds the wheel from the sdist, so this proves that the sdist is complete too.
    run(UV, "build", "--out-dir", tmp_path / "dist", cwd=repository)
    (wheel,) = (tmp_path / "dist").glob("*.whl")
    make_install(wheel, installer)
    assert_works(tmp_path, own_store)


def test_a_git_url(repository, installer, own_store, tmp_path):
    make_install(f"git+{repository.as_uri()}", installer)
    assert_works(tmp_path, own_store)


def test_make_install(repository, installer, own_store, tmp_path):
    run("make", "install", f"UV={UV}", cwd=repository, env=installer)
    assert_works(tmp_path, own_store)


def test_the_documented_uv_command(repository, installer, own_store, tmp_path):
    manual = (ROOT / "docs/install.md").read_text()
    arguments = shlex.split(re.search(r"^uv (tool install \. .*RPC.*)$", manual, re.MULTILINE)[1])
    # Offline, since fetching the binding's sources again can make uv discard the compiled build.
    run(UV, *arguments, "--offline", cwd=repository, env=installer)
    assert_works(tmp_path, own_store)
