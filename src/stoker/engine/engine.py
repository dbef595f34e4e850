"""Tracks every live choice: gives it to a replica, and turns that replica's reports into text.

The engine does no waiting of its own. The HTTP server calls `poll` when the engine's descriptor is
readable and every `TICK_SECONDS`, and `LLM` calls it in a loop.
"""

import contextlib
import copy
import itertools
import logging
import random
import selectors
import sys
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from hashlib import blake2b
from typing import Any

from msgspec.structs import replace

from stoker.contract.errors import EngineError, StartupError, size_text
from stoker.contract.messages import (
    AnyCall,
    Capacity,
    GrammarVocab,
    Loading,
    Ready,
    Report,
    Request,
)
from stoker.contract.settings import Settings
from stoker.engine.prepare.defaults import end_tokens, sampling_defaults
from stoker.engine.prepare.prompts import Prompt, PromptChecker
from stoker.engine.replicas.fleet import Fleet
from stoker.engine.request_state import RequestState
from stoker.models.resolve import resolve
from stoker.text.loading import open_text

TICK_SECONDS = 0.25  # between looks at the replicas' deadlines

log = logging.getLogger("stoker")


class Observer:
    """Hears what the engine does. The server's metrics are one."""

    def stepped(self, report: Report) -> None: ...

    def started(self, choice: RequestState) -> None: ...

    def gained(self, choice: RequestState, tokens: int, now: float) -> None:
        """Called while `choice.last_token_at` still refers to the tokens before these."""

    def finished(self, choice: RequestState) -> None: ...

    def restarted(self) -> None: ...


