"""A prefill searches for its pools through bounds, and must select what a scan of them all does."""

import numpy as np
import pytest

from stoker.contract.settings import PAGE_TOKENS
from stoker.ops.interface import Batch, Selection, row_bytes
from stoker.ops.native import NativeOps
from support.kernels.comparison import agree, normal, put
from support.marks import full

ROWS = 9


def select(ops, keys, queries, weights, budget, *, together=True, fp8=False):
    """Returns the last rows' selections and candidates, with pools of one token.

    Rows that are `together` in one sequence search, if they see 2,048 pools. Rows apart scan.
    """
    (length, dim), rows = keys.shape, len(queries)
    pages = -(-length // PAGE_TOKENS)
    table = np.random.default_rng(0).permutation(pages)
    slots = (table[:, None] * PAGE_TOKENS + np.arange(PAGE_TOKENS)).reshape(-1)[:length]
    memory = np.full((pages, PAGE_TOKENS * row_bytes(dim, ops.dtype, fp8)), 0xFF)
    cache = ops.row_cache(put(ops, memory, "uint8"), dim, fp8=fp8)
    ops.write_rows(cache, put(ops, keys), put(ops, slots, "int32"))
    starts = [0, rows] if together else range(rows + 1)
    arrays = range(length - rows, length), [-1] * rows, starts, [table] * rows, range(rows)
    batch = Batch(*(put(ops, each, "int32") for each in arrays))
    chosen = Selection(*(put(ops, np.zeros((rows, width)), "int32") for width in (budget, 1)))
    candidates = put(ops, np.zeros((rows, 2 * budget)))
    weights = None if weights is None else put(ops, weights)
    ops.select_tokens(
        chosen, put(ops, queries.reshape(rows, -1)), weights, cache, batch, candidates
    )
    return np.hstack([*chosen, candidates])


def inputs(kind, length, heads, dim):
    keys, queries = normal(length, dim), normal(ROWS, heads, dim, seed=1)
    weights = normal(ROWS, heads, seed=2)
    match kind:
        case "unweighted":
            weights = None
        case "negative weights":
            weights = -np.abs(weights)
        case "positive weights":
            weights = np.abs(weights)
        case "huge keys":
            keys[::97] *= np.geomspace(1e15, 1e37, len(keys[::97]))[:, None]
        case "ties":
            keys = keys[np.arange(length) % 50]
        case "near ties":  # Keys differ by about as much as rounding them to 8 bits does.
            keys, weights = keys[0] + 0.01 * keys, np.abs(weights)
        case "any scale":
            keys *= 10 ** normal(length, 1, seed=3).clip(-3, 3)
            queries *= np.geomspace(1e-25, 1e20, ROWS)[:, None, None]
        case "tiny keys":
            keys *= 1e-24
        case "zeros":
            keys[: length - 20], queries[0], weights[1] = 0, 0, 0
        case "not finite":
            keys[5, 1], keys[700, 2], keys[900, 3] = np.nan, np.inf, -np.inf
            queries[1, 2, 3], weights[2, 0], weights[3, 1] = np.nan, np.nan, -np.inf
    return keys, queries, weights


KINDS = [
    *("normal", "unweighted", "negative weights", "ties", "near ties"),
    *("any scale", "tiny keys", "zeros", "not finite"),
    *("positive weights", "huge keys"),
]


def assert_same_together_and_apart(ops, arrays, budget, fp8=False):
    searched, scanned = (
        select(ops, *arrays, budget, together=together, fp8=fp8) for together in (True, False)
    )
    np.testing.assert_array_equal(searched, scanned)


@pytest.mark.parametrize("kind", KINDS)
def test_a_search_selects_what_a_scan_does(kernels, kind):
    ops = NativeOps("bfloat16", 1, kernels)
    assert_same_together_and_apart(ops, inputs(kind, 2203, 32, 128), budget=20)


@pytest.mark.parametrize(
    "query, winner, loser",
    [
        pytest.param((0, 1), (127, 0.45), (0, 0.45), id="the winners round to zero"),
        pytest.param((127, 0.45), (0, 1), (0.45, 0), id="the query rounds to zero"),
        pytest.param((1, 1), (1, 1), (128, 0), id="the largest products of levels"),
        pytest.param((-1, -1), (-1, -1), (-128, 0), id="the same, negated"),
    ],
)
def test_a_bound_holds_at_its_worst(kernels, query, winner, loser):
    """Each vector is given as its first input, and the value of the other 127.

    The losers score just below the winners, so a winner whose bound is too low is never scored.
    """

    def vector(first, rest):
        return np.array([first] + [rest] * 127, np.float32)

    keys = np.linspace(0.9, 0.97, 2203)[:, None] * vector(*loser)
    winners = np.arange(5, 2000, 100)
    keys[winners] = vector(*winner)
    queries = np.tile(vector(*query), (ROWS, 32, 1))
    found = select(NativeOps("bfloat16", 1, kernels), keys, queries, None, len(winners))
    assert (found[:, : len(winners)] == winners).all()


@pytest.mark.parametrize(
    "length, heads, dim, budget, fp8",
    [
        (2052, 13, 21, 1, False),  # Only the last five rows have enough pools to search.
        (2500, 8, 40, 150, True),
        full(25_000, 32, 128, 512, False),
        full(9000, 64, 1024, 64, False),
    ],
)
def test_searches_of_other_shapes(native_ops, length, heads, dim, budget, fp8):
    assert_same_together_and_apart(native_ops, inputs("normal", length, heads, dim), budget, fp8)


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("hopeless", [[0, 3, 4, 39], range(5, 40)], ids=["a few", "most"])
def test_rows_whose_bounds_rule_nothing_out_are_scanned(kernels, hopeless, threads):
    """A query that is not finite gives every pool the highest bound."""
    keys, queries, weights = normal(2203, 16), normal(40, 8, 16, seed=1), normal(40, 8, seed=2)
    queries[list(hopeless), 0, 0] = np.inf
    ops = NativeOps("bfloat16", threads, kernels)
    assert_same_together_and_apart(ops, (keys, queries, weights), budget=20)


@pytest.mark.parametrize("together", [True, False])
@pytest.mark.parametrize("budget", [3, 140, 200])
def test_long_contexts_match_the_twin(kernels, budget, together):
    """Whole numbers make scores exact, and full of ties."""
    arrays = [each.round() for each in inputs("normal", 2300, 9, 8)]
    ops = NativeOps("bfloat16", 3, kernels)
    agree(ops, lambda ops: select(ops, *arrays, budget, together=together), products=False)


@pytest.mark.parametrize("heads, dim", [(32, 128), (64, 24)])
def test_a_decode_has_the_scores_of_a_prefill(native_ops, heads, dim):
    """The context is too short for a search, and a single row may read its keys in place."""
    assert_same_together_and_apart(native_ops, inputs("normal", 333, heads, dim), budget=330)


def test_any_number_of_threads_selects_the_same(kernels):
    arrays = inputs("normal", 4500, 16, 32)
    one, *others = (select(NativeOps("bfloat16", n, kernels), *arrays, 70) for n in (1, 4, 64))
    assert all(np.array_equal(one, other) for other in others)
