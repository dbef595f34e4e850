"""The fixed int32 arrays that tell a captured step where its rows belong."""

from collections.abc import Mapping, Sequence

import numpy as np

from stoker.contract.settings import PAGE_TOKENS
from stoker.layers.interface import ForwardBatch
from stoker.layers.rope import ROTARY_AXES
from stoker.manifest.records import RowInputSpec
from stoker.ops.backend import Backend
from stoker.ops.interface import Array, Batch
from stoker.ops.layouts import padded
from stoker.worker.model.rank_model import RankModel
from stoker.worker.step.commands import ChunkInput


class BatchBuffers:
    """Holds a step's positions, page tables and row inputs, at addresses that never change.

    Under context parallelism a page is longer, and each rank holds `PAGE_TOKENS` of it, in turn.
    """

    def __init__(
        self,
        ops: Backend,
        model: RankModel,
        cache_groups: Sequence[str],
        *,
        max_rows: int,
        max_sequences: int,
        max_model_len: int,
    ) -> None:
        def integers(*shape: int) -> Array:
            return ops.buffer(shape, "int32")

        context = model.sharding.context
        self._ops = ops
        self._page_tokens = context.size * PAGE_TOKENS
        self._first_own_token = context.rank * PAGE_TOKENS  # within each page
        declared = [each.name for each in model.manifest.local(RowInputSpec)]
        # The positions, and then those of each rotary axis, share one buffer. They change in every
        # step, and so they reach a GPU in one transfer.
        self._rotary_axes = [name for name in declared if name in ROTARY_AXES]
        self._host_positions = np.zeros((1 + len(self._rotary_axes), padded(max_rows)), np.int32)
        self._all_positions = integers(self._host_positions.size)
        self._positions, *by_axis = self._all_positions.reshape(self._host_positions.shape)
        self._rotary_inputs = dict(zip(self._rotary_axes, by_axis, strict=True))
        self._local_positions = integers(max_rows) if context.size > 1 else None
        self._query_starts = integers(max_sequences + 1)
        self._state_slots = integers(max_sequences)
        self._cache_groups = cache_groups
        self._has_pages = not model.config.is_encoder
        max_pages = -(-max_model_len // self._page_tokens)
        self._page_tables = [integers(max_sequences, max_pages) for _ in cache_groups]
        self._slot_mappings = [integers(max_rows) for _ in cache_groups]
        self._row_inputs = {
            name: integers(max_rows) for name in declared if name not in ROTARY_AXES
        }
        self._last_written: dict[object, object] = {}

    def forward_batch(self, num_rows: int) -> ForwardBatch:
        local_positions = self._local_positions
        groups = {
            name: Batch(
                positions=self._positions[:num_rows],
                slot_mapping=self._slot_mappings[group][:num_rows],
                query_starts=self._query_starts,
                page_table=self._page_tables[group],
                state_slots=self._state_slots,
                local_positions=None if local_positions is None else local_positions[:num_rows],
            )
            for group, name in enumerate(self._cache_groups)
        }
        buffers = self._rotary_inputs | self._row_inputs
        inputs = {name: buffer[:num_rows] for name, buffer in buffers.items()}
        return ForwardBatch(groups, inputs)

    def write(self, chunks: list[ChunkInput], row_inputs: Mapping[str, list[int]]) -> None:
        """A row input defaults to zeros, but rotary positions default to the cache's."""
        positions: list[int] = []
        query_starts = [0]
        for chunk in chunks:
            positions += range(chunk.start, chunk.end)
            query_starts.append(len(positions))
        self._write_positions(positions, row_inputs)
        self._update("query starts", self._query_starts, query_starts)
        self._update("state slots", self._state_slots, [chunk.state_slot for chunk in chunks])
        if self._local_positions is not None:
            local_positions = list(map(self._local_position, positions))
            self._update("local positions", self._local_positions, local_positions)
        if self._has_pages:
            for group in range(len(self._cache_groups)):
                self._write_pages(group, chunks)
        for name, buffer in self._row_inputs.items():
            self._update(("row input", name), buffer, row_inputs.get(name, [0] * len(positions)))

    def lend_counters(self) -> list[Array]:
        """Returns the arrays in which a decode's row grows by 1 a step, within a page.

        The caller may change them until the next `write`.
        """
        self._last_written.clear()
        return [self._positions, *self._rotary_inputs.values(), *self._slot_mappings]

    def _write_positions(self, positions: list[int], row_inputs: Mapping[str, list[int]]) -> None:
        if not self._rotary_axes:
            self._update("positions", self._positions, positions)
            return
        kinds = [positions, *(row_inputs.get(axis, positions) for axis in self._rotary_axes)]
        if not self._has_changed("positions", kinds):
            return
        host = self._host_positions
        host[:, : len(positions)] = kinds
        end_of_last_kind = host.size - host.shape[1] + len(positions)
        self._ops.write(self._all_positions, host.reshape(-1)[:end_of_last_kind])

    def _write_pages(self, group: int, chunks: list[ChunkInput]) -> None:
        slot_mapping = []
        for index, chunk in enumerate(chunks):
            table = chunk.page_tables[group]
            if self._has_changed((group, index), table):
                self._ops.write(self._page_tables[group][index], np.frombuffer(table, np.int32))
            pages = memoryview(table).cast("i")
            for position in range(chunk.start, chunk.end):
                page, offset = divmod(position, self._page_tokens)
                offset -= self._first_own_token
                # A draft network may guess past the pages that its sequence has.
                is_cached_here = 0 <= offset < PAGE_TOKENS and page < len(pages)
                slot_mapping.append(pages[page] * PAGE_TOKENS + offset if is_cached_here else -1)
        self._update(("slot mapping", group), self._slot_mappings[group], slot_mapping)

    def _local_position(self, position: int) -> int:
        """Returns the index of this rank's last token at or before the position, or -1."""
        page, offset = divmod(position, self._page_tokens)
        return page * PAGE_TOKENS + max(-1, min(offset - self._first_own_token, PAGE_TOKENS - 1))

    def _update(self, name: object, buffer: Array, values: list[int]) -> None:
        """Skips a write that would change nothing, since on a GPU each is a transfer."""
        if self._has_changed(name, values):
            self._ops.write(buffer, values)

    def _has_changed(self, name: object, values: object) -> bool:
        has_changed = self._last_written.get(name) != values
        self._last_written[name] = values
        return has_changed
