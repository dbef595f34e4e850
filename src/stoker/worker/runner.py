"""Runs one planned step: fills the fixed input arrays, replays the model, samples and scores."""

import math
from collections.abc import Iterator
from typing import TypeVar

from stoker.contract.messages import Output
from stoker.contract.settings import PAGE_TOKENS, Settings
from stoker.models.base import Model
from stoker.models.vision import Tower
from stoker.ops.interface import Array, Batch, Ops
from stoker.schedule.scheduler import Chunk
from stoker.schedule.sequence import Sequence
from stoker.worker.pictures import Pictures
from stoker.worker.sampler import DEAD_END, Sampler
from stoker.worker.sizing import LOGIT_ROWS

T = TypeVar("T")


class Runner:
    def __init__(
        self, ops: Ops, model: Model, tower: Tower | None, settings: Settings, max_model_len: int
    ) -> None:
        rows = settings.max_num_batched_tokens
        sequences = min(rows, settings.max_num_seqs)
        self._ops, self._model = ops, model
        self._tokens = ops.buffer((rows,), "int32")
        self._batch = Batch(
            positions=ops.buffer((rows,), "int32"),
            slots=ops.buffer((rows,), "int32"),
            starts=ops.buffer((sequences + 1,), "int32"),
            page_table=ops.buffer((sequences, -(-max_model_len // PAGE_TOKENS)), "int32"),
            state_slots=ops.buffer((sequences,), "int32"),
        )
        self._pictures = tower and Pictures(ops, tower, model)
        self._picked_rows = ops.buffer((LOGIT_ROWS,), "int32")
        self._picked = ops.buffer((LOGIT_ROWS, model.state_width))
        self._logits = ops.buffer((LOGIT_ROWS, model.config.vocab_size))
        self._sampler = Sampler(ops, LOGIT_ROWS, model.config.vocab_size)
        self._run_embed = ops.capture(lambda count: model.embed(ops, self._tokens[:count]), rows)
        self._run_body = ops.capture(self._body, rows)
        self._run_head = ops.capture(self._head, LOGIT_ROWS)

    def run(self, chunks: list[Chunk]) -> list[Output]:
        """Appends each new token to its sequence. Returns what the front has to hear."""
        starts = self._write_inputs(chunks)
        self._run_embed(starts[-1])
        if self._pictures:
            for chunk, row in zip(chunks, starts, strict=False):
                self._pictures.place(chunk, row)
        self._run_body(starts[-1])
        outputs = {sequence: Output(sequence.request.id) for sequence, _, _ in chunks}
        scored: list[tuple[int, tuple[Sequence, int]]] = []
        sampled: list[tuple[int, Sequence]] = []
        complete: list[Sequence] = []
        for (sequence, start, end), row in zip(chunks, starts, strict=False):
            unscored = sequence.unscored
            for position in range(max(start, unscored.start), min(end, unscored.stop)):
                scored.append((row + position - start, (sequence, sequence.tokens[position + 1])))
            sequence.unscored = range(max(end, unscored.start), unscored.stop)
            if end == len(sequence.tokens):
                complete.append(sequence)
                if not sequence.finish_reason():
                    sampled.append((row + end - start - 1, sequence))

        for logits, pairs in self._logit_slices(scored):
            self._score_prompts(logits, pairs, outputs)
        for logits, sequences in self._logit_slices(sampled):
            self._sample(logits, sequences, outputs)
        for sequence in complete:
            output = outputs[sequence]
            output.finish_reason = output.finish_reason or sequence.finish_reason()
        return [o for o in outputs.values() if o.tokens or o.prompt_scores or o.finish_reason]

    def _body(self, rows: int) -> None:
        batch = self._batch
        batch = batch._replace(positions=batch.positions[:rows], slots=batch.slots[:rows])
        self._model.transform(self._ops, self._model.hidden[:rows], batch)

    def _head(self, rows: int) -> None:
        self._ops.gather(self._picked[:rows], self._model.hidden.value, self._picked_rows[:rows])
        self._model.logits(self._ops, self._logits[:rows], self._picked[:rows])

    def _write_inputs(self, chunks: list[Chunk]) -> list[int]:
        """Returns each chunk's first row, and then the number of rows."""
        tokens: list[int] = []
        positions: list[int] = []
        slots: list[int] = []
        starts = [0]
        for index, (sequence, start, end) in enumerate(chunks):
            pages = sequence.pages
            tokens += sequence.tokens[start:end]
            positions += range(start, end)
            slots += [
                pages[p // PAGE_TOKENS] * PAGE_TOKENS + p % PAGE_TOKENS for p in range(start, end)
            ]
            starts.append(len(tokens))
            self._ops.write(self._batch.page_table[index], pages)
        self._ops.write(self._tokens, tokens)
        self._ops.write(self._batch.positions, positions)
        self._ops.write(self._batch.slots, slots)
        self._ops.write(self._batch.starts, starts)
        self._ops.write(self._batch.state_slots, [chunk.sequence.slot for chunk in chunks])
        return starts

    def _logit_slices(self, wanted: list[tuple[int, T]]) -> Iterator[tuple[Array, list[T]]]:
        """The logits of these rows, a bounded number at a time, with what came beside each row."""
        for first in range(0, len(wanted), LOGIT_ROWS):
            part = wanted[first : first + LOGIT_ROWS]
            self._ops.write(self._picked_rows, [row for row, _ in part])
            self._run_head(len(part))
            yield self._logits[: len(part)], [item for _, item in part]

    def _score_prompts(
        self, logits: Array, pairs: list[tuple[Sequence, int]], outputs: dict[Sequence, Output]
    ) -> None:
        counts = [sequence.request.params.prompt_logprobs or 0 for sequence, _ in pairs]
        scores = self._sampler.score(logits, [token for _, token in pairs], counts)
        for (sequence, _), score in zip(pairs, scores, strict=True):
            outputs[sequence].prompt_scores.append(score)
            if math.isnan(score.logprob):
                outputs[sequence].finish_reason = "error"

    def _sample(
        self, logits: Array, sequences: list[Sequence], outputs: dict[Sequence, Output]
    ) -> None:
        tokens = self._sampler.sample(logits, sequences)
        for row, (sequence, token) in enumerate(zip(sequences, tokens, strict=True)):
            output, params = outputs[sequence], sequence.request.params
            if token < 0:
                output.finish_reason, output.dead_end = "error", token == DEAD_END
                continue
            sequence.tokens.append(token)
            output.tokens.append(token)
            if params.logprobs is not None:
                score = self._sampler.score_sampled(logits[row : row + 1], token, params)
                output.scores.append(score)
