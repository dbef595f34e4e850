"""Rebuilds a choice from a reply of /inference/v1/generate, as if this engine had generated it."""

import contextlib
from typing import Annotated

import msgspec

from stoker.api.generate.reader import ChoiceReader, ChoiceUpdate
from stoker.api.web.http import Json
from stoker.contract.budget import Budget, borrowed, stop_if_client_left
from stoker.contract.errors import RequestError
from stoker.contract.messages import FinishReason, Score, StepOutput
from stoker.contract.messages import Request as WorkerRequest
from stoker.contract.params import MAX_CHOICES
from stoker.engine.engine import Engine
from stoker.engine.prepare.prompts import Prompt
from stoker.engine.request_state import RequestState
from stoker.text.replies.parser import ReplyShape

# Replaying is plain Python. Several long replays at once would be no quicker, and the event loop
# would have to win the GIL from each of them, so they take turns.
_LONG_REPLAY_TOKENS = 4096
_LONG_REPLAYS = Budget.of_turns(1)
_MAX_ID_DIGITS = 11


class TokenScore(msgspec.Struct):
    token_id: int
    logprob: float
    rank: int = 0
    top_logprobs: "list[TokenScore]" = []


class TokenScores(msgspec.Struct):
    content: list[TokenScore] | None = None


class PromptScore(msgspec.Struct):
    logprob: float
    rank: int = 0


class GeneratedChoice(msgspec.Struct):
    index: Annotated[int, msgspec.Meta(ge=0, lt=MAX_CHOICES)] = 0
    token_ids: list[int] | None = None
    finish_reason: FinishReason | None = None
    stop_reason: int | str | None = None
    logprobs: TokenScores | None = None


class Generated(msgspec.Struct):
    choices: Annotated[list[GeneratedChoice], msgspec.Meta(max_length=MAX_CHOICES)]
    request_id: str | None = None
    usage: Json | None = None
    prompt_logprobs: list[dict[str, PromptScore] | None] | None = None


def replay(
    engine: Engine,
    prompt: Prompt,
    reply: Generated,
    generated: GeneratedChoice,
    *,
    index: int,
    shape: ReplyShape,
    earlier_tokens: list[int],
) -> ChoiceUpdate:
    """Returns the update that `generated`, which is one of the reply's choices, stands for.

    `earlier_tokens` came in earlier chunks. They only bring the detokenizer and parser up to date.
    """
    tokens = generated.token_ids or []
    scores = _generated_scores(generated)
    prompt_scores = _prompt_scores(prompt, reply)
    stop_if_client_left()
    alternatives = [token for score in scores + prompt_scores for token, _ in score.best]
    engine.prompt_checker.check_ids("token_ids", earlier_tokens + tokens + alternatives)

    lacks_logprobs = prompt.params.logprobs is not None and len(scores) != len(tokens)
    lacks_prompt_logprobs = (
        prompt.params.prompt_logprobs is not None
        and not earlier_tokens  # Only a stream's first chunk has them.
        and len(prompt_scores) != len(prompt.tokens) - 1
    )
    if lacks_logprobs or lacks_prompt_logprobs:
        raise RequestError("The request asks for log-probabilities that were not generated.")

    choice = _empty_choice(engine, prompt, index, generated.stop_reason)
    reader = ChoiceReader(index, choice, shape)
    is_long = len(earlier_tokens) + len(tokens) > _LONG_REPLAY_TOKENS
    with borrowed(_LONG_REPLAYS) if is_long else contextlib.nullcontext():
        if earlier_tokens:
            # These scores are never shown. They keep the later ones at their tokens' positions.
            placeholders = [Score(logprob=0, rank=0, best=[])] * len(earlier_tokens)
            choice.add_output(StepOutput(id=0, tokens=earlier_tokens, scores=placeholders))
            reader.read()
        if not choice.finish_reason:
            output = StepOutput(
                id=0,
                tokens=tokens,
                scores=scores,
                prompt_scores=prompt_scores,
                finish_reason=generated.finish_reason,
            )
            choice.add_output(output)
        if choice.stop_reason is None:
            choice.stop_reason = generated.stop_reason
        return reader.read()


def _empty_choice(
    engine: Engine, prompt: Prompt, index: int, stop_reason: int | str | None
) -> RequestState:
    """Returns a choice that no worker runs. It hides the stop string or token that ended it."""
    params = prompt.params.clone()
    params.n = max(params.n, index + 1)
    if isinstance(stop_reason, str) and stop_reason and not params.stop:
        params.stop = [stop_reason]
    stop_tokens = list(prompt.stop_tokens)
    if isinstance(stop_reason, int):
        stop_tokens.append(stop_reason)
    request = WorkerRequest(
        id=0,
        tokens=prompt.tokens,
        prompt_length=len(prompt.tokens),
        params=params,
        seed=0,
        stop_tokens=stop_tokens,
    )
    return RequestState(
        request, prompt._replace(params=params), engine.tokenizer, notify=lambda: None
    )


def _generated_scores(generated: GeneratedChoice) -> list[Score]:
    entries = generated.logprobs.content if generated.logprobs else None
    return [
        Score(
            logprob=entry.logprob,
            rank=entry.rank,
            best=[(other.token_id, other.logprob) for other in entry.top_logprobs],
            ranks=[other.rank for other in entry.top_logprobs],
        )
        for entry in entries or ()
    ]


def _prompt_scores(prompt: Prompt, reply: Generated) -> list[Score]:
    """Returns a score for each prompt token that the reply's `prompt_logprobs` covers."""
    num_alternatives = prompt.params.prompt_logprobs or 0
    scores = []
    for token, table in zip(prompt.tokens, reply.prompt_logprobs or (), strict=False):
        if not table or str(token) not in table:
            continue
        by_rank = sorted(table.items(), key=lambda item: item[1].rank)
        best = [
            (int(key), entry.logprob)
            for key, entry in by_rank[:num_alternatives]
            if key.isdecimal() and len(key) <= _MAX_ID_DIGITS
        ]
        actual = table[str(token)]
        scores.append(Score(logprob=actual.logprob, rank=actual.rank, best=best))
    return scores
