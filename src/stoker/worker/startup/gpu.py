"""Starts the `triton` backend. The GPU is checked before the weights load, and measured after."""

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
from stoker.worker.startup.cache_layout import PagesPerGroup
from stoker.worker.startup.declaration import Declaration
from stoker.worker.startup.dry_run import dry_run, run_largest_steps, trace
from stoker.worker.startup.sizing import (
    GPU_SHARE,
    FreeMemory,
    gpu_overhead,
    image_cache_bytes,
    revised_pages,
)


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
    ops: Backend, declaration: Declaration, progress: Progress
) -> tuple[FreeMemory | None, KernelCheck | None]:
    """Makes a dry run of the model, and starts to compile its kernels.

    Returns the GPU's memory, unless the kernels are interpreted, and the check that the kernels
    need if they have not passed one here before.
    """
    assert isinstance(ops, TritonOps)
    settings = declaration.settings
    device = ops.device
    if settings.skip_kernel_check and not isinstance(device, Gpu):
        return None, None
    progress.begin("making a dry run of the model's steps")
    needs = dry_run_on(device.hardware, declaration, progress)
    memory = None
    if isinstance(device, Gpu):
        needed = needs.peak_bytes + needs.scratch_bytes
        needed += gpu_overhead(settings) + image_cache_bytes(declaration)
        memory = FreeMemory(_free_bytes(device, settings), needed)
        if needed >= memory.free:  # Sizing is about to refuse the model.
            return memory, None
        progress.begin("compiling kernels")
        device.reserve_scratch(needs.scratch_bytes)
        device.prepare_to_serve(needs.variants)
    record = PassRecord(device, needs.variants)
    if settings.skip_kernel_check or record.exists():
        return memory, None
    return memory, KernelCheck(ops, trace(ops, declaration), record, progress)


def load_compiled_kernels(ops: Backend) -> None:
    """Runs between weights, so that a kernel which fails to compile stops the start early."""
    assert isinstance(ops, TritonOps)
    ops.device.check_kernels(wait=False)


def dry_run_on(
    hardware: Hardware, declaration: Declaration, progress: Progress | None = None
) -> DryRunDevice:
    """Returns the kernel variants that the model launches on such a GPU, and its memory."""
    device = DryRunDevice(hardware)
    ops = DryRunOps(declaration.model.store.dtype, torch.get_num_threads(), device)
    ops.pulse = (progress or Progress()).pulse
    dry_run(ops, declaration)
    return device


def measure_pages(ops: Backend, declaration: Declaration) -> PagesPerGroup:
    """Runs the loaded model's largest steps as a trial, and returns how many pages still fit.

    Every rank does so at once, since a step has collectives.
    """
    assert isinstance(ops, TritonOps) and isinstance(ops.device, Gpu)
    gpu = ops.device
    trial = TrialOps(ops.dtype, torch.get_num_threads(), gpu, eager=ops.eager)
    trial.pulse = ops.pulse
    taken = gpu.measure(partial(run_largest_steps, trial, declaration))
    gpu.release()
    spare = _free_bytes(gpu, declaration.settings) - taken - image_cache_bytes(declaration)
    return revised_pages(declaration, spare)


def _free_bytes(gpu: Gpu, settings: Settings) -> int:
    return gpu.free_memory(settings.gpu_memory_utilization or GPU_SHARE)
