"""Beam search, in which each step of each beam is a request for one token's best alternatives.

The beams share their pages through the prefix cache, so a step computes at most a page of each.
"""

import heapq
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import msgspec

from stoker.contract.errors import ArgumentError, interrupted_error, short_repr
from stoker.contract.messages import Score
from stoker.contract.params import number
from stoker.engine.engine import Engine
from stoker.engine.offline.adapters import LoRARequests
from stoker.engine.offline.arguments import (
    Tokenization,
    as_prompt_list,
    known_arguments_only,
    priority_for_each_prompt,
)
from stoker.engine.offline.client import Client
from stoker.engine.offline.inputs import PromptType
from stoker.engine.offline.params import BeamSearchParams, SamplingParams
from stoker.engine.offline.submission import Submission, attach_adapters
from stoker.engine.offline.waiting import UseTqdm, let_others_run, progress_bar, until_finished
from stoker.engine.outputs import Logprob
from stoker.engine.prepare.prompts import Prompt
from stoker.lora.request import LoRARequest


@dataclass
class BeamSearchSequence:
    """A beam. As in vLLM, `tokens` and `text` begin with the prompt's."""

    tokens: list[int]
    logprobs: list[dict[int, Logprob]]  # the alternatives to each generated token
    lora_request: LoRARequest | None = None
    cum_logprob: float = 0.0
    text: str = ""
    finish_reason: str = "length"
    stop_reason: None = None


@dataclass
class BeamSearchOutput:
    sequences: list[BeamSearchSequence]  # the best comes first


class BeamSearchMethods(Client):
    @known_arguments_only
    def beam_search(
        self,
        prompts: PromptType | Iterable[PromptType],
        params: BeamSearchParams,
        lora_request: LoRARequests = None,
        use_tqdm: UseTqdm = False,
        concurrency_limit: int | None = None,
        priority: int | Sequence[int] | None = None,
    ) -> list[BeamSearchOutput]:
        """Returns the best `beam_width` sequences for each prompt.

        `concurrency_limit` is the most prompts that are searched at once.
        """
        if not isinstance(params, BeamSearchParams):
            raise ArgumentError(f"params must be a BeamSearchParams, not {short_repr(params)}.")
        params = BeamSearchParams(**msgspec.structs.asdict(params))  # checks assigned fields
        listed = as_prompt_list(prompts)
        inputs = list(zip(listed, priority_for_each_prompt(priority, len(listed)), strict=True))
        limit = self._engine.settings.max_num_seqs * self._engine.settings.data_parallel_size
        if concurrency_limit is not None:
            limit = number("concurrency_limit", concurrency_limit, int, 1, 2**31)
        return self._run(_search_all, inputs, params, lora_request, use_tqdm, limit)


