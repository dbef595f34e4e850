"""LoRA adapters in the Python API."""

from collections.abc import Sequence
from dataclasses import dataclass

from stoker.contract.errors import RequestError
from stoker.engine.engine import Engine
from stoker.engine.offline.client import Client
from stoker.engine.prepare.prompts import Prompt


@dataclass
class LoRARequest:
    lora_name: str
    lora_int_id: int
    lora_path: str = ""
    base_model_name: str | None = None
    load_inplace: bool = False


LoRARequests = LoRARequest | Sequence[LoRARequest | None] | None  # for all prompts, or for each


async def with_adapters(
    engine: Engine, prompts: list[Prompt], lora_request: LoRARequests
) -> list[Prompt]:
    """Returns the prompts, each with the adapter that it asks for."""
    if lora_request:
        raise RequestError("lora_request is not supported.", "lora_request")
    return prompts


class AdapterMethods(Client):
    pass


class AsyncAdapterMethods(Client):
    pass
