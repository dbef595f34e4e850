"""Holds a request back while its grammar compiles on another thread, so that steps go on."""

import threading
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import lru_cache
from typing import Any

from stoker.contract.messages import Abort, Guidance, Submit, Vocabulary
from stoker.worker.guide import Lexicon

KEPT_GRAMMARS = 32
# llguidance recurses over a grammar. One that reaches here has compiled on a far smaller stack.
STACK_BYTES = 64 << 20


class Gate:
    def __init__(self) -> None:
        threading.stack_size(STACK_BYTES)
        self._thread = ThreadPoolExecutor(1, "stoker-grammars")
        self._held: list[tuple[Future[Any], Submit, set[int]]] = []  # with the ids aborted since

    @property
    def busy(self) -> bool:
        return bool(self._held)

    def admit(self, messages: list[Any], *, idle: bool) -> list[Submit | Abort]:
        """The messages that the scheduler can take now, of these and of those held."""
        ready: list[Submit | Abort] = []
        for message in messages:
            if isinstance(message, Vocabulary):
                self._lexicon = Lexicon(message)
                self._compile = lru_cache(KEPT_GRAMMARS)(self._lexicon.compile)
            elif isinstance(message, Submit) and (guidance := message.request.guidance):
                guidance.prepared = self._thread.submit(self._prepare, guidance)
                self._held.append((guidance.prepared, message, set()))
            else:
                ready.append(message)
                if isinstance(message, Abort):
                    for _, _, aborted in self._held:
                        aborted.update(message.ids)
        if self._held and idle and not ready:
            wait([self._held[0][0]], timeout=0.01)  # briefly, as other requests may arrive
        while self._held and self._held[0][0].done():
            _, submit, aborted = self._held.pop(0)
            ready += [submit, Abort(list(aborted))] if aborted else [submit]
        return ready

    def _prepare(self, guidance: Guidance) -> tuple[Lexicon, Any]:
        return self._lexicon, guidance.grammar and self._compile(guidance.grammar)
