"""LoRA adapters in the Python API."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from stoker.contract.errors import ArgumentError, RequestError, short_repr
from stoker.engine.engine import Engine
from stoker.engine.offline.client import Client
from stoker.engine.prepare.prompts import Prompt
from stoker.lora.request import LoRARequest

if TYPE_CHECKING:
    from stoker.lora.adapter import Adapter

LoRARequests = LoRARequest | Sequence[LoRARequest | None] | None  # for all prompts, or for each


async def with_adapters(
    engine: Engine, prompts: list[Prompt], lora_request: LoRARequests
) -> list[Prompt]:
    """Returns the prompts, each with the adapter that it asks for."""
    if lora_request is None:
        return prompts
    is_list = isinstance(lora_request, list | tuple)
    requests = list(lora_request) if isinstance(lora_request, list | tuple) else [lora_request]
    if is_list and len(requests) != len(prompts):
        raise RequestError(f"There are {len(prompts)} prompts but {len(requests)} in lora_request.")
    found: dict[tuple[int, str], Adapter] = {}  # A call reads each adapter at most once.
    adapters: list[Adapter | None] = []
    for each in requests:
        if each is None:
            adapters.append(None)
            continue
        request = _checked(each)
        key = request.lora_int_id, request.lora_path
        if key not in found:
            found[key] = await engine.adapters.for_request(request)
        adapters.append(found[key])
    if not is_list:
        adapters *= len(prompts)
    return [prompt._replace(adapter=each) for prompt, each in zip(prompts, adapters, strict=True)]


class AdapterMethods(Client):
    def add_lora(self, lora_request: LoRARequest) -> bool:
        """Reads and checks an adapter now, and not at its first request. Raises if it is bad."""
        return self._run(_add, lora_request)

    def remove_lora(self, lora_id: int) -> bool:
        """Forgets an adapter, and returns whether it was known. Its requests go on."""
        return self._run(_remove, lora_id)

    def pin_lora(self, lora_id: int) -> bool:
        """Keeps an adapter's copy however many others follow, and returns whether it is known."""
        return self._run(_pin, lora_id)

    def list_loras(self) -> set[int]:
        """Returns the `lora_int_id` of each adapter that is known."""
        return self._run(_list)


class AsyncAdapterMethods(Client):
    """`AdapterMethods` documents these."""

    async def add_lora(self, lora_request: LoRARequest) -> bool:
        return await self._run_async(_add, lora_request)

    async def remove_lora(self, lora_id: int) -> bool:
        return await self._run_async(_remove, lora_id)

    async def pin_lora(self, lora_id: int) -> bool:
        return await self._run_async(_pin, lora_id)

    async def list_loras(self) -> set[int]:
        return await self._run_async(_list)


async def _add(engine: Engine, lora_request: LoRARequest) -> bool:
    await engine.adapters.for_request(_checked(lora_request))
    return True


async def _remove(engine: Engine, lora_id: int) -> bool:
    return engine.adapters.remove_id(lora_id)


async def _pin(engine: Engine, lora_id: int) -> bool:
    return engine.adapters.pin_id(lora_id)


async def _list(engine: Engine) -> set[int]:
    return engine.adapters.ids()


def _checked(request: object) -> LoRARequest:
    if not isinstance(request, LoRARequest):
        raise ArgumentError(f"lora_request must be a LoRARequest, not {short_repr(request)}.")
    return request
