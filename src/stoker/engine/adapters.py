"""The LoRA adapters that an engine knows, by their served names and by the ids of `LoRARequest`s.

Loading one has two parts. `read` copies its files, on any thread. Then the workers check it against
their model. A prompt holds its `Adapter`, so unloading or replacing one disturbs no request.
"""

import logging
from collections import OrderedDict
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from stoker.contract.errors import RequestError, StartupError, short_repr
from stoker.contract.lora import ADAPTER_CONFIG_FILE, read_image_adapter, read_lora_modules
from stoker.contract.messages import CheckAdapter
from stoker.contract.settings import Settings
from stoker.engine.prepare.prompts import Prompt
from stoker.lora.request import LoRARequest
from stoker.models.resolve import download_folder

if TYPE_CHECKING:
    import asyncio

    from stoker.engine.engine import Engine
    from stoker.lora.adapter import Adapter

# A training loop makes a new `LoRARequest` after each update, so only this many are remembered,
# unless `max_cpu_loras` is larger. An older one is read again from its files.
REMEMBERED_REQUESTS = 64

T = TypeVar("T")

log = logging.getLogger("stoker")


class AllowedFolder(NamedTuple):
    """What a control route has found out about the path that it was given."""

    folder: Path | None  # the real path, or None for a Hub id
    roots: Sequence[Path]  # Nothing outside these folders may be read.


class Adapters:
    """Only `read` and looking into `by_name` are safe on another thread than the engine's."""

    def __init__(self, engine: "Engine") -> None:
        self.by_name: dict[str, Adapter] = {}  # those that a request over HTTP may name
        self.as_model: Adapter | None = None  # set if an adapter was given as the model
        self._engine = engine
        self._for_images: Adapter | None = None
        self._by_id: OrderedDict[int, Adapter] = OrderedDict()  # the least recently used first
        self._pinned_ids: set[int] = set()
        self._loading: dict[tuple[int, str], asyncio.Future[Adapter]] = {}  # by id and path
        self._unchecked: list[Adapter] = []

    def read_at_start(self) -> None:
        """Reads the adapters that the settings name, while the workers load."""
        settings = self._engine.settings
        if (self._engine.files.folder / ADAPTER_CONFIG_FILE).exists():
            log.warning(
                "The model's folder also holds a LoRA adapter, which is not applied to the weights "
                "there. To apply it, give it in --lora-modules."
            )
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

    def read(self, name: str, path: str, allowed: AllowedFolder | None = None) -> "Adapter":
        """Returns an adapter that has yet to be checked, or raises `RequestError`. It blocks."""
        settings = self._engine.settings
        if not settings.enable_lora:
            raise RequestError(
                f"The LoRA adapter {short_repr(name, 200)} cannot be used, since LoRA is not "
                "enabled. Start with --enable-lora, or with enable_lora=True in Python."
            )
        from stoker.lora.adapter import read_adapter, refusal
        from stoker.lora.base import why_another_base

        cache = download_folder(settings)
        folder, roots = allowed or (None, None)
        adapter = read_adapter(name, path, cache, folder, token=settings.hf_token)
        if reason := why_another_base(adapter.base, self._engine.files.config, cache, roots):
            raise refusal(name, reason)
        return adapter

    async def load(self, name: str, path: str, allowed: AllowedFolder | None = None) -> "Adapter":
        """Reads and checks an adapter, on the event loop that polls the engine."""
        import asyncio  # importing it at the top would delay the start of the workers

        adapter = await asyncio.to_thread(self.read, name, path, allowed)
        self._judge(adapter, await asyncio.wrap_future(self._start_check(adapter)))
        return adapter

    # The adapters of `LoRARequest`s

    async def for_request(self, request: LoRARequest) -> "Adapter":
        """Returns the request's adapter, on the event loop that polls the engine."""
        import asyncio

        lora_id, path = request.lora_int_id, request.lora_path
        adapter = self._by_id.get(lora_id)
        if not adapter or adapter.path != path or request.load_inplace:
            # Requests that arrive together share one read, unless they ask for the latest files.
            key = lora_id, path
            if key not in self._loading or request.load_inplace:
                self._loading[key] = asyncio.ensure_future(self.load(request.lora_name, path))
                self._loading[key].add_done_callback(lambda _: self._loading.pop(key, None))
            adapter = await asyncio.shield(self._loading[key])
        self._by_id[lora_id] = adapter
        self._by_id.move_to_end(lora_id)
        most = max(REMEMBERED_REQUESTS, self._engine.settings.max_cpu_loras or 0)
        if len(self._by_id) - len(self._pinned_ids) > most:
            del self._by_id[next(each for each in self._by_id if each not in self._pinned_ids)]
        return adapter

    def ids(self) -> set[int]:
        return set(self._by_id)

    def pin_id(self, lora_id: int) -> bool:
        if lora_id in self._by_id:
            self._pinned_ids.add(lora_id)
        return lora_id in self._by_id

    def remove_id(self, lora_id: int) -> bool:
        self._pinned_ids.discard(lora_id)
        return self._by_id.pop(lora_id, None) is not None

    # The workers' check

    def _start_check(self, adapter: "Adapter") -> Future[list[Any]]:
        from stoker.lora.base import names_differ

        names_other_base = names_differ(adapter.base, self._engine.settings.model)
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


def read_model_or_base(
    read: Callable[[Settings], T], settings: Settings
) -> "tuple[T, Settings, Adapter | None]":
    """Returns what `read` finds of the model, or of its base if the model is a LoRA adapter.

    The settings that it used come next, and then that adapter.
    """
    try:
        return read(settings), settings, None
    except StartupError:
        from stoker.engine.adapter_as_model import adapter_as_model

        found = adapter_as_model(settings, download_folder(settings))
        if found is None:
            raise
    settings, adapter = found
    try:
        return read(settings), settings, adapter
    except StartupError as error:
        raise StartupError(
            f"{short_repr(adapter.name, 200)} is a LoRA adapter, and its base "
            f"{short_repr(adapter.base, 200)} cannot be served: {error}"
        ) from None
