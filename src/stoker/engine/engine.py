"""Starts the worker, hands it requests, and turns its reports into choices.

The engine does no waiting of its own. The HTTP server calls `pump` when the worker's socket is
readable, and `LLM` calls it in a loop.
"""

import contextlib
import copy
import itertools
import logging
import random
import time
from collections.abc import Callable, Iterable
from hashlib import blake2b

from stoker.contract.errors import EngineError, StartupError, size_text
from stoker.contract.messages import (
    Abort,
    Failed,
    Loading,
    Planned,
    Ready,
    Report,
    Request,
    Start,
    Submit,
)
from stoker.contract.settings import PAGE_TOKENS, Settings
from stoker.engine.choice import Choice
from stoker.engine.defaults import end_tokens, sampling_defaults
from stoker.engine.folders import Folders
from stoker.engine.process import WorkerProcess
from stoker.engine.prompts import Prompt, PromptChecker
from stoker.text.template import ChatTemplate
from stoker.text.tokenizer import Tokenizer
from stoker.text.vision import Vision

log = logging.getLogger("stoker")


class Observer:
    """Hears what the engine does. The server's metrics are one."""

    def stepped(self, report: Report) -> None: ...

    def started(self, choice: Choice) -> None: ...

    def gained(self, choice: Choice, tokens: int, now: float) -> None:
        """Called while `choice.last_token_at` still refers to the tokens before these."""

    def finished(self, choice: Choice) -> None: ...


