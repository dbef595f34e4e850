"""Runs the asynchronous client from a command, which is otherwise synchronous."""

import asyncio
import signal
from collections.abc import Awaitable
from typing import TypeVar

import uvloop

from stoker.system.limits import allow_many_files

T = TypeVar("T")


def run_async(work: Awaitable[T]) -> T:
    """Awaits `work` on a new event loop, and cancels any tasks that it leaves running.

    Ctrl-C and SIGTERM cancel `work`. Unless it handles that, this raises `KeyboardInterrupt`.
    """
    allow_many_files()  # Each request in flight holds a socket.
    try:
        return uvloop.run(_cancel_on_sigterm(work))
    except asyncio.CancelledError:
        raise KeyboardInterrupt from None


async def _cancel_on_sigterm(work: Awaitable[T]) -> T:
    """Treats SIGTERM as asyncio treats SIGINT. Its usual handler could raise in any task."""
    loop = asyncio.get_running_loop()
    task = asyncio.ensure_future(work)
    previous = signal.signal(signal.SIGTERM, lambda *_: loop.call_soon_threadsafe(task.cancel))
    try:
        return await task
    finally:
        signal.signal(signal.SIGTERM, previous)
