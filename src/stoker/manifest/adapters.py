"""What a model with LoRA is declared with, and how its layers learn each row's adapter slot.

An adapter slot is room for one adapter in every matrix that can take one. Slots count from 1.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from stoker.contract.settings import Dtype
from stoker.manifest.records import AdapterTarget
from stoker.ops.interface import NO_ADAPTER, Array

__all__ = ["ADAPTER_SLOTS", "NO_ADAPTER", "AdapterLimits", "AdapterRows", "AdapterTarget"]

ADAPTER_SLOTS = "adapter slots"  # the name of the row input


class AdapterLimits(NamedTuple):
    num_slots: int
    max_rank: int
    max_expert_rank: int = 0  # 0 stands for `max_rank`
    dtype: Dtype | None = None  # of the adapters' weights; by default the model's
    target_modules: tuple[str, ...] = ()  # the last parts of the modules' names; by default all


class AdapterRows:
    """Tells a model's layers the adapter slots of the rows that they are being called on.

    The head runs on a copy of some of a step's rows, and an MTP layer borrows the embedding and the
    head for rows of its own. So the slots belong to the call, and not to the layer or the batch.
    """

    def __init__(self, limits: AdapterLimits | None) -> None:
        self.limits = limits  # None if the model takes no adapters
        self.slots: Array | None = None

    @contextmanager
    def applied(self, slots: Array | None) -> Iterator[None]:
        """Layers called within use these int32 slots. Anywhere else, they compute the base."""
        outer = self.slots
        self.slots = slots
        try:
            yield
        finally:
            self.slots = outer
