"""The options of `route`, `moe` and `Glu` against the reference, on ragged sizes and real ones."""

import numpy as np
import pytest

from stoker.ops.interface import RELU2, Glu, SigmoidRouting
from stoker.ops.torch import TorchOps
from support.kernels.comparison import Guarded, agree, matrix, normal, put

GPT_OSS = Glu(limit=1.5, slope=1.702, up_offset=1.0)
GLUS = pytest.mark.parametrize("glu", [GPT_OSS, RELU2], ids=["gpt-oss", "relu2"])


def routed(ops, logits, top_k, *, renormalise=True, bias=None, scales=None, **options):
    """Returns each row's experts, and then their weights."""
    rows = len(logits)
    chosen = ops.buffer((rows, top_k), "int32")
    weights = Guarded(ops, np.zeros((rows, top_k)))
    bias, scales = (None if each is None else put(ops, each) for each in (bias, scales))
    logits = put(ops, logits)
    ops.route(chosen, weights.out, logits, renormalise, bias, scales, SigmoidRouting(**options))
    return np.array(chosen.tolist()), weights.result()


def assert_routes_as_the_reference(ops, logits, top_k, **arguments):
    chosen, weights = routed(ops, logits, top_k, **arguments)
    want_chosen, want_weights = routed(TorchOps("float32", 1), logits, top_k, **arguments)
    np.testing.assert_array_equal(chosen, want_chosen)
    np.testing.assert_allclose(weights, want_weights, atol=1e-5)


@pytest.mark.parametrize(
    "experts, top_k, groups, kept", [(6, 2, 3, 1), (15, 6, 5, 2), (12, 3, 3, 3), (256, 8, 8, 4)]
)
def test_routing_within_groups(plain_ops, experts, top_k, groups, kept):
    """The bias makes scores negative, so an expert that is left out must rank below zero too."""
    options = {"bias": normal(experts) / 4 - 2, "num_groups": groups, "top_groups": kept}
    assert_routes_as_the_reference(plain_ops, normal(9, experts), top_k, **options)


def test_a_group_ranks_by_its_best_two_and_the_earlier_wins_a_tie(plain_ops):
    logits = [[3, -9, -9, 1, 1, -9, 1, -9, 1]]
    chosen, _ = routed(plain_ops, logits, 2, bias=np.zeros(9), num_groups=3, top_groups=1)
    assert chosen.tolist() == [[3, 4]]


def test_routing_nan_within_groups_still_names_real_experts(plain_ops):
    logits = np.full((1, 6), np.nan)
    chosen, _ = routed(plain_ops, logits, 3, bias=np.zeros(6), num_groups=3, top_groups=2)
    assert len(named := {*chosen[0]}) == 3 and named <= {*range(6)}


@pytest.mark.parametrize("experts, top_k", [(7, 3), (128, 8)])
@pytest.mark.parametrize("option", ["eps", "soft_cap", "scales", "softmax scales"])
def test_routing_weights(plain_ops, experts, top_k, option):
    bias, scales = normal(experts, seed=1) / 4, normal(experts, seed=2)
    arguments = {
        "eps": {"bias": bias, "eps": 0.25},
        "soft_cap": {"bias": bias, "soft_cap": 1.5, "renormalise": False},
        "scales": {"bias": bias, "scales": scales},
        "softmax scales": {"scales": scales},
    }
    assert_routes_as_the_reference(plain_ops, 2 * normal(9, experts), top_k, **arguments[option])


@GLUS
@pytest.mark.parametrize("rows, outputs, inputs", [(1, 7, 48), (13, 70, 530)])
def test_a_dense_product_takes_the_activation(ops, glu, rows, outputs, inputs):
    height = 2 * outputs if glu.is_gated else outputs

    def case(ops):
        out = Guarded(ops, normal(rows, outputs))
        weights = matrix(ops, 2 * normal(1, height, inputs) / inputs**0.5, gated=glu.is_gated)
        x, bias = put(ops, normal(rows, inputs)), put(ops, normal(height))
        ops.linear(out.out, x, weights, bias, 0.5, True, glu)
        return out.result()

    agree(ops, case)


def biased_experts(ops, glu, *, rows, width, inner):
    """This rank has experts 2 to 4, and rows also choose 1 and 5."""
    rng = np.random.default_rng(0)
    chosen = np.array([1 + rng.permutation(5)[:3] for _ in range(rows)])
    height = 2 * inner if glu.is_gated else inner
    out = Guarded(ops, normal(rows, width))
    ops.moe(
        out.out,
        put(ops, normal(rows, width, seed=1)),
        experts=put(ops, chosen, "int32"),
        weights=put(ops, normal(rows, 3)),
        gate_up=matrix(ops, normal(3, height, width) / width**0.5, gated=glu.is_gated),
        down=matrix(ops, normal(3, width, inner) / inner**0.5),
        workspace=ops.buffer((rows, 3 * (inner + width))),
        scale=0.3,
        first=2,
        glu=glu,
        gate_up_bias=put(ops, normal(3 * height)),
        down_bias=put(ops, normal(3 * width, seed=1)),
    )
    return out.result()


@GLUS
# On a GPU, the last two split the sums of the first product and of the second.
@pytest.mark.parametrize("rows, width, inner", [(5, 12, 7), (60, 40, 24), (2, 530, 9), (2, 9, 530)])
def test_experts_with_biases(ops, glu, rows, width, inner):
    agree(ops, lambda ops: biased_experts(ops, glu, rows=rows, width=width, inner=inner))


@pytest.mark.full
def test_experts_with_biases_at_a_real_size(plain_ops):
    """These are one rank's channels of gpt-oss, out of eight ranks."""
    agree(plain_ops, lambda ops: biased_experts(ops, GPT_OSS, rows=3, width=2880, inner=360))
