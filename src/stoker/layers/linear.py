"""Linear layers, and the parts of them that each rank holds under tensor parallelism."""

import math
from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

from stoker.layers.adapters import AdapterSlots, linear_adapters
from stoker.manifest.builder import ManifestBuilder, fused_name
from stoker.manifest.handles import Handle
from stoker.manifest.records import MatrixRole, MatrixSpec, MinPrecision, Piece, TensorSpec
from stoker.ops.interface import SWIGLU, Array, Glu, Ops, Projection
from stoker.ops.layouts import MatrixShape
from stoker.parallel.sharding import Sharding


class Span(NamedTuple):
    """A run of a stored module's outputs."""

    module: str
    first: int
    length: int


class Linear:
    """One or more stored modules that read the same input, fused into one matrix."""

    def __init__(
        self,
        builder: ManifestBuilder,
        modules: Mapping[str, int],  # each module's name, and its number of outputs
        inputs: int | tuple[int, ...],  # a convolution stores its inputs in several dimensions
        *,
        spans: Sequence[Span] = (),  # the outputs that this rank computes, in order; by default all
        columns: range | None = None,  # the inputs that this rank has; by default all
        bias: bool = False,
        glu: Glu | None = None,  # if it is gated, the two spans are a gate and an up projection
        min_precision: MinPrecision = "int4",
        keep_6_bits: str | Span = "",  # a module, or one of `spans`, that never gets fewer
        role: MatrixRole = "dense",
        scratch: str = "",  # the buffer that gets the result of a call without `out`
        takes_adapters: bool = True,  # a vision tower's layers and lookups never do
    ) -> None:
        input_shape = (inputs,) if isinstance(inputs, int) else inputs
        spans = spans or [Span(module, 0, outputs) for module, outputs in modules.items()]
        num_outputs = sum(span.length for span in spans)
        is_gated = glu is not None and glu.is_gated
        self.outputs = num_outputs // 2 if is_gated else num_outputs
        self.glu = glu or SWIGLU
        pieces = tuple(
            Piece(
                # A bare parameter is stored under its own name.
                name=module if module in builder.checkpoint else f"{module}.weight",
                shape=(modules[module], *input_shape),
                first=first,
                rows=count,
                columns=columns,
                keep_6_bits=keep_6_bits in (module, Span(module, first, count)),
            )
            for module, first, count in spans
        )
        own_inputs = len(columns) if columns else math.prod(input_shape)
        self.matrix = builder.matrix(
            MatrixSpec(
                name=fused_name(list(modules)),
                shape=MatrixShape(self.outputs, own_inputs, gated=is_gated),
                pieces=pieces,
                min_precision=min_precision,
                role=role,
            )
        )
        self.bias = _declare_bias(builder, modules, spans, columns) if bias else None
        self.adapters = AdapterSlots(builder)
        if takes_adapters and role == "dense":
            owners = [span.module for span in spans]
            self.adapters = linear_adapters(builder, self.matrix.spec, owners)
        self._result = builder.scratch(scratch, self.outputs) if scratch else None

    def __call__(
        self,
        ops: Ops,
        x: Array,
        *,
        out: Array | None = None,
        scale: float = 1.0,
        accumulate: bool = False,
    ) -> Array:
        if out is None:
            assert self._result, "this layer has no scratch buffer of its own"
            out = self._result.rows(len(x))
        bias = self.bias.value if self.bias else None
        ops.linear(
            out,
            x,
            self.matrix.value,
            bias,
            scale=scale,
            accumulate=accumulate,
            glu=self.glu,
            adapters=self.adapters.for_rows(len(x)),
        )
        return out

    def projection(self, x: Array) -> Projection:
        """Returns the arguments with which `Ops.linear_pair` puts the result in the scratch."""
        assert self._result, "this layer has no scratch buffer of its own"
        return Projection(
            out=self._result.rows(len(x)),
            x=x,
            matrix=self.matrix.value,
            bias=self.bias.value if self.bias else None,
            glu=self.glu,
            adapters=self.adapters.for_rows(len(x)),
        )


def _declare_bias(
    builder: ManifestBuilder,
    modules: Mapping[str, int],
    spans: Sequence[Span],
    columns: range | None,
) -> Handle[TensorSpec]:
    sizes = {name: builder.checkpoint.bias_size(name, rows) for name, rows in modules.items()}
    offsets = dict(zip(sizes, accumulate(sizes.values(), initial=0), strict=False))
    rows = [range(offsets[name] + first, offsets[name] + first + n) for name, first, n in spans]
    # Ranks that share the inputs sum their results, so only the first of them adds the bias.
    is_added_here = not columns or columns.start == 0
    return builder.tensor(
        {f"{name}.bias": (size,) for name, size in sizes.items()},
        rows=rows,
        transform="none" if is_added_here else "zero",
    )


class RowParallelLinear:
    """A sublayer's last projection. Each rank has a share of its inputs, and the ranks' sum counts.

    Inputs that are sorted by quantisation group cannot be shared out in that way. The ranks then
    gather all the inputs, and each computes a share of the outputs.
    """

    def __init__(
        self,
        builder: ManifestBuilder,
        module: str,
        *,
        inputs: int,
        outputs: int,
        bias: bool = False,
        min_precision: MinPrecision = "int4",
    ) -> None:
        sharding = builder.sharding
        self._group = sharding.tensor
        self._own_outputs = range(outputs)
        self._all_inputs = None
        columns = None
        if self._group.size > 1 and builder.checkpoint.has_reordered_inputs:
            self._own_outputs = sharding.about_share(outputs, "outputs")
            self._all_inputs = builder.scratch("all inputs", inputs)
        elif self._group.size > 1:
            columns = sharding.share(inputs)
        spans = [Span(module, self._own_outputs.start, len(self._own_outputs))]
        self._linear = Linear(
            builder,
            {module: outputs},
            inputs,
            spans=spans,
            columns=columns,
            bias=bias,
            min_precision=min_precision,
        )

    def __call__(self, ops: Ops, x: Array, *, add_to: Array, scale: float = 1.0) -> None:
        if self._all_inputs:
            x = self._group.all_gather(self._all_inputs.rows(len(x)), x)
        own = add_to[:, self._own_outputs.start : self._own_outputs.stop]
        with self._group.summing(ops, add_to):
            self._linear(ops, x, out=own, scale=scale, accumulate=True)


def sharded_rows(sharding: Sharding, widths: Sequence[int]) -> list[range]:
    """Returns this rank's share of each of several fields that stand one after another."""
    rows = []
    for offset, width in zip(accumulate(widths, initial=0), widths, strict=False):
        own = sharding.share(width)
        rows.append(range(offset + own.start, offset + own.stop))
    return rows


def sharded_spans(sharding: Sharding, module: str, widths: Sequence[int]) -> list[Span]:
    """Returns this rank's share of a module whose outputs are fields of these widths."""
    return [Span(module, rows.start, len(rows)) for rows in sharded_rows(sharding, widths)]


def spans_by_field(module: str, heads: range, widths: Sequence[int]) -> list[list[Span]]:
    """Returns, for each field, its spans in a module that stores all fields head by head."""
    head_width = sum(widths)
    return [
        [Span(module, head * head_width + offset, width) for head in heads]
        for offset, width in zip(accumulate(widths, initial=0), widths, strict=False)
    ]


def split_columns(x: Array, *widths: int) -> list[Array]:
    """Returns views of runs of columns of these widths, and then one of the remaining columns."""
    edges = [*accumulate(widths, initial=0), x.shape[1]]
    return [x[:, start:end] for start, end in pairwise(edges)]
