"""The hybrid models' kernels against the torch twin, on ragged sizes."""

import mmap

import numpy as np
import pytest

from stoker.contract.settings import PAGE_TOKENS
from stoker.ops.interface import (
    Decay,
    Selection,
    StreamMixing,
    delta_state_floats,
    kv_bytes_per_token,
    row_bytes,
)
from stoker.ops.native import NativeOps
from twins import Guarded, Traffic, agree, normal, put, stored_bytes

LENGTHS = [1, 6, 75]


def convolve(ops, width, length, chunk):
    traffic = Traffic(LENGTHS)
    x, taps = traffic.inputs(width), put(ops, normal(length, width))
    history = traffic.states(ops, length * width)

    def step(out, batch, index):
        ops.write(out, x[index])
        ops.convolve(out, taps, history, batch)

    return traffic.run(ops, chunk, width, step)


@pytest.mark.parametrize("width, length", [(7, 1), (40, 2), (1100, 4)])
def test_convolve(plain_ops, width, length):
    agree(plain_ops, lambda ops: convolve(ops, width, length, chunk=5))


def recur(ops, key_heads, heads, key_dim, value_dim, per_channel, floor, chunk):
    traffic, decays = Traffic(LENGTHS), heads * (key_dim if per_channel else 1)
    widths = 2 * key_heads * key_dim + heads * value_dim, decays, heads
    inputs = [traffic.inputs(width, seed) for seed, width in enumerate(widths)]
    rates = np.geomspace(0.01, 30, heads)  # from nearly no forgetting to all of it
    decay = Decay(put(ops, rates), put(ops, normal(decays)), floor)
    states = traffic.states(ops, delta_state_floats(heads, key_dim, value_dim))

    def step(out, batch, index):
        ops.delta_rule(out, *(put(ops, x[index]) for x in inputs), decay, key_dim, states, batch)

    return traffic.run(ops, chunk, heads * value_dim, step)


@pytest.mark.parametrize("shape", [(1, 1, 8, 8), (2, 6, 12, 24), (3, 3, 21, 70), (1, 2, 128, 128)])
@pytest.mark.parametrize("per_channel, floor", [(False, 0.0), (True, -5.0), (True, 0.0)])
def test_delta_rule(plain_ops, shape, per_channel, floor):
    agree(plain_ops, lambda ops: recur(ops, *shape, per_channel, floor, chunk=40))


