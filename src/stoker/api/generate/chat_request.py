"""Turns a chat request into a prompt. Every chat dialect translates its request to this one.

Its fields are those of /v1/chat/completions. All of this is slow enough to belong on a thread.
"""

from typing import Any, NamedTuple

from stoker.api.generate.prompts import build_prompt
from stoker.api.generate.sampling import build_sampling_params
from stoker.api.generate.schema import ChatRequest, Conversation
from stoker.api.generate.tool_choice import build_reply_grammar, shape_for_tools
from stoker.api.web.http import Json, convert
from stoker.api.web.service import Service
from stoker.contract.errors import RequestError
from stoker.contract.params import StructuredOutputs, number
from stoker.engine.prepare.prompts import Prompt
from stoker.text.chat.template import Rendered
from stoker.text.chat.turns import REASONING_FIELDS, read_turn, turn_text
from stoker.text.format_types import ReasoningFormat, ReasoningPhase
from stoker.text.replies.parser import ReplyShape

# An image's URL is not prompt text, and a template may leave earlier reasoning out.
_UNCOUNTED_FIELDS = {"image_url", "image", *REASONING_FIELDS}


class PreparedChat(NamedTuple):
    body: ChatRequest
    prompt: Prompt
    shape: ReplyShape  # tells the parser which reasoning and tool calls the reply may have


def prepare_chat(service: Service, fields: Json) -> PreparedChat:
    """Renders and tokenises the conversation, or raises `RequestError` for any mistake in it."""
    engine = service.engine
    engine.prompt_checker.check_generates()
    body = convert(fields, ChatRequest)
    adapter = service.check_model(body.model)
    conversation = convert(fields, Conversation)

    max_logprobs = engine.prompt_checker.max_logprobs
    top_logprobs = number("top_logprobs", body.top_logprobs, int, 0, max_logprobs)
    if top_logprobs and not body.logprobs:
        raise RequestError("top_logprobs needs logprobs to be true.", "top_logprobs")
    if body.logprob_token_ids:
        body.logprobs = True
    params, grammar_field = build_sampling_params(
        engine,
        body,
        default_max_tokens=engine.sampling_defaults.get("max_tokens"),
        max_tokens=body.max_completion_tokens,
        logprobs=top_logprobs if body.logprobs else None,
    )

    has_format = params.structured_outputs is not None
    shape = shape_for_tools(service, body, conversation.tools or [], has_format=has_format)
    text, images = render(service, conversation)
    if reasoning := engine.formats.reasoning:
        phase = _first_reasoning_phase(reasoning, conversation, text)
        shape = shape._replace(reasoning=reasoning, phase=phase)
    has_markup = bool(shape.tool_format or shape.channels)
    if has_markup and shape.constraint:
        answer_format = params.structured_outputs if shape.constraint == "format" else None
        shape, grammar = build_reply_grammar(
            engine.prompt_checker, shape, answer_format, grammar_field
        )
        if answer_format is None:
            grammar_field = "tools"
        params.structured_outputs = StructuredOutputs(grammar=grammar)

    prompt = build_prompt(
        engine,
        body,
        text,
        params,
        grammar_field=grammar_field,
        images=images,
        reasoning_phase=shape.phase,
    )
    if has_markup or shape.phase != "answer":
        # The parser must see the markers of calls and reasoning, even if they are special tokens.
        prompt = prompt._replace(visible=engine.prompt_checker.constraints.marker_tokens)
    return PreparedChat(body, prompt._replace(adapter=adapter), shape)


def render(service: Service, conversation: Conversation) -> Rendered:
    """Applies the chat template, and returns the prompt's text and images."""
    variables: Json = {"documents": conversation.documents} if conversation.documents else {}
    variables |= conversation.chat_template_kwargs
    # vLLM also takes a template from among the variables, so that needs the same trust.
    template = variables.pop("chat_template", None)
    if conversation.chat_template is not None:
        template = conversation.chat_template
    if template is not None and not service.options.trust_request_chat_template:
        raise RequestError(
            "A request may bring a chat_template only under --trust-request-chat-template.",
            "chat_template",
        )

    # A template copies its input several times, so an input that is far too long is refused first.
    checker = service.engine.prompt_checker
    checker.check_messages(len(conversation.messages))
    template_inputs = [conversation.messages, conversation.tools, variables]
    checker.check_characters(_count_characters(template_inputs))

    add_generation_prompt = conversation.add_generation_prompt
    if add_generation_prompt is None:
        add_generation_prompt = not conversation.continue_final_message
    return service.engine.template.render(
        conversation.messages,
        add_generation_prompt=add_generation_prompt,
        continue_final_message=conversation.continue_final_message,
        tools=conversation.tools or None,
        variables=variables,
        source=None if template is None else str(template),
        effort=conversation.reasoning_effort,
    )


def tokenize_chat(service: Service, fields: Json, *, add_special_tokens: bool = False) -> list[int]:
    """Returns the prompt's tokens, even if they exceed the context. It decodes no image."""
    text, images = render(service, convert(fields, Conversation))
    tokens = service.engine.prompt_checker.encode(text, add_special_tokens=add_special_tokens)
    with_image_tokens, _ = service.engine.image_processor.place(tokens, images)
    return with_image_tokens


def _count_characters(value: Any) -> int:
    """Returns the total length of the strings in a JSON value, outside `_UNCOUNTED_FIELDS`."""
    if isinstance(value, dict):
        value = [item for key, item in value.items() if key not in _UNCOUNTED_FIELDS]
    if isinstance(value, list):
        return sum(map(_count_characters, value))
    return len(value) if isinstance(value, str) else 0


def _first_reasoning_phase(
    reasoning: ReasoningFormat, conversation: Conversation, prompt_text: str
) -> ReasoningPhase:
    """Returns whether the reply begins inside its reasoning, may yet open that, or is past it."""
    if not conversation.continue_final_message:
        return reasoning.phase_after(prompt_text)
    continued = turn_text(read_turn(conversation.messages[-1]))
    is_open = continued.rfind(reasoning.start) > continued.rfind(reasoning.end)
    return "thinking" if is_open else "answer"
