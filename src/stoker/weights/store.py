"""The weight store: it measures, checks and loads a manifest's weights from a tensor source."""

import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stoker.contract.errors import StartupError
from stoker.contract.settings import Dtype
from stoker.manifest.handles import Handle, Handles
from stoker.manifest.manifest import Manifest
from stoker.manifest.records import (
    ConstantSpec,
    MatrixSpec,
    MatrixStorage,
    NgramTableSpec,
    Piece,
    ScaleRun,
    TensorSpec,
    Transform,
)
from stoker.ops.backend import Backend, upload
from stoker.ops.interface import Array, Matrix
from stoker.ops.layouts import INTEGER_PRODUCTS, RUN, Layout
from stoker.ops.rows import Part
from stoker.weights.formats import Expected, StoredWeight
from stoker.weights.fp8_rounding import fp8_layout
from stoker.weights.matrices import PieceReader, parts
from stoker.weights.ngram_table import NgramTable, expected_tensors
from stoker.weights.source import TensorSource

Floats = NDArray[np.float32]
OnLoaded = Callable[[Handle[Any]], object]  # hears of each weight once it is in memory

_TRANSFORMS: dict[Transform, Callable[[Floats], Floats]] = {
    "none": lambda values: values,
    "plus_one": lambda values: values + 1,
    "exp": np.exp,
    "zero": np.zeros_like,
    "transpose": lambda values: values.reshape(len(values), -1).T,
}
_MOST_NAMES_SHOWN = 4


class Expectations(NamedTuple):
    """What a manifest expects of its checkpoint."""

    tensors: dict[str, Expected]
    ignored: set[str]  # these may be stored, and change nothing
    ignored_if_zero: set[str]


