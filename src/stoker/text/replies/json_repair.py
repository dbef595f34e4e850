"""Streams a JSON value as it is generated, and repairs it so that what comes out is always JSON.

Valid JSON comes out unchanged. Only a value that a length limit truncates is left unfinished.
"""

import re
from typing import Literal

from stoker.text.json_text import json_string
from stoker.text.markers import markers
from stoker.text.replies.scanner import SPACE, Parsing, Scanner, Sink, discard
from stoker.text.replies.values import PYTHON_WORDS

# What has to come next. A "value" follows a colon, and an "element" is in a list.
_Expected = Literal["key", "colon", "value", "element", "comma"]

QUOTES = ('"', "'")

_CLOSING_BRACKET = {"{": "}", "[": "]", "(": "]"}  # a Python tuple becomes a list
# This text completes a member that stops where a colon or a value is expected.
_MEMBER_COMPLETION = {"colon": ": null", "value": "null"}
# This text goes before an item that comes where a separator is expected.
_MISSING_SEPARATOR = {"comma": ", ", "colon": ": "}

_SCALAR = re.compile(r"true|false|null|-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]+)?")
_UNQUOTED_KEY = re.compile(r"""[^\s:,{}\[\]<"']*""")
_UNQUOTED_WORD = re.compile(r'[^\s,}\])<\["]*')
_UNQUOTED_TEXT = re.compile(r"[^\n,}\]<\[]*")
_PLAIN_IN_STRING = re.compile(r"""[^"'\\\x00-\x1f}\]<]*""")
_PLAIN_IN_KEY = re.compile(r"""[^"'\\]*""")
_BRACKETS_AND_SPACE = re.compile(r"[}\]\s]*")
_NOT_JSON_SPACE = re.compile(r"[^ \t\r\n]")
_REST_OF_LINE = re.compile(r"[^\n]*")
_HEX_DIGITS = re.compile(r"[0-9a-fA-F]*")


