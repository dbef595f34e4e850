"""What `LLM`, `AsyncLLM` and `LLMEngine` share: an engine, and the thread that drives it.

Each group of their methods, such as pooling's, is a subclass of `Client` in a file of its own. A
method only reads its arguments, and hands a coroutine function to `_run` or `_run_async`.
"""

import threading
import weakref
from collections.abc import Awaitable, Callable, Mapping, Sequence
from functools import cached_property, partial
from importlib import import_module
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, Self, TypeVar

from stoker.engine.engine import Engine
from stoker.engine.offline.settings import read_settings
from stoker.engine.request_state import RequestState
from stoker.system.streams import open_missing_streams

if TYPE_CHECKING:
    from stoker.engine.offline.model_config import ModelConfig
    from stoker.engine.offline.tokenizer import TokenizerLike

P = ParamSpec("P")
T = TypeVar("T")


class _Lifetime:
    """Is held by each client of an engine, which is closed when the last of them has gone."""


class Client:
    """Has an engine, whose workers end with its last client or with the program."""

    def _start(self, model: object, arguments: Mapping[str, Any]) -> None:
        """Takes the arguments of `LLM`, and returns once the model is loaded."""
        open_missing_streams()
        settings = read_settings(model, arguments)
        names = arguments.get("served_model_name") or settings.model
        self._model_name = str(names[0] if isinstance(names, list | tuple) else names)
        self._lifetime = _Lifetime()
        self._engine = Engine(settings)
        try:
            _import_asyncio()  # Importing it at the top would delay the start of the workers.
            from stoker.engine.offline.thread import EngineThread

            self._thread = EngineThread(self._engine)
        except BaseException:
            self._engine.close()
            raise
        try:
            weakref.finalize(self._lifetime, self._thread.close)
            self._run(_wait_until_ready)
            if arguments.get("disable_log_stats") is False:
                self._run(_keep_metrics, self._model_name)
        except BaseException:
            self.close()
            raise

    def _share(self, owner: "Client") -> None:
        """Uses the owner's engine, in place of `_start`."""
        self._model_name = owner._model_name
        self._lifetime = owner._lifetime
        self._engine = owner._engine
        self._thread = owner._thread

    @cached_property
    def model_config(self) -> "ModelConfig":
        from stoker.engine.offline.model_config import ModelConfig

        return ModelConfig.of(self._engine, self._model_name)

    @property
    def supported_tasks(self) -> tuple[str, ...]:
        """Is `("generate",)`, or a pooling model's tasks, such as "embed"."""
        pooling = self._engine.pooling
        return pooling.tasks if pooling else ("generate",)

    @cached_property
    def tokenizer(self) -> "TokenizerLike":
        from stoker.engine.offline.tokenizer import open_tokenizer

        return open_tokenizer(self._engine.files.tokenizer_path, self.model_config.tokenizer)

    def get_tokenizer(self) -> "TokenizerLike":
        """Returns a tokenizer with transformers' interface. Changing it changes no request."""
        return self.tokenizer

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
        for state in states:
            state.names = (request_id,)


def _import_asyncio() -> None:
    """Uses another thread, since asyncio cannot be imported again after a Ctrl-C in its import."""
    importer = threading.Thread(target=import_module, args=["asyncio"], daemon=True)
    importer.start()
    importer.join()


async def _wait_until_ready(engine: Engine) -> None:
    engine.wait_until_ready()


async def _keep_metrics(engine: Engine, model_name: str) -> None:
    from stoker.engine.observe.metrics import Metrics

    engine.observer = Metrics(engine, model_name)
