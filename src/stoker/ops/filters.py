"""Applies a draw's temperature and filters to a row of logits, for the CPU backend."""

import numpy as np
from numpy.typing import NDArray

from stoker.ops.backend import Draw


def process_row(
    out: NDArray[np.float32], logits: NDArray[np.float32], draw: Draw, token: int
) -> None:
    """Does `Backend.process_logits` for one row. Only the candidates of top-p are sorted."""
    top = logits.max()
    if draw.temperature == 0 or not np.isfinite(top):
        out[:] = logits
        return
    temperature = np.float32(draw.temperature)
    if not draw.has_filter:
        np.divide(logits, temperature, out=out)
        return

    ids = np.arange(len(logits))
    if draw.top_k:
        ids = _best(logits, draw.top_k)
    weights = np.exp((logits[ids].astype(np.float64) - top) / draw.temperature)
    is_likely = weights >= draw.min_p
    ids, weights = ids[is_likely], weights[is_likely]
    if draw.top_p < 1:
        mass = weights.sum()
        # Tokens below this weight cannot together fill the tail that top-p cuts off.
        is_candidate = weights >= (1 - draw.top_p) * mass / len(weights)
        is_candidate[weights.argmax()] = True
        descending = np.sort(weights[is_candidate])[::-1]
        num_kept = min(len(descending), 1 + np.searchsorted(descending.cumsum(), draw.top_p * mass))
        ids = ids[_best(logits[ids], int(num_kept))]
    ids = np.append(ids, token)
    kept = logits[ids] / temperature
    out[:] = -np.inf
    out[ids] = kept


def _best(values: NDArray[np.float32], count: int) -> NDArray[np.intp]:
    """Returns the indices of the largest values, in ascending order. A tie goes to the lower."""
    count = min(count, len(values))
    cutoff = np.partition(values, -count)[-count]
    is_kept = values > cutoff
    is_kept[np.flatnonzero(values == cutoff)[: count - np.count_nonzero(is_kept)]] = True
    return np.flatnonzero(is_kept)
