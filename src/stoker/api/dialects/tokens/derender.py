"""The /derender routes, which turn generated token ids into a chat completion or a completion.

The ids go through the same detokenizer, parser and writer as a request that this server runs. The
server keeps nothing between the chunks of a stream: the client sends the earlier ids back as
`stream_state`.
"""

import uuid
from typing import Annotated, Any

import msgspec
from starlette.requests import Request
from starlette.responses import Response

from stoker.api.dialects.openai.answer import MAX_REQUEST_ID_LENGTH, PreparedRequest
from stoker.api.dialects.openai.chat import ChatWriter, prepare_chat_completion
from stoker.api.dialects.openai.completions import CompletionWriter, prepare_completion
from stoker.api.dialects.openai.writer import usage_counts
from stoker.api.dialects.tokens.replay import Generated, replay
from stoker.api.generate.memory import reserve_memory
from stoker.api.generate.reader import ChoiceUpdate
from stoker.api.generate.schema import ChatRequest, CompletionRequest
from stoker.api.web.http import Json, convert, json_response, read_fields, without_nulls
from stoker.api.web.request_context import run_on_thread
from stoker.api.web.service import Service
from stoker.contract.errors import RequestError
from stoker.contract.params import MAX_CHOICES, SamplingParams, token_ids
from stoker.engine.prepare.prompts import Prompt
from stoker.text.replies.parser import ReplyShape

_BYTES_PER_TOKEN = 200  # about what a token takes while it is replayed: its id, text and offset

Count = Annotated[int, msgspec.Meta(ge=0, le=2**31)]


class StreamState(msgspec.Struct):
    name: str = msgspec.field(default_factory=lambda: uuid.uuid4().hex)
    token_ids: dict[str, list[int]] = {}  # by the choice's index


class DerenderRequest(msgspec.Struct, kw_only=True):
    model: str | None = None
    stream: bool = False
    generate_chunk: Generated | None = None
    stream_state: StreamState | None = None


class ChatDerenderRequest(DerenderRequest, kw_only=True):
    generate_response: Generated | None = None
    prompt_tokens: Count = 0
    prompt_token_ids: list[int] = []
    chat_request: Json | None = None


class CompletionDerenderRequest(DerenderRequest, kw_only=True):
    generate_responses: Annotated[list[Generated], msgspec.Meta(max_length=MAX_CHOICES)] = []
    prompt_tokens: Count | list[Count] = 0
    prompt_token_ids: list[Any] = []
    completion_request: Json | None = None


async def derender_chat(service: Service, request: Request) -> Response:
    return json_response(await run_on_thread(_derender_chat, service, await read_fields(request)))


async def derender_completions(service: Service, request: Request) -> Response:
    fields = await read_fields(request)
    return json_response(await run_on_thread(_derender_completions, service, fields))


def _derender_chat(service: Service, fields: Json) -> Json:
    body = convert(fields, ChatDerenderRequest)
    settings = service.engine.settings
    named_parsers = {settings.tool_call_parser, settings.reasoning_parser} - {"auto", "none"}
    if body.chat_request is not None:
        original = prepare_chat_completion(service, without_nulls(body.chat_request))
    elif named_parsers:
        raise RequestError("chat_request is needed to parse this model's reply.", "chat_request")
    else:
        writer = ChatWriter(service, ChatRequest())
        prompts = [_default_prompt(service, body.prompt_token_ids)]
        original = PreparedRequest(body=writer.body, prompts=prompts, writer=writer)
    replies = [body.generate_response] if body.generate_response else []
    return _derender(service, body, original, replies, num_prompt_tokens=body.prompt_tokens)


def _derender_completions(service: Service, fields: Json) -> Json:
    body = convert(fields, CompletionDerenderRequest)
    replies = body.generate_responses
    if body.completion_request is not None:
        original = prepare_completion(service, without_nulls(body.completion_request))
    else:
        id_lists = body.prompt_token_ids
        if not id_lists:
            id_lists = [[] for _ in range(max(1, len(replies)))]
        elif not isinstance(id_lists[0], list):
            id_lists = [id_lists]
        writer = CompletionWriter(service, CompletionRequest(prompt=""), echo_offsets={})
        prompts = [_default_prompt(service, ids) for ids in id_lists]
        original = PreparedRequest(body=writer.body, prompts=prompts, writer=writer)

    lengths_match = len(replies) == len(original.prompts)
    num_prompt_tokens = body.prompt_tokens
    if isinstance(num_prompt_tokens, list):
        lengths_match = lengths_match and len(replies) == len(num_prompt_tokens)
        num_prompt_tokens = sum(num_prompt_tokens)
    if not lengths_match and not body.stream:
        raise RequestError(
            "generate_responses must have one entry for each prompt and each of prompt_tokens.",
            "generate_responses",
        )
    return _derender(service, body, original, replies, num_prompt_tokens=num_prompt_tokens)


