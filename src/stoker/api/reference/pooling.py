"""The replies of the pooling routes, and the forms of their inputs. These types only describe."""

from typing import Literal

from msgspec import UNSET, Struct, UnsetType

from stoker.api.reference.inputs import ChatMessage, TextPart
from stoker.api.reference.replies import Envelope, Usage

Values = list[float | list[float]] | str  # a vector, a row for each token, or base64


class EmbeddingRow(Struct):
    index: int
    object: Literal["embedding"]
    embedding: Values


class Embeddings(Envelope):
    object: Literal["list"]
    data: list[EmbeddingRow]
    usage: Usage


class PoolingRow(Struct):
    index: int
    object: Literal["pooling"]
    data: Values


class PoolingResults(Envelope):
    object: Literal["list"]
    data: list[PoolingRow]
    usage: Usage


class Classification(Struct):
    index: int
    label: str
    probs: list[float]
    num_classes: int


class Classifications(Envelope):
    object: Literal["list"]
    data: list[Classification]
    usage: Usage


class PairScore(Struct):
    index: int
    object: Literal["score"]
    score: float


class PairScores(Envelope):
    object: Literal["list"]
    data: list[PairScore]
    usage: Usage


class RankedText(Struct):
    text: str


class RankedDocument(Struct):
    index: int
    relevance_score: float
    document: RankedText | UnsetType = UNSET


class RankingUsage(Struct):
    prompt_tokens: int
    total_tokens: int


class Ranking(Struct):
    id: str
    model: str
    usage: RankingUsage
    results: list[RankedDocument]


class CohereVectors(Struct, rename={"floats": "float"}):
    floats: list[list[float]] | UnsetType = UNSET
    base64: list[str] | UnsetType = UNSET
    binary: list[list[int]] | UnsetType = UNSET
    ubinary: list[list[int]] | UnsetType = UNSET


class CohereVersion(Struct):
    version: Literal["2"]


class CohereUnits(Struct):
    input_tokens: int
    image_tokens: Literal[0]


class CohereMeta(Struct):
    api_version: CohereVersion
    billed_units: CohereUnits


class CohereEmbeddings(Struct):
    id: str
    embeddings: CohereVectors
    meta: CohereMeta
    response_type: Literal["embeddings_by_type"]
    texts: list[str] | UnsetType = UNSET


class TextInParts(Struct):
    content: list[TextPart]


_ScoreTexts = str | TextInParts | list[str | TextInParts]
_SCORE_FIELDS = ("queries", "documents", "items", "text_1", "text_2", "data_1", "data_2")

# This adds to `inputs.FIELD_TYPES`.
FIELD_TYPES: dict[tuple[str, str], object] = {
    ("ClassifyRequest", "input"): str | list[int | str | list[int]] | None,
    ("ClassifyRequest", "messages"): list[ChatMessage | list[ChatMessage]] | None,
    **{("ScoreRequest", name): _ScoreTexts | None for name in _SCORE_FIELDS},
    ("RerankRequest", "query"): str | TextInParts,
    ("RerankRequest", "documents"): _ScoreTexts,
    ("CohereEmbedRequest", "inputs"): list[TextInParts] | None,
}
