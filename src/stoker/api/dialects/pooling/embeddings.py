"""POST /v1/embeddings, /pooling and /classify, which give one result for each input."""

from functools import partial

import msgspec
from starlette.requests import Request
from starlette.responses import Response

from stoker.api.dialects.pooling.answer import PoolingCall, check_count
from stoker.api.dialects.pooling.encoding import encoded_reply, list_of
from stoker.api.dialects.pooling.schema import ClassifyRequest, EmbeddingRequest, PoolingRequest
from stoker.api.generate.chat_request import render
from stoker.api.generate.schema import Conversation
from stoker.api.web.http import Json, convert, json_response
from stoker.api.web.service import Service
from stoker.contract.budget import stop_if_client_left
from stoker.contract.errors import RequestError
from stoker.contract.pooling import PoolingParams, PoolingTask
from stoker.engine.pooling.inputs import Input, prepare_inputs, prompt_prefix
from stoker.engine.pooling.results import list_of_values
from stoker.engine.prepare.prompts import MAX_TEXT_LENGTH, Prompt


async def create_embeddings(service: Service, request: Request, fields: Json) -> Response:
    call = PoolingCall(service, request, fields, EmbeddingRequest)
    task: PoolingTask = "token_embed" if call.model.task == "token_embed" else "embed"
    prompts = await call.prepare(partial(_prepare, task=task))
    answer = await call.run(prompts, id_prefix="embd")
    return encoded_reply(answer, call.body, kind="embedding", field="embedding")


async def pool(service: Service, request: Request, fields: Json) -> Response:
    call = PoolingCall(service, request, fields, PoolingRequest)
    prompts = await call.prepare(partial(_prepare, task=call.body.task))
    answer = await call.run(prompts, id_prefix="pooling")
    return encoded_reply(answer, call.body, kind="pooling", field="data")


async def classify(service: Service, request: Request, fields: Json) -> Response:
    call = PoolingCall(service, request, fields, ClassifyRequest)
    prompts = await call.prepare(partial(_prepare, task="classify"))
    answer = await call.run(prompts, id_prefix="classify")

    def row(index: int) -> Json:
        probs = list_of_values(answer.results[index])
        label = call.model.labels[probs.index(max(probs))]
        return {"index": index, "label": label, "probs": probs, "num_classes": len(probs)}

    return json_response(answer.listing(list_of(answer.results, row)))


def _prepare(service: Service, body: ClassifyRequest, task: PoolingTask | None) -> list[Prompt]:
    engine = service.engine
    model = engine.pooling_checker.model
    params = PoolingParams(task=task, use_activation=body.use_activation)
    input_type = None
    if isinstance(body, EmbeddingRequest):
        params.dimensions = body.dimensions
        # vLLM ignores this field here, so clients may send it to a model that has no prompts.
        input_type = body.input_type if any(model.prompts.values()) else None
    spec = engine.pooling_checker.check_params(params)
    options = body.input_options()._replace(allows_pieces=True)

    if body.input is not None and body.messages is not None:
        raise RequestError("The request may have input or messages, but not both.", "input")
    param = "input" if body.messages is None else "messages"
    given = getattr(body, param)
    body.input = body.messages = None
    if conversations := _conversations(given, param):
        _check_shared_variables(body, len(conversations))
        texts = [_render(service, body, messages) for messages in conversations]
        options = options._replace(add_special_tokens=bool(body.add_special_tokens))
        return prepare_inputs(engine, texts, spec, options, param=param)
    if param == "messages":
        raise RequestError("messages must be a conversation, or a list of them.", param)
    prefix = prompt_prefix(model, input_type)
    return prepare_inputs(engine, _texts_or_ids(given), spec, options, prefix=prefix)


def _conversations(given: object, param: str) -> list[object]:
    """Returns the conversations that a field holds, or none if it holds something else."""
    match given:
        case [dict(), *_]:
            return [given]
        case [[dict(), *_], *_] if isinstance(given, list):
            check_count(given, param)
            return given
    return []


def _check_shared_variables(body: ClassifyRequest, num_conversations: int) -> None:
    """The template reads these again for each conversation, and may copy them into each text."""
    size = len(msgspec.json.encode(body.chat_template_kwargs))
    if size * num_conversations > MAX_TEXT_LENGTH:
        raise RequestError(
            f"chat_template_kwargs has {size} bytes for each of {num_conversations} conversations, "
            f"which is more than {MAX_TEXT_LENGTH} in all. Send fewer conversations at once.",
            "chat_template_kwargs",
        )


def _render(service: Service, body: ClassifyRequest, messages: object) -> str:
    stop_if_client_left()
    fields = {
        "messages": messages,
        "add_generation_prompt": body.add_generation_prompt,
        "continue_final_message": body.continue_final_message,
        "chat_template": body.chat_template,
        "chat_template_kwargs": body.chat_template_kwargs,
    }
    text, images = render(service, convert(fields, Conversation))
    if images:
        raise RequestError("messages may hold only text, since no image is pooled.", "messages")
    return text


def _texts_or_ids(given: object) -> list[Input]:
    is_one = isinstance(given, str) or (
        isinstance(given, list) and bool(given) and isinstance(given[0], int)
    )
    inputs = [given] if is_one else given
    check_count(inputs, "input")
    if not isinstance(inputs, list) or not all(isinstance(each, str | list) for each in inputs):
        raise RequestError(
            "input must be a text, a list of token ids, or a list of either.", "input"
        )
    return inputs
