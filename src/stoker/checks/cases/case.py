"""A case is a recorded call with inputs to run it on. The inputs are the same in every run."""

import zlib
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stoker.checks.cases import caches, inputs
from stoker.checks.cases.batches import (
    PageTables,
    Span,
    describe_mix,
    sequence_mixes,
    spans_in_context,
)
from stoker.checks.cases.calls import (
    GUARD,
    Call,
    TracedAdapters,
    TracedArray,
    TracedBatch,
    TracedCache,
    TracedKvCache,
    TracedMatrix,
    TracedState,
)
from stoker.checks.cases.values import Random, normal
from stoker.contract.settings import PAGE_TOKENS, Dtype
from stoker.ops.interface import Batch, BufferType

CACHE_WRITERS = {"write_cache", "rotate_and_cache", "write_rows", "pool_keys", "average_keys"}
# A recurrent state is checked through its effect on the next step. The states of these ops hold a
# window of recent tokens, which takes a few steps to fill.
STATE_STEPS = 2
WINDOW_STEPS = 5
WINDOWED_OPS = {"convolve", "pool_keys", "average_keys"}
# The indexer keeps all of a context that fits its selection, whatever the scores. So its cases have
# a context of this many times the selection's size.
CONTEXT_PER_SELECTION = 6
CONTEXT_PER_WINDOW = 4  # so that a prompt, which gets a third of the context, is past its window

Buffers = list[NDArray[Any]]  # flat, and indexed by `TracedArray.buffer`


class Step(NamedTuple):
    """The inputs of one run of the op."""

    buffers: Buffers
    spans: list[Span]
    batch: Batch | None


class Inputs(NamedTuple):
    """All of a case's inputs."""

    steps: list[Step]  # caches and states carry over from each to the next
    pages: dict[TracedCache, caches.Pages]  # each cache before the first step


class Case(NamedTuple):
    call: Call
    mix: list[int]  # each sequence's tokens, if the op takes a batch
    context: int  # the tokens of context that its decodes have

    def __str__(self) -> str:
        return f"{self.call.op} ({self.description})"

    @property
    def description(self) -> str:
        rows = self.call.rows
        parts = [_describe_operands(self.call), "1 row" if rows == 1 else f"{rows} rows"]
        if rows > 1 and self.mix:
            parts.append(describe_mix(self.mix))
        return ", ".join(parts)

    def make_inputs(self, dtype: Dtype) -> Inputs:
        call = self.call
        random = np.random.default_rng(zlib.crc32(str(self).encode()))
        if self.mix:
            (batch,) = call.arguments_of(TracedBatch)
            schedule = self._spans_by_step(batch)
            tables = PageTables(random, batch, [span.end for span in schedule[-1]])
            steps = [self._make_step(random, spans, tables.batch(spans)) for spans in schedule]
            page_count = tables.pages
            if call.op == "pool_keys":  # a state may hold gates that already have their biases
                first, *later = (host_arguments(call, step.buffers, None) for step in steps)
                for arguments in later:
                    arguments.biases[:] = first.biases
        else:
            steps = [self._make_step(random, [], None)]
            page_count = -(-call.rows // PAGE_TOKENS)
        pages = {
            cache: self._make_pages(random, cache, dtype, page_count)
            for cache in call.arguments_of(TracedCache)
        }
        return Inputs(steps, pages)

    def _make_pages(
        self, random: Random, cache: TracedCache, dtype: Dtype, count: int
    ) -> caches.Pages:
        if self.call.op in CACHE_WRITERS:
            return np.zeros((count, caches.page_bytes(cache, dtype)), np.uint8)
        values = normal(random, caches.value_shape(cache, count))
        if self.call.op == "select_tokens":
            values = inputs.whole_numbers(values)
        return caches.encode(cache, dtype, values)

    def _spans_by_step(self, batch: TracedBatch) -> list[list[Span]]:
        if not self.call.arguments_of(TracedState):
            return [spans_in_context(self.mix, batch, self.context)]
        fills_slowly = self.call.op in WINDOWED_OPS and max(self.mix) < WINDOW_STEPS
        steps = range(WINDOW_STEPS if fills_slowly else STATE_STEPS)
        return [[Span(step * tokens, tokens) for tokens in self.mix] for step in steps]

    def _make_step(self, random: Random, spans: list[Span], batch: Batch | None) -> Step:
        buffers = [
            normal(random, (size,)) if dtype == "float32" else np.zeros(size, dtype)
            for size, dtype in buffer_sizes(self.call)
        ]
        inputs.prepare(self.call.op, random, host_arguments(self.call, buffers, batch))
        return Step(buffers, spans, batch)


def cases_of(call: Call, context: int) -> list[Case]:
    """Returns a case for each mix of sequences, or a single one if the op takes no batch."""
    if not call.arguments_of(TracedBatch):
        return [Case(call, [], context)]
    (batch,) = call.arguments_of(TracedBatch)
    if call.op == "select_tokens":
        context = max(context, CONTEXT_PER_SELECTION * call.arguments["out"].positions.shape[1])
    if call.op == "attention":
        context = max(context, CONTEXT_PER_WINDOW * (call.arguments["options"].window or 0))
    return [Case(call, mix, context) for mix in sequence_mixes(call.rows, batch.sequences)]


def buffer_sizes(call: Call) -> list[tuple[int, BufferType]]:
    """Returns the elements and the type of each buffer that the call's arrays lie in."""
    sizes: dict[int, tuple[int, BufferType]] = {}
    for array in sorted(
        call.arguments_of(TracedArray), key=lambda array: (array.buffer, array.end)
    ):
        sizes[array.buffer] = array.end + GUARD, array.dtype
    return list(sizes.values())


def host_arguments(call: Call, buffers: Buffers, batch: Batch | None) -> inputs.Arguments:
    """Returns the call's arguments, with its arrays as views of these NumPy buffers."""

    def replace(traced: Any) -> Any:
        if isinstance(traced, TracedArray):
            return traced.view(buffers[traced.buffer])
        return batch if isinstance(traced, TracedBatch) else traced

    return inputs.Arguments(**call.map_arguments(replace))


def _describe_operands(call: Call) -> str:
    if matrices := call.arguments_of(TracedMatrix):
        text = " and ".join(map(_describe_matrix, matrices))
        return f"{text}, LoRA" if call.arguments_of(TracedAdapters) else text
    widest = max(array.shape[-1] for array in call.arguments_of(TracedArray)[:2])
    words = [f"width {widest}"]
    for cache in call.arguments_of(TracedCache):
        if isinstance(cache, TracedKvCache):
            words.append(f"{cache.heads}x{cache.head_dim} KV")
        if cache.fp8:
            words.append("fp8")
    if call.op == "attention" and call.arguments["options"].window:
        words.append(f"window {call.arguments['options'].window}")
    if call.op == "encoder_attention" and call.arguments["window"] is not None:
        words.append(f"window {call.arguments['window']}")
    if call.op in ("activate", "norm_and_gate"):
        words.append(call.arguments["kind"])
    return ", ".join(words)


def _describe_matrix(matrix: TracedMatrix) -> str:
    shape = matrix.shape
    sizes = [shape.outputs, shape.inputs]
    if shape.experts > 1:
        sizes.insert(0, shape.experts)
    text = f"{'x'.join(map(str, sizes))} {'+'.join(sorted(matrix.kinds))}"
    return f"{text} gated" if shape.gated else text
