"""The `blobs` folder: files named by their digest, each of which appears whole or not at all."""

from pathlib import Path

from pannier.store.disk import hash_file, in_thread, size_of
from pannier.store.manifest import DOCUMENT_BYTES, Layer, digest_of, parse_digest


class Blobs:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def path(self, digest: str) -> Path:
        return self.folder / parse_digest(digest).replace(":", "-")

    def size(self, digest: str) -> int | None:
        return size_of(self.path(digest))

    def flaw(self, layer: Layer) -> str | None:
        """What can be seen to be wrong with a blob without reading it."""
        size = self.size(layer.digest)
        if size is None:
            return f"blob {layer.short} is missing"
        if size != layer.size:
            return f"blob {layer.short} has {size} bytes instead of {layer.size}"
        return None

    def read(self, layer: Layer) -> bytes:
        """The content of a small layer. Raises ValueError, saying what is wrong with it."""
        if flaw := self.flaw(layer):
            raise ValueError(flaw)
        if layer.size > DOCUMENT_BYTES:
            raise ValueError(f"blob {layer.short} is too large for a layer of type {layer.kind}")
        data = self.path(layer.digest).read_bytes()
        if digest_of(data) != layer.digest:
            raise ValueError(f"blob {layer.short} does not match its digest")
        return data

    async def intact(self, digest: str) -> bool:
        if await in_thread(self.size, digest) is None:
            return False
        return await hash_file(self.path(digest)) == digest
