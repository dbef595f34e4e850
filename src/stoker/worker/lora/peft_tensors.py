"""Sorts the tensors of PEFT's file by module, and gives each module its rank and scale."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

from stoker.contract.errors import StartupError, short_repr
from stoker.contract.lora import AdapterConfig
from stoker.lora.peft_config import pattern_regex
from stoker.weights.checkpoint import StoredTensor

T = TypeVar("T")

_PREFIX = "base_model.model."
# A file that was written from a raw state dict keeps the adapter's name, which is "default".
_LORA_TENSOR = re.compile(
    r"(?P<module>.+)\.lora_(?:(?P<table>embedding_)?(?P<factor>[AB])|magnitude_vector)"
    r"(?:\.default)?(?:\.weight)?"
)
_WHOLE_TENSOR = re.compile(
    r"(?P<module>.+?)(?:\.base_layer|\.modules_to_save(?:\.default)?)?\.(?P<kind>weight|bias)"
)
_PLAIN_KEY = re.compile(r"\w+(\.\w+)*")


@dataclass
class _Found:
    A: StoredTensor | None = None
    B: StoredTensor | None = None
    magnitude: StoredTensor | None = None
    is_embedding: bool = False


class Factors(NamedTuple):
    """One module's tensors, as PEFT stores them."""

    a: StoredTensor
    b: StoredTensor
    magnitude: StoredTensor | None
    is_embedding: bool


class WholeTensor(NamedTuple):
    """A weight or bias of the model's own, which PEFT saved beside the adapter."""

    module: str
    kind: str  # "weight" or "bias"
    tensor: StoredTensor


def sort_tensors(
    tensors: Mapping[str, StoredTensor], config: AdapterConfig
) -> tuple[dict[str, Factors], list[WholeTensor]]:
    """Returns the factors by their module's name in PEFT, and all other tensors."""
    found: dict[str, _Found] = {}
    whole = []
    for key, tensor in tensors.items():
        name = key.removeprefix(_PREFIX)
        if match := _LORA_TENSOR.fullmatch(name):
            entry = found.setdefault(match["module"], _Found())
            part = match["factor"] or "magnitude"
            if getattr(entry, part):
                raise StartupError(f"it holds {short_repr(name, 200)} under two names")
            setattr(entry, part, tensor)
            entry.is_embedding |= bool(match["table"])
        elif "lora_" not in name and (match := _WHOLE_TENSOR.fullmatch(name)):
            whole.append(WholeTensor(match["module"], match["kind"], tensor))
        else:
            raise StartupError(f"its tensor {short_repr(key, 200)} is not one of LoRA's")
    return {module: _factors(module, each, config) for module, each in found.items()}, whole


def _factors(module: str, found: _Found, config: AdapterConfig) -> Factors:
    shown = short_repr(module, 200)
    if found.A is None or found.B is None:
        raise StartupError(f"its module {shown} has no lora_{'A' if found.A is None else 'B'}")
    if config.use_dora and found.magnitude is None:
        raise StartupError(f"use_dora is set, but its module {shown} has no lora_magnitude_vector")
    if found.magnitude and not config.use_dora:
        raise StartupError(f"its module {shown} has a lora_magnitude_vector, but use_dora is off")
    return Factors(found.A, found.B, found.magnitude, found.is_embedding)


class Scaling:
    def __init__(self, config: AdapterConfig) -> None:
        self._use_rslora = config.use_rslora
        self._ranks = _Pattern(config.rank_pattern, config.r)
        self._alphas = _Pattern(config.alpha_pattern, config.lora_alpha)

    def rank_and_scale(self, name: str) -> tuple[int, float]:
        """`name` is PEFT's for the module, or for the parameter if the adapter targets that."""
        rank = self._ranks.value(name)
        return rank, self._alphas.value(name) / (math.sqrt(rank) if self._use_rslora else rank)


class _Pattern(Generic[T]):
    """A `rank_pattern` or an `alpha_pattern`.

    Some tools give every module a key. So a key that is a plain name is looked up, and not tried.
    """

    def __init__(self, pattern: Mapping[str, T], default: T) -> None:
        self._values = [*pattern.values(), default]
        self._plain = {key: place for place, key in enumerate(pattern) if _PLAIN_KEY.fullmatch(key)}
        self._regexes = [
            (place, pattern_regex(key))
            for place, key in enumerate(pattern)
            if key not in self._plain
        ]

    def value(self, name: str) -> T:
        parts = name.split(".")
        endings = (".".join(parts[first:]) for first in range(len(parts)))
        places = [self._plain[ending] for ending in endings if ending in self._plain]
        places += [place for place, regex in self._regexes if regex.match(name)]
        return self._values[min(places, default=-1)]
