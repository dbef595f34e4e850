"""What the GGUFs of models with several kinds of layer have in common."""

from stoker.models.gguf.family import GgufFamily
from stoker.models.overrides import FULL_ATTENTION
from stoker.weights.gguf.views import View, Views

LINEAR_ATTENTION = "linear_attention"  # in `layer_types`, a layer with any kind of recurrence


class HybridFamily(GgufFamily):
    def has_in_layers(self, name: str) -> list[bool]:
        """Returns whether each layer has this tensor, whose name lacks its `blk.N.`."""
        return [self.holds(f"blk.{index}.{name}") for index in range(self.num_layers)]

    def has_in_any_layer(self, *names: str) -> bool:
        return any(any(self.has_in_layers(name)) for name in names)

    @property
    def attending_layers(self) -> list[bool]:
        """A layer without attention is stated to have no heads of keys and values."""
        counts = self.per_layer("attention.head_count_kv", self.num_heads)
        return [count > 0 for count in counts[: self.num_layers]]

    def attention_or(self, other_type: str) -> list[str]:
        """Returns `layer_types`, where each layer that does not attend has this type."""
        return [FULL_ATTENTION if attends else other_type for attends in self.attending_layers]


def restore_decay_rates(tensors: Views) -> None:
    """The converter stores -exp(A_log), which in Mamba is a column."""
    tensors["ssm_a"] = (-tensors["ssm_a"].reshape(-1)).log()


def convolution_weight(taps: View) -> View:
    """Returns [channels, 1, taps], as torch stores a convolution of each channel by itself."""
    return taps.reshape(-1, 1, taps.shape[-1]).decoded()
