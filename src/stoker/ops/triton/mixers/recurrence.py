"""The gated delta rule, of Gated DeltaNet and of KDA: stepped for a few tokens, else in chunks.

Token i fades the state by a_i and adds k_i u_i', where u_i = b_i (v_i - faded state' k_i). Let
S be the state before a chunk, P_i = a_0 ... a_i, and F_ij = a_(j+1) ... a_i k_j. Then

    U = T (V - (P K) S),  where T = (I + b A)^-1 b and A_ij = k_i . F_ij for j < i
    O = (P Q) S + B U,    where B_ij = q_i . F_ij for j <= i
    the next S = P_last S + F_last' U

Only those three lines are sequential. Fades are multiplied up, never divided or got from sums of
logarithms, so no rate of decay can overflow or lose precision. The products keep twice the bits of
a 16-bit operand: they are small, and the norm that follows magnifies their errors.
"""

from __future__ import annotations

import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from stoker.ops.interface import Batch, Decay
from stoker.ops.layouts import padded
from stoker.ops.triton.base import DeviceOps, cdiv, whole_power
from stoker.ops.triton.kernel import Count, Indices, Kernel, Real, Size, Values, inline
from stoker.ops.triton.numbers import fine_dot, sigmoid
from stoker.ops.triton.ragged import find, most_sequences, sequences_of, state_of

CHUNK = tl.constexpr(16)  # tokens; a sequence with fewer is stepped
SLAB = tl.constexpr(32)  # of a state's value columns, which are independent


@inline
def _token(
    qkv: tensor, decays: tensor, strengths: tensor, rates: tensor, biases: tensor, floor: tensor,
    HEADS: constexpr, KEY_HEADS: constexpr, KEY: constexpr, BY_CHANNEL: constexpr, BLOCK: constexpr,
) -> tuple[tensor, tensor, tensor, tensor]:  # fmt: skip
    """This program's head's query, key, fade and strength, from pointers to one row."""
    head, channel = tl.program_id(1), tl.arange(0, BLOCK)
    qkv += head // (HEADS // KEY_HEADS) * KEY + channel
    query = tl.load(qkv, channel < KEY, other=0.0)
    key = tl.load(qkv + KEY_HEADS * KEY, channel < KEY, other=0.0)
    query *= tl.rsqrt((tl.sum(query * query) + 1e-6) * KEY)
    key *= tl.rsqrt(tl.sum(key * key) + 1e-6)
    at = head * KEY + channel if BY_CHANNEL else head + 0 * channel
    logit = tl.load(decays + at, channel < KEY, other=0.0)
    logit += tl.load(biases + at, channel < KEY, other=0.0)
    rate, small = tl.load(rates + head), tl.exp(-tl.abs(logit))
    # A card's log(1 + x) loses a small x, which a large rate would make matter.
    series = small * (1 - small * (0.5 - small * (0.33333334 - small * 0.25)))
    softplus = tl.maximum(logit, 0.0) + tl.where(small < 0.03, series, tl.log(1 + small))
    fade = tl.exp(tl.where(floor != 0, floor * sigmoid(rate * logit), -rate * softplus))
    return query, key, fade, sigmoid(tl.load(strengths + head))


@inline
def _slab(
    states: tensor, stride: tensor, count: tensor, slot: tensor, KEY: constexpr, VALUE: constexpr,
    BLOCK: constexpr,
) -> tuple[tensor, tensor, tensor]:  # fmt: skip
    """This program's part of a state as [channel, column], which of it exists, and its columns."""
    state, held = state_of(states, stride, count, slot)
    channel, column = tl.arange(0, BLOCK)[:, None], tl.program_id(2) * SLAB + tl.arange(0, SLAB)
    PITCH: constexpr = (VALUE + SLAB - 1) // SLAB * SLAB
    state += (tl.program_id(1) * KEY + channel) * PITCH + column[None, :]
    return state, held & (channel < KEY) & (column[None, :] < VALUE), column


