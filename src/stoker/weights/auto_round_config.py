"""Reads the quantisation config of Intel's AutoRound, which stores weights in others' formats."""

import re
from typing import Any

import msgspec

from stoker.contract.errors import short_repr
from stoker.weights.schemes import EVERY_LINEAR, MX_GROUP, Rule, Scheme, require

_METHOD = "auto-round"
_UNQUANTISED_BITS = 16
_ROTATIONS = ("rotation_config", "hadamard_config", "spinquant_config", "transform_config")
_PATTERN_SIGNS = re.compile(r"[*+?^$()\[\]{}|\\]")


class _Layer(msgspec.Struct):
    """These fields stand at the top of the config, and `extra_config` changes them by module."""

    bits: float = 4
    group_size: int | tuple[int, int] = 128  # -1 is a whole row, and 0 a whole tensor
    sym: bool = True
    data_type: str = "int"


class _Config(msgspec.Struct):
    packing_format: str = ""
    backend: str = ""  # Older releases name the packing here.
    fmt: str = "e4m3"
    extra_config: dict[str, dict[str, Any]] = {}


def is_auto_round(stated: dict[str, Any]) -> bool:
    method = str(stated.get("quant_method")).strip().lower().replace("_", "-")
    return method in (_METHOD, f"intel/{_METHOD}", "inc")


def auto_round_rules(stated: dict[str, Any]) -> list[Rule]:
    config = msgspec.convert(stated, _Config, strict=False)
    for name in _ROTATIONS:
        require(not stated.get(name), f"AutoRound's {name}")

    def scheme(changes: dict[str, Any]) -> Scheme | None:
        layer = msgspec.convert(stated | changes, _Layer, strict=False)
        return _scheme(layer, config) if layer.bits < _UNQUANTISED_BITS else None

    modules: dict[Scheme | None, list[str]] = {}
    for key, changes in config.extra_config.items():
        target = f"re:.*(?:{key})" if _PATTERN_SIGNS.search(key) else key
        modules.setdefault(scheme(changes), []).append(target)
    rules = [Rule(tuple(targets), each) for each, targets in modules.items()]
    rules.append(Rule(EVERY_LINEAR, scheme({})))
    # A symmetric module stores its zero points too, so if any module needs them, all are believed.
    if any(each and each.zeros for _, each in rules):
        return [_with_zeros(rule) for rule in rules]
    return rules


def _with_zeros(rule: Rule) -> Rule:
    if rule.scheme and rule.scheme.format == "gptq":
        return rule._replace(scheme=rule.scheme._replace(zeros=True))
    return rule


def _scheme(layer: _Layer, config: _Config) -> Scheme:
    data_type = layer.data_type.lower()
    bits = int(layer.bits)
    described = f"AutoRound's {layer.bits:g}-bit {short_repr(data_type)}"
    require(bits == layer.bits and "e5m" not in data_type, described)
    if data_type.startswith("mx_fp") and bits in (4, 8):
        return Scheme(_METHOD, "mxfp4" if bits == 4 else "mxfp8", bits, MX_GROUP)
    size = layer.group_size
    if data_type.startswith(("fp", "float", "block_fp")) and bits == 8:
        require("e4m3" in config.fmt.lower(), f"FP8 as {short_repr(config.fmt)}")
        row_block, group = size if isinstance(size, tuple) else (int(size != 0), size)
        return Scheme(_METHOD, "float8", group=max(0, group), row_block=max(0, row_block))
    require(isinstance(size, int), f"{described} in blocks")
    group = max(0, size) if isinstance(size, int) else 0
    if data_type.startswith("nv_fp") and bits == 4:
        return Scheme(_METHOD, "nvfp4", bits, group)
    require("int" in data_type and not data_type.startswith("mx"), described)
    return _integer_scheme(config, bits, group, is_symmetric=layer.sym)


def _integer_scheme(config: _Config, bits: int, group: int, *, is_symmetric: bool) -> Scheme:
    """GPTQ's own packing stores each zero point less one. AutoRound's and GPTQModel's do not."""
    packing = (config.packing_format or config.backend or "auto").lower()
    if "awq" in packing:
        require(bits == 4, f"{bits}-bit awq")
        return Scheme(_METHOD, "awq", bits, group, zeros=True)
    is_known = packing in ("auto", "auto_round") or re.search("gptq|exllama|triton|marlin", packing)
    require(is_known, f"AutoRound's {short_repr(packing)} packing of integers")
    is_gptq = packing == "auto" or ("gptq" in packing and "gptqmodel" not in packing)
    return Scheme(_METHOD, "gptq", bits, group, zeros=not is_symmetric, zero_offset=int(is_gptq))
