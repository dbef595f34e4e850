"""The two models that the GPU backend is meant for, each with the settings that it is served with.

Their folders hold only a config.json, in which GLM's other sizes are the defaults.
"""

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
        "decode_context_parallel_size": 2,
        "enable_expert_parallel": True,
        "gpu_memory_utilization": 0.97,
    },
    "qwen3-next-80b": {"max_model_len": 16_384, "max_num_seqs": 32, "gpu_memory_utilization": 0.98},
}


def deployment(name: str, **changes: Any) -> Settings:
    usual: dict[str, Any] = {"backend": "triton", "dtype": "bfloat16", "tensor_parallel_size": 2}
    return Settings(
        model=str(CONFIGS / name), load_format="dummy", **usual | DEPLOYMENTS[name] | changes
    )
