"""An n-gram table: the tensors that hold it, and the lookup of a step's rows on the host."""

from collections.abc import Callable, Sequence
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from stoker.contract.errors import StartupError
from stoker.manifest.records import NgramTableSpec
from stoker.ops.rows import as_floats, fp8_values
from stoker.weights.checkpoint import FLOAT_TYPES, StoredTensor
from stoker.weights.dummy import RandomTensor
from stoker.weights.formats import Expected, Stored
from stoker.weights.mapped import Indices, MappedRows
from stoker.weights.source import RowLookup, SelfDescribing

FP8 = "F8_E4M3"
SCALE = "ngram_embedding.weight_scale"  # of every value of an FP8 table


def expected_tensors(spec: NgramTableSpec, stored: Stored) -> dict[str, Expected]:
    """All shards must have the type of the first. The hash's constants need not be stored."""
    first = stored.get(spec.shards[0][0])
    dtypes = (first.dtype,) if first and first.dtype in (FP8, *FLOAT_TYPES) else (*FLOAT_TYPES, FP8)
    if isinstance(first, SelfDescribing):
        dtypes = (first.dtype,)
    expected = {name: Expected((rows, spec.width), dtypes) for name, rows in spec.shards}
    if dtypes == (FP8,) and not isinstance(first, SelfDescribing):
        scale = stored.get(f"{spec.name}.{SCALE}")
        expected[f"{spec.name}.{SCALE}"] = Expected(() if scale and not scale.shape else (1,))
    for name, values in _hash_constants(spec).items():
        if name in stored:
            expected[name] = Expected((len(values),), ("I64",))
    return expected


def _hash_constants(spec: NgramTableSpec) -> dict[str, Sequence[int]]:
    """Returns what the config implies, under the names of the tensors that may overrule it."""
    return {
        f"{spec.name}.layer_multipliers": spec.multipliers,
        f"{spec.name}.ngram_heads_vocab_sizes": spec.head_rows,
        f"{spec.name}.ngram_heads_offsets": list(accumulate(spec.head_rows[:-1], initial=0)),
    }


class NgramTable:
    """Making one maps the files, and reads no row."""

    def __init__(self, spec: NgramTableSpec, stored: Stored) -> None:
        self._spec = spec
        self._look_up = _lookup(spec, stored)
        is_dummy = isinstance(stored[spec.shards[0][0]], RandomTensor)
        self._multipliers, self._head_rows, self._first_rows = (
            stored[name].array() if name in stored and not is_dummy else np.array(values, np.int64)
            for name, values in _hash_constants(spec).items()
        )
        num_rows = sum(rows for _, rows in spec.shards)
        heads = zip(self._first_rows.tolist(), self._head_rows.tolist(), strict=True)
        if not all(0 <= first < first + count <= num_rows for first, count in heads):
            raise StartupError(
                f"ngram_heads_offsets and ngram_heads_vocab_sizes of {spec.name} do not fit the "
                f"table's {num_rows} rows"
            )

    def embed(self, histories: Sequence[Sequence[int]]) -> NDArray[np.float32]:
        """Returns [tokens, heads * width] for a step, given its `RunStep.histories`."""
        rows = self._hash(histories)
        return self._look_up(rows.reshape(-1)).reshape(len(rows), -1)

    def _hash(self, histories: Sequence[Sequence[int]]) -> Indices:
        """Returns the table's row for each token and head. The heads of bigrams come first."""
        reach = self._spec.reach
        boundary = self._spec.boundary_token
        tokens = np.array([token for history in histories for token in history], np.int64)
        is_in_step = [place >= reach for history in histories for place in range(len(history))]
        places = np.flatnonzero(is_in_step)
        hashes = np.empty((len(places), reach), np.int64)
        combined = tokens[places] * self._multipliers[0]
        has_ended = np.zeros(len(places), bool)
        for distance in range(1, reach + 1):
            earlier = tokens[places - distance]
            has_ended |= (earlier == boundary) | (earlier < 0)
            combined ^= np.where(has_ended, boundary, earlier) * self._multipliers[distance]
            hashes[:, distance - 1] = combined
        by_head = hashes.repeat(len(self._head_rows) // reach, axis=1)
        rows: Indices = by_head % self._head_rows + self._first_rows
        return rows


def _lookup(spec: NgramTableSpec, stored: Stored) -> RowLookup:
    shards = [stored[name] for name, _ in spec.shards]
    first = shards[0]
    if isinstance(first, SelfDescribing):  # A GGUF has the whole table in one tensor.
        return first.lookup()
    read = _random_rows(first) if isinstance(first, RandomTensor) else MappedRows(shards).read
    if first.dtype != FP8:
        return lambda rows: as_floats(read(rows), FLOAT_TYPES[first.dtype])
    scale = stored[f"{spec.name}.{SCALE}"].array().reshape(1)
    values = fp8_values(np.arange(256, dtype=np.uint8)) * scale
    return lambda rows: values[read(rows)]


def _random_rows(shard: StoredTensor) -> Callable[[Indices], NDArray[np.uint8]]:
    """Under `--load-format dummy` there is no file, and a few rows stand for them all."""
    pool = shard.rows(0, min(shard.shape[0], 1024), shard.size // shard.shape[0])
    return lambda rows: pool[rows % len(pool)]
