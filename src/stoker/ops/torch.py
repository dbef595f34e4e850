"""Every op in plain torch, in fp32 arithmetic: the slow, obvious twin of the kernels."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import silu

from stoker.contract.settings import PAGE_TOKENS, Dtype
from stoker.ops.interface import Batch, BufferType, Draw, MatrixShape, Ops, StoredRows, padded


class Weights(NamedTuple):
    values: Tensor  # [experts, rows, inputs]
    gated: bool

    def apply(self, x: Tensor, expert: int = 0, bias: Tensor | None = None) -> Tensor:
        y = torch.nn.functional.linear(x, self.values[expert].float(), bias)
        if not self.gated:
            return y
        gate, up = y.chunk(2, dim=-1)
        return silu(gate) * up


class TorchOps(Ops):
    def __init__(self, dtype: Dtype, threads: int) -> None:
        torch.set_num_threads(threads)
        self.dtype = dtype
        self.description = f"torch ({threads} thread{'s' * (threads > 1)})"
        self._stored: torch.dtype = getattr(torch, dtype)

    def buffer(self, shape: tuple[int, ...], dtype: BufferType = "float32") -> Tensor:
        return torch.empty(shape, dtype=getattr(torch, dtype))

    def write(self, buffer: Tensor, values: Any) -> None:
        buffer[: len(values)] = torch.from_numpy(np.array(values))

    def matrix(self, shape: MatrixShape, parts: Iterable[StoredRows]) -> Weights:
        rows = shape.outputs * (1 + shape.gated)
        values = torch.zeros(shape.experts, rows, shape.inputs, dtype=self._stored)
        for expert, first_row, data, dtype in parts:
            stored = torch.from_numpy(data.copy()).view(getattr(torch, dtype))
            values[expert, first_row : first_row + len(data)] = stored
        return Weights(values, shape.gated)

    def kv_cache(self, pages: Tensor, heads: int, head_dim: int) -> Tensor:
        """[slot, key or value, head, dimension]."""
        return pages.view(self._stored).view(-1, 2, heads, padded(head_dim))[..., :head_dim]

    def embed(self, out: Tensor, tokens: Tensor, table: Weights, scale: float) -> None:
        out[:] = table.values[0, tokens].float() * scale

    def gather(self, out: Tensor, x: Tensor, sources: Tensor) -> None:
        out[:] = x[sources]

    def rms_norm(self, out: Tensor, x: Tensor, weight: Tensor, eps: float) -> None:
        runs = x.reshape(len(x), -1, len(weight))
        out[:] = (runs * torch.rsqrt(runs.square().mean(-1, keepdim=True) + eps) * weight).flatten(
            1
        )

    def linear(
        self,
        out: Tensor,
        x: Tensor,
        matrix: Weights,
        bias: Tensor | None = None,
        scale: float = 1.0,
        accumulate: bool = False,
    ) -> None:
        y = matrix.apply(x, bias=bias) * scale
        out[:] = out + y if accumulate else y

    def rope_angles(
        self, out: Tensor, positions: Tensor, frequencies: Tensor, scale: float
    ) -> None:
        angles = positions[:, None].float() * frequencies
        out[:] = torch.cat([angles.cos(), angles.sin()], dim=-1) * scale

    def rope(self, x: Tensor, angles: Tensor, head_dim: int) -> None:
        rotated = x.view(len(x), -1, head_dim)[..., : angles.shape[1]]
        a, b = rotated.chunk(2, dim=-1)
        cos, sin = angles[:, None].chunk(2, dim=-1)
        rotated[:] = torch.cat([a * cos - b * sin, b * cos + a * sin], dim=-1)

    def write_cache(self, cache: Tensor, keys: Tensor, values: Tensor, slots: Tensor) -> None:
        pairs = torch.stack([keys, values], dim=1)
        cache[slots] = pairs.view(len(slots), *cache.shape[1:]).to(cache.dtype)

    def attention(
        self,
        out: Tensor,
        queries: Tensor,
        cache: Tensor,
        batch: Batch,
        scale: float,
        log_sums: Tensor | None = None,
    ) -> None:
        kv_heads, head_dim = cache.shape[2:]
        for sequence, pages in enumerate(batch.page_table):
            rows = slice(*batch.starts[sequence : sequence + 2].tolist())
            positions = batch.positions[rows]
            context = torch.arange(int(positions[-1]) + 1)
            slots = pages[context // PAGE_TOKENS] * PAGE_TOKENS + context % PAGE_TOKENS
            keys, values = cache[slots].float().unbind(1)
            grouped = queries[rows].reshape(len(positions), kv_heads, -1, head_dim)
            scores = torch.einsum("qhgd,khd->qhgk", grouped, keys) * scale
            scores.masked_fill_(context > positions[:, None, None, None], -torch.inf)
            out[rows] = torch.einsum("qhgk,khd->qhgd", scores.softmax(-1), values).flatten(1)
            if log_sums is not None:
                log_sums[rows] = scores.logsumexp(-1).flatten(1)
            if rows.stop == len(queries):
                return

    def route(self, experts: Tensor, weights: Tensor, logits: Tensor, renormalise: bool) -> None:
        best = _ranking(logits)[:, : experts.shape[1]]
        shares = logits.softmax(-1).gather(1, best)
        experts[:] = best
        weights[:] = shares / shares.sum(-1, keepdim=True) if renormalise else shares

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
    ) -> None:
        for expert in set(experts.flatten().tolist()):
            rows, choices = torch.where(experts == expert)
            y = down.apply(gate_up.apply(x[rows], expert), expert)
            out[rows] += y * weights[rows, choices, None] * scale

    def reweigh(
        self, logits: Tensor, tokens: NDArray[Any], penalty: float, offsets: NDArray[np.float32]
    ) -> None:
        ids = torch.tensor(tokens)
        old = logits[ids]
        logits[ids] = torch.where(old > 0, old / penalty, old * penalty) + torch.tensor(offsets)

    def sample(self, logits: Tensor, draws: list[Draw]) -> list[int]:
        return [_draw_token(row, draw) for row, draw in zip(logits, draws, strict=True)]

    def score(
        self, logits: Tensor, tokens: list[int], best: int
    ) -> list[tuple[list[int], list[float], int]]:
        scores = []
        for row, token in zip(logits, tokens, strict=True):
            ranking = _ranking(row).tolist()
            ids = [token, *ranking[:best]]
            scores.append((ids, row.log_softmax(-1)[ids].tolist(), ranking.index(token) + 1))
        return scores


def _ranking(values: Tensor) -> Tensor:
    return values.argsort(dim=-1, descending=True, stable=True)


def _draw_token(logits: Tensor, draw: Draw) -> int:
    if not logits.max().isfinite():
        return -1
    ranking = _ranking(logits)
    if draw.temperature == 0:
        return int(ranking[0])
    weights = ((logits[ranking].double() - logits.max()) / draw.temperature).exp()
    weights[weights < draw.min_p] = 0
    weights[draw.top_k or len(weights) :] = 0
    weights[weights.cumsum(0) - weights >= draw.top_p * weights.sum()] = 0
    cumulative = weights[ranking.argsort()].cumsum(0)
    return int(torch.searchsorted(cumulative, draw.uniform * cumulative[-1], right=True))
