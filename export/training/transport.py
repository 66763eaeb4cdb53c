"""The Sinkhorn divergence between two batches of features, as SIDDA uses it."""

from typing import NamedTuple

import torch
from geomloss import SamplesLoss
from torch import Tensor


class Transport(NamedTuple):
    divergence: Tensor
    sigma: float
    source_potentials: Tensor
    """Detached, like `target_potentials`. Low where a point is already close to the other batch."""
    target_potentials: Tensor


def sinkhorn(
    source: Tensor,
    target: Tensor,
    sigma_scale: float,
    sigma_floor: float,
    source_weights: Tensor | None = None,
    target_weights: Tensor | None = None,
) -> Transport:
    """S(a, b) = OT(a, b) - OT(a, a) / 2 - OT(b, b) / 2 for the cost |x - y|² / 2, on (n, d) and (m, d) points.

    The blur is σ = max(scale · max |x - y|, floor). Weights are normalised here, and uniform by default.
    """
    # geomloss gives NaN in half precision, and leaves gradients switched on.
    with torch.autocast(source.device.type, enabled=False), torch.set_grad_enabled(torch.is_grad_enabled()):
        source, target = source.float(), target.float()
        reach = torch.cdist(source.detach(), target.detach()).max().item()
        sigma = max(sigma_scale * reach, sigma_floor)
        a = source.new_ones(len(source)) if source_weights is None else source_weights
        b = target.new_ones(len(target)) if target_weights is None else target_weights
        a, b = a / a.sum(), b / b.sum()
        # No two points are further apart than twice `reach`. geomloss's own estimate fails when they coincide.
        solver = SamplesLoss(p=2, blur=sigma, diameter=2 * max(reach, sigma), potentials=True, backend="tensorized")
        f, g = (potentials.flatten() for potentials in solver(a, source, b, target))
        return Transport((a * f).sum() + (b * g).sum(), sigma, f.detach(), g.detach())
