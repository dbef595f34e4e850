"""Qwen3-MoE: Qwen3 with a mixture of experts in place of most or all of its MLPs."""

from collections.abc import Mapping
from typing import ClassVar

from stoker.layers.interface import FeedForward
from stoker.layers.moe import Moe, MoeShape, Routing
from stoker.manifest.builder import ManifestBuilder
from stoker.models.config import Architecture
from stoker.models.decoder import DERIVED
from stoker.models.families.qwen3 import Qwen3Config
from stoker.models.fields import AllowedValues, Count, CountOrZero, Json, check_top_k


class Qwen3MoeConfig(Qwen3Config, kw_only=True):
    intermediate_size: Count = 6144
    num_key_value_heads: Count = 4
    head_dim: Count = DERIVED
    num_experts: CountOrZero = 128
    num_experts_per_tok: Count = 8
    moe_intermediate_size: Count = 768
    norm_topk_prob: bool = False
    decoder_sparse_step: Count = 1
    mlp_only_layers: tuple[int, ...] = ()

    allowed_values: ClassVar[AllowedValues] = {}
    field_aliases: ClassVar[Mapping[str, str]] = {"num_local_experts": "num_experts"}

    def complete(self, raw: Json) -> None:
        self.layer_types = ()  # If the window is switched on, every layer has it.
        super().complete(raw)
        check_top_k(self.num_experts_per_tok, self.num_experts)

    def slides_by_default(self, raw: Json, index: int) -> bool:
        return True

    def build_mlp(self, builder: ManifestBuilder, layer: str, index: int) -> FeedForward:
        is_dense = index in self.mlp_only_layers or (index + 1) % self.decoder_sparse_step != 0
        if is_dense or not self.num_experts:
            return super().build_mlp(builder, layer, index)
        shape = MoeShape(
            hidden_size=self.hidden_size,
            intermediate_size=self.moe_intermediate_size,
            num_experts=self.num_experts,
            top_k=self.num_experts_per_tok,
        )
        return Moe(builder, f"{layer}.mlp", shape, Routing(renormalise=self.norm_topk_prob))


ARCHITECTURES = [
    Architecture(
        "Qwen3MoeForCausalLM",
        "qwen3_moe",
        Qwen3MoeConfig.read,
        default_tokenizer_class="Qwen2Tokenizer",
    )
]
