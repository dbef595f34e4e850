"""Each distinct op of a real model's step, ready to run again, with the work that it stands for."""

import itertools
import random
from array import array
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from stoker.contract.messages import Seat
from stoker.contract.settings import Settings
from stoker.models.assemble import dummy_tensors, language_model
from stoker.models.config import read_config
from stoker.ops.interface import Batch, Draw, Ops
from stoker.ops.torch import CachedRows
from stoker.ops.triton.backend import TritonOps
from stoker.ops.triton.device import Device
from stoker.ops.triton.matrices import Matrix
from stoker.parallel.crew import Crew
from stoker.worker.precision import blueprint
from stoker.worker.stage import Run, Stage, Step

LAYERS = 4  # enough for every kind
STORAGE = {"buffer", "write", "matrix", "kv_cache", "row_cache"}
COMPUTING = Ops.__abstractmethods__ - STORAGE | {"rotate_and_cache", "enter_streams"}


class Timed(NamedTuple):
    label: str
    run: Callable[[], object]
    moved: float  # bytes that have to cross the memory bus
    operations: float


class Recorder:
    """Stands between a model and its ops. It keeps the first call of each kind with a copy of its
    activations, which later layers overwrite."""

    asynchronous = False  # so that the step's inputs stay in place afterwards

    def __init__(self, ops: TritonOps) -> None:
        self.calls: dict[str, Timed] = {}
        self._ops = ops

    def __getattr__(self, name: str) -> Any:
        op = getattr(self._ops, name)
        return partial(self._call, name, op) if name in COMPUTING else op

    def _call(self, name: str, op: Callable[..., None], *arguments: Any) -> None:
        shapes = [
            f"{a.shape.outputs}x{a.shape.inputs} {a.banks[0].layout.kind}"
            for a in arguments
            if isinstance(a, Matrix)
        ]
        width = next((a.shape[-1] for a in arguments if isinstance(a, Tensor)), "")
        label = f"{name} {', '.join(shapes) or width}"
        if label not in self.calls:
            kept = [a.clone() if isinstance(a, Tensor) and a.dim() == 2 else a for a in arguments]
            self.calls[label] = Timed(label, partial(op, *kept), *_work(name, arguments))
        op(*arguments)


def recorded_step(
    settings: Settings, device: Device
) -> Callable[[list[tuple[int, int]]], list[Timed]]:
    """Loads rank 0's first layers. The result takes each sequence's position and new tokens."""
    config = read_config(folder := Path(settings.model))
    config.num_hidden_layers, config.vision = LAYERS, None
    plan = blueprint(settings, config, dummy_tensors(config, folder))
    model, length = language_model(plan, config), settings.max_model_len or config.context_limit
    plan.split.tensor.exchange = plan.split.context.exchange = _alone
    ops, each = TritonOps(plan.dtype, 1, device, eager=True), -(-length // settings.page_tokens)
    sequences = settings.max_num_seqs
    plan.build(ops, settings.max_num_batched_tokens, sequences * each, sequences, lambda done: None)
    plan.states.value.zero_()
    for pages in plan.page_buffers:
        pages.random_(0x30, 0x3C)  # small and finite in every type
    recorder: Any = Recorder(ops)
    stage = Stage(recorder, model, plan, settings, length, Crew(Seat(), 1), None)

    def step(spans: list[tuple[int, int]]) -> list[Timed]:
        recorder.calls = {}
        runs = [
            Run(
                start,
                start + new,
                slot,
                array("i", range(slot * each, (slot + 1) * each)).tobytes(),
            )
            for slot, (start, new) in enumerate(spans)
        ]
        tokens = random.choices(range(model.vocabulary.block), k=sum(new for _, new in spans))
        stage.launch(Step(tokens, runs, [], []), lambda: None)
        logits = stage.logits(list(range(len(spans))))
        draws, chosen = ops.buffer((len(spans), 5)), ops.buffer((len(spans),), "int32")
        ops.write(draws, [Draw(1, 0, 0.95, 0, 0.5)] * len(spans))
        sampling = Timed(
            "sample, top-p", partial(ops.draw, chosen, logits, draws), logits.nbytes, 0
        )
        return [*recorder.calls.values(), sampling]

    return step


def _alone(out: Tensor, x: Tensor, scatter: bool, summed: bool) -> None:
    """A collective, as if every rank held what this one does."""
    out.copy_(x.repeat(1, -(-out.shape[1] // x.shape[1]))[:, : out.shape[1]])


def _work(name: str, arguments: tuple[Any, ...]) -> tuple[float, float]:
    """Weights, cache and state count once, and activations only where there is nothing else."""
    match name, arguments:
        case "linear", (_, x, matrix, *_):
            return _bytes(matrix), len(x) * matrix.shape.experts * _products(matrix)
        case "moe", (_, _, experts, _, gate_up, down, _, _, first):
            own = [e for e in experts.flatten().tolist() if 0 <= e - first < down.shape.experts]
            moved = (_bytes(gate_up) + _bytes(down)) * len({*own}) / down.shape.experts
            return moved, len(own) * (_products(gate_up) + _products(down))
        case "attention", (out, _, cache, batch, *_):
            seen = int((batch.positions + 1).sum())
            return sum(_contexts(batch)) * cache[0].nbytes, 4 * out.shape[1] * seen
        case "select_tokens", (_, queries, _, cache, batch, *_):
            pools = int((batch.positions + 1).sum()) / cache.pool
            return sum(_contexts(batch)) / cache.pool * _row(cache), 2 * queries.shape[1] * pools
        case "sparse_attention", (out, _, cache, selection, batch, *_):
            seen = int((selection.lasts + 1).sum())
            return min(seen, sum(_contexts(batch))) * _row(cache), 4 * out.shape[1] * seen
        case "delta_rule", (out, qkv, *_, states, batch):
            moved = 2 * len(_contexts(batch)) * states[0].nbytes + qkv.nbytes + out.nbytes
            return moved, 6 * len(out) * states.shape[1]
    tensors = [each for each in arguments if isinstance(each, Tensor) and each.dim() == 2]
    rows = len(tensors[0]) if tensors else 0
    return sum(each.nbytes for each in tensors if len(each) == rows), 0


def _bytes(matrix: Matrix) -> int:
    return sum(each.nbytes for bank in matrix.banks for each in bank if isinstance(each, Tensor))


def _products(matrix: Matrix) -> int:
    """Operations for one row and one expert."""
    return 2 * matrix.shape.outputs * (1 + matrix.shape.gated) * matrix.shape.inputs


def _row(cache: CachedRows) -> int:
    return cache.values.stride(0) * cache.values.itemsize


def _contexts(batch: Batch) -> list[int]:
    positions = batch.positions.tolist()
    ends = itertools.takewhile(lambda end: end < len(positions), batch.starts[1:].tolist())
    return [positions[end - 1] + 1 for end in (*ends, len(positions))]
