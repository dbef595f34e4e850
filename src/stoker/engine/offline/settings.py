"""Turns the keyword arguments of `LLM` and `EngineArgs` into the engine's settings."""

import os
from collections.abc import Mapping
from typing import Any

from stoker.contract.errors import StartupError, short_repr
from stoker.contract.settings import Settings, flag, merged
from stoker.contract.speculation import SHORTHANDS
from stoker.contract.vllm.flag_names import VLLM_SERVE_FLAGS, closest_flag
from stoker.contract.vllm.flags import UNUSED_FLAGS, check_vllm_flags

# These are read here or by `Client`, and are no fields of `Settings`.
_OTHER_ARGUMENTS = ("served_model_name", "disable_log_stats", "rope_scaling", "device")
ARGUMENT_NAMES = (*Settings.__struct_fields__, *SHORTHANDS, *UNUSED_FLAGS, *_OTHER_ARGUMENTS)

_BACKEND_OF_DEVICE = {"auto": "auto", "cpu": "native", "cuda": "triton"}
# These only tune vLLM's logs, speed or memory, so no value of theirs would change an answer.
_TUNING = {
    "attention_config",
    "cuda_graph_sizes",
    "disable_async_output_proc",
    "disable_chunked_mm_input",
    "disable_hybrid_kv_cache_manager",
    "disable_log_requests",
    "disable_mm_preprocessor_cache",
    "enable_extensible_kv_cache",
    "enable_flashinfer_autotune",
    "enable_log_requests",
    "kernel_config",
    "linear_backend",
    "max_long_partial_prefills",
    "max_num_partial_prefills",
    "max_parallel_loading_workers",
    "performance_mode",
    "renderer_num_workers",
    "skip_mm_profiling",
    "skip_tokenizer_init",
    "tokenizer_pool_size",
    "use_tqdm_on_load",
    "use_v2_block_manager",
}
# With these values, an argument asks for what Stoker does anyway.
_USUAL_VALUES: dict[str, tuple[object, ...]] = {
    "config_format": ("hf",),
    "data_parallel_backend": ("mp",),
    "mamba_ssm_cache_dtype": ("float32",),
    "nnodes": (1,),
    "offload_num_in_group": (1,),
    "offload_prefetch_step": (1,),
    "preemption_mode": ("recompute",),
    "prefill_context_parallel_size": (1,),
}


class _SettingError(StartupError, TypeError):
    """An argument of `LLM` is unknown or of the wrong type.

    Python and vLLM raise `TypeError` for that, and the manual promises `ValueError`.
    """


def read_settings(model: object, arguments: Mapping[str, Any]) -> Settings:
    """Returns the settings for the arguments of `LLM`, in which None means the default."""
    if not isinstance(model, str | os.PathLike):
        raise _SettingError(f"model must be a Hub id or a folder, not {short_repr(model)}")
    refuse_unknown_arguments(arguments, "LLM")
    check_vllm_flags(arguments)
    given = {name: value for name, value in arguments.items() if value is not None}
    fields = {name: given[name] for name in Settings.__struct_fields__ if name in given}
    if fields.get("allowed_local_media_path") == "":  # vLLM's spelling of "none"
        del fields["allowed_local_media_path"]
    speculation = {key: given[name] for name, key in SHORTHANDS.items() if name in given}
    if speculation:
        fields["speculative_config"] = merged(fields.get("speculative_config"), speculation)
    if scaling := given.get("rope_scaling"):
        fields["hf_overrides"] = merged(fields.get("hf_overrides"), {"rope_scaling": scaling})
    if "device" in given and fields.get("backend", "auto") == "auto":
        fields["backend"] = _backend_for(given["device"])
    return Settings(model=os.fspath(model), **fields)


def refuse_unknown_arguments(arguments: Mapping[str, Any], owner: str) -> None:
    """Lets an unsupported argument of vLLM's through only if its value would change nothing."""
    for name, value in arguments.items():
        if name in ARGUMENT_NAMES:
            continue
        if flag(name) not in VLLM_SERVE_FLAGS:
            name_of_flag = {flag(known): known for known in ARGUMENT_NAMES}
            closest = closest_flag(flag(name), name_of_flag)
            hint = f"; did you mean {name_of_flag[closest]}?" if closest else ""
            raise _SettingError(f"{owner} has no argument {short_repr(name)}{hint}")
        is_usual = value in ("auto", *_USUAL_VALUES.get(name, ()))
        if not (name in _TUNING or asks_for_nothing(value) or is_usual):
            raise _SettingError(f"{owner} does not support vLLM's argument {short_repr(name)}")


def asks_for_nothing(value: object) -> bool:
    """Returns whether the value is None, false, zero or empty. An array is never that."""
    plain_types = (bool, int, float, str, list, tuple, set, Mapping)
    return value is None or (isinstance(value, plain_types) and not value)


def _backend_for(device: object) -> str:
    if backend := _BACKEND_OF_DEVICE.get(str(device).lower().removesuffix(":0")):
        return backend
    raise _SettingError(
        f"device must be auto, cpu or cuda, not {short_repr(device)}; "
        "CUDA_VISIBLE_DEVICES picks the GPUs"
    )
