"""Batches of pixels for training."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import torch
from torch import Tensor
from tqdm import tqdm

from edge_adapt import device
from edge_adapt.datasets import Sample
from edge_adapt.images import Pixels, Preprocessing
from edge_adapt.prefetch import prefetch
from edge_adapt_export.data import Reader
from edge_adapt_export.training import ranks

CACHE_SHARE = 0.2
"""Decoded images are kept if they fit this share of the free memory, and otherwise decoded as needed."""


class ImageSet:
    """The readable images among some samples. A label that is not in `labels` becomes -1."""

    def __init__(self, samples: Sequence[Sample], labels: Sequence[str], preprocessing: Preprocessing) -> None:
        self.preprocessing = preprocessing
        self._decoders = ThreadPoolExecutor(max(1, device.cores() // ranks.count()))
        keep = (
            len(samples) * 3 * preprocessing.size**2 < CACHE_SHARE * psutil.virtual_memory().available / ranks.count()
        )
        self.samples: list[Sample] = []
        self._cache: dict[Path, Pixels] = {}
        decoded = self._decoders.map(Reader(preprocessing).pixels, [sample.path for sample in samples])
        for sample, pixels in zip(tqdm(samples, "reading", leave=False, disable=None), decoded, strict=True):
            if pixels is not None:
                self.samples.append(sample)
                if keep:
                    self._cache[sample.path] = pixels
        indices = {label: index for index, label in enumerate(labels)}
        self.labels = torch.tensor([indices.get(sample.label, -1) for sample in self.samples], dtype=torch.long)

    def __len__(self) -> int:
        return len(self.samples)

    def batch(self, indices: Tensor) -> tuple[Tensor, Tensor]:
        paths = [self.samples[index].path for index in indices.tolist()]
        rows = (
            map(self._cache.__getitem__, paths) if self._cache else self._decoders.map(self.preprocessing.pixels, paths)
        )
        return torch.from_numpy(np.stack(list(rows))), self.labels[indices]

    def in_order(self, size: int = 128, most: int | None = None) -> "Batches":
        """Every image, or `most` of them evenly spread."""
        step = -(-len(self) // (most or len(self)))
        return Batches(self, torch.arange(0, len(self), step).split(size))


class Batches:
    """A loader. Batches are decoded and pinned on other threads while the device works."""

    def __init__(self, images: ImageSet, batches: Sequence[Tensor]) -> None:
        self._images, self.batches = images, batches

    def __len__(self) -> int:
        return len(self.batches)

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        return (batch for [batch] in prefetch(map(self._load, self.batches), 4))

    def _load(self, indices: Tensor) -> tuple[Tensor, Tensor]:
        pixels, labels = self._images.batch(indices)
        return pixels.pin_memory() if torch.cuda.is_initialized() and ranks.count() == 1 else pixels, labels


def draw(images: ImageSet, steps: int, size: int, balanced: bool) -> Sequence[Tensor]:
    """Random batches, from the global generator. `balanced` draws every class equally often."""
    weights = 1 / images.labels.bincount()[images.labels] if balanced else torch.ones(len(images))
    return torch.multinomial(weights, steps * size, replacement=True).split(size)
