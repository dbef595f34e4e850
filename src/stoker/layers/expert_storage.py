"""The ways in which checkpoints store a layer's experts, and where a rank's share lies.

An expert's first projection is its gate and then its up projection, or the up projection alone if
it has no gate.
"""

from abc import ABC, abstractmethod
from typing import NamedTuple

from stoker.layers.mlp import MlpNames
from stoker.manifest.records import Piece


class BiasRuns(NamedTuple):
    """Stored biases, and the runs to take once they are flattened and joined."""

    shapes: dict[str, tuple[int, ...]]
    runs: list[range]


class ExpertSizes(NamedTuple):
    hidden_size: int
    intermediate_size: int
    num_experts: int
    is_gated: bool
    channels: range  # those of each expert that this rank has


class ExpertStorage(ABC):
    def __init__(self, sizes: ExpertSizes) -> None:
        self.hidden_size = sizes.hidden_size
        self.intermediate_size = sizes.intermediate_size
        self.num_experts = sizes.num_experts
        self.is_gated = sizes.is_gated
        self.channels = sizes.channels

    @abstractmethod
    def first_pieces(self) -> tuple[Piece, ...]: ...

    @abstractmethod
    def down_piece(self) -> Piece: ...

    @abstractmethod
    def _first_bias_shapes(self) -> dict[str, tuple[int, ...]]: ...

    @abstractmethod
    def _down_bias_shapes(self) -> dict[str, tuple[int, ...]]: ...

    def first_biases(self, experts: range) -> BiasRuns:
        offsets = [expert * self.first_outputs for expert in experts]
        runs = [
            range(offset + half.start, offset + half.stop, half.step)
            for offset in offsets
            for half in self.halves
        ]
        return BiasRuns(self._first_bias_shapes(), runs)

    def down_biases(self, experts: range) -> BiasRuns:
        run = range(experts.start * self.hidden_size, experts.stop * self.hidden_size)
        return BiasRuns(self._down_bias_shapes(), [run])

    @property
    def first_outputs(self) -> int:
        return 2 * self.intermediate_size if self.is_gated else self.intermediate_size

    @property
    def halves(self) -> list[range]:
        """The places of this rank's gate outputs and up outputs, among one expert's."""
        starts = range(self.channels.start, self.first_outputs, self.intermediate_size)
        return [range(start, start + len(self.channels)) for start in starts]

    @property
    def interleaved_halves(self) -> list[range]:
        """Those places if gate outputs alternate with up ones."""
        return [range(2 * self.channels.start + odd, 2 * self.channels.stop, 2) for odd in (0, 1)]

    @property
    def _down_columns(self) -> range | None:
        return self.channels if len(self.channels) < self.intermediate_size else None


class ExpertModules(ExpertStorage):
    """Each expert is an MLP with modules of its own. Most quantisers store experts in this way."""

    def __init__(self, sizes: ExpertSizes, parent: str, names: MlpNames) -> None:
        """`parent` is the name before an expert's number."""
        super().__init__(sizes)
        self.parent = parent
        self.names = names

    def first_pieces(self) -> tuple[Piece, ...]:
        shape = self.intermediate_size, self.hidden_size
        return tuple(
            Piece(self._weight(module), shape, self.channels.start, len(self.channels))
            for module in self._first_modules
        )

    def down_piece(self) -> Piece:
        shape = self.hidden_size, self.intermediate_size
        name = self._weight(self.names.down)
        return Piece(name, shape, first=0, rows=self.hidden_size, columns=self._down_columns)

    def _first_bias_shapes(self) -> dict[str, tuple[int, ...]]:
        return self._bias_shapes(self._first_modules, self.intermediate_size)

    def _down_bias_shapes(self) -> dict[str, tuple[int, ...]]:
        return self._bias_shapes([self.names.down], self.hidden_size)

    @property
    def _first_modules(self) -> list[str]:
        return [self.names.gate, self.names.up] if self.is_gated else [self.names.up]

    def _weight(self, module: str) -> str:
        return f"{self.parent}.{{expert}}.{module}.weight"

    def _bias_shapes(self, modules: list[str], outputs: int) -> dict[str, tuple[int, ...]]:
        return {
            f"{self.parent}.{expert}.{module}.bias": (outputs,)
            for expert in range(self.num_experts)
            for module in modules
        }


class ExpertStacks(ExpertStorage):
    """Two tensors of [experts, outputs, inputs] hold all the experts."""

    def __init__(self, sizes: ExpertSizes, first_name: str, down_name: str) -> None:
        super().__init__(sizes)
        self.first_name = first_name
        self.down_name = down_name

    def first_pieces(self) -> tuple[Piece, ...]:
        shape = self.num_experts, self.first_outputs, self.hidden_size
        stride = self.first_outputs
        return tuple(
            Piece(self.first_name, shape, half.start, len(half), stride, step=half.step)
            for half in self.halves
        )

    def down_piece(self) -> Piece:
        return Piece(
            name=self.down_name,
            shape=(self.num_experts, self.hidden_size, self.intermediate_size),
            first=0,
            rows=self.hidden_size,
            expert_stride=self.hidden_size,
            columns=self._down_columns,
        )

    def _first_bias_shapes(self) -> dict[str, tuple[int, ...]]:
        return {f"{self.first_name}_bias": (self.num_experts, self.first_outputs)}

    def _down_bias_shapes(self) -> dict[str, tuple[int, ...]]:
        return {f"{self.down_name}_bias": (self.num_experts, self.hidden_size)}


class TransposedStacks(ExpertStacks):
    """The two tensors are [experts, inputs, outputs]."""

    def first_pieces(self) -> tuple[Piece, ...]:
        return tuple(
            Piece(
                name=self.first_name,
                shape=(self.num_experts, self.hidden_size, self.first_outputs),
                first=0,
                rows=self.hidden_size,
                expert_stride=self.hidden_size,
                transposed=True,
                columns=half,
            )
            for half in self.halves
        )

    def down_piece(self) -> Piece:
        return Piece(
            name=self.down_name,
            shape=(self.num_experts, self.intermediate_size, self.hidden_size),
            first=self.channels.start,
            rows=len(self.channels),
            expert_stride=self.intermediate_size,
            transposed=True,
        )


class InterleavedRows(ExpertStacks):
    """Gate outputs alternate with up ones."""

    @property
    def halves(self) -> list[range]:
        return self.interleaved_halves


class InterleavedStacks(InterleavedRows, TransposedStacks):
    """Gate outputs alternate with up ones, in tensors of [experts, inputs, outputs]."""
