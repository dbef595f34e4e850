"""MLA's kernels with RoPE against the torch reference, on ragged sizes and on real ones."""

import numpy as np
import pytest

from stoker.contract.settings import PAGE_TOKENS
from stoker.ops.interface import Batch, row_bytes
from stoker.ops.native import NativeOps
from support.kernels.cases import attend_to_latents
from support.kernels.comparison import Guarded, agree, normal, put
from support.marks import full


@pytest.mark.parametrize("head_dim, rotated", [(2, 2), (10, 6), (64, 64), (128, 38)])
def test_interleaved_rope(plain_ops, head_dim, rotated):
    def case(ops):
        x = Guarded(ops, normal(5, 3 * head_dim))
        ops.rope(x.out, put(ops, normal(5, rotated)), head_dim, interleaved=True)
        return x.result()

    agree(plain_ops, case)


@pytest.mark.parametrize(
    "shape, budget, fp8",
    [
        ((3, 20, 6), 0, False),
        ((3, 20, 6), 131, False),
        full((1, 8, 2), 0, False),
        full((17, 136, 24), 0, True),
        full((17, 136, 24), 9, True),
    ],
    ids=str,
)
def test_prompts_and_decodes(ops, shape, budget, fp8):
    """In the second step, one sequence decodes beside another's prefill."""
    lengths = [1, 19, 132, 150] if "native" in ops.description else [1, 36, 41]
    chunk = lengths[-2] - 1
    agree(ops, lambda ops: attend_to_latents(ops, shape, lengths, chunk, budget=budget, fp8=fp8))


def decode(ops, shape, positions, starts=None):
    """Returns the outputs and log-sums of one row for each position, all in the same pages.

    Each row is a sequence of its own, unless `starts` groups them.
    """
    heads, rank, rotary_dim = shape
    rows, pages = len(positions), max(positions) // PAGE_TOKENS + 1
    slots = put(ops, range(pages * PAGE_TOKENS), "int32")
    caches = []
    for width in (rank, rotary_dim):
        memory = ops.buffer((pages, PAGE_TOKENS * row_bytes(width, ops.dtype)), "uint8")
        caches.append(ops.row_cache(memory, width))
        ops.write_rows(caches[-1], put(ops, normal(len(slots), width)), slots)
    starts = starts or range(rows + 1)
    arrays = positions, [-1] * rows, starts, [range(pages)[::-1]] * rows, range(rows)
    batch = Batch(*(put(ops, each, "int32") for each in arrays))
    queries, rotary_queries = (put(ops, normal(rows, heads * n)) for n in (rank, rotary_dim))
    out = Guarded(ops, np.ones((rows, heads * rank + heads)))
    ops.latent_attention(
        out.out[:, heads:],
        queries,
        caches[0],
        rotary_queries,
        caches[1],
        batch,
        scale=2 * rank**-0.5,
        log_sums=out.out[:, :heads],
    )
    return out.result()


@pytest.mark.parametrize("heads", [20, full(128)])
def test_decodes_at_real_widths(ops, heads):
    agree(ops, lambda ops: decode(ops, (heads, 512, 64), [150]))


def test_a_draft_of_a_few_rows_shares_out_its_context(plain_ops):
    """Its rows end on both sides of the edge of a segment, and of a GPU's split."""
    agree(plain_ops, lambda ops: decode(ops, (3, 20, 6), [254, 255, 256, 257], starts=[0, 4]))


def test_a_row_that_sees_no_token_gets_zeros(plain_ops):
    """Under context parallelism, a rank may hold none of a short sequence."""
    empty, other = decode(plain_ops, (3, 20, 6), [-1, 140])
    assert empty.tolist() == [-np.inf] * 3 + [0] * 60 and np.isfinite(other).all()


def test_a_nan_does_not_reach_an_earlier_page(plain_ops):
    got = attend_to_latents(plain_ops, (3, 20, 6), [40], chunk=40, nan_at=[16])[0]
    assert np.isfinite(got[:16]).all() and np.isnan(got[16:, :60]).all()


@pytest.mark.parametrize("budget", [0, 140])
def test_the_same_bits_however_it_is_chunked_or_shared(native_ops, kernels, budget):
    def run(threads, chunk):
        ops = NativeOps(native_ops.dtype, threads, kernels)
        return attend_to_latents(ops, (7, 20, 6), [300, 33], chunk, budget=budget)

    want = run(threads=1, chunk=300)
    for threads, chunk in [(3, 1), (2, 7), (5, 129)]:
        assert np.array_equal(run(threads, chunk), want)


def test_a_long_decode_has_the_same_bits_in_several_waves(kernels):
    """One wave holds the partial results of 60 segments at these widths."""
    one, several = (
        decode(NativeOps("bfloat16", threads, kernels), (128, 512, 64), [8500, 2500, 3])
        for threads in (1, 3)
    )
    assert np.array_equal(one, several)


@pytest.mark.parametrize("positions", [[2050], [130, 143, 144, 700, 5], [299] * 7])
def test_decodes_have_the_same_bits_on_many_threads(kernels, positions):
    """They are cut by heads, have a short last segment, or are left over after whole rounds."""
    one, *others = (
        decode(NativeOps("bfloat16", threads, kernels), (20, 72, 6), positions)
        for threads in (1, 3, 64)
    )
    assert all(np.array_equal(one, other) for other in others)
