"""The process that is one member of a trainer's group, and writes what it receives to files.

The workers stay out of the group. So they serve while tensors arrive, a trainer that dies cannot
hang them, and the group outlasts a worker's crash.
"""

from collections.abc import Callable
from pathlib import Path

import torch

from stoker.contract.errors import explained
from stoker.contract.weight_updates import JoinGroup, Outcome, Receive, ToReceiver
from stoker.weights.updates.groups import Group, join
from stoker.weights.updates.packing import Segment, broadcasts
from stoker.weights.updates.process import FrontConnection

_WRITTEN_BYTES = 64 << 20  # This much at a time is copied from a GPU to the host.


def receive(group: Group, message: Receive, pulse: Callable[[], object]) -> Outcome:
    """It takes every broadcast even if the disk is full, so that the trainer can go on."""
    outcome = Outcome()
    sizes = [header.size for header in message.headers]
    for segments in broadcasts(sizes, message.packing, message.buffer_bytes):
        # These bytes are NaN in every type of float, so a broadcast that falls short is refused.
        buffer = torch.full((segments[-1].end,), 0xFF, dtype=torch.uint8, device=group.device)
        group.receive(buffer, message.source_rank)
        pulse()
        if message.files and not outcome.failure:
            try:
                _append(buffer, segments, message.files, pulse)
            except OSError as error:
                outcome.failure = explained(error)
        del buffer  # The next one should not need memory beside it.
    if group.device.type == "cuda":
        torch.cuda.empty_cache()
    return outcome


def _append(
    buffer: torch.Tensor, segments: list[Segment], files: list[str], pulse: Callable[[], object]
) -> None:
    for tensor, start, end in segments:
        with Path(files[tensor]).open("ab") as file:
            for part in torch.split(buffer[start:end], _WRITTEN_BYTES):
                file.write(part.cpu().numpy().data)
                pulse()


def main() -> None:
    torch.set_num_threads(1)
    front = FrontConnection()
    group: Group

    def handle(message: ToReceiver) -> Outcome | None:
        nonlocal group
        if isinstance(message, JoinGroup):
            group = join(message)
            return None
        return receive(group, message, front.pulse)

    front.serve(ToReceiver, handle)


if __name__ == "__main__":
    main()
