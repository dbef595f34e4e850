"""From what a caller sent to tokens and parameters that the worker can trust."""

import copy
from collections.abc import Collection, Sequence
from functools import lru_cache
from itertools import islice
from typing import Any, NamedTuple

import msgspec

from stoker.contract.budget import Budget, stop_if_client_left
from stoker.contract.errors import PromptTooLongError, RequestError, short_repr
from stoker.contract.messages import Capacity, ConstraintSpec, ImageTile
from stoker.contract.params import SamplingParams, number, token_ids
from stoker.contract.settings import Settings
from stoker.engine.prepare.constraints import ConstraintBuilder
from stoker.media.images import SourceImage
from stoker.media.processor import Vision, keep
from stoker.text.formats import Formats, Stage
from stoker.tokenizer.tokenizer import Tokenizer
from stoker.tokenizer.windows import WindowedTokenizer

# A text with fewer characters than this per token of context is simply tokenised.
_PLAUSIBLE_CHARACTERS = 16
MAX_TEXT_LENGTH = 2**23  # characters, unless the context is so long that more are plausible
# Rendering takes about 1 KiB for each message. A context with room for more raises the limit.
MAX_MESSAGES = 2**17
_TOKENS_PER_MESSAGE = 4  # about the fewest, with its role and markers
# Agents shorten a history by the count in the error, so it is exact up to this many contexts.
_COUNTED_CONTEXTS = 2
_IDS_AT_ONCE = 1 << 16  # checked in one call, during which no other thread runs


class Prompt(NamedTuple):
    tokens: list[int]
    text: str | None  # None if it came as ids, or was truncated
    params: SamplingParams  # with `max_tokens` set to fit the context
    stop_tokens: list[int]
    image_tiles: list[ImageTile] = []  # noqa: RUF012
    images: Sequence[SourceImage] = ()  # what the pictures were made from
    constraint: ConstraintSpec | None = None
    bad_words: list[list[int]] = []  # noqa: RUF012
    visible: frozenset[int] = frozenset()  # special tokens that the reply's text keeps
    priority: int = 0


