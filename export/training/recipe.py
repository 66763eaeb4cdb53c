"""The recipe behind `edge-adapt train`: SIDDA with strong augmentation, weight averaging and self-training."""

import copy
import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from edge_adapt.images import Preprocessing
from edge_adapt_export.training import augment, ranks
from edge_adapt_export.training.sidda import Losses, SIDDATrainer

AVERAGING = 0.995
QUEUE = 1024
VOTERS = 5


@dataclass(frozen=True)
class Recipe:
    strong: bool = True
    """Strong augmentation, and a moving average of the weights."""
    align: bool = True
    """SIDDA, against the site's images or, without any, against the strongly augmented source."""
    self_train: bool = True
    """Teach a site image's strong view the label of its weak view and that view's neighbours."""
    confidence: float = 0.8
    evening: float = 0.5
    """Pseudo-labels are divided by their class's share to this power, so that no class swallows another."""
    simulated_weight: float = 0.3

    @property
    def uses_site(self) -> bool:
        return self.align or self.self_train


RECIPES = {
    "robust": Recipe(),
    "augmented": Recipe(align=False, self_train=False),
    "sidda": Recipe(strong=False, self_train=False),
    "plain": Recipe(strong=False, align=False, self_train=False),
}


class _SiteLabels(nn.Module):
    """Pseudo-labels for site images, from their own posteriors and those of recent neighbours."""

    features: Tensor
    posteriors: Tensor
    shares: Tensor

    def __init__(self, width: int, classes: int, evening: float) -> None:
        super().__init__()
        self._evening = evening
        self.register_buffer("features", torch.zeros(QUEUE, width))
        self.register_buffer("posteriors", torch.zeros(QUEUE, classes))
        self.register_buffer("shares", torch.full((classes,), 1 / classes))

    @torch.no_grad()
    def forward(self, z: Tensor, logits: Tensor) -> Tensor:
        own = logits.softmax(1)
        self.shares.lerp_(ranks.average(own.mean(0)), 0.05)
        own = functional.normalize(own / (self.shares + 1e-4) ** self._evening, p=1)
        votes = self.posteriors[(z @ self.features.T).topk(VOTERS).indices].mean(1)
        self.features, self.posteriors = (
            torch.cat([z, self.features])[:QUEUE],
            torch.cat([own, self.posteriors])[:QUEUE],
        )
        return functional.normalize(own + votes, p=1)

    def forget(self) -> None:
        """Empty the queue, which differs between ranks, so that a checkpoint of one rank resumes them all."""
        self.features.zero_()
        self.posteriors.zero_()


class RecipeTrainer(SIDDATrainer):
    """Its loaders give uint8 (n, size, size, 3) pixels. `site_loader` may be None."""

    def __init__(
        self,
        model: Any,
        source_loader: Iterable[Any],
        site_loader: Iterable[Any] | None,
        recipe: Recipe,
        preprocessing: Preprocessing,
        classes: int,
        steps: int,
        **options: Any,
    ) -> None:
        self._recipe, self._has_site = recipe, site_loader is not None
        # Without a site, the target batch only signals that the warm-up is over.
        super().__init__(model, source_loader, [torch.empty(0)] if site_loader is None else site_loader, **options)
        self._mean, self._std = (
            torch.tensor(values, device=self.device)[:, None, None]
            for values in (preprocessing.mean, preprocessing.std)
        )
        self._classes = classes
        self._site_labels = _SiteLabels(model.latent_dim, classes, recipe.evening).to(self.device)
        self._average = copy.deepcopy(model) if recipe.strong else model
        self._schedule = torch.optim.lr_scheduler.LambdaLR(
            self.optimizer,
            lambda step: min(1, (step + 1) / (0.03 * steps)) * (0.55 + 0.45 * math.cos(math.pi * step / steps)),
        )

    def _floats(self, pixels: Tensor) -> Tensor:
        return pixels.to(self.device, non_blocking=True).permute(0, 3, 1, 2) / 255

    def _normalised(self, x: Tensor) -> Tensor:
        return ((x - self._mean) / self._std).contiguous(memory_format=torch.channels_last)

    def inputs(self, images: Tensor) -> Tensor:
        return self._normalised(self._floats(images))

    def losses(self, images: Tensor, labels: Tensor, target: Tensor | None) -> Losses:
        recipe, x = self._recipe, self._floats(images)
        on_site = self._has_site and target is not None and recipe.uses_site
        views = [augment.weak(x)] + ([augment.strong(x)] if recipe.strong else [])
        source_views, labels = len(views), labels.repeat(len(views))
        if on_site and target is not None:
            site = self._floats(target)
            views += [augment.weak(site)] + ([augment.strong(site)] if recipe.self_train else [])
        z, logits = self.forward([self._normalised(view) for view in views])
        z = [functional.normalize(part) for part in z]
        source_z, source_logits = torch.cat(z[:source_views]), torch.cat(logits[:source_views])

        if not on_site:
            if target is None or not (recipe.align and recipe.strong):
                return self.supervised(source_logits, labels, None)
            simulated = self.transport(z[0], z[1])
            simulated = simulated._replace(
                divergence=recipe.simulated_weight * simulated.divergence,
                source_potentials=simulated.source_potentials.repeat(2),
            )
            return self.supervised(source_logits, labels, simulated)
        site_z = z[source_views]
        if not recipe.self_train:
            return self.supervised(source_logits, labels, self.transport(source_z, site_z))

        guess = self._site_labels(site_z.detach(), logits[source_views])
        transport = None
        if recipe.align:
            # The source is weighted to the site's class shares, and points carry their class, so that
            # the transport has no reason to move one class onto another.
            known = functional.one_hot(labels, self._classes).float()
            weights = (guess.mean(0) / known.sum(0).clamp(min=1))[labels] + 1e-8
            transport = self.transport(torch.cat([source_z, known], 1), torch.cat([site_z, guess], 1), weights)
        losses = self.supervised(source_logits, labels, transport)
        confidence, label = guess.max(1)
        taught = functional.cross_entropy(logits[-1], label, reduction="none") * (confidence >= recipe.confidence)
        return losses._replace(ce=losses.ce + taught.mean())

    def fit(self, epochs: int = 50) -> list[dict[str, Any]]:
        self._site_labels.forget()
        return super().fit(epochs)

    @torch.no_grad()
    def after_step(self) -> None:
        self._schedule.step()
        if self._average is not self.model:
            steps = self._schedule.last_epoch
            old, new = (
                [tensor for tensor in (*model.parameters(), *model.buffers()) if tensor.is_floating_point()]
                for model in (self._average, self.model)
            )
            torch.optim.swa_utils.get_ema_multi_avg_fn(min(AVERAGING, steps / (steps + 9)))(old, new, None)

    def scored_model(self) -> nn.Module:
        return self._average

    def target_accuracy(self) -> None:
        """Site labels never reach this trainer. `runs` tracks them."""

    def _parts(self) -> dict[str, Any]:
        return super()._parts() | {
            "average": self._average,
            "schedule": self._schedule,
            "site_labels": self._site_labels,
        }
