"""A small network for small images, plain or equivariant to rotations and flips (the group D4)."""

import copy

import torch
from torch import Tensor, nn

GROUP = [(turns, flip) for flip in (False, True) for turns in range(4)]


def transform(x: Tensor, element: tuple[int, bool]) -> Tensor:
    """Apply one element of D4 to the last two axes."""
    turns, flip = element
    return torch.rot90(x.flip(-1) if flip else x, turns, (-2, -1))


def _products() -> list[list[int]]:
    """`table[g][h]` is the k for which g after k is h, found by acting on a square of distinct numbers."""
    square = torch.arange(4).reshape(2, 2)
    return [
        [
            next(
                i for i, k in enumerate(GROUP) if torch.equal(transform(transform(square, k), g), transform(square, h))
            )
            for h in GROUP
        ]
        for g in GROUP
    ]


class D4Block(nn.Module):
    """A group convolution (Cohen and Welling, 2016) and batch normalisation shared across the group.

    Each of the `fields` has 8 channels, one for each transformed copy of its filter.
    """

    copies: Tensor

    def __init__(self, inputs: int, fields: int, lifting: bool) -> None:
        super().__init__()
        shape = (fields, inputs, 1 if lifting else 8, 3, 3)
        self.weight = nn.Parameter(nn.init.kaiming_normal_(torch.empty(shape)))
        self.norm = nn.BatchNorm3d(fields)
        places = torch.arange(self.weight.numel()).reshape(shape)
        turned = [
            transform(places if lifting else places[:, :, order], element)
            for element, order in zip(GROUP, _products(), strict=True)
        ]
        self.register_buffer("copies", torch.stack(turned, 1).reshape(fields * 8, -1, 3, 3), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        y = nn.functional.conv2d(x, self.weight.flatten()[self.copies], padding=1)
        return self.norm(y.unflatten(1, (-1, 8))).flatten(1, 2)

    def plain(self) -> nn.Module:
        """The same function as one ordinary convolution and normalisation."""
        outputs, inputs = self.copies.shape[:2]
        block = _plain_block(inputs, outputs)
        shared = {
            f"1.{name}": value.repeat_interleave(8) if value.ndim else value
            for name, value in self.norm.state_dict().items()
        }
        block.load_state_dict({"0.weight": self.weight.detach().flatten()[self.copies], **shared})
        return block.train(self.training)


def _plain_block(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, padding=1, bias=False), nn.BatchNorm2d(outputs))


class SmallNet(nn.Module):
    """Five convolutions over three scales. The D4 variant is exactly invariant when the size divides by 4."""

    latent_dim = 64

    def __init__(self, classes: int, equivariant: bool = False) -> None:
        super().__init__()
        self._group = 8 if equivariant else 1
        widths = (4, 6, 8, 12, 16) if equivariant else (16, 32, 32, 64, 64)
        layers: list[nn.Module] = []
        for index, (inputs, outputs) in enumerate(zip((3, *widths), widths, strict=False)):
            layers += [
                D4Block(inputs, outputs, index == 0) if equivariant else _plain_block(inputs, outputs),
                nn.ReLU(),
            ]
            layers += [nn.MaxPool2d(2)] * (index in (0, 2))
        self.layers = nn.Sequential(*layers)
        self.latent = nn.Linear(widths[-1], self.latent_dim)
        self.classifier = nn.Linear(self.latent_dim, classes)

    def encode(self, x: Tensor) -> Tensor:
        return self.latent(self.layers(x).mean((2, 3)).unflatten(1, (-1, self._group)).mean(2))

    def classify(self, z: Tensor) -> Tensor:
        return self.classifier(z)

    def forward(self, x: Tensor) -> Tensor:
        return self.classify(self.encode(x))

    def plain(self) -> "SmallNet":
        """A copy made of ordinary convolutions, for export."""
        twin = copy.deepcopy(self)
        twin.layers = nn.Sequential(*(layer.plain() if isinstance(layer, D4Block) else layer for layer in twin.layers))
        return twin
