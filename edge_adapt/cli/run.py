import argparse
import dataclasses
import logging
import sys

from edge_adapt.cli import streaming
from edge_adapt.errors import EdgeAdaptError
from edge_adapt.station import Station

log = logging.getLogger(__name__)
add_arguments = streaming.add_arguments


def main(args: argparse.Namespace) -> None:
    config = streaming.configure(args)
    if not config.sources:
        raise EdgeAdaptError("give at least one SOURCE")
    config = dataclasses.replace(config, out=config.out or (None if config.mqtt else "-"))
    with Station(args.bundle, config) as station:
        station.stop_on_signals()
        if sys.stderr.isatty() and not (config.out == "-" and sys.stdout.isatty()):
            from tqdm import tqdm

            sizes = [source.total for source in station.sources]
            total = sum(filter(None, sizes)) if all(sizes) else None
            progress = station.enter_context(tqdm(total=total, unit="frame", leave=False))
            station.listeners.append(lambda *_: progress.update())
        station.pipeline.run()
    log.info("%s", station.summary())
    if station.totals["unreadable"] and not station.totals["answered"]:
        raise EdgeAdaptError("no input could be read: each record's `error` says why")
