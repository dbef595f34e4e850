"""The `logprobs` of /v1/completions, which are four lists with an item for each token."""

from collections.abc import Sequence

from stoker.api.generate.logprobs import finite_logprob, token_label
from stoker.api.generate.reader import ChoiceUpdate
from stoker.api.generate.schema import CompletionRequest
from stoker.api.web.http import Json
from stoker.api.web.lazy_json import long_list
from stoker.contract.messages import Score
from stoker.tokenizer.tokenizer import Tokenizer


class CompletionLogprobLists:
    """Lists the tokens of any echoed prompt, and then the update's. A `span` slices that list."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        body: CompletionRequest,
        update: ChoiceUpdate,
        *,
        prompt_offsets: Sequence[int],
        reply_offset: int,
    ) -> None:
        """`prompt_offsets` says where each prompt token begins in the text, if they are listed.

        `reply_offset` is where the generated text begins.
        """
        self._tokenizer = tokenizer
        self._as_ids = body.return_tokens_as_token_ids
        self._num_alternatives = body.logprobs or 0
        self._choice = update.choice
        self._prompt_offsets = prompt_offsets
        self._reply_offset = reply_offset
        self._reply_positions = range(len(update.choice.tokens))[update.span]

    def as_json(self) -> Json:
        length = len(self._prompt_offsets) + len(self._reply_positions)
        values_per_table = 2 * (1 + self._num_alternatives)
        return {
            "tokens": long_list(length, self._labels),
            "token_logprobs": long_list(length, self._token_logprobs),
            "top_logprobs": long_list(length, self._top_logprobs, values_per_item=values_per_table),
            "text_offset": long_list(length, self._text_offsets),
        }

    def _labels(self, span: slice) -> list[str]:
        return [self._label(token) for token in self._tokens(span)]

    def _token_logprobs(self, span: slice) -> list[float | None]:
        return [finite_logprob(score.logprob) if score else None for score in self._scores(span)]

    def _top_logprobs(self, span: slice) -> list[dict[str, float] | None]:
        pairs = zip(self._tokens(span), self._scores(span), strict=True)
        return [self._top_table(token, score) if score else None for token, score in pairs]

    def _text_offsets(self, span: slice) -> list[int]:
        in_prompt, in_reply = self._split(span)
        reply_offsets = [self._reply_offset + offset for offset in self._choice.offsets[in_reply]]
        return [*self._prompt_offsets[in_prompt], *reply_offsets]

    def _split(self, span: slice) -> tuple[slice, slice]:
        """Returns the span's part of the prompt's tokens, and its part of the generated ones."""
        num_echoed = len(self._prompt_offsets)
        in_prompt = slice(min(span.start, num_echoed), min(span.stop, num_echoed))
        in_update = slice(max(0, span.start - num_echoed), max(0, span.stop - num_echoed))
        positions = self._reply_positions[in_update]
        return in_prompt, slice(positions.start, positions.stop)

    def _tokens(self, span: slice) -> list[int]:
        in_prompt, in_reply = self._split(span)
        return self._choice.prompt.tokens[in_prompt] + self._choice.tokens[in_reply]

    def _scores(self, span: slice) -> list[Score | None]:
        """Returns None for the prompt's first token. `prompt_scores` begins with its second."""
        in_prompt, in_reply = self._split(span)
        has_first_token = in_prompt.start == 0 and in_prompt.stop > 0
        unscored = [None] if has_first_token else []
        shifted = slice(max(0, in_prompt.start - 1), max(0, in_prompt.stop - 1))
        return [*unscored, *self._choice.prompt_scores[shifted], *self._choice.scores[in_reply]]

    def _top_table(self, token: int, score: Score) -> dict[str, float]:
        # A score with `ranks` lists the request's `logprob_token_ids`, and all of those are shown.
        # Otherwise it may have more alternatives than are wanted here, for `prompt_logprobs`.
        alternatives = score.best if score.ranks else score.best[: self._num_alternatives]
        pairs = [*alternatives, (token, score.logprob)]
        return {self._label(listed): finite_logprob(logprob) for listed, logprob in pairs}

    def _label(self, token: int) -> str:
        return token_label(self._tokenizer, token, as_id=self._as_ids)
