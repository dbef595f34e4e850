"""Pooling, which turns an input's hidden states into a vector or class scores, and makes no text.

`PoolingParams` is what a user asks for, and `PoolingSpec` is what a worker gets once the defaults
are filled in. `PoolingModel` says how the served model pools.
"""

from typing import Annotated, Any, Literal, Self, get_args

import msgspec

from stoker.contract.errors import RequestError, StartupError, short_repr
from stoker.contract.params import KnownFieldsOnly, number, token_ids

PoolingTask = Literal["embed", "classify", "token_embed", "token_classify"]
POOLING_TASKS: tuple[PoolingTask, ...] = get_args(PoolingTask)
EMBEDDING_TASKS = ("embed", "token_embed")
TOKEN_TASKS = ("token_embed", "token_classify")  # these give a row for each token

POOLING_PATHS = (
    "/v1/embeddings",
    "/v2/embed",
    "/pooling",
    "/classify",
    "/score",
    "/v1/score",
    "/rerank",
    "/v1/rerank",
    "/v2/rerank",
)

# vLLM has the first three, and the others are sentence-transformers' further modes.
SequencePooling = Literal["CLS", "LAST", "MEAN", "MAX", "MEAN_SQRT_LEN", "WEIGHTED_MEAN"]
TokenPooling = Literal["ALL", "STEP"]
ScoreActivation = Literal["identity", "sigmoid", "softmax", "tanh"]
DenseActivation = Literal["identity", "tanh", "relu", "gelu", "sigmoid", "silu"]

_Count = Annotated[int, msgspec.Meta(gt=0, lt=2**31)]
_Index = Annotated[int, msgspec.Meta(ge=0, lt=2**31)]
_Finite = Annotated[float, msgspec.Meta(ge=-1e30, le=1e30)]


class PoolingParams(msgspec.Struct, omit_defaults=True, metaclass=KnownFieldsOnly):
    """The options of a pooling request, with vLLM's names. None stands for the model's default."""

    use_activation: bool | None = None  # normalises an embedding, or makes logits probabilities
    dimensions: int | None = None  # cuts a Matryoshka embedding
    step_tag_id: int | None = None  # STEP pooling keeps only the rows of this token
    returned_token_ids: list[int] | None = None  # STEP pooling keeps only these columns
    task: PoolingTask | None = None
    skip_reading_prefix_cache: bool | None = None
    extra_kwargs: dict[str, Any] | None = None  # the options of `LLM.score`

    def __post_init__(self) -> None:
        for name in ("use_activation", "skip_reading_prefix_cache"):
            if (value := getattr(self, name)) not in (None, True, False):
                raise RequestError(f"{name} must be true or false, not {short_repr(value)}.", name)
        for name, lowest in (("dimensions", 1), ("step_tag_id", 0)):
            if (value := getattr(self, name)) is not None:
                setattr(self, name, number(name, value, int, lowest, 2**31 - 1))
        if self.returned_token_ids is not None:
            self.returned_token_ids = token_ids("returned_token_ids", self.returned_token_ids)
        if self.task is not None and self.task not in POOLING_TASKS:
            raise RequestError(
                f"task must be one of {', '.join(POOLING_TASKS)}, not {short_repr(self.task)}.",
                "task",
            )

    def clone(self) -> Self:
        """Returns a copy that is validated again, since callers may have assigned to fields."""
        return type(self)(**msgspec.structs.asdict(self))


class PoolerConfig(msgspec.Struct, kw_only=True, omit_defaults=True, forbid_unknown_fields=True):
    """The keys of `--pooler-config`. None leaves a choice to the model's files."""

    task: PoolingTask | None = None  # for requests that name none
    pooling_type: SequencePooling | TokenPooling | None = None  # sets one of the next two
    seq_pooling_type: SequencePooling | None = None
    tok_pooling_type: TokenPooling | None = None
    use_activation: bool | None = None
    dimensions: _Count | None = None
    # An input that is longer than the context is embedded in pieces, whose vectors are averaged.
    enable_chunked_processing: bool = False
    max_embed_len: _Count | None = None  # the most tokens in such an input
    # A classifier's logit x becomes (x - logit_mean) / logit_sigma, before the activation.
    logit_mean: _Finite | None = None
    logit_sigma: _Finite | None = None
    step_tag_id: _Index | None = None
    returned_token_ids: list[_Index] | None = None
    enable_flash_late_interaction: bool = True  # picks one of vLLM's kernels, and changes nothing


def read_pooler_config(given: dict[str, Any]) -> PoolerConfig:
    """Checks the setting, and moves `pooling_type` to the field that it stands for."""
    if "normalize" in given:
        raise StartupError("--pooler-config: normalize is now called use_activation")
    fields = {name: value for name, value in given.items() if value is not None}
    for name, value in fields.items():
        if name.endswith("pooling_type") and isinstance(value, str):
            fields[name] = value.upper()
    try:
        config = msgspec.convert(fields, PoolerConfig)
    except msgspec.ValidationError as error:
        raise StartupError(f"--pooler-config: {error}") from None
    if config.logit_sigma == 0:
        raise StartupError("--pooler-config: logit_sigma must not be 0")
    if kind := config.pooling_type:
        name = "tok_pooling_type" if kind in get_args(TokenPooling) else "seq_pooling_type"
        if getattr(config, name) not in (None, kind):
            raise StartupError(f"--pooler-config: pooling_type contradicts {name}")
        setattr(config, name, kind)
    return config


