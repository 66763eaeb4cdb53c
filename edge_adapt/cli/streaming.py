"""The flags that `run` and `serve` share."""

import argparse
import dataclasses
from pathlib import Path

from edge_adapt.cli import options
from edge_adapt.config import Config, read_config
from edge_adapt.errors import EdgeAdaptError
from edge_adapt.sinks.filters import ANY_CLASS
from edge_adapt.sources import SourceSpec


def _threshold(text: str) -> tuple[str, float]:
    label, _, value = text.rpartition("=")
    try:
        return label or ANY_CLASS, float(value)
    except ValueError:
        raise argparse.ArgumentTypeError(f"expected 0.8 or CLASS=0.8, not {text!r}") from None


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("bundle", type=Path, metavar="BUNDLE")
    parser.add_argument(
        "locations", nargs="*", metavar="SOURCE", help="an image, folder, .txt list, video, URL, /dev/videoN, or -"
    )
    parser.add_argument("--config", type=Path, metavar="FILE", help="a TOML file of settings; flags override it")
    parser.add_argument("--method", choices=("adapac", "shadow", "none"), help="default: adapac")
    parser.add_argument("--state", metavar="DIR", help="keep what is learned here")
    parser.add_argument("--save-every", type=float, metavar="SECONDS", help="default: 600, or more for a large state")
    options.add_runtime(parser)
    sources = parser.add_argument_group("for every SOURCE")
    sources.add_argument("--name", action="append", help="its name in records and state; repeat for each in turn")
    sources.add_argument("--fps", type=float, help="take at most this many frames a second")
    sources.add_argument("--crop", type=options.numbers, metavar="L,T,R,B", help="the region to use, as fractions")
    sources.add_argument("--watch", action="store_true", help="keep reading folders as images arrive")
    sources.add_argument("--live", action="store_true", help="drop a pipe's frames when behind, as for a camera")
    outputs = parser.add_argument_group("outputs")
    outputs.add_argument("--out", metavar="FILE", help="append answers here: JSON Lines, or CSV if named .csv")
    outputs.add_argument("--metrics", metavar="FILE", help="append a JSON record for each batch here")
    outputs.add_argument("--mqtt", metavar="URL", help="publish both to mqtt://user:password@host:1883/prefix")
    outputs.add_argument("--log-size", metavar="SIZE", help="rotate files at this size (default for cameras: 100MB)")
    outputs.add_argument(
        "--confirm", type=options.positive, metavar="N", help="only changes of label that last N frames"
    )
    outputs.add_argument(
        "--threshold", type=_threshold, action="append", metavar="[CLASS=]P", help="leave out less confident answers"
    )


def configure(args: argparse.Namespace) -> Config:
    config = read_config(args.config) if args.config else Config()
    if args.name and len(args.name) not in (1, len(args.locations)):
        raise EdgeAdaptError("give --name once for each SOURCE")
    names = (args.name or [None]) * len(args.locations)
    common = options.given(args, "fps", "crop", "watch", "live")
    sources = [SourceSpec(location, name, **common) for location, name in zip(args.locations, names, strict=False)]
    return dataclasses.replace(
        config,
        sources=config.sources + sources,
        thresholds=config.thresholds | dict(args.threshold or ()),
        **options.given(args, *(field.name for field in dataclasses.fields(Config))),
    )
