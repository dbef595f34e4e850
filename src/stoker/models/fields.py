"""Helpers for reading and checking the fields of config.json."""

from collections.abc import Collection, Mapping
from typing import Annotated, Any

import msgspec

from stoker.contract.errors import StartupError, short_repr

Count = Annotated[int, msgspec.Meta(gt=0)]
CountOrZero = Annotated[int, msgspec.Meta(ge=0)]
Positive = Annotated[float, msgspec.Meta(gt=0)]
Json = dict[str, Any]

GELU_TANH_NAMES = ("gelu_pytorch_tanh", "gelu_new")  # transformers has both for one function.

# Some fields change a model's answers in transformers or in vLLM, and are not implemented. This
# maps each of them to the values that ask for what Stoker computes anyway. Null always does. A
# field that only adds or removes tensors needs no entry, since the check of the tensors refuses it.
AllowedValues = Mapping[str, tuple[Any, ...]]


def without_nulls(fields: Json) -> Json:
    return {name: value for name, value in fields.items() if value is not None}


def read_field(fields: Json, name: str, kind: Any, default: Any = None) -> Any:
    """Returns one field as this type, or raises an error that names it."""
    try:
        return msgspec.convert(fields.get(name, default), kind, strict=False)
    except msgspec.ValidationError as error:
        raise StartupError(f"{name}: {error}") from None


def check_allowed(fields: Json, allowed: AllowedValues) -> None:
    for name, values in allowed.items():
        given = fields.get(name)
        value = given.strip().lower() if isinstance(given, str) else given
        if value not in (None, "", *values):
            choices = f", only {' or '.join(map(str, values))}" if values else ""
            raise StartupError(f"{name} {short_repr(given)} is not implemented{choices}")


def check_per_layer(
    name: str, entries: tuple[Any, ...], num_layers: int, known: Collection[Any]
) -> None:
    """Checks a list with an entry for each layer. A longer one may also describe MTP layers."""
    if len(entries) < num_layers:
        raise StartupError(f"{name} has {len(entries)} entries for {num_layers} layers")
    for entry in entries[:num_layers]:
        if entry not in known:
            raise StartupError(f"{name} holds {short_repr(entry)}, which is not implemented")


def check_top_k(top_k: int, num_experts: int) -> None:
    if 0 < num_experts < top_k:
        raise StartupError("num_experts_per_tok exceeds the number of experts")
    if num_experts and not top_k:
        raise StartupError("num_experts_per_tok must be at least 1 in a model with experts")


def check_expert_groups(top_k: int, num_experts: int, *, num_groups: int, top_groups: int) -> None:
    """Checks `n_group` and `topk_group`. They change nothing unless some group is left out."""
    check_top_k(top_k, num_experts)
    if top_groups >= num_groups:
        return
    if num_experts % num_groups or num_experts < 2 * num_groups:
        raise StartupError("n_group must divide the experts into equal groups of two or more")
    if top_k > top_groups * num_experts // num_groups:
        raise StartupError("num_experts_per_tok exceeds the experts in topk_group groups")


def scheduled_indexer_types(
    num_layers: int, *, pattern: str | list[str] | None, period: int, offset: int
) -> tuple[str, ...]:
    """Returns GLM's `indexer_types` from a pattern such as FSSF, or else from a period.

    The first `offset` layers have an indexer each, and the period counts from the last of those.
    """
    if pattern is not None:
        letters = {"F": "full", "S": "shared"}
        return tuple(letters.get(each, each) for each in pattern)
    distances = (max(0, index + 1 - offset) for index in range(num_layers))
    return tuple("shared" if distance % max(1, period) else "full" for distance in distances)
