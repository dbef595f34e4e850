"""Chooses which of a model's recorded calls to run. They number in the hundreds or thousands."""

from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable
from typing import Any

from stoker.checks.cases.calls import RAGGED_ROWS, Call, TracedArray, TracedBatch, TracedMatrix

QUICK_ROWS = 64  # the reference takes little time for a step of up to this many

VariantsOf = Callable[[Call], Collection[Hashable]]


def at_sizes(calls: Iterable[Call], sizes: Collection[int]) -> list[Call]:
    """Returns each kind of call at these numbers of rows, or at the nearest that it has."""
    by_kind: dict[Hashable, list[Call]] = defaultdict(list)
    for call in calls:
        by_kind[_kind(call)].append(call)
    chosen = [_nearest(alike, rows) for alike in by_kind.values() for rows in sorted(sizes)]
    return list(dict.fromkeys(chosen))


def covering(calls: Iterable[Call], variants_of: VariantsOf, chosen: list[Call]) -> list[Call]:
    """Returns `chosen`, plus as many cheap calls as it takes to launch every kernel variant."""
    covered = {variant for call in chosen for variant in variants_of(call)}
    added = []
    for call in sorted(calls, key=_preference):
        variants = variants_of(call)
        if not covered.issuperset(variants):
            covered.update(variants)
            added.append(call)
    # Calls of one kind stay together, so that their weights are made once.
    places = {kind: place for place, kind in enumerate(dict.fromkeys(map(_kind, calls)))}
    return sorted([*chosen, *added], key=lambda call: (places[_kind(call)], call.rows))


def for_a_first_start(calls: list[Call], variants_of: VariantsOf) -> list[Call]:
    """Returns a small set of calls that still gives work to every variant.

    A prompt also launches the kernels for decodes, but gives them no work. So where a step can hold
    only one sequence, a step of one row is added.
    """
    unmixed = [
        call
        for call in calls
        if any(batch.sequences == 1 for batch in call.arguments_of(TracedBatch))
    ]
    return covering(calls, variants_of, at_sizes(unmixed, {1}))


def _nearest(calls: list[Call], rows: int) -> Call:
    return min(calls, key=lambda call: abs(call.rows - rows))


def _preference(call: Call) -> tuple[int, int]:
    """Returns a sort key that puts ragged steps and small matrices first, as the best value."""
    rows = call.rows
    distance = abs(rows - RAGGED_ROWS) if rows <= QUICK_ROWS else rows
    return distance, sum(matrix.nbytes for matrix in call.arguments_of(TracedMatrix))


def _kind(call: Call) -> Hashable:
    """Returns what a call has in common with the same call in a step of another size."""

    def without_rows(traced: Any) -> Any:
        match traced:
            case TracedArray(shape=(length,)):
                return traced._replace(shape=(0 if traced.dtype == "int32" else length,))
            case TracedArray(shape=(_, width)):
                return traced._replace(shape=(0, width))
            case TracedMatrix():
                return traced.shape, traced.distinct_parts
            case TracedBatch():
                return traced.sequences
        return traced

    arguments = call.map_arguments(without_rows)
    for varying in ("workspace", "draws"):
        arguments.pop(varying, None)
    return call.op, *arguments.values()
