"""POST /v1/completions."""

from array import array
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

from stoker.api.dialects.openai.endpoint import Endpoint
from stoker.api.generate.job import Update
from stoker.api.generate.logprobs import finite, label
from stoker.api.generate.sampling import (
    check_fan_out,
    check_prompt,
    collect_prompts,
    refuse_long_ids,
    sampling_params,
)
from stoker.api.generate.schema import CompletionRequest
from stoker.api.web.http import Json, convert
from stoker.api.web.lazy_json import long_list
from stoker.api.web.service import Service
from stoker.contract.messages import Score
from stoker.engine.prepare.prompts import Prompt
from stoker.tokenizer.detokenizer import Detokenizer


class Completions(Endpoint[CompletionRequest]):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def __init__(self, service: Service) -> None:
        super().__init__(service)
        # Where each token of an echoed prompt begins in its text, by the identity of its tokens.
        self._starts: dict[int, Sequence[int]] = {}

    def prepare(self, fields: Json) -> list[Prompt]:
        if "truncate_prompt_tokens" not in fields:
            refuse_long_ids(self.engine, fields.get("prompt"))
        self.body = body = convert(fields, CompletionRequest)
        self.service.check_model(body.model)
        if body.logprob_token_ids:
            body.logprobs = body.logprobs or 0
        counts = [body.prompt_logprobs, body.logprobs if body.echo else None]
        params, field = sampling_params(self.engine, body, 16, logprobs=body.logprobs)
        params.prompt_logprobs = max((count for count in counts if count is not None), default=None)
        many = isinstance(body.prompt, list) and body.prompt and not isinstance(body.prompt[0], int)
        sources: Any = body.prompt if many else [body.prompt]
        check_fan_out(len(sources), params)
        checked = (check_prompt(self.engine, body, each, params, field) for each in sources)
        prompts = collect_prompts(checked, "prompt")
        body.prompt = ""  # what truncation has dropped is not held to the end of the reply
        return [self._echoed(prompt) for prompt in prompts] if body.echo else prompts

    def choice(self, update: Update) -> Json:
        echoed = (update.choice.prompt.text or "") if self.body.echo else ""
        return {
            "text": echoed + update.text if update.first else update.text,
            "logprobs": None if self.body.logprobs is None else self._logprobs(update, len(echoed)),
            **self.prompt_fields(update),
        }

    def _echoed(self, prompt: Prompt) -> Prompt:
        """The prompt with its text, if it came without."""
        if prompt.text is not None and self.body.logprobs is None:
            return prompt
        detokenizer = Detokenizer(self.tokenizer, skip_special_tokens=False)
        texts = [detokenizer.push(token) for token in prompt.tokens]
        text = "".join(texts) if prompt.text is None else prompt.text
        # Counted back from the prompt's end, as its start may hold a BOS that the text lacks.
        lengths = [len(each) for each in texts]
        starts = accumulate(lengths[:-1], initial=len(text) - sum(lengths))
        self._starts[id(prompt.tokens)] = array("i", (max(0, start) for start in starts))
        return prompt._replace(text=text)

    def _logprobs(self, update: Update, echoed: int) -> Json:
        """Four lists with an item for each token: any echoed ones, and then the update's."""
        choice = update.choice
        lead = len(choice.prompt.tokens) if self.body.echo and update.first else 0
        made = range(len(choice.tokens))[update.span]

        def split(span: slice) -> tuple[slice, slice]:
            """The span's places in the prompt, and in the reply."""
            own = made[max(0, span.start - lead) : max(0, span.stop - lead)]
            return slice(min(span.start, lead), min(span.stop, lead)), slice(own.start, own.stop)

        def tokens(span: slice) -> list[int]:
            in_prompt, in_reply = split(span)
            return choice.prompt.tokens[in_prompt] + choice.tokens[in_reply]

        def scores(span: slice) -> list[Score | None]:
            in_prompt, in_reply = split(span)
            unscored = [None] if in_prompt.start == 0 < in_prompt.stop else []
            scored = slice(max(0, in_prompt.start - 1), max(0, in_prompt.stop - 1))
            return [*unscored, *choice.prompt_scores[scored], *choice.scores[in_reply]]

        def offsets(span: slice) -> list[int]:
            in_prompt, in_reply = split(span)
            starts = self._starts[id(choice.prompt.tokens)][in_prompt] if lead else ()
            return [*starts, *(echoed + offset for offset in choice.offsets[in_reply])]

        def labels(span: slice) -> list[str]:
            return [self._label(token) for token in tokens(span)]

        def own(span: slice) -> list[float | None]:
            return [finite(score.logprob) if score else None for score in scores(span)]

        def best(span: slice) -> list[dict[str, float] | None]:
            pairs = zip(tokens(span), scores(span), strict=True)
            return [self._best(token, score) if score else None for token, score in pairs]

        length, width = lead + len(made), 2 * (1 + (self.body.logprobs or 0))
        return {
            "tokens": long_list(length, labels),
            "token_logprobs": long_list(length, own),
            "top_logprobs": long_list(length, best, width),
            "text_offset": long_list(length, offsets),
        }

    def _best(self, token: int, score: Score) -> dict[str, float]:
        best = score.best if score.ranks else score.best[: self.body.logprobs]
        pairs = [*best, (token, score.logprob)]
        return {self._label(each): finite(logprob) for each, logprob in pairs}

    def _label(self, token: int) -> str:
        return label(self.tokenizer, token, self.body.return_tokens_as_token_ids)
