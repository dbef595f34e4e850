"""Reads the `quantization_config` of config.json into the schemes that its modules may use.

Lists of targets and exceptions are not read: they are sometimes wrong, and the tensors are not.
They are read only for what tensors cannot show, which is whether a module is symmetric.
"""

import contextlib
import itertools
import re
from collections.abc import Collection, Iterable
from functools import cache
from typing import Annotated, Any, Literal, NamedTuple

import msgspec

from stoker.contract.errors import StartupError, short_repr

Size = Annotated[int, msgspec.Meta(gt=0)]

_COMPRESSED_STORAGES = (
    "pack-quantized",
    "int-quantized",
    "float-quantized",
    "naive-quantized",
    "mixed-precision",
    "dense",
    "",
)


class Scheme(NamedTuple):
    """One way in which a checkpoint quantises modules."""

    method: str  # `quant_method`
    format: Literal["int", "float8", "awq", "gptq", "exl3"]
    bits: int = 8
    group: int = 0  # inputs that share a scale; 0 is all of them
    row_block: int = 1  # outputs that share a scale; 0 is all of them
    zeros: bool = False  # whether it is asymmetric, and so has zero points
    reordered: bool = False  # whether inputs are grouped by activation order
    zero_offset: int = 0  # what to add to a stored zero
    targets: tuple[str, ...] = ()  # as the config lists them; for GPTQ, one `dynamic` pattern


class ModuleList:
    """A config lists a module by a part of its name, by `re:` and a pattern, or by its class."""

    def __init__(self, entries: Iterable[str]) -> None:
        # Configs nest the language model in different ways, so names are compared without that.
        entries = [re.sub(r"language_model\\?\.", "", entry) for entry in entries]
        self._names = {entry for entry in entries if not entry.startswith("re:")}
        self._patterns = []
        for entry in set(entries) - self._names:
            with contextlib.suppress(re.error):
                self._patterns.append(re.compile(entry.removeprefix("re:")))

    def __contains__(self, module: str) -> bool:
        if "Linear" in self._names or any(pattern.match(module) for pattern in self._patterns):
            return True
        if not self._names:
            return False
        words = module.split(".")
        spans = itertools.combinations(range(len(words) + 1), 2)
        return any(".".join(words[start:end]) in self._names for start, end in spans)


class _CompressedWeights(msgspec.Struct):
    """This is how compressed-tensors describes one group of modules, with its own defaults."""

    num_bits: int = 8
    type: str = "int"
    symmetric: bool = True
    strategy: str | None = None
    group_size: int | None = None
    block_structure: tuple[Size, Size] | None = None
    actorder: str | bool | None = None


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
    return config.get("quantization_config") or nested or config.get("compression_config")


def read_schemes(stated: Any) -> tuple[Scheme, ...]:
    """Returns the distinct schemes of a `quantization_config`, or refuses it."""
    if not stated:
        return ()
    try:
        schemes = _schemes_of_method(msgspec.convert(_without_nulls(stated), _Config, strict=False))
        for scheme in schemes:
            _require(scheme.bits in (4, 8), f"{scheme.bits}-bit {scheme.method}")
            _require(scheme.group % 8 == 0, f"a group size of {scheme.group}, no multiple of 8,")
    except (StartupError, msgspec.ValidationError) as error:
        raise StartupError(f"quantization_config: {error}") from None
    return tuple(dict.fromkeys(schemes))


def candidate_schemes(schemes: Collection[Scheme], module: str) -> list[Scheme]:
    """Returns the schemes that the module may use.

    GPTQ stores zeros whether or not they count. So there, as in vLLM, the first `dynamic` pattern
    that matches the module says whether it is symmetric.
    """
    if not is_mixed(schemes) or any(each.format != "gptq" for each in schemes):
        return list(schemes)
    usual, *dynamic = schemes
    spellings = module, module.replace("language_model.", "")
    matching = (
        scheme for scheme in dynamic if any(re.match(scheme.targets[0], name) for name in spellings)
    )
    zeros = next(matching, usual).zeros
    # The tensors still choose the bits and the group.
    return list(dict.fromkeys(each._replace(zeros=zeros, targets=()) for each in schemes))


