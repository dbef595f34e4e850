"""The methods of `LLM` and `AsyncLLM` for replacing the model's weights."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from stoker.contract.errors import RequestError, short_repr
from stoker.contract.files import user_path
from stoker.engine.engine import Engine
from stoker.engine.offline.arguments import known_arguments_only
from stoker.engine.offline.client import Client

if TYPE_CHECKING:
    from stoker.engine.updates.rpc import WorkerMethods

# A folder; tensors by name, or pairs of a name and a tensor; or vLLM's request for a broadcast.
Weights = str | os.PathLike[str] | Mapping[str, Any] | Iterable[tuple[str, Any]]


class WeightMethods(Client):
    @known_arguments_only
    def update_weights(self, request: Weights, *, weight_version: str | None = None) -> None:
        """Replaces some or all weights, and empties the prefix cache. An error changes nothing.

        `request` is a folder of safetensors files, or torch or NumPy tensors as a dict or as pairs
        of a name and a tensor. It may also be vLLM's `{"update_info": ...}`, for a broadcast.
        """
        if not _are_tensors(request):
            self._run(_update_without_tensors, request, weight_version)
            return
        from stoker.engine.updates.tensors import write_tensors

        # The tensors are read on this thread, where their iterator's device and autograd mode hold.
        update = self._run(lambda engine: engine.updates.begin_tensors(weight_version))
        try:
            places = write_tensors(request, update.folder)  # type: ignore[arg-type]
        except BaseException as error:
            reason = f"its tensors could not be read ({short_repr(error, 300)})"
            self._run(lambda engine: engine.updates.give_up(update, reason))
            raise
        self._run(lambda engine: engine.updates.add_tensors(update, places))

    @known_arguments_only
    def collective_rpc(
        self,
        method: str | Callable[..., Any],
        timeout: float | None = None,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> list[None]:
        """Runs `reload_weights` or one of the methods of a broadcast. Any other is refused.

        `timeout` changes nothing, since every step of an update has a deadline of its own.
        """
        if (tensors := _tensors_to_reload(method, args, kwargs)) is None:
            return self._run(_call, method, args, kwargs)
        self.update_weights(tensors)
        return [None] * self.get_world_size(include_dp=False)

    def get_world_size(self, include_dp: bool = True) -> int:
        """Returns the number of ranks that this engine takes in a trainer's process group."""
        return self._run(_world_size, include_dp)

    def init_weight_transfer_engine(self, request: Any) -> None:
        """Joins the process group that `{"init_info": ...}` describes."""
        self._run(_call, "init_weight_transfer_engine", [_field(request, "init_info")])

    def shutdown_weight_transfer_engine(self) -> None:
        """Leaves the trainer's process group."""
        self._run(_call, "shutdown_weight_transfer_engine")

    def start_weight_update(self, is_checkpoint_format: bool = True) -> None:
        """Begins one update that is made of several calls of `update_weights`."""
        self._run(_call, "start_weight_update", [is_checkpoint_format])

    def finish_weight_update(self, weight_version: str | None = None) -> None:
        """Loads all that has arrived since `start_weight_update`."""
        self._run(lambda engine: engine.updates.finish(weight_version))

    def update_weight_version(self, new_version: str) -> None:
        """Gives the current weights another label."""
        self._run(_set_version, new_version)

    def get_weight_version(self) -> str:
        """Returns the current weights' label, which is "default" until an update gives one."""
        return self._run(_version)


