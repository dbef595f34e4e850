"""Passes on a JSON value as it arrives, and mends it so that what comes out is always JSON.

Valid JSON comes out unchanged. Only a value that a limit cuts short is left unfinished.
"""

import re
from typing import Literal

from stoker.text.markers import markers
from stoker.text.replies.scanner import SPACE, Reading, Scanner, Sink, discard
from stoker.text.replies.values import PYTHON_WORDS, quoted

# What has to come next. A `value` follows a colon, and an `element` is in a list.
_Expected = Literal["key", "colon", "value", "element", "comma"]

QUOTES = ('"', "'")
_CLOSERS = {"{": "}", "[": "]", "(": "]"}
_MISSING = {"colon": ": null", "value": "null"}  # completes a member that stops short
_SCALAR = re.compile(r"true|false|null|-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]+)?")
_BARE_KEY = re.compile(r"""[^\s:,{}\[\]<"']*""")
_BARE_WORD = re.compile(r'[^\s,}\])<\["]*')
_BARE_TEXT = re.compile(r"[^\n,}\]<\[]*")
_IN_STRING = re.compile(r"""[^"'\\\x00-\x1f}\]<]*""")
_IN_KEY = re.compile(r"""[^"'\\]*""")
_BRACKETS_AND_SPACE = re.compile(r"[}\]\s]*")
_NOT_JSON_SPACE = re.compile(r"[^ \t\r\n]")
_LINE = re.compile(r"[^\n]*")
_HEX_DIGITS = re.compile(r"[0-9a-fA-F]*")


