"""The CPU backend: NumPy buffers and the C++ kernels in `csrc`.

Each kernel function checks its arguments and returns a launch, which is the kernel bound to its
buffers. An op runs that launch at once, or records it during a capture. A recorded list of launches
is a "tape", the CPU's counterpart of a CUDA graph.
"""

import math
import mmap
import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from stoker.contract.settings import Dtype
from stoker.ops.backend import Backend, Capture, DecodeLoop, Draw, LowRank, Restore, Scores
from stoker.ops.builds import load_kernels
from stoker.ops.filters import process_row
from stoker.ops.interface import (
    CAUSAL,
    PLAIN_SIGMOID,
    SWIGLU,
    Activation,
    Adapters,
    AdapterWeights,
    Array,
    AttentionOptions,
    Batch,
    BufferType,
    Decay,
    Glu,
    KvCache,
    Matrix,
    Projection,
    RowCache,
    ScanConstants,
    Selection,
    SigmoidRouting,
    StreamMixing,
)
from stoker.ops.layouts import AdapterShape, MatrixShape
from stoker.ops.packing import HUGE_PAGE, Packer, give_back, growing_zero_pages, zero_pages
from stoker.ops.rows import Part

PULSE_SECONDS = 0.05  # A replay returns to Python about this often, for a heartbeat.
ADAPTER_ARENA_BYTES = 256 << 20  # Small matrices' adapter slots share huge pages of this much.


@dataclass(frozen=True)
class _Replay:
    parts: list[Any]  # tapes, and the host calls between them
    play: Callable[[Any, int], None]

    def __call__(self, rows: int) -> None:
        for part in self.parts:
            self.play(part, rows)


def _parts_of(passes: Sequence[Capture]) -> list[Any]:
    return [part for each in passes for part in cast(_Replay, each.replay).parts]


