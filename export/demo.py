"""The whole product on scikit-learn's handwritten digits (Alpaydin and Kaynak, UCI), under a drifting camera."""

import logging
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from PIL import Image
from sklearn.datasets import load_digits

from edge_adapt import evaluation
from edge_adapt.datasets import read_dataset
from edge_adapt.images import Pixels, Preprocessing
from edge_adapt_export import faults
from edge_adapt_export.training.runs import Settings, export_run, train

SIZE = 24
NAMES = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")

log = logging.getLogger(__name__)


def drifted(pixels: Pixels, strength: float, rng: np.random.Generator) -> Pixels:
    """A lens that fogs and goes out of focus, on a sensor that gets noisy."""
    return faults.noise(faults.haze(faults.blur(pixels, 3 * strength, rng), strength, rng), 0.3 * strength, rng)


def write_digits(folder: Path) -> None:
    """Write three sets of different digits: `lab`, `installed` with a little drift, and `site` with a lot."""
    digits, rng = load_digits(), np.random.default_rng(0)
    lab, installed, site = np.split(rng.permutation(len(digits.images)), (900, 1100))
    sets: dict[str, tuple[Iterable[int], float]] = {
        "lab": (lab, 0),
        "installed": (installed, 0.25),
        "site": (np.tile(site, 2), 0.9),
    }
    for name, (indices, strength) in sets.items():
        for number, index in enumerate(indices):
            picture = Image.fromarray((digits.images[index] * (255 / 16)).astype(np.uint8))
            pixels = np.asarray(picture.resize((SIZE, SIZE), Image.Resampling.BILINEAR).convert("RGB"))
            path = folder / name / NAMES[digits.target[index]] / f"{number}.png"
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(drifted(pixels, strength, rng)).save(path)


def run(folder: Path) -> str:
    write_digits(folder)
    log.info("1. Training with SIDDA on clean digits and unlabelled ones from a newly installed camera")
    preprocessing = Preprocessing(SIZE, None, (0.5,) * 3, (0.5,) * 3)
    settings = Settings(
        [folder / "lab"], "small", folder / "installed", preprocessing=preprocessing, recipe="sidda", epochs=16
    )
    train(settings, folder / "run", resume=True)
    log.info("2. Exporting")
    export_run(folder / "run", folder / "model.eab")
    log.info("3. Streaming unseen digits from that camera after it has fogged")
    results = evaluation.evaluate(folder / "model.eab", evaluation.shuffled(read_dataset(folder / "site")))
    return evaluation.as_table(results) + "\nThat RAM includes training; `edge-adapt bench` shows a device's."
