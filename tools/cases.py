"""What a benchmark runs on: a bundle with its images, given directly or exported from the PACS models."""

import argparse
import contextlib
from dataclasses import dataclass
from pathlib import Path

from edge_adapt.bundle import Bundle, Manifest

DOMAINS = ("art_painting", "cartoon", "photo", "sketch")


@dataclass(frozen=True)
class Case:
    name: str
    bundle: Path
    site: Path
    validation: Path | None = None
    weights: Path | None = None
    """The float model behind the bundle, for the baselines."""
    whole_bundle: Path | None = None
    """The same model exported with `--split input`."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    own = parser.add_argument_group("one bundle")
    own.add_argument("--bundle", type=Path)
    own.add_argument("--site", type=Path, metavar="DATA", help="labelled images of the site; labels only score")
    own.add_argument("--validation", type=Path, metavar="DATA", help="labelled source images not trained on")
    own.add_argument("--weights", type=Path, help="the bundle's timm state dict, for the baselines")
    own.add_argument("--whole-bundle", type=Path, help="the same model exported with --split input")
    pacs = parser.add_argument_group("or PACS, each domain left out in turn")
    pacs.add_argument("--pacs", type=Path, default=Path("../shared/pacs"))
    pacs.add_argument("--models", type=Path, default=Path("../shared/models"))
    pacs.add_argument("--domains", nargs="+", choices=DOMAINS, default=DOMAINS)
    pacs.add_argument("--bundles", type=Path, default=Path("results/bundles"), help="where exports are kept")


def from_arguments(args: argparse.Namespace, whole: bool = False) -> list[Case]:
    if args.bundle:
        if not args.site:
            raise SystemExit("--bundle needs --site")
        return [Case(args.bundle.stem, args.bundle, args.site, args.validation, args.weights, args.whole_bundle)]
    return [_pacs_case(args, domain, whole) for domain in args.domains]


def _pacs_case(args: argparse.Namespace, domain: str, whole: bool) -> Case:
    weights = args.models / f"resnet18-without-{domain}.safetensors"
    validation = weights.with_suffix(".validation.txt")
    bundles = {None: args.bundles / f"{domain}.eab", "input": args.bundles / f"{domain}-whole.eab"}
    for split, bundle in bundles.items():
        if not bundle.exists() and (whole or split is None):
            from edge_adapt_export import backbones, export

            sources = [args.pacs / other for other in DOMAINS if other != domain]
            export(backbones.load("resnet18", weights, 7, 224), sources, bundle, validation=validation, split=split)
    return Case(domain, bundles[None], args.pacs / domain, validation, weights, bundles["input"])


def manifest_of(path: Path) -> Manifest:
    with contextlib.closing(Bundle(path)) as bundle:
        return bundle.manifest


def bundle_id(path: Path) -> str:
    with contextlib.closing(Bundle(path)) as bundle:
        return bundle.id
