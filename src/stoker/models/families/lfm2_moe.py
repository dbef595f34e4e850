"""LFM2-MoE: LFM2's mixers, with sigmoid-routed experts in all but the first few layers."""

from stoker.layers.interface import FeedForward
from stoker.layers.mlp import NUMBERED_PROJECTIONS
from stoker.layers.moe import Moe, MoeNames, MoeShape, Routing
from stoker.manifest.builder import ManifestBuilder
from stoker.models.config import Architecture
from stoker.models.families.lfm2 import Lfm2BaseConfig
from stoker.models.fields import Count, CountOrZero, Json, check_top_k


class Lfm2MoeConfig(Lfm2BaseConfig, kw_only=True):
    intermediate_size: Count = 7168
    num_dense_layers: CountOrZero = 2
    num_experts: Count = 32
    num_experts_per_tok: Count = 4
    moe_intermediate_size: Count = 1792
    use_expert_bias: bool = True
    norm_topk_prob: bool = True
    routed_scaling_factor: float = 1.0

    def complete(self, raw: Json) -> None:
        super().complete(raw)
        check_top_k(self.num_experts_per_tok, self.num_experts)

    def build_mlp(self, builder: ManifestBuilder, layer: str, index: int) -> FeedForward:
        if index < self.num_dense_layers:
            return super().build_mlp(builder, layer, index)
        shape = MoeShape(
            hidden_size=self.hidden_size,
            intermediate_size=self.moe_intermediate_size,
            num_experts=self.num_experts,
            top_k=self.num_experts_per_tok,
        )
        routing = Routing(
            renormalise=self.norm_topk_prob,
            sigmoid=True,
            scale=self.routed_scaling_factor,
            eps=1e-6,
        )
        names = MoeNames(
            projections=NUMBERED_PROJECTIONS,
            score_biases=("expert_bias",) if self.use_expert_bias else (),
        )
        return Moe(builder, f"{layer}.feed_forward", shape, routing, names=names)


ARCHITECTURES = [Architecture("Lfm2MoeForCausalLM", "lfm2_moe", Lfm2MoeConfig.read)]
