"""The results that `LLM` returns, under vLLM's names."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass

from stoker.contract.messages import Score
from stoker.engine.request_state import RequestState
from stoker.tokenizer.tokenizer import Tokenizer


@dataclass
class Logprob:
    logprob: float
    rank: int
    decoded_token: str


@dataclass
class CompletionOutput:
    index: int
    text: str
    token_ids: list[int]
    cumulative_logprob: float | None
    logprobs: list[dict[int, Logprob]] | None
    finish_reason: str | None
    stop_reason: int | str | None

    def finished(self) -> bool:
        return self.finish_reason is not None


@dataclass
class RequestOutput:
    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    prompt_logprobs: list[dict[int, Logprob] | None] | None
    outputs: list[CompletionOutput]
    finished: bool
    num_cached_tokens: int


def logprob_table(tokenizer: Tokenizer, token: int, score: Score) -> dict[int, Logprob]:
    """Returns one position's logprobs by token id: the token itself, then its alternatives."""
    entries = {token: (score.logprob, score.rank)}
    ranks = score.ranks or itertools.count(1)  # the top alternatives come in order of rank
    for (alternative, logprob), rank in zip(score.best, ranks, strict=False):
        entries[alternative] = (logprob, rank)
    return {
        token_id: Logprob(logprob, rank, tokenizer.token_text(token_id))
        for token_id, (logprob, rank) in entries.items()
    }


def request_output(tokenizer: Tokenizer, states: list[RequestState]) -> RequestOutput:
    """Returns the result for one prompt, given the finished requests of its `n` choices."""
    first = states[0]
    prompt_logprobs: list[dict[int, Logprob] | None] | None = None
    if first.prompt.params.prompt_logprobs is not None:
        tables = _logprob_tables(tokenizer, first.prompt.tokens[1:], first.prompt_scores)
        prompt_logprobs = [None, *tables]  # nothing predicts the first token
    return RequestOutput(
        request_id=str(first.request.id),
        prompt=first.prompt.text,
        prompt_token_ids=first.prompt.tokens,
        prompt_logprobs=prompt_logprobs,
        outputs=[_completion_output(tokenizer, index, state) for index, state in enumerate(states)],
        finished=True,
        num_cached_tokens=first.cached_tokens,
    )


def _completion_output(tokenizer: Tokenizer, index: int, state: RequestState) -> CompletionOutput:
    cumulative_logprob = None
    logprobs = None
    if state.prompt.params.logprobs is not None:
        cumulative_logprob = sum(score.logprob for score in state.scores)
        logprobs = _logprob_tables(tokenizer, state.tokens, state.scores)
    return CompletionOutput(
        index=index,
        text=state.text,
        token_ids=state.tokens,
        cumulative_logprob=cumulative_logprob,
        logprobs=logprobs,
        finish_reason=state.finish_reason,
        stop_reason=state.stop_reason,
    )


def _logprob_tables(
    tokenizer: Tokenizer, tokens: list[int], scores: Iterable[Score]
) -> list[dict[int, Logprob]]:
    pairs = zip(tokens, scores, strict=False)  # a request that failed may lack some scores
    return [logprob_table(tokenizer, token, score) for token, score in pairs]
