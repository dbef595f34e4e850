"""Allocates the native backend's memory, and packs matrices into the kernels' layouts."""

import contextlib
import mmap
import sys
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stoker.ops.layouts import BLOCK_SIDE, RUN, Layout, MatrixShape, padded
from stoker.ops.rows import Floats, Levels, Part, Trellis

HUGE_PAGE = 2 << 20
SMALL_PAGED_BYTES = 128 << 10  # at the start of a buffer that grows
ARENA_BYTES = 1 << 30
STAGING_BYTES = 64 << 20
MAX_PREFAULT_BYTES = 32 << 20
SQUEEZED_BFLOAT16_SHARE = 0.76  # Squeezing leaves this share of the bytes, outliers included.
# A matrix in one stream bypasses the L3 cache, in which a model of smaller matrices may fit whole.
MIN_STREAMED_BYTES = 512 << 10
# Without this flag Linux counts untouched pages as promised, and refuses to fork a process whose
# neighbouring mappings add up to more than the machine's memory. Python names it only from 3.13.
MAP_NORESERVE = 0x4000 if sys.platform == "linux" else 0


def estimate_packed_bytes(nbytes: int, bfloat16_bytes: int) -> int:
    """Returns what weights of these declared sizes are likely to take, once they are squeezed."""
    return nbytes - int((1 - SQUEEZED_BFLOAT16_SHARE) * bfloat16_bytes)


def zero_pages(size: int, *, huge: bool) -> NDArray[np.uint8]:
    """Returns zeroed memory that the OS commits when it is first touched.

    Huge pages spare the TLB and fault less often, but commit 2 MiB at once.
    """
    length = padded(size, HUGE_PAGE) if huge else max(size, 1)
    memory = mmap.mmap(-1, length, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | MAP_NORESERVE)
    if huge:
        with contextlib.suppress(AttributeError, OSError):  # not every system has them
            memory.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(memory, np.uint8, size)


def growing_zero_pages(size: int) -> NDArray[np.uint8]:
    """Returns zeroed memory for a buffer that fills from its start, such as a layer's KV cache.

    All but its first few pages are huge. So a first short step does not wait for the OS to clear a
    huge page in every layer.
    """
    memory = zero_pages(HUGE_PAGE + size, huge=True)
    with contextlib.suppress(AttributeError, OSError):
        mapping_of(memory).madvise(mmap.MADV_NOHUGEPAGE, 0, HUGE_PAGE)
    return memory[HUGE_PAGE - SMALL_PAGED_BYTES :][:size]


def give_back(buffer: NDArray[Any]) -> None:
    """Returns all the memory of a view of `zero_pages` to the OS. It then reads as zeros again."""
    mapping_of(buffer).madvise(mmap.MADV_DONTNEED)


def mapping_of(buffer: NDArray[Any]) -> mmap.mmap:
    """Returns the whole mapping that a view of `zero_pages` is part of."""
    owner: Any = buffer
    while not isinstance(owner, mmap.mmap):
        owner = owner.obj if isinstance(owner, memoryview) else owner.base
    return owner


class Rotation(NamedTuple):
    """What surrounds an EXL3 part's blocks. See `Trellis` in csrc/kernels/layouts/matrix.h."""

    input_scales: bytes  # fp32
    output_scales: bytes  # fp32
    skipped: int


class PartForm(NamedTuple):
    """Says how to read a packed part's memory. It is plain data, which the weight cache stores."""

    expert: int
    layout: Layout
    outputs: int
    column: int
    role: str
    order: bytes = b""  # int32; empty unless the inputs are reordered
    rotation: Rotation | None = None


class PackedPart(NamedTuple):
    form: PartForm
    memory: NDArray[np.uint8]  # It holds no addresses, so it works wherever it is copied to.
    squeeze_tables: bytes = b""  # empty unless it is bfloat16 in 12 bits


