"""One prompt of a call from Python, from its check to the outputs that its caller reads."""

import time
import uuid
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

from stoker.contract.errors import RequestError, short_repr
from stoker.contract.messages import Score
from stoker.contract.pooling import PoolingParams
from stoker.engine.engine import Engine
from stoker.engine.offline.adapters import LoRARequests, with_adapters
from stoker.engine.offline.arguments import Tokenization, prompt_images, text_or_token_ids
from stoker.engine.offline.params import RequestOutputKind, SamplingParams, engine_params
from stoker.engine.offline.pooling import (
    cache_salt_of,
    input_options,
    pooling_outputs,
    pooling_prompts,
)
from stoker.engine.outputs import (
    CompletionOutput,
    Logprob,
    RequestOutput,
    RequestStateStats,
    logprob_table,
)
from stoker.engine.request_state import RequestState
from stoker.lora.request import LoRARequest
from stoker.media.images import SourceImage

LogprobTable = dict[int, Logprob]


class _Choice:
    """One of a prompt's `n` requests, and what its caller has been given of it."""

    def __init__(self, state: RequestState) -> None:
        self.state = state
        self.num_tokens = 0
        self.text = ""
        self.logprobs: list[LogprobTable] = []
        self.cumulative_logprob = 0.0
        self.has_ended = False

    @property
    def has_news(self) -> bool:
        state = self.state
        return not self.has_ended and bool(
            state.finish_reason or len(state.tokens) > self.num_tokens
        )


