"""What every language model has: a table, a stack of layers, a final norm and a head."""

from abc import ABC, abstractmethod

from stoker.contract.errors import StartupError
from stoker.layers.basic import Linear, RmsNorm
from stoker.models.config.common import ModelConfig
from stoker.ops.interface import Array, Batch, Ops
from stoker.weights.blueprint import Blueprint
from stoker.weights.formats import is_quantised

HEAD = "lm_head"


class Model(ABC):
    """A step is `embed`, `transform` and, for the rows that need them, `logits`."""

    def __init__(
        self, plan: Blueprint, config: ModelConfig, *, streams: int = 1, centred: bool = False
    ) -> None:
        width, vocabulary = config.hidden_size, config.vocab_size
        self.config = config
        self.state_width = streams * width  # of the hidden states
        # A checkpoint with a vision tower nests its language model.
        nests = ("model.language_model", "model.text_model")
        self.root = next((nest for nest in nests if f"{nest}.norm.weight" in plan.stored), "model")
        table = f"{self.root}.embed_tokens"
        tied = config.tie_word_embeddings and _one_table(plan, table)
        if tied and not plan.holds(table) and plan.holds(HEAD):
            table = HEAD
        if any(
            f"{table}.{suffix}" in plan.stored for suffix in ("trellis", "g_idx", "weight_g_idx")
        ):
            raise StartupError(f"{table} is rotated or reordered, so it cannot embed tokens")
        self.table = Linear(plan, {table: vocabulary}, width, coarsest="int8")
        self.head = self.table if tied else Linear(plan, {HEAD: vocabulary}, width, coarsest="int8")
        self.norm = RmsNorm(plan, f"{self.root}.norm", width, config.rms_norm_eps, centred=centred)
        self.hidden = plan.scratch("residual", self.state_width)
        plan.skip(r".*\.rotary_emb\.inv_freq")  # older exports store this derived buffer
        plan.skip(
            r".*\.self_attn\.(\w+\.)?(q|k|v|kv)_scale"
        )  # an FP8 cache here needs no calibration
        if tied:
            plan.skip(r"lm_head\.weight")

    def embed(self, ops: Ops, tokens: Array) -> None:
        """Starts the hidden states: every stream as a copy of the embedding."""
        x, width = self.hidden[: tokens.shape[0]], self.config.hidden_size
        for first in range(0, self.state_width, width):
            stream = x[:, first : first + width]
            ops.embed(stream, tokens, self.table.matrix.value, self.config.embedding_multiplier)

    def replace_embeddings(self, first_row: int, features: Array) -> None:
        rows, width = features.shape
        self.hidden[first_row : first_row + rows].reshape(rows, -1, width)[:] = features[:, None]

    @abstractmethod
    def transform(self, ops: Ops, x: Array, batch: Batch, layers: slice = slice(None)) -> None:
        """Runs a range of layers on the hidden states, in place."""

    def logits(self, ops: Ops, out: Array, x: Array) -> None:
        """Overwrites `x`."""
        self.head(ops, out, self.norm(ops, x, x), 1 / self.config.logits_scaling)


def _one_table(plan: Blueprint, table: str) -> bool:
    """A tied checkpoint may keep either tensor or both. If they differ, both count, as they do in
    transformers: merged fine-tunes can look like that."""
    if not plan.holds(table) or not plan.holds(HEAD):
        return True
    if is_quantised(plan.stored, table) or is_quantised(plan.stored, HEAD):
        return False
    return plan.stored[f"{table}.weight"].equals(plan.stored[f"{HEAD}.weight"])
