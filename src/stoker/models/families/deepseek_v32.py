"""DeepSeek V3.2: V3, in which an indexer chooses the tokens that each layer attends to."""

from collections.abc import Mapping
from typing import ClassVar

from stoker.contract.errors import StartupError
from stoker.layers.mixers.latent_attention import Sparsity
from stoker.models.config import Architecture
from stoker.models.families.deepseek_v3 import DeepseekV3Config
from stoker.models.fields import AllowedValues, Count, Json, check_per_layer

SPARSE_NAMES = ("indexed_attention", "deepseek_sparse_attention")  # the newer name, and the older


class DeepseekV32Config(DeepseekV3Config, kw_only=True):
    max_position_embeddings: Count = 163840
    q_lora_rank: Count = 1536  # The indexer's queries are made from this latent.
    layer_types: tuple[str, ...] = ()
    index_topk: Count = 2048
    index_n_heads: Count = 64
    index_head_dim: Count = 128
    # Attention's RoPE pairs neighbours, but the indexer's pairs a column from each half.
    indexer_rope_interleave: bool = False

    allowed_values: ClassVar[AllowedValues] = {
        **DeepseekV3Config.allowed_values,
        "rope_interleave": (True,),
        "indexer_rope_interleave": (False,),
        "index_topk_freq": (1,),
        "index_topk_pattern": (),
    }
    field_aliases: ClassVar[Mapping[str, str]] = {
        **DeepseekV3Config.field_aliases,
        "num_experts": "n_routed_experts",
    }

    def complete(self, raw: Json) -> None:
        super().complete(raw)
        if self.layer_types:
            check_per_layer("layer_types", self.layer_types, self.num_hidden_layers, SPARSE_NAMES)
        if self.index_head_dim < self.qk_rope_head_dim:
            raise StartupError("index_head_dim must be at least qk_rope_head_dim")

    def has_indexer(self, index: int) -> bool:
        return True

    def sparsity(self, index: int) -> Sparsity:
        return Sparsity(
            top_k=self.index_topk,
            num_heads=self.index_n_heads,
            head_dim=self.index_head_dim,
            interleaved_rope=self.indexer_rope_interleave,
            has_indexer=self.has_indexer(index),
        )


ARCHITECTURES = [Architecture("DeepseekV32ForCausalLM", "deepseek_v32", DeepseekV32Config.read)]
