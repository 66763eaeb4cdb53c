"""The adapting head: its maths, written once in PyTorch, and the two engines that run it."""

from typing import Protocol

from edge_adapt.archive import Arrays
from edge_adapt.bundle import Bundle

ENGINES = ("torch", "onnx")
WEIGHT = "weight."
"""Prefix of the tensors that learn. Each also has a `start.`, a `limit.` and a `velocity.` tensor."""
NEIGHBOURS = 8
ANSWER_ROWS = 8
"""A pooled head's inputs are padded to this many rows, so an answer does not depend on its micro-batch."""


class Engine(Protocol):
    """Runs `maths.answer` and `maths.update` on NumPy arrays."""

    name: str

    def answer(self, tensors: Arrays) -> Arrays: ...

    def update(self, tensors: Arrays) -> Arrays: ...


def open_engine(name: str, bundle: Bundle, threads: int, device: str = "cpu") -> Engine:
    if name == "onnx":
        from edge_adapt.head.onnx_engine import OnnxEngine

        return OnnxEngine(bundle)
    from edge_adapt.head.torch_engine import TorchEngine

    return TorchEngine(bundle, threads, device)
