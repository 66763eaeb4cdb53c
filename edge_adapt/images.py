"""From whatever a camera or user sends to the pixels that the stem takes.

Training, export and the runtime all go through `Preprocessing.pixels`, so they cannot disagree.
"""

import functools
import importlib.util
import io
import os
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps, UnidentifiedImageError

from edge_adapt.errors import EdgeAdaptError, ImageError, ImageTooLargeError

Pixels: TypeAlias = NDArray[np.uint8]
ImageLike: TypeAlias = str | os.PathLike[str] | bytes | Image.Image | np.ndarray
Region: TypeAlias = tuple[float, float, float, float]
"""Left, top, right and bottom, as fractions of the upright image."""

WHOLE: Region = (0.0, 0.0, 1.0, 1.0)
MAX_BYTES = 128 * 2**20
MAX_PIXELS = 80_000_000
MIN_SIDE = 4
MAX_SIZE = 2048
ALPHA_BACKGROUND = "white"
SUFFIXES = frozenset(
    f".{name}"
    for name in "avif bmp gif heic heif jfif jpe jpeg jpg mpo pbm pgm png ppm tif tiff webp".split()  # noqa: SIM905
)

_COMMON_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM")
_HEIF_BRANDS = (b"heic", b"heix", b"hevc", b"mif1", b"msf1")
# A JPEG decoded at this multiple of the final size still leaves the resize enough to filter.
_DRAFT_MARGIN = 1.5


@dataclass(frozen=True)
class Preprocessing:
    """How an image becomes the network's input.

    Without `crop` the whole image is resized to `size` x `size`. With it, the centred square whose
    side is `crop` times the shorter side is. `mean` and `std` are applied inside the stem's graph.
    """

    size: int = 224
    crop: float | None = None
    mean: tuple[float, ...] = (0.485, 0.456, 0.406)
    std: tuple[float, ...] = (0.229, 0.224, 0.225)

    def __post_init__(self) -> None:
        if not MIN_SIDE <= self.size <= MAX_SIZE:
            raise EdgeAdaptError(f"size must be {MIN_SIDE} to {MAX_SIZE} pixels, not {self.size}")
        if self.crop is not None and not 0 < self.crop <= 1:
            raise EdgeAdaptError(f"crop is a fraction above 0 and up to 1, not {self.crop}")
        if len(self.mean) != 3 or not all(0 <= value <= 1 for value in self.mean):
            raise EdgeAdaptError(f"mean must be three numbers on the 0 to 1 scale, not {self.mean}")
        if len(self.std) != 3 or not all(0 < value <= 1 for value in self.std):
            raise EdgeAdaptError(f"std must be three positive numbers on the 0 to 1 scale, not {self.std}")
        object.__setattr__(self, "mean", tuple(self.mean))
        object.__setattr__(self, "std", tuple(self.std))

    def pixels(self, image: ImageLike, region: Region = WHOLE, max_pixels: int = MAX_PIXELS) -> Pixels:
        """Return `region` of `image` as a new (size, size, 3) array, or raise `ImageError`."""
        if isinstance(image, np.ndarray) and region == WHOLE and self.crop in (None, 1):  # noqa: SIM102
            if image.shape == (self.size, self.size, 3) and image.dtype == np.uint8:
                return image.copy()
        kept = min(region[2] - region[0], region[3] - region[1]) * (self.crop or 1)
        picture = decode(image, round(_DRAFT_MARGIN * self.size / kept), max_pixels)
        left, top, right, bottom = (edge * side for edge, side in zip(region, picture.size * 2, strict=True))
        if self.crop is not None:
            half = self.crop * min(right - left, bottom - top) / 2
            x, y = (left + right) / 2, (top + bottom) / 2
            left, top = max(x - half, left), max(y - half, top)
            right, bottom = min(x + half, right), min(y + half, bottom)
        box = (left, top, right, bottom)
        return np.asarray(picture.resize((self.size, self.size), Image.Resampling.BILINEAR, box))


