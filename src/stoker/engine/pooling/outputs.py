"""The results of pooling that the Python API returns, under vLLM's names."""

from dataclasses import dataclass
from typing import Any, Generic, Self, TypeVar

Output = TypeVar("Output")


@dataclass(eq=False)
class PoolingOutput:
    """`data` is a vector, or has a row for each token.

    It is a torch tensor of fp32, or a NumPy array if torch is not installed.
    """

    data: Any

    def __eq__(self, other: object) -> bool:
        return isinstance(other, PoolingOutput) and self.data.tolist() == other.data.tolist()


@dataclass
class EmbeddingOutput:
    embedding: list[float]

    @property
    def hidden_size(self) -> int:
        return len(self.embedding)

    def __repr__(self) -> str:
        return f"EmbeddingOutput(hidden_size={self.hidden_size})"


@dataclass
class ClassificationOutput:
    probs: list[float]

    @property
    def num_classes(self) -> int:
        return len(self.probs)


@dataclass
class ScoringOutput:
    score: float


@dataclass
class PoolingRequestOutput(Generic[Output]):
    """The result for one input of `LLM.encode`, whose `outputs` is a `PoolingOutput`."""

    request_id: str
    outputs: Output
    prompt_token_ids: list[int]
    num_cached_tokens: int
    finished: bool

    @classmethod
    def _like(cls, base: "PoolingRequestOutput[PoolingOutput]", outputs: Output) -> Self:
        return cls(
            base.request_id, outputs, base.prompt_token_ids, base.num_cached_tokens, base.finished
        )


class EmbeddingRequestOutput(PoolingRequestOutput[EmbeddingOutput]):
    """The result for one input of `LLM.embed`."""

    @classmethod
    def from_base(cls, base: PoolingRequestOutput[PoolingOutput]) -> Self:
        return cls._like(base, EmbeddingOutput(_vector_of(base)))


class ClassificationRequestOutput(PoolingRequestOutput[ClassificationOutput]):
    """The result for one input of `LLM.classify`."""

    @classmethod
    def from_base(cls, base: PoolingRequestOutput[PoolingOutput]) -> Self:
        return cls._like(base, ClassificationOutput(_vector_of(base)))


class ScoringRequestOutput(PoolingRequestOutput[ScoringOutput]):
    """The result for one pair of `LLM.score`."""

    @classmethod
    def from_base(cls, base: PoolingRequestOutput[PoolingOutput]) -> Self:
        values = _vector_of(base)
        if len(values) != 1:
            raise ValueError(f"A score is one value, but this result has {len(values)}.")
        return cls._like(base, ScoringOutput(values[0]))


def _vector_of(base: PoolingRequestOutput[PoolingOutput]) -> list[float]:
    if base.outputs.data.ndim != 1:
        raise ValueError("This result has a row for each token, and is not one vector.")
    return list(base.outputs.data.tolist())
