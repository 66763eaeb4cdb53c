"""Labelled images as users keep them: class folders, a list of paths, or a CSV of path and label."""

import csv
import io
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from edge_adapt import files
from edge_adapt.errors import EdgeAdaptError

PATH_COLUMNS = ("path", "file", "filename", "filepath", "image", "imagepath")
LABEL_COLUMNS = ("label", "class", "category", "classname")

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
    elif path.suffix.lower() in (".csv", ".tsv"):
        samples = _from_table(path)
    else:
        samples = [Sample(image, image.absolute().parent.name) for image in files.read_list(path)]
    if not samples:
        raise EdgeAdaptError(f"{path} holds no labelled images: expected a subfolder per class, a list or a CSV")
    if not any(sample.path.exists() for sample in samples):
        raise EdgeAdaptError(f"none of the images in {path} exists, such as {samples[0].path}")
    return [Sample(sample.path, files.tidy_name(sample.label)) for sample in samples]


def class_names(samples: Sequence[Sample]) -> list[str]:
    """The default class order: sorted by code point, as torchvision's ImageFolder has it."""
    return sorted({sample.label for sample in samples})


def _from_folders(root: Path) -> list[Sample]:
    entries = [entry for entry in sorted(root.iterdir()) if not files.is_hidden(entry.name)]
    if not any(entry.is_dir() for entry in entries):
        return []
    samples = []
    for entry in entries:
        if not entry.is_dir():
            log.warning("skipped %s: not in a class folder", entry)
            continue
        images = files.images_in(entry)
        if not images:
            raise EdgeAdaptError(f"the class folder {entry} holds no images")
        samples += [Sample(path, entry.name) for path in images]
    return samples


def _from_table(table: Path) -> list[Sample]:
    text = files.read_text(table)
    try:
        # The right separator is the one that leaves an image's name alone in a cell, beside others.
        rows = max(
            (list(csv.reader(io.StringIO(text), delimiter=mark, skipinitialspace=True)) for mark in ",;\t|"),
            key=lambda rows: sum(len(row) > 1 and any(map(_names_image, row)) for row in rows),
        )
    except csv.Error as error:
        raise EdgeAdaptError(f"{table} is not a CSV file: {error}") from error
    first = next((index for index, row in enumerate(rows) if any(map(_names_image, row))), None)
    if first is None:
        raise EdgeAdaptError(f"{table} has no column of image paths")
    path_column, label_column = _columns(table, rows[:first], rows[first])
    samples = []
    for number, row in enumerate(rows[first:], first + 1):
        path, label = (row[column].strip() if column < len(row) else "" for column in (path_column, label_column))
        if _names_image(path) and label:
            samples.append(Sample(files.listed_path(path, table), label))
        elif _names_image(path):
            raise EdgeAdaptError(f"{table} row {number}: {path} has no label")
        elif any(cell.strip() for cell in row):
            log.warning("skipped %s row %d: no image path", table, number)
    return samples


def _names_image(cell: str) -> bool:
    return files.is_image_name(cell.strip())


def _columns(table: Path, above: list[list[str]], first: list[str]) -> tuple[int, int]:
    """The path and label columns: by a header's names, or as the only two columns in use."""
    images = [index for index, cell in enumerate(first) if _names_image(cell)]
    for row in reversed(above):
        names = ["".join(filter(str.isalpha, cell.lower())) for cell in row]
        labels = [names.index(name) for name in LABEL_COLUMNS if name in names]
        paths = [index for index in images if index < len(names) and names[index] in PATH_COLUMNS]
        if labels:
            return (paths or images)[0], labels[0]
    others = [index for index, cell in enumerate(first) if cell.strip() and index != images[0]]
    if len(others) != 1:
        raise EdgeAdaptError(f"{table} needs two columns, or a header that names its 'path' and 'label' columns")
    return images[0], others[0]
