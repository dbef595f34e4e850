"""Takes weight updates from a folder, from Python or from a trainer's broadcasts.

Each goes the same way. Its tensors are written to the staging folder and checked there, while the
old weights go on serving. Only when all have passed do the workers load them.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import msgspec

from stoker.contract.errors import EngineError, RequestError, explained, short_repr
from stoker.contract.model_files import TensorPlace
from stoker.contract.weight_transfer import InitInfo, UpdateInfo, read_weight_transfer
from stoker.contract.weight_updates import (
    AddCheckpoint,
    AddTensors,
    BeginUpdate,
    CheckHeaders,
    EndUpdate,
    TensorHeader,
)
from stoker.engine.updates.current import CurrentWeights
from stoker.engine.updates.group import TransferGroup
from stoker.engine.updates.helper import Helper
from stoker.engine.updates.staging import StagingFolder

if TYPE_CHECKING:
    from stoker.engine.engine import Engine

FIRST_VERSION = "default"  # as in vLLM
MAX_VERSION_LENGTH = 1024
_START_SECONDS = 10  # A stager's first answer may take this much longer than the timeout.
# One call may describe this many times the checkpoint's bytes, or the number of bytes below.
_MAX_SIZE_RATIO = 4
_LEAST_SIZE_LIMIT = 1 << 30

T = TypeVar("T")
Version = str | int | None  # a label for weights; None keeps the last one


class Update:
    """One update, from its first tensor until it is loaded or given up."""

    def __init__(self, folder: Path, stager: Helper) -> None:
        self.folder = folder
        self.stager = stager
        self.failure: str | None = None  # a clause that says why it was given up
        self.version: Version = None

    def set_version(self, version: Version) -> None:
        self.version = self.version if version is None else version


class WeightUpdates:
    """Only the event loop that polls the engine may use this."""

    def __init__(self, engine: "Engine") -> None:
        self.version = FIRST_VERSION
        self.latest_folder: Path | None = None  # of the last update from a folder
        self._engine = engine
        self._config = read_weight_transfer(engine.settings.weight_transfer_config)
        self._current: CurrentWeights | None = None
        self._staging: StagingFolder | None = None
        self._unfinished: set[Update] = set()
        self._group: TransferGroup | None = None
        self._started: Update | None = None  # the one between `start` and `finish`
        self._expiry: asyncio.Task[None] | None = None  # gives that one up if its trainer is silent
        self._trainer_turn = asyncio.Lock()  # A trainer's calls are answered one at a time.

    def world_size(self, *, include_dp: bool = True) -> int:
        """Returns the number of ranks that the server takes in a trainer's group."""
        if self._engine.settings.distributed_executor_backend == "ray":
            return 1  # The receivers run beside the front, which has no other node's GPU.
        return self._engine.settings.ranks * (len(self._engine.replicas) if include_dp else 1)

    def set_version(self, version: Version) -> None:
        _check_version(version)
        if version is not None:
            self.version = str(version)

    # Updates that are one call

    async def load_folder(self, folder: Path | None, version: Version = None) -> None:
        """None stands for the folder that the model was started from."""
        _check_version(version)
        update = await self._begin()
        async with self._failing(update):
            await update.stager.ask(AddCheckpoint(str(folder or self._engine.files.folder)))
        update.set_version(version)
        await self._commit(update)
        self.latest_folder = folder

    async def begin_tensors(self, version: Version) -> Update:
        """Returns the update in whose folder the caller writes tensors, for `add_tensors`.

        Between `start` and `finish` that is the update under way, and otherwise a new one.
        """
        _check_version(version)
        if self._started is None:
            update = await self._begin()
        else:
            update = self._check_started()
            self._cancel_expiry()
        update.set_version(version)
        return update

    async def add_tensors(self, update: Update, tensors: list[tuple[str, TensorPlace]]) -> None:
        async with self._failing(update):
            if not tensors:
                raise RequestError("it has no tensor")
            await update.stager.ask(AddTensors(tensors))
        if update is self._started:
            self._expire_later(update)
        else:
            await self._commit(update)

    # vLLM's protocol

    async def init_group(self, fields: Any) -> None:
        """Joins the trainer's group, in the place of any earlier one."""
        info = _read(fields, InitInfo, "init_info")
        catalog = (await self._weights()).catalog
        uses_nccl = catalog.is_on_gpu and self._config.backend == "nccl"
        gpus = [index if uses_nccl else None for index in range(self.world_size())]
        group = TransferGroup(info, gpus, self._config)
        await self.close_group()
        self._group = group
        await group.join()

    async def close_group(self) -> None:
        """Leaves the group, and gives up the update under way."""
        if self._group:
            self._group.close()
        self._group = None
        if self._started:  # It stays the one under way, so that its later parts are refused too.
            await self.give_up(self._started, "its group was shut down")

    async def start(self) -> None:
        """Begins an update of several calls. One that was never finished is given up."""
        async with self._trainer_turn:
            if self._started:
                await self.give_up(self._started, "another was started")
            self._started = None  # It stays so if the next line raises.
            self._started = await self._begin()
            self._expire_later(self._started)

    async def receive(self, fields: Any, version: Version = None) -> None:
        """Receives the tensors that `update_info` describes, as a part of the update under way."""
        async with self._trainer_turn:
            try:
                _check_version(version)
                await self._receive(_read_update_info(fields), version)
            except RequestError as error:
                if self._started:
                    await self.give_up(self._started, str(error).removesuffix("."))
                raise

    async def finish(self, version: Version = None) -> None:
        _check_version(version)
        async with self._trainer_turn:
            try:
                update = self._check_started()
            finally:
                self._started = None
                self._cancel_expiry()
            update.set_version(version)
            await self._commit(update)

    async def _receive(self, info: UpdateInfo, version: Version) -> None:
        group = self._group
        if group:
            await group.wait_until_drained()
        if not (group and group.is_open):
            raise RequestError(
                "The server is in no trainer's group. Call init_weight_transfer_engine first.",
                status=409,
            )
        headers = group.headers(info)
        await self._check_size(group, headers)
        try:
            update = self._check_started()
            self._cancel_expiry()
            async with self._failing(update):
                await update.stager.ask(CheckHeaders(headers))
        except (RequestError, EngineError):
            group.drain(info, headers)
            raise
        async with self._failing(update):
            await update.stager.ask(AddTensors(await group.receive(info, headers, update.folder)))
        update.set_version(version)
        self._expire_later(update)

    async def _check_size(self, group: TransferGroup, headers: list[TensorHeader]) -> None:
        """Even a refused broadcast needs a buffer, so an absurd one closes the group instead."""
        stored = (await self._weights()).catalog.stored
        limit = max(_LEAST_SIZE_LIMIT, _MAX_SIZE_RATIO * sum(at.size for at in stored.values()))
        if sum(header.size for header in headers) > limit:
            group.close()
            largest = max(headers, key=lambda header: header.size)
            raise RequestError(
                f"The update is far larger than the model, and {short_repr(largest.name, 200)} has "
                f"the shape {list(largest.shape)}. Call init_weight_transfer_engine again.",
                "update_info",
            )

    def _check_started(self) -> Update:
        if self._started is None:
            raise RequestError(
                "No weight update is under way. Call start_weight_update first.", status=409
            )
        if self._started.failure:
            raise RequestError(
                f"The weight update was given up, and changed nothing: {self._started.failure}. "
                "Call start_weight_update to begin again.",
                status=409,
            )
        return self._started

    def _expire_later(self, update: Update) -> None:
        async def expire() -> None:
            await asyncio.sleep(self._config.timeout)
            await self.give_up(update, f"its trainer was silent for {self._config.timeout:g} s")

        self._cancel_expiry()
        self._expiry = asyncio.create_task(expire())

    def _cancel_expiry(self) -> None:
        if self._expiry:
            self._expiry.cancel()

    # What all updates share

    async def _begin(self) -> Update:
        catalog = (await self._weights()).catalog
        try:
            self._staging = self._staging or StagingFolder(self._config.staging_dir)
            folder = self._staging.begin()
        except OSError as error:
            raise EngineError(
                f"The weights cannot be staged: {explained(error)}. Name a folder that can be "
                "written with --weight-transfer-config.staging_dir."
            ) from None
        update = Update(folder, Helper("stager", self._config.timeout))
        self._unfinished.add(update)
        async with self._failing(update):
            await update.stager.ask(BeginUpdate(catalog, str(folder)), extra_seconds=_START_SECONDS)
        return update

    async def give_up(self, update: Update, reason: str) -> None:
        """Deletes the update's files, unless it has ended already."""
        if update in self._unfinished:
            update.failure = reason
            await self._end(update)

    def close(self) -> None:
        for update in self._unfinished:
            update.stager.close()
        if self._group:
            self._group.close()
        if self._staging:
            self._staging.close()

    async def _weights(self) -> CurrentWeights:
        self._engine.raise_if_failed()
        if self._current is None:
            current = await CurrentWeights.of(self._engine)
            self._current = self._current or current  # Another caller may have been quicker.
        return self._current

    async def _commit(self, update: Update) -> None:
        async with self._failing(update):
            changed = (await update.stager.ask(EndUpdate())).tensors

        async def load() -> None:
            if changed:
                async with self._failing(update):
                    await (await self._weights()).replace(changed)
            self.set_version(update.version)
            await self._end(update)

        try:
            # From here on, the update goes to its end even if its caller stops waiting.
            await (self._engine.control.exclusively(load) if changed else load())
        except EngineError as error:  # It may have come before `load` began.
            await self.give_up(update, str(error))
            raise

    async def _end(self, update: Update) -> None:
        assert self._staging and self._current
        self._unfinished.discard(update)
        update.stager.close()
        self._staging.end(update.folder)
        await self._staging.prune(self._current.files_in_use)

    @contextlib.asynccontextmanager
    async def _failing(self, update: Update) -> AsyncIterator[None]:
        """Gives the update up at any error, and makes a sentence of a helper's clause."""
        try:
            yield
        except (RequestError, EngineError) as error:
            reason = update.failure or str(error).removesuffix(".")
            await self.give_up(update, reason)
            self._engine.raise_if_failed()
            if isinstance(error, RequestError):
                message = f"The weight update was refused, and changed nothing: {reason}."
                raise RequestError(message, status=error.status) from None
            raise EngineError(f"The weight update failed, and changed nothing: {reason}.") from None
        except BaseException:
            await self.give_up(update, "its caller stopped waiting")
            raise