class Submission:
    """A checked prompt. Any thread may make one, and only the engine's may use it afterwards."""

    def __init__(
        self,
        engine: Engine,
        given: Any,
        params: SamplingParams,
        tokenization: Tokenization,
        priority: int = 0,
        images: Sequence[SourceImage] | None = None,
    ) -> None:
        """`given` is a prompt in any of its forms. `images` replace any that it holds."""
        self.request_id: str | None = None  # None stands for the engine's own id
        self.lora_request: LoRARequest | None = None
        self.arrival_time = time.time()
        self.output_kind = params.output_kind
        self.states: list[RequestState] = []
        self._choices: list[_Choice] = []
        self._has_given_output = False
        self._prompt_logprobs: list[LogprobTable | None] | None = None
        self._token_text = engine.tokenizer.token_text if params.detokenize else None

        source = text_or_token_ids(given)
        if images is None:
            images = engine.image_processor.open(prompt_images(given))
        if params.truncate_prompt_tokens is not None:
            tokenization = tokenization._replace(truncate_to=params.truncate_prompt_tokens)
        checker = engine.prompt_checker
        checked = engine_params(
            params, vocab_size=engine.capacity.vocab_size, max_logprobs=checker.max_logprobs
        )
        self.prompt = checker.check(
            source, checked, images, priority=priority, **tokenization._asdict()
        )
        self._prompt_token_ids = list(self.prompt.tokens)  # a caller may change this one
        options = given if isinstance(given, Mapping) else {}
        self._prompt_text = source if isinstance(source, str) else options.get("prompt")
        self.cache_salt = options.get("cache_salt") or ""
        if not isinstance(self.cache_salt, str):
            raise RequestError(f"cache_salt must be a string, not {short_repr(self.cache_salt)}.")
        if params.skip_reading_prefix_cache:  # No cached page has this salt.
            self.cache_salt = uuid.uuid4().hex

    def start(self, engine: Engine, notify: Callable[[], object]) -> None:
        is_streamed = self.output_kind is not RequestOutputKind.FINAL_ONLY
        self.states = engine.submit([self.prompt], notify, self.cache_salt, is_streamed=is_streamed)
        self._choices = list(map(_Choice, self.states))

    @property
    def has_news(self) -> bool:
        """Whether `take_output` has something to give that it has not given yet."""
        if self.output_kind is RequestOutputKind.FINAL_ONLY:
            return not self._has_given_output and all(state.finish_reason for state in self.states)
        if any(state.awaits_prompt_scores for state in self.states):
            return False
        return any(choice.has_news for choice in self._choices)

    def take_output(self, max_new_tokens: int | None = None) -> RequestOutput:
        """Returns the next output, which adds at most `max_new_tokens` to each choice."""
        is_delta = self.output_kind is RequestOutputKind.DELTA
        if self.output_kind is RequestOutputKind.FINAL_ONLY:
            max_new_tokens = None
        outputs = [
            self._advance(index, choice, max_new_tokens, is_delta=is_delta)
            for index, choice in enumerate(self._choices)
            if choice.has_news or not is_delta
        ]
        first = self.states[0]
        if is_delta:
            self._prompt_logprobs = None  # only the first output of a stream has them
        if self.prompt.params.prompt_logprobs is not None and not self._has_given_output:
            tables = self._logprob_tables(self.prompt.tokens[1:], first.prompt_scores)
            self._prompt_logprobs = [None, *tables]  # nothing predicts the first token
        self._has_given_output = True
        return RequestOutput(
            request_id=str(first.request.id) if self.request_id is None else self.request_id,
            prompt=self._prompt_text,
            prompt_token_ids=self._prompt_token_ids,
            prompt_logprobs=self._prompt_logprobs,
            outputs=outputs,
            finished=all(choice.has_ended for choice in self._choices),
            metrics=self._stats(),
            lora_request=self.lora_request,
            num_cached_tokens=first.cached_tokens,
        )

    def _advance(
        self, index: int, choice: _Choice, max_new_tokens: int | None, *, is_delta: bool
    ) -> CompletionOutput:
        state = choice.state
        start, end = choice.num_tokens, len(state.tokens)
        if max_new_tokens is not None:
            end = min(end, start + max_new_tokens)
        choice.num_tokens = end
        choice.has_ended = bool(state.finish_reason) and end == len(state.tokens)

        text = ""
        if self._token_text and choice.has_ended:  # The end may add text to an earlier token's.
            text = state.text[len(choice.text) :]
        elif self._token_text:
            text = "".join(state.texts[start:end])
        choice.text += text

        has_logprobs = self.prompt.params.logprobs is not None
        scores = state.scores[start:end]
        tables = self._logprob_tables(state.tokens[start:end], scores)
        for score in scores:
            choice.cumulative_logprob += score.logprob
        if not is_delta:
            choice.logprobs += tables
            tables = list(choice.logprobs)
        routed = state.routed_experts if choice.has_ended else None
        return CompletionOutput(
            index=index,
            text=text if is_delta else choice.text,
            token_ids=state.tokens[start if is_delta else 0 : end],
            cumulative_logprob=choice.cumulative_logprob if has_logprobs else None,
            logprobs=tables if has_logprobs else None,
            finish_reason=state.finish_reason if choice.has_ended else None,
            stop_reason=state.stop_reason if choice.has_ended else None,
            lora_request=self.lora_request,
            routed_experts=routed.to_array() if routed else None,
        )

    def _logprob_tables(self, tokens: list[int], scores: Sequence[Score]) -> list[LogprobTable]:
        if not scores:
            return []
        token_text = self._token_text and cache(self._token_text)
        pairs = zip(tokens, scores, strict=False)  # a request that failed may lack some scores
        return [logprob_table(token_text, token, score) for token, score in pairs]

    def _stats(self) -> RequestStateStats:
        states = self.states
        queued_at = states[0].arrived_at
        first_token_at = min(filter(None, (each.first_token_at for each in states)), default=0.0)
        return RequestStateStats(
            num_generation_tokens=sum(choice.num_tokens for choice in self._choices),
            arrival_time=self.arrival_time,
            queued_ts=queued_at,
            scheduled_ts=min(filter(None, (each.started_at for each in states)), default=0.0),
            first_token_ts=first_token_at,
            last_token_ts=max(each.last_token_at or 0.0 for each in states),
            first_token_latency=max(0.0, first_token_at - queued_at),
        )


class PoolingSubmission:
    """The same for a prompt that is pooled, which has one output."""

    def __init__(
        self,
        engine: Engine,
        given: Any,
        params: PoolingParams,
        tokenization_kwargs: Any,
        priority: int,
    ) -> None:
        self.request_id: str | None = None
        self.lora_request: LoRARequest | None = None
        self.states: list[RequestState] = []
        options = input_options(tokenization_kwargs)._replace(priority=priority)
        (self.prompt,) = pooling_prompts(engine, [given], params, options)
        self._cache_salt = cache_salt_of(given)

    def start(self, engine: Engine, notify: Callable[[], object]) -> None:
        self.states = engine.submit([self.prompt], notify, self._cache_salt)

    @property
    def has_news(self) -> bool:
        return all(state.finish_reason for state in self.states)

    def take_output(self, max_new_tokens: int | None = None) -> Any:
        (output,) = pooling_outputs(self.states)
        output.request_id = self.request_id or output.request_id
        return output


async def attach_adapters(
    engine: Engine,
    submissions: Sequence[Submission | PoolingSubmission],
    lora_request: LoRARequests,
) -> None:
    prompts = await with_adapters(engine, [each.prompt for each in submissions], lora_request)
    requests = lora_request if isinstance(lora_request, Sequence) else [lora_request] * len(prompts)
    for submission, prompt, request in zip(submissions, prompts, requests, strict=True):
        submission.prompt = prompt
        submission.lora_request = request
