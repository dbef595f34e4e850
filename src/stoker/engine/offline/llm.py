"""`LLM`, whose calls return when all their prompts are answered."""

import itertools
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, Self

from stoker.contract.errors import ArgumentError, short_repr
from stoker.engine.engine import Engine
from stoker.engine.offline.adapters import LoRARequests
from stoker.engine.offline.arguments import (
    as_prompt_list,
    known_arguments_only,
    params_for_each_prompt,
    priority_for_each_prompt,
    read_tokenization,
    refuse_unless_empty,
)
from stoker.engine.offline.beam_search import BeamSearchMethods
from stoker.engine.offline.inputs import PromptType
from stoker.engine.offline.llm_engine import BlockingMethods, LLMEngine
from stoker.engine.offline.params import RequestOutputKind, SamplingParams
from stoker.engine.offline.pooling import PoolingMethods
from stoker.engine.offline.submission import Submission, attach_adapters
from stoker.engine.offline.waiting import UseTqdm, let_others_run, until_finished
from stoker.engine.outputs import RequestOutput

if TYPE_CHECKING:
    from stoker.engine.offline.engine_args import EngineArgs

Params = SamplingParams | Sequence[SamplingParams] | None
Priority = int | Sequence[int] | None  # for all prompts, or for each
_Check = Callable[[], Submission]  # checks one prompt of a call, on the engine's thread


