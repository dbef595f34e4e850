"""`/server_info`, from which trainers such as TRL learn how the server was started."""

from typing import Literal

import msgspec
from starlette.requests import Request
from starlette.responses import Response

from stoker.api.control.inputs import read_query
from stoker.api.web.http import Json, json_response
from stoker.api.web.service import Service
from stoker.contract.weight_transfer import read_weight_transfer
from stoker.weights.quant_config import stated_quantisation


class ServerInfoQuery(msgspec.Struct):
    config_format: Literal["text", "json"] = "text"


async def server_info(service: Service, request: Request) -> Response:
    """The environment is left out, since it may hold secrets."""
    is_json = read_query(request, ServerInfoQuery).config_format == "json"
    config = _vllm_config(service)
    shown = config if is_json else msgspec.json.encode(config).decode()
    return json_response({"vllm_config": shown, "vllm_env": {}, "system_env": {}})


def _vllm_config(service: Service) -> Json:
    """Returns the settings that concern a trainer, where they stand in vLLM's `VllmConfig`."""
    engine = service.engine
    settings = engine.settings
    # A trainer takes a `quantization` to mean that it cannot send floats. It can to a model that
    # is rounded as it loads, so only the checkpoint's own method is named.
    stated = stated_quantisation(engine.files.config) or {}
    lora = {"max_loras": settings.max_loras, "max_lora_rank": settings.lora_rank}
    return {
        "model_config": {
            "model": settings.model,
            "served_model_name": service.model_name,
            "dtype": f"torch.{engine.capacity.float_dtype}",
            "quantization": stated.get("quant_method"),
            "max_model_len": engine.capacity.max_model_len,
            "max_logprobs": settings.max_logprobs,
            "logprobs_mode": settings.logprobs_mode,
        },
        "cache_config": {"enable_prefix_caching": settings.enable_prefix_caching},
        "scheduler_config": {"max_num_seqs": settings.max_num_seqs},
        "parallel_config": {
            "tensor_parallel_size": settings.tensor_parallel_size,
            "pipeline_parallel_size": settings.pipeline_parallel_size,
            "data_parallel_size": len(engine.replicas),
        },
        "lora_config": lora if settings.enable_lora else None,
        "speculative_config": settings.speculation,
        "weight_transfer_config": {
            "backend": read_weight_transfer(settings.weight_transfer_config).backend
        },
    }
