import argparse
from pathlib import Path

from edge_adapt.cli import options
from edge_adapt.errors import EdgeAdaptError, require
from edge_adapt.images import Preprocessing

_WITH_WEIGHTS = ("backbone", "weights", "source", "validation", "labels", "size", "crop", "mean", "std")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", nargs="?", type=Path, metavar="RUN", help="a folder written by `train`")
    parser.add_argument("--out", type=Path, required=True, metavar="FILE", help="the bundle to write")
    parser.add_argument("--precision", choices=("auto", "int8", "fp16", "fp32"), default="auto", help="of the stem")
    parser.add_argument("--split", metavar="STAGE", help="begin the head at this stage, such as layer4, or at input")
    weights = parser.add_argument_group("instead of RUN")
    weights.add_argument("--backbone", metavar="NAME", help="a timm or torchvision architecture")
    weights.add_argument("--weights", type=Path, metavar="FILE", help="its state dict: safetensors or PyTorch")
    options.add_data(weights, required=False)
    weights.add_argument("--skip-checks", action="store_true", help="export even if validation accuracy is suspect")


def main(args: argparse.Namespace) -> None:
    given = [name for name in _WITH_WEIGHTS if getattr(args, name) is not None]
    if args.run and given:
        raise EdgeAdaptError(f"a RUN holds its own settings: leave out --{given[0]}")
    if not args.run and (missing := [name for name in _WITH_WEIGHTS[:3] if name not in given]):
        raise EdgeAdaptError(f"give a RUN, or --backbone, --weights and --source (--{missing[0]} is missing)")
    require("edge_adapt_export", "export")
    from edge_adapt_export import backbones, data, export
    from edge_adapt_export.training.runs import export_run

    if args.run:
        export_run(args.run, args.out, precision=args.precision, split=args.split)
        return
    preprocessing = options.preprocessing(args, Preprocessing())
    splits = data.gather(args.source, args.validation, args.labels)
    export(
        backbones.load(args.backbone, args.weights, len(splits.labels), preprocessing.size),
        splits.train,
        args.out,
        validation=splits.validation,
        labels=splits.labels,
        preprocessing=preprocessing,
        precision=args.precision,
        split=args.split,
        backbone=args.backbone,
        check=not args.skip_checks,
    )
