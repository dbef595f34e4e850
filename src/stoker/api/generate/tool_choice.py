"""Decides from `tools` and `tool_choice` which calls a reply may have, and builds their grammar."""

from functools import partial
from typing import Any, Literal

import msgspec

from stoker.api.generate.schema import ChatRequest, Function, FunctionTool
from stoker.api.web.http import Json, convert
from stoker.api.web.service import Service
from stoker.contract.errors import RequestError, short_repr
from stoker.contract.params import StructuredOutputs
from stoker.engine.prepare.constraints import ConstraintBuilder, grammar_error
from stoker.engine.prepare.prompts import PromptChecker
from stoker.text.chat.tool_lists import as_function
from stoker.text.grammar.grammars import (
    after_message_start,
    answer_grammar,
    answer_message,
    calls_grammar,
    either,
)
from stoker.text.grammar.relaxation import relax_tools
from stoker.text.replies.parser import ReplyShape
from stoker.text.tools import Tool

MAX_TOOL_NAME_LENGTH = 256
_MARKUP_CHARACTERS = frozenset('<>"\\')  # In a name, these would break a call's tags or JSON.

ToolMode = Literal["none", "auto", "required", "named"]


class _Tools(msgspec.Struct):
    """Wraps the list, so that a validation error names the field `tools`."""

    tools: list[FunctionTool] = []


def shape_for_tools(
    service: Service, body: ChatRequest, offered: list[Json], *, has_format: bool
) -> ReplyShape:
    """Returns the reply's shape, apart from its reasoning.

    `has_format` says that the request constrains its answer, as `response_format` does.
    """
    functions = _read_functions(offered)
    mode, callable_names = _read_tool_choice(body.tool_choice, list(functions))
    if mode == "none" or (mode == "auto" and not callable_names):
        return ReplyShape(constraint="format" if has_format else None)
    for name in callable_names:
        if name not in functions:
            message = f"tool_choice names {short_repr(name)}, which is not among the tools."
            raise RequestError(message, "tool_choice")
    if not callable_names:
        raise RequestError("tool_choice asks for a call, but there are no tools.", "tool_choice")
    must_call = mode != "auto"
    if not must_call:
        _check_auto_is_enabled(service)

    tools = {
        name: Tool(
            name,
            functions[name].parameters or {},
            strict=bool(functions[name].strict),
            forced=must_call,
        )
        for name in callable_names
    }
    shape = ReplyShape(
        tool_format=service.engine.formats.forced_tools,
        tools=tools,
        parallel=body.parallel_tool_calls and mode != "named",
    )
    if must_call:
        return shape._replace(constraint="calls")
    if has_format:
        return shape._replace(constraint="format")
    # The model may write free text, but a grammar must hold any call to these names and schemas.
    if len(tools) < len(functions) or any(tool.strict for tool in tools.values()):
        return shape._replace(constraint="strict")
    return shape


def build_reply_grammar(
    prompts: PromptChecker,
    shape: ReplyShape,
    answer_format: StructuredOutputs | None,
    grammar_field: str,
) -> tuple[ReplyShape, str]:
    """Returns the grammar of the calls, of an answer in the format, or of either.

    The shape comes back with the tools' schemas as far as they can be enforced. An error in
    `answer_format` names `grammar_field`.
    """
    channels = None if shape.begins_in_text else shape.channels
    grammars = []
    if shape.tool_format:
        shape, calls = _build_tool_grammar(prompts.constraints, shape)
        grammars.append(calls)
    if answer_format is not None:
        try:
            answer = answer_grammar(prompts.with_whitespace_rule(answer_format))
        except (ValueError, TypeError, RecursionError) as error:
            raise grammar_error(grammar_field, error) from None
        grammars.insert(0, answer_message(channels, answer) if channels else answer)
    grammar = either(*grammars) if len(grammars) > 1 else grammars[0]
    return shape, after_message_start(channels, grammar) if channels else grammar


def _build_tool_grammar(
    constraints: ConstraintBuilder, shape: ReplyShape
) -> tuple[ReplyShape, str]:
    """Returns the shape with the schemas that can be enforced, and the grammar that does so."""
    assert shape.tool_format
    grammar_of = partial(
        calls_grammar,
        shape.tool_format,
        parallel=shape.parallel,
        after_text=shape.constraint == "strict",
        begins_in_text=shape.begins_in_text,
    )
    check_grammar = partial(constraints.check_grammar, phase=shape.phase)
    try:
        tools, grammar = relax_tools(
            shape.tool_format, list(shape.tools.values()), grammar_of, check_grammar
        )
    except (ValueError, RecursionError) as error:
        raise grammar_error("tools", error) from None
    return shape._replace(tools={tool.name: tool for tool in tools}), grammar


def _read_functions(offered: list[Json]) -> dict[str, Function]:
    """Returns the offered tools by name. A custom tool becomes a function of one string."""
    tools = convert({"tools": [as_function(tool) for tool in offered]}, _Tools).tools
    functions = {tool.function.name: tool.function for tool in tools}
    for name in functions:
        if not _is_valid_name(name):
            raise RequestError(f"tools: {short_repr(name)} cannot be a tool's name.", "tools")
    return functions


def _is_valid_name(name: str) -> bool:
    return (
        0 < len(name) <= MAX_TOOL_NAME_LENGTH
        and name == name.strip()
        and name.isprintable()
        and _MARKUP_CHARACTERS.isdisjoint(name)
    )


def _read_tool_choice(tool_choice: Any, offered_names: list[str]) -> tuple[ToolMode, list[str]]:
    """Returns whether tools may or must be called, and the names of those that can be."""
    match tool_choice:
        case None:
            return "auto", offered_names
        case "none" | "auto" | "required":
            return tool_choice, offered_names
        case {"function": {"name": str(name)}} | {"custom": {"name": str(name)}}:
            return "named", [name]
        case {"allowed_tools": {"mode": "auto" | "required" as mode, "tools": list(allowed)}}:
            return mode, [_allowed_tool_name(entry) for entry in allowed]
    raise RequestError(
        'tool_choice must be "none", "auto", "required", a function or allowed_tools.',
        "tool_choice",
    )


def _allowed_tool_name(entry: Any) -> str:
    match entry:
        case {"function": {"name": str(name)}} | {"custom": {"name": str(name)}}:
            return name
    raise RequestError(
        f"tool_choice: each of allowed_tools must name one tool, and {short_repr(entry)} does not.",
        "tool_choice",
    )


def _check_auto_is_enabled(service: Service) -> None:
    has_parser = bool(service.engine.formats.tools)
    if has_parser and service.options.enable_auto_tool_choice:
        return
    flag = "--enable-auto-tool-choice" if has_parser else "--tool-call-parser"
    raise RequestError(
        f'tool_choice "auto" needs the server to be started with {flag}.', "tool_choice"
    )
