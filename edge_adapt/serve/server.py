"""The routes, and the server's life from start to a clean stop."""

import asyncio
import logging
import time
from pathlib import Path

from aiohttp import web
from aiohttp.typedefs import Handler

from edge_adapt.config import Config
from edge_adapt.errors import EdgeAdaptError
from edge_adapt.serve import access, monitor, uploads
from edge_adapt.serve.metrics import Metrics
from edge_adapt.station import Station

SERVER_BYTES = 8 * 2**20 + uploads.MOST_BYTES

log = logging.getLogger(__name__)


def serve(bundle: Path, config: Config) -> None:
    if not config.token and not access.is_loopback(config.host):
        raise EdgeAdaptError(f"listening on {config.host} needs a token: set EDGE_ADAPT_TOKEN or --token")
    if any(spec.name == uploads.SOURCE for spec in config.sources):
        raise EdgeAdaptError(f"the source name {uploads.SOURCE!r} is taken by uploaded images")
    with Station(bundle, config, uploads.SOURCE, SERVER_BYTES) as station:
        station.stop_on_signals()
        asyncio.run(_serve(station, config))
    log.info("%s", station.summary())


async def _serve(station: Station, config: Config) -> None:
    view = monitor.Monitor(station)
    runner = web.AppRunner(
        _application(station, view, config.token or None), access_log=None, shutdown_timeout=5, auto_decompress=False
    )
    await runner.setup()
    try:
        await web.TCPSite(runner, config.host, config.port).start()
        host = f"[{config.host}]" if ":" in config.host else config.host
        log.info("listening on http://%s:%d", host, runner.addresses[0][1])
        pipeline = asyncio.ensure_future(asyncio.to_thread(station.pipeline.run))
        sampled = time.monotonic()
        while not station.pipeline.stop.is_set() and not (pipeline.done() and pipeline.exception()):
            await asyncio.sleep(0.1)
            if time.monotonic() - sampled >= monitor.SAMPLE_SECONDS:
                sampled = time.monotonic()
                view.sample()
        await pipeline
    finally:
        station.pipeline.stop.set()
        await runner.cleanup()


def _application(station: Station, view: monitor.Monitor, token: str | None) -> web.Application:
    runtime, uploaded = station.runtime, uploads.Uploads(station)
    metrics = Metrics(station, uploaded)

    async def health(request: web.Request) -> web.Response:
        down = sum(not source.connected for source in station.sources)
        return web.json_response({"status": "degraded" if down else "ok", "sources_down": down})

    async def scrape(request: web.Request) -> web.Response:
        return web.Response(body=metrics.text(), headers={"Content-Type": "text/plain; version=0.0.4; charset=utf-8"})

    async def status(request: web.Request) -> web.Response:
        return web.json_response(await asyncio.to_thread(view.snapshot))

    async def control(request: web.Request) -> web.Response:
        source = request.query.get("source")
        if source is not None and source not in runtime.status():
            return access.refusal(404, f"there is no source named {source!r}")
        await asyncio.to_thread(getattr(runtime, request.match_info["action"]), source)
        return web.json_response({name: {"paused": each.paused} for name, each in runtime.status().items()})

    application = web.Application(middlewares=[access.guard(token)], client_max_size=uploads.MAX_UPLOAD + 1)
    application.add_routes(
        [
            web.post("/predict", uploaded.predict),
            web.post("/{action:pause|resume|reset}", control),
            web.get("/healthz", health),
            web.get("/metrics", scrape),
            web.get("/status", status),
            web.get("/", _static("page.html", "text/html")),
            web.get("/page.css", _static("page.css", "text/css")),
            web.get("/page.js", _static("page.js", "text/javascript")),
        ]
    )
    return application


def _static(name: str, content_type: str) -> Handler:
    body = Path(__file__).with_name(name).read_bytes()

    async def handler(request: web.Request) -> web.Response:
        return web.Response(body=body, content_type=content_type, charset="utf-8")

    return handler
