"""The causal depthwise convolution, which comes before a recurrence or mixes tokens alone."""

from __future__ import annotations

import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from stoker.ops.interface import Batch
from stoker.ops.triton.base import DeviceOps, cdiv, next_power_of_2
from stoker.ops.triton.kernel import Count, Indices, Kernel, Size, Values, inline
from stoker.ops.triton.numbers import sigmoid
from stoker.ops.triton.ragged import (
    find_by_sequence,
    max_sequences,
    sequence_arguments,
    state_of,
)


@inline
def _inputs(
    x: tensor,
    stride: tensor,
    history: tensor,
    width: tensor,
    token: tensor,
    inside: tensor,
    TAPS: constexpr,
) -> tensor:
    """Loads the inputs at `token`. A negative one is in the history, where -1 is the newest."""
    new = tl.load(x + token.to(tl.int64) * stride, inside & (token >= 0), other=0.0)
    return new + tl.load(history + (TAPS + token) * width, inside & (token < 0), other=0.0)


@Kernel
def _convolve(
    x: Values,
    x_stride: Size,
    taps: Values,
    taps_stride: Size,
    bias: Values,
    states: Values,
    states_stride: Size,
    state_count: Count,
    slots: Indices,
    starts: Indices,
    sequences: Count,
    live: Indices,
    rows: Count,
    width: Size,
    TAPS: constexpr,
    KEPT: constexpr,
    TOKENS: constexpr,
    COLUMNS: constexpr,
    SILU: constexpr,
) -> None:
    """Convolves COLUMNS columns of one sequence, and updates its history.

    It goes backwards, TOKENS at a time, so that outputs can overwrite inputs. KEPT is TAPS rounded
    up to a power of two.
    """
    sequence, first, length = find_by_sequence(starts, sequences, live, rows, tl.program_id(0))
    if length == 0:
        return
    history, has_state = state_of(states, states_stride, state_count, slots + sequence)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    x = x + first * x_stride + column
    history = history + column
    inside = has_state & (column < width)
    kept = tl.arange(0, KEPT)[:, None]
    latest = _inputs(
        x=x,
        stride=x_stride,
        history=history,
        width=width,
        token=length - TAPS + kept,
        inside=inside & (kept < TAPS),
        TAPS=TAPS,
    )
    for done in range(0, length, TOKENS):
        token = length - done - TOKENS + tl.arange(0, TOKENS)[:, None]
        wanted = inside & (token >= 0)
        y = tl.full((TOKENS, COLUMNS), 0, tl.float32)
        for tap in tl.static_range(TAPS):
            earlier = _inputs(
                x=x,
                stride=x_stride,
                history=history,
                width=width,
                token=token + (tap + 1 - TAPS),
                inside=wanted,
                TAPS=TAPS,
            )
            y += earlier * tl.load(taps + tap * taps_stride + column, inside, other=0.0)
        if bias is not None:
            y += tl.load(bias + column, inside, other=0.0)
        if SILU:
            y *= sigmoid(y)
        tl.debug_barrier()
        tl.store(x + token.to(tl.int64) * x_stride, y, wanted)
    tl.store(history + kept * width, latest, inside & (kept < TAPS))


class Convolution(DeviceOps):
    def convolve(
        self,
        x: Tensor,
        taps: Tensor,
        history: Tensor,
        batch: Batch,
        bias: Tensor | None = None,
        with_silu: bool = True,
    ) -> None:
        tokens, columns = (32, 32) if len(x) > 128 else (4, 256)
        self._launch(
            _convolve,
            (max_sequences(batch), cdiv(x.shape[1], columns)),
            x=x,
            taps=taps,
            bias=bias,
            states=history,
            state_count=len(history),
            slots=batch.state_slots,
            **sequence_arguments(self.device, batch),
            width=x.shape[1],
            TAPS=len(taps),
            KEPT=next_power_of_2(len(taps)),
            TOKENS=tokens,
            COLUMNS=columns,
            SILU=with_silu,
        )
