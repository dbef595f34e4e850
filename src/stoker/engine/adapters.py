"""The LoRA adapters that an engine knows, by their served names and by the ids of `LoRARequest`s.

Loading one has two parts. `read` copies its files, on any thread. Then the workers check it against
their model. A prompt holds its `Adapter`, so unloading or replacing one disturbs no request.
"""

import logging
from collections import OrderedDict
from collections.abc import Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import TYPE_CHECKING, Any

from stoker.contract.errors import ArgumentError, RequestError, StartupError, short_repr
from stoker.contract.lora import read_image_adapter, read_lora_modules
from stoker.contract.messages import CheckAdapter
from stoker.engine.prepare.prompts import Prompt
from stoker.lora.request import LoRARequest
from stoker.models.resolve import download_folder

if TYPE_CHECKING:
    from stoker.engine.engine import Engine
    from stoker.lora.adapter import Adapter

# A training loop makes a new `LoRARequest` after each update, so only this many are remembered,
# unless `max_cpu_loras` is larger. An older one is read again from its files.
REMEMBERED_REQUESTS = 64

log = logging.getLogger("stoker")


class Adapters:
    """Only `read` and looking into `by_name` are safe on another thread than the engine's."""

    def __init__(self, engine: "Engine") -> None:
        self.by_name: dict[str, Adapter] = {}  # those that a request over HTTP may name
        self.as_model: Adapter | None = None  # set if an adapter was given as the model
        self._engine = engine
        self._for_images: Adapter | None = None
        self._by_id: OrderedDict[int, Adapter] = OrderedDict()  # the least recently used first
        self._unchecked: list[Adapter] = []

    def read_at_start(self) -> None:
        """Reads the adapters that the settings name, while the workers load."""
        settings = self._engine.settings
        try:
            for module in read_lora_modules(settings.lora_modules):
                self.by_name[module.name] = self.read(module.name, module.path)
            if path := read_image_adapter(settings.default_mm_loras):
                self._for_images = self.read("image", path)
        except RequestError as error:
            raise StartupError(str(error)) from None
        others = filter(None, [self.as_model, self._for_images])
        self._unchecked = [*others, *self.by_name.values()]

    def check_at_start(self) -> None:
        try:
            while self._unchecked:
                self._check_blocking(self._unchecked.pop(0))
        except RequestError as error:
            raise StartupError(str(error)) from None

    def with_default(self, prompt: Prompt) -> Prompt:
        """Gives a prompt that names no adapter the one that the settings choose for it, if any."""
        default = (self._for_images if prompt.image_tiles else None) or self.as_model
        return prompt._replace(adapter=default) if default and not prompt.adapter else prompt

    def read(self, name: str, path: str, folder: Path | None = None) -> "Adapter":
        """Returns an adapter that has yet to be checked, or raises `RequestError`. It blocks."""
        settings = self._engine.settings
        if not settings.enable_lora:
            raise RequestError(
                f"The LoRA adapter {short_repr(name, 200)} cannot be used, since LoRA is not "
                "enabled. Start with --enable-lora, or with enable_lora=True in Python."
            )
        from stoker.lora.adapter import read_adapter

        return read_adapter(name, path, download_folder(settings), folder)

    async def load(self, name: str, path: str, folder: Path | None = None) -> "Adapter":
        """Reads and checks an adapter, on the event loop that polls the engine."""
        import asyncio  # importing it at the top would delay the start of the workers

        adapter = await asyncio.to_thread(self.read, name, path, folder)
        self._judge(adapter, await asyncio.wrap_future(self._start_check(adapter)))
        return adapter

    # The adapters of `LoRARequest`s

    def for_prompts(self, lora_request: Any, num_prompts: int) -> "list[Adapter | None]":
        """Returns each prompt's adapter, given None, a request or a list. It polls the engine."""
        is_list = isinstance(lora_request, Sequence) and not isinstance(lora_request, str)
        requests = list(lora_request) if is_list else [lora_request] * num_prompts
        if len(requests) != num_prompts:
            raise RequestError(
                f"There are {num_prompts} prompts but {len(requests)} in lora_request."
            )
        found: dict[tuple[int, str], Adapter] = {}  # A call reads each adapter at most once.
        adapters: list[Adapter | None] = []
        for request in map(_checked_request, requests):
            if request is None:
                adapters.append(None)
                continue
            key = request.lora_int_id, request.lora_path
            if key not in found:
                adapter = self._remembered(request)
                if adapter is None:
                    adapter = self.read(request.lora_name, request.lora_path)
                    self._check_blocking(adapter)
                found[key] = self._remember(request, adapter)
            adapters.append(found[key])
        return adapters

    async def for_request(self, lora_request: Any) -> "Adapter | None":
        """Returns the request's adapter, on the event loop that polls the engine."""
        request = _checked_request(lora_request)
        if request is None:
            return None
        adapter = self._remembered(request) or await self.load(request.lora_name, request.lora_path)
        return self._remember(request, adapter)

    def ids(self) -> set[int]:
        return set(self._by_id)

    def remove_id(self, lora_int_id: int) -> bool:
        return self._by_id.pop(lora_int_id, None) is not None

    def _remembered(self, request: LoRARequest) -> "Adapter | None":
        adapter = self._by_id.get(request.lora_int_id)
        is_usable = adapter and adapter.path == request.lora_path and not request.load_inplace
        return adapter if is_usable else None

    def _remember(self, request: LoRARequest, adapter: "Adapter") -> "Adapter":
        self._by_id[request.lora_int_id] = adapter
        self._by_id.move_to_end(request.lora_int_id)
        if len(self._by_id) > max(REMEMBERED_REQUESTS, self._engine.settings.max_cpu_loras or 0):
            self._by_id.popitem(last=False)
        return adapter

    # The workers' check

    def _start_check(self, adapter: "Adapter") -> Future[list[Any]]:
        names_other_base = _names_differ(adapter.base, self._engine.settings.model)
        other_base = adapter.base if names_other_base else ""
        return self._engine.start_call(
            lambda call_id: CheckAdapter(call_id, adapter.digest, other_base), adapter
        )

    def _check_blocking(self, adapter: "Adapter") -> None:
        verdicts = self._start_check(adapter)
        try:
            while not verdicts.done():
                self._engine.raise_if_failed()
                self._engine.poll(wait=True)
            self._judge(adapter, verdicts.result())
        finally:
            verdicts.cancel()

    def _judge(self, adapter: "Adapter", verdicts: list[Any]) -> None:
        """Raises if a replica has refused the adapter. Each verdict is a fault and the warnings."""
        from stoker.lora.adapter import refusal

        for fault, _ in verdicts:
            if fault:
                raise refusal(adapter.name, fault)
        name = short_repr(adapter.name, 200)
        log.info("Loaded the LoRA adapter %s from %s", name, short_repr(adapter.path, 200))
        for warning in dict.fromkeys(each for _, warnings in verdicts for each in warnings):
            log.warning("The LoRA adapter %s %s.", name, warning)


def _checked_request(request: Any) -> LoRARequest | None:
    if request is not None and not isinstance(request, LoRARequest):
        raise ArgumentError(f"lora_request must be a LoRARequest, not {short_repr(request)}.")
    return request


def _names_differ(base: str, model: str) -> bool:
    """Returns whether two folders or Hub ids seem to be of different models.

    A folder is often named after its repository, and the Hub's cache has that name further up.
    """
    base_name, model_name = (Path(each).name.lower() for each in (base, model))
    return base_name not in model.lower() and model_name not in base.lower()
