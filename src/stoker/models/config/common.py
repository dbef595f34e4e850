"""What every family's configuration has."""

from collections.abc import Collection
from typing import Annotated, Any

import msgspec

from stoker.contract.errors import StartupError, short_repr
from stoker.weights.schemes import Scheme

Count = Annotated[int, msgspec.Meta(gt=0)]


class VisionConfig(msgspec.Struct, kw_only=True):
    hidden_size: Count
    intermediate_size: Count
    num_hidden_layers: Count
    num_attention_heads: Count
    patch_size: Count
    merge: Count  # a token stands for a square of patches with this side
    most_tokens: Count  # in one picture
    # From a byte to the tower's input, for red, green and blue: byte * gain + offset.
    gains: tuple[float, float, float]
    offsets: tuple[float, float, float]


class ModelConfig(msgspec.Struct, kw_only=True):
    """Fields have config.json's names, and transformers' defaults where it has common ones."""

    vocab_size: Count
    hidden_size: Count
    intermediate_size: Count
    num_hidden_layers: Count
    num_attention_heads: Count
    max_position_embeddings: Count
    rms_norm_eps: float = 1e-6
    tie_word_embeddings: bool = False
    attention_bias: bool = False
    sliding_window: Count | None = None
    layer_types: tuple[str, ...] = ()
    embedding_multiplier: float = 1.0
    logits_scaling: Annotated[float, msgspec.Meta(gt=0)] = 1.0
    vision: VisionConfig | None = None
    schemes: tuple[Scheme, ...] = ()

    @property
    def context_limit(self) -> int:
        return self.max_position_embeddings

    def is_recurrent(self, layer: int) -> bool:
        return self.layer_types[layer : layer + 1] == ("linear_attention",)


def stated(fields: dict[str, Any]) -> dict[str, Any]:
    """Null means unset."""
    return {name: value for name, value in fields.items() if value is not None}


def check_kinds(field: str, kinds: tuple[str, ...], layers: int, known: Collection[str]) -> None:
    """A list with an entry for each layer. A longer one may go on to describe the MTP layers."""
    if len(kinds) < layers:
        raise StartupError(f"{field} has {len(kinds)} entries for {layers} layers")
    for kind in kinds[:layers]:
        if kind not in known:
            raise StartupError(f"{field} holds {short_repr(kind)}, which is not implemented")
