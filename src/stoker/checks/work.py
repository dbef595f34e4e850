"""Counts the bytes and FLOPs that a case needs at least, to place its time on the roofline."""

from typing import NamedTuple

import numpy as np

from stoker.checks.cases import caches
from stoker.checks.cases.calls import TracedArray, TracedMatrix
from stoker.checks.cases.case import Case, Step, host_arguments
from stoker.contract.settings import PAGE_TOKENS, Dtype


class Work(NamedTuple):
    moved_bytes: float  # weights, cache and activations count once, and a state twice
    operations: float  # a multiply-add counts as two


def work_of(case: Case, step: Step, dtype: Dtype, held_bytes: dict[TracedMatrix, int]) -> Work:
    call = case.call
    rows = case.call.rows
    arguments = host_arguments(call, step.buffers, step.batch)
    arrays = {array for array in call.arguments_of(TracedArray) if len(array.shape) == 2}
    moved = sum(4.0 * min(rows, array.shape[0]) * array.shape[1] for array in arrays)
    operations = 0.0
    if call.op in ("linear", "linear_pair"):
        for matrix in call.arguments_of(TracedMatrix):
            moved += held_bytes[matrix]
            operations += rows * matrix.shape.experts * _row_operations(matrix)
    elif call.op == "moe":
        matrices = arguments.gate_up, arguments.down
        count = arguments.down.shape.experts
        choices = arguments.experts - arguments.first
        local_choices = choices[(choices >= 0) & (choices < count)]
        moved += (
            sum(held_bytes[matrix] for matrix in matrices) * len(np.unique(local_choices)) / count
        )
        operations = len(local_choices) * sum(map(_row_operations, matrices))
    elif call.op in ("attention", "select_tokens", "sparse_attention", "indexed_attention"):
        token_bytes = caches.page_bytes(arguments.cache, dtype) / PAGE_TOKENS
        cached = sum(span.end for span in step.spans)
        attended = int((arguments.batch.positions + 1).sum())  # pairs of a row and a cached token
        if call.op == "attention":
            options = arguments.options
            window = options.window or cached
            cached = sum(min(span.end, window - 1 + span.tokens) for span in step.spans)
            cached //= options.num_ranks
            seen = np.minimum(arguments.batch.positions + 1, window)
            attended = int(seen.sum()) // options.num_ranks
        if call.op in ("sparse_attention", "indexed_attention"):
            attended = int((arguments.selection.lasts + 1).sum())
        moved += min(cached, attended) * token_bytes
        # Attention has two products, and the indexer has one for each pool.
        products = 1 / arguments.cache.pool if call.op == "select_tokens" else 2
        operations = 2 * products * attended * arguments.queries.shape[1]
    elif call.op == "encoder_attention":
        lengths = np.diff(arguments.query_starts).astype(np.int64)
        reach = rows if arguments.window is None else arguments.window
        # A pair of rows that are too far apart is missing twice from a sequence's square.
        beyond = np.maximum(lengths - 1 - reach, 0)
        attended = int((lengths**2 - beyond * (beyond + 1)).sum())
        operations = 4 * attended * arguments.queries.shape[1]
    elif call.op == "mean_rows":
        moved += 4.0 * int(np.diff(arguments.spans).sum()) * arguments.x.shape[1]
    elif call.op == "latent_attention":
        lasts = arguments.selection.lasts if arguments.selection else arguments.batch.positions
        attended = int((lasts + 1).sum())
        both_caches = arguments.cache, arguments.rotary_cache
        token_bytes = sum(caches.page_bytes(each, dtype) for each in both_caches) / PAGE_TOKENS
        moved += min(sum(span.end for span in step.spans), attended) * token_bytes
        # A latent enters both products, and a rotary key only the first.
        widths = 2 * arguments.queries.shape[1] + arguments.rotary_queries.shape[1]
        operations = 2 * attended * widths
    elif call.op in ("delta_rule", "selective_scan"):
        moved += 2 * len(step.spans) * 4 * arguments.states.floats
        # Both write the state and read it out. The delta rule reads it once more, to predict.
        products = 3 if call.op == "delta_rule" else 2
        operations = 2 * products * rows * arguments.states.floats
    return Work(moved, operations)


def _row_operations(matrix: TracedMatrix) -> int:
    """Returns the operations for one row and one expert."""
    shape = matrix.shape
    return 2 * shape.outputs * shape.inputs * (2 if shape.gated else 1)
