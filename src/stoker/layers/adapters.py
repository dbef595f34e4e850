"""Declares the LoRA adapter slots of a matrix, and which modules' adapters go into them.

Each function returns `AdapterSlots`, which do nothing if the model takes no adapters.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from stoker.manifest.adapters import ADAPTER_SLOTS
from stoker.manifest.builder import ManifestBuilder
from stoker.manifest.handles import Handle
from stoker.manifest.records import (
    AdaptedModule,
    AdapterForm,
    AdapterShare,
    AdapterSpec,
    AdapterTarget,
    MatrixSpec,
)
from stoker.ops.interface import Adapters
from stoker.ops.layouts import AdapterShape

# --lora-target-modules may name a projection as vLLM names the fused module that it is part of.
_FUSED_NAMES = {
    "q_proj": "qkv_proj",
    "k_proj": "qkv_proj",
    "v_proj": "qkv_proj",
    "gate_proj": "gate_up_proj",
    "up_proj": "gate_up_proj",
}


class AdapterSlots:
    """A layer's hold on the adapter slots of one matrix."""

    def __init__(self, builder: ManifestBuilder, spec: AdapterSpec | None = None) -> None:
        self._rows = builder.adapters
        self._handle = None
        if spec and any(module.shares for module in spec.modules):
            self._handle = builder.register(Handle(spec))
            builder.row_input(ADAPTER_SLOTS)

    def for_rows(self, num_rows: int) -> Adapters | None:
        """Returns an op's `adapters` argument."""
        slots = self._rows.slots
        if self._handle is None or slots is None:
            return None
        assert len(slots) == num_rows, "an adapted layer must be called on the step's own rows"
        return Adapters(self._handle.value, slots)


class ExpertNames(NamedTuple):
    """What an adapter may call one projection of the experts."""

    modules: Sequence[str]  # of each expert's own module, with "{expert}" for its number
    stacks: Sequence[str]  # of a parameter that holds it for all experts


def linear_adapters(
    builder: ManifestBuilder, matrix: MatrixSpec, modules: Sequence[str]
) -> AdapterSlots:
    """`modules` has the module of each of the matrix's pieces."""
    if not (limits := builder.adapters.limits):
        return AdapterSlots(builder)
    starts = list(accumulate((piece.rows for piece in matrix.pieces), initial=0))
    adapted = []
    columns = []
    for name in dict.fromkeys(modules):
        indices = [index for index, module in enumerate(modules) if module == name]
        pieces = tuple(matrix.pieces[index] for index in indices)
        own_inputs = pieces[0].columns or range(matrix.shape.inputs)
        outputs, *input_shape = pieces[0].shape
        target = AdapterTarget(outputs, input_shape[0], limits.max_rank)
        rows = tuple(range(piece.first, piece.first + piece.rows) for piece in pieces)
        is_convolution = len(input_shape) > 1
        shares = [] if is_convolution else [AdapterShare(name, target, rows, own_inputs)]
        adapted.append(AdaptedModule(_wanted(builder, shares), pieces))
        columns.append(_joined([range(starts[index], starts[index + 1]) for index in indices]))
    shape = _shape(builder, limits.max_rank, matrix.shape.inputs, columns)
    spec = AdapterSpec(
        name="+".join(dict.fromkeys(modules)),
        shape=shape,
        modules=tuple(adapted),
    )
    return AdapterSlots(builder, spec)


def embedding_adapters(builder: ManifestBuilder, table: MatrixSpec, module: str) -> AdapterSlots:
    """An embedding is adapted as a matrix that has an input for each token of the vocabulary."""
    if not (limits := builder.adapters.limits):
        return AdapterSlots(builder)
    (piece,) = table.pieces
    vocab_size, width = piece.shape
    target = AdapterTarget(width, vocab_size, limits.max_rank, is_embedding=True)
    own_tokens = range(piece.first, piece.first + piece.rows)
    share = AdapterShare(module, target, (range(width),), own_tokens)
    spec = AdapterSpec(
        name=module,
        shape=_shape(builder, limits.max_rank, len(own_tokens), [share.rows]),
        modules=(AdaptedModule(_wanted(builder, [share]), (piece,)),),
        form="embedding",
    )
    return AdapterSlots(builder, spec)


