"""What `LLM` returns, under vLLM's names."""

import itertools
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
    """The token itself first, then the best alternatives."""
    entries = {token: (score.logprob, score.rank)}
    ranked = zip(score.best, score.ranks or itertools.count(1), strict=False)
    entries |= {other: (logprob, rank) for (other, logprob), rank in ranked}
    return {key: Logprob(*entry, tokenizer.token_text(key)) for key, entry in entries.items()}


def prompt_logprobs(tokenizer: Tokenizer, choice: RequestState) -> list[dict[int, Logprob] | None]:
    pairs = zip(choice.prompt.tokens[1:], choice.prompt_scores, strict=False)
    return [None, *(logprob_table(tokenizer, token, score) for token, score in pairs)]


def request_output(tokenizer: Tokenizer, choices: list[RequestState]) -> RequestOutput:
    """For the finished choices of one prompt."""
    first = choices[0]
    params = first.prompt.params
    outputs = []
    for index, choice in enumerate(choices):
        tables = [
            logprob_table(tokenizer, *p) for p in zip(choice.tokens, choice.scores, strict=False)
        ]
        scored = params.logprobs is not None
        outputs.append(
            CompletionOutput(
                index=index,
                text=choice.text,
                token_ids=choice.tokens,
                cumulative_logprob=sum(score.logprob for score in choice.scores)
                if scored
                else None,
                logprobs=tables if scored else None,
                finish_reason=choice.finish_reason,
                stop_reason=choice.stop_reason,
            )
        )
    return RequestOutput(
        request_id=str(first.request.id),
        prompt=first.prompt.text,
        prompt_token_ids=first.prompt.tokens,
        prompt_logprobs=None
        if params.prompt_logprobs is None
        else prompt_logprobs(tokenizer, first),
        outputs=outputs,
        finished=True,
        num_cached_tokens=first.cached_tokens,
    )
