"""Reads the results of pooling requests, which arrive as the bytes of fp32 values."""

from collections.abc import Iterable
from typing import cast

from stoker.contract.errors import EngineError
from stoker.contract.pooling import Pooled
from stoker.engine.request_state import RequestState


def results_of(states: Iterable[RequestState]) -> list[Pooled]:
    """Returns the result of each finished request, or raises the error of one that has none."""
    results = []
    for state in states:
        if state.pooled is None:
            raise state.error or EngineError("The request was aborted.")
        results.append(state.pooled)
    return results


def values_of(result: Pooled) -> "memoryview[float]":
    """Returns all of the values in one row, without copying them."""
    return memoryview(result.data).cast("f")


def list_of_values(result: Pooled) -> list[float]:
    return cast(list[float], values_of(result).tolist())  # The stubs know only views of ints.
