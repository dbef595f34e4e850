"""Going through a model's every step before it is loaded, on tensors that hold nothing.

That shows which kernels a GPU will need and how much memory, from the code that will really run.
"""

import math

import numpy as np

from stoker.contract.messages import Picture, Seat
from stoker.contract.settings import Settings
from stoker.models.vision import Tower
from stoker.ops.interface import Draw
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
    config, split = assembly.model.config, assembly.plan.split
    device, vocabulary = Rehearsal(hardware), config.vocab_size
    ops = RehearsingOps(assembly.plan.dtype, 1, device)
    split.tensor.exchange = split.context.exchange = lambda *arguments: None
    assembly.load(ops, 1, 1, lambda done: None)
    length = settings.max_model_len or config.context_limit
    held: list[object] = [assembly.stage(ops, length, Crew(Seat(), 1), None)]
    if split.rank == 0:
        held.append(Sampler(ops, LOGIT_ROWS, vocabulary))
        logits = ops.buffer((1, vocabulary))
        ops.reweigh(logits[0], np.arange(vocabulary), 1.0, np.zeros(vocabulary, np.float32))
        ops.draw(ops.buffer((1,), "int32"), logits, ops.buffer((1, len(Draw._fields))))
    if tower:
        for tokens in tower.sizes():
            tower.encode(ops, _blank(tower, tokens))
    return device


def _blank(tower: Tower, tokens: int) -> Picture:
    side = tower.config.patch_size * tower.config.merge
    rows = max(n for n in range(1, math.isqrt(tokens) + 1) if tokens % n == 0)
    pixels = bytes(3 * tokens * side * side)
    return Picture(0, tokens, rows * side, tokens // rows * side, pixels, b"")
