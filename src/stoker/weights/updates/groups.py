"""Joins a trainer's process group: over Gloo on a CPU, and as a vLLM worker does over NCCL."""

import base64
import ctypes
import re
import time
from datetime import timedelta
from typing import Any, Protocol

import torch
from torch._C._distributed_c10d import PrefixStore, ProcessGroupGloo, Store, TCPStore

from stoker.contract.errors import RequestError
from stoker.contract.weight_transfer import NCCL_ID_BYTES
from stoker.contract.weight_updates import JoinGroup

# vLLM's StatelessProcessGroup leaves rank 0's first object, which is NCCL's id, under this key.
NCCL_ID_KEY = "broadcast_from/0/0"
# A pickle holds a short string of bytes as the opcode C, the string's length, and the string.
_PICKLED_ID = re.compile(rb"C\x80(.{128})", re.DOTALL)
_POLL_SECONDS = 0.02
# These are from nccl.h.
_NCCL_UINT8 = 1
_NCCL_FLOAT32 = 7
_NCCL_SUM = 0


class Group(Protocol):
    device: torch.device

    def receive(self, buffer: torch.Tensor, source_rank: int) -> None:
        """Fills a buffer of bytes with the next broadcast, and returns once that has arrived."""


def join(message: JoinGroup) -> Group:
    return GlooGroup(message) if message.gpu is None else NcclGroup(message, message.gpu)


class GlooGroup:
    device = torch.device("cpu")

    def __init__(self, message: JoinGroup) -> None:
        store = _connect(message)
        if prefix := _gloo_prefix(store):
            store = PrefixStore(prefix, store)
        timeout = timedelta(seconds=message.timeout)
        self._group: Any = ProcessGroupGloo(store, message.rank, message.info.world_size, timeout)

    def receive(self, buffer: torch.Tensor, source_rank: int) -> None:
        self._group.broadcast(buffer, source_rank).wait()


class _NcclId(ctypes.Structure):
    _fields_ = (("internal", ctypes.c_ubyte * NCCL_ID_BYTES),)


class NcclGroup:
    """A bare NCCL communicator, as the trainer has. torch's own groups would meet differently."""

    def __init__(self, message: JoinGroup, gpu: int) -> None:
        if encoded := message.info.nccl_unique_id_b64:
            unique_id = base64.b64decode(encoded)
        else:
            self._store = _connect(message)
            unique_id = nccl_id_in_pickle(self._store.get(NCCL_ID_KEY))
        self.device = torch.device("cuda", gpu)
        torch.cuda.set_device(self.device)
        # Importing torch has loaded its own build of the library, which this name then finds.
        self._library = ctypes.CDLL("librccl.so.1" if torch.version.hip else "libnccl.so.2")
        self._library.ncclGetErrorString.restype = ctypes.c_char_p
        self._communicator = ctypes.c_void_p()
        zero = torch.zeros(1, device=self.device)
        self._call(
            "ncclCommInitRank",
            ctypes.byref(self._communicator),
            message.info.world_size,
            _NcclId.from_buffer_copy(unique_id),
            message.rank,
        )
        # Every member of vLLM's group begins with this sum.
        self._run_in_place("ncclAllReduce", zero, _NCCL_FLOAT32, _NCCL_SUM)

    def receive(self, buffer: torch.Tensor, source_rank: int) -> None:
        """NCCL has no timeout, so the front kills a receiver that waits for too long."""
        self._run_in_place("ncclBroadcast", buffer, _NCCL_UINT8, source_rank)

    def _run_in_place(self, name: str, tensor: torch.Tensor, dtype: int, argument: int) -> None:
        stream = torch.cuda.current_stream()
        data = ctypes.c_void_p(tensor.data_ptr())
        count = ctypes.c_size_t(tensor.numel())
        handle = ctypes.c_void_p(stream.cuda_stream)
        self._call(name, data, data, count, dtype, argument, self._communicator, handle)
        stream.synchronize()

    def _call(self, name: str, *arguments: object) -> None:
        if code := getattr(self._library, name)(*arguments):
            raise RuntimeError(f"{name} failed: {self._library.ncclGetErrorString(code).decode()}")


def nccl_id_in_pickle(data: bytes) -> bytes:
    """Returns the id in a pickled `ncclUniqueId`. The pickle is only searched, and never run."""
    found = _PICKLED_ID.search(data)
    if found is None:
        raise RequestError("the trainer's store holds no NCCL id where vLLM's trainers put it")
    return found[1]


def _connect(message: JoinGroup) -> Store:
    """Connects to the store that the trainer's rank 0 serves."""
    info = message.info
    assert info.master_address and info.master_port
    timeout = timedelta(seconds=message.timeout)
    return TCPStore(info.master_address, info.master_port, info.world_size, timeout=timeout)


def _gloo_prefix(store: Store) -> str:
    """Waits for rank 0's address to appear in the store, and returns the prefix of its key.

    `init_process_group`, `new_group` and a bare `ProcessGroupGloo` each use another prefix. Gloo
    adds the number of its device and then the rank.
    """
    if not hasattr(store, "list_keys"):
        raise RuntimeError(f"torch {torch.__version__} cannot list a store's keys; upgrade it")
    while True:
        for key in store.list_keys():
            if f"/{key}".endswith("/0/0"):
                return key.removesuffix("0/0").removesuffix("/")
        time.sleep(_POLL_SECONDS)
