"""The decoder that most families start from: pre-norm layers of RoPE attention and a gated MLP."""

import math
from collections.abc import Sequence
from typing import Annotated, ClassVar, get_args

import msgspec

from stoker.contract.errors import StartupError, short_repr
from stoker.layers.interface import FeedForward, Mixer
from stoker.layers.mixers.attention import Attention, AttentionShape
from stoker.layers.mlp import Mlp
from stoker.layers.rope import RopeConfig, RopeType, RotaryEmbedding
from stoker.manifest.builder import ManifestBuilder
from stoker.models.config import ModelConfig
from stoker.models.fields import (
    AllowedValues,
    Count,
    Json,
    Positive,
    check_allowed,
    read_field,
)
from stoker.models.model import DecoderLayer, Model, PreNormLayer
from stoker.models.overrides import rope_parameters
from stoker.models.vision.tower import VisionConfig

DERIVED = 0  # as a field's default, it stands for a value that follows from other fields

_ALLOWED_IN_ROPE: AllowedValues = {
    "use_fope": (False,),
    # vLLM reads these for "dynamic" and "longrope", and transformers does not.
    "alpha": (),
    "short_mscale": (),
    "long_mscale": (),
}
_Share = Annotated[float, msgspec.Meta(gt=0, le=1)]


class _NamedRope(msgspec.Struct):
    """Reading the settings through this makes an error say `rope.factor`, and not just `factor`."""

    rope: RopeConfig


