import argparse
from pathlib import Path

from edge_adapt.cli import options, output
from edge_adapt.diagnosis import diagnose
from edge_adapt.errors import EdgeAdaptError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("bundle", type=Path, nargs="?", metavar="BUNDLE", help="replay its stored inputs here")
    output.add_json(parser)
    options.add_runtime(parser)


def main(args: argparse.Namespace) -> None:
    report = diagnose(args.bundle, **options.given(args, *options.RUNTIME))
    output.show(report, args.json)
    if report["problems"]:
        raise EdgeAdaptError("; ".join(report["problems"]))
