"""The files that make up a model's weights."""

from pathlib import Path

import msgspec


class Blob(msgspec.Struct, frozen=True):
    digest: str
    path: str
    size: int


class ModelFiles(msgspec.Struct, frozen=True):
    """Names that share these files share one worker."""

    # Several when the GGUF is split, in order.
    weights: tuple[Blob, ...]
    adapters: tuple[Blob, ...] = ()
    projector: Blob | None = None

    def exist(self) -> bool:
        blobs = (*self.weights, *self.adapters, self.projector)
        return all(Path(blob.path).exists() for blob in blobs if blob)
