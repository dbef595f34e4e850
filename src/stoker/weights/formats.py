"""Describes how each format stores one weight: the tensors to expect, and how to read its rows.

A weight is [rows, inputs], with one row for each output. A quantised weight is stored as levels,
which are small integers or FP8 values, and a word is an int32 that holds several levels.
"""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from stoker.contract.errors import StartupError
from stoker.contract.settings import Dtype
from stoker.ops.layouts import BLOCK_SIDE, RUN, SPAN, Codebook, Kind, Layout, padded
from stoker.ops.rows import Floats, Levels, Rows, Trellis, decode
from stoker.weights.checkpoint import FLOAT_TYPES, ITEM_BYTES, StoredTensor
from stoker.weights.kv_blocks import find_shared_blocks
from stoker.weights.schemes import Scheme

MAPPED_BYTES = 32 << 20  # This much of a plain tensor is in the process's memory at a time.
UNPACKED_LEVELS = 1 << 21  # Levels that cross bytes are unpacked so many at a time.
WORD_BITS = 32

Stored = dict[str, StoredTensor]  # a checkpoint's tensors, by name
Order = NDArray[np.int32] | None  # the input behind each stored column; None if they are in order


class Expected(NamedTuple):
    """The shape that a tensor must have, and the types that it may have."""

    shape: tuple[int, ...]
    dtypes: Collection[str] = tuple(FLOAT_TYPES)

    def matches(self, tensor: StoredTensor | None) -> bool:
        return tensor is not None and tensor.shape == self.shape and tensor.dtype in self.dtypes


class StoredWeight(ABC):
    """One weight in one format. Constructing it looks only at headers, and checks nothing."""

    expected: dict[str, Expected]
    layout: Layout | None = None  # It is None for floats, which take whatever layout is asked for.
    square_block: int = 0  # In stacked FP8 experts, squares of this side may share a scale.
    ignored: tuple[str, ...] = ()  # These tensors may stand beside it, and change nothing.
    ignored_if_zero: tuple[str, ...] = ()  # So may these, as long as they hold only zeros.

    def resolve_layout(self) -> tuple[Layout | None, Order]:
        """Reads the small tensors, and returns the final layout and the order of the inputs."""
        return self.layout, None

    @abstractmethod
    def read(self, first: int, count: int) -> Iterator[Rows]:
        """Yields `count` rows from row `first` on, in one or more runs."""

    def read_spaced(self, first: int, count: int, step: int) -> Iterator[Rows]:
        """Yields `count` rows that are `step` apart. A format that stores them so is quicker."""
        for row in range(first, first + count * step, step):
            yield from self.read(row, 1)


def float_runs(weight: StoredWeight, runs: Iterator[Rows]) -> Iterator[Floats]:
    """Yields runs of this weight's rows as floats, which decodes them if they are quantised."""
    layout, order = weight.resolve_layout()
    if not layout:
        return cast(Iterator[Floats], runs)
    decoded = (np.ascontiguousarray(decode(run, layout, order)) for run in runs)
    return (Floats(values.view(np.uint8), "float32") for values in decoded)


