"""Tracks every live request: sends it to a replica, and turns the replica's reports into text.

A request goes down through one object at each level:

    Engine.submit        gives each of a prompt's `n` choices an id, a seed and a `RequestState`
    Fleet.submit         picks one of the data-parallel replicas
    Replica.submit       makes the `Submit` message, and keeps the request in case of a crash
    Ranks.send           passes the message to rank 0
    WorkerProcess.send   queues it for the thread that writes to the worker's socket

The worker's `Report` of a step comes back up as the return value of `receive` in `WorkerProcess`,
`Ranks` and `Replica`. `Engine.poll` then adds the new tokens to each `RequestState`, and notifies
whoever reads it.

The engine has no thread of its own, and is not thread-safe. The HTTP server calls `poll` when the
engine's descriptor is readable and every `TICK_SECONDS`, and so does the Python API's thread.
"""

import contextlib
import copy
import itertools
import random
import selectors
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from functools import cached_property
from hashlib import blake2b
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from stoker.contract.errors import EngineError, RequestError, StartupError
from stoker.contract.messages import (
    AnyCall,
    Capacity,
    GrammarVocab,
    Loading,
    Ready,
    Report,
    Request,
)
from stoker.contract.model_files import ModelFiles
from stoker.contract.settings import Settings
from stoker.engine.adapters import Adapters, read_model_or_base
from stoker.engine.prepare.defaults import end_tokens, sampling_defaults
from stoker.engine.prepare.pooling import PoolingChecker
from stoker.engine.prepare.prompts import Prompt, PromptChecker
from stoker.engine.replicas.fleet import Fleet
from stoker.engine.replicas.replica import Replica, RequestBlamed, WorkerRestarted
from stoker.engine.request_state import RequestState
from stoker.engine.startup_log import StartupLog
from stoker.models.resolve import resolve
from stoker.text.loading import open_text

if TYPE_CHECKING:
    from stoker.engine.control import Control
    from stoker.engine.updates.updates import WeightUpdates
    from stoker.lora.adapter import Adapter

TICK_SECONDS = 0.25  # the longest time between two checks of the replicas' deadlines


class Observer:
    """Is told of the engine's events. This one ignores them, and the server's metrics extend it."""

    def stepped(self, report: Report) -> None:
        """Is called for each report, before its tokens are added to the requests."""

    def started(self, state: RequestState) -> None:
        """Is called when a request is scheduled for the first time."""

    def gained(self, state: RequestState, num_tokens: int, now: float) -> None:
        """Is called for new tokens, while `state.last_token_at` still refers to earlier ones."""

    def finished(self, state: RequestState) -> None:
        """Is called when a request ends, for whatever reason."""

    def restarted(self) -> None:
        """Is called when a replica starts new workers after a crash."""


