"""Starting the `triton` backend: the card is checked before weights load, and measured after."""

from functools import partial

import torch
from triton import knobs

from stoker.contract.messages import Seat
from stoker.contract.settings import Settings
from stoker.models.vision import Tower
from stoker.ops.interface import Ops
from stoker.ops.triton.backend import TrialOps, TritonOps
from stoker.ops.triton.card import Card, check_cards
from stoker.worker import pictures
from stoker.worker.assembly import Assembly
from stoker.worker.rehearse import exercise, rehearse
from stoker.worker.sizing import CARD_SHARE, Room, card_overhead, revised_pages


def open_triton(
    settings: Settings, seat: Seat, assembly: Assembly, tower: Tower | None, threads: int
) -> tuple[TritonOps, Room | None]:
    """The kernels are compiling when this returns. The interpreter has no memory of its own."""
    plan = assembly.plan
    if knobs.runtime.interpret:
        from stoker.ops.triton.interpreter import Interpreter

        return TritonOps(plan.dtype, threads, Interpreter(), eager=settings.enforce_eager), None

    check_cards(seat.places if seat.on_one_machine else 1)
    card = Card(seat.device, threads)
    free = card.free_memory(settings.gpu_memory_utilization or CARD_SHARE)
    rehearsal = rehearse(settings, assembly, tower, card.hardware)
    needed = rehearsal.peak_bytes + rehearsal.scratch_bytes + card_overhead(settings)
    needed += pictures.CACHE_BYTES * (tower is not None)
    if needed < free:  # otherwise sizing refuses the model
        card.reserve_scratch(rehearsal.scratch_bytes)
        card.prepare(rehearsal.variants)
    return TritonOps(plan.dtype, threads, card, eager=settings.enforce_eager), Room(free, needed)


def measure_pages(
    settings: Settings, ops: Ops, assembly: Assembly, tower: Tower | None, max_model_len: int
) -> int:
    """Runs the largest step and picture on the loaded model, and counts the pages that still fit.

    Every rank does so at once, since a step has collectives.
    """
    assert isinstance(ops, TritonOps) and isinstance(ops.device, Card)
    card = ops.device
    trial = TrialOps(ops.dtype, torch.get_num_threads(), card, eager=ops.eager)
    largest = [tower.config.most_tokens] if tower else []
    taken = card.measure(partial(exercise, trial, assembly, max_model_len, tower, largest))
    card.release()
    taken += pictures.CACHE_BYTES * (tower is not None)
    spare = card.free_memory(settings.gpu_memory_utilization or CARD_SHARE) - taken
    return revised_pages(settings, assembly.needs, max_model_len, spare)
