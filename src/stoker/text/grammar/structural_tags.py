"""Writes the grammar of a `structural_tag`.

The tree of nodes is first laid out as a graph of states, whose edges are fixed strings, free text
and whole subgrammars. llguidance's lexer never backtracks, so free text has to be one lexeme with
the string that ends it, and the graph shows which strings those are. Each state then becomes a
rule.
"""

from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

from stoker.contract.errors import short_repr
from stoker.text.formats import TOOL_FORMATS
from stoker.text.grammar import lark
from stoker.text.grammar import structural_nodes as nodes
from stoker.text.grammar.arguments import tagged_arguments
from stoker.text.grammar.normalise import normalise_schema
from stoker.text.grammar.structural_nodes import UNLIMITED, Node
from stoker.text.schemas import Schema
from stoker.text.tools import Tool

MAX_STATES = 2**14  # a `repeat` has a copy of its content for each time that it may occur

_FORMAT_OF_STYLE = {"qwen_xml": TOOL_FORMATS["qwen3_coder"], "glm_xml": TOOL_FORMATS["glm47"]}
# These are the states at the start and at the end of the reply.
_START = 0
_END = 1


class _Edge(NamedTuple):
    kind: Literal["string", "text", "subgrammar"]
    label: str  # the string itself, which may be empty, or Lark for the other kinds
    target: int


def structural_grammar(structural_tag: Any, layout: Schema) -> str:
    """Returns the grammar, or raises `ValueError`. `layout` is for the JSON inside it."""
    graph = _Graph(layout)
    graph.add(nodes.parse_structural_tag(structural_tag), _START, _END)
    return graph.to_grammar()


