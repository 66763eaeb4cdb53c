"""The head as it leaves the workstation: its starting weights, its thresholds and its guard frames."""

from typing import NamedTuple

import numpy as np
import torch
from sklearn.utils.extmath import randomized_svd
from torch import nn

from edge_adapt import bundle as members
from edge_adapt.adaptation.learner import BATCH, Learner
from edge_adapt.adaptation.tuning import Tuning
from edge_adapt.archive import Arrays
from edge_adapt.head import ANSWER_ROWS, maths
from edge_adapt.head.stages import PREFIX
from edge_adapt_export.bank import build_bank, unit
from edge_adapt_export.calibration import fit_sharpness
from edge_adapt_export.graphs.tracing import trace_head

HIDDEN = 128
STEP_LIMIT = 0.22
STAGE_STEP_LIMIT = 5e-4
"""The longest step of a backbone's own tensor, as a share of its norm."""
UNKNOWN_PERCENTILE = 1
REPEAT_DISTANCE = 0.2
"""A frame repeats another within this share of the usual distance from a source image to its nearest."""


class Features(NamedTuple):
    """Pooled features, followed by the earlier stage's where the stem gives them."""

    x: np.ndarray
    labels: np.ndarray


def linear_arrays(classifier: nn.Linear) -> tuple[np.ndarray, np.ndarray]:
    weight = classifier.weight.detach().numpy()
    return weight, np.zeros(len(weight), np.float32) if classifier.bias is None else classifier.bias.detach().numpy()


def logits_of(classifier: nn.Linear, x: np.ndarray) -> np.ndarray:
    weight, bias = linear_arrays(classifier)
    return x[:, : weight.shape[1]] @ weight.T + bias


def build_head(classifier: nn.Linear, source: Features, validation: Features) -> Arrays:
    """Every tensor that `maths` needs from the bundle, except the guard frames and any stages."""
    weight, bias = linear_arrays(classifier)
    classes, width = weight.shape
    logits = logits_of(classifier, validation.x)
    runner_up, best = np.partition(logits, -2, axis=1)[:, -2:].T
    # Only ever softened: sharpening an unsure model would make its guesses look reliable.
    scale = min(1.0, maths.TYPICAL_MARGIN / max(float(np.median(best - runner_up)), 1e-6))

    centre, deviation = source.x.mean(0), source.x.std(0)
    spread = deviation + 0.01 * deviation.mean() + 1e-6
    spread[:width] = np.linalg.norm(source.x[:, :width] - centre[:width], axis=1).mean() + 1e-6
    head = build_bank(source.x[:, :width], source.labels, classes) | {
        "classifier": weight * scale,
        "classifier_bias": bias * scale,
        "sharpness": np.array(fit_sharpness(logits, validation.labels) / scale),
        "centre": centre,
        "spread": spread,
    }
    tensors = {name: torch.tensor(value) for name, value in head.items()}
    tensors["detail_weight"] = torch.tensor(Tuning.detail_weight)
    _, inputs, keys = (view.numpy() for view in maths.views(tensors, torch.tensor(source.x[:4096])))

    nearest = (unit(validation.x[:, :width]) @ head["prototypes"].reshape(-1, width).T).max(1)
    # The lowest few of a small validation set say little about the tail, so leave it room.
    slack = nearest.std() * 10 / len(nearest) ** 0.5 if len(nearest) > 1 else 1
    head["known_similarity"] = np.array(np.percentile(nearest, UNKNOWN_PERCENTILE) - slack)
    head["typical_similarity"] = np.array([nearest.mean(), nearest.std() + 1e-4])
    similarity = keys[:1024] @ keys[:1024].T - 2 * np.eye(min(len(keys), 1024))
    head["repeat_similarity"] = np.array(min(1 - REPEAT_DISTANCE * (1 - np.median(similarity.max(1))), 0.9995))

    # The hidden layer starts on the source's principal directions, and the output at zero: the identity.
    hidden = randomized_svd(inputs, min(HIDDEN, *inputs.shape), random_state=0)[2].T
    weights = {"hidden": hidden, "output": np.zeros((hidden.shape[1], width)), "shift": np.zeros(width)}
    for name, value in weights.items():
        head |= {f"start.{name}": value, f"limit.{name}": np.array(STEP_LIMIT)}
    return {name: np.asarray(value, np.float32) for name, value in head.items()}


def stage_arrays(stages: nn.Module) -> Arrays:
    """A split head's share of the backbone. As in the paper, its normalisation layers stay frozen."""
    arrays = {}
    for name, tensor in stages.state_dict().items():
        if name in dict(stages.named_parameters()) and tensor.ndim > 1:
            arrays[f"start.{PREFIX}{name}"] = tensor.numpy()
            arrays[f"limit.{PREFIX}{name}"] = (STAGE_STEP_LIMIT * tensor.norm()).numpy()
        else:
            arrays[PREFIX + name] = tensor.numpy()
    return arrays


class _Recorder:
    """Stands where an engine would, to catch the exact inputs that the runtime will give one."""

    name = "recorder"
    inputs: Arrays

    def answer(self, tensors: Arrays) -> Arrays:
        self.inputs = tensors
        return {}

    update = answer


def trace_graphs(head: Arrays) -> dict[str, bytes]:
    """The `onnx` engine's two graphs, for a pooled head."""
    recorder = _Recorder()
    learner = Learner(head, recorder, Tuning(), BATCH + 3)
    learner.answer(head["guard"][:ANSWER_ROWS])
    step = learner.step_inputs(np.arange(1), np.random.default_rng(0), 1.0)
    return {members.ANSWER: trace_head(maths.answer, recorder.inputs), members.UPDATE: trace_head(maths.update, step)}
