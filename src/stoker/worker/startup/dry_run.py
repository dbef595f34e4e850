"""Goes through a model's every step before it is loaded, on ops that compute nothing.

That shows which calls and kernels the model needs, and about how much memory, from the code that
will really run. Once the weights are loaded, a GPU itself goes through the steps too.
"""

import math
from typing import cast

import numpy as np

from stoker.checks.cases.calls import Call, Tracer
from stoker.contract.messages import ImageTile, RankInfo
from stoker.models.vision import Tower
from stoker.ops.backend import Backend, Draw
from stoker.ops.interface import Array
from stoker.parallel.control import ControlChannel
from stoker.worker.sampling.sampler import Sampler
from stoker.worker.startup.declaration import Declaration
from stoker.worker.startup.sizing import LOGIT_ROWS
from stoker.worker.step.model_runner import Stage

# Between them, these take every path through the sampling kernels.
DRAWS = [
    Draw(temperature=0.8, top_k=0, top_p=0.9, min_p=0, uniform=0.61),
    Draw(temperature=0, top_k=0, top_p=1, min_p=0, uniform=0),
    Draw(temperature=1, top_k=0, top_p=1, min_p=0, uniform=0.37),
    Draw(temperature=1.3, top_k=7, top_p=1, min_p=0.05, uniform=0.83),
]
PENALTY = 1.3
ALTERNATIVES = 5


def trace(backend: Backend, declaration: Declaration) -> list[Call]:
    """Returns every distinct call that this rank would make to the backend."""
    tracer = Tracer(backend)
    dry_run(cast(Backend, tracer), declaration)
    return list(tracer.calls)


def dry_run(ops: Backend, declaration: Declaration) -> None:
    """With one page and one state. Afterwards the model must be loaded, and its ranks connected."""
    assembly, tower, _ = declaration
    split, vocab_size = assembly.plan.split, assembly.model.config.vocab_size

    def exchange(out: Array, x: Array, scatter: bool, summed: bool) -> None:
        """A collective holds a copy of what it sends and of what it receives."""
        sent, received = math.prod(x.shape), math.prod(out.shape)
        ops.buffer((sent + max(sent, received),))

    for group in (split.tensor, split.context):
        group.exchange = group.low_precision.exchange = exchange
    assembly.load(ops, 1, 1, lambda done: None)
    stage, sampler = exercise(ops, declaration, tower.sizes() if tower else [])
    if sampler is None:
        return
    # The head leaves its logits in a wider buffer. Penalties and masks change a copy of them.
    copied = ops.buffer((LOGIT_ROWS, vocab_size))
    ops.reweigh(copied[0], np.arange(vocab_size), PENALTY, np.zeros(vocab_size, np.float32))
    for logits in (stage.logits([0]), copied):
        draws = [DRAWS[row % len(DRAWS)] for row in range(len(logits))]
        ops.score(logits, ops.sample(logits, draws), min(ALTERNATIVES, vocab_size))


def exercise(
    ops: Backend, declaration: Declaration, picture_tokens: list[int]
) -> tuple[Stage, Sampler | None]:
    """Captures the steps, then encodes pictures of these sizes. Only rank 0 has a sampler."""
    assembly, tower, context = declaration
    stage, sampler = assembly.stage(ops, context, ControlChannel(RankInfo(), 1), None), None
    if assembly.plan.split.rank == 0:
        sampler = Sampler(ops, LOGIT_ROWS, assembly.model.config.vocab_size)
    if tower:
        for tokens in picture_tokens:
            tower.encode(ops, _blank(tower, tokens))
    return stage, sampler


def _blank(tower: Tower, tokens: int) -> ImageTile:
    side = tower.config.patch_size * tower.config.merge
    rows = max(n for n in range(1, math.isqrt(tokens) + 1) if tokens % n == 0)
    pixels = bytes(3 * tokens * side * side)
    return ImageTile(0, tokens, rows * side, tokens // rows * side, pixels, b"")
