"""The front's record of one reply as it grows. With its request, it is enough to resume from."""

import logging
import time
from collections.abc import Callable

from stoker.contract.errors import EngineError, RequestError
from stoker.contract.messages import FinishReason, Request, StepOutput
from stoker.engine.prepare.prompts import Prompt
from stoker.engine.scores import ScoreList
from stoker.tokenizer.detokenizer import Detokenizer, StopMatcher
from stoker.tokenizer.tokenizer import Tokenizer

log = logging.getLogger("stoker")


class RequestState:
    """Readers keep their own place in the per-token lists, so a slow one needs no queue."""

    def __init__(
        self,
        request: Request,
        prompt: Prompt,
        tokenizer: Tokenizer,
        notify: Callable[[], object],
        scorer: "RequestState | None" = None,
    ) -> None:
        """`scorer` is another choice of the prompt, whose `prompt_scores` this one shares."""
        params = prompt.params
        self.request = request
        self.prompt = prompt
        self.notify = notify
        self.tokens: list[int] = []
        self.texts: list[str] = []  # the text that each token released
        self.offsets = [0]  # where in the text each token begins
        self.scores = ScoreList()
        # They begin with the prompt's second token.
        self.prompt_scores: ScoreList = scorer.prompt_scores if scorer else ScoreList()
        self._scorer = scorer
        self.cached_tokens = 0
        self.finish_reason: FinishReason | None = None
        self.stop_reason: int | str | None = None
        self.error: EngineError | RequestError | None = None

        # time.monotonic() of each stage
        self.arrived_at = time.monotonic()
        self.started_at: float | None = None
        self.first_token_at: float | None = None
        self.last_token_at: float | None = None

        self._detokenizer = Detokenizer(
            tokenizer,
            skip_special_tokens=params.skip_special_tokens,
            after=prompt.tokens,
            visible=prompt.visible,
        )
        self._stops = StopMatcher(params.stop or (), keep_match=params.include_stop_str_in_output)

    @property
    def text(self) -> str:
        return "".join(self.texts)

    @property
    def awaits_prompt_scores(self) -> bool:
        """A choice can get ahead of the one that scores its prompt."""
        scorer = self._scorer
        return scorer is not None and not (scorer.tokens or scorer.finish_reason)

    def rewind(self) -> None:
        """For a new worker, which scores the whole prompt again unless a token has been made."""
        if not self.tokens and not self._scorer:
            self.prompt_scores.clear()

    def add_output(self, output: StepOutput) -> None:
        params = self.prompt.params
        self.prompt_scores.extend(output.prompt_scores)
        for index, token in enumerate(output.tokens):
            self.tokens.append(token)
            self.scores.extend(output.scores[index : index + 1])
            if token in (params.stop_token_ids or ()):
                self.stop_reason = token
            hidden = token in self.request.stop_tokens and not params.include_stop_str_in_output
            text = "" if hidden else self._detokenizer.push(token)
            self.offsets.append(self.offsets[-1] + len(text))
            text, stop = self._stops.push(text, may_stop=len(self.tokens) >= params.min_tokens)
            self.texts.append(text)
            if stop is not None:
                self.finish_reason, self.stop_reason = "stop", stop
                return
        if output.dead_end:
            self.error = RequestError(
                f"After {len(self.tokens)} tokens, this request's constraints allow no further "
                "one. Its grammar, allowed_token_ids, bad_words and min_tokens contradict one "
                "another, or the grammar is too complex."
            )
        elif output.finish_reason == "error":
            cause = output.fault or "the model's logits were not finite numbers"
            self.error = EngineError(f"This request failed: {cause}.")
            log.error("Request %d failed, and the others go on: %s", output.id, cause)
        elif output.finish_reason and self.texts:
            self.texts[-1] += self._stops.flush()
        self.finish_reason = output.finish_reason
