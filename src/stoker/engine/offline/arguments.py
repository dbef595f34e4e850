"""Reads the arguments of the Python API's methods, in each of the forms that vLLM accepts."""

import inspect
from collections.abc import Callable, Collection, Iterable, Mapping, Sized
from functools import wraps
from numbers import Integral
from typing import Any, NamedTuple, ParamSpec, TypeVar

import msgspec

from stoker.contract import params as contract
from stoker.contract.errors import ArgumentError, RequestError, short_repr
from stoker.engine.offline.params import SamplingParams
from stoker.engine.offline.settings import asks_for_nothing

P = ParamSpec("P")
T = TypeVar("T")

_PROMPT_KEYS = ("prompt", "prompt_token_ids", "multi_modal_data", "multi_modal_uuids", "cache_salt")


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


def refuse_unless_empty(**arguments: object) -> None:
    """Refuses the first of these unsupported arguments of vLLM's that asks for something."""
    for name, value in arguments.items():
        if not asks_for_nothing(value):
            raise ArgumentError(f"vLLM's argument {name} is not supported.", name)


def as_request_ids(given: Any) -> set[str]:
    """Returns a set of ids, given either several or a single one."""
    listed = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    if not all(isinstance(each, str) for each in listed):
        raise ArgumentError(f"A request's id must be a string, not {short_repr(given)}.")
    return set(listed)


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


def as_sampling_params(params: object) -> SamplingParams:
    """Returns a copy that is checked again, since callers may have assigned to fields."""
    if not isinstance(params, contract.SamplingParams):
        raise ArgumentError(f"sampling_params must be a SamplingParams, not {short_repr(params)}.")
    return SamplingParams(**msgspec.structs.asdict(params))


def params_for_each_prompt(params: Any, num_prompts: int) -> list[SamplingParams]:
    """Returns checked copies, given one `SamplingParams` for all prompts or one for each."""
    if not isinstance(params, Collection) or isinstance(params, Mapping | str):
        return [as_sampling_params(params)] * num_prompts
    copies = list(map(as_sampling_params, params))
    if len(copies) != num_prompts:
        raise RequestError(f"There are {num_prompts} prompts but {len(copies)} sampling_params.")
    return copies


def priority_for_each_prompt(priority: Any, num_prompts: int) -> list[Any]:
    """Returns a list, given None, one priority for all prompts, or one for each."""
    if not isinstance(priority, Sized):
        return [priority or 0] * num_prompts
    if len(priority) != num_prompts or not isinstance(priority, Iterable):
        raise RequestError(f"priority must have a number for each of {num_prompts} prompts.")
    return list(priority)


def text_or_token_ids(prompt: Any) -> Any:
    if not isinstance(prompt, Mapping):
        return prompt
    for key, value in prompt.items():
        if key not in _PROMPT_KEYS and not asks_for_nothing(value):
            raise RequestError(
                f"A prompt's {short_repr(key)} is not supported. A prompt given as a dict holds "
                '"prompt" or "prompt_token_ids", and may hold "multi_modal_data" and "cache_salt".'
            )
    for key in ("prompt_token_ids", "prompt"):
        if prompt.get(key) is not None:
            return prompt[key]
    raise RequestError('A prompt given as a dict holds "prompt" or "prompt_token_ids".')


def prompt_images(prompt: Any) -> list[Any]:
    """Returns the images in a prompt's `multi_modal_data`, which holds one or a list of them."""
    if not isinstance(prompt, Mapping):
        return []
    media = prompt.get("multi_modal_data") or {}
    if not isinstance(media, Mapping):
        raise RequestError('multi_modal_data must be a dict such as {"image": ...}.')
    for kind, items in media.items():
        if kind != "image" and not asks_for_nothing(items):
            raise RequestError(f"multi_modal_data may hold images, but not {short_repr(kind)}.")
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
    max_length = options.pop("max_length", None)
    if options.pop("truncation", max_length is not None) not in (False, "do_not_truncate"):
        truncate_to = -1 if max_length is None else max_length
    side = options.pop("truncation_side", "left")
    if side not in ("left", "right"):
        raise RequestError(f"truncation_side must be left or right, not {short_repr(side)}.")
    for name, value in options.items():
        if value not in (False, "do_not_pad"):
            raise ArgumentError(f"tokenization_kwargs does not support {short_repr(name)}.")
    return Tokenization(add_special_tokens, truncate_to, side)
