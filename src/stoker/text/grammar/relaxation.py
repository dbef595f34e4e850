"""Drops the keywords of tools' schemas for which llguidance refuses the grammar of calls.

llguidance's errors name neither the tool nor the property, and only llguidance knows all that it
refuses. So the keyword is found by bisection, which compiles the schema with some of its keywords.
The keyword is dropped, unless the tool is strict, in which case the error names it.
"""

import time
from bisect import bisect_left
from collections.abc import Callable, Container, Iterator
from typing import Any

from stoker.contract.errors import short_repr
from stoker.text.format_types import ToolFormat
from stoker.text.grammar.arguments import flatten_parameters
from stoker.text.grammar.grammars import calls_grammar
from stoker.text.schemas import ANNOTATIONS, SCHEMA_MAP_KEYWORDS
from stoker.text.tools import Tool

SEARCH_SECONDS = 10  # no trial compilation begins after this

KeywordPath = tuple[str | int, ...]  # the keys and indexes that lead to a keyword in a schema

# These keywords only hold subschemas, and are never dropped. Their subschemas are searched in this
# order, which puts definitions before the schemas that refer to them.
_CONTAINERS = (
    "$defs",
    "definitions",
    "properties",
    "prefixItems",
    "items",
    "additionalProperties",
    "anyOf",
    "allOf",
)
# Whether these can be enforced depends on the keywords beside them, so they are tried last.
_TRIED_LAST = ("uniqueItems", "minProperties", "maxProperties", "oneOf")


def relax_tools(
    tool_format: ToolFormat,
    tools: list[Tool],
    make_grammar: Callable[[list[Tool]], str],
    check_grammar: Callable[[str], object],
) -> tuple[list[Tool], str]:
    """Returns the tools with schemas whose grammar compiles, and that grammar.

    `check_grammar` must raise `ValueError` for a grammar that does not compile. This function
    raises it if dropping keywords is not allowed or does not help.
    """
    if tool_format.has_tagged_arguments or tool_format.notation:
        tools = [
            flatten_parameters(tool) if tool.forced and not tool.strict else tool for tool in tools
        ]
    search = _Bisection(tool_format, check_grammar)
    while True:
        grammar = make_grammar(tools)  # this refuses a malformed schema, and names the place
        try:
            check_grammar(grammar)
        except ValueError as error:
            tools = search.drop_first_refused_keyword(tools, str(error))
        else:
            return tools, grammar


class _Bisection:
    def __init__(self, tool_format: ToolFormat, check_grammar: Callable[[str], object]) -> None:
        self._tool_format = tool_format
        self._check_grammar = check_grammar
        self._deadline = time.monotonic() + SEARCH_SECONDS
        self._last_error = ""  # from the latest trial that failed

    def drop_first_refused_keyword(self, tools: list[Tool], error: str) -> list[Tool]:
        """Returns the tools less one keyword. `error` is why their grammar was refused."""
        self._last_error = error

        def fails_up_to(index: int) -> bool:
            return self._fails(tools[: index + 1])

        index = bisect_left(range(len(tools) - 1), True, key=fails_up_to)
        tool = tools[index]
        if not self._fails([tool]):  # the tools are only too large together
            raise ValueError(error)
        paths = list(_keyword_paths(tool.parameters, ()))

        def fails_with(num_keywords: int) -> bool:
            return self._fails([_without_keywords(tool, set(paths[num_keywords:]))])

        num_keywords = bisect_left(range(len(paths)), True, key=fails_with)
        if num_keywords == 0:
            raise ValueError(f"the parameters of {short_repr(tool.name)}: {self._last_error}")
        refused = paths[num_keywords - 1]
        if tool.strict:
            *parents, keyword = refused
            place = ".".join(map(str, [tool.name, *parents]))
            raise ValueError(
                f"{short_repr(keyword)} of {short_repr(place, 120)}: {self._last_error}"
            )
        relaxed = list(tools)
        relaxed[index] = _without_keywords(tool, {refused})
        return relaxed

    def _fails(self, tools: list[Tool]) -> bool:
        if time.monotonic() > self._deadline:
            raise ValueError(self._last_error)
        try:
            self._check_grammar(calls_grammar(self._tool_format, tools, parallel=False))
        except ValueError as error:
            self._last_error = str(error).removeprefix("failed to compile JSON schema: ")
            return True
        return False


def _keyword_paths(schema: Any, path: KeywordPath) -> Iterator[KeywordPath]:
    """Yields each keyword that restricts values, with those of subschemas before their parent's.

    Unlike `map_subschemas`, this treats keywords such as `not` as a whole, to be dropped at once.
    """
    if isinstance(schema, list):
        for index, item in enumerate(schema):
            yield from _keyword_paths(item, (*path, index))
    if not isinstance(schema, dict):
        return
    for container in (*_CONTAINERS, "oneOf"):
        content = schema.get(container)
        if container in SCHEMA_MAP_KEYWORDS and isinstance(content, dict):
            for name, subschema in content.items():
                yield from _keyword_paths(subschema, (*path, container, name))
        else:
            yield from _keyword_paths(content, (*path, container))
    keywords = [key for key in schema if key not in _CONTAINERS and key not in ANNOTATIONS]
    for keyword in sorted(keywords, key=lambda key: (key != "type", key in _TRIED_LAST)):
        yield (*path, keyword)


def _without_keywords(tool: Tool, dropped: set[KeywordPath]) -> Tool:
    return tool._replace(parameters=_copy_without(tool.parameters, (), dropped))


def _copy_without(value: Any, path: KeywordPath, dropped: Container[KeywordPath]) -> Any:
    if isinstance(value, list):
        return [_copy_without(item, (*path, index), dropped) for index, item in enumerate(value)]
    if not isinstance(value, dict):
        return value
    copy = {}
    for key, item in value.items():
        if (*path, key) not in dropped:
            copy[key] = _copy_without(item, (*path, key), dropped)
        elif key == "oneOf" and "anyOf" not in value:  # its branches can still be enforced
            copy["anyOf"] = _copy_without(item, (*path, key), dropped)
    if (*path, "patternProperties") in dropped:  # the properties that it matched stay allowed
        copy["additionalProperties"] = True
    return copy
