"""Whatever FFmpeg reads, through PyAV: video files, network streams, V4L2 cameras and pipes."""

import itertools
import logging
import math
import threading
import time
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any

import av
import numpy as np

from edge_adapt import urls
from edge_adapt.errors import EdgeAdaptError
from edge_adapt.images import MAX_PIXELS
from edge_adapt.records import Failure, Frame
from edge_adapt.runtime import Decoding, Runtime
from edge_adapt.sources.base import Source, SourceSpec

TIMEOUT_SECONDS = 10.0
BACK_OFF_SECONDS = (0.5, 15.0)
_RECORDINGS = (".mp4", ".mov", ".mkv", ".webm", ".avi", ".m4v")
_ANY_METADATA: dict[str, Any] = {"metadata_errors": "replace"} if int(av.__version__.split(".")[0]) < 19 else {}
"""Before version 19, which Python 3.10 cannot have, PyAV refuses a title that is not UTF-8 unless it is given this."""

log = logging.getLogger(__name__)


class Video(Source):
    memory = 45 * 2**20

    def __init__(self, spec: SourceSpec) -> None:
        super().__init__(spec, "stdin" if spec.location == "-" else urls.redacted(spec.location))
        location = spec.location
        self._open_options: dict[str, Any] = {}
        self._reconnects = False
        if urls.is_url(location):
            self._target = urls.escaped(location)
            downloaded = location.lower().startswith("http") and location.lower().split("?")[0].endswith(_RECORDINGS)
            self._reconnects = not downloaded
            # Without nobuffer, the seconds of a camera's video that FFmpeg probes arrive at once, and stale.
            options = {} if downloaded else {"fflags": "nobuffer", "fpsprobesize": "0"}
            if location.lower().startswith("rtsp"):
                options["rtsp_transport"] = "tcp"
            self._open_options = {"timeout": TIMEOUT_SECONDS, "container_options": options}
        elif location != "-" and Path(location).is_char_device():
            self._target, self._open_options, self._reconnects = location, {"format": "v4l2"}, True
        else:
            self._target = "pipe:0" if location == "-" else f"file:{location}"
            self.endless = location == "-" or Path(location).is_fifo()
        self.live = self._reconnects or spec.live
        self.endless |= self.live
        self.connected = not self._reconnects
        self._numbers = itertools.count()
        self._next_due = -math.inf

    def read(self, runtime: Runtime, stop: threading.Event) -> Generator[Decoding, None, None]:
        wait = BACK_OFF_SECONDS[0]
        while not stop.is_set():
            try:
                yield from self._frames(runtime, stop)
                cause = "the stream ended"
            except av.FFmpegError as error:
                cause = error.strerror or "unknown error"  # Its full text would hold the URL.
                if not self._reconnects:
                    yield Failure(next(self._numbers), self.name, f"cannot read the video: {cause}")
            if not self._reconnects or stop.is_set():
                return
            wait = BACK_OFF_SECONDS[0] if self.connected else wait
            if wait < BACK_OFF_SECONDS[1]:
                log.warning("%s: %s; trying again", self.name, cause)
            self.connected = False
            stop.wait(wait)
            wait = min(2 * wait, BACK_OFF_SECONDS[1])

    def _frames(self, runtime: Runtime, stop: threading.Event) -> Iterator[Frame | Failure]:
        with av.open(self._target, **_ANY_METADATA, **self._open_options) as container:
            if not container.streams.video or container.streams.video[0].codec_context is None:
                if self._reconnects:
                    return
                raise EdgeAdaptError(f"{self.name} has no video in it")
            stream = container.streams.video[0]
            stream.codec_context.options = {"max_pixels": str(MAX_PIXELS)}
            for packet in container.demux(stream):
                if stop.is_set():
                    return
                try:
                    frames = packet.decode()
                except av.InvalidDataError as error:
                    if not self.connected:  # A camera's frames before its first key frame.
                        continue
                    yield Failure(next(self._numbers), self.name, f"cannot decode the frame: {error.strerror}")
                    continue
                for frame in frames:
                    if not self.connected:
                        log.info("%s: connected", self.name)
                    self.connected, number = True, next(self._numbers)
                    if self._wanted(frame):
                        yield runtime.try_prepare(_upright(frame), self.name, number, self.spec.crop)

    def _wanted(self, frame: av.VideoFrame) -> bool:
        """Apply the frame-rate cap: by the clock for a camera, and by its own times for a recording."""
        if not self.spec.fps:
            return True
        now = time.monotonic() if self.live or frame.time is None else frame.time
        period = 1 / self.spec.fps
        if now < self._next_due - 1e-6:
            return False
        self._next_due = (self._next_due if now - self._next_due < period else now) + period
        return True


def _upright(frame: av.VideoFrame) -> np.ndarray:
    return np.rot90(frame.to_ndarray(format="rgb24"), round(frame.rotation / 90))
