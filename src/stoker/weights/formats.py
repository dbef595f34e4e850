"""How each checkpoint format stores one weight: the tensors to expect, and how to read its rows."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stoker.contract.errors import StartupError
from stoker.contract.settings import Dtype
from stoker.ops.layouts import RUN, SPAN, Codebook, Kind, Layout, padded
from stoker.ops.rows import Floats, Levels, Rows, Trellis, read_levels
from stoker.weights.checkpoint import FLOAT_TYPES, ITEM_BYTES, StoredTensor
from stoker.weights.kv_blocks import find_shared_blocks
from stoker.weights.schemes import Scheme, candidates, is_mixed, target_rank

MAPPED_BYTES = 32 << 20  # a plain tensor is in this process's memory this much at a time

Stored = dict[str, StoredTensor]
Order = NDArray[np.int32] | None


class Expected(NamedTuple):
    shape: tuple[int, ...]
    dtypes: Collection[str] = tuple(FLOAT_TYPES)

    def matches(self, tensor: StoredTensor | None) -> bool:
        return tensor is not None and tensor.shape == self.shape and tensor.dtype in self.dtypes


class StoredWeight(ABC):
    """Making one reads only headers."""

    expected: dict[str, Expected]
    layout: Layout | None = None  # None: floats, which take whatever layout is asked for
    ignored: tuple[str, ...] = ()  # tensors that may stand beside it and change nothing
    ignored_if_zero: tuple[
        str, ...
    ] = ()  # and those that change nothing as long as they are all zeros

    def resolve_layout(self) -> tuple[Layout | None, Order]:
        """The layout once the small tensors are read, and the input behind each stored column."""
        return self.layout, None

    @abstractmethod
    def read(self, first: int, count: int) -> Iterator[Rows]: ...


class Plain(StoredWeight):
    def __init__(self, stored: Stored, name: str, shape: tuple[int, ...], inputs: int) -> None:
        self.expected = {name: Expected(shape)}
        self._stored, self._name, self._inputs = stored, name, inputs

    def read(self, first: int, count: int) -> Iterator[Floats]:
        tensor = self._stored[self._name]
        row_bytes = self._inputs * ITEM_BYTES[tensor.dtype]
        most = padded(max(1, MAPPED_BYTES // row_bytes))
        for row in range(0, count, most):
            data = tensor.rows(first + row, min(most, count - row), row_bytes)
            yield Floats(data, FLOAT_TYPES[tensor.dtype])


class Quantised(StoredWeight):
    layout: Layout

    def __init__(self, stored: Stored, module: str, rows: int, inputs: int, scheme: Scheme) -> None:
        self.expected = {}
        self._stored, self._module, self._scheme = stored, module, scheme
        self._rows, self._inputs = rows, inputs
        self._declare()

    @abstractmethod
    def _declare(self) -> None:
        """Sets `expected` and `layout`."""

    def _find(self, suffix: str) -> StoredTensor | None:
        return self._stored.get(f"{self._module}.{suffix}")

    def _expect(self, suffix: str, shape: tuple[int, ...], *dtypes: str) -> None:
        self.expected[f"{self._module}.{suffix}"] = Expected(shape, dtypes or tuple(FLOAT_TYPES))

    def _array(self, suffix: str) -> NDArray[Any]:
        return self._stored[f"{self._module}.{suffix}"].array()

    def _mapped(self, suffix: str, first: int = 0, count: int | None = None) -> NDArray[np.uint8]:
        """[count, bytes] along the tensor's first dimension."""
        tensor = self._stored[f"{self._module}.{suffix}"]
        return tensor.rows(first, count or tensor.shape[0], tensor.size // tensor.shape[0])


class Scaled(Quantised):
    """Levels with a scale, and perhaps a zero, for each group of inputs."""

    _group_index: str  # the tensor that names each input's group

    @abstractmethod
    def _zeros(self) -> NDArray[np.uint8] | None:
        """[rows, groups], as unsigned levels."""

    def resolve_layout(self) -> tuple[Layout, Order]:
        zeros = self._zeros()  # a symmetric checkpoint may store them all the same
        needed = zeros is not None and bool((zeros != 1 << self.layout.bits - 1).any())
        return self.layout._replace(zeros=needed), self._order()

    def _declare_layout(self, kind: Kind, scales: str, *, zeros: bool) -> None:
        group, scale = self._scheme.group, self._find(scales)
        group = group if 0 < group < self._inputs else padded(self._inputs, SPAN)
        dtype: Dtype = FLOAT_TYPES.get(scale.dtype, "float32") if scale else "float32"
        self.layout = Layout(kind, 4 if kind == "int4" else 8, group, dtype, zeros)
        self._groups = -(-self._inputs // group)
        if self._scheme.reordered or self._find(self._group_index):
            self._expect(self._group_index, (self._inputs,), "I32", "I64")

    def _order(self) -> Order:
        """Sorts the inputs by group, so that kernels need only gather each row of activations."""
        if not self._find(self._group_index):
            return None
        groups = self._array(self._group_index)
        in_order = np.arange(self._inputs) // self.layout.group
        if (groups == -1).all() or (groups == in_order).all():  # -1: never assigned
            return None
        order = np.argsort(groups, kind="stable").astype(np.int32)
        if (groups[order] != in_order).any():
            name = f"{self._module}.{self._group_index}"
            raise StartupError(f"{name} does not make groups of {self.layout.group} inputs")
        return order

    def _columns(self) -> NDArray[np.int64]:
        order = self._order()
        return np.arange(self._inputs) if order is None else order.astype(np.int64)


class RowMajor(Scaled):
    """compressed-tensors' integers, packed or not, and FP8."""

    _group_index = "weight_g_idx"

    def _declare(self) -> None:
        scheme, rows, inputs = self._scheme, self._rows, self._inputs
        is_int = scheme.format == "int"
        self._packed = is_int and self._find("weight_packed") is not None
        if self._packed:
            self._expect("weight_packed", (rows, -(-inputs * scheme.bits // 32)), "I32")
        else:
            self._expect("weight", (rows, inputs), "I8" if is_int else "F8_E4M3")
        inverse = scheme.method == "fp8" and (scheme.group or self._find("weight_scale_inv"))
        self._scales = "weight_scale_inv" if inverse else "weight_scale"  # both multiply
        zero_point = self._find("weight_zero_point")
        zeros = is_int and (scheme.zeros or zero_point is not None)
        narrow = self._packed and scheme.bits == 4
        kind: Kind = "int4" if narrow else "int8" if is_int else "float8"
        self._declare_layout(kind, self._scales, zeros=zeros)

        shape = -(-rows // (scheme.row_block or rows)), self._groups
        self._shared_blocks = None
        if inverse and scheme.row_block > 1:
            self._shared_blocks = find_shared_blocks(self._stored, self._module, scheme.row_block)
        if self._shared_blocks:
            shape = self._shared_blocks.num_own_blocks, self._groups
        self._expect(self._scales, self._spelling(self._scales, shape))
        self._zeros_packed = self._packed and (zero_point is None or zero_point.dtype == "I32")
        if zeros and self._zeros_packed:
            self._expect("weight_zero_point", (-(-shape[0] * scheme.bits // 32), shape[1]), "I32")
        elif zeros:
            self._expect("weight_zero_point", self._spelling("weight_zero_point", shape), "I8")
        # Activations get scales of their own as they arrive.
        extras = ("weight_shape", "input_scale", "input_zero_point", "activation_scale")
        self.ignored = tuple(f"{self._module}.{suffix}" for suffix in extras)

    def _spelling(self, suffix: str, shape: tuple[int, ...]) -> tuple[int, ...]:
        """Trailing dimensions of 1 may be left out."""
        tensor = self._find(suffix)
        fits = tensor and (*tensor.shape, 1, 1, 1)[: max(2, len(tensor.shape))] in (
            shape,
            (*shape, 1),
        )
        return tensor.shape if tensor and fits else shape

    def _per_row(self, values: NDArray[Any], first: int, count: int) -> NDArray[Any]:
        blocks = np.arange(first, first + count) // (self._scheme.row_block or self._rows)
        return values.reshape(-1, self._groups)[blocks]

    def _row_scales(self, first: int, count: int) -> NDArray[Any]:
        if not (shared := self._shared_blocks):
            return self._per_row(self._array(self._scales), first, count)
        scales = np.concatenate([self._stored[name].array() for name in shared.scale_names])
        return scales[shared.blocks[first : first + count]]

    def _zeros(self) -> NDArray[np.uint8] | None:
        if not self.layout.zeros:
            return None
        stored, bits = self._array("weight_zero_point"), self.layout.bits
        if self._zeros_packed:  # along the outputs
            zeros = _unpack(stored.T, bits).T
        else:
            zeros = (stored.astype(np.int32) + (1 << bits - 1)).astype(np.uint8)
        return self._per_row(zeros, 0, self._rows)

    def read(self, first: int, count: int) -> Iterator[Levels]:
        data = self._mapped("weight_packed" if self._packed else "weight", first, count)
        zeros = self._zeros()
        yield Levels(
            data.reshape(-1),
            row_bits=np.arange(count) * 8 * data.shape[1],
            input_bits=self._columns() * self.layout.bits,
            signed=self.layout.kind == "int8" and not self._packed,
            scales=self._row_scales(first, count),
            zeros=None if zeros is None else zeros[first : first + count],
        )


class Transposed(Scaled):
    """GPTQ packs a word along the inputs, and AWQ along the outputs, the even ones first."""

    _group_index = "g_idx"

    def _declare(self) -> None:
        bits, rows, inputs = self._scheme.bits, self._rows, self._inputs
        self._awq, self._per_word = self._scheme.format == "awq", 32 // bits
        self._declare_layout("int4" if bits == 4 else "int8", "scales", zeros=self._scheme.zeros)
        words = -(-rows // self._per_word)
        shape = (inputs, words) if self._awq else (-(-inputs // self._per_word), rows)
        self._expect("qweight", shape, "I32")
        if self._scheme.zeros:
            self._expect("qzeros", (self._groups, words), "I32")
        else:  # the zero is the middle level, which some quantisers store as 7 and others as 8
            self.ignored = (f"{self._module}.qzeros",)
        self._expect("scales", (self._groups, rows))
        if not self._awq:  # AutoGPTQ stores a bias of zeros where the model has none
            self.ignored_if_zero = (f"{self._module}.bias",)

    def _fields(self, rows: NDArray[np.int64]) -> NDArray[np.int64]:
        """Where these outputs are in a row of words that is packed along the outputs."""
        return rows // 8 * 8 + rows % 2 * 4 + rows % 8 // 2 if self._awq else rows

    def _zeros(self) -> NDArray[np.uint8] | None:
        if not self._scheme.zeros:
            return None
        bits = self.layout.bits
        zeros = _unpack(self._array("qzeros"), bits)[:, self._fields(np.arange(self._rows))]
        return np.ascontiguousarray((zeros.T + self._scheme.zero_offset) & (1 << bits) - 1)

    def read(self, first: int, count: int) -> Iterator[Levels]:
        data, rows, inputs = (
            self._mapped("qweight"),
            np.arange(first, first + count),
            self._columns(),
        )
        bits, line = self.layout.bits, 8 * data.shape[1]
        if self._awq:
            places = self._fields(rows) * bits, inputs * line
        else:
            places = rows * 32, inputs // self._per_word * line + inputs % self._per_word * bits
        scales, zeros = self._array("scales").T[rows], self._zeros()
        own_zeros = None if zeros is None else zeros[rows]
        yield Levels(data.reshape(-1), *places, False, scales, own_zeros)


class Exl3(Quantised):
    def _declare(self) -> None:
        rows, inputs = padded(self._rows, RUN), padded(self._inputs, RUN)
        trellis = self._find("trellis")
        bits = min(8, max(1, trellis.shape[-1] // 16)) if trellis and trellis.shape else 4
        self._expect("trellis", (inputs // 16, rows // 16, 16 * bits), "I16")
        for side, size in (("su", inputs), ("sv", rows)):
            if self._find(side):  # older files keep only signs
                self._expect(side, (size // 16,), "I16")
            else:
                self._expect(f"{side}h", (size,))
        codebook: Codebook = (
            "mcg" if self._find("mcg") else "mul1" if self._find("mul1") else "3inst"
        )
        self.ignored = (f"{self._module}.{codebook}",)  # only its presence counts
        self.layout = Layout("trellis", bits, codebook=codebook)

    def _scales(self, side: str) -> NDArray[np.float32]:
        if not self._find(side):
            return self._array(f"{side}h")
        signs = np.unpackbits(self._array(side).view(np.uint8), bitorder="little")
        return 1 - 2 * signs.astype(np.float32)

    def read(self, first: int, count: int) -> Iterator[Trellis]:
        yield Trellis(self._mapped("trellis"), self._scales("su"), self._scales("sv"), first, count)


class Stacked(StoredWeight):
    """Quantised experts whose every tensor has a first dimension for the expert."""

    def __init__(
        self, stored: Stored, schemes: Collection[Scheme], name: str, shape: tuple[int, ...]
    ) -> None:
        # `name` and those that extend it, such as name_scale, become one module's `weight...`.
        experts, self._rows, inputs = shape
        family = {n.replace(name, "one.weight", 1): t for n, t in stored.items() if name in n}
        module = name.removesuffix(".weight")
        self._experts = [
            _best_fit(
                {n: tensor.slice(expert) for n, tensor in family.items()},
                schemes,
                "one",
                (self._rows, inputs),
                targeted_as=module,
            )
            for expert in range(experts)
        ]
        first = self._experts[0]
        self.layout = first.layout
        self.expected = {
            n.replace("one.weight", name, 1): each._replace(shape=(experts, *each.shape))
            for n, each in first.expected.items()
            if not n.endswith("g_idx")
        }
        self.ignored = f"{name}_shape", f"{module}.input_scale", f"{name}_activation_scale"

    def read(self, first: int, count: int) -> Iterator[Rows]:
        return self._experts[first // self._rows].read(first % self._rows, count)


FORMATS: dict[str, type[Quantised]] = {
    "int": RowMajor,
    "float8": RowMajor,
    "awq": Transposed,
    "gptq": Transposed,
    "exl3": Exl3,
}


def is_quantised(stored: Stored, module: str) -> bool:
    if weight := stored.get(f"{module}.weight"):
        return weight.dtype not in FLOAT_TYPES
    return any(f"{module}.{suffix}" in stored for suffix in ("trellis", "weight_packed", "qweight"))


def bias_size(stored: Stored, module: str, rows: int) -> int:
    """EXL3 may pad a bias, as it pads the outputs."""
    bias, size = stored.get(f"{module}.bias"), padded(rows, RUN)
    return size if bias and bias.shape == (size,) and f"{module}.trellis" in stored else rows


def find_weight(
    stored: Stored, schemes: Collection[Scheme], name: str, shape: tuple[int, ...], inputs: int
) -> StoredWeight:
    """The weight `name` in the format that its tensors fit best."""
    module = name.removesuffix(".weight")
    schemes = candidates(schemes, module)
    if schemes and len(shape) == 3 and name in stored and stored[name].dtype not in FLOAT_TYPES:
        return Stacked(stored, schemes, name, shape)
    if not schemes or len(shape) != 2 or not is_quantised(stored, module):
        return Plain(stored, name, shape, inputs)
    return _best_fit(stored, schemes, module, (shape[0], inputs), targeted_as=module)


def _best_fit(
    stored: Stored,
    schemes: Collection[Scheme],
    module: str,
    shape: tuple[int, int],
    *,
    targeted_as: str,
) -> StoredWeight:
    """The module in the scheme that leaves the fewest tensors missing or misshapen.

    A module that has lost its zero point looks symmetric. So where schemes fit alike but for that
    tensor, a symmetric one wins only if its targets name the module better.
    """
    sources = {each: FORMATS[each.format](stored, module, *shape, each) for each in schemes}
    zero_point = f"{module}.weight_zero_point"
    in_doubt = is_mixed(schemes) and zero_point not in stored

    def misfit(scheme: Scheme) -> tuple[int, ...]:
        expected = sources[scheme].expected
        wrong = {name for name, each in expected.items() if not each.matches(stored.get(name))}
        if not in_doubt:
            return (len(wrong),)
        return len(wrong - {zero_point}), -target_rank(scheme, targeted_as), not scheme.zeros

    best = min(schemes, key=misfit) if len(sources) > 1 else next(iter(schemes))
    return sources[best]


def _unpack(words: NDArray[np.int32], bits: int) -> NDArray[np.uint8]:
    """The fields of each row of words, low bits first."""
    data = np.ascontiguousarray(words).view(np.uint8)
    places = np.arange(8 * data.size, step=bits).reshape(len(data), -1)
    return read_levels(data.reshape(-1), places, bits)
