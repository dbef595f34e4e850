"""The causal convolution before a recurrence."""

from __future__ import annotations

import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from stoker.ops.interface import Batch
from stoker.ops.triton.base import DeviceOps, cdiv, whole_power
from stoker.ops.triton.kernel import Count, Indices, Kernel, Size, Values, inline
from stoker.ops.triton.numbers import sigmoid
from stoker.ops.triton.ragged import find, most_sequences, sequences_of, state_of


@inline
def _inputs(
    x: tensor, stride: tensor, history: tensor, width: tensor, token: tensor, inside: tensor,
    TAPS: constexpr,
) -> tensor:  # fmt: skip
    """Token -1 is the newest in the history."""
    new = tl.load(x + token.to(tl.int64) * stride, inside & (token >= 0), other=0.0)
    return new + tl.load(history + (TAPS + token) * width, inside & (token < 0), other=0.0)


@Kernel
def _convolve(
    x: Values, x_stride: Size, taps: Values, taps_stride: Size, states: Values, states_stride: Size,
    state_count: Count, slots: Indices, starts: Indices, sequences: Count, live: Indices,
    rows: Count, width: Size, TAPS: constexpr, KEPT: constexpr, TOKENS: constexpr,
    COLUMNS: constexpr,
) -> None:  # fmt: skip
    """One sequence's columns. It goes backwards, so that outputs can replace inputs."""
    sequence, first, length, _ = find(starts, sequences, live, rows, tl.program_id(0), 0, 1, 1)
    if length == 0:
        return
    history, held = state_of(states, states_stride, state_count, slots + sequence)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    x, history, inside = x + first * x_stride + column, history + column, held & (column < width)
    kept = tl.arange(0, KEPT)[:, None]
    latest = _inputs(
        x, x_stride, history, width, length - TAPS + kept, inside & (kept < TAPS), TAPS
    )
    for done in range(0, length, TOKENS):
        token = length - done - TOKENS + tl.arange(0, TOKENS)[:, None]
        wanted = inside & (token >= 0)
        y = tl.full((TOKENS, COLUMNS), 0, tl.float32)
        for tap in tl.static_range(TAPS):
            earlier = _inputs(x, x_stride, history, width, token + (tap + 1 - TAPS), wanted, TAPS)
            y += earlier * tl.load(taps + tap * taps_stride + column, inside, other=0.0)
        tl.debug_barrier()
        tl.store(x + token.to(tl.int64) * x_stride, y * sigmoid(y), wanted)
    tl.store(history + kept * width, latest, inside & (kept < TAPS))


class Convolution(DeviceOps):
    def convolve(self, x: Tensor, taps: Tensor, history: Tensor, batch: Batch) -> None:
        tokens, columns = (32, 32) if len(x) > 128 else (4, 256)
        self._launch(
            _convolve, (most_sequences(batch), cdiv(x.shape[1], columns)), x, taps, history,
            len(history), batch.state_slots, *sequences_of(self.device, batch), x.shape[1],
            TAPS=len(taps), KEPT=whole_power(len(taps)), TOKENS=tokens, COLUMNS=columns,
        )  # fmt: skip
