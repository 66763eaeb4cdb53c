"""POST /predict: taking an image in, within fixed limits."""

import asyncio
import threading
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor

from aiohttp import BodyPartReader, web
from aiohttp.http_exceptions import HttpProcessingError

from edge_adapt.errors import ImageError, ImageTooLargeError
from edge_adapt.head import ANSWER_ROWS
from edge_adapt.records import Frame, Prediction
from edge_adapt.serve.access import refusal
from edge_adapt.station import Station

SOURCE = "http"
MAX_UPLOAD = 20 * 2**20
MOST_REQUESTS = 32
MOST_BYTES = 2 * MAX_UPLOAD
"""The most that all unanswered requests may hold between them."""
READ_SECONDS = 30.0


class Uploads:
    def __init__(self, station: Station) -> None:
        self._station = station
        self._threads = station.enter_context(ThreadPoolExecutor(ANSWER_ROWS, "edge-adapt-http"))
        self._decoded: deque[tuple[Frame, Future[Prediction]]] = deque()
        self._answering = threading.Lock()
        self._requests = self._bytes = 0
        self.refused = 0

    async def predict(self, request: web.Request) -> web.Response:
        too_large = f"the upload is over the limit of {MAX_UPLOAD // 2**20} MiB"
        size = MAX_UPLOAD if request.content_length is None else request.content_length
        if size > MAX_UPLOAD:
            return refusal(413, too_large)
        if self._requests >= MOST_REQUESTS or self._bytes + size > MOST_BYTES:
            self.refused += 1
            return refusal(429, "the model is busy", **{"Retry-After": "1"})
        self._requests, self._bytes = self._requests + 1, self._bytes + size
        try:
            image = await asyncio.wait_for(_image(request), READ_SECONDS)
            answer = await asyncio.get_running_loop().run_in_executor(self._threads, self._answer, image)
            return web.json_response(answer.record())
        except web.HTTPRequestEntityTooLarge:
            return refusal(413, too_large)
        except asyncio.TimeoutError:
            return refusal(408, f"the upload took over {READ_SECONDS:.0f} seconds")
        except ImageError as error:
            self._station.totals["unreadable"] += 1
            return refusal(413 if isinstance(error, ImageTooLargeError) else 400, str(error))
        finally:
            self._requests, self._bytes = self._requests - 1, self._bytes - size

    def _answer(self, image: bytes) -> Prediction:
        """Decode, then wait for the model. Whichever thread gets it answers all that are waiting, as one batch."""
        mine: Future[Prediction] = Future()
        self._decoded.append((self._station.runtime.prepare(image, SOURCE), mine))
        with self._answering:
            if not mine.done():
                waiting = [self._decoded.popleft() for _ in range(len(self._decoded))]
                try:
                    answers = self._station.runtime.answer([frame for frame, _ in waiting])
                    for (frame, future), answer in zip(waiting, answers, strict=True):
                        self._station.record(frame, answer)
                        future.set_result(answer)
                finally:
                    for _, future in waiting:
                        future.cancel()  # Only those that a failure left unanswered.
        return mine.result()


async def _image(request: web.Request) -> bytes:
    """The body, or a form's one file. It stays in memory, where `request.post()` would spool it to disk."""
    if not request.content_type.startswith("multipart/"):
        return await request.read()
    files: list[bytearray] = []
    fields: list[bytearray] = []
    try:
        async for part in await request.multipart():
            if not isinstance(part, BodyPartReader):
                raise ValueError("it is nested")
            data = bytearray()
            while not part.at_eof():
                data += await part.read_chunk(2**16)
                if request.content.total_bytes > MAX_UPLOAD:
                    raise web.HTTPRequestEntityTooLarge(MAX_UPLOAD, request.content.total_bytes)
            (fields if part.filename is None else files).append(data)
    except (ValueError, KeyError, AssertionError, HttpProcessingError) as error:
        raise ImageError(f"the multipart body is malformed: {error}") from error
    if len(files or fields) != 1:
        raise ImageError(f"send one image in each request, not {len(files)}")
    return bytes((files or fields)[0])
