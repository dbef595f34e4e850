"""Going through a model's every step before it is loaded, on tensors that hold nothing.

That shows which kernels a GPU will need and about how much memory, from the code that will really
run. Once the weights are loaded, the card itself goes through the largest.
"""

import math

import numpy as np

from stoker.contract.messages import Picture, Seat
from stoker.contract.settings import Settings
from stoker.models.vision import Tower
from stoker.ops.interface import Array, Draw, Ops
from stoker.ops.triton.kernel import Hardware
from stoker.ops.triton.rehearsal import Rehearsal, RehearsingOps
from stoker.parallel.crew import Crew
from stoker.worker.assembly import Assembly
from stoker.worker.sampler import Sampler
from stoker.worker.sizing import LOGIT_ROWS


def rehearse(
    settings: Settings, assembly: Assembly, tower: Tower | None, hardware: Hardware
) -> Rehearsal:
    """With one page and one state. The plan has to be built again afterwards."""
    device, split = Rehearsal(hardware), assembly.plan.split
    ops, config = RehearsingOps(assembly.plan.dtype, 1, device), assembly.model.config

    def exchange(out: Array, x: Array, scatter: bool, summed: bool) -> None:
        """A collective holds a copy of what it sends and of what it receives."""
        ops.buffer((x.numel() + max(x.numel(), out.numel()),))

    split.tensor.exchange = split.context.exchange = exchange
    assembly.load(ops, 1, 1, lambda done: None)
    length = settings.max_model_len or config.context_limit
    exercise(ops, assembly, length, tower, tower.sizes() if tower else [])
    if split.rank == 0:
        logits = ops.buffer((LOGIT_ROWS, vocabulary := config.vocab_size))
        ops.reweigh(logits[0], np.arange(vocabulary), 1.0, np.zeros(vocabulary, np.float32))
        ops.score(logits, ops.sample(logits, [Draw(1, 0, 1, 0, 0)] * LOGIT_ROWS), 1)
    return device


def exercise(
    ops: Ops, assembly: Assembly, max_model_len: int, tower: Tower | None, pictures: list[int]
) -> None:
    """Captures the steps, then encodes pictures of these many tokens."""
    held: list[object] = [assembly.stage(ops, max_model_len, Crew(Seat(), 1), None)]
    if assembly.plan.split.rank == 0:
        held.append(Sampler(ops, LOGIT_ROWS, assembly.model.config.vocab_size))
    if tower:
        for tokens in pictures:
            tower.encode(ops, _blank(tower, tokens))


def _blank(tower: Tower, tokens: int) -> Picture:
    side = tower.config.patch_size * tower.config.merge
    rows = max(n for n in range(1, math.isqrt(tokens) + 1) if tokens % n == 0)
    pixels = bytes(3 * tokens * side * side)
    return Picture(0, tokens, rows * side, tokens // rows * side, pixels, b"")
