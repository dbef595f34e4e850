"""The weights that the engine serves, and how every replica is moved to the next ones."""

import asyncio
import contextlib
import itertools
import logging
import time
from functools import partial
from typing import TYPE_CHECKING

import msgspec
from msgspec.structs import replace

from stoker.contract.errors import EngineError, RequestError, StartupError
from stoker.contract.messages import DescribeWeights, UseWeights
from stoker.contract.model_files import ModelFiles, TensorPlace, WeightUpdate
from stoker.contract.weight_updates import Catalog

if TYPE_CHECKING:
    from stoker.engine.engine import Engine

log = logging.getLogger("stoker")


class CurrentWeights:
    """Keeps a table of each tensor's place, which is in the model's files or a staged one."""

    def __init__(self, engine: "Engine", catalog: Catalog) -> None:
        self.catalog = catalog
        self._engine = engine
        self._first_files = engine.fleet.files
        self._numbers = itertools.count()
        # A tied tensor's second copy is left out, since it would soon differ from the first.
        self._tensors = {
            name: place
            for name, place in catalog.stored.items()
            if place.file and name not in catalog.aliases
        }
        self._files = self._files_of(self._tensors)  # number 0, which the workers start with

    @classmethod
    async def of(cls, engine: "Engine") -> "CurrentWeights":
        """Asks the workers what the model is made of. No update may have been made yet."""
        if engine.settings.model_impl == "transformers":
            raise RequestError("The weights of --model-impl transformers cannot be updated.")
        if engine.fleet.files.gguf:  # Its tensors are rearranged, so a place does not describe one.
            raise RequestError(
                "Weights that are read from a GGUF cannot be updated; serve the 16-bit checkpoint, "
                "with --quantization int8 or int4 if need be."
            )
        first, *_ = await engine.call(DescribeWeights)
        return cls(engine, msgspec.msgpack.decode(first, type=Catalog))

    @property
    def files_in_use(self) -> set[str]:
        return {place.file for place in self._tensors.values()}

    async def replace(self, changed: dict[str, TensorPlace]) -> None:
        """Has every replica load the weights with these changes, or else none.

        No request may be in a worker meanwhile.
        """
        began = time.monotonic()
        tensors = self._tensors | changed
        files = self._files_of(tensors)
        try:
            await asyncio.to_thread(files.check_unchanged)
        except StartupError as error:
            raise RequestError(
                f"the update leaves out tensors that can no longer be read: {error}, "
                "or send every tensor",
                status=409,
            ) from None
        try:
            await self._engine.call(partial(UseWeights, files=files))
        except EngineError:
            await self._settle()  # Some replicas may have succeeded.
            raise
        self._tensors = tensors
        self._files = files
        self._engine.fleet.use_files(files)
        await self._settle()  # A worker that began to start meanwhile has the old weights.
        log.info("Updated %d tensor(s) in %.1f s", len(changed), time.monotonic() - began)

    async def _settle(self) -> None:
        """Leaves no worker with other weights than the current ones. Most have nothing to do."""
        with contextlib.suppress(EngineError):  # A worker that crashed starts with these weights.
            await self._engine.call(partial(UseWeights, files=self._files, may_refuse=False))
        self._engine.raise_if_failed()

    def _files_of(self, tensors: dict[str, TensorPlace]) -> ModelFiles:
        """Those of the model's own files that hold no tensor in use may change or go."""
        in_use = {tensors[name].file for name in self.catalog.used if name in tensors}
        first = self._first_files
        stamps = {name: stamp for name, stamp in first.stamps.items() if name in in_use}
        update = WeightUpdate(next(self._numbers), self.catalog.dtype, tensors)
        return replace(first, stamps=stamps, update=update)
