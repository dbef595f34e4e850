"""What every family's config has, and the record by which a family makes itself known."""

from collections.abc import Callable, Mapping
from typing import ClassVar, NamedTuple, Self

import msgspec

from stoker.contract.pooling import PoolingModel
from stoker.manifest.builder import ManifestBuilder
from stoker.models.fields import AllowedValues, Count, Json, check_allowed, without_nulls
from stoker.models.model import Hyperparameters, Model
from stoker.models.mtp import MtpNetwork
from stoker.models.vision.tower import VisionConfig
from stoker.weights.schemes import Scheme

# transformers' name for a tokenizer.json that is used as it is.
PLAIN_TOKENIZER = "TokenizersBackend"

_ALLOWED_IN_EVERY_FAMILY: AllowedValues = {"is_causal": (True,), "per_layer_config": ({},)}
_DERIVED_FIELDS = (
    "sliding_window",
    "rope",
    "ropes",
    "vision",
    "vision_class",
    "is_from_gguf",
    "schemes",
    "calibrates_another_cache",
    "pooling",
)


class ModelConfig(msgspec.Struct, kw_only=True):
    """A language model's config, which also knows how to build that model.

    A family declares the fields that it reads, under config.json's names and with transformers'
    defaults. Any other field of the file is ignored.
    """

    vocab_size: Count
    hidden_size: Count
    intermediate_size: Count
    num_hidden_layers: Count
    num_attention_heads: Count
    max_position_embeddings: Count
    rms_norm_eps: float = 1e-6
    tie_word_embeddings: bool = False

    # These are derived, and not copied from the file.
    sliding_window: int | None = None  # in tokens, if any layer has one
    vision: VisionConfig | None = None  # None under `--language-model-only` too
    # This is set whenever the checkpoint has a tower, since it knows the names of its tensors.
    vision_class: type[VisionConfig] | None = None
    is_from_gguf: bool = False  # so it may have been parted from a tower
    schemes: tuple[Scheme, ...] = ()  # of quantisation
    calibrates_another_cache: bool = False  # so any stored KV scales do not suit an FP8 one
    pooling: PoolingModel | None = None  # None if the model generates

    is_encoder: ClassVar[bool] = False  # true for an `EncoderConfig`
    hidden_acts: ClassVar[tuple[str, ...]] = ("silu", "swish")  # names of the MLP's activation
    allowed_values: ClassVar[AllowedValues] = {}
    field_aliases: ClassVar[Mapping[str, str]] = {}  # from an alias to its field; the alias wins
    # Parts of stored tensors' names, each with what replaces it.
    tensor_renames: ClassVar[Mapping[str, str]] = {}

    @classmethod
    def read(cls, raw: Json) -> Self:
        """Reads and checks the language model's part of config.json."""
        check_allowed(raw, {"hidden_act": cls.hidden_acts})
        unread = _ALLOWED_IN_EVERY_FAMILY.keys() - set(cls.__struct_fields__)
        allowed = {name: _ALLOWED_IN_EVERY_FAMILY[name] for name in sorted(unread)}
        check_allowed(raw, {**allowed, **cls.allowed_values})
        fields = without_nulls(raw)
        for alias, name in cls.field_aliases.items():
            if alias in fields:
                fields[name] = fields[alias]
        for name in _DERIVED_FIELDS:
            fields.pop(name, None)
        config = msgspec.convert(fields, cls, strict=False)
        config.complete(raw)
        return config

    def complete(self, raw: Json) -> None:
        """Derives the remaining fields, and refuses values that do not go together."""

    def set_vision(self, vision: VisionConfig) -> None:
        """Learns of the tower, whose config is read after this one."""
        self.vision = vision

    def set_max_model_len(self, length: int) -> None:
        """Learns of `--max-model-len`, if that is given."""

    def build(self, builder: ManifestBuilder) -> Model:
        raise NotImplementedError

    def build_mtp(self, builder: ManifestBuilder, model: Model) -> MtpNetwork | None:
        """Returns the multi-token prediction layer, if the checkpoint has one."""
        return None

    @property
    def context_limit(self) -> int:
        return self.max_position_embeddings

    @property
    def default_max_model_len(self) -> int:
        """The context that is served without `--max-model-len`, if the cache can hold it."""
        trained_length = self.pooling and self.pooling.max_seq_length
        return min(self.context_limit, trained_length or self.context_limit)

    @property
    def images_see_ahead(self) -> bool:
        """Whether an image's tokens also attend to its later ones, through `LOOK_AHEAD`."""
        return False

    @property
    def hparams(self) -> Hyperparameters:
        return Hyperparameters(
            vocab_size=self.vocab_size,
            hidden_size=self.hidden_size,
            num_layers=self.num_hidden_layers,
            norm_eps=self.rms_norm_eps,
            tie_word_embeddings=self.tie_word_embeddings,
        )


class Architecture(NamedTuple):
    """A family's file lists these as `ARCHITECTURES`, one for each class that transformers has."""

    name: str  # as in config.json's `architectures`
    model_type: str
    read_config: Callable[[Json], ModelConfig]
    may_nest: bool = False  # the language model's fields may be in `text_config`
    vision: type[VisionConfig] | None = None
    # transformers uses the first of these whatever the tokenizer's files say, because they are
    # often wrong for this family. It uses the second where they name no class.
    tokenizer_class: str | None = None
    default_tokenizer_class: str | None = None
    # Objects in config.json that restate top-level fields, which an override must change too.
    # Each object's name maps top-level names to the names inside it.
    restated_fields: Mapping[str, Mapping[str, str]] = {}
