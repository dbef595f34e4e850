"""Multi-token prediction: the extra layer that GLM-5.3 and the hybrid Qwens ship for drafting.

From the model's last hidden state at one position and the token at the next, it predicts the token
after that. Its own output then serves as the hidden state for a further guess.
"""

from abc import abstractmethod

from msgspec.structs import replace

from stoker.contract.errors import StartupError
from stoker.layers.basic import Linear, RmsNorm, columns
from stoker.models import decoder, glm
from stoker.models.base import Model
from stoker.models.config.decoder import DecoderConfig
from stoker.models.config.glm import GlmConfig
from stoker.ops.interface import Array, Batch, Ops
from stoker.weights.blueprint import Blueprint


class Mtp(Model):
    """It borrows the trunk's table and head. A step begins with `take_trunk` or `take_own`."""

    blank_start = False  # whether the row at position 0 gets zeros for its embedding

    def __init__(
        self, plan: Blueprint, trunk: Model, join: str, norms: list[str], *, centred: bool = False
    ) -> None:
        """`norms` are those of the embedding, of the hidden state and of the output."""
        self.trunk, self.config, self.vocabulary = trunk, trunk.config, trunk.vocabulary
        width = self.state_width = trunk.config.hidden_size
        self.embedding_norm, self.hidden_norm, self.norm = (
            RmsNorm(plan, name, width, trunk.config.rms_norm_eps, centred=centred) for name in norms
        )
        self.join = Linear(plan, {join: width}, 2 * width, coarsest="int8")
        self.hidden = plan.scratch("residual", width)
        self.taken = plan.scratch("taken", trunk.state_width)
        self.joined = plan.scratch("joined", 2 * width)
        plan.skip(".*")  # the trunk accounts for the rest

    def take_trunk(self, ops: Ops, sources: Array) -> None:
        taken = self.taken[: sources.shape[0]]
        ops.gather(taken, self.trunk.hidden.value, sources)
        self.trunk.output(ops, taken)

    def take_own(self, ops: Ops, sources: Array) -> None:
        taken = self.taken[: sources.shape[0]]
        ops.gather(taken[:, : self.state_width], self.hidden.value, sources)

    def transform(self, ops: Ops, x: Array, batch: Batch) -> None:
        joined, taken = self.joined[: x.shape[0]], self.taken[: x.shape[0]]
        left, right = columns(joined, self.state_width)
        self.embedding_norm(ops, left, x)
        self.hidden_norm(ops, right, taken[:, : self.state_width])
        self.run_layer(ops, self.join(ops, x, joined), batch)
        self.norm(ops, x, x)

    def output(self, ops: Ops, x: Array) -> Array:
        return x

    @abstractmethod
    def run_layer(self, ops: Ops, x: Array, batch: Batch) -> None: ...


class QwenMtp(Mtp):
    def __init__(self, plan: Blueprint, trunk: decoder.Decoder, config: DecoderConfig) -> None:
        norms = ["mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.norm"]
        super().__init__(plan, trunk, "mtp.fc", norms, centred=True)
        config = replace(config, layer_types=("full_attention",))
        self.layer = decoder.Layer(plan, config, "mtp.layers.0", 0)
        self.frequencies, self.amplitude = trunk.frequencies, trunk.amplitude
        self.angles = plan.scratch("angles", config.rotated_dim)

    def run_layer(self, ops: Ops, x: Array, batch: Batch) -> None:
        angles = self.angles[: x.shape[0]]
        ops.rope_angles(angles, batch.positions, self.frequencies.value, self.amplitude)
        self.layer.attend(ops, x, batch, angles)
        self.layer.run_mlp(ops, x)


class GlmMtp(Mtp):
    """A sparse-attention layer with experts, on an ordinary residual of one stream."""

    blank_start = True

    def __init__(self, plan: Blueprint, trunk: Model, config: GlmConfig, name: str) -> None:
        norms = [f"{name}.enorm", f"{name}.hnorm", f"{name}.shared_head.norm"]
        super().__init__(plan, trunk, f"{name}.eh_proj", norms)
        width, eps = config.hidden_size, config.rms_norm_eps
        config = replace(
            config, layer_types=(), indexer_types=("full",), mlp_layer_types=("sparse",)
        )
        self.attention_norm = RmsNorm(plan, f"{name}.input_layernorm", width, eps)
        self.attention = glm.attention(plan, config, f"{name}.self_attn", 0)
        self.mlp_norm = RmsNorm(plan, f"{name}.post_attention_layernorm", width, eps)
        self.mlp = glm.mlp(plan, config, f"{name}.mlp", 0)
        self.normed = plan.scratch("normed", width)

    def run_layer(self, ops: Ops, x: Array, batch: Batch) -> None:
        normed = self.normed[: x.shape[0]]
        self.attention.add_to(ops, x, self.attention_norm(ops, normed, x), batch)
        self.mlp.add_to(ops, x, self.mlp_norm(ops, normed, x))


def mtp_layer(plan: Blueprint, trunk: Model) -> Mtp:
    config = trunk.config
    after_last = f"{trunk.root}.layers.{config.num_hidden_layers}"
    if isinstance(config, GlmConfig) and plan.holds(f"{after_last}.eh_proj"):
        return GlmMtp(plan, trunk, config, after_last)
    if isinstance(trunk, decoder.Decoder) and plan.holds("mtp.fc"):
        assert isinstance(config, DecoderConfig)
        return QwenMtp(plan, trunk, config)
    raise StartupError(
        'this checkpoint has no multi-token prediction layer; the method "ngram" needs none'
    )
