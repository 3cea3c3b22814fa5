"""What a family declares about its files."""

from collections.abc import Callable
from dataclasses import dataclass

from pannier.formats.dialects.draft import Draft
from pannier.formats.gguf import Header


@dataclass(frozen=True)
class ImageStyle:
    """What Ollama does around an image that mtmd does not."""

    # Text on either side of mtmd's media marker.
    before: str = ""
    after: str = ""
    # A token to decode between mtmd's opening token and the image's embeddings.
    lead_token: str = ""
    # Whether the embeddings' square grid must be transposed.
    transpose: bool = False


@dataclass(frozen=True)
class Dialect:
    architectures: tuple[str, ...]
    # Changes the file into a standard text model. The vision tensors are already hidden.
    text: Callable[[Draft], None]
    # The default suits an architecture name that only Ollama uses.
    recognises: Callable[[Header], bool] = lambda header: True
    # Makes a standard projector from the whole file.
    projector: Callable[[Draft], Draft] | None = None
    image_style: ImageStyle = ImageStyle()


def has_tensors(header: Header, *prefixes: str) -> bool:
    return any(tensor.name.startswith(prefixes) for tensor in header.tensors)


def has_keys(header: Header, *keys: str) -> bool:
    """Whether any of the keys is present, as it is or under the architecture's prefix."""
    return any(key in header.metadata or header.get(key) is not None for key in keys)


def embeds_vision(header: Header) -> bool:
    """llama.cpp's converter puts vision in a file of its own."""
    return has_keys(header, "vision.block_count") or has_tensors(header, "v.", "mm.")
