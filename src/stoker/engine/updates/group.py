"""The server's side of a trainer's process group: one receiver for each of its ranks."""

import asyncio
import base64
import contextlib
import importlib.util
import os
from collections.abc import Iterable
from pathlib import Path

from stoker.contract.errors import EngineError, RequestError
from stoker.contract.model_files import TensorPlace
from stoker.contract.weight_transfer import (
    NCCL_ID_BYTES,
    InitInfo,
    UpdateInfo,
    WeightTransferConfig,
)
from stoker.contract.weight_updates import (
    JoinGroup,
    Packing,
    Receive,
    TensorHeader,
    ToReceiver,
)
from stoker.engine.updates.helper import Helper
from stoker.engine.updates.tensors import tensor_header

IMPORT_SECONDS = 10  # Joining may take this much longer than the timeout, to import torch.
DRAIN_SECONDS = 5  # A refused broadcast has this long to end, once the trainer begins the next.
_INIT_AGAIN = "The group is closed, so call init_weight_transfer_engine again"


class TransferGroup:
    def __init__(
        self, info: InitInfo, gpus: list[int | None], config: WeightTransferConfig
    ) -> None:
        """`gpus` has an entry for each member, which is None if the group uses Gloo."""
        _check_init_info(info, len(gpus), uses_nccl=gpus[0] is not None)
        self.is_open = True
        self._info = info
        self._gpus = gpus
        self._timeout = config.timeout
        self._packing = config.packing
        self._receivers: list[Helper] = []
        self._last_headers: dict[int, list[TensorHeader]] = {}  # by the rank that sent them
        self._draining: asyncio.Task[None] | None = None

    async def join(self) -> None:
        try:
            self._receivers.extend(Helper("receiver", self._timeout) for _ in self._gpus)
            ranks = enumerate(self._gpus, self._info.rank_offset)
            joins = [JoinGroup(self._info, rank, gpu, self._timeout) for rank, gpu in ranks]
            await self._ask_each(joins, extra_seconds=IMPORT_SECONDS)
        except (EngineError, RequestError) as error:
            self.close()
            raise EngineError(f"The trainer's group could not be joined: {error}.") from None

    def headers(self, info: UpdateInfo) -> list[TensorHeader]:
        """Returns the tensors that are about to be broadcast."""
        if not len(info.names) == len(info.dtype_names) == len(info.shapes):
            raise RequestError(
                f"update_info has {len(info.names)} names, {len(info.dtype_names)} dtype_names and "
                f"{len(info.shapes)} shapes, which must be equally many.",
                "update_info",
            )
        if info.src >= self._info.rank_offset:
            raise RequestError(
                f"src must be one of the trainer's ranks, below {self._info.rank_offset}.",
                "update_info",
            )
        if info.names:
            fields = zip(info.names, info.dtype_names, info.shapes, strict=True)
            self._last_headers[info.src] = [tensor_header(*each) for each in fields]
        elif info.src not in self._last_headers:
            raise RequestError("update_info names no tensor.", "update_info")
        return self._last_headers[info.src]

    async def receive(
        self, info: UpdateInfo, headers: list[TensorHeader], folder: Path
    ) -> list[tuple[str, TensorPlace]]:
        """Receives the tensors into new files in this folder."""
        stem = folder / f"received-{os.urandom(8).hex()}"
        files = [f"{stem}-{index}" for index in range(len(headers))]
        try:
            await self._receive(info, headers, files)
        except EngineError as error:
            raise EngineError(f"the broadcast failed: {error}. {_INIT_AGAIN}") from None
        return [(each.name, each.alone_in(file)) for each, file in zip(headers, files, strict=True)]

    def drain(self, info: UpdateInfo, headers: list[TensorHeader]) -> None:
        """Takes a refused update's broadcasts in the background, since its trainer is waiting."""

        async def discard() -> None:
            with contextlib.suppress(EngineError):
                await self._receive(info, headers, files=[])

        self._draining = asyncio.create_task(discard())

    async def wait_until_drained(self) -> None:
        """A broadcast that never came would take the next one's place, so it closes the group."""
        if self._draining:
            _, pending = await asyncio.wait([self._draining], timeout=DRAIN_SECONDS)
            self._draining = None
            if pending:
                self.close()

    def close(self) -> None:
        self.is_open = False
        while self._receivers:
            self._receivers.pop().close()

    async def _receive(
        self, info: UpdateInfo, headers: list[TensorHeader], files: list[str]
    ) -> None:
        packing: Packing = "none"
        if self._info.packed and info.packed is not False:
            packing = self._packing
        elif info.packed:
            packing = "whole"
        buffer_bytes = info.packed_buffer_size_bytes or self._info.packed_buffer_size_bytes
        await self._ask_each(
            # Every member gets the same bytes, so only the first keeps them.
            Receive(headers, [] if index else files, info.src, packing, buffer_bytes)
            for index in range(len(self._gpus))
        )

    async def _ask_each(self, messages: Iterable[ToReceiver], extra_seconds: float = 0) -> None:
        """After any failure the members may be out of step, so that closes the group."""
        if not self.is_open:
            raise EngineError("the group has been shut down")
        pairs = zip(self._receivers, messages, strict=True)
        try:
            await asyncio.gather(
                *(receiver.ask(each, extra_seconds=extra_seconds) for receiver, each in pairs)
            )
        except BaseException:
            self.close()
            raise


def _check_init_info(info: InitInfo, num_members: int, *, uses_nccl: bool) -> None:
    if not importlib.util.find_spec("torch"):
        raise RequestError("A broadcast needs torch: pip install 'stoker[distributed]'.")
    if info.rank_offset + num_members > info.world_size:
        raise RequestError(
            f"This server joins as {num_members} rank(s) from rank_offset {info.rank_offset} on, "
            f"so world_size must be at least {info.rank_offset + num_members}, "
            f"not {info.world_size}.",
            "init_info",
        )
    if info.nccl_unique_id_b64 is None:
        if not (info.master_address and info.master_port):
            raise RequestError("init_info needs master_address and master_port.", "init_info")
        return
    if not uses_nccl:
        raise RequestError(
            "This server uses Gloo, which needs master_address and master_port in the place of "
            "nccl_unique_id_b64.",
            "init_info",
        )
    try:
        num_bytes = len(base64.b64decode(info.nccl_unique_id_b64, validate=True))
    except ValueError:
        num_bytes = 0
    if num_bytes != NCCL_ID_BYTES:
        raise RequestError(
            f"nccl_unique_id_b64 must be {NCCL_ID_BYTES} bytes in base64.", "init_info"
        )
