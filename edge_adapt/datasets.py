"""Labelled images as users keep them: class folders, or a list whose parent folders are the classes."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from edge_adapt import files
from edge_adapt.errors import EdgeAdaptError

log = logging.getLogger(__name__)


class Sample(NamedTuple):
    path: Path
    label: str


def read_dataset(data: str | Path) -> list[Sample]:
    """Return the samples of one DATA argument. No image is opened."""
    path = Path(data)
    if not path.exists():
        raise EdgeAdaptError(f"{path} does not exist")
    if path.is_dir():
        samples = _from_folders(path)
    else:
        samples = [Sample(image, image.parent.name) for image in files.read_list(path)]
    if not samples:
        raise EdgeAdaptError(f"{path} holds no labelled images: expected one subfolder per class, or a list")
    return samples


def class_names(samples: Sequence[Sample]) -> list[str]:
    """The default class order: sorted by code point, as torchvision's ImageFolder has it."""
    return sorted({sample.label for sample in samples})


def _from_folders(root: Path) -> list[Sample]:
    samples = []
    for folder in sorted(root.iterdir()):
        if files.is_hidden(folder.name):
            continue
        if not folder.is_dir():
            log.warning("skipped %s: not in a class folder", folder)
            continue
        before = len(samples)
        for path in files.walk(folder):
            if files.is_image_name(path.name):
                samples.append(Sample(path, folder.name))
            else:
                log.warning("skipped %s: not named like an image", path)
        if len(samples) == before:
            raise EdgeAdaptError(f"the class folder {folder} holds no images")
    return samples
