"""From PyTorch to ONNX that every supported ONNX Runtime reads."""

import contextlib
import logging
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import onnx
import torch
from torch import Tensor, nn
from torch.fx.experimental.proxy_tensor import make_fx

from edge_adapt.archive import Arrays
from edge_adapt.errors import EdgeAdaptError
from edge_adapt.images import Preprocessing

OPSET = 18
IR_VERSION = 10


class Normalise(nn.Module):
    """uint8 (n, size, size, 3) pixels to the normalised (n, 3, size, size) that a backbone takes."""

    scale: Tensor
    shift: Tensor

    def __init__(self, preprocessing: Preprocessing) -> None:
        super().__init__()
        mean, std = torch.tensor(preprocessing.mean), torch.tensor(preprocessing.std)
        # Tiled over a row: ONNX Runtime broadcasts slowly over an innermost axis of 3.
        self.register_buffer("scale", (1 / (255 * std)).repeat(preprocessing.size))
        self.register_buffer("shift", (-mean / std).repeat(preprocessing.size))

    def forward(self, pixels: Tensor) -> Tensor:
        rows = pixels.flatten(2).float() * self.scale + self.shift
        return rows.unflatten(2, (-1, 3)).permute(0, 3, 1, 2)


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """Hold back the converters' advice, none of which a user can act on."""
    disabled = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(disabled)


def serialise(model: onnx.ModelProto) -> bytes:
    """The graph's bytes, without the stack traces and workstation paths that the converter leaves in it."""
    model.ir_version = min(model.ir_version, IR_VERSION)
    graph = model.graph
    parts: list[Any] = [model, graph, *graph.node, *graph.input, *graph.output, *graph.value_info, *graph.initializer]
    for part in parts:
        part.ClearField("metadata_props")
        part.ClearField("doc_string")
    used = {node.domain for node in graph.node} | {""}
    for entry in [entry for entry in model.opset_import if entry.domain not in used]:
        model.opset_import.remove(entry)
    return model.SerializeToString()


def _convert(module: nn.Module, inputs: Sequence[Tensor], **options: Any) -> onnx.ModelProto:
    with quiet():
        program = torch.onnx.export(module, tuple(inputs), dynamo=True, opset_version=OPSET, verbose=False, **options)
    assert program is not None
    return program.model_proto


def trace_stem(encoder: nn.Module, preprocessing: Preprocessing) -> onnx.ModelProto:
    """A float graph from `pixels` to `features`, for any batch size, with batch normalisation folded in."""
    example = torch.zeros(2, preprocessing.size, preprocessing.size, 3, dtype=torch.uint8)
    module = nn.Sequential(Normalise(preprocessing), encoder).eval()
    try:
        return _convert(
            module, [example], input_names=["pixels"], output_names=["features"], dynamic_shapes=({0: "batch"},)
        )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().splitlines()[0]
        raise EdgeAdaptError(f"this model cannot be converted to ONNX: {cause}") from error


def trace_head(function: Any, example: Arrays) -> bytes:
    """Trace `maths.answer` or `maths.update`, gradients included. The memory may have any number of slots.

    Every tensor is an input, so the graph holds no weights.
    """
    names = sorted(example)
    tensors = [torch.from_numpy(example[name].copy()) for name in names]
    with torch.no_grad():
        outputs = list(function(dict(zip(names, tensors, strict=True))))
        traced = make_fx(lambda *values: tuple(function(dict(zip(names, values, strict=True))).values()))(*tensors)
    traced.graph.eliminate_dead_code()
    traced.recompile()
    model = _convert(traced, tensors, input_names=names, output_names=outputs)
    # No operator in the maths reshapes along the slot axis, so the traced size is only a declaration.
    del model.graph.value_info[:]
    needed = {name for node in model.graph.node for name in node.input}
    for value in list(model.graph.input):
        if value.name not in needed:
            model.graph.input.remove(value)
        elif value.name.startswith("memory_"):
            value.type.tensor_type.shape.dim[0].dim_param = "slots"
    return serialise(model)
