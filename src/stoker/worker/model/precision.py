"""Chooses the number formats of weights and cache, from the settings and the checkpoint."""

from collections.abc import Collection
from typing import NamedTuple, cast

from stoker.contract.errors import StartupError
from stoker.contract.settings import ROUNDINGS, Dtype, Settings
from stoker.manifest.manifest import Manifest
from stoker.models.config import ModelConfig
from stoker.weights.checkpoint import FLOAT_TYPES
from stoker.weights.formats import Stored
from stoker.weights.schemes import Scheme


class Precision(NamedTuple):
    dtype: Dtype  # of unquantised weights, and of the cache unless that is FP8
    round_to: str | None = None  # "int4", "int8" or "fp8", for weights that are stored as floats
    fp8_cache: bool = False


def choose_precision(settings: Settings, config: ModelConfig, tensors: Stored) -> Precision:
    dtype = _dtype(settings, tensors)
    round_to = _rounding(settings.quantization, config.schemes)
    cache_dtype = settings.kv_cache_dtype
    if cache_dtype in ("bfloat16", "float16") and cache_dtype != dtype:
        raise StartupError(f"--kv-cache-dtype {cache_dtype} needs --dtype {cache_dtype}")
    return Precision(dtype, round_to, "fp8" in cache_dtype)


def check_cache_format(settings: Settings, manifest: Manifest) -> None:
    if settings.kv_cache_dtype == "fp8_ds_mla" and not manifest.has_latent_cache:
        raise StartupError(
            "this model has no latent cache for fp8_ds_mla; use --kv-cache-dtype fp8"
        )


def _rounding(method: str, schemes: Collection[Scheme]) -> str | None:
    """Returns what `--quantization` rounds floats to, or None if it names the stored format."""
    if method in ROUNDINGS or (method == "fp8" and not schemes):
        return method
    stored = {name for scheme in schemes for name in (scheme.method, scheme.format)}
    meant = {"awq", "gptq"} if method == "moe-wna16" else {method}
    if method in ("auto", "gguf") or meant & stored:
        return None
    found = f"is {next(iter(schemes)).method}" if schemes else "is not quantised"
    roundings = "int8 or int4" if schemes else "fp8, int8 or int4"
    raise StartupError(
        f"--quantization {method} does not match the checkpoint, which {found}; "
        f"leave the flag out, or use {roundings} to round 16-bit weights"
    )


def _dtype(settings: Settings, tensors: Stored) -> Dtype:
    """`auto` keeps a 16-bit checkpoint exactly as it is, and rounds an fp32 one to bfloat16."""
    if settings.dtype != "auto":
        return cast(Dtype, settings.dtype)
    weights = (
        tensor
        for name, tensor in tensors.items()
        if tensor.dtype in FLOAT_TYPES and name.endswith("weight")
    )
    largest = max(weights, key=lambda tensor: tensor.size, default=None)
    return "float16" if largest and largest.dtype == "F16" else "bfloat16"
