"""The store as a whole, and the one place that decides when a blob may be deleted.

A blob is deleted only if we orphaned it, no manifest names it, no change in progress holds it,
and every manifest could be read. One that must wait is noted under `.pannier/orphans`.
"""

import contextlib
import os
import threading
import time
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from pannier.core.errors import BadRequestError, NotFoundError, PannierError
from pannier.store.blobs import Blobs
from pannier.store.manifest import decode_manifest, parse_digest
from pannier.store.manifests import DamagedError, Entry, Manifests
from pannier.store.names import ModelName

# As long as Ollama spares an unused blob, so that one upload can serve several creates.
ORPHAN_GRACE_SECONDS = 3600


class Store:
    """Every method blocks, and is safe to call from several threads."""

    def __init__(self, root: Path, *, prune: bool = True) -> None:
        self.root = root
        self.blobs = Blobs(root / "blobs")
        self.manifests = Manifests(root / "manifests")
        # Our own working files, where Ollama does not look.
        self.private = root / ".pannier"
        self._orphans = self.private / "orphans"
        self._prune = prune
        self._held: Counter[str] = Counter()
        # Orphans that only a hold is keeping.
        self._spared: set[str] = set()
        self._lock = threading.RLock()

    def read(self, name: ModelName) -> Entry:
        if stored := self.manifests.find(name):
            with contextlib.suppress(FileNotFoundError):
                return self.manifests.read(stored)
        raise NotFoundError(f"model '{name}' not found")

    def borrow(self, name: ModelName) -> Entry:
        """Read a manifest and hold its blobs, with no deletion in between."""
        with self._lock:
            entry = self.read(name)
            self.hold(entry.manifest.digests)
            return entry

    def hold(self, digests: Iterable[str]) -> None:
        with self._lock:
            self._held.update(digests)

    def release(self, digests: Iterable[str], orphaned: set[str]) -> None:
        with self._lock:
            self._held -= Counter(digests)
            freed = self._spared - self._held.keys()
            self._spared -= freed
            # Not after a mere upload, which may have outlasted the grace of those before it.
            if orphaned or freed:
                self._collect(orphaned | freed)

    def commit(self, name: ModelName, raw: bytes) -> None:
        """Point a name at a manifest whose blobs are all in place."""
        manifest = decode_manifest(raw)
        with self._lock:
            for layer in manifest.blobs:
                if flaw := self.blobs.flaw(layer):
                    raise PannierError(f"cannot write '{name}': {flaw}; pull or upload it again")
            replaced = self._digests(name) - manifest.digests
            self.manifests.write(name, raw)
            if self._prune:
                self._collect(replaced)

    def remove(self, name: ModelName) -> None:
        with self._lock:
            stored = self.manifests.find(name)
            if stored is None:
                raise NotFoundError(f"model '{name}' not found")
            digests = self._digests(stored)
            self.manifests.remove(stored)
            self._collect(digests)

    def note_orphan(self, digest: str, keep_seconds: float = ORPHAN_GRACE_SECONDS) -> None:
        """Have a later change delete this blob, unless a model has come to use it."""
        with contextlib.suppress(OSError):
            self._orphans.mkdir(parents=True, exist_ok=True)
            self._note(digest).touch()
            # A note's date is when it falls due.
            os.utime(self._note(digest), (time.time() + keep_seconds,) * 2)

    def promise(self, digest: str) -> bool:
        """Whether a blob is here. The client may count on that, so an orphan's grace restarts."""
        with self._lock:
            with contextlib.suppress(OSError):
                if self._note(digest).stat().st_mtime < time.time() + ORPHAN_GRACE_SECONDS:
                    self.note_orphan(digest)
            return self.blobs.size(digest) is not None

    def is_orphan(self, digest: str) -> bool:
        return self._note(digest).exists()

    def _digests(self, name: ModelName) -> set[str]:
        try:
            return self.read(name).manifest.digests
        except (NotFoundError, DamagedError):
            return set()

    def _collect(self, orphaned: set[str]) -> None:
        candidates = orphaned | self._overdue()
        if not candidates:
            return
        entries, damage = self.manifests.scan()
        named = {digest for entry in entries for digest in entry.manifest.digests}
        self._spared |= (candidates - named) & self._held.keys()
        for digest in candidates:
            if digest not in named and (damage or digest in self._held):
                self.note_orphan(digest)
                continue
            try:
                if digest not in named:
                    self.blobs.path(digest).unlink(missing_ok=True)
                self._note(digest).unlink(missing_ok=True)
            except OSError:
                # Windows will not delete a file that a worker has mapped.
                self.note_orphan(digest)

    def _overdue(self) -> set[str]:
        overdue = set()
        for note in self._orphans.glob("sha256-*") if self._prune else ():
            with contextlib.suppress(OSError, BadRequestError):
                if note.stat().st_mtime <= time.time():
                    overdue.add(parse_digest(note.name))
        return overdue

    def _note(self, digest: str) -> Path:
        return self._orphans / self.blobs.path(digest).name
