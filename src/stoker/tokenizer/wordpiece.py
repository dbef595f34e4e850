"""Makes BERT's tokenizer from vocab.txt, which is all that many of its fine-tunes have."""

from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from stoker.contract.errors import StartupError, short_repr
from stoker.contract.files import read_text

# transformers gives these names to a BERT tokenizer whose files state no others.
USUAL_TOKENS = {
    f"{name}_token": f"[{name.upper()}]" for name in ("unk", "sep", "pad", "cls", "mask")
}


def read_wordpiece(path: Path, config: dict[str, Any]) -> Tokenizer:
    """`config` is tokenizer_config.json. A line's number in the file is its token's id."""
    stated_class = str(config.get("tokenizer_class") or "BertTokenizer")
    if stated_class.removesuffix("Fast") != "BertTokenizer":
        raise StartupError(f"{path} is read only for BertTokenizer, not {short_repr(stated_class)}")
    lines = read_text(path).removesuffix("\n").split("\n")
    vocabulary = {token: token_id for token_id, token in enumerate(lines)}

    def token(name: str) -> tuple[str, int]:
        stated = config.get(name) or USUAL_TOKENS[name]
        content = str(stated.get("content") if isinstance(stated, dict) else stated)
        if content not in vocabulary:
            raise StartupError(f"{path} lacks its {name} {short_repr(content)}")
        return content, vocabulary[content]

    backend = Tokenizer(models.WordPiece(vocabulary, unk_token=token("unk_token")[0]))
    backend.normalizer = normalizers.BertNormalizer()
    apply_bert_settings(backend, config)
    backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    backend.post_processor = processors.BertProcessing(token("sep_token"), token("cls_token"))
    backend.decoder = decoders.WordPiece()
    backend.add_special_tokens([each for each in USUAL_TOKENS.values() if each in vocabulary])
    return backend


def apply_bert_settings(backend: Tokenizer, config: dict[str, Any]) -> None:
    """As in transformers, what tokenizer_config.json states of case and accents comes first."""
    normalizer = backend.normalizer
    if not isinstance(normalizer, normalizers.BertNormalizer):
        return
    for name, attribute in (
        ("do_lower_case", "lowercase"),
        ("strip_accents", "strip_accents"),
        ("tokenize_chinese_chars", "handle_chinese_chars"),
    ):
        if isinstance(config.get(name), bool):
            setattr(normalizer, attribute, config[name])
