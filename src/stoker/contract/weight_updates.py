"""The messages between the front and the helper processes of a weight update.

The stager checks an update's tensors, and leaves them in files that the workers can load. A
receiver is one member of a trainer's process group. Both answer each message with an `Outcome`, and
send a `Pulse` now and then before that.
"""

import math
from typing import Literal

import msgspec

from stoker.contract.model_files import TensorPlace
from stoker.contract.settings import Dtype
from stoker.contract.weight_transfer import InitInfo

# For each of torch's and NumPy's names of a type, its name in safetensors and its size in bytes.
TENSOR_TYPES = {
    "float64": ("F64", 8),
    "float32": ("F32", 4),
    "float16": ("F16", 2),
    "bfloat16": ("BF16", 2),
    "float8_e4m3fn": ("F8_E4M3", 1),
    "float8_e5m2": ("F8_E5M2", 1),
    "float8_e8m0fnu": ("F8_E8M0", 1),
    "int64": ("I64", 8),
    "int32": ("I32", 4),
    "int16": ("I16", 2),
    "int8": ("I8", 1),
    "uint8": ("U8", 1),
    "bool": ("BOOL", 1),
}
_ITEM_BYTES = dict(TENSOR_TYPES.values())

# How tensors are grouped into broadcasts. `weights/updates/packing.py` defines each.
Packing = Literal["none", "aligned", "whole"]


class TensorHeader(msgspec.Struct, frozen=True, array_like=True, gc=False):
    name: str
    dtype: str  # as safetensors spells it
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape) * _ITEM_BYTES[self.dtype]

    def alone_in(self, file: str) -> TensorPlace:
        return TensorPlace(file, 0, self.size, self.dtype, self.shape)


class Catalog(msgspec.Struct):
    """What a worker's model is made of, which no update changes. Names are the family's."""

    dtype: Dtype
    is_on_gpu: bool
    stored: dict[str, TensorPlace]  # every tensor of the checkpoint; a random one's file is ""
    used: dict[str, tuple[str, ...]]  # the types that each tensor that is loaded may have
    optional: list[str]  # those of `used` that a trainer's checkpoint may lack, such as MTP's
    renames: dict[str, str]  # as in `weights.names.renamed`
    skipped: list[str]  # patterns of the names that are unread on purpose
    aliases: dict[str, str]  # a tied tensor's second name, and the name under which it is loaded
    has_interleaved_experts: bool
    # The files of sentence-transformers' Dense modules, by the prefix of their tensors' names.
    dense_files: dict[str, str]


class _Message(msgspec.Struct, tag=True, array_like=True):
    pass


class BeginUpdate(_Message):
    """The stager's first message."""

    catalog: Catalog
    folder: str  # It holds this update's files, and nothing else.


class CheckHeaders(_Message):
    """Checks the names, types and shapes of tensors that have yet to arrive."""

    headers: list[TensorHeader]


class AddTensors(_Message):
    """Adds tensors that are in files of the update's folder, by the trainer's names."""

    tensors: list[tuple[str, TensorPlace]]


class AddCheckpoint(_Message):
    """Adds a copy of the tensors in this folder's safetensors files."""

    folder: str


class EndUpdate(_Message):
    """Its `Outcome` has the update's tensors, by the family's names."""


class JoinGroup(_Message):
    """A receiver's first message."""

    info: InitInfo
    rank: int
    gpu: int | None  # the index of the GPU on which it uses NCCL; None for Gloo
    timeout: float  # in seconds


class Receive(_Message):
    headers: list[TensorHeader]
    files: list[str]  # one for each tensor, or none if the tensors are to be thrown away
    source_rank: int
    packing: Packing
    buffer_bytes: int


class Pulse(_Message):
    """Shows that a helper is making progress."""


class Outcome(_Message):
    refusal: str | None = None  # what is wrong with the update
    failure: str | None = None  # what else went wrong, such as a full disk
    tensors: dict[str, TensorPlace] = {}


ToStager = BeginUpdate | CheckHeaders | AddTensors | AddCheckpoint | EndUpdate
ToReceiver = JoinGroup | Receive
