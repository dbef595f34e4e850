"""Splits a reply into reasoning, text and tool calls as it arrives, for every format."""

import json
import re
from typing import Literal, NamedTuple

from stoker.text.formats import ReasoningFormat, Stage, ToolFormat
from stoker.text.grammars import is_raw
from stoker.text.scanner import SPACE, Reading, Scanner
from stoker.text.schemas import Tool, parse_json, type_name

Kind = Literal["reasoning", "text", "call", "arguments"]

_NEWLINES = re.compile(r"\n*")
_PUNCTUATION = re.compile(r"[\s,;\[]*")  # before a call in a list
_WORD = re.compile(r"[\w.:/-]*")
_TAGGED_NAME = re.compile(r"[^<>\n]*")
_ARGUMENT_KEYS = ("arguments", "parameters")
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # Qwen's template prints these


class Piece(NamedTuple):
    kind: Kind
    text: str  # a call's is its name; the arguments that follow join to a JSON object


class ReplyShape(NamedTuple):
    """What a reply may hold. By default, only text."""

    reasoning: ReasoningFormat | None = None
    stage: Stage = "answer"
    calls: ToolFormat | None = None
    tools: dict[str, Tool] = {}  # noqa: RUF012
    parallel: bool = True
    # What a grammar holds the answer to: calls, a format (or else calls), or text and strict calls.
    bound: Literal["calls", "format", "strict"] | None = None


