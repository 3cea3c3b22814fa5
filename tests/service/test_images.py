import io

import pytest
from PIL import Image

from pannier.core.errors import BadRequestError
from pannier.worker.images import LONGEST_SIDE, read_pixels


def encoded(image, kind, **settings):
    file = io.BytesIO()
    image.save(file, kind, **settings)
    return file.getvalue()


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WEBP"])
@pytest.mark.parametrize("width", [40, 2400])
def test_exif_rotation_is_applied_and_size_is_bounded(kind, width):
    image, exif = Image.new("RGB", (width, width // 2), "blue"), Image.Exif()
    image.paste("red", (0, 0, width // 2, width // 2))
    exif[0x0112] = 6
    pixels = read_pixels(encoded(image, kind, exif=exif), 0)
    assert pixels.width * 2 == pixels.height <= LONGEST_SIDE
    assert pixels.rgb[0] > 200 > pixels.rgb[-3]


@pytest.mark.parametrize(
    ("mode", "colour", "grey"), [("RGBA", (0, 0, 0, 0), 255), ("I;16", 0x8000, 128), ("L", 7, 7)]
)
def test_other_modes_look_as_a_viewer_shows_them(mode, colour, grey):
    assert read_pixels(encoded(Image.new(mode, (4, 4), colour), "PNG"), 0).rgb == bytes([grey] * 48)


def test_a_damaged_image_and_a_bomb_are_refused():
    whole = encoded(Image.effect_noise((64, 64), 50), "PNG")
    with pytest.raises(BadRequestError, match="image 3 is damaged"):
        read_pixels(whole[: len(whole) // 2], 3)
    with pytest.raises(BadRequestError, match="too large"):
        read_pixels(encoded(Image.new("1", (9000, 9000)), "PNG"), 0)
