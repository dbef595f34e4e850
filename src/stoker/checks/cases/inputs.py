"""What each op needs of its inputs, beyond the normal noise that every float array starts with.

Indices must be valid. Where an op chooses among values, no two may be so close that rounding could
change the choice, or a sound kernel would differ from its reference.
"""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stoker.checks.cases.adapters import choose_slots
from stoker.checks.cases.values import Random
from stoker.contract.settings import PAGE_TOKENS
from stoker.ops.interface import Adapters, Projection

# An op's arguments by name. Arrays are NumPy views, and matrices and caches stay traced.
Arguments = SimpleNamespace

LARGEST_POSITION = 300_000
LIKELY_TOKENS = 12
LOOK_AHEAD_RUN = 11
LONGEST_ENCODED = 1100  # tokens; the reference takes time by the square of this


def prepare(op: str, random: Random, arguments: Arguments) -> None:
    """Overwrites the arrays that cannot be noise."""
    if op in _PREPARERS:
        _PREPARERS[op](random, arguments)
    for value in vars(arguments).values():
        adapters = value.adapters if isinstance(value, Projection) else value
        if isinstance(adapters, Adapters):
            choose_slots(random, adapters)


def erase_undefined(op: str, arguments: Arguments) -> None:
    """Zeroes what the op may leave in any state, so that results can be compared whole."""
    if op == "rotate_and_cache":
        arguments.heads[:, -arguments.cache.heads * arguments.head_dim :] = 0
    elif op in ("select_tokens", "narrow_selection"):
        positions, lasts = arguments.out if op == "select_tokens" else arguments.own
        positions[np.arange(positions.shape[1]) > lasts] = 0


def whole_numbers(values: NDArray[Any]) -> NDArray[Any]:
    """Rounds to integers, whose products are exact in every dtype and so rank alike."""
    return np.asarray(np.rint(values) + 0.0)  # the sum turns -0.0 into 0.0


def _shuffled_rows(random: Random, values: NDArray[Any], rows: int) -> NDArray[Any]:
    return random.permuted(np.tile(values, (rows, 1)), axis=1)


