import asyncio
import errno
import json
import os
import random
import subprocess
import sys
from pathlib import Path

import pytest

from pannier.core.create import CreateRequest
from pannier.core.errors import BadRequestError, NotFoundError, PannierError
from pannier.store.health import find_notices
from tests.store.shelf import Shelf, chunks, disk_full_at, drain, gguf
from tests.support.fake_registry import digest


def test_a_blob_goes_with_the_last_model_that_names_it(shelf):
    shelf.make("a", system="mine")
    shelf.make("b")
    shelf.delete("a")
    assert not shelf.blob(b"mine").exists()
    assert shelf.health(True) == []
    shelf.delete("b")
    assert shelf.blobs() == set()
    assert list((shelf.root / "manifests").iterdir()) == []
    with pytest.raises(NotFoundError):
        shelf.delete("b")


def test_a_blob_that_we_did_not_orphan_is_never_deleted(shelf):
    shelf.make("a")
    shelf.blob(b"theirs").write_bytes(b"theirs")
    os.utime(shelf.blob(b"theirs"), (0, 0))
    assert shelf.has_blob(digest(b"theirs"))
    let_time_pass(shelf)
    shelf.delete("a")
    assert shelf.blobs() == {shelf.blob(b"theirs").name}


def let_time_pass(shelf):
    for note in shelf.root.glob(".pannier/orphans/*"):
        os.utime(note, (0, 0))


def test_an_upload_that_no_model_uses_goes_after_a_while(shelf):
    shelf.upload({"unused": b"unused"})
    shelf.make("a")
    assert shelf.has_blob(digest(b"unused"))
    let_time_pass(shelf)
    shelf.copy("a", "b")
    assert not shelf.has_blob(digest(b"unused"))
    assert shelf.health(True) == []


@pytest.mark.parametrize("way", ["asked for", "sent again"])
def test_an_old_upload_that_a_client_counts_on_gets_another_while(shelf, way):
    shelf.make("a")
    shelf.upload({"old": b"old"})
    let_time_pass(shelf)
    if way == "asked for":
        assert shelf.has_blob(digest(b"old"))
    else:
        assert shelf.put_blob(digest(b"old"), chunks(b"old")) is False
    shelf.copy("a", "b")
    assert shelf.blob(b"old").exists()
    let_time_pass(shelf)
    shelf.copy("a", "c")
    assert not shelf.blob(b"old").exists()


def test_a_slow_upload_does_not_cost_the_files_sent_before_it(shelf):
    shelf.upload({"first": b"first"})
    let_time_pass(shelf)
    shelf.upload({"slow": b"slow"})
    assert shelf.blob(b"first").exists()


@pytest.mark.parametrize("noprune", [False, True])
def test_replaced_layers_are_removed_unless_told_not_to(tmp_path, noprune):
    shelf = Shelf(tmp_path, noprune=noprune)
    shelf.make("a", system="old")
    shelf.make("a", source="a", system="new")
    assert shelf.blob(b"old").exists() == noprune
    assert shelf.resolve("a").system == "new"


def test_a_damaged_manifest_keeps_the_blobs_it_may_name(shelf):
    shelf.make("a")
    shelf.make("b", system="only b")
    whole = shelf.manifest("a").read_bytes()
    shelf.manifest("a").write_bytes(whole[:50])
    shelf.delete("b")
    assert "'a:latest' is damaged" in shelf.health()[0]
    shelf.manifest("a").write_bytes(whole)
    let_time_pass(shelf)
    shelf.copy("a", "c")
    assert shelf.health(True) == []
    assert not shelf.blob(b"only b").exists()


def test_a_damaged_model_can_be_removed(shelf):
    shelf.make("a")
    shelf.manifest("a").write_bytes(b"")
    shelf.delete("a")
    assert shelf.health() == []


def test_stray_files_are_not_models_or_damage(shelf):
    shelf.make("a")
    for folder in shelf.manifest("a").parents[:4]:
        (folder / ".DS_Store").write_bytes(b"\0")
    assert (shelf.names(), shelf.health()) == (["a:latest"], [])


def test_damaged_blobs_are_found_and_an_upload_repairs_them(shelf):
    shelf.make("a")
    shelf.blob(gguf()).write_bytes(gguf()[:-1] + b"!")
    assert shelf.health() == []
    assert "does not match its digest" in shelf.health(True)[0]
    shelf.blob(gguf()).write_bytes(gguf()[:-1])
    with pytest.raises(PannierError, match=r"damaged.*bytes instead of"):
        shelf.resolve("a")
    assert shelf.names() == ["a:latest"]
    assert shelf.put_blob(digest(gguf()), chunks(gguf())) is True
    assert shelf.health(True) == []


def test_an_intact_blob_is_never_rewritten(shelf):
    shelf.make("a", system="same")
    before = [shelf.blob(data).stat().st_ino for data in (gguf(), b"same")]
    shelf.make("b", system="same")
    assert [shelf.blob(data).stat().st_ino for data in (gguf(), b"same")] == before


def test_an_upload_must_match_its_digest(shelf):
    with pytest.raises(BadRequestError, match="digest mismatch"):
        shelf.put_blob(digest(b"a"), chunks(b"b"))
    assert (shelf.blobs(), shelf.work_files()) == (set(), [])


