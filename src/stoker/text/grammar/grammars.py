"""Grammars, in llguidance's dialect of Lark, for structured output and for tool calls.

They speak only of text, so a marker may be one token or several. A mistake is a `ValueError`.
"""

import re
from collections.abc import Collection
from typing import Any

from stoker.contract.params import StructuredOutputs
from stoker.text.formats import ToolFormat
from stoker.text.grammar import lark
from stoker.text.grammar.arguments import json_arguments, tagged_arguments
from stoker.text.grammar.lark import ANY_TEXT, LOOSE_JSON, TIGHT_JSON, literal
from stoker.text.grammar.structural_tags import structural_grammar
from stoker.text.schemas import Schema, Tool, checked, parse_json


def answer_grammar(wanted: StructuredOutputs) -> str:
    layout: Schema = TIGHT_JSON if wanted.disable_any_whitespace else LOOSE_JSON
    if wanted.whitespace_pattern is not None:
        spaced = {"whitespace_pattern": wanted.whitespace_pattern}
        layout = spaced if wanted.whitespace_pattern else {"whitespace_flexible": False}
    if wanted.json_object:
        return f"start: {lark.json_value({'type': 'object'}, layout)}"
    if wanted.json is not None:
        return f"start: {lark.json_value(checked(_decoded(wanted.json), 'schema'), layout)}"
    if wanted.regex is not None:
        return f"start: {lark.regex(wanted.regex)}"
    if wanted.choice is not None:
        if not wanted.choice:
            raise ValueError("choice is an empty list")
        return "start: CHOICE\nCHOICE: " + " | ".join(map(literal, wanted.choice))
    if wanted.grammar is None:
        return structural_grammar(_decoded(wanted.structural_tag), layout)
    return lark.from_lark_or_gbnf(wanted.grammar)


def calls_grammar(
    form: ToolFormat, tools: Collection[Tool], *, parallel: bool, after_text: bool = False
) -> str:
    """One call or more. With `after_text`, text may come first, or stand alone."""
    head, middle, tail = form.call_parts
    rules, length = [], 0
    for index, tool in enumerate(tools):
        arguments = tagged_arguments(form, tool) if form.argument else json_arguments(tool)
        rules.append(f"tool{index}: {literal(tool.name + middle)} {arguments} {literal(tail)}")
        length += len(arguments)
        lark.check_length(length)
    rules.append("call: " + " | ".join(f"tool{index}" for index in range(len(rules))))
    more = f"({literal(form.between + head)} call)*" if parallel else ""
    rules.append(f"calls: call {more} {literal(form.after)}")
    opening = form.before + head
    if not after_text:
        return "\n".join([f"start: {literal(opening)} calls", *rules])
    text, starts = ANY_TEXT, ["TEXT?"]
    usual_rest = opening.removeprefix(form.openers[0])
    for index, opener in enumerate(form.openers):
        rest = opening.partition(opener)[2] if opener in opening else usual_rest
        starts.append(f"lead{index} {literal(rest)} calls")
        rules.append(f"lead{index}[lazy]: TEXT {literal(opener)}")
    if form.bare:
        text = rf"/\s*([^\s{re.escape(form.bare)}](?s:.*))?/"
        starts.append(f"{literal(usual_rest)} calls")
    return "\n".join([f"start: {' | '.join(starts)}", f"TEXT: {text}", *rules])


def either(*grammars: str) -> str:
    return "start: " + " | ".join(map(lark.nested, grammars))


def final_grammar(answer: str, *, after_reasoning: bool) -> str:
    """What the worker compiles. Forcing is off, since it would need the tokenizer there."""
    gap = r"/\n{1,2}/? " if after_reasoning else ""
    return f'%llguidance {{"no_forcing": true}}\nstart: {gap}{lark.nested(answer)}'


def _decoded(value: Any) -> Any:
    try:
        return parse_json(value) if isinstance(value, str) else value
    except ValueError as error:
        raise ValueError(f"the schema is a string that is not JSON: {error}") from None
