"""Gives a rank's groups their transport: shared memory where it can, or else torch.distributed."""

import os
from typing import TYPE_CHECKING

from stoker.contract.channel import memory_file
from stoker.contract.errors import StartupError
from stoker.contract.progress import Progress
from stoker.ops.backend import Backend
from stoker.ops.native import NativeOps
from stoker.parallel.control import ControlChannel
from stoker.parallel.group import Group
from stoker.parallel.proof import hang_advice
from stoker.parallel.sharding import Sharding

if TYPE_CHECKING:
    from stoker.parallel.distributed import Ring


def connect(
    sharding: Sharding, control: ControlChannel, ops: Backend, progress: Progress
) -> "Ring | None":
    """Connects this rank's groups, and returns the link between pipeline stages, if any."""
    progress.begin("connecting the ranks", hang_advice(control, ops))
    groups = [group for group in (sharding.tensor, sharding.context) if group.size > 1]
    if isinstance(ops, NativeOps) and control.rank_info.on_one_machine:
        while groups:
            _share_memory(groups.pop(), control, ops)
    if not groups and sharding.stages == 1:
        return None
    try:
        from stoker.parallel.distributed import World
    except ModuleNotFoundError as error:
        raise StartupError(
            f"this layout of ranks needs {error.name}: pip install 'stoker[distributed]'"
        ) from None
    world = World(control, ops)
    for group in groups:
        world.connect(group)
    return world.ring(sharding.tensor.size) if sharding.stages > 1 else None


def _share_memory(group: Group, control: ControlChannel, ops: NativeOps) -> None:
    """Connects a group through a memory file of its first rank.

    The file has no name, so it cannot outlive the ranks or be opened by another user.
    """
    with os.fdopen(memory_file("stoker-exchange"), "rb") as own:
        paths = control.gather(f"/proc/{os.getpid()}/fd/{own.fileno()}")
        descriptor = os.open(paths[control.rank_info.rank - group.rank], os.O_RDWR)
        group.exchange = ops.exchanger(descriptor, group.rank, group.size, control.waiting)
        os.close(descriptor)
        control.gather()  # until everyone has opened it
