"""The front's record of one request: its tokens, text and logprobs so far."""

import logging
import time
from collections.abc import Callable

from stoker.contract.errors import EngineError, RequestError
from stoker.contract.messages import FinishReason, Request, StepOutput
from stoker.contract.pooling import Pooled
from stoker.engine.prepare.prompts import Prompt
from stoker.engine.routed_experts import RoutedExpertList
from stoker.engine.scores import ScoreList
from stoker.tokenizer.detokenizer import Detokenizer, StopMatcher
from stoker.tokenizer.tokenizer import Tokenizer

log = logging.getLogger("stoker")


class RequestState:
    """The output of one request, which becomes one of the `choices` in an OpenAI reply.

    A prompt with `n` choices has `n` requests. The per-token lists only grow, and each reader keeps
    its own position in them, so a slow reader needs no queue. `request` and `tokens` are all that a
    new worker needs to resume after a crash.
    """

    def __init__(
        self,
        request: Request,
        prompt: Prompt,
        tokenizer: Tokenizer,
        notify: Callable[[], object],
        prompt_scorer: "RequestState | None" = None,
    ) -> None:
        """`prompt_scorer` is another request of the prompt, which computes its logprobs."""
        params = prompt.params
        self.request = request
        self.prompt = prompt
        self.notify = notify  # called by the engine after each change
        self.tokens: list[int] = []  # the output only
        self.texts: list[str] = []  # the text that each token released
        self.offsets = [0]  # the position in the text at which each token begins
        self.scores = ScoreList()
        # The prompt's first token has no logprob, so these begin with its second.
        self.prompt_scores: ScoreList = (
            prompt_scorer.prompt_scores if prompt_scorer else ScoreList()
        )
        self.pooled: Pooled | None = None  # the result of a pooling request
        self.routed_experts: RoutedExpertList | None = None
        self.cached_tokens = 0  # the number of prompt tokens that came from the prefix cache
        self.finish_reason: FinishReason | None = None
        self.stop_reason: int | str | None = None  # the stop token or stop string that matched
        self.error: EngineError | RequestError | None = None
        self.was_interrupted = False  # whether it was aborted while its client still waited
        self.names: tuple[str, ...] = ()  # the ids by which /abort_requests knows it

        # These are readings of `time.monotonic()`.
        self.arrived_at = time.monotonic()
        self.started_at: float | None = None  # when it was first scheduled
        self.first_token_at: float | None = None
        self.last_token_at: float | None = None

        self._prompt_scorer = prompt_scorer
        self._detokenizer = Detokenizer(
            tokenizer,
            skip_special_tokens=params.skip_special_tokens,
            after=prompt.tokens,
            visible=prompt.visible,
        )
        self._stop_matcher = StopMatcher(
            params.stop or (), keep_match=params.include_stop_str_in_output
        )

    @property
    def text(self) -> str:
        return "".join(self.texts)

    @property
    def awaits_prompt_scores(self) -> bool:
        """Whether another request is still computing the prompt logprobs that this one shares."""
        scorer = self._prompt_scorer
        return scorer is not None and not (scorer.tokens or scorer.finish_reason)

    def discard_partial_prompt_scores(self) -> None:
        """Prepares for a new worker, which scores the whole prompt unless there is output."""
        if not self.tokens and not self._prompt_scorer:
            self.prompt_scores.clear()

    def interrupt(self) -> None:
        """Prepares for an abort after which the text so far is still read."""
        self.was_interrupted = True
        if self.texts:
            self.texts[-1] += self._stop_matcher.flush()

    def add_output(self, output: StepOutput) -> None:
        """Appends and detokenises one step's tokens. Those after a stop string are dropped."""
        params = self.prompt.params
        self.pooled = output.pooled
        self.prompt_scores.extend(output.prompt_scores)
        if routed := output.routed_experts:
            self.routed_experts = self.routed_experts or RoutedExpertList(routed.layout)
            self.routed_experts.extend(routed.data)
        for index, token in enumerate(output.tokens):
            self.tokens.append(token)
            self.scores.extend(output.scores[index : index + 1])  # empty without logprobs
            if token in (params.stop_token_ids or ()):
                self.stop_reason = token
            is_hidden = token in self.request.stop_tokens and not params.include_stop_str_in_output
            text = "" if is_hidden else self._detokenizer.push(token)
            self.offsets.append(self.offsets[-1] + len(text))
            may_stop = len(self.tokens) >= params.min_tokens
            released_text, stop_string = self._stop_matcher.push(text, may_stop=may_stop)
            self.texts.append(released_text)
            if stop_string is not None:
                self.finish_reason = "stop"
                self.stop_reason = stop_string
                if self.routed_experts:
                    self.routed_experts.drop_last(len(output.tokens) - index - 1)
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
            # Text that was held back as the possible start of a stop string is output after all.
            self.texts[-1] += self._stop_matcher.flush()
        self.finish_reason = output.finish_reason
