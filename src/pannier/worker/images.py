"""Decoding an image file into bounded RGB pixels."""

import io
from typing import TYPE_CHECKING

from pannier.core.errors import BadRequestError
from pannier.core.limits import IMAGE_PIXELS
from pannier.core.sizes import MIB

if TYPE_CHECKING:
    from PIL.Image import Image

    from pannier.native.projector import Pixels

FORMATS = ("PNG", "JPEG", "WEBP")
LONGEST_SIDE = 2048
# A JPEG is scaled down while it is decoded. Other formats are held whole: this allows 8K.
DECODED_PIXELS = 34_000_000
# The largest decoded image, its reduced copies, and mtmd's tiles of it as floats.
SCRATCH_BYTES = DECODED_PIXELS * 4 + 128 * MIB
_WEBP_COPIES = 4


def read_pixels(file: bytes, number: int) -> "Pixels":
    from PIL import Image, ImageOps

    from pannier.native.projector import Pixels

    Image.MAX_IMAGE_PIXELS = None
    try:
        image: Image.Image = Image.open(io.BytesIO(file), formats=FORMATS)
        _check_size(image, number, IMAGE_PIXELS)
        image.draft("RGB", (LONGEST_SIDE // 2, LONGEST_SIDE // 2))
        _check_size(
            image, number, DECODED_PIXELS // (_WEBP_COPIES if image.format == "WEBP" else 1)
        )
        image = _reduced(image)
        image = _opaque(ImageOps.exif_transpose(image))
    except (OSError, ValueError, SyntaxError, EOFError):
        raise BadRequestError(
            f"image {number} is damaged, or is not a PNG, JPEG or WebP file; convert it"
        ) from None
    return Pixels(image.width, image.height, image.tobytes())


def _check_size(image: "Image", number: int, most: int) -> None:
    if image.width * image.height > most:
        raise BadRequestError(
            f"image {number} is too large at {image.width}x{image.height}; scale it below "
            f"{most / 1e6:.1f} megapixels"
        )


def _reduced(image: "Image") -> "Image":
    from PIL import Image

    scale = LONGEST_SIDE / max(image.size)
    if scale >= 1:
        return image
    if image.mode not in ("RGB", "L"):
        # Smooth filters would first make a second full-size copy of these modes.
        coarse = min(1, scale * 1.5)
        size = max(1, round(image.width * coarse)), max(1, round(image.height * coarse))
        image = _opaque(image.resize(size, Image.Resampling.NEAREST))
    image.thumbnail((LONGEST_SIDE, LONGEST_SIDE))
    return image


def _opaque(image: "Image") -> "Image":
    """RGB, with transparency on white as a viewer shows it."""
    from PIL import Image

    if image.mode.startswith("I"):
        image = image.point(lambda value: value / 256)
    if not image.has_transparency_data:
        return image.convert("RGB")
    page, image = Image.new("RGB", image.size, "white"), image.convert("RGBA")
    page.paste(image, mask=image)
    page.info = image.info
    return page
