"""Adding to a traced stem: the earlier stage's features, the `site` tensor, and the probe."""

import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import ModelProto, NodeProto, TensorProto, helper, numpy_helper

from edge_adapt_export.graphs.tracing import serialise

SITE = "site"


@dataclass(frozen=True)
class Layout:
    adapted: dict[str, int]
    """Output channels of each convolution whose statistics follow the site, by node name."""
    detail: str | None
    """The tensor that enters the last stage."""
    activation_bytes: int
    convolutional: bool
    """Whether convolutions hold most of the weights."""


def analyse(model: ModelProto, whole: bool) -> Layout:
    """Find the last stage, which is where the feature map has its final size.

    Its statistics stay the source's, because they carry the class. A stem that is not the `whole`
    encoder ends before it.
    """
    graph = onnx.shape_inference.infer_shapes(model).graph
    shapes = {
        value.name: [dim.dim_value for dim in value.type.tensor_type.shape.dim][1:]
        for value in (*graph.value_info, *graph.output)
        if value.type.tensor_type.elem_type == TensorProto.FLOAT
    }
    weights = {tensor.name: math.prod(tensor.dims) for tensor in graph.initializer}
    nodes = list(graph.node)
    sides = {
        index: shape[1]
        for index, node in enumerate(nodes)
        if node.op_type == "Conv" and len(shape := shapes.get(node.output[0], [])) == 3 and shape[1] > 1
    }
    end, detail = len(nodes), None
    if whole and sides:
        last_stage = min(index for index, side in sides.items() if side == min(sides.values()))
        last_use = {name: index for index, node in enumerate(nodes) for name in node.input}
        end, live = 0, set[str]()
        for index, node in enumerate(nodes[:last_stage]):
            live = {name for name in (*live, *node.output) if name in shapes and last_use.get(name, 0) > index}
            shape = shapes.get(node.output[0], [])
            if live == {node.output[0]} and len(shape) == 3 and shape[1] == shape[2] and index >= min(sides):
                end, detail = index + 1, node.output[0]
    in_convolutions = sum(weights.get(node.input[1], 0) for node in nodes if node.op_type == "Conv")
    return Layout(
        adapted={nodes[i].name: shapes[nodes[i].output[0]][0] for i in sides if i < end},
        detail=detail,
        activation_bytes=4 * max(math.prod(shape) for name, shape in shapes.items() if name not in weights),
        convolutional=in_convolutions > sum(weights.values()) / 2,
    )


class _Editor:
    """Copies a graph node by node, so that new nodes can go in between."""

    def __init__(self, model: ModelProto, prefix: str) -> None:
        self.model, self._prefix = copy.deepcopy(model), prefix
        self.old = [copy.deepcopy(node) for node in model.graph.node]
        self.new: list[NodeProto] = []

    def constant(self, value: Any, dtype: Any = np.float32) -> str:
        name = f"{self._prefix}_constant_{len(self.model.graph.initializer)}"
        self.model.graph.initializer.append(numpy_helper.from_array(np.asarray(value, dtype), name))
        return name

    def op(self, kind: str, *inputs: str, output: str | None = None, **attributes: Any) -> str:
        name = f"{self._prefix}_{len(self.new)}"
        self.new.append(helper.make_node(kind, inputs, [output or name], name, **attributes))
        return output or name

    def reroute(self, node: NodeProto) -> tuple[str, str]:
        """Give `node` a new output name. Return that, and the old name, which something else must now make."""
        old, node.output[0] = node.output[0], f"{node.output[0]}_{self._prefix}"
        return node.output[0], old

    def finish(self, output: str, shape: Sequence[int | str] | None = None) -> ModelProto:
        """Make `output` the only output, and drop whatever it does not need."""
        graph, needed, kept = self.model.graph, {output}, []
        for node in reversed(self.new):
            if needed.intersection(node.output):
                kept.append(node)
                needed.update(node.input)
        initializers = [copy.deepcopy(tensor) for tensor in graph.initializer if tensor.name in needed]
        for field in ("node", "initializer", "value_info"):
            graph.ClearField(field)
        graph.node.extend(reversed(kept))
        graph.initializer.extend(initializers)
        if shape:
            graph.output[0].CopyFrom(helper.make_tensor_value_info(output, TensorProto.FLOAT, shape))
        return self.model


