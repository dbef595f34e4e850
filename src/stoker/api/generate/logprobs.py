"""Formats logprobs for OpenAI's dialects. A `Score` has a token's logprob and its alternatives."""

from collections.abc import Callable
from typing import Any

from stoker.api.web.http import Json
from stoker.api.web.lazy_json import long_list
from stoker.engine.outputs import Logprob, logprob_table
from stoker.engine.request_state import RequestState
from stoker.tokenizer.tokenizer import Tokenizer

_LOWEST_LOGPROB = -9999.0
_VALUES_PER_ENTRY = 4  # about how many numbers and strings one token's JSON has


def finite_logprob(logprob: float) -> float:
    """Replaces minus infinity, which JSON cannot hold, by the value that vLLM uses."""
    return max(logprob, _LOWEST_LOGPROB)


def token_label(tokenizer: Tokenizer, token: int, *, as_id: bool) -> str:
    return f"token_id:{token}" if as_id else tokenizer.token_text(token)


def logprob_entries(
    tokenizer: Tokenizer, choice: RequestState, span: slice, *, as_ids: bool = False
) -> list[Json]:
    """Returns chat's entry for each token of the span, or [] if no logprobs were asked for."""

    def entry(token: int, logprob: float) -> Json:
        return {
            "token": token_label(tokenizer, token, as_id=as_ids),
            "logprob": finite_logprob(logprob),
            "bytes": list(tokenizer.token_bytes(token)),
        }

    return [
        entry(token, score.logprob) | {"top_logprobs": [entry(*pair) for pair in score.best]}
        for token, score in zip(choice.tokens[span], choice.scores[span], strict=False)
    ]


def scored_token_list(
    choice: RequestState, span: slice, make_entries: Callable[[slice], list[Any]]
) -> Any:
    """Returns a `long_list` with an entry for each token of the span that has logprobs.

    `make_entries` is given slices of the choice's tokens.
    """
    positions = range(len(choice.scores))[span]
    params = choice.prompt.params
    num_alternatives = len(params.logprob_token_ids or ()) or params.logprobs or 0

    def make_slice(within_span: slice) -> list[Any]:
        selected = positions[within_span]
        return make_entries(slice(selected.start, selected.stop))

    values_per_item = _VALUES_PER_ENTRY * (1 + num_alternatives)
    return long_list(len(positions), make_slice, values_per_item=values_per_item)


def prompt_logprobs_list(tokenizer: Tokenizer, choice: RequestState) -> Any:
    """Returns vLLM's `prompt_logprobs` as a `long_list`. The first token's entry is None."""
    tokens = choice.prompt.tokens
    scores = choice.prompt_scores  # `scores[i]` belongs to `tokens[i + 1]`.
    params = choice.prompt.params

    def make_slice(span: slice) -> list[dict[int, Logprob] | None]:
        tables: list[dict[int, Logprob] | None] = [None] if span.start == 0 else []
        first = max(1, span.start)
        span_scores = scores[first - 1 : span.stop - 1]
        for token, score in zip(tokens[first : span.stop], span_scores, strict=False):
            table = logprob_table(tokenizer.token_text, token, score)
            for entry in table.values():
                entry.logprob = finite_logprob(entry.logprob)
            tables.append(table)
        return tables

    return long_list(
        1 + len(scores),
        make_slice,
        values_per_item=_VALUES_PER_ENTRY * (1 + (params.prompt_logprobs or 0)),
        is_repeated=params.n > 1,
    )