def decode(image: ImageLike, min_side: int | None = None, max_pixels: int = MAX_PIXELS) -> Image.Image:
    """Return `image` upright and in RGB, or raise `ImageError`.

    A JPEG is decoded at a reduced scale as long as both sides stay at `min_side` or more.
    `max_pixels` bounds what is held in memory, so it counts the pixels after that reduction.
    """
    try:
        if isinstance(image, np.ndarray):
            return _to_rgb(_from_array(image, max_pixels))
        if isinstance(image, Image.Image):
            _check_size(*image.size, max_pixels)
            return _to_rgb(ImageOps.exif_transpose(image))
        picture = _open(_read(image))
        _check_size(*picture.size, MAX_PIXELS)
        if min_side:
            picture.draft(None, (min_side, min_side))
        _check_size(*picture.size, max_pixels)
        ImageOps.exif_transpose(picture, in_place=True)
        return _to_rgb(picture)
    except ImageError:
        raise
    except (Image.DecompressionBombError, Image.DecompressionBombWarning) as error:
        raise ImageTooLargeError(f"the image has more than {MAX_PIXELS:,} pixels") from error
    # Pillow's decoders report damage with all of these.
    except (OSError, ValueError, SyntaxError, EOFError, TypeError, RuntimeError, struct.error) as error:
        raise ImageError(f"cannot read the image: {getattr(error, 'strerror', None) or error}") from error


def has_image_header(path: Path) -> bool:
    """Whether a file begins as a JPEG, PNG or other common image does, whatever its name."""
    try:
        with Image.open(path, formats=_COMMON_FORMATS):
            return True
    except (OSError, ValueError, Image.DecompressionBombError):
        return False


def _read(image: object) -> bytes:
    if isinstance(image, str | os.PathLike):
        path = Path(image)
        _check_length(path.stat().st_size)
        if not path.is_file():
            raise ImageError("not a regular file")
        return path.read_bytes()
    if isinstance(image, bytes | bytearray | memoryview):
        _check_length(len(image))
        return bytes(image)
    raise ImageError(f"expected a path, bytes, a PIL image or an RGB array, not {type(image).__name__}")


def _open(data: bytes) -> Image.Image:
    if not data:
        raise ImageError("the file is empty")
    try:
        return Image.open(io.BytesIO(data), formats=_COMMON_FORMATS)
    except UnidentifiedImageError:
        formats = _rarer_formats()
    try:
        return Image.open(io.BytesIO(data), formats=formats)
    except UnidentifiedImageError:
        if data[8:12] in _HEIF_BRANDS and "HEIF" not in formats:
            raise ImageError("HEIC images need the 'heic' extra (pillow-heif)") from None
        raise ImageError("not an image in a supported format, or its header is damaged") from None


@functools.cache
def _rarer_formats() -> tuple[str, ...]:
    """Load the decoders that cost start-up time and memory, on first need."""
    if importlib.util.find_spec("pillow_heif"):
        importlib.import_module("pillow_heif").register_heif_opener()
    Image.init()
    return tuple(name for name in ("WEBP", "TIFF", "AVIF", "HEIF") if name in Image.OPEN)


def _from_array(array: np.ndarray, max_pixels: int) -> Image.Image:
    if array.dtype != np.uint8:
        detail = " that holds NaN or infinity" if array.dtype.kind == "f" and not np.isfinite(array).all() else ""
        raise ImageError(f"expected a uint8 array of 0 to 255, not a {array.dtype} one{detail}")
    if array.ndim != 2 and (array.ndim != 3 or array.shape[2] not in (1, 3, 4)):
        raise ImageError(f"expected an array shaped (height, width, 3), not {array.shape}")
    _check_size(array.shape[1], array.shape[0], max_pixels)
    return Image.fromarray(array[..., 0] if array.shape[2:] == (1,) else array)


def _to_rgb(picture: Image.Image) -> Image.Image:
    if picture.mode.startswith("I"):
        deep = np.asarray(picture)
        if deep.min() < 0 or deep.max() > 65535:
            raise ImageError("images with more than 16 bits a sample are not supported")
        picture = Image.fromarray((deep >> 8).astype(np.uint8))
    elif picture.mode == "F":
        raise ImageError("floating-point images have no stated range: save as 8 or 16 bits")
    if picture.has_transparency_data:
        background = Image.new("RGBA", picture.size, ALPHA_BACKGROUND)
        picture = Image.alpha_composite(background, picture.convert("RGBA"))
    return picture if picture.mode == "RGB" else picture.convert("RGB")


def _check_length(length: int) -> None:
    if length > MAX_BYTES:
        raise ImageTooLargeError(f"the file is over the limit of {MAX_BYTES // 2**20} MiB")


def _check_size(width: int, height: int, max_pixels: int) -> None:
    if min(width, height) < MIN_SIDE:
        raise ImageError(f"the image is {width} x {height}; each side must be {MIN_SIDE} pixels or more")
    if width * height > max_pixels:
        raise ImageTooLargeError(f"the image is {width} x {height}, over the limit of {max_pixels:,} pixels")
