"""The grammar of a `structural_tag`: vLLM's `format`, or its older `structures` and `triggers`.

A format is first laid out as a graph whose edges are fixed strings, free text and whole
subgrammars. llguidance's lexer never backtracks, so free text has to be one lexeme with the string
that ends it, and the graph shows which strings those are. Each state then becomes a rule.
"""

from collections.abc import Iterator
from typing import Annotated, Any, Literal, NamedTuple

import msgspec

from stoker.contract.errors import short_repr
from stoker.text.formats import TOOL_FORMATS
from stoker.text.grammar import lark
from stoker.text.grammar.arguments import tagged_arguments
from stoker.text.schemas import Schema, Tool, checked

MAX_STATES = 2**14  # a `repeat` has a copy of its content for each time that it may occur

_Count = Annotated[int, msgspec.Meta(ge=0)]
_XML_STYLES = {"qwen_xml": TOOL_FORMATS["qwen3_coder"], "glm_xml": TOOL_FORMATS["glm47"]}


class _Format(msgspec.Struct, tag_field="type"):
    pass


class _ConstString(_Format, tag="const_string"):
    value: str


class _JsonSchema(_Format, tag="json_schema"):
    json_schema: Schema | bool
    style: Literal["json", "qwen_xml", "glm_xml"] = "json"
    max_whitespace_cnt: _Count | None = None
    excludes: Annotated[list[str], msgspec.Meta(max_length=0)] = []


class _QwenXmlParameter(_Format, tag="qwen_xml_parameter"):
    json_schema: Schema | bool


class _AnyText(_Format, tag="any_text"):
    excludes: list[str] = []
    max_chars: _Count | None = None
    max_tokens: None = None  # a grammar over text cannot count tokens


class _Regex(_Format, tag="regex"):
    pattern: str


class _Grammar(_Format, tag="grammar"):
    grammar: str


class _Sequence(_Format, tag="sequence"):
    elements: "list[_AnyFormat]"


class _Or(_Format, tag="or"):
    elements: "Annotated[list[_AnyFormat], msgspec.Meta(min_length=1)]"


class _Tag(_Format, tag="tag"):
    begin: str
    content: "_AnyFormat"
    end: str | Annotated[list[str], msgspec.Meta(min_length=1)]


class _Tags(_Format, kw_only=True):
    tags: Annotated[list[_Tag], msgspec.Meta(min_length=1)]
    at_least_one: bool = False
    stop_after_first: bool = False


class _TriggeredTags(_Tags, tag="triggered_tags"):
    triggers: list[str]
    excludes: list[str] = []


class _TagsWithSeparator(_Tags, tag="tags_with_separator"):
    separator: str


class _Dispatch(_Format, tag="dispatch"):
    rules: "list[tuple[str, _AnyFormat]]"
    loop: bool = True
    excludes: list[str] = []


class _Optional(_Format, tag="optional"):
    content: "_AnyFormat"


class _Star(_Format, tag="star"):
    content: "_AnyFormat"


class _Plus(_Format, tag="plus"):
    content: "_AnyFormat"


class _Repeat(_Format, tag="repeat"):
    content: "_AnyFormat"
    min: _Count
    max: Annotated[int, msgspec.Meta(ge=-1)]  # -1 for no limit


_Leaf = _ConstString | _JsonSchema | _QwenXmlParameter | _AnyText | _Regex | _Grammar
_Repetition = _Optional | _Star | _Plus | _Repeat
_AnyFormat = (
    _Leaf | _Repetition | _Sequence | _Or | _Tag | _TriggeredTags | _TagsWithSeparator | _Dispatch
)


class _Structure(msgspec.Struct):
    begin: str
    schema: Schema | bool
    end: str


class _StructuralTag(msgspec.Struct):
    format: _AnyFormat | None = None
    structures: list[_Structure] | None = None
    triggers: list[str] | None = None


class _Edge(NamedTuple):
    kind: Literal["string", "text", "subgrammar"]
    label: str  # the string itself, which may be empty, or else Lark
    target: int


_START, _END = 0, 1


def structural_grammar(stated: Any, layout: Schema) -> str:
    graph = _Graph(layout)
    graph.add(_format_of(stated), _START, _END)
    return graph.grammar()


