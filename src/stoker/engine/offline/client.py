"""What `LLM`, `AsyncLLM` and `LLMEngine` share: an engine, and the thread that drives it.

Each group of their methods, such as pooling's, is a subclass of `Client` in a file of its own. A
method only reads its arguments, and hands a coroutine function to `_run` or `_run_async`.
"""

import weakref
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Concatenate, ParamSpec, Self, TypeVar

from stoker.contract.settings import Settings
from stoker.engine.engine import Engine
from stoker.engine.offline.request_ids import RequestIds
from stoker.engine.request_state import RequestState
from stoker.system.streams import open_missing_streams

P = ParamSpec("P")
T = TypeVar("T")


class Client:
    """Owns an engine, whose workers end with this object or with the program."""

    def _start(self, settings: Settings) -> None:
        """Returns once the model is loaded."""
        open_missing_streams()
        self._engine = Engine(settings)
        self._request_ids = RequestIds()
        try:
            # This imports asyncio, which would delay the start of the workers at the top.
            from stoker.engine.offline.thread import EngineThread

            self._thread = EngineThread(self._engine)
        except BaseException:
            self._engine.close()
            raise
        try:
            weakref.finalize(self, self._thread.close)
            self._run(_wait_until_ready)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        """Ends the worker and frees its memory now."""
        self._thread.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _run(
        self,
        function: Callable[Concatenate[Engine, P], Awaitable[T]],
        *arguments: P.args,
        **keywords: P.kwargs,
    ) -> T:
        """Waits for `function(engine, ...)` on the engine's thread. Ctrl-C cancels it."""
        return self._thread.run(partial(function, self._engine, *arguments, **keywords))

    async def _run_async(
        self,
        function: Callable[Concatenate[Engine, P], Awaitable[T]],
        *arguments: P.args,
        **keywords: P.kwargs,
    ) -> T:
        """Awaits `function(engine, ...)` on the engine's thread, from any event loop."""
        return await self._thread.run_async(partial(function, self._engine, *arguments, **keywords))

    def _track(self, request_id: str, states: Sequence[RequestState]) -> None:
        """Lets `abort` find these requests by their caller's id. It runs on the engine's thread."""
        self._request_ids.add(self._engine, request_id, states)


async def _wait_until_ready(engine: Engine) -> None:
    engine.wait_until_ready()
