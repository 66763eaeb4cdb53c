import io
import struct
import sys
import zlib

import numpy as np
import pillow_heif
import pytest
from hypothesis import given, strategies
from PIL import Image
from sklearn.datasets import load_sample_image

from edge_adapt import images
from edge_adapt.errors import ImageError, ImageTooLargeError
from edge_adapt.images import Preprocessing

PHOTO = Image.fromarray(load_sample_image("china.jpg")).resize((96, 64))
GREY = PHOTO.convert("L")
DEEP = Image.fromarray(np.asarray(GREY).astype(np.uint16) * 257)
pixels = Preprocessing(16).pixels
pillow_heif.register_heif_opener()


def saved(picture, kind, **options):
    buffer = io.BytesIO()
    picture.save(buffer, kind, **options)
    return buffer.getvalue()


def distance(first, second):
    return np.abs(first.astype(int) - second).mean()


TWINS = {
    "grey": (saved(GREY, "png"), GREY),
    "16-bit PNG": (saved(DEEP, "png"), GREY),
    "16-bit TIFF": (saved(DEEP, "tiff"), GREY),
    "palette": (saved(PHOTO.quantize(), "png"), PHOTO),
    "CMYK": (saved(PHOTO.convert("CMYK"), "jpeg", quality=98), PHOTO),
    "opaque alpha": (saved(PHOTO.convert("RGBA"), "png"), PHOTO),
    "clear alpha": (saved(Image.new("RGBA", (9, 9)), "png"), Image.new("RGB", (9, 9), "white")),
    "MPO": (saved(PHOTO, "mpo", save_all=True, append_images=[GREY], quality=98), PHOTO),
    "WebP": (saved(PHOTO, "webp", lossless=True), PHOTO),
    "BMP": (saved(PHOTO, "bmp"), PHOTO),
    "HEIC": (saved(PHOTO, "heif", quality=95), PHOTO),
}


@pytest.mark.parametrize("kind", TWINS)
def test_every_format_matches_its_rgb_twin(kind):
    data, twin = TWINS[kind]
    assert distance(pixels(data), pixels(np.asarray(twin.convert("RGB")))) < 1.5


@pytest.mark.parametrize("kind", ["jpeg", "png", "tiff", "webp"])
def test_a_photo_is_made_upright(kind):
    exif = Image.Exif()
    exif[0x0112] = 6
    data = saved(PHOTO.rotate(90, expand=True), kind, exif=exif, **{"quality": 98} if kind in ("jpeg", "webp") else {})
    assert distance(pixels(data), pixels(PHOTO)) < 3
    assert distance(pixels(Image.open(io.BytesIO(data))), pixels(PHOTO)) < 3


def test_heic_without_its_extra_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    monkeypatch.delitem(Image.OPEN, "HEIF")
    monkeypatch.setattr(images, "_rarer_formats", images._rarer_formats.__wrapped__)
    with pytest.raises(ImageError, match="'heic' extra"):
        pixels(TWINS["HEIC"][0])


def test_a_crop_is_the_centre_of_the_region():
    picture = np.zeros((40, 200, 3), np.uint8)
    picture[8:32, 138:162] = 200
    assert (Preprocessing(20, crop=0.5).pixels(picture, (0.5, 0, 1, 1)) == 200).all()


def test_a_large_jpeg_is_decoded_at_reduced_scale():
    large = PHOTO.resize((4000, 3000))
    assert images.decode(saved(large, "jpeg"), 336).size == (500, 375)
    assert distance(Preprocessing().pixels(saved(large, "jpeg")), Preprocessing().pixels(large)) < 2


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [9000, 12_000, 60_000])
def test_a_decompression_bomb_is_refused_from_its_header(side):
    data = bytearray(saved(GREY, "png"))
    data[16:24] = struct.pack(">II", side, side)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    with pytest.raises(ImageTooLargeError, match="80,000,000 pixels"):
        pixels(bytes(data))


@pytest.mark.parametrize("kind", ["jpeg", "png", "webp", "bmp"])
@pytest.mark.parametrize("share", [0, 0.01, 0.5, 0.9])
def test_a_truncated_file_is_an_error(kind, share):
    data = saved(PHOTO, kind)
    with pytest.raises(ImageError):
        pixels(data[: int(share * len(data))])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", TWINS)
@given(place=strategies.integers(0, 300), value=strategies.integers(0, 255))
def test_an_altered_file_decodes_or_is_a_clear_error(kind, place, value):
    data = bytearray(TWINS[kind][0])
    data[place % len(data)] = value
    try:
        assert pixels(bytes(data), max_pixels=10**6).shape == (16, 16, 3)
    except ImageError as error:
        assert str(error)