class Plain(StoredWeight):
    """A weight that is one tensor of floats."""

    def __init__(self, stored: Stored, name: str, shape: tuple[int, ...], inputs: int) -> None:
        self.expected = {name: Expected(shape)}
        self._stored = stored
        self._name = name
        self._inputs = inputs

    def read(self, first: int, count: int) -> Iterator[Floats]:
        tensor = self._stored[self._name]
        row_bytes = self._inputs * ITEM_BYTES[tensor.dtype]
        rows_per_run = padded(max(1, MAPPED_BYTES // row_bytes))
        for row in range(0, count, rows_per_run):
            data = tensor.rows(first + row, min(rows_per_run, count - row), row_bytes)
            yield Floats(data, FLOAT_TYPES[tensor.dtype])


class Quantised(StoredWeight):
    """A weight that is several tensors, each of which is named by the module and a suffix."""

    layout: Layout

    def __init__(self, stored: Stored, module: str, rows: int, inputs: int, scheme: Scheme) -> None:
        self.expected = {}
        self._stored = stored
        self._module = module
        self._rows = rows
        self._inputs = inputs
        self._scheme = scheme
        self._declare()

    @property
    def square_fp8_block(self) -> int:
        """The side of the square blocks that share a scale, or 0 for any other scheme."""
        scheme = self._scheme
        return scheme.group if scheme.format == "float8" and scheme.group == scheme.row_block else 0

    @abstractmethod
    def _declare(self) -> None:
        """Sets `expected` and `layout`."""

    def _find(self, suffix: str) -> StoredTensor | None:
        return self._stored.get(f"{self._module}.{suffix}")

    def _expect(self, suffix: str, shape: tuple[int, ...], *dtypes: str) -> None:
        """Without `dtypes`, the tensor may have any type of float."""
        self.expected[f"{self._module}.{suffix}"] = Expected(shape, dtypes or tuple(FLOAT_TYPES))

    def _array(self, suffix: str) -> NDArray[Any]:
        return self._stored[f"{self._module}.{suffix}"].array()

    def _mapped(self, suffix: str, first: int = 0, count: int | None = None) -> NDArray[np.uint8]:
        """Maps entries of the tensor's first dimension, by default all, as [count, bytes]."""
        tensor = self._stored[f"{self._module}.{suffix}"]
        return tensor.rows(first, count or tensor.shape[0], tensor.size // tensor.shape[0])


class Scaled(Quantised):
    """Each group of a row's inputs has a scale, and perhaps a zero point."""

    _group_index_suffix: str  # of the tensor that gives each input's group

    @abstractmethod
    def _zero_points(self) -> NDArray[np.uint8] | None:
        """Returns [rows, groups] as unsigned levels, or None if the format has none."""

    def resolve_layout(self) -> tuple[Layout, Order]:
        # A symmetric checkpoint may store zero points too, which are then all the middle level.
        zero_points = self._zero_points()
        middle_level = 1 << (self.layout.bits - 1)
        is_asymmetric = zero_points is not None and bool((zero_points != middle_level).any())
        return self.layout._replace(zeros=is_asymmetric), self._order()

    def _declare_layout(self, kind: Kind, bits: int, scales_suffix: str, *, zeros: bool) -> None:
        group = self._scheme.group
        if not 0 < group < self._inputs:  # One group covers the whole row.
            group = padded(self._inputs, SPAN)
        scales = self._find(scales_suffix)
        scale_dtype: Dtype = FLOAT_TYPES.get(scales.dtype, "float32") if scales else "float32"
        self.layout = Layout(kind, bits, group, scale_dtype, zeros)
        self._num_groups = _divide_up(self._inputs, group)
        if self._scheme.reordered or self._find(self._group_index_suffix):
            self._expect(self._group_index_suffix, (self._inputs,), "I32", "I64")

    def _order(self) -> Order:
        """Sorts the inputs by group, so that kernels need only gather each row of activations."""
        if not self._find(self._group_index_suffix):
            return None
        groups = self._array(self._group_index_suffix)
        sorted_groups = np.arange(self._inputs) // self.layout.group
        is_unassigned = (groups == -1).all()
        if is_unassigned or (groups == sorted_groups).all():
            return None
        order = np.argsort(groups, kind="stable").astype(np.int32)
        if (groups[order] != sorted_groups).any():
            name = f"{self._module}.{self._group_index_suffix}"
            raise StartupError(f"{name} does not make groups of {self.layout.group} inputs")
        return order

    def _ordered_inputs(self) -> NDArray[np.int64]:
        order = self._order()
        return np.arange(self._inputs) if order is None else order.astype(np.int64)


class RowMajor(Scaled):
    """FP8 and compressed-tensors' integers lie row by row. The integers may be packed in words."""

    _group_index_suffix = "weight_g_idx"

    def _declare(self) -> None:
        scheme = self._scheme
        is_int = scheme.format == "int"
        self._is_packed = is_int and self._find("weight_packed") is not None
        kind: Kind
        if self._is_packed:
            kind = "int4" if scheme.bits == 4 else "int8"
            words_per_row = _divide_up(self._inputs * scheme.bits, WORD_BITS)
            self._expect("weight_packed", (self._rows, words_per_row), "I32")
        else:
            kind = "int8" if is_int else "float8"
            self._expect("weight", (self._rows, self._inputs), "I8" if is_int else "F8_E4M3")

        # In spite of its name, `weight_scale_inv` multiplies the levels as `weight_scale` does.
        says_inverse = (scheme.method == "fp8" and scheme.group) or self._find("weight_scale_inv")
        self._scales_suffix = "weight_scale_inv" if says_inverse else "weight_scale"
        zero_points = self._find("weight_zero_point")
        has_zero_points = is_int and (scheme.zeros or zero_points is not None)
        bits = 4 if kind == "int4" else 8
        self._declare_layout(kind, bits, self._scales_suffix, zeros=has_zero_points)

        num_blocks = _divide_up(self._rows, scheme.row_block or self._rows)
        self._shared_blocks = None
        if says_inverse and scheme.row_block > 1:
            self._shared_blocks = find_shared_blocks(self._stored, self._module, scheme.row_block)
        if self._shared_blocks:
            num_blocks = self._shared_blocks.num_own_blocks
        self._expect_per_block(self._scales_suffix, num_blocks)

        self._are_zero_points_packed = self._is_packed and (
            zero_points is None or zero_points.dtype == "I32"
        )
        if has_zero_points and self._are_zero_points_packed:
            words_per_group = _divide_up(num_blocks * scheme.bits, WORD_BITS)
            self._expect("weight_zero_point", (words_per_group, self._num_groups), "I32")
        elif has_zero_points:
            self._expect_per_block("weight_zero_point", num_blocks, "I8")

        # Activations get scales of their own as they arrive.
        unused = ("weight_shape", "input_scale", "input_zero_point", "activation_scale")
        self.ignored = tuple(f"{self._module}.{suffix}" for suffix in unused)

    def _expect_per_block(self, suffix: str, num_blocks: int, *dtypes: str) -> None:
        """Expects [blocks, groups], but dimensions of one may be left out or added."""
        shape: tuple[int, ...] = (num_blocks, self._num_groups)
        if tensor := self._find(suffix):
            with_two_dimensions = tensor.shape + (1,) * max(0, 2 - len(tensor.shape))
            if with_two_dimensions in (shape, (*shape, 1), (num_blocks, 1, shape[1], 1)):
                shape = tensor.shape
        self._expect(suffix, shape, *dtypes)

    def _per_row(self, per_block: NDArray[Any], first: int, count: int) -> NDArray[Any]:
        """Returns [count, groups], in which each row has the values of its block."""
        blocks = np.arange(first, first + count) // (self._scheme.row_block or self._rows)
        return per_block.reshape(-1, self._num_groups)[blocks]

    def _row_scales(self, first: int, count: int) -> NDArray[Any]:
        shared = self._shared_blocks
        if not shared:
            return self._per_row(self._array(self._scales_suffix), first, count)
        scales = np.concatenate([self._stored[name].array() for name in shared.scale_names])
        return scales[shared.blocks[first : first + count]]

    def _zero_points(self) -> NDArray[np.uint8] | None:
        if not self.layout.zeros:
            return None
        stored = self._array("weight_zero_point")
        if self._are_zero_points_packed:  # A word holds those of several outputs.
            per_block = _unpack(stored.T, self.layout.bits).T
        else:
            middle_level = 1 << (self.layout.bits - 1)
            per_block = (stored.astype(np.int32) + middle_level).astype(np.uint8)
        return self._per_row(per_block, 0, self._rows)

    def read(self, first: int, count: int) -> Iterator[Levels]:
        data = self._mapped("weight_packed" if self._is_packed else "weight", first, count)
        zero_points = self._zero_points()
        yield Levels(
            data.reshape(-1),
            row_bits=np.arange(count) * 8 * data.shape[1],
            input_bits=self._ordered_inputs() * self.layout.bits,
            signed=self.layout.kind == "int8" and not self._is_packed,
            scales=self._row_scales(first, count),
            zeros=None if zero_points is None else zero_points[first : first + count],
        )


class Transposed(Scaled):
    """GPTQ and AWQ store the transpose of the weight.

    A word of GPTQ holds consecutive inputs. A word of AWQ holds eight outputs, the even ones first.
    Levels of 3, 5, 6 and 7 bits run on from one word into the next. Those of 7 are held in 8.
    """

    _group_index_suffix = "g_idx"

    def _declare(self) -> None:
        scheme = self._scheme
        self._is_awq = scheme.format == "awq"
        held_bits = 8 if scheme.bits == 7 else scheme.bits
        # This is added to levels and zero points alike, and keeps the middle level in the middle.
        self._lift = (1 << (held_bits - 1)) - (1 << (scheme.bits - 1))
        self._declare_layout(cast(Kind, f"int{held_bits}"), held_bits, "scales", zeros=scheme.zeros)
        output_words = _divide_up(self._rows * scheme.bits, WORD_BITS)
        if self._is_awq:
            self._expect("qweight", (self._inputs, output_words), "I32")
        else:
            input_words = _divide_up(self._inputs * scheme.bits, WORD_BITS)
            self._expect("qweight", (input_words, self._rows), "I32")
            # AutoGPTQ stores a bias of zeros where the model has none.
            self.ignored_if_zero = (f"{self._module}.bias",)
        if scheme.zeros:
            self._expect("qzeros", (self._num_groups, output_words), "I32")
        else:  # The zero point is the middle level, which some quantisers store as 7 and some as 8.
            self.ignored = (f"{self._module}.qzeros",)
        self._expect("scales", (self._num_groups, self._rows))

    def _packed_places(self, outputs: NDArray[np.int64]) -> NDArray[np.int64]:
        """Returns where these outputs stand, in levels, among words that hold several outputs."""
        if not self._is_awq:
            return outputs
        word, within_word = np.divmod(outputs, 8)
        places: NDArray[np.int64] = word * 8 + within_word % 2 * 4 + within_word // 2
        return places

    def _zero_points(self) -> NDArray[np.uint8] | None:
        if not self._scheme.zeros:
            return None
        bits = self._scheme.bits
        places = self._packed_places(np.arange(self._rows))
        stored = _unpack(self._array("qzeros"), bits)[:, places]
        level_mask = (1 << bits) - 1
        zero_points = (stored.T + self._scheme.zero_offset) & level_mask
        return np.ascontiguousarray(zero_points + self._lift)

    def read(self, first: int, count: int) -> Iterator[Levels]:
        if WORD_BITS % self._scheme.bits:
            yield from self._read_unpacked(first, count)
            return
        data = self._mapped("qweight")
        stored_row_bits = 8 * data.shape[1]
        outputs = np.arange(first, first + count)
        inputs = self._ordered_inputs()
        if self._is_awq:
            row_bits = self._packed_places(outputs) * self.layout.bits
            input_bits = inputs * stored_row_bits
        else:
            word, within_word = np.divmod(inputs, WORD_BITS // self.layout.bits)
            row_bits = outputs * WORD_BITS
            input_bits = word * stored_row_bits + within_word * self.layout.bits
        zero_points = self._zero_points()
        yield Levels(
            data.reshape(-1),
            row_bits=row_bits,
            input_bits=input_bits,
            signed=False,
            scales=self._array("scales").T[outputs],
            zeros=None if zero_points is None else zero_points[outputs],
        )

    def _read_unpacked(self, first: int, count: int) -> Iterator[Levels]:
        """Gives each level a byte, since a backend reads no level that crosses one."""
        words = self._mapped("qweight").view(np.int32)
        scales = self._array("scales").T
        zero_points = self._zero_points()
        input_bits = 8 * self._ordered_inputs()
        low_bits = self.layout.low_bits
        rows_per_run = padded(max(1, UNPACKED_LEVELS // self._inputs))
        for row in range(first, first + count, rows_per_run):
            outputs = slice(row, min(row + rows_per_run, first + count))
            levels = _unpack(words[:, outputs].T, self._scheme.bits) + np.uint8(self._lift)
            yield Levels(
                levels.reshape(-1),
                row_bits=np.arange(len(levels)) * 8 * levels.shape[1],
                input_bits=input_bits,
                signed=False,
                scales=np.ascontiguousarray(scales[outputs]),
                zeros=None if zero_points is None else zero_points[outputs],
                high_bits=input_bits + low_bits if low_bits < self.layout.bits else None,
            )


class Exl3(Quantised):
    """EXL3 stores a trellis for each block of 16 by 16 weights, and scales for both sides.

    The inputs' scales are `suh` and the outputs' are `svh`. Older files keep only their signs, as
    the bits of `su` and `sv`.
    """

    def _declare(self) -> None:
        rows = padded(self._rows, RUN)
        inputs = padded(self._inputs, RUN)
        # A block takes 16 values of int16 for each bit per weight.
        trellis = self._find("trellis")
        bits = min(8, max(1, trellis.shape[-1] // 16)) if trellis and trellis.shape else 4
        self._expect("trellis", (inputs // BLOCK_SIDE, rows // BLOCK_SIDE, 16 * bits), "I16")
        for side, size in (("su", inputs), ("sv", rows)):
            if self._find(side):
                self._expect(side, (size // 16,), "I16")
            else:
                self._expect(f"{side}h", (size,))
        # A tensor with a codebook's name selects that codebook, whatever the tensor holds.
        codebook: Codebook = "3inst"
        if self._find("mcg"):
            codebook = "mcg"
        elif self._find("mul1"):
            codebook = "mul1"
        self.ignored = (f"{self._module}.{codebook}",)
        self.layout = Layout("trellis", bits, codebook=codebook)

    def _scales(self, side: str) -> NDArray[np.float32]:
        if not self._find(side):
            return self._array(f"{side}h")
        signs = np.unpackbits(self._array(side).view(np.uint8), bitorder="little")
        return 1 - 2 * signs.astype(np.float32)

    def read(self, first: int, count: int) -> Iterator[Trellis]:
        yield Trellis(
            self._mapped("trellis"),
            input_scales=self._scales("su"),
            output_scales=self._scales("sv"),
            first=first,
            rows=count,
        )


class Stacked(StoredWeight):
    """Quantised experts may share their tensors, which then have a first dimension for the expert.

    Each expert is read as a module of its own, whose tensors are slices of the shared ones.
    """

    EXPERT_MODULE = "expert"  # the name of that module
    _EXPERT_WEIGHT = f"{EXPERT_MODULE}.weight"

    def __init__(self, name: str, experts: Sequence[StoredWeight], rows_per_expert: int) -> None:
        self._experts = experts
        self._rows_per_expert = rows_per_expert
        self.layout = experts[0].layout
        if isinstance(experts[0], Quantised):
            self.square_block = experts[0].square_fp8_block
        self.expected = {}
        for own_name, (shape, dtypes) in experts[0].expected.items():
            if not own_name.endswith("g_idx"):
                shared_name = own_name.replace(self._EXPERT_WEIGHT, name, 1)
                self.expected[shared_name] = Expected((len(experts), *shape), dtypes)
        module = name.removesuffix(".weight")
        self.ignored = f"{name}_shape", f"{module}.input_scale", f"{name}_activation_scale"

    @classmethod
    def split(cls, stored: Stored, name: str, num_experts: int) -> list[Stored]:
        """Returns each expert's slices of `name` and of tensors such as `{name}_scale`."""
        shared = {
            shared_name.replace(name, cls._EXPERT_WEIGHT, 1): tensor
            for shared_name, tensor in stored.items()
            if name in shared_name
        }
        return [
            {own_name: tensor.slice(expert) for own_name, tensor in shared.items()}
            for expert in range(num_experts)
        ]

    def read(self, first: int, count: int) -> Iterator[Rows]:
        expert, row = divmod(first, self._rows_per_expert)
        return self._experts[expert].read(row, count)


def _divide_up(size: int, divisor: int) -> int:
    return -(-size // divisor)


def _unpack(words: NDArray[np.int32], bits: int) -> NDArray[np.uint8]:
    """Returns the levels in each row of words. A word's first level is in its lowest bits."""
    data = np.ascontiguousarray(words).view(np.uint8)
    places = np.arange(8 * data.shape[1] // bits) * bits
    pairs = data.astype(np.uint16)  # Each is a byte with the next one, into which a level may run.
    pairs[:, :-1] |= pairs[:, 1:] << 8
    shifted = pairs.take(places >> 3, axis=1) >> (places & 7).astype(np.uint16)
    return np.asarray(shifted & ((1 << bits) - 1), np.uint8)
