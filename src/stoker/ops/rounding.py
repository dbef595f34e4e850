"""Quantises float weights in torch, in groups of one span, for the `torch` and `triton` backends.

These are the references of csrc/kernels/layouts/quantise.h and fit.h, and give the same levels.
"""

import itertools
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from stoker.ops.layouts import SPAN, Layout

# Scales and minimums are whole numbers up to this, which a row's two super-scales multiply.
LARGEST_FACTOR = 127
# A row's largest weight is this many super-minimums. That lets the largest scale's levels reach
# from that weight to its negative.
UNITS_IN_PEAK = 118
# How far a span's least or greatest weight is tried beyond the last level, in levels.
OVERHANGS = (-0.375, 0.125, 0.625)


class Rounded(NamedTuple):
    """Quantised rows, all in fp32. The last three fields are None in a symmetric layout."""

    levels: Tensor  # [rows, spans, 32], unsigned
    scales: Tensor  # [rows, spans]
    minimums: Tensor | None = None
    super_scales: Tensor | None = None  # [rows, 1]
    super_minimums: Tensor | None = None

    def weights(self, layout: Layout) -> Tensor:
        """Returns what the levels stand for, as [rows, inputs padded to whole spans]."""
        levels, scales, minimums, super_scales, super_minimums = self
        if minimums is None or super_scales is None or super_minimums is None:
            return ((levels - (1 << (layout.bits - 1))) * scales[..., None]).flatten(1)
        scaled = levels * (scales * super_scales)[..., None]
        return (scaled + (minimums * super_minimums)[..., None]).flatten(1)


def quantise(
    weights: Tensor, layout: Layout, importance: Tensor | None, peaks: Tensor | None
) -> Rounded:
    """`weights` is [rows, inputs] in fp32. `Floats` in rows.py describes the last two arguments."""
    if not layout.minimums:
        return fit_symmetrically(weights, layout.bits)
    if importance is None:
        importance = torch.ones_like(weights[0])
    if peaks is None:
        peaks = weights.abs().amax(1)
    return fit_with_minimums(weights, layout.bits, importance, peaks)


def fit_symmetrically(weights: Tensor, bits: int) -> Rounded:
    """Maps each span's value of largest magnitude to the negative side, which has more levels."""
    middle = 1 << (bits - 1)
    spans = _spans(weights)
    low = spans.amin(-1)
    high = spans.amax(-1)
    # The divisor is a tensor because a GPU divides by a Python number through its reciprocal.
    scales = _as_bfloat16(torch.where(high > -low, high, low) / weights.new_tensor(0.5 - middle))
    levels = _nearest(spans * _inverse_or_zero(scales)[..., None], -middle, middle - 1) + middle
    return Rounded(levels, scales + spans.abs().amax(-1) * 0)  # A broken weight gives NaN.


def fit_with_minimums(weights: Tensor, bits: int, importance: Tensor, peaks: Tensor) -> Rounded:
    """Searches for each span's scale and minimum with the least squared error, by importance.

    The search counts in a row's super-minimums. It finds the best line from levels to values, and
    then tries the scales and minimums on either side of that line's which a byte can hold.
    """
    top = (1 << bits) - 1
    step = 2.0 ** (1 - bits)  # the super-scale, in super-minimums
    unit = (_as_bfloat16(peaks * (1 / UNITS_IN_PEAK)) + peaks * 0)[:, None]  # NaN in a broken row
    # From here on, the first dimension is the input within its span.
    values = _spans(weights * _inverse_or_zero(unit)).permute(2, 0, 1).contiguous()
    importance = _spans(importance[None]).permute(2, 0, 1).contiguous()
    mean = _sum_of_span(values * importance) / _sum_of_span(importance)
    slope, mean_level = _best_line(values, importance, mean, top)

    best = torch.stack([torch.full_like(mean, step), torch.zeros_like(mean)])
    least_error = torch.full_like(mean, torch.inf)
    for scale_side, minimum_side in itertools.product((-0.5, 0.5), repeat=2):
        scale = _nearest(slope / step + scale_side, 1, LARGEST_FACTOR) * step
        minimum = _nearest(
            mean - mean_level * scale + minimum_side, -LARGEST_FACTOR, LARGEST_FACTOR
        )
        above = values - minimum
        miss = _nearest(above * (1 / scale), 0, top) * scale - above
        error = _sum_of_span(miss * miss * importance)
        is_better = error < least_error
        best = torch.where(is_better, torch.stack([scale, minimum]), best)
        least_error = torch.where(is_better, error, least_error)

    scale, minimum = best
    levels = _nearest((values - minimum) * (1 / scale), 0, top).permute(1, 2, 0)
    return Rounded(levels, scale / step, minimum, _as_bfloat16(unit * step), unit)


def _best_line(values: Tensor, importance: Tensor, mean: Tensor, top: int) -> tuple[Tensor, Tensor]:
    """Tries each pair of overhangs, and fits a least-squares line to the levels that it gives.

    Returns the best line's slope, and the mean level, at which it passes through the mean value.
    """
    low = values.amin(0)
    places = (values - low) * _inverse_or_zero(values.amax(0) - low)
    deviations = (values - mean) * importance
    total = _sum_of_span(importance)
    best = mean.new_zeros(2, *mean.shape)
    most_explained = torch.zeros_like(mean)
    for below, above in itertools.product(OVERHANGS, repeat=2):
        levels = _nearest(places * (top + below + above) - below, 0, top)
        weighed = levels * importance
        level_sum = _sum_of_span(weighed)
        products = _sum_of_span(deviations * levels)
        mean_level = level_sum / total
        # The variance is 0, and so are the products, if all the levels are the same.
        slope = products / (_sum_of_span(weighed * levels) - level_sum * mean_level).clamp(min=0.5)
        explained = slope * products
        is_better = explained > most_explained
        best = torch.where(is_better, torch.stack([slope, mean_level]), best)
        most_explained = torch.where(is_better, explained, most_explained)
    return best[0], best[1]


def _spans(rows: Tensor) -> Tensor:
    return pad(rows, (0, -rows.shape[1] % SPAN)).reshape(len(rows), -1, SPAN)


def _sum_of_span(terms: Tensor) -> Tensor:
    """Sums the first dimension in the kernel's order, so that close candidates rank alike."""
    while len(terms) > 1:
        lower, upper = terms.chunk(2)
        terms = lower + upper
    return terms[0]


def _nearest(values: Tensor, least: int, most: int) -> Tensor:
    return values.nan_to_num(least).clamp(least, most).round()


def _inverse_or_zero(values: Tensor) -> Tensor:
    return torch.where(values.abs() < 1e-37, 0, 1 / values)


def _as_bfloat16(values: Tensor) -> Tensor:
    return values.bfloat16().float()
