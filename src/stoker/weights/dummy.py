"""Makes random weights in the place of a checkpoint's, for timing a model that is not at hand."""

import functools
import math
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stoker.contract.model_files import CONFIG_FILE, ModelFiles
from stoker.ops.rows import as_floats
from stoker.weights.checkpoint import FLOAT_TYPES, ITEM_BYTES, StoredTensor, read_headers
from stoker.weights.formats import Expected, Stored
from stoker.weights.index import shard_names
from stoker.weights.inferred import InferredQuantisation
from stoker.weights.microscaled import EXPONENT_TYPES
from stoker.weights.source import SelfDescribing

POOL_BYTES = 8 << 20  # All tensors of one type share a pool of values of this size.
_NO_FILE = Path()


class RandomTensor(StoredTensor):
    """A tensor that is in no file. Its `offset` says where in the pool of values it starts."""

    def _pool(self) -> NDArray[np.uint8]:
        return _make_pool(self.dtype)

    def rows(self, first: int, count: int, row_bytes: int) -> NDArray[np.uint8]:
        pool = self._pool()
        size = count * row_bytes
        start = (self.offset + first * row_bytes) % POOL_BYTES
        if start + size <= len(pool):
            data = pool[start : start + size]
        else:
            data = np.resize(pool[start : start + POOL_BYTES], size)  # This repeats the values.
        return data.reshape(count, row_bytes)

    def equals(self, other: StoredTensor) -> bool:
        """Only a tied embedding and head are compared, and those count as equal."""
        return True

    def array(self) -> NDArray[Any]:
        data = self.rows(0, 1, self.size)[0]
        if self.dtype in FLOAT_TYPES:
            return as_floats(data, FLOAT_TYPES[self.dtype]).reshape(self.shape)
        return np.array(data.view(f"<i{ITEM_BYTES[self.dtype]}").reshape(self.shape))


class _NormWeight(RandomTensor):
    """A norm's weight is all ones."""

    def _pool(self) -> NDArray[np.uint8]:
        return _make_pool(self.dtype, constant=1)


class _GlobalScale(RandomTensor):
    """It divides a module's weights, so it must not be near zero."""

    def _pool(self) -> NDArray[np.uint8]:
        return _make_pool(self.dtype, constant=64)


class _Exponents(RandomTensor):
    """Each byte stands for a scale of 2 ** (byte - 127), which is kept between 1/1024 and 1/128."""

    def rows(self, first: int, count: int, row_bytes: int) -> NDArray[np.uint8]:
        return np.asarray(super().rows(first, count, row_bytes) % 4 + 117, np.uint8)


class _GroupIndex(RandomTensor):
    """Every input's group is -1, which leaves the inputs in their order."""

    def rows(self, first: int, count: int, row_bytes: int) -> NDArray[np.uint8]:
        return np.full((count, row_bytes), 0xFF, np.uint8)


def random_weights(files: ModelFiles, declare: Callable[[], dict[str, Expected]]) -> Stored:
    """Returns random tensors like those of the model's checkpoint.

    If there is no checkpoint, they are those that `declare` gives, quantised as the config says.
    """
    folder = files.folder
    is_lone_config = files.config_name != CONFIG_FILE
    if not is_lone_config and all((folder / name).exists() for name in shard_names(folder)):
        return random_like(read_headers(folder))
    inferred = InferredQuantisation(files.config)
    tensors: Stored = {}
    for name, (shape, dtypes) in declare().items():
        if quantised := inferred.quantised_tensors(name, shape):
            tensors |= random_like(quantised)
        else:
            tensors[name] = random_tensor(name, shape, next(iter(dtypes)))
    return tensors


def random_like(stored: Stored) -> Stored:
    """Returns random tensors with the names, types and shapes of these, and reads no data."""
    return {
        name: each.at_random()
        if isinstance(each, SelfDescribing)
        else random_tensor(name, each.shape, each.dtype)
        for name, each in stored.items()
    }


def random_tensor(name: str, shape: tuple[int, ...], dtype: str) -> RandomTensor:
    kind = RandomTensor
    if name.endswith("g_idx"):
        kind = _GroupIndex
    elif name.endswith("norm.weight"):
        kind = _NormWeight
    elif name.endswith("global_scale"):
        kind = _GlobalScale
    elif dtype in EXPONENT_TYPES and name.endswith(("scale", "scales", "scale_inv")):
        kind = _Exponents
    offset = 4 * zlib.crc32(name.encode())  # A multiple of 4 never starts inside a float.
    size = math.prod(shape) * ITEM_BYTES.get(dtype, 1)
    return kind(_NO_FILE, offset, size, dtype, shape)


@functools.cache
def _make_pool(dtype: str, *, constant: float | None = None) -> NDArray[np.uint8]:
    """Returns the pool's bytes twice over, so that a slice may start anywhere in it."""
    random = np.random.default_rng(0)
    if dtype not in FLOAT_TYPES:
        data = random.integers(0, 256, POOL_BYTES, np.uint8)
        if dtype == "F8_E4M3":
            # Without the exponent's highest bit, values stay below 2. With its lowest, none is
            # subnormal. Real weights hardly ever are, and such values take longer to read.
            data = data & 0xBF | 0x08
        return np.tile(data, 2)
    count = POOL_BYTES // ITEM_BYTES[dtype]
    if constant is None:
        values = 0.02 * random.standard_normal(count, np.float32)
    else:
        values = np.full(count, constant, np.float32)
    # A bf16 value is the upper half of an fp32 one.
    stored = values.view("<u2")[1::2] if dtype == "BF16" else values.astype(FLOAT_TYPES[dtype])
    return np.tile(stored, 2).view(np.uint8)
