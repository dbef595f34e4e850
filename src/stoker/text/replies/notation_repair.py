"""Streams arguments in a notation, such as `(a='x')` or `{a:<|"|>x<|"|>}`, as a JSON object.

The repair of JSON already takes keys without quotes and Python's literals. This adds what only the
notations have: `=` after a key, round brackets, triple quotes and raw strings.
"""

import re
import sys

from stoker.text.format_types import ToolFormat
from stoker.text.json_text import json_string
from stoker.text.markers import markers
from stoker.text.replies.json_repair import QUOTES, JsonRepairer
from stoker.text.replies.raw_quotes import RawQuotes
from stoker.text.replies.scanner import SPACE, Parsing, Scanner, Sink
from stoker.text.tools import Tool

_WORD = re.compile(r"[\w$@.+-]*")
_SCALAR_WORD = re.compile(r"true|false|null|True|False|None|-?[0-9][0-9.eE+-]*")
_CLOSING_BRACKETS = re.compile(r"[}\]]*")
_PLAIN_IN_RAW_STRING = re.compile(r"[^<,}\]]*")
_HEX_DIGIT = re.compile("[0-9a-fA-F]")
_NUM_ESCAPE_DIGITS = {"\\x": 2, "\\U": 8}
_SURROGATES = range(0xD800, 0xE000)
_AFTER_VALUE = ("", ",", "}", "]", ")")


