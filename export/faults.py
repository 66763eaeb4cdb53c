"""Simulated camera faults, for the demo and the accuracy benchmark."""

from collections.abc import Callable

import numpy as np
from PIL import Image, ImageFilter

from edge_adapt.images import Pixels

Fault = Callable[[Pixels, float, np.random.Generator], Pixels]
"""Degrades an image. Strength 0 leaves it alone and 1 is severe."""


def _clipped(values: np.ndarray) -> Pixels:
    return np.clip(values + 0.5, 0, 255).astype(np.uint8)


def noise(pixels: Pixels, strength: float, rng: np.random.Generator) -> Pixels:
    return _clipped(pixels + rng.standard_normal(pixels.shape, dtype=np.float32) * (25 * strength))


def blur(pixels: Pixels, strength: float, rng: np.random.Generator) -> Pixels:
    radius = strength * len(pixels) / 90
    return np.asarray(Image.fromarray(pixels).filter(ImageFilter.GaussianBlur(radius)))


def haze(pixels: Pixels, strength: float, rng: np.random.Generator) -> Pixels:
    veil = 0.7 * strength
    return _clipped(pixels * np.float32(1 - veil) + 200 * veil)


def dark(pixels: Pixels, strength: float, rng: np.random.Generator) -> Pixels:
    return noise(_clipped(pixels * np.float32(1 - 0.8 * strength)), 0.12 * strength, rng)


def night(pixels: Pixels, strength: float, rng: np.random.Generator) -> Pixels:
    """An infrared camera after dusk: grey and dark."""
    grey = np.asarray(Image.fromarray(pixels).convert("L").convert("RGB"))
    return dark(_clipped(pixels * np.float32(1 - strength) + grey * np.float32(strength)), 0.8 * strength, rng)


def shake(pixels: Pixels, strength: float, rng: np.random.Generator) -> Pixels:
    """Moved by up to 1% of the side."""
    reach = round(strength * len(pixels) / 100)
    return np.roll(pixels, tuple(rng.integers(-reach, reach + 1, 2)), axis=(0, 1))


def jitter(pixels: Pixels, strength: float, rng: np.random.Generator) -> Pixels:
    """The next frame of a still scene: moved a little, with fresh sensor noise."""
    return noise(shake(pixels, strength, rng), 0.08 * strength, rng)
