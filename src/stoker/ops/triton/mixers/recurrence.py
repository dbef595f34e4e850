"""The gated delta rule, as Gated DeltaNet and KDA use it.

A sequence with few tokens in the step runs token by token, and a longer one runs in chunks.

Below, ' is the transpose. Token i multiplies the state by its decay a_i and adds k_i u_i', where
u_i = b_i (v_i - decayed state' k_i) and b_i is its strength (beta). Let S be the state before a
chunk, P_i = a_0 ... a_i, and F_ij = a_(j+1) ... a_i k_j. Then

    U = T (V - (P K) S),  where T = (I + b A)^-1 b and A_ij = k_i . F_ij for j < i
    O = (P Q) S + B U,    where B_ij = q_i . F_ij for j <= i
    the next S = P_last S + F_last' U

Only those three lines are sequential from chunk to chunk. Decays are only ever multiplied, never
divided or taken from sums of logarithms, so no rate of decay can overflow or lose precision. The
products use `compensated_dot`: they are small, and the norm that follows magnifies their errors.

In the kernels, KEY and VALUE are the head's two dimensions, and BLOCK is KEY rounded up to a power
of two. With BY_CHANNEL each key channel has its own decay, and otherwise each head has one.
"""

from __future__ import annotations

from typing import Any

import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from stoker.ops.interface import Batch, Decay
from stoker.ops.layouts import padded
from stoker.ops.triton.base import DeviceOps, cdiv, next_power_of_2
from stoker.ops.triton.kernel import Count, Indices, Kernel, Real, Size, Values, inline
from stoker.ops.triton.numbers import compensated_dot, sigmoid, softplus
from stoker.ops.triton.ragged import (
    find_by_sequence,
    find_by_tile,
    max_sequences,
    sequence_arguments,
    state_of,
)

CHUNK = tl.constexpr(16)  # tokens; a sequence with fewer runs token by token
SLICE = tl.constexpr(32)  # value columns of a state for each program; columns do not interact


@inline
def _load_token(
    qkv: tensor,
    decays: tensor,
    strengths: tensor,
    rates: tensor,
    biases: tensor,
    floor: tensor,
    HEADS: constexpr,
    KEY_HEADS: constexpr,
    KEY: constexpr,
    BY_CHANNEL: constexpr,
    BLOCK: constexpr,
) -> tuple[tensor, tensor, tensor, tensor]:
    """Returns the query, key, decay and strength of this program's head, from one row."""
    head = tl.program_id(1)
    channel = tl.arange(0, BLOCK)
    qkv += head // (HEADS // KEY_HEADS) * KEY + channel
    query = tl.load(qkv, channel < KEY, other=0.0)
    key = tl.load(qkv + KEY_HEADS * KEY, channel < KEY, other=0.0)
    query *= tl.rsqrt((tl.sum(query * query) + 1e-6) * KEY)
    key *= tl.rsqrt(tl.sum(key * key) + 1e-6)
    at = head * KEY + channel if BY_CHANNEL else head + 0 * channel
    logit = tl.load(decays + at, channel < KEY, other=0.0)
    logit += tl.load(biases + at, channel < KEY, other=0.0)
    rate = tl.load(rates + head)
    decay = tl.exp(tl.where(floor != 0, floor * sigmoid(rate * logit), -rate * softplus(logit)))
    return query, key, decay, sigmoid(tl.load(strengths + head))


@inline
def _state_slice(
    states: tensor,
    stride: tensor,
    count: tensor,
    slot: tensor,
    KEY: constexpr,
    VALUE: constexpr,
    BLOCK: constexpr,
) -> tuple[tensor, tensor, tensor]:
    """Returns this program's pointers into a state, [channel, column], their mask and columns."""
    state, has_state = state_of(states, stride, count, slot)
    channel = tl.arange(0, BLOCK)[:, None]
    column = tl.program_id(2) * SLICE + tl.arange(0, SLICE)
    PITCH: constexpr = (VALUE + SLICE - 1) // SLICE * SLICE
    state += (tl.program_id(1) * KEY + channel) * PITCH + column[None, :]
    return state, has_state & (channel < KEY) & (column[None, :] < VALUE), column


