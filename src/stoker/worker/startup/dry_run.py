"""Goes through a model's every step before it is loaded, on ops that compute nothing.

That shows which calls and kernels the model needs, and about how much memory, from the code that
will really run. Once the weights are loaded, a GPU goes through the same steps as a trial.
"""

import math
from collections.abc import Iterator
from typing import cast

import numpy as np

from stoker.checks.cases.calls import Call, Tracer
from stoker.contract.messages import ImageTile, RankInfo
from stoker.models.vision.tower import RowRun, VisionConfig, in_one_go
from stoker.ops.backend import Backend, Draw
from stoker.ops.interface import Array
from stoker.parallel.control import ControlChannel
from stoker.worker.sampling.sampler import Sampler
from stoker.worker.startup.declaration import Declaration
from stoker.worker.step.executor import Executor
from stoker.worker.step.images import RUNS_PER_SLICE, slice_work
from stoker.worker.step.model_runner import LOGIT_ROWS
from stoker.worker.step.patches import TilePatches

# Between them, these take every path through the sampling kernels.
DRAWS = [
    Draw(temperature=0.8, top_k=0, top_p=0.9, min_p=0, uniform=0.61),
    Draw(temperature=0, top_k=0, top_p=1, min_p=0, uniform=0),
    Draw(temperature=1, top_k=0, top_p=1, min_p=0, uniform=0.37),
    Draw(temperature=1.3, top_k=7, top_p=1, min_p=0.05, uniform=0.83),
]
PENALTY = 1.3
NUM_LOGPROBS = 5


def trace(backend: Backend, declaration: Declaration) -> list[Call]:
    """Returns every distinct call that this rank would make to the backend."""
    tracer = Tracer(backend)
    dry_run(cast(Backend, tracer), declaration)
    return list(tracer.calls)


def dry_run(ops: Backend, declaration: Declaration) -> None:
    """Uses one page and one slot. The model has yet to be loaded and connected afterwards."""
    model = declaration.model
    vocab_size = model.config.vocab_size

    def exchange(out: Array, x: Array, scatter: bool, summed: bool) -> None:
        """A collective holds a copy of what it sends and of what it receives."""
        sent = math.prod(x.shape)
        received = math.prod(out.shape)
        ops.buffer((sent + max(sent, received),))

    for group in (model.sharding.tensor, model.sharding.context):
        group.exchange = group.low_precision.exchange = exchange
    declaration.load(ops, pages=None, num_slots=1, on_loaded=lambda handle: None)
    executor, sampler = run_largest_steps(ops, declaration, every_tile_size=True)
    if sampler is None:
        return
    # The head leaves its logits in a wider buffer. Penalties and masks change a copy of them.
    copied = ops.buffer((LOGIT_ROWS, vocab_size))
    ops.reweigh(copied[0], np.arange(vocab_size), PENALTY, np.zeros(vocab_size, np.float32))
    for logits in (executor.runner.compute_logits([0]), copied):
        draws = [DRAWS[row % len(DRAWS)] for row in range(len(logits))]
        tokens = ops.sample(logits, draws)
        if declaration.settings.logprobs_mode.startswith("processed"):
            ops.process_logits(copied[: len(logits)], logits, draws, tokens)
        ops.score(logits, tokens, min(NUM_LOGPROBS, vocab_size))


def run_largest_steps(
    ops: Backend, declaration: Declaration, *, every_tile_size: bool = False
) -> tuple[Executor, Sampler | None]:
    """Captures the steps, and encodes the largest image tile. Only rank 0 may get a sampler."""
    model = declaration.model
    executor = declaration.capture(ops, ControlChannel(RankInfo(), 1))
    sampler = None
    if model.sharding.rank == 0 and not model.config.pooling:
        sampler = Sampler(ops, LOGIT_ROWS, model.config.vocab_size)
    if model.tower and (vision := model.config.vision):
        run_work = slice_work(model, declaration.settings.token_budget) // RUNS_PER_SLICE
        for num_tokens in vision.trial_sizes if every_tile_size else [vision.max_tokens]:
            patches = _TrialPatches(ops, vision, _black_tile(vision, num_tokens), run_work)
            in_one_go(model.tower.encode(ops, patches))
    return executor, sampler


class _TrialPatches(TilePatches):
    """Leaves out the runs between the first and the last, which need no other kernel or memory."""

    def runs(self, num_rows: int, work_per_row: int) -> Iterator[RowRun]:
        first, *others = super().runs(num_rows, work_per_row)
        return iter([first, *others[-1:]])


def _black_tile(vision: VisionConfig, num_tokens: int) -> ImageTile:
    rows = max(n for n in range(1, math.isqrt(num_tokens) + 1) if num_tokens % n == 0)
    height = rows * vision.token_side
    width = num_tokens // rows * vision.token_side
    pixels = bytes(3 * height * width)
    return ImageTile(
        start=0, tokens=num_tokens, height=height, width=width, pixels=pixels, digest=b""
    )
