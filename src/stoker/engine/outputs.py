"""The results of generation in the Python API, under vLLM's names."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from stoker.contract.messages import Score
from stoker.lora.request import LoRARequest


@dataclass
class Logprob:
    logprob: float
    rank: int | None = None  # 1 for the most likely token
    decoded_token: str | None = None  # None under `detokenize=False`


SampleLogprobs: TypeAlias = list[dict[int, Logprob]]  # each position's, by token id
PromptLogprobs: TypeAlias = list[dict[int, Logprob] | None]  # the first token has none


@dataclass
class CompletionOutput:
    """One of the `n` replies to a prompt."""

    index: int
    text: str
    token_ids: list[int]
    cumulative_logprob: float | None
    logprobs: SampleLogprobs | None
    finish_reason: str | None = None
    stop_reason: int | str | None = None
    lora_request: LoRARequest | None = field(default=None, compare=False)
    # Under `enable_return_routed_experts`, a finished output has a NumPy array here.
    routed_experts: Any = field(default=None, compare=False)

    def finished(self) -> bool:
        return self.finish_reason is not None


@dataclass
class RequestStateStats:
    """A request's timing. Each `_ts` is a reading of `time.monotonic()`, or 0 until it happens."""

    num_generation_tokens: int = 0
    arrival_time: float = 0.0  # a reading of `time.time()`
    queued_ts: float = 0.0
    scheduled_ts: float = 0.0
    first_token_ts: float = 0.0
    last_token_ts: float = 0.0
    first_token_latency: float = 0.0  # seconds


@dataclass
class RequestOutput:
    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    prompt_logprobs: PromptLogprobs | None
    outputs: list[CompletionOutput]
    finished: bool
    metrics: RequestStateStats | None = field(default=None, compare=False)
    lora_request: LoRARequest | None = None
    encoder_prompt: None = None  # only encoder-decoder models would have these two
    encoder_prompt_token_ids: None = None
    num_cached_tokens: int = 0


def logprob_table(
    token_text: Callable[[int], str] | None, token: int, score: Score
) -> dict[int, Logprob]:
    """Returns one position's logprobs by token id: the token itself, then its alternatives."""
    entries = {token: (score.logprob, score.rank)}
    ranks = score.ranks or itertools.count(1)  # the top alternatives come in order of rank
    for (alternative, logprob), rank in zip(score.best, ranks, strict=False):
        entries[alternative] = (logprob, rank)
    return {
        token_id: Logprob(logprob, rank, token_text(token_id) if token_text else None)
        for token_id, (logprob, rank) in entries.items()
    }