class DecoderConfig(ModelConfig, kw_only=True):
    """A family subclasses this, and overrides the `build` methods in which it differs."""

    max_position_embeddings: Count = 2048
    num_key_value_heads: Count = DERIVED  # as many as there are attention heads
    head_dim: Count = DERIVED  # hidden_size / num_attention_heads
    rope: RopeConfig = msgspec.field(default_factory=RopeConfig)

    default_rope_theta: ClassVar[float] = 10000.0
    # The default share of each head that is rotated. None allows only whole heads.
    default_partial_rotary_factor: ClassVar[float | None] = None
    allowed_in_rope: ClassVar[AllowedValues] = {"llama_4_scaling_beta": (0,)}
    # vLLM applies a stated window even to a family that has none in transformers. The two agree
    # inside the window, so such a model's context ends there. This is false where the window is the
    # family's own, as in `WindowedConfig`.
    window_ends_context: ClassVar[bool] = True

    def complete(self, raw: Json) -> None:
        # As in transformers, a null stands for as many heads, whatever the family's default is.
        if not self.num_key_value_heads or raw.get("num_key_value_heads", True) is None:
            self.num_key_value_heads = self.num_attention_heads
        self.head_dim = self.head_dim or self.hidden_size // self.num_attention_heads
        if self.num_attention_heads % self.num_key_value_heads:
            raise StartupError("num_attention_heads must be a multiple of num_key_value_heads")
        self.sliding_window = self.read_sliding_window(raw)
        self.rope = self.read_rope(raw)

    def set_vision(self, vision: VisionConfig) -> None:
        super().set_vision(vision)
        self.rope.pair_axes = vision.rotary_axes(self.rope.rotary_dim // 2)

    def read_sliding_window(self, raw: Json) -> int | None:
        """Returns the window, if any layer uses one."""
        return stated_window(raw) if may_have_sliding_layers(raw) else None

    @property
    def context_limit(self) -> int:
        """As in vLLM, linear and dynamic scaling multiply the stated limit.

        YaRN is often added to a config without raising that limit, so it counts from the original.
        """
        limit = self.max_position_embeddings
        rope = self.rope
        if rope.rope_type in ("linear", "dynamic"):
            limit = max(limit, int(limit * rope.factor))
        elif rope.rope_type == "yarn":
            limit = max(limit, int(rope.original_max_position_embeddings * rope.factor))
        if self.sliding_window and self.window_ends_context:
            return min(limit, self.sliding_window)
        return limit

    @property
    def default_max_model_len(self) -> int:
        """A RoPE that follows the served length is left as it is for short sequences."""
        if self.rope.follows_length:
            original = math.ceil(self.rope.original_max_position_embeddings)
            return min(super().default_max_model_len, original)
        return super().default_max_model_len

    def set_max_model_len(self, length: int) -> None:
        for rope in (self.rope, *map(self.layer_rope, range(self.num_hidden_layers))):
            if rope.follows_length:
                rope.max_model_len = length

    @property
    def attention_shape(self) -> AttentionShape:
        return AttentionShape(
            hidden_size=self.hidden_size,
            num_heads=self.num_attention_heads,
            num_kv_heads=self.num_key_value_heads,
            head_dim=self.head_dim,
        )

    def window(self, index: int) -> int | None:
        """Returns a layer's sliding window in tokens, or None if it sees the whole context."""
        return None

    def layer_rope(self, index: int) -> RopeConfig:
        """Returns the settings of the `rope` that a layer's `build` methods are given."""
        return self.rope

    @property
    def stage_starts(self) -> Sequence[int]:
        """The layers that may begin a pipeline stage. None may part layers that share a cache."""
        return range(self.num_hidden_layers)

    def build_ropes(self, builder: ManifestBuilder) -> list[RotaryEmbedding]:
        """Returns each layer's RoPE. Layers with equal settings have the same one."""
        configs = [self.layer_rope(index) for index in range(self.num_hidden_layers)]
        distinct = {repr(config): config for config in configs}
        ropes = {key: RotaryEmbedding(builder, config) for key, config in distinct.items()}
        return [ropes[repr(config)] for config in configs]

    def build(self, builder: ManifestBuilder) -> Model:
        ropes = self.build_ropes(builder)
        return Model(
            builder,
            self.hparams,
            lambda name, index: self.build_layer(builder, name, index, ropes[index]),
            ropes=list(dict.fromkeys(ropes)),
            stage_starts=self.stage_starts,
        )

    def build_layer(
        self, builder: ManifestBuilder, name: str, index: int, rope: RotaryEmbedding
    ) -> DecoderLayer:
        mixer = self.build_mixer(builder, name, index, rope)
        mlp = self.build_mlp(builder, name, index)
        return PreNormLayer(builder, name, self.hparams, mixer=mixer, mlp=mlp)

    def build_mixer(
        self, builder: ManifestBuilder, layer: str, index: int, rope: RotaryEmbedding
    ) -> Mixer:
        name = f"{layer}.self_attn"
        return Attention(builder, name, self.attention_shape, rope, window=self.window(index))

    def build_mlp(self, builder: ManifestBuilder, layer: str, index: int) -> FeedForward:
        return Mlp(builder, f"{layer}.mlp", self.hidden_size, self.intermediate_size)

    def read_rope(self, raw: Json) -> RopeConfig:
        """Returns the RoPE of every layer, or of those without a window if the two differ."""
        return self._read_rope(raw, self.head_dim)

    def _read_rope(self, raw: Json, head_dim: int) -> RopeConfig:
        for name in ("rope_scaling", "rope_parameters"):
            stated = raw.get(name) or {}
            if not isinstance(stated, dict) or any(isinstance(v, dict) for v in stated.values()):
                raise StartupError("RoPE settings must be one object that holds for every layer")
        fields: Json = {
            "rope_type": "default",
            "rope_theta": self.default_rope_theta,
            "original_max_position_embeddings": self.max_position_embeddings,
            "partial_rotary_factor": self.default_partial_rotary_factor or 1,
            **rope_parameters(raw),
        }
        kind = fields["rope_type"]
        if kind not in get_args(RopeType):
            raise StartupError(f"RoPE scaling of type {short_repr(kind)} is not implemented")
        check_allowed(fields, {**_ALLOWED_IN_ROPE, **self.allowed_in_rope})
        if kind == "dynamic":
            fields["original_max_position_embeddings"] = self.max_position_embeddings
        if kind in ("yarn", "longrope") and "factor" not in fields:
            original = read_field(fields, "original_max_position_embeddings", Positive)
            fields["factor"] = self.max_position_embeddings / original
        if kind not in ("default", "proportional") and "factor" not in fields:
            raise StartupError(f"RoPE scaling of type {kind} needs a factor")
        width = self._rotary_width(fields, head_dim)
        fields["rotary_dim"] = width + width % 2
        fields["is_rounded_up"] = width % 2 == 1
        fields["pair_axes"] = ()
        fields["max_model_len"] = 0
        rope = msgspec.convert({"rope": fields}, _NamedRope, strict=False).rope
        num_pairs = rope.rotary_dim // 2
        if kind == "longrope" and {len(rope.short_factor), len(rope.long_factor)} != {num_pairs}:
            raise StartupError(
                f"longrope needs {num_pairs} entries in short_factor and long_factor"
            )
        if len(rope.divisors) not in (0, num_pairs):
            raise StartupError(f"rope_freqs needs {num_pairs} entries, not {len(rope.divisors)}")
        return rope

    def _rotary_width(self, rope: Json, head_dim: int) -> int:
        share = read_field(rope, "partial_rotary_factor", _Share)
        if rope["rope_type"] == "proportional":  # Its frequencies are zero beyond the share.
            share = 1
        if share != 1 and self.default_partial_rotary_factor is None:
            raise StartupError("partial_rotary_factor is not implemented for this architecture")
        rotary_dim = int(head_dim * share)
        if rope.get("rope_dim") not in (None, 0, rotary_dim):
            raise StartupError("rope_dim is not implemented; state partial_rotary_factor instead")
        may_round_up = rope["rope_type"] == "default" and rotary_dim < head_dim
        if not rotary_dim or (rotary_dim % 2 and not may_round_up):
            raise StartupError(f"rotary positions need an even width, not {rotary_dim}")
        return rotary_dim


def may_have_sliding_layers(raw: Json) -> bool:
    """Returns false if `layer_types` lists the layers and none of them has a window."""
    layer_types = read_field(raw, "layer_types", list[str] | None)
    return not layer_types or "sliding_attention" in layer_types


def stated_window(raw: Json, default: int | None = None) -> int | None:
    """Returns `sliding_window`. As in vLLM, null and 0 both mean that there is none."""
    if not raw.get("sliding_window", default):
        return None
    return int(read_field(raw, "sliding_window", Count, default))
