"""Attention's options against its equation, with the pages before a window freed and poisoned."""

from typing import NamedTuple

import numpy as np
import pytest

from stoker.contract.settings import PAGE_TOKENS
from stoker.ops.interface import AttentionOptions, kv_bytes_per_token
from stoker.ops.native import NativeOps
from stoker.ops.torch import TorchOps
from support.kernels.comparison import agree, normal, put
from support.kernels.context_parallel import batch_on_rank
from support.kernels.sequences import PagedSequences

RUN = 10  # with look-ahead, the tokens of every other run of this many see each other


class Layer(NamedTuple):
    heads: int = 6
    kv_heads: int = 2
    head_dim: int = 12
    value_dim: int = 12
    window: int | None = None
    looks_ahead: bool = False
    has_sinks: bool = False
    soft_cap: float | None = None
    ranks: int = 1
    fp8: bool = False

    def __str__(self):
        changed = (name for name in self._fields if getattr(self, name) != getattr(Layer(), name))
        return "-".join(f"{name}={getattr(self, name)}" for name in changed)

    def inputs(self, traffic):
        """Returns queries, keys and values, each as [sequence, position, width]."""
        key_width, value_width = self.kv_heads * self.head_dim, self.kv_heads * self.value_dim
        widths = self.heads * self.head_dim, key_width, value_width
        return [traffic.inputs(width, seed) for seed, width in enumerate(widths)]

    def sinks(self):
        return 2 * normal(self.heads)


