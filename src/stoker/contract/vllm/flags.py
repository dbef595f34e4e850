"""The vLLM flags that Stoker recognises but does not use.

A value that would change nothing is accepted, with a line in the log. Any other is refused by name.
"""

import json
import logging
from collections.abc import Mapping
from typing import Any, NamedTuple

from stoker.contract.errors import StartupError, short_repr
from stoker.contract.settings import flag

log = logging.getLogger("stoker")


class UnusedFlag(NamedTuple):
    why: str  # the reason that is given to the user
    harmless: tuple[str, ...] | None = None  # the values that are accepted; None accepts any
    values: int | str = 1  # argparse's `nargs`; 0 makes a switch
    short: str = ""  # the flag's short form, if it has one


_KERNEL = UnusedFlag("it picks one of vLLM's kernels")
_SPEED = UnusedFlag("it only tunes vLLM's speed")
_SPEED_SWITCH = _SPEED._replace(values=0)
_ALWAYS = UnusedFlag("that is always on", values=0)

UNUSED_FLAGS = {
    "trust_remote_code": UnusedFlag("a checkpoint's code is never run", values=0),
    "attention_backend": _KERNEL,
    "moe_backend": _KERNEL,
    "disable_custom_all_reduce": _KERNEL._replace(values=0),
    "guided_decoding_backend": UnusedFlag("grammars always run on llguidance"),
    "block_size": UnusedFlag("the size of a page is fixed"),
    "compilation_config": _SPEED._replace(short="-cc"),
    "optimization_level": _SPEED._replace(short="-O"),
    "cpu_offload_gb": UnusedFlag("nothing is offloaded, so all weights must fit on the device"),
    "swap_space": UnusedFlag("nothing is swapped out; a preempted request is computed again"),
    "max_log_len": UnusedFlag("the log never holds a prompt"),
    "mm_processor_cache_gb": _SPEED,
    "mm_encoder_tp_mode": _SPEED,
    "mamba_cache_mode": _SPEED,
    "fully_sharded_loras": _SPEED_SWITCH,
    "specialize_active_lora": _SPEED_SWITCH,
    "lora_split_k_reduction": _KERNEL,
    "lora_extra_vocab_size": UnusedFlag("an adapter cannot add tokens"),
    "max_lora_cls_labels": UnusedFlag("an adapter's classifier has as many labels as the model's"),
    "enable_mixed_moe_lora_format": _ALWAYS,
    "enable_moe_shared_loras": _ALWAYS,
    "disable_cascade_attn": _SPEED_SWITCH,
    "disable_frontend_multiprocessing": _SPEED_SWITCH,
    "all2all_backend": _KERNEL,
    "api_server_count": _SPEED,
    "cudagraph_capture_sizes": _SPEED._replace(values="+"),
    "max_cudagraph_capture_size": _SPEED,
    "max_seq_len_to_capture": _SPEED,
    "num_scheduler_steps": _SPEED,
    "long_prefill_token_threshold": _SPEED,
    "mm_processor_cache_type": _SPEED,
    "prefix_caching_hash_algo": _SPEED,
    "safetensors_load_strategy": _SPEED,
    "stream_interval": _SPEED,
    "enable_chunked_prefill": _ALWAYS,
    "enable_prompt_tokens_details": _ALWAYS,
    "enable_server_load_tracking": _ALWAYS,
    "enable_scale_out": _ALWAYS,
    "enable_sleep_mode": UnusedFlag(
        "sleep always frees memory; its routes need --enable-control-routes", values=0
    ),
    "tokenizer_mode": UnusedFlag(
        "tokenizer.json is always used", ("auto", "hf", "slow", "deepseek_v32")
    ),
    "kv_transfer_config": UnusedFlag("the cache is not shared between servers", ()),
    "enable_tower_connector_lora": UnusedFlag(
        "an adapter cannot change a vision tower", ("false",), values=0
    ),
}


def check_vllm_flags(given: Mapping[str, Any]) -> None:
    """Raises for the first unused flag whose value would matter, and otherwise logs each one."""
    present = {name: given[name] for name in UNUSED_FLAGS if given.get(name) is not None}
    for name, value in present.items():
        unused = UNUSED_FLAGS[name]
        text = value if isinstance(value, str) else json.dumps(value, default=str)
        if unused.harmless is not None and text.lower() not in unused.harmless:
            shown = f" {short_repr(value)}" if unused.values else ""
            raise StartupError(f"{flag(name)}{shown} is not supported: {unused.why}")
    for name in present:
        log.info("%s is accepted and changes nothing: %s.", flag(name), UNUSED_FLAGS[name].why)
