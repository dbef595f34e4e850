"""The one chat request that every dialect translates to, and its way to a prompt.

Its fields are those of chat completions.
"""

from functools import partial
from typing import Any, Literal, NamedTuple

import msgspec

from stoker.api.generate.sampling import check_prompt, sampling_params
from stoker.api.generate.schema import ChatRequest, Conversation, FunctionTool
from stoker.api.web.http import Json, convert
from stoker.api.web.service import Service
from stoker.contract.errors import RequestError, short_repr
from stoker.contract.params import SamplingParams, StructuredOutputs, number
from stoker.engine.prepare.constraints import ConstraintBuilder, grammar_error
from stoker.engine.prepare.prompts import Prompt
from stoker.text.chat.template import Rendered
from stoker.text.chat.tool_lists import as_function
from stoker.text.chat.turns import REASONING_FIELDS, read_turn, turn_text
from stoker.text.formats import ReasoningFormat, ReasoningPhase
from stoker.text.grammar.grammars import answer_grammar, calls_grammar, either
from stoker.text.grammar.relaxation import relax_tools
from stoker.text.replies.parser import ReplyShape
from stoker.text.tools import Tool

MAX_TOOL_NAME_LENGTH = 256

_UNCOUNTED_FIELDS = {"image_url", "image", *REASONING_FIELDS}


class PreparedChat(NamedTuple):
    body: ChatRequest
    prompt: Prompt
    shape: ReplyShape


class _Offer(msgspec.Struct):
    tools: list[FunctionTool] = []


def prepare_chat(service: Service, fields: Json) -> PreparedChat:
    """Finds every mistake in the request. It is slow enough to belong on a thread."""
    engine, body = service.engine, convert(fields, ChatRequest)
    service.check_model(body.model)
    conversation = convert(fields, Conversation)
    best = number("top_logprobs", body.top_logprobs, int, 0, engine.prompts.max_logprobs)
    if best and not body.logprobs:
        raise RequestError("top_logprobs needs logprobs to be true.", "top_logprobs")
    body.logprobs = body.logprobs or bool(body.logprob_token_ids)
    params, field = sampling_params(
        engine,
        body,
        engine.sampling_defaults.get("max_tokens"),
        max_tokens=body.max_completion_tokens,
        logprobs=best if body.logprobs else None,
    )
    offer = convert({"tools": list(map(as_function, conversation.tools or ()))}, _Offer)
    shape = _shape(service, body, offer.tools, params)
    text, photos = render(service, conversation)
    if form := engine.formats.reasoning:
        shape = shape._replace(reasoning=form, phase=_stage(form, conversation, text))
    if shape.tool_format and shape.constraint:
        shape, calls = _with_grammar(engine.prompts.constraints, shape)
        params.structured_outputs = _calls_or_format(calls, params, shape, field)
        field = field if shape.constraint == "format" else "tools"
    prompt = check_prompt(engine, body, text, params, field, photos, shape.phase)
    if shape.tool_format or shape.phase != "answer":
        prompt = prompt._replace(visible=engine.prompts.constraints.marker_tokens)
    return PreparedChat(body, prompt, shape)


def render(service: Service, conversation: Conversation) -> Rendered:
    opens, continues = conversation.add_generation_prompt, conversation.continue_final_message
    variables: Json = {"documents": conversation.documents} if conversation.documents else {}
    variables |= conversation.chat_template_kwargs
    smuggled = variables.pop("chat_template", None)
    source = smuggled if conversation.chat_template is None else conversation.chat_template
    if source is not None and not service.options.trust_request_chat_template:
        raise RequestError(
            "A request may bring a chat_template only under --trust-request-chat-template.",
            "chat_template",
        )
    service.engine.prompts.check_messages(len(conversation.messages))
    # A template copies its text several times, so one that will not be tokenised is refused first.
    shown = [conversation.messages, conversation.tools, variables]
    service.engine.prompts.check_characters(_characters(shown))
    return service.engine.template.render(
        conversation.messages,
        add_generation_prompt=not continues if opens is None else opens,
        continue_final_message=continues,
        tools=conversation.tools or None,
        variables=variables,
        source=None if source is None else str(source),
        effort=conversation.reasoning_effort,
    )


def chat_tokens(service: Service, fields: Json, *, add_special_tokens: bool = False) -> list[int]:
    """The prompt's tokens, however many. No image is decoded."""
    text, photos = render(service, convert(fields, Conversation))
    tokens = service.engine.prompts.encode(text, add_special_tokens=add_special_tokens)
    return service.engine.vision.place(tokens, photos)[0]


