"""The files that make up a model's weights."""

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