def _embed(random: Random, arguments: Arguments) -> None:
    """Includes a few tokens outside the table, as another rank's are under tensor parallelism."""
    tokens = arguments.tokens
    height = arguments.table.shape.outputs
    tokens[:] = arguments.first + random.integers(0, height + height // 8, len(tokens))
    tokens[0] = arguments.first + height - 1


def _gather(random: Random, arguments: Arguments) -> None:
    arguments.sources[:] = random.integers(0, len(arguments.x), len(arguments.sources))


def _mean_rows(random: Random, arguments: Arguments) -> None:
    arguments.spans[:] = np.sort(random.integers(0, len(arguments.x) + 1, arguments.spans.shape))
    arguments.spans[0] = 0, len(arguments.x)


def _encoder_attention(random: Random, arguments: Arguments) -> None:
    """Halves the lengths from one sequence to the next, so that there are long and short ones."""
    starts = arguments.query_starts
    rows = len(arguments.queries)
    starts[0] = 0
    for sequence in range(1, len(starts)):
        left = rows - starts[sequence - 1]
        starts[sequence] = starts[sequence - 1] + min(-(-left // 2), LONGEST_ENCODED)
    starts[-1] = rows


def _clamp(random: Random, arguments: Arguments) -> None:
    """Leaves about a third of the values below the bounds, and a third above."""
    arguments.bounds[:] = -0.4, 0.5


def _rope_angles(random: Random, arguments: Arguments) -> None:
    arguments.positions[:] = random.integers(0, LARGEST_POSITION, len(arguments.positions))
    arguments.frequencies[:] = np.geomspace(1, 1e-6, len(arguments.frequencies))


def _scale_by_position(random: Random, arguments: Arguments) -> None:
    arguments.positions[:] = random.integers(0, LARGEST_POSITION, len(arguments.positions))


def _soft_cap(random: Random, arguments: Arguments) -> None:
    arguments.x *= arguments.cap  # The cap would hardly change smaller values.


def _attention(random: Random, arguments: Arguments) -> None:
    """Lets the rows of every other run of positions see to the end of that run."""
    if arguments.options.look_ahead is not None:
        runs = arguments.batch.positions // LOOK_AHEAD_RUN
        arguments.options.look_ahead[:] = np.where(runs % 2, (runs + 1) * LOOK_AHEAD_RUN - 1, 0)


def _slots(random: Random, arguments: Arguments) -> None:
    """Gives the slots of a prompt in shuffled pages. Its second page is another rank's."""
    rows = np.arange(len(arguments.slots))
    pages = random.permutation(-(-len(rows) // PAGE_TOKENS))
    arguments.slots[:] = pages[rows // PAGE_TOKENS] * PAGE_TOKENS + rows % PAGE_TOKENS
    arguments.slots[PAGE_TOKENS : 2 * PAGE_TOKENS] = -1


def _select_tokens(random: Random, arguments: Arguments) -> None:
    arguments.queries[:] = whole_numbers(arguments.queries)
    if arguments.weights is not None:
        arguments.weights[:] = whole_numbers(2 * arguments.weights)


def _narrow_selection(random: Random, arguments: Arguments) -> None:
    """Gives each rank its candidates, and makes this rank's selection match its own."""
    positions, lasts = arguments.own
    pool = arguments.pool
    budget = positions.shape[1] // pool
    for row, candidates in enumerate(arguments.candidates):
        for rank, (scores, indices) in enumerate(candidates.reshape(-1, 2, budget)):
            count = budget if row % 4 < 3 else int(random.integers(budget + 1))
            pools = np.cumsum(random.integers(1, 4, count))
            scores[:count] = random.integers(0, budget, count)
            indices[:count] = pools
            scores[count:] = indices[count:] = -1
            if rank == arguments.rank:
                whole = (pools[:, None] * pool + np.arange(pool)).reshape(-1)
                unfinished = 4 * budget * pool + np.arange(row % pool)
                tokens = np.concatenate([whole, unfinished])
                positions[row, : len(tokens)] = tokens
                lasts[row] = len(tokens) - 1


def _indexed_attention(random: Random, arguments: Arguments) -> None:
    """Selects single tokens in every other row, and in the rest runs of four, as indexers do."""
    _sparse_attention(random, arguments)
    positions, _ = arguments.selection
    places = np.arange(positions.shape[1])
    num_runs = -(-len(places) // 4)
    for row in range(0, len(positions), 2):
        runs_seen = (int(arguments.batch.positions[row]) + 1) // 4
        if runs_seen >= num_runs:
            positions[row] = places // 4 * runs_seen // num_runs * 4 + places % 4


def _match_streams(random: Random, arguments: Arguments) -> None:
    """Keeps the scores away from zero, where the root would magnify any rounding."""
    width = arguments.values.shape[1]
    signs = random.choice([-1.0, 1.0], (len(arguments.keys), arguments.keys.shape[1] // width))
    arguments.keys[:] = arguments.queries * signs.repeat(width, axis=1) / np.sqrt(width)


def _sparse_attention(random: Random, arguments: Arguments) -> None:
    """Selects as many tokens as each row may have, spread evenly over its context."""
    positions, lasts = arguments.selection
    seen = arguments.batch.positions[:, None].astype(np.int64) + 1
    counts = np.minimum(seen, positions.shape[1])
    places = np.arange(positions.shape[1])
    positions[:] = np.where(places < counts, places * seen // counts, 0)
    lasts[:] = counts - 1


def _latent_attention(random: Random, arguments: Arguments) -> None:
    if arguments.selection is not None:
        _sparse_attention(random, arguments)


def _delta_rule(random: Random, arguments: Arguments) -> None:
    """Makes the decay slow, so that an error in the state still shows many tokens later."""
    rates, biases, _ = arguments.decay
    rates[:] = random.uniform(0.5, 2, len(rates))
    biases -= 4


def _selective_scan(random: Random, arguments: Arguments) -> None:
    """Makes the decay slow, so that an error in the state still shows many tokens later."""
    rates = arguments.constants.rates
    rates[:] = random.uniform(0.01, 0.1, len(rates))


def _gated_norm(random: Random, arguments: Arguments) -> None:
    if arguments.mean_squares is not None:
        arguments.mean_squares[:] = random.uniform(0.2, 2, arguments.mean_squares.shape)


def _route(random: Random, arguments: Arguments) -> None:
    """Spaces the experts' scores evenly, in a new order for each row."""
    rows, experts = arguments.logits.shape
    if arguments.bias is None:
        arguments.logits[:] = _shuffled_rows(random, np.linspace(-3, 3, experts), rows)
        return
    arguments.bias[:] = random.uniform(-0.2, 0.2, experts)
    scores = _shuffled_rows(random, np.linspace(0.3, 0.7, experts), rows)
    # Sums of evenly spaced scores tie, so each group is moved by its own fraction of the spacing.
    num_groups = arguments.options.num_groups
    groups = np.arange(experts) * num_groups // experts
    weights = scores + groups * 0.1 / (experts * num_groups) - arguments.bias
    logits = np.log(weights / (1 - weights))
    if cap := arguments.options.soft_cap:
        logits = cap * np.arctanh(np.clip(logits / cap, -0.99, 0.99))
    arguments.logits[:] = logits


def _moe(random: Random, arguments: Arguments) -> None:
    """Includes a few experts outside the matrices, as under expert parallelism."""
    rows, top_k = arguments.experts.shape
    num_local_experts = arguments.down.shape.experts
    candidates = arguments.first + np.arange(max(top_k, num_local_experts + num_local_experts // 8))
    arguments.experts[:] = _shuffled_rows(random, candidates, rows)[:, :top_k]
    if not (arguments.experts[0] < arguments.first + num_local_experts).any():
        arguments.experts[0, 0] = arguments.first
    arguments.weights[:] = random.uniform(0.3, 1, (rows, top_k))


def _reweigh(random: Random, arguments: Arguments) -> None:
    arguments.tokens[:] = random.permutation(len(arguments.logits))[: len(arguments.tokens)]


def _sample(random: Random, arguments: Arguments) -> None:
    """Gives a few tokens nearly all the mass, so that a draw is unlikely to fall on a boundary."""
    for logits in arguments.logits:
        logits[random.integers(0, len(logits), LIKELY_TOKENS)] += 30


def _score(random: Random, arguments: Arguments) -> None:
    arguments.tokens[:] = random.integers(0, arguments.logits.shape[1], len(arguments.tokens))


def _process_logits(random: Random, arguments: Arguments) -> None:
    _sample(random, arguments)
    _score(random, arguments)


_PREPARERS: dict[str, Callable[[Random, Arguments], None]] = {
    "embed": _embed,
    "gather": _gather,
    "mean_rows": _mean_rows,
    "encoder_attention": _encoder_attention,
    "clamp": _clamp,
    "rope_angles": _rope_angles,
    "scale_by_position": _scale_by_position,
    "soft_cap": _soft_cap,
    "attention": _attention,
    "write_cache": _slots,
    "rotate_and_cache": _slots,
    "write_rows": _slots,
    "select_tokens": _select_tokens,
    "narrow_selection": _narrow_selection,
    "indexed_attention": _indexed_attention,
    "match_streams": _match_streams,
    "sparse_attention": _sparse_attention,
    "latent_attention": _latent_attention,
    "delta_rule": _delta_rule,
    "selective_scan": _selective_scan,
    "gated_norm": _gated_norm,
    "route": _route,
    "moe": _moe,
    "reweigh": _reweigh,
    "sample": _sample,
    "process_logits": _process_logits,
    "score": _score,
}
