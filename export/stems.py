"""Choosing the stem that ships, by measuring each precision against fp32 on validation images."""

import logging
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import onnx

from edge_adapt import bundle as members
from edge_adapt import device
from edge_adapt.errors import EdgeAdaptError
from edge_adapt.images import Pixels
from edge_adapt.sessions import open_session
from edge_adapt_export.bank import unit
from edge_adapt_export.calibration import paired_noise
from edge_adapt_export.graphs import precision as convert
from edge_adapt_export.graphs import surgery
from edge_adapt_export.graphs.tracing import serialise

PRECISIONS = ("auto", "int8", "fp16", "fp32")
INT8_RECIPES = ((False, 0), (True, 0), (True, 3))
"""Arguments of `to_int8`, from the fastest stem to the most careful."""
LEAST_COSINE = 0.98
LEAST_AGREEMENT = 0.97
MOST_ACCURACY_LOST = 0.005

log = logging.getLogger(__name__)


class Candidate:
    """A stem in its shipping form, and a session to try it with."""

    def __init__(self, precision: str, model: onnx.ModelProto, layout: surgery.Layout) -> None:
        self.precision, self.site_offset = precision, None
        model = surgery.with_site(model, layout) if layout.adapted else model
        model = convert.to_fp16(model) if precision == "fp16" else model
        if layout.adapted:
            graph, fragment, self.site_offset = surgery.embed_site(model)
            self.members = {members.STEM: graph, members.STEM_INPUT: fragment}
        else:
            self.members = {members.STEM: serialise(model)}
        self._session = open_session(self.members[members.STEM], device.cores())

    def __call__(self, pixels: Pixels) -> np.ndarray:
        return self._session.run(None, {"pixels": pixels[None]})[0][0]


@dataclass(frozen=True)
class Trial:
    """A stem's results on the validation images."""

    stem: Candidate
    x: np.ndarray
    labels: np.ndarray
    predicted: np.ndarray

    @property
    def accuracy(self) -> float:
        return float((self.predicted == self.labels).mean())

    def cosine(self, other: "Trial") -> float:
        return float((unit(self.x) * unit(other.x)).sum(1).mean())

    def agreement(self, other: "Trial") -> float:
        return float((self.predicted == other.predicted).mean())

    def matches(self, exact: "Trial") -> bool:
        one_image = 1 / len(self.labels)
        # An unsure model has many close calls, which any rounding flips: allow a quarter of its error rate.
        noise = one_image * paired_noise(self.predicted, exact.predicted)
        return (
            self.cosine(exact) >= LEAST_COSINE
            and self.agreement(exact) >= min(LEAST_AGREEMENT, 1 - (1 - exact.accuracy) / 4) - one_image
            and self.accuracy >= exact.accuracy - MOST_ACCURACY_LOST - noise
        )


def choose(
    precision: str,
    model: onnx.ModelProto,
    layout: surgery.Layout,
    calibration: Iterable[Pixels],
    exact: Trial,
    attempt: Callable[[Candidate], Trial],
) -> Trial:
    """Return the trial of the asked precision. For `auto` that is int8 if it matches fp32, and otherwise fp32."""
    if precision == "int8" and not layout.convolutional:
        raise EdgeAdaptError("int8 is for stems made mostly of convolutions: use --precision fp32 or fp16")
    if precision == "fp32" or (precision == "auto" and not layout.convolutional):
        return exact
    trials = []
    for stem in _candidates(precision, model, layout, calibration):
        trial = attempt(stem)
        measures = (stem.precision, 100 * trial.agreement(exact), trial.cosine(exact), 100 * trial.accuracy)
        log.info("%s agrees with fp32 on %.1f%% of labels (feature cosine %.3f, accuracy %.1f%%)", *measures)
        if trial.matches(exact):
            return trial
        trials.append(trial)
    if precision == "auto":
        return exact
    log.warning("%s does not match fp32 for this model; --precision auto would choose fp32", precision)
    return max(trials, key=lambda trial: trial.cosine(exact))


def _candidates(
    precision: str, model: onnx.ModelProto, layout: surgery.Layout, calibration: Iterable[Pixels]
) -> Iterator[Candidate]:
    if precision == "fp16":
        yield Candidate("fp16", model, layout)
        return
    folded, frames = surgery.fold_first_stride(model), list(calibration)
    for clip, float_layers in INT8_RECIPES:
        yield Candidate("int8", convert.to_int8(folded, frames, clip, float_layers), layout)
