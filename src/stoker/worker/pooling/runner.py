"""The device's part of pooling, on rank 0: it fills the head's input, and runs the head."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from stoker.models.pooling.head import PoolingHead, Projection
from stoker.ops.backend import Later, upload
from stoker.worker.step.commands import ComputeLogits
from stoker.worker.step.executor import Executor
from stoker.worker.step.model_runner import LOGIT_ROWS, StepLimits

Floats = NDArray[np.float32]


class PoolingRunner:
    """Each `take` method fills the input's first rows, which `project` or `read_input` then use."""

    def __init__(self, executor: Executor, limits: StepLimits) -> None:
        ops = self._ops = executor.runner.ops
        model = executor.runner.model
        assert isinstance(model.head, PoolingHead)
        self._executor = executor
        self._head = model.head
        self._hidden = model.network.hidden
        self._is_encoder = model.config.is_encoder
        self._num_rows = 0
        if self._is_encoder:
            self._spans = upload(ops, np.zeros((limits.max_rows, 2), np.int32), "int32")
            self._replay_means = ops.capture(self._means, limits.max_rows)
        if self._head.layers:
            self._replay_head = ops.capture(self._project, limits.max_rows)

    def take_means(self, spans: list[tuple[int, int]] | NDArray[np.int32]) -> None:
        """Takes the mean of an encoder's rows from each span's first up to its end."""
        self._num_rows = len(spans)
        self._ops.write(self._spans, np.asarray(spans, np.int32))
        self._replay_means(len(spans))

    def take_rows(self, rows: list[int]) -> None:
        """Takes the final hidden states of these rows of the step."""
        if self._is_encoder:
            self.take_means(np.add.outer(rows, [0, 1]).astype(np.int32))
            return
        # A decoder has yet to run its last MLP and its norm, for which it needs the other ranks.
        self._num_rows = len(rows)
        taken = self._head.input.rows(len(rows))
        for first in range(0, len(rows), LOGIT_ROWS):
            part = rows[first : first + LOGIT_ROWS]
            taken[first : first + len(part)] = self._executor.execute(ComputeLogits(part))

    def take_vectors(self, vectors: Floats) -> None:
        """Takes vectors that were pooled on the host."""
        self._num_rows = len(vectors)
        self._ops.write(self._head.input.value, vectors)

    def read_input(self) -> Floats:
        """Waits for the device, and returns a copy of what was taken."""
        return self._ops.read_array(self._head.input.rows(self._num_rows))()

    def project(self, adapters: Sequence[bytes]) -> Later[Floats]:
        """Runs the head on what was taken. The result is a copy, [rows, the head's outputs].

        `adapters` has the digest of each row's LoRA adapter, which may have a head of its own.
        """
        if self._head.layers:
            self._replay_head(self._num_rows)
        read = self._ops.read_array(self._head.output.rows(self._num_rows))
        if not (with_own_head := self._head.replaced.keys() & adapters):
            return read
        projected = read()
        for adapter in with_own_head:
            rows = [row for row, each in enumerate(adapters) if each == adapter]
            projected[rows] = self._project_replaced(adapter, rows)
        return lambda: projected

    def _project_replaced(self, adapter: bytes, rows: list[int]) -> Floats:
        ops = self._ops
        replaced = self._head.replaced[adapter]
        x = self._head.input.rows(self._num_rows)
        for layer in self._head.layers:
            if not isinstance(layer, Projection) or layer.module not in replaced:
                x = layer(ops, x)
                continue
            weight, bias = replaced[layer.module]
            inputs = ops.read_array(x)()
            outputs = np.zeros((len(inputs), len(weight)), np.float32)
            for row in rows:  # One product of them all would make a row's bits depend on the rest.
                outputs[row] = (weight * inputs[row]).sum(axis=1) + (0 if bias is None else bias)
            x = layer.activate(ops, upload(ops, outputs, "float32"))
        return ops.read_array(x)()[rows]

    def _means(self, num_rows: int) -> None:
        means = self._head.input.rows(num_rows)
        self._ops.mean_rows(means, self._hidden.value, self._spans[:num_rows])

    def _project(self, num_rows: int) -> None:
        self._head.project(self._ops, num_rows)