class NativeOps(Backend):
    def __init__(
        self,
        dtype: Dtype,
        threads: int,
        kernels: Any = None,
        *,
        squeeze: bool = True,
        pool: Any = None,
    ) -> None:
        """Without `squeeze`, bf16 weights stay in 16 bits, which suits steps of many rows."""
        self.dtype = dtype
        self.threads = threads
        self._kernels = kernels or load_kernels()
        self._pool = pool or self._kernels.Pool(threads)
        self.packer = Packer(
            self._kernels,
            self._pool,
            round_activations=dtype != "float32",
            round_to_bfloat16=dtype == "bfloat16",
            squeeze=squeeze,
        )
        self.allows_integer_cache = True  # false if the user has named the cache's type
        self._adapter_arena = np.zeros(0, np.uint8)  # the part that is still free
        self._recording: list[Any] | None = None  # launches and host calls, while capturing
        self.instruction_set: str = self._kernels.__name__.rpartition("_kernels_")[2]
        noun = "threads" if threads > 1 else "thread"
        self.description = f"native ({self.instruction_set}, {threads} {noun})"

    def sibling(self, dtype: Dtype) -> "NativeOps":
        """Returns another backend, whose threads and memory are placed as this one's are."""
        return NativeOps(dtype, self.threads, self._kernels)

    def buffer(self, shape: tuple[int, ...], dtype: BufferType = "float32") -> Array:
        size = math.prod(shape) * np.dtype(dtype).itemsize
        is_large = size >= 4 * HUGE_PAGE
        memory = growing_zero_pages(size) if is_large else zero_pages(size, huge=False)
        return memory.view(dtype).reshape(shape)

    def write(self, buffer: Array, values: Any) -> None:
        buffer[: len(values)] = values

    def matrix(self, shape: MatrixShape, experts: Iterable[Iterable[Part]]) -> Matrix:
        return self.packer.assemble(shape, self.packer.pack(shape, experts))

    def adapter_weights(self, shape: AdapterShape) -> AdapterWeights:
        if len(self._adapter_arena) < shape.nbytes:
            self._adapter_arena = zero_pages(max(shape.nbytes, ADAPTER_ARENA_BYTES), huge=True)
        memory, self._adapter_arena = np.split(self._adapter_arena, [shape.nbytes])
        runs = [
            (module, run.start, len(run))
            for module, its_runs in enumerate(shape.modules)
            for run in its_runs
        ]
        runs.sort(key=lambda run: run[1])
        sizes = shape.num_slots, shape.experts, shape.max_rank, shape.inputs
        dtype = self._kernels.Dtype[shape.dtype]
        return self._kernels.AdapterWeights(memory, np.array(runs, np.int32), dtype, *sizes)

    def write_adapter(
        self, weights: AdapterWeights, slot: int, modules: Sequence[LowRank | None]
    ) -> None:
        weights.clear(slot)
        for index, module in enumerate(modules):
            if module:
                weights.write(self._pool, slot, index, *module)

    @property
    def packed_bytes(self) -> int:
        return self.packer.packed_bytes

    def read_bandwidth(self) -> float:
        """Measures the most bytes per second that the threads can read from memory."""
        size = max(512, 32 * self.threads) << 20  # far more than their caches hold
        memory = zero_pages(size, huge=True).view(np.uint64)
        return float(self._kernels.read_bandwidth(self._pool, memory))

    def loaded(self) -> None:
        self.packer.release_staging()

    def unloaded(self) -> None:
        self.packer.release_arena()

    def discard(self, buffers: list[Array]) -> Restore:
        """The addresses stay mapped, so the tapes stay valid and there is nothing to restore."""
        for buffer in buffers:
            give_back(buffer)
        return lambda: None

    def kv_cache(
        self,
        pages: Array,
        heads: int,
        head_dim: int,
        fp8: bool = False,
        value_dim: int = 0,
        may_round: bool = False,
    ) -> KvCache:
        dtype = self._kernels.Dtype["float8" if fp8 else self.dtype]
        is_integer = self.caches_integers(fp8, may_round)
        value_dim = value_dim or head_dim
        return self._kernels.KvCache(pages, dtype, heads, head_dim, value_dim, is_integer)

    def caches_integers(self, fp8: bool, may_round: bool) -> bool:
        """Returns whether such a KV cache holds 16-bit integers in place of bf16."""
        is_bfloat16 = self.dtype == "bfloat16" and not fp8
        is_allowed = may_round and self.allows_integer_cache
        return is_allowed and is_bfloat16 and bool(self._kernels.has_integer_cache)

    def row_cache(self, pages: Array, width: int, pool: int = 1, fp8: bool = False) -> RowCache:
        return self._kernels.RowCache(pages, self._kernels.Dtype[self.dtype], fp8, width, pool)

    def _record(self, forward: Callable[[int], object], most_rows: int) -> Callable[[int], object]:
        """Records `forward` on tapes. A host call starts a new tape."""
        recorded: list[Any] = []
        self._recording = recorded
        try:
            forward(most_rows)
        finally:
            self._recording = None
        parts: list[Any] = []
        for entry in recorded:
            if callable(entry):
                parts.append(entry)
                continue
            if not parts or callable(parts[-1]):
                parts.append(self._kernels.Tape())
            parts[-1].append(entry)
        return _Replay(parts, self._play)

    def _play(self, part: Any, rows: int) -> None:
        if callable(part):
            part(rows)
        else:
            next_launch = 0
            while next_launch := part.run_for(self._pool, rows, next_launch, PULSE_SECONDS):
                self.pulse()
        self.pulse()

    def can_repeat(self, passes: Sequence[Capture]) -> bool:
        return not any(map(callable, _parts_of(passes)))

    def repeat_decode(
        self, loop: DecodeLoop, draws: list[Draw], stop_tokens: list[int], descriptor: int
    ) -> list[list[int]]:
        sampled = np.empty(len(draws), np.int32).reshape(-1, len(loop.logits))
        step = _parts_of(loop.passes), loop.tokens, list(loop.counters), loop.logits
        sampling = np.array(draws, np.float64), sampled, np.array(stop_tokens, np.int32)
        num_steps = self._kernels.repeat_decode(self._pool, *step, *sampling, descriptor)
        return list(sampled[:num_steps].tolist())

    def host_call(self, function: Callable[[int], object], rows: int) -> None:
        if self._recording is None:
            function(rows)
        else:
            self._recording.append(function)

    def exchanger(
        self, descriptor: int, rank: int, size: int, waiting: memoryview
    ) -> Callable[..., None]:
        """Returns a `Group.exchange` through shared memory.

        Every rank of the group must have the same file open as `descriptor`. It must start empty.
        """
        os.ftruncate(descriptor, self._kernels.Mailboxes.bytes(size))
        memory = np.frombuffer(mmap.mmap(descriptor, 0), np.uint8)
        mailboxes = self._kernels.Mailboxes(memory, rank, size, np.asarray(waiting))

        def exchange(out: Array, x: Array, scatter: bool, summed: bool) -> None:
            self._issue(self._kernels.exchange(mailboxes, out, x, scatter, summed))

        return exchange

    def _issue(self, launch: Any) -> None:
        """Runs a launch, or records it during a capture."""
        if self._recording is None:
            launch.run(self._pool)
            self.pulse()
        else:
            self._recording.append(launch)

    def _native_batch(self, batch: Batch) -> Any:
        return self._kernels.Batch(
            batch.positions, batch.query_starts, batch.page_table, batch.state_slots
        )

    def _native_glu(self, glu: Glu) -> Any:
        activation = self._kernels.GluActivation[glu.activation]
        return self._kernels.Glu(activation, glu.limit, glu.slope, glu.up_offset)

    def _native_adapters(self, adapters: Adapters | None) -> Any:
        return self._kernels.Adapters(*adapters) if adapters else None

    def embed(
        self,
        out: Array,
        tokens: Array,
        table: Matrix,
        scale: float,
        first: int = 0,
        adapters: Adapters | None = None,
    ) -> None:
        self._issue(self._kernels.embed(out, tokens, table, scale, first))
        if adapters:
            native = self._native_adapters(adapters)
            self._issue(self._kernels.adapt_embeddings(out, tokens, native, scale, first))

    def gather(self, out: Array, x: Array, sources: Array) -> None:
        self._issue(self._kernels.gather(out, x, sources))

    def copy(self, out: Array, x: Array) -> None:
        self._issue(self._kernels.copy(out, x))

    def copy_state(self, out: Array, x: Array) -> None:
        self.copy(out, x)

    def mean_rows(self, out: Array, x: Array, spans: Array) -> None:
        self._issue(self._kernels.mean_rows(out, x, spans))

    def rms_norm(self, out: Array, x: Array, weight: Array, eps: float) -> None:
        self._issue(self._kernels.rms_norm(out, x, weight, eps))

    def layer_norm(self, out: Array, x: Array, weight: Array, bias: Array, eps: float) -> None:
        self._issue(self._kernels.layer_norm(out, x, weight, bias, eps))

    def activate(self, x: Array, kind: Activation, gate: Array | None = None) -> None:
        self._issue(self._kernels.activate(x, self._kernels.Activation[kind], gate))

    def soft_cap(self, x: Array, cap: float) -> None:
        self._issue(self._kernels.soft_cap(x, cap))

    def scale_by_position(self, x: Array, positions: Array, beta: float, period: int) -> None:
        self._issue(self._kernels.scale_by_position(x, positions, beta, period))

    def add(self, x: Array, y: Array) -> None:
        self._issue(self._kernels.add(x, y))

    def rescale(self, x: Array, scales: Array, centres: Array | None = None) -> None:
        self._issue(self._kernels.rescale(x, scales, centres))

    def clamp(self, out: Array, x: Array, bounds: Array) -> None:
        self._issue(self._kernels.clamp(out, x, bounds))

    def multiply(self, x: Array, y: Array) -> None:
        self._issue(self._kernels.multiply(x, y))

    def clear(self, x: Array) -> None:
        self._issue(self._kernels.clear(x))

    def linear(
        self,
        out: Array,
        x: Array,
        matrix: Matrix,
        bias: Array | None = None,
        scale: float = 1.0,
        accumulate: bool = False,
        glu: Glu = SWIGLU,
        adapters: Adapters | None = None,
    ) -> None:
        epilogue = bias, scale, accumulate, self._native_glu(glu)
        launch = self._kernels.linear(out, x, matrix, *epilogue, self._native_adapters(adapters))
        self._issue(launch)

    def linear_pair(self, first: Projection, second: Projection) -> None:
        """They are one job, so a matrix with few outputs leaves no thread idle."""
        if first.adapters or second.adapters:  # The shrunk rows of only one can be held at a time.
            for each in (first, second):
                NativeOps.linear(self, **each._asdict())
            return
        arguments = []
        for out, x, matrix, bias, glu, _ in (first, second):
            arguments += [out, x, matrix, bias, self._native_glu(glu)]
        self._issue(self._kernels.linear_pair(*arguments))

    def rope_angles(self, out: Array, positions: Array, frequencies: Array, scale: float) -> None:
        self._issue(self._kernels.rope_angles(out, positions, frequencies, scale))

    def rope(self, x: Array, angles: Array, head_dim: int, interleaved: bool = False) -> None:
        self._issue(self._kernels.rope(x, angles, head_dim, interleaved))

    def write_cache(self, cache: KvCache, keys: Array, values: Array, slots: Array) -> None:
        self._issue(self._kernels.write_cache(cache, keys, values, slots))

    def attention(
        self,
        out: Array,
        queries: Array,
        cache: KvCache,
        batch: Batch,
        scale: float,
        log_sums: Array | None = None,
        options: AttentionOptions = CAUSAL,
    ) -> None:
        launch = self._kernels.attention(
            out,
            queries,
            cache,
            self._native_batch(batch),
            scale,
            log_sums,
            options.window or 0,
            options.look_ahead,
            options.sinks,
            options.soft_cap or 0.0,
            options.rank,
            options.num_ranks,
        )
        self._issue(launch)

    def encoder_attention(
        self,
        out: Array,
        queries: Array,
        keys: Array,
        values: Array,
        query_starts: Array,
        head_dim: int,
        scale: float,
        window: int | None = None,
    ) -> None:
        reach = -1 if window is None else window
        may_round = self.dtype == "bfloat16"
        launch = self._kernels.encoder_attention(
            out, queries, keys, values, query_starts, head_dim, scale, reach, may_round
        )
        self._issue(launch)

    def merge_attention(
        self, out: Array, parts: Array, log_sums: Array, heads: int, first: int = 0
    ) -> None:
        self._issue(self._kernels.merge_attention(out, parts, log_sums, heads, first))

    def write_rows(self, cache: RowCache, x: Array, slots: Array) -> None:
        self._issue(self._kernels.write_rows(cache, x, slots))

    def pool_keys(
        self, cache: RowCache, keys: Array, gates: Array, biases: Array, tails: Array, batch: Batch
    ) -> None:
        launch = self._kernels.pool_keys(
            cache, keys, gates, biases, tails, self._native_batch(batch), batch.slot_mapping
        )
        self._issue(launch)

    def average_keys(
        self,
        cache: RowCache,
        keys: Array,
        angles: Array,
        weight: Array,
        eps: float,
        tails: Array,
        batch: Batch,
    ) -> None:
        launch = self._kernels.average_keys(
            cache, keys, angles, weight, eps, tails, self._native_batch(batch), batch.slot_mapping
        )
        self._issue(launch)

    def select_tokens(
        self,
        out: Selection,
        queries: Array,
        weights: Array | None,
        cache: RowCache,
        batch: Batch,
        candidates: Array | None = None,
    ) -> None:
        launch = self._kernels.select_tokens(
            out.positions, out.lasts, queries, weights, cache, self._native_batch(batch), candidates
        )
        self._issue(launch)

    def narrow_selection(self, own: Selection, candidates: Array, pool: int, rank: int) -> None:
        launch = self._kernels.narrow_selection(own.positions, own.lasts, candidates, pool, rank)
        self._issue(launch)

    def indexed_attention(
        self,
        out: Array,
        queries: Array,
        cache: KvCache,
        selection: Selection,
        batch: Batch,
        scale: float,
        log_sums: Array | None = None,
    ) -> None:
        native_batch = self._native_batch(batch)
        launch = self._kernels.indexed_attention(
            out, queries, cache, selection.positions, selection.lasts, native_batch, scale, log_sums
        )
        self._issue(launch)

    def sparse_attention(
        self,
        out: Array,
        queries: Array,
        cache: RowCache,
        selection: Selection,
        batch: Batch,
        scale: float,
        log_sums: Array | None = None,
    ) -> None:
        native_batch = self._native_batch(batch)
        launch = self._kernels.sparse_attention(
            out, queries, cache, selection.positions, selection.lasts, native_batch, scale, log_sums
        )
        self._issue(launch)

    def latent_attention(
        self,
        out: Array,
        queries: Array,
        cache: RowCache,
        rotary_queries: Array,
        rotary_cache: RowCache,
        batch: Batch,
        scale: float,
        selection: Selection | None = None,
        log_sums: Array | None = None,
    ) -> None:
        selected, lasts = selection or (None, None)
        launch = self._kernels.latent_attention(
            out,
            queries,
            cache,
            rotary_queries,
            rotary_cache,
            self._native_batch(batch),
            scale,
            selected,
            lasts,
            log_sums,
        )
        self._issue(launch)

    def convolve(
        self,
        x: Array,
        taps: Array,
        history: Array,
        batch: Batch,
        bias: Array | None = None,
        with_silu: bool = True,
    ) -> None:
        native_batch = self._native_batch(batch)
        self._issue(self._kernels.convolve(x, taps, history, native_batch, bias, with_silu))

    def delta_rule(
        self,
        out: Array,
        qkv: Array,
        decays: Array,
        strengths: Array,
        decay: Decay,
        key_dim: int,
        states: Array,
        batch: Batch,
    ) -> None:
        launch = self._kernels.delta_rule(
            out,
            qkv,
            decays,
            strengths,
            decay.rates,
            decay.biases,
            decay.floor,
            key_dim,
            states,
            self._native_batch(batch),
        )
        self._issue(launch)

    def norm_and_gate(
        self, x: Array, weight: Array, eps: float, kind: Activation, gate: Array
    ) -> None:
        activation = self._kernels.Activation[kind]
        self._issue(self._kernels.norm_and_gate(x, weight, eps, activation, gate))

    def selective_scan(
        self,
        out: Array,
        xbc: Array,
        steps: Array,
        constants: ScanConstants,
        state_size: int,
        states: Array,
        batch: Batch,
    ) -> None:
        launch = self._kernels.selective_scan(
            out, xbc, steps, *constants, state_size, states, self._native_batch(batch)
        )
        self._issue(launch)

    def gated_mean_square(self, out: Array, x: Array, gate: Array) -> None:
        self._issue(self._kernels.gated_mean_square(out, x, gate))

    def gated_norm(
        self,
        x: Array,
        gate: Array,
        weight: Array,
        groups: int,
        eps: float,
        mean_squares: Array | None = None,
    ) -> None:
        self._issue(self._kernels.gated_norm(x, gate, weight, groups, eps, mean_squares))

    def weigh_streams(self, mix: Array, streams: Array, mixing: StreamMixing) -> None:
        launch = self._kernels.weigh_streams(
            mix, streams, mixing.base, mixing.scales, mixing.norm_eps, mixing.eps, mixing.rounds
        )
        self._issue(launch)

    def read_streams(self, out: Array, streams: Array, mix: Array | None = None) -> None:
        self._issue(self._kernels.read_streams(out, streams, mix))

    def enter_streams(
        self, out: Array, zeros: Array, mix: Array, streams: Array, mixing: StreamMixing
    ) -> None:
        self._issue(self._kernels.enter_streams(out, zeros, mix, streams, *mixing))

    def write_streams(self, streams: Array, y: Array, mix: Array) -> None:
        self._issue(self._kernels.write_streams(streams, y, mix))

    def norm_streams(
        self, out: Array, streams: Array, weight: Array, count: int, eps: float
    ) -> None:
        self._issue(self._kernels.norm_streams(out, streams, weight, count, eps))

    def gate_streams(
        self, out: Array, streams: Array, gates: Array, zeros: Array | None = None
    ) -> None:
        self._issue(self._kernels.gate_streams(out, streams, gates, zeros))

    def add_to_streams(self, streams: Array, y: Array, logits: Array) -> None:
        self._issue(self._kernels.add_to_streams(streams, y, logits))

    def match_streams(self, queries: Array, keys: Array, values: Array) -> None:
        self._issue(self._kernels.match_streams(queries, keys, values))

    def route(
        self,
        experts: Array,
        weights: Array,
        logits: Array,
        renormalise: bool,
        bias: Array | None = None,
        scales: Array | None = None,
        options: SigmoidRouting = PLAIN_SIGMOID,
    ) -> None:
        launch = self._kernels.route(experts, weights, logits, renormalise, bias, scales, *options)
        self._issue(launch)

    def moe(
        self,
        out: Array,
        x: Array,
        experts: Array,
        weights: Array,
        gate_up: Matrix,
        down: Matrix,
        workspace: Array,
        scale: float,
        first: int = 0,
        glu: Glu = SWIGLU,
        gate_up_bias: Array | None = None,
        down_bias: Array | None = None,
        gate_up_adapters: Adapters | None = None,
        down_adapters: Adapters | None = None,
    ) -> None:
        first_product = gate_up, gate_up_bias, self._native_glu(glu)
        products = *first_product, down, down_bias
        adapters = map(self._native_adapters, (gate_up_adapters, down_adapters))
        launch = self._kernels.moe(
            out, x, experts, weights, *products, workspace, scale, first, *adapters
        )
        self._issue(launch)

    def reweigh(
        self, logits: Array, tokens: NDArray[Any], penalty: float, offsets: NDArray[np.float32]
    ) -> None:
        old = logits[tokens]
        logits[tokens] = np.where(old > 0, old / penalty, old * penalty) + offsets

    def sample(self, logits: Array, draws: list[Draw]) -> Array:
        tokens = np.empty(len(draws), np.int32)
        self._kernels.sample(tokens, logits, np.array(draws, np.float64)).run(self._pool)
        return tokens

    def process_logits(self, out: Array, logits: Array, draws: list[Draw], tokens: Array) -> None:
        for row, draw in enumerate(draws):
            process_row(out[row], logits[row], draw, tokens[row])

    def score(self, logits: Array, tokens: Array, best: int) -> Scores:
        ids = np.empty((len(tokens), 1 + best), np.int32)
        ids[:, 0] = tokens.clip(0, logits.shape[1] - 1)
        logprobs = np.empty(ids.shape, np.float32)
        ranks = np.empty(len(tokens), np.int32)
        self._kernels.score(ids, logprobs, ranks, logits).run(self._pool)
        return Scores(ids, logprobs, ranks)
