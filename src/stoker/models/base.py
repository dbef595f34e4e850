"""What every language model has: a table, a stack of layers, a final norm and a head."""

from abc import ABC, abstractmethod

from stoker.layers.basic import RmsNorm
from stoker.layers.vocabulary import VocabParallelEmbedding
from stoker.models.config.common import ModelConfig
from stoker.ops.interface import Array, Batch, Ops
from stoker.weights.blueprint import Blueprint


class Model(ABC):
    """A step is `embed`, `transform` and, for the rows that need them, `logits`.

    Only the head reads what the last layer's MLP adds, so that MLP runs with the head, on its few
    rows. Under a pipeline the two are on different stages, and it runs with its layer.
    """

    def __init__(
        self, plan: Blueprint, config: ModelConfig, *, streams: int = 1, centred: bool = False
    ) -> None:
        width = config.hidden_size
        self.config, self.last_mlp_waits = config, plan.split.stages == 1
        self.state_width = streams * width  # of the hidden states
        # A checkpoint with a vision tower nests its language model.
        nests = ("model.language_model", "model.text_model")
        self.root = next((nest for nest in nests if f"{nest}.norm.weight" in plan.stored), "model")
        with plan.held_if(plan.split.stage == 0):  # a pipeline is a ring, and ends where it began
            table, tied = f"{self.root}.embed_tokens", config.tie_word_embeddings
            self.vocabulary = VocabParallelEmbedding(
                plan, table, config.vocab_size, width, tied=tied
            )
            eps = config.rms_norm_eps
            self.norm = RmsNorm(plan, f"{self.root}.norm", width, eps, centred=centred)
        self.hidden = plan.scratch("residual", self.state_width)
        plan.skip(r".*\.rotary_emb\.inv_freq")  # older exports store this derived buffer
        plan.skip(
            r".*\.self_attn\.(\w+\.)?(q|k|v|kv)_scale"
        )  # an FP8 cache here needs no calibration

    def embed(self, ops: Ops, tokens: Array) -> None:
        """Starts the hidden states: every stream as a copy of the embedding."""
        x, width = self.hidden[: tokens.shape[0]], self.config.hidden_size
        for first in range(0, self.state_width, width):
            stream = x[:, first : first + width]
            self.vocabulary.embed(ops, stream, tokens, self.config.embedding_multiplier)

    def replace_embeddings(self, first_row: int, features: Array) -> None:
        rows, width = features.shape
        self.hidden[first_row : first_row + rows].reshape(rows, -1, width)[:] = features[:, None]

    @abstractmethod
    def transform(self, ops: Ops, x: Array, batch: Batch) -> None:
        """Runs this stage's layers on the hidden states, in place."""

    def output(self, ops: Ops, x: Array) -> Array:
        """What the head reads, made in the first columns of the hidden states."""
        return self.norm(ops, x, x)

    def logits(self, ops: Ops, out: Array, x: Array) -> None:
        """Overwrites `x`."""
        self.vocabulary.logits(ops, out, self.output(ops, x), 1 / self.config.logits_scaling)
