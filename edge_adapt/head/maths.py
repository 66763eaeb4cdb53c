"""AdaPAC (Karimi and Dibeklioğlu, Neurocomputing 650, 2025) and the neighbour vote, as pure functions.

Named tensors go in and come out. Shapes never depend on values, so the exporter can trace `answer`
and `update`, gradients included, into ONNX graphs. `docs/formats.md` lists the tensors.

Shapes: n frames, d features, c classes, k prototype slots a class, m memory slots.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from edge_adapt.head import NEIGHBOURS, WEIGHT

Tensors = dict[str, Tensor]
Stages = Callable[[Tensors, Tensor], Tensor]
"""The backbone's last stages, from the stem's output to pooled features, when the head holds them."""

ABSENT = -1e4
"""The logit of a masked entry. It is finite so that a fully masked row gives no NaN."""
VOTE_FLOOR = 0.05
TYPICAL_MARGIN = 3.0
"""The exporter scales the logits so that the best leads the next by this much on a typical source image."""
LEARN_THRESHOLD = 0.6
INSTANCE_TEMPERATURE = 0.1
INSTANCE_POSITIVES = 3
MOMENTUM = 0.5
PULL_TO_SOURCE = 0.02


class Encoding(NamedTuple):
    base: Tensor
    """(n, d) pooled features."""
    logits: Tensor
    """(n, c) the frozen classifier's, from those."""
    adapted: Tensor
    """(n, d) the features after the residual network."""
    key: Tensor
    """Unit vectors by which neighbours are found. The residual network does not move them."""


def unit(x: Tensor) -> Tensor:
    # A floor, not an added epsilon, which the ONNX optimiser would take for zero and remove.
    return x * torch.rsqrt((x * x).sum(-1, keepdim=True).clamp(min=1e-12))


def views(t: Tensors, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the pooled features, the residual network's input, and the neighbour key.

    Columns of `x` past the pooled features are an earlier stage's, which keep detail that the last drops.
    """
    width = t["classifier"].shape[1]
    base, standard = x[:, :width], (x - t["centre"]) / t["spread"]
    if x.shape[1] == width:
        return base, standard, unit(base)
    detail = t["detail_weight"] * unit(standard[:, width:])
    return base, torch.cat([standard[:, :width], detail], 1), unit(torch.cat([unit(base), detail], 1))


def encode(t: Tensors, x: Tensor, stages: Stages | None = None) -> Encoding:
    base, inputs, key = views(t, stages(t, x) if stages else x)
    hidden = torch.tanh(inputs @ t[WEIGHT + "hidden"])
    residual = hidden @ t[WEIGHT + "output"] + 0.1 * t[WEIGHT + "shift"]
    return Encoding(base, classify(t, base), base + residual * t["spread"][0], key)


def classify(t: Tensors, features: Tensor) -> Tensor:
    return features @ t["classifier"].T + t["classifier_bias"]


def class_scores(t: Tensors, frame: Encoding, similarity: Tensor) -> Tensor:
    """The frozen classifier's logits, less what the head, the neighbours and the `handicap` hold against each class.

    Site evidence counts against the classifier's label only as far as the memory knows that class (`head_trust`
    and `vote_trust`), so a rare class keeps its frames. It counts at least as much against every other class,
    or one that the memory hardly knows would win by default.
    """
    change, start = classify(t, frame.adapted) - frame.logits, frame.logits - t["handicap"]
    usable = (similarity < t["repeat_similarity"]) * t["memory_filled"]
    closeness, neighbours = (similarity + ABSENT * (1 - usable)).topk(NEIGHBOURS)
    votes = (t["memory_posteriors"][neighbours] * (closeness > -2)[:, :, None]).mean(1)
    vote = t["vote_weight"] * torch.log(votes + VOTE_FLOOR)
    winner = (start + change + vote).argmax(1, keepdim=True)
    own = frame.logits.argmax(1, keepdim=True)
    head_trust, vote_trust = (torch.maximum(t[name], t[name][own]) for name in ("head_trust", "vote_trust"))
    return start + head_trust * (change - change.gather(1, winner)) + vote_trust * (vote - vote.amax(1, keepdim=True))


def prototype_similarity(t: Tensors, features: Tensor) -> Tensor:
    """(n, c, k) cosine similarity to every prototype. Unused slots get `ABSENT`."""
    classes, slots, width = t["prototypes"].shape
    cosine = unit(features) @ t["prototypes"].reshape(-1, width).T
    return cosine.reshape(-1, classes, slots) + ABSENT * (t["cluster_size"] == 0)


def mixture_posterior(t: Tensors, cosine: Tensor, log_prior: Tensor) -> Tensor:
    """(n, c) posterior of a Gaussian mixture over the prototypes, summed by class.

        p(cluster | z) ∝ prior(class) exp(-|z - μ|² / σ²),  where |z - μ|² = 2 - 2 cos

    σ² is the clusters' mean squared radius, shared by all. The paper divides it by d, which
    saturates the posterior. The prior is the frame's own class scores.
    """
    shared = (t["cluster_variance"] * t["cluster_size"]).sum() / t["cluster_size"].sum()
    return (torch.logsumexp(2 * (cosine - 1) / shared, 2) + log_prior).softmax(1)


def prototype_loss(cosine: Tensor, temperature: Tensor, target: Tensor) -> Tensor:
    """(n,) -log of the share of exp((cos - 1) / τ) that falls on the `target` (n, c) class's prototypes.

    Subtracting 1 stops a cluster with a low temperature τ from attracting every frame.
    """
    logits = torch.logsumexp((cosine - 1) / temperature, 2)
    return torch.logsumexp(logits, 1) - (logits * target).sum(1)


def instance_loss(z: Tensor, memory: Tensor, reliable: Tensor) -> Tensor:
    """(n,) -log of the share of exp(z·m / τ), over the reliable memory, that falls on the nearest few."""
    logits = z @ memory.T / INSTANCE_TEMPERATURE + ABSENT * (1 - reliable)
    nearest = memory[logits.detach().topk(INSTANCE_POSITIVES).indices]
    positives = (z[:, None] * nearest).sum(2) / INSTANCE_TEMPERATURE
    return torch.logsumexp(logits, 1) - torch.logsumexp(positives, 1)


def layer_weights(reliable: list[Tensor], unreliable: list[Tensor]) -> Tensor:
    """Reliable weight regularisation: each tensor's cosine between the two gradients, scaled to 0..1."""
    pairs = zip(reliable, unreliable, strict=True)
    cosines = torch.stack([(unit(a.reshape(-1)) * unit(b.reshape(-1))).sum() for a, b in pairs])
    return (cosines - cosines.amin(0)) / (cosines.amax(0) - cosines.amin(0)).clamp(min=1e-12)


