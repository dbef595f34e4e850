"""The last stage: generated ids replayed through the code that answers a request in one piece.

The server keeps nothing between the chunks of a stream. Its state is the ids so far.
"""

import contextlib
import uuid
from typing import Annotated, Any

import msgspec
from starlette.requests import Request
from starlette.responses import Response

from stoker.api.dialects.openai.chat import Chat
from stoker.api.dialects.openai.completions import Completions
from stoker.api.dialects.openai.endpoint import usage
from stoker.api.generate.job import Reader, Update
from stoker.api.generate.sampling import keep_unless_small
from stoker.api.generate.schema import ChatRequest, CompletionRequest
from stoker.api.web.http import Json, convert, json_response, read_object
from stoker.api.web.intake import prepare
from stoker.api.web.service import Service
from stoker.contract.budget import Budget, borrowed, stop_if_client_left
from stoker.contract.errors import RequestError
from stoker.contract.messages import FinishReason, Score, StepOutput
from stoker.contract.messages import Request as WorkerRequest
from stoker.contract.params import MAX_CHOICES, SamplingParams, token_ids
from stoker.engine.prepare.prompts import Prompt
from stoker.engine.request_state import RequestState
from stoker.text.replies.parser import ReplyShape

_BYTES_PER_TOKEN = 200  # about, while it is replayed: its id, its text and its offset
# Replaying is plain Python. Several long replays at once would be no quicker, and the event loop
# would have to win the GIL from each of them, so they take turns.
_LONG_REPLAY_TOKENS = 4096
_LONG_REPLAYS = Budget.of_turns(1)

Count = Annotated[int, msgspec.Meta(ge=0, le=2**31)]


class TokenScore(msgspec.Struct):
    token_id: int
    logprob: float
    rank: int = 0
    top_logprobs: "list[TokenScore]" = []


class TokenScores(msgspec.Struct):
    content: list[TokenScore] | None = None


class PromptScore(msgspec.Struct):
    logprob: float
    rank: int = 0


class GeneratedChoice(msgspec.Struct):
    index: Annotated[int, msgspec.Meta(ge=0, lt=MAX_CHOICES)] = 0
    token_ids: list[int] | None = None
    finish_reason: FinishReason | None = None
    stop_reason: int | str | None = None
    logprobs: TokenScores | None = None


class Generated(msgspec.Struct):
    choices: Annotated[list[GeneratedChoice], msgspec.Meta(max_length=MAX_CHOICES)]
    request_id: str | None = None
    usage: Json | None = None
    prompt_logprobs: list[dict[str, PromptScore] | None] | None = None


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


async def derender_chat(service: Service, http: Request) -> Response:
    return json_response(await prepare(_chat, service, await read_object(http)))


async def derender_completions(service: Service, http: Request) -> Response:
    return json_response(await prepare(_completions, service, await read_object(http)))


def _chat(service: Service, fields: Json) -> Json:
    body, endpoint, settings = (
        convert(fields, ChatDerenderRequest),
        Chat(service),
        service.engine.settings,
    )
    if body.chat_request is not None:
        prompts = endpoint.prepare(_stated(body.chat_request))
    elif {settings.tool_call_parser, settings.reasoning_parser} - {"auto", "none"}:
        raise RequestError("chat_request is needed to parse this model's reply.", "chat_request")
    else:
        endpoint.body, prompts = ChatRequest(), [_bare_prompt(service, body.prompt_token_ids)]
    wholes = [body.generate_response] if body.generate_response else []
    return _derender(endpoint, body, prompts, wholes, body.prompt_tokens)


def _completions(service: Service, fields: Json) -> Json:
    body, endpoint = convert(fields, CompletionDerenderRequest), Completions(service)
    wholes, counts, ids = body.generate_responses, body.prompt_tokens, body.prompt_token_ids
    ids = [ids] if ids and not isinstance(ids[0], list) else ids
    if body.completion_request is not None:
        prompts = endpoint.prepare(_stated(body.completion_request))
    else:
        endpoint.body = CompletionRequest(prompt="")
        prompts = [_bare_prompt(service, each) for each in ids or [[]] * max(1, len(wholes))]
    lengths = {len(wholes), len(prompts), len(counts) if isinstance(counts, list) else len(wholes)}
    if len(lengths) > 1 and not body.stream:
        raise RequestError(
            "generate_responses must have one entry for each prompt and each of prompt_tokens.",
            "generate_responses",
        )
    return _derender(
        endpoint, body, prompts, wholes, sum(counts) if isinstance(counts, list) else counts
    )


def _stated(fields: Json) -> Json:
    return {name: value for name, value in fields.items() if value is not None}


def _bare_prompt(service: Service, ids: Any) -> Prompt:
    checker, params = service.engine.prompts, SamplingParams()
    checker.check_ids("prompt_token_ids", tokens := token_ids("prompt_token_ids", ids))
    return Prompt(tokens, None, params, checker.stop_tokens(params))


