"""LoRA. Its kernels run between a product's `_multiply` and its epilogue, on the base's sums.

`_shrink` computes x @ A.T, and `_expand` multiplies that by B.T and adds it to the sums. `gemm.py`
defines a line and a choice. An "entry" is one slot's adapter for one expert.

A program takes a tile of 16 rows for one choice, and goes through the distinct entries that those
lines use. So nothing is sorted, and a prompt, whose rows share their entry, takes one pass. With
few tiles, `turns` programs take a tile's entries in turn.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from stoker.ops.interface import Adapters
from stoker.ops.triton.base import DeviceOps, cdiv
from stoker.ops.triton.kernel import Count, Indices, Kernel, Real, Size, Values, inline
from stoker.ops.triton.numbers import compensated_dot

ROWS = tl.constexpr(16)
RANKS = tl.constexpr(16)  # of an adapter's rank, in one tile
SIDE = tl.constexpr(128)  # inputs or outputs in one tile
MAX_SPLITS = 8  # of the inputs of `_shrink`


@inline
def _entries(
    slots: tensor,
    chosen: tensor,
    chosen_stride: tensor,
    first: tensor,
    num_slots: tensor,
    experts: tensor,
    rows: tensor,
    choices: tensor,
    turns: tensor,
) -> tuple[tensor, tensor, tensor]:
    """Returns this program's rows as [16, 1], its choice, and each row's entry or else -1.

    The rows that pad a graph may have any slot and any expert.
    """
    tile = tl.program_id(0) // turns
    row = (tile // choices).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    choice = tile % choices
    slot = tl.load(slots + row, row < rows, other=0)
    expert = choice
    if chosen is not None:
        expert = tl.load(chosen + row * chosen_stride + choice, row < rows, other=0) - first
    is_valid = (slot >= 1) & (slot <= num_slots) & (expert >= 0) & (expert < experts)
    return row, choice, tl.where(is_valid, (slot - 1) * experts + expert, -1)


@Kernel
def _shrink(
    low: Values,
    x: Values,
    x_stride: Size,
    x_step: Size,
    a: Values,
    ranks: Indices,
    slots: Indices,
    chosen: Indices,
    chosen_stride: Count,
    first: Count,
    num_slots: Count,
    experts: Count,
    rows: Count,
    choices: Count,
    turns: Count,
    modules: Count,
    max_rank: Size,
    inputs: Size,
    OPERAND: constexpr,
) -> None:
    """Sets `low`, which is [row, choice, split, module, rank], for 16 of one module's rank.

    The grid is (tiles times turns, modules times tiles of the rank, splits of the inputs).
    """
    row, choice, pending = _entries(
        slots, chosen, chosen_stride, first, num_slots, experts, rows, choices, turns
    )
    module = tl.program_id(1) % modules
    first_rank = tl.program_id(1) // modules * RANKS
    place = first_rank + tl.arange(0, RANKS)[None, :]
    split = tl.program_id(2)
    splits = tl.num_programs(2)
    x += row * x_stride + choice * x_step
    low += (((row * choices + choice) * splits + split) * modules + module) * max_rank + place
    turn = 0
    entry = tl.max(pending)
    while entry >= 0:
        alike = pending == entry
        rank = tl.load(ranks + entry // experts * modules + module)
        if (turn % turns == tl.program_id(0) % turns) & (first_rank < rank):
            own = a + ((entry.to(tl.int64) * modules + module) * max_rank + place) * inputs
            y = tl.full((ROWS, RANKS), 0, tl.float32)
            for first_input in range(split * SIDE, inputs, splits * SIDE):
                across = first_input + tl.arange(0, SIDE)[None, :]
                down = first_input + tl.arange(0, SIDE)[:, None]
                operand = tl.load(x + across, alike & (across < inputs), other=0.0)
                weights = tl.load(own + down, (place < rank) & (down < inputs), other=0.0)
                y = compensated_dot(operand.to(tl.float32), weights, y, OPERAND)
            tl.store(low, y, alike & (place < rank))
        pending = tl.where(alike, -1, pending)
        entry = tl.max(pending)
        turn += 1


@Kernel
def _look_up(
    low: Values,
    tokens: Indices,
    a: Values,
    ranks: Indices,
    slots: Indices,
    first: Count,
    num_slots: Count,
    rows: Count,
    max_rank: Size,
    inputs: Count,
    scale: Real,
) -> None:
    """Does what `_shrink` does for an embedding, whose input is one-hot at the row's token."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    place = tl.program_id(1) * RANKS + tl.arange(0, RANKS)[None, :]
    entry = tl.load(slots + row, row < rows, other=0).to(tl.int64) - 1
    token = tl.load(tokens + row, row < rows, other=0).to(tl.int64) - first
    rank = tl.load(ranks + entry, (entry >= 0) & (entry < num_slots), other=0)
    is_known = (place < rank) & (token >= 0) & (token < inputs)
    values = tl.load(a + (entry * max_rank + place) * inputs + token, is_known, other=0.0)
    tl.store(low + row * max_rank + place, values.to(tl.float32) * scale, place < rank)


