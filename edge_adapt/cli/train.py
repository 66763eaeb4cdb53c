import argparse
from pathlib import Path

from edge_adapt.cli import options
from edge_adapt.errors import require


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_data(parser, required=True)
    parser.add_argument("--site", metavar="FOLDER", help="unlabelled images of the site")
    parser.add_argument("--backbone", required=True, metavar="NAME", help="a timm name, small or small-d4")
    parser.add_argument("--out", type=Path, required=True, metavar="RUN", help="the run's folder")
    parser.add_argument("--recipe", choices=("robust", "augmented", "sidda", "plain"), help="default: robust")
    parser.add_argument("--epochs", type=options.positive, metavar="N", help="default: enough for 1,500 steps")
    parser.add_argument("--batch-size", type=options.positive, metavar="N", help="source images a step on each rank")
    parser.add_argument("--lr", type=float, help="peak step size (default: to suit the backbone)")
    parser.add_argument("--patience", type=options.positive, metavar="N", help="stop after N epochs with no gain")
    parser.add_argument("--seed", type=options.whole, metavar="N")
    parser.add_argument("--weights", type=Path, metavar="FILE", help="start from this state dict; download nothing")
    parser.add_argument("--no-pretrained", action="store_false", dest="pretrained", help="start from random weights")
    parser.add_argument("--device", help="cuda, mps or cpu (default: the first that is present)")
    parser.add_argument("--resume", action="store_true", help="go on from RUN's last checkpoint")


def main(args: argparse.Namespace) -> None:
    require("edge_adapt_export", "export")
    from edge_adapt_export import Settings, backbones, train

    names = ("site", "validation", "labels", "recipe", "epochs", "batch_size", "lr", "patience", "seed", "weights")
    settings = Settings(
        args.source,
        args.backbone,
        preprocessing=options.preprocessing(args, backbones.trained_preprocessing(args.backbone)),
        pretrained=args.pretrained,
        **options.given(args, *names),
    )
    train(settings, args.out, args.resume, args.device)
