"""Qwen4-Exp, which is published as Qwen3.8-Flash-Next."""

from itertools import accumulate
from typing import ClassVar

from stoker.contract.errors import StartupError
from stoker.models.fields import Json
from stoker.models.gguf.families.qwen35 import Qwen35Moe
from stoker.models.gguf.family import Names
from stoker.models.gguf.hybrid import convolution_weight
from stoker.weights.gguf.views import Views, concatenate

NGRAM_TABLE = "per_layer_token_embd.weight"
_PUBLISHED_COMPRESS_RATIO = 4


def _residual_names(stored: str, module: str) -> Names:
    return {
        f"{stored}_norm": f"{module}.hc_norm",
        f"{stored}_down": f"{module}.input_mix_weight_down",
        f"{stored}_up": f"{module}.input_mix_weight_up",
        f"{stored}_inject": f"{module}.block_inject_weight",
    }


class Qwen4Exp(Qwen35Moe):
    hf_class = "Qwen4ExpForCausalLM"
    model_type = "qwen4_exp_text"

    model_names = Qwen35Moe.model_names | _residual_names(
        "output_hc", "model.hyper_connection_mixer"
    )
    layer_names: ClassVar[Names] = {
        **Qwen35Moe.layer_names,
        **_residual_names("hc_attn", "attn_hyper_connection"),
        **_residual_names("hc_ffn", "mlp_hyper_connection"),
        "indexer.qk_proj": "self_attn.indexer.index_qk_proj",
        "indexer.q_norm": "self_attn.indexer.q_layernorm",
        "indexer.k_norm": "self_attn.indexer.k_layernorm",
        "ple_key": "ple.key_proj",
        "ple_value": "ple.value_proj",
        "ple_norm_key": "ple.norm_key",
        "ple_norm_query": "ple.norm_query",
        "ple_norm_conv": "ple.norm_conv",
        "ple_conv1d": "ple.conv1d",
    }
    mtp_names: ClassVar[Names] = {
        **Qwen35Moe.mtp_names,
        **_residual_names("nextn.hc_head", "hyper_connection_mixer"),
        "nextn.e_proj": "fc_embedding",
        "nextn.h_proj": "fc_hidden",
    }

    @property
    def ngram_layer(self) -> int | None:
        """A file has room for the hash and the table of only one layer."""
        layers: list[int] = self.field("ple.layers", list[int], [])
        if len(layers) > 1:
            raise StartupError(f"it has one n-gram table for {len(layers)} layers")
        return layers[0] if layers else None

    def config(self) -> Json:
        config = super().config() | {
            "output_gate_type": "sigmoid",
            "hc_count": self.count("hyper_connection.count"),
            "hc_lowrank": self.count("hyper_connection.low_rank"),
        }
        return config | self._indexer() | self._ngrams()

    def _indexer(self) -> Json:
        """The converter writes ratios of zero where transformers has renamed a layer's type."""
        ratios = set(self.per_layer("attention.compress_ratios", 0)) - {0}
        if len(ratios) > 1:
            raise StartupError("attention.compress_ratios must give all indexers one ratio")
        return {
            "indexer_n_heads": self.count("attention.indexer.head_count"),
            "indexer_kv_heads": 1,
            "indexer_head_dim": self.count("attention.indexer.key_length"),
            "indexer_budget": self.count("attention.indexer.top_k"),
            "indexer_compress_ratio": min(ratios, default=_PUBLISHED_COMPRESS_RATIO),
        }

    def _ngrams(self) -> Json:
        """The file states the hash itself, and not the seed that it was drawn from."""
        if self.ngram_layer is None:
            return {}
        if len(self.shape(NGRAM_TABLE)) != 2:
            raise StartupError(f"it lacks the matrix {NGRAM_TABLE}")
        num_rows, width = self.shape(NGRAM_TABLE)
        head_rows = self.field("ple.head_vocab_sizes", list[int])
        if self.field("ple.head_offsets", list[int]) != [0, *accumulate(head_rows[:-1])]:
            raise StartupError("the heads of its n-gram table do not follow one another")
        return {
            "ple_layer_ids": [self.ngram_layer + 1],
            "ple_embed_dim": width * len(head_rows),
            "ple_conv_kernel_size": self.count("ple.conv_kernel"),
            "ngram_size": self.count("ple.ngram_size"),
            "heads_per_ngram": self.count("ple.heads_per_ngram"),
            "ngram_multipliers": self.field("ple.layer_multipliers", list[int]),
            "ngram_head_rows": head_rows,
            "ngram_boundary_token": self.field("ple.eos_token_id", int),
            "make_ngram_vocab_size_divisible_by": num_rows,
        }

    def restore_model(self, tensors: Views) -> None:
        super().restore_model(tensors)
        if self.ngram_layer is not None and NGRAM_TABLE in tensors:
            name = f"{self.layer_prefix(self.ngram_layer)}ple.ple_embedding.ngram_embedding.weight"
            tensors[name] = tensors.pop(NGRAM_TABLE)

    def restore_layer(self, index: int, tensors: Views) -> None:
        super().restore_layer(index, tensors)
        rows = [self.count("hyper_connection.low_rank"), self.count("hyper_connection.count")]
        for residual in ("hc_attn", "hc_ffn"):
            if fused := tensors.pop(f"{residual}_down_inject.weight", None):
                down, inject = fused.split(rows)
                tensors |= {f"{residual}_down.weight": down, f"{residual}_inject.weight": inject}
        if queries := tensors.pop("indexer.q_proj.weight", None):
            keys = tensors.pop("indexer.k_proj.weight")
            tensors["indexer.qk_proj.weight"] = concatenate([queries, keys])
        if taps := tensors.get("ple_conv1d.weight"):
            tensors["ple_conv1d.weight"] = convolution_weight(taps)
        if fused := tensors.pop("nextn.eh_proj.weight", None):
            halves = fused.split([self.hidden_size] * 2, axis=1)
            tensors["nextn.e_proj.weight"], tensors["nextn.h_proj.weight"] = halves


FAMILIES = {"qwen4exp": Qwen4Exp}
