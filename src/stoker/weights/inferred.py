"""Infers which modules a checkpoint quantises, and how, from its `quantization_config` alone.

Loading never relies on this, since the config's lists are sometimes wrong. It serves where there
are no tensors to look at.
"""

import math
import re
from pathlib import Path
from typing import Any

from stoker.weights.checkpoint import ITEM_BYTES, StoredTensor
from stoker.weights.formats import FORMATS, Stored
from stoker.weights.schemes import ModuleList, Scheme, read_schemes, stated_quantisation

# This matches a projection of the language model, and captures the index of its layer.
_PROJECTION = re.compile(r"model\.layers\.(\d+)\..*(proj\w*|\.w[123])")
_EXCLUSION_FIELDS = ("ignore", "ignored_layers", "modules_to_not_convert")
_DEFAULT_EXL3_BITS = 4
_DEFAULT_EXL3_HEAD_BITS = 6


class InferredQuantisation:
    def __init__(self, config: dict[str, Any]) -> None:
        """`config` is all of a config.json that has been checked."""
        text = config.get("text_config") or {}
        dtypes = [each.get(key) for each in (config, text) for key in ("dtype", "torch_dtype")]
        self.is_float16 = "float16" in dtypes
        self._stated = stated_quantisation(config) or {}
        self._schemes = read_schemes(self._stated)
        self._only_experts = "routed_experts_only" in str(self._stated.get("scope"))
        self._excluded = _excluded_modules(self._stated)
        self._schemes_by_target = _schemes_by_target(self._stated)

    @property
    def description(self) -> str:
        """A clause that tells the user what has been assumed."""
        if not self._schemes:
            return "no weight is quantised"
        scheme = self._schemes[0]
        bits = self._mean_exl3_bits if scheme.format == "exl3" else scheme.bits
        if self._only_experts:
            which = "the routed experts"
        else:
            which = "the projections that quantization_config covers"
        return f"{which} are {bits}-bit {scheme.method}, and the other weights are not quantised"

    def quantised_tensors(self, name: str, shape: tuple[int, ...]) -> Stored:
        """Returns the headers that stand in this weight's place, or none if it stays as floats."""
        module = name.removesuffix(".weight")
        scheme = self._scheme_of(module) if len(shape) == 2 else None
        if scheme is None:
            return {}
        # The presence or the shape of these first tensors picks among a format's variants.
        tensors: Stored = {}
        if scheme.format == "exl3":
            bits = self._exl3_bits(module)
            if bits > 8:
                return {}
            tensors[f"{module}.trellis"] = _header((16 * bits,), "I16")
            tensors[f"{module}.mcg"] = _header((1,), "I32")
        elif scheme.format == "int":
            tensors[f"{module}.weight_packed"] = _header((), "I32")
        rows, inputs = shape
        weight = FORMATS[scheme.format](tensors, module, rows, inputs, scheme)
        for tensor_name, expected in weight.expected.items():
            is_fp8_scale = scheme.method == "fp8" and "F32" in expected.dtypes
            dtype = "F32" if is_fp8_scale else next(iter(expected.dtypes))
            tensors[tensor_name] = _header(expected.shape, dtype)
        return tensors

    def _scheme_of(self, module: str) -> Scheme | None:
        if not self._schemes or module in self._excluded:
            return None
        if self._only_experts and ".experts." not in module:
            return None
        is_exl3_head = module == "lm_head" and self._schemes[0].format == "exl3"
        if not is_exl3_head and not _PROJECTION.fullmatch(module):
            return None
        if not self._schemes_by_target:
            return self._schemes[0]
        matching = (scheme for targets, scheme in self._schemes_by_target if module in targets)
        return next(matching, None)

    @property
    def _mean_exl3_bits(self) -> Any:
        return self._stated.get("bits") or _DEFAULT_EXL3_BITS

    def _exl3_bits(self, module: str) -> int:
        """A mean of 3.5 bits is taken to be layers of 3 and of 4 bits in turn."""
        projection = _PROJECTION.fullmatch(module)
        if not projection:
            head_bits = self._stated.get("head_bits")
            return head_bits if type(head_bits) is int else _DEFAULT_EXL3_HEAD_BITS
        mean = float(self._mean_exl3_bits)
        layer = int(projection[1])
        return math.floor(mean * (layer + 1)) - math.floor(mean * layer)


def _excluded_modules(stated: dict[str, Any]) -> ModuleList:
    entries = [entry for field in _EXCLUSION_FIELDS for entry in _strings(stated.get(field))]
    for pattern in stated.get("dynamic") or ():
        if pattern.startswith("-:"):  # This is how GPTQ marks an exclusion.
            entries.append("re:" + pattern.removeprefix("-:"))
    return ModuleList(entries)


def _schemes_by_target(stated: dict[str, Any]) -> list[tuple[ModuleList, Scheme]]:
    """Returns the targets and the scheme of each of compressed-tensors' groups."""
    found = []
    for group in (stated.get("config_groups") or {}).values():
        schemes = read_schemes(stated | {"config_groups": {"": group}}) if group else ()
        if schemes:
            targets = _strings(group.get("targets")) or ["Linear"]
            found.append((ModuleList(targets), schemes[0]))
    return found


def _strings(value: Any) -> list[str]:
    return [str(each) for each in value] if isinstance(value, list) else []


def _header(shape: tuple[int, ...], dtype: str) -> StoredTensor:
    """Returns a tensor that has a shape and a type, but no file."""
    return StoredTensor(Path(), 0, math.prod(shape) * ITEM_BYTES[dtype], dtype, shape)
