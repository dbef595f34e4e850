"""Random weights in the place of a checkpoint's, for timing a model that is not at hand."""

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

POOL_BYTES = 8 << 20  # of random values, which all tensors share
RANDOM, ONES, UNASSIGNED = map(Path, ("random", "ones", "-1"))  # the last for inputs' groups


class RandomTensor(StoredTensor):
    """Its `path` says what it holds, and its `offset` where in the pool it starts."""

    def rows(self, first: int, count: int, row_bytes: int) -> NDArray[np.uint8]:
        if self.path == UNASSIGNED:
            return np.full((count, row_bytes), 255, np.uint8)
        pool, size = _pool(self.dtype, ones=self.path == ONES), count * row_bytes
        start = (self.offset + first * row_bytes) % POOL_BYTES
        if start + size > len(pool):
            pool, start = np.resize(pool[start : start + POOL_BYTES], size), 0
        return pool[start : start + size].reshape(count, row_bytes)

    def equals(self, other: StoredTensor) -> bool:
        return True

    def array(self) -> NDArray[Any]:
        data = self.rows(0, 1, self.size)[0]
        if self.dtype in FLOAT_TYPES:
            return as_floats(data, FLOAT_TYPES[self.dtype]).reshape(self.shape)
        return np.array(data.view(f"<i{ITEM_BYTES[self.dtype]}").reshape(self.shape))


def random_weights(files: ModelFiles, declare: Callable[[], dict[str, Expected]]) -> Stored:
    """The tensors of the model's checkpoint or, if there is none, those that `declare` gives,
    packed as its config says."""
    folder, is_lone_config = files.folder, files.config_name != CONFIG_FILE
    if not is_lone_config and all((folder / name).exists() for name in shard_names(folder)):
        return random_like(read_headers(folder))
    assumed = InferredQuantisation(files.config)
    tensors: Stored = {}
    for name, (shape, dtypes) in declare().items():
        packed = {n: _tensor(n, t.shape, t.dtype) for n, t in assumed.packed(name, shape).items()}
        tensors |= packed or {name: _tensor(name, shape, next(iter(dtypes)))}
    return tensors


def random_like(stored: Stored) -> Stored:
    """Random tensors with the names, types and shapes of these, which need only be headers."""
    return {name: _tensor(name, tensor.shape, tensor.dtype) for name, tensor in stored.items()}


def _tensor(name: str, shape: tuple[int, ...], dtype: str) -> StoredTensor:
    kind = (
        UNASSIGNED if name.endswith("g_idx") else ONES if name.endswith("norm.weight") else RANDOM
    )
    size = math.prod(shape) * ITEM_BYTES.get(dtype, 1)
    return RandomTensor(kind, 4 * zlib.crc32(name.encode()), size, dtype, shape)


@functools.cache
def _pool(dtype: str, *, ones: bool) -> NDArray[np.uint8]:
    """Twice over, so that a slice may start anywhere."""
    random = np.random.default_rng(0)
    if dtype not in FLOAT_TYPES:
        mask = 0xBF if dtype == "F8_E4M3" else 0xFF  # those stay below 2
        return np.tile(random.integers(0, 256, POOL_BYTES, np.uint8) & mask, 2)
    count = POOL_BYTES // ITEM_BYTES[dtype]
    values = np.ones(count, "f4") if ones else 0.02 * random.standard_normal(count, np.float32)
    stored = values.view("<u2")[1::2] if dtype == "BF16" else values.astype(FLOAT_TYPES[dtype])
    return np.tile(stored, 2).view(np.uint8)
