"""Generation from Python, without a server."""

import itertools
import os
import weakref
from collections.abc import Callable, Sequence, Sized
from functools import partial
from typing import Any, Self

from tqdm import tqdm

from stoker.contract.errors import ArgumentError, RequestError, short_repr
from stoker.contract.messages import AnyCall, ResetPrefixCache
from stoker.contract.params import SamplingParams
from stoker.engine.engine import Engine
from stoker.engine.llm_arguments import (
    as_prompt_list,
    known_arguments_only,
    params_for_each_prompt,
    prompt_images,
    read_settings,
    text_or_token_ids,
)
from stoker.engine.outputs import RequestOutput, request_output
from stoker.engine.prepare.prompts import Prompt
from stoker.engine.thread import EngineThread, Task
from stoker.system.streams import open_missing_streams

Params = SamplingParams | Sequence[SamplingParams] | None


class LLM:
    """A model in a worker process, which ends with this object or with the program.

    The keyword arguments are `stoker serve`'s flags with underscores, apart from those of the
    HTTP server: `dtype`, `max_model_len`, `seed` and so on. None leaves one at its default.
    """

    def __init__(self, model: str | os.PathLike[str], **settings: Any) -> None:
        open_missing_streams()
        engine = Engine(read_settings(model, settings))
        self._engine = engine
        self._thread = EngineThread(engine)
        try:
            weakref.finalize(self, self._thread.close)
            self._thread.run(lambda task: engine.wait_until_ready())
        except BaseException:
            self.close()
            raise

    def get_default_sampling_params(self) -> SamplingParams:
        """Returns the model's own defaults, which apply to a call without `sampling_params`."""
        return SamplingParams(**self._engine.sampling_defaults)

    @known_arguments_only
    def generate(
        self,
        prompts: Any,
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
        priority: Sequence[int] | None = None,
    ) -> list[RequestOutput]:
        """Returns one output per prompt, in order. The prompts of one call are batched.

        A prompt is a string, a list of token ids, `{"prompt": ...}` or `{"prompt_token_ids": ...}`.
        A dict may add `"multi_modal_data": {"image": ...}`, with a PIL image or a list of them.
        `priority` has a number for each prompt, for `scheduling_policy="priority"`.
        """
        prompts = as_prompt_list(prompts)
        priorities = [0] * len(prompts) if priority is None else priority
        if not isinstance(priorities, Sized) or len(priorities) != len(prompts):
            raise RequestError(f"priority must have a number for each of {len(prompts)} prompts.")
        engine = self._engine

        def prepare(prompt: Any, params: SamplingParams, priority: int) -> Prompt:
            source = text_or_token_ids(prompt)
            images = engine.image_processor.open(prompt_images(prompt))
            return engine.prompt_checker.check(source, params, images, priority=priority)

        all_params = self._params_for_each(sampling_params, len(prompts))
        inputs = list(zip(prompts, all_params, priorities, strict=True))
        return self._thread.run(partial(_generate, engine, prepare, inputs, use_tqdm=use_tqdm))

    @known_arguments_only
    def chat(
        self,
        messages: Sequence[Any],
        sampling_params: Params = None,
        use_tqdm: bool = True,
        *,
        chat_template: str | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: list[dict[str, Any]] | None = None,
        chat_template_kwargs: dict[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """Returns one output per conversation. `messages` is a conversation or a list of them."""
        if not isinstance(messages, Sequence):
            raise ArgumentError(f"messages must be a list, not {short_repr(messages)}.")
        is_batch = bool(messages) and isinstance(messages[0], list | tuple)
        conversations = messages if is_batch else [messages]
        engine = self._engine

        def prepare(conversation: Sequence[Any], params: SamplingParams) -> Prompt:
            text, images = engine.template.render(
                conversation,
                add_generation_prompt=add_generation_prompt,
                continue_final_message=continue_final_message,
                tools=tools,
                variables=chat_template_kwargs,
                source=chat_template,
            )
            return engine.prompt_checker.check(text, params, images, add_special_tokens=False)

        all_params = self._params_for_each(sampling_params, len(conversations))
        inputs = list(zip(conversations, all_params, strict=True))
        return self._thread.run(partial(_generate, engine, prepare, inputs, use_tqdm=use_tqdm))

    @known_arguments_only
    def reset_prefix_cache(
        self, reset_running_requests: bool = False, reset_connector: bool = False
    ) -> bool:
        """Empties the prefix cache of every replica, and returns whether all were emptied.

        The arguments are vLLM's and change nothing: calls to an `LLM` run one after another, so no
        request is running, and there is no KV connector.
        """
        return all(self._thread.run(partial(_call_workers, self._engine, ResetPrefixCache)))

    def close(self) -> None:
        """Ends the worker and frees its memory now."""
        self._thread.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _params_for_each(self, params: Params, num_prompts: int) -> list[SamplingParams]:
        if params is None:
            params = self.get_default_sampling_params()
        return params_for_each_prompt(params, num_prompts)


def _generate(
    engine: Engine,
    prepare: Callable[..., Prompt],
    inputs: Sequence[tuple[Any, ...]],
    task: Task[list[RequestOutput]],
    *,
    use_tqdm: bool,
) -> list[RequestOutput]:
    """Runs on the engine's thread. Each of `inputs` holds the arguments of one `prepare` call."""
    prompts = []
    for arguments in inputs:
        engine.raise_if_failed()
        if task.cancelled:
            return []
        prompts.append(prepare(*arguments))
    num_requests = sum(prompt.params.n for prompt in prompts)
    with tqdm(total=num_requests, desc="Generating", disable=not use_tqdm) as progress_bar:
        try:
            states = engine.submit(prompts, notify=lambda: None)
            while engine.live and not task.cancelled and not engine.failure:
                engine.poll(wait=True)
                num_finished = num_requests - len(engine.live)
                progress_bar.update(num_finished - progress_bar.n)
        finally:
            engine.abort(list(engine.live.values()))
    engine.raise_if_failed()
    if task.cancelled:
        return []
    remaining = iter(states)
    groups = [list(itertools.islice(remaining, prompt.params.n)) for prompt in prompts]
    return [request_output(engine.tokenizer, group) for group in groups]


def _call_workers(
    engine: Engine, make_call: Callable[[int], AnyCall], task: Task[list[Any]]
) -> list[Any]:
    """Runs on the engine's thread, and returns each replica's result."""
    results = engine.start_call(make_call)
    try:
        while not results.done():
            engine.raise_if_failed()
            if task.cancelled:
                return []
            engine.poll(wait=True)
        return results.result()
    finally:
        results.cancel()