class Engine:
    plan: Planned  # set by `wait_until_ready`, as is the next
    prompts: PromptChecker

    def __init__(self, settings: Settings) -> None:
        """Returns while the worker is still loading, so that the caller can get ready meanwhile."""
        self.settings = settings
        self.observer = Observer()
        self.live: dict[int, Choice] = {}
        self.failure: str | None = None
        self._ids = itertools.count()
        self._seeds = random.Random(settings.seed)
        self._vocabulary_sent = False
        self._cleanup = contextlib.ExitStack()
        self.worker = WorkerProcess()
        try:
            folders = Folders(settings)
            self._cleanup.callback(folders.close)
            self.sampling_defaults = sampling_defaults(
                folders.model, settings.generation_config, settings.override_generation_config
            )
            self.worker.send(Start(settings, str(folders.model)))
            self.tokenizer = Tokenizer(folders.tokenizer)
            self.vision = Vision(folders.model, self.tokenizer, settings)
            self.template = ChatTemplate(folders.tokenizer, self.tokenizer, self.vision, settings)
            self.formats = self.template.formats
            self._end_tokens = end_tokens(folders.model)
        except BaseException:
            self.close()
            raise

    def wait_until_ready(self) -> None:
        from tqdm import tqdm

        bar = None
        try:
            while True:
                for message in self.worker.receive(wait=True):
                    match message:
                        case Planned():
                            self._accept(message)
                            size = message.weight_bytes
                            bar = tqdm(
                                desc="Loading weights", total=size, unit="B", unit_scale=True
                            )
                        case Loading() if bar is not None:
                            bar.update(message.done - bar.n)
                        case Failed():
                            raise StartupError(message.reason)
                        case Ready():
                            return
        except EOFError:
            raise StartupError(f"{self.worker.obituary()} while loading") from None
        finally:
            if bar is not None:
                bar.close()

    def submit(
        self, prompts: Iterable[Prompt], notify: Callable[[], object], cache_salt: str = ""
    ) -> list[Choice]:
        """`n` choices for each prompt, in order. `notify` is called whenever one changes."""
        self.raise_if_failed()
        salt = blake2b(cache_salt.encode()).digest() if cache_salt else b""
        choices, messages = [], []
        for prompt in prompts:
            params = prompt.params
            seed = self._seeds.getrandbits(63) if params.seed is None else params.seed
            (first, first_seed), *siblings = [
                (next(self._ids), _choice_seed(seed, index)) for index in range(params.n)
            ]
            sent = copy.copy(params)
            sent.stop = None  # stop strings are matched here, on text
            sent.structured_outputs = sent.bad_words = None  # the request has them compiled
            request = Request(
                *(first, prompt.tokens, len(prompt.tokens), sent, first_seed, prompt.stop_tokens),
                *(salt, prompt.pictures, prompt.guidance, prompt.bad_words),
            )
            messages.append(Submit(request, siblings))
            choices += [
                Choice(each, prompt, self.tokenizer, notify) for each in messages[-1].requests()
            ]
        if not self._vocabulary_sent and any(each.request.guidance for each in messages):
            self.worker.send(self.prompts.guidance.vocabulary)
            self._vocabulary_sent = True
        self.worker.send(*messages)
        self.live |= {choice.request.id: choice for choice in choices}
        return choices

    def abort(self, choices: Iterable[Choice]) -> None:
        """Ends those that are still live."""
        ended = [choice for choice in choices if choice.request.id in self.live]
        if ended:
            self.worker.send(Abort([choice.request.id for choice in ended]))
        for choice in ended:
            choice.finish_reason = choice.finish_reason or "abort"
            self._retire(choice)

    def pump(self, *, wait: bool = False) -> None:
        """Takes in the worker's reports. If it has died, every live choice ends with an error."""
        try:
            reports = self.worker.receive(wait=wait)
        except EOFError:
            self.failure = self.worker.obituary()
            for choice in list(self.live.values()):
                choice.finish_reason = "error"
                choice.error = EngineError(f"The engine has stopped: {self.failure}.")
                self._retire(choice)
            return
        for report in reports:
            self._absorb(report, time.monotonic())

    def raise_if_failed(self) -> None:
        if self.failure:
            raise EngineError(f"The engine has stopped: {self.failure}.")

    def close(self) -> None:
        self.failure = self.failure or "it was shut down"
        self.worker.close()
        self._cleanup.close()

    def _accept(self, plan: Planned) -> None:
        self.plan = plan
        eos = self.tokenizer.eos_id
        ends = self._end_tokens if eos is None else self._end_tokens | {eos}
        self.prompts = PromptChecker(
            self.tokenizer, self.vision, self.formats, self.settings, plan, ends
        )
        self._cleanup.callback(self.prompts.guidance.close)
        log.info(
            "Model: %s, %s of %s weights, on %s",
            *(self.settings.model, size_text(plan.weight_bytes), plan.dtype, plan.backend),
        )
        log.info(
            "Cache: up to %s for %d tokens, committed as it is used",
            *(size_text(plan.cache_bytes), plan.pages * PAGE_TOKENS),
        )
        if plan.state_bytes:
            fewer = " (all that fit in memory)" * (plan.slots < self.settings.max_num_seqs)
            size = size_text(plan.state_bytes)
            log.info("State: %s for each of %d running requests%s", size, plan.slots, fewer)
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

    def _absorb(self, report: Report, now: float) -> None:
        self.observer.stepped(report)
        # A report may still speak of a choice that was aborted while its step ran.
        for request_id, cached_tokens in report.admitted:
            if choice := self.live.get(request_id):
                choice.cached_tokens = cached_tokens
                choice.started_at = max(choice.arrived_at, now - report.seconds)
                self.observer.started(choice)
        for output in report.outputs:
            if not (choice := self.live.get(output.id)):
                continue
            before = len(choice.tokens)
            choice.absorb(output)
            if len(choice.tokens) > before:
                self.observer.gained(choice, len(choice.tokens) - before, now)
                choice.first_token_at, choice.last_token_at = choice.first_token_at or now, now
            if output.finish_reason:
                self._retire(choice)
            elif choice.finish_reason:  # a stop string, which the worker does not see
                self.abort([choice])
            else:
                choice.notify()

    def _retire(self, choice: Choice) -> None:
        del self.live[choice.request.id]
        self.observer.finished(choice)
        choice.notify()


def _choice_seed(seed: int, index: int) -> int:
    """Hashed, so that the second choice of seed 7 is not the first of seed 8."""
    return int.from_bytes(blake2b(f"{seed} {index}".encode(), digest_size=8).digest())
