"""Granite 3: Granite 3 MoE's multipliers and attention, with a plain MLP in every layer."""

from stoker.layers.interface import FeedForward
from stoker.layers.mlp import Mlp
from stoker.manifest.builder import ManifestBuilder
from stoker.models.config import PLAIN_TOKENIZER, Architecture
from stoker.models.families.granitemoe import GraniteBaseConfig


class GraniteConfig(GraniteBaseConfig, kw_only=True):
    mlp_bias: bool = False

    def build_mlp(self, builder: ManifestBuilder, layer: str, index: int) -> FeedForward:
        name = f"{layer}.mlp"
        return Mlp(builder, name, self.hidden_size, self.intermediate_size, bias=self.mlp_bias)


ARCHITECTURES = [
    Architecture(
        "GraniteForCausalLM", "granite", GraniteConfig.read, tokenizer_class=PLAIN_TOKENIZER
    )
]
