"""The object that a model's constructor declares its needs to."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Protocol, TypeVar, cast

from msgspec.structs import replace

from stoker.contract.settings import Dtype
from stoker.manifest.adapters import AdapterLimits, AdapterRows
from stoker.manifest.handles import Handle, Handles, Scratch
from stoker.manifest.manifest import Manifest
from stoker.manifest.records import (
    FULL_ATTENTION,
    CacheSpec,
    ConstantSpec,
    MatrixSpec,
    MatrixStorage,
    MinPrecision,
    Piece,
    Record,
    RowInputSpec,
    ScratchSpec,
    StateSpec,
    TensorSpec,
    Transform,
    UncutSpec,
    WorkspaceSpec,
)
from stoker.ops.interface import BufferType, kv_bytes_per_token, row_bytes
from stoker.parallel.sharding import Sharding

H = TypeVar("H", bound=Handle[Any])

SNAPSHOT_BYTES_PER_TOKEN = 1024  # sets the size of pages that hold nothing but snapshots


class TensorIndex(Protocol):
    """What a constructor may ask about the checkpoint."""

    has_reordered_inputs: bool  # some weights have their inputs sorted by quantisation group

    def __contains__(self, name: str) -> bool:
        """Whether a tensor is stored under exactly this name."""

    def shape(self, name: str) -> tuple[int, ...]:
        """Returns a stored tensor's shape, which is empty if there is no such tensor."""

    def holds(self, module: str) -> bool:
        """Whether this module's weight is stored, in any format."""

    def is_microscaled_stack(self, name: str) -> bool:
        """Whether these stacked experts are in MXFP4, NVFP4 or MXFP8, which are read by output."""

    def fp4_group(self, piece: Piece) -> int:
        """Returns how many of its inputs share a scale if it is in 4-bit floats, and else 0."""

    def has_plain_rows(self, module: str) -> bool:
        """Whether a row of this weight can be read without undoing a rotation or a reordering."""

    def are_equal(self, module: str, other: str) -> bool:
        """Whether two stored modules have the same unquantised weight."""

    def bias_size(self, module: str, outputs: int) -> int:
        """Returns the length of this module's stored bias, which a format may have padded."""


class WeightSizer(Protocol):
    dtype: Dtype

    def measure(self, matrix: MatrixSpec) -> MatrixStorage: ...


