"""One change to the store. Its blobs are safe while it runs, and a failure leaves none behind."""

import contextlib
import secrets
import shutil
from pathlib import Path
from typing import Self

from filelock import BaseFileLock, FileLock, Timeout

from pannier.store.disk import hash_file, in_thread, move_atomically, write_atomically
from pannier.store.manifest import Kind, Layer, decode_manifest, digest_of
from pannier.store.manifests import Entry
from pannier.store.names import ModelName
from pannier.store.store import Store


class Change:
    def __init__(self, store: Store) -> None:
        self.store = store
        self._held: list[str] = []
        self._added: set[str] = set()
        self._temporary: set[str] = set()
        self._folders: dict[Path, BaseFileLock] = {}

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await in_thread(self._close)

    async def borrow(self, name: ModelName) -> Entry:
        def borrow() -> Entry:
            entry = self.store.borrow(name)
            self._held.extend(entry.manifest.digests)
            return entry

        return await in_thread(borrow)

    async def hold(self, *digests: str) -> None:
        self._held.extend(digests)
        await in_thread(self.store.hold, digests)

    async def add(self, kind: Kind, data: bytes) -> Layer:
        layer, blobs = Layer(kind.value, digest_of(data), len(data)), self.store.blobs
        if await self._needs(layer.digest):
            await in_thread(write_atomically, blobs.path(layer.digest), data, blobs.folder)
        return layer

    async def adopt(self, kind: Kind, file: Path) -> Layer:
        """Move a file from `folder()` into the store."""
        layer = Layer(kind.value, await hash_file(file), (await in_thread(file.stat)).st_size)
        if await self._needs(layer.digest):
            await in_thread(move_atomically, file, self.store.blobs.path(layer.digest))
        return layer

    async def commit(self, name: ModelName, raw: bytes) -> None:
        await in_thread(self.store.commit, name, raw)
        self._added -= decode_manifest(raw).digests
        self._added |= self._temporary

    async def use_temporarily(self, digest: str, keep_seconds: float) -> None:
        """Have a blob that is about to be fetched deleted after the commit, or else in a while."""
        store = self.store
        if await in_thread(lambda: store.blobs.size(digest) is None or store.is_orphan(digest)):
            self._temporary.add(digest)
            await in_thread(store.note_orphan, digest, keep_seconds)

    async def folder(self) -> Path:
        """An empty folder on the store's disk, removed when the change ends."""
        return await in_thread(self._make_folder)

    async def _needs(self, digest: str) -> bool:
        await self.hold(digest)
        if await in_thread(self.store.blobs.size, digest) is None:
            self._added.add(digest)
        return not await self.store.blobs.intact(digest)

    def _make_folder(self) -> Path:
        work = self.store.private / "work"
        work.mkdir(parents=True, exist_ok=True)
        # A folder whose lock is free was left by a server that was killed.
        for left in [folder for folder in work.iterdir() if folder.is_dir()]:
            with contextlib.suppress(Timeout, OSError):
                _discard(left, _claim(left))
        folder = work / secrets.token_hex(8)
        self._folders[folder] = _claim(folder)
        folder.mkdir()
        return folder

    def _close(self) -> None:
        for folder, lock in self._folders.items():
            _discard(folder, lock)
        self.store.release(self._held, self._added)


def _claim(folder: Path) -> BaseFileLock:
    lock = FileLock(folder.with_suffix(".lock"), thread_local=False)
    lock.acquire(blocking=False)
    return lock


def _discard(folder: Path, lock: BaseFileLock) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    lock.release()
    with contextlib.suppress(OSError):
        Path(lock.lock_file).unlink()
