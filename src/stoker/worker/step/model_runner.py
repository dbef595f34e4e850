"""What every rank does: fills the fixed input arrays, and replays its part of the model.

Rank 0 gives the orders. Each goes to the other ranks first, and is then carried out here.
"""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

import msgspec
import numpy as np

from stoker.contract.messages import Message
from stoker.contract.settings import PAGE_TOKENS, Settings
from stoker.models.base import Model
from stoker.ops.backend import Backend
from stoker.ops.interface import Array, Batch
from stoker.parallel.control import ControlChannel
from stoker.weights.blueprint import Blueprint, upload
from stoker.worker.startup.sizing import LOGIT_ROWS
from stoker.worker.step.states import States

if TYPE_CHECKING:
    from stoker.parallel.distributed import Ring


class Run(NamedTuple):
    """One sequence's rows."""

    start: int  # positions
    end: int
    slot: int  # of its recurrent state
    pages: bytes  # int32


class Step(Message):
    tokens: list[int]  # -1 where rank 0 puts a picture's embedding, or a drawn token goes
    runs: list[Run]
    restores: list[tuple[int, list[int]]]  # as in the scheduler's plan
    saves: list[tuple[int, list[int]]]
    drawn: Sequence[tuple[int, int]] = ()  # rows, each with its token's place in `Stage.drawn`


class Save(Message):
    """Snapshots that could not be named when the latest step was planned."""

    saves: list[tuple[int, list[int]]]


class Collect(Message):
    """To the first stage: take in the oldest step in flight."""

    rows: int


class Head(Message):
    """To the first stage: compute these rows' logits."""

    rows: list[int]


