"""Generation from Python, without a server."""

import itertools
import os
from collections.abc import Callable, Sequence, Sized
from typing import Any

from stoker.contract.errors import ArgumentError, RequestError, short_repr
from stoker.contract.params import SamplingParams
from stoker.engine.engine import Engine
from stoker.engine.offline.adapters import AdapterMethods, LoRARequests, with_adapters
from stoker.engine.offline.arguments import (
    as_prompt_list,
    known_arguments_only,
    params_for_each_prompt,
    prompt_images,
    read_settings,
    text_or_token_ids,
)
from stoker.engine.offline.control import ControlMethods
from stoker.engine.offline.pooling import PoolingMethods
from stoker.engine.offline.waiting import UseTqdm, let_others_run, until_finished
from stoker.engine.offline.weights import WeightMethods
from stoker.engine.outputs import RequestOutput, request_output
from stoker.engine.prepare.prompts import Prompt

Params = SamplingParams | Sequence[SamplingParams] | None


class LLM(PoolingMethods, AdapterMethods, ControlMethods, WeightMethods):
    """A model in a worker process, which ends with this object or with the program.

    The keyword arguments are `stoker serve`'s flags with underscores, apart from those of the
    HTTP server: `dtype`, `max_model_len`, `seed` and so on. None leaves one at its default.
    """

    def __init__(self, model: str | os.PathLike[str], **settings: Any) -> None:
        self._start(read_settings(model, settings))

    def get_default_sampling_params(self) -> SamplingParams:
        """Returns the model's own defaults, which apply to a call without `sampling_params`."""
        return SamplingParams(**self._engine.sampling_defaults)

    @known_arguments_only
    def generate(
        self,
        prompts: Any,
        sampling_params: Params = None,
        *,
        use_tqdm: UseTqdm = True,
        lora_request: LoRARequests = None,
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
        return self._run(_generate, prepare, inputs, lora_request, use_tqdm)

    @known_arguments_only
    def chat(
        self,
        messages: Sequence[Any],
        sampling_params: Params = None,
        use_tqdm: UseTqdm = True,
        lora_request: LoRARequests = None,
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
        return self._run(_generate, prepare, inputs, lora_request, use_tqdm)

    def _params_for_each(self, params: Params, num_prompts: int) -> list[SamplingParams]:
        if params is None:
            params = self.get_default_sampling_params()
        return params_for_each_prompt(params, num_prompts)


async def _generate(
    engine: Engine,
    prepare: Callable[..., Prompt],
    inputs: Sequence[tuple[Any, ...]],
    lora_request: LoRARequests,
    use_tqdm: UseTqdm,
) -> list[RequestOutput]:
    """Each of `inputs` holds the arguments of one `prepare` call."""
    prompts = []
    for arguments in inputs:
        await let_others_run(engine)
        prompts.append(prepare(*arguments))
    prompts = await with_adapters(engine, prompts, lora_request)
    states = engine.submit(prompts, notify=lambda: None)
    await until_finished(engine, states, use_tqdm, "Generating")
    remaining = iter(states)
    groups = [list(itertools.islice(remaining, prompt.params.n)) for prompt in prompts]
    return [request_output(engine.tokenizer, group) for group in groups]
