"""The Triton backend's sampling and scoring against their references, on rows of many shapes."""

import numpy as np
import pytest
import torch

from stoker.ops.backend import Draw
from stoker.ops.torch import TorchOps
from stoker.ops.triton.logits import scoring
from support.kernels.comparison import normal, put
from support.kernels.triton_backend import triton_ops

pytestmark = pytest.mark.gpu


@pytest.fixture
def ops():
    return triton_ops("float32")


def shaped_row(shape, width):
    row = normal(width)
    if shape == "peaked":  # the three best share a run, as common tokens do
        row *= 2
        row[[11, 13, 12, width // 2, width - 1]] = 20, 19.5, 19, 18, 17
    elif shape == "tied":
        row = (2 * row).round()
        row[[width // 3, width - 1]] = 9
    elif shape == "level":
        row[:] = -3
    elif shape == "banned":  # whole runs too, and fewer are left than top-k asks for
        row[np.arange(width) % 401 != 200] = -np.inf
    elif shape == "vast":
        row *= 1e37
    return row


SHAPES = "peaked", "flat", "tied", "level", "banned", "vast"
FILTERS = [(0, 0, 1, 0), (1, 0, 1, 0), (1, 5, 1, 0), (1, 0, 0.9, 0), (3, 700, 0.6, 0.02)]
MORE_FILTERS = [(0.01, 0, 1, 0), (2, 20, 0.95, 0), (1, 0, 1, 0.1), (50, 0, 0.31, 0.9)]
MORE_FILTERS += [
    (1, 1, 1, 0),
    (1, 0, 1e-60, 0),
    (1, 0, 1, 1),
    (1, 4500, 0.999, 0),
    (9, 10**6, 1, 0),
]


def same_tokens(ops, logits, draws):
    reference = TorchOps("float32", 1)
    got, want = (each.sample(put(each, logits), draws).tolist() for each in (ops, reference))
    assert got == want


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(
    "width, filters",
    [(1003, FILTERS), pytest.param(9001, FILTERS + MORE_FILTERS, marks=pytest.mark.full)],
)
def test_sampling_from_rows_of_each_shape(ops, shape, width, filters):
    draws = [Draw(*each, (0.77 + 0.618 * n) % 1) for n, each in enumerate(filters)]
    same_tokens(ops, [shaped_row(shape, width)] * len(draws), draws)


def test_sampling_among_more_candidates_than_a_block_holds(ops):
    draws = [Draw(2, 4200, 0.999, 0, 0.99), Draw(1, 4150, 1, 0, 0.999)]
    same_tokens(ops, [shaped_row("tied", 4300), shaped_row("level", 4300)], draws)


def test_a_draw_at_either_end_lands_on_a_kept_token(ops):
    ends = [Draw(1, top_k, 1, 0, uniform) for top_k in (0, 2) for uniform in (0, 1 - 1e-12)]
    same_tokens(ops, [shaped_row("banned", 1100)] * 4, ends)


def broken_rows(width):
    logits = normal(4, width)
    logits[0, [3, 200, 290]] = np.inf, -np.nan, np.nan
    logits[1, 130], logits[2:], logits[3, [5, 280]] = np.inf, -np.inf, (1, np.nan)
    return logits


def test_a_row_is_broken_by_any_of_its_runs(ops):
    draws = [Draw(*each, 0.5) for each in FILTERS[:4]]
    assert ops.sample(put(ops, broken_rows(300)), draws).tolist() == [-1] * 4


def same_scores(ops, logits, tokens, best):
    """The reference gets doubles, since its fp32 sum of a long row is the less accurate one."""
    exact = torch.tensor(np.array(logits), dtype=torch.float64), torch.tensor(tokens)
    got = [each.tolist() for each in ops.score(put(ops, logits), put(ops, tokens, "int32"), best)]
    want = [each.tolist() for each in TorchOps("float32", 1).score(*exact, best)]
    assert (got[0], got[2]) == (want[0], want[2])
    np.testing.assert_allclose(got[1], want[1], rtol=1e-6, atol=1e-5)


@pytest.mark.parametrize("best", [4, scoring.MAX_PICKED + 1])
def test_scoring_rows_of_each_shape(ops, best):
    logits = [shaped_row(shape, 1003) for shape in SHAPES]
    same_scores(ops, logits, [12, 2**31 - 1, 1002, 500, 700, -(2**31)], best)


def test_scoring_ranks_nan_first_and_both_zeros_alike(ops):
    same_scores(ops, broken_rows(300), [290, 0, 299, 5], 3)
    same_scores(ops, [[-0.0, 0.0, -0.0]], [1], 5)


@pytest.mark.parametrize("filters", FILTERS[:4])
def test_a_peaked_row_is_settled_without_reading_its_other_runs(ops, monkeypatch, filters):
    """Between the two kernels, a run that cannot matter is filled with logits that would win."""
    row, draws, launch = shaped_row("peaked", 1003), [Draw(*filters, 0.77)], ops._launch
    row[[140, 270]] = 16  # so that five runs stand out
    logits = put(ops, [row])

    def launch_and_spoil(*arguments, **named):
        launch(*arguments, **named)
        logits[:, 5 * 128 : 7 * 128] = 20

    monkeypatch.setattr(ops, "_launch", launch_and_spoil)
    want = TorchOps("float32", 1).sample(torch.tensor(row[None]), draws)
    assert ops.sample(logits, draws).tolist() == want.tolist()


@pytest.mark.full
@pytest.mark.parametrize(
    "shape, width", [("peaked", 151_936), ("flat", 151_936), ("tied", 270_001)]
)
def test_a_row_as_wide_as_a_real_vocabulary(ops, shape, width):
    row, draws = shaped_row(shape, width), [Draw(*each, 0.77) for each in FILTERS]
    same_tokens(ops, [row] * len(draws), draws)
    same_scores(ops, [row], [width - 2], 20)