class Stage:
    ORDERS: Any = Step | Save | Collect | Head

    def __init__(
        self,
        ops: Backend,
        model: Model,
        plan: Blueprint,
        settings: Settings,
        max_model_len: int,
        control: ControlChannel,
        ring: "Ring | None",
    ) -> None:
        rows, split = settings.token_budget, plan.split
        sequences = min(rows, settings.max_num_seqs)
        self.ops, self.model, self.states = ops, model, States(ops, plan)
        self._split, self._control, self._ring = split, control, ring
        self._tokens = ops.buffer((rows,), "int32")
        self._batch = Batch(
            positions=ops.buffer((rows,), "int32"),
            slot_mapping=ops.buffer((rows,), "int32"),
            query_starts=ops.buffer((sequences + 1,), "int32"),
            page_table=ops.buffer((sequences, -(-max_model_len // settings.page_tokens)), "int32"),
            state_slots=ops.buffer((sequences,), "int32"),
            local_positions=ops.buffer((rows,), "int32") if split.context.size > 1 else None,
        )
        self._written: dict[int | str, object] = {}  # by row of the page table, or by array
        self._run_body = ops.capture(self._body, rows)
        if split.stage == 0:
            # Collectives carry fp32, and gathering keeps any bits. Rank 0's part comes first.
            self._all_drawn = ops.buffer((1, split.tensor.size * sequences))
            self.drawn = self._all_drawn.view(self._tokens.dtype)[0, :sequences]
            self._picked_rows = ops.buffer((LOGIT_ROWS,), "int32")
            self._picked = ops.buffer((LOGIT_ROWS, model.state_width))
            self._logits = ops.buffer((LOGIT_ROWS, split.tensor.size * model.vocabulary.block))
            self._run_embed = ops.capture(lambda n: model.embed(ops, self._tokens[:n]), rows)
            self._run_head = ops.capture(self._head, min(rows, LOGIT_ROWS))

    def follow(self) -> NoReturn:
        """All that the other ranks do."""
        orders = msgspec.msgpack.Decoder(self.ORDERS)
        # After a fault on this rank's card, rank 0 would wait in a collective and order nothing.
        check = self.ops.check_queue if self.ops.asynchronous else None
        while True:
            self.obey(self._control.receive(orders, check))

    def order(self, order: Message) -> None:
        self._control.broadcast(order, self._control.size)
        self.obey(order)

    def obey(self, order: Message) -> None:
        match order:
            case Step() as step:
                self._forward(step, lambda: None)
            case Save(saves):
                self._save(saves)
            case Collect(rows):
                self._receive(rows)
            case Head(rows):
                self._compute_logits(rows)

    def launch(self, step: Step, place_pictures: Callable[[], object]) -> None:
        self._control.broadcast(step, self._control.size)
        self._forward(step, place_pictures)

    def collect(self, rows: int) -> None:
        """Makes the oldest step that was launched the one whose logits are computed."""
        if self._ring:
            self._control.broadcast(Collect(rows), self._split.tensor.size)
            self._receive(rows)

    def logits(self, rows: list[int]) -> Array:
        """Of at most `LOGIT_ROWS` rows."""
        self._control.broadcast(Head(rows), self._split.tensor.size)
        self._compute_logits(rows)
        return self._logits[: len(rows), : self.model.config.vocab_size]

    def _forward(self, step: Step, place_pictures: Callable[[], object]) -> None:
        for slot, pages in step.restores:
            self.states.restore(slot, pages)
        for run in step.runs:
            if run.start == 0:
                self.states.clear(run.slot)
        rows = len(step.tokens)
        self._write_inputs(step.runs)
        self.ops.write(self._tokens, step.tokens)
        if self._split.stage == 0:
            if step.drawn:
                self._take_drawn(step.drawn)
            self._run_embed(rows)
            place_pictures()
        else:
            self._receive(rows)
        self._run_body(rows)
        if self._ring:
            self._ring.send(self.model.hidden[:rows])
        self._save(step.saves)

    def _take_drawn(self, pairs: Sequence[tuple[int, int]]) -> None:
        """These tokens go from rank 0's sampler to every rank's table without meeting a host."""
        if self._split.tensor.size > 1:
            self._split.tensor.all_gather(self._all_drawn, self._all_drawn[:, : len(self.drawn)])
        rows, places = upload(np.array(pairs).T, self.ops, "int32")
        self._tokens[rows] = self.drawn[places]

    def _save(self, saves: list[tuple[int, list[int]]]) -> None:
        for slot, pages in saves:
            self.states.save(slot, pages)

    def _receive(self, rows: int) -> None:
        assert self._ring
        self._ring.receive(self.model.hidden[:rows])

    def _compute_logits(self, rows: list[int]) -> None:
        self.ops.write(self._picked_rows, rows)
        self._run_head(len(rows))

    def _body(self, rows: int) -> None:
        hidden = self.model.hidden[:rows]
        if self._split.stage == 0:  # one rank has each token's embedding
            self._split.tensor.all_reduce(hidden)
        self.model.transform(self.ops, hidden, self._first_rows(rows))

    def _first_rows(self, rows: int) -> Batch:
        batch = self._batch
        held = None if batch.local_positions is None else batch.local_positions[:rows]
        return batch._replace(
            positions=batch.positions[:rows],
            slot_mapping=batch.slot_mapping[:rows],
            local_positions=held,
        )

    def _head(self, rows: int) -> None:
        self.ops.gather(self._picked[:rows], self.model.hidden.value, self._picked_rows[:rows])
        self.model.logits(self.ops, self._logits[:rows], self._picked[:rows])

    def _write_inputs(self, runs: list[Run]) -> None:
        """Ranks that share the context hold `PAGE_TOKENS` of each page, in rank order."""
        sharers = self._split.context
        size, skipped = sharers.size * PAGE_TOKENS, sharers.rank * PAGE_TOKENS
        positions: list[int] = []
        slots: list[int] = []
        starts = [0]
        for index, (start, end, _, table) in enumerate(runs):
            pages = memoryview(table).cast("i")
            positions += range(start, end)
            slots += [
                pages[p // size] * PAGE_TOKENS + place
                if 0 <= (place := p % size - skipped) < PAGE_TOKENS and p < size * len(pages)
                else -1
                for p in range(start, end)
            ]
            starts.append(len(positions))
            if self._is_new(index, table):
                self.ops.write(self._batch.page_table[index], np.frombuffer(table, np.int32))
        arrays = {"positions": positions, "slot_mapping": slots, "query_starts": starts}
        arrays["state_slots"] = [run.slot for run in runs]
        if sharers.size > 1:
            arrays["local_positions"] = [
                p // size * PAGE_TOKENS + max(-1, min(p % size - skipped, PAGE_TOKENS - 1))
                for p in positions
            ]
        for name, values in arrays.items():
            if self._is_new(name, values):
                self.ops.write(getattr(self._batch, name), values)

    def _is_new(self, where: int | str, values: object) -> bool:
        old, self._written[where] = self._written.get(where), values
        return old != values
