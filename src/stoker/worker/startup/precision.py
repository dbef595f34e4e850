"""The number formats of weights and cache, from the settings and the checkpoint."""

from typing import cast

from stoker.contract.errors import StartupError
from stoker.contract.settings import ROUNDINGS, Dtype, Settings
from stoker.models.config.common import ModelConfig
from stoker.models.config.glm import GlmConfig
from stoker.parallel.sharding import Sharding
from stoker.weights.blueprint import Blueprint
from stoker.weights.checkpoint import FLOAT_TYPES
from stoker.weights.formats import Stored


def blueprint(
    settings: Settings,
    config: ModelConfig,
    stored: Stored,
    rank: int = 0,
    kind: type[Blueprint] = Blueprint,
) -> Blueprint:
    dtype, method, cache = _dtype(settings, stored), settings.quantization, settings.kv_cache_dtype
    methods = {scheme.method for scheme in config.schemes}
    if method not in ("auto", *ROUNDINGS, *methods):
        found = f"is {methods.pop()}" if methods else "is not quantised"
        raise StartupError(
            f"--quantization {method} does not match the checkpoint, which {found}; "
            "leave the flag out, or use int8 or int4 to round 16-bit weights"
        )
    if cache == "fp8_ds_mla" and not isinstance(config, GlmConfig):
        raise StartupError(
            "this model has no latent cache for fp8_ds_mla; use --kv-cache-dtype fp8"
        )
    if cache in ("bfloat16", "float16") and cache != dtype:
        raise StartupError(f"--kv-cache-dtype {cache} needs --dtype {cache}")
    round_to = method if method in ROUNDINGS else None
    return kind(
        stored,
        dtype,
        config.schemes,
        round_to=round_to,
        fp8_cache="fp8" in cache,
        split=Sharding(settings, rank),
    )


def _dtype(settings: Settings, stored: Stored) -> Dtype:
    """`auto` keeps a 16-bit checkpoint exactly as it is, and rounds an fp32 one to bfloat16."""
    if settings.dtype != "auto":
        return cast(Dtype, settings.dtype)
    weights = [
        t for name, t in stored.items() if t.dtype in FLOAT_TYPES and name.endswith("weight")
    ]
    largest = max(weights, key=lambda tensor: tensor.size, default=None)
    return "float16" if largest and largest.dtype == "F16" else "bfloat16"
