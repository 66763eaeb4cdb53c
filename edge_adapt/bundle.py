"""A bundle: everything that the device needs, in one file. `docs/formats.md` describes it."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from edge_adapt import archive
from edge_adapt.images import Preprocessing

FORMAT = 1

STEM = "stem.onnx"
STEM_INPUT = "stem-input.pb"
PROBE = "probe.onnx"
ANSWER = "answer.onnx"
UPDATE = "update.onnx"
HEAD = "head.safetensors"
REFERENCE = "reference.safetensors"
CHECK = "check.safetensors"


@dataclass(frozen=True)
class Manifest:
    labels: list[str]
    preprocessing: Preprocessing
    backbone: str
    precision: str
    split: str | None
    """The stage at which the head begins. None is the pooled head."""
    site_offset: int | None
    """Where the bytes of the `site` tensor lie in the stem's graph. None if the stem has no such tensor."""
    activation_bytes: int
    """The largest float32 activation of one frame, for the memory budget."""
    report: dict[str, Any]
    """What the exporter measured."""


class Bundle(archive.Archive):
    def __init__(self, path: str | Path) -> None:
        super().__init__(Path(path), "bundle", FORMAT)

    def _open(self, newest: int) -> None:
        super()._open(newest)
        self.manifest = Manifest(**{**self.meta, "preprocessing": Preprocessing(**self.meta["preprocessing"])})


def write_bundle(path: Path, manifest: Manifest, members: Mapping[str, bytes]) -> None:
    with archive.replacing(path) as file:
        archive.write(file, "bundle", FORMAT, dataclasses.asdict(manifest), members)
