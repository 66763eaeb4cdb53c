"""Which device trains, alone or as one of several ranks under torchrun."""

import contextlib
import os
from collections.abc import Iterator

import torch
from torch import Tensor, distributed

from edge_adapt.errors import EdgeAdaptError


def pick_device(name: str | None = None) -> torch.device:
    """CUDA (this rank's GPU), else MPS, else the CPU."""
    present = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    name = name or next(kind for kind, found in present.items() if found)
    if not present.get(name.split(":")[0]):
        raise EdgeAdaptError(f"PyTorch has no {name} device here")
    return torch.device(name, int(os.environ.get("LOCAL_RANK", 0))) if name == "cuda" else torch.device(name)


def gains_from_mixed_precision(device: torch.device) -> bool:
    """A CPU does only if it has bfloat16 instructions. Emulated, they are slower than float32."""
    return device.type == "cuda" or (device.type == "cpu" and bool(torch.cpu.get_capabilities().get("avx512_bf16")))


@contextlib.contextmanager
def joined(device: torch.device) -> Iterator[None]:
    """Join torchrun's process group, if this process was started by it."""
    if int(os.environ.get("WORLD_SIZE", 1)) == 1 or active():
        yield
        return
    if device.type == "cuda":
        torch.cuda.set_device(device)
    distributed.init_process_group("nccl" if device.type == "cuda" else "gloo")
    try:
        yield
    finally:
        distributed.destroy_process_group()


def active() -> bool:
    return distributed.is_available() and distributed.is_initialized()


def rank() -> int:
    return distributed.get_rank() if active() else 0


def count() -> int:
    return distributed.get_world_size() if active() else 1


def average(tensor: Tensor) -> Tensor:
    """Replace `tensor` with its mean over the ranks."""
    if active():
        distributed.all_reduce(tensor)
        tensor /= count()
    return tensor
