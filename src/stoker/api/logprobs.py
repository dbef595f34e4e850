"""Log-probabilities as OpenAI's dialects list them."""

from stoker.api.http import Json
from stoker.engine.choice import Choice
from stoker.text.tokenizer import Tokenizer


def finite(logprob: float) -> float:
    """JSON has no infinity."""
    return max(logprob, -9999.0)


def label(tokenizer: Tokenizer, token: int, as_id: bool) -> str:
    return f"token_id:{token}" if as_id else tokenizer.token_text(token)


def logprob_entries(
    tokenizer: Tokenizer, choice: Choice, span: slice, as_ids: bool = False
) -> list[Json]:
    """None, if the request asked for none."""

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