class _Search:
    """The beams of one prompt."""

    def __init__(self, engine: Engine, submission: Submission, params: BeamSearchParams) -> None:
        prompt = submission.prompt
        self.cache_salt = submission.cache_salt
        self._params = params
        self._tokenizer = engine.tokenizer
        self._stop_tokens = prompt.stop_tokens
        self._max_tokens = min(
            params.max_tokens, engine.capacity.max_model_len - len(prompt.tokens)
        )
        # Twice the width leaves enough beams even if many of the best tokens end theirs.
        step_params = msgspec.structs.replace(prompt.params, logprobs=2 * params.beam_width)
        self._prompt = prompt._replace(params=step_params, needs_raw_logprobs=True)
        first = BeamSearchSequence(prompt.tokens, [], submission.lora_request)
        self._running = [first] if self._max_tokens else []
        self._ended = [] if self._max_tokens else [first]

    def next_prompts(self) -> list[Prompt]:
        """Returns a prompt for each running beam, and none once the search is over."""
        return [self._prompt._replace(tokens=beam.tokens) for beam in self._running]

    def advance(self, scores: Sequence[Score], token_text: Callable[[int], str]) -> None:
        """Takes the alternatives for each running beam's next token, and keeps the best beams."""
        width = self._params.beam_width
        tables = [_alternatives(score, token_text) for score in scores]
        # A candidate is its cost, the index of its beam, and its token.
        going_on: list[tuple[float, int, int]] = []
        ending: list[tuple[float, int, int]] = []
        for index, (beam, table) in enumerate(zip(self._running, tables, strict=True)):
            for token, entry in table.items():
                candidate = (-beam.cum_logprob - entry.logprob, index, token)
                (ending if token in self._stop_tokens else going_on).append(candidate)

        def extend_best(
            candidates: list[tuple[float, int, int]], finish_reason: str
        ) -> list[BeamSearchSequence]:
            return [
                BeamSearchSequence(
                    tokens=[*self._running[index].tokens, token],
                    logprobs=[*self._running[index].logprobs, tables[index]],
                    lora_request=self._running[index].lora_request,
                    cum_logprob=-cost,
                    finish_reason=finish_reason,
                )
                for cost, index, token in heapq.nsmallest(width, candidates)
            ]

        ended = self._ended + extend_best(ending, "stop")
        self._running = extend_best(going_on, "length")
        if self._running and len(self._running[0].logprobs) == self._max_tokens:
            ended += self._running
            self._running = []
        self._ended = heapq.nlargest(width, ended, key=self._score)
        if self._running and len(self._ended) == width and not self._may_still_win():
            self._running = []

    def output(self) -> BeamSearchOutput:
        skip = self._params.skip_special_tokens
        for beam in self._ended:
            beam.text = self._tokenizer.decode(beam.tokens, skip_special_tokens=skip)
        return BeamSearchOutput(self._ended)

    def _score(self, beam: BeamSearchSequence, length: int | None = None) -> float:
        length = length or max(1, len(beam.logprobs))
        return beam.cum_logprob / float(length**self._params.length_penalty)

    def _may_still_win(self) -> bool:
        """A logprob only falls, so a beam's score is highest at one end of the lengths left."""
        best = self._running[0]
        bound = max(self._score(best), self._score(best, self._max_tokens))
        return bound > self._score(self._ended[-1])


def _alternatives(score: Score, token_text: Callable[[int], str]) -> dict[int, Logprob]:
    ranks = score.ranks or range(1, len(score.best) + 1)
    return {
        token: Logprob(logprob, rank, token_text(token))
        for (token, logprob), rank in zip(score.best, ranks, strict=True)
    }


async def _search_all(
    engine: Engine,
    inputs: list[tuple[Any, int]],
    params: BeamSearchParams,
    lora_request: LoRARequests,
    use_tqdm: UseTqdm,
    concurrency_limit: int,
) -> list[BeamSearchOutput]:
    """`inputs` has each prompt with its priority."""
    step_params = SamplingParams(
        temperature=0,
        max_tokens=1,
        seed=0,  # leaves the generator of other requests' seeds alone
        ignore_eos=params.ignore_eos,
        logprob_token_ids=params.allowed_token_ids,
    )
    submissions = []
    for prompt, priority in inputs:
        await let_others_run(engine)
        submissions.append(Submission(engine, prompt, step_params, Tokenization(), priority))
    await attach_adapters(engine, submissions, lora_request)
    searches = [_Search(engine, submission, params) for submission in submissions]

    token_text = cache(engine.tokenizer.token_text)
    with progress_bar(use_tqdm, len(searches), "Beam search") as bar:
        for start in range(0, len(searches), concurrency_limit):
            batch = searches[start : start + concurrency_limit]
            while await _step(engine, batch, token_text):
                pass
            bar.update(len(batch))
    return [search.output() for search in searches]


async def _step(engine: Engine, searches: list[_Search], token_text: Callable[[int], str]) -> bool:
    """Adds a token to every running beam. Returns false if there was none."""
    states_of = {
        search: engine.submit(prompts, lambda: None, search.cache_salt)
        for search in searches
        if (prompts := search.next_prompts())
    }
    await until_finished(engine, [state for states in states_of.values() for state in states])
    for search, states in states_of.items():
        for state in states:
            if not state.scores:
                raise state.error or interrupted_error()
        search.advance([state.scores[0] for state in states], token_text)
    return bool(states_of)
