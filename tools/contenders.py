"""Every method of the accuracy benchmark, as a function from frames to answers."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import baselines
import numpy as np
import torch
from cases import Case, manifest_of

from edge_adapt import Prediction, Runtime
from edge_adapt.adaptation.tuning import Tuning
from edge_adapt.images import Pixels
from edge_adapt_export import backbones

ABLATIONS: dict[str, dict[str, Any]] = {
    "no-statistics": {"blend": 0},
    "no-class-correction": {"class_correction": False},
    "no-exposure": {"exposure": False},
    "no-audit": {"audit": False},
    "no-vote": {"vote_weight": 0},
    "no-crowding-handicap": {"crowding_weight": 0},
    "no-swelling-handicap": {"swelling_weight": 0},
    "no-earlier-stage": {"detail_weight": 0},
    "no-gradient-step": {"step_size": 0},
    "no-instance-loss": {"instance_weight": 0},
    "no-replay": {"replay_weight": 0},
    "no-rare-class-caution": {"rare_class_caution": False},
    "no-shift-scaling": {"scale_by_shift": False},
    "no-repeat-skipping": {"skip_repeats": False},
    "no-unknown-skipping": {"skip_unknown": False},
    "no-drift": {"follow_drift": False},
    "no-guard": {"guard": False},
}
BASELINES: dict[str, Any] = {
    "float": baselines.Frozen,
    "batch-statistics": baselines.BatchStatistics,
    "tent": baselines.Tent,
    "t3a": baselines.T3A,
}
STEPS = {"tent": (3e-4, 1e-3, 3e-3, 1e-2), "t3a": (20, 100, 10**6), "whole-encoder": (1, 3)}
"""What each baseline may choose its step size from. T3A's is the number of features kept for a class."""
METHODS = ("adapac", *BASELINES, "whole-encoder", *ABLATIONS)


class Answers(NamedTuple):
    labels: np.ndarray
    predictions: list[Prediction]
    """Empty for the PyTorch baselines."""
    rollbacks: int = 0


class Machine(NamedTuple):
    engine: str
    device: str
    bfloat16: bool
    """For the PyTorch baselines."""


def answer(case: Case, method: str, step: float | None, frames: Iterator[Pixels], machine: Machine) -> Answers:
    engine, device, bfloat16 = machine
    if method in BASELINES:
        torch.set_num_threads(1)
        options = {} if step is None else {"step": step}
        model = BASELINES[method](_model(case), manifest_of(case.bundle).preprocessing, device, **options)
        batches = iter(lambda: list(itertools.islice(frames, baselines.BATCH)), [])
        with torch.autocast(torch.device(device).type, torch.bfloat16, enabled=bfloat16):
            return Answers(np.concatenate([model(np.stack(batch)) for batch in batches]), [])
    bundle, tuning = case.bundle, Tuning(**ABLATIONS.get(method, {}))
    if method == "whole-encoder":
        if not case.whole_bundle:
            raise SystemExit("whole-encoder needs --whole-bundle")
        bundle, tuning = case.whole_bundle, Tuning(step_limit=step or 1)
    staged = manifest_of(bundle).split is not None
    with Runtime(
        bundle,
        method="none" if method == "frozen" else "adapac",
        engine="torch" if staged else engine,
        head_device=device if staged else "cpu",
        threads=1,
        tuning=tuning,
    ) as runtime:
        predictions = list(runtime.stream(frames))
        labels = {label: index for index, label in enumerate(runtime.labels)}
        answered = [prediction for prediction in predictions if isinstance(prediction, Prediction)]
        rollbacks = sum(status.rollbacks for status in runtime.status().values())
        return Answers(np.array([labels[prediction.label] for prediction in answered]), answered, rollbacks)


@functools.cache
def _model(case: Case) -> torch.nn.Module:
    if not case.weights:
        raise SystemExit("the PyTorch baselines need --weights")
    manifest = manifest_of(case.bundle)
    return backbones.load(manifest.backbone, case.weights, len(manifest.labels), manifest.preprocessing.size)