def _characters(value: Any) -> int:
    """Of its strings, without images' URLs and the reasoning that a template may leave out."""
    if isinstance(value, dict):
        value = [item for key, item in value.items() if key not in _UNCOUNTED_FIELDS]
    if isinstance(value, list):
        return sum(map(_characters, value))
    return len(value) if isinstance(value, str) else 0


def _stage(form: ReasoningFormat, conversation: Conversation, prompt: str) -> ReasoningPhase:
    if not conversation.continue_final_message:
        return form.phase_after(prompt)
    begun = turn_text(read_turn(conversation.messages[-1]))
    return "thinking" if begun.rfind(form.start) > begun.rfind(form.end) else "answer"


def _shape(
    service: Service, body: ChatRequest, offered: list[FunctionTool], params: SamplingParams
) -> ReplyShape:
    functions = {each.function.name: each.function for each in offered}
    for name in functions:
        if not 0 < len(name) <= MAX_TOOL_NAME_LENGTH or not _fits_markup(name):
            raise RequestError(f"tools: {short_repr(name)} cannot be a tool's name.", "tools")
    mode, names = _choice(body.tool_choice, list(functions))
    formatted = params.structured_outputs is not None
    if mode == "none" or (mode == "auto" and not names):
        return ReplyShape(constraint="format" if formatted else None)
    if unknown := [name for name in names if name not in functions]:
        message = f"tool_choice names {short_repr(unknown[0])}, which is not among the tools."
        raise RequestError(message, "tool_choice")
    if not names:
        raise RequestError("tool_choice asks for a call, but there are no tools.", "tool_choice")
    formats, forced = service.engine.formats, mode != "auto"
    if not forced and not (formats.tools and service.options.enable_auto_tool_choice):
        missing = "--enable-auto-tool-choice" if formats.tools else "--tool-call-parser"
        raise RequestError(
            f'tool_choice "auto" needs the server to be started with {missing}.', "tool_choice"
        )
    tools = {
        name: Tool(name, functions[name].parameters or {}, bool(functions[name].strict), forced)
        for name in names
    }
    narrowed = len(tools) < len(functions) or any(tool.strict for tool in tools.values())
    return ReplyShape(
        tool_format=formats.forced_tools,
        tools=tools,
        parallel=body.parallel_tool_calls and mode != "named",
        constraint="calls" if forced else "format" if formatted else "strict" if narrowed else None,
    )


def _fits_markup(name: str) -> bool:
    return name == name.strip() and name.isprintable() and not {*name} & {*'<>"\\'}


def _choice(
    stated: Any, offered: list[str]
) -> tuple[Literal["none", "auto", "required", "named"], list[str]]:
    """How tools are to be called, and which may be."""
    match stated:
        case None:
            return "auto", offered
        case "none" | "auto" | "required":
            return stated, offered
        case {"function": {"name": str(name)}} | {"custom": {"name": str(name)}}:
            return "named", [name]
        case {"allowed_tools": {"mode": "auto" | "required" as mode, "tools": list(listed)}}:
            return mode, list(map(_allowed_name, listed))
    raise RequestError(
        'tool_choice must be "none", "auto", "required", a function or allowed_tools.',
        "tool_choice",
    )


def _allowed_name(entry: Any) -> str:
    match entry:
        case {"function": {"name": str(name)}} | {"custom": {"name": str(name)}}:
            return name
    raise RequestError(
        f"tool_choice: each of allowed_tools must name one tool, and {short_repr(entry)} does not.",
        "tool_choice",
    )


def _with_grammar(constraint: ConstraintBuilder, shape: ReplyShape) -> tuple[ReplyShape, str]:
    """The grammar of the calls, and a shape whose tools have the schemas that it enforces."""
    assert shape.tool_format
    grammar_of = partial(
        calls_grammar,
        shape.tool_format,
        parallel=shape.parallel,
        after_text=shape.constraint == "strict",
    )
    vet = partial(constraint.check_grammar, phase=shape.phase)
    try:
        tools, grammar = relax_tools(shape.tool_format, list(shape.tools.values()), grammar_of, vet)
    except (ValueError, RecursionError) as error:
        raise grammar_error("tools", error) from None
    return shape._replace(tools={tool.name: tool for tool in tools}), grammar


def _calls_or_format(
    calls: str, params: SamplingParams, shape: ReplyShape, field: str
) -> StructuredOutputs:
    """The grammar of the calls, or of either them or the answer's format."""
    if shape.constraint != "format" or params.structured_outputs is None:
        return StructuredOutputs(grammar=calls)
    try:
        return StructuredOutputs(grammar=either(answer_grammar(params.structured_outputs), calls))
    except (ValueError, RecursionError) as error:
        raise grammar_error(field, error) from None
