"""SIDDA: Sinkhorn dynamic domain adaptation (Pandya, Patel, Nord, Walmsley and Ćiprijanović, 2025).

    L = CE / (2 η₁²) + S_σ(z_source, z_target) / (2 η₂²) + log(η₁ η₂)

Features are scaled to unit length for the transport: on raw ones it shrinks them instead of aligning them.
"""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from tqdm import tqdm

from edge_adapt.errors import EdgeAdaptError
from edge_adapt_export.training import ranks
from edge_adapt_export.training.transport import Transport, sinkhorn

LEAST_ETA1 = 1e-3
LEAST_ETA_RATIO = 0.25
WEIGHTING_ROUNDS = 3


class Losses(NamedTuple):
    ce: Tensor
    accuracy: Tensor
    transport: Transport | None = None


class _Network(nn.Module):
    """One forward call for features and logits, which is what DistributedDataParallel needs."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        z = self.model.encode(x)
        return z.float(), self.model.classify(z).float()


def unpack(batch: Any) -> tuple[Tensor, Tensor | None]:
    """A batch's images, and its labels if it has any."""
    return (batch, None) if isinstance(batch, Tensor) else (batch[0], batch[1] if len(batch) > 1 else None)


class SIDDATrainer:
    """Trains any module with `encode`, `classify` and `latent_dim`.

    Args:
        source_loader: Batches of images and labels.
        target_loader: Batches of images. Labels, if it has them, only feed `tgt_acc`.
        lr: AdamW's step. The default suits a small network trained from nothing; a pretrained one wants 5e-5.
        warmup_epochs: Epochs of cross-entropy alone, in which η does not move.
        sigma_scale, sigma_floor: σ = max(scale · the largest source-to-target distance, floor).
        grad_clip: The largest gradient norm.
        use_potentials: Weight each source image's cross-entropy by softmax(-f / τ) of its potential f.
        potential_temperature: That τ.
        weight_ot: Weight the transport's own points in the same way.
        ot_ema_momentum: Those weights start uniform and take three moving-average steps on the same batch,
            because weights kept from the last batch would fall on unrelated images.
        device: By default CUDA, else MPS, else the CPU.
        eta_lr: The step for η₁ and η₂. By default, `lr`.
        mixed_precision: By default, on for CUDA.
    """

    def __init__(
        self,
        model: nn.Module,
        source_loader: Iterable[Any],
        target_loader: Iterable[Any],
        lr: float = 1e-2,
        weight_decay: float = 1e-3,
        warmup_epochs: int = 0,
        sigma_scale: float = 0.05,
        sigma_floor: float = 0.01,
        grad_clip: float = 10.0,
        use_potentials: bool = False,
        potential_temperature: float = 1.0,
        weight_ot: bool = False,
        ot_ema_momentum: float = 0.9,
        device: str | None = None,
        *,
        eta_lr: float | None = None,
        mixed_precision: bool | None = None,
    ) -> None:
        if missing := [name for name in ("encode", "classify", "latent_dim") if not hasattr(model, name)]:
            raise EdgeAdaptError(f"the model has no {missing[0]}: SIDDA needs encode, classify and latent_dim")
        if not (potential_temperature > 0 and sigma_floor > 0 and 0 <= ot_ema_momentum <= 1):
            raise EdgeAdaptError("potential_temperature and sigma_floor must be positive, and ot_ema_momentum 0 to 1")
        self.device = ranks.pick_device(device)
        self.model = model.to(self.device)
        self.source_loader, self.target_loader = source_loader, target_loader
        self.warmup_epochs, self.grad_clip = warmup_epochs, grad_clip
        self.sigma_scale, self.sigma_floor = sigma_scale, sigma_floor
        self.use_potentials, self.potential_temperature = use_potentials, potential_temperature
        self.weight_ot, self.ot_ema_momentum = weight_ot, ot_ema_momentum
        self.history: list[dict[str, Any]] = []

        self.eta = nn.Parameter(torch.ones(2, device=self.device))
        self.optimizer = torch.optim.AdamW(model.parameters(), lr=lr, weight_decay=weight_decay)
        self.optimizer.add_param_group(
            {"params": [self.eta], "lr": lr if eta_lr is None else eta_lr, "weight_decay": 0}
        )
        self.network: nn.Module = _Network(model)
        if ranks.active():
            self.network = nn.parallel.DistributedDataParallel(self.network)
        cuda = self.device.type == "cuda"
        self._mixed = cuda if mixed_precision is None else mixed_precision
        self._half = torch.float16 if cuda and not torch.cuda.is_bf16_supported(False) else torch.bfloat16
        self._scaler = torch.amp.GradScaler(self.device.type, enabled=self._mixed and self._half == torch.float16)

    def fit(self, epochs: int = 50) -> list[dict[str, Any]]:
        """Train for `epochs` more epochs. Return the history of all so far, one dict each."""
        for _ in range(epochs):
            self.history.append(self._epoch(len(self.history) + 1))
        return self.history

    def evaluate(self, loader: Iterable[Any], domain: str = "source") -> dict[str, Any]:
        _, logits, labels = self.outputs(loader)
        if labels is None:
            raise EdgeAdaptError(f"the {domain} loader has no labels to score against")
        accuracy = (logits.argmax(1) == labels).float().mean().item()
        return {"domain": domain, "accuracy": accuracy, "n_samples": len(labels)}

    @torch.no_grad()
    def outputs(self, loader: Iterable[Any]) -> tuple[Tensor, Tensor, Tensor | None]:
        """The features, logits and any labels of a whole loader, leaving training undisturbed."""
        network, training = _Network(self.scored_model()), self.model.training
        rows = []
        with torch.random.fork_rng([]), self.autocast():
            network.eval()
            for images, labels in map(unpack, loader):
                rows.append((*(part.cpu() for part in network(self.inputs(images))), labels))
            self.model.train(training)
        if not rows:
            raise EdgeAdaptError("the loader is empty")
        z, logits, labelled = zip(*rows, strict=True)
        return torch.cat(z), torch.cat(logits), None if labelled[0] is None else torch.cat(labelled).cpu()

    def _epoch(self, number: int) -> dict[str, Any]:
        self.model.train()
        aligning = number > self.warmup_epochs
        targets = _endless(self.target_loader) if aligning else itertools.repeat(None)
        batches = tqdm(self.source_loader, f"epoch {number}", leave=False, disable=True if ranks.rank() else None)
        rows = [self._step(source, target) for source, target in zip(batches, targets, strict=False)]
        if not rows:
            raise EdgeAdaptError("the source loader is empty")
        ce, da, total, accuracy, sigma, potential = ranks.average(torch.stack(rows).mean(0)).tolist()
        if not torch.tensor(total).isfinite():
            raise EdgeAdaptError(f"the loss is not finite in epoch {number}: lower the step size")
        eta1, eta2 = self.eta.tolist()
        return {
            "epoch": number,
            "ce_loss": ce,
            "da_loss": da,
            "total_loss": total,
            "src_acc": accuracy,
            "tgt_acc": self.target_accuracy(),
            "eta1": eta1,
            "eta2": eta2,
            "sigma": sigma,
            "mean_potential": potential if self.use_potentials else 0.0,
        }

    def _step(self, source: Any, target: Any) -> Tensor:
        images, labels = source[:2]
        ce, accuracy, transport = self.losses(
            images, labels.to(self.device), None if target is None else unpack(target)[0]
        )
        total, zero = ce, ce.new_zeros(())
        da, sigma, potential = zero, zero, zero
        if transport:
            da, sigma, potential = (transport.divergence, zero + transport.sigma, transport.source_potentials.mean())
            total = (torch.stack([ce, da]) / (2 * self.eta**2)).sum() + self.eta.prod().log()

        self.optimizer.zero_grad()
        self._scaler.scale(total).backward()
        if self.eta.grad is not None:
            ranks.average(self.eta.grad)
        self._scaler.unscale_(self.optimizer)
        nn.utils.clip_grad_norm_([*self.model.parameters(), self.eta], self.grad_clip)
        self._scaler.step(self.optimizer)
        self._scaler.update()
        with torch.no_grad():
            self.eta[0].clamp_(min=LEAST_ETA1)
            self.eta[1].clamp_(min=LEAST_ETA_RATIO * self.eta[0])
        self.after_step()
        return torch.stack([ce, da, total, accuracy, sigma, potential]).detach()

    def losses(self, images: Tensor, labels: Tensor, target: Tensor | None) -> Losses:
        """One batch's losses. Both domains go through as one batch, so they share normalisation statistics."""
        z, logits = self.forward([self.inputs(part) for part in (images, target) if part is not None])
        transport = None if target is None else self.transport(*(functional.normalize(part) for part in z))
        return self.supervised(logits[0], labels, transport)

    def forward(self, batches: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        with self.autocast():
            z, logits = self.network(torch.cat(batches))
        sizes = [len(batch) for batch in batches]
        return list(z.flatten(1).split(sizes)), list(logits.split(sizes))

    def supervised(self, logits: Tensor, labels: Tensor, transport: Transport | None) -> Losses:
        each = functional.cross_entropy(logits, labels, reduction="none")
        weights = self._closeness(transport.source_potentials) if transport and self.use_potentials else 1 / len(each)
        return Losses((each * weights).sum(), (logits.argmax(1) == labels).float().mean(), transport)

    def transport(self, source: Tensor, target: Tensor, source_weights: Tensor | None = None) -> Transport:
        a = source.new_ones(len(source)) if source_weights is None else source_weights
        a, b = a / a.sum(), target.new_full((len(target),), 1 / len(target))
        for _ in range(WEIGHTING_ROUNDS if self.weight_ot else 0):
            trial = sinkhorn(source.detach(), target.detach(), self.sigma_scale, self.sigma_floor, a, b)
            a = a.lerp(self._closeness(trial.source_potentials), 1 - self.ot_ema_momentum)
            b = b.lerp(self._closeness(trial.target_potentials), 1 - self.ot_ema_momentum)
        return sinkhorn(source, target, self.sigma_scale, self.sigma_floor, a, b)

    def _closeness(self, potentials: Tensor) -> Tensor:
        return (-potentials / self.potential_temperature).softmax(0)

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, self._half, enabled=self._mixed)

    def inputs(self, images: Tensor) -> Tensor:
        """A loader's images as the model takes them."""
        return images.to(self.device, non_blocking=True)

    def scored_model(self) -> nn.Module:
        return self.model

    def after_step(self) -> None:
        """For subclasses that keep a schedule or an average."""

    def target_accuracy(self) -> float | None:
        with torch.random.fork_rng([]):
            _, labels = unpack(next(_endless(self.target_loader)))
        return None if labels is None else self.evaluate(self.target_loader, "target")["accuracy"]

    def state_dict(self) -> dict[str, Any]:
        parts = {name: part.state_dict() for name, part in self._parts().items()}
        return parts | {"eta": self.eta.detach(), "history": self.history}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, part in self._parts().items():
            part.load_state_dict(state[name])
        self.eta.data.copy_(state["eta"])
        self.history = list(state["history"])

    def _parts(self) -> dict[str, Any]:
        return {"model": self.model, "optimizer": self.optimizer, "scaler": self._scaler}


def _endless(loader: Iterable[Any]) -> Iterator[Any]:
    while True:
        batch = None
        for batch in loader:
            yield batch
        if batch is None:
            raise EdgeAdaptError("the target loader is empty")
