"""Fitting the runtime into a memory budget: the engine, micro-batch, queues and memories."""

import importlib.util
import math
import re
import sys
from dataclasses import dataclass
from pathlib import Path

from edge_adapt import bundle as members
from edge_adapt import device
from edge_adapt.adaptation.learner import BATCH, is_pooled
from edge_adapt.archive import Arrays
from edge_adapt.bundle import Bundle
from edge_adapt.device import MIB
from edge_adapt.errors import EdgeAdaptError
from edge_adapt.head import ENGINES
from edge_adapt.images import MAX_PIXELS

MEMORY_BYTES = 128 * MIB
"""The most that one source's remembered stem outputs may take, however large each is."""
SIZES = ((4, 16, 1024), (2, 8, 1024), (1, 4, 768), (1, 2, 512), (1, 2, 256))
"""Stem batch, queue length and memory slots, from the default down to the least that adapts well."""
LEAST_PIXELS = 1920 * 1080
BYTES_PER_PIXEL = 8
"""While an image is decoded and made upright, Pillow holds two copies at 4 bytes a pixel."""

_UNITS = {"k": 10**3, "m": 10**6, "g": 10**9, "ki": 2**10, "mi": 2**20, "gi": 2**30}


@dataclass(frozen=True)
class Plan:
    engine: str
    stem_batch: int
    queue: int
    slots: int
    max_pixels: int
    decoders: int
    """How many images may be decoded at once."""
    limit: int | None


def parse_size(size: int | str) -> int:
    """Bytes, from a number of them or from text such as `256MB` or `1.5 GiB`."""
    if isinstance(size, int):
        return size
    match = re.fullmatch(r"\s*(\d+(?:\.\d+)?)\s*([kmg]i?)b?\s*", size.lower())
    if not match:
        raise EdgeAdaptError(f"{size!r} is not a memory size: give a number and a unit, such as 256MB or 1.5GiB")
    return int(float(match[1]) * _UNITS[match[2]])


def make_plan(
    bundle: Bundle, head: Arrays, engine: str, max_memory: int | str | None, sources: int, reserve: int = 0
) -> Plan:
    """Return the roomiest plan that fits `max_memory` and any cgroup limit, or name the least that would.

    `reserve` is memory that the caller will need besides, such as for video decoders.
    """
    limits = [limit for limit in (device.memory_limit(), max_memory) if limit is not None]
    limit = min(map(parse_size, limits), default=None)
    held = device.rss_mib() * MIB + reserve
    for name in _engines(engine, is_pooled(head)):
        for stem_batch, queue, most_slots in SIZES:
            slots = max(BATCH, min(most_slots, MEMORY_BYTES // head["guard"][0].nbytes * most_slots // 1024))
            if limit is None:
                return Plan(name, stem_batch, queue, slots, MAX_PIXELS, device.cores(), None)
            need = held + _engine_bytes(name, bundle, head) + _stem_bytes(bundle, stem_batch)
            need += sources * _source_bytes(bundle, head, slots, queue)
            pixels = int((limit - need) / BYTES_PER_PIXEL)
            if pixels >= LEAST_PIXELS:
                decoders = max(1, min(device.cores(), pixels // MAX_PIXELS))
                return Plan(name, stem_batch, queue, slots, min(pixels, MAX_PIXELS), decoders, limit)
    assert limit is not None
    least = math.ceil((need + LEAST_PIXELS * BYTES_PER_PIXEL) / 1e6) + 2
    raise EdgeAdaptError(
        f"a memory limit of {limit / 1e6:.0f}MB is too small: this bundle needs at least {least}MB"
        f" with the {name} engine and {sources} source{'s' * (sources != 1)}"
    )


def _engines(asked: str, pooled: bool) -> list[str]:
    if asked not in ("auto", *ENGINES):
        raise EdgeAdaptError(f"the engine must be auto, torch or onnx, not {asked!r}")
    if asked == "onnx":
        if not pooled:
            raise EdgeAdaptError("a bundle exported with --split needs the torch engine")
        return ["onnx"]
    names = ["torch"] * bool(importlib.util.find_spec("torch")) + ["onnx"] * (pooled and asked == "auto")
    if not names:
        raise EdgeAdaptError(f"the torch engine needs PyTorch: add the '{'torch' if pooled else 'split'}' extra")
    return names


# The factors below are fitted to measured peaks, which tests/test_budget.py holds them to.


def _engine_bytes(name: str, bundle: Bundle, head: Arrays) -> int:
    working = 10 * MIB + 2 * bundle.sizes[members.HEAD]
    if not is_pooled(head):
        working += 300 * MIB + 4 * bundle.sizes[members.HEAD] + 12 * BATCH * bundle.manifest.activation_bytes
    if name == "onnx":
        return working
    if "torch" in sys.modules:
        return working + 60 * MIB
    spec = importlib.util.find_spec("torch")
    cuda = spec and spec.origin and any(Path(spec.origin).parent.glob("lib/*torch_cuda*"))
    return working + (620 if cuda else 280) * MIB


def _stem_bytes(bundle: Bundle, batch: int) -> int:
    manifest = bundle.manifest
    activation = manifest.activation_bytes // (4 if manifest.precision == "int8" else 1)
    probe = 2 * bundle.sizes.get(members.PROBE, 0) + 3 * manifest.activation_bytes
    return int(4 * MIB + 3 * bundle.sizes[members.STEM] + probe + 5 * batch * activation)


def _source_bytes(bundle: Bundle, head: Arrays, slots: int, queue: int) -> int:
    classes, width = head["classifier"].shape
    row = head["guard"][0].nbytes + 4 * (2 * len(head["centre"]) + 2 * classes + width)
    weights = sum(value.nbytes for name, value in head.items() if name.startswith("start."))
    # Saving the state holds a second copy of everything.
    return 2 * ((slots + BATCH) * row + 2 * weights) + (queue + 16) * 3 * bundle.manifest.preprocessing.size**2
