"""Writes whole grammars for structured output and for tool calls.

The grammars describe text and not tokens, so a marker may be one token or several. Every function
here raises `ValueError` for a mistake in the request.
"""

import re
from collections.abc import Collection
from typing import Any

from stoker.contract.params import StructuredOutputs
from stoker.text.format_types import Channels, ToolFormat
from stoker.text.grammar import lark
from stoker.text.grammar.arguments import json_arguments, tagged_arguments
from stoker.text.grammar.lark import ANY_TEXT, LOOSE_JSON, TIGHT_JSON, literal
from stoker.text.grammar.normalise import normalise_schema
from stoker.text.grammar.notation_arguments import notation_arguments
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
    tool_format: ToolFormat,
    tools: Collection[Tool],
    *,
    parallel: bool,
    after_text: bool = False,
    begins_in_text: bool = False,
) -> str:
    """Returns the grammar of one call, or with `parallel` of one or more.

    With `after_text`, free text may come before the calls, or be the whole answer. For a format
    with channels, `begins_in_text` says that the prompt ends inside a message, and not in a header.
    """
    rules = _call_rules(tool_format, tools, parallel=parallel)
    if tool_format.channels:
        messages = _message_rules(
            tool_format.channels, after_text=after_text, begins_in_text=begins_in_text
        )
        return "\n".join([*messages, *rules])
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


def answer_message(channels: Channels, answer: str) -> str:
    """Returns the grammar of a message for the user, whose body matches the grammar `answer`."""
    return f"start: {literal(channels.header(channels.answers[0]))} {lark.nested(answer)}"


def after_message_start(channels: Channels, grammar: str) -> str:
    """Allows the start of a message before a grammar that begins inside that message's header.

    The prompt has the start of the first message. After reasoning, the model writes the next one.
    """
    return f"start: {literal(channels.start + channels.role)}? {lark.nested(grammar)}"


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


def _message_rules(channels: Channels, *, after_text: bool, begins_in_text: bool) -> list[str]:
    """Returns the rules from `start` down to `calls`, for a reply that is a series of messages."""
    end = literal(channels.end)
    next_start = literal(channels.start + channels.role)
    if not after_text:
        return [f"start: {end} {next_start} calls" if begins_in_text else "start: calls"]
    headers = " | ".join(literal(channels.header(name)) for name in channels.answers)
    return [
        f"start: {'body' if begins_in_text else 'message'}",
        f"message: ({headers}) body | calls",
        f"body: TEXT? | ENDED_TEXT {next_start} message",
        f"TEXT: {ANY_TEXT} & {lark.text_without(channels.end, *channels.header_tags)}",
        f"ENDED_TEXT: TEXT {end}",
    ]


def _call_rules(tool_format: ToolFormat, tools: Collection[Tool], *, parallel: bool) -> list[str]:
    """Returns the rule `calls`, which begins at the first call's name, and the rules under it.

    With channels it begins at the header. That has to be one terminal with the name, because the
    header of another message may begin alike, and llguidance's lexer never goes back.
    """
    before_name, after_name, after_arguments = tool_format.call_parts
    header_start = before_name if tool_format.channels else ""
    before_index, has_index, after_index = after_name.partition("{index}")
    call_index = f"/[0-9]{{1,6}}/ {literal(after_index)}" if has_index else ""
    rules = []
    length = 0
    for index, tool in enumerate(tools):
        if tool_format.has_tagged_arguments:
            arguments = tagged_arguments(tool_format, tool)
        elif tool_format.notation:
            arguments = notation_arguments(tool_format.notation, tool)
        else:
            arguments = json_arguments(tool)
        name = literal(header_start + tool.name + before_index.replace("{name}", tool.name))
        rules.append(f"tool{index}: {name} {call_index} {arguments} {literal(after_arguments)}")
        length += len(arguments)
        lark.check_length(length)
    rules.append("call: " + " | ".join(f"tool{index}" for index in range(len(tools))))
    between_calls = tool_format.separator + before_name.removeprefix(header_start)
    more_calls = f"({literal(between_calls)} call)*" if parallel else ""
    rules.append(f"calls: call {more_calls} {literal(tool_format.suffix)}")
    return rules


def _parse_if_string(value: Any) -> Any:
    try:
        return parse_json(value) if isinstance(value, str) else value
    except ValueError as error:
        raise ValueError(f"the schema is a string that is not JSON: {error}") from None