class PromptChecker:
    """Safe to use from any thread, so that long prompts are tokenised off the event loop."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        vision: Vision,
        formats: Formats,
        settings: Settings,
        plan: Capacity,
        end_tokens: set[int],
    ) -> None:
        self._tokenizer, self._vision, self._settings = tokenizer, vision, settings
        self._vocab_size, self._max_model_len = plan.vocab_size, plan.max_model_len
        self.max_logprobs = plan.vocab_size if settings.max_logprobs < 0 else settings.max_logprobs
        self.end_tokens = {token for token in end_tokens if 0 <= token < plan.vocab_size}
        self.constraints = ConstraintBuilder(tokenizer, formats, plan.vocab_size, self.end_tokens)
        self.windows = WindowedTokenizer(tokenizer)
        self._decoding = Budget.beside_cache(plan.cache_bytes)  # for the photos being decoded
        self._bad_words = lru_cache(4)(self._encode_bad_words)  # many prompts may share a list

    def check(
        self,
        source: Any,
        params: SamplingParams,
        photos: Sequence[SourceImage] = (),
        *,
        add_special_tokens: bool = True,
        truncate_to: int | None = None,
        truncation_side: str = "left",
        stage: Stage | None = None,
        grammar_field: str = "structured_outputs",
        priority: int = 0,
    ) -> Prompt:
        """`source` is text or token ids. `truncate_to` of -1 means as many as fit.

        `stage` is where the reply begins, if a parser is going to split off its reasoning.
        """
        stop_if_client_left()
        room = self._max_model_len - (params.max_tokens != 0)
        text = source if isinstance(source, str) else None
        most = None
        if truncate_to is not None:
            most = number("truncate_prompt_tokens", truncate_to, int, -1, self._max_model_len)
            most = room if most == -1 else min(most, room)
        if text is not None:
            must_fit = most is None
            tokens = self.encode(text, add_special_tokens=add_special_tokens, must_fit=must_fit)
        elif isinstance(source, list) and len(source) > room and not photos:
            # A list that cannot fit is not copied. One token too many has it truncated below.
            if most is None:
                self._check_length(len(source), room)
            part = source[-room - 1 :] if truncation_side == "left" else source[: room + 1]
            tokens = token_ids("prompt", part)
        else:
            tokens = token_ids("prompt", source)
        tokens, placed = self._vision.place(tokens, photos, may_be_expanded=text is None)
        if most is not None and len(tokens) > most:
            start = len(tokens) - most if truncation_side == "left" else 0
            start, end, placed = keep(placed, start, start + most)
            tokens, text = tokens[start:end], None
        if not tokens:
            raise RequestError("The prompt has no tokens.", "prompt")
        self._check_length(len(tokens), room)

        self.check_ids("prompt", tokens)
        for name in ("logit_bias", "allowed_token_ids", "stop_token_ids", "logprob_token_ids"):
            self.check_ids(name, getattr(params, name) or ())
        for name in ("logprobs", "prompt_logprobs"):
            number(name, getattr(params, name) or 0, int, 0, self.max_logprobs)
        stops = self.stop_tokens(params)
        bad_words = self._bad_words(tuple(params.bad_words or ()))
        self._check_a_token_is_left(params, stops, bad_words)

        left = self._max_model_len - len(tokens)
        most = left if params.max_tokens is None else min(left, params.max_tokens)
        fitted = copy.copy(params)
        fitted.max_tokens, fitted.min_tokens = most, min(params.min_tokens, most)
        compact = self._settings.structured_outputs_config.get("disable_any_whitespace")
        if compact and (wanted := params.structured_outputs):
            fitted.structured_outputs = msgspec.structs.replace(wanted, disable_any_whitespace=True)
        constraint = self.constraints.build(fitted, tokens, stage, grammar_field)
        return Prompt(
            *(tokens, text, fitted, stops),
            image_tiles=self._vision.image_tiles(tokens, placed, self._decoding),
            images=[each.photo for each in placed],
            constraint=constraint,
            bad_words=bad_words,
            visible=self.constraints.marker_tokens if constraint else frozenset(),
            priority=number("priority", priority, int, -(2**63), 2**63 - 1),
        )

    def encode(self, text: str, *, add_special_tokens: bool, must_fit: bool = False) -> list[int]:
        """With `must_fit`, a text that is far too long for the context is not read to its end."""
        context = self._max_model_len
        self.check_characters(len(text), must_fit=must_fit)
        tokens, numbers = list[int](), dict[int, int]()
        for part in self.windows.encode(text, add_special_tokens=add_special_tokens):
            if must_fit and len(tokens) > _COUNTED_CONTEXTS * context:
                raise PromptTooLongError(len(tokens), context, "at least ")
            # Equal ids share one object, so that a token takes 8 bytes and not 40.
            tokens += map(numbers.setdefault, part, part)
        return tokens

    def check_characters(self, characters: int, *, must_fit: bool = False) -> None:
        """Refuses a text by its length alone, if it is over the limit or could never fit."""
        context = self._max_model_len
        plausible = _PLAUSIBLE_CHARACTERS * context
        limit = max(MAX_TEXT_LENGTH, plausible)
        if characters > (plausible if must_fit else limit):
            self._check_length(characters // self._tokenizer.longest_token, context, "at least ")
        if characters > limit:
            raise RequestError(
                f"This model's maximum context length is {context} tokens, and the prompt's "
                f"{characters} characters are more than the {limit} that are tokenised.",
                "prompt",
            )

    def check_messages(self, messages: int, param: str = "messages") -> None:
        """Refuses a conversation by its number of messages, before they are copied."""
        context = self._max_model_len
        if messages > (limit := max(MAX_MESSAGES, context // _TOKENS_PER_MESSAGE)):
            raise RequestError(
                f"This model's maximum context length is {context} tokens, and the conversation's "
                f"{messages} messages are more than the {limit} that are rendered.",
                param,
            )

    def check_length(self, tokens: int) -> None:
        """Refuses a prompt of so many tokens if it leaves no room for a reply."""
        self._check_length(tokens, self._max_model_len - 1)

    def stop_tokens(self, params: SamplingParams) -> list[int]:
        """A grammar that is complete has no other way to end than with an end token."""
        ends = not params.ignore_eos or params.structured_outputs
        return sorted({*(params.stop_token_ids or ()), *(self.end_tokens if ends else ())})

    def check_ids(self, name: str, ids: Collection[int]) -> None:
        """The one range check for every field that carries token ids."""
        remaining = iter(ids)
        while part := list(islice(remaining, _IDS_AT_ONCE)):
            for token in (min(part), max(part)):
                if not 0 <= token < self._vocab_size:
                    raise RequestError(
                        f"{name} holds the token id {short_repr(token)}, but the vocabulary runs from "
                        f"0 to {self._vocab_size - 1}.",
                        name,
                    )

    def _check_length(self, tokens: int, room: int, bound: str = "") -> None:
        if tokens > room:
            raise PromptTooLongError(tokens, self._max_model_len, bound)

    def _encode_bad_words(self, words: tuple[str, ...]) -> list[list[int]]:
        """Each word as it is spelt at the start of a text, and after a space."""
        spellings = {lead + (word.lstrip() or word) for word in words for lead in ("", " ")}
        runs = [self._tokenizer.encode(each, add_special_tokens=False) for each in spellings]
        return sorted(run for run in runs if run and max(run) < self._vocab_size)

    def _check_a_token_is_left(
        self, params: SamplingParams, stops: list[int], bad_words: list[list[int]]
    ) -> None:
        allowed = params.allowed_token_ids or range(self._vocab_size)
        banned = {run[0] for run in bad_words if len(run) == 1}
        if all(token in banned for token in allowed):
            raise RequestError("bad_words bans every allowed token.", "bad_words")
        banned.update(stops)
        if params.min_tokens and all(token in banned for token in allowed):
            raise RequestError(
                "Every allowed token would stop the reply, which min_tokens forbids.", "min_tokens"
            )
