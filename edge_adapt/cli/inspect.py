import argparse
import contextlib
import dataclasses
from pathlib import Path

from edge_adapt.bundle import Bundle
from edge_adapt.cli import output


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("bundle", type=Path, metavar="BUNDLE")
    output.add_json(parser)


def main(args: argparse.Namespace) -> None:
    with contextlib.closing(Bundle(args.bundle)) as bundle:
        manifest = bundle.manifest
        description = {
            "bundle": bundle.id,
            "format": bundle.version,
            **{name: getattr(manifest, name) for name in ("backbone", "precision", "split", "labels")},
            "preprocessing": dataclasses.asdict(manifest.preprocessing),
            **manifest.report,
            "bytes": bundle.sizes,
        }
    output.show(description, args.json)
