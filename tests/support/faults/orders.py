"""The files through which a test tells its workers what to do. All are in one folder."""

import json
from functools import partial
from pathlib import Path
from typing import NamedTuple

FOLDER_VARIABLE = "STOKER_TEST_FAULTS"
AT_START = "at-start.json"  # the order that a worker carries out as its process starts
ON_STEP = "on-step.json"  # the order that it considers before each step
HOLD = "hold"  # while this file exists, no step goes on


class Call(NamedTuple):
    """Names a function, with keyword arguments that JSON can hold."""

    name: str
    arguments: dict

    @classmethod
    def of(cls, function):
        if isinstance(function, partial):
            assert not function.args, "give a fault's arguments by keyword"
            return cls(function.func.__name__, function.keywords)
        return cls(function.__name__, {})

    def find_in(self, module):
        return partial(getattr(module, self.name), **self.arguments)


class Order(NamedTuple):
    action: Call
    condition: Call | None = None  # None: always
    once: bool = False  # the worker that carries the order out deletes it first
    pids: list[int] | None = None  # the workers that it is for; None: all

    def write(self, path: Path):
        """Renames the file into place, so that no worker reads half of it."""
        unfinished = path.with_suffix(".unfinished")
        unfinished.write_text(json.dumps(self))
        unfinished.rename(path)

    @classmethod
    def read(cls, path: Path):
        """Returns None if there is no order. Another worker may delete it at any moment."""
        try:
            action, condition, once, pids = json.loads(path.read_text())
        except FileNotFoundError:
            return None
        return cls(Call(*action), Call(*condition) if condition else None, once, pids)
