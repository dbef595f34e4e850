"""The mixes of prefills and decodes that an op is checked on, and their page tables."""

from typing import NamedTuple

import numpy as np

from stoker.checks.cases.calls import TracedBatch
from stoker.checks.cases.values import Random
from stoker.contract.settings import PAGE_TOKENS
from stoker.ops.interface import Batch

PROMPT_TOKENS = 16  # kernels treat a run of this many tokens or more as a prompt
BESIDE_A_PROMPT = (1, 5, 1)  # the tokens of the sequences that share a step with a long prompt
MAX_CACHED_TOKENS = 65_536  # of all sequences together, which bounds a case's memory


class Span(NamedTuple):
    """One sequence's rows in a step."""

    start: int  # the position of the first row
    tokens: int

    @property
    def end(self) -> int:
        return self.start + self.tokens


def sequence_mixes(rows: int, max_sequences: int) -> list[list[int]]:
    """Returns ways to divide a step's rows among sequences, as each sequence's tokens.

    Ops launch one kernel for decodes and another for prompts, and each skips the other's sequences.
    Between them, the mixes give work to both.
    """
    if rows <= max_sequences:
        mix = [1] * rows
    else:
        mix = []
        for tokens in BESIDE_A_PROMPT[: max_sequences - 1]:
            if sum(mix) + tokens < rows:
                mix.append(tokens)
        mix.append(rows - sum(mix))
    return [mix] if len(mix) == 1 or mix[-1] >= PROMPT_TOKENS else [mix, [rows]]


def describe_mix(mix: list[int]) -> str:
    if max(mix) == 1:
        return "decodes"
    return "prompt" if len(mix) == 1 else "mixed"


def spans_in_context(mix: list[int], batch: TracedBatch, context: int) -> list[Span]:
    """Gives each decode its own position near `context`, and each prompt one near a third of it.

    Prompts get less context because the reference's memory grows with their tokens times their
    context.
    """
    capacity = batch.table_width * PAGE_TOKENS
    depth = min(context, MAX_CACHED_TOKENS // len(mix))
    spans = []
    for index, tokens in enumerate(mix):
        deepest = min(depth // 3 if tokens >= PROMPT_TOKENS else depth, capacity - tokens)
        spans.append(Span(max(0, deepest - 7 * index % 64), tokens))
    return spans


class PageTables:
    """Gives each sequence shuffled pages for `lengths[sequence]` tokens, and a state slot."""

    def __init__(self, random: Random, batch: TracedBatch, lengths: list[int]) -> None:
        counts = [-(-length // PAGE_TOKENS) for length in lengths]
        self.pages = sum(counts)
        # A step may have more rows than the context limit lets one sequence hold.
        self._table = np.zeros((batch.sequences, max(batch.table_width, *counts)), np.int32)
        pages_by_sequence = np.split(random.permutation(self.pages), np.cumsum(counts)[:-1])
        for sequence, pages in enumerate(pages_by_sequence):
            self._table[sequence, : len(pages)] = pages
        self._state_slots = np.zeros(batch.sequences, np.int32)
        self._state_slots[: len(lengths)] = random.permutation(len(lengths))

    def batch(self, spans: list[Span]) -> Batch:
        """Returns the `Batch` of a step with these spans, as NumPy arrays."""
        tokens = [span.tokens for span in spans]
        positions = np.concatenate([np.arange(span.start, span.end) for span in spans])
        pages = self._table[np.repeat(np.arange(len(spans)), tokens), positions // PAGE_TOKENS]
        starts = np.zeros(len(self._table) + 1, np.int32)
        starts[1 : len(spans) + 1] = np.cumsum(tokens)
        return Batch(
            positions=positions.astype(np.int32),
            slot_mapping=(pages * PAGE_TOKENS + positions % PAGE_TOKENS).astype(np.int32),
            query_starts=starts,
            page_table=self._table,
            state_slots=self._state_slots,
        )
