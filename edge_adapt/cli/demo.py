import argparse
import tempfile
from pathlib import Path

from edge_adapt.errors import require


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--out", type=Path, metavar="FOLDER", help="keep the images, run and bundle here")


def main(args: argparse.Namespace) -> None:
    demo = require("edge_adapt_export.demo", "export")
    with tempfile.TemporaryDirectory() as scratch:
        print(demo.run(args.out or Path(scratch)))
