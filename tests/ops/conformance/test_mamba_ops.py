"""The kernels of Mamba-2 and of short convolutions against the torch reference."""

import numpy as np
import pytest

from stoker.ops.interface import ScanConstants, scan_state_floats
from support.kernels.cases import convolve, scan
from support.kernels.comparison import Guarded, agree, normal, put
from support.kernels.sequences import PagedSequences


@pytest.mark.parametrize("has_bias, with_silu", [(True, True), (True, False), (False, False)])
def test_convolve_with_a_bias_or_without_the_silu(plain_ops, has_bias, with_silu):
    options = {"has_bias": has_bias, "with_silu": with_silu, "lengths": [2, 13]}
    agree(plain_ops, lambda ops: convolve(ops, 531, 3, chunk=5, **options))


@pytest.mark.parametrize(
    "groups, heads, head_dim, state_size",
    [(1, 1, 1, 1), (2, 4, 21, 19), (1, 2, 64, 128), (1, 1, 80, 256)],
)
def test_selective_scan(plain_ops, groups, heads, head_dim, state_size):
    """The last step of the longest sequence is short, so a GPU's two kernels share its state."""
    shape = groups, heads, head_dim, state_size
    agree(plain_ops, lambda ops: scan(ops, *shape, chunk=35, lengths=[1, 6, 75]))


def test_selective_scan_with_limits_on_its_steps(ops):
    agree(ops, lambda ops: scan(ops, 1, 2, 8, 8, chunk=20, limits=(0.1, 0.7), lengths=[23]))


@pytest.mark.parametrize("tokens", [1, 17])
def test_a_step_is_accurate_however_small_or_large(plain_ops, tokens):
    """With x, B and C all one, and no skip, the first output is the step itself."""
    logits = np.array([-60, -15, -3.4, 0, 3, 200], np.float32)
    heads, traffic = len(logits), PagedSequences([tokens])
    ones, zeros = put(plain_ops, np.ones(heads)), put(plain_ops, np.zeros(heads))
    constants = ScanConstants(rates=ones, biases=zeros, skips=zeros, min_step=0.0, max_step=np.inf)
    states = traffic.states(plain_ops, scan_state_floats(heads, 1, 1))
    xbc = put(plain_ops, np.ones((tokens, heads + 2)))
    steps = put(plain_ops, np.tile(logits, (tokens, 1)))

    def step(out, batch, index):
        plain_ops.selective_scan(out, xbc, steps, constants, 1, states, batch)

    got = traffic.run(plain_ops, tokens, heads, step)[0, 0]
    np.testing.assert_allclose(got, np.logaddexp(0, logits.astype(float)), rtol=2e-5)


@pytest.mark.parametrize("groups, width", [(1, 1), (3, 21), (8, 512), (1, 8192)])
def test_gated_norm(plain_ops, groups, width):
    def case(ops):
        x = Guarded(ops, normal(3, groups * width))
        gate, weight = put(ops, 3 * normal(3, groups * width, seed=1)), normal(groups * width)
        ops.gated_norm(x.out, gate, put(ops, weight), groups, 0.01)
        return x.result()

    agree(plain_ops, case)


def test_the_parts_of_a_group_are_normalised_as_the_whole_is(plain_ops):
    ops = plain_ops
    x, gate, weight = normal(2, 63), 3 * normal(2, 63, seed=1), normal(63)
    whole, parted = Guarded(ops, x), Guarded(ops, x)
    ops.gated_norm(whole.out, put(ops, gate), put(ops, weight), 1, 0.01)

    mean_squares = Guarded(ops, np.zeros((2, 3)))
    parts = [slice(first, first + 21) for first in (0, 21, 42)]
    for index, part in enumerate(parts):
        own = mean_squares.out[:, index : index + 1]
        ops.gated_mean_square(own, parted.out[:, part], put(ops, gate[:, part]))
    for part in parts:
        constants = put(ops, gate[:, part]), put(ops, weight[part])
        ops.gated_norm(parted.out[:, part], *constants, 1, 0.01, mean_squares.out)
    assert (mean_squares.result() > 0).all()
    np.testing.assert_allclose(parted.result(), whole.result(), rtol=1e-5)


@pytest.mark.parametrize("rows, width", [(3, 13), (9, 2048)])
def test_multiply(plain_ops, rows, width):
    x, y = normal(rows, width), normal(rows, width, seed=1)
    product = Guarded(plain_ops, x)
    plain_ops.multiply(product.out, put(plain_ops, y))
    np.testing.assert_array_equal(product.result(), x * y)
