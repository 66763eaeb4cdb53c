"""Lower-precision versions of a float stem."""

import copy
import tempfile
from collections.abc import Sequence
from pathlib import Path

import onnx
from onnxruntime import quantization
from onnxruntime.transformers import float16

from edge_adapt.images import Pixels
from edge_adapt_export.graphs.tracing import quiet


class _Frames(quantization.CalibrationDataReader):
    def __init__(self, frames: Sequence[Pixels]) -> None:
        self._frames = iter(frames)

    def get_next(self) -> dict[str, Pixels] | None:
        frame = next(self._frames, None)
        return None if frame is None else {"pixels": frame[None]}


def to_int8(model: onnx.ModelProto, frames: Sequence[Pixels], clip: bool, float_layers: int) -> onnx.ModelProto:
    """Quantise the convolutions statically, calibrated on `frames`.

    `clip` sets each range from a typical image's extremes, not the whole set's. The first
    `float_layers` convolutions stay in float: a mobile network's are its most sensitive.
    """
    convolutions = [node for node in model.graph.node if node.op_type == "Conv"]
    outputs = {node.output[0] for node in convolutions[float_layers:]}
    other_sums = [node for node in model.graph.node if node.op_type == "Add" and outputs.isdisjoint(node.input)]
    with tempfile.TemporaryDirectory() as folder, quiet():
        source, target = Path(folder, "float.onnx"), Path(folder, "int8.onnx")
        onnx.save(model, source)
        quantization.quantize_static(
            source,
            target,
            _Frames(frames),
            quant_format=quantization.QuantFormat.QOperator,
            op_types_to_quantize=["Conv", "Add", "Relu", "Clip", "MaxPool"],
            nodes_to_exclude=[node.name for node in (*convolutions[:float_layers], *other_sums)],
            per_channel=True,
            # With 7-bit weights, pairs of products fit 16 bits, so x86 without VNNI cannot saturate.
            reduce_range=True,
            activation_type=quantization.QuantType.QUInt8,
            weight_type=quantization.QuantType.QInt8,
            extra_options={"CalibMovingAverage": clip},
        )
        return onnx.load(target)


def to_fp16(model: onnx.ModelProto) -> onnx.ModelProto:
    """Half precision inside, with the inputs and output unchanged."""
    with quiet():
        return float16.convert_float_to_float16(copy.deepcopy(model), keep_io_types=True)
