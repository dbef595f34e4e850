"""Tokenises a prompt, and checks it and its parameters against the model's limits."""

import copy
from collections.abc import Collection, Sequence
from functools import lru_cache
from itertools import islice
from typing import TYPE_CHECKING, Any, NamedTuple

import msgspec

from stoker.contract.budget import Budget, stop_if_client_left
from stoker.contract.errors import PromptTooLongError, RequestError, short_repr
from stoker.contract.messages import Capacity, ConstraintSpec, ImageTile
from stoker.contract.params import SamplingParams, StructuredOutputs, number, token_ids
from stoker.contract.pooling import PoolingModel, PoolingSpec
from stoker.contract.settings import Settings
from stoker.engine.prepare.constraints import ConstraintBuilder
from stoker.media.images import SourceImage
from stoker.media.processor import ImageProcessor, narrow_to_whole_images
from stoker.text.format_selection import Formats
from stoker.text.format_types import ReasoningPhase
from stoker.tokenizer.tokenizer import Tokenizer
from stoker.tokenizer.windows import WindowedTokenizer

if TYPE_CHECKING:
    from stoker.lora.adapter import Adapter

# A text with at most this many characters per token of context may fit, so it is always tokenised.
_PLAUSIBLE_CHARACTERS_PER_TOKEN = 16
# This limits a text's characters, unless the context is so long that more could fit.
MAX_TEXT_LENGTH = 2**23
# Rendering takes about 1 KiB for each message. A context with room for more raises the limit.
MAX_MESSAGES = 2**17
_MIN_TOKENS_PER_MESSAGE = 4  # an estimate, with the role and the template's markers
# Agents shorten a history by the token count in the error, so it is exact up to this many contexts.
_NUM_COUNTED_CONTEXTS = 2
_IDS_PER_CHECK = 1 << 16  # `min` and `max` hold the GIL, so a long list is checked in parts


class Prompt(NamedTuple):
    """A checked prompt with its parameters, which is what `Engine.submit` takes."""

    tokens: list[int]
    text: str | None  # None if it came as ids, or was truncated
    params: SamplingParams  # with `max_tokens` set to fit the context
    stop_tokens: list[int]
    image_tiles: list[ImageTile] = []  # noqa: RUF012
    images: Sequence[SourceImage] = ()  # the originals of the tiles
    constraint: ConstraintSpec | None = None
    bad_words: list[list[int]] = []  # noqa: RUF012
    visible: frozenset[int] = frozenset()  # special tokens that the reply's text keeps
    priority: int = 0
    pooling: PoolingSpec | None = None  # set by `PoolingChecker`
    adapter: "Adapter | None" = None
    needs_raw_logprobs: bool = False  # whatever --logprobs-mode says


