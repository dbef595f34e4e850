"""The policy for a lone surrogate, which is half of a UTF-16 pair and has no UTF-8 form.

JSON can spell one, as in `"\\ud83d"`. A JavaScript client sends that when it cuts a string inside
an emoji, and a model may write it in a tool call. Wherever the server parses JSON, it therefore
becomes U+FFFD. One in a string that Python code passes to `LLM` is the caller's own mistake, and
the tokenizer refuses it.
"""

import re
from typing import Any

SURROGATE = re.compile("[\ud800-\udfff]")


def replace_lone_surrogates(value: Any) -> Any:
    """Returns a copy of parsed JSON with U+FFFD for each surrogate, in keys as well as values.

    A JSON parser joins every whole pair into one character, so any surrogate that is left is lone.
    """
    match value:
        case str():
            return SURROGATE.sub("\ufffd", value)
        case list():
            return [replace_lone_surrogates(item) for item in value]
        case dict():
            return {
                replace_lone_surrogates(key): replace_lone_surrogates(item)
                for key, item in value.items()
            }
    return value
