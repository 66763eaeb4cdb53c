"""The part of a timm backbone that a split hands to the head, rebuilt from the architecture's name."""

import threading

import timm
import torch
from torch import Tensor, fx, nn

from edge_adapt.errors import EdgeAdaptError
from edge_adapt.head import WEIGHT
from edge_adapt.head.maths import Stages, Tensors

INPUT = "input"
"""The split that hands the whole encoder to the head."""
PREFIX = "stage."


class _Pooled(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Tensor) -> Tensor:
        model = self.model
        return model.forward_head(model.forward_features(x), pre_logits=True)  # type: ignore[operator]


class _Tracer(fx.Tracer):
    def __init__(self, stage: str) -> None:
        super().__init__()
        self._stage = stage

    def is_leaf_module(self, module: nn.Module, name: str) -> bool:
        return not self._stage.startswith(name + ".")


def split(model: nn.Module, stage: str) -> tuple[nn.Module, nn.Module]:
    """Cut a timm model just before `stage`. The first part is the stem; the second ends at pooled features."""
    pooled = _Pooled(model).eval()
    target = f"model.{stage}"
    try:
        graph = _Tracer(target).trace(pooled)
    except (fx.proxy.TraceError, AttributeError, TypeError, RuntimeError) as error:
        raise EdgeAdaptError(f"this backbone cannot be split at {stage}: {error}") from error
    nodes = list(graph.nodes)
    calls = [node for node in nodes if node.op == "call_module"]
    first = calls[0] if stage == INPUT else next((n for n in calls if f"{n.target}.".startswith(target + ".")), None)
    if first is None:
        names = ", ".join([INPUT, *(str(node.target).removeprefix("model.") for node in calls)])
        raise EdgeAdaptError(f"the backbone has no stage named {stage}; it has: {names}")
    cut, boundary = nodes.index(first), first.all_input_nodes[0]
    later = set(nodes[cut:])
    if any(node is not boundary and later.intersection(node.users) for node in nodes[:cut]):
        raise EdgeAdaptError(f"the backbone cannot be split at {stage}: a connection skips past it")

    front, back = fx.Graph(), fx.Graph()
    copies: dict[fx.Node, fx.Node] = {}
    for node in nodes[:cut]:
        copies[node] = front.node_copy(node, copies.__getitem__)
    front.output(copies[boundary])
    copies = {boundary: back.placeholder("x")}
    for node in nodes[cut:]:
        copies[node] = back.node_copy(node, copies.__getitem__)
    return fx.GraphModule(pooled, front).eval(), fx.GraphModule(pooled, back).eval()


def as_function(module: nn.Module) -> Stages:
    """Run `module` on the `weight.stage.*` and `stage.*` tensors in place of its own."""
    names = list(module.state_dict())
    lock = threading.Lock()  # functional_call swaps the tensors into the module for the length of the call.

    def stages(t: Tensors, x: Tensor) -> Tensor:
        state = {name: t[PREFIX + name] if PREFIX + name in t else t[WEIGHT + PREFIX + name] for name in names}
        with lock:
            return torch.func.functional_call(module, state, (x.contiguous(memory_format=torch.channels_last),))

    return stages


def open_stages(backbone: str, stage: str) -> Stages:
    # A plain registry name only: timm reads `hf-hub:` and `local-dir:` names as places to load from.
    if backbone not in timm.list_models():
        raise EdgeAdaptError(f"this timm has no architecture named {backbone}")
    with torch.device("meta"):
        model = timm.create_model(backbone, num_classes=1)
    return as_function(split(model, stage)[1])
