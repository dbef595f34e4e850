"""Starts the `triton` backend: the card is checked before weights load, and measured after."""

from functools import partial

import torch
from triton import knobs

from stoker.checks.passes import PassRecord
from stoker.checks.startup import KernelCheck
from stoker.contract.progress import Progress
from stoker.contract.settings import Dtype, Settings
from stoker.ops.backend import Backend
from stoker.ops.triton.backend import TrialOps, TritonOps
from stoker.ops.triton.devices.base import Device
from stoker.ops.triton.devices.gpu import Gpu, check_gpus
from stoker.ops.triton.dry_run import DryRunDevice, DryRunOps
from stoker.ops.triton.kernel import Hardware
from stoker.parallel.control import ControlChannel
from stoker.worker.startup.declaration import Declaration
from stoker.worker.startup.dry_run import dry_run, exercise, trace
from stoker.worker.startup.sizing import GPU_SHARE, FreeMemory, gpu_overhead, revised_pages
from stoker.worker.step import images


def open_triton(
    settings: Settings, dtype: Dtype, threads: int, control: ControlChannel, progress: Progress
) -> TritonOps:
    device: Device
    if knobs.runtime.interpret:
        from stoker.ops.triton.devices.interpreter import Interpreter

        device = Interpreter()
    else:
        progress.begin("opening the GPU")
        check_gpus(control.rank_info.num_local_ranks if control.rank_info.on_one_machine else 1)
        device = Gpu(control.rank_info.device, threads, control.waiting)
    device.pulse = progress.pulse
    return TritonOps(dtype, threads, device, eager=settings.enforce_eager)


def prepare_kernels(
    settings: Settings, ops: Backend, declaration: Declaration, progress: Progress
) -> tuple[FreeMemory | None, KernelCheck | None]:
    """Rehearses the model, and starts to compile its kernels.

    Returns the card's room, of which the interpreter has none, and the check that the kernels need
    if they have not passed one here before.
    """
    assert isinstance(ops, TritonOps)
    device, room = ops.device, None
    if settings.skip_kernel_check and not isinstance(device, Gpu):
        return None, None
    progress.begin("rehearsing the model's steps")
    rehearsal = rehearse(declaration, device.hardware, progress)
    if isinstance(device, Gpu):
        needed = rehearsal.peak_bytes + rehearsal.scratch_bytes + gpu_overhead(settings)
        needed += images.CACHE_BYTES * (declaration.tower is not None)
        room = FreeMemory(device.free_memory(settings.gpu_memory_utilization or GPU_SHARE), needed)
        if needed >= room.free:  # sizing is about to refuse the model
            return room, None
        progress.begin("compiling kernels")
        device.reserve_scratch(rehearsal.scratch_bytes)
        device.prepare_to_serve(rehearsal.variants)
    record = PassRecord(device, rehearsal.variants)
    if settings.skip_kernel_check or record.exists():
        return room, None
    return room, KernelCheck(ops, trace(ops, declaration), record, progress)


def load_compiled_kernels(ops: Backend) -> None:
    """Called between weights, so that a kernel which fails to compile stops the start early."""
    assert isinstance(ops, TritonOps)
    ops.device.check_kernels(wait=False)


def rehearse(
    declaration: Declaration, hardware: Hardware, progress: Progress | None = None
) -> DryRunDevice:
    """Returns the variants that the model launches on such a card, and the memory that it takes."""
    device = DryRunDevice(hardware)
    ops = DryRunOps(declaration.assembly.plan.dtype, torch.get_num_threads(), device)
    ops.pulse = (progress or Progress()).pulse
    dry_run(ops, declaration)
    return device


def measure_pages(settings: Settings, ops: Backend, declaration: Declaration) -> int:
    """Captures every step of the loaded model and encodes the largest picture, then counts the
    pages that still fit. Every rank does so at once, since a step has collectives."""
    assert isinstance(ops, TritonOps) and isinstance(ops.device, Gpu)
    card, tower = ops.device, declaration.tower
    trial = TrialOps(ops.dtype, torch.get_num_threads(), card, eager=ops.eager)
    trial.pulse = ops.pulse
    largest = [tower.config.most_tokens] if tower else []
    taken = card.measure(partial(exercise, trial, declaration, largest))
    card.release()
    taken += images.CACHE_BYTES * (tower is not None)
    spare = card.free_memory(settings.gpu_memory_utilization or GPU_SHARE) - taken
    return revised_pages(settings, declaration.assembly.needs, declaration.context, spare)
