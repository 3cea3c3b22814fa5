"""Refusing what is plainly not an image before any model is loaded. The worker decodes it."""

import re
from collections.abc import Sequence

from pannier.core.errors import BadRequestError

_SIGNATURE = re.compile(rb"\x89PNG\r\n\x1a\n|\xff\xd8\xff|RIFF....WEBP", re.DOTALL)


def check_images(images: Sequence[bytes]) -> None:
    for number, image in enumerate(images):
        if not _SIGNATURE.match(image):
            raise BadRequestError(f"image {number} is not a PNG, JPEG or WebP file; convert it")
