"""Finding images on disk: folders in natural order, and lists of paths."""

import logging
import os
import unicodedata
from collections.abc import Iterator
from pathlib import Path

from natsort import natsort_keygen, ns

from edge_adapt.errors import EdgeAdaptError
from edge_adapt.images import SUFFIXES, has_image_header

_SYSTEM_NAMES = {"thumbs.db", "desktop.ini", "__macosx", "@eadir", "$recycle.bin", "lost+found"}

natural_key = natsort_keygen(alg=ns.PATH | ns.IGNORECASE)
log = logging.getLogger(__name__)


def is_hidden(name: str) -> bool:
    """Whether a file or folder was left by an operating system or tool, not by the user."""
    return name.startswith(".") or name.lower() in _SYSTEM_NAMES


def tidy_name(name: str) -> str:
    """One spelling of a class name: macOS writes accents in folder names differently from a keyboard."""
    return unicodedata.normalize("NFC", name.strip())


def is_image_name(name: str) -> bool:
    return Path(name).suffix.lower() in SUFFIXES


def is_image(path: Path) -> bool:
    """By its name, or else by its first bytes. A motion JPEG begins like an image and is a video."""
    return is_image_name(path.name) or ("mjp" not in path.suffix.lower() and path.is_file() and has_image_header(path))


def walk(folder: Path, _above: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """Yield every visible file below `folder` in natural name order, following links but not loops."""
    here = folder.resolve()
    if here in _above:
        return
    with os.scandir(folder) as entries:
        is_folder = {entry.name: entry.is_dir() for entry in entries if not is_hidden(entry.name)}
    for name in sorted(sorted(is_folder), key=natural_key):
        if is_folder[name]:
            yield from walk(folder / name, _above | {here})
        else:
            yield folder / name


def images_in(folder: Path) -> list[Path]:
    """The images below `folder`, in natural name order. Stray files are named and skipped."""
    images = []
    for path in walk(folder):
        if is_image(path):
            images.append(path)
        else:
            log.warning("skipped %s: not an image", path)
    return images


def read_text(path: Path) -> str:
    """Read a text file that a user wrote: UTF-8, with or without a byte-order mark."""
    try:
        text = path.read_text(encoding="utf-8-sig")
        if "\0" not in text:
            return text
    except UnicodeDecodeError:
        pass
    raise EdgeAdaptError(f"{path} is not UTF-8 text: save it again as UTF-8")


def listed_path(text: str, listing: Path) -> Path:
    """Resolve one entry of a list, as typed or pasted on any system, against the list's folder."""
    return listing.parent / text.strip().strip('"').replace("\\", "/")


def read_list(listing: Path) -> list[Path]:
    """Return the paths in a text file, one a line, in order. Blank lines and `#` comments are skipped."""
    lines = (line.strip() for line in read_text(listing).split("\n"))
    return [listed_path(line, listing) for line in lines if line and (line[0] != "#" or is_image_name(line))]
