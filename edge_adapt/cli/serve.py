import argparse
import dataclasses
import os

from edge_adapt.cli import streaming
from edge_adapt.errors import require


def add_arguments(parser: argparse.ArgumentParser) -> None:
    streaming.add_arguments(parser)
    server = parser.add_argument_group("server")
    server.add_argument("--host", help="the address to listen on (default: 127.0.0.1); any other needs a token")
    server.add_argument("--port", type=int, metavar="N", help="default: 8080")
    server.add_argument("--token", help="what clients must present; EDGE_ADAPT_TOKEN keeps it out of `ps`")


def main(args: argparse.Namespace) -> None:
    require("aiohttp", "serve")
    require("prometheus_client", "serve")
    from edge_adapt.serve.server import serve

    config = streaming.configure(args)
    serve(args.bundle, dataclasses.replace(config, token=config.token or os.environ.get("EDGE_ADAPT_TOKEN")))