def is_mixed(schemes: Collection[Scheme]) -> bool:
    """Returns whether some of the schemes are symmetric and some are not."""
    return len({each.zeros for each in schemes}) > 1


def target_rank(scheme: Scheme, module: str) -> int:
    """Returns how well the scheme's targets name the module, from 0 for not at all.

    As in compressed-tensors, a name outranks a pattern, and a pattern a class.
    """
    module = module.replace("language_model.", "")
    classes, patterns, names = _split_targets(scheme.targets)
    if module in names:
        return 3
    if module in patterns:
        return 2
    is_embedding = module.endswith("embed_tokens")
    is_of_listed_class = any(each.endswith("Embedding") == is_embedding for each in classes)
    return 1 if is_of_listed_class else 0


@cache
def _split_targets(targets: tuple[str, ...]) -> tuple[set[str], ModuleList, ModuleList]:
    """Returns the targets that are classes, those that are patterns, and those that are names."""
    classes = {each for each in targets if each.isidentifier() and each[0].isupper()}
    patterns = {each for each in targets if each.startswith("re:")}
    return classes, ModuleList(patterns), ModuleList(set(targets) - patterns - classes)


def _without_nulls(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    return {name: _without_nulls(each) for name, each in value.items() if each is not None}


def _require(is_implemented: object, what: str) -> None:
    if not is_implemented:
        raise StartupError(f"{what} is not implemented")


def _schemes_of_method(config: _Config) -> list[Scheme]:
    method = config.quant_method.strip().lower().replace("_", "-")
    if method == "exl3":
        return [Scheme(method, "exl3")]
    if method == "fp8":
        is_e4m3 = config.fmt.lower().removeprefix("float8_").startswith("e4m3")
        _require(is_e4m3, f"FP8 as {short_repr(config.fmt)}")
        row_block, group = config.weight_block_size or (0, 0)
        return [Scheme(method, "float8", group=group, row_block=row_block)]
    if method == "awq":
        version = str(config.format or config.version).lower()
        _require(version.endswith("gemm"), f"AWQ's {short_repr(version)} packing")
        bits = config.w_bit or config.bits
        _require(bits == 4, f"{bits:g}-bit awq")
        group = max(0, config.q_group_size or config.group_size)
        return [Scheme(method, "awq", bits=4, group=group, zeros=True)]
    if method == "gptq":
        return _gptq_schemes(config)
    if method != "compressed-tensors":
        raise StartupError(
            f"quant_method {short_repr(method)} is not supported; "
            "these are: compressed-tensors, awq, gptq, fp8, exl3"
        )
    _require(config.sparsity_config.get("format", "dense") == "dense", "sparse storage")
    _require(not config.transform_config, "transform_config")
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
    _require(packing in ("gptq", "gptq_v2"), f"GPTQ's {short_repr(packing)} packing")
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
    _require(storage in _COMPRESSED_STORAGES, f"the format {short_repr(storage)}")
    kind = weights.type.lower()
    bits = weights.num_bits
    _require(kind == "int" or (kind == "float" and bits == 8), f"{bits}-bit {short_repr(kind)}")
    if weights.strategy:
        strategy = weights.strategy.lower()
    elif weights.group_size is None:
        strategy = "tensor"
    else:
        strategy = "group" if weights.group_size > 0 else "channel"
    # Each strategy has one scale for so many outputs and so many inputs, where 0 is all of them.
    blocks = {
        "tensor": (0, 0),
        "channel": (1, 0),
        "group": (1, max(0, weights.group_size or 0)),
        "block": weights.block_structure or (128, 128),
    }
    _require(strategy in blocks, f"the strategy {short_repr(strategy)}")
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
