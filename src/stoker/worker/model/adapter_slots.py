"""Writes a LoRA adapter into a slot: cuts out this rank's share, and folds in the scale and DoRA.

An adapted module computes gains * (W x + scale * B A x) + bias. Without DoRA the gains are 1. With
it, an output's gain is its magnitude over the norm of its row of W + scale * B A.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stoker.manifest.records import AdaptedModule, AdapterShare, AdapterSpec, Piece
from stoker.ops.backend import Backend, LowRank
from stoker.ops.layouts import Layout
from stoker.ops.rows import decode
from stoker.weights.matrices import PieceReader
from stoker.weights.source import TensorSource
from stoker.worker.model.rank_model import RankModel

Floats = NDArray[np.float32]
Norms = dict[tuple[AdaptedModule, int], Floats]  # DoRA's for one adapter, by module and expert

DECODED_VALUES = 1 << 22  # DoRA decodes about this many of the base's weights at a time.


class LoraWeights(NamedTuple):
    """One module's adapter, whole. For a stack of experts, each array has one more dimension."""

    a: NDArray[Any]  # [rank, inputs]
    b: NDArray[Any]  # [outputs, rank]
    scale: float
    magnitude: NDArray[Any] | None = None  # DoRA's, [outputs]


class _Cut(NamedTuple):
    """What this rank holds of one module's adapter, or of one expert's."""

    a: Floats
    b: Floats  # with the scale and the gains in it
    gains: Floats | None = None


def write_slot(
    ops: Backend,
    model: RankModel,
    slot: int,
    adapter: Mapping[str, LoraWeights],
    known_norms: Norms | None = None,
) -> None:
    """Replaces all that the slot holds on this rank. An empty adapter clears it.

    The adapter must have been checked against the manifest's `adapter_targets`. DoRA's norms take
    reading all of the base, so they are added to `known_norms`, from which a later call takes them.
    """
    norms = {} if known_norms is None else known_norms
    source = model.store.source
    for spec in model.manifest.local(AdapterSpec):
        modules = [
            _stacked(
                [_cut(source, spec, module, expert, adapter, norms) for expert in spec.experts]
            )
            for module in spec.modules
        ]
        ops.write_adapter(model.handles[spec].value, slot, modules)
        ops.pulse()


def _cut(
    source: TensorSource,
    spec: AdapterSpec,
    module: AdaptedModule,
    expert: int,
    adapter: Mapping[str, LoraWeights],
    known_norms: Norms,
) -> _Cut | None:
    """Returns None if the adapter leaves this module alone."""
    for share in module.shares:
        weights = adapter.get(share.module.replace("{expert}", str(expert)))
        if weights is not None:
            break
    else:
        return None
    if share.target.experts:
        magnitude = None if weights.magnitude is None else weights.magnitude[expert]
        weights = LoraWeights(weights.a[expert], weights.b[expert], weights.scale, magnitude)
    rows = np.concatenate([np.arange(run.start, run.stop, run.step) for run in share.rows])
    if spec.form in ("heads", "transposed heads"):
        rows += expert * module.pieces[0].expert_stride
    a = np.asarray(weights.a, np.float32)
    b = np.asarray(weights.b[rows], np.float32) * np.float32(weights.scale)
    own_a = a[:, share.inputs.start : share.inputs.stop]
    if weights.magnitude is None:
        return _Cut(b.T, own_a.T) if spec.form == "transposed heads" else _Cut(own_a, b)
    assert share.target.takes_dora
    if (module, expert) not in known_norms:
        pieces = [each.of_expert(expert) for each in module.pieces]
        known_norms[module, expert] = _merged_norms(source, share, pieces, a, b)
    norms = known_norms[module, expert]
    # A row of zeros stays one, where PEFT would divide by zero.
    gains = np.divide(weights.magnitude[rows], norms, out=np.zeros_like(norms), where=norms > 0)
    return _Cut(own_a, b * gains[:, None], gains)


def _stacked(cuts: Sequence[_Cut | None]) -> LowRank | None:
    """Joins the experts' adapters. Those of a lower rank, and the missing ones, get zeros."""
    present = [cut for cut in cuts if cut]
    if not present:
        return None
    rank = max(len(cut.a) for cut in present)
    outputs = len(present[0].b)
    a = np.zeros((len(cuts), rank, present[0].a.shape[1]), np.float32)
    b = np.zeros((len(cuts), outputs, rank), np.float32)
    gains = np.ones((len(cuts), outputs), np.float32)
    for expert, cut in enumerate(cuts):
        if cut:
            a[expert, : len(cut.a)] = cut.a
            b[expert, :, : len(cut.a)] = cut.b
            if cut.gains is not None:
                gains[expert] = cut.gains
    return LowRank(a, b, gains if any(cut.gains is not None for cut in present) else None)


def _merged_norms(
    source: TensorSource, share: AdapterShare, pieces: Sequence[Piece], a: Floats, b: Floats
) -> Floats:
    """Returns the norm of each row of W + b @ a, over all inputs and not only this rank's."""
    squares = np.zeros(len(b), np.float64)
    done = 0
    if share.target.is_embedding:  # The table is the transpose of W.
        whole_table = pieces[0]._replace(first=0, rows=share.target.inputs)
        for rows in _base_rows(source, whole_table):
            merged = rows + a[:, done : done + len(rows)].T @ b.T
            squares += np.square(merged).sum(axis=0, dtype=np.float64)
            done += len(rows)
    else:
        for piece in pieces:
            for rows in _base_rows(source, _with_all_inputs(piece)):
                own = slice(done, done + len(rows))
                squares[own] = np.square(rows + b[own] @ a).sum(axis=1)
                done += len(rows)
    return np.asarray(np.sqrt(squares), np.float32)


def _with_all_inputs(piece: Piece) -> Piece:
    if not piece.transposed:
        return piece._replace(columns=None)
    inputs = piece.shape[-2]
    return piece._replace(first=piece.first // inputs * inputs, rows=inputs)


def _base_rows(source: TensorSource, piece: Piece) -> Iterator[Floats]:
    """Yields the piece's weights as [outputs, inputs], decoded if they are stored quantised."""
    inputs = piece.rows if piece.transposed else piece.shape[-1]
    step = piece.rows if piece.transposed else max(1, DECODED_VALUES // inputs)
    weight = source.weight(piece, piece.shape[-1])
    for first in range(0, piece.rows, step):
        run = piece._replace(
            first=piece.first + first * piece.step, rows=min(step, piece.rows - first)
        )
        reader = PieceReader(run, weight, Layout.plain("float32"))
        layout, order = reader.resolve_layout()
        for rows in reader.rows():
            yield decode(rows, layout, order)[:, :inputs]
