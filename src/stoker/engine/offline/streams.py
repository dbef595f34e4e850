"""The requests of `AsyncLLM` and `LLMEngine`, whose outputs are read while they run.

A reader asks for each output when it wants one. So nothing queues up for a slow reader, whose next
output simply covers more tokens.
"""

from collections.abc import Callable, Collection, Mapping
from typing import TYPE_CHECKING, Any

from stoker.contract.errors import ArgumentError, EngineError, RequestError, short_repr
from stoker.contract.pooling import PoolingParams
from stoker.engine.engine import Engine
from stoker.engine.offline.arguments import as_sampling_params, read_tokenization
from stoker.engine.offline.submission import PoolingSubmission, Submission, attach_adapters
from stoker.engine.request_state import RequestState
from stoker.lora.request import LoRARequest

if TYPE_CHECKING:
    import asyncio

# A text of up to this many characters is tokenised in about a millisecond.
_QUICK_CHARACTERS = 4096


class Stream:
    """One request. Its caller's thread makes it, and only the engine's thread uses it then."""

    def __init__(
        self,
        request_id: str,
        prompt: Any,
        params: Any,
        lora_request: LoRARequest | None,
        tokenization_kwargs: Mapping[str, Any] | None,
        priority: int,
    ) -> None:
        import asyncio  # importing it at the top would delay the start of the workers

        if not isinstance(request_id, str):
            raise ArgumentError(f"request_id must be a string, not {short_repr(request_id)}.")
        self.request_id = request_id
        self.arrival_time: float | None = None
        self._prompt = prompt
        self._params = (
            params.clone() if isinstance(params, PoolingParams) else as_sampling_params(params)
        )
        self._lora_request = lora_request
        self._tokenization_kwargs = tokenization_kwargs
        self._priority = priority
        self._submission: Submission | PoolingSubmission | None = None
        self._is_aborted = False
        self._changed = asyncio.Event()

    @property
    def has_news(self) -> bool:
        return self._submission is not None and self._submission.has_news

    async def start(self, engine: Engine, notify: Callable[[], object] | None = None) -> None:
        """Checks the request and submits it. `notify` replaces the waking of `next_output`."""
        import asyncio

        engine.raise_if_failed()
        if self._is_quick_to_check():
            submission = self._check(engine)
        else:  # The other streams go on meanwhile.
            submission = await asyncio.to_thread(self._check, engine)
        submission.request_id = self.request_id
        await attach_adapters(engine, [submission], self._lora_request)
        submission.start(engine, notify or self._changed.set)
        self._submission = submission
        if self._is_aborted:
            self.abort(engine)

    async def next_output(self, engine: Engine) -> Any:
        """Waits for news, and returns them. The first call starts the request."""
        if self._submission is None:
            await self.start(engine)
        while not self.has_news:
            self._changed.clear()
            await self._changed.wait()
        return self.take_output(engine)

    def take_output(self, engine: Engine, max_new_tokens: int | None = None) -> Any:
        assert self._submission is not None
        if any(state.error for state in self._submission.states):
            engine.raise_if_failed()
        return self._submission.take_output(max_new_tokens)

    def abort(self, engine: Engine) -> None:
        """Ends the request, now or as soon as it has been checked."""
        self._is_aborted = True
        if self._submission is not None:
            interrupt(engine, self._submission.states)

    def _check(self, engine: Engine) -> Submission | PoolingSubmission:
        params, keywords = self._params, self._tokenization_kwargs
        if isinstance(params, PoolingParams):
            return PoolingSubmission(engine, self._prompt, params, keywords, self._priority)
        tokenization = read_tokenization(keywords)
        submission = Submission(engine, self._prompt, params, tokenization, self._priority)
        submission.arrival_time = self.arrival_time or submission.arrival_time
        return submission

    def _is_quick_to_check(self) -> bool:
        """Grammars, images and long texts take a while."""
        options = self._prompt if isinstance(self._prompt, Mapping) else {"prompt": self._prompt}
        text = options.get("prompt")
        is_long = isinstance(text, str) and len(text) > _QUICK_CHARACTERS
        has_grammar = (
            not isinstance(self._params, PoolingParams) and self._params.structured_outputs
        )
        return not (is_long or has_grammar or options.get("multi_modal_data"))


class StreamSet:
    """The requests of an `LLMEngine`, until their last outputs have been read."""

    def __init__(self) -> None:
        self._order: dict[Stream, int] = {}  # numbers them as they were added
        self._num_added = 0
        self._changed: set[Stream] = set()  # these may have news
        self._wake_step: asyncio.Event | None = None

    def __len__(self) -> int:
        return len(self._order)

    async def add(self, engine: Engine, stream: Stream) -> None:
        await stream.start(engine, lambda: self._note_change(stream))
        self._order[stream] = self._num_added
        self._num_added += 1

    async def step(self, engine: Engine) -> list[Any]:
        import asyncio

        wake = self._wake_step = self._wake_step or asyncio.Event()
        while True:
            self._changed = {
                each for each in self._changed if each in self._order and each.has_news
            }
            if self._changed or not self._order:
                break
            wake.clear()
            await wake.wait()
        streams = sorted(self._changed, key=self._order.__getitem__)
        outputs: list[Any] = []
        for stream in streams:
            try:
                outputs.append(stream.take_output(engine, max_new_tokens=1))
            except (EngineError, RequestError):  # the engine has failed, or a pooling request
                if outputs:  # The error waits for the next step, so that these are not lost.
                    break
                del self._order[stream]
                raise
            if outputs[-1].finished:
                del self._order[stream]
        return outputs

    async def drop(self, engine: Engine, request_ids: Collection[str]) -> None:
        for stream in [each for each in self._order if each.request_id in request_ids]:
            del self._order[stream]
            stream.abort(engine)

    def _note_change(self, stream: Stream) -> None:
        self._changed.add(stream)
        if self._wake_step:
            self._wake_step.set()


def interrupt(engine: Engine, states: Collection[RequestState]) -> None:
    """Aborts requests whose text so far may still be read."""
    unfinished = [state for state in states if state.request.id in engine.live]
    for state in unfinished:
        state.interrupt()
    engine.abort(unfinished)
