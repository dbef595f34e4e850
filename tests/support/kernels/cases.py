"""Runs the ops that keep a cache or a state over whole sequences, `chunk` tokens at a time.

Each function returns the op's outputs as [sequence, position, width]. `kind` is the class that
lays the sequences out in memory.
"""

import mmap

import numpy as np

from stoker.contract.settings import PAGE_TOKENS
from stoker.ops.interface import (
    Decay,
    ScanConstants,
    Selection,
    delta_state_floats,
    kv_bytes_per_token,
    row_bytes,
    scan_state_floats,
)
from stoker.ops.packing import MAP_NORESERVE
from support.kernels.comparison import Guarded, matrix, normal, put
from support.kernels.sequences import PagedSequences

LENGTHS = [1, 6, 75]


def convolve(
    ops,
    width,
    length,
    chunk,
    *,
    has_bias=False,
    with_silu=True,
    lengths=LENGTHS,
    kind=PagedSequences,
):
    traffic = kind(lengths)
    x, taps = traffic.inputs(width), put(ops, normal(length, width))
    history = traffic.states(ops, length * width)
    bias = put(ops, normal(width)) if has_bias else None

    def step(out, batch, index):
        ops.write(out, x[index])
        ops.convolve(out, taps, history, batch, bias=bias, with_silu=with_silu)

    return traffic.run(ops, chunk, width, step)


def recur(
    ops,
    key_heads,
    heads,
    key_dim,
    value_dim,
    per_channel,
    floor,
    chunk,
    *,
    lengths=LENGTHS,
    kind=PagedSequences,
):
    traffic = kind(lengths)
    decays = heads * (key_dim if per_channel else 1)
    widths = 2 * key_heads * key_dim + heads * value_dim, decays, heads
    inputs = [traffic.inputs(width, seed) for seed, width in enumerate(widths)]
    rates = np.geomspace(0.01, 30, heads)  # from nearly no forgetting to all of it
    decay = Decay(put(ops, rates), put(ops, normal(decays)), floor)
    states = traffic.states(ops, delta_state_floats(heads, key_dim, value_dim))

    def step(out, batch, index):
        ops.delta_rule(out, *(put(ops, x[index]) for x in inputs), decay, key_dim, states, batch)

    return traffic.run(ops, chunk, heads * value_dim, step)


def scan(
    ops,
    groups,
    heads,
    head_dim,
    state_size,
    chunk,
    *,
    limits=(0.0, np.inf),
    lengths=LENGTHS,
    kind=PagedSequences,
):
    traffic = kind(lengths)
    xbc = traffic.inputs(heads * head_dim + 2 * groups * state_size)
    steps = 3 * traffic.inputs(heads, 1)
    rates = np.geomspace(0.01, 30, heads)  # from nearly no forgetting to all of it
    biases, skips = normal(2, heads)
    constants = ScanConstants(put(ops, rates), put(ops, biases), put(ops, skips), *limits)
    states = traffic.states(ops, scan_state_floats(heads, head_dim, state_size))

    def step(out, batch, index):
        inputs = put(ops, xbc[index]), put(ops, steps[index])
        ops.selective_scan(out, *inputs, constants, state_size, states, batch)

    return traffic.run(ops, chunk, heads * head_dim, step)


def select(ops, heads, dim, pool, budget, lengths, chunk, *, kind=PagedSequences):
    """Small whole numbers make scores exact, and full of ties. Unused places hold zero."""
    traffic = kind(lengths)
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


def attend_sparsely(ops, heads, rank, chunk, *, fp8=False, kind=PagedSequences):
    traffic = kind([1, 19, 230])
    budget = 150
    pages = traffic.pages(ops, PAGE_TOKENS * row_bytes(rank, ops.dtype, fp8))
    cache = ops.row_cache(pages, rank, fp8=fp8)
    latents, queries = traffic.inputs(rank), traffic.inputs(heads * rank, 1)
    latents[..., 128:] *= 1e-3

    def step(out, batch, index):
        selection = random_selection(ops, index[1], budget)
        ops.write_rows(cache, put(ops, latents[index]), batch.slot_mapping)
        ops.sparse_attention(out, put(ops, queries[index]), cache, selection, batch, rank**-0.5)

    return traffic.run(ops, chunk, heads * rank, step)


