"""The models that the GPU backend is checked and timed on, each with the settings that serve it.

They are the two models of docs/deployments.md, and a dense model of Llama 3.1 8B's shape on one
GPU. Each folder holds only a config.json. GLM's leaves out the sizes that equal the defaults.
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
COMMON_SETTINGS: dict[str, Any] = {"backend": "triton", "dtype": "bfloat16", "load_format": "dummy"}

# Triton's interpreter is slow, so it gets tiny models of the same families and parallel layouts.
IS_INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
TINY_CONFIGS = CONFIGS / "tiny"
TINY_SIZES = {"max_model_len": 256, "max_num_seqs": 2, "max_num_batched_tokens": 32}


def deployment(name: str, **changes: Any) -> Settings:
    """Returns the settings of the full-sized model, with `changes` applied."""
    return Settings(model=str(CONFIGS / name), **COMMON_SETTINGS | DEPLOYMENTS[name] | changes)


def runnable_config(name: str) -> tuple[Path, dict[str, Any]]:
    """Returns the config file and the settings to run, which are tiny under the interpreter."""
    settings = COMMON_SETTINGS | DEPLOYMENTS[name]
    if IS_INTERPRETED:
        return TINY_CONFIGS / f"{name}.json", settings | TINY_SIZES
    return CONFIGS / name / "config.json", settings
