"""Drafts from a network: the target model's own MTP layer, or a smaller model.

The network has a cache and states of its own, under the target's page and slot numbers. So it
shares prefixes and is preempted along with the target, and nothing that it does can change a token.
"""

from stoker.layers.embedding import NO_TOKEN
from stoker.models.mtp import MtpNetwork
from stoker.schedule.cache.policy import CacheCopy
from stoker.schedule.plan import Chunk
from stoker.schedule.sequence import Sequence
from stoker.worker.model.rank_model import RankModel
from stoker.worker.sampling.sampler import draw_for
from stoker.worker.speculation.draft_runner import ComputeDraftLogits, RunDraftStep
from stoker.worker.speculation.rollback import SlotPairs
from stoker.worker.step.commands import ChunkInput, RunStep, page_tables_of
from stoker.worker.step.executor import Executor
from stoker.worker.step.histories import TokenHistories
from stoker.worker.step.image_positions import ImagePositions
from stoker.worker.step.model_runner import LOGIT_ROWS

# The chance that a guess is right, by its depth, until the request shows otherwise.
ASSUMED_CHANCES = [0.7] * 4

Rows = dict[Sequence, int]  # each sequence's last row in the network's latest step


class NetworkDrafter:
    """Rank 0 reads verified tokens in the lower state slots, and guesses in the upper ones."""

    def __init__(self, executor: Executor, model: RankModel, slots: SlotPairs) -> None:
        mtp = model.network if isinstance(model.network, MtpNetwork) else None
        self._executor = executor
        self._slots = slots
        self._image_positions = ImagePositions(executor.runner.model, network=model)
        self._histories = TokenHistories(model)
        self._vocab_size = model.head.vocab_size
        self._has_state = model.manifest.state_floats > 0
        self._shift = 1 if mtp else 0  # An MTP layer's row holds the next position's token.
        self._blanks_first_token = bool(mtp and mtp.blanks_first_token)
        # Without a state, reading a row twice does no harm. So a draft model reads the newest token
        # together with the verified ones, and its first guess needs no step of its own.
        self._reads_ahead = not mtp and not self._has_state

    def read(
        self, step: RunStep, verified_ends: list[tuple[Sequence, int]], lengths: dict[Sequence, int]
    ) -> Rows:
        """Runs the network on the target's step, with each chunk up to its verified end."""
        own_step = RunStep(
            [], [], self._own_copies(step.copies_in), self._own_copies(step.copies_out)
        )
        hidden_rows: list[int] = []
        last_rows = {}
        target_row = 0
        for chunk, (sequence, end) in zip(step.chunks, verified_ends, strict=True):
            page_tables = chunk.page_tables
            if self._reads_ahead and sequence in lengths:
                end += 1
                # It may have been preempted and have resumed, without this chunk's earlier pages.
                tables = zip(page_tables, page_tables_of(sequence), strict=True)
                page_tables = tuple(then + now[len(then) :] for then, now in tables)
            num_rows = end - chunk.start
            tokens = sequence.tokens[chunk.start + self._shift : end + self._shift].tolist()
            if chunk.start == 0 and self._blanks_first_token:
                tokens[:1] = [NO_TOKEN]
            # A request that has failed gave no next token.
            own_step.tokens += tokens + [NO_TOKEN] * (num_rows - len(tokens))
            slot = self._slots.lower(chunk.state_slot)
            own_step.chunks.append(ChunkInput(chunk.start, end, slot, page_tables))
            hidden_rows += range(target_row, target_row + num_rows)
            last_rows[sequence] = len(own_step.tokens) - 1
            target_row += chunk.end - chunk.start
        self._add_inputs(own_step, [sequence for sequence, _ in verified_ends], drafts={})
        self._executor.execute(RunDraftStep(own_step, hidden_rows))
        return last_rows

    def guess(self, rows: Rows, lengths: dict[Sequence, int]) -> dict[Sequence, list[int]]:
        """Returns drafts of these lengths. It must follow the `read` that returned `rows`."""
        drafts: dict[Sequence, list[int]] = {sequence: [] for sequence in lengths}
        growing = list(lengths)
        first_own_depth = 1 if self._shift or self._reads_ahead else 0
        depth = 0
        while growing:
            if depth >= first_own_depth:
                rows = self._extend(growing, drafts, rows, is_first=depth == first_own_depth)
            for sequence, token in zip(growing, self._sample(growing, rows, depth), strict=True):
                if 0 <= token < self._vocab_size:
                    drafts[sequence].append(token)
            depth += 1
            growing = [each for each in growing if depth == len(drafts[each]) < lengths[each]]
        return drafts

    def _extend(
        self,
        sequences: list[Sequence],
        drafts: dict[Sequence, list[int]],
        rows: Rows,
        *,
        is_first: bool,
    ) -> Rows:
        """Runs one more row for each sequence, from its latest token or guess."""
        step = RunStep([], [])
        command = RunDraftStep(step, [rows[each] for each in sequences], takes_own_rows=True)
        for sequence in sequences:
            step.tokens.append((drafts[sequence] or sequence.tokens)[-1])
            end = len(sequence.tokens) + len(drafts[sequence]) - self._shift
            slot = self._slots.upper(sequence.state_slot)
            step.chunks.append(ChunkInput(end - 1, end, slot, page_tables_of(sequence)))
            if is_first and self._has_state:
                command.state_copies.append((self._slots.lower(slot), slot))
        self._add_inputs(step, sequences, drafts)
        self._executor.execute(command)
        return {sequence: row for row, sequence in enumerate(sequences)}

    def _sample(self, sequences: list[Sequence], rows: Rows, depth: int) -> list[int]:
        """It uses the target's random numbers, so that like distributions give the same token."""
        tokens = []
        for first in range(0, len(sequences), LOGIT_ROWS):
            part = sequences[first : first + LOGIT_ROWS]
            logits = self._executor.execute(ComputeDraftLogits([rows[each] for each in part]))
            draws = [draw_for(each, self._vocab_size, ahead=depth) for each in part]
            tokens += self._executor.runner.ops.sample(logits, draws).tolist()
        return tokens

    def _add_inputs(
        self, step: RunStep, sequences: list[Sequence], drafts: dict[Sequence, list[int]]
    ) -> None:
        """A row is rotated as the target's row at the same position is."""
        own_chunks = zip(sequences, step.chunks, strict=True)
        chunks = [Chunk(sequence, chunk.start, chunk.end) for sequence, chunk in own_chunks]
        step.row_inputs |= self._image_positions.row_inputs(chunks)
        step.histories = self._histories.of(chunks, drafts)

    def _own_copies(self, copies: list[CacheCopy]) -> list[CacheCopy]:
        if not self._has_state:
            return []
        return [CacheCopy(self._slots.lower(slot), pages) for slot, pages in copies]
