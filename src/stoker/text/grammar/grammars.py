"""Writes whole grammars for structured output and for tool calls.

The grammars describe text and not tokens, so a marker may be one token or several. Every function
here raises `ValueError` for a mistake in the request.
"""

import re
from collections.abc import Collection
from typing import Any

from stoker.contract.params import StructuredOutputs
from stoker.text.formats import ToolFormat
from stoker.text.grammar import lark
from stoker.text.grammar.arguments import json_arguments, tagged_arguments
from stoker.text.grammar.lark import ANY_TEXT, LOOSE_JSON, TIGHT_JSON, literal
from stoker.text.grammar.normalise import normalise_schema
from stoker.text.grammar.structural_tags import structural_grammar
from stoker.text.json_text import parse_json
from stoker.text.schemas import Schema
from stoker.text.tools import Tool


def answer_grammar(outputs: StructuredOutputs) -> str:
    """Returns the grammar of the answer that a request's `structured_outputs` asks for."""
    layout: Schema = TIGHT_JSON if outputs.disable_any_whitespace else LOOSE_JSON
    if outputs.whitespace_pattern is not None:
        layout = lark.json_layout(outputs.whitespace_pattern)
    if outputs.json_object:
        return f"start: {lark.json_value({'type': 'object'}, layout)}"
    if outputs.json is not None:
        schema = normalise_schema(_parse_if_string(outputs.json), "schema")
        return f"start: {lark.json_value(schema, layout)}"
    if outputs.regex is not None:
        return f"start: {lark.regex(outputs.regex)}"
    if outputs.choice is not None:
        if not outputs.choice:
            raise ValueError("choice is an empty list")
        return "start: CHOICE\nCHOICE: " + " | ".join(map(literal, outputs.choice))
    if outputs.grammar is not None:
        return lark.from_lark_or_gbnf(outputs.grammar)
    return structural_grammar(_parse_if_string(outputs.structural_tag), layout)


def calls_grammar(
    tool_format: ToolFormat, tools: Collection[Tool], *, parallel: bool, after_text: bool = False
) -> str:
    """Returns the grammar of one call, or with `parallel` of one or more.

    With `after_text`, free text may come before the calls, or be the whole answer.
    """
    rules = _call_rules(tool_format, tools, parallel=parallel)
    before_first_name = tool_format.prefix + tool_format.call_parts[0]
    if not after_text:
        return "\n".join([f"start: {literal(before_first_name)} calls", *rules])

    text = ANY_TEXT
    starts = ["TEXT?"]
    after_usual_opener = before_first_name.removeprefix(tool_format.openers[0])
    for index, opener in enumerate(tool_format.openers):
        _, found, after_opener = before_first_name.partition(opener)
        if not found:
            after_opener = after_usual_opener
        starts.append(f"lead{index} {literal(after_opener)} calls")
        # A lazy rule ends at the first opener in the text.
        rules.append(f"lead{index}[lazy]: TEXT {literal(opener)}")
    if tool_format.bare_start:
        # An answer that begins with this character is held to be calls, so text may not.
        text = rf"/\s*([^\s{re.escape(tool_format.bare_start)}](?s:.*))?/"
        starts.append(f"{literal(after_usual_opener)} calls")
    return "\n".join([f"start: {' | '.join(starts)}", f"TEXT: {text}", *rules])


def either(*grammars: str) -> str:
    """Returns a grammar that accepts what any one of these accepts."""
    return "start: " + " | ".join(map(lark.nested, grammars))


def final_grammar(answer: str, *, after_reasoning: bool) -> str:
    """Wraps an answer's grammar into the one that the worker compiles.

    With `after_reasoning`, it allows the line breaks that follow the end of reasoning. llguidance's
    forcing of tokens is turned off, since that would need the tokenizer in the worker.
    """
    line_breaks = r"/\n{1,2}/? " if after_reasoning else ""
    return f'%llguidance {{"no_forcing": true}}\nstart: {line_breaks}{lark.nested(answer)}'


def _call_rules(tool_format: ToolFormat, tools: Collection[Tool], *, parallel: bool) -> list[str]:
    """Returns the rule `calls`, which begins at the first call's name, and the rules under it."""
    before_name, after_name, after_arguments = tool_format.call_parts
    rules = []
    length = 0
    for index, tool in enumerate(tools):
        if tool_format.has_tagged_arguments:
            arguments = tagged_arguments(tool_format, tool)
        else:
            arguments = json_arguments(tool)
        name = literal(tool.name + after_name)
        rules.append(f"tool{index}: {name} {arguments} {literal(after_arguments)}")
        length += len(arguments)
        lark.check_length(length)
    rules.append("call: " + " | ".join(f"tool{index}" for index in range(len(tools))))
    more_calls = f"({literal(tool_format.separator + before_name)} call)*" if parallel else ""
    rules.append(f"calls: call {more_calls} {literal(tool_format.suffix)}")
    return rules


def _parse_if_string(value: Any) -> Any:
    try:
        return parse_json(value) if isinstance(value, str) else value
    except ValueError as error:
        raise ValueError(f"the schema is a string that is not JSON: {error}") from None
