"""The ops of indexed attention and of the gated residual, against the torch reference."""

import numpy as np
import pytest

from stoker.contract.settings import PAGE_TOKENS
from stoker.ops.interface import Selection, kv_bytes_per_token, row_bytes
from stoker.ops.native import NativeOps
from support.kernels.comparison import Guarded, agree, normal, put
from support.kernels.sequences import PagedSequences
from support.marks import full

STREAMS = [(3, 21), (2, 530), full(4, 2560)]


@pytest.mark.parametrize("count, width", STREAMS)
def test_gated_streams(plain_ops, count, width):
    def case(ops):
        streams, normed = (Guarded(ops, normal(3, count * width)) for _ in range(2))
        x, zeros = (Guarded(ops, np.ones((3, width))) for _ in range(2))
        ops.norm_streams(normed.out, streams.out, put(ops, normal(count * width)), count, 0.1)
        ops.gate_streams(
            x.out, normed.out, put(ops, 3 * normal(3, count * width, seed=1)), zeros.out
        )
        ops.add_to_streams(streams.out, x.out, put(ops, normal(3, count)))
        ops.gate_streams(streams.out[:, :width], normed.out, normed.out)
        return np.hstack([each.result() for each in (streams, normed, x, zeros)])

    agree(plain_ops, case)


@pytest.mark.parametrize("count, width", STREAMS)
def test_match_streams(plain_ops, count, width):
    """The first row's scores are zero, and the second's are below the smallest that counts."""

    def case(ops):
        queries = Guarded(ops, normal(4, count * width) * [[0], [1e-9], [1], [5]])
        keys, values = put(ops, normal(4, count * width, seed=1)), put(ops, normal(4, width))
        ops.match_streams(queries.out, keys, values)
        return queries.result()

    agree(plain_ops, case)


def averaged_keys(ops, width, rotary_dim, pool, chunk):
    """Returns every complete pool's key. The second page of each sequence is another rank's."""
    traffic = PagedSequences([1, 6, 39])
    pages = put(ops, np.zeros((9, PAGE_TOKENS // pool * row_bytes(width, "float32"))), "uint8")
    cache, tails = ops.row_cache(pages, width, pool), traffic.states(ops, width + rotary_dim)
    keys, angles = traffic.inputs(width), traffic.inputs(rotary_dim, seed=1)
    weight = put(ops, normal(width))
    for batch, index in traffic.steps(ops, chunk):
        slots = np.where(index[1] // PAGE_TOKENS == 1, -1, batch.slot_mapping.tolist())
        batch = batch._replace(slot_mapping=put(ops, slots, "int32"))
        own_keys, own_angles = put(ops, keys[index]), put(ops, angles[index])
        ops.average_keys(cache, own_keys, own_angles, weight, 0.1, tails, batch)
    cached = np.array(pages.tolist(), np.uint8).view(np.float32)
    assert cached.any()
    return cached


@pytest.mark.parametrize(
    "shape, chunk",
    [((14, 6, 4), 7), full((14, 14, 8), 3), full((3, 2, 1), 20), full((128, 64, 4), 39)],
    ids=str,
)
def test_average_keys(plain_ops, shape, chunk):
    agree(plain_ops, lambda ops: averaged_keys(ops, *shape, chunk))


def test_select_tokens_without_weights(plain_ops):
    def select(weights):
        ops, traffic = plain_ops, PagedSequences([19])
        cache = ops.row_cache(traffic.pages(ops, PAGE_TOKENS * row_bytes(6, "float32")), 6)
        ((batch, _),) = traffic.steps(ops, 19)
        ops.write_rows(cache, put(ops, normal(19, 6).round()), batch.slot_mapping)
        chosen = Selection(*(put(ops, np.zeros((19, width)), "int32") for width in (5, 1)))
        ops.select_tokens(chosen, put(ops, normal(19, 18).round()), weights, cache, batch)
        return [each.tolist() for each in chosen]

    assert select(None) == select(put(plain_ops, np.ones((19, 3))))


def selection_of_pools(ops, row_positions, pool, budget):
    """Picks the same pools for a position in any batch, and none at all for position 3."""
    positions = np.full((len(row_positions), budget + pool - 1), 10**9)
    lasts = np.zeros((len(row_positions), 1))
    for row, position in enumerate(row_positions):
        num_pools = (position + 1) // pool
        pools = np.sort(np.random.default_rng(position).permutation(num_pools)[: budget // pool])
        tokens = [*(pools[:, None] * pool + np.arange(pool)).flat]
        tokens = [] if position == 3 else [*tokens, *range(num_pools * pool, position + 1)]
        positions[row, : len(tokens)] = tokens
        lasts[row] = len(tokens) - 1
    return Selection(put(ops, positions, "int32"), put(ops, lasts, "int32"))


def attend(ops, shape, pool, budget, lengths, chunk, *, fp8=False, first=0):
    """Returns outputs and log-sums. Only the steps from position `first` on attend."""
    heads, kv_heads, head_dim = shape
    traffic, width = PagedSequences(lengths), heads * head_dim
    page_bytes = PAGE_TOKENS * kv_bytes_per_token(kv_heads, head_dim, ops.dtype, fp8)
    cache = ops.kv_cache(traffic.pages(ops, page_bytes), kv_heads, head_dim, fp8)
    q, k, v = (traffic.inputs(n * head_dim, i) for i, n in enumerate((heads, kv_heads, kv_heads)))

    def step(out, batch, index):
        ops.write_cache(cache, put(ops, k[index]), put(ops, v[index]), batch.slot_mapping)
        if index[1].min() >= first:
            selection = selection_of_pools(ops, index[1], pool, budget)
            queries, scale = put(ops, q[index]), head_dim**-0.5
            log_sums = out[:, width:]
            ops.indexed_attention(out[:, :width], queries, cache, selection, batch, scale, log_sums)

    return np.nan_to_num(traffic.run(ops, chunk, width + heads, step), nan=np.nan, neginf=-1)


@pytest.mark.parametrize(
    "shape, pool, budget, fp8",
    [((6, 2, 20), 4, 72, False), full((17, 1, 6), 1, 9, False), full((3, 3, 24), 2, 6, True)],
    ids=str,
)
def test_prompts_and_decodes(ops, shape, pool, budget, fp8):
    """In the second step, one sequence decodes beside another's prefill."""
    lengths = [1, 19, 132, 150] if "native" in ops.description else [1, 9, 12]
    agree(ops, lambda ops: attend(ops, shape, pool, budget, lengths, lengths[-2] - 1, fp8=fp8))


def test_decodes_at_real_widths(ops):
    agree(ops, lambda ops: attend(ops, (24, 2, 256), 4, 72, [110], chunk=108, first=1))


def test_the_same_bits_however_it_is_chunked_or_shared(native_ops, kernels):
    def run(threads, chunk):
        ops = NativeOps(native_ops.dtype, threads, kernels)
        keys = averaged_keys(NativeOps("float32", threads, kernels), 14, 6, 4, chunk)
        return attend(ops, (6, 2, 20), 4, 140, [200, 33], chunk).tobytes(), keys.tobytes()

    want = run(threads=1, chunk=200)
    for threads, chunk in [(3, 1), (2, 7)]:
        assert run(threads, chunk) == want
