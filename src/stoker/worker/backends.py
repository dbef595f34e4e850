"""Opening the backend that the settings ask for, and finding what memory it has."""

from importlib.util import find_spec
from pathlib import Path

from stoker.contract.errors import StartupError
from stoker.contract.messages import Seat
from stoker.contract.settings import Settings
from stoker.models.vision import Tower
from stoker.ops.interface import Ops
from stoker.worker.assembly import Assembly
from stoker.worker.machine import claim_cores, free_memory
from stoker.worker.sizing import Room

DRIVERS = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")  # NVIDIA's, AMD's, and both under WSL
EXTRAS = {"torch": "torch", "triton": "gpu"}


def backend_name(settings: Settings) -> str:
    """A machine with no GPU driver never imports torch to find that out."""
    if settings.backend != "auto":
        return settings.backend
    if any(Path(each).exists() for each in DRIVERS) and find_spec("torch") and find_spec("triton"):
        import torch

        if torch.cuda.is_available():
            return "triton"
    return "native"


def open_backend(
    settings: Settings, seat: Seat, assembly: Assembly, tower: Tower | None
) -> tuple[Ops, Room]:
    plan = assembly.plan
    name, threads = backend_name(settings), claim_cores(seat.place, seat.places)
    ceiling = (settings.gpu_memory_utilization or 1) * seat.starting / seat.places
    room = Room(free_memory(ceiling=ceiling) // seat.starting)
    if name == "native":
        from stoker.ops.native import NativeOps

        return NativeOps(plan.dtype, threads), room
    try:
        from stoker.ops.torch import TorchOps

        if name == "torch":
            return TorchOps(plan.dtype, threads), room
        from stoker.worker.gpu import open_triton
    except ModuleNotFoundError as error:
        raise StartupError(
            f"--backend {name} needs {error.name}: pip install 'stoker[{EXTRAS[name]}]'"
        ) from None
    ops, on_card = open_triton(settings, seat, assembly, tower, threads)
    return ops, on_card or room
