"""Generation from Python, without a server."""

import inspect
import itertools
import os
import weakref
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence, Sized
from functools import partial, wraps
from numbers import Integral
from typing import Any, ParamSpec, Self, TypeVar

from tqdm import tqdm

from stoker.contract.errors import ArgumentError, RequestError, StartupError, short_repr
from stoker.contract.messages import AnyCall, ResetPrefixCache
from stoker.contract.params import SamplingParams
from stoker.contract.settings import Settings, flag, merged
from stoker.contract.speculation import SHORTHANDS
from stoker.contract.vllm.flag_names import closest_flag, is_vllm_flag
from stoker.contract.vllm.flags import UNUSED_FLAGS, check_vllm_flags
from stoker.engine.engine import Engine
from stoker.engine.outputs import RequestOutput, request_output
from stoker.engine.prepare.prompts import Prompt
from stoker.engine.thread import EngineThread, Task
from stoker.system.streams import open_missing_streams

Params = SamplingParams | Sequence[SamplingParams] | None
P = ParamSpec("P")
T = TypeVar("T")


class _SettingError(StartupError, TypeError):
    """Python and vLLM raise `TypeError` for such an argument, and the manual says `ValueError`."""


def _known_arguments_only(method: Callable[P, T]) -> Callable[P, T]:
    """Makes the `TypeError` for a call that does not fit the signature a `ValueError` too."""
    signature = inspect.signature(method)

    @wraps(method)
    def checked(*arguments: P.args, **keywords: P.kwargs) -> T:
        try:
            signature.bind(*arguments, **keywords)
        except TypeError as error:
            raise ArgumentError(f"{method.__qualname__}: {error}.") from None
        return method(*arguments, **keywords)

    return checked


class LLM:
    """A model in a worker process, which ends with this object or with the program.

    The keyword arguments are `stoker serve`'s flags with underscores, apart from those of the
    HTTP server: `dtype`, `max_model_len`, `seed` and so on. None leaves one at its default.
    """

    def __init__(self, model: str | os.PathLike[str], **settings: Any) -> None:
        open_missing_streams()
        self._engine = engine = Engine(_read_settings(model, settings))
        self._thread = EngineThread(engine)
        try:
            weakref.finalize(self, self._thread.close)
            self._thread.run(lambda call: engine.wait_until_ready())
        except BaseException:
            self.close()
            raise

    def get_default_sampling_params(self) -> SamplingParams:
        """The model's own defaults, which apply when a call gives no `sampling_params`."""
        return SamplingParams(**self._engine.sampling_defaults)

    @_known_arguments_only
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
        # A torch `Dataset` has only `__getitem__`, which is enough to iterate over.
        if not isinstance(prompts, Iterable) and not hasattr(prompts, "__getitem__"):
            raise ArgumentError(
                f"prompts must be a prompt or a list of them, not {short_repr(prompts)}."
            )
        many = not isinstance(prompts, str | Mapping)
        prompts = list(prompts) if many else [prompts]
        if prompts and isinstance(prompts[0], Integral):
            prompts = [prompts]
        priority = [0] * len(prompts) if priority is None else priority
        if not isinstance(priority, Sized) or len(priority) != len(prompts):
            raise RequestError(f"priority must have a number for each of {len(prompts)} prompts.")
        engine = self._engine

        def prepare(prompt: Any, params: SamplingParams, rank: int) -> Prompt:
            source, photos = _source(prompt), engine.vision.open(_images(prompt))
            return engine.prompts.check(source, params, photos, priority=rank)

        rows = list(zip(prompts, self._each(sampling_params, len(prompts)), priority, strict=True))
        return self._thread.run(partial(_answer, engine, prepare, rows, use_tqdm))

    @_known_arguments_only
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
        if not isinstance(messages, Sequence):
            raise ArgumentError(f"messages must be a list, not {short_repr(messages)}.")
        conversations = (
            messages if messages and isinstance(messages[0], list | tuple) else [messages]
        )
        engine = self._engine

        def prepare(conversation: Sequence[Any], params: SamplingParams) -> Prompt:
            text, photos = engine.template.render(
                conversation,
                add_generation_prompt=add_generation_prompt,
                continue_final_message=continue_final_message,
                tools=tools,
                variables=chat_template_kwargs,
                source=chat_template,
            )
            return engine.prompts.check(text, params, photos, add_special_tokens=False)

        each = self._each(sampling_params, len(conversations))
        rows = list(zip(conversations, each, strict=True))
        return self._thread.run(partial(_answer, engine, prepare, rows, use_tqdm))

    @_known_arguments_only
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

    def _each(self, params: Params, count: int) -> list[SamplingParams]:
        params = self.get_default_sampling_params() if params is None else params
        if isinstance(params, SamplingParams):
            return [params.clone()] * count
        if not isinstance(params, Collection) or not all(
            isinstance(each, SamplingParams) for each in params
        ):
            raise ArgumentError(
                "sampling_params must be a SamplingParams or a list of them, "
                f"not {short_repr(params)}."
            )
        if len(params) != count:
            raise RequestError(f"There are {count} prompts but {len(params)} sampling_params.")
        return [each.clone() for each in params]


def _read_settings(model: object, arguments: dict[str, Any]) -> Settings:
    if not isinstance(model, str | os.PathLike):
        raise _SettingError(f"model must be a Hub id or a folder, not {short_repr(model)}")
    own = Settings.__struct_fields__
    accepted = {
        flag(name): name for name in (*own, *SHORTHANDS, *UNUSED_FLAGS, "disable_log_stats")
    }
    for name, value in arguments.items():
        if name in accepted.values():
            continue
        if not is_vllm_flag(flag(name)):
            close = closest_flag(flag(name), accepted)
            hint = f"; did you mean {accepted[close]}?" if close else ""
            raise _SettingError(f"LLM has no argument {short_repr(name)}{hint}")
        if value is not None:
            raise _SettingError(f"LLM does not support vLLM's argument {short_repr(name)}")
    check_vllm_flags(arguments)
    given = {name: arguments[name] for name in own if arguments.get(name) is not None}
    keys = {key: arguments.get(name) for name, key in SHORTHANDS.items()}
    if stated := {key: value for key, value in keys.items() if value is not None}:
        given["speculative_config"] = merged(given.get("speculative_config"), stated)
    return Settings(model=os.fspath(model), **given)


def _answer(
    engine: Engine,
    prepare: Callable[..., Prompt],
    rows: Sequence[tuple[Any, ...]],
    show_progress: bool,
    call: Task[list[RequestOutput]],
) -> list[RequestOutput]:
    """Runs on the engine's thread. `prepare` makes a prompt from the values in each row."""
    prompts = []
    for row in rows:
        engine.raise_if_failed()
        if call.abandoned:
            return []
        prompts.append(prepare(*row))
    total = sum(prompt.params.n for prompt in prompts)
    with tqdm(total=total, desc="Generating", disable=not show_progress) as bar:
        try:
            choices = engine.submit(prompts, notify=lambda: None)
            while engine.live and not call.abandoned and not engine.failure:
                engine.poll(wait=True)
                bar.update(total - len(engine.live) - bar.n)
        finally:
            engine.abort(list(engine.live.values()))
    engine.raise_if_failed()
    if call.abandoned:
        return []
    remaining = iter(choices)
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
            if task.abandoned:
                return []
            engine.poll(wait=True)
        return results.result()
    finally:
        results.cancel()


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
        raise RequestError(f"multi_modal_data may hold images, but not {short_repr(others.pop())}.")
    images = media.get("image")
    return [] if images is None else [*images] if isinstance(images, list | tuple) else [images]
