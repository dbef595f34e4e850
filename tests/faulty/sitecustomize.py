"""With this folder on PYTHONPATH, a worker runs a model class that goes wrong on request.

Before each step, the model reads its orders from the folder that FAULTS names: see `faults.py`.
"""

import ctypes
import itertools
import json
import os
import resource
import signal  # noqa: F401 (for the orders)
import sys
import time
from pathlib import Path


def segfault():
    ctypes.string_at(8)


def fail(error):
    raise error


def once(owner, name, stand_in):
    """The next call goes to `stand_in`, with the real function's result."""
    real = getattr(owner, name)

    def first_call(*args):
        setattr(owner, name, real)
        return stand_in(real(*args))

    setattr(owner, name, first_call)


def faulty(base, folder):
    class Faulty(base):
        steps = 0  # the warm-up is not one

        def embed(self, ops, tokens):
            self.tokens = tokens
            super().embed(ops, tokens)

        def transform(self, ops, x, batch, *rest):
            ops.host_call(lambda rows: self.obey(ops, batch, rows), len(x))
            super().transform(ops, x, batch, *rest)

        def obey(self, ops, batch, rows):
            self.steps += 1
            if self.steps == 1:
                return
            while (folder / "hold").exists():
                ops.pulse()
                time.sleep(0.005)
            try:
                when, action, one_off = json.loads((folder / "orders").read_text())
            except FileNotFoundError:  # another worker may take them at any moment
                return
            firsts = [
                *itertools.takewhile(lambda row: row < rows, batch.query_starts.tolist()),
                rows,
            ]
            chunks = [(int(batch.positions[a]), b - a) for a, b in itertools.pairwise(firsts)]
            names = globals() | {"ops": ops, "tokens": self.tokens[:rows].tolist()}
            names["prefills"] = [start for start, size in chunks if size > 1]
            names["decodes"] = [start for start, size in chunks if size == 1]
            if eval(when, names):
                if one_off:
                    (folder / "orders").unlink()
                exec(action, names)

    return Faulty


if "stoker.worker" in sys.orig_argv:
    from stoker.models import assemble, vision  # noqa: F401
    from stoker.worker.sampling import constraints as guide  # noqa: F401
    from stoker.worker.sampling import grammar_queue as gate  # noqa: F401

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    folder = Path(os.environ["FAULTS"])
    assemble.Decoder, assemble.Glm = faulty(assemble.Decoder, folder), faulty(assemble.Glm, folder)
    if (folder / "at-start").exists():
        exec((folder / "at-start").read_text())
