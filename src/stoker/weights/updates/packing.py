"""How a trainer groups an update's tensors into broadcasts, in each of vLLM's three ways.

| Packing | A broadcast holds |
|---|---|
| "none" | One tensor |
| "aligned" | A buffer's worth of one stream, whose tensors start at multiples of 16 bytes |
| "whole" | Whole tensors without gaps, up to the first that makes it larger than the buffer |

vLLM's trainers pack "aligned" from 0.35 on, and "whole" before that.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from stoker.contract.weight_updates import Packing
from stoker.ops.layouts import padded

ALIGNMENT = 16


class Segment(NamedTuple):
    """Bytes of a broadcast that continue one tensor."""

    tensor: int  # its index in the update
    start: int  # within the broadcast
    end: int


def broadcasts(
    sizes: Sequence[int], packing: Packing, buffer_bytes: int
) -> Iterator[list[Segment]]:
    """Yields each broadcast's segments, of which the last ends it. `sizes` are in bytes."""
    if packing == "aligned":
        return _aligned(sizes, buffer_bytes // ALIGNMENT * ALIGNMENT)
    return _whole(sizes, buffer_bytes if packing == "whole" else -1)


def _whole(sizes: Sequence[int], buffer_bytes: int) -> Iterator[list[Segment]]:
    segments: list[Segment] = []
    for tensor, size in enumerate(sizes):
        start = segments[-1].end if segments else 0
        segments.append(Segment(tensor, start, start + size))
        if start + size > buffer_bytes:
            yield segments
            segments = []
    if segments:
        yield segments


def _aligned(sizes: Sequence[int], buffer_bytes: int) -> Iterator[list[Segment]]:
    segments: list[Segment] = []
    for tensor, size in enumerate(sizes):
        left = size
        while left:
            start = padded(segments[-1].end, ALIGNMENT) if segments else 0
            end = min(start + left, buffer_bytes)
            segments.append(Segment(tensor, start, end))
            left -= end - start
            if padded(end, ALIGNMENT) == buffer_bytes:
                yield segments
                segments = []
    if segments:
        yield segments
