"""The tokens that end a reply from a GGUF file.

The file states only one EOS id, where generation_config.json has a list. So, as in llama.cpp, the
other ends are recognised by their spelling.
"""

from collections.abc import Callable

from stoker.contract.model_files import ModelFiles
from stoker.tokenizer.tokenizer import Tokenizer

# The last three end a completion of code.
_STATED_ENDS = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")
# These end a reply whatever their type is, since early converters left some as ordinary tokens.
_TURN_ENDS = (
    *("<|eot_id|>", "<|eom_id|>", "<|eot|>", "<|im_end|>", "<|end|>", "<|return|>", "<|call|>"),
    *("<|endoftext|>", "<|end_of_text|>", "<end_of_turn>", "<end_of_utterance>", "<turn|>"),
    *("<|tool_response>", "<\uff5cend\u2581of\u2581sentence\uff5c>", "[EOT]", "[EOS]", "[e~["),
    *("<|fim_pad|>", "<|repo_name|>", "<|file_sep|>", "<|flush|>", "<|calls|>", "<eos>"),
)
# These end a reply only as control tokens. In Gemma's and Qwen's vocabularies, </s> is HTML.
_CONTROL_ENDS = ("</s>", "<EOT>", "<fim_pad>", "<fim-pad>", "<reponame>")
# Where one of these pairs ends a turn, as in gpt-oss and Solar Open, <|end|> ends only a message.
_HARMONY_ENDS = ({"<|return|>", "<|call|>"}, {"<|flush|>", "<|calls|>"})


def turn_ends(token_id: Callable[[str], int | None]) -> set[int]:
    """Returns the ids of the tokens whose spelling alone makes them ends."""
    ids = {text: token for text in _TURN_ENDS if (token := token_id(text)) is not None}
    if any(pair <= ids.keys() for pair in _HARMONY_ENDS):
        ids.pop("<|end|>", None)
    return set(ids.values())


def gguf_end_tokens(files: ModelFiles, tokenizer: Tokenizer) -> set[int]:
    """The tokenizer is the file's own, or that of `--tokenizer`."""
    assert files.gguf
    stated = (files.gguf.metadata.get(f"tokenizer.ggml.{name}_token_id") for name in _STATED_ENDS)
    controls = tokenizer.special_ids.intersection(map(tokenizer.token_id, _CONTROL_ENDS))
    ends = {token for token in stated if type(token) is int} | controls
    return ends | turn_ends(tokenizer.token_id)
