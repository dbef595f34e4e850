"""Rank 0's side of routed experts: it keeps them by page, and adds them to requests' outputs.

A token's experts are stored under the page that holds its keys and values, in the order in which
steps ran. So whoever shares or reuses a page finds the experts that go with its contents.
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from stoker.contract.messages import Message, RoutedExperts, RoutingLayout, StepOutput
from stoker.ops.backend import Later
from stoker.schedule.plan import StepPlan
from stoker.schedule.sequence import Sequence
from stoker.worker.step.commands import ChunkInput, RunStep
from stoker.worker.step.executor import Executor
from stoker.worker.step.hooks import SampleRow, StepHook
from stoker.worker.step.results import StepResults


class PassRouting(Message):
    """Follows a step on every rank."""

    num_rows: int


class ReceiveRouting(Message):
    """Returns the experts of the oldest step in flight, as int32 [rows, layers, top_k]."""

    num_rows: int


class RoutingRecorder(StepHook):
    _read_step: Later[NDArray[Any]]  # the experts of the step that is being sampled

    def __init__(self, executor: Executor, layout: RoutingLayout, page_tokens: int) -> None:
        self._executor = executor
        self._layout = layout
        self._page_tokens = page_tokens
        self._row_shape = layout.num_layers, layout.top_k
        self._dtype = np.dtype(layout.dtype)
        # Each is [page_tokens, layers, top_k], by its number in the first cache group.
        self._pages: defaultdict[int, NDArray[Any]] = defaultdict(
            lambda: np.zeros((page_tokens, *self._row_shape), self._dtype)
        )
        self._first_unsent: WeakKeyDictionary[Sequence, int] = WeakKeyDictionary()

    def after_launch(self, plan: StepPlan, step: RunStep) -> None:
        self._executor.execute(PassRouting(plan.num_tokens))

    def take_rows(
        self, plan: StepPlan, rows: list[SampleRow], results: StepResults
    ) -> list[SampleRow]:
        table = self._executor.execute(ReceiveRouting(plan.num_tokens))
        self._read_step = self._executor.runner.ops.read_array(table)
        return rows

    def after_finish(self, plan: StepPlan, step: RunStep, outputs: list[StepOutput]) -> None:
        """Stores every chunk before it reads any, since two may share a page of this very step."""
        rows = self._read_step().astype(self._dtype)
        for chunk in step.chunks:
            for stored in self._runs(chunk, chunk.start, chunk.end):
                stored[:] = rows[: len(stored)]
                rows = rows[len(stored) :]

        by_id = {output.id: output for output in outputs if output.tokens or output.finish_reason}
        for (sequence, _, _), chunk in zip(plan.chunks, step.chunks, strict=True):
            if (output := by_id.get(sequence.id)) and not sequence.is_finished:
                output.routed_experts = self._take_unsent(sequence, chunk)

    def _take_unsent(self, sequence: Sequence, chunk: ChunkInput) -> RoutedExperts:
        """Returns the rows up to the sequence's last token, which no step has seen yet.

        They travel with the tokens, so a request that is resumed has all of them but the last.
        """
        request = sequence.request
        is_resumed = len(request.tokens) > request.prompt_length
        start = self._first_unsent.get(sequence, len(request.tokens) - 1 if is_resumed else 0)
        start = max(start, request.params.routed_experts_prompt_start)
        end = min(chunk.end, len(sequence.tokens) - 1)
        self._first_unsent[sequence] = end
        data = b"".join(stored.tobytes() for stored in self._runs(chunk, start, end))
        return RoutedExperts(self._layout, data)

    def _runs(self, chunk: ChunkInput, start: int, end: int) -> Iterator[NDArray[Any]]:
        """Yields the stored rows of these positions of the chunk's sequence, a page at a time."""
        page_table = memoryview(chunk.page_tables[0]).cast("i")
        while start < end:
            index, offset = divmod(start, self._page_tokens)
            stored = self._pages[page_table[index]][offset : offset + end - start]
            yield stored
            start += len(stored)
