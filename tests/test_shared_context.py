"""The ops behind context parallelism, with every rank's part played in this process."""

import hypothesis.strategies as st
import numpy as np
import pytest
from hypothesis import given, settings

from stoker.contract.settings import PAGE_TOKENS
from stoker.ops.interface import Selection, kv_bytes_per_token, row_bytes
from stoker.ops.native import NativeOps
from stoker.ops.torch import TorchOps
from twins import Guarded, Traffic, agree, put


def held(ops, traffic, index, batch, rank, ranks):
    """The batch as one of `ranks` sees it, and the position behind each of its cache's tokens."""
    owners, positions = index
    own = np.flatnonzero(np.arange(max(traffic.lengths) + 64) // PAGE_TOKENS % ranks == rank)
    lasts = np.searchsorted(own, positions, "right") - 1
    slots = traffic.table[owners, lasts // PAGE_TOKENS] * PAGE_TOKENS + lasts % PAGE_TOKENS
    slots[own[lasts] != positions] = -1
    return batch._replace(
        positions=put(ops, lasts, "int32"), slot_mapping=put(ops, slots, "int32")
    ), own


def selections(ops, ranks, pool, budget, lengths, chunk):
    """Every token's selection over all ranks. Small whole numbers make scores tie often."""
    traffic, heads, dim, found = Traffic(lengths), 3, 8, {}
    page_bytes = PAGE_TOKENS // pool * row_bytes(dim, "float32")
    caches = [ops.row_cache(traffic.pages(ops, page_bytes), dim, pool) for _ in range(ranks)]
    tails = [traffic.states(ops, 2 * pool * dim) for _ in range(ranks)]
    widths = dim, heads * dim, heads
    inputs = [traffic.inputs(width, seed).round() for seed, width in enumerate(widths)]
    for batch, index in traffic.steps(ops, chunk):
        rows, chosen = len(index[0]), []
        keys, queries, weights = (put(ops, each[index]) for each in inputs)
        gates, biases = put(ops, np.zeros((rows, dim))), put(ops, np.zeros((pool, dim)))
        candidates = Guarded(ops, np.zeros((rows, ranks * 2 * budget)))
        for rank in range(ranks):
            local, own = held(ops, traffic, index, batch, rank, ranks)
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


@settings(max_examples=60)
@given(
    ranks=st.integers(2, 4),
    pool=st.sampled_from([1, 4, 16]),
    budget=st.integers(1, 9),
    lengths=st.lists(st.integers(1, 150), min_size=1, max_size=4),
    chunk=st.sampled_from([1, 7, 33, 150]),
)
def test_merged_candidates_give_one_ranks_selection(ranks, pool, budget, lengths, chunk):
    case = pool, budget, lengths, chunk
    ops = NativeOps("float32", 2)
    assert selections(ops, ranks, *case) == selections(ops, 1, *case)


@pytest.mark.parametrize("ranks, pool, budget", [(2, 4, 3), (3, 1, 20)])
def test_merging_candidates(plain_ops, ranks, pool, budget):
    case = ranks, pool, budget, [1, 17, 90], 37
    assert selections(plain_ops, *case) == selections(TorchOps("float32", 1), *case)


def attend(ops, ranks, *, sparse, one_by_one=False):
    traffic, heads, dim = Traffic([1, 19, 700]), 3, 20
    width, size = (
        heads * dim,
        row_bytes(dim, ops.dtype) if sparse else kv_bytes_per_token(1, dim, ops.dtype),
    )
    pages = [traffic.pages(ops, PAGE_TOKENS * size) for _ in range(ranks)]
    caches = [ops.row_cache(each, dim) if sparse else ops.kv_cache(each, 1, dim) for each in pages]
    inputs = [traffic.inputs(n, seed) for seed, n in enumerate((width, dim, dim))]

    def step(out, batch, index):
        q, k, v = (put(ops, each[index]) for each in inputs)
        parts, sums = (put(ops, np.zeros((len(out), ranks * n))) for n in (width, heads))
        for rank, cache in enumerate(caches):
            local, _ = held(ops, traffic, index, batch, rank, ranks)
            part, log_sums = parts[:, rank * width :][:, :width], sums[:, rank * heads :][:, :heads]
            if sparse:
                every = put(ops, np.tile(np.arange(700), (len(out), 1)), "int32")
                selection = Selection(every, local.positions.reshape(-1, 1))
                ops.write_rows(cache, k, local.slot_mapping)
                ops.sparse_attention(part, q, cache, selection, local, 0.3, log_sums)
            else:
                ops.write_cache(cache, k, v, local.slot_mapping)
                ops.attention(part, q, cache, local, 0.3, log_sums)
        if not one_by_one:
            return ops.merge_attention(out, parts, sums, heads)
        for rank in range(ranks):
            part = parts[:, rank * width :][:, :width]
            ops.merge_attention(part, part, sums, heads, rank)
            out += part
        return None

    return traffic.run(ops, 233, width, step)


@pytest.mark.parametrize("sparse", [False, True])
def test_merged_attention_is_one_ranks(plain_ops, sparse):
    agree(plain_ops, lambda ops: attend(ops, 3, sparse=sparse))
    want = attend(plain_ops, 1, sparse=sparse)
    for ranks, one_by_one in (2, False), (3, True):
        got = attend(plain_ops, ranks, sparse=sparse, one_by_one=one_by_one)
        np.testing.assert_allclose(got, want, atol=1e-5)
