"""Completes a request before the scheduler sees it: with its pixels, and its compiled grammar.

A grammar compiles on another thread, so that steps go on.
"""

import threading
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from functools import lru_cache
from typing import Any, NamedTuple

from stoker.contract.messages import (
    Abort,
    AdapterPart,
    AddAdapter,
    Call,
    ConstraintSpec,
    GrammarVocab,
    Pixels,
    Submit,
)
from stoker.worker.sampling.constraints import GrammarCompiler

KEPT_GRAMMARS = 32
# llguidance recurses over a grammar. One that reaches here has compiled on a far smaller stack.
STACK_BYTES = 64 << 20


ForWorker = Submit | Abort | AdapterPart | AddAdapter | Call


class _Held(NamedTuple):
    prepared: Future[Any]
    submit: Submit
    aborted: list[int]  # the ids of its choices that were aborted since it arrived


class Intake:
    def __init__(self) -> None:
        threading.stack_size(STACK_BYTES)
        # Grammars that are known to be slow have a thread of their own, and delay only each other.
        self._quick_thread = ThreadPoolExecutor(1, "stoker-grammars")
        self._slow_thread = ThreadPoolExecutor(1, "stoker-slow-grammars")
        self._held: list[_Held] = []
        self._pixels: dict[bytes, Pixels] = {}  # for the next `Submit`, by digest

    @property
    def is_busy(self) -> bool:
        return bool(self._held)

    def pass_on(self, messages: list[Any], *, idle: bool) -> list[ForWorker]:
        """Returns the messages that the worker can take now, of these and of those held back."""
        ready: list[ForWorker] = []
        for message in messages:
            if isinstance(message, GrammarVocab):
                self._compiler = GrammarCompiler(message)
                self._compile = lru_cache(KEPT_GRAMMARS)(self._compiler.compile)
            elif isinstance(message, Pixels):
                self._pixels[message.digest] = message
            elif isinstance(message, Call | AdapterPart | AddAdapter):
                ready.append(message)
            elif isinstance(message, Abort):
                ready.append(message)
                self._abort(message.ids)
            else:
                self._add_pixels(message)
                if constraint := message.request.constraint:
                    thread = self._slow_thread if constraint.slow else self._quick_thread
                    constraint.prepared = thread.submit(self._prepare, constraint)
                    self._held.append(_Held(constraint.prepared, message, []))
                else:
                    ready.append(message)
        if self._held and idle and not ready:
            # The wait is brief, as other requests may arrive.
            wait([each.prepared for each in self._held], 0.01, FIRST_COMPLETED)
        held, self._held = self._held, []
        # A pause sends a request again under its id, and that must not pass the aborted original.
        # So the later ones are looked at first, in case both finish compiling meanwhile.
        are_done = [each.prepared.done() for each in reversed(held)]
        for each, is_done in zip(held, reversed(are_done), strict=True):
            if not is_done:
                self._held.append(each)
            elif not each.prepared.cancelled():
                ready += [each.submit, Abort(each.aborted)] if each.aborted else [each.submit]
        return ready

    def _add_pixels(self, submit: Submit) -> None:
        for tile in submit.request.image_tiles:
            pixels = self._pixels[tile.digest]
            tile.pixels = pixels.data
            tile.compressed = pixels.compressed
        self._pixels.clear()

    def _abort(self, ids: list[int]) -> None:
        """A grammar that none of its choices needs is not compiled, unless that has begun."""
        for each in self._held:
            own = {each.submit.request.id, *(sibling[0] for sibling in each.submit.siblings)}
            each.aborted.extend(own.intersection(ids))
            if own <= {*each.aborted}:
                each.prepared.cancel()

    def _prepare(self, constraint: ConstraintSpec) -> tuple[GrammarCompiler, Any]:
        return self._compiler, constraint.grammar and self._compile(constraint.grammar)
