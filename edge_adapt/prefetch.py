"""Running an iterator ahead on its own thread, through a bounded queue."""

import queue
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

T = TypeVar("T")


def prefetch(items: Iterable[T], depth: int, most: Callable[[], int] = lambda: 1) -> Iterator[list[T]]:
    """Yield `items` in order, in groups of whatever is ready, up to `most()`. It never waits to fill a group.

    An exception from `items` is raised after the items before it.
    """
    ready: queue.Queue[tuple[bool, Any]] = queue.Queue(depth)
    abandoned = threading.Event()

    def produce() -> None:
        failure = None
        try:
            for item in items:
                ready.put((False, item))
                if abandoned.is_set():
                    return
        except BaseException as error:
            failure = error
        ready.put((True, failure))

    threading.Thread(target=produce, name="edge-adapt-decoder", daemon=True).start()
    try:
        while True:
            group: list[T] = []
            ended, value = ready.get()
            while not ended:
                group.append(value)
                if len(group) >= most() or ready.empty():
                    break
                ended, value = ready.get()
            if group:
                yield group
            if ended:
                if value is not None:
                    raise value
                return
    finally:
        abandoned.set()
        while not ready.empty():
            ready.get()