class JsonMender:
    """Reads one value. `openers` begin the next call, and `closers` are the tags that end one."""

    def __init__(
        self,
        scan: Scanner,
        sink: Sink,
        openers: tuple[str, ...] = (),
        closers: tuple[str, ...] = (),
    ) -> None:
        self._scan = scan
        self._sink = sink
        self._call_openers = markers(*openers)
        self._call_closers = markers(padded=closers)
        self._markup = markers(*openers, padded=closers)
        self._brackets: list[str] = []  # the closing brackets that are owed, innermost last
        self._expected: _Expected = "value"
        self._held: list[str] = []  # a comma and the space after it, dropped if nothing follows
        self._whole = True

    def read(self) -> Reading[bool]:
        """Says whether the model finished the value, if not all of its brackets."""
        scan = self._scan
        while self._brackets or self._expected != "comma":
            space = yield from scan.run(SPACE)
            (self._held.append if self._held else self._sink)(_NOT_JSON_SPACE.sub("", space))
            char = yield from scan.peek()
            if not char and scan.cut:
                self._sink("".join(self._held))
                return False
            if char in ("", "<") or (char == "[" and (yield from scan.sees(self._call_openers))):
                self._close(len(self._brackets))
            elif char in "}]),:":
                self._punctuation(char)
            elif char in _CLOSERS and self._next_is_key():
                scan.take(1)  # a doubled bracket
            elif char == "/" and self._expected != "value" and (yield from self._is_comment()):
                yield from scan.run(_LINE, discard)
            else:
                yield from self._item(char)
        return self._whole

    def _punctuation(self, char: str) -> None:
        if not self._brackets:
            self._close(0)
            return
        self._scan.take(1)
        if char == ":":
            if self._expected == "colon":
                self._sink(":")
                self._expected = "value"
        elif char != ",":
            self._close(1)
        elif self._expected not in ("key", "element"):
            self._sink(_MISSING.get(self._expected, ""))
            self._held = [","]
            self._begin_member()

    def _close(self, count: int) -> None:
        self._sink(_MISSING.get(self._expected, ""))
        self._sink("".join(self._brackets.pop() for _ in range(count)))
        self._held = []
        self._expected = "comma"

    def _begin_member(self) -> None:
        self._expected = "key" if self._brackets[-1] == "}" else "element"

    def _next_is_key(self) -> bool:
        return self._expected == "key" or (self._expected == "comma" and self._brackets[-1] == "}")

    def _is_comment(self) -> Reading[bool]:
        return bool((yield from self._scan.accept(markers("//"))))

    def _item(self, char: str) -> Reading[None]:
        """Reads a key, a scalar or an opening bracket, after any separator that it lacks."""
        is_key = self._next_is_key()
        self._sink({"comma": ", ", "colon": ": "}.get(self._expected, "".join(self._held)))
        self._held = []
        if char in _CLOSERS:
            self._scan.take(1)
            self._sink("{" if char == "{" else "[")
            self._brackets.append(_CLOSERS[char])
            self._begin_member()
            return
        if char in QUOTES:
            yield from self._string(is_key=is_key)
        elif is_key:
            self._sink(quoted((yield from self._scan.run(_BARE_KEY))))
        else:
            yield from self._bare_value()
        self._expected = "colon" if is_key else "comma"

    def _bare_value(self) -> Reading[None]:
        word = yield from self._scan.run(_BARE_WORD)
        word = PYTHON_WORDS.get(word, word)
        if (yield from self._scan.was_cut()):
            self._whole = False
            self._sink(word)
        elif _SCALAR.fullmatch(word):
            self._sink(word)
        else:
            self._sink(quoted((word + (yield from self._scan.run(_BARE_TEXT))).rstrip()))

    def _string(self, *, is_key: bool) -> Reading[None]:
        scan = self._scan
        quote = scan.take(1)
        self._sink('"')
        while True:
            yield from scan.run(_IN_STRING, self._sink)
            char = yield from scan.peek()
            if not char:
                self._whole = False
                if scan.cut:
                    return
                break
            if char == "\\":
                yield from self._escape()
            elif char in "}]<\n":
                if (yield from self._brackets_in_string()):
                    break
            else:
                scan.take(1)
                if char == quote and (is_key or (yield from self._quote_ends_string())):
                    break
                self._sink(quoted(char)[1:-1])
        self._sink('"')

    def _escape(self) -> Reading[None]:
        """A backslash that JSON does not allow is kept as a character, as in the regex `\\d`."""
        scan = self._scan
        scan.take(1)
        char = yield from scan.peek()
        if char == "'":
            self._sink(scan.take(1))
        elif char == "u":
            scan.take(1)
            digits = yield from scan.run(_HEX_DIGITS)
            is_escape = len(digits) >= 4 or (yield from scan.was_cut())
            self._sink(("\\u" if is_escape else "\\\\u") + digits)
        elif (char and char in '"\\/bfnrt') or (yield from scan.was_cut()):
            self._sink("\\" + scan.take(1))
        else:
            self._sink("\\\\")

    def _brackets_in_string(self) -> Reading[bool]:
        """Reads brackets in a string. Says if they end the call, so that its quote was dropped."""
        scan = self._scan
        gap = yield from scan.run(_BRACKETS_AND_SPACE)
        start = scan.position
        closer = yield from scan.accept(self._call_closers)
        space = yield from scan.run(SPACE)
        if not (yield from scan.peek()):
            ends = not scan.cut and bool(closer or "}" in gap)
        else:
            # Valid JSON has no raw line break in a string, so it never takes these ways out.
            ends = bool(closer) and "}" in gap and "\n" in gap
            if closer and "\n" in space and not ends:
                ends = bool((yield from scan.sees(self._call_openers)))
        scan.seek(start)
        if not ends:
            self._sink(quoted(gap or scan.take(1))[1:-1])
            return False
        gap = gap.rstrip().removesuffix("]")  # of the list of calls
        for _ in range(len(self._brackets) + 1):  # one more for the call's own object
            gap = gap[:-1].rstrip() if gap.endswith(("}", "]")) else gap
        self._sink(quoted(gap)[1:-1])
        return True

    def _quote_ends_string(self) -> Reading[bool]:
        """A quote after which JSON cannot go on is one that the model forgot to escape."""
        if not self._brackets:
            return True
        scan = self._scan
        start = scan.position
        space = yield from scan.run(SPACE)
        char = yield from scan.peek()
        in_list = self._brackets[-1] == "]"
        if char == "," or (space and char in QUOTES):
            yield from scan.accept(markers(","))
            ends = in_list or (yield from self._member_follows())
        elif char in ("<", "["):
            ends = bool((yield from scan.sees(self._markup)))
        elif char == "/":
            ends = bool(space) and (yield from self._is_comment())
        else:
            ends = char in ("", "}") or (in_list and char in "])")
        scan.seek(start)
        return ends

    def _member_follows(self) -> Reading[bool]:
        """Whether a key and its colon, or the object's end, come next."""
        scan = self._scan
        yield from scan.run(SPACE)
        char = yield from scan.peek()
        if char in QUOTES:
            scan.take(1)
            yield from scan.run(_IN_KEY, discard)
            if scan.take(1) != char:  # an escape or the other quote, which only a real key has
                return True
        elif char in "},</":
            return True
        else:
            yield from scan.run(_BARE_KEY, discard)
        yield from scan.run(SPACE)
        return (yield from scan.peek()) in ("", ":")


def mended(text: str) -> str:
    """The JSON value that a whole text begins with."""
    scan = Scanner()
    scan.feed(text)
    scan.finish(cut=False)
    pieces: list[str] = []
    next(JsonMender(scan, pieces.append).read(), None)
    return "".join(pieces)
