"""Sampling and scoring against the torch reference."""

import numpy as np
import pytest

from stoker.ops.backend import Draw
from stoker.ops.torch import TorchOps
from support.kernels.comparison import normal, put
from support.marks import full


@pytest.mark.parametrize("width", [1, 7, 263, 5001])
def test_sample(plain_ops, width):
    rng = np.random.default_rng(width)
    logits = (3 * normal(300, width)).round(1)  # with ties
    logits[:, 1::5] = -np.inf
    options = ([0, 0.3, 1, 50], [0, 0, 1, 3, 40], [1, 1, 1e-6, 0.31, 0.93], [0, 0, 0.05, 1])
    draws = [
        Draw(*(values[rng.integers(len(values))] for values in options), rng.random())
        for _ in logits
    ]
    reference = TorchOps("float32", 1)
    got, want = (ops.read(ops.sample(put(ops, logits), draws))() for ops in (plain_ops, reference))
    assert got == want


@pytest.mark.parametrize("top_p", [0.05, 0.5, 0.97])
def test_top_p_reaches_into_a_long_tail_of_unlikely_tokens(plain_ops, top_p):
    logits = normal(20, 5001).round(1)
    logits[:, 2500] = 9
    draws = [Draw(1, 0, top_p, 0, (row + 0.5) / 20) for row in range(20)]
    reference = TorchOps("float32", 1)
    got, want = (ops.read(ops.sample(put(ops, logits), draws))() for ops in (plain_ops, reference))
    assert got == want and (len(set(got)) > 1) == (top_p > 0.5)


def test_the_extreme_random_numbers_draw_no_banned_token(plain_ops):
    logits = normal(40, 5001)
    logits[:, :1500] = logits[:, 3500:] = -np.inf
    logits[:, [1500, 3499]] = 3
    draws = [Draw(1, 0, 1, 0, uniform) for uniform in (0, 1 - 2**-53)] * 20
    assert plain_ops.sample(put(plain_ops, logits), draws).tolist() == [1500, 3499] * 20


@pytest.mark.parametrize("width", [37, 2085])
@pytest.mark.parametrize("temperature", [0, 1])
def test_a_broken_row_gives_no_token_and_spares_its_neighbours(plain_ops, temperature, width):
    logits = np.zeros((4, width), np.float32)
    logits[0, -1], logits[1, 3], logits[2], logits[3, 9] = np.nan, np.inf, -np.inf, 99
    for ops in (plain_ops, TorchOps("float32", 1)):
        tokens = ops.sample(put(ops, logits), [Draw(temperature, 0, 1, 0, 0.5)] * 4)
        assert tokens.tolist() == [-1, -1, -1, 9]


@pytest.mark.parametrize("width, best", [(1, 1), (7, 0), (263, 20), (50_001, 5)])
def test_score(plain_ops, width, best):
    def case(ops):
        tokens = put(ops, [0, width // 2, width - 1, 0, -1, width], "int32")
        scores = ops.score(put(ops, (4 * normal(6, width)).round(1)), tokens, best)
        assert scores.ids.shape == (6, 1 + best) and scores.ids[4:, 0].tolist() == [0, width - 1]
        return [ops.read(each)() for each in scores]

    got, want = case(plain_ops), case(TorchOps("float32", 1))
    assert (got[0], got[2]) == (want[0], want[2])
    np.testing.assert_allclose(got[1], want[1], rtol=0, atol=1e-5)


def test_reweigh(plain_ops):
    for ops in (plain_ops, TorchOps("float32", 1)):
        logits = put(ops, [4, -4, 1, 8])
        ops.reweigh(logits, np.array([0, 1, 3]), 2.0, np.array([1, 0, -np.inf], np.float32))
        assert logits.tolist() == [3, -8, 1, -np.inf]


@pytest.mark.parametrize("width", [1, 7, 263, full(50_001)])
def test_process_logits(plain_ops, width):
    rng = np.random.default_rng(width)
    logits = (3 * normal(40, width)).round(1)  # with ties
    logits[:, 1::5] = -np.inf
    options = ([0, 0.3, 1, 50], [0, 0, 1, 3, 40], [1, 1, 1e-6, 0.31, 0.93], [0, 0, 0.05, 1])
    draws = [Draw(*(each[rng.integers(len(each))] for each in options), 0) for _ in logits]

    def case(ops):
        values = put(ops, logits)
        ops.process_logits(values, values, draws, put(ops, [0] * len(draws), "int32"))
        return np.array(ops.read(values)())

    got, want = case(plain_ops), case(TorchOps("float32", 1))
    assert np.isfinite(got[:, 0]).all()  # The sampled token is kept.
    np.testing.assert_allclose(got, want, rtol=1e-6)
