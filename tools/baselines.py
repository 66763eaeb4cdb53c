"""The methods that edge-adapt is compared with, in PyTorch. Each takes a batch of pixels and returns labels."""

import copy
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from edge_adapt.images import Preprocessing
from edge_adapt.synthetic import blobs
from edge_adapt_export import backbones
from edge_adapt_export.graphs.tracing import Normalise

BATCH = 64


class Frozen:
    """The float model, unchanged."""

    def __init__(self, model: nn.Module, preprocessing: Preprocessing, device: str = "cpu") -> None:
        self.model: Any = copy.deepcopy(model).requires_grad_(False).eval().to(device)
        self.model.to(memory_format=torch.channels_last)
        self._normalise, self._device = Normalise(preprocessing).to(device), device

    def __call__(self, pixels: np.ndarray) -> np.ndarray:
        return self.logits(self._normalise(torch.from_numpy(pixels).to(self._device))).argmax(1).cpu().numpy()

    def logits(self, x: Tensor) -> Tensor:
        return self.model(x)


class BatchStatistics(Frozen):
    """Normalise each batch by its own statistics (Nado et al., 2020)."""

    def __init__(self, model: nn.Module, preprocessing: Preprocessing, device: str = "cpu") -> None:
        super().__init__(model, preprocessing, device)
        self.norms = [module for module in self.model.modules() if isinstance(module, nn.BatchNorm2d)]
        for norm in self.norms:
            norm.track_running_stats, norm.running_mean, norm.running_var = False, None, None


class Tent(BatchStatistics):
    """Batch statistics, and one Adam step on the norms' scales and shifts to lower entropy (Wang et al., 2021)."""

    def __init__(self, model: nn.Module, preprocessing: Preprocessing, device: str = "cpu", step: float = 1e-3) -> None:
        super().__init__(model, preprocessing, device)
        self._optimiser = torch.optim.Adam([p.requires_grad_() for norm in self.norms for p in norm.parameters()], step)

    def logits(self, x: Tensor) -> Tensor:
        logits = self.model(x)
        self._optimiser.zero_grad()
        _entropy(logits).mean().backward()
        self._optimiser.step()
        return logits


class T3A(Frozen):
    """Classify by the mean of each class's `step` surest features so far (Iwasawa and Matsuo, 2021)."""

    def __init__(self, model: nn.Module, preprocessing: Preprocessing, device: str = "cpu", step: float = 100) -> None:
        super().__init__(model, preprocessing, device)
        example = self._normalise(torch.from_numpy(blobs(preprocessing.size, 2)).to(device))
        self._keep, (self._encoder, self._classifier) = int(step), backbones.separate(self.model, example)
        self._supports = self._classifier.weight
        self._logits = self._classifier(self._supports)

    def logits(self, x: Tensor) -> Tensor:
        z = self._encoder(x)
        supports, logits = torch.cat([self._supports, z]), torch.cat([self._logits, self._classifier(z)])
        order = _entropy(logits).argsort()
        members = nn.functional.one_hot(logits[order].argmax(1), logits.shape[1])
        kept = (members.cumsum(0) * members).sum(1) <= self._keep
        self._supports, self._logits = supports[order][kept], logits[order][kept]
        templates = members[kept].T.float() @ nn.functional.normalize(self._supports)
        return z @ nn.functional.normalize(templates).T


def _entropy(logits: Tensor) -> Tensor:
    return -(logits.float().softmax(1) * logits.float().log_softmax(1)).sum(1)
