"""POST /v2/embed, which is Cohere's route for embeddings."""

from collections.abc import Callable

from starlette.requests import Request
from starlette.responses import Response

from stoker.api.dialects.pooling.answer import PoolingCall, check_count
from stoker.api.dialects.pooling.encoding import list_of, pack, pack_signs
from stoker.api.dialects.pooling.schema import CohereEmbedRequest, CohereType
from stoker.api.generate.memory import reserve_memory
from stoker.api.web.http import Json, json_response
from stoker.api.web.service import Service
from stoker.contract.errors import RequestError
from stoker.contract.pooling import Pooled, PoolingParams
from stoker.engine.pooling.inputs import prepare_inputs, prompt_prefix
from stoker.engine.pooling.results import list_of_values
from stoker.engine.pooling.scoring import score_texts
from stoker.engine.pooling.tokenizing import InputOptions
from stoker.engine.prepare.prompts import Prompt

_ENCODERS: dict[CohereType, Callable[[Pooled], object]] = {
    "float": list_of_values,
    "base64": lambda result: pack(result, "float32", "little"),  # msgspec writes bytes as base64
    "ubinary": lambda result: list(pack_signs(result)),
    "binary": lambda result: [byte - 128 for byte in pack_signs(result)],
}


async def embed(service: Service, request: Request, fields: Json) -> Response:
    call = PoolingCall(service, request, fields, CohereEmbedRequest)
    answer = await call.run(await call.prepare(_prepare), id_prefix="embd")

    def encode_all(kind: CohereType) -> object:
        return list_of(answer.results, lambda index: _ENCODERS[kind](answer.results[index]))

    kinds = dict.fromkeys(call.body.embedding_types or ("float",))
    billed_units = {"input_tokens": answer.usage["prompt_tokens"], "image_tokens": 0}
    reply: Json = {
        "id": answer.id,
        "embeddings": {kind: encode_all(kind) for kind in kinds},
        "meta": {"api_version": {"version": "2"}, "billed_units": billed_units},
        "response_type": "embeddings_by_type",
    }
    if call.body.texts is not None:
        reply["texts"] = call.body.texts
    return json_response(reply)


def _prepare(service: Service, body: CohereEmbedRequest) -> list[Prompt]:
    engine = service.engine
    checker = engine.pooling_checker
    param, texts = _texts(body)
    spec = checker.check_params(PoolingParams(task="embed", dimensions=body.output_dimension))
    width = spec.dimensions or checker.model.width
    if width % 8 and {"binary", "ubinary"} & set(body.embedding_types):
        raise RequestError(
            f"A binary embedding needs a multiple of 8 dimensions, not {width}.", "embedding_types"
        )
    model_limit = checker.max_tokens(spec)
    limit = min(body.max_tokens or model_limit, model_limit)
    options = InputOptions(
        truncate_to=None if body.truncate == "NONE" else limit,
        truncation_side="left" if body.truncate == "START" else "right",
        priority=body.priority,
        allows_pieces=True,
    )
    prefix = prompt_prefix(checker.model, body.input_type)
    prompts = prepare_inputs(engine, texts, spec, options, prefix=prefix, param=param)
    if (longest := max(len(prompt.tokens) for prompt in prompts)) > limit:
        raise RequestError(
            f"An input has {longest} tokens, but max_tokens is {limit} and truncate is NONE.",
            "max_tokens",
        )
    # The reply repeats the texts, and its JSON is a second copy.
    reserve_memory(2 * sum(map(len, body.texts or ())), what="texts", param="texts")
    return prompts


def _texts(body: CohereEmbedRequest) -> tuple[str, list[str]]:
    """Returns the name of the field that holds the inputs, and their texts."""
    given = [name for name in ("texts", "images", "inputs") if getattr(body, name) is not None]
    if len(given) != 1:
        raise RequestError("The request needs exactly one of texts, images and inputs.", "texts")
    (param,) = given
    if param == "images":
        raise RequestError("images is not supported, since no image is pooled.", param)
    items = getattr(body, param)
    body.inputs = None
    check_count(items, param)
    return param, score_texts(items, param)
