"""The device runtime: label-free adaptation of an image classifier on a stream."""

from typing import TYPE_CHECKING, Any

from edge_adapt.errors import EdgeAdaptError, ImageError
from edge_adapt.records import BatchReport, Failure, Prediction

if TYPE_CHECKING:
    from edge_adapt.runtime import Runtime

__all__ = ["BatchReport", "EdgeAdaptError", "Failure", "ImageError", "Prediction", "Runtime"]


def __getattr__(name: str) -> Any:
    # Loaded on first use, so that `doctor` can still report on a broken ONNX Runtime.
    if name == "Runtime":
        from edge_adapt.runtime import Runtime

        return Runtime
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
