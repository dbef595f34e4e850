"""The online softmax, and its splits over a long context, that all attention kernels share."""

from __future__ import annotations

from collections.abc import Callable

import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from stoker.ops.triton.kernel import inline
from stoker.ops.triton.numbers import dot


@inline
def split_range(length: tensor, KEYS: constexpr) -> tuple[tensor, tensor]:
    """Returns the range of keys in this program's split: whole tiles, and at least two."""
    tiles = tl.maximum((length + KEYS * tl.num_programs(2) - 1) // (KEYS * tl.num_programs(2)), 2)
    begin = tl.program_id(2) * tiles * KEYS
    return begin, tl.minimum(begin + tiles * KEYS, length)


@inline
def online_softmax_step(
    scores: tensor, values: tensor, best: tensor, total: tensor, result: tensor
) -> tuple[tensor, tensor, tensor]:
    """Adds a tile of keys to the running maximum, sum of weights and unnormalised result."""
    top = tl.maximum(best, tl.max(scores, 1))
    weights = tl.exp(scores - top[:, None])
    rescale = tl.exp(best - top)
    result = dot(weights.to(values.dtype), values, result * rescale[:, None])
    return top, total * rescale + tl.sum(weights, 1), result


@inline
def sliced_scores(query: tensor, keys: tensor, SLICES: constexpr) -> tensor:
    """Returns query @ keys.T, with the head dimension cut into SLICES.

    Each warp then holds one slice of the operands, and not their full width.
    """
    if SLICES == 1:
        scores = dot(query, tl.trans(keys))
    else:
        WIDTH: constexpr = query.shape[1] // SLICES
        left = tl.permute(tl.reshape(query, (query.shape[0], SLICES, WIDTH)), (1, 0, 2))
        right = tl.permute(tl.reshape(keys, (keys.shape[0], SLICES, WIDTH)), (1, 2, 0))
        scores = tl.sum(dot(left, right), 0)
    return scores


@inline
def store_split(
    out: tensor,
    out_stride: tensor,
    log_sums: tensor,
    log_sums_stride: tensor,
    row: tensor,
    head: tensor,
    heads: tensor,
    wanted: tensor,
    best: tensor,
    total: tensor,
    result: tensor,
    DIM: constexpr,
) -> None:
    """Stores this split's results and log-sum-exps, side by side with the other splits'."""
    head += tl.program_id(2) * heads
    if log_sums is not None:
        tl.store(log_sums + row * log_sums_stride + head, best + tl.log(total), wanted)
    wanted &= (total != 0) | (tl.num_programs(2) == 1)  # the merge skips an empty part
    column = tl.arange(0, result.shape[1])[None, :]
    result /= tl.where(total == 0, 1.0, total)[:, None]
    out += (row * out_stride + head * DIM)[:, None] + column
    tl.store(out, result, wanted[:, None] & (column < DIM))


def split_buffers(
    allocate: Callable[..., Tensor],
    out: Tensor,
    log_sums: Tensor | None,
    items: int,
    splits: int,
    dim: int,
) -> tuple[Tensor, Tensor | None]:
    """Returns where the splits store their results and log-sum-exps."""
    if splits == 1:
        return out, log_sums
    return allocate(items, splits * out.shape[1]), allocate(items, splits * out.shape[1] // dim)
