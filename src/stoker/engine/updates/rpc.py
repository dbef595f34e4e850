"""Reads vLLM's ways of asking for a weight update. The routes and the Python API share them.

`collective_rpc` can call any method of a vLLM worker. Here it knows only the names below.
"""

import inspect
import os
from collections.abc import Awaitable, Callable, Mapping
from pathlib import Path
from typing import Any

from stoker.contract.errors import RequestError, short_repr
from stoker.engine.updates.updates import Version, WeightUpdates, check_checkpoint_format

# Given a folder's name and the field that held it, this returns the folder if it may be read.
OpenFolder = Callable[[str, str], Awaitable[Path]]

METHODS = (
    "reload_weights",
    "init_weight_transfer_engine",
    "shutdown_weight_transfer_engine",
    "start_weight_update",
    "update_weights",
    "finish_weight_update",
)


class WorkerMethods:
    """Each of `METHODS` has the arguments that it has on a vLLM worker."""

    def __init__(self, updates: WeightUpdates, open_folder: OpenFolder) -> None:
        self._updates = updates
        self._open_folder = open_folder

    async def call(self, method: object, args: object, kwargs: object) -> list[None]:
        """Returns a result for each rank of a replica, as vLLM does."""
        if method not in METHODS:
            raise RequestError(
                f"collective_rpc runs no code of the caller's in a worker. Its methods are "
                f"{', '.join(METHODS)}, and not {short_repr(method)}.",
                "method",
            )
        if not isinstance(args, list | tuple) or not isinstance(kwargs, Mapping):
            raise RequestError("args must be a list, and kwargs an object.", "args")
        function = getattr(self, str(method))
        try:
            inspect.signature(function).bind(*args, **kwargs)
        except TypeError as error:
            raise RequestError(f"{method}: {str(error)[:200]}.", "kwargs") from None
        await function(*args, **kwargs)
        return [None] * self._updates.world_size(include_dp=False)

    async def reload_weights(
        self,
        weights_iterator: object = None,
        weights_path: object = None,
        is_checkpoint_format: object = True,
    ) -> None:
        """Without a path, it reads the last folder again, which at first is the model's own."""
        check_checkpoint_format(is_checkpoint_format)
        if weights_iterator is not None:
            raise RequestError(
                "weights_iterator takes tensors from Python. Name a folder with weights_path.",
                "weights_iterator",
            )
        weights_path = self._updates.latest_folder if weights_path is None else weights_path
        if weights_path is None:
            await self._updates.load_folder(None)
        else:
            await self.load_folder(weights_path, "weights_path")

    async def load_folder(self, given: object, param: str, version: Version = None) -> None:
        if not isinstance(given, str | os.PathLike) or not os.fspath(given):
            raise RequestError(f"{param} must name a folder, not {short_repr(given)}.", param)
        folder = await self._open_folder(os.fsdecode(given), param)
        await self._updates.load_folder(folder, version)

    async def init_weight_transfer_engine(self, init_info: Any) -> None:
        await self._updates.init_group(init_info)

    async def shutdown_weight_transfer_engine(self) -> None:
        await self._updates.close_group()

    async def start_weight_update(self, is_checkpoint_format: object = True) -> None:
        check_checkpoint_format(is_checkpoint_format)
        await self._updates.start()

    async def update_weights(self, update_info: Any) -> None:
        await self._updates.receive(update_info)

    async def finish_weight_update(self) -> None:
        await self._updates.finish()
