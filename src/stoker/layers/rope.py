"""Rotary position settings, and the frequencies that they stand for."""

import math
from typing import Annotated, Literal

import msgspec

Positive = Annotated[float, msgspec.Meta(gt=0)]
_Finite = Annotated[float, msgspec.Meta(gt=0, le=1e12)]  # the context limit is a product of these


class Rope(msgspec.Struct, kw_only=True):
    """`rope_parameters` of config.json."""

    rope_type: Literal["default", "linear", "llama3", "yarn"]
    rope_theta: Annotated[float, msgspec.Meta(gt=1)]
    original_max_position_embeddings: _Finite
    factor: _Finite = 1.0
    low_freq_factor: Positive = 1.0
    high_freq_factor: Positive = 4.0
    beta_fast: Positive = 32.0
    beta_slow: Positive = 1.0
    truncate: bool = True
    attention_factor: float | None = None
    mscale: float = 0.0
    mscale_all_dim: float = 0.0

    def frequencies(self, width: int) -> list[float]:
        """Radians per position, for each of the `width / 2` pairs.

        Every scaling slows some pairs down by `factor`, and blends between slowed and kept.
        """
        frequencies = []
        for pair in range(width // 2):
            plain = self.rope_theta ** (-2 * pair / width)
            slowed = min(1.0, max(0.0, self._slowed_share(pair, width, plain)))
            frequencies.append(plain * (1 - slowed + slowed / self.factor))
        return frequencies

    def amplitude(self) -> float:
        """YaRN's factor on cosines and sines."""
        if self.rope_type != "yarn":
            return 1.0
        if self.attention_factor is not None:
            return self.attention_factor
        growth = 0.1 * math.log(max(1.0, self.factor))
        if self.mscale and self.mscale_all_dim:
            return (1 + growth * self.mscale) / (1 + growth * self.mscale_all_dim)
        return 1 + growth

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
        return float(self.rope_type == "linear")
