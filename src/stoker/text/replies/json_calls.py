"""Reads calls whose arguments are a JSON object."""

import re
from collections.abc import Container, Mapping
from typing import NamedTuple

from stoker.text.formats import NAME, ToolFormat
from stoker.text.markers import markers
from stoker.text.replies.json_repair import QUOTES, JsonMender, mended
from stoker.text.replies.pieces import Pieces
from stoker.text.replies.scanner import SPACE, Reading, Scanner, Sink, discard
from stoker.text.replies.values import quoted
from stoker.text.schemas import Tool, parse_json

_PUNCTUATION = re.compile(r"[\s,;\[]*")  # before a call in a list
_SEPARATORS = re.compile(r"[\s,;]*")
_BARE_KEY = re.compile(r"\w*")
_ARGUMENT_KEYS = ("arguments", "parameters")
_MISNAMED_ARGUMENTS = ("args", "params", "input")
_CALL_KEYS = ("name", "type", "id", *_ARGUMENT_KEYS)


class _Head(NamedTuple):
    """A call as far as its name."""

    name: str
    in_object: bool = True  # the name is a member of an object, and does not stand before one
    arguments: str | None = None  # if they came before the name


class JsonCalls:
    def __init__(
        self, scan: Scanner, pieces: Pieces, form: ToolFormat, tools: Mapping[str, Tool]
    ) -> None:
        self._scan = scan
        self._pieces = pieces
        self._form = form
        self._tools = tools

    def read_name(self, opener: str) -> Reading[str]:
        """Reads as far as the name of the call that follows an opener, if one does."""
        head = yield from self._first_head(None)
        return head.name if head else ""

    def read(self, opener: str) -> Reading[bool]:
        """Reads one call or a list of them, and says whether there was any.

        Without an opener, only a tool that was offered makes a call out of what may be text.
        """
        scan = self._scan
        names = None if opener else self._tools
        if not (head := (yield from self._first_head(names))):
            return False
        self._pieces.begin_call(head.name)
        if not head.in_object:
            if (yield from self._value(self._pieces.arguments)):
                self._pieces.end_call()
            return True
        yield from self._rest_of_object(head)
        while True:
            yield from scan.run(_SEPARATORS)
            start = scan.position
            if (yield from scan.peek()) != "{":
                break
            if not (head := (yield from self._object_head(names))):
                if not (yield from scan.was_cut()) and scan.may_look_far:
                    scan.seek(start)
                break
            self._pieces.begin_call(head.name)
            yield from self._rest_of_object(head)
        closers = markers("]", "}", padded=self._form.closers)
        yield from scan.skip_all(closers)
        yield from scan.run(SPACE)
        scan.drop_stub(closers)
        return True

    def lost_its_opener(self, names: Container[str]) -> Reading[bool]:
        """Reads JSON in the answer, and says whether it is a call of one of these tools."""
        scan = self._scan
        start = scan.position
        if not (yield from self._first_head(names)):
            return False
        scan.seek(start)
        if not (yield from self._value(discard)):
            return False
        if self._form.without_opener == "before_closer":
            return bool((yield from scan.sees(markers(padded=self._form.closers))))
        written = scan.since(start)
        yield from scan.run(SPACE)
        has_arguments = any(f'"{key}"' in written for key in _ARGUMENT_KEYS)
        return has_arguments and not (yield from scan.peek()) and not scan.cut

    def _first_head(self, names: Container[str] | None) -> Reading[_Head | None]:
        scan, form = self._scan, self._form
        yield from scan.skip_all(markers(padded=form.openers))
        yield from scan.run(_PUNCTUATION)
        if form.name_ends and (yield from scan.peek()) != "{":
            head = yield from self._name_before_object()
            return head if head and (names is None or head.name in names) else None
        return (yield from self._object_head(names))

    def _name_before_object(self) -> Reading[_Head | None]:
        """Reads a name, and perhaps an id, up to the arguments."""
        scan, form = self._scan, self._form
        name = yield from scan.run(NAME)
        if name not in self._tools and name[: -form.id_length] in self._tools:
            joined_id = name[-form.id_length :]
            if joined_id.isalnum() and not joined_id.isalpha():  # the id's marker was dropped
                name = name.removesuffix(joined_id)
        while (yield from scan.accept_after_space(markers(padded=form.name_ends))):
            yield from scan.run(SPACE)
            yield from scan.run(NAME)
        yield from scan.run(SPACE)
        scan.drop_stub(markers(*form.name_ends))
        return _Head(name, in_object=False) if name and (yield from scan.peek()) == "{" else None

    def _object_head(self, names: Container[str] | None) -> Reading[_Head | None]:
        """Reads an object as far as its name, which has to be among `names` if they are given."""
        if not (yield from self._scan.accept(markers("{"))):
            return None
        if names is None:
            yield from self._scan.skip_all(markers("{"))
        arguments = None
        while (key := (yield from self._key())) is not None:
            if names is not None and key not in _CALL_KEYS:
                return None
            written: list[str] = []
            whole = yield from self._value(written.append)
            if not whole:
                return None
            if key == "name":
                name = _string("".join(written))
                known = names is None or name in names
                return _Head(name, arguments=arguments) if name and known else None
            if key in _ARGUMENT_KEYS and arguments is None:
                arguments = "".join(written)
        return None

    def _rest_of_object(self, head: _Head) -> Reading[None]:
        """Reads what follows the name. Arguments that come now are passed on as they arrive."""
        scan, pieces = self._scan, self._pieces
        has_arguments = head.arguments is not None
        if head.arguments is not None:
            pieces.arguments(_as_object(head.arguments))
        tool = self._tools.get(head.name, Tool(head.name, {}))
        misplaced: list[str] = []  # members that stand beside the name, and are the tool's own
        misnamed = ""  # arguments under another key
        whole = True
        while whole:
            key = yield from self._key()
            if key is None and not has_arguments:
                key = yield from self._late_arguments_key()
            if key is None:
                break
            if key in _ARGUMENT_KEYS and not has_arguments:
                has_arguments = True
                whole = yield from self._arguments()
                continue
            written: list[str] = []
            whole = yield from self._value(written.append)
            if tool.lists(key) and key not in _CALL_KEYS:
                misplaced.append(f"{quoted(key)}: {''.join(written)}")
            elif key in _MISNAMED_ARGUMENTS:
                misnamed = "".join(written)
        closed = whole and (yield from scan.accept(markers("}")))
        if not has_arguments:
            if not closed and (yield from scan.was_cut()):
                return
            pieces.arguments(_as_object(misnamed or "{" + ", ".join(misplaced) + "}"))
        if whole:
            pieces.end_call()

    def _arguments(self) -> Reading[bool]:
        """Passes on the value of the arguments' key as an object. Says if the value ended."""
        scan, pieces = self._scan, self._pieces
        # The object may be in a string whose quotes the model did not escape.
        if in_quotes := (yield from scan.sees(markers('"{"'))):
            scan.take(1)
        if (yield from scan.peek()) == "{":
            whole = yield from self._value(pieces.arguments)
            if in_quotes:
                yield from scan.accept(markers('"'))
            return whole
        written: list[str] = []
        whole = yield from self._value(written.append)
        pieces.arguments(_as_object("".join(written)))
        return whole

    def _late_arguments_key(self) -> Reading[str | None]:
        """Reads up to arguments that lack their key, or follow a brace that came too early."""
        scan = self._scan
        if (yield from scan.peek()) == "{":
            return _ARGUMENT_KEYS[0]
        start = scan.position
        closed = yield from scan.accept(markers("}"))
        if closed and (key := (yield from self._key())) in _ARGUMENT_KEYS:
            return key
        scan.seek(start)
        return None

    def _key(self) -> Reading[str | None]:
        """Reads up to the next value of an object, if there is one."""
        scan = self._scan
        yield from scan.skip_all(markers(","))
        yield from scan.run(SPACE)
        if (yield from scan.peek()) in QUOTES:
            written: list[str] = []
            yield from self._value(written.append)
            key = _string("".join(written))
        else:
            start = scan.position
            key = yield from scan.run(_BARE_KEY)
            if key not in _CALL_KEYS:
                scan.seek(start)
                return None
        yield from scan.run(SPACE)
        if not (yield from scan.accept(markers(":"))) and (yield from scan.peek()) != "{":
            return None
        yield from scan.run(SPACE)
        return key if (yield from scan.peek()) else None

    def _value(self, sink: Sink) -> Reading[bool]:
        return JsonMender(self._scan, sink, self._form.openers, self._form.closers).read()


def _string(written: str) -> str:
    """The JSON string's value, or nothing for any other value."""
    try:
        return str(parse_json(written)) if written.startswith('"') else ""
    except ValueError:
        return ""


def _as_object(written: str) -> str:
    """Some models put the object of arguments in a string, or write null for none."""
    inner = _string(written).lstrip()
    if inner.startswith("{"):
        return mended(inner)
    return written if written.startswith("{") else "{}"