class NotationRepairer(JsonRepairer):
    """Reads one call's arguments. The scanner must be at their opening bracket."""

    _unquoted_key = re.compile(r"""[^\n=:,(){}\[\]<"']*""")
    _unquoted_text = re.compile(r"[^\n,)}\]<\[]*")
    _key_ends = (":", "=")

    def __init__(
        self,
        scanner: Scanner,
        sink: Sink,
        tool_format: ToolFormat,
        *,
        tool: Tool,
        quotes: RawQuotes,
    ) -> None:
        super().__init__(scanner, sink, openers=tool_format.openers, closers=tool_format.closers)
        self._tool = tool
        self._quotes = quotes
        # A grammar has held an enforced tool's strings to their tags, so they need no recovery.
        self._recovers = bool(quotes.tag) and not tool.enforced
        self._raw_quote = markers(padded=(quotes.tag,)) if self._recovers else markers(quotes.tag)

    def read(self) -> Parsing[bool]:
        self._scanner.take(1)
        self._sink("{")
        self._owed_brackets.append("}")
        self._expect_member()
        return super().read()

    @property
    def _is_at_top(self) -> bool:
        return len(self._owed_brackets) == 1

    def _read_next(self, char: str) -> Parsing[None]:
        scanner = self._scanner
        if (yield from scanner.accept(self._raw_quote)):
            if self._expected not in ("comma", "colon"):  # otherwise a closing tag was doubled
                yield from self._read_raw_string()
        elif scanner.truncated and scanner.drop_partial_marker(self._raw_quote):
            return
        elif self._recovers and (yield from self._lacks_opening_tag(char)):
            yield from self._read_raw_string()
        elif char == "=":
            self._read_punctuation(":")
        else:
            yield from super()._read_next(char)

    def _read_string(self, *, is_key: bool) -> Parsing[None]:
        scanner = self._scanner
        quote = yield from scanner.accept(markers('"""', "'''"))
        if not quote:
            yield from super()._read_string(is_key=is_key)
            return
        self._sink('"')
        while (marker := (yield from scanner.read_until(markers(quote, "\\"), self._emit))) == "\\":
            scanner.seek(scanner.marker_start)
            yield from self._read_escape()
        self._end_string(is_closed=bool(marker))

    def _read_escape(self) -> Parsing[None]:
        """Reads an escape, which may also be Python's `\\xe9` or `\\U0001f642`."""
        scanner = self._scanner
        start = scanner.position
        digits = ""
        escape = yield from scanner.accept(markers(*_NUM_ESCAPE_DIGITS))
        num_digits = _NUM_ESCAPE_DIGITS.get(escape, 0)
        while len(digits) < num_digits and _HEX_DIGIT.match((yield from scanner.peek())):
            digits += scanner.take(1)
        code = int(digits, 16) if escape and len(digits) == num_digits else -1
        if 0 <= code <= sys.maxunicode and code not in _SURROGATES:
            self._emit(chr(code))
        else:
            scanner.seek(start)
            yield from super()._read_escape()

    def _quote_ends_string(self) -> Parsing[bool]:
        """Adds that the arguments' round bracket ends a string, if no more text follows it."""
        scanner = self._scanner
        start = scanner.position
        yield from scanner.accept_after_space(markers(","))
        if self._is_at_top and (yield from scanner.accept_after_space(markers(")"))):
            space = yield from scanner.read_while(SPACE)
            char = yield from scanner.peek()
            is_next_call = "\n" in space and char not in QUOTES
            scanner.seek(start)
            return is_next_call or char in ("", ",", ";", "]", "<")
        scanner.seek(start)
        return (yield from super()._quote_ends_string())

    def _lacks_opening_tag(self, char: str) -> Parsing[bool]:
        """Returns whether a raw string comes next, though its opening tag does not."""
        if self._expected not in ("value", "element") or not char or char in QUOTES:
            return False
        scanner = self._scanner
        if char in "{[]":
            is_plausible = not self._is_at_top or self._tool.types_of(self._last_key) != {"string"}
        else:
            start = scanner.position
            word = yield from scanner.read_while(_WORD)
            yield from scanner.read_while(SPACE)
            is_plausible = (yield from scanner.peek()) in _AFTER_VALUE
            is_plausible = is_plausible and bool(_SCALAR_WORD.fullmatch(word))
            scanner.seek(start)
        return not is_plausible and (yield from self._quotes.opening_is_dropped())

    def _read_raw_string(self) -> Parsing[None]:
        """Reads a key or a value, from after its opening tag."""
        scanner = self._scanner
        is_key = self._begin_item()
        self._expected = "colon" if is_key else "comma"
        self._sink('"')
        if is_key or not self._recovers:
            tag = yield from scanner.read_until(
                self._raw_quote, self._emit, drop_partial=self._raw_quote
            )
            self._end_string(is_closed=bool(tag))
            return
        yield from self._skip_doubled_opening()
        is_closed = False
        while not is_closed:
            yield from scanner.read_while(_PLAIN_IN_RAW_STRING, self._emit)
            char = yield from scanner.peek()
            if not char:
                break
            if char == "<":
                is_closed = yield from self._read_tag_in_raw_string()
            else:
                is_closed = yield from self._read_punctuation_in_raw_string()
        self._end_string(is_closed=is_closed)

    def _skip_doubled_opening(self) -> Parsing[None]:
        """Skips a second tag at a string's start, unless that closes an empty string."""
        scanner = self._scanner
        start = scanner.position
        if (yield from scanner.accept_after_space(self._raw_quote)):
            after_tag = scanner.position
            yield from scanner.read_while(SPACE)
            is_closing = (yield from scanner.peek()) in _AFTER_VALUE
            # No string begins right after a closing bracket, so that bracket is the text.
            if (yield from scanner.read_while(_CLOSING_BRACKETS)):
                is_closing = not (yield from scanner.peek_marker(self._raw_quote))
            scanner.seek(start if is_closing else after_tag)

    def _read_tag_in_raw_string(self) -> Parsing[bool]:
        """Reads a `<` or a quote's tag, and returns whether that closed the string."""
        scanner = self._scanner
        start = scanner.position
        if not (yield from scanner.accept(self._raw_quote)):
            if not (scanner.truncated and scanner.drop_partial_marker(self._raw_quote)):
                self._emit(scanner.take(1))
            return False
        after_tag = scanner.position
        yield from scanner.read_while(SPACE)
        is_closing = (yield from scanner.peek()) in _AFTER_VALUE
        is_closing = is_closing or (yield from self._member_follows())
        scanner.seek(after_tag)
        if not is_closing:  # the text only mentions the tag
            self._emit(scanner.text_since(start))
        return is_closing

    def _read_punctuation_in_raw_string(self) -> Parsing[bool]:
        """Reads a comma or closing brackets as text, unless the closing tag was dropped here.

        Returns whether it was. The brackets that belong to the markup are then left unread.
        """
        scanner = self._scanner
        start = scanner.position
        brackets = yield from scanner.read_while(_CLOSING_BRACKETS)
        num_open = len(self._owed_brackets)  # how many of the brackets may be markup
        if (yield from scanner.accept(markers(","))):
            key = yield from scanner.read_while(_WORD)
            # The key belongs to the arguments themselves, or else to an object inside them.
            num_open -= 1 if self._tool.declares(key) else 2
            is_markup = bool(key) and num_open >= 0 and (yield from scanner.peek()) == ":"
        else:
            is_markup = not (yield from scanner.peek())
            is_markup = is_markup or bool((yield from scanner.peek_marker(self._call_closers)))
        scanner.seek(start)
        if is_markup and (yield from self._quotes.closing_is_dropped()):
            self._emit(scanner.take(max(0, len(brackets) - num_open)))
            return True
        self._emit(scanner.take(len(brackets) or 1))
        return False

    def _emit(self, text: str) -> None:
        """Writes a part of a string's text."""
        self._sink(json_string(text)[1:-1])

    def _end_string(self, *, is_closed: bool) -> None:
        if not is_closed:
            self._is_complete = False
        if is_closed or not self._scanner.truncated:
            self._sink('"')
