"""The output of the reply parser, which every API dialect translates into its own chunks."""

from functools import partial
from typing import Literal, NamedTuple

from stoker.text.replies.scanner import StreamingRstrip

DeltaKind = Literal["reasoning", "text", "call", "arguments"]


class ReplyDelta(NamedTuple):
    """A newly parsed part of a reply.

    A "call" begins a tool call, and its text is the tool's name. The texts of the "arguments" that
    follow it join to a JSON object.
    """

    kind: DeltaKind
    text: str


class DeltaBuffer:
    """Collects deltas until they are taken, and merges neighbours of the same kind.

    Without `parallel`, every call after the first is dropped.
    """

    def __init__(self, *, expects_calls: bool, parallel: bool) -> None:
        self.num_calls = 0
        self._parallel = parallel
        self._in_call = False
        self._dropping_call = False
        self._pending: list[tuple[DeltaKind, list[str]]] = []
        # White space is held back, because it is dropped if a call follows it.
        held_back = " \t\r\n" if expects_calls else ""
        self._text = StreamingRstrip(held_back, partial(self._add, "text"))

    @property
    def call_is_open(self) -> bool:
        return self._in_call and not self._dropping_call

    def add_reasoning(self, text: str) -> None:
        self._add("reasoning", text)

    def add_text(self, text: str) -> None:
        self._text.push(text)

    def end_text(self) -> None:
        """Releases the white space at the end of a reply that has no calls."""
        if not self.num_calls:
            self._add("text", self._text.take_held())

    def begin_call(self, name: str) -> None:
        self._dropping_call = self.num_calls > 0 and not self._parallel
        self._in_call = True
        self._text.take_held()
        if not self._dropping_call:
            self.num_calls += 1
            self._pending.append(("call", [name]))

    def add_arguments(self, text: str) -> None:
        if not self._dropping_call:
            self._add("arguments", text)

    def end_call(self) -> None:
        """Records that the model wrote the arguments to their end."""
        self._in_call = False

    def take(self) -> list[ReplyDelta]:
        deltas = [ReplyDelta(kind, "".join(texts)) for kind, texts in self._pending]
        self._pending.clear()
        return deltas

    def _add(self, kind: DeltaKind, text: str) -> None:
        if not text:
            return
        if self._pending and self._pending[-1][0] == kind:
            self._pending[-1][1].append(text)
        else:
            self._pending.append((kind, [text]))