class _Graph:
    """States are integers. Each `_add_...` method adds paths from state `start` to state `end`."""

    def __init__(self, layout: Schema) -> None:
        self._layout = layout
        self._edges: list[list[_Edge]] = [[], []]  # the edges that leave each state
        self._length = 0  # an estimate of the grammar's length so far, in characters

    def add(self, node: Node, start: int, end: int) -> None:
        """Adds the paths of a node between two states. No path enters `start` or leaves `end`."""
        match node:
            case nodes.ConstString():
                self._add_string(node.value, start, end)
            case nodes.AnyText():
                self._add_text(node.excludes, start, end, max_chars=node.max_chars)
            case nodes.Sequence():
                for element in node.elements:
                    start = self._state_after(element, start)
                self._add_string("", start, end)
            case nodes.Or():
                for element in node.elements:
                    self.add(element, start, end)
            case nodes.Tag():
                self._add_tag(node, start, end, begin=node.begin)
            case nodes.TriggeredTags():
                self._add_triggered_tags(node, start, end)
            case nodes.TagsWithSeparator():
                self._add_separated_tags(node, start, end)
            case nodes.Dispatch():
                self._add_dispatch(node, start, end)
            case nodes.Optional():
                self._add_repeat(node.content, start, end, minimum=0, maximum=1)
            case nodes.Star():
                self._add_repeat(node.content, start, end, minimum=0, maximum=UNLIMITED)
            case nodes.Plus():
                self._add_repeat(node.content, start, end, minimum=1, maximum=UNLIMITED)
            case nodes.Repeat():
                self._add_repeat(node.content, start, end, minimum=node.min, maximum=node.max)
            case _:
                self._add_edge(start, _Edge("subgrammar", self._subgrammar(node), end))

    def to_grammar(self) -> str:
        """Writes a rule `sN` for each state N."""
        text_numbers: dict[str, int] = {}  # for each distinct free text
        lexeme_numbers: dict[str, int] = {}  # for each free text with a string that ends it
        rules = [f"start: s{_START}"]
        for state, edges in enumerate(self._edges):
            alternatives = ['""'] if state == _END else []
            for kind, label, target in edges:
                if kind != "text":
                    symbol = lark.literal(label) if kind == "string" else label
                    alternatives.append(f"{symbol} s{target}")
                    continue
                text = f"TEXT{text_numbers.setdefault(label, len(text_numbers))}"
                for string, next_state in self._next_strings(target):
                    if not string:
                        alternatives.append(f"{text}?")
                        continue
                    lexeme = f"{text} {lark.literal(string)}"
                    self._add_length(len(lexeme))
                    number = lexeme_numbers.setdefault(lexeme, len(lexeme_numbers))
                    alternatives.append(f"lead{number} s{next_state}")
            rules.append(f"s{state}: {' | '.join(dict.fromkeys(alternatives))}")
        rules += [f"lead{number}[lazy]: {lexeme}" for lexeme, number in lexeme_numbers.items()]
        rules += [f"TEXT{number}: {terminal}" for terminal, number in text_numbers.items()]
        return "\n".join(rules)

    def _next_strings(self, state: int) -> Iterator[tuple[str, int]]:
        """Yields each string that can come next, with the state after it.

        An empty string stands for the end of the reply.
        """
        pending = [state]
        seen = {state}
        while pending:
            state = pending.pop()
            if state == _END:
                yield "", _END
            for kind, label, target in self._edges[state]:
                self._add_length(1)  # so that the length limit bounds this search too
                if kind == "subgrammar":
                    raise ValueError(
                        "free text has to be followed by a fixed string or by the end of the reply"
                    )
                if kind == "string" and label:
                    yield label, target
                elif target not in seen:
                    seen.add(target)
                    pending.append(target)

    def _subgrammar(
        self, node: nodes.JsonSchema | nodes.QwenXmlParameter | nodes.Regex | nodes.Grammar
    ) -> str:
        if isinstance(node, nodes.Regex):
            return lark.regex(node.pattern)
        if isinstance(node, nodes.Grammar):
            return lark.nested(lark.from_lark_or_gbnf(node.grammar))
        if isinstance(node, nodes.QwenXmlParameter):
            node = nodes.JsonSchema(node.json_schema, style="qwen_xml")
        schema = node.json_schema
        if node.style != "json":
            parameters = schema if isinstance(schema, dict) else {}
            tool = Tool("json_schema", parameters, strict=schema is not True)
            return tagged_arguments(_FORMAT_OF_STYLE[node.style], tool)
        layout = self._layout
        if (limit := node.max_whitespace_cnt) is not None:
            layout = lark.json_layout(rf"[ \t\r\n]{{1,{limit}}}" if limit else "")
        return lark.json_value(normalise_schema(schema, "json_schema"), layout)

    def _add_tag(self, tag: nodes.Tag, start: int, end: int, *, begin: str) -> None:
        """Adds a tag. `begin` is the part of `tag.begin` that no trigger has matched already."""
        after_content = self._state_after(tag.content, self._state_after_string(begin, start))
        closings = [tag.end] if isinstance(tag.end, str) else tag.end
        for closing in closings:
            self._add_string(closing, after_content, end)

    def _add_triggered_tags(self, node: nodes.TriggeredTags, start: int, end: int) -> None:
        after_trigger: dict[str, int] = {}
        after_tag = end if node.stop_after_first else self._new_state()
        for tag in node.tags:
            trigger = _trigger_of(tag, node.triggers)
            if trigger not in after_trigger:
                after_trigger[trigger] = self._new_state()
            rest = tag.begin.removeprefix(trigger)
            self._add_tag(tag, after_trigger[trigger], after_tag, begin=rest)
        if node.at_least_one:
            before_trigger = [start]
        else:
            _, after_text = self._add_free_text(node.excludes, start, end)
            before_trigger = [after_text]
        if not node.stop_after_first:
            _, after_text = self._add_free_text(node.excludes, after_tag, end)
            before_trigger.append(after_text)
        for source in before_trigger:
            for trigger, target in after_trigger.items():
                self._add_string(trigger, source, target)

    def _add_separated_tags(self, node: nodes.TagsWithSeparator, start: int, end: int) -> None:
        before_tag = self._state_after_string("", start)
        after_tag = self._new_state()
        for tag in node.tags:
            self.add(tag, before_tag, after_tag)
        self._add_string("", after_tag, end)
        if not node.stop_after_first:
            self._add_string(node.separator, after_tag, before_tag)
        if not node.at_least_one:
            self._add_string("", start, end)

    def _add_dispatch(self, node: nodes.Dispatch, start: int, end: int) -> None:
        before_text, after_text = self._add_free_text(node.excludes, start, end)
        for trigger, content in node.rules:
            after_trigger = self._state_after_string(trigger, after_text)
            self.add(content, after_trigger, before_text if node.loop else end)

    def _add_repeat(
        self, content: Node, start: int, end: int, *, minimum: int, maximum: int
    ) -> None:
        if maximum != UNLIMITED and maximum < minimum:
            raise ValueError("a repeat's max is less than its min")
        state = start
        for _ in range(minimum):
            state = self._state_after(content, state)
        if maximum == UNLIMITED:
            state = self._state_after_string("", state)  # the loop must not enter `start`
            self._add_string("", self._state_after(content, state), state)
        else:
            for _ in range(maximum - minimum):
                self._add_string("", state, end)
                state = self._state_after(content, state)
        self._add_string("", state, end)

    def _add_free_text(self, excludes: list[str], start: int, end: int) -> tuple[int, int]:
        """Adds text that may run up to `end`. Returns new states just before and after it."""
        before = self._state_after_string("", start)
        after = self._new_state()
        self._add_text(excludes, before, after)
        self._add_string("", after, end)
        return before, after

    def _add_text(
        self, excludes: list[str], start: int, end: int, *, max_chars: int | None = None
    ) -> None:
        terminal = lark.ANY_TEXT if max_chars is None else f"/(?s:.{{0,{max_chars}}})/"
        if excludes := [text for text in excludes if text]:
            terminal += f" & {lark.text_without(*excludes)}"
        self._add_edge(start, _Edge("text", terminal, end))

    def _add_string(self, string: str, start: int, end: int) -> None:
        self._add_edge(start, _Edge("string", string, end))

    def _add_edge(self, start: int, edge: _Edge) -> None:
        self._add_length(len(edge.label) + 1)
        self._edges[start].append(edge)

    def _state_after(self, node: Node, start: int) -> int:
        """Adds a node's paths from `start` to a new state, and returns that state."""
        end = self._new_state()
        self.add(node, start, end)
        return end

    def _state_after_string(self, string: str, start: int) -> int:
        end = self._new_state()
        self._add_string(string, start, end)
        return end

    def _new_state(self) -> int:
        if len(self._edges) == MAX_STATES:
            raise ValueError("structural_tag has too many parts, counting each repetition")
        self._edges.append([])
        return len(self._edges) - 1

    def _add_length(self, num_characters: int) -> None:
        self._length += num_characters
        lark.check_length(self._length)


def _trigger_of(tag: nodes.Tag, triggers: list[str]) -> str:
    for trigger in triggers:
        if trigger and tag.begin.startswith(trigger):
            return trigger
    raise ValueError(f"no trigger begins {short_repr(tag.begin)}")
