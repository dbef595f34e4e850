"""The files through which a test tells its workers what to do. All are in one folder."""

import inspect
import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

FOLDER_VARIABLE = "STOKER_TEST_FAULTS"
AT_START = "at-start.json"  # the order that a worker carries out as its process starts
ON_STEP = "on-step.json"  # the order that it considers before each step
HOLD = "hold"  # while this file exists, no step goes on


class Call(NamedTuple):
    """Names a function of one positional argument, with keywords that JSON can hold."""

    name: str
    arguments: dict[str, Any]

    @classmethod
    def of(cls, function: Callable[[Any], object]) -> "Call":
        """Raises if the keywords do not fit.

        Otherwise the mistake would crash the worker, which is just what many tests expect.
        """
        bound = partial(function)  # this flattens a function that is a partial already
        assert not bound.args, "give a fault's arguments by keyword"
        inspect.signature(bound.func).bind(None, **bound.keywords)
        return cls(bound.func.__name__, bound.keywords)

    def find_in(self, module: ModuleType) -> Callable[[Any], object]:
        return partial(getattr(module, self.name), **self.arguments)


class Order(NamedTuple):
    action: Call
    condition: Call | None = None  # None: always
    once: bool = False  # the worker that carries the order out deletes it first
    pids: list[int] | None = None  # the workers that it is for; None: all

    def write(self, path: Path) -> None:
        """Renames the file into place, so that no worker reads half of it."""
        unfinished = path.with_suffix(".unfinished")
        unfinished.write_text(json.dumps(self))
        unfinished.rename(path)

    @classmethod
    def read(cls, path: Path) -> "Order | None":
        """Returns None if there is no order. Another worker may delete it at any moment."""
        try:
            action, condition, once, pids = json.loads(path.read_text())
        except FileNotFoundError:
            return None
        return cls(Call(*action), Call(*condition) if condition else None, once, pids)
