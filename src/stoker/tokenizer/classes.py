"""What the `tokenizer_class` in tokenizer_config.json changes about a tokenizer.json.

For some classes transformers keeps only the file's vocabulary and merges, and makes the steps that
come before them from tokenizer_config.json. vLLM gets its ids that way, so Stoker does too.
"""

import json
from typing import Any

from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from stoker.models.registry import architecture_of_type
from stoker.tokenizer.wordpiece import apply_bert_settings

SPACE = "\u2581"  # SentencePiece's spelling of a space


def _qwen_words(letters: str) -> str:
    """Returns these classes' pattern for cutting text into words, which are made of `letters`."""
    contractions = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
    word = rf"[^\r\n\p{{L}}\p{{N}}]?[{letters}]+"
    symbols = rf" ?[^\s{letters}\p{{N}}]+[\r\n]*"
    return "|".join([contractions, word, r"\p{N}", symbols, r"\s*[\r\n]+", r"\s+(?!\S)", r"\s+"])


_QWEN_WORDS = {
    "Qwen2Tokenizer": _qwen_words(r"\p{L}"),
    "Qwen3_5Tokenizer": _qwen_words(r"\p{L}\p{M}"),
}


def apply_class(
    backend: Tokenizer, config: dict[str, Any], model_config: dict[str, Any]
) -> Tokenizer:
    """`config` is tokenizer_config.json, and `model_config` the config.json beside it.

    A file whose vocabulary is not of its class's kind stays as it is, since the class's steps would
    then lose text.
    """
    name = _class_name(config, model_config)
    add_prefix_space = config.get("add_prefix_space")
    if name == "BertTokenizer":
        apply_bert_settings(backend, config)
    elif name == "XLMRobertaTokenizer" and isinstance(backend.model, models.Unigram):
        scheme = "never" if add_prefix_space is False else "always"
        spaces = [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace(SPACE, scheme)]
        backend.pre_tokenizer = pre_tokenizers.Sequence(spaces)
    if not isinstance(backend.model, models.BPE):
        return backend
    steps = _pre_tokenizer_steps(backend)
    byte_level = [step for step in steps if step["type"] == "ByteLevel"]
    if name in ("LlamaTokenizer", "CodeLlamaTokenizer") and not byte_level:
        every_piece = name == "LlamaTokenizer" and bool(config.get("legacy"))
        return _sentencepiece(backend, add_prefix_space is not False, every_piece)
    if name in _QWEN_WORDS and byte_level:
        backend.normalizer = normalizers.NFC()
        words = pre_tokenizers.Split(Regex(_QWEN_WORDS[name]), "isolated")
        as_bytes = pre_tokenizers.ByteLevel(bool(add_prefix_space), use_regex=False)
        backend.pre_tokenizer = pre_tokenizers.Sequence([words, as_bytes])
    elif name in ("GPT2Tokenizer", "GPTNeoXTokenizer", "RobertaTokenizer") and byte_level:
        # transformers also drops the file's other steps, such as the one that splits SmolLM's
        # digits. The model was trained with those, so they stay.
        _step(backend, steps.index(byte_level[0])).add_prefix_space = bool(add_prefix_space)
    return backend


def _class_name(config: dict[str, Any], model_config: dict[str, Any]) -> str | None:
    architecture = architecture_of_type(str(model_config.get("model_type")))
    if architecture and architecture.tokenizer_class:
        return architecture.tokenizer_class
    if stated := config.get("tokenizer_class") or model_config.get("tokenizer_class"):
        return str(stated).removesuffix("Fast")
    return architecture.default_tokenizer_class if architecture else None


def _sentencepiece(old: Tokenizer, add_prefix_space: bool, every_piece: bool) -> Tokenizer:
    """Older files put a space after every added token, which is right only under `legacy`.

    `every_piece` keeps that. Otherwise only the start of the text gets the space.
    """
    new = Tokenizer(old.model)
    new.model.byte_fallback = new.model.fuse_unk = True
    scheme = "never" if not add_prefix_space else "always" if every_piece else "first"
    new.pre_tokenizer = pre_tokenizers.Metaspace(SPACE, scheme, split=False)
    steps = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if add_prefix_space:
        steps.append(decoders.Strip(" ", left=1))
    new.decoder = decoders.Sequence(steps)
    if old.post_processor is not None:
        new.post_processor = old.post_processor
    # These are added afresh, because the old ones are matched as the old normaliser spelt them.
    new.add_tokens([token for _, token in sorted(old.get_added_tokens_decoder().items())])
    return new


def _pre_tokenizer_steps(backend: Tokenizer) -> list[dict[str, Any]]:
    if backend.pre_tokenizer is None:
        return []
    state = json.loads(backend.pre_tokenizer.__getstate__())
    return list(state.get("pretokenizers", [state]))


def _step(backend: Tokenizer, index: int) -> Any:
    whole = backend.pre_tokenizer
    return whole[index] if isinstance(whole, pre_tokenizers.Sequence) else whole
