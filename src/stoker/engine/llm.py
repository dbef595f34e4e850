"""Generation from Python, without a server."""

import itertools
import os
import threading
import weakref
from collections.abc import Mapping, Sequence, Sized
from numbers import Integral
from typing import Any, Self

from tqdm import tqdm

from stoker.contract.errors import RequestError, brief
from stoker.contract.foreign import FOREIGN, review
from stoker.contract.params import SamplingParams
from stoker.contract.settings import Settings
from stoker.engine.engine import Engine
from stoker.engine.outputs import RequestOutput, request_output
from stoker.engine.prompts import Prompt

Params = SamplingParams | Sequence[SamplingParams] | None


class LLM:
    """A model in a worker process, which ends with this object or with the program.

    The keyword arguments are `stoker serve`'s flags with underscores, apart from those of the
    HTTP server: `dtype`, `max_model_len`, `seed` and so on. None leaves one at its default.
    """

    def __init__(self, model: str | os.PathLike[str], **settings: Any) -> None:
        known = Settings.__struct_fields__
        given = {
            name: value
            for name, value in settings.items()
            if (value is not None or name not in known)
            and name not in (*FOREIGN, "disable_log_stats")
        }
        review(settings)
        self._engine = Engine(Settings(model=os.fspath(model), **given))
        self._finalizer = weakref.finalize(self, self._engine.close)
        self._turn = threading.Lock()
        try:
            self._engine.wait_until_ready()
        except BaseException:
            self.close()
            raise

    def get_default_sampling_params(self) -> SamplingParams:
        """The model's own defaults, which apply when a call gives no `sampling_params`."""
        return SamplingParams(**self._engine.sampling_defaults)

    def generate(
        self,
        prompts: Any,
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
        priority: Sequence[int] | None = None,
    ) -> list[RequestOutput]:
        """One output per prompt, in order. Pass all prompts in one call, so that they batch.

        A prompt is a string, a list of token ids, `{"prompt": ...}` or `{"prompt_token_ids": ...}`.
        A dict may add `"multi_modal_data": {"image": ...}`, with a PIL image or a list of them.
        `priority` has a number for each prompt, for `scheduling_policy="priority"`.
        """
        many = not isinstance(prompts, str | Mapping)
        prompts = list(prompts) if many else [prompts]
        if prompts and isinstance(prompts[0], Integral):
            prompts = [prompts]
        priority = [0] * len(prompts) if priority is None else priority
        if not isinstance(priority, Sized) or len(priority) != len(prompts):
            raise RequestError(f"priority must have a number for each of {len(prompts)} prompts.")
        rows = zip(prompts, self._each(sampling_params, len(prompts)), priority, strict=True)
        check, vision = self._engine.prompts.check, self._engine.vision
        checked = [
            check(_source(prompt), params, vision.open(_images(prompt)), priority=rank)
            for prompt, params, rank in rows
        ]
        return self._run(checked, use_tqdm)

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
        """One output per conversation. `messages` is one conversation, or a list of them."""
        conversations = (
            messages if messages and isinstance(messages[0], list | tuple) else [messages]
        )
        prompts = []
        for conversation, params in zip(
            conversations, self._each(sampling_params, len(conversations)), strict=True
        ):
            text, photos = self._engine.template.render(
                conversation,
                add_generation_prompt=add_generation_prompt,
                continue_final_message=continue_final_message,
                tools=tools,
                variables=chat_template_kwargs,
                source=chat_template,
            )
            prompts.append(
                self._engine.prompts.check(text, params, photos, add_special_tokens=False)
            )
        return self._run(prompts, use_tqdm)

    def close(self) -> None:
        """Ends the worker and frees its memory now."""
        self._finalizer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _each(self, params: Params, count: int) -> list[SamplingParams]:
        params = self.get_default_sampling_params() if params is None else params
        if isinstance(params, SamplingParams):
            return [params.clone()] * count
        if len(params) != count:
            raise RequestError(f"There are {count} prompts but {len(params)} sampling_params.")
        return [each.clone() for each in params]

    def _run(self, prompts: list[Prompt], show_progress: bool) -> list[RequestOutput]:
        engine = self._engine
        total = sum(prompt.params.n for prompt in prompts)
        with self._turn, tqdm(total=total, desc="Generating", disable=not show_progress) as bar:
            choices = engine.submit(prompts, notify=lambda: None)
            try:
                while engine.live:
                    engine.pump(wait=True)
                    bar.update(total - len(engine.live) - bar.n)
            finally:  # after Ctrl-C, leave the engine fit for the next call
                engine.abort(choices)
        engine.raise_if_failed()
        remaining = iter(choices)
        groups = [list(itertools.islice(remaining, prompt.params.n)) for prompt in prompts]
        return [request_output(engine.tokenizer, group) for group in groups]


def _source(prompt: Any) -> Any:
    if not isinstance(prompt, Mapping):
        return prompt
    fields = {*prompt} - {"multi_modal_data"}
    if not fields or fields - {"prompt", "prompt_token_ids"}:
        raise RequestError(
            'A prompt given as a dict holds "prompt" or "prompt_token_ids", and may hold '
            '"multi_modal_data".'
        )
    return prompt.get("prompt_token_ids", prompt.get("prompt"))


def _images(prompt: Any) -> list[Any]:
    media = (prompt.get("multi_modal_data") if isinstance(prompt, Mapping) else None) or {}
    if not isinstance(media, Mapping):
        raise RequestError('multi_modal_data must be a dict such as {"image": ...}.')
    if others := {*media} - {"image"}:
        raise RequestError(f"multi_modal_data may hold images, but not {brief(others.pop())}.")
    images = media.get("image")
    return [] if images is None else [*images] if isinstance(images, list | tuple) else [images]