def _check_version(version: object) -> None:
    text = str(version) if type(version) in (str, int) else None
    if version is None or (
        text is not None and len(text) <= MAX_VERSION_LENGTH and text.isprintable()
    ):
        return
    raise RequestError(
        f"weight_version must be at most {MAX_VERSION_LENGTH} printable characters, "
        f"not {short_repr(version)}.",
        "weight_version",
    )


def _read_update_info(fields: Any) -> UpdateInfo:
    if isinstance(fields, dict) and (
        fields.get("ipc_handles_pickled") or fields.get("ipc_handles")
    ):
        raise RequestError(
            "ipc_handles_pickled and ipc_handles are not supported, since reading them means "
            "unpickling. Broadcast the tensors, or save them to a folder.",
            "update_info",
        )
    info = _read(fields, UpdateInfo, "update_info")
    check_checkpoint_format(info.is_checkpoint_format)
    return info


def check_checkpoint_format(is_checkpoint_format: object) -> None:
    if is_checkpoint_format not in (True, None):
        raise RequestError(
            "is_checkpoint_format must be true, since the kernels' own layouts are not vLLM's.",
            "is_checkpoint_format",
        )


def _read(fields: Any, kind: type[T], param: str) -> T:
    try:
        return msgspec.convert(fields, kind, strict=False, from_attributes=True)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise RequestError(f"Invalid {param}: {str(error)[-300:]}", param) from None