def _format_of(stated: Any) -> _AnyFormat:
    usage = "structural_tag takes a format, or structures and triggers"
    try:
        tag = msgspec.convert(stated, _StructuralTag)
    except msgspec.ValidationError as error:
        raise ValueError(f"{usage}: {error}") from None
    if tag.format:
        return tag.format
    if tag.structures is None or tag.triggers is None:
        raise ValueError(usage)
    if not tag.structures:
        raise ValueError("structural_tag has no structures")
    tags = [
        _Tag(each.begin, _JsonSchema(checked(each.schema, f"structures[{n}].schema")), each.end)
        for n, each in enumerate(tag.structures)
    ]
    return _TriggeredTags(tag.triggers, tags=tags)


class _Graph:
    def __init__(self, layout: Schema) -> None:
        self._layout = layout
        self._edges: list[list[_Edge]] = [[], []]  # those that leave each state
        self._length = 0  # of what has been written so far, in characters

    def add(self, form: _AnyFormat, start: int, end: int) -> None:
        """Adds paths for a format between two states. No path enters `start` or leaves `end`."""
        match form:
            case _ConstString():
                self._string(form.value, start, end)
            case _AnyText():
                self._text(form.excludes, start, end, form.max_chars)
            case _Sequence():
                for element in form.elements:
                    start = self._after(element, start)
                self._string("", start, end)
            case _Or():
                for element in form.elements:
                    self.add(element, start, end)
            case _Tag():
                self._tag(form, form.begin, start, end)
            case _TriggeredTags():
                self._triggered_tags(form, start, end)
            case _TagsWithSeparator():
                self._separated_tags(form, start, end)
            case _Dispatch():
                free, ready = self._free_text(form.excludes, start, end)
                for pattern, content in form.rules:
                    self.add(
                        content, self._after_string(pattern, ready), free if form.loop else end
                    )
            case _Optional():
                self._repeat(form.content, 0, 1, start, end)
            case _Star():
                self._repeat(form.content, 0, -1, start, end)
            case _Plus():
                self._repeat(form.content, 1, -1, start, end)
            case _Repeat():
                self._repeat(form.content, form.min, form.max, start, end)
            case _:
                self._connect(start, _Edge("subgrammar", self._subgrammar(form), end))

    def grammar(self) -> str:
        lexemes: dict[str, int] = {}  # each free text with a string that ends it, and its number
        texts: dict[str, int] = {}
        rules = [f"start: s{_START}"]
        for state, edges in enumerate(self._edges):
            ways = ['""'] if state == _END else []
            for kind, label, target in edges:
                if kind != "text":
                    ways.append(f"{lark.literal(label) if kind == 'string' else label} s{target}")
                    continue
                text = f"TEXT{texts.setdefault(label, len(texts))}"
                for string, after in self._strings_from(target):
                    if not string:
                        ways.append(f"{text}?")
                        continue
                    lexeme = f"{text} {lark.literal(string)}"
                    self._count(lexeme)
                    ways.append(f"lead{lexemes.setdefault(lexeme, len(lexemes))} s{after}")
            rules.append(f"s{state}: {' | '.join(dict.fromkeys(ways))}")
        rules += [f"lead{number}[lazy]: {lexeme}" for lexeme, number in lexemes.items()]
        rules += [f"TEXT{number}: {terminal}" for terminal, number in texts.items()]
        return "\n".join(rules)

    def _strings_from(self, state: int) -> Iterator[tuple[str, int]]:
        """Each string that can come next, with the state after it. The reply's end is empty."""
        waiting, seen = [state], {state}
        while waiting:
            if (state := waiting.pop()) == _END:
                yield "", _END
            for kind, label, target in self._edges[state]:
                self._count(" ")  # so that the length limit bounds this search too
                if kind == "subgrammar":
                    raise ValueError(
                        "free text has to be followed by a fixed string or by the end of the reply"
                    )
                if kind == "string" and label:
                    yield label, target
                elif target not in seen:
                    seen.add(target)
                    waiting.append(target)

    def _subgrammar(self, form: _JsonSchema | _QwenXmlParameter | _Regex | _Grammar) -> str:
        if isinstance(form, _Regex):
            return lark.regex(form.pattern)
        if isinstance(form, _Grammar):
            return lark.nested(lark.from_lark_or_gbnf(form.grammar))
        if isinstance(form, _QwenXmlParameter):
            form = _JsonSchema(form.json_schema, "qwen_xml")
        schema = form.json_schema
        if form.style != "json":
            tool = Tool(
                "json_schema", schema if isinstance(schema, dict) else {}, schema is not True
            )
            return tagged_arguments(_XML_STYLES[form.style], tool)
        layout = self._layout
        if (most := form.max_whitespace_cnt) is not None:
            spaced = {"whitespace_pattern": rf"[ \t\r\n]{{1,{most}}}"}
            layout = spaced if most else {"whitespace_flexible": False}
        return lark.json_value(checked(schema, "json_schema"), layout)

    def _tag(self, tag: _Tag, begin: str, start: int, end: int) -> None:
        """`begin` is what is left of the tag's beginning."""
        filled = self._after(tag.content, self._after_string(begin, start))
        for closing in [tag.end] if isinstance(tag.end, str) else tag.end:
            self._string(closing, filled, end)

    def _triggered_tags(self, form: _TriggeredTags, start: int, end: int) -> None:
        triggered: dict[str, int] = {}  # the state after each trigger
        done = end if form.stop_after_first else self._state()
        for tag in form.tags:
            trigger = next(
                (each for each in form.triggers if each and tag.begin.startswith(each)), ""
            )
            if not trigger:
                raise ValueError(f"no trigger begins {short_repr(tag.begin)}")
            if trigger not in triggered:
                triggered[trigger] = self._state()
            self._tag(tag, tag.begin.removeprefix(trigger), triggered[trigger], done)
        entries = [start] if form.at_least_one else []
        if not form.at_least_one:
            entries.append(self._free_text(form.excludes, start, end)[1])
        if not form.stop_after_first:
            entries.append(self._free_text(form.excludes, done, end)[1])
        for entry in entries:
            for trigger, state in triggered.items():
                self._string(trigger, entry, state)

    def _separated_tags(self, form: _TagsWithSeparator, start: int, end: int) -> None:
        before, after = self._after_string("", start), self._state()
        for tag in form.tags:
            self.add(tag, before, after)
        self._string("", after, end)
        if not form.stop_after_first:
            self._string(form.separator, after, before)
        if not form.at_least_one:
            self._string("", start, end)

    def _repeat(self, content: _AnyFormat, least: int, most: int, start: int, end: int) -> None:
        if 0 <= most < least:
            raise ValueError("a repeat's max is less than its min")
        for _ in range(least):
            start = self._after(content, start)
        if most < 0:
            start = self._after_string("", start)
            self._string("", self._after(content, start), start)
        for _ in range(most - least):
            self._string("", start, end)
            start = self._after(content, start)
        self._string("", start, end)

    def _free_text(self, excludes: list[str], start: int, end: int) -> tuple[int, int]:
        """Adds text that may run up to `end`. Returns the states before and after it."""
        before, after = self._after_string("", start), self._state()
        self._text(excludes, before, after)
        self._string("", after, end)
        return before, after

    def _text(self, excludes: list[str], start: int, end: int, most: int | None = None) -> None:
        terminal = lark.ANY_TEXT if most is None else f"/(?s:.{{0,{most}}})/"
        if excludes := [each for each in excludes if each]:
            terminal += f" & {lark.without(*excludes)}"
        self._connect(start, _Edge("text", terminal, end))

    def _after(self, form: _AnyFormat, start: int) -> int:
        self.add(form, start, end := self._state())
        return end

    def _after_string(self, string: str, start: int) -> int:
        self._string(string, start, end := self._state())
        return end

    def _string(self, string: str, start: int, end: int) -> None:
        self._connect(start, _Edge("string", string, end))

    def _connect(self, start: int, edge: _Edge) -> None:
        self._count(edge.label + " ")
        self._edges[start].append(edge)

    def _state(self) -> int:
        if len(self._edges) == MAX_STATES:
            raise ValueError("structural_tag has too many parts, counting each repetition")
        self._edges.append([])
        return len(self._edges) - 1

    def _count(self, written: str) -> None:
        self._length += len(written)
        lark.check_length(self._length)
