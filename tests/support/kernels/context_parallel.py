"""Plays every context-parallel rank's part of an op in one process."""

import numpy as np

from stoker.contract.settings import PAGE_TOKENS
from stoker.ops.interface import Selection, row_bytes
from support.kernels.comparison import Guarded, put
from support.kernels.sequences import PagedSequences


def batch_on_rank(ops, sequences, index, batch, rank, ranks):
    """The batch as one of `ranks` sees it, and the position behind each of its cache's tokens."""
    owners, positions = index
    own = np.flatnonzero(np.arange(max(sequences.lengths) + 64) // PAGE_TOKENS % ranks == rank)
    lasts = np.searchsorted(own, positions, "right") - 1
    slots = sequences.table[owners, lasts // PAGE_TOKENS] * PAGE_TOKENS + lasts % PAGE_TOKENS
    slots[own[lasts] != positions] = -1
    return batch._replace(
        positions=put(ops, lasts, "int32"), slot_mapping=put(ops, slots, "int32")
    ), own


def selections(ops, ranks, pool, budget, lengths, chunk):
    """Every token's selection over all ranks. Small whole numbers make scores tie often."""
    sequences, heads, dim, found = PagedSequences(lengths), 3, 8, {}
    page_bytes = PAGE_TOKENS // pool * row_bytes(dim, "float32")
    caches = [ops.row_cache(sequences.pages(ops, page_bytes), dim, pool) for _ in range(ranks)]
    tails = [sequences.states(ops, 2 * pool * dim) for _ in range(ranks)]
    widths = dim, heads * dim, heads
    inputs = [sequences.inputs(width, seed).round() for seed, width in enumerate(widths)]
    for batch, index in sequences.steps(ops, chunk):
        rows, chosen = len(index[0]), []
        keys, queries, weights = (put(ops, each[index]) for each in inputs)
        gates, biases = put(ops, np.zeros((rows, dim))), put(ops, np.zeros((pool, dim)))
        candidates = Guarded(ops, np.zeros((rows, ranks * 2 * budget)))
        for rank in range(ranks):
            local, own = batch_on_rank(ops, sequences, index, batch, rank, ranks)
            shapes = (rows, (budget + 1) * pool - 1), (rows, 1)
            selection = Selection(*(put(ops, np.zeros(shape), "int32") for shape in shapes))
            ops.pool_keys(caches[rank], keys, gates, biases, tails[rank], local)
            noted = candidates.out[:, rank * 2 * budget :][:, : 2 * budget] if ranks > 1 else None
            ops.select_tokens(selection, queries, weights, caches[rank], local, noted)
            chosen.append((selection, own))
        candidates.result()
        for rank, (selection, own) in enumerate(chosen):
            if ranks > 1:
                ops.narrow_selection(selection, candidates.out, pool, rank)
            for token, places, (last,) in zip(
                zip(*index, strict=True), *(each.tolist() for each in selection), strict=True
            ):
                found.setdefault(token, []).extend(own[places[: last + 1]])
    return {token: sorted(positions) for token, positions in found.items()}
