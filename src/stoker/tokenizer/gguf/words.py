"""What each name in `tokenizer.ggml.pre` means for a BPE vocabulary.

A GGUF file does not store the patterns that cut a text into words, but only a name for them.
llama.cpp approximates the classes of capital and small letters outside ASCII, which its regex
engine lacks. These patterns have the true classes, with which the models were trained.
"""

from typing import NamedTuple

from stoker.tokenizer.tiktoken import kimi_words


class Words(NamedTuple):
    patterns: tuple[str, ...]  # Each one cuts the pieces that those before it have left.
    ignore_merges: bool = False  # A word that is a token is taken whole.
    adds_bos: bool = False  # in a file that does not say
    # If not, tokens are spelt as in SentencePiece, with a token such as <0x0A> for each byte.
    is_byte_level: bool = True


_CONTRACTION = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"  # the space or the mark that a word may begin with
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_DIGIT = r"\p{N}"
_THREE_DIGITS = r"\p{N}{1,3}"
_THOUSANDS = r"\p{N}{1,3}(?=(?:\p{N}{3})*(?!\p{N}))|\p{N}{1,2}"  # in threes from a number's end
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)"
_HAN_AND_KANA = "[\u4e00-\u9fa5\u3040-\u30ff]+"
_HAN_AND_HANGUL = "[\u0800-\u9fa5\uac00-\ud7ff]+"  # with the scripts that lie before Han


def _gpt4(numbers: str, letters: str = r"\p{L}", contraction: str = _CONTRACTION) -> str:
    symbols = rf" ?[^\s{letters}\p{{N}}]+[\r\n]*"
    return "|".join(filter(None, [contraction, f"{_LEAD}[{letters}]+", numbers, symbols, _SPACES]))


def _gpt4o(numbers: str, ending: str = f"{_CONTRACTION}?") -> str:
    """Returns a pattern that also ends a word where small letters give way to a capital."""
    upper = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
    lower = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
    words = [f"{_LEAD}{upper}*{lower}+{ending}", f"{_LEAD}{upper}+{lower}*{ending}"]
    return "|".join([*words, numbers, r" ?[^\s\p{L}\p{N}]+[\r\n/]*", _SPACES])


_DEEPSEEK_V3 = "|".join(
    [
        r"[!-/:-@\[-`{-~][A-Za-z]+",
        r"[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+",
        r" ?[\p{P}\p{S}]+[\r\n]*",
        _SPACES,
    ]
)
_DEEPSEEK_LLM = (
    r"[\r\n]",
    r"\s?[\p{Lu}\p{Ll}\p{Lt}]+",
    "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+",
    r"\s+\z",
    _HAN_AND_HANGUL,
    r"\p{N}+",
)
_SEED_CODER = "|".join(
    [_CONTRACTION, rf"{_LEAD}\p{{L}}+", _DIGIT, r" ?[^\s\p{L}\p{N}\r\n]+", _SPACES]
)
_CLAUSE = " ?[^(\\s|.,!?\u2026\u3002\uff0c\u3001\u0964\u06d4\u060c)]+"

_WORDS_OF_NAMES = {
    "default": Words((r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}")),
    "falcon": Words((r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9]{3}")),
    "gpt-2 phi-2 olmo mpt jais modern-bert roberta-bpe granite-docling trillion exaone4 gigachat "
    "a.x-4.0 mellum jina-es jina-de jina-v1-en jina-v2-es jina-v2-de jina-v2-code": Words((_GPT2,)),
    "smollm starcoder refact command-r codeshell exaone minerva-7b mellum2": Words((_DIGIT, _GPT2)),
    "llama-bpe llama3 llama-v3 lfm2 falcon3 falcon-h1 midm-2.0 jina-v5-nano": Words(
        (_gpt4(_THREE_DIGITS),), ignore_merges=True, adds_bos=True
    ),
    "dbrx smaug-bpe chatglm-bpe": Words((_gpt4(_THREE_DIGITS),)),
    "glm4 glm5": Words((_gpt4(_THREE_DIGITS),), ignore_merges=True),
    "minicpm5": Words((_THREE_DIGITS, _gpt4(r"\p{N}+")), ignore_merges=True),
    "qwen2 deepseek-r1-qwen megrez kormo f2llmv2 domyn-edge stablelm2 hunyuan solar-open "
    "grok-2": Words((_gpt4(_DIGIT),)),
    "qwen35": Words((_gpt4(_DIGIT, letters=r"\p{L}\p{M}"),)),
    "laguna": Words((r"[^\n]+|\n+", _gpt4(_DIGIT))),
    "ufakzeka": Words((_gpt4(_DIGIT, contraction=""),)),
    "seed-coder": Words((_SEED_CODER,)),
    "gpt-4o llama4 minimax-m2 kanana2 talkie": Words((_gpt4o(_THREE_DIGITS),)),
    "granite-embed-multi-97m": Words((_gpt4o(_THREE_DIGITS),), ignore_merges=True),
    "tekken pixtral nemotron-3.5-embed": Words(
        (_gpt4o(_DIGIT, ending=""),), ignore_merges=True, adds_bos=True
    ),
    "tekken-num3": Words((_gpt4o(_THOUSANDS, ending=""),), ignore_merges=True, adds_bos=True),
    "kimi-k2": Words((kimi_words(),)),
    "deepseek-v3 joyai-llm hunyuan-dense": Words((_THREE_DIGITS, _HAN_AND_KANA, _DEEPSEEK_V3)),
    "deepseek-llm": Words(_DEEPSEEK_LLM),
    "deepseek-coder": Words((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _HAN_AND_HANGUL, _DIGIT)),
    "poro-chat bloom gpt3-finnish": Words((_CLAUSE,)),
    "viking": Words((_CLAUSE, _DIGIT)),
    "superbpe": Words((r"\p{N}+", _THOUSANDS)),
    "gemma4 granite-embed-multi-311m sarvam-moe domyn-small mmbert": Words((), is_byte_level=False),
}
WORDS = {name: words for names, words in _WORDS_OF_NAMES.items() for name in names.split()}
