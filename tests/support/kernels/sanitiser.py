"""Triton's interpreter, made to fail on what would only go wrong on a card.

By itself it runs programs one after another and reads whatever an address holds. Here an access
outside a launch's own tensors is an error, and so is a race between its programs.
"""

from unittest import mock

import numpy as np
import torch
from triton.runtime.interpreter import interpreter_builder as builder

from stoker.ops.triton.devices.interpreter import Interpreter


class Sanitiser(Interpreter):
    def __init__(self):
        """It has a card's tiles, and enough processors that small problems are split."""
        super().__init__(processors=3, tile_scale=1)

    def empty(self, shape, dtype):
        tensor = super().empty(shape, dtype)
        tensor.view(-1).view(torch.uint8).fill_(0xFF)  # NaN, or -1
        return tensor

    def run(self, kernel, grid, values, warps, stages):
        assert max(grid[1:]) < 2**16, "a card has no such grid"
        tensors = [each for each in values if isinstance(each, torch.Tensor)]
        assert all(each.stride(-1) == 1 or each.shape[-1] == 1 for each in tensors)
        spans = [_span(each) for each in tensors]
        reads, writes, programs = [], [], {}

        def note(accesses, pointers, mask):
            addresses = pointers.data[np.broadcast_to(mask.data, pointers.data.shape)]
            if len(addresses):
                low, high = int(addresses.min()), int(addresses.max())
                assert any(a <= low and high <= b for a, b in spans), "an illegal access"
                program = programs.setdefault(builder.grid_idx, len(programs))
                accesses.append((low, high, addresses, program))

        def load(pointers, mask, other, *rest, plain=builder.create_masked_load):
            note(reads, pointers, mask)
            loaded = plain(pointers, mask, other, *rest)
            if other is None and loaded.dtype.is_floating():  # a card leaves those undefined
                nan = np.uint16(0xFFFF) if loaded.dtype.is_bf16() else np.nan
                loaded.data = np.where(mask.data, loaded.data, nan)
            return loaded

        def store(pointers, value, mask, *rest, plain=builder.create_masked_store):
            note(writes, pointers, mask)
            return plain(pointers, value, mask, *rest)

        def operate(left, right, operator, plain=builder.binary_op):
            assert not left.dtype.scalar.is_bf16(), "the interpreter would take it for an integer"
            return plain(left, right, operator)

        checked = {"create_masked_load": load, "create_masked_store": store, "binary_op": operate}
        with mock.patch.multiple(builder, **checked):
            super().run(kernel, grid, values, warps, stages)
        assert not _race(reads, writes), f"programs of {kernel.name} race"


def _span(tensor):
    """The addresses of its first and last elements."""
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + last * tensor.itemsize


def _race(reads, writes):
    """Whether a program touches an address that another one writes."""
    if not writes:
        return False
    written, first = np.unique(np.concatenate([each[2] for each in writes]), return_index=True)
    writers = np.concatenate([np.full(len(each[2]), each[3]) for each in writes])[first]
    for low, high, addresses, program in reads + writes:
        if written.searchsorted(np.uint64(low)) < written.searchsorted(np.uint64(high), "right"):
            places = written.searchsorted(addresses).clip(max=len(written) - 1)
            if ((written[places] == addresses) & (writers[places] != program)).any():
                return True
    return False
