"""Reads the `quantization_config` of config.json into the schemes that its modules may use.

Loading reads no lists of targets and exceptions: they are sometimes wrong, and the tensors are not.
They are read only for what tensors cannot show, which is whether a module is symmetric.
"""

import re
from typing import Annotated, Any

import msgspec

from stoker.contract.errors import StartupError, short_repr
from stoker.weights.auto_round_config import auto_round_rules, is_auto_round
from stoker.weights.modelopt_config import flattened, is_modelopt, modelopt_rules
from stoker.weights.schemes import (
    EVERY_LINEAR,
    MICROSCALED,
    MX_GROUP,
    NVFP4_GROUP,
    Format,
    Rule,
    Scheme,
    is_mixed,
    require,
)

Size = Annotated[int, msgspec.Meta(gt=0)]

_METHODS = "compressed-tensors, modelopt, mxfp4, mxfp8, fp8, awq, gptq, auto-round, exl3"
_COMPRESSED_STORAGES = (
    "pack-quantized",
    "int-quantized",
    "float-quantized",
    "nvfp4-pack-quantized",
    "mxfp4-pack-quantized",
    "mxfp8-quantized",
    "naive-quantized",
    "mixed-precision",
    "dense",
    "",
)


class _CompressedWeights(msgspec.Struct):
    """This is how compressed-tensors describes one group of modules, with its own defaults."""

    num_bits: int = 8
    type: str = "int"
    symmetric: bool = True
    strategy: str | None = None
    group_size: int | None = None
    block_structure: tuple[Size, Size] | None = None
    actorder: str | bool | None = None
    scale_dtype: str = ""


class _CompressedGroup(msgspec.Struct):
    weights: _CompressedWeights | None = None
    targets: Any = None
    format: str = ""


class _Config(msgspec.Struct):
    """This has the fields of every method's `quantization_config`."""

    quant_method: str
    bits: float = 4
    group_size: int = 128
    w_bit: float | None = None  # AWQ's own names for those two
    q_group_size: int | None = None
    version: Any = "gemm"
    format: str = ""
    checkpoint_format: str = ""
    desc_act: bool = False
    sym: bool = False  # Where it is not stated, the stored zeros are believed.
    dynamic: dict[str, dict[str, Any]] = {}
    fmt: str = "e4m3"
    weight_block_size: tuple[Size, Size] | None = None
    config_groups: dict[str, _CompressedGroup] = {}
    sparsity_config: dict[str, Any] = {}
    transform_config: dict[str, Any] = {}


def stated_quantisation(config: dict[str, Any]) -> Any:
    """Returns the `quantization_config`, from wherever in a config.json it is kept."""
    text = config.get("text_config")
    nested = text.get("quantization_config") if isinstance(text, dict) else None
    stated = config.get("quantization_config") or nested or config.get("compression_config")
    return flattened(stated) if is_modelopt(stated) else stated


def read_schemes(stated: Any) -> tuple[Scheme, ...]:
    """Returns the distinct schemes of a `quantization_config`, or refuses it."""
    return tuple(dict.fromkeys(rule.scheme for rule in read_rules(stated) if rule.scheme))


def read_rules(stated: Any) -> list[Rule]:
    """Returns the schemes with the modules that the config gives them, before any exclusion."""
    if not stated:
        return []
    try:
        rules = _rules(msgspec.convert(_without_nulls(stated), dict[str, Any]))
        for scheme in filter(None, (rule.scheme for rule in rules)):
            _check_sizes(scheme)
    except (StartupError, msgspec.ValidationError) as error:
        raise StartupError(f"quantization_config: {error}") from None
    return rules


def _check_sizes(scheme: Scheme) -> None:
    widths = range(2, 9) if scheme.format == "gptq" else (4, 8)
    require(scheme.bits in widths, f"{scheme.bits}-bit {scheme.method}")
    group = scheme.group
    if scheme.format in MICROSCALED:
        require(
            group == 16 or (group > 0 and group % 32 == 0), f"{scheme.format} in groups of {group}"
        )
    multiple = 8 if scheme.bits in (4, 8) else 16
    require(
        group >= 0 and group % multiple == 0, f"a group size of {group}, no multiple of {multiple},"
    )


def calibrates_another_cache(stated: Any) -> bool:
    """Returns whether any stored `k_scale` and `v_scale` are for a cache that is not FP8."""
    if not isinstance(stated, dict):
        return False
    cache = stated.get("kv_cache_scheme") or stated.get("kv_cache_quant_algo")
    if isinstance(cache, dict):
        return (cache.get("num_bits", 8), str(cache.get("type")).lower()) != (8, "float")
    return bool(cache) and str(cache).upper() != "FP8"


def _rules(stated: dict[str, Any]) -> list[Rule]:
    if is_modelopt(stated):
        return modelopt_rules(stated)
    if is_auto_round(stated):
        return auto_round_rules(stated)
    schemes = _schemes_of_method(msgspec.convert(stated, _Config, strict=False))
    return [
        Rule((each.method == "compressed-tensors" and each.targets) or EVERY_LINEAR, each)
        for each in schemes
    ]


