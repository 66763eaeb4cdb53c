"""Errors that a user can act on. Each message is one line that names the cause."""

import importlib
from types import ModuleType


class EdgeAdaptError(Exception):
    """A fault in what the user gave. The command line prints it without a traceback."""


class ImageError(EdgeAdaptError, ValueError):
    """One input is not a usable image. A stream records it and goes on."""


class ImageTooLargeError(ImageError):
    """An input is past the limit on bytes or pixels."""


class DamagedFileError(EdgeAdaptError):
    """A bundle or saved state is cut short, altered, or another kind of file."""


def require(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or name the extra that installs it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise EdgeAdaptError(
            f"{error.name} is not installed: add the '{extra}' extra"
            f" (in the edge-adapt checkout, pip install '.[{extra}]')"
        ) from error
