"""Mamba-2's selective scan, and the gated norm that follows it.

A sequence with few tokens in the step runs token by token, and a longer one runs in chunks.

Below, ' is the transpose. Token i multiplies the state by its decay a_i and adds B_i u_i', where
u_i = step_i x_i. Let S be the state before a chunk, P_i = a_0 ... a_i, and L_ij = a_(j+1) ... a_i
for j <= i. With * for the product of elements,

    Y = P (C S) + (L * C B') U + skip X
    the next S = P_last S + B' (L_last U)

Each L_ij comes from a sum of its own logarithms, and never from the difference of two longer sums,
so no rate of decay can overflow or lose precision. The products use `compensated_dot`, since the
norm that follows magnifies their errors.

In the kernels, STATE is the length of B and of C, and BLOCK is that rounded up to a power of two.
"""

from __future__ import annotations

from typing import Any

import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from stoker.ops.interface import Batch, ScanConstants
from stoker.ops.layouts import BLOCK_SIDE
from stoker.ops.triton.base import TILE, DeviceOps, cdiv, next_power_of_2
from stoker.ops.triton.kernel import Count, Indices, Kernel, Real, Size, Values, inline
from stoker.ops.triton.numbers import compensated_dot, sigmoid, softplus
from stoker.ops.triton.ragged import find_by_sequence, max_sequences, sequence_arguments, state_of

# A sequence with fewer tokens than this runs token by token. Longer chunks spill many registers.
CHUNK = tl.constexpr(16)
SLICE = tl.constexpr(32)  # columns of a state for each program; columns do not interact
PADDING = tl.constexpr(BLOCK_SIDE)  # of both sides of a head's state


@inline
def _step_sizes(logits: tensor, min_step: tensor, max_step: tensor) -> tensor:
    """Returns the clamped softplus. It keeps NaN, which `tl.minimum` would drop."""
    step = softplus(logits)
    return tl.where(step > max_step, max_step, tl.where(step < min_step, min_step, step))


@inline
def _state_slice(
    states: tensor,
    stride: tensor,
    count: tensor,
    slot: tensor,
    STATE: constexpr,
    HEAD: constexpr,
    BLOCK: constexpr,
) -> tuple[tensor, tensor, tensor]:
    """Returns this program's pointers into a state, [column, line], their mask and the columns."""
    state, has_state = state_of(states, stride, count, slot)
    LINES: constexpr = (STATE + PADDING - 1) // PADDING * PADDING
    PITCH: constexpr = (HEAD + PADDING - 1) // PADDING * PADDING
    line = tl.arange(0, BLOCK)[None, :]
    column = tl.program_id(2) * SLICE + tl.arange(0, SLICE)
    state += (tl.program_id(1) * LINES + line) * PITCH + column[:, None]
    return state, has_state & (line < STATE) & (column[:, None] < HEAD), column


@Kernel
def _selective_scan_tokens(
    out: Values,
    out_stride: Size,
    states: Values,
    states_stride: Size,
    state_count: Count,
    slots: Indices,
    xbc: Values,
    xbc_stride: Size,
    steps: Indices,
    steps_stride: Count,
    rates: Indices,
    biases: Indices,
    skips: Indices,
    min_step: Real,
    max_step: Real,
    starts: Indices,
    sequences: Count,
    live: Indices,
    rows: Count,
    HEADS: constexpr,
    GROUPS: constexpr,
    HEAD: constexpr,
    STATE: constexpr,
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
        STATE=STATE,
        HEAD=HEAD,
        BLOCK=BLOCK,
    )
    state = tl.load(at, inside, other=0.0)
    head = tl.program_id(1)
    rate = tl.load(rates + head)
    bias = tl.load(biases + head)
    skip = tl.load(skips + head)
    line = tl.arange(0, BLOCK)[None, :]
    x_column = head * HEAD + column
    b_column = HEADS * HEAD + head // (HEADS // GROUPS) * STATE + line
    for token in range(length):
        row = first + token
        step = _step_sizes(tl.load(steps + row * steps_stride + head) + bias, min_step, max_step)
        inputs = xbc + row * xbc_stride
        x = tl.load(inputs + x_column, column < HEAD, other=0.0)
        b = tl.load(inputs + b_column, line < STATE, other=0.0)
        c = tl.load(inputs + b_column + GROUPS * STATE, line < STATE, other=0.0)
        state = state * tl.exp(-rate * step) + (step * x)[:, None] * b
        tl.store(out + row * out_stride + x_column, tl.sum(state * c, 1) + skip * x, column < HEAD)
    tl.store(at, state, inside)


