"""Rotary position embedding (RoPE): its settings, their frequencies, and a step's angles."""

import math
from typing import Annotated, Literal

import msgspec

from stoker.layers.interface import ForwardBatch
from stoker.manifest.builder import ManifestBuilder
from stoker.ops.interface import Array, Ops

# The row input by which tokens are rotated. It need not be a token's position in the cache.
ROTARY_POSITIONS = "rotary_positions"
# With M-RoPE that one counts time, and these place an image's tokens. For text, the three agree.
ROTARY_ROWS = "rotary_rows"
ROTARY_COLUMNS = "rotary_columns"
ROTARY_AXES = ROTARY_POSITIONS, ROTARY_ROWS, ROTARY_COLUMNS

_Positive = Annotated[float, msgspec.Meta(gt=0)]
_Finite = Annotated[float, msgspec.Meta(gt=0, le=1e12)]  # the context limit is a product of these

RopeType = Literal["default", "linear", "llama3", "yarn", "proportional", "longrope", "dynamic"]


class RopeConfig(msgspec.Struct, kw_only=True):
    """Holds the `rope_parameters` of config.json, and the width that they apply to."""

    rotary_dim: int = 0  # the leading columns of each head that are rotated
    # The config implies an odd width, one less. As in transformers, that spaces the frequencies.
    is_rounded_up: bool = False
    rope_type: RopeType = "default"
    rope_theta: Annotated[float, msgspec.Meta(gt=1)] = 10000.0
    original_max_position_embeddings: _Finite = 2048
    factor: _Finite = 1.0
    low_freq_factor: _Positive = 1.0
    high_freq_factor: _Positive = 4.0
    beta_fast: _Positive = 32.0
    beta_slow: _Positive = 1.0
    truncate: bool = True
    attention_factor: float | None = None
    mscale: float = 0.0
    mscale_all_dim: float = 0.0
    # "proportional" pairs columns across the whole head, and turns only this share of the pairs.
    partial_rotary_factor: Annotated[float, msgspec.Meta(gt=0, le=1)] = 1.0
    # With M-RoPE, this has for each pair the index in `ROTARY_AXES` of the position that turns it.
    pair_axes: tuple[int, ...] = ()
    # LongRoPE divides each pair's frequency by its entry in one of these.
    short_factor: tuple[_Finite, ...] = ()
    long_factor: tuple[_Finite, ...] = ()
    # A GGUF has no other trace of llama3's scaling than these, which apply under any type.
    divisors: tuple[_Positive, ...] = ()
    # transformers lets "longrope" and "dynamic" follow a sequence's length as it grows, which
    # outdates its cached keys. Here they follow the longest context that is served, in tokens.
    max_model_len: int = 0

    @property
    def follows_length(self) -> bool:
        return self.rope_type in ("longrope", "dynamic")

    def frequencies(self) -> list[float]:
        """Returns the radians per position of each of the `rotary_dim / 2` pairs.

        Most scalings slow some pairs down by `factor`, and blend between slowed and kept.
        """
        width = self.rotary_dim - 1 if self.is_rounded_up else self.rotary_dim
        frequencies = []
        for pair in range(self.rotary_dim // 2):
            plain = self._base() ** (-2 * pair / width)
            slowed = min(1.0, max(0.0, self._slowed_share(pair, width, plain)))
            frequencies.append(plain * (1 - slowed + slowed / self.factor))
        for pair, divisor in enumerate(self.divisors):
            frequencies[pair] /= divisor
        if self.rope_type == "proportional":
            num_turning = int(self.partial_rotary_factor * width // 2)
            frequencies[num_turning:] = [0.0] * (width // 2 - num_turning)
        if self.rope_type == "longrope":
            is_long = self.max_model_len > self.original_max_position_embeddings
            divisors = self.long_factor if is_long else self.short_factor
            return [each / divisor for each, divisor in zip(frequencies, divisors, strict=True)]
        return frequencies

    def amplitude(self) -> float:
        """Returns YaRN's or LongRoPE's factor on cosines and sines."""
        if self.rope_type not in ("yarn", "longrope"):
            return 1.0
        if self.attention_factor is not None:
            return self.attention_factor
        if self.rope_type == "longrope":
            original = max(2.0, self.original_max_position_embeddings)
            return math.sqrt(1 + math.log(max(1.0, self.factor), original))
        growth = 0.1 * math.log(max(1.0, self.factor))
        if self.mscale and self.mscale_all_dim:
            return (1 + growth * self.mscale) / (1 + growth * self.mscale_all_dim)
        return 1 + growth

    def _base(self) -> float:
        """Dynamic NTK raises the base for a context that is longer than the original."""
        excess = self.max_model_len / self.original_max_position_embeddings - 1
        if self.rope_type != "dynamic" or excess <= 0 or self.rotary_dim <= 2:
            return self.rope_theta
        exponent = self.rotary_dim / (self.rotary_dim - 2)
        return self.rope_theta * math.pow(1 + self.factor * excess, exponent)

    def _slowed_share(self, pair: int, width: int, frequency: float) -> float:
        turns_per_radian = self.original_max_position_embeddings / (2 * math.pi)
        if self.rope_type == "llama3":
            excess = self.high_freq_factor - frequency * turns_per_radian
            return excess / (self.high_freq_factor - self.low_freq_factor or 1e-9)
        if self.rope_type == "yarn":
            # The pairs that turn `beta_fast` and `beta_slow` times over the original context.
            low, high = (
                width / 2 * math.log(turns_per_radian / turns, self.rope_theta)
                for turns in (self.beta_fast, self.beta_slow)
            )
            if self.truncate:
                low, high = math.floor(low), math.ceil(high)
            low, high = max(low, 0), min(high, width - 1)
            return (pair - low) / (high - low or 0.001)
        return 1.0 if self.rope_type in ("linear", "proportional") else 0.0


class RotaryEmbedding:
    """The attention layers that share one of these also share a step's angles."""

    def __init__(self, builder: ManifestBuilder, config: RopeConfig) -> None:
        name = f"rope {config!r}"  # Each RoPE of a model needs a buffer of its own.
        builder.row_input(ROTARY_POSITIONS)
        frequencies = config.frequencies()
        self._frequencies = builder.constant(name, _on_axis(frequencies, config.pair_axes, 0))
        self._amplitude = config.amplitude()
        self._angles = builder.scratch(name, config.rotary_dim)
        self._image_frequencies = {}  # by row input
        if config.pair_axes:
            self._turns = builder.scratch("turns of one axis", config.rotary_dim)
            for axis, row_input in enumerate(ROTARY_AXES[1:], 1):
                builder.row_input(row_input)
                own = _on_axis(frequencies, config.pair_axes, axis)
                self._image_frequencies[row_input] = builder.constant(f"{name} {row_input}", own)

    def prepare(self, ops: Ops, batch: ForwardBatch) -> None:
        """Computes the step's angles. The model calls this once, before its first layer."""
        positions = batch.inputs[ROTARY_POSITIONS]
        angles = self._angles.rows(len(positions))
        ops.rope_angles(angles, positions, self._frequencies.value, self._amplitude)
        # Rotating cosines and sines adds to their angles. Only one axis turns each pair, and a turn
        # by zero is exact, so text gets the bits that it would get without M-RoPE.
        for row_input, frequencies in self._image_frequencies.items():
            turns = self._turns.rows(len(positions))
            ops.rope_angles(turns, batch.inputs[row_input], frequencies.value, 1.0)
            ops.rope(angles, turns, angles.shape[1])

    def angles(self, num_rows: int) -> Array:
        """Returns each row's cosines and then its sines."""
        return self._angles.rows(num_rows)


def _on_axis(frequencies: list[float], pair_axes: tuple[int, ...], axis: int) -> list[float]:
    """Returns the frequencies with zeros for the pairs that another axis turns."""
    if not pair_axes:
        return frequencies
    return [each if own == axis else 0.0 for each, own in zip(frequencies, pair_axes, strict=True)]
