"""The request bodies of the pooling routes. Unknown fields are ignored.

A field whose type is `Any` may hold megabytes in several forms, and is checked as it is read.
"""

from typing import Annotated, Any, Literal

import msgspec

from stoker.contract.pooling import PoolingTask
from stoker.engine.pooling.tokenizing import InputOptions

EmbedDtype = Literal["float32", "float16", "bfloat16", "fp8_e4m3", "fp8_e5m2"]
Endianness = Literal["native", "big", "little"]
CohereType = Literal["float", "base64", "binary", "ubinary"]


class PoolingRouteRequest(msgspec.Struct, kw_only=True):
    """The fields of every pooling route."""

    model: str | None = None
    request_id: str | None = None
    priority: int = 0
    cache_salt: str = ""


class TokenizedRequest(PoolingRouteRequest, kw_only=True):
    """The fields of every pooling route but Cohere's /v2/embed."""

    use_activation: bool | None = None
    add_special_tokens: bool | None = None
    truncate_prompt_tokens: int | None = None
    truncation_side: Literal["left", "right"] = "right"
    chat_template_kwargs: dict[str, Any] = {}

    def input_options(self) -> InputOptions:
        return InputOptions(
            add_special_tokens=self.add_special_tokens,
            truncate_to=self.truncate_prompt_tokens,
            truncation_side=self.truncation_side,
            priority=self.priority,
        )


class ClassifyRequest(TokenizedRequest, kw_only=True):
    input: Any = None
    messages: Any = None
    add_generation_prompt: bool = False
    continue_final_message: bool = False
    chat_template: str | None = None


class EmbeddingRequest(ClassifyRequest, kw_only=True):
    dimensions: int | None = None
    input_type: str | None = None
    encoding_format: Literal["float", "base64", "bytes", "bytes_only"] = "float"
    embed_dtype: EmbedDtype = "float32"
    endianness: Endianness = "native"


class PoolingRequest(EmbeddingRequest, kw_only=True):
    task: PoolingTask | None = None


class PairsRequest(TokenizedRequest, kw_only=True):
    """The fields that /score and /rerank share."""

    instruction: str | None = None
    max_tokens_per_query: int = 0
    max_tokens_per_doc: int = 0


class ScoreRequest(PairsRequest, kw_only=True):
    queries: Any = None
    documents: Any = None
    items: Any = None
    text_1: Any = None
    text_2: Any = None
    data_1: Any = None
    data_2: Any = None


class RerankRequest(PairsRequest, kw_only=True):
    query: Any
    documents: Any
    top_n: Annotated[int, msgspec.Meta(ge=0)] = 0
    return_documents: bool = True


class CohereEmbedRequest(PoolingRouteRequest, kw_only=True):
    texts: list[str] | None = None
    inputs: list[dict[str, Any]] | None = None
    images: list[str] | None = None
    input_type: str | None = None
    output_dimension: int | None = None
    embedding_types: list[CohereType] = []
    truncate: Literal["NONE", "START", "END"] = "END"
    max_tokens: Annotated[int, msgspec.Meta(gt=0)] | None = None