@Kernel
def _run_tokens(
    out: Values,
    out_stride: Size,
    states: Values,
    states_stride: Size,
    state_count: Count,
    slots: Indices,
    qkv: Values,
    qkv_stride: Size,
    decays: Values,
    decays_stride: Size,
    strengths: Indices,
    strengths_stride: Count,
    rates: Indices,
    biases: Values,
    floor: Real,
    starts: Indices,
    sequences: Count,
    live: Indices,
    rows: Count,
    HEADS: constexpr,
    KEY_HEADS: constexpr,
    KEY: constexpr,
    VALUE: constexpr,
    BY_CHANNEL: constexpr,
    BLOCK: constexpr,
) -> None:
    """Runs a short sequence token by token. The grid is (sequences, heads, slices)."""
    sequence, first, length = find_by_sequence(starts, sequences, live, rows, tl.program_id(0))
    if (length == 0) | (length >= CHUNK):
        return
    at, inside, column = _state_slice(
        states=states,
        stride=states_stride,
        count=state_count,
        slot=slots + sequence,
        KEY=KEY,
        VALUE=VALUE,
        BLOCK=BLOCK,
    )
    state = tl.load(at, inside, other=0.0)
    value_column = tl.program_id(1) * VALUE + column
    for token in range(length):
        row = first + token
        query, key, decay, strength = _load_token(
            qkv=qkv + row * qkv_stride,
            decays=decays + row * decays_stride,
            strengths=strengths + row * strengths_stride,
            rates=rates,
            biases=biases,
            floor=floor,
            HEADS=HEADS,
            KEY_HEADS=KEY_HEADS,
            KEY=KEY,
            BY_CHANNEL=BY_CHANNEL,
            BLOCK=BLOCK,
        )
        value = tl.load(
            qkv + row * qkv_stride + 2 * KEY_HEADS * KEY + value_column, column < VALUE, other=0
        )
        state *= decay[:, None]
        state += key[:, None] * (strength * (value - tl.sum(state * key[:, None], 0)))[None, :]
        tl.store(
            out + row * out_stride + value_column, tl.sum(state * query[:, None], 0), column < VALUE
        )
    tl.store(at, state, inside)


@Kernel
def _prepare_chunks(
    vectors: Values,
    squares: Values,
    chunk_decays: Values,
    qkv: Values,
    qkv_stride: Size,
    decays: Values,
    decays_stride: Size,
    strengths: Indices,
    strengths_stride: Count,
    rates: Indices,
    biases: Values,
    floor: Real,
    starts: Indices,
    sequences: Count,
    live: Indices,
    rows: Count,
    HEADS: constexpr,
    KEY_HEADS: constexpr,
    KEY: constexpr,
    BY_CHANNEL: constexpr,
    BLOCK: constexpr,
) -> None:
    """Computes all that does not depend on the state, for one chunk and head.

    For each row, `vectors` receives P K, P Q and F_last, and `squares` receives T and B.
    `chunk_decays` receives P_last.
    """
    chunk = tl.program_id(0)
    head = tl.program_id(1)
    _, first, length, place = find_by_tile(
        starts, sequences, live, rows, chunk, LINES=1, TILE=CHUNK
    )
    if length < CHUNK:
        return
    first += place * CHUNK
    count = tl.minimum(length - place * CHUNK, CHUNK)
    token = tl.arange(0, CHUNK)
    channel = tl.arange(0, BLOCK)
    decayed_keys = tl.full((CHUNK, BLOCK), 0, tl.float32)
    solved = tl.full((CHUNK, CHUNK), 0, tl.float32)
    total_decay = tl.full((BLOCK,), 1, tl.float32)
    for i in range(count):
        row = first + i
        query, key, decay, strength = _load_token(
            qkv=qkv + row * qkv_stride,
            decays=decays + row * decays_stride,
            strengths=strengths + row * strengths_stride,
            rates=rates,
            biases=biases,
            floor=floor,
            HEADS=HEADS,
            KEY_HEADS=KEY_HEADS,
            KEY=KEY,
            BY_CHANNEL=BY_CHANNEL,
            BLOCK=BLOCK,
        )
        total_decay *= decay
        decayed_keys = tl.where(token[:, None] == i, key[None, :], decayed_keys * decay[None, :])
        earlier = tl.sum(tl.sum(decayed_keys * key[None, :], 1)[:, None] * solved, 0)
        solution = strength * (tl.where(token == i, 1.0, 0.0) - earlier)
        solved = tl.where(token[:, None] == i, solution[None, :], solved)
        line = row * HEADS + head
        tl.store(vectors + line * 3 * BLOCK + channel, total_decay * key)
        tl.store(vectors + (line * 3 + 1) * BLOCK + channel, total_decay * query)
        tl.store(squares + line * 2 * CHUNK + token, solution)
        reading = tl.sum(decayed_keys * query[None, :], 1)
        tl.store(squares + (line * 2 + 1) * CHUNK + token, reading)
    lines = (first + token[:, None]) * HEADS + head
    ends = vectors + (lines * 3 + 2) * BLOCK + channel[None, :]
    tl.store(ends, decayed_keys, token[:, None] < count)
    tl.store(chunk_decays + (chunk.to(tl.int64) * HEADS + head) * BLOCK + channel, total_decay)