def _default_prompt(service: Service, ids: Any) -> Prompt:
    """Returns a prompt with default parameters, for a client that omits its original request."""
    checker = service.engine.prompt_checker
    tokens = token_ids("prompt_token_ids", ids)
    checker.check_ids("prompt_token_ids", tokens)
    params = SamplingParams()
    return Prompt(tokens=tokens, text=None, params=params, stop_tokens=checker.stop_tokens(params))


def _derender(
    service: Service,
    body: DerenderRequest,
    original: PreparedRequest,
    replies: list[Generated],
    *,
    num_prompt_tokens: int,
) -> Json:
    """Returns what the `original` request would have got. `replies` has one for each prompt."""
    model = service.name_of(service.check_model(body.model) or original.prompts[0].adapter)
    original.body.stream = body.stream
    _reserve_for_replay(body, replies)
    if body.stream:
        return _derender_chunk(service, body, original, model)
    if not replies or not all(reply.choices for reply in replies):
        raise RequestError("There is no generate_response with choices.", "generate_response")

    updates: list[ChoiceUpdate] = []
    for prompt, reply in zip(original.prompts, replies, strict=True):
        for generated in reply.choices:
            generated.finish_reason = generated.finish_reason or "stop"
            update = replay(
                service.engine,
                prompt,
                reply,
                generated,
                index=len(updates),
                shape=_reply_shape(original),
                earlier_tokens=[],
            )
            updates.append(update)

    writer = original.writer
    request_id = (replies[0].request_id or uuid.uuid4().hex).removeprefix(writer.id_prefix + "-")
    usage = usage_counts(
        prompt_tokens=num_prompt_tokens,
        completion_tokens=sum(len(update.choice.tokens) for update in updates),
        cached_tokens=min(num_prompt_tokens, sum(map(_num_cached_tokens, replies))),
    )
    usage |= writer.usage_details([update.reader for update in updates])
    envelope = writer.envelope(request_id[:MAX_REQUEST_ID_LENGTH], model)
    return envelope | writer.write(updates) | {"usage": usage}


def _derender_chunk(
    service: Service, body: DerenderRequest, original: PreparedRequest, model: str
) -> Json:
    """Returns one chunk of the stream, and the state that the client must send with the next."""
    reply = body.generate_chunk
    if reply is None:
        raise RequestError("A stream is derendered one generate_chunk at a time.", "generate_chunk")
    state = body.stream_state or StreamState()
    updates = []
    for generated in reply.choices:
        earlier_tokens = state.token_ids.get(str(generated.index), [])
        update = replay(
            service.engine,
            original.prompts[0],
            reply,
            generated,
            index=generated.index,
            shape=_reply_shape(original),
            earlier_tokens=earlier_tokens,
        )
        updates.append(update)
        state.token_ids[str(generated.index)] = earlier_tokens + (generated.token_ids or [])

    writer = original.writer
    chunk = writer.envelope(state.name[:MAX_REQUEST_ID_LENGTH], model) | writer.write(updates)
    for update, choice in zip(updates, chunk["choices"], strict=True):
        if update.is_first and "delta" in choice:  # There is no opening chunk to carry the role.
            choice["delta"]["role"] = "assistant"
    return {"chunk": chunk | {"usage": reply.usage}, "stream_state": state}


def _reserve_for_replay(body: DerenderRequest, replies: list[Generated]) -> None:
    if body.generate_chunk:
        replies = [*replies, body.generate_chunk]
    earlier_tokens = body.stream_state.token_ids if body.stream_state else {}
    num_tokens = sum(
        len(generated.token_ids or ()) + len(earlier_tokens.get(str(generated.index), ()))
        for reply in replies
        for generated in reply.choices
    )
    reserve_memory(_BYTES_PER_TOKEN * num_tokens, what="token ids", param="token_ids")


def _reply_shape(original: PreparedRequest) -> ReplyShape:
    return original.shapes[0] if original.shapes else ReplyShape()


def _num_cached_tokens(reply: Generated) -> int:
    match reply.usage:
        case {"prompt_tokens_details": {"cached_tokens": int(count)}}:
            return max(0, count)
    return 0
