"""Tests each collective that the model will use on known values, before any weight is loaded.

NCCL connects at a collective's first use, and picks its protocol by the size of the message. On
some machines one of those protocols hangs or drops data, so each collective is tried at three
sizes. The front process detects a hang.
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
NCCL_ADVICE = (
    "NCCL_P2P_DISABLE=1 or NCCL_PROTO=Simple is known to cure this on some machines, "
    "and NCCL_DEBUG=INFO shows more"
)
NETWORK_ADVICE = "GLOO_SOCKET_IFNAME or NCCL_SOCKET_IFNAME chooses the network between machines"

Values = NDArray[np.float32]


class Trial(NamedTuple):
    """One collective's buffers, and the values that go in and should come out, at full size."""

    sent: Array
    received: Array  # it may be `sent`
    run: Callable[[int], object]  # takes the number of rows
    own: Values  # what this rank sends
    expected: Values


class Collective(NamedTuple):
    name: str
    prepare: Callable[[Backend], Trial]


def collectives(sharding: Sharding, ring: "Ring | None") -> list[Collective]:
    """Returns the collectives that the model calls. A failure of any other would not matter."""
    used: list[tuple[str, Group, str]] = []
    if sharding.tensor.size > 1:
        used += [(kind, sharding.tensor, "tensor-parallel ranks") for kind in _TENSOR_KINDS]
    context = sharding.context
    if context.size > 1:
        kinds = ["all_gather", "all_to_all" if sharding.all_to_all else "reduce_scatter"]
        used += [(kind, context, "context-parallel ranks") for kind in kinds]
        if context.low_precision is not context:
            used += [
                (kind, context.low_precision, "context-parallel ranks, rounded") for kind in kinds
            ]
    found = [
        Collective(f"{kind} among {who}", partial(_group_trial, kind, group, sharding.rank))
        for kind, group, who in used
    ]
    if ring:
        found.append(
            Collective("send and recv between stages", partial(_ring_trial, ring, sharding))
        )
    return found


def prove(
    collective: Collective, control: ControlChannel, ops: Backend, progress: Progress
) -> None:
    """Raises unless the collective gives the right values. Every rank must call this together."""
    advice = hang_advice(control, ops)
    progress.begin(f"proving {collective.name}", advice)
    trial = collective.prepare(ops)
    for rows in ROWS:
        ops.write(trial.received, np.zeros_like(trial.expected[:rows]))
        ops.write(trial.sent, trial.own[:rows])
        trial.run(rows)
        # Waiting through `read` tells the front that this rank waits for another.
        ops.read(trial.received[0, :1])()
        if not np.array_equal(to_numpy(trial.received[:rows]), trial.expected[:rows]):
            message = (
                f"{collective.name} gave rank {control.rank_info.rank} wrong values for a "
                f"message of {size_text(trial.own[:rows].nbytes)}"
            )
            raise StartupError(f"{message}; {advice}" if advice else message)
    control.gather()


def hang_advice(control: ControlChannel, ops: Backend) -> str:
    """Returns the settings that are known to cure a collective that hangs among these ranks."""
    advice = []
    if control.size > 1 and ops.asynchronous:
        advice.append(NCCL_ADVICE)
    if control.size > 1 and not control.rank_info.on_one_machine:
        advice.append(NETWORK_ADVICE)
    return "; ".join(advice)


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
    run = ops.capture(forward, ROWS[-1])
    return Trial(sent=sent, received=received, run=run, own=own, expected=expected)


def _ring_trial(ring: "Ring", sharding: Sharding, ops: Backend) -> Trial:
    width = sharding.tensor.size
    sender = (sharding.rank - width) % (width * sharding.stages)
    own = _values(sharding.rank, ROW_FLOATS)
    expected = _values(sender, ROW_FLOATS)
    sent = ops.buffer(own.shape)
    received = ops.buffer(own.shape)

    def run(rows: int) -> None:
        """Goes round the stages in a step's order, as a first send waits for its receiver."""
        if sharding.stage == 0:
            ring.send(sent[:rows])
        ring.receive(received[:rows])
        if sharding.stage:
            ring.send(sent[:rows])

    return Trial(sent=sent, received=received, run=run, own=own, expected=expected)