class Engine:
    capacity: Capacity  # set by `wait_until_ready`, as are the next
    prompts: PromptChecker
    phases: dict[str, float]  # the seconds that each part of the worker's start took

    def __init__(self, settings: Settings) -> None:
        """Returns while the worker is still loading, so that the caller can get ready meanwhile."""
        self.settings = settings
        self._began = time.monotonic()
        self.observer = Observer()
        self.live: dict[int, RequestState] = {}
        self.failure: str | None = None
        self._ids = itertools.count()
        self._call_ids = itertools.count()
        self._seeds = random.Random(settings.seed)
        self._bar: Any = None
        self._cleanup = contextlib.ExitStack()
        self._selector = self._cleanup.enter_context(selectors.DefaultSelector())
        self._plans: list[Capacity] = []
        self._final_pages: list[int] = []
        try:
            self.fleet = Fleet(settings, self, self._selector)
            self._cleanup.callback(self.fleet.close)
            self.replicas = self.fleet.replicas
            files = resolve(settings)
            self.sampling_defaults = sampling_defaults(files, settings)
            self.fleet.load(files)
            self.tokenizer, self.vision, self.template = open_text(files, settings)
            self.formats = self.template.formats
            self._end_tokens = end_tokens(files)
        except BaseException:
            self.close()
            raise

    def fileno(self) -> int:
        """Readable when `poll` has something to do."""
        return self._selector.fileno()

    def wait_until_ready(self) -> None:
        try:
            while self.fleet.resizing:
                self.poll(wait=True)
                if self.failure:
                    raise StartupError(self.failure)
        finally:
            if self._bar is not None:
                self._bar.close()
        if (pages := min(self._final_pages)) != self.capacity.pages:
            size = self.capacity.cache_bytes // self.capacity.pages * pages
            self.capacity = replace(self.capacity, pages=pages, cache_bytes=size)
            tokens = pages * self.settings.page_tokens
            log.info("Cache: %s for %d tokens, as measured on the GPU", size_text(size), tokens)
        self.fleet.settle(self.capacity)
        rest = max(0, time.monotonic() - self._began - sum(self.phases.values()))
        phases = {"imports and downloads": rest} | self.phases
        log.info("Start: %s", ", ".join(f"{name} {s:.2f} s" for name, s in phases.items()))

    def submit(
        self, prompts: Iterable[Prompt], notify: Callable[[], object], cache_salt: str = ""
    ) -> list[RequestState]:
        """`n` choices for each prompt, in order. `notify` is called whenever one changes."""
        self.raise_if_failed()
        salt = blake2b(cache_salt.encode()).digest() if cache_salt else b""
        choices = []
        for prompt in prompts:
            params = prompt.params
            seed = self._seeds.getrandbits(63) if params.seed is None else params.seed
            sent = copy.copy(params)
            sent.stop = None  # stop strings are matched here, on text
            sent.structured_outputs = sent.bad_words = None  # the request has them compiled
            scorer = None  # the first choice scores the prompt for them all
            for index in range(params.n):
                request = Request(
                    *(next(self._ids), prompt.tokens, len(prompt.tokens), sent),
                    *(_choice_seed(seed, index), prompt.stop_tokens, salt, prompt.image_tiles),
                    *(prompt.constraint, prompt.bad_words, prompt.priority),
                )
                choices.append(RequestState(request, prompt, self.tokenizer, notify, scorer))
                if sent.prompt_logprobs is not None:
                    scorer, sent = choices[-1], copy.copy(sent)
                    sent.prompt_logprobs = None
        self.live |= {choice.request.id: choice for choice in choices}
        for _, siblings in itertools.groupby(choices, key=lambda choice: id(choice.prompt)):
            self.fleet.submit(list(siblings))
        return choices

    def abort(self, choices: Iterable[RequestState]) -> None:
        """Ends those that are still live."""
        ended = [choice for choice in choices if choice.request.id in self.live]
        for choice in ended:
            choice.finish_reason = choice.finish_reason or "abort"
        self._retire(ended, abort=True)

    def start_call(self, make_call: Callable[[int], AnyCall]) -> Future[list[Any]]:
        """Sends a call to every replica, and returns a future of their results.

        `make_call` builds the message from its id. The future completes inside `poll`, and raises
        `EngineError` if a worker refuses the call, crashes twice on it, or cannot be restarted.
        """
        self.raise_if_failed()
        return self.fleet.send_call(make_call(next(self._call_ids))).future

    async def call(self, make_call: Callable[[int], AnyCall]) -> list[Any]:
        """Awaits `start_call`, on the event loop that pumps this engine."""
        import asyncio  # importing it at the top would delay the start of the workers

        return await asyncio.wrap_future(self.start_call(make_call))

    def poll(self, *, wait: bool = False) -> None:
        """Takes in reports and replaces lost workers. `wait` waits for a tick at most."""
        if wait and not self.failure:
            self._selector.select(TICK_SECONDS)
        self.fleet.poll()
        if self.fleet.failure:
            self.stop(self.fleet.failure)

    def stop(self, reason: str) -> None:
        """Every live choice, and every later one, ends with an error."""
        self.failure = self.failure or reason
        for choice in list(self.live.values()):
            self.fail(choice, EngineError(f"The engine has stopped: {self.failure}."))
        self.fleet.fail_calls(EngineError(f"The engine has stopped: {self.failure}."))

    def raise_if_failed(self) -> None:
        if self.failure:
            raise EngineError(f"The engine has stopped: {self.failure}.")

    def close(self) -> None:
        self.failure = self.failure or "it was shut down"
        self._cleanup.close()

    # The next five are for the replicas.

    @property
    def vocabulary(self) -> GrammarVocab:
        return self.prompts.constraints.vocabulary

    def loading(self, message: Capacity | Loading | Ready) -> None:
        from tqdm import tqdm

        match message:
            case Capacity() if self._bar is None:
                self._plans.append(message)
                if len(self._plans) < len(self.replicas):
                    return
                self._accept(min(self._plans, key=lambda plan: plan.pages))
                size = message.weight_bytes
                # A terminal's bar makes way for the next line, and a log file gets few copies.
                pace: Any = {"leave": False} if sys.stderr.isatty() else {"mininterval": 10}
                self._bar = tqdm(
                    desc="Loading weights", total=size, unit="B", unit_scale=True, **pace
                )
            case Loading() if self._bar is not None:
                self._bar.update(max(0, message.done - self._bar.n))
            case Ready():
                self.phases = message.seconds
                self._final_pages.append(message.pages)

    def absorb(self, report: Report) -> None:
        now = time.monotonic()
        self.observer.stepped(report)
        # A report may still speak of a choice that was aborted while its step ran.
        for request_id, cached_tokens in report.admitted:
            if (choice := self.live.get(request_id)) and choice.started_at is None:  # not resumed
                choice.cached_tokens = cached_tokens
                choice.started_at = max(choice.arrived_at, now - report.seconds)
                self.observer.started(choice)
        for output in report.outputs:
            if not (choice := self.live.get(output.id)):
                continue
            before = len(choice.tokens)
            choice.add_output(output)
            if len(choice.tokens) > before:
                self.observer.gained(choice, len(choice.tokens) - before, now)
                choice.first_token_at, choice.last_token_at = choice.first_token_at or now, now
            if choice.finish_reason:  # the worker does not see a stop string
                self._retire([choice], abort=not output.finish_reason)
            else:
                choice.notify()

    def fail(self, choice: RequestState, error: EngineError) -> None:
        choice.finish_reason, choice.error = "error", error
        self._retire([choice], abort=True)

    def restarted(self) -> None:
        self.observer.restarted()

    def _accept(self, plan: Capacity) -> None:
        self.capacity = plan
        eos = self.tokenizer.eos_id
        ends = self._end_tokens if eos is None else self._end_tokens | {eos}
        self.prompts = PromptChecker(
            self.tokenizer, self.vision, self.formats, self.settings, plan, ends
        )
        self._cleanup.callback(self.prompts.constraints.close)
        log.info(
            "Model: %s, %s of %s weights, on %s",
            *(self.settings.model, size_text(plan.weight_bytes), plan.dtype, plan.backend),
        )
        log.info(
            "Cache: up to %s for %d tokens, committed as it is used",
            *(size_text(plan.cache_bytes), plan.pages * self.settings.page_tokens),
        )
        if plan.state_bytes:
            fewer = " (all that fit in memory)" * (plan.slots < self.settings.max_num_seqs)
            size = size_text(plan.state_bytes)
            log.info("State: %s for each of %d running requests%s", size, plan.slots, fewer)
        if plan.why_no_gpu:
            log.warning("Serving on the CPU, because %s", plan.why_no_gpu)
        if plan.checks_kernels:
            log.info("Kernels: new on this GPU, so each is checked against its twin this once")
        log.info("Parsers: %s", self.formats.summary)
        if self.settings.max_model_len is not None:
            log.info("Context: %d tokens", plan.max_model_len)
        elif plan.max_model_len == plan.model_limit:
            log.info("Context: max_model_len is %d, the model's own limit", plan.max_model_len)
        else:
            log.warning(
                "Context: max_model_len is %d, the most that fits the cache; the model allows %d. "
                "A larger --kv-cache-memory-bytes raises it.",
                *(plan.max_model_len, plan.model_limit),
            )

    def _retire(self, choices: list[RequestState], *, abort: bool) -> None:
        for replica in self.replicas:
            replica.remove((choice.request.id for choice in choices), abort=abort)
        for choice in choices:
            del self.live[choice.request.id]
            self.observer.finished(choice)
            choice.notify()


def _choice_seed(seed: int, index: int) -> int:
    """Hashed, so that the second choice of seed 7 is not the first of seed 8."""
    return int.from_bytes(blake2b(f"{seed} {index}".encode(), digest_size=8).digest())