def answer(t: Tensors, stages: Stages | None = None) -> Tensors:
    """Classify the frames `x` with the head and memory as they stand."""
    frame = encode(t, t["x"], stages)
    similarity = (t["memory_keys"] @ frame.key.T).T  # This way round, the memory is not repacked.
    scores = class_scores(t, frame, similarity)
    cosine = prototype_similarity(t, frame.base)
    label = scores.argmax(1, keepdim=True)
    # The vote widens margins. Scale that back out, so that the frozen model's calibration holds.
    widening = -t["vote_weight"] * t["vote_trust"].mean(0) * torch.log(torch.tensor(VOTE_FLOOR / (1 + VOTE_FLOOR)))
    sharpness = t["sharpness"] * TYPICAL_MARGIN / (TYPICAL_MARGIN + widening)
    return {
        "probabilities": (scores * sharpness).softmax(1),
        "posteriors": scores.softmax(1),
        "support": mixture_posterior(t, cosine, scores).gather(1, label)[:, 0],
        "nearest_prototype": cosine.amax((1, 2)),
        "nearest_memory": (similarity * t["memory_filled"]).amax(1),
        "keys": frame.key,
        "classifier_label": frame.logits.argmax(1),
    }


def update(t: Tensors, stages: Stages | None = None) -> Tensors:
    """Label the remembered frames `x` afresh and take one gradient step on them.

    Reliable frames are pulled to their class's prototypes, with each class weighing about the same,
    while the source frames `replay` are held in place. Unreliable frames are pulled to their nearest
    reliable ones, each tensor taking as much of that gradient as agrees with the first.
    """
    names = sorted(name for name in t if name.startswith(WEIGHT))
    weights = [t[name].detach().requires_grad_() for name in names]
    with torch.enable_grad():
        learning = t | dict(zip(names, weights, strict=True))
        frame = encode(learning, t["x"], stages)
        cosine = prototype_similarity(t, frame.adapted)

        fixed = Encoding(*(part.detach() for part in frame))
        scores = class_scores(t, fixed, fixed.key @ t["memory_keys"].T)
        target = (scores.argmax(1, keepdim=True) == torch.arange(scores.shape[1], device=scores.device)).float()
        support = (mixture_posterior(t, cosine.detach(), scores) * target).sum(1)
        reliable = (support >= LEARN_THRESHOLD) * t["x_filled"]
        unreliable = (t["x_filled"] - reliable) * (t["memory_reliable"].sum() >= INSTANCE_POSITIVES)
        even = reliable / (target @ (target * reliable[:, None]).sum(0) + 4)

        prototypes = _mean(prototype_loss(cosine, t["cluster_temperature"], target), even)
        moved = encode(learning, t["replay"], stages).adapted - t["replay_features"]
        anchored = prototypes + t["replay_weight"] * ((moved / t["spread"][0]) ** 2).sum(1).mean(0)
        instances = _mean(instance_loss(unit(frame.adapted), t["memory_embeddings"], t["memory_reliable"]), unreliable)
        first = list(torch.autograd.grad(anchored, weights, retain_graph=True))
        second = list(torch.autograd.grad(instances, weights))

    agreement = layer_weights(first, second)
    stepped: Tensors = {}
    for index, name in enumerate(names):
        short = name.removeprefix(WEIGHT)
        step = t["step_size"] * (first[index] + t["instance_weight"] * agreement[index] * second[index])
        step = step * (t["limit." + short] * torch.rsqrt((step * step).sum().clamp(min=1e-20))).clamp(max=1)
        velocity = MOMENTUM * t["velocity." + short] + t["rate"] * step
        pull = PULL_TO_SOURCE * t["novelty"] * (t["start." + short] - t[name])
        stepped |= {name: t[name] - velocity + pull, "velocity." + short: velocity}

    guarded = classify(t, encode(t | stepped, t["guard"], stages).adapted)
    return {f"new_{name}": value for name, value in stepped.items()} | {
        "posteriors": scores.softmax(1),
        "embeddings": unit(fixed.adapted),
        "reliable": reliable,
        "losses": torch.stack([prototypes.detach(), instances.detach()]),
        "guard_answers": guarded.argmax(1),
    }


def _mean(values: Tensor, weights: Tensor) -> Tensor:
    return (values * weights).sum() / weights.sum().clamp(min=1e-6)