class PromptChecker:
    """Makes `Prompt`s. Any thread may use it, so the server tokenises off the event loop."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        image_processor: ImageProcessor,
        formats: Formats,
        settings: Settings,
        capacity: Capacity,
        end_tokens: set[int],
        pooling: PoolingModel | None = None,
    ) -> None:
        vocab_size = capacity.vocab_size
        self.max_logprobs = vocab_size if settings.max_logprobs < 0 else settings.max_logprobs
        self.end_tokens = {token for token in end_tokens if 0 <= token < vocab_size}
        self.constraints = ConstraintBuilder(tokenizer, formats, vocab_size, self.end_tokens)
        self.windows = WindowedTokenizer(tokenizer)
        self._tokenizer = tokenizer
        self._image_processor = image_processor
        self._settings = settings
        self._pooling = pooling
        self._vocab_size = vocab_size
        self._max_model_len = capacity.max_model_len
        self._max_image_tokens = capacity.max_image_tokens
        self._image_decode_budget = Budget.beside_cache(capacity.cache_bytes)
        self._bad_words = lru_cache(4)(self._encode_bad_words)  # many prompts may share a list

    def check(
        self,
        source: Any,
        params: SamplingParams,
        images: Sequence[SourceImage] = (),
        *,
        add_special_tokens: bool = True,
        truncate_to: int | None = None,
        truncation_side: str = "left",
        phase: ReasoningPhase | None = None,
        grammar_field: str = "structured_outputs",
        priority: int = 0,
    ) -> Prompt:
        """Returns the prompt for `source`, which is text or token ids, or raises `RequestError`.

        A `truncate_to` of -1 means as many tokens as fit. `phase` is the part of the reply that
        comes first, if a parser is going to split off its reasoning.
        """
        stop_if_client_left()
        self.check_generates()
        # The context must have room for one output token, unless the prompt is only to be scored.
        room = self._max_model_len if params.max_tokens == 0 else self._max_model_len - 1
        if truncate_to is not None:
            asked = number("truncate_prompt_tokens", truncate_to, int, -1, self._max_model_len)
            truncate_to = room if asked == -1 else min(asked, room)

        text = source if isinstance(source, str) else None
        if text is not None:
            must_fit = truncate_to is None
            tokens = self.encode(text, add_special_tokens=add_special_tokens, must_fit=must_fit)
        elif isinstance(source, list) and len(source) > room and not images:
            # A list that cannot fit is not copied whole. One extra token triggers the truncation.
            if truncate_to is None:
                self._check_length(len(source), room)
            part = source[-room - 1 :] if truncation_side == "left" else source[: room + 1]
            tokens = token_ids("prompt", part)
        else:
            tokens = token_ids("prompt", source)
        tokens, placed = self._image_processor.place(tokens, images, may_be_expanded=text is None)
        if truncate_to is not None and len(tokens) > truncate_to:
            start = len(tokens) - truncate_to if truncation_side == "left" else 0
            start, end, placed = narrow_to_whole_images(placed, start, start + truncate_to)
            tokens = tokens[start:end]
            text = None
        if not tokens:
            raise RequestError("The prompt has no tokens.", "prompt")
        self._check_length(len(tokens), room)
        self.check_ids("prompt", tokens)

        self._check_params(params)
        stop_tokens = self.stop_tokens(params)
        bad_words = self._bad_words(tuple(params.bad_words or ()))
        self._check_some_token_is_allowed(params, stop_tokens, bad_words)
        params = self._fit_params(params, len(tokens))
        constraint = self.constraints.build(params, tokens, phase, grammar_field)
        image_tiles = self._image_processor.image_tiles(tokens, placed, self._image_decode_budget)
        self._check_images_fit_a_step(image_tiles)
        return Prompt(
            tokens=tokens,
            text=text,
            params=params,
            stop_tokens=stop_tokens,
            image_tiles=image_tiles,
            images=[each.image for each in placed],
            constraint=constraint,
            bad_words=bad_words,
            visible=self.constraints.marker_tokens if constraint else frozenset(),
            priority=number("priority", priority, int, -(2**63), 2**63 - 1),
        )

    def check_generates(self) -> None:
        """Refuses a request for text if the model pools."""
        if self._pooling:
            remedy = "" if self._pooling.is_encoder else " To get text, use --runner generate."
            raise RequestError(
                "This is a pooling model, which does not generate text. It supports "
                f"{' and '.join(self._pooling.tasks)}. {self._pooling.how_to_use}{remedy}",
                "model",
            )

    def encode(self, text: str, *, add_special_tokens: bool, must_fit: bool = False) -> list[int]:
        """Returns the text's tokens. With `must_fit`, one far too long is refused part way."""
        context = self._max_model_len
        self.check_characters(len(text), must_fit=must_fit)
        tokens: list[int] = []
        interned: dict[int, int] = {}
        for part in self.windows.encode(text, add_special_tokens=add_special_tokens):
            if must_fit and len(tokens) > _NUM_COUNTED_CONTEXTS * context:
                raise PromptTooLongError(len(tokens), context, is_lower_bound=True)
            # Equal ids share one object, so that a token takes 8 bytes and not 40.
            tokens += map(interned.setdefault, part, part)
        return tokens

    def check_characters(self, characters: int, *, must_fit: bool = False) -> None:
        """Refuses a text by its length alone, if it is over the limit or could never fit."""
        context = self._max_model_len
        plausible = _PLAUSIBLE_CHARACTERS_PER_TOKEN * context
        limit = max(MAX_TEXT_LENGTH, plausible)
        if characters > (plausible if must_fit else limit):
            fewest_tokens = characters // self._tokenizer.longest_token
            if fewest_tokens > context:
                raise PromptTooLongError(fewest_tokens, context, is_lower_bound=True)
        if characters > limit:
            raise RequestError(
                f"This model's maximum context length is {context} tokens, and the prompt's "
                f"{characters} characters are more than the {limit} that are tokenised.",
                "prompt",
            )

    def check_messages(self, messages: int, param: str = "messages") -> None:
        """Refuses a conversation by its number of messages, before they are copied."""
        context = self._max_model_len
        if messages > (limit := max(MAX_MESSAGES, context // _MIN_TOKENS_PER_MESSAGE)):
            raise RequestError(
                f"This model's maximum context length is {context} tokens, and the conversation's "
                f"{messages} messages are more than the {limit} that are rendered.",
                param,
            )

    def check_length(self, tokens: int) -> None:
        """Refuses a prompt of so many tokens if it leaves no room for a reply."""
        self._check_length(tokens, self._max_model_len - 1)

    def stop_tokens(self, params: SamplingParams) -> list[int]:
        """Returns the ids that end a reply."""
        stop_tokens = set(params.stop_token_ids or ())
        # A complete grammar allows only EOS, so a request that has one cannot ignore EOS.
        if not params.ignore_eos or params.structured_outputs:
            stop_tokens |= self.end_tokens
        return sorted(stop_tokens)

    def with_whitespace_rule(self, outputs: StructuredOutputs) -> StructuredOutputs:
        """Returns a request's structured output under the server's `disable_any_whitespace`."""
        if self._settings.structured_outputs_config.get("disable_any_whitespace"):
            return msgspec.structs.replace(outputs, disable_any_whitespace=True)
        return outputs

    def check_ids(self, name: str, ids: Collection[int]) -> None:
        """Refuses ids outside the vocabulary. `name` is the request's field that holds them."""
        remaining = iter(ids)
        while part := list(islice(remaining, _IDS_PER_CHECK)):
            for token in (min(part), max(part)):
                if not 0 <= token < self._vocab_size:
                    raise RequestError(
                        f"{name} holds the token id {short_repr(token)}, but the vocabulary "
                        f"runs from 0 to {self._vocab_size - 1}.",
                        name,
                    )

    def _check_length(self, num_tokens: int, room: int) -> None:
        if num_tokens > room:
            raise PromptTooLongError(num_tokens, self._max_model_len)

    def _check_images_fit_a_step(self, image_tiles: list[ImageTile]) -> None:
        largest = max((tile.tokens for tile in image_tiles), default=0)
        if self._max_image_tokens and largest > self._max_image_tokens:
            raise RequestError(
                f"An image takes {largest} tokens, which this model must compute in one step, but "
                f"a step holds {self._max_image_tokens}. Start the server with "
                f"--max-num-batched-tokens {largest} or more.",
                "messages",
            )

    def _check_params(self, params: SamplingParams) -> None:
        """Applies the limits that depend on the model, which `SamplingParams` cannot know."""
        for name in ("logit_bias", "allowed_token_ids", "stop_token_ids", "logprob_token_ids"):
            self.check_ids(name, getattr(params, name) or ())
        for name in ("logprobs", "prompt_logprobs"):
            number(name, getattr(params, name) or 0, int, 0, self.max_logprobs)

    def _fit_params(self, params: SamplingParams, prompt_length: int) -> SamplingParams:
        """Returns a copy whose lengths fit the context, with the server's rule on whitespace."""
        start = params.routed_experts_prompt_start
        number("routed_experts_prompt_start", start, int, 0, prompt_length)
        fitted = copy.copy(params)
        room = self._max_model_len - prompt_length
        fitted.max_tokens = room if params.max_tokens is None else min(room, params.max_tokens)
        fitted.min_tokens = min(params.min_tokens, fitted.max_tokens)
        if params.structured_outputs:
            fitted.structured_outputs = self.with_whitespace_rule(params.structured_outputs)
        return fitted

    def _encode_bad_words(self, words: tuple[str, ...]) -> list[list[int]]:
        """Returns each word's tokens, both at the start of a text and after a space."""
        spellings = {prefix + (word.lstrip() or word) for word in words for prefix in ("", " ")}
        encoded = [self._tokenizer.encode(text, add_special_tokens=False) for text in spellings]
        return sorted(tokens for tokens in encoded if tokens and max(tokens) < self._vocab_size)

    def _check_some_token_is_allowed(
        self, params: SamplingParams, stop_tokens: list[int], bad_words: list[list[int]]
    ) -> None:
        allowed = params.allowed_token_ids or range(self._vocab_size)
        banned = {tokens[0] for tokens in bad_words if len(tokens) == 1}
        if all(token in banned for token in allowed):
            raise RequestError("bad_words bans every allowed token.", "bad_words")
        banned.update(stop_tokens)
        if params.min_tokens and all(token in banned for token in allowed):
            raise RequestError(
                "Every allowed token would stop the reply, which min_tokens forbids.", "min_tokens"
            )