@Kernel
def _selective_scan_chunks(
    out: Values,
    out_stride: Size,
    states: Values,
    states_stride: Size,
    state_count: Count,
    slots: Indices,
    xbc: Values,
    xbc_stride: Size,
    steps: Indices,
    steps_stride: Count,
    rates: Indices,
    biases: Indices,
    skips: Indices,
    min_step: Real,
    max_step: Real,
    starts: Indices,
    sequences: Count,
    live: Indices,
    rows: Count,
    HEADS: constexpr,
    GROUPS: constexpr,
    HEAD: constexpr,
    STATE: constexpr,
    BLOCK: constexpr,
    OPERAND: constexpr,
) -> None:
    """Runs a long sequence chunk by chunk. The grid is (sequences, heads, slices).

    It computes the transpose of each equation, so that the state is a left operand.
    """
    sequence, first, length = find_by_sequence(starts, sequences, live, rows, tl.program_id(0))
    if length < CHUNK:
        return
    at, inside, column = _state_slice(
        states=states,
        stride=states_stride,
        count=state_count,
        slot=slots + sequence,
        STATE=STATE,
        HEAD=HEAD,
        BLOCK=BLOCK,
    )
    state = tl.load(at, inside, other=0.0)
    head = tl.program_id(1)
    rate = tl.load(rates + head)
    bias = tl.load(biases + head)
    skip = tl.load(skips + head)
    token = tl.arange(0, CHUNK)
    line = tl.arange(0, BLOCK)[None, :]
    x_column = head * HEAD + column[:, None]
    b_column = HEADS * HEAD + head // (HEADS // GROUPS) * STATE + line
    for start in range(0, length, CHUNK):
        row = first + start + token
        wanted = start + token < length
        logits = tl.load(steps + row * steps_stride + head, wanted, other=0.0) + bias
        step = tl.where(wanted, _step_sizes(logits, min_step, max_step), 0.0)
        log_decay = -rate * step
        # Row j has the logarithms of the decays that come after token j.
        later = tl.where(token[None, :] > token[:, None], log_decay[None, :], 0.0)
        decays = tl.where(token[None, :] >= token[:, None], tl.exp(tl.cumsum(later, 1)), 0.0)

        present = wanted[None, :] & (column[:, None] < HEAD)
        x = tl.load(xbc + row[None, :] * xbc_stride + x_column, present, other=0.0)
        b_at = xbc + row[:, None] * xbc_stride + b_column
        has_line = wanted[:, None] & (line < STATE)
        b = tl.load(b_at, has_line, other=0.0)
        c = tl.trans(tl.load(b_at + GROUPS * STATE, has_line, other=0.0))
        updates = x * step[None, :]

        y = compensated_dot(state, c, None, OPERAND) * tl.exp(tl.cumsum(log_decay, 0))[None, :]
        y = compensated_dot(updates, decays * compensated_dot(b, c, None, OPERAND), y, OPERAND)
        tl.store(out + row[None, :] * out_stride + x_column, y + skip * x, present)
        state *= tl.exp(tl.sum(log_decay))
        state = compensated_dot(updates * tl.exp(tl.sum(later, 1))[None, :], b, state, OPERAND)
    tl.store(at, state, inside)


