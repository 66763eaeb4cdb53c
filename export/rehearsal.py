"""Trying the site statistics on each source domain, where they have nothing to win and must not lose.

They move a site toward the source as a whole. Some models are hurt when one of their own domains is moved so.
"""

import logging
import tempfile
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from edge_adapt import Runtime, evaluation
from edge_adapt.adaptation.tuning import Tuning
from edge_adapt.bundle import Manifest, write_bundle
from edge_adapt.datasets import Sample
from edge_adapt_export.calibration import paired_noise

LEAST_IMAGES = 100
MOST_LOSS = 0.03
STATISTICS_ALONE = Tuning(exposure=False, audit=False, vote_weight=0, crowding_weight=0, swelling_weight=0, step_size=0)

log = logging.getLogger(__name__)


def is_harm(frozen: np.ndarray, adapted: np.ndarray) -> bool:
    """Whether the images that `adapted` marks right are fewer, by more than chance and than `MOST_LOSS`."""
    lost = int(frozen.sum()) - int(adapted.sum())
    return lost > max(MOST_LOSS * len(frozen), 1.5 * paired_noise(frozen, adapted))


def statistics_harm(manifest: Manifest, contents: Mapping[str, bytes], validation: Sequence[Sample]) -> bool:
    """Stream each domain's validation images. A domain is the folder that holds the class folders."""
    domains = defaultdict(list)
    for sample in evaluation.shuffled(validation):
        domains[sample.path.parent.parent].append(sample)
    large = {domain: samples for domain, samples in domains.items() if LEAST_IMAGES <= len(samples) < len(validation)}
    if not large:
        return False
    with tempfile.TemporaryDirectory() as scratch:
        bundle = Path(scratch, "trial.eab")
        write_bundle(bundle, manifest, contents)
        for domain, samples in large.items():
            frozen, adapted = (_marks(bundle, samples, method) for method in ("none", "adapac"))
            if is_harm(frozen, adapted):
                change = (domain.name, 100 * frozen.mean(), 100 * adapted.mean())
                log.warning("site statistics took %s from %.1f%% to %.1f%%, so this bundle has none", *change)
                return True
    return False


def _marks(bundle: Path, samples: Sequence[Sample], method: str) -> np.ndarray:
    with Runtime(bundle, method=method, engine="onnx", provider="cpu", tuning=STATISTICS_ALONE) as runtime:
        answers = zip(runtime.stream(sample.path for sample in samples), samples, strict=True)
        return np.array([getattr(answer, "label", None) == sample.label for answer, sample in answers])
