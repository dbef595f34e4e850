"""GLM-5 to 5.3: DeepSeek V3.2, in which a layer may reuse the tokens that an earlier one chose."""

from collections.abc import Sequence
from typing import ClassVar

from stoker.contract.errors import StartupError
from stoker.manifest.builder import ManifestBuilder
from stoker.models.config import Architecture
from stoker.models.families.deepseek_v3 import DeepseekV3Config
from stoker.models.families.deepseek_v32 import DeepseekV32Config
from stoker.models.fields import (
    AllowedValues,
    Count,
    Json,
    check_per_layer,
    scheduled_indexer_types,
)
from stoker.models.model import Model


class GlmMoeDsaConfig(DeepseekV32Config, kw_only=True):
    max_position_embeddings: Count = 202752
    rms_norm_eps: float = 1e-5
    q_lora_rank: Count = 2048
    qk_nope_head_dim: Count = 192
    v_head_dim: Count = 256
    n_group: Count = 1
    topk_group: Count = 1
    index_n_heads: Count = 32
    indexer_rope_interleave: bool = True
    # A "full" layer has an indexer, and a "shared" one reads the last selection. A config may
    # instead give a pattern such as FSSF, or a period.
    indexer_types: tuple[str, ...] = ()
    index_topk_pattern: str | list[str] | None = None
    index_topk_freq: int = 1
    index_skip_topk_offset: int = 2

    allowed_values: ClassVar[AllowedValues] = {
        **DeepseekV3Config.allowed_values,
        "rope_interleave": (True,),
        "indexer_rope_interleave": (True,),
    }

    def complete(self, raw: Json) -> None:
        super().complete(raw)
        num_layers = self.num_hidden_layers
        self.indexer_types = self.indexer_types or scheduled_indexer_types(
            num_layers,
            pattern=self.index_topk_pattern,
            period=self.index_topk_freq,
            offset=self.index_skip_topk_offset,
        )
        check_per_layer("indexer_types", self.indexer_types, num_layers, ("full", "shared"))
        if not self.has_indexer(0):
            raise StartupError("indexer_types: the first layer has no indexer to share")

    def has_indexer(self, index: int) -> bool:
        """The MTP layer, which follows the last, always has its own."""
        return index == self.num_hidden_layers or self.indexer_types[index] == "full"

    @property
    def stage_starts(self) -> Sequence[int]:
        """A selection does not travel from one pipeline stage to the next."""
        return list(filter(self.has_indexer, range(self.num_hidden_layers)))

    def build(self, builder: ManifestBuilder) -> Model:
        """A checkpoint that was trained without sharing still holds its shared layers' indexers."""
        for index in range(self.num_hidden_layers):
            if not self.has_indexer(index):
                builder.skip(rf".*\.layers\.{index}\.self_attn\.indexer\..*")
        return super().build(builder)


ARCHITECTURES = [Architecture("GlmMoeDsaForCausalLM", "glm_moe_dsa", GlmMoeDsaConfig.read)]
