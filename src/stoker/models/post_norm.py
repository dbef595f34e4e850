"""Decoder layers that normalise a sublayer's result before they add it to the hidden states."""

from stoker.layers.interface import FeedForward, ForwardBatch, Mixer
from stoker.manifest.builder import ManifestBuilder
from stoker.models.model import Hyperparameters
from stoker.ops.interface import Array, Ops


class PostNormLayer:
    """Computes x += norm(mixer(x)), and then x += norm(mlp(x))."""

    def __init__(
        self,
        builder: ManifestBuilder,
        name: str,
        hparams: Hyperparameters,
        *,
        mixer: Mixer,
        mlp: FeedForward,
    ) -> None:
        self.mixer = mixer
        self.post_mixer_norm = hparams.rms_norm(builder, f"{name}.post_attention_layernorm")
        self.mlp = mlp
        self.post_mlp_norm = hparams.rms_norm(builder, f"{name}.post_feedforward_layernorm")
        self._output = builder.scratch("sublayer output", hparams.hidden_size)

    def mix(self, ops: Ops, x: Array, batch: ForwardBatch) -> None:
        y = self.zeros(ops, len(x))
        self.mixer(ops, x, batch, add_to=y)
        ops.add(x, self.post_mixer_norm(ops, y, out=y))

    def feed_forward(self, ops: Ops, x: Array) -> None:
        y = self.zeros(ops, len(x))
        self.mlp(ops, x, add_to=y)
        ops.add(x, self.post_mlp_norm(ops, y, out=y))

    def zeros(self, ops: Ops, num_rows: int) -> Array:
        """A sublayer adds its result to a buffer, so it gets one that starts from zero."""
        y = self._output.rows(num_rows)
        ops.clear(y)
        return y


class SandwichNormLayer(PostNormLayer):
    """Computes x += norm(mixer(norm(x))), and then x += norm(mlp(norm(x)))."""

    def __init__(
        self,
        builder: ManifestBuilder,
        name: str,
        hparams: Hyperparameters,
        *,
        mixer: Mixer,
        mlp: FeedForward,
        post_norm_eps: float | None = None,  # of the norms after the sublayers, if it differs
    ) -> None:
        after = hparams if post_norm_eps is None else hparams._replace(norm_eps=post_norm_eps)
        super().__init__(builder, name, after, mixer=mixer, mlp=mlp)
        self.mixer_norm = hparams.rms_norm(builder, f"{name}.input_layernorm", "normed")
        self.mlp_norm = hparams.rms_norm(builder, f"{name}.pre_feedforward_layernorm", "normed")

    def mix(self, ops: Ops, x: Array, batch: ForwardBatch) -> None:
        y = self.zeros(ops, len(x))
        self.mixer(ops, self.mixer_norm(ops, x), batch, add_to=y)
        ops.add(x, self.post_mixer_norm(ops, y, out=y))

    def feed_forward(self, ops: Ops, x: Array) -> None:
        y = self.zeros(ops, len(x))
        self.mlp(ops, self.mlp_norm(ops, x), add_to=y)
        ops.add(x, self.post_mlp_norm(ops, y, out=y))
