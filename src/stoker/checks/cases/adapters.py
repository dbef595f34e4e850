"""Random LoRA adapters for a case's slots, and the slots of its rows."""

import zlib

import numpy as np

from stoker.checks.cases.values import Random, normal
from stoker.ops.backend import Backend, LowRank
from stoker.ops.interface import NO_ADAPTER, Adapters, AdapterWeights
from stoker.ops.layouts import AdapterShape

NUM_FILLED = 3  # slots; any others stay empty


def filled_slots(ops: Backend, shape: AdapterShape) -> AdapterWeights:
    """The first adapter has the largest rank, the second is DoRA, and the third skips modules."""
    weights = ops.adapter_weights(shape)
    random = np.random.default_rng(zlib.crc32(repr(shape).encode()))
    for slot in range(1, min(NUM_FILLED, shape.num_slots) + 1):
        rank = -(-shape.max_rank // slot)
        has_gains = slot == min(2, shape.num_slots)
        modules = [
            None
            if slot == 3 and index % 2
            else _random_module(random, shape, sum(map(len, runs)), rank, has_gains)
            for index, runs in enumerate(shape.modules)
        ]
        ops.write_adapter(weights, slot, modules)
        ops.pulse()
    return weights


def choose_slots(random: Random, adapters: Adapters) -> None:
    """Mixes the filled slots, an empty one if there is any, and rows without an adapter."""
    highest = min(NUM_FILLED + 1, adapters.weights.shape.num_slots)
    adapters.slots[:] = random.integers(NO_ADAPTER, highest + 1, len(adapters.slots))
    adapters.slots[0] = 1


def _random_module(
    random: Random, shape: AdapterShape, outputs: int, rank: int, has_gains: bool
) -> LowRank:
    """The delta of normal inputs is about as large as they are, so that a fault in it shows."""
    a = normal(random, (shape.experts, rank, shape.inputs)) * np.float32(shape.inputs**-0.5)
    b = normal(random, (shape.experts, outputs, rank)) * np.float32(rank**-0.5)
    gains = random.uniform(0.5, 1.5, (shape.experts, outputs)).astype(np.float32)
    return LowRank(a, b, gains if has_gains else None)
