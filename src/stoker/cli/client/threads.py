"""Many requests in flight, each on a thread that Ctrl-C does not wait for."""

import queue
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from stoker.system.limits import allow_many_files

T = TypeVar("T")
R = TypeVar("R")

MOST_THREADS = 4096


def concurrently(work: Callable[[T], R], items: Iterable[T], limit: int | None) -> Iterator[R]:
    """The results, as they come. `items` may sleep, to set the times at which work begins."""
    allow_many_files()
    room = threading.Semaphore(min(limit or MOST_THREADS, MOST_THREADS))
    # A list of one result, an exception, or at last the number of items.
    news: queue.SimpleQueue[list[R] | Exception | int] = queue.SimpleQueue()
    abandoned = threading.Event()

    def do(item: T) -> None:
        try:
            news.put([work(item)])
        except Exception as error:
            news.put(error)
        room.release()

    def begin_all() -> None:
        begun = 0
        try:
            for item in items:
                room.acquire()
                if abandoned.is_set():
                    return
                threading.Thread(target=do, args=[item], daemon=True).start()
                begun += 1
            news.put(begun)
        except Exception as error:
            news.put(error)

    threading.Thread(target=begin_all, daemon=True).start()
    done, total = 0, None
    try:
        while done != total:
            match news.get():
                case Exception() as error:
                    raise error
                case int(count):
                    total = count
                case [result]:
                    done += 1
                    yield result
    finally:
        abandoned.set()