def absorbed_adapters(builder: ManifestBuilder, matrix: MatrixSpec, module: str) -> AdapterSlots:
    """Adapts one of the two block-diagonal matrices that MLA cuts its up-projection into.

    DoRA would scale the inputs of the transposed one, which no kernel does.
    """
    if not (limits := builder.adapters.limits):
        return AdapterSlots(builder)
    (piece,) = matrix.pieces
    outputs, inputs = piece.shape
    target = AdapterTarget(outputs, inputs, limits.max_rank, takes_dora=False)
    first_head = range(piece.first, piece.first + piece.rows)
    share = AdapterShare(module, target, (first_head,), range(inputs))
    columns = [(range(matrix.shape.outputs),)]
    heads = len(matrix.experts)
    form: AdapterForm = "transposed heads" if piece.transposed else "heads"
    spec = AdapterSpec(
        name=matrix.name,
        shape=_shape(builder, limits.max_rank, matrix.shape.inputs, columns, heads),
        modules=(AdaptedModule(_wanted(builder, [share]), (piece,)),),
        form=form,
        experts=matrix.experts,
    )
    return AdapterSlots(builder, spec)


def expert_adapters(
    builder: ManifestBuilder,
    matrix: MatrixSpec,
    names: Sequence[ExpertNames],  # for each of the matrix's pieces
    *,
    stack_shape: tuple[int, int, int],  # [experts, outputs, inputs] of the matrix on a single rank
    stack_rows: Sequence[range],  # each piece's outputs, among those
    own_rows: range,  # and among those of an expert's own module
    own_inputs: range,
) -> AdapterSlots:
    """An adapter may store its experts either way, however the checkpoint stores them."""
    if not (limits := builder.adapters.limits):
        return AdapterSlots(builder)
    rank = limits.max_expert_rank or limits.max_rank
    num_experts, outputs, inputs = stack_shape
    of_one = AdapterTarget(outputs // len(names), inputs, rank)
    of_all = AdapterTarget(outputs, inputs, rank, experts=num_experts)
    adapted = []
    for piece, each, rows in zip(matrix.pieces, names, stack_rows, strict=True):
        shares = [AdapterShare(name, of_all, (rows,), own_inputs) for name in each.stacks]
        shares += [AdapterShare(name, of_one, (own_rows,), own_inputs) for name in each.modules]
        adapted.append(AdaptedModule(_wanted(builder, shares, "experts"), (piece,)))
    width = len(own_rows)
    columns = [(range(index * width, (index + 1) * width),) for index in range(len(names))]
    shape = _shape(builder, rank, len(own_inputs), columns, len(matrix.experts))
    spec = AdapterSpec(
        name=matrix.name,
        shape=shape,
        modules=tuple(adapted),
        experts=matrix.experts,
        num_experts=num_experts,
    )
    return AdapterSlots(builder, spec)


def _shape(
    builder: ManifestBuilder,
    rank: int,
    inputs: int,
    columns: Sequence[tuple[range, ...]],
    experts: int = 1,
) -> AdapterShape:
    limits = builder.adapters.limits
    assert limits
    dtype = limits.dtype or builder.dtype
    return AdapterShape(limits.num_slots, rank, inputs, tuple(columns), dtype, experts)


def _wanted(
    builder: ManifestBuilder, shares: Sequence[AdapterShare], layer_name: str = ""
) -> tuple[AdapterShare, ...]:
    """Returns the shares of the modules that --lora-target-modules leaves."""
    assert builder.adapters.limits
    wanted = set(builder.adapters.limits.target_modules)

    def is_wanted(share: AdapterShare) -> bool:
        last = share.module.rpartition(".")[2]
        return not wanted or not wanted.isdisjoint([last, _FUSED_NAMES.get(last), layer_name])

    return tuple(filter(is_wanted, dict.fromkeys(shares)))


def _joined(runs: Sequence[range]) -> tuple[range, ...]:
    """Joins each run to the one before it, if they are adjacent."""
    joined = [runs[0]]
    for run in runs[1:]:
        if run.start == joined[-1].stop:
            joined[-1] = range(joined[-1].start, run.stop)
        else:
            joined.append(run)
    return tuple(joined)
