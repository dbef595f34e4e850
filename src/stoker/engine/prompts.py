"""From what a caller sent to tokens and parameters that the worker can trust."""

import copy
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from stoker.contract.errors import RequestError, brief
from stoker.contract.messages import Picture
from stoker.contract.params import SamplingParams, number, token_ids
from stoker.text.images import Photo
from stoker.text.tokenizer import Tokenizer
from stoker.text.vision import Vision, keep

# A text with fewer characters than this per token of context is simply tokenised.
_PLAUSIBLE_CHARACTERS = 16


class Prompt(NamedTuple):
    tokens: list[int]
    text: str | None  # None if it came as ids, or was truncated
    params: SamplingParams  # with `max_tokens` set to fit the context
    stop_tokens: list[int]
    pictures: list[Picture]


class PromptChecker:
    """Safe to use from any thread, so that long prompts are tokenised off the event loop."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        vision: Vision,
        vocab_size: int,
        max_model_len: int,
        end_tokens: set[int],
    ) -> None:
        self._tokenizer = tokenizer
        self._vision = vision
        self._vocab_size = vocab_size
        self._max_model_len = max_model_len
        self.end_tokens = {token for token in end_tokens if 0 <= token < vocab_size}

    def check(
        self,
        source: Any,
        params: SamplingParams,
        photos: Sequence[Photo] = (),
        *,
        add_special_tokens: bool = True,
        truncate_to: int | None = None,
        truncation_side: str = "left",
    ) -> Prompt:
        """`source` is text or token ids. `truncate_to` of -1 means as many as fit."""
        room = self._max_model_len - (params.max_tokens != 0)
        text = source if isinstance(source, str) else None
        if text is None:
            tokens = token_ids("prompt", source)
        else:
            if truncate_to is None and len(text) > _PLAUSIBLE_CHARACTERS * room:
                self._check_length(len(text) // self._tokenizer.longest_token, room, "at least ")
            tokens = self._tokenizer.encode(text, add_special_tokens=add_special_tokens)
        tokens, placed = self._vision.place(tokens, photos, may_be_expanded=text is None)
        if truncate_to is not None:
            most = number("truncate_prompt_tokens", truncate_to, int, -1, self._max_model_len)
            most = room if most == -1 else min(most, room)
            if len(tokens) > most:
                start = len(tokens) - most if truncation_side == "left" else 0
                start, end, placed = keep(placed, start, start + most)
                tokens, text = tokens[start:end], None
        if not tokens:
            raise RequestError("The prompt has no tokens.", "prompt")
        self._check_length(len(tokens), room)

        self.check_ids("prompt", tokens)
        for name in ("logit_bias", "allowed_token_ids", "stop_token_ids"):
            self.check_ids(name, getattr(params, name) or ())
        stops = {*(params.stop_token_ids or ()), *(() if params.ignore_eos else self.end_tokens)}
        allowed = params.allowed_token_ids or range(self._vocab_size)
        if params.min_tokens and all(token in stops for token in allowed):
            raise RequestError(
                "Every allowed token would stop the reply, which min_tokens forbids.", "min_tokens"
            )
        left = self._max_model_len - len(tokens)
        most = left if params.max_tokens is None else min(left, params.max_tokens)
        fitted = copy.copy(params)
        fitted.max_tokens, fitted.min_tokens = most, min(params.min_tokens, most)
        return Prompt(tokens, text, fitted, sorted(stops), self._vision.pictures(tokens, placed))

    def check_ids(self, name: str, ids: Collection[int]) -> None:
        """The one range check for every field that carries token ids."""
        for token in (min(ids, default=0), max(ids, default=0)):
            if not 0 <= token < self._vocab_size:
                raise RequestError(
                    f"{name} holds the token id {brief(token)}, but the vocabulary runs from 0 to "
                    f"{self._vocab_size - 1}.",
                    name,
                )

    def _check_length(self, tokens: int, room: int, bound: str = "") -> None:
        if tokens > room:
            # Agents look for "maximum context length is N tokens" before they shorten a history.
            raise RequestError(
                f"This model's maximum context length is {self._max_model_len} tokens. However, "
                f"your prompt has {bound}{tokens} tokens, which leaves no room for a reply.",
                "prompt",
            )