class Engine:
    # These exist once `wait_until_ready` has returned.
    capacity: Capacity  # that of the replica with the smallest KV cache
    prompt_checker: PromptChecker
    pooling_checker: PoolingChecker

    def __init__(self, settings: Settings) -> None:
        """Returns while the workers are still loading, so that the caller can prepare meanwhile."""
        self.settings = settings
        self.observer = Observer()
        self.live: dict[int, RequestState] = {}  # the unfinished requests, by id
        self.failure: str | None = None  # why the engine has stopped, if it has
        self.adapters = Adapters(self)
        self.refusal: str | None = None  # why it takes no requests, during a pause or a sleep
        self._request_ids = itertools.count()
        self._call_ids = itertools.count()
        self._seeds = random.Random(settings.seed)
        self._startup_log = StartupLog(settings)
        self._planned_capacities: list[Capacity] = []  # one from each replica
        self._cleanup = contextlib.ExitStack()
        self._selector = self._cleanup.enter_context(selectors.DefaultSelector())
        try:
            # The workers start first, so that their imports overlap with reading the model's files.
            self.fleet = Fleet(settings, self._selector, self._grammar_vocab)
            self._cleanup.callback(self.fleet.close)
            self.replicas = self.fleet.replicas
            self.files = files = self._resolve_model()
            settings = self.settings
            self.pooling = files.pooling  # None if the model generates
            self.sampling_defaults = sampling_defaults(files, settings)
            self.fleet.load(files)
            self.tokenizer, self.image_processor, self.template = open_text(files, settings)
            self.formats = self.template.formats
            self._config_eos_ids = end_tokens(files, self.tokenizer)
            self.adapters.read_at_start()
        except BaseException:
            self.close()
            raise

    def wait_until_ready(self) -> None:
        """Blocks until every replica serves. Raises `StartupError` if one cannot."""
        try:
            while self.fleet.resizing:
                self.poll(wait=True)
                if self.failure:
                    raise StartupError(self.failure)
        finally:
            self._startup_log.close_progress_bar()
        # A GPU's free memory is measured after the warm-up, which can change the planned size.
        num_pages = min(replica.num_pages for replica in self.replicas)
        if num_pages != self.capacity.pages:
            page_bytes = self.capacity.cache_bytes // self.capacity.pages
            cache_bytes = page_bytes * num_pages
            self.capacity = replace(self.capacity, pages=num_pages, cache_bytes=cache_bytes)
            self._startup_log.log_measured_cache(self.capacity)
        self.fleet.fix_capacity(self.capacity)
        self._startup_log.log_phases()
        self.adapters.check_at_start()

    def submit(
        self,
        prompts: Iterable[Prompt],
        notify: Callable[[], object],
        cache_salt: str = "",
        *,
        is_streamed: bool = True,
    ) -> list[RequestState]:
        """Starts `n` requests for each prompt, and returns their states in order.

        `notify` is called whenever one of them gains tokens or ends. Tokens that are not
        streamed may arrive several at a time, which costs less.
        """
        self.raise_if_failed()
        self.check_accepting()
        salt = blake2b(cache_salt.encode()).digest() if cache_salt else b""
        states = []
        for prompt in prompts:
            adapted = self.adapters.with_default(prompt)
            states += self._make_requests(adapted, notify, salt, is_streamed=is_streamed)
        self.live |= {state.request.id: state for state in states}
        for _, siblings in itertools.groupby(states, key=lambda state: id(state.prompt)):
            self.fleet.submit(list(siblings))
        return states

    def abort(self, states: Iterable[RequestState]) -> None:
        """Ends these requests. Any that have finished already are left as they are."""
        unfinished = [state for state in states if state.request.id in self.live]
        for state in unfinished:
            state.finish_reason = state.finish_reason or "abort"
        self._finish(unfinished, abort_in_worker=True)

    def fail(self, state: RequestState, error: EngineError) -> None:
        """Ends one live request with an error."""
        state.finish_reason = "error"
        state.error = error
        self._finish([state], abort_in_worker=True)

    def start_call(
        self, make_call: Callable[[int], AnyCall], adapter: "Adapter | None" = None
    ) -> Future[list[Any]]:
        """Sends a call to every replica, and returns a future of their results.

        `make_call` builds the message from its id. The future completes inside `poll`, and raises
        `EngineError` if a worker refuses the call, crashes twice on it, or cannot be restarted.
        Each worker is first sent the `adapter` that the call is about, if there is one.
        """
        self.raise_if_failed()
        return self.fleet.send_call(make_call(next(self._call_ids)), adapter).future

    async def call(self, make_call: Callable[[int], AnyCall]) -> list[Any]:
        """Awaits `start_call`, on the event loop that polls this engine."""
        import asyncio  # importing it at the top would delay the start of the workers

        return await asyncio.wrap_future(self.start_call(make_call))

    def fileno(self) -> int:
        """Returns a descriptor that is readable when `poll` has something to do."""
        return self._selector.fileno()

    def poll(self, *, wait: bool = False) -> None:
        """Processes the workers' messages, and replaces workers that have died or hung.

        With `wait`, it first waits up to `TICK_SECONDS` for a message.
        """
        if wait and not self.failure:
            self._selector.select(TICK_SECONDS)
        for replica in self.replicas:
            self._poll_replica(replica)
        self.fleet.remove_failed_and_drained()
        if self.fleet.failure:
            self._stop(self.fleet.failure)

    @cached_property
    def control(self) -> "Control":
        from stoker.engine.control import Control  # It imports asyncio.

        return Control(self)

    @cached_property
    def updates(self) -> "WeightUpdates":
        from stoker.engine.updates.updates import WeightUpdates

        updates = WeightUpdates(self)
        self._cleanup.callback(updates.close)
        return updates

    def check_accepting(self) -> None:
        if self.refusal:
            raise RequestError(self.refusal, status=503)

    def raise_if_failed(self) -> None:
        if self.failure:
            raise self.stopped_error()

    def stopped_error(self) -> EngineError:
        return EngineError(f"The engine has stopped: {self.failure}.")

    def close(self) -> None:
        self.failure = self.failure or "it was shut down"
        self._cleanup.close()

    def _resolve_model(self) -> ModelFiles:
        """Finds the model's files. If it is a LoRA adapter, the settings change to its base's."""
        files, self.settings, self.adapters.as_model = read_model_or_base(resolve, self.settings)
        if self.adapters.as_model:
            self.fleet.use_settings(self.settings)
            self._startup_log = StartupLog(self.settings)
        return files

    def _make_requests(
        self, prompt: Prompt, notify: Callable[[], object], cache_salt: bytes, *, is_streamed: bool
    ) -> list[RequestState]:
        """Returns one request for each of the prompt's `n` choices."""
        seed = self._seeds.getrandbits(63) if prompt.params.seed is None else prompt.params.seed
        worker_params = copy.copy(prompt.params)
        worker_params.stop = None  # the front matches stop strings, on text
        worker_params.structured_outputs = None  # `constraint` holds the grammar
        worker_params.bad_words = None  # `bad_words` holds their tokens
        adapter = prompt.adapter.digest if prompt.adapter else b""
        if adapter:  # An adapter changes keys and values, so its pages are cached apart.
            cache_salt = blake2b(adapter + cache_salt, person=b"adapter").digest()
        states = []
        prompt_scorer = None
        for index in range(prompt.params.n):
            request = Request(
                id=next(self._request_ids),
                tokens=prompt.tokens,
                prompt_length=len(prompt.tokens),
                params=worker_params,
                seed=_choice_seed(seed, index),
                stop_tokens=prompt.stop_tokens,
                cache_salt=cache_salt,
                image_tiles=prompt.image_tiles,
                constraint=prompt.constraint,
                bad_words=prompt.bad_words,
                priority=prompt.priority,
                needs_raw_logprobs=prompt.needs_raw_logprobs,
                adapter=adapter,
                pooling=prompt.pooling,
                is_streamed=is_streamed or bool(prompt.params.stop),
            )
            state = RequestState(request, prompt, self.tokenizer, notify, prompt_scorer)
            states.append(state)
            if worker_params.prompt_logprobs is not None:
                # The first choice computes the prompt's logprobs, and the others share them.
                prompt_scorer = state
                worker_params = copy.copy(worker_params)
                worker_params.prompt_logprobs = None
        return states

    def _poll_replica(self, replica: Replica) -> None:
        for message in replica.receive():
            if isinstance(message, Report):
                self._process_report(message)
            else:
                self._process_startup_message(message)
        # The reports come first, so that a request which has just finished is not resumed.
        for event in replica.supervise():
            match event:
                case RequestBlamed(state, error):
                    self.fail(state, error)
                case WorkerRestarted():
                    self.observer.restarted()

    def _process_report(self, report: Report) -> None:
        now = time.monotonic()
        self.observer.stepped(report)
        # A report may name a request that was aborted while its step ran, and so is not live.
        for request_id, num_cached_tokens in report.admitted:
            state = self.live.get(request_id)
            if state and state.started_at is None:  # a restarted worker admits a request again
                state.cached_tokens = num_cached_tokens
                state.started_at = max(state.arrived_at, now - report.seconds)
                self.observer.started(state)
        for output in report.outputs:
            state = self.live.get(output.id)
            if state is None:
                continue
            num_earlier_tokens = len(state.tokens)
            state.add_output(output)
            if num_new_tokens := len(state.tokens) - num_earlier_tokens:
                self.observer.gained(state, num_new_tokens, now)
                state.first_token_at = state.first_token_at or now
                state.last_token_at = now
            if state.finish_reason:
                # Only the front sees a stop string, so the worker may still be generating.
                self._finish([state], abort_in_worker=not output.finish_reason)
            else:
                state.notify()

    def _finish(self, states: list[RequestState], *, abort_in_worker: bool) -> None:
        request_ids = [state.request.id for state in states]
        for replica in self.replicas:
            replica.remove(request_ids, abort_in_worker=abort_in_worker)
        for state in states:
            del self.live[state.request.id]
            self.observer.finished(state)
            state.notify()

    def _stop(self, reason: str) -> None:
        """Ends every live request and pending call with an error, which later ones get too."""
        self.failure = self.failure or reason
        for state in list(self.live.values()):
            self.fail(state, self.stopped_error())
        self.fleet.fail_calls(self.stopped_error())

    def _process_startup_message(self, message: Capacity | Loading | Ready) -> None:
        match message:
            case Capacity():
                self._planned_capacities.append(message)
                # Replicas that are added later pass this count, and change nothing.
                if len(self._planned_capacities) == self.settings.data_parallel_size:
                    smallest = min(self._planned_capacities, key=lambda capacity: capacity.pages)
                    self._set_capacity(smallest)
            case Loading():
                self._startup_log.show_progress(message)
            case Ready():
                self._startup_log.worker_phases = message.seconds

    def _set_capacity(self, capacity: Capacity) -> None:
        """Makes the prompt checker, which needs the context length and the vocabulary's size."""
        self.capacity = capacity
        if capacity.why_no_images:
            self.image_processor.turn_off(capacity.why_no_images)
        if reason := self.image_processor.why_no_images:
            self._startup_log.log_images_off(reason)
        eos_ids = set(self._config_eos_ids)
        if self.tokenizer.eos_id is not None:
            eos_ids.add(self.tokenizer.eos_id)
        self.prompt_checker = PromptChecker(
            tokenizer=self.tokenizer,
            image_processor=self.image_processor,
            formats=self.formats,
            settings=self.settings,
            capacity=capacity,
            end_tokens=self.formats.end_tokens(self.tokenizer, eos_ids),
            pooling=self.pooling,
        )
        self.pooling_checker = PoolingChecker(
            self.pooling, self.prompt_checker, capacity.max_model_len
        )
        self._cleanup.callback(self.prompt_checker.constraints.close)
        self._startup_log.log_capacity(capacity, parsers=self.formats.summary, pooling=self.pooling)
        self._startup_log.begin_loading(capacity)

    def _grammar_vocab(self) -> GrammarVocab:
        return self.prompt_checker.constraints.vocabulary


def _choice_seed(seed: int, index: int) -> int:
    """Hashes the two, so that the second choice of seed 7 differs from the first of seed 8."""
    return int.from_bytes(blake2b(f"{seed} {index}".encode(), digest_size=8).digest())