def _without_nulls(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    return {name: _without_nulls(each) for name, each in value.items() if each is not None}


def _schemes_of_method(config: _Config) -> list[Scheme]:
    method = config.quant_method.strip().lower().replace("_", "-")
    if method == "exl3":
        return [Scheme(method, "exl3")]
    if method in ("mxfp4", "gpt-oss-mxfp4"):
        return [Scheme("mxfp4", "mxfp4", bits=4, group=MX_GROUP)]
    if method == "mxfp8":
        return [Scheme(method, "mxfp8", group=MX_GROUP)]
    if method == "fp8":
        is_e4m3 = config.fmt.lower().removeprefix("float8_").startswith("e4m3")
        require(is_e4m3, f"FP8 as {short_repr(config.fmt)}")
        row_block, group = config.weight_block_size or (0, 0)
        return [Scheme(method, "float8", group=group, row_block=row_block)]
    if method == "awq":
        version = str(config.format or config.version).lower()
        require(version.endswith("gemm"), f"AWQ's {short_repr(version)} packing")
        bits = config.w_bit or config.bits
        require(bits == 4, f"{bits:g}-bit awq")
        group = max(0, config.q_group_size or config.group_size)
        return [Scheme(method, "awq", bits=4, group=group, zeros=True)]
    if method == "gptq":
        return _gptq_schemes(config)
    if method != "compressed-tensors":
        raise StartupError(
            f"quant_method {short_repr(method)} is not supported; these are: {_METHODS}"
        )
    require(config.sparsity_config.get("format", "dense") == "dense", "sparse storage")
    require(not config.transform_config, "transform_config")
    schemes = []
    for modules in config.config_groups.values():
        if modules.weights:
            storage = (modules.format or config.format).lower()
            targets = tuple(map(str, modules.targets)) if isinstance(modules.targets, list) else ()
            schemes.append(_compressed_scheme(modules.weights, storage, targets))
    return schemes


def _gptq_schemes(config: _Config) -> list[Scheme]:
    """Returns the usual scheme, and then one for each `dynamic` entry that is no exclusion."""
    packing = (config.checkpoint_format or config.format or "gptq").lower()
    require(packing in ("gptq", "gptq_v2"), f"GPTQ's {short_repr(packing)} packing")
    usual = {"bits": config.bits, "group_size": config.group_size, "sym": config.sym}

    def scheme(changes: dict[str, Any], targets: tuple[str, ...]) -> Scheme:
        stated = msgspec.convert({"quant_method": "gptq"} | usual | changes, _Config, strict=False)
        return Scheme(
            method="gptq",
            format="gptq",
            bits=int(stated.bits),
            group=max(0, stated.group_size),
            zeros=not stated.sym,
            reordered=config.desc_act,
            zero_offset=1 if packing == "gptq" else 0,
            targets=targets,
        )

    entries = {
        pattern.removeprefix("+:"): changes
        for pattern, changes in config.dynamic.items()
        if not pattern.startswith("-:")
    }
    schemes = [scheme({}, ()), *(scheme(each, (pattern,)) for pattern, each in entries.items())]
    if not is_mixed(schemes):  # No pattern is read then, so equal schemes can merge.
        return [each._replace(targets=()) for each in schemes]
    for pattern in entries:
        try:
            re.compile(pattern)
        except re.error as error:
            raise StartupError(
                f"the dynamic pattern {short_repr(pattern)} is invalid: {error}"
            ) from None
    return schemes


def _compressed_scheme(
    weights: _CompressedWeights, storage: str, targets: tuple[str, ...]
) -> Scheme:
    require(storage in _COMPRESSED_STORAGES, f"the format {short_repr(storage)}")
    kind = weights.type.lower()
    bits = weights.num_bits
    require(kind == "int" or (kind == "float" and bits in (4, 8)), f"{bits}-bit {short_repr(kind)}")
    if weights.strategy:
        strategy = weights.strategy.lower()
    elif weights.group_size is None:
        strategy = "tensor"
    else:
        strategy = "group" if weights.group_size > 0 else "channel"
    if kind == "float" and (name := _small_group_format(weights, storage, strategy)):
        require(weights.symmetric, f"asymmetric {name}")
        group = weights.group_size or (NVFP4_GROUP if name == "nvfp4" else MX_GROUP)
        return Scheme("compressed-tensors", name, bits, group, targets=targets)
    # Each strategy has one scale for so many outputs and so many inputs, where 0 is all of them.
    blocks = {
        "tensor": (0, 0),
        "channel": (1, 0),
        "group": (1, max(0, weights.group_size or 0)),
        "block": weights.block_structure or (128, 128),
    }
    require(strategy in blocks, f"the strategy {short_repr(strategy)}")
    row_block, group = blocks[strategy]
    return Scheme(
        method="compressed-tensors",
        format="int" if kind == "int" else "float8",
        bits=bits,
        group=group,
        row_block=row_block,
        zeros=not weights.symmetric,
        reordered=str(weights.actorder).lower() in ("group", "dynamic", "true"),
        targets=targets,
    )


def _small_group_format(weights: _CompressedWeights, storage: str, strategy: str) -> Format | None:
    """Returns the format of floats whose scales are single bytes, or None for ordinary FP8."""
    if weights.num_bits == 8:
        return "mxfp8" if "mxfp8" in storage or weights.scale_dtype.endswith("uint8") else None
    require(strategy in ("group", "tensor_group"), f"4-bit 'float' by {short_repr(strategy)}")
    if "fp4" in storage:
        return "nvfp4" if "nvfp4" in storage else "mxfp4"
    return "mxfp4" if strategy == "group" and weights.group_size == MX_GROUP else "nvfp4"
