"""The tokens that end a reply from a GGUF file.

The file states only one EOS id, where generation_config.json has a list. So, as in llama.cpp, the
other ends are recognised by their spelling.
"""

from collections.abc import Callable, Container

from stoker.weights.gguf.container import Gguf

# The last three end a completion of code.
_STATED_ENDS = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")
# These end a reply whatever their type is, since early converters left some as ordinary tokens.
_TURN_ENDS = (
    *("<|eot_id|>", "<|eom_id|>", "<|eot|>", "<|im_end|>", "<|end|>", "<|return|>", "<|call|>"),
    *("<|endoftext|>", "<|end_of_text|>", "<end_of_turn>", "<end_of_utterance>", "<turn|>"),
    *("<|tool_response>", "<\uff5cend\u2581of\u2581sentence\uff5c>", "[EOT]", "[EOS]", "[e~["),
    *("<|fim_pad|>", "<|repo_name|>", "<|file_sep|>"),
)
# These end a reply only as control tokens. In Gemma's and Qwen's vocabularies, </s> is HTML.
_CONTROL_ENDS = ("</s>", "<eos>", "<EOT>", "<fim_pad>", "<fim-pad>", "<reponame>")


def turn_ends(token_id: Callable[[str], int | None]) -> set[int]:
    """Returns the ids of the tokens whose spelling alone makes them ends."""
    ids = {text: token for text in _TURN_ENDS if (token := token_id(text)) is not None}
    if "<|return|>" in ids and "<|call|>" in ids:  # In harmony, another message follows <|end|>.
        ids.pop("<|end|>", None)
    return set(ids.values())


def end_tokens(
    gguf: Gguf, token_id: Callable[[str], int | None], special_ids: Container[int]
) -> set[int]:
    """`token_id` and `special_ids` are those of the tokenizer in use, which may be another's."""
    stated = {gguf.get(f"tokenizer.ggml.{name}_token_id", int, -1) for name in _STATED_ENDS}
    found = (token for token in map(token_id, _CONTROL_ENDS) if token is not None)
    controls = {token for token in found if token in special_ids}
    return {token for token in stated if token >= 0} | turn_ends(token_id) | controls
