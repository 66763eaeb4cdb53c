"""The head in eager PyTorch, on the CPU or CUDA."""

from collections.abc import Callable

import torch

from edge_adapt.archive import Arrays
from edge_adapt.bundle import Bundle
from edge_adapt.errors import EdgeAdaptError, require
from edge_adapt.head import maths


class TorchEngine:
    name = "torch"

    def __init__(self, bundle: Bundle, threads: int, device: str) -> None:
        if device == "cuda" and not torch.cuda.is_available():
            raise EdgeAdaptError("the head cannot run on cuda: this PyTorch sees no GPU")
        self._device = torch.device(device)
        self._stages: maths.Stages | None = None
        # A pooled head is too small to gain from threads, which would only fight the stem's.
        self._threads = 1
        self._uploaded: dict[str, tuple[object, torch.Tensor]] = {}
        manifest = bundle.manifest
        if manifest.split:
            require("timm", "split")
            from edge_adapt.head.stages import open_stages

            self._stages, self._threads = open_stages(manifest.backbone, manifest.split), threads

    def answer(self, tensors: Arrays) -> Arrays:
        return self._call(maths.answer, tensors)

    def update(self, tensors: Arrays) -> Arrays:
        # The memory's embeddings change in place between updates, so no earlier copy may stand in.
        self._uploaded = {}
        return self._call(maths.update, tensors)

    def _call(self, function: Callable[[maths.Tensors, maths.Stages | None], maths.Tensors], arrays: Arrays) -> Arrays:
        before = self._uploaded
        now = {
            name: before[name]
            if name in before and before[name][0] is array
            else (array, torch.from_numpy(array).to(self._device))
            for name, array in arrays.items()
        }
        self._uploaded = now
        callers_threads = torch.get_num_threads()
        torch.set_num_threads(self._threads)
        try:
            with torch.inference_mode(False), torch.no_grad():
                outputs = function({name: tensor for name, (_, tensor) in now.items()}, self._stages)
        finally:
            torch.set_num_threads(callers_threads)
        return {name: value.cpu().numpy() for name, value in outputs.items()}
