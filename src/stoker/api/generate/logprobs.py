"""Log-probabilities as OpenAI's dialects list them."""

from collections.abc import Callable
from typing import Any

from stoker.api.web.http import Json
from stoker.api.web.lazy_json import long_list
from stoker.engine.outputs import Logprob, logprob_table
from stoker.engine.request_state import RequestState
from stoker.tokenizer.tokenizer import Tokenizer


def finite(logprob: float) -> float:
    """JSON has no infinity."""
    return max(logprob, -9999.0)


def label(tokenizer: Tokenizer, token: int, as_id: bool) -> str:
    return f"token_id:{token}" if as_id else tokenizer.token_text(token)


def logprob_entries(
    tokenizer: Tokenizer, choice: RequestState, span: slice, as_ids: bool = False
) -> list[Json]:
    """The list is empty if the request asked for no log-probabilities."""

    def entry(token: int, logprob: float) -> Json:
        return {
            "token": label(tokenizer, token, as_ids),
            "logprob": finite(logprob),
            "bytes": list(tokenizer.token_bytes(token)),
        }

    return [
        entry(token, score.logprob) | {"top_logprobs": [entry(*best) for best in score.best]}
        for token, score in zip(choice.tokens[span], choice.scores[span], strict=False)
    ]


def span_list(choice: RequestState, span: slice, make: Callable[[slice], list[Any]]) -> Any:
    """A `long_list` with an item for each scored token of a span. `make` gets parts of the span."""
    places, params = range(len(choice.scores))[span], choice.prompt.params
    alternatives = len(params.logprob_token_ids or ()) or params.logprobs or 0

    def part(within: slice) -> list[Any]:
        return make(slice(places[within].start, places[within].stop))

    return long_list(len(places), part, 4 * (1 + alternatives))


def prompt_tables(tokenizer: Tokenizer, choice: RequestState) -> Any:
    """A `long_list` of vLLM's `prompt_logprobs`. The first token has no table."""
    tokens, scores, params = choice.prompt.tokens, choice.prompt_scores, choice.prompt.params

    def tables(span: slice) -> list[dict[int, Logprob] | None]:
        first = max(1, span.start)
        pairs = zip(tokens[first : span.stop], scores[first - 1 : span.stop - 1], strict=False)
        made = [logprob_table(tokenizer, token, score) for token, score in pairs]
        for table in made:
            for entry in table.values():
                entry.logprob = finite(entry.logprob)
        return [*made] if span.start else [None, *made]

    width = 4 * (1 + (params.prompt_logprobs or 0))
    return long_list(1 + len(scores), tables, width, repeated=params.n > 1)
