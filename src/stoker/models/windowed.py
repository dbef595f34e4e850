"""Decoders in which `layer_types` says which layers have a sliding window."""

from typing import ClassVar

import msgspec

from stoker.contract.errors import StartupError, short_repr
from stoker.layers.rope import RopeConfig
from stoker.models.decoder import DecoderConfig, stated_window
from stoker.models.fields import Json, check_per_layer, without_nulls
from stoker.models.overrides import (
    FULL_ATTENTION,
    ROPE_OBJECTS,
    rope_parameters,
    split_rope_by_layer_type,
    with_rope_parameters,
)

SLIDING_ATTENTION = "sliding_attention"
LAYER_TYPES = FULL_ATTENTION, SLIDING_ATTENTION


class WindowedConfig(DecoderConfig, kw_only=True):
    """A family's `build_mixer` passes `window(index)` to its `Attention`."""

    layer_types: tuple[str, ...] = ()  # by default, from `slides_by_default`

    default_sliding_window: ClassVar[int | None] = None
    window_ends_context: ClassVar[bool] = False

    def read_sliding_window(self, raw: Json) -> int | None:
        return stated_window(raw, self.default_sliding_window)

    def slides_by_default(self, raw: Json, index: int) -> bool:
        """Says whether a layer has the window, for a file that has one but no `layer_types`."""
        return True

    def complete(self, raw: Json) -> None:
        super().complete(raw)
        every_layer = range(self.num_hidden_layers)
        if not self.layer_types:
            self.layer_types = tuple(
                SLIDING_ATTENTION
                if self.sliding_window and self.slides_by_default(raw, index)
                else FULL_ATTENTION
                for index in every_layer
            )
        check_per_layer("layer_types", self.layer_types, self.num_hidden_layers, LAYER_TYPES)
        if not any(map(self.is_sliding, every_layer)):
            self.sliding_window = None

    def is_sliding(self, index: int) -> bool:
        return self.layer_types[index] == SLIDING_ATTENTION

    def window(self, index: int) -> int | None:
        """A window that holds the longest context needs no cache group of its own."""
        window = self.sliding_window
        return window if window and self.is_sliding(index) and window < self.context_limit else None


class RopeByLayerTypeConfig(WindowedConfig, kw_only=True):
    """Here `rope_parameters` has an object for each layer type.

    Settings that name no type, such as an older file's `rope_theta` and `rope_scaling`, are those
    of the full layers. Only their `partial_rotary_factor` holds for the sliding layers too.
    """

    ropes: dict[str, RopeConfig] = msgspec.field(default_factory=dict)  # derived, by layer type

    def default_rope(self, raw: Json, layer_type: str) -> Json:
        """Returns the settings that hold where the file states no others for this type.

        A family reads its older files' own fields here, such as the sliding layers' base.
        """
        return {}

    def rope_head_dim(self, layer_type: str) -> int:
        """Returns the width of the query and key heads in this type of layer."""
        return self.head_dim

    def read_rope(self, raw: Json) -> RopeConfig:
        untyped, by_type = split_rope_by_layer_type(raw)
        for layer_type in by_type.keys() - set(LAYER_TYPES):
            raise StartupError(
                f"rope_parameters holds {short_repr(layer_type)}, which is not implemented"
            )
        if not all(isinstance(untyped.get(name) or {}, dict) for name in ROPE_OBJECTS):
            raise StartupError("RoPE settings must be an object")
        shared = {"partial_rotary_factor": rope_parameters(untyped).get("partial_rotary_factor")}
        places = {FULL_ATTENTION: untyped, SLIDING_ATTENTION: shared}
        for layer_type, place in places.items():
            stated = rope_parameters(with_rope_parameters(place, by_type.get(layer_type, {})))
            settings = without_nulls(self.default_rope(raw, layer_type)) | stated
            head_dim = self.rope_head_dim(layer_type)
            self.ropes[layer_type] = self._read_rope({"rope_parameters": settings}, head_dim)
        return self.ropes[FULL_ATTENTION]

    def layer_rope(self, index: int) -> RopeConfig:
        return self.ropes[self.layer_types[index]]