@Kernel
def _expand(
    sums: Values,
    sums_stride: Size,
    sums_step: Size,
    low: Values,
    b: Values,
    gains: Values,
    ranks: Indices,
    owners: Indices,
    slots: Indices,
    chosen: Indices,
    chosen_stride: Count,
    first: Count,
    num_slots: Count,
    experts: Count,
    rows: Count,
    choices: Count,
    turns: Count,
    modules: Count,
    max_rank: Size,
    outputs: Size,
    low_splits: Count,
    splits: Count,
    OPERAND: constexpr,
) -> None:
    """Multiplies each split of `sums` by the gains, and adds low @ B.T to the first.

    `sums` is [row, choice, split, output]. The grid is (tiles times turns, tiles of outputs).
    """
    row, choice, pending = _entries(
        slots, chosen, chosen_stride, first, num_slots, experts, rows, choices, turns
    )
    column = tl.program_id(1) * SIDE + tl.arange(0, SIDE)[None, :]
    owner = tl.load(owners + column, column < outputs, other=-1)
    first_module = tl.min(tl.where(owner >= 0, owner, modules))
    last_module = tl.max(owner)
    sums += row * sums_stride + choice * sums_step + column
    low += (row * choices + choice) * low_splits * modules * max_rank
    turn = 0
    entry = tl.max(pending)
    while entry >= 0:
        alike = pending == entry
        if turn % turns == tl.program_id(0) % turns:
            own_ranks = ranks + entry // experts * modules
            output = entry.to(tl.int64) * outputs + column
            delta = tl.full((ROWS, SIDE), 0, tl.float32)
            for module in range(first_module, last_module + 1):
                rank = tl.load(own_ranks + module)
                for first_rank in range(0, rank, RANKS):
                    across = first_rank + tl.arange(0, RANKS)[None, :]
                    down = first_rank + tl.arange(0, RANKS)[:, None]
                    operand = tl.full((ROWS, RANKS), 0, tl.float32)
                    for split in range(low_splits):
                        at = low + (split * modules + module) * max_rank + across
                        operand += tl.load(at, alike & (across < rank), other=0.0)
                    is_own = (owner == module) & (down < rank)
                    weights = tl.load(b + output * max_rank + down, is_own, other=0.0)
                    delta = compensated_dot(operand, weights, delta, OPERAND)
            is_adapted = tl.load(own_ranks + owner, owner >= 0, other=0) > 0
            gain = tl.load(gains + output, is_adapted, other=1.0)
            for split in range(splits):
                base = tl.load(sums + split * outputs, alike & is_adapted, other=0.0)
                adapted = base * gain + tl.where(split == 0, delta, 0.0)
                tl.store(sums + split * outputs, adapted, alike & is_adapted)
        pending = tl.where(alike, -1, pending)
        entry = tl.max(pending)
        turn += 1


class Adapting(DeviceOps):
    """The slots are laid out, and written, as the reference's are."""

    def _adapt(
        self,
        allocate: Callable[..., Tensor],
        sums: Tensor,
        x: Tensor,
        adapters: Adapters,
        chosen: Tensor | None = None,
        first: int = 0,
    ) -> None:
        """Turns the base's sums of `x` into the adapted ones. Both are as in `_product`.

        `chosen` is each line's expert, if the lines are routed.
        """
        shape = adapters.weights.shape
        rows, choices, inputs = x.shape
        modules = len(shape.modules)
        lines = self._line_arguments(adapters, rows, choices, chosen, first)
        programs = cdiv(rows, ROWS.value) * choices * lines["turns"]
        rank_tiles = modules * cdiv(shape.max_rank, RANKS.value)
        splits = self._splits(programs * rank_tiles, min(MAX_SPLITS, inputs // 512))
        low = allocate(rows, choices, splits, modules * shape.max_rank)
        self._launch(
            _shrink,
            (programs, rank_tiles, splits),
            low=low,
            x=x,
            a=adapters.weights.a,
            inputs=inputs,
            **lines,
        )
        self._add_deltas(sums, low, adapters, lines)

    def _adapt_embeddings(
        self, out: Tensor, tokens: Tensor, adapters: Adapters, scale: float, first: int
    ) -> None:
        """`out` has the base's embeddings, which are already multiplied by `scale`."""
        shape = adapters.weights.shape
        rows = len(out)
        low = self.device.scratch()(rows, 1, 1, shape.max_rank)
        self._launch(
            _look_up,
            (cdiv(rows, ROWS.value), cdiv(shape.max_rank, RANKS.value)),
            low=low,
            tokens=tokens,
            a=adapters.weights.a,
            ranks=adapters.weights.ranks,
            slots=adapters.slots,
            first=first,
            num_slots=shape.num_slots,
            rows=rows,
            max_rank=shape.max_rank,
            inputs=shape.inputs,
            scale=scale,
        )
        lines = self._line_arguments(adapters, rows, choices=1, chosen=None, first=0)
        self._add_deltas(out[:, None, None], low, adapters, lines)

    def _add_deltas(
        self, sums: Tensor, low: Tensor, adapters: Adapters, lines: dict[str, Any]
    ) -> None:
        rows, choices, splits, outputs = sums.shape
        self._launch(
            _expand,
            (cdiv(rows, ROWS.value) * choices * lines["turns"], cdiv(outputs, SIDE.value)),
            sums=sums,
            low=low,
            b=adapters.weights.b,
            gains=adapters.weights.gains,
            owners=adapters.weights.owners,
            outputs=outputs,
            low_splits=low.shape[2],
            splits=splits,
            **lines,
        )

    def _line_arguments(
        self, adapters: Adapters, rows: int, choices: int, chosen: Tensor | None, first: int
    ) -> dict[str, Any]:
        """Returns the arguments that `_shrink` and `_expand` share."""
        shape = adapters.weights.shape
        most_entries = shape.num_slots * (1 if chosen is None else shape.experts)
        tiles = max(1, cdiv(rows, ROWS.value) * choices)
        return {
            "ranks": adapters.weights.ranks,
            "slots": adapters.slots,
            "chosen": chosen,
            "first": first,
            "num_slots": shape.num_slots,
            "experts": shape.experts,
            "rows": rows,
            "choices": choices,
            "turns": self._splits(tiles, min(ROWS.value, rows, most_entries)),
            "modules": len(shape.modules),
            "max_rank": shape.max_rank,
            "OPERAND": getattr(tl, shape.dtype),
        }
