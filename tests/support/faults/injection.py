"""The test's side of fault injection: gives orders to workers, and starts servers that obey."""

import contextlib
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from stoker.engine.replicas import replica
from support.commands import stoker_with
from support.faults.actions import Context
from support.faults.conditions import Step
from support.faults.orders import AT_START, FOLDER_VARIABLE, HOLD, ON_STEP, Call, Order
from support.http.server import Server, complete, in_flight, serve
from support.processes import wait_for

Action = Callable[[Context], None]
Condition = Callable[[Step], bool]

# This is the command `stoker`, but it gives a worker up after two restarts with no pause between.
IMPATIENT = stoker_with({replica: {"BACKOFF": [0, 0]}})


class Faults:
    """Workers that start with `environment` take their orders from `folder`.

    An action is a function of `actions.py`, and a condition is one of `conditions.py`. Either may
    be a `functools.partial` with keywords. A new order replaces the earlier one of its kind.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        python_path = Path(__file__).with_name("python_path")
        self.environment = {"PYTHONPATH": str(python_path), FOLDER_VARIABLE: str(folder)}

    def on_step(
        self,
        action: Action,
        *,
        when: Condition | None = None,
        once: bool = False,
        pids: list[int] | None = None,
    ) -> None:
        """Orders an action before each step, or before those for which `when` holds."""
        condition = Call.of(when) if when else None
        Order(Call.of(action), condition, once=once, pids=pids).write(self.folder / ON_STEP)

    def at_start(self, action: Action, *, once: bool = False) -> None:
        """Orders an action for each worker process that starts from here on."""
        Order(Call.of(action), once=once).write(self.folder / AT_START)

    @property
    def pending(self) -> bool:
        """Whether the order for a step still stands."""
        return (self.folder / ON_STEP).exists()

    def clear(self) -> None:
        for path in self.folder.iterdir():
            path.unlink()

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """Makes the next step last until the block ends, so that requests can gather."""
        (self.folder / HOLD).touch()
        try:
            yield
        finally:
            (self.folder / HOLD).unlink()


@contextlib.contextmanager
def serve_faulty(model: Path | str, folder: Path, *flags: Any, **options: Any) -> Iterator[Server]:
    """Yields a server whose `faults` gives orders to its workers."""
    faults = Faults(folder)
    with serve(model, *flags, env=os.environ | faults.environment, **options) as server:
        server.faults = faults
        yield server


def complete_together(server: Server, bodies: list[dict[str, Any]]) -> list[Any]:
    """Returns the completions, all of which were with the engine before the first step ended."""
    with ThreadPoolExecutor(len(bodies)) as pool, server.faults.held():
        replies = [pool.submit(complete, server, body) for body in bodies]
        wait_for(lambda: in_flight(server) == len(bodies))
    return [reply.result() for reply in replies]
