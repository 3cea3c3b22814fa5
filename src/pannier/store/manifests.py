"""The `manifests` folder: one file per name, at host/namespace/model/tag, found in any case."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from pannier.core.errors import PannierError
from pannier.store.disk import write_atomically
from pannier.store.manifest import Manifest, decode_manifest
from pannier.store.names import ModelName

Parts = tuple[str, ...]


class DamagedError(PannierError):
    def __init__(self, name: object, flaw: object) -> None:
        super().__init__(
            f"model '{name}' is damaged: {flaw}; pull or create it again to repair it, "
            "or remove it with `pannier rm`"
        )


@dataclass(frozen=True, slots=True)
class Entry:
    """A manifest as it was when read."""

    name: ModelName
    path: Path
    stat: os.stat_result
    raw: bytes
    manifest: Manifest

    def is_current(self) -> bool:
        try:
            now = self.path.stat()
        except OSError:
            return False
        then = self.stat
        return all(
            getattr(now, f) == getattr(then, f) for f in ("st_ino", "st_ctime_ns", "st_size")
        )


class Manifests:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def find(self, name: ModelName) -> ModelName | None:
        """The name as it is spelled on disk."""
        found = (parts for parts in self._matches(name.parts) if len(parts) == 4)
        return next((_named(parts) for parts in found), None)

    def read(self, name: ModelName) -> Entry:
        """Read by a name spelled as on disk. Raises FileNotFoundError or DamagedError."""
        path = self.folder.joinpath(*name.parts)
        try:
            with path.open("rb") as file:
                stat, raw = os.fstat(file.fileno()), file.read()
            return Entry(name, path, stat, raw, decode_manifest(raw))
        except FileNotFoundError:
            raise
        except (OSError, ValueError) as error:
            raise DamagedError(name, f"its manifest cannot be read ({error})") from None

    def scan(self) -> tuple[list[Entry], list[PannierError]]:
        """Every manifest that can be read, and an error for each thing that may hide others."""
        entries: list[Entry] = []
        damage: list[PannierError] = []
        for name in map(_named, self._walk((), damage)):
            try:
                entries.append(self.read(name))
            except FileNotFoundError:
                continue
            except DamagedError as error:
                # File managers leave things like .DS_Store about, which never were manifests.
                if not name.flaw:
                    damage.append(error)
        return entries, damage

    def write(self, name: ModelName, raw: bytes) -> None:
        known = max(self._matches(name.parts), key=len)
        write_atomically(self.folder.joinpath(*known, *name.parts[len(known) :]), raw, self.folder)

    def remove(self, name: ModelName) -> None:
        path = self.folder.joinpath(*name.parts)
        path.unlink()
        with contextlib.suppress(OSError):
            for folder in path.parents[:3]:
                folder.rmdir()

    def _matches(self, wanted: Parts, above: Parts = ()) -> Iterator[Parts]:
        """Each path on disk that spells the start of `wanted`, exact spellings first."""
        yield above
        if len(above) == len(wanted):
            return
        part = wanted[len(above)]
        try:
            children = os.listdir(self.folder.joinpath(*above))  # noqa: PTH208 (no Path per child)
        except (FileNotFoundError, NotADirectoryError):
            return
        folded = part.lower()
        for child in sorted((c for c in children if c.lower() == folded), key=part.__ne__):
            yield from self._matches(wanted, (*above, child))

    def _walk(self, above: Parts, damage: list[PannierError]) -> Iterator[Parts]:
        folder = self.folder.joinpath(*above)
        try:
            with os.scandir(folder) as listing:
                children = [(child.name, child.is_dir()) for child in listing]
        except FileNotFoundError:
            return
        except OSError as error:
            damage.append(PannierError(f"cannot list {folder}: {error.strerror}; check its owner"))
            return
        for child, is_folder in children:
            if len(above) < 3 and is_folder:
                yield from self._walk((*above, child), damage)
            elif len(above) == 3 and not is_folder:
                yield (*above, child)


def _named(parts: Parts) -> ModelName:
    host, namespace, model, tag = parts
    return ModelName(host, namespace, model, tag)