class LLM(BlockingMethods, PoolingMethods, BeamSearchMethods):
    """A model in a worker process, which ends with this object or with the program.

    The keyword arguments are `stoker serve`'s flags with underscores, apart from those of the
    HTTP server: `dtype`, `max_model_len`, `seed` and so on. None leaves one at its default.
    """

    def __init__(self, model: str | os.PathLike[str], **settings: Any) -> None:
        self._enqueued: list[Submission] = []
        self._enqueued_ids = itertools.count()
        self._start(model, settings)

    @classmethod
    def from_engine_args(cls, engine_args: "EngineArgs") -> Self:
        return cls(**vars(engine_args))

    @cached_property
    def llm_engine(self) -> LLMEngine:
        """The same model, to be given requests one by one."""
        return LLMEngine._sharing(self)

    def get_default_sampling_params(self) -> SamplingParams:
        """Returns the model's own defaults, which apply to a call without `sampling_params`."""
        return SamplingParams(**self._engine.sampling_defaults)

    @known_arguments_only
    def generate(
        self,
        prompts: PromptType | Iterable[PromptType],
        sampling_params: Params = None,
        *,
        use_tqdm: UseTqdm = True,
        lora_request: LoRARequests = None,
        priority: Priority = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """Returns one output per prompt, in order. The prompts of one call are batched.

        A prompt is a string, a list of token ids, a `TextPrompt` or a `TokensPrompt`. `priority`
        counts under `scheduling_policy="priority"`, where a lower one goes first.
        """
        refuse_unless_empty(mm_processor_kwargs=mm_processor_kwargs)
        checks = self._prompt_checks(prompts, sampling_params, priority, tokenization_kwargs)
        return self._run(_generate, checks, lora_request, use_tqdm)

    @known_arguments_only
    def chat(
        self,
        messages: Sequence[Any],
        sampling_params: Params = None,
        use_tqdm: UseTqdm = True,
        lora_request: LoRARequests = None,
        *,
        priority: Priority = None,
        chat_template: str | None = None,
        chat_template_content_format: str = "auto",
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: list[dict[str, Any]] | None = None,
        chat_template_kwargs: dict[str, Any] | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """Returns one output per conversation. `messages` is a conversation or a list of them."""
        refuse_unless_empty(mm_processor_kwargs=mm_processor_kwargs)
        if not isinstance(messages, Sequence):
            raise ArgumentError(f"messages must be a list, not {short_repr(messages)}.")
        is_batch = bool(messages) and isinstance(messages[0], list | tuple)
        conversations = messages if is_batch else [messages]
        tokenization = read_tokenization(tokenization_kwargs, add_special_tokens=False)
        engine = self._engine
        engine.prompt_checker.check_generates()  # A pooling model may have no chat template.

        def check(conversation: Sequence[Any], params: SamplingParams, priority: int) -> Submission:
            text, images = engine.template.render(
                conversation,
                add_generation_prompt=add_generation_prompt,
                continue_final_message=continue_final_message,
                tools=tools,
                variables=chat_template_kwargs,
                source=chat_template,
                content_format=chat_template_content_format,
            )
            return Submission(engine, text, params, tokenization, priority, images)

        each = self._with_params(conversations, sampling_params, priority)
        checks: list[_Check] = [partial(check, *arguments) for arguments in each]
        return self._run(_generate, checks, lora_request, use_tqdm)

    @known_arguments_only
    def enqueue(
        self,
        prompts: PromptType | Iterable[PromptType],
        sampling_params: Params = None,
        lora_request: LoRARequests = None,
        priority: Priority = None,
        use_tqdm: UseTqdm = True,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
    ) -> list[str]:
        """Checks prompts as `generate` does, and returns ids. `wait_for_completion` runs them."""
        refuse_unless_empty(mm_processor_kwargs=mm_processor_kwargs)
        checks = self._prompt_checks(prompts, sampling_params, priority, tokenization_kwargs)
        submissions = self._run(_check_all, checks, lora_request)
        request_ids = [str(next(self._enqueued_ids)) for _ in submissions]
        for submission, request_id in zip(submissions, request_ids, strict=True):
            submission.request_id = request_id
        self._enqueued += submissions
        return request_ids

    @known_arguments_only
    def wait_for_completion(
        self, output_type: type[RequestOutput] | None = None, *, use_tqdm: UseTqdm = True
    ) -> list[RequestOutput]:
        """Returns the outputs of the prompts that `enqueue` was given, in order."""
        self._engine.check_accepting()  # The prompts are kept during a pause or a sleep.
        submissions, self._enqueued = self._enqueued, []
        return self._run(_run_all, submissions, use_tqdm)

    def _prompt_checks(
        self, prompts: Any, params: Params, priority: Priority, tokenization_kwargs: Any
    ) -> list[_Check]:
        tokenization = read_tokenization(tokenization_kwargs)
        each = self._with_params(as_prompt_list(prompts), params, priority)
        return [
            partial(Submission, self._engine, prompt, own_params, tokenization, own_priority)
            for prompt, own_params, own_priority in each
        ]

    def _with_params(
        self, prompts: Sequence[Any], params: Params, priority: Priority
    ) -> Iterable[tuple[Any, SamplingParams, int]]:
        if params is None:
            params = self.get_default_sampling_params()
        priorities = priority_for_each_prompt(priority, len(prompts))
        return zip(prompts, params_for_each_prompt(params, len(prompts)), priorities, strict=True)


async def _generate(
    engine: Engine, checks: list[_Check], lora_request: LoRARequests, use_tqdm: UseTqdm
) -> list[RequestOutput]:
    return await _run_all(engine, await _check_all(engine, checks, lora_request), use_tqdm)


async def _check_all(
    engine: Engine, checks: list[_Check], lora_request: LoRARequests
) -> list[Submission]:
    """One bad prompt fails the whole call, before any has started."""
    submissions = []
    for check in checks:
        await let_others_run(engine)
        submissions.append(check())
    await attach_adapters(engine, submissions, lora_request)
    return submissions


async def _run_all(
    engine: Engine, submissions: list[Submission], use_tqdm: UseTqdm
) -> list[RequestOutput]:
    for submission in submissions:
        submission.output_kind = RequestOutputKind.FINAL_ONLY
        submission.start(engine, notify=lambda: None)
    states = [state for submission in submissions for state in submission.states]
    await until_finished(engine, states, use_tqdm, "Generating")
    return [submission.take_output() for submission in submissions]
