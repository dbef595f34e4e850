"""POST /v1/completions."""

from itertools import accumulate
from typing import Any

from stoker.api.http import Json, convert
from stoker.api.job import Update
from stoker.api.logprobs import finite, label
from stoker.api.openai.endpoint import Endpoint
from stoker.api.sampling import check_fan_out, check_prompt, sampling_params
from stoker.api.schema import CompletionRequest
from stoker.contract.messages import Score
from stoker.engine.prompts import Prompt
from stoker.text.stream import Detokenizer


class Completions(Endpoint[CompletionRequest]):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def prepare(self, fields: Json) -> list[Prompt]:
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
        prompts = [check_prompt(self.engine, body, each, params, field) for each in sources]
        return [self._with_text(prompt) for prompt in prompts] if body.echo else prompts

    def choice(self, update: Update) -> Json:
        echoed = (update.choice.prompt.text or "") if self.body.echo else ""
        return {
            "text": echoed + update.text if update.first else update.text,
            "logprobs": None if self.body.logprobs is None else self._logprobs(update, len(echoed)),
            **self.prompt_fields(update),
        }

    def _with_text(self, prompt: Prompt) -> Prompt:
        if prompt.text is not None:
            return prompt
        return prompt._replace(text="".join(self._texts(prompt)))

    def _texts(self, prompt: Prompt) -> list[str]:
        detokenizer = Detokenizer(self.tokenizer, skip_special_tokens=False)
        return [detokenizer.push(token) for token in prompt.tokens]

    def _logprobs(self, update: Update, echoed: int) -> Json:
        choice = update.choice
        tokens = choice.tokens[update.span]
        scores: list[Score | None] = [*choice.scores[update.span]]
        offsets = [echoed + offset for offset in choice.offsets[update.span]]
        if self.body.echo and update.first:
            # Counted back from the prompt's end, as its start may hold a BOS that the text lacks.
            lengths = [len(text) for text in self._texts(choice.prompt)]
            starts = accumulate(lengths[:-1], initial=echoed - sum(lengths))
            tokens = choice.prompt.tokens + tokens
            scores = [None, *choice.prompt_scores, *scores]
            offsets = [max(0, start) for start in starts] + offsets
        return {
            "tokens": [self._label(token) for token in tokens],
            "token_logprobs": [score and finite(score.logprob) for score in scores],
            "top_logprobs": [
                score and self._best(token, score)
                for token, score in zip(tokens, scores, strict=True)
            ],
            "text_offset": offsets,
        }

    def _best(self, token: int, score: Score) -> dict[str, float]:
        best = score.best if score.ranks else score.best[: self.body.logprobs]
        pairs = [*best, (token, score.logprob)]
        return {self._label(each): finite(logprob) for each, logprob in pairs}

    def _label(self, token: int) -> str:
        return label(self.tokenizer, token, self.body.return_tokens_as_token_ids)
