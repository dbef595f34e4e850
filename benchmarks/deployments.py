"""The models that the GPU backend is checked and timed on, each with the settings that serve it.

They are the two deployments, and a dense model of Llama 3.1 8B's shape on one card. Their folders
hold only a config.json, in which GLM's other sizes are the defaults.
"""

import os
from pathlib import Path
from typing import Any

from stoker.contract.settings import Settings

CONFIGS = Path(__file__).parent / "configs"
DEPLOYMENTS: dict[str, dict[str, Any]] = {
    "glm-5.3-flash": {
        "max_model_len": 327_680,
        "max_num_seqs": 4,
        "max_num_batched_tokens": 2048,
        "kv_cache_dtype": "fp8_ds_mla",
        "tensor_parallel_size": 2,
        "decode_context_parallel_size": 2,
        "enable_expert_parallel": True,
        "gpu_memory_utilization": 0.97,
    },
    "qwen3-next-80b": {
        "max_model_len": 16_384,
        "max_num_seqs": 32,
        "tensor_parallel_size": 2,
        "gpu_memory_utilization": 0.98,
    },
    "dense-8b": {"max_model_len": 32_768},
}
COMMON: dict[str, Any] = {"backend": "triton", "dtype": "bfloat16", "load_format": "dummy"}


# Triton's interpreter gets tiny models of the same kinds, in the same layouts.
IS_INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
STAND_INS = Path(__file__).parent / "configs/tiny"
STAND_IN_SIZES = {"max_model_len": 256, "max_num_seqs": 2, "max_num_batched_tokens": 32}


def deployment(name: str, **changes: Any) -> Settings:
    return Settings(model=str(CONFIGS / name), **COMMON | DEPLOYMENTS[name] | changes)


def runnable(name: str) -> tuple[Path, dict[str, Any]]:
    """Returns the config file and the settings to run here: the real ones, unless interpreted."""
    settings = COMMON | DEPLOYMENTS[name]
    if IS_INTERPRETED:
        return STAND_INS / f"{name}.json", settings | STAND_IN_SIZES
    return CONFIGS / name / "config.json", settings
