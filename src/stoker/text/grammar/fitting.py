"""Finds the keyword of a tool's schema for which llguidance refuses the grammar of calls.

llguidance's errors name neither the tool nor the property, and only llguidance knows all that it
refuses. So the keyword is found by bisection, compiling the schema with some of its keywords. It is
dropped unless the tool is strict, and then the error names it.
"""

import time
from bisect import bisect_left
from collections.abc import Callable, Container, Iterator
from typing import Any

from stoker.contract.errors import short_repr
from stoker.text.formats import ToolFormat
from stoker.text.grammar.arguments import flattened
from stoker.text.grammar.grammars import calls_grammar
from stoker.text.schemas import ANNOTATIONS, HOLDS_NAMED, Tool

SEARCH_SECONDS = 10  # no trial begins after this

Path = tuple[str | int, ...]  # the keys and indexes that lead to a keyword
# These only hold subschemas, and are never dropped. The first two come before what refers to them.
_HOLDERS = ("$defs", "definitions", "properties", "prefixItems", "items", "additionalProperties")
_HOLDERS_OF_BRANCHES = ("anyOf", "allOf", "oneOf")
# Whether these can be enforced depends on the keywords beside them, so they are tried last.
_LAST = ("uniqueItems", "minProperties", "maxProperties", "oneOf")


def fitted(
    form: ToolFormat,
    tools: list[Tool],
    grammar_of: Callable[[list[Tool]], str],
    vet: Callable[[str], object],
) -> tuple[list[Tool], str]:
    """The tools, with schemas for which `grammar_of` compiles, and that grammar. Or `ValueError`.

    `vet` raises `ValueError` for a grammar that does not compile.
    """
    if form.argument:
        tools = [flattened(tool) if tool.forced and not tool.strict else tool for tool in tools]
    search = _Search(form, vet)
    while True:
        grammar = grammar_of(tools)  # a malformed schema is refused here, by its path
        try:
            vet(grammar)
        except ValueError as error:
            tools = search.without_first_fault(tools, str(error))
        else:
            return tools, grammar


class _Search:
    def __init__(self, form: ToolFormat, vet: Callable[[str], object]) -> None:
        self._form = form
        self._vet = vet
        self._deadline = time.monotonic() + SEARCH_SECONDS
        self._fault = ""  # of the last trial that failed

    def without_first_fault(self, tools: list[Tool], fault: str) -> list[Tool]:
        self._fault = fault
        index = bisect_left(range(len(tools) - 1), True, key=lambda n: self._fails(tools[: n + 1]))
        tool = tools[index]
        if not self._fails([tool]):  # the tools are too large together
            raise ValueError(fault)
        paths = list(_keywords(tool.parameters, ()))

        def fails_with(count: int) -> bool:
            return self._fails([_without(tool, set(paths[count:]))])

        count = bisect_left(range(len(paths)), True, key=fails_with)
        if not count:
            raise ValueError(f"the parameters of {short_repr(tool.name)}: {self._fault}")
        *place, keyword = path = paths[count - 1]
        if tool.strict:
            where = ".".join(map(str, [tool.name, *place]))
            raise ValueError(f"{short_repr(keyword)} of {short_repr(where, 120)}: {self._fault}")
        return [*tools[:index], _without(tool, {path}), *tools[index + 1 :]]

    def _fails(self, tools: list[Tool]) -> bool:
        if time.monotonic() > self._deadline:
            raise ValueError(self._fault)
        try:
            self._vet(calls_grammar(self._form, tools, parallel=False))
        except ValueError as error:
            self._fault = str(error).removeprefix("failed to compile JSON schema: ")
            return True
        return False


def _keywords(schema: Any, path: Path) -> Iterator[Path]:
    """The keywords that restrict values. Those of a subschema come before those around it."""
    if isinstance(schema, list):
        for index, each in enumerate(schema):
            yield from _keywords(each, (*path, index))
    if not isinstance(schema, dict):
        return
    for holder in (*_HOLDERS, *_HOLDERS_OF_BRANCHES):
        if holder in HOLDS_NAMED and isinstance(named := schema.get(holder), dict):
            for name, each in named.items():
                yield from _keywords(each, (*path, holder, name))
        else:
            yield from _keywords(schema.get(holder), (*path, holder))
    own = [key for key in schema if key not in (*_HOLDERS, "anyOf", "allOf", *ANNOTATIONS)]
    for keyword in sorted(own, key=lambda key: (key != "type", key in _LAST)):
        yield (*path, keyword)


def _without(tool: Tool, dropped: set[Path]) -> Tool:
    return tool._replace(parameters=_copy_without(tool.parameters, (), dropped))


def _copy_without(value: Any, path: Path, dropped: Container[Path]) -> Any:
    if isinstance(value, list):
        return [_copy_without(each, (*path, index), dropped) for index, each in enumerate(value)]
    if not isinstance(value, dict):
        return value
    copy = {}
    for key, each in value.items():
        if (*path, key) not in dropped:
            copy[key] = _copy_without(each, (*path, key), dropped)
        elif key == "oneOf" and "anyOf" not in value:  # its branches can still be enforced
            copy["anyOf"] = _copy_without(each, (*path, key), dropped)
    if (*path, "patternProperties") in dropped:  # the properties that it matched stay allowed
        copy["additionalProperties"] = True
    return copy
