"""The commands by which rank 0 has every rank run a step. Features may define further ones."""

from typing import NamedTuple

from msgspec import field

from stoker.contract.messages import Message
from stoker.schedule.cache.policy import CacheCopy
from stoker.schedule.sequence import Sequence


class ChunkInput(NamedTuple):
    """Tells the ranks a chunk's positions, from `start` up to `end`, and where they are cached."""

    start: int
    end: int
    state_slot: int
    page_tables: tuple[bytes, ...]  # int32, one for each cache group


def page_tables_of(sequence: Sequence) -> tuple[bytes, ...]:
    return tuple([table.tobytes() for table in sequence.page_tables])


class RunStep(Message):
    tokens: list[int]  # one for each row
    chunks: list[ChunkInput]
    copies_in: list[CacheCopy] = field(default_factory=list)
    copies_out: list[CacheCopy] = field(default_factory=list)
    # Rows whose token was sampled by the step before, each with its index in `sampled_tokens`.
    sampled_rows: list[tuple[int, int]] = field(default_factory=list)
    # The values of the manifest's row inputs, by name.
    row_inputs: dict[str, list[int]] = field(default_factory=dict)
    # Only for a model with an n-gram table: each chunk's token ids, after as many earlier ones as
    # an n-gram reaches. Images keep their placeholders, and `NO_TOKEN` precedes a sequence's start.
    histories: list[list[int]] = field(default_factory=list)


class CopyOut(Message):
    """Makes copies that were not yet known when the latest step was scheduled."""

    copies: list[CacheCopy]


class ReceiveHidden(Message):
    """Has a pipeline's first stage take in the hidden states of the oldest step in flight."""

    num_rows: int


class ComputeLogits(Message):
    rows: list[int]