@Kernel
def _step(
    out: Values, out_stride: Size, states: Values, states_stride: Size, state_count: Count,
    slots: Indices, qkv: Values, qkv_stride: Size, decays: Values, decays_stride: Size,
    strengths: Indices, strengths_stride: Count, rates: Indices, biases: Values, floor: Real,
    starts: Indices, sequences: Count, live: Indices, rows: Count, HEADS: constexpr,
    KEY_HEADS: constexpr, KEY: constexpr, VALUE: constexpr, BY_CHANNEL: constexpr, BLOCK: constexpr,
) -> None:  # fmt: skip
    sequence, first, length, _ = find(starts, sequences, live, rows, tl.program_id(0), 0, 1, 1)
    if (length == 0) | (length >= CHUNK):
        return
    at, inside, column = _slab(
        states, states_stride, state_count, slots + sequence, KEY, VALUE, BLOCK
    )
    state = tl.load(at, inside, other=0.0)
    own = tl.program_id(1) * VALUE + column
    for token in range(length):
        row = first + token
        query, key, fade, strength = _token(
            qkv + row * qkv_stride, decays + row * decays_stride,
            strengths + row * strengths_stride, rates, biases, floor, HEADS, KEY_HEADS, KEY,
            BY_CHANNEL, BLOCK,
        )  # fmt: skip
        value = tl.load(qkv + row * qkv_stride + 2 * KEY_HEADS * KEY + own, column < VALUE, other=0)
        state *= fade[:, None]
        state += key[:, None] * (strength * (value - tl.sum(state * key[:, None], 0)))[None, :]
        tl.store(out + row * out_stride + own, tl.sum(state * query[:, None], 0), column < VALUE)
    tl.store(at, state, inside)


@Kernel
def _prepare_chunks(
    vectors: Values, squares: Values, fades: Values, qkv: Values, qkv_stride: Size, decays: Values,
    decays_stride: Size, strengths: Indices, strengths_stride: Count, rates: Indices,
    biases: Values, floor: Real, starts: Indices, sequences: Count, live: Indices, rows: Count,
    HEADS: constexpr, KEY_HEADS: constexpr, KEY: constexpr, BY_CHANNEL: constexpr, BLOCK: constexpr,
) -> None:  # fmt: skip
    """For each row and head, P K, P Q and F_last in `vectors`, and T and B in `squares`."""
    chunk, head = tl.program_id(0), tl.program_id(1)
    _, first, length, place = find(starts, sequences, live, rows, chunk, 1, CHUNK, 1)
    if length < CHUNK:
        return
    first += place * CHUNK
    count = tl.minimum(length - place * CHUNK, CHUNK)
    token, channel = tl.arange(0, CHUNK), tl.arange(0, BLOCK)
    faded, solved = tl.full((CHUNK, BLOCK), 0, tl.float32), tl.full((CHUNK, CHUNK), 0, tl.float32)
    so_far = tl.full((BLOCK,), 1, tl.float32)
    for i in range(count):
        row = first + i
        query, key, fade, strength = _token(
            qkv + row * qkv_stride, decays + row * decays_stride,
            strengths + row * strengths_stride, rates, biases, floor, HEADS, KEY_HEADS, KEY,
            BY_CHANNEL, BLOCK,
        )  # fmt: skip
        so_far *= fade
        faded = tl.where(token[:, None] == i, key[None, :], faded * fade[None, :])
        earlier = tl.sum(tl.sum(faded * key[None, :], 1)[:, None] * solved, 0)
        solution = strength * (tl.where(token == i, 1.0, 0.0) - earlier)
        solved = tl.where(token[:, None] == i, solution[None, :], solved)
        line = row * HEADS + head
        tl.store(vectors + line * 3 * BLOCK + channel, so_far * key)
        tl.store(vectors + (line * 3 + 1) * BLOCK + channel, so_far * query)
        tl.store(squares + line * 2 * CHUNK + token, solution)
        reading = tl.sum(faded * query[None, :], 1)
        tl.store(squares + (line * 2 + 1) * CHUNK + token, reading)
    lines = (first + token[:, None]) * HEADS + head
    ends = vectors + (lines * 3 + 2) * BLOCK + channel[None, :]
    tl.store(ends, faded, token[:, None] < count)
    tl.store(fades + (chunk.to(tl.int64) * HEADS + head) * BLOCK + channel, so_far)