@pytest.mark.parametrize("text", ["sha256:abc", "../x", f"sha256:{'a' * 64}\n", f"md5:{'a' * 64}"])
def test_a_digest_is_never_a_path(shelf, text):
    with pytest.raises(BadRequestError, match="invalid digest"):
        shelf.has_blob(text)
    shelf.make("a")
    manifest = json.loads(shelf.manifest("a").read_text())
    manifest["layers"][0]["digest"] = text
    shelf.manifest("a").write_text(json.dumps(manifest))
    with pytest.raises(PannierError, match="damaged"):
        shelf.resolve("a")


def test_lookup_ignores_case_and_writes_keep_the_spelling_on_disk(shelf):
    shelf.make("Me/Model:Q8")
    shelf.copy("me/MODEL:q8", "ME/model:other")
    shelf.make("me/model:q8", system="again")
    assert shelf.names() == ["Me/Model:Q8", "Me/Model:other"]
    assert shelf.resolve(" me/model:Q8 ").system == "again"


def test_resolve_follows_changes_made_by_another_program(shelf):
    shelf.make("a", system="one")
    assert shelf.resolve("a") is shelf.resolve("a")
    other = Shelf(shelf.root)
    other.make("a", system="two")
    assert shelf.resolve("a").system == "two"
    other.delete("a")
    with pytest.raises(NotFoundError, match=r"^model 'a' not found$"):
        shelf.resolve("a")


def test_cloud_models_are_refused_clearly(shelf):
    shelf.make("stub")
    config = b'{"remote_host": "https://ollama.com", "remote_model": "big"}'
    shelf.blob(config).write_bytes(config)
    entry = {"mediaType": "config", "digest": digest(config), "size": len(config)}
    shelf.manifest("stub").write_text(json.dumps({"config": entry, "layers": None}))
    assert shelf.list()[0]["remote_model"] == "big"
    for name in ("stub", "big:cloud", "big:120b-cloud"):
        with pytest.raises(PannierError, match="runs in Ollama's cloud"):
            shelf.resolve(name)


def test_a_read_only_store_is_served_and_refuses_changes(shelf, monkeypatch):
    def refuse(*_, **__):
        raise OSError(errno.EROFS, "Read-only file system")

    shelf.make("a")
    # Permission bits do not stop root, so the file system's answer is given for it.
    for call in ("mkdir", "unlink", "replace", "write_bytes", "touch"):
        monkeypatch.setattr(Path, call, refuse)
    monkeypatch.setattr(os, "access", lambda path, mode: mode != os.W_OK)
    assert shelf.resolve("a").name == shelf.names()[0]
    assert shelf.show("a")["tensors"]
    assert "read-only" in shelf.notices()[0]
    for change in (lambda: shelf.copy("a", "b"), lambda: shelf.delete("a")):
        with pytest.raises(PannierError, match="read-only"):
            change()


def test_the_store_of_ollamas_service_is_pointed_out(shelf, tmp_path):
    assert find_notices(tmp_path / "mine", (shelf.root,)) == []
    shelf.make("a")
    assert f"OLLAMA_MODELS={shelf.root}" in find_notices(tmp_path / "mine", (shelf.root,))[0]
    assert find_notices(shelf.root, (shelf.root,)) == []


def test_a_full_disk_fails_a_create_and_leaves_the_store_as_it_was(shelf):
    shelf.make("a")
    before, large = shelf.blobs(), bytes(200_000)
    with disk_full_at(100_000):
        with pytest.raises(PannierError, match="is full") as failure:
            shelf.make("a", source="a", system="small", license=(large.decode(),))
        with pytest.raises(PannierError, match="is full"):
            shelf.put_blob(digest(large), chunks(large))
    assert failure.value.status == 507
    assert (shelf.blobs(), shelf.work_files(), shelf.health(True)) == (before, [], [])


def test_the_work_folder_of_a_killed_server_is_cleared(shelf):
    (shelf.root / ".pannier/work/left").mkdir(parents=True)
    shelf.make("a")
    assert shelf.work_files() == []


@pytest.mark.parametrize("seed", range(3))
def test_racing_changes_never_leave_a_model_without_its_blobs(shelf, seed):
    library, chance = shelf.library, random.Random(seed)

    async def change():
        await asyncio.sleep(chance.random() / 10)
        one, other, data = chance.choice("abc"), chance.choice("abc"), gguf(chance.randrange(2))
        if (draw := chance.random()) < 0.4:
            await library.put_blob(digest(data), chunks(data))
            await drain(library.create(CreateRequest(one, files={"m": digest(data)}, system=other)))
        else:
            await (library.copy(one, other) if draw < 0.7 else library.delete(one))

    async def race():
        return await asyncio.gather(*(change() for _ in range(60)), return_exceptions=True)

    for outcome in asyncio.run(race()):
        assert outcome is None or isinstance(outcome, NotFoundError | BadRequestError), outcome
    assert shelf.health(True) == []


def test_listing_reads_each_folder_once_however_many_models_there_are(shelf, monkeypatch):
    shelf.make("a")
    raw, namespace = shelf.manifest("a").read_bytes(), shelf.manifest("a").parents[1]
    for number in range(1000):
        (namespace / f"m{number}").mkdir()
        (namespace / f"m{number}" / "latest").write_bytes(raw)
    listed, scandir = [], os.scandir
    monkeypatch.setattr(os, "scandir", lambda folder: listed.append(folder) or scandir(folder))
    monkeypatch.setattr(os, "listdir", None)
    assert len(shelf.list()) == 1001
    assert len(listed) == len(set(listed))


def test_the_library_imports_nothing_heavy():
    heavy = {"numpy", "gguf", "httpx", "cryptography", "llama_cpp"}
    code = f"import sys, pannier.service.library; print(*{heavy!r} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == []
