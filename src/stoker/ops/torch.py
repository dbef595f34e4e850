"""The reference implementation of every op, in plain torch with fp32 arithmetic.

It is slow and obvious. The tests and `stoker doctor` compare each kernel with its op here.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import gelu, layer_norm, pad, silu, softplus

from stoker.contract.settings import PAGE_TOKENS, Dtype
from stoker.ops.backend import Backend, Draw, LowRank, Restore, Scores, upload
from stoker.ops.interface import (
    CAUSAL,
    FP8_SCALED,
    PLAIN_SIGMOID,
    SWIGLU,
    Activation,
    Adapters,
    AttentionOptions,
    Batch,
    BufferType,
    Decay,
    Glu,
    ScanConstants,
    Selection,
    SigmoidRouting,
    StreamMixing,
)
from stoker.ops.layouts import AdapterShape, Layout, MatrixShape, padded
from stoker.ops.rounding import quantise
from stoker.ops.rows import Floats, Part, decode
from stoker.ops.storages import free_storages

FP8 = torch.float8_e4m3fn
FP8_LARGEST = 448.0
ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "sigmoid": torch.sigmoid,
    "silu": silu,
    "gelu": gelu,
    "gelu_tanh": partial(gelu, approximate="tanh"),
    "softplus": softplus,
}
UNGATED_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu2": lambda y: y.relu().square(),
    "plain_gelu": ACTIVATIONS["gelu"],
    "plain_gelu_tanh": ACTIVATIONS["gelu_tanh"],
}


class SlotTensors(NamedTuple):
    """`AdapterWeights`, which the Triton backend uses too. Slot 1 is at index 0.

    Only the first `ranks` of a module's A and B are defined, and its gains only if it has a rank.
    """

    a: Tensor  # [slot, expert, module, rank, inputs]
    b: Tensor  # [slot, expert, outputs, rank]
    gains: Tensor  # [slot, expert, outputs]
    ranks: Tensor  # [slot, module]
    owners: Tensor  # [outputs]: the module of each
    shape: AdapterShape

    def adapt(self, y: Tensor, x: Tensor, slots: Tensor, expert: int = 0) -> None:
        """Turns `y` from the base's product into the adapted one. `x` is its input, or tokens."""
        for index, ranks in enumerate(self.ranks.tolist()):
            (rows,) = torch.where(slots == index + 1)
            for module, rank in enumerate(ranks):
                if not rank or not len(rows):
                    continue
                (columns,) = torch.where(self.owners == module)
                a = self.a[index, expert, module, :rank].float()
                b = self.b[index, expert, columns, :rank].float()
                low = x[rows] @ a.T if x.is_floating_point() else a.T[x[rows]]
                own = rows[:, None], columns
                y[own] = y[own] * self.gains[index, expert, columns] + low @ b.T


class Weights(NamedTuple):
    """The reference form of a matrix."""

    experts: list[Tensor]  # [rows, inputs]; quantised weights are held decoded
    shape: MatrixShape

    def multiply(self, x: Tensor, expert: int) -> Tensor:
        return x @ self.experts[expert].float().T

    def apply(
        self,
        x: Tensor,
        expert: int = 0,
        bias: Tensor | None = None,
        glu: Glu = SWIGLU,
        adapters: Adapters | None = None,
    ) -> Tensor:
        """Returns one expert's x @ weights.T + bias, with a gated matrix's halves joined."""
        y = self.multiply(x, expert)
        if adapters:
            adapters.weights.adapt(y, x, adapters.slots, expert)
        if bias is not None:
            y += bias
        if not self.shape.gated:
            return y if glu.is_gated else UNGATED_ACTIVATIONS[glu.activation](y)
        gate, up = y.chunk(2, dim=-1)
        gate = gate.clamp(max=glu.limit)
        if glu.activation == "silu":
            gate = gate * torch.sigmoid(glu.slope * gate)
        else:
            gate = gelu(gate, approximate="none" if glu.activation == "gelu" else "tanh")
        return gate * (up.clamp(-glu.limit, glu.limit) + glu.up_offset)


class CachedHeads(NamedTuple):
    """A `KvCache`, which the Triton backend uses too. A slot holds its keys and then its values."""

    keys: Tensor  # [slot, head, dimension]
    values: Tensor  # likewise

    @property
    def heads(self) -> int:
        return self.keys.shape[1]


class CachedRows(NamedTuple):
    """A `RowCache`, which the Triton backend uses too."""

    values: Tensor  # [row, width]
    scales: Tensor | None  # [row, run of 128], if the values are FP8
    pool: int  # tokens per row

    def places(self, pages: Tensor, indices: Tensor) -> Tensor:
        """Returns the slots of a sequence's entries at `indices`, given its page table."""
        per_page = PAGE_TOKENS // self.pool
        return pages[indices // per_page] * per_page + indices % per_page

    def read(self, places: Tensor) -> Tensor:
        values = self.values[places].float()
        if self.scales is None:
            return values
        return values * self.scales[places].repeat_interleave(FP8_SCALED, 1)[:, : values.shape[1]]

    def write(self, places: Tensor, x: Tensor) -> None:
        if self.scales is not None:
            runs = torch.unflatten(pad(x, (0, -x.shape[1] % FP8_SCALED)), 1, (-1, FP8_SCALED))
            scales = (runs.abs().amax(-1).clamp(min=1e-4) / FP8_LARGEST).log2().ceil().exp2()
            self.scales[places] = scales
            x = (runs / scales[..., None]).flatten(1)[:, : x.shape[1]]
        self.values[places] = x.to(self.values.dtype)


class TorchOps(Backend):
    def __init__(self, dtype: Dtype, threads: int) -> None:
        torch.set_num_threads(threads)
        self.dtype = dtype
        noun = "threads" if threads > 1 else "thread"
        self.description = f"torch ({threads} {noun})"
        self._stored: torch.dtype = getattr(torch, dtype)

    def buffer(self, shape: tuple[int, ...], dtype: BufferType = "float32") -> Tensor:
        return torch.empty(shape, dtype=getattr(torch, dtype))

    def write(self, buffer: Tensor, values: Any) -> None:
        buffer[: len(values)] = torch.from_numpy(np.array(values))

    def matrix(self, shape: MatrixShape, experts: Iterable[Iterable[Part]]) -> Weights:
        def runs(part: Part) -> Iterator[Tensor]:
            for rows in part.rows:
                values = torch.from_numpy(decode(rows, part.layout, part.order))[:, : shape.inputs]
                yield _rounded(values, rows, part.layout) if isinstance(rows, Floats) else values

        return Weights(
            [torch.cat([run for part in parts for run in runs(part)]) for parts in experts], shape
        )

    def adapter_weights(self, shape: AdapterShape) -> Any:
        def stored(*sides: int) -> Tensor:
            dtype = getattr(torch, shape.dtype)
            row_bytes = sides[-1] * dtype.itemsize
            size = shape.num_slots, shape.experts, *sides[:-1], row_bytes
            return self.buffer(size, "uint8").view(dtype)

        num_modules = len(shape.modules)
        ranks = np.zeros((shape.num_slots, num_modules), np.int32)
        owners = np.zeros(shape.outputs, np.int32)
        for module, runs in enumerate(shape.modules):
            for run in runs:
                owners[run.start : run.stop] = module
        return SlotTensors(
            a=stored(num_modules, shape.max_rank, shape.inputs),
            b=stored(shape.outputs, shape.max_rank),
            gains=self.buffer((shape.num_slots, shape.experts, shape.outputs)),
            ranks=upload(self, ranks, "int32"),
            owners=upload(self, owners, "int32"),
            shape=shape,
        )

    def write_adapter(self, weights: Any, slot: int, modules: Sequence[LowRank | None]) -> None:
        index = slot - 1
        self.write(weights.ranks[index], [each.a.shape[1] if each else 0 for each in modules])
        if not any(modules):
            return
        a = torch.zeros_like(weights.a[index], device="cpu")
        b = torch.zeros_like(weights.b[index], device="cpu")
        gains = torch.ones_like(weights.gains[index], device="cpu")
        for module, each in enumerate(modules):
            if each:
                rank = each.a.shape[1]
                columns = [column for run in weights.shape.modules[module] for column in run]
                a[:, module, :rank] = torch.from_numpy(each.a)
                b[:, columns, :rank] = torch.from_numpy(each.b).to(b.dtype)
                if each.gains is not None:
                    gains[:, columns] = torch.from_numpy(each.gains)
        for stored, values in ((weights.a, a), (weights.b, b), (weights.gains, gains)):
            self.write(stored[index].view(torch.uint8), values.view(torch.uint8).numpy())

    def discard(self, buffers: list[Tensor]) -> Restore:
        return free_storages(buffers, keep_contents=False)

    def kv_cache(
        self,
        pages: Tensor,
        heads: int,
        head_dim: int,
        fp8: bool = False,
        value_dim: int = 0,
        may_round: bool = False,
    ) -> CachedHeads:
        value_dim = value_dim or head_dim
        slots = pages.view(FP8 if fp8 else self._stored).view(len(pages) * PAGE_TOKENS, -1)
        keys = torch.unflatten(slots[:, : heads * padded(head_dim)], 1, (heads, -1))
        values = torch.unflatten(slots[:, heads * padded(head_dim) :], 1, (heads, -1))
        return CachedHeads(keys[..., :head_dim], values[..., :value_dim])

    def row_cache(self, pages: Tensor, width: int, pool: int = 1, fp8: bool = False) -> CachedRows:
        rows = pages.view(len(pages) * PAGE_TOKENS // pool, -1)
        scales = rows[:, padded(width) :].view(torch.float32) if fp8 else None
        return CachedRows(rows.view(FP8 if fp8 else self._stored)[:, :width], scales, pool)

    def embed(
        self,
        out: Tensor,
        tokens: Tensor,
        table: Weights,
        scale: float,
        first: int = 0,
        adapters: Adapters | None = None,
    ) -> None:
        indices = tokens - first
        clamped = indices.clamp(0, table.shape.outputs - 1)
        rows = table.experts[0][clamped].float()
        if adapters:
            adapters.weights.adapt(rows, clamped, adapters.slots)
        out[:] = torch.where((clamped == indices)[:, None], rows * scale, 0)

    def gather(self, out: Tensor, x: Tensor, sources: Tensor) -> None:
        out[:] = x[sources]

    def mean_rows(self, out: Tensor, x: Tensor, spans: Tensor) -> None:
        for row, (begin, end) in enumerate(spans.tolist()):
            out[row] = x[begin:end].mean(0) if begin < end else 0

    def rms_norm(self, out: Tensor, x: Tensor, weight: Tensor, eps: float) -> None:
        out[:] = (_rms(x.reshape(len(x), -1, len(weight)), eps) * weight).flatten(1)

    def layer_norm(self, out: Tensor, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> None:
        out[:] = layer_norm(x, weight.shape, weight, bias, eps)

    def activate(self, x: Tensor, kind: Activation, gate: Tensor | None = None) -> None:
        if gate is None:
            x[:] = ACTIVATIONS[kind](x)
        else:
            x *= ACTIVATIONS[kind](gate).repeat_interleave(x.shape[1] // gate.shape[1], dim=1)

    def soft_cap(self, x: Tensor, cap: float) -> None:
        x[:] = cap * (x / cap).tanh()

    def scale_by_position(self, x: Tensor, positions: Tensor, beta: float, period: int) -> None:
        x *= 1 + beta * (1 + positions[:, None] // period).float().log()

    def add(self, x: Tensor, y: Tensor) -> None:
        x += y

    def rescale(self, x: Tensor, scales: Tensor, centres: Tensor | None = None) -> None:
        x[:] = (x if centres is None else x - centres) * scales

    def clamp(self, out: Tensor, x: Tensor, bounds: Tensor) -> None:
        out[:] = x.clamp(bounds[0], bounds[1])

    def multiply(self, x: Tensor, y: Tensor) -> None:
        x *= y

    def clear(self, x: Tensor) -> None:
        x[:] = 0

    def linear(
        self,
        out: Tensor,
        x: Tensor,
        matrix: Weights,
        bias: Tensor | None = None,
        scale: float = 1.0,
        accumulate: bool = False,
        glu: Glu = SWIGLU,
        adapters: Adapters | None = None,
    ) -> None:
        inputs = x.chunk(matrix.shape.experts, dim=1)
        outputs = [
            matrix.apply(own, expert, bias, glu, adapters) for expert, own in enumerate(inputs)
        ]
        y = torch.cat(outputs, dim=1) * scale
        out[:] = out + y if accumulate else y
        self.pulse()

    def rope_angles(
        self, out: Tensor, positions: Tensor, frequencies: Tensor, scale: float
    ) -> None:
        angles = positions[:, None].float() * frequencies
        out[:] = torch.cat([angles.cos(), angles.sin()], dim=-1) * scale

    def rope(self, x: Tensor, angles: Tensor, head_dim: int, interleaved: bool = False) -> None:
        rotated = x.view(len(x), -1, head_dim)[..., : angles.shape[1]]
        a, b = (rotated[..., 0::2], rotated[..., 1::2]) if interleaved else rotated.chunk(2, dim=-1)
        cos, sin = angles[:, None].chunk(2, dim=-1)
        a[:], b[:] = a * cos - b * sin, b * cos + a * sin

    def write_cache(self, cache: CachedHeads, keys: Tensor, values: Tensor, slots: Tensor) -> None:
        for stored, x in zip(cache, (keys, values), strict=True):
            kept = x[slots >= 0].reshape(-1, *stored.shape[1:])
            if stored.dtype == FP8:
                kept = kept.clamp(-FP8_LARGEST, FP8_LARGEST)
            stored[slots[slots >= 0]] = kept.to(stored.dtype)

    def attention(
        self,
        out: Tensor,
        queries: Tensor,
        cache: CachedHeads,
        batch: Batch,
        scale: float,
        log_sums: Tensor | None = None,
        options: AttentionOptions = CAUSAL,
    ) -> None:
        kv_heads, head_dim = cache.keys.shape[1:]
        for sequence, rows in _sequences(batch):
            positions = lasts = batch.positions[rows]
            if options.look_ahead is not None:
                lasts = positions.maximum(options.look_ahead[rows].clamp(max=int(positions[-1])))
            firsts = torch.zeros_like(positions)
            if options.window:
                firsts = (positions + 1 - options.window).clamp(min=0)
            context = torch.arange(int(firsts[0]), int(lasts[-1]) + 1)
            context = context[context // PAGE_TOKENS % options.num_ranks == options.rank]
            pages = batch.page_table[sequence][context // (PAGE_TOKENS * options.num_ranks)]
            slots = pages * PAGE_TOKENS + context % PAGE_TOKENS
            keys, values = (stored[slots].float() for stored in cache)

            grouped = queries[rows].reshape(len(positions), kv_heads, -1, head_dim)
            scores = torch.einsum("qhgd,khd->qhgk", grouped, keys) * scale
            if options.soft_cap:
                scores = options.soft_cap * (scores / options.soft_cap).tanh()
            masked = (context < firsts[:, None, None, None]) | (
                context > lasts[:, None, None, None]
            )
            logits = scores.masked_fill_(masked, -torch.inf)
            if options.sinks is not None:
                sinks = options.sinks.view(kv_heads, -1, 1).expand(len(positions), -1, -1, -1)
                logits = torch.cat([logits, sinks], dim=-1)
            probabilities = logits.softmax(-1)[..., : len(context)].masked_fill(masked, 0)
            out[rows] = torch.einsum("qhgk,khd->qhgd", probabilities, values).flatten(1)
            if log_sums is not None:
                log_sums[rows] = logits.logsumexp(-1).flatten(1)

    def encoder_attention(
        self,
        out: Tensor,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        query_starts: Tensor,
        head_dim: int,
        scale: float,
        window: int | None = None,
    ) -> None:
        for start, end in pairwise(query_starts.tolist()):
            if start >= len(queries):
                break
            own_keys = torch.unflatten(keys[start:end], 1, (-1, head_dim))
            own_values = torch.unflatten(values[start:end], 1, (-1, head_dim))
            # A few rows at a time, so that memory does not grow with the square of the length.
            for rows in torch.split(torch.arange(start, end), 256):
                grouped = torch.unflatten(queries[rows], 1, (own_keys.shape[1], -1, head_dim))
                scores = torch.einsum("qhgd,khd->hgqk", grouped, own_keys) * scale
                if window is not None:
                    distances = (rows[:, None] - torch.arange(start, end)).abs()
                    scores.masked_fill_(distances > window, -torch.inf)
                results = torch.einsum("hgqk,khd->qhgd", scores.softmax(-1), own_values)
                out[rows] = results.flatten(1)
                self.pulse()

    def merge_attention(
        self, out: Tensor, parts: Tensor, log_sums: Tensor, heads: int, first: int = 0
    ) -> None:
        results = parts.reshape(len(out), -1, heads, out.shape[1] // heads)
        probabilities = log_sums.reshape(len(out), -1, heads, 1).softmax(1)
        out[:] = (results * probabilities[:, first : first + results.shape[1]]).sum(1).flatten(1)

    def write_rows(self, cache: CachedRows, x: Tensor, slots: Tensor) -> None:
        cache.write(slots[slots >= 0], x[slots >= 0])

    def pool_keys(
        self,
        cache: CachedRows,
        keys: Tensor,
        gates: Tensor,
        biases: Tensor,
        tails: Tensor,
        batch: Batch,
    ) -> None:
        for sequence, row, position in _tokens(batch):
            if batch.slot_mapping[row] < 0:
                continue
            held_keys, held_gates = tails[int(batch.state_slots[sequence])].view(2, *biases.shape)
            index, place = divmod(position, cache.pool)
            held_keys[place] = keys[row]
            held_gates[place] = gates[row]
            if place == cache.pool - 1:
                pooled = ((held_gates + biases).softmax(0) * held_keys).sum(0, keepdim=True)
                cache.write(cache.places(batch.page_table[sequence], torch.tensor([index])), pooled)

    def average_keys(
        self,
        cache: CachedRows,
        keys: Tensor,
        angles: Tensor,
        weight: Tensor,
        eps: float,
        tails: Tensor,
        batch: Batch,
    ) -> None:
        width = keys.shape[1]
        for sequence, row, _ in _tokens(batch):
            slot = int(batch.slot_mapping[row])
            if slot < 0:
                continue
            tail = tails[int(batch.state_slots[sequence])][None]
            total, first_angles = tail[:, :width], tail[:, width:]
            if slot % cache.pool == 0:
                total[:] = 0
                first_angles[:] = angles[row]
            total += keys[row]
            if slot % cache.pool == cache.pool - 1:
                key = total / cache.pool
                self.rms_norm(key, key, weight, eps)
                self.rope(key, first_angles, width)
                cache.write(torch.tensor([slot // cache.pool]), key)

    def select_tokens(
        self,
        out: Selection,
        queries: Tensor,
        weights: Tensor | None,
        cache: CachedRows,
        batch: Batch,
        candidates: Tensor | None = None,
    ) -> None:
        for sequence, row, position in _tokens(batch):
            pools = (position + 1) // cache.pool
            keys = cache.read(cache.places(batch.page_table[sequence], torch.arange(pools)))
            by_head = (queries[row].view(-1, keys.shape[1]) @ keys.T).relu()
            scores = by_head.sum(0) if weights is None else weights[row] @ by_head
            best = _ranking(scores)[: out.positions.shape[1] // cache.pool].sort().values
            tokens = (best[:, None] * cache.pool + torch.arange(cache.pool)).flatten()
            tokens = torch.cat([tokens, torch.arange(pools * cache.pool, position + 1)])
            out.positions[row, : len(tokens)] = tokens
            out.lasts[row] = len(tokens) - 1
            if candidates is not None:
                scores_and_indices = torch.stack([scores[best], best.float()])
                num_unused = candidates.shape[1] // 2 - len(best)
                candidates[row] = pad(scores_and_indices, (0, num_unused), value=-1).flatten()

    def narrow_selection(self, own: Selection, candidates: Tensor, pool: int, rank: int) -> None:
        budget = own.positions.shape[1] // pool
        pools_per_page = PAGE_TOKENS // pool
        for row, row_candidates in enumerate(candidates):
            # Pools sort by score, and then by their place in the whole sequence.
            ranking = []
            for owner, (scores, indices) in enumerate(
                row_candidates.reshape(-1, 2, budget).tolist()
            ):
                for score, index in zip(scores, indices, strict=True):
                    if index >= 0:
                        ranking.append((-score, index // pools_per_page, owner, index))
            dropped = [index for _, _, owner, index in sorted(ranking)[budget:] if owner == rank]
            tokens = own.positions[row, : int(own.lasts[row]) + 1]
            tokens = tokens[~torch.isin(tokens // pool, torch.tensor(dropped))]
            own.positions[row, : len(tokens)] = tokens
            own.lasts[row] = len(tokens) - 1

    def indexed_attention(
        self,
        out: Tensor,
        queries: Tensor,
        cache: CachedHeads,
        selection: Selection,
        batch: Batch,
        scale: float,
        log_sums: Tensor | None = None,
    ) -> None:
        for sequence, row, _ in _tokens(batch):
            positions = selection.positions[row, : int(selection.lasts[row]) + 1]
            pages = batch.page_table[sequence][positions // PAGE_TOKENS]
            slots = pages * PAGE_TOKENS + positions % PAGE_TOKENS
            keys, values = (stored[slots].float() for stored in cache)
            grouped = queries[row].view(cache.heads, -1, keys.shape[2])
            scores = torch.einsum("hgd,khd->hgk", grouped, keys) * scale
            out[row] = torch.einsum("hgk,khd->hgd", scores.softmax(-1), values).flatten()
            if log_sums is not None:
                log_sums[row] = scores.logsumexp(-1).flatten()

    def sparse_attention(
        self,
        out: Tensor,
        queries: Tensor,
        cache: CachedRows,
        selection: Selection,
        batch: Batch,
        scale: float,
        log_sums: Tensor | None = None,
    ) -> None:
        for sequence, row, _ in _tokens(batch):
            positions = selection.positions[row, : int(selection.lasts[row]) + 1]
            latents = cache.read(cache.places(batch.page_table[sequence], positions))
            scores = queries[row].view(-1, latents.shape[1]) @ latents.T * scale
            out[row] = (scores.softmax(-1) @ latents).flatten()
            if log_sums is not None:
                log_sums[row] = scores.logsumexp(-1)

    def latent_attention(
        self,
        out: Tensor,
        queries: Tensor,
        cache: CachedRows,
        rotary_queries: Tensor,
        rotary_cache: CachedRows,
        batch: Batch,
        scale: float,
        selection: Selection | None = None,
        log_sums: Tensor | None = None,
    ) -> None:
        for sequence, row, position in _tokens(batch):
            positions = torch.arange(position + 1)
            if selection is not None:
                positions = selection.positions[row, : int(selection.lasts[row]) + 1]
            slots = cache.places(batch.page_table[sequence], positions)
            latents = cache.read(slots)
            rotary_keys = rotary_cache.read(slots)
            scores = queries[row].view(-1, latents.shape[1]) @ latents.T
            scores += rotary_queries[row].view(-1, rotary_keys.shape[1]) @ rotary_keys.T
            out[row] = ((scores * scale).softmax(-1) @ latents).flatten()
            if log_sums is not None:
                log_sums[row] = (scores * scale).logsumexp(-1)

    def convolve(
        self,
        x: Tensor,
        taps: Tensor,
        history: Tensor,
        batch: Batch,
        bias: Tensor | None = None,
        with_silu: bool = True,
    ) -> None:
        for sequence, row, _ in _tokens(batch):
            window = history[int(batch.state_slots[sequence])].view(taps.shape)
            window[:] = torch.cat([window[1:], x[row : row + 1]])
            y = (window * taps).sum(0) + (0 if bias is None else bias)
            x[row] = silu(y) if with_silu else y

    def delta_rule(
        self,
        out: Tensor,
        qkv: Tensor,
        decays: Tensor,
        strengths: Tensor,
        decay: Decay,
        key_dim: int,
        states: Tensor,
        batch: Batch,
    ) -> None:
        rows, heads = strengths.shape
        queries_and_keys = qkv[:, : -out.shape[1]].reshape(rows, 2, -1, key_dim)
        queries_and_keys = queries_and_keys * torch.rsqrt(
            queries_and_keys.square().sum(-1, keepdim=True) + 1e-6
        )
        queries, keys = queries_and_keys.repeat_interleave(
            heads // queries_and_keys.shape[2], 2
        ).unbind(1)
        values = qkv[:, -out.shape[1] :].reshape(rows, heads, -1)
        logits = (decays + decay.biases).view(rows, heads, -1)
        rates = decay.rates[:, None]
        if decay.floor:
            log_decays = decay.floor * (rates * logits).sigmoid()
        else:
            log_decays = -rates * softplus(logits)
        for sequence, row, _ in _tokens(batch):
            state = states[int(batch.state_slots[sequence])].view(heads, key_dim, -1)
            state = state[..., : values.shape[2]]
            state *= log_decays[row, :, :, None].exp()
            error = values[row] - torch.einsum("hkv,hk->hv", state, keys[row])
            state += torch.einsum("h,hk,hv->hkv", strengths[row].sigmoid(), keys[row], error)
            out[row] = torch.einsum("hkv,hk->hv", state, queries[row]).flatten() / key_dim**0.5

    def selective_scan(
        self,
        out: Tensor,
        xbc: Tensor,
        steps: Tensor,
        constants: ScanConstants,
        state_size: int,
        states: Tensor,
        batch: Batch,
    ) -> None:
        rows, heads = steps.shape
        x = xbc[:, : out.shape[1]].reshape(rows, heads, -1)
        by_group = xbc[:, out.shape[1] :].reshape(rows, 2, -1, state_size)
        b, c = by_group.repeat_interleave(heads // by_group.shape[2], 2).unbind(1)
        steps = softplus(steps + constants.biases).clamp(constants.min_step, constants.max_step)
        for sequence, row, _ in _tokens(batch):
            state = states[int(batch.state_slots[sequence])].view(heads, padded(state_size), -1)
            state = state[:, :state_size, : x.shape[2]]
            state *= (-constants.rates * steps[row]).exp()[:, None, None]
            state += torch.einsum("h,hn,hd->hnd", steps[row], b[row], x[row])
            y = torch.einsum("hnd,hn->hd", state, c[row]) + constants.skips[:, None] * x[row]
            out[row] = y.flatten()

    def gated_mean_square(self, out: Tensor, x: Tensor, gate: Tensor) -> None:
        out[:] = (x * silu(gate)).square().mean(1, keepdim=True)

    def gated_norm(
        self,
        x: Tensor,
        gate: Tensor,
        weight: Tensor,
        groups: int,
        eps: float,
        mean_squares: Tensor | None = None,
    ) -> None:
        runs = (x * silu(gate)).reshape(len(x), groups, -1)
        squares = runs.square() if mean_squares is None else mean_squares[:, None]
        x[:] = (runs * torch.rsqrt(squares.mean(-1, keepdim=True) + eps)).flatten(1) * weight

    def weigh_streams(self, mix: Tensor, streams: Tensor, mixing: StreamMixing) -> None:
        count = math.isqrt(mix.shape[1] + 1) - 1
        eps = mixing.eps
        sizes = [count, count, count * count]
        norm = torch.rsqrt(streams.square().mean(-1, keepdim=True) + mixing.norm_eps)
        logits = mix * norm * mixing.scales.repeat_interleave(torch.tensor(sizes)) + mixing.base
        read, write, square = logits.split(sizes, dim=1)
        square = square.view(-1, count, count).softmax(-1) + eps
        # Sinkhorn's iteration. The softmax was the first round's normalisation of the rows.
        square = square / (square.sum(1, keepdim=True) + eps)
        for _ in range(mixing.rounds - 1):
            square = square / (square.sum(2, keepdim=True) + eps)
            square = square / (square.sum(1, keepdim=True) + eps)
        mix[:] = torch.cat([read.sigmoid() + eps, 2 * write.sigmoid(), square.flatten(1)], dim=1)

    def read_streams(self, out: Tensor, streams: Tensor, mix: Tensor | None = None) -> None:
        by_stream = streams.view(len(out), -1, out.shape[1])
        out[:] = (
            by_stream.mean(1)
            if mix is None
            else (by_stream * mix[:, : by_stream.shape[1], None]).sum(1)
        )

    def write_streams(self, streams: Tensor, y: Tensor, mix: Tensor) -> None:
        by_stream = streams.view(len(y), -1, y.shape[1])
        count = by_stream.shape[1]
        square = mix[:, 2 * count :].view(-1, count, count)
        by_stream[:] = mix[:, count : 2 * count, None] * y[:, None] + square.mT @ by_stream

    def norm_streams(
        self, out: Tensor, streams: Tensor, weight: Tensor, count: int, eps: float
    ) -> None:
        by_stream = streams.reshape(len(out), count, -1)
        scales = torch.rsqrt(by_stream.square().mean(-1, keepdim=True) + eps)
        out[:] = (by_stream * scales).flatten(1) * weight

    def gate_streams(
        self, out: Tensor, streams: Tensor, gates: Tensor, zeros: Tensor | None = None
    ) -> None:
        out[:] = (streams * gates.sigmoid()).view(len(out), -1, out.shape[1]).mean(1)
        if zeros is not None:
            zeros[:] = 0

    def add_to_streams(self, streams: Tensor, y: Tensor, logits: Tensor) -> None:
        streams += (2 * logits[:, :, None].sigmoid() * y[:, None]).flatten(1)

    def match_streams(self, queries: Tensor, keys: Tensor, values: Tensor) -> None:
        rows, width = values.shape
        scores = (queries * keys).view(rows, -1, width).sum(-1, keepdim=True) / math.sqrt(width)
        roots = scores.sign() * scores.abs().clamp(min=1e-6).sqrt()
        queries[:] = (roots.sigmoid() * values[:, None]).flatten(1)

    def route(
        self,
        experts: Tensor,
        weights: Tensor,
        logits: Tensor,
        renormalise: bool,
        bias: Tensor | None = None,
        scales: Tensor | None = None,
        options: SigmoidRouting = PLAIN_SIGMOID,
    ) -> None:
        if bias is None:
            probabilities = logits.softmax(-1)
            scores = logits
        else:
            if options.soft_cap:
                logits = options.soft_cap * torch.tanh(logits / options.soft_cap)
            probabilities = logits.sigmoid()
            scores = _in_best_groups(probabilities + bias, options)
        best = _ranking(scores)[:, : experts.shape[1]]
        chosen = probabilities.gather(1, best)
        if renormalise:
            chosen /= chosen.sum(-1, keepdim=True) + (0 if bias is None else options.eps)
        experts[:] = best
        weights[:] = chosen if scales is None else chosen * scales[best]

    def moe(
        self,
        out: Tensor,
        x: Tensor,
        experts: Tensor,
        weights: Tensor,
        gate_up: Weights,
        down: Weights,
        workspace: Tensor,
        scale: float,
        first: int = 0,
        glu: Glu = SWIGLU,
        gate_up_bias: Tensor | None = None,
        down_bias: Tensor | None = None,
        gate_up_adapters: Adapters | None = None,
        down_adapters: Adapters | None = None,
    ) -> None:
        def bias_of(biases: Tensor | None, expert: int) -> Tensor | None:
            return None if biases is None else biases.view(down.shape.experts, -1)[expert]

        def of_rows(adapters: Adapters | None, rows: Tensor) -> Adapters | None:
            return adapters._replace(slots=adapters.slots[rows]) if adapters else None

        for expert in set((experts - first).flatten().tolist()) & set(range(down.shape.experts)):
            rows, choices = torch.where(experts - first == expert)
            bias = bias_of(gate_up_bias, expert)
            hidden = gate_up.apply(x[rows], expert, bias, glu, of_rows(gate_up_adapters, rows))
            bias = bias_of(down_bias, expert)
            y = down.apply(hidden, expert, bias, adapters=of_rows(down_adapters, rows))
            out[rows] += y * weights[rows, choices, None] * scale

    def reweigh(
        self, logits: Tensor, tokens: NDArray[Any], penalty: float, offsets: NDArray[np.float32]
    ) -> None:
        ids = torch.tensor(tokens)
        old = logits[ids]
        logits[ids] = torch.where(old > 0, old / penalty, old * penalty) + torch.tensor(offsets)

    def sample(self, logits: Tensor, draws: list[Draw]) -> Tensor:
        tokens = [_draw_token(row, draw) for row, draw in zip(logits, draws, strict=True)]
        return torch.tensor(tokens, dtype=torch.int32)

    def process_logits(
        self, out: Tensor, logits: Tensor, draws: list[Draw], tokens: Tensor
    ) -> None:
        for row, draw in enumerate(draws):
            values = logits[row] / (draw.temperature or 1)
            if draw.temperature and draw.has_filter:
                ranking = _ranking(logits[row])
                is_dropped = (_kept_weights(logits[row], ranking, draw) == 0) & (
                    ranking != tokens[row]
                )
                values = values.masked_fill(is_dropped.scatter(0, ranking, is_dropped), -torch.inf)
            out[row] = values

    def score(self, logits: Tensor, tokens: Tensor, best: int) -> Scores:
        own = tokens.clamp(0, logits.shape[1] - 1)[:, None]
        ranking = _ranking(logits)
        ids = torch.cat([own, ranking[:, :best]], dim=1)
        ranks = (ranking == own).int().argmax(1) + 1
        return Scores(ids, logits.log_softmax(1).gather(1, ids), ranks)


def _sequences(batch: Batch) -> Iterator[tuple[int, slice]]:
    """Yields each sequence's index and its rows."""
    for sequence in range(len(batch.page_table)):
        if batch.query_starts[sequence] == len(batch.positions):
            return
        yield sequence, slice(*batch.query_starts[sequence : sequence + 2].tolist())


def _tokens(batch: Batch) -> Iterator[tuple[int, int, int]]:
    """Yields each row's sequence, index and position."""
    for sequence, rows in _sequences(batch):
        for row in range(rows.start, rows.stop):
            yield sequence, row, int(batch.positions[row])


def _rms(x: Tensor, eps: float) -> Tensor:
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps)


def _rounded(weights: Tensor, rows: Floats, layout: Layout) -> Tensor:
    """Rounds the weights of `rows` to what the layout holds: a float type, or levels and scales."""
    if not layout.group:
        return weights.to(getattr(torch, layout.kind))
    hints = (None if each is None else torch.tensor(each) for each in (rows.importance, rows.peaks))
    return quantise(weights, layout, *hints).weights(layout)[:, : weights.shape[1]]


def _in_best_groups(scores: Tensor, options: SigmoidRouting) -> Tensor:
    """Returns the experts' scores, with -inf for those whose group is not chosen."""
    if options.top_groups >= options.num_groups:
        return scores
    groups = scores.reshape(len(scores), options.num_groups, -1)
    places = _ranking(groups.topk(2).values.sum(-1)).argsort(-1)
    return groups.masked_fill(places[..., None] >= options.top_groups, -torch.inf).flatten(1)


def _ranking(values: Tensor) -> Tensor:
    """Returns the indices from the largest value down. A tie goes to the lower index."""
    return values.argsort(dim=-1, descending=True, stable=True)


def _kept_weights(logits: Tensor, ranking: Tensor, draw: Draw) -> Tensor:
    """Returns the tokens' weights in the order of `ranking`, with 0 for those that are dropped."""
    weights = ((logits[ranking].double() - logits.max()) / draw.temperature).exp()
    weights.masked_fill_(weights < draw.min_p, 0)
    if draw.top_k:
        weights[draw.top_k :] = 0
    if draw.top_p < 1:
        mass_before = weights.cumsum(0) - weights
        weights.masked_fill_(mass_before >= draw.top_p * weights.sum(), 0)
    return weights


def _draw_token(logits: Tensor, draw: Draw) -> int:
    if not logits.max().isfinite():
        return -1
    ranking = _ranking(logits)
    if draw.temperature == 0:
        return int(ranking[0])
    cumulative = _kept_weights(logits, ranking, draw)[ranking.argsort()].cumsum(0)
    return int(torch.searchsorted(cumulative, draw.uniform * cumulative[-1], right=True))
