"""`quantization_config` of config.json, read into the schemes that its modules may use.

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


class Scheme(NamedTuple):
    method: str  # `quant_method`
    format: Literal["int", "float8", "awq", "gptq", "exl3"]
    bits: int = 8
    group: int = 0  # inputs that share a scale; 0 is all of them
    row_block: int = 1  # outputs that share a scale; 0 is all of them
    zeros: bool = False
    reordered: bool = False
    zero_offset: int = 0  # what to add to a stored zero
    targets: tuple[str, ...] = ()  # as the config lists them; for GPTQ, one `dynamic` pattern


class Names:
    """Modules as configs list them: by a part of the name, by `re:` and a pattern, or by class."""

    def __init__(self, entries: Iterable[str]) -> None:
        # Configs nest the language model in different ways, so names are compared without that.
        entries = [re.sub(r"language_model\\?\.", "", entry) for entry in entries]
        self._names = {entry for entry in entries if not entry.startswith("re:")}
        self._patterns = []
        for entry in {*entries} - self._names:
            with contextlib.suppress(re.error):
                self._patterns.append(re.compile(entry[3:]))

    def __contains__(self, module: str) -> bool:
        parts = module.split(".")
        runs = (".".join(parts[a:b]) for a, b in itertools.combinations(range(len(parts) + 1), 2))
        return (
            "Linear" in self._names
            or any(pattern.match(module) for pattern in self._patterns)
            or bool(self._names and not self._names.isdisjoint(runs))
        )


class _Weights(msgspec.Struct):
    """compressed-tensors' description of one group of modules, with that library's defaults."""

    num_bits: int = 8
    type: str = "int"
    symmetric: bool = True
    strategy: str | None = None
    group_size: int | None = None
    block_structure: tuple[Size, Size] | None = None
    actorder: str | bool | None = None


class _Group(msgspec.Struct):
    weights: _Weights | None = None
    targets: Any = None
    format: str = ""


class _Config(msgspec.Struct):
    quant_method: str
    bits: float = 4
    group_size: int = 128
    w_bit: float | None = None  # AWQ's own names for those two
    q_group_size: int | None = None
    version: Any = "gemm"
    format: str = ""
    checkpoint_format: str = ""
    desc_act: bool = False
    sym: bool = False  # where it is not stated, the stored zeros are believed
    dynamic: dict[str, dict[str, Any]] = {}
    fmt: str = "e4m3"
    weight_block_size: tuple[Size, Size] | None = None
    config_groups: dict[str, _Group] = {}
    sparsity_config: dict[str, Any] = {}
    transform_config: dict[str, Any] = {}


def stated_quantisation(config: dict[str, Any]) -> Any:
    """From wherever in a config.json it is kept."""
    text = config.get("text_config")
    nested = text.get("quantization_config") if isinstance(text, dict) else None
    return config.get("quantization_config") or nested or config.get("compression_config")


def read_schemes(stated: Any) -> tuple[Scheme, ...]:
    if not stated:
        return ()
    try:
        schemes = _schemes(msgspec.convert(_without_nulls(stated), _Config, strict=False))
        for scheme in schemes:
            _require(scheme.bits in (4, 8), f"{scheme.bits}-bit {scheme.method}")
            _require(scheme.group % 8 == 0, f"a group size of {scheme.group}, no multiple of 8,")
    except (StartupError, msgspec.ValidationError) as error:
        raise StartupError(f"quantization_config: {error}") from None
    return tuple(dict.fromkeys(schemes))


def candidates(schemes: Collection[Scheme], module: str) -> list[Scheme]:
    """Those that the module may use.

    GPTQ stores zeros whether or not they count. So there, as in vLLM, the first `dynamic` pattern
    that matches the module says whether it is symmetric.
    """
    if not is_mixed(schemes) or any(each.format != "gptq" for each in schemes):
        return list(schemes)
    usual, *dynamic = schemes
    spellings = module, module.replace("language_model.", "")
    matching = (e for e in dynamic if any(re.match(e.targets[0], name) for name in spellings))
    zeros = next(matching, usual).zeros
    # The tensors still choose the bits and the group.
    return list({each._replace(zeros=zeros, targets=()): None for each in schemes})


def is_mixed(schemes: Collection[Scheme]) -> bool:
    """Whether some are symmetric and some are not."""
    return len({each.zeros for each in schemes}) > 1


def target_rank(scheme: Scheme, module: str) -> int:
    """How well the scheme's targets name the module, from 0 for not at all.

    As in compressed-tensors, a name outranks a pattern, and a pattern a class.
    """
    module = module.replace("language_model.", "")
    classes, patterns, names = _split_targets(scheme.targets)
    if module in names:
        return 3
    if module in patterns:
        return 2
    is_table = module.endswith("embed_tokens")
    return int(any(each.endswith("Embedding") == is_table for each in classes))


@cache
def _split_targets(targets: tuple[str, ...]) -> tuple[set[str], Names, Names]:
    classes = {each for each in targets if each.isidentifier() and each[0].isupper()}
    patterns = {each for each in targets if each.startswith("re:")}
    return classes, Names(patterns), Names({*targets} - patterns - classes)


def _without_nulls(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    return {name: _without_nulls(each) for name, each in value.items() if each is not None}


def _require(holds: object, what: str) -> None:
    if not holds:
        raise StartupError(f"{what} is not implemented")


def _schemes(config: _Config) -> list[Scheme]:
    method = config.quant_method.strip().lower().replace("_", "-")
    group = max(0, config.group_size)
    if method == "exl3":
        return [Scheme(method, "exl3")]
    if method == "fp8":
        is_e4m3 = config.fmt.lower().removeprefix("float8_").startswith("e4m3")
        _require(is_e4m3, f"FP8 as {short_repr(config.fmt)}")
        rows, inputs = config.weight_block_size or (0, 0)
        return [Scheme(method, "float8", 8, inputs, rows)]
    if method == "awq":
        version = str(config.format or config.version).lower()
        _require(version.endswith("gemm"), f"AWQ's {short_repr(version)} packing")
        bits = config.w_bit or config.bits
        _require(bits == 4, f"{bits:g}-bit awq")
        return [Scheme(method, "awq", 4, max(0, config.q_group_size or group), zeros=True)]
    if method == "gptq":
        return _gptq(config)
    if method != "compressed-tensors":
        raise StartupError(
            f"quant_method {short_repr(method)} is not supported; "
            "these are: compressed-tensors, awq, gptq, fp8, exl3"
        )
    _require(config.sparsity_config.get("format", "dense") == "dense", "sparse storage")
    _require(not config.transform_config, "transform_config")
    return [
        _compressed(each.weights, (each.format or config.format).lower())._replace(
            targets=tuple(map(str, each.targets)) if isinstance(each.targets, list) else ()
        )
        for each in config.config_groups.values()
        if each.weights
    ]


def _gptq(config: _Config) -> list[Scheme]:
    """The usual scheme, and then one for each `dynamic` entry that does not exclude modules."""
    packing = (config.checkpoint_format or config.format or "gptq").lower()
    _require(packing in ("gptq", "gptq_v2"), f"GPTQ's {short_repr(packing)} packing")
    usual = {"bits": config.bits, "group_size": config.group_size, "sym": config.sym}

    def scheme(changes: dict[str, Any], targets: tuple[str, ...]) -> Scheme:
        stated = msgspec.convert({"quant_method": "gptq"} | usual | changes, _Config, strict=False)
        return Scheme(
            "gptq",
            "gptq",
            int(stated.bits),
            max(0, stated.group_size),
            zeros=not stated.sym,
            reordered=config.desc_act,
            zero_offset=int(packing == "gptq"),
            targets=targets,
        )

    entries = {
        pattern.removeprefix("+:"): changes
        for pattern, changes in config.dynamic.items()
        if not pattern.startswith("-:")
    }
    schemes = [scheme({}, ()), *(scheme(each, (pattern,)) for pattern, each in entries.items())]
    if not is_mixed(schemes):  # then no pattern is read, and equal schemes can merge
        return [each._replace(targets=()) for each in schemes]
    for pattern in entries:
        try:
            re.compile(pattern)
        except re.error as error:
            raise StartupError(
                f"the dynamic pattern {short_repr(pattern)} is invalid: {error}"
            ) from None
    return schemes


def _compressed(weights: _Weights, storage: str) -> Scheme:
    known = ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized")
    _require(
        storage in (*known, "mixed-precision", "dense", ""), f"the format {short_repr(storage)}"
    )
    kind, bits, group = weights.type.lower(), weights.num_bits, weights.group_size
    _require(kind == "int" or (kind, bits) == ("float", 8), f"{bits}-bit {short_repr(kind)}")
    implied = "tensor" if group is None else "group" if group > 0 else "channel"
    strategy = (weights.strategy or implied).lower()
    blocks = {
        "tensor": (0, 0),
        "channel": (1, 0),
        "group": (1, max(0, group or 0)),
        "block": weights.block_structure or (128, 128),
    }
    _require(strategy in blocks, f"the strategy {short_repr(strategy)}")
    return Scheme(
        "compressed-tensors",
        "int" if kind == "int" else "float8",
        bits,
        group=blocks[strategy][1],
        row_block=blocks[strategy][0],
        zeros=not weights.symmetric,
        reordered=str(weights.actorder).lower() in ("group", "dynamic", "true"),
    )
