"""Starts the `triton` backend: the card is checked before weights load, and measured after."""

from functools import partial

import torch
from triton import knobs

from stoker.checks.passes import PassRecord
from stoker.checks.startup import KernelCheck
from stoker.contract.progress import Progress
from stoker.contract.settings import Dtype, Settings
from stoker.ops.interface import Ops
from stoker.ops.triton.backend import TrialOps, TritonOps
from stoker.ops.triton.card import Card, check_cards
from stoker.ops.triton.device import Device
from stoker.ops.triton.kernel import Hardware
from stoker.ops.triton.rehearsal import Rehearsal, RehearsingOps
from stoker.parallel.crew import Crew
from stoker.worker import pictures
from stoker.worker.declaration import Declaration
from stoker.worker.dry_run import dry_run, exercise, trace
from stoker.worker.sizing import CARD_SHARE, Room, card_overhead, revised_pages


def open_triton(
    settings: Settings, dtype: Dtype, threads: int, crew: Crew, progress: Progress
) -> TritonOps:
    device: Device
    if knobs.runtime.interpret:
        from stoker.ops.triton.interpreter import Interpreter

        device = Interpreter()
    else:
        progress.begin("opening the GPU")
        check_cards(crew.seat.places if crew.seat.on_one_machine else 1)
        device = Card(crew.seat.device, threads, crew.waiting)
    device.pulse = progress.pulse
    return TritonOps(dtype, threads, device, eager=settings.enforce_eager)


def prepare_kernels(
    settings: Settings, ops: Ops, declaration: Declaration, progress: Progress
) -> tuple[Room | None, KernelCheck | None]:
    """Rehearses the model, and starts to compile its kernels.

    Returns the card's room, of which the interpreter has none, and the check that the kernels need
    if they have not passed one here before.
    """
    assert isinstance(ops, TritonOps)
    device, room = ops.device, None
    if settings.skip_kernel_check and not isinstance(device, Card):
        return None, None
    progress.begin("rehearsing the model's steps")
    rehearsal = rehearse(declaration, device.hardware, progress)
    if isinstance(device, Card):
        needed = rehearsal.peak_bytes + rehearsal.scratch_bytes + card_overhead(settings)
        needed += pictures.CACHE_BYTES * (declaration.tower is not None)
        room = Room(device.free_memory(settings.gpu_memory_utilization or CARD_SHARE), needed)
        if needed >= room.free:  # sizing is about to refuse the model
            return room, None
        progress.begin("compiling kernels")
        device.reserve_scratch(rehearsal.scratch_bytes)
        device.prepare_to_serve(rehearsal.variants)
    record = PassRecord(device, rehearsal.variants)
    if settings.skip_kernel_check or record.exists():
        return room, None
    return room, KernelCheck(ops, trace(ops, declaration), record, progress)


def load_compiled_kernels(ops: Ops) -> None:
    """Called between weights, so that a kernel which fails to compile stops the start early."""
    assert isinstance(ops, TritonOps)
    ops.device.check_kernels(wait=False)


def rehearse(
    declaration: Declaration, hardware: Hardware, progress: Progress | None = None
) -> Rehearsal:
    """Returns the variants that the model launches on such a card, and the memory that it takes."""
    device = Rehearsal(hardware)
    ops = RehearsingOps(declaration.assembly.plan.dtype, torch.get_num_threads(), device)
    ops.pulse = (progress or Progress()).pulse
    dry_run(ops, declaration)
    return device


def measure_pages(settings: Settings, ops: Ops, declaration: Declaration) -> int:
    """Captures every step of the loaded model and encodes the largest picture, then counts the
    pages that still fit. Every rank does so at once, since a step has collectives."""
    assert isinstance(ops, TritonOps) and isinstance(ops.device, Card)
    card, tower = ops.device, declaration.tower
    trial = TrialOps(ops.dtype, torch.get_num_threads(), card, eager=ops.eager)
    trial.pulse = ops.pulse
    largest = [tower.config.most_tokens] if tower else []
    taken = card.measure(partial(exercise, trial, declaration, largest))
    card.release()
    taken += pictures.CACHE_BYTES * (tower is not None)
    spare = card.free_memory(settings.gpu_memory_utilization or CARD_SHARE) - taken
    return revised_pages(settings, declaration.assembly.needs, declaration.context, spare)
