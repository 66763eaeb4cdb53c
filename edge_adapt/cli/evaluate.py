import argparse
from pathlib import Path

from edge_adapt import evaluation
from edge_adapt.cli import options, output
from edge_adapt.datasets import read_dataset


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("bundle", type=Path, metavar="BUNDLE")
    parser.add_argument("data", type=Path, metavar="DATA", help="class folders, a list of paths, or a CSV")
    parser.add_argument("--order", choices=("shuffled", "given"), help="default: shuffle a folder, keep a list's order")
    parser.add_argument("--seed", type=options.whole, default=0, metavar="N", help="of the shuffle")
    output.add_json(parser)
    options.add_runtime(parser)


def main(args: argparse.Namespace) -> None:
    samples = read_dataset(args.data)
    if args.order == "shuffled" or (args.order is None and args.data.is_dir()):
        samples = evaluation.shuffled(samples, args.seed)
    results = evaluation.evaluate(args.bundle, samples, **options.given(args, *options.RUNTIME))
    if args.json:
        output.show(results, as_json=True)
    else:
        print(evaluation.as_table(results))
