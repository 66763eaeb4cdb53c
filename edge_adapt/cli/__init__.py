"""The `edge-adapt` command. Each subcommand is a module with `add_arguments(parser)` and `main(args)`."""

import argparse
import importlib
import io
import logging
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

from edge_adapt import urls
from edge_adapt.errors import EdgeAdaptError

COMMANDS = {
    "demo": "train, export and adapt on bundled digits, in about a minute",
    "train": "train a backbone with SIDDA",
    "export": "turn a training run or a weights file into a bundle",
    "run": "classify images, videos or cameras while adapting",
    "serve": "the same behind HTTP, with metrics and a live page",
    "evaluate": "online accuracy on labelled images, frozen beside adapted",
    "bench": "latency, throughput and RAM on this device",
    "inspect": "describe a bundle",
    "doctor": "check this device's install, and a bundle against it",
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {urls.redacted(message)} (see --help)\n")


def main(argv: Sequence[str] | None = None) -> int:
    """Run one subcommand and return the exit status."""
    words = list(sys.argv[1:] if argv is None else argv)
    overview = _Parser(prog="edge-adapt", description="Adapt an image classifier on the device, without labels.")
    commands = overview.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        commands.add_parser(name, help=summary)
    name = overview.parse_args(words[:1]).command
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    logging.basicConfig(format="%(message)s")
    for package in ("edge_adapt", "edge_adapt_export"):
        logging.getLogger(package).setLevel(logging.INFO)
    try:
        # Importing only the chosen command keeps start-up short.
        command = importlib.import_module(f"{__name__}.{name}")
        parser = _Parser(prog=f"edge-adapt {name}", description=COMMANDS[name])
        command.add_arguments(parser)
        return command.main(parser.parse_intermixed_args(words[1:])) or 0
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (EdgeAdaptError, OSError) as error:
        print("edge-adapt:", *urls.redacted(str(error)).splitlines(), file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
