"""Opens the backend that the settings ask for, and finds what memory it has."""

import os
from importlib.util import find_spec
from pathlib import Path

from msgspec.structs import replace

from stoker.contract.errors import StartupError
from stoker.contract.messages import RankInfo
from stoker.contract.progress import Progress
from stoker.contract.settings import Settings
from stoker.ops.backend import Backend
from stoker.ops.builds import choose_build
from stoker.parallel.control import ControlChannel
from stoker.worker.model.rank_model import RankModel
from stoker.worker.startup.machine import claim_cores, free_memory
from stoker.worker.startup.sizing import FreeMemory

DRIVERS = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")  # NVIDIA's, AMD's, and both under WSL
EXTRAS = {"torch": "torch", "triton": "gpu"}


def has_gpu_driver() -> bool:
    return any(Path(each).exists() for each in DRIVERS)


def resolve_backend(settings: Settings) -> Settings:
    """Returns the settings with `auto` replaced. A worker calls this before it touches a GPU."""
    if settings.pipeline_parallel_size > 1:
        # By default CUDA loads a kernel at its first launch, and that waits for any send under way.
        # The driver reads this once, as early as the question whether there is a GPU.
        os.environ.setdefault("CUDA_MODULE_LOADING", "EAGER")
    return replace(settings, backend=backend_name(settings))


def backend_name(settings: Settings) -> str:
    """A machine with no GPU driver never imports torch to find that out."""
    if settings.backend != "auto":
        return settings.backend
    if has_gpu_driver() and find_spec("torch") and find_spec("triton"):
        import torch

        if torch.cuda.is_available():
            return "triton"
    return "native"


def why_no_gpu() -> str | None:
    """Returns why `auto` passes over a GPU on a machine that has the driver and the packages."""
    if not (has_gpu_driver() and find_spec("torch") and find_spec("triton")):
        return None
    from stoker.ops.triton.devices.gpu import check_gpus

    try:
        check_gpus(1)
    except StartupError as error:
        return str(error)
    return None


def why_slower_kernels(settings: Settings) -> str | None:
    """Returns why the native backend passes over builds of its kernels that it would prefer."""
    if settings.backend != "native":
        return None
    return ", and ".join(choose_build().passed_over) or None


def open_backend(
    settings: Settings, model: RankModel, control: ControlChannel, progress: Progress
) -> Backend:
    dtype = model.store.dtype
    name = backend_name(settings)
    threads = claim_cores(control.rank_info.local_rank, control.rank_info.num_local_ranks)
    ops: Backend
    try:
        if name == "native":
            from stoker.worker.startup.thread_plan import open_native, plan_threads

            # An encoder never decodes, so it is bound by arithmetic and not by reading weights.
            ops = open_native(dtype, plan_threads(threads), squeeze=not model.config.is_encoder)
            ops.allows_integer_cache = settings.kv_cache_dtype == "auto"
        elif name == "torch":
            from stoker.ops.torch import TorchOps

            ops = TorchOps(dtype, threads)
        else:
            from stoker.worker.startup.gpu import open_triton

            ops = open_triton(settings, dtype, threads, control, progress)
    except ModuleNotFoundError as error:
        if name not in EXTRAS:
            raise
        raise StartupError(
            f"--backend {name} needs {error.name}: pip install 'stoker[{EXTRAS[name]}]'"
        ) from None
    ops.pulse = progress.pulse
    return ops


def host_memory(settings: Settings, rank_info: RankInfo) -> FreeMemory:
    """Returns this rank's share of the machine's free memory."""
    share_starting = rank_info.starting / rank_info.num_local_ranks
    ceiling = (settings.gpu_memory_utilization or 1) * share_starting
    return FreeMemory(free_memory(ceiling=ceiling) // rank_info.starting)
