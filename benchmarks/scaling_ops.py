"""Finds which op made each launch of a step, and how many bytes it read, for `scaling.py`."""

import inspect
import re
from collections.abc import Callable
from typing import Any, NamedTuple
from unittest import mock

import numpy as np

from stoker.ops.native import NativeOps
from stoker.worker.step.profile import Profile


class Op(NamedTuple):
    name: str
    matrix: str  # the name of its first matrix, if it has any
    nbytes: float  # of weights, cache and state

    @property
    def label(self) -> str:
        """Layers of one kind share it."""
        return f"{self.name} {re.sub(r'^.*layers[.][0-9]+[.]', '', self.matrix)}".strip()


class OpLister(Profile):
    """Takes the place of the step profile. It wraps the backend's ops only while it lists them."""

    def __init__(self, ops: NativeOps) -> None:
        self.ops = ops
        self.pool = ops._pool
        self._wrappers: dict[str, Callable[..., Any]] = {}
        self._listed: list[Op] = []
        super().__init__(ops)

    def list_launches(self, step: Callable[[], object]) -> list[Op]:
        """Runs a step, and returns an entry for each launch. Later steps are captured as usual."""
        self._listed = []
        with mock.patch.dict(vars(self.ops), self._wrappers):
            self._capture_again()
            self.pool.start_recording(1)
            step()
            self.pool.stop_recording()
        self._capture_again()
        return self._listed

    def begin_step(self) -> None:
        """Steps are not profiled."""

    def end_step(self, num_tokens: int, *, idle: bool) -> None:
        """Steps are not profiled."""

    def _capture_again(self) -> None:
        self._ops.release_captures()
        self._ops.restore_captures()

    def _timed(self, name: str, op: Callable[..., Any]) -> Callable[..., Any]:
        def listed_op(*positional: Any, **named: Any) -> Any:
            bound = inspect.signature(op).bind(*positional, **named)
            bound.apply_defaults()
            values = bound.args[0] if name == "linear_pair" else bound.args
            specs = [self._matrices[id(each)][0] for each in values if id(each) in self._matrices]

            def note(num_rows: int) -> None:
                count = len(self.pool.stop_recording())
                nbytes = self._bytes_read(name, num_rows, bound.arguments) / max(1, count)
                self._listed += [Op(name, specs[0].name if specs else "", nbytes)] * count
                self.pool.start_recording(1)

            result = op(*positional, **named)
            num_rows = next(len(each) for each in values if isinstance(each, np.ndarray))
            self._ops.host_call(note, num_rows)
            return result

        self._wrappers[name] = listed_op
        return op