class ManifestBuilder:
    """Each declaring method adds a record, and returns the handle that loading will fill."""

    def __init__(
        self,
        checkpoint: TensorIndex,
        sizer: WeightSizer,
        sharding: Sharding | None = None,
        *,
        fp8_cache: bool = False,
        adapters: AdapterLimits | None = None,
    ) -> None:
        self.checkpoint = checkpoint
        self.sharding = sharding or Sharding()
        self.dtype = sizer.dtype
        self.adapters = AdapterRows(adapters)
        self.handles: Handles = {}
        self.down_precision: MinPrecision = "int4"  # of the MLPs that are being declared
        self._sizer = sizer
        self._fp8_cache = fp8_cache
        self._is_local = True
        self._remote_records: list[Record] = []
        self._skipped_tensors: list[str] = []

    @contextmanager
    def held_here(self, is_local: bool) -> Iterator[None]:
        """Unless `is_local`, what is declared within is checked, but only other ranks load it."""
        outer = self._is_local
        self._is_local = outer and is_local
        try:
            yield
        finally:
            self._is_local = outer

    @contextmanager
    def in_layer(self, index: int, num_layers: int) -> Iterator[None]:
        """Gives a fifth bit to the down projections of the first and the last eighth of the layers.

        Those write and cancel the residual stream's few huge values, so their errors cost the most.
        """
        is_outer = min(index, num_layers - 1 - index) < num_layers // 8
        self.down_precision = "int5" if is_outer else "int4"
        try:
            yield
        finally:
            self.down_precision = "int4"

    def register(self, handle: H) -> H:
        """Adds the handle's record. If an equal one is there, returns that one's handle."""
        if not self._is_local:
            self._remote_records.append(handle.spec)
            return handle
        return cast(H, self.handles.setdefault(handle.spec, handle))

    def matrix(self, spec: MatrixSpec, cut_at: int = 1) -> Handle[MatrixSpec]:
        """With any number of ranks, each one's inputs begin at a multiple of `cut_at`."""
        storage = self._sizer.measure(spec)
        for inputs, group in sorted(storage.input_groups):
            if cut_at % group:
                self.sharding.share(inputs, "inputs", group)
        return self.register(Handle(replace(spec, storage=storage)))

    def tensor(
        self,
        shapes: Mapping[str, tuple[int, ...]],
        *,
        rows: Sequence[range] = (),
        flat: bool = False,
        transform: Transform = "none",
        dilation: int = 1,
    ) -> Handle[TensorSpec]:
        """Declares a small weight. `shapes` has the stored tensors that it is made of."""
        spec = TensorSpec(
            name=fused_name(list(shapes)),
            parts=tuple(shapes.items()),
            rows=tuple(rows),
            flat=flat,
            transform=transform,
            dilation=dilation,
        )
        return self.register(Handle(spec))

    def constant(self, name: str, values: Sequence[float]) -> Handle[ConstantSpec]:
        return self.register(Handle(ConstantSpec(name=name, values=tuple(values))))

    def kv_cache(
        self,
        name: str,
        num_heads: int,
        head_dim: int,
        *,
        window: int = 0,
        value_dim: int = 0,
        may_round: bool = False,
    ) -> Handle[CacheSpec]:
        """With a `window`, only about that many of a sequence's last tokens are kept."""
        spec = CacheSpec(
            name=name,
            kind="kv",
            bytes_per_token=kv_bytes_per_token(
                num_heads, head_dim, self.dtype, self._fp8_cache, value_dim
            ),
            width=head_dim,
            value_width=value_dim or head_dim,
            num_heads=num_heads,
            fp8=self._fp8_cache,
            may_round=may_round,
            window=window,
        )
        return self.register(Handle(spec))

    def latent_cache(self, name: str, width: int) -> Handle[CacheSpec]:
        spec = CacheSpec(
            name=name,
            kind="latent",
            bytes_per_token=row_bytes(width, self.dtype, self._fp8_cache),
            width=width,
            fp8=self._fp8_cache,
        )
        return self.register(Handle(spec))

    def pooled_cache(self, name: str, width: int, tokens_per_row: int) -> Handle[CacheSpec]:
        spec = CacheSpec(
            name=name,
            kind="pooled",
            bytes_per_token=row_bytes(width, self.dtype) // tokens_per_row,
            width=width,
            tokens_per_row=tokens_per_row,
        )
        return self.register(Handle(spec))

    def state(self, name: str, num_floats: int) -> Handle[StateSpec]:
        """Declares a recurrent state. Its value is [state slots, num_floats]."""
        return self.register(Handle(StateSpec(name=name, num_floats=num_floats)))

    def scratch(self, name: str, width: int, dtype: BufferType = "float32") -> Scratch:
        """Declares a buffer. Every rank has all of them, since most are shared by all layers."""
        spec = ScratchSpec(name=name, width=width, dtype=dtype)
        return cast(Scratch, self.handles.setdefault(spec, Scratch(spec)))

    def row_input(self, name: str) -> None:
        """Asks the model runner for this input. The forward pass finds it in its batch."""
        self.register(Handle(RowInputSpec(name=name)))

    def uncut(self, name: str, max_tokens: int) -> None:
        self.register(Handle(UncutSpec(name=name, max_tokens=max_tokens)))

    def workspace(self, name: str, nbytes: int) -> None:
        self.register(Handle(WorkspaceSpec(name=name, nbytes=nbytes)))

    def skip(self, pattern: str) -> None:
        """Names, by a regular expression, stored tensors that are left unread on purpose."""
        self._skipped_tensors.append(pattern)

    def finish(self) -> Manifest:
        caches = (spec for spec in self.handles if isinstance(spec, CacheSpec))
        if not any(cache.group == FULL_ATTENTION for cache in caches):
            # The first group's pages still count the tokens, and hold any snapshots.
            has_state = any(isinstance(spec, StateSpec) for spec in self.handles)
            size = SNAPSHOT_BYTES_PER_TOKEN if has_state else 1
            self.register(
                Handle(CacheSpec(name="snapshots", kind="snapshots", bytes_per_token=size))
            )
        return Manifest(
            records=tuple(self.handles),
            remote_records=tuple(self._remote_records),
            skipped_tensors=tuple(self._skipped_tensors),
        )


def fused_name(names: Sequence[str]) -> str:
    """Returns a name such as "attn.q_proj+k_proj" for a weight made of several stored ones."""
    parent = names[0].rpartition(".")[0] + "."
    return "+".join([names[0], *(name.removeprefix(parent) for name in names[1:])])
