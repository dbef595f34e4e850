"""`LLMEngine`, whose caller adds requests one by one, and asks for their outputs step by step."""

import os
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, Self

from stoker.contract.pooling import PoolingParams
from stoker.engine.offline.adapters import AdapterMethods
from stoker.engine.offline.arguments import as_request_ids, known_arguments_only
from stoker.engine.offline.client import Client
from stoker.engine.offline.control import ControlMethods
from stoker.engine.offline.inputs import PromptType
from stoker.engine.offline.params import SamplingParams
from stoker.engine.offline.streams import Stream, StreamSet
from stoker.engine.offline.weights import WeightMethods
from stoker.lora.request import LoRARequest

if TYPE_CHECKING:
    from stoker.engine.offline.engine_args import EngineArgs
    from stoker.engine.offline.metrics import Metric


class BlockingMethods(AdapterMethods, ControlMethods, WeightMethods):
    """What `LLM` and `LLMEngine` both have."""

    def get_metrics(self) -> "list[Metric]":
        """Returns the present values of the server's `vllm:` metrics."""
        from stoker.engine.offline.metrics import read_metrics

        return self._run(read_metrics)


class LLMEngine(BlockingMethods):
    """The worker runs ahead of `step`, which hands out what it has made one token at a time."""

    def __init__(self, model: str | os.PathLike[str], **settings: Any) -> None:
        """Takes the arguments of `LLM`."""
        self._streams = StreamSet()
        self._start(model, settings)

    @classmethod
    @known_arguments_only
    def from_engine_args(
        cls,
        engine_args: "EngineArgs",
        usage_context: object = None,
        enable_multiprocessing: bool = False,
    ) -> Self:
        """The last two arguments are vLLM's, and change nothing."""
        return cls(**vars(engine_args))

    @classmethod
    def _sharing(cls, owner: Client) -> Self:
        """Returns one that uses the owner's engine."""
        shared = cls.__new__(cls)
        shared._streams = StreamSet()
        shared._share(owner)
        return shared

    @known_arguments_only
    def add_request(
        self,
        request_id: str,
        prompt: PromptType,
        params: SamplingParams | PoolingParams,
        arrival_time: float | None = None,
        lora_request: LoRARequest | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        trace_headers: Mapping[str, str] | None = None,
        priority: int = 0,
    ) -> str:
        """Starts a request, or raises `ValueError` for a bad one. Returns its id."""
        stream = Stream(request_id, prompt, params, lora_request, tokenization_kwargs, priority)
        stream.arrival_time = arrival_time
        self._run(self._streams.add, stream)
        return request_id

    def step(self) -> list[Any]:
        """Waits for the next outputs, and returns at most one for each request.

        Each is a `RequestOutput` with one more token, or the result of a pooling request.
        """
        return self._run(self._streams.step)

    @known_arguments_only
    def abort_request(self, request_ids: str | Iterable[str], internal: bool = False) -> None:
        """Ends these requests, which give no further output. An unknown id is ignored."""
        self._run(self._streams.drop, as_request_ids(request_ids))

    def get_num_unfinished_requests(self) -> int:
        """Returns the number of requests whose last output `step` has yet to give."""
        return len(self._streams)

    def has_unfinished_requests(self) -> bool:
        return len(self._streams) > 0