class ReplyParser:
    def __init__(self, shape: ReplyShape) -> None:
        self.calls = 0
        self._open = False
        self.thinking = shape.stage == "thinking"
        self._shape = shape
        self._scan = Scanner()
        self._pieces: list[tuple[Kind, list[str]]] = []
        self._held = ""  # white space, which is dropped if markup follows it
        self._skipping = False  # within a call after the first, when one is all that may be made
        self._reading = self._reply()

    @property
    def call_is_open(self) -> bool:
        """Whether the arguments of the last call that was passed on are unfinished."""
        return self._open and not self._skipping

    def feed(self, text: str) -> None:
        self._scan.text += text
        next(self._reading, None)

    def finish(self, *, cut: bool) -> None:
        """`cut` says that a limit ended the reply, and not the model."""
        self._scan.ended, self._scan.cut = True, cut
        next(self._reading, None)

    def take(self) -> list[Piece]:
        """The pieces that have become certain since the last call."""
        pieces, self._pieces = self._pieces, []
        return [Piece(kind, "".join(texts)) for kind, texts in pieces]

    def _reply(self) -> Reading[None]:
        scan, shape = self._scan, self._shape
        opener = ""
        if shape.reasoning and shape.stage != "answer":
            opener = yield from self._reasoning(shape.reasoning)
        if not shape.calls:
            yield from scan.until((), self._text)
            return
        opener = opener or (yield from self._leading_opener(shape.calls))
        # Text in a format of the caller's may well quote an opener.
        openers = shape.calls.openers if opener or shape.bound != "format" else ()
        while opener or (opener := (yield from scan.until(openers, self._text))):
            scan.taken[:] = [opener]
            read = self._tagged_call if shape.calls.argument else self._json_calls
            if (yield from read(shape.calls, opener)):
                yield from scan.run(SPACE)
            elif shape.bound == "calls" or (
                not (yield from scan.peek()) and (scan.cut or "".join(scan.taken).strip() == opener)
            ):
                return
            else:  # it only looked like a call
                self._text("".join(scan.taken))
            opener = ""
        if not self.calls:
            self._emit("text", self._held)

    def _reasoning(self, form: ReasoningFormat) -> Reading[str]:
        """Returns the opener of a call, if that is what ended the reasoning."""
        scan, shape = self._scan, self._shape
        yield from scan.run(_NEWLINES)
        if not (yield from scan.accept(form.start)):
            if scan.cut and len(scan.text) > 1:
                scan.drop_stub(form.start)
            if shape.stage == "undecided" and shape.bound in ("calls", "format"):
                return ""
            scan.put_back()
            if shape.stage == "undecided":
                return ""
        self.thinking = True
        if form.padding:
            yield from scan.run(_NEWLINES)
        # A grammar starts only at the end marker, so under one a call is mere thought until then.
        calls = shape.calls if form.ends_at_call and not shape.bound else None
        marker = yield from scan.until(
            [form.end, *(calls.openers[:1] if calls else ())],
            lambda text: self._emit("reasoning", self._hold_back(text, form.padding)),
        )
        self.thinking, self._held = False, ""
        if marker != form.end:
            return marker
        yield from scan.run(_NEWLINES)
        return ""

    def _leading_opener(self, form: ToolFormat) -> Reading[str]:
        """Reads an opener at the answer's start, or else calls that do without one."""
        scan = self._scan
        scan.taken.clear()
        yield from scan.run(SPACE)
        if opener := (yield from scan.accept(*form.openers)):
            return opener
        if self._shape.bound == "calls" or (scan.cut and len(scan.text) > 1):
            scan.drop_stub(*form.openers)
        if (
            form.bare
            and scan.text.startswith(form.bare)
            and (yield from self._json_calls(form, ""))
        ):
            yield from scan.run(SPACE)
        elif self._shape.bound != "calls":
            scan.put_back()
        return ""

    def _json_calls(self, form: ToolFormat, opener: str) -> Reading[bool]:
        """One call or a list of them. Says whether there was any."""
        scan = self._scan
        yield from scan.run(_PUNCTUATION)
        if form.name_ends and (yield from scan.peek()) != "{":
            return (yield from self._named_json(form))
        if not (yield from self._json_call(offered_only=not opener)):
            return False
        while True:
            yield from scan.run(SPACE)
            if (yield from scan.accept(",", ";")):
                yield from scan.run(SPACE)
            scan.taken.clear()
            if (yield from scan.peek()) != "{":
                break
            if not (yield from self._json_call(offered_only=not opener)):
                if not (yield from scan.was_cut()):
                    scan.put_back()
                break
        for closer in ("]", "}", *re.findall(r"</\w+>", form.call + opener.replace("<", "</"))[:1]):
            yield from scan.accept_words([closer])
        return True

    def _json_call(self, *, offered_only: bool) -> Reading[bool]:
        """An object with a name and arguments, in either order, and perhaps more."""
        scan = self._scan
        named, whole = False, True
        arguments: list[str] | None = None  # those that could not be passed on at once
        if not (yield from scan.accept("{")):
            return False
        while whole and (key := (yield from self._json_key())) is not None:
            if offered_only and not named and key not in ("name", "type", "id", *_ARGUMENT_KEYS):
                return False
            pieces: list[str] = []
            wanted = key in _ARGUMENT_KEYS and arguments is None
            if wanted and named and (yield from scan.peek()) == "{":
                arguments, whole = [], (yield from scan.json_value(self._arguments))
                continue
            whole = yield from scan.json_value(pieces.append)
            if wanted:
                arguments = pieces
            elif key == "name" and not named:
                name = _string("".join(pieces))
                if not name or (offered_only and name not in self._shape.tools):
                    return False
                named = self._begin_call(name)
        if not named:
            return False
        closed = whole and (yield from scan.accept("}"))
        if arguments is None and not closed and (not whole or (yield from scan.was_cut())):
            return True
        if arguments != []:
            written = "".join(arguments or ())
            written = _string(written) or written  # some models quote the object
            self._arguments(written if written.startswith("{") else "{}")
        self._open = not whole
        return True

    def _json_key(self) -> Reading[str | None]:
        """Reads up to the next value of an object, if there is one."""
        scan = self._scan
        yield from scan.accept_words([","])
        yield from scan.run(SPACE)
        if (yield from scan.peek()) != '"':
            return None
        pieces: list[str] = []
        yield from scan.json_value(pieces.append)
        if not (yield from scan.accept_words([":"])):
            return None
        yield from scan.run(SPACE)
        return _string("".join(pieces)) if scan.text else None

    def _named_json(self, form: ToolFormat) -> Reading[bool]:
        """A name, perhaps an id, and then the arguments."""
        scan = self._scan
        name = yield from scan.run(_WORD)
        while (yield from scan.accept(*form.name_ends)):
            yield from scan.run(_WORD)
        yield from scan.run(SPACE)
        scan.drop_stub(*form.name_ends)
        if not name or (yield from scan.peek()) != "{":
            return False
        self._begin_call(name)
        self._open = not (yield from scan.json_value(self._arguments))
        return True

    def _tagged_call(self, form: ToolFormat, opener: str) -> Reading[bool]:
        """A call whose arguments each stand between tags. They are rewritten as JSON."""
        scan = self._scan
        head, middle, tail = (part.split() for part in form.call_parts)
        key_start, key_end, _ = (part.split() for part in form.argument_parts)
        if not (yield from scan.accept_words(head[head.index(opener) + 1 :])):
            return False
        name = (yield from scan.run(_TAGGED_NAME)).rstrip()
        name = name.strip() if name.strip() in self._shape.tools else name
        if not (name in self._shape.tools or (name and _WORD.fullmatch(name))):
            return False
        if not (yield from scan.accept_words(middle)):
            return False
        yield from scan.run(SPACE)
        if not (yield from scan.sees(key_start[0], *tail)):
            scan.drop_stub(key_start[0], *tail)
            if scan.text or scan.cut or name not in self._shape.tools:
                return False
        self._begin_call(name)
        tool, lead = self._shape.tools.get(name, Tool(name, {})), "{"
        while (yield from scan.accept(key_start[0])):
            key: list[str] = []
            if not (yield from scan.until(key_end[:1], key.append)):
                return True
            if not (yield from scan.accept_words(key_end[1:])):
                return True
            self._arguments(f"{lead}{_quoted(''.join(key))}: ")
            lead = ", "
            if not (yield from self._tagged_value(form, tool, "".join(key))):
                return True
        if (yield from scan.sees(*tail)) or not scan.cut:
            self._arguments("{}" if lead == "{" else "}")
            self._open = False
        scan.drop_stub(key_start[0])
        for word in tail:
            yield from scan.accept_words([word])
        return True

    def _tagged_value(self, form: ToolFormat, tool: Tool, key: str) -> Reading[bool]:
        """Only the tool's schema tells the string 1 from the number. Says if the value ended."""
        scan, types = self._scan, tool.types_of(key)
        key_start, before, after = form.argument_parts
        ends = [after.rstrip(), after.strip()]  # with the line break before it, and without
        followers = [key_start, *form.call_parts[2].split()]
        if before.endswith("\n"):
            yield from scan.accept("\n")
        if tool.strict and not is_raw(tool, key):
            whole = yield from scan.json_value(self._arguments)
            whole = whole and (yield from scan.accept_words(ends[1:]))
            yield from scan.run(SPACE)
            return whole
        streams = "string" in types and types <= {"string", "null"}
        if streams and "null" in types:
            streams = not (yield from scan.sees("null" + ends[0], "None" + ends[0]))
        pieces: list[str] = []
        sink = (lambda text: self._arguments(_quoted(text)[1:-1])) if streams else pieces.append
        self._arguments('"' if streams else "")
        while end := (yield from scan.until(ends, sink)):
            space = yield from scan.run(SPACE)
            if (yield from scan.sees(*followers)) or (scan.ended and scan.may_become(*followers)):
                self._arguments('"' if streams else _converted("".join(pieces), types))
                return True
            sink(end + space)  # the value itself holds the tag
        return False

    def _begin_call(self, name: str) -> bool:
        self._skipping = bool(self.calls) and not self._shape.parallel
        self._held, self._open = "", True
        if not self._skipping:
            self.calls += 1
            self._pieces.append(("call", [name]))
        return True

    def _arguments(self, text: str) -> None:
        self._emit("arguments", "" if self._skipping else text)

    def _text(self, text: str) -> None:
        self._emit("text", self._hold_back(text, " \t\r\n") if self._shape.calls else text)

    def _hold_back(self, text: str, characters: str) -> str:
        text = self._held + text
        shown = text.rstrip(characters)
        self._held = text[len(shown) :]
        return shown

    def _emit(self, kind: Kind, text: str) -> None:
        if self._pieces and self._pieces[-1][0] == kind:
            self._pieces[-1][1].append(text)
        elif text:
            self._pieces.append((kind, [text]))


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _string(written: str) -> str:
    """The JSON string's value; empty for anything else."""
    try:
        return str(parse_json(written)) if written.startswith('"') else ""
    except ValueError:
        return ""


def _converted(text: str, types: set[str]) -> str:
    """The value as JSON. One that does not convert to a type it may have stays text."""
    written = text.strip()
    if types:
        written = _PYTHON_WORDS.get(written, written)
    try:
        value = parse_json(written)
    except ValueError:
        return _quoted(text)
    kind = type_name(value)
    fits = kind in types or (kind == "integer" and "number" in types) or not types
    fits = fits or (kind == "number" and "integer" in types and value.is_integer())
    fits = fits or (kind == "null" and "string" not in types)
    return written if fits and kind != "string" else _quoted(text)
