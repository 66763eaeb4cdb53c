"""Backbones by name, their weights, and the line between a model's encoder and its classifier."""

import copy
import pickle
import zipfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import timm
import torch
import torchvision
from torch import Tensor, nn

from edge_adapt.errors import EdgeAdaptError
from edge_adapt.images import Preprocessing
from edge_adapt_export.small import SmallNet

SMALL = ("small", "small-d4")
MAX_WEIGHT_BYTES = 8 * 2**30


class TimmNet(nn.Module):
    """A timm model with the `encode`, `classify` and `latent_dim` that the trainer needs."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model
        self.latent_dim: int = model.head_hidden_size

    def encode(self, x: Tensor) -> Tensor:
        return self.model.forward_head(self.model.forward_features(x), pre_logits=True)

    def classify(self, z: Tensor) -> Tensor:
        classifier = self.model.get_classifier()
        if isinstance(classifier, tuple):  # A distilled model answers with the mean of two.
            return torch.stack([part(z) for part in classifier]).mean(0)
        return classifier(z)

    def forward(self, x: Tensor) -> Tensor:
        return self.classify(self.encode(x))


def architecture(name: str) -> str:
    """`resnet18`, from `resnet18`, `resnet18.tv_in1k` or `timm/resnet18.tv_in1k`."""
    return name.removeprefix("timm/").split(".")[0]


def _timm_model(name: str, classes: int, size: int | None, pretrained: bool = False) -> nn.Module:
    name = name.removeprefix("timm/") if pretrained else architecture(name)
    config = timm.get_pretrained_cfg(architecture(name))
    sized: dict[str, Any] = {"img_size": size} if size and config and config.fixed_input_size else {}
    return timm.create_model(name, pretrained=pretrained, num_classes=classes, **sized)


def create(name: str, classes: int, size: int | None = None, pretrained: bool = False) -> SmallNet | TimmNet:
    """A trainable model: `small`, `small-d4`, or any timm name."""
    if name in SMALL:
        return SmallNet(classes, equivariant=name == "small-d4")
    _check_known(name, [])
    try:
        return TimmNet(_timm_model(name, classes, size, pretrained))
    except Exception as error:  # The hub client's errors share no narrower base.
        raise EdgeAdaptError(f"cannot load {name}: {str(error).splitlines()[0]}") from error


def trained_preprocessing(name: str) -> Preprocessing:
    """The normalisation that a backbone was pretrained with, at 224 pixels, or 32 for the small ones."""
    if name in SMALL:
        return Preprocessing(32, None, (0.5,) * 3, (0.5,) * 3)
    _check_known(name, [])
    try:
        config = timm.get_pretrained_cfg(name.removeprefix("timm/"))
    except RuntimeError as error:
        raise EdgeAdaptError(str(error)) from error
    return Preprocessing(224, None, config.mean, config.std) if config else Preprocessing()


def _check_known(name: str, others: list[str]) -> None:
    if not timm.is_model(architecture(name)) and architecture(name) not in others:
        raise EdgeAdaptError(f"there is no backbone named {name}: use a timm name such as resnet18, or {SMALL[0]}")


def read_weights(path: Path) -> dict[str, Tensor]:
    """Read a state dict from safetensors or a PyTorch file, running no code from it."""
    if not path.is_file():
        raise EdgeAdaptError(f"the weights file {path} does not exist")
    try:
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as packed:
                if sum(member.file_size for member in packed.infolist()) > min(
                    MAX_WEIGHT_BYTES, 4 * path.stat().st_size
                ):
                    raise EdgeAdaptError(f"{path} unpacks to far more than its own size")
        if path.suffix.lower() == ".safetensors":
            state: Any = safetensors.torch.load_file(path)
        else:
            state = torch.load(path, map_location="cpu", weights_only=True)
    except EdgeAdaptError:
        raise
    except pickle.UnpicklingError as error:
        raise EdgeAdaptError(f"{path} is damaged or holds more than tensors: save model.state_dict()") from error
    except Exception as error:  # A damaged file can fail almost anywhere in these readers.
        raise EdgeAdaptError(f"{path} is damaged or is not a weights file") from error
    for key in ("state_dict", "model_state_dict", "model"):
        if isinstance(state, Mapping) and isinstance(state.get(key), Mapping):
            state = state[key]
    if not isinstance(state, Mapping) or not state or not all(isinstance(value, Tensor) for value in state.values()):
        raise EdgeAdaptError(f"{path} does not hold a state dict")
    if not all(value.isfinite().all() for value in state.values()):
        raise EdgeAdaptError(f"{path} holds weights that are NaN or infinite")
    return {str(key).removeprefix("module.").removeprefix("_orig_mod."): value for key, value in state.items()}


def start_from(model: nn.Module, path: Path) -> None:
    """Load a state dict for further training. Its classifier may be for other classes."""
    model, state = unwrapped(model), read_weights(path)
    wanted = model.state_dict()
    unfit = [key for key in wanted if key not in state or state[key].shape != wanted[key].shape]
    if len(unfit := [key for key in unfit if not key.endswith("num_batches_tracked")]) > 2:
        raise EdgeAdaptError(f"{path} does not fit the backbone: {unfit[0]} is missing or has another shape")
    model.load_state_dict({key: state[key] for key in wanted if key in state and key not in unfit}, strict=False)


def step_size(model: nn.Module, pretrained: bool) -> float:
    """AdamW's peak step: small for pretrained weights, and smaller without batch normalisation."""
    if not pretrained:
        return 1e-2 if isinstance(model, SmallNet) else 1e-3
    convolutions = [module for module in model.modules() if isinstance(module, nn.Conv2d)]
    if not any(isinstance(module, nn.BatchNorm2d) for module in model.modules()):
        return 3e-5
    # Normalised layers ignore their weights' scale, so the same step moves larger weights less.
    scale = torch.stack([convolution.weight.detach().std() for convolution in convolutions]).median().item()
    return min(max(4e-3 * scale, 5e-5), 5e-4)