def attend_to_latents(ops, shape, lengths, chunk, *, budget=0, fp8=False, nan_at=()):
    """Returns outputs and log-sums. With a `budget`, a row sees that many tokens, picked at random.

    `shape` is the number of heads, the width of a latent, and that of a rotary key.
    """
    heads, rank, rotary_dim = shape
    traffic, width = PagedSequences(lengths), heads * rank
    pages = traffic.pages(ops, PAGE_TOKENS * row_bytes(rank, ops.dtype, fp8))
    rotary_pages = traffic.pages(ops, PAGE_TOKENS * row_bytes(rotary_dim, ops.dtype))
    cache = ops.row_cache(pages, rank, fp8=fp8)
    rotary_cache = ops.row_cache(rotary_pages, rotary_dim)
    widths = rank, rotary_dim, width, heads * rotary_dim
    inputs = [traffic.inputs(each, seed) for seed, each in enumerate(widths)]
    inputs[0][:, list(nan_at)] = np.nan

    def step(out, batch, index):
        latents, rotary_keys, queries, rotary_queries = (put(ops, each[index]) for each in inputs)
        ops.write_rows(cache, latents, batch.slot_mapping)
        ops.write_rows(rotary_cache, rotary_keys, batch.slot_mapping)
        ops.latent_attention(
            out[:, :width],
            queries,
            cache,
            rotary_queries,
            rotary_cache,
            batch,
            scale=(rank + rotary_dim) ** -0.5,
            selection=random_selection(ops, index[1], budget) if budget else None,
            log_sums=out[:, width:],
        )

    return traffic.run(ops, chunk, width + heads, step)


def random_selection(ops, row_positions, budget):
    """Picks the same tokens for a position in any batch. Unused places hold a wild index."""
    positions = np.full((len(row_positions), budget), 10**9)
    for row, position in enumerate(row_positions):
        chosen = np.random.default_rng(position).permutation(position + 1)[:budget]
        positions[row, : len(chosen)] = np.sort(chosen)
    lasts = np.minimum(row_positions, budget - 1)
    return Selection(put(ops, positions, "int32"), put(ops, lasts[:, None], "int32"))


def sparse_mapping(rows, size):
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | MAP_NORESERVE
    return np.frombuffer(mmap.mmap(-1, rows * size, flags=flags), np.uint8).reshape(rows, size)


def attend(ops, heads, kv_heads, head_dim, lengths, chunk, nan_at=(), fp8=False):
    """Returns outputs and log-sums for every token."""
    traffic, width = PagedSequences(lengths), heads * head_dim
    page_bytes = PAGE_TOKENS * kv_bytes_per_token(kv_heads, head_dim, ops.dtype, fp8)
    cache = ops.kv_cache(traffic.pages(ops, page_bytes), kv_heads, head_dim, fp8)
    q, k, v = (traffic.inputs(n * head_dim, i) for i, n in enumerate((heads, kv_heads, kv_heads)))
    v[:, list(nan_at)] = np.nan

    def step(out, batch, index):
        ops.write_cache(cache, put(ops, k[index]), put(ops, v[index]), batch.slot_mapping)
        queries = put(ops, q[index])
        ops.attention(out[:, :width], queries, cache, batch, head_dim**-0.5, out[:, width:])

    return traffic.run(ops, chunk, width + heads, step)


def gated_linear(ops, *, glu, rows, outputs, inputs):
    """The sums have a spread of 2, so a limit of 1.5 changes many of them and not all."""
    weights = 2 * normal(1, 2 * outputs, inputs) / inputs**0.5
    out = Guarded(ops, np.zeros((rows, outputs)))
    x = np.round(16 * normal(rows, inputs)) / 16  # exact in bfloat16, so only the gate can differ
    ops.linear(out.out, put(ops, x), matrix(ops, weights, gated=True), glu=glu)
    return out.result()