def _derender(
    endpoint: Chat | Completions,
    body: DerenderRequest,
    prompts: list[Prompt],
    wholes: list[Generated],
    prompt_tokens: int,
) -> Json:
    endpoint.service.check_model(body.model)
    endpoint.body.stream = body.stream
    replies = [*wholes, body.generate_chunk] if body.generate_chunk else wholes
    earlier = body.stream_state.token_ids if body.stream_state else {}
    tokens = sum(
        len(made.token_ids or ()) + len(earlier.get(str(made.index), ()))
        for reply in replies
        for made in reply.choices
    )
    keep_unless_small(_BYTES_PER_TOKEN * tokens, "token ids", "token_ids")
    if body.stream:
        return _chunk(endpoint, body, prompts[0])
    if not wholes or not all(whole.choices for whole in wholes):
        raise RequestError("There is no generate_response with choices.", "generate_response")
    updates: list[Update] = []
    for prompt, whole in zip(prompts, wholes, strict=True):
        for made in whole.choices:
            made.finish_reason = made.finish_reason or "stop"
            updates.append(_replay(endpoint, len(updates), prompt, whole, made, []))
    name = (wholes[0].request_id or uuid.uuid4().hex).removeprefix(endpoint.id_prefix + "-")
    cached = sum(map(_cached_tokens, wholes))
    counts = usage(
        prompt_tokens, sum(len(u.choice.tokens) for u in updates), min(cached, prompt_tokens)
    )
    counts |= endpoint.usage_details([update.reader for update in updates])
    return endpoint.envelope(name[:200]) | endpoint.reply(updates) | {"usage": counts}


def _chunk(endpoint: Chat | Completions, body: DerenderRequest, prompt: Prompt) -> Json:
    if (generated := body.generate_chunk) is None:
        raise RequestError("A stream is derendered one generate_chunk at a time.", "generate_chunk")
    state, updates = body.stream_state or StreamState(), []
    for made in generated.choices:
        earlier = state.token_ids.get(str(made.index), [])
        updates.append(_replay(endpoint, made.index, prompt, generated, made, earlier))
        state.token_ids[str(made.index)] = earlier + (made.token_ids or [])
    chunk = endpoint.envelope(state.name[:200]) | endpoint.reply(updates)
    for update, choice in zip(updates, chunk["choices"], strict=True):
        if update.first and "delta" in choice:
            choice["delta"]["role"] = "assistant"
    return {"chunk": chunk | {"usage": generated.usage}, "stream_state": state}


def _replay(
    endpoint: Chat | Completions,
    number: int,
    prompt: Prompt,
    generated: Generated,
    made: GeneratedChoice,
    earlier: list[int],
) -> Update:
    tokens, entries = made.token_ids or [], (made.logprobs and made.logprobs.content) or []
    scores = [
        Score(
            each.logprob,
            each.rank,
            [(t.token_id, t.logprob) for t in each.top_logprobs],
            [t.rank for t in each.top_logprobs],
        )
        for each in entries
    ]
    prompt_scores = _prompt_scores(prompt, generated)
    stop_if_client_left()
    scored = [token for score in scores + prompt_scores for token, _ in score.best]
    endpoint.engine.prompts.check_ids("token_ids", earlier + tokens + scored)
    params = prompt.params.clone()
    unscored_prompt = len(prompt_scores) != len(prompt.tokens) - 1 and not earlier
    if (params.logprobs is not None and len(scores) != len(tokens)) or (
        params.prompt_logprobs is not None and unscored_prompt
    ):
        raise RequestError("The request asks for log-probabilities that were not generated.")
    params.n = max(params.n, number + 1)
    if isinstance(made.stop_reason, str) and made.stop_reason and not params.stop:
        params.stop = [made.stop_reason]
    stops = prompt.stop_tokens + ([made.stop_reason] if isinstance(made.stop_reason, int) else [])
    request = WorkerRequest(0, prompt.tokens, len(prompt.tokens), params, 0, stops)
    choice = RequestState(request, prompt._replace(params=params), endpoint.tokenizer, lambda: None)
    reader = Reader(number, choice, endpoint.shapes[0] if endpoint.shapes else ReplyShape())
    is_long = len(earlier) + len(tokens) > _LONG_REPLAY_TOKENS
    with borrowed(_LONG_REPLAYS) if is_long else contextlib.nullcontext():
        if earlier:
            choice.add_output(StepOutput(0, earlier, [Score(0, 0, [])] * len(earlier)))
            reader.read()
        if not choice.finish_reason:
            choice.add_output(StepOutput(0, tokens, scores, prompt_scores, made.finish_reason))
        choice.stop_reason = made.stop_reason if choice.stop_reason is None else choice.stop_reason
        return reader.read()


def _prompt_scores(prompt: Prompt, generated: Generated) -> list[Score]:
    scores, most = [], prompt.params.prompt_logprobs or 0
    for token, table in zip(prompt.tokens, generated.prompt_logprobs or (), strict=False):
        if table and (own := table.get(str(token))):
            ranked = sorted(table.items(), key=lambda entry: entry[1].rank)[:most]
            best = [
                (int(key), each.logprob)
                for key, each in ranked
                if key.isdecimal() and len(key) < 12
            ]
            scores.append(Score(own.logprob, own.rank, best))
    return scores


def _cached_tokens(generated: Generated) -> int:
    match generated.usage:
        case {"prompt_tokens_details": {"cached_tokens": int(count)}}:
            return max(0, count)
    return 0