def prepare(model: ModelProto, layout: Layout) -> ModelProto:
    """Give every convolution a bias of its own, and append the earlier stage's pooled features to the output."""
    edit = _Editor(model, "prepared")
    tensors = {tensor.name: tensor for tensor in model.graph.initializer}
    for node in edit.old:
        if node.op_type == "Conv" and all(name in tensors for name in node.input[1:] if name):
            has_bias = len(node.input) > 2 and node.input[2]
            bias = numpy_helper.to_array(tensors[node.input[2]]) if has_bias else [0] * tensors[node.input[1]].dims[0]
            node.input[2:] = [edit.constant(bias)]
        edit.new.append(node)
    if layout.detail is None:
        return edit.finish("features")
    pooled, features = edit.reroute(next(node for node in edit.old if node.output[0] == "features"))
    detail = edit.op("Flatten", edit.op("GlobalAveragePool", layout.detail))
    return edit.finish(edit.op("Concat", pooled, detail, output=features, axis=1), ["batch", "width"])


def fold_first_stride(model: ModelProto) -> ModelProto:
    """Rewrite a first convolution of stride 2 over 3 channels as one of stride 1 over 2 x 2 blocks of 12.

    The sums are the same. ONNX Runtime's fast int8 kernels need channels in fours, so ResNet-18 gains a tenth.
    """
    edit, size = _Editor(model, "blocks"), model.graph.input[0].type.tensor_type.shape.dim[1].dim_value
    readers = {name: [node for node in edit.old if name in node.input] for node in edit.old for name in node.output}
    # `Normalise` ends with the first Transpose. What precedes it treats every pixel alike.
    planes = next((node for node in edit.old if node.op_type == "Transpose"), None)
    if planes is None or size % 2 or [node.op_type for node in readers[planes.output[0]]] != ["Conv"]:
        return model
    [conv] = readers[planes.output[0]]
    settings = {attribute.name: helper.get_attribute_value(attribute) for attribute in conv.attribute}
    weight = next((numpy_helper.to_array(t) for t in model.graph.initializer if t.name == conv.input[1]), np.empty(0))
    usual = (settings.get("strides"), settings.get("dilations", [1, 1]), settings.get("auto_pad", b"NOTSET"))
    pads = set(settings.get("pads", [0]))
    if usual != ([2, 2], [1, 1], b"NOTSET") or weight.shape[1:] != (3, *weight.shape[-1:] * 2) or len(pads) > 1:
        return model

    pad, kernel = pads.pop(), weight.shape[-1]
    before, taps = (pad + 1) // 2, (kernel + pad % 2 + 1) // 2
    after = (size + 2 * pad - kernel) // 2 + taps - size // 2 - before
    if after < 0:
        return model
    weight = np.pad(weight, [(0, 0), (0, 0), *[(pad % 2, 2 * taps - kernel - pad % 2)] * 2])
    weight = weight.reshape(-1, 3, taps, 2, taps, 2).transpose(0, 3, 5, 1, 2, 4).reshape(-1, 12, taps, taps)
    conv.CopyFrom(
        helper.make_node(
            "Conv",
            [conv.input[0], edit.constant(weight), *conv.input[2:]],
            conv.output,
            conv.name,
            pads=[before, before, after, after],
        )
    )

    def reshaped(name: str, *shape: int) -> str:
        return edit.op("Reshape", name, edit.constant([-1, *shape], np.int64))

    blocks = reshaped(edit.op("Transpose", reshaped("pixels", 2, size // 2, 6), perm=[0, 2, 1, 3]), size, size, 3)
    for node in edit.old:
        node.input[:] = [blocks if name == "pixels" else name for name in node.input]
        if node is planes:
            node.input[0] = reshaped(node.input[0], size // 2, size // 2, 12)
        edit.new.append(node)
    return edit.finish("features")


def with_site(model: ModelProto, layout: Layout, probe: bool = False) -> ModelProto:
    """Apply `site[0] * y + site[1]` to each adapted convolution's output y, with `site` as an input.

    A `probe` of a float graph returns each y's mean and mean square instead: (2, batch, channels).
    """
    edit = _Editor(model, "site")
    declared = helper.make_tensor_value_info(SITE, TensorProto.FLOAT, [2, sum(layout.adapted.values())])
    edit.model.graph.input.append(declared)
    scales, shifts = (edit.op("Gather", SITE, edit.constant(row, np.int64)) for row in (0, 1))
    always = edit.op("Greater", edit.op("ReduceMax", scales, keepdims=0), edit.constant(0))
    starts = dict(zip(layout.adapted, np.cumsum([0, *layout.adapted.values()]), strict=False))
    means, squares = [], []
    for node in edit.old:
        name = node.name.removesuffix("_quant")
        if name not in layout.adapted:
            edit.new.append(node)
            continue
        bounds = [edit.constant([starts[name] + width], np.int64) for width in (0, layout.adapted[name])]
        scale, shift = (edit.op("Slice", row, *bounds) for row in (scales, shifts))
        if node.op_type == "QLinearConv":
            # y = x_scale * w_scale * (sum + bias): the scale folds into w_scale and the shift into the bias.
            node.input[4] = edit.op("Mul", node.input[4], scale)
            steps = edit.op("Round", edit.op("Div", shift, edit.op("Mul", node.input[4], node.input[1])))
            steps = edit.op("Clip", steps, edit.constant(-(2**29)), edit.constant(2**29))
            node.input[8] = edit.op("Add", node.input[8], edit.op("Cast", steps, to=TensorProto.INT32))
            # ONNX Runtime 1.20 drops a bias that is not constant, unless the input's zero point is not either.
            node.input[2] = edit.op("Where", always, node.input[2], node.input[2])
            edit.new.append(node)
            continue
        raw, corrected = edit.reroute(node)
        edit.new.append(node)
        scale, shift = (edit.op("Unsqueeze", row, edit.constant([1, 2], np.int64)) for row in (scale, shift))
        edit.op("Add", edit.op("Mul", raw, scale), shift, output=corrected)
        means.append(edit.op("Flatten", edit.op("GlobalAveragePool", raw)))
        squares.append(edit.op("Flatten", edit.op("GlobalAveragePool", edit.op("Mul", raw, raw))))
    if not probe:
        return edit.finish("features")
    first = edit.constant([0], np.int64)
    rows = [edit.op("Unsqueeze", edit.op("Concat", *parts, axis=1), first) for parts in (means, squares)]
    return edit.finish(edit.op("Concat", *rows, output="moments", axis=0), [2, "batch", "channels"])


def embed_site(model: ModelProto) -> tuple[bytes, bytes, int]:
    """Turn the `site` input into a constant that changes nothing.

    Return the graph, the bytes that make it an input again when appended, and where its values lie.
    """
    model = copy.deepcopy(model)
    declared = next(value for value in model.graph.input if value.name == SITE)
    fragment = ModelProto(graph=onnx.GraphProto(input=[declared])).SerializeToString()
    channels = declared.type.tensor_type.shape.dim[1].dim_value
    model.graph.input.remove(declared)
    tensor = numpy_helper.from_array(np.stack([np.ones(channels), np.zeros(channels)]).astype(np.float32), SITE)
    model.graph.initializer.append(tensor)
    graph, record = serialise(model), tensor.SerializeToString()
    return graph, fragment, graph.rindex(record) + record.index(tensor.raw_data)