class DenseModule(msgspec.Struct, frozen=True, kw_only=True):
    """One of sentence-transformers' Dense modules, which follow the pooling."""

    path: str  # its folder within the model's, and the prefix of its tensors' names here
    in_features: int
    out_features: int
    bias: bool = True
    activation: DenseActivation = "tanh"

    @property
    def weights_file(self) -> str:
        return f"{self.path}/model.safetensors"


class PoolingModel(msgspec.Struct, frozen=True, kw_only=True):
    """How a model pools, by its files and the flags. `models/pooling/resolve.py` makes it."""

    tasks: tuple[PoolingTask, ...]  # the default comes first
    is_encoder: bool = False  # its tokens see later ones, so an input is computed in one step
    num_token_types: int = 0  # the rows of its table of token types, if it has one
    config: PoolerConfig = msgspec.field(default_factory=PoolerConfig)
    sequence_pooling: SequencePooling = "LAST"
    token_pooling: TokenPooling = "ALL"
    use_activation: bool = True  # the default of `embed` and `classify`

    # These describe an embedder.
    embedding_size: int = 0
    dense_modules: tuple[DenseModule, ...] = ()
    is_matryoshka: bool = False
    matryoshka_dimensions: tuple[int, ...] = ()  # if it is empty, any size is allowed

    # These describe a classifier.
    labels: tuple[str, ...] = ()  # one for each class
    score_activation: ScoreActivation = "softmax"
    # If there are any, the classes' logits are those of these tokens in the language model's head.
    # With two tokens and one label, the logit is the second's minus the first's.
    classifier_tokens: tuple[int, ...] = ()
    use_sep_token: bool = True  # whether the tokenizer joins a pair, or else plain concatenation

    # These say how text becomes an input.
    prompts: dict[str, str] = {}  # prefixes by name, such as "query"
    default_prompt_name: str | None = None
    include_prompt: bool = True  # whether such a prefix's tokens are pooled
    max_seq_length: int | None = None  # the default of `--max-model-len`
    do_lower_case: bool = False

    @property
    def task(self) -> PoolingTask:
        return self.tasks[0]

    @property
    def is_classifier(self) -> bool:
        return self.task not in EMBEDDING_TASKS

    @property
    def width(self) -> int:
        """The values in a vector, or in a token's row, before `dimensions` cuts it."""
        return len(self.labels) if self.is_classifier else self.embedding_size

    @property
    def how_to_use(self) -> str:
        """A sentence for the error of a request that the model cannot serve."""
        if not self.is_classifier:
            return "Use /v1/embeddings or /v1/rerank, or in Python embed or score."
        if "classify" not in self.tasks:
            return "Use /pooling, or in Python encode."
        if len(self.labels) == 1:
            return "Use /v1/rerank, /score or /classify, or in Python score or classify."
        return "Use /classify, or in Python classify."

    @property
    def summary(self) -> str:
        """A few words for the log and for `stoker plan`."""
        width = self.config.dimensions or self.width
        noun = "label(s)" if self.is_classifier else "dimensions"
        kind = self.token_pooling if self.task in TOKEN_TASKS else self.sequence_pooling
        activation = self.score_activation if self.is_classifier else "normalised"
        facts = [f"{width} {noun}", f"{kind} pooling"]
        if self.use_activation and activation != "identity":
            facts.append(activation)
        others = "".join(f"; also {task}" for task in self.tasks[1:])
        return f"{self.task} ({', '.join(facts)}){others}"

    def why_not_dimensions(self, dimensions: int) -> str | None:
        """Returns why an embedding cannot be cut to this size, or None if it can."""
        if not self.is_matryoshka:
            return (
                "this model does not support Matryoshka embeddings, so dimensions must be left "
                "out; if it was trained for them, start it with "
                """--hf-overrides '{"is_matryoshka": true}'"""
            )
        if self.matryoshka_dimensions and dimensions not in self.matryoshka_dimensions:
            sizes = list(self.matryoshka_dimensions)
            return f"this model only supports the Matryoshka dimensions {sizes}, not {dimensions}"
        if dimensions > self.embedding_size:
            return f"dimensions must be from 1 to {self.embedding_size}, not {dimensions}"
        return None


class PoolingSpec(msgspec.Struct, frozen=True, array_like=True):
    """What a worker is to compute for one input."""

    task: PoolingTask
    use_activation: bool = True
    dimensions: int | None = None
    step_tag_id: int | None = None
    returned_columns: tuple[int, ...] = ()  # all, if there are none
    reads_prefix_cache: bool = False  # true only if the last token's row is all that it needs
    token_types: bytes = b""  # a byte for each token; empty if all are of type 0
    first_pooled: int = 0  # the tokens before this position are a prefix that is not pooled


class Pooled(msgspec.Struct, array_like=True):
    """The result for one input."""

    data: bytes  # fp32, row after row, in the machine's byte order
    shape: tuple[int, ...]  # (width,), or (tokens, width) for a task in `TOKEN_TASKS`