def load(name: str, path: Path, classes: int, size: int) -> nn.Module:
    """Build whichever of timm's and torchvision's `name` the weights fit."""
    plain = architecture(name)
    in_torchvision = torchvision.models.list_models(torchvision.models)
    _check_known(name, [*SMALL, *in_torchvision])
    builders: list[Callable[[], nn.Module]] = []
    builders += [lambda: create(name, classes)] * (name in SMALL)
    builders += [lambda: _timm_model(name, classes, size)] * timm.is_model(plain)
    builders += [lambda: torchvision.models.get_model(plain, num_classes=classes)] * (plain in in_torchvision)
    state, faults = read_weights(path), []
    for build in builders:
        model = build()
        wanted = model.state_dict()
        missing = [key for key in wanted if key not in state and not key.endswith("num_batches_tracked")]
        extra = [key for key in state if key not in wanted]
        misshapen = [key for key in wanted if key in state and state[key].shape != wanted[key].shape]
        if missing or extra:
            faults.append(
                (len(missing + extra), f"it lacks {missing[0]}" if missing else f"it has an extra {extra[0]}")
            )
        elif misshapen and len(misshapen) <= 2 and wanted[misshapen[0]].shape[0] == classes:
            faults.append((0, f"it has {len(state[misshapen[0]])} classes and the labels name {classes}"))
        elif misshapen:
            shapes = [tuple(tensors[misshapen[0]].shape) for tensors in (state, wanted)]
            faults.append((0, f"its {misshapen[0]} is {shapes[0]}, not {shapes[1]}"))
        else:
            model.load_state_dict(state, strict=False)
            return model.eval()
    raise EdgeAdaptError(f"{path} does not fit {name}: {min(faults)[1]}")


class _Encoder(nn.Module):
    """Runs a model and returns what enters its classifier. Tracing drops whatever follows."""

    def __init__(self, model: nn.Module, classifier: nn.Module) -> None:
        super().__init__()
        self.model, self._classifier = model, [classifier]

    def forward(self, x: Tensor) -> Tensor:
        taken: list[Tensor] = []
        hook = self._classifier[0].register_forward_pre_hook(lambda _, inputs: taken.append(inputs[0]))
        try:
            _logits(self.model, x)
        finally:
            hook.remove()
        return taken[-1]


def _logits(model: Any, x: Tensor) -> Tensor:
    return model.classify(model.encode(x)) if hasattr(model, "encode") and hasattr(model, "classify") else model(x)


def unwrapped(model: nn.Module) -> nn.Module:
    return model.model if isinstance(model, TimmNet) else model


def for_export(model: nn.Module) -> nn.Module:
    """A float32 copy on the CPU, in evaluation mode. The caller's model is left as it was."""
    model = unwrapped(model)
    return (model.plain() if isinstance(model, SmallNet) else copy.deepcopy(model)).cpu().float().eval()


@torch.no_grad()
def separate(model: nn.Module, example: Tensor) -> tuple[nn.Module, nn.Linear]:
    """Return the encoder and the linear classifier of any model that ends in one (and perhaps a softmax)."""
    called: list[nn.Linear] = []
    linears = [module for module in model.modules() if isinstance(module, nn.Linear)]
    hooks = [linear.register_forward_hook(lambda module, *_: called.append(module)) for linear in linears]
    try:
        output = _logits(model, example)
    except (RuntimeError, AssertionError) as error:
        raise EdgeAdaptError(f"the model does not take {example.shape[-1]}-pixel RGB images: {error}") from error
    finally:
        for hook in hooks:
            hook.remove()
    if called and isinstance(output, Tensor):
        encoder = _Encoder(model, called[-1])
        found = called[-1](encoder(example))
        if found.shape == output.shape and found.ndim == 2:  # noqa: SIM102
            if any(torch.allclose(found.softmax(1), form, atol=1e-4) for form in (output.softmax(1), output)):
                return encoder, called[-1]
    raise EdgeAdaptError("the model must end in one nn.Linear layer that gives the class scores")
