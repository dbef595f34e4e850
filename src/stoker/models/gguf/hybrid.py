"""What the GGUFs of models with several kinds of layer have in common."""

from stoker.models.fields import Json
from stoker.models.gguf.family import GgufFamily
from stoker.weights.gguf.views import View, Views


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

    def routing(self) -> Json:
        """Returns DeepSeek's fields for experts. An absent key means what it does to llama.cpp."""
        return {
            "n_routed_experts": self.num_experts,
            "num_experts_per_tok": self.count("expert_used_count"),
            "moe_intermediate_size": self.count("expert_feed_forward_length"),
            "n_group": self.field("expert_group_count", int, 0) or 1,
            "topk_group": self.field("expert_group_used_count", int, 0) or 1,
            "norm_topk_prob": self.field("expert_weights_norm", bool, False),
            "routed_scaling_factor": self.number("expert_weights_scale", 0.0) or 1.0,
        }


def restore_decay_rates(tensors: Views) -> None:
    """The converter stores -exp(A_log), which in Mamba is a column."""
    tensors["ssm_a"] = (-tensors["ssm_a"].reshape(-1)).log()


def convolution_weight(taps: View) -> View:
    """Returns [channels, 1, taps], as torch stores a convolution of each channel by itself."""
    return taps.reshape(-1, 1, taps.shape[-1]).decoded()