class Packer:
    """Packs matrices one after another into large arenas of huge pages."""

    def __init__(
        self,
        kernels: Any,
        pool: Any,
        *,
        round_activations: bool,
        squeeze: bool,
        round_to_bfloat16: bool = False,
    ) -> None:
        """The two `round` options allow what `_may_round` describes."""
        self._kernels = kernels
        self._pool = pool
        self._round_activations = round_activations
        self._round_to_bfloat16 = round_to_bfloat16
        self._squeeze = squeeze
        self._arena = zero_pages(0, huge=False)  # the part that is still free
        self._staging = zero_pages(0, huge=False)
        self.packed_bytes = 0  # of the matrices that have been assembled
        self.arena_bytes = 0  # taken since the arena was last released
        self._committed = 0  # bytes at the arena's start that are mapped already

    def pack(self, shape: MatrixShape, experts: Iterable[Iterable[Part]]) -> Iterator[PackedPart]:
        for expert, parts in enumerate(experts):
            for part in parts:
                yield self._pack_part(shape, expert, part)

    def assemble(self, shape: MatrixShape, parts: Iterable[PackedPart]) -> Any:
        """Returns the matrix that the ops take. It reads the parts' memory where that lies."""
        weights = self._kernels.Weights(*shape)
        for form, memory, squeeze_tables in parts:
            matrix = self._describe(shape, form)
            matrix.adopt(memory, squeeze_tables)
            weights.add(form.expert, matrix, form.column, self._kernels.Role[form.role])
            self.packed_bytes += len(memory)
        return weights

    def localise(self, shape: MatrixShape, parts: list[PackedPart]) -> list[PackedPart]:
        """Returns mapped parts as they are best read: where they lie, but see placement.py."""
        return parts

    def release_staging(self) -> None:
        self._staging = zero_pages(0, huge=False)

    def release_arena(self) -> None:
        """An arena is unmapped once neither its matrices nor its free part are in use."""
        self._arena = zero_pages(0, huge=False)
        self._committed = self.arena_bytes = 0

    def _may_round(self, shape: MatrixShape, kind: str) -> bool:
        """Returns whether the kernels may round the activations that meet such weights.

        Those of integer weights become integers. Those of FP8 and EXL3 become as coarse as
        bfloat16, and so do EXL3's weights. That hardly shows in experts, but it would multiply the
        error of a dense model.
        """
        if kind in ("float8", "trellis"):
            return self._round_to_bfloat16 and shape.experts > 1
        return self._round_activations

    def _describe(self, shape: MatrixShape, form: PartForm) -> Any:
        """Returns the kernels' record of a part, which has no memory yet."""
        layout = form.layout
        dtypes = self._kernels.Dtype
        gated = shape.gated and form.role == "whole"
        matrix = self._kernels.Matrix(dtypes[layout.kind], form.outputs, shape.inputs, gated)
        rounds = self._may_round(shape, layout.kind)
        if rotation := form.rotation:
            before = np.frombuffer(rotation.input_scales, np.float32)
            after = np.frombuffer(rotation.output_scales, np.float32)
            codebook = self._kernels.Codebook[layout.codebook]
            matrix.rotate(layout.bits, codebook, before, after, rotation.skipped, rounds)
        elif layout.group:
            scale_dtypes = self._kernels.ScaleDtype
            matrix.scale(
                layout.group,
                scale_dtypes[layout.scale_dtype],
                layout.zeros,
                layout.minimums,
                layout.super_group,
                scale_dtypes[layout.super_dtype],
                rounds,
            )
            has_integer_kernel = self._round_activations and layout.kind != "float8"
            if has_integer_kernel and self._kernels.prefers_one_stream():
                matrix.read_in_one_stream(matrix.bytes >= MIN_STREAMED_BYTES)
        if form.order:
            matrix.reorder(np.frombuffer(form.order, np.int32))
        return matrix

    def _pack_part(self, shape: MatrixShape, expert: int, part: Part) -> PackedPart:
        order = b"" if part.order is None else np.asarray(part.order, np.int32).tobytes()
        form = PartForm(expert, part.layout, part.outputs, part.column, part.role, order)
        if part.layout.kind == "trellis":
            (trellis,) = part.rows
            assert isinstance(trellis, Trellis)
            return self._pack_trellis(shape, form, trellis)

        matrix = self._describe(shape, form)
        if self._committed < matrix.bytes < 2 * HUGE_PAGE:
            self._commit_ahead()
        # bfloat16 is packed in a staging buffer, and then compressed without loss to 12 bits
        # ("squeezed", see csrc/simd/squeeze.h) if its values allow.
        squeezing = self._squeeze and part.layout.kind == "bfloat16"
        ragged = bool(part.outputs % BLOCK_SIDE or shape.inputs % BLOCK_SIDE)
        memory = self._stage(matrix.bytes, ragged) if squeezing else self._take(matrix.bytes)
        matrix.place(memory)
        self._fill(matrix, part)
        if not squeezing:
            return PackedPart(form, memory)
        one_stream = len(memory) >= MIN_STREAMED_BYTES and self._kernels.prefers_one_stream()
        squeezed = matrix.squeeze_into(self._pool, self._reserve(len(memory)), one_stream)
        kept = self._take(matrix.bytes)
        if not squeezed:
            kept[:] = memory
        return PackedPart(form, kept, matrix.squeeze_tables())

    def _fill(self, matrix: Any, part: Part) -> None:
        first_row = 0
        for rows in part.rows:
            if isinstance(rows, Floats):
                dtype = self._kernels.Dtype[rows.dtype]
                matrix.fill(self._pool, first_row, rows.data, dtype, rows.importance, rows.peaks)
            elif isinstance(rows, Levels):
                matrix.fill_levels(self._pool, first_row, *rows)
            first_row += rows.rows

    def _pack_trellis(self, shape: MatrixShape, form: PartForm, rows: Trellis) -> PackedPart:
        skipped = rows.first % RUN
        first_stored_row = rows.first - skipped
        output_scales = rows.output_scales[first_stored_row : rows.first + rows.rows]
        rotation = Rotation(rows.input_scales.tobytes(), output_scales.tobytes(), skipped)
        form = form._replace(rotation=rotation)
        matrix = self._describe(shape, form)
        memory = self._take(matrix.bytes)
        matrix.place(memory)
        matrix.fill_trellis(self._pool, rows.data, first_stored_row // BLOCK_SIDE)
        return PackedPart(form, memory)

    def _stage(self, size: int, zeroed: bool) -> NDArray[np.uint8]:
        """Returns temporary memory. Reusing it avoids page faults, and it may still be cached."""
        if size > STAGING_BYTES:
            return zero_pages(size, huge=True)
        if not len(self._staging):
            self._staging = zero_pages(STAGING_BYTES, huge=True)
        if zeroed:
            self._staging[:size] = 0
        return self._staging[:size]

    def _reserve(self, size: int) -> NDArray[np.uint8]:
        """Returns the arena's next bytes without taking them.

        Matrices share arenas, so that none wastes the rest of a huge page.
        """
        if size > len(self._arena):
            self._arena = self._new_arena(max(size, ARENA_BYTES))
            self._committed = 0
        return self._arena[:size]

    def _new_arena(self, size: int) -> NDArray[np.uint8]:
        return zero_pages(size, huge=True)

    def _commit_ahead(self) -> None:
        """Makes the threads fault in the next few huge pages in parallel.

        Otherwise a small matrix, such as an expert's, would leave them all waiting for one page's
        fault. At most 1/64 of the packed bytes is wasted.
        """
        ahead = self._arena[self._committed :][: min(self.arena_bytes // 64, MAX_PREFAULT_BYTES)]
        if pages := len(ahead) // HUGE_PAGE:
            floats = ahead[: pages * HUGE_PAGE].view(np.float32).reshape(pages, -1)
            self._kernels.clear(floats[:, :8192]).run(self._pool)  # as wide as a thread's task
            self._committed += pages * HUGE_PAGE

    def _take(self, size: int) -> NDArray[np.uint8]:
        """Returns the arena's next bytes, and marks them as used."""
        memory = self._reserve(size)
        self.arena_bytes += size
        self._arena = self._arena[padded(size, 64) :]
        self._committed = max(0, self._committed - padded(size, 64))
        return memory
