"""Arguments that several commands share."""

import argparse
import dataclasses
from pathlib import Path
from typing import Any

from edge_adapt.head import ENGINES
from edge_adapt.images import Preprocessing

RUNTIME = ("engine", "provider", "head_device", "threads", "max_memory")


def whole(text: str, least: int = 0) -> int:
    if not text.isdecimal() or int(text) < least:
        raise argparse.ArgumentTypeError(f"expected a whole number of {least} or more, not {text!r}")
    return int(text)


def positive(text: str) -> int:
    return whole(text, 1)


def numbers(text: str) -> tuple[float, ...]:
    try:
        return tuple(float(part) for part in text.strip("[]() ").split(","))
    except ValueError:
        raise argparse.ArgumentTypeError(f"expected numbers with commas between, not {text!r}") from None


def add_data(parser: argparse._ActionsContainer, required: bool) -> None:
    parser.add_argument(
        "--source",
        action="extend",
        nargs="+",
        required=required,
        metavar="DATA",
        help="labelled images, once per domain",
    )
    parser.add_argument("--validation", metavar="DATA", help="labelled images not trained on (default: held back)")
    parser.add_argument("--labels", type=Path, metavar="FILE", help="class names in the model's order, one a line")
    parser.add_argument("--size", type=positive, metavar="N", help="input side in pixels")
    parser.add_argument("--crop", type=float, metavar="F", help="keep this centred fraction of the shorter side")
    parser.add_argument("--mean", type=numbers, metavar="R,G,B", help="normalisation, on the 0 to 1 scale")
    parser.add_argument("--std", type=numbers, metavar="R,G,B")


def preprocessing(args: argparse.Namespace, default: Preprocessing) -> Preprocessing:
    return dataclasses.replace(default, **given(args, "size", "crop", "mean", "std"))


def add_runtime(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("runtime")
    group.add_argument("--engine", choices=("auto", *ENGINES), help="what runs the head (default: auto)")
    group.add_argument("--provider", help="tensorrt, cuda, xnnpack, nnapi, coreml, cpu or auto (the default)")
    group.add_argument("--head-device", choices=("cpu", "cuda"), help="where the torch engine runs")
    group.add_argument("--threads", type=positive, metavar="N", help="the stem's threads (default: one a core)")
    group.add_argument("--max-memory", metavar="SIZE", help="fit the process into this, such as 256MB")


def given(args: argparse.Namespace, *names: str) -> dict[str, Any]:
    """The named arguments that the user gave, so that the rest keep their defaults."""
    return {name: getattr(args, name) for name in names if getattr(args, name, None) is not None}
