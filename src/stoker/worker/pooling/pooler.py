"""Rank 0's hook for a pooling model. It takes every row of a step from the sampler."""

from collections import defaultdict
from functools import partial
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from stoker.contract.pooling import TOKEN_TASKS, Pooled, PoolingModel, PoolingSpec
from stoker.models.encoder import TOKEN_TYPES
from stoker.ops.backend import Later
from stoker.schedule.plan import StepPlan
from stoker.schedule.sequence import Sequence
from stoker.worker.pooling.activations import finish_rows
from stoker.worker.pooling.folding import Fold
from stoker.worker.pooling.runner import Floats, PoolingRunner
from stoker.worker.step.commands import RunStep
from stoker.worker.step.hooks import SampleRow, StepHook
from stoker.worker.step.results import StepResults


class _Part(NamedTuple):
    """A chunk of an input, with its place in the step."""

    sequence: Sequence
    spec: PoolingSpec
    start: int
    end: int
    row_offset: int  # a position's row is the position plus this

    @property
    def is_last(self) -> bool:
        return self.end == len(self.sequence.tokens)

    def rows(self, first: int, end: int) -> range:
        """Returns the rows of the chunk's positions from `first` up to `end`."""
        return range(max(first, self.start) + self.row_offset, min(end, self.end) + self.row_offset)


class Pooler(StepHook):
    """A decoder's input may come in several chunks, and begin again after a preemption."""

    def __init__(self, model: PoolingModel, runner: PoolingRunner) -> None:
        self._model = model
        self._runner = runner
        self._default_spec = PoolingSpec(model.task)  # for the warm-up, and a probe after a crash
        # These hold what earlier chunks gave, and forget it along with an aborted sequence.
        self._folds: WeakKeyDictionary[Sequence, Fold] = WeakKeyDictionary()
        self._token_rows: WeakKeyDictionary[Sequence, list[Floats]] = WeakKeyDictionary()

    def before_launch(self, plan: StepPlan, step: RunStep) -> None:
        types = [self._spec(sequence).token_types for sequence, _, _ in plan.chunks]
        if any(types):
            pairs = zip(types, plan.chunks, strict=True)
            each_chunk = (own[start:end] or bytes(end - start) for own, (_, start, end) in pairs)
            step.row_inputs[TOKEN_TYPES] = list(b"".join(each_chunk))

    def take_rows(
        self, plan: StepPlan, rows: list[SampleRow], results: StepResults
    ) -> list[SampleRow]:
        for_vectors: list[_Part] = []
        for_tokens: list[_Part] = []
        first_row = 0
        for sequence, start, end in plan.chunks:
            if not sequence.is_finished:
                spec = self._spec(sequence)
                parts = for_tokens if spec.task in TOKEN_TASKS else for_vectors
                parts.append(_Part(sequence, spec, start, end, first_row - start))
            first_row += end - start
        if for_vectors and (ending := self._take_vectors(for_vectors)):
            read = self._runner.project([part.sequence.request.adapter for part in ending])
            results.readers.append(partial(self._end_vectors, ending, read, results))
        if for_tokens:  # STEP pooling drops the rows of other tokens only afterwards.
            self._runner.take_rows([row for part in for_tokens for row in part.rows(0, part.end)])
            adapters = [
                part.sequence.request.adapter for part in for_tokens for _ in part.rows(0, part.end)
            ]
            read = self._runner.project(adapters)
            results.readers.append(partial(self._add_token_rows, for_tokens, read, results))
        return []

    def _spec(self, sequence: Sequence) -> PoolingSpec:
        return sequence.request.pooling or self._default_spec

    def _pooled_rows(self, part: _Part) -> range:
        """Returns the chunk's rows that count towards its input's vector."""
        first = part.spec.first_pooled
        end = len(part.sequence.tokens)
        if self._model.sequence_pooling == "CLS":
            end = first + 1
        elif self._model.sequence_pooling == "LAST":
            first = end - 1
        return part.rows(first, end)

    def _take_vectors(self, parts: list[_Part]) -> list[_Part]:
        """Has the runner take a vector for each input that ends in this step, and returns those."""
        kind = self._model.sequence_pooling
        ending = [part for part in parts if part.is_last]
        if self._model.is_encoder and kind in ("CLS", "LAST", "MEAN"):
            spans = [(rows.start, rows.stop) for rows in map(self._pooled_rows, ending)]
            self._runner.take_means(spans)
        elif kind != "LAST":
            self._fold(parts)
            if ending:
                vectors = [self._folds.pop(part.sequence).result() for part in ending]
                self._runner.take_vectors(np.stack(vectors))
        elif ending:
            self._runner.take_rows([self._pooled_rows(part).start for part in ending])
        return ending

    def _fold(self, parts: list[_Part]) -> None:
        for part in parts:
            if part.start == 0:
                self._folds[part.sequence] = Fold(self._model.sequence_pooling)
        taken = [(part, rows) for part in parts if (rows := self._pooled_rows(part))]
        if not taken:
            return
        self._runner.take_rows([row for _, rows in taken for row in rows])
        hidden = self._runner.read_input()
        for part, rows in taken:
            self._folds[part.sequence].add(hidden[: len(rows)], rows.start - part.row_offset)
            hidden = hidden[len(rows) :]

    def _end_vectors(self, parts: list[_Part], read: Later[Floats], results: StepResults) -> None:
        """Finishes together the vectors that want the same, which is usually all of them."""
        projected = read()
        alike = defaultdict(list)
        for index, part in enumerate(parts):
            alike[part.spec.use_activation, part.spec.dimensions].append(index)
        for indices in alike.values():
            vectors = finish_rows(self._model, parts[indices[0]].spec, projected[indices])
            are_finite = np.asarray(np.isfinite(vectors).all(axis=1)).tolist()
            for index, vector, is_finite in zip(indices, vectors, are_finite, strict=True):
                _end(parts[index].sequence, vector, results, is_finite=is_finite)

    def _add_token_rows(
        self, parts: list[_Part], read: Later[Floats], results: StepResults
    ) -> None:
        projected = read()
        for part in parts:
            sequence, spec, start, end, _ = part
            rows, projected = projected[: end - start], projected[end - start :]
            if spec.step_tag_id is not None:
                rows = rows[np.array(sequence.tokens[start:end]) == spec.step_tag_id]
            if start == 0:
                self._token_rows[sequence] = []
            self._token_rows[sequence].append(finish_rows(self._model, spec, rows))
            if part.is_last:
                matrix = np.concatenate(self._token_rows.pop(sequence))
                _end(sequence, matrix, results, is_finite=bool(np.isfinite(matrix).all()))


def _end(sequence: Sequence, values: Floats, results: StepResults, *, is_finite: bool) -> None:
    if not is_finite:
        sequence.fault = "the model's outputs were not finite numbers"
        return
    output = results.outputs[sequence]
    output.pooled = Pooled(values.tobytes(), values.shape)
    output.finish_reason = "stop"
