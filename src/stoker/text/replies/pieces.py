"""What the reply parser has found and not yet handed over."""

from typing import Literal, NamedTuple

from stoker.text.replies.scanner import Trailing

Kind = Literal["reasoning", "text", "call", "arguments"]


class Piece(NamedTuple):
    kind: Kind
    text: str  # a call's is its name; the arguments that follow join to a JSON object


class Pieces:
    def __init__(self, *, expects_calls: bool, parallel: bool) -> None:
        self.calls = 0
        self._parallel = parallel
        self._open = False
        self._skipping = False  # within a call after the first, when one is all that may be made
        self._found: list[tuple[Kind, list[str]]] = []
        # White space is held back, because it is dropped if a call follows it.
        self._text = Trailing(
            " \t\r\n" if expects_calls else "", lambda text: self._add("text", text)
        )

    @property
    def call_is_open(self) -> bool:
        return self._open and not self._skipping

    def reasoning(self, text: str) -> None:
        self._add("reasoning", text)

    def text(self, text: str) -> None:
        self._text.push(text)

    def end_text(self) -> None:
        """A reply without calls keeps the white space at its end."""
        if not self.calls:
            self._add("text", self._text.take())

    def begin_call(self, name: str) -> None:
        self._skipping = bool(self.calls) and not self._parallel
        self._open = True
        self._text.take()
        if not self._skipping:
            self.calls += 1
            self._found.append(("call", [name]))

    def arguments(self, text: str) -> None:
        if not self._skipping:
            self._add("arguments", text)

    def end_call(self) -> None:
        """Says that the model wrote the arguments to their end."""
        self._open = False

    def take(self) -> list[Piece]:
        pieces = [Piece(kind, "".join(texts)) for kind, texts in self._found]
        self._found.clear()
        return pieces

    def _add(self, kind: Kind, text: str) -> None:
        if not text:
            return
        if self._found and self._found[-1][0] == kind:
            self._found[-1][1].append(text)
        else:
            self._found.append((kind, [text]))
