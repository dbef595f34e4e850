"""`AsyncLLM`, which streams outputs to the coroutines of the caller's own event loop."""

import os
from collections.abc import AsyncGenerator, Collection, Iterable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, Self

from stoker.contract.errors import ArgumentError
from stoker.engine.engine import Engine
from stoker.engine.offline.adapters import AsyncAdapterMethods
from stoker.engine.offline.arguments import (
    as_request_ids,
    as_sampling_params,
    known_arguments_only,
    refuse_unless_empty,
)
from stoker.engine.offline.control import AsyncControlMethods
from stoker.engine.offline.inputs import PromptType
from stoker.engine.offline.params import SamplingParams
from stoker.engine.offline.pooling import AsyncPoolingMethods
from stoker.engine.offline.streams import Stream, interrupt
from stoker.engine.offline.weights import AsyncWeightMethods
from stoker.engine.outputs import RequestOutput
from stoker.lora.request import LoRARequest

if TYPE_CHECKING:
    from stoker.engine.offline.engine_args import EngineArgs


class AsyncLLM(AsyncPoolingMethods, AsyncAdapterMethods, AsyncControlMethods, AsyncWeightMethods):
    """A model that serves many coroutines at once. They may run on any event loops.

    Making one blocks until the model is loaded, as in vLLM.
    """

    def __init__(self, model: str | os.PathLike[str], **settings: Any) -> None:
        """Takes the arguments of `LLM`."""
        self._streams: set[Stream] = set()  # those whose readers have not left
        self._start(model, settings)

    @classmethod
    @known_arguments_only
    def from_engine_args(
        cls,
        engine_args: "EngineArgs",
        start_engine_loop: bool = True,
        usage_context: object = None,
        stat_loggers: None = None,
    ) -> Self:
        """`start_engine_loop` and `usage_context` are vLLM's, and change nothing."""
        refuse_unless_empty(stat_loggers=stat_loggers)
        return cls(**vars(engine_args))

    @known_arguments_only
    async def generate(
        self,
        prompt: PromptType,
        sampling_params: SamplingParams,
        request_id: str,
        *,
        lora_request: LoRARequest | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        trace_headers: Mapping[str, str] | None = None,
        priority: int = 0,
        data_parallel_rank: int | None = None,
    ) -> AsyncGenerator[RequestOutput, None]:
        """Yields a prompt's outputs, of the kind that `sampling_params.output_kind` asks for.

        The last one is `finished`. Cancelling the reader or closing the generator ends the request.
        """
        if self._engine.settings.data_parallel_size > 1 and data_parallel_rank is not None:
            raise ArgumentError("data_parallel_rank is not supported: Stoker picks the replica.")
        params = as_sampling_params(sampling_params)
        stream = Stream(request_id, prompt, params, lora_request, tokenization_kwargs, priority)
        is_finished = False
        try:
            self._streams.add(stream)
            while not is_finished:
                output: RequestOutput = await self._run_async(stream.next_output)
                is_finished = output.finished
                yield output
        finally:
            self._streams.discard(stream)
            if not is_finished:  # A reader that was cancelled may not get to await anything more.
                self._thread.start(partial(_abort, self._engine, [stream], ()))

    @known_arguments_only
    async def abort(self, request_id: str | Iterable[str], internal: bool = False) -> None:
        """Ends requests, whose last outputs have the `finish_reason` "abort".

        An id that is unknown, or whose request has ended, is ignored.
        """
        request_ids = as_request_ids(request_id)
        streams = [each for each in self._streams.copy() if each.request_id in request_ids]
        await self._run_async(_abort, streams, request_ids)

    def get_num_unfinished_requests(self) -> int:
        """Returns the number of requests that run or wait. Each of a prompt's choices counts."""
        return len(self._engine.live)

    async def check_health(self) -> None:
        """Raises `RuntimeError` if the engine has stopped. A worker's restart is no failure."""
        await self._run_async(_check_health)

    @property
    def errored(self) -> bool:
        return self._engine.failure is not None

    @property
    def is_stopped(self) -> bool:
        return self.errored

    @property
    def is_running(self) -> bool:
        return not self.errored

    @property
    def dead_error(self) -> RuntimeError:
        return self._engine.stopped_error()

    def shutdown(self, timeout: float | None = None) -> None:
        """Ends the worker now. A request that still runs raises `RuntimeError` in its reader."""
        self.close()


async def _abort(engine: Engine, streams: list[Stream], request_ids: Collection[str]) -> None:
    """`request_ids` finds the pooling requests, which have no stream."""
    for stream in streams:
        stream.abort(engine)
    if request_ids:
        live = engine.live.values()
        interrupt(engine, [each for each in live if any(n in request_ids for n in each.names)])


async def _check_health(engine: Engine) -> None:
    engine.poll()
    engine.raise_if_failed()