@Kernel
def _scan_chunks(
    out: Values,
    out_stride: Size,
    states: Values,
    states_stride: Size,
    state_count: Count,
    slots: Indices,
    vectors: Values,
    squares: Values,
    chunk_decays: Values,
    values: Values,
    values_stride: Size,
    starts: Indices,
    sequences: Count,
    live: Indices,
    rows: Count,
    HEADS: constexpr,
    KEY: constexpr,
    VALUE: constexpr,
    BLOCK: constexpr,
    OPERAND: constexpr,
) -> None:
    """Runs a long sequence chunk by chunk. The grid is (sequences, heads, slices)."""
    sequence, first, length = find_by_sequence(starts, sequences, live, rows, tl.program_id(0))
    if length < CHUNK:
        return
    at, inside, column = _state_slice(
        states=states,
        stride=states_stride,
        count=state_count,
        slot=slots + sequence,
        KEY=KEY,
        VALUE=VALUE,
        BLOCK=BLOCK,
    )
    state = tl.trans(tl.load(at, inside, other=0.0))  # as the left operand, it spills far less
    head = tl.program_id(1)
    token = tl.arange(0, CHUNK)
    channel = tl.arange(0, BLOCK)
    value_column = head * VALUE + column[:, None]
    for start in range(0, length, CHUNK):
        row = first + start + token[None, :]
        wanted = start + token[None, :] < length
        vector = vectors + (row * HEADS + head) * 3 * BLOCK + channel[:, None]
        square = squares + (row * HEADS + head) * 2 * CHUNK + token[:, None]
        present = wanted & (column[:, None] < VALUE)
        errors = tl.load(values + row * values_stride + value_column, present, other=0.0)
        errors -= compensated_dot(state, tl.load(vector, wanted, other=0.0), None, OPERAND)
        updates = compensated_dot(errors, tl.load(square, wanted, other=0.0), None, OPERAND)
        y = compensated_dot(state, tl.load(vector + BLOCK, wanted, other=0.0), None, OPERAND)
        y = compensated_dot(updates, tl.load(square + CHUNK, wanted, other=0.0), y, OPERAND)
        tl.store(out + row * out_stride + value_column, y, present)
        chunk = first // CHUNK + sequence + start // CHUNK
        state *= tl.load(chunk_decays + (chunk * HEADS + head) * BLOCK + channel)[None, :]
        ends = tl.trans(tl.load(vector + 2 * BLOCK, wanted, other=0.0))
        state = compensated_dot(updates, ends, state, OPERAND)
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
        rows, heads = strengths.shape
        value_dim = out.shape[1] // heads
        block = next_power_of_2(key_dim, 16)
        self._check_width("recurrent heads", key_dim, max_bytes=512)
        # The arguments that several of the kernels share.
        common = sequence_arguments(self.device, batch) | {
            "HEADS": heads,
            "KEY": key_dim,
            "BLOCK": block,
        }
        inputs = {
            "qkv": qkv,
            "decays": decays,
            "strengths": strengths,
            "rates": decay.rates,
            "biases": decay.biases,
            "floor": decay.floor,
            "KEY_HEADS": (qkv.shape[1] - out.shape[1]) // (2 * key_dim),
            "BY_CHANNEL": decays.shape[1] > heads,
        }
        outputs: dict[str, Any] = {
            "out": out,
            "states": states,
            "state_count": len(states),
            "slots": batch.state_slots,
            "VALUE": value_dim,
        }
        grid = max_sequences(batch), heads, padded(value_dim, 32) // SLICE.value
        self._launch(_run_tokens, grid, **outputs, **inputs, **common)
        if rows < CHUNK.value:
            return
        allocate = self.device.scratch()
        max_chunks = cdiv(rows, CHUNK.value) + max_sequences(batch)
        prepared: dict[str, Any] = {
            "vectors": allocate(rows, heads, 3 * block),
            "squares": allocate(rows, heads, 2 * CHUNK.value),
            "chunk_decays": allocate(max_chunks, heads, block),
        }
        self._launch(_prepare_chunks, (max_chunks, heads), **prepared, **inputs, **common)
        self._launch(
            _scan_chunks,
            grid,
            **outputs,
            **prepared,
            **common,
            values=qkv[:, -out.shape[1] :],
            OPERAND=self._operand,
            warps=8,
            stages=2,
        )
