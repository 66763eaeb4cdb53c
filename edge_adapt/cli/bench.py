import argparse
from pathlib import Path

from edge_adapt import files
from edge_adapt.adaptation.learner import BATCH
from edge_adapt.benchmark import bench
from edge_adapt.cli import options, output
from edge_adapt.errors import EdgeAdaptError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("bundle", type=Path, metavar="BUNDLE")
    parser.add_argument("--images", type=Path, metavar="FOLDER", help="time these files (default: decoded frames)")
    parser.add_argument("--frames", type=lambda text: options.whole(text, BATCH), default=1024, metavar="N")
    parser.add_argument("--fps", type=options.positive, default=30, help="the camera's rate, for the latency test")
    output.add_json(parser)
    options.add_runtime(parser)


def main(args: argparse.Namespace) -> None:
    images = files.images_in(args.images) if args.images else None
    if images == []:
        raise EdgeAdaptError(f"{args.images} holds no images")
    output.show(bench(args.bundle, images, args.frames, args.fps, **options.given(args, *options.RUNTIME)), args.json)
