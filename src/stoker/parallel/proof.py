"""Proves each collective that a layout of ranks uses, by value, before any weight is loaded.

NCCL connects at a collective's first use, and picks its protocol by the size of the message. On
some machines one of those hangs or drops data, so each collective is tried at three sizes. The
front keeps the deadline.
"""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stoker.contract.errors import StartupError, size_text
from stoker.contract.progress import Progress
from stoker.ops.backend import Backend, to_numpy
from stoker.ops.interface import Array
from stoker.parallel.control import ControlChannel
from stoker.parallel.group import Group
from stoker.parallel.sharding import Sharding

if TYPE_CHECKING:
    from stoker.parallel.distributed import Ring

ROWS = (1, 16, 512)
ROW_FLOATS = 2048  # so that a rank sends 8 KiB, 128 KiB and 4 MiB
NCCL_CURES = (
    "NCCL_P2P_DISABLE=1 or NCCL_PROTO=Simple is known to cure this on some machines, "
    "and NCCL_DEBUG=INFO shows more"
)
NETWORK_CURES = "GLOO_SOCKET_IFNAME or NCCL_SOCKET_IFNAME chooses the network between machines"

Values = NDArray[np.float32]


class Trial(NamedTuple):
    """One collective's buffers, and what it should leave in them. Both arrays have every row."""

    sent: Array
    received: Array  # it may be `sent`
    run: Callable[[int], object]  # takes the number of rows
    own: Values  # what this rank sends
    expected: Values


class Collective(NamedTuple):
    name: str
    prepare: Callable[[Backend], Trial]


def collectives(split: Sharding, ring: "Ring | None") -> list[Collective]:
    """Returns only those that the model calls, since another might fail to no purpose."""
    used: list[tuple[str, Group, str]] = []
    if split.tensor.size > 1:
        used += [(kind, split.tensor, "tensor-parallel ranks") for kind in _TENSOR_KINDS]
    if (context := split.context).size > 1:
        kinds = ["all_gather", "all_to_all" if split.all_to_all else "reduce_scatter"]
        used += [(kind, context, "context-parallel ranks") for kind in kinds]
        if context.low_precision is not context:
            used += [
                (kind, context.low_precision, "context-parallel ranks, rounded") for kind in kinds
            ]
    found = [
        Collective(f"{kind} among {who}", partial(_group_trial, kind, group, split.rank))
        for kind, group, who in used
    ]
    if ring:
        found.append(Collective("send and recv between stages", partial(_ring_trial, ring, split)))
    return found


def prove(
    collective: Collective, control: ControlChannel, ops: Backend, progress: Progress
) -> None:
    """Every rank must call this at the same point. It returns once all have the right values."""
    advice = hang_advice(control, ops)
    progress.begin(f"proving {collective.name}", advice)
    trial = collective.prepare(ops)
    for rows in ROWS:
        ops.write(trial.received, np.zeros_like(trial.expected[:rows]))
        ops.write(trial.sent, trial.own[:rows])
        trial.run(rows)
        ops.read(trial.received[0, :1])()  # this wait tells the front whom the rank is waiting for
        if not np.array_equal(to_numpy(trial.received[:rows]), trial.expected[:rows]):
            raise StartupError(
                f"{collective.name} gave rank {control.rank_info.rank} wrong values for a message of "
                f"{size_text(trial.own[:rows].nbytes)}" + (f"; {advice}" if advice else "")
            )
    control.gather()


def hang_advice(control: ControlChannel, ops: Backend) -> str:
    """Returns the settings that are known to cure a collective that hangs among these ranks."""
    cures = []
    if control.size > 1 and ops.asynchronous:
        cures.append(NCCL_CURES)
    if control.size > 1 and not control.rank_info.on_one_machine:
        cures.append(NETWORK_CURES)
    return "; ".join(cures)


_TENSOR_KINDS = ("all_reduce", "all_gather")


def _values(rank: int, columns: int) -> Values:
    """Returns what a rank sends: small whole numbers, which are exact in every type and sum."""
    return np.random.default_rng(rank).integers(1, 128, (ROWS[-1], columns), np.int8).astype("f4")


def _group_trial(kind: str, group: Group, rank: int, ops: Backend) -> Trial:
    block = ROW_FLOATS // group.size
    first = rank - group.rank  # a group is a run of neighbouring ranks
    parts = [_values(first + member, block * group.size) for member in range(group.size)]
    own = parts[group.rank]
    if kind in ("all_to_all", "reduce_scatter"):
        parts = [part[:, group.rank * block :][:, :block] for part in parts]
    expected = np.sum(parts, axis=0) if "reduce" in kind else np.hstack(parts)
    sent = ops.buffer(own.shape)
    received = sent if kind == "all_reduce" else ops.buffer(expected.shape)

    def forward(rows: int) -> None:
        if kind == "all_reduce":
            group.all_reduce(sent[:rows])
        else:
            getattr(group, kind)(received[:rows], sent[:rows])

    # It is captured, because that is how a step will run it.
    return Trial(sent, received, ops.capture(forward, ROWS[-1]), own, expected)


def _ring_trial(ring: "Ring", split: Sharding, ops: Backend) -> Trial:
    width = split.tensor.size
    sender = (split.rank - width) % (width * split.stages)
    own, expected = _values(split.rank, ROW_FLOATS), _values(sender, ROW_FLOATS)
    sent, received = ops.buffer(own.shape), ops.buffer(own.shape)

    def run(rows: int) -> None:
        """The first send waits until its receiver connects, so the stages go in a step's order."""
        if split.stage == 0:
            ring.send(sent[:rows])
        ring.receive(received[:rows])
        if split.stage:
            ring.send(sent[:rows])

    return Trial(sent, received, run, own, expected)
