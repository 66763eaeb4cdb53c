"""Source images: gathering domains, holding some back, and reading them without keeping them."""

import logging
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import cast

import numpy as np
from tqdm import tqdm

from edge_adapt import files
from edge_adapt.datasets import Sample, class_names, read_dataset
from edge_adapt.errors import EdgeAdaptError, ImageError
from edge_adapt.images import Pixels, Preprocessing
from edge_adapt.prefetch import prefetch

Data = str | Path | Sequence[Sample]
"""A DATA argument, or its samples."""
HELD_BACK = 0.2

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Splits:
    labels: list[str]
    train: list[Sample]
    validation: list[Sample]


def _samples(data: Data) -> list[Sample]:
    samples = read_dataset(data) if isinstance(data, str | Path) else data
    return [Sample(sample.path.resolve(), sample.label) for sample in samples]


def gather(
    source: Data | Sequence[Data],
    validation: Data | None = None,
    labels: Sequence[str] | str | Path | None = None,
    seed: int = 0,
) -> Splits:
    """Join the source domains. Without `validation`, hold back a fifth of each class."""
    single = isinstance(source, str | Path) or all(isinstance(entry, Sample) for entry in source)
    domains = [_samples(domain) for domain in cast(Sequence[Data], [source] if single else source)]
    train = list(dict.fromkeys(sample for domain in domains for sample in domain))
    found = class_names(train)
    names = found if labels is None else read_labels(Path(labels)) if isinstance(labels, str | Path) else list(labels)
    if labels is None:
        _check_spellings(found)
    for number, domain in enumerate(domains, 1):
        if absent := sorted(set(found) - set(class_names(domain))):
            log.warning("source %d has no images of: %s", number, _few(absent))
    held = _samples(validation) if validation is not None else []
    _check_classes(names, found, class_names(held))
    if validation is None:
        held = [sample for group in by_class(train, seed) for sample in group[: int(HELD_BACK * len(group) + 0.6)]]
    paths = {sample.path for sample in held}
    train = [sample for sample in train if sample.path not in paths]
    if emptied := sorted(set(names) - set(class_names(train))):
        raise EdgeAdaptError(f"every source image of {_few(emptied)} is also a validation image")
    if not held:
        raise EdgeAdaptError("there are too few source images to hold any back: give a class two or more")
    return Splits(names, train, held)


def _check_spellings(names: list[str]) -> None:
    seen: dict[str, str] = {}
    for name in names:
        other = seen.setdefault(unicodedata.normalize("NFKC", name).casefold().rstrip("."), name)
        if other != name:
            raise EdgeAdaptError(
                f"the classes {other!r} and {name!r} look like one: spell them alike, or list both with --labels"
            )


def _check_classes(names: list[str], found: list[str], validated: list[str]) -> None:
    if len(set(names)) < len(names):
        raise EdgeAdaptError(f"the labels name a class twice: {next(n for n in names if names.count(n) > 1)}")
    if unknown := sorted({*found, *validated} - set(names)):
        raise EdgeAdaptError(f"the images have classes that the labels lack: {_few(unknown)}")
    if unseen := sorted(set(names) - set(found)):
        raise EdgeAdaptError(f"the source has no images of: {_few(unseen)}")
    if len(names) < 2:
        raise EdgeAdaptError(f"a classifier needs two or more classes, and the source has only {_few(names)}")


def _few(names: Sequence[str]) -> str:
    return ", ".join(names[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else "")


def read_labels(path: Path) -> list[str]:
    """Class names in the model's order, one a line."""
    return [files.tidy_name(line) for line in files.read_text(path).split("\n") if line.strip()]


def by_class(samples: Sequence[Sample], seed: int = 0) -> list[list[Sample]]:
    """Each class's samples, shuffled."""
    groups = defaultdict(list)
    for index in np.random.default_rng(seed).permutation(len(samples)):
        groups[samples[index].label].append(samples[index])
    return [groups[label] for label in sorted(groups)]


def interleaved(samples: Sequence[Sample]) -> list[Sample]:
    """The samples with the classes taking turns, so that any first part is as even as it can be."""
    ranked = [(rank, sample) for group in by_class(samples) for rank, sample in enumerate(group)]
    return [sample for _, sample in sorted(ranked, key=lambda pair: pair[0])]


class Reader:
    """Decodes samples ahead of their use. A broken file is named once and skipped."""

    def __init__(self, preprocessing: Preprocessing) -> None:
        self._preprocessing = preprocessing
        self.broken: set[Path] = set()

    def pixels(self, path: Path) -> Pixels | None:
        if path not in self.broken:
            try:
                return self._preprocessing.pixels(path)
            except ImageError as error:
                self.broken.add(path)
                log.warning("skipped %s: %s", path, error)
        return None

    def read(self, samples: Iterable[Sample], title: str) -> Iterator[tuple[Sample, Pixels]]:
        progress = tqdm(samples, title, unit="image", leave=False, disable=None)
        for [(sample, pixels)] in prefetch(((sample, self.pixels(sample.path)) for sample in progress), 16):
            if pixels is not None:
                yield sample, pixels