def select(ops, heads, dim, pool, budget, lengths, chunk):
    """Small whole numbers make scores exact, and full of ties. Unused places hold zero."""
    traffic = Traffic(lengths)
    pages = traffic.pages(ops, PAGE_TOKENS // pool * row_bytes(dim, ops.dtype))
    cache, tails = ops.row_cache(pages, dim, pool), traffic.states(ops, 2 * pool * dim)
    widths = dim, heads * dim, heads
    keys, queries, weights = (traffic.inputs(n, seed).round() for seed, n in enumerate(widths))
    gates, biases = put(ops, np.zeros((len(lengths) * chunk, dim))), put(ops, np.zeros((pool, dim)))

    def step(out, batch, index):
        rows = len(out)
        shapes = (rows, budget + pool - 1), (rows, 1)
        chosen = Selection(*(put(ops, np.zeros(shape), "int32") for shape in shapes))
        ops.pool_keys(cache, put(ops, keys[index]), gates[:rows], biases, tails, batch)
        ops.select_tokens(chosen, put(ops, queries[index]), put(ops, weights[index]), cache, batch)
        out[:, :-1], out[:, -1:] = chosen

    return traffic.run(ops, chunk, budget + pool, step)


@pytest.mark.parametrize("shape", [(1, 8, 4, 8), (5, 24, 1, 3), (32, 40, 2, 70), (13, 16, 16, 32)])
def test_select_tokens(ops, shape):
    agree(ops, lambda ops: select(ops, *shape, [1, 14, 200], chunk=37), products=False)


def test_select_tokens_in_several_scans_and_waves(plain_ops):
    agree(plain_ops, lambda ops: select(ops, 2, 4, 1, 5, [2200], chunk=2200))


def attend_sparsely(ops, heads, rank, chunk, *, fp8=False):
    traffic, budget = Traffic([1, 19, 230]), 150
    pages = traffic.pages(ops, PAGE_TOKENS * row_bytes(rank, ops.dtype, fp8))
    cache = ops.row_cache(pages, rank, fp8=fp8)
    latents, queries = traffic.inputs(rank), traffic.inputs(heads * rank, 1)
    latents[..., 128:] *= 1e-3

    def step(out, batch, index):
        positions, lasts = np.full((len(out), budget), 10**9), np.minimum(index[1], budget - 1)
        for row, position in enumerate(index[1]):
            chosen = np.random.default_rng(position).permutation(position + 1)[:budget]
            positions[row, : len(chosen)] = np.sort(chosen)
        selection = Selection(put(ops, positions, "int32"), put(ops, lasts[:, None], "int32"))
        ops.write_rows(cache, put(ops, latents[index]), batch.slot_mapping)
        ops.sparse_attention(out, put(ops, queries[index]), cache, selection, batch, rank**-0.5)

    return traffic.run(ops, chunk, heads * rank, step)


@pytest.mark.parametrize("heads, rank", [(1, 8), (7, 40), (17, 200)])
@pytest.mark.parametrize("fp8", [False, True])
def test_sparse_attention(ops, heads, rank, fp8):
    agree(ops, lambda ops: attend_sparsely(ops, heads, rank, 131, fp8=fp8))


@pytest.mark.parametrize("dim, pool", [(8, 4), (21, 2), (128, 16)])
def test_pool_keys(plain_ops, dim, pool):
    def case(ops):
        """Attending to one row alone reads it back."""
        traffic = Traffic([75])
        cache = ops.row_cache(traffic.pages(ops, 16 // pool * row_bytes(dim, "float32")), dim, pool)
        keys, gates, biases = traffic.inputs(dim), 4 * traffic.inputs(dim, 1), normal(pool, dim)
        tails = traffic.states(ops, 2 * pool * dim)
        for batch, index in traffic.steps(ops, 7):
            inputs = (put(ops, x) for x in (keys[index], gates[index], biases))
            ops.pool_keys(cache, *inputs, tails, batch)
        pools = np.arange(75 // pool)[:, None]
        batch, _ = next(traffic.steps(ops, len(pools)))
        selection = Selection(put(ops, pools, "int32"), put(ops, 0 * pools, "int32"))
        out = Guarded(ops, np.zeros((len(pools), dim)))
        ops.sparse_attention(out.out, out.out * 0, cache, selection, batch, 1.0)
        return out.result()

    agree(plain_ops, case)


@pytest.mark.parametrize("count, width, rounds", [(1, 8, 1), (3, 21, 2), (4, 100, 20)])
def test_streams(plain_ops, count, width, rounds):
    def case(ops):
        mix = Guarded(ops, 3 * normal(9, count * (count + 2)))
        streams = Guarded(ops, normal(9, count * width))
        read, mean = (Guarded(ops, np.zeros((9, width))) for _ in range(2))
        constants = put(ops, normal(count * (count + 2))), put(ops, [0.5, 1, 2]), 0.1, 0.01
        ops.weigh_streams(mix.out, streams.out, StreamMixing(*constants, rounds))
        ops.read_streams(read.out, streams.out, mix.out)
        ops.read_streams(mean.out, streams.out)
        ops.write_streams(streams.out, put(ops, normal(9, width)), mix.out)
        return np.hstack([each.result() for each in (mix, streams, read, mean)])

    agree(plain_ops, case)


def test_the_same_bits_however_a_sequence_is_chunked_or_shared(ops, kernels):
    def cases(ops, chunk):
        return (
            convolve(ops, 40, 4, chunk),
            recur(ops, 2, 4, 12, 24, True, -5.0, chunk),
            attend_sparsely(ops, 7, 40, chunk),
        )

    want = cases(NativeOps(ops.dtype, 1, kernels), 230)
    for chunk in (1, 33):
        assert all(map(np.array_equal, cases(ops, chunk), want))


def sparse_mapping(rows, size):
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | getattr(mmap, "MAP_NORESERVE", 0x4000)
    return np.frombuffer(mmap.mmap(-1, rows * size, flags=flags), np.uint8).reshape(rows, size)


class FarPages(Traffic):
    """Every page lies beyond 2**32 bytes, and beyond 2**32 elements."""

    def pages(self, ops, page_bytes):
        self.table += 2**34 // page_bytes
        return sparse_mapping(self.table.max() + 1, page_bytes)


def test_pages_beyond_4_gib(ops, monkeypatch):
    def attend(traffic):
        pages = traffic.pages(ops, PAGE_TOKENS * kv_bytes_per_token(2, 24, ops.dtype))
        cache, x = ops.kv_cache(pages, 2, 24), traffic.inputs(48)

        def step(out, batch, index):
            ops.write_cache(cache, x[index], x[index], batch.slot_mapping)
            ops.attention(out, x[index], cache, batch, 0.2)

        return traffic.run(ops, 50, 48, step)

    def cases(kind):
        monkeypatch.setitem(globals(), "Traffic", kind)
        selected = select(ops, 5, 1024, 4, 8, [90], chunk=37)
        return attend(kind([90])), attend_sparsely(ops, 3, 40, 131), selected

    assert all(map(np.array_equal, cases(Traffic), cases(FarPages)))


def test_states_beyond_4_gib(plain_ops, monkeypatch):
    def cases():
        return convolve(plain_ops, 40, 4, 9), recur(plain_ops, 2, 4, 12, 24, True, -5.0, 9)

    def far_states(self, ops, floats):
        return sparse_mapping(len(self.lengths), 2**34).view(np.float32)[:, :floats]

    want = cases()
    monkeypatch.setattr(Traffic, "states", far_states)
    assert all(map(np.array_equal, cases(), want))


def test_experts_and_rows_beyond_4_gib(plain_ops, kernels):
    dtype, pool, whole = kernels.Dtype.float32, plain_ops._pool, kernels.Role.whole
    weights = [normal(3, 48, 40), normal(3, 40, 24)]

    def run(spacing):
        memory, packed = iter(sparse_mapping(6, spacing)), []
        for gated, values in zip((True, False), weights, strict=True):
            outputs, inputs = values.shape[1] // (1 + gated), values.shape[2]
            packed.append(kernels.Weights(outputs, inputs, 3, gated))
            for expert, rows in enumerate(values):
                matrix = kernels.Matrix(dtype, outputs, inputs, gated)
                matrix.place(next(memory))
                for top in range(0, len(rows), outputs):
                    matrix.fill(pool, top, stored_bytes(rows[top:][:outputs], "float32"), dtype)
                packed[-1].add(expert, matrix, 0, whole)
        out, workspace = np.zeros((2, 40), np.float32), plain_ops.buffer((2, 128))
        routing = np.array([[2, 0], [1, 2]], np.int32), normal(2, 2)
        plain_ops.moe(out, normal(2, 40), *routing, *packed, workspace, 1.0)
        return out

    assert run(2**16).any() and np.array_equal(run(2**32), run(2**16))

    rows, line = 2**20 + 5, normal(1, 4096)
    table, matrix = (
        kernels.Weights(rows, 4096, 1, False),
        kernels.Matrix(dtype, rows, 4096, False),
    )
    matrix.place(sparse_mapping(1, matrix.bytes)[0])
    matrix.fill(pool, rows - 1, stored_bytes(line, "float32"), dtype)
    table.add(0, matrix, 0, whole)
    plain_ops.embed(out := np.zeros_like(line), np.array([rows - 1], np.int32), table, 1.0)
    assert np.array_equal(out, line)
