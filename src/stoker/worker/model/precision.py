"""Chooses the number formats of weights and cache, from the settings and the checkpoint."""

from typing import NamedTuple, cast

from stoker.contract.errors import StartupError
from stoker.contract.settings import ROUNDINGS, Dtype, Settings
from stoker.manifest.manifest import Manifest
from stoker.models.config import ModelConfig
from stoker.weights.checkpoint import FLOAT_TYPES
from stoker.weights.formats import Stored


class Precision(NamedTuple):
    dtype: Dtype  # of unquantised weights, and of the cache unless that is FP8
    round_to: str | None = (
        None  # "int4", "int8" or "fp8", for the weights that are stored as floats
    )
    fp8_cache: bool = False


def choose_precision(settings: Settings, config: ModelConfig, tensors: Stored) -> Precision:
    dtype = _dtype(settings, tensors)
    method = settings.quantization
    cache_dtype = settings.kv_cache_dtype
    stored_methods = {scheme.method for scheme in config.schemes}
    stored_formats = {scheme.format for scheme in config.schemes}
    rounds = method in ROUNDINGS or (method == "fp8" and not config.schemes)
    named_formats = {"awq", "gptq"} if method == "moe-wna16" else {method}
    if not (
        rounds or method in ("auto", "gguf", *stored_methods) or named_formats & stored_formats
    ):
        found = f"is {stored_methods.pop()}" if stored_methods else "is not quantised"
        raise StartupError(
            f"--quantization {method} does not match the checkpoint, which {found}; "
            "leave the flag out, or use fp8, int8 or int4 to round 16-bit weights"
        )
    if cache_dtype in ("bfloat16", "float16") and cache_dtype != dtype:
        raise StartupError(f"--kv-cache-dtype {cache_dtype} needs --dtype {cache_dtype}")
    return Precision(dtype, method if rounds else None, "fp8" in cache_dtype)


def check_cache_format(settings: Settings, manifest: Manifest) -> None:
    if settings.kv_cache_dtype == "fp8_ds_mla" and not manifest.has_latent_cache:
        raise StartupError(
            "this model has no latent cache for fp8_ds_mla; use --kv-cache-dtype fp8"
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