class AsyncWeightMethods(Client):
    async def update_weights(self, request: Weights, *, weight_version: str | None = None) -> None:
        """As `LLM.update_weights`. Running requests go on with the new weights."""
        if not _are_tensors(request):
            await self._run_async(_update_without_tensors, request, weight_version)
            return
        import asyncio

        from stoker.engine.updates.tensors import write_tensors

        update = await self._run_async(lambda engine: engine.updates.begin_tensors(weight_version))
        try:
            places = await asyncio.to_thread(write_tensors, request, update.folder)  # type: ignore[arg-type]
        except BaseException as error:
            reason = f"its tensors could not be read ({short_repr(error, 300)})"
            await self._run_async(lambda engine: engine.updates.give_up(update, reason))
            raise
        await self._run_async(lambda engine: engine.updates.add_tensors(update, places))

    async def collective_rpc(
        self,
        method: str | Callable[..., Any],
        timeout: float | None = None,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> list[None]:
        """As `LLM.collective_rpc`."""
        if (tensors := _tensors_to_reload(method, args, kwargs)) is None:
            return await self._run_async(_call, method, args, kwargs)
        await self.update_weights(tensors)
        return [None] * await self.get_world_size(include_dp=False)

    async def get_world_size(self, include_dp: bool = True) -> int:
        """Returns the number of ranks that this engine takes in a trainer's process group."""
        return await self._run_async(_world_size, include_dp)

    async def init_weight_transfer_engine(self, request: Any) -> None:
        """Joins the process group that `{"init_info": ...}` describes."""
        await self._run_async(_call, "init_weight_transfer_engine", [_field(request, "init_info")])

    async def shutdown_weight_transfer_engine(self) -> None:
        """Leaves the trainer's process group."""
        await self._run_async(_call, "shutdown_weight_transfer_engine")

    async def start_weight_update(self, is_checkpoint_format: bool = True) -> None:
        """Begins one update that is made of several calls of `update_weights`."""
        await self._run_async(_call, "start_weight_update", [is_checkpoint_format])

    async def finish_weight_update(self, weight_version: str | None = None) -> None:
        """Loads all that has arrived since `start_weight_update`."""
        await self._run_async(lambda engine: engine.updates.finish(weight_version))

    async def update_weight_version(self, new_version: str) -> None:
        """Gives the current weights another label."""
        await self._run_async(_set_version, new_version)

    async def get_weight_version(self) -> str:
        """Returns the current weights' label, which is "default" until an update gives one."""
        return await self._run_async(_version)


def _field(request: Any, name: str) -> Any:
    """vLLM's requests are dataclasses, and it takes dicts with the same fields too."""
    return request.get(name) if isinstance(request, Mapping) else getattr(request, name, None)


def _are_tensors(request: object) -> bool:
    names_a_source = any(
        _field(request, name) is not None for name in ("update_info", "weight_dir")
    )
    return not names_a_source and not isinstance(request, str | os.PathLike)


def _tensors_to_reload(method: object, args: object, kwargs: object) -> Any:
    """Returns `reload_weights`'s argument `weights_iterator`, or None."""
    if method != "reload_weights":
        return None
    from stoker.engine.updates.updates import check_checkpoint_format

    check_checkpoint_format(_field(kwargs, "is_checkpoint_format"))
    is_positional = isinstance(args, list | tuple) and len(args) > 0
    return args[0] if is_positional else _field(kwargs, "weights_iterator")  # type: ignore[index]


def _worker_methods(engine: Engine) -> "WorkerMethods":
    from stoker.engine.updates.rpc import WorkerMethods

    return WorkerMethods(engine.updates, _open_folder)


async def _open_folder(given: str, param: str) -> Path:
    folder = user_path(given).absolute()
    if not folder.is_dir():
        raise RequestError(f"There is no folder {short_repr(given, 200)}.", param, status=404)
    return folder


async def _call(
    engine: Engine, method: object, args: object = (), kwargs: object = None
) -> list[None]:
    return await _worker_methods(engine).call(method, args or (), kwargs or {})


async def _update_without_tensors(engine: Engine, request: object, version: str | None) -> None:
    methods = _worker_methods(engine)
    if (update_info := _field(request, "update_info")) is not None:
        await engine.updates.receive(update_info, version)
    else:
        await methods.load_folder(_field(request, "weight_dir") or request, "weight_dir", version)


async def _world_size(engine: Engine, include_dp: bool) -> int:
    return engine.updates.world_size(include_dp=include_dp)


async def _set_version(engine: Engine, version: str) -> None:
    engine.updates.set_version(version)


async def _version(engine: Engine) -> str:
    return engine.updates.version
