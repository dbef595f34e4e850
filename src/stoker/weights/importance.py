"""Tells the search of `--quantization int4` what it cannot see in a few rows of weights.

A handful of a layer's inputs are hundreds of times as strong as the rest, and their weights cause
much of the error. Training leaves such an input a column of weights that is far smaller or larger
than the others, so the columns show which they are without any calibration text.

Everything here is read from a whole stored matrix, so all ranks round as a single one does.
"""

from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from stoker.contract.settings import DTYPE_BYTES, Dtype
from stoker.manifest.records import Piece
from stoker.ops.rows import Floats, as_floats
from stoker.weights.formats import StoredWeight, float_runs

Vector = NDArray[np.float32]

SAMPLED_OUTPUTS = 128  # About so many give a column's mean square to within an eighth.
FEWEST_OUTPUTS = 64  # With fewer, chance would pick the unusual columns.
MOST_IMPORTANCE = 256


def input_importance(pieces: Sequence[tuple[Piece, StoredWeight]]) -> Vector | None:
    """Returns a weight for the squared error of each input that these pieces of a matrix share.

    It is the cube of the factor by which the column's mean square differs from the median, in the
    module where it differs most. A value projection thus speaks for the queries and keys too.
    """
    num_pieces = Counter(piece.name for piece, _ in pieces)
    factors = []
    for piece, weight in {piece.name: (piece, weight) for piece, weight in pieces}.values():
        count = piece.shape[-1] if piece.transposed else len(_stored_rows(piece))
        # A fused module begins with queries or gates, and ends with values or an up projection.
        ends = range(count // 2), range(count - count // 8, count)
        for outputs in ends if num_pieces[piece.name] > 1 else [range(count)]:
            if len(outputs) >= FEWEST_OUTPUTS:
                factors.append(_unusualness(_sample(piece, weight, outputs)))
    if not factors:
        return None
    factor = np.minimum(np.max(factors, axis=0), np.float32(MOST_IMPORTANCE ** (1 / 3)))
    importance: Vector = factor * factor * factor
    piece = pieces[0][0]
    if piece.transposed:
        first = piece.first - _stored_rows(piece).start
        return importance[first : first + piece.rows]
    return importance[piece.columns.start : piece.columns.stop] if piece.columns else importance


def row_peaks(rows: Floats) -> Vector:
    """Returns each row's largest magnitude."""
    return _peaks(rows, axis=1)


def transposed_peaks(piece: Piece, weight: StoredWeight) -> Vector | None:
    """Returns `row_peaks` of a transposed piece's whole rows, or None if it has all of them."""
    stored_rows = _stored_rows(piece)
    if piece.rows == len(stored_rows):
        return None
    peaks = np.max([_peaks(run, axis=0) for run in _read(weight, stored_rows)], axis=0)
    return np.asarray(peaks[piece.columns] if piece.columns else peaks, np.float32)


def _stored_rows(piece: Piece) -> range:
    """Returns all the rows of the stored matrix, or of the stacked expert, that a piece is from."""
    count = piece.expert_stride or piece.shape[0]
    first = piece.first // count * count
    return range(first, first + count)


def _read(weight: StoredWeight, rows: range) -> Iterator[Floats]:
    return float_runs(weight, weight.read(rows.start, len(rows)))


def _sample(piece: Piece, weight: StoredWeight, outputs: range) -> NDArray[np.float32]:
    """Returns the weights of some evenly spaced outputs, as [outputs, inputs]."""
    step = len(outputs) // SAMPLED_OUTPUTS | 1  # It is odd, since two modules may alternate.
    stored_rows = _stored_rows(piece)
    if piece.transposed:
        columns = slice(outputs.start, outputs.stop, step)
        runs = _read(weight, stored_rows)
        return np.concatenate([_values(_bits(run)[:, columns], run.dtype) for run in runs]).T
    samples = []
    num_passed = 0
    for run in _read(weight, stored_rows[outputs.start : outputs.stop]):
        samples.append(_values(_bits(run)[-num_passed % step :: step], run.dtype))
        num_passed += run.rows
    return np.concatenate(samples)


def _unusualness(sample: NDArray[np.float32]) -> Vector:
    """Returns the factor, of at least 1, between each column's mean square and the median."""
    with np.errstate(all="ignore"):  # Columns may be zeros, or not finite.
        squares = np.einsum("oi,oi->i", sample, sample)
        ratio = squares / np.partition(squares, len(squares) // 2)[len(squares) // 2]
        return np.asarray(np.fmax(np.maximum(ratio, 1 / ratio), 1), np.float32)


def _peaks(rows: Floats, axis: int) -> Vector:
    """Without their signs, floats rank as their bits do, which are quicker to compare."""
    bits = _bits(rows)
    return _values((bits & (np.iinfo(bits.dtype).max >> 1)).max(axis), rows.dtype)


def _bits(rows: Floats) -> NDArray[np.unsignedinteger]:
    return rows.data.view(f"u{DTYPE_BYTES[rows.dtype]}")


def _values(bits: NDArray[np.unsignedinteger], dtype: Dtype) -> NDArray[np.float32]:
    return as_floats(np.ascontiguousarray(bits).view(np.uint8), dtype)
