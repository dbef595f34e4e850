"""What every rank does in a step: it fills the input arrays, and replays its part of the model."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from stoker.manifest.adapters import ADAPTER_SLOTS
from stoker.manifest.records import NgramTableSpec
from stoker.ops.backend import Backend, Capture, DecodeLoop, upload
from stoker.ops.interface import Array
from stoker.worker.model.rank_model import RankModel
from stoker.worker.step.batch_buffers import BatchBuffers
from stoker.worker.step.commands import RunStep
from stoker.worker.step.head_slots import HeadSlots
from stoker.worker.step.states import States

if TYPE_CHECKING:
    from stoker.parallel.distributed import Ring

LOGIT_ROWS = 32  # Logits are computed this many rows at a time, however many a step needs.


class StepLimits(NamedTuple):
    max_rows: int
    max_sequences: int
    max_model_len: int
    cache_groups: Sequence[str]  # in the order of a chunk's page tables


class ModelRunner:
    """Making one captures the model's three passes: the embedding, the layers and the head.

    The model's Python runs only then. A step replays what was captured, which is a recorded list of
    kernel calls on a CPU and a graph on a GPU.
    """

    def __init__(
        self, ops: Backend, model: RankModel, limits: StepLimits, ring: "Ring | None" = None
    ) -> None:
        """`ring` carries hidden states from each pipeline stage to the next."""
        self.ops = ops
        self.model = model
        self.ring = ring
        self.states = States(ops, model)
        self.batch = BatchBuffers(
            ops,
            model,
            limits.cache_groups,
            max_rows=limits.max_rows,
            max_sequences=limits.max_sequences,
            max_model_len=limits.max_model_len,
        )
        self._network = model.network
        self._tensor_group = model.sharding.tensor
        self._is_first_stage = model.sharding.stage == 0
        self._tokens = ops.buffer((limits.max_rows,), "int32")
        self._ngram_tables = model.manifest.local(NgramTableSpec)
        self._head_slots = None
        if self._is_first_stage and model.adapters.limits:
            self._head_slots = HeadSlots(ops, LOGIT_ROWS)
        self._replay_layers = ops.capture(self._layers, limits.max_rows)
        if self._is_first_stage:
            # Collectives carry fp32, so the int32 tokens are viewed as that. An all-gather copies
            # them unchanged, and puts rank 0's first.
            self._all_sampled = ops.buffer((1, self._tensor_group.size * limits.max_sequences))
            # The sampler leaves its tokens here, so that the next step can read them on the device.
            self.sampled_tokens = self._all_sampled.view(self._tokens.dtype)[
                0, : limits.max_sequences
            ]
            self._head_rows = ops.buffer((LOGIT_ROWS,), "int32")
            self._head_input = ops.buffer((LOGIT_ROWS, self._network.hidden.spec.width))
            self._logits = ops.buffer((LOGIT_ROWS, model.head.padded_vocab_size))
            self._replay_embedding = ops.capture(self._embedding, limits.max_rows)
            self._replay_head = ops.capture(self._head, min(limits.max_rows, LOGIT_ROWS))

    def run(self, step: RunStep) -> None:
        self.prepare(step)
        self.forward(step)

    def prepare(self, step: RunStep) -> None:
        """Readies the states and the input arrays, and starts the hidden states."""
        self.ops.restore_captures()
        self.states.copy_in(step.copies_in)
        for chunk in step.chunks:
            if chunk.start == 0:
                self.states.clear(chunk.state_slot)
        self.batch.write(step.chunks, step.row_inputs)
        self.ops.write(self._tokens, step.tokens)
        for table in self._ngram_tables:
            embeddings = self.model.handles[table].value.embed(step.histories)
            self.ops.write(self.model.handles[table.output].value, embeddings)
        if not self._is_first_stage:
            self.receive_hidden(len(step.tokens))
            return
        if self._head_slots:
            self._head_slots.launched(step, is_pipelined=self.ring is not None)
        if step.sampled_rows:
            self._take_sampled_tokens(step.sampled_rows)
        self._replay_embedding(len(step.tokens))

    def forward(self, step: RunStep) -> None:
        """Runs this stage's layers on what `prepare` left."""
        self._replay_layers(len(step.tokens))
        if self.ring:
            self.ring.send(self._network.hidden.rows(len(step.tokens)))
        self.states.copy_out(step.copies_out)

    def receive_hidden(self, num_rows: int) -> None:
        assert self.ring
        self.ring.receive(self._network.hidden.rows(num_rows))
        if self._head_slots:
            self._head_slots.came_back()

    def compute_logits(self, rows: list[int]) -> Array:
        """Returns [rows, vocab_size] for at most `LOGIT_ROWS` rows. The next call overwrites it."""
        self.ops.write(self._head_rows, rows)
        if self._head_slots:
            self._head_slots.gather(rows)
        self._replay_head(len(rows))
        return self._logits[: len(rows), : self.model.head.vocab_size]

    @property
    def passes(self) -> list[Capture]:
        """What takes the first stage from its tokens to logits."""
        return [self._replay_embedding, self._replay_layers, self._replay_head]

    def decode_loop(self, tokens: list[int]) -> DecodeLoop:
        """Readies the latest step to be repeated, from the tokens that it sampled.

        That step must have been all decodes, on a single rank, with one call for all their logits.
        """
        self.ops.write(self._tokens, tokens)
        return DecodeLoop(
            passes=self.passes,
            tokens=self._tokens,
            counters=self.batch.lend_counters(),
            logits=self._logits[: len(tokens), : self.model.head.vocab_size],
        )

    def _take_sampled_tokens(self, sampled_rows: list[tuple[int, int]]) -> None:
        """These tokens go from rank 0's sampler to every rank's input without meeting a host."""
        if self._tensor_group.size > 1:
            own = self._all_sampled[:, : len(self.sampled_tokens)]
            self._tensor_group.all_gather(self._all_sampled, own)
        rows, indices = upload(self.ops, np.array(sampled_rows).T, "int32")
        self._tokens[rows] = self.sampled_tokens[indices]

    def _embedding(self, num_rows: int) -> None:
        slots = self.batch.forward_batch(num_rows).inputs.get(ADAPTER_SLOTS)
        with self.model.adapters.applied(slots):
            self._network.embed(self.ops, self._tokens[:num_rows])

    def _layers(self, num_rows: int) -> None:
        hidden = self._network.hidden.rows(num_rows)
        if self._is_first_stage:  # Each token's embedding is on one rank, and zeros on the others.
            self._tensor_group.all_reduce(hidden)
        batch = self.batch.forward_batch(num_rows)
        with self.model.adapters.applied(batch.inputs.get(ADAPTER_SLOTS)):
            self._network.forward(self.ops, hidden, batch)

    def _head(self, num_rows: int) -> None:
        x = self._head_input[:num_rows]
        self.ops.gather(x, self._network.hidden.value, self._head_rows[:num_rows])
        slots = self._head_slots.buffer[:num_rows] if self._head_slots else None
        with self.model.adapters.applied(slots):
            x = self._network.final_hidden(self.ops, x)
            self.model.head(self.ops, x, out=self._logits[:num_rows])
