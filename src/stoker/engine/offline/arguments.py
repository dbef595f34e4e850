"""Reads the arguments of `LLM` and of its methods, in each of the forms that vLLM accepts."""

import inspect
import os
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import wraps
from numbers import Integral
from typing import Any, NamedTuple, ParamSpec, TypeVar

from stoker.contract.errors import ArgumentError, RequestError, StartupError, short_repr
from stoker.contract.params import SamplingParams
from stoker.contract.settings import Settings, flag, merged
from stoker.contract.speculation import SHORTHANDS
from stoker.contract.vllm.flag_names import closest_flag, is_vllm_flag
from stoker.contract.vllm.flags import UNUSED_FLAGS, check_vllm_flags

P = ParamSpec("P")
T = TypeVar("T")


class _SettingError(StartupError, TypeError):
    """An argument of `LLM` is unknown or of the wrong type.

    Python and vLLM raise `TypeError` for that, and the manual promises `ValueError`.
    """


def known_arguments_only(method: Callable[P, T]) -> Callable[P, T]:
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


def read_settings(model: object, arguments: dict[str, Any]) -> Settings:
    """Returns the settings for the arguments of `LLM`, in which None means the default."""
    if not isinstance(model, str | os.PathLike):
        raise _SettingError(f"model must be a Hub id or a folder, not {short_repr(model)}")
    _refuse_unknown_arguments(arguments)
    check_vllm_flags(arguments)
    given = {name: value for name, value in arguments.items() if value is not None}
    fields = {name: given[name] for name in Settings.__struct_fields__ if name in given}
    speculation = {key: given[name] for name, key in SHORTHANDS.items() if name in given}
    if speculation:
        fields["speculative_config"] = merged(fields.get("speculative_config"), speculation)
    return Settings(model=os.fspath(model), **fields)


def _refuse_unknown_arguments(arguments: dict[str, Any]) -> None:
    """Lets an unsupported argument of vLLM's through only if it is None."""
    accepted = (*Settings.__struct_fields__, *SHORTHANDS, *UNUSED_FLAGS, "disable_log_stats")
    for name, value in arguments.items():
        if name in accepted:
            continue
        if not is_vllm_flag(flag(name)):
            name_of_flag = {flag(known): known for known in accepted}
            closest = closest_flag(flag(name), name_of_flag)
            hint = f"; did you mean {name_of_flag[closest]}?" if closest else ""
            raise _SettingError(f"LLM has no argument {short_repr(name)}{hint}")
        if value is not None:
            raise _SettingError(f"LLM does not support vLLM's argument {short_repr(name)}")


def as_prompt_list(prompts: Any) -> list[Any]:
    """Returns a list of prompts, given either several or a single one."""
    # A torch `Dataset` has only `__getitem__`, which is enough to iterate over.
    if not isinstance(prompts, Iterable) and not hasattr(prompts, "__getitem__"):
        raise ArgumentError(
            f"prompts must be a prompt or a list of them, not {short_repr(prompts)}."
        )
    if isinstance(prompts, str | Mapping):
        return [prompts]
    items = list(prompts)
    is_token_ids = bool(items) and isinstance(items[0], Integral)
    return [items] if is_token_ids else items


def params_for_each_prompt(params: Any, num_prompts: int) -> list[SamplingParams]:
    """Returns checked copies, given one `SamplingParams` for all prompts or one for each."""
    if isinstance(params, SamplingParams):
        return [params.clone()] * num_prompts
    if not isinstance(params, Collection) or not all(
        isinstance(item, SamplingParams) for item in params
    ):
        raise ArgumentError(
            f"sampling_params must be a SamplingParams or a list of them, not {short_repr(params)}."
        )
    if len(params) != num_prompts:
        raise RequestError(f"There are {num_prompts} prompts but {len(params)} sampling_params.")
    return [item.clone() for item in params]


def text_or_token_ids(prompt: Any) -> Any:
    if not isinstance(prompt, Mapping):
        return prompt
    keys = set(prompt) - {"multi_modal_data"}
    if not keys or keys - {"prompt", "prompt_token_ids"}:
        raise RequestError(
            'A prompt given as a dict holds "prompt" or "prompt_token_ids", and may hold '
            '"multi_modal_data".'
        )
    return prompt.get("prompt_token_ids", prompt.get("prompt"))


def prompt_images(prompt: Any) -> list[Any]:
    """Returns the images in a prompt's `multi_modal_data`, which holds one or a list of them."""
    if not isinstance(prompt, Mapping):
        return []
    media = prompt.get("multi_modal_data") or {}
    if not isinstance(media, Mapping):
        raise RequestError('multi_modal_data must be a dict such as {"image": ...}.')
    if others := set(media) - {"image"}:
        raise RequestError(f"multi_modal_data may hold images, but not {short_repr(others.pop())}.")
    images = media.get("image")
    if images is None:
        return []
    return list(images) if isinstance(images, list | tuple) else [images]


class Tokenization(NamedTuple):
    """What `tokenization_kwargs` ask for, under the names of `PromptChecker.check`."""

    add_special_tokens: bool = True
    truncate_to: int | None = None
    truncation_side: str = "left"


def read_tokenization(given: Any, *, add_special_tokens: bool = True) -> Tokenization:
    """Reads `tokenization_kwargs`, which may have vLLM's names or transformers'."""
    if not isinstance(given, Mapping | None):
        raise ArgumentError(f"tokenization_kwargs must be a dict, not {short_repr(given)}.")
    options = {name: value for name, value in (given or {}).items() if value is not None}
    add_special_tokens = bool(options.pop("add_special_tokens", add_special_tokens))
    truncate_to = options.pop("truncate_prompt_tokens", None)
    max_length = options.pop("max_length", -1)
    side = "left"
    if options.pop("truncation", False) not in (False, "do_not_truncate"):
        truncate_to, side = max_length, "right"  # transformers keeps the start of a text
    side = options.pop("truncation_side", side)
    if side not in ("left", "right"):
        raise RequestError(f"truncation_side must be left or right, not {short_repr(side)}.")
    for name, value in options.items():
        if value not in (False, "do_not_pad"):
            raise ArgumentError(f"tokenization_kwargs does not support {short_repr(name)}.")
    return Tokenization(add_special_tokens, truncate_to, side)
