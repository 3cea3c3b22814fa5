import json
import re

import pytest

from tests.support.processes import wait_until


def test_list_prints_ollamas_columns(pannier):
    header, row = pannier("list", "SMOL:lat").stdout.splitlines()
    assert header.split() == ["NAME", "ID", "SIZE", "MODIFIED"]
    assert row.startswith("smol:latest ")
    assert " MiB " in row


def test_show(pannier):
    text = pannier("show", "smol", "--verbose").stdout
    for words in ("architecture", "Q8_0", "completion", "llama.block_count", "token_embd.weight"):
        assert words in text
    assert max(map(len, text.splitlines())) < 1000
    assert "not found" in pannier.fails("show", "absent", code=3)


def test_copy_and_remove_go_on_past_a_missing_name(pannier):
    assert pannier("cp", "minilm", "twin").stdout == "copied 'minilm' to 'twin'\n"
    done = pannier("rm", "absent", "twin", code=3)
    assert done.stdout == "deleted 'twin'\n"
    assert "not found" in done.stderr


@pytest.mark.slow
def test_a_shown_modelfile_creates_the_same_model(pannier, tmp_path):
    system = 'Say "[red]hi[/red]"\n  twice'
    (tmp_path / "Modelfile").write_text(
        f'FROM minilm\nSYSTEM """{system}"""\nPARAMETER mirostat 1\nMESSAGE user hi\n'
    )
    assert "Warning: " in pannier("create", "first", cwd=tmp_path).stderr
    (tmp_path / "again").write_text(pannier("show", "first", "--modelfile").stdout)
    pannier("create", "second", "-f", tmp_path / "again")
    assert pannier("show", "second", "--system").stdout == system
    pannier("rm", "first", "second")


@pytest.mark.slow
def test_create_uploads_the_weights_in_this_folder(alone, server, tmp_path, monkeypatch):
    modelfile = server.post("/api/show", model="minilm").json()["modelfile"]
    (tmp_path / "mine.gguf").symlink_to(re.search("^FROM (.*)", modelfile, re.MULTILINE)[1])
    monkeypatch.chdir(tmp_path)
    with alone.on_terminal("create", "mine") as terminal:
        terminal.expect("temporary")
        terminal.expect(r"(?s)copying .*100% of \d+ MiB")
        assert terminal.finish() == 0
    assert "mine:latest" in alone("list").stdout


def test_ps_and_stop(pannier, server):
    pannier("run", "smol", "--keepalive", "-1")
    (model,) = json.loads(pannier("ps", "smol", "--json").stdout)
    assert model["size_host"] > 0
    row = pannier("ps", "smol").stdout.splitlines()[1]
    assert "100% CPU" in row
    assert "Forever" in row
    pannier("stop", "smol")
    wait_until(lambda: model["pid"] not in [m["pid"] for m in server.loaded()], "it is unloaded")


@pytest.mark.parametrize(
    ("on_devices", "processor"), [(1 << 30, "100% GPU"), ((1 << 30) - 1, "1%/99% CPU/GPU")]
)
def test_ps_never_rounds_a_spill_away(scripted, script, on_devices, processor):
    sizes = {"size": 1 << 30, "size_vram": on_devices, "size_host": 1, "planned": 2 << 30}
    model = {"name": "m", "digest": "d", "context_length": 8, "expires_at": "2020-01-01T00:00:00Z"}
    script.replies["/api/ps"] = {"models": [model | sizes]}
    header, row = scripted("ps").stdout.splitlines()
    assert header.split()[-3:] == ["PLANNED", "VRAM", "RAM"]
    assert processor in row
