"""The test's side of fault injection: gives orders to workers, and starts servers that obey."""

import contextlib
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from stoker.engine.replicas import replica
from support.commands import stoker_with
from support.faults.orders import AT_START, FOLDER_VARIABLE, HOLD, ON_STEP, Call, Order
from support.http.server import complete, in_flight, serve
from support.processes import wait_for

# This is the command `stoker`, but it gives a worker up after two restarts with no pause between.
IMPATIENT = stoker_with({replica: {"BACKOFF": [0, 0]}})


class Faults:
    """Workers that start with `environment` take their orders from `folder`.

    An action is a function of `actions.py`, and a condition is one of `conditions.py`. Either may
    be a `functools.partial` with keywords. A new order replaces the earlier one of its kind.
    """

    def __init__(self, folder):
        self.folder = folder
        python_path = Path(__file__).with_name("python_path")
        self.environment = {"PYTHONPATH": str(python_path), FOLDER_VARIABLE: str(folder)}

    def on_step(self, action, *, when=None, once=False, pids=None):
        """Orders an action before each step, or before those for which `when` holds."""
        condition = Call.of(when) if when else None
        Order(Call.of(action), condition, once=once, pids=pids).write(self.folder / ON_STEP)

    def at_start(self, action, *, once=False):
        """Orders an action for each worker process that starts from here on."""
        Order(Call.of(action), once=once).write(self.folder / AT_START)

    @property
    def pending(self):
        """Whether the order for a step still stands."""
        return (self.folder / ON_STEP).exists()

    def clear(self):
        for path in self.folder.iterdir():
            path.unlink()

    @contextlib.contextmanager
    def held(self):
        """Makes the next step last until the block ends, so that requests can gather."""
        (self.folder / HOLD).touch()
        try:
            yield
        finally:
            (self.folder / HOLD).unlink()


@contextlib.contextmanager
def serve_faulty(model, folder, *flags, **options):
    """Yields a server whose `faults` gives orders to its workers."""
    faults = Faults(folder)
    with serve(model, *flags, env=os.environ | faults.environment, **options) as server:
        server.faults = faults
        yield server


def complete_together(server, bodies):
    """Returns the completions, all of which were with the engine before the first step ended."""
    with ThreadPoolExecutor(len(bodies)) as pool, server.faults.held():
        replies = [pool.submit(complete, server, body) for body in bodies]
        wait_for(lambda: in_flight(server) == len(bodies))
    return [reply.result() for reply in replies]