class WeightStore:
    # Sizing sets these if the memory is too small, and only for a store that has a weight cache.
    must_map = False  # The matrices may not be held in this process's own memory.
    pages_experts = False  # The experts are read from the disk as steps need them.

    def __init__(self, source: TensorSource, dtype: Dtype, round_to: str | None = None) -> None:
        """`round_to` is "int4", "int8" or "fp8", and applies to weights stored as floats."""
        self.source = source
        self.dtype = dtype
        self._round_to = round_to

    def measure(self, matrix: MatrixSpec) -> MatrixStorage:
        """Works out from the headers alone how the matrix will be held."""
        nbytes = bfloat16_bytes = 0
        kinds: set[str] = set()
        held_kinds: set[str] = set()
        input_groups: set[tuple[int, int]] = set()
        experts = self.distinct_experts(matrix)
        for expert in experts:
            for reader in self._readers(matrix, expert):
                size = reader.size(matrix.shape.inputs)
                nbytes += size
                held_kinds.add((reader.weight.layout or reader.float_layout).kind)
                if layout := reader.weight.layout:
                    kinds.add(layout.kind)
                    stored_inputs = reader.piece.shape[-1]
                    if reader.shares_inputs and layout.group < stored_inputs:
                        input_groups.add((stored_inputs, layout.group or RUN))
                elif reader.float_layout.kind == "bfloat16":
                    bfloat16_bytes += size
        copies = len(matrix.experts) // max(1, len(experts))
        return MatrixStorage(
            nbytes=nbytes * copies,
            bfloat16_bytes=bfloat16_bytes * copies,
            quantised_kinds=frozenset(kinds),
            has_integer_products=not held_kinds.isdisjoint(INTEGER_PRODUCTS),
            input_groups=frozenset(input_groups),
        )

    def describe(self, manifest: Manifest) -> str:
        """Returns the weights' formats in a few words, for the log."""
        matrices = manifest.everywhere(MatrixSpec)
        kinds = {kind for matrix in matrices for kind in matrix.storage.quantised_kinds}
        return " and ".join([*sorted(kinds), self._round_to or self.dtype])

    def expectations(self, manifest: Manifest) -> Expectations:
        expected = Expectations({}, set(), set())
        for record in manifest.records + manifest.remote_records:
            if isinstance(record, TensorSpec):
                expected.tensors.update({name: Expected(shape) for name, shape in record.parts})
            elif isinstance(record, NgramTableSpec):
                expected.tensors.update(expected_tensors(record, self.source.tensors))
            elif isinstance(record, MatrixSpec):
                for weight in self._stored_weights(record):
                    expected.tensors.update(weight.expected)
                    expected.ignored.update(weight.ignored)
                    expected.ignored_if_zero.update(weight.ignored_if_zero)
        return expected

    def check(self, manifest: Manifest) -> None:
        """Checks that each declared tensor is stored as expected, and that none is left over."""
        stored = self.source.tensors
        expected = self.expectations(manifest)
        known = expected.tensors.keys() | expected.ignored | expected.ignored_if_zero
        skipped = re.compile("|".join(manifest.skipped_tensors))
        unused = [name for name in stored if name not in known and not skipped.fullmatch(name)]
        missing = []
        misshapen = []
        mistyped = []
        for name, (shape, dtypes) in expected.tensors.items():
            tensor = stored.get(name)
            if tensor is None:
                missing.append(name)
                continue
            if tensor.shape != shape:
                misshapen.append(f"{name} ({list(tensor.shape)}, expected {list(shape)})")
            if tensor.dtype not in dtypes:
                mistyped.append(f"{name} ({tensor.dtype}, expected {' or '.join(dtypes)})")
        faults = {
            "missing": missing,
            "not used by this architecture": unused,
            "of the wrong shape": misshapen,
            "of the wrong type": mistyped,
        }
        if found := [f"{fault}: {_some(names)}" for fault, names in faults.items() if names]:
            raise StartupError(f"the tensors do not match the model's config; {'; '.join(found)}")

    def load(self, ops: Backend, manifest: Manifest, handles: Handles, on_loaded: OnLoaded) -> None:
        """Fills the handle of each of this rank's weights, and reports each to `on_loaded`."""

        def make_matrix(spec: MatrixSpec) -> Matrix:
            return ops.matrix(spec.shape, self.parts(spec))

        self.check_ignored_biases(manifest)
        self.fill(ops, manifest, handles, on_loaded, make_matrix)

    def is_cached(self, manifest: Manifest) -> bool:
        """Whether the weight cache has an entry with the manifest's matrices."""
        return False

    def unload(self) -> None:
        """Is called when the handles have been emptied, and lets go of the weights' memory."""

    def fill(
        self,
        ops: Backend,
        manifest: Manifest,
        handles: Handles,
        on_loaded: OnLoaded,
        make_matrix: Callable[[MatrixSpec], Matrix],
    ) -> None:
        for table in manifest.local(NgramTableSpec):
            handles[table].value = NgramTable(table, self.source.tensors)
        for spec in manifest.weights:
            handles[spec].value = (
                make_matrix(spec) if isinstance(spec, MatrixSpec) else self._read(ops, spec)
            )
            on_loaded(handles[spec])
        ops.loaded()

    def parts(self, matrix: MatrixSpec) -> Iterator[Iterator[Part]]:
        """Yields each expert's parts, whose rows are read only as they are packed."""
        return (parts(matrix.shape, self._readers(matrix, expert)) for expert in matrix.experts)

    def _read(self, ops: Backend, spec: TensorSpec | ConstantSpec) -> Array:
        if isinstance(spec, ConstantSpec):
            return upload(ops, np.array(spec.values, np.float32))
        values = np.concatenate(
            [np.atleast_1d(self.source.tensors[name].array()) for name, _ in spec.parts]
        )
        if spec.scale_runs:
            return upload(ops, _spread_scales(values.reshape(-1), spec.scale_runs))
        if spec.flat:
            values = values.reshape(-1)
        if spec.rows:
            values = np.concatenate([values[run.start : run.stop : run.step] for run in spec.rows])
        return upload(ops, _dilated(_TRANSFORMS[spec.transform](values), spec.dilation))

    def check_ignored_biases(self, manifest: Manifest) -> None:
        """Some quantisers store a bias for every module, which is harmless only if it is zero."""
        if not any(each.storage.quantised_kinds for each in manifest.everywhere(MatrixSpec)):
            return
        expected = self.expectations(manifest)
        stored = self.source.tensors
        for name in (expected.ignored_if_zero & stored.keys()) - expected.tensors.keys():
            if stored[name].array().any():
                raise StartupError(f"{name} is not zero, but config.json gives that module no bias")

    def distinct_experts(self, matrix: MatrixSpec) -> range:
        """Returns the experts whose headers have to be looked at. Each may have its own format."""
        return matrix.experts

    def _stored_weights(self, matrix: MatrixSpec) -> Iterator[StoredWeight]:
        for expert in self.distinct_experts(matrix):
            for piece in matrix.pieces:
                yield self._stored_weight(matrix, piece.of_expert(expert))

    def _stored_weight(self, matrix: MatrixSpec, piece: Piece) -> StoredWeight:
        is_whole_row = not piece.transposed and not piece.columns
        return self.source.weight(piece, matrix.shape.inputs if is_whole_row else piece.shape[-1])

    def _readers(self, matrix: MatrixSpec, expert: int) -> list[PieceReader]:
        pieces = [piece.of_expert(expert) for piece in matrix.pieces]
        return [
            PieceReader(
                piece, self._stored_weight(matrix, piece), self._float_layout(matrix, piece)
            )
            for piece in pieces
        ]

    def _float_layout(self, matrix: MatrixSpec, piece: Piece) -> Layout:
        """Returns the layout that this piece takes if it is stored as floats."""
        lowest = "int6" if piece.keep_6_bits else matrix.min_precision
        if self._round_to == "fp8":
            # As in vLLM, the embedding and the head are kept.
            if matrix.min_precision in ("int4", "int5") and matrix.role != "lookup":
                return fp8_layout(matrix.shape.inputs)
        elif self._round_to and lowest != "dtype" and lowest != "stored":
            kind = lowest if self._round_to == "int4" else "int8"
            return Layout.rounded(kind, matrix.shape.inputs)
        if matrix.min_precision == "stored":
            tensor = self.source.tensors.get(piece.name)
            if tensor is not None and tensor.dtype == "F32":
                return Layout.plain("float32")
        return Layout.plain(self.dtype)


def _spread_scales(scales: Floats, runs: tuple[ScaleRun, ...]) -> Floats:
    """A scale that was never calibrated may be zero, negative or NaN, and is then taken as 1."""
    is_usable = np.isfinite(scales) & (scales >= np.finfo(np.float32).tiny)
    entries, lengths, are_reciprocal = zip(*runs, strict=True)
    chosen = np.where(is_usable, scales, np.float32(1))[list(entries)]
    return np.repeat(np.where(are_reciprocal, 1 / chosen, chosen), lengths)


def _dilated(taps: Floats, dilation: int) -> Floats:
    if dilation == 1:
        return taps
    spaced = np.zeros(((len(taps) - 1) * dilation + 1, *taps.shape[1:]), np.float32)
    spaced[::dilation] = taps
    return spaced


def _some(names: list[str]) -> str:
    shown = ", ".join(names[:_MOST_NAMES_SHOWN])
    hidden = len(names) - _MOST_NAMES_SHOWN
    return f"{shown} and {hidden} more" if hidden > 0 else shown