@Kernel
def _gated_norm(
    x: Values,
    x_stride: Size,
    gate: Values,
    gate_stride: Size,
    weight: Values,
    mean_squares: Indices,
    mean_squares_stride: Count,
    parts: Count,
    eps: Real,
    WIDTH: constexpr,
    BLOCK: constexpr,
) -> None:
    """Normalises one run of WIDTH values. The grid is (rows, runs).

    Without a weight it leaves `x` alone, and stores the run's mean square in `mean_squares`.
    """
    row = tl.program_id(0).to(tl.int64)
    place = tl.arange(0, BLOCK)
    column = tl.program_id(1) * WIDTH + place
    logit = tl.load(gate + row * gate_stride + column, place < WIDTH, other=0.0)
    y = tl.load(x + row * x_stride + column, place < WIDTH, other=0.0) * logit * sigmoid(logit)
    if weight is None:
        tl.store(mean_squares + row * mean_squares_stride, tl.sum(y * y) / WIDTH)
    else:
        if mean_squares is None:
            mean_square = tl.sum(y * y) / WIDTH
        else:
            total = tl.full((), 0, tl.float32)
            for part in range(parts):
                total += tl.load(mean_squares + row * mean_squares_stride + part)
            mean_square = total / parts
        y *= tl.rsqrt(mean_square + eps) * tl.load(weight + column, place < WIDTH)
        tl.store(x + row * x_stride + column, y, place < WIDTH)


class Scan(DeviceOps):
    def selective_scan(
        self,
        out: Tensor,
        xbc: Tensor,
        steps: Tensor,
        constants: ScanConstants,
        state_size: int,
        states: Tensor,
        batch: Batch,
    ) -> None:
        rows, heads = steps.shape
        head_dim = out.shape[1] // heads
        block = next_power_of_2(state_size, 16)
        self._check_width("Mamba states", state_size, max_bytes=256 * self._stored.itemsize)
        arguments: dict[str, Any] = {
            "out": out,
            "states": states,
            "state_count": len(states),
            "slots": batch.state_slots,
            "xbc": xbc,
            "steps": steps,
            **constants._asdict(),
            **sequence_arguments(self.device, batch),
            "HEADS": heads,
            "GROUPS": (xbc.shape[1] - out.shape[1]) // (2 * state_size),
            "HEAD": head_dim,
            "STATE": state_size,
            "BLOCK": block,
        }
        grid = max_sequences(batch), heads, cdiv(head_dim, SLICE.value)
        self._launch(_selective_scan_tokens, grid, **arguments)
        if rows >= CHUNK.value:
            self._launch(
                _selective_scan_chunks,
                grid,
                **arguments,
                OPERAND=self._operand,
                warps=8,
                stages=2,
            )

    def gated_mean_square(self, out: Tensor, x: Tensor, gate: Tensor) -> None:
        self._launch_norm(x, gate, weight=None, groups=1, eps=0.0, mean_squares=out)

    def gated_norm(
        self,
        x: Tensor,
        gate: Tensor,
        weight: Tensor,
        groups: int,
        eps: float,
        mean_squares: Tensor | None = None,
    ) -> None:
        self._launch_norm(x, gate, weight=weight, groups=groups, eps=eps, mean_squares=mean_squares)

    def _launch_norm(
        self,
        x: Tensor,
        gate: Tensor,
        *,
        weight: Tensor | None,
        groups: int,
        eps: float,
        mean_squares: Tensor | None,
    ) -> None:
        width = x.shape[1] // groups
        block = next_power_of_2(width)
        self._launch(
            _gated_norm,
            (len(x), groups),
            x=x,
            gate=gate,
            weight=weight,
            mean_squares=mean_squares,
            parts=0 if mean_squares is None else mean_squares.shape[1],
            eps=eps,
            WIDTH=width,
            BLOCK=block,
            warps=8 if block > TILE else 4,
        )
