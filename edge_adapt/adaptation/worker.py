"""Where learning runs: in line for files, so that a run repeats exactly, and aside for live sources."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

BACKLOG = 16
"""With this many jobs waiting, learning skips frames. Answers never wait for it."""


class Worker:
    """Runs jobs one at a time, in order."""

    def __init__(self, background: bool) -> None:
        self._pool = ThreadPoolExecutor(1, "edge-adapt-learner") if background else None
        self._jobs: deque[Future[None]] = deque()

    def has_room(self, reserve: int = 0) -> bool:
        """Whether more than `reserve` places are free. A finished job's error is raised here."""
        while self._jobs and self._jobs[0].done():
            self._jobs.popleft().result()
        return len(self._jobs) + reserve < BACKLOG

    def submit(self, job: Callable[[], None]) -> None:
        if self._pool is None:
            job()
        else:
            self._jobs.append(self._pool.submit(job))

    def wait(self) -> None:
        while self._jobs:
            self._jobs.popleft().result()

    def close(self) -> None:
        if self._pool:
            self._pool.shutdown()