def look_ahead(positions):
    return np.where(positions // RUN % 2, (positions // RUN + 1) * RUN - 1, 0)


def by_the_equation(layer, lengths):
    """Returns [sequence, position, width], from each whole sequence's matrix of scores."""
    inputs = layer.inputs(PagedSequences(lengths))
    results = np.zeros((len(lengths), max(lengths), layer.heads * layer.value_dim))
    for sequence, length in enumerate(lengths):
        q, k, v = (each[sequence, :length].astype(np.float64) for each in inputs)
        k, v = (each.reshape(length, layer.kv_heads, -1) for each in (k, v))
        k, v = (each.repeat(layer.heads // layer.kv_heads, axis=1) for each in (k, v))
        scores = np.einsum("qhd,khd->hqk", q.reshape(k.shape), k) * layer.head_dim**-0.5
        if layer.soft_cap:
            scores = layer.soft_cap * np.tanh(scores / layer.soft_cap)
        rows, columns = np.indices((length, length))
        is_seen = columns <= (np.maximum(rows, look_ahead(rows)) if layer.looks_ahead else rows)
        is_seen &= rows - columns < (layer.window or length)
        weights = np.exp(scores) * is_seen
        totals = weights.sum(-1, keepdims=True)
        if layer.has_sinks:
            totals += np.exp(layer.sinks())[:, None, None]
        attended = np.einsum("hqk,khd->qhd", weights / totals, v)
        results[sequence, :length] = attended.reshape(length, -1)
    return results


def attend(ops, layer, lengths, chunk):
    """Plays every rank of context parallelism, and merges their results."""
    traffic, width = PagedSequences(lengths), layer.heads * layer.value_dim
    shape = layer.kv_heads, layer.head_dim
    page_bytes = PAGE_TOKENS * kv_bytes_per_token(*shape, ops.dtype, layer.fp8, layer.value_dim)
    memories = [traffic.pages(ops, page_bytes) for _ in range(layer.ranks)]
    inputs = layer.inputs(traffic)

    def free_pages_before_the_window(batch, owners, positions):
        """Every other freed entry is -1, and the rest still name their page."""
        for row, sequence in enumerate(np.unique(owners)):
            first_seen = max(0, positions[owners == sequence][0] + 1 - layer.window)
            num_freed = first_seen // (PAGE_TOKENS * layer.ranks)
            batch.page_table[row, :num_freed:2] = -1
            for memory in memories:
                memory[traffic.table[sequence, :num_freed].tolist()] = 0xFF

    def step(out, batch, index):
        if layer.window:
            free_pages_before_the_window(batch, *index)
        q, k, v = (put(ops, each[index]) for each in inputs)
        parts = put(ops, np.zeros((len(out), layer.ranks * width)))
        log_sums = put(ops, np.zeros((len(out), layer.ranks * layer.heads)))
        for rank, memory in enumerate(memories):
            cache = ops.kv_cache(memory, *shape, layer.fp8, layer.value_dim)
            local, _ = batch_on_rank(ops, traffic, index, batch, rank, layer.ranks)
            ops.write_cache(cache, k, v, local.slot_mapping)
            options = AttentionOptions(
                window=layer.window,
                look_ahead=put(ops, look_ahead(index[1]), "int32") if layer.looks_ahead else None,
                sinks=put(ops, layer.sinks()) if layer.has_sinks and rank == 0 else None,
                soft_cap=layer.soft_cap,
                rank=rank,
                num_ranks=layer.ranks,
            )
            part = parts[:, rank * width :][:, :width]
            sums = log_sums[:, rank * layer.heads :][:, : layer.heads]
            ops.attention(part, q, cache, batch, layer.head_dim**-0.5, sums, options)
        ops.merge_attention(out, parts, log_sums, layer.heads)

    return traffic.run(ops, chunk, width, step)


EVERY_OPTION = Layer(value_dim=20, window=37, looks_ahead=True, has_sinks=True, soft_cap=1.5)
LAYERS = [
    Layer(window=1),
    Layer(window=16),
    Layer(heads=2, window=21),
    Layer(window=300),
    Layer(looks_ahead=True),
    Layer(has_sinks=True),
    Layer(soft_cap=1.5),
    Layer(head_dim=40, value_dim=9),
    Layer(window=5, ranks=3),
    Layer(window=270, has_sinks=True, ranks=2),
    EVERY_OPTION,
    EVERY_OPTION._replace(ranks=2),
]
REAL_LAYERS = {
    "gpt-oss": Layer(16, 2, 64, 64, window=128, has_sinks=True),
    "mimo": Layer(16, 2, 192, 128, window=128, has_sinks=True),
    "mimo-fp8": Layer(8, 1, 192, 128, window=128, has_sinks=True, fp8=True),
    "gemma4-sliding": Layer(2, 1, 256, 256, window=128, looks_ahead=True),
    "gemma4-full": Layer(8, 1, 512, 512),
}


@pytest.mark.parametrize("layer", LAYERS, ids=str)
def test_options_follow_the_equation(plain_ops, layer):
    """The last sequence ends with a decode, and no chunk cuts a run that looks ahead."""
    lengths = [1, 27, 561]
    got = attend(plain_ops, layer, lengths, chunk=140)
    np.testing.assert_allclose(got, by_the_equation(layer, lengths), atol=1e-5)


@pytest.mark.parametrize("layer", LAYERS, ids=str)
def test_the_reference_follows_the_equation(layer):
    got = attend(TorchOps("float32", 1), layer, [1, 27, 331], chunk=110)
    np.testing.assert_allclose(got, by_the_equation(layer, [1, 27, 331]), atol=1e-5)


def test_every_option_on_a_short_sequence(plain_ops):
    layer = EVERY_OPTION._replace(heads=2, kv_heads=1, window=7, ranks=2)
    got = attend(plain_ops, layer, [41], chunk=40)
    np.testing.assert_allclose(got, by_the_equation(layer, [41]), atol=1e-5)


def test_a_window_that_is_split_among_programs_counts_its_sink_once(plain_ops):
    layer = Layer(heads=1, kv_heads=1, window=140, has_sinks=True)
    got = attend(plain_ops, layer, [171], chunk=170)
    np.testing.assert_allclose(got, by_the_equation(layer, [171]), atol=1e-5)


@pytest.mark.parametrize("name", REAL_LAYERS)
def test_real_layers(ops, name):
    agree(ops, lambda ops: attend(ops, REAL_LAYERS[name], [3, 161], chunk=80))


def test_a_row_never_looks_ahead_of_its_chunk(plain_ops):
    """The pages after a chunk hold NaN."""
    layer = Layer(looks_ahead=True)
    agree(plain_ops, lambda ops: attend(ops, layer, [40], chunk=16))
    assert np.isfinite(attend(plain_ops, layer, [40], chunk=16)).all()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    "layer",
    [Layer(heads=2, window=21), Layer(window=300, has_sinks=True, soft_cap=1.5, ranks=2)],
    ids=str,
)
def test_a_windows_bits_depend_on_no_chunk_and_no_thread(layer, dtype):
    """A short chunk's segments are shared among threads, and a long one's are not."""
    want = attend(NativeOps(dtype, 1), layer, [600], chunk=600)
    for threads, chunk in (3, 1), (2, 7), (3, 131):
        assert np.array_equal(attend(NativeOps(dtype, threads), layer, [600], chunk), want)
