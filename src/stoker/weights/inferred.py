"""Infers which modules a checkpoint quantises, and how, from its `quantization_config` alone.

Loading never relies on this, since the config's lists are sometimes wrong. It serves where there
are no tensors to look at.
"""

import math
import re
from pathlib import Path
from typing import Any

from stoker.weights.checkpoint import ITEM_BYTES, StoredTensor
from stoker.weights.detection import weight_in
from stoker.weights.formats import Stored
from stoker.weights.quant_config import read_rules, stated_quantisation
from stoker.weights.schemes import MICROSCALED, ModuleList, Scheme

# This matches a projection of the language model, and captures the index of its layer.
_PROJECTION = re.compile(r"model\.layers\.(\d+)\..*(proj\w*|\.w[123])")
_EXCLUSION_FIELDS = ("ignore", "ignored_layers", "modules_to_not_convert", "exclude_modules")
# Without tensors, a model is declared with the first of these, but a config may list the second.
_OTHER_NAMES = {
    "in_proj_qkvz": "in_proj_qkv",
    "in_proj_ba": "in_proj_b",
    **dict.fromkeys(("q_proj", "k_proj", "v_proj"), "qkv_proj"),
    **dict.fromkeys(("gate_proj", "up_proj"), "gate_up_proj"),
}
_DEFAULT_EXL3_BITS = 4
_DEFAULT_EXL3_HEAD_BITS = 6


class InferredQuantisation:
    def __init__(self, config: dict[str, Any]) -> None:
        """`config` is all of a config.json that has been checked."""
        text = config.get("text_config") or {}
        dtypes = [each.get(key) for each in (config, text) for key in ("dtype", "torch_dtype")]
        self.is_float16 = "float16" in dtypes
        self._stated = stated_quantisation(config) or {}
        rules = read_rules(self._stated)
        self._rules = [(ModuleList(targets), scheme) for targets, scheme in rules]
        self._schemes = [scheme for _, scheme in rules if scheme]
        self._only_experts = "routed_experts_only" in str(self._stated.get("scope"))
        self._excluded = _excluded_modules(self._stated)

    @property
    def description(self) -> str:
        """A clause that tells the user what has been assumed."""
        if not self._schemes:
            return "no weight is quantised"
        formats = " or ".join(dict.fromkeys(map(self._describe, self._schemes)))
        if self._only_experts:
            which = "the routed experts"
        else:
            which = "the projections that quantization_config covers"
        return f"{which} are {formats}, and the other weights are not quantised"

    def _describe(self, scheme: Scheme) -> str:
        if scheme.format in MICROSCALED:
            return scheme.format.upper()
        bits = self._mean_exl3_bits if scheme.format == "exl3" else scheme.bits
        return f"{bits}-bit {scheme.method}"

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
        elif scheme.format == "int" and scheme.method == "compressed-tensors":
            tensors[f"{module}.weight_packed"] = _header((), "I32")
        weight = weight_in(tensors, module, (shape[0], shape[1]), scheme)
        for tensor_name, expected in weight.expected.items():
            is_fp32 = scheme.method in ("fp8", "modelopt") and "F32" in expected.dtypes
            dtype = "F32" if is_fp32 else next(iter(expected.dtypes))
            tensors[tensor_name] = _header(expected.shape, dtype)
        return tensors

    def _scheme_of(self, module: str) -> Scheme | None:
        parent, dot, last = module.rpartition(".")
        names = {module, parent + dot + _OTHER_NAMES.get(last, last)}

        def is_in(modules: ModuleList) -> bool:
            return any(name in modules for name in names)

        if not self._schemes or is_in(self._excluded):
            return None
        if self._only_experts and ".experts." not in module:
            return None
        is_exl3_head = module == "lm_head" and self._schemes[0].format == "exl3"
        if is_exl3_head or _PROJECTION.fullmatch(module):
            matching = (scheme for targets, scheme in self._rules if is_in(targets))
        else:  # Quantisers leave the head, the embedding and the routers alone unless they say so.
            matching = (scheme for targets, scheme in self._rules if targets.names(module))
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


def _strings(value: Any) -> list[str]:
    return [str(each) for each in value] if isinstance(value, list) else []


def _header(shape: tuple[int, ...], dtype: str) -> StoredTensor:
    """Returns a tensor that has a shape and a type, but no file."""
    return StoredTensor(Path(), 0, math.prod(shape) * ITEM_BYTES[dtype], dtype, shape)