class JsonRepairer:
    """Reads one value into a sink.

    `openers` begin the next call and `closers` end this one, so either shows that a value is over.
    """

    _unquoted_key = _UNQUOTED_KEY
    _unquoted_text = _UNQUOTED_TEXT
    _key_ends: tuple[str, ...] = (":",)

    def __init__(
        self,
        scanner: Scanner,
        sink: Sink,
        *,
        openers: tuple[str, ...] = (),
        closers: tuple[str, ...] = (),
    ) -> None:
        self._scanner = scanner
        self._sink = sink
        self._call_openers = markers(*openers)
        self._call_closers = markers(padded=closers)
        self._markers = markers(*openers, padded=closers)
        self._owed_brackets: list[str] = []  # closing brackets, with the innermost last
        self._expected: _Expected = "value"
        self._held_comma: list[str] = []  # a comma and the space after it, dropped if it trails
        self._last_key = ""  # the last one that had no quotes
        self._is_complete = True

    def read(self) -> Parsing[bool]:
        """Returns whether the model finished the value. Missing closing brackets are forgiven."""
        scanner = self._scanner
        while self._owed_brackets or self._expected != "comma":
            space = _NOT_JSON_SPACE.sub("", (yield from scanner.read_while(SPACE)))
            if self._held_comma:
                self._held_comma.append(space)
            else:
                self._sink(space)
            char = yield from scanner.peek()
            if not char and scanner.truncated:
                self._sink("".join(self._held_comma))
                return False
            yield from self._read_next(char)
        return self._is_complete

    def _read_next(self, char: str) -> Parsing[None]:
        """Reads what begins with this character, which is empty at the reply's end."""
        scanner = self._scanner
        if char in ("", "<") or (char in "[`" and (yield from scanner.peek_marker(self._markers))):
            self._close_brackets(len(self._owed_brackets))
        elif char in "}]),:":
            self._read_punctuation(char)
        elif char in _CLOSING_BRACKET and self._next_is_key():
            scanner.take(1)  # the bracket was doubled
        elif char == "/" and self._expected != "value" and (yield from self._accept_comment()):
            yield from scanner.read_while(_REST_OF_LINE, discard)
        else:
            yield from self._read_item(char)

    def _read_punctuation(self, char: str) -> None:
        if not self._owed_brackets:  # the value is missing, and the character is the caller's
            self._close_brackets(0)
            return
        self._scanner.take(1)
        if char == ":":
            if self._expected == "colon":
                self._sink(":")
                self._expected = "value"
        elif char != ",":
            self._close_brackets(1)
        elif self._expected not in ("key", "element"):
            self._sink(_MEMBER_COMPLETION.get(self._expected, ""))
            self._held_comma = [","]
            self._expect_member()

    def _close_brackets(self, count: int) -> None:
        """Completes the current member, and writes the innermost `count` closing brackets."""
        self._sink(_MEMBER_COMPLETION.get(self._expected, ""))
        self._sink("".join(self._owed_brackets.pop() for _ in range(count)))
        self._held_comma = []
        self._expected = "comma"

    def _expect_member(self) -> None:
        self._expected = "key" if self._owed_brackets[-1] == "}" else "element"

    def _next_is_key(self) -> bool:
        if self._expected == "comma":
            return self._owed_brackets[-1] == "}"
        return self._expected == "key"

    def _accept_comment(self) -> Parsing[bool]:
        return bool((yield from self._scanner.accept(markers("//"))))

    def _begin_item(self) -> bool:
        """Writes the separator before an item, and returns whether the item is a key."""
        self._sink(_MISSING_SEPARATOR.get(self._expected, "".join(self._held_comma)))
        self._held_comma = []
        return self._next_is_key()

    def _read_item(self, char: str) -> Parsing[None]:
        """Reads a key, a scalar or an opening bracket."""
        is_key = self._begin_item()
        if char in _CLOSING_BRACKET:
            self._scanner.take(1)
            self._sink("{" if char == "{" else "[")
            self._owed_brackets.append(_CLOSING_BRACKET[char])
            self._expect_member()
            return
        if char in QUOTES:
            yield from self._read_string(is_key=is_key)
        elif is_key:
            self._last_key = (yield from self._scanner.read_while(self._unquoted_key)).rstrip()
            self._sink(json_string(self._last_key))
        else:
            yield from self._read_unquoted_value()
        self._expected = "colon" if is_key else "comma"

    def _read_unquoted_value(self) -> Parsing[None]:
        scanner = self._scanner
        word = yield from scanner.read_while(_UNQUOTED_WORD)
        word = PYTHON_WORDS.get(word, word)
        if (yield from scanner.is_truncated_here()):
            self._is_complete = False
            self._sink(word)
        elif _SCALAR.fullmatch(word):
            self._sink(word)
        else:
            text = word + (yield from scanner.read_while(self._unquoted_text))
            self._sink(json_string(text.rstrip()))

    def _read_string(self, *, is_key: bool) -> Parsing[None]:
        scanner = self._scanner
        quote = scanner.take(1)
        self._sink('"')
        while True:
            yield from scanner.read_while(_PLAIN_IN_STRING, self._sink)
            char = yield from scanner.peek()
            if not char:
                self._is_complete = False
                if scanner.truncated:
                    return
                break
            if char == "\\":
                yield from self._read_escape()
            elif char in "}]<\n":
                if (yield from self._read_brackets_in_string()):
                    break
            else:
                scanner.take(1)
                if char == quote and (is_key or (yield from self._quote_ends_string())):
                    break
                self._sink(json_string(char)[1:-1])
        self._sink('"')

    def _read_escape(self) -> Parsing[None]:
        """Reads an escape. A backslash that JSON forbids, as in the regex `\\d`, stays as text."""
        scanner = self._scanner
        scanner.take(1)
        char = yield from scanner.peek()
        if char == "'":
            self._sink(scanner.take(1))
        elif char == "u":
            scanner.take(1)
            digits = yield from scanner.read_while(_HEX_DIGITS)
            is_escape = len(digits) >= 4 or (yield from scanner.is_truncated_here())
            self._sink(("\\u" if is_escape else "\\\\u") + digits)
        elif (char and char in '"\\/bfnrt') or (yield from scanner.is_truncated_here()):
            self._sink("\\" + scanner.take(1))
        else:
            self._sink("\\\\")

    def _read_brackets_in_string(self) -> Parsing[bool]:
        """Reads closing brackets and white space inside a string.

        Returns whether they end the call, which means that the string's closing quote was dropped.
        """
        scanner = self._scanner
        brackets = yield from scanner.read_while(_BRACKETS_AND_SPACE)
        after_brackets = scanner.position
        closer = yield from scanner.accept(self._call_closers)
        space = yield from scanner.read_while(SPACE)
        if not (yield from scanner.peek()):
            ends_call = not scanner.truncated and bool(closer or "}" in brackets)
        else:
            # Both tests need a raw line break, which a string in valid JSON never has.
            ends_call = bool(closer) and "}" in brackets and "\n" in brackets
            if closer and "\n" in space and not ends_call:
                ends_call = bool((yield from scanner.peek_marker(self._call_openers)))
        scanner.seek(after_brackets)
        if not ends_call:
            self._sink(json_string(brackets or scanner.take(1))[1:-1])
            return False
        # The last brackets close the list of calls, the call's own object and this value's. Any
        # before them belong to the string.
        text = brackets.rstrip().removesuffix("]")
        for _ in range(len(self._owed_brackets) + 1):
            if text.endswith(("}", "]")):
                text = text[:-1].rstrip()
        self._sink(json_string(text)[1:-1])
        return True

    def _quote_ends_string(self) -> Parsing[bool]:
        """Returns whether JSON can go on after this quote. If not, the model forgot its escape."""
        if not self._owed_brackets:
            return True
        scanner = self._scanner
        start = scanner.position
        space = yield from scanner.read_while(SPACE)
        char = yield from scanner.peek()
        in_list = self._owed_brackets[-1] == "]"
        if char == "," or (space and char in QUOTES):
            yield from scanner.accept(markers(","))
            ends_string = in_list or (yield from self._member_follows())
        elif char in ("<", "[", "`"):
            ends_string = bool((yield from scanner.peek_marker(self._markers)))
        elif char == "/":
            ends_string = bool(space) and (yield from self._accept_comment())
        else:
            ends_string = char in ("", "}") or (in_list and char in "])")
        scanner.seek(start)
        return ends_string

    def _member_follows(self) -> Parsing[bool]:
        """Reads on, and returns whether a key and its colon, or the object's end, come next."""
        scanner = self._scanner
        yield from scanner.read_while(SPACE)
        char = yield from scanner.peek()
        if char in QUOTES:
            scanner.take(1)
            yield from scanner.read_while(_PLAIN_IN_KEY, discard)
            if scanner.take(1) != char:  # only a real key has an escape or the other kind of quote
                return True
        elif char in "},</":
            return True
        else:
            yield from scanner.read_while(self._unquoted_key, discard)
        yield from scanner.read_while(SPACE)
        return (yield from scanner.peek()) in ("", *self._key_ends)


def repair_json(text: str) -> str:
    """Returns the repaired JSON of the value that a complete text begins with."""
    scanner = Scanner()
    scanner.feed(text)
    scanner.finish(truncated=False)
    chunks: list[str] = []
    next(JsonRepairer(scanner, chunks.append).read(), None)
    return "".join(chunks)