@Kernel
def _scan_chunks(
    out: Values, out_stride: Size, states: Values, states_stride: Size, state_count: Count,
    slots: Indices, vectors: Values, squares: Values, fades: Values, values: Values,
    values_stride: Size, starts: Indices, sequences: Count, live: Indices, rows: Count,
    HEADS: constexpr, KEY: constexpr, VALUE: constexpr, BLOCK: constexpr, OPERAND: constexpr,
) -> None:  # fmt: skip
    sequence, first, length, _ = find(starts, sequences, live, rows, tl.program_id(0), 0, 1, 1)
    if length < CHUNK:
        return
    at, inside, column = _slab(
        states, states_stride, state_count, slots + sequence, KEY, VALUE, BLOCK
    )
    state = tl.trans(tl.load(at, inside, other=0.0))  # on the left, it spills far less
    head, token, channel = tl.program_id(1), tl.arange(0, CHUNK), tl.arange(0, BLOCK)
    own = head * VALUE + column[:, None]
    for low in range(0, length, CHUNK):
        row, wanted = first + low + token[None, :], low + token[None, :] < length
        vector = vectors + (row * HEADS + head) * 3 * BLOCK + channel[:, None]
        square = squares + (row * HEADS + head) * 2 * CHUNK + token[:, None]
        present = wanted & (column[:, None] < VALUE)
        errors = tl.load(values + row * values_stride + own, present, other=0.0)
        errors -= fine_dot(state, tl.load(vector, wanted, other=0.0), None, OPERAND)
        updates = fine_dot(errors, tl.load(square, wanted, other=0.0), None, OPERAND)
        y = fine_dot(state, tl.load(vector + BLOCK, wanted, other=0.0), None, OPERAND)
        y = fine_dot(updates, tl.load(square + CHUNK, wanted, other=0.0), y, OPERAND)
        tl.store(out + row * out_stride + own, y, present)
        chunk = first // CHUNK + sequence + low // CHUNK
        state *= tl.load(fades + (chunk * HEADS + head) * BLOCK + channel)[None, :]
        ends = tl.trans(tl.load(vector + 2 * BLOCK, wanted, other=0.0))
        state = fine_dot(updates, ends, state, OPERAND)
    tl.store(at, tl.trans(state), inside)


class Recurrence(DeviceOps):
    def delta_rule(
        self,
        out: Tensor,
        qkv: Tensor,
        decays: Tensor,
        strengths: Tensor,
        decay: Decay,
        key_dim: int,
        states: Tensor,
        batch: Batch,
    ) -> None:
        (rows, heads), values = strengths.shape, qkv[:, -out.shape[1] :]
        value_dim, block, chunk = out.shape[1] // heads, whole_power(key_dim, 16), CHUNK.value
        self._check_width("recurrent heads", key_dim, 512)
        sizes = {"HEADS": heads, "KEY": key_dim, "BLOCK": block}
        keys = {
            "KEY_HEADS": (qkv.shape[1] - out.shape[1]) // (2 * key_dim),
            "BY_CHANNEL": decays.shape[1] > heads,
        }
        inputs, ragged = (qkv, decays, strengths, *decay), sequences_of(self.device, batch)
        held = states, len(states), batch.state_slots
        grid = most_sequences(batch), heads, padded(value_dim, 32) // SLAB.value
        self._launch(_step, grid, out, *held, *inputs, *ragged, VALUE=value_dim, **sizes, **keys)
        if rows >= chunk:
            take, chunks = self.device.scratch(), cdiv(rows, chunk) + grid[0]
            prepared = (
                take(rows, heads, 3 * block),
                take(rows, heads, 2 * chunk),
                take(chunks, heads, block),
            )
            self._launch(
                _prepare_chunks, (chunks, heads), *prepared, *inputs, *ragged, **sizes, **keys
            )
            self._launch(
                _scan_chunks, grid, out, *held, *prepared, values, *ragged, VALUE=value_dim,
                **sizes, OPERAND=self._operand, warps=8, stages=2,
            )  # fmt: skip
