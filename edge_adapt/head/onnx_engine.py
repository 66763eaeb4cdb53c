"""The head without PyTorch: the graphs that the exporter traced from `maths`."""

from edge_adapt import bundle as members
from edge_adapt.archive import Arrays
from edge_adapt.bundle import Bundle
from edge_adapt.sessions import open_session


class _Graph:
    def __init__(self, graph: bytes) -> None:
        self._session = open_session(graph)
        self._inputs = [value.name for value in self._session.get_inputs()]
        self._outputs = [value.name for value in self._session.get_outputs()]

    def __call__(self, tensors: Arrays) -> Arrays:
        values = self._session.run(self._outputs, {name: tensors[name] for name in self._inputs})
        return dict(zip(self._outputs, values, strict=True))


class OnnxEngine:
    name = "onnx"

    def __init__(self, bundle: Bundle) -> None:
        self._answer = _Graph(bundle.read(members.ANSWER))
        self._update = _Graph(bundle.read(members.UPDATE))

    def answer(self, tensors: Arrays) -> Arrays:
        return self._answer(tensors)

    def update(self, tensors: Arrays) -> Arrays:
        return self._update(tensors)
