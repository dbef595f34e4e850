"""Reads the quantisation config of NVIDIA's ModelOpt, from config.json or from its own file."""

from pathlib import Path
from typing import Any, TypeGuard

import msgspec

from stoker.contract.errors import StartupError, short_repr
from stoker.contract.files import read_json
from stoker.weights.schemes import EVERY_LINEAR, MX_GROUP, NVFP4_GROUP, Rule, Scheme

MODELOPT_FILE = "hf_quant_config.json"

_METHOD = "modelopt"
_MIXED = "MIXED_PRECISION"
_TENSOR_FP8 = Scheme(_METHOD, "float8", row_block=0)
_BLOCK_FP8 = Scheme(_METHOD, "float8", group=128, row_block=128)
_NVFP4 = Scheme(_METHOD, "nvfp4", bits=4, group=NVFP4_GROUP)
_MXFP4 = Scheme(_METHOD, "mxfp4", bits=4, group=MX_GROUP)
# Algorithms that differ only in how they round activations store the same weights.
_ALGORITHMS = {
    "NVFP4": _NVFP4,
    "W4A16_NVFP4": _NVFP4,
    "W4A8_NVFP4_FP8": _NVFP4._replace(group=32),
    "MXFP4": _MXFP4,
    "W4A16_MXFP4": _MXFP4,
    "W4A8_MXFP4_FP8": _MXFP4,
    "MXFP8": Scheme(_METHOD, "mxfp8", group=MX_GROUP),
    "FP8": _TENSOR_FP8,
    "W8A16_FP8": _TENSOR_FP8,
    "FP8_PER_CHANNEL_PER_TOKEN": Scheme(_METHOD, "float8"),
    "FP8_PB_WO": _BLOCK_FP8,
    "FP8_BLOCK_SCALES": _BLOCK_FP8,
    "W8A16": Scheme(_METHOD, "int"),
    "INT8_PB_WO": Scheme(_METHOD, "int", group=128),
}


class _Layer(msgspec.Struct):
    quant_algo: str = ""  # It is empty if only the KV cache is quantised.
    group_size: int = 0


class _Config(_Layer):
    quantized_layers: dict[str, _Layer] = {}


def is_modelopt(stated: Any) -> TypeGuard[dict[str, Any]]:
    """Older releases state no `quant_method`."""
    if not isinstance(stated, dict):
        return False
    if method := stated.get("quant_method"):
        return str(method).strip().lower().startswith(_METHOD)
    return "quant_algo" in stated or isinstance(stated.get("quantization"), dict)


def flattened(stated: dict[str, Any]) -> dict[str, Any]:
    """Returns the config as config.json has it. ModelOpt's own file nests it one level deeper."""
    nested = stated.get("quantization")
    outer = {name: value for name, value in stated.items() if name != "quantization"}
    return outer | (nested if isinstance(nested, dict) else {}) | {"quant_method": _METHOD}


def read_modelopt_file(folder: Path, stated: Any) -> dict[str, Any] | None:
    """Returns the config in ModelOpt's own file, unless config.json's `stated` one is whole."""
    if stated:
        algorithm = str(stated.get("quant_algo") or "").upper() if is_modelopt(stated) else None
        if algorithm not in ("", _MIXED) or stated.get("quantized_layers"):
            return None
    own = read_json(folder / MODELOPT_FILE, optional=True)
    if own and not is_modelopt(own):
        raise StartupError(f"{folder / MODELOPT_FILE} states no quant_algo")
    return flattened(own) if own else None


def modelopt_rules(stated: dict[str, Any]) -> list[Rule]:
    config = msgspec.convert(flattened(stated), _Config, strict=False)
    if config.quant_algo.upper() != _MIXED:
        return [Rule(EVERY_LINEAR, _scheme(config))]
    if not config.quantized_layers:
        raise StartupError(f"{_MIXED} needs quantized_layers, here or in {MODELOPT_FILE}")
    modules: dict[Scheme | None, list[str]] = {}
    for module, layer in config.quantized_layers.items():
        modules.setdefault(_scheme(layer), []).append(module)
    return [Rule(tuple(names), scheme) for scheme, names in modules.items()]


def _scheme(layer: _Layer) -> Scheme | None:
    algorithm = layer.quant_algo.upper()
    if not algorithm:
        return None
    if algorithm not in _ALGORITHMS:
        raise StartupError(
            f"ModelOpt's quant_algo {short_repr(layer.quant_algo)} is not supported; "
            f"these are: {', '.join([*_ALGORITHMS, _MIXED])}"
        )
    scheme = _ALGORITHMS[algorithm]
    size = layer.group_size
    if size and scheme == _BLOCK_FP8:
        return scheme._replace(group=size, row_block=size)
    if size and (scheme.format == "nvfp4" or algorithm == "INT8_PB_WO"):
        return scheme._replace(group=size)
    return scheme  # The other formats fix their groups, whatever size is stated.
