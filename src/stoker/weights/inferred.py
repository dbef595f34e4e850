"""Which modules a checkpoint packs, and how, going only by its `quantization_config`.

Loading never relies on this, since the config's lists are sometimes wrong. It serves where there
are no tensors to look at.
"""

import math
import re
from pathlib import Path
from typing import Any

from stoker.weights.checkpoint import ITEM_BYTES, StoredTensor
from stoker.weights.formats import FORMATS, Stored
from stoker.weights.schemes import Names, Scheme, read_schemes, stated_quantisation

_PROJECTION = re.compile(r"model\.layers\.(\d+)\..*(proj\w*|\.w[123])")  # of the language model
_EXCEPTIONS = ("ignore", "ignored_layers", "modules_to_not_convert")


class InferredQuantisation:
    def __init__(self, config: dict[str, Any]) -> None:
        """`config` is all of a config.json that has been checked."""
        text = config.get("text_config") or {}
        self._stated = stated = stated_quantisation(config) or {}
        types = [each.get(key) for each in (config, text) for key in ("dtype", "torch_dtype")]
        self.is_float16 = "float16" in types
        self._schemes = read_schemes(stated)
        self._only_experts = "routed_experts_only" in str(stated.get("scope"))
        left_out = [each for key in _EXCEPTIONS for each in _listed(stated.get(key))]
        left_out += [f"re:{each[2:]}" for each in stated.get("dynamic") or () if each[:2] == "-:"]
        self._left_out = Names(left_out)
        self._groups = [
            (Names(_listed(group.get("targets")) or ["Linear"]), schemes[0])
            for group in (stated.get("config_groups") or {}).values()
            if group and (schemes := read_schemes(stated | {"config_groups": {"": group}}))
        ]

    @property
    def description(self) -> str:
        if not self._schemes:
            return "no weight is quantised"
        scheme = self._schemes[0]
        bits = self._stated.get("bits") or 4 if scheme.format == "exl3" else scheme.bits
        which = "the projections that quantization_config covers"
        which = "the routed experts" if self._only_experts else which
        return f"{which} are {bits}-bit {scheme.method}, and the other weights are not quantised"

    def packed(self, name: str, shape: tuple[int, ...]) -> Stored:
        """The tensors that stand in the place of this weight. None do if it is stored as floats."""
        module = name.removesuffix(".weight")
        if len(shape) != 2 or not (scheme := self._scheme(module)):
            return {}
        # The tensors whose presence or shape picks among a format's variants.
        hints: dict[str, tuple[tuple[int, ...], str]] = {}
        if scheme.format == "exl3":
            if (bits := self._trellis_bits(module)) > 8:
                return {}
            hints = {"trellis": ((16 * bits,), "I16"), "mcg": ((1,), "I32")}
        elif scheme.format == "int":
            hints = {"weight_packed": ((), "I32")}
        found = {f"{module}.{suffix}": _tensor(*hint) for suffix, hint in hints.items()}
        source = FORMATS[scheme.format](found, module, shape[0], shape[1], scheme)
        return found | {
            tensor: _tensor(
                size, "F32" if scheme.method == "fp8" and "F32" in types else next(iter(types))
            )
            for tensor, (size, types) in source.expected.items()
        }

    def _scheme(self, module: str) -> Scheme | None:
        if not self._schemes or module in self._left_out:
            return None
        if self._only_experts and ".experts." not in module:
            return None
        is_head = module == "lm_head" and self._schemes[0].format == "exl3"
        if not is_head and not _PROJECTION.fullmatch(module):
            return None
        if not self._groups:
            return self._schemes[0]
        return next((scheme for targets, scheme in self._groups if module in targets), None)

    def _trellis_bits(self, module: str) -> int:
        """A mean of 3.5 bits is layers of 3 and 4 in turn."""
        if not (found := _PROJECTION.fullmatch(module)):
            head = self._stated.get("head_bits")
            return head if type(head) is int else 6
        mean, layer = float(self._stated.get("bits") or 4), int(found[1])
        return math.floor(mean * (layer + 1)) - math.floor(mean * layer)


def _listed(value: Any) -> list[str]:
    return [str(each) for each in value] if isinstance(value, list) else []


def _tensor(shape: tuple[int, ...], dtype: str) -> StoredTensor:
    return StoredTensor(Path(), 0, math.prod(shape) * ITEM_BYTES[dtype], dtype, shape)
