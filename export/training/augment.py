"""Augmentation of whole batches on the training device, with separate random settings for each image.

Images are (n, 3, size, size) floats from 0 to 1. Nothing is mirrored: for some classes that changes the label.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional


def _uniform(x: Tensor, low: float, high: float, channels: int = 1) -> Tensor:
    return low + (high - low) * torch.rand(len(x), channels, 1, 1, device=x.device)


def _grey(x: Tensor) -> Tensor:
    return x.mean(1, keepdim=True)


def _stretched(x: Tensor) -> Tensor:
    low, high = x.amin((1, 2, 3), keepdim=True), x.amax((1, 2, 3), keepdim=True)
    return (x - low) / (high - low + 1e-6)


def reframe(x: Tensor, least_zoom: float, most_turn: float) -> Tensor:
    """A random crop, turned by up to `most_turn` radians, resized back."""
    zoom = (_uniform(x, least_zoom, 1) * _uniform(x, 0.93, 1.07, 2)).clamp(max=1).flatten(1)
    shift = (1 - zoom) * _uniform(x, -1, 1, 2).flatten(1)
    angle = _uniform(x, -most_turn, most_turn).flatten()
    turn = torch.stack([angle.cos(), -angle.sin(), angle.sin(), angle.cos()], 1).unflatten(1, (2, 2))
    grid = functional.affine_grid(torch.cat([turn * zoom[:, None], shift[:, :, None]], 2), list(x.shape), False)
    return functional.grid_sample(x, grid, padding_mode="reflection", align_corners=False)


def _smoothed(x: Tensor, sigma: Tensor) -> Tensor:
    radius = max(2, x.shape[-1] // 56)
    taps = torch.arange(-radius, radius + 1, device=x.device)
    kernel = (-0.5 * (taps / sigma.reshape(-1, 1)) ** 2).softmax(1).repeat_interleave(x.shape[1], 0)
    planes = functional.pad(x, [radius] * 4, "replicate").flatten(0, 1)[None]
    for shaped in (kernel[:, None, None], kernel[:, None, :, None]):
        planes = functional.conv2d(planes, shaped, groups=len(kernel))
    return planes.reshape(x.shape)


def blur(x: Tensor) -> Tensor:
    return _smoothed(x, _uniform(x, 0.3, max(1.2, x.shape[-1] / 100)))


def edges(x: Tensor) -> Tensor:
    """A line drawing: dark where the image has an edge."""
    down, across = torch.gradient(_smoothed(_grey(x), _uniform(x, 0.3, 2) * x.shape[-1] / 224), dim=(2, 3))
    strength = torch.hypot(down, across)
    strength = strength / (strength.mean((2, 3), keepdim=True) + 1e-4)
    return (1 - ((strength - _uniform(x, 0.5, 2)) * _uniform(x, 0.3, 1.5)).clamp(0, 1)).expand_as(x)


def random_convolution(x: Tensor) -> Tensor:
    """New colours and texture on the same shapes (Xu et al., 2021)."""
    filters = torch.randn(3 * len(x), 3, 3, 3, device=x.device)
    planes = functional.pad(x, [1] * 4, "replicate").flatten(0, 1)[None]
    return x.lerp(_stretched(functional.conv2d(planes, filters, groups=len(x)).reshape(x.shape)), _uniform(x, 0.3, 1))


def posterise(x: Tensor) -> Tensor:
    levels = _uniform(x, 2, 6).floor()
    return (blur(x) * levels).round() / levels


def relight(x: Tensor) -> Tensor:
    x = _grey(x).lerp(x, _uniform(x, -0.3, 1.6).clamp(min=0))
    x = x.mean((1, 2, 3), keepdim=True).lerp(x, _uniform(x, 0.5, 1.5))
    return (x * _uniform(x, 0.6, 1.4) * _uniform(x, 0.85, 1.15, 3)).clamp(0, 1)


def noise(x: Tensor) -> Tensor:
    return (x + torch.randn_like(x) * _uniform(x, 0, 0.12)).clamp(0, 1)


def occlude(x: Tensor) -> Tensor:
    places = torch.linspace(0, 1, x.shape[-1], device=x.device)
    near = (places - _uniform(x, 0, 1, 2)).abs() < _uniform(x, 0.08, 0.2)
    return torch.where(near[:, :1] & near[:, 1:].transpose(2, 3), _uniform(x, 0, 1), x)


def _apply(x: Tensor, *choices: tuple[Callable[[Tensor], Tensor], float]) -> Tensor:
    """Apply each change to its share of the images, and at most one of them to any image."""
    draws, start = torch.rand(len(x)), 0.0
    for change, share in choices:
        chosen = ((draws >= start) & (draws < start + share)).nonzero().flatten().to(x.device, non_blocking=True)
        if len(chosen):
            x = x.index_copy(0, chosen, change(x[chosen]))
        start += share
    return x


def weak(x: Tensor) -> Tensor:
    return reframe(x, 0.82, 0)


def strong(x: Tensor) -> Tensor:
    """Another camera, light or style."""
    x = _apply(reframe(x, 0.65, 0.3), (random_convolution, 0.3), (edges, 0.25), (posterise, 0.15))
    return _apply(relight(x), (blur, 0.2), (noise, 0.2), (occlude, 0.3))
