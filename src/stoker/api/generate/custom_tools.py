"""Supports OpenAI's custom tools, which take free text in place of JSON arguments.

The model calls such a tool as a function with one string parameter, `input`.
"""

import re

from stoker.text.json_text import parse_arguments, parse_json

_INPUT_START = re.compile(r'\{\s*"input"\s*:\s*"')
# This matches a JSON string's content up to its closing quote, or to an escape that is not whole. A
# high surrogate is whole only together with the escape after it.
_WHOLE_CHARACTERS = re.compile(
    r'(?i)(?:[^"\\]|\\["\\/bfnrt]|\\ud[89ab]\w\w\\u\w{4}|\\u(?!d[89ab])\w{4})*+'
)


class CustomInputDecoder:
    """Extracts one call's input from its JSON arguments as they arrive."""

    def __init__(self) -> None:
        self._undecoded = ""  # arguments that have not become input yet
        self._in_input = False

    def feed(self, arguments: str) -> str:
        """Returns the next part of the input. It holds back an escape that is not whole."""
        self._undecoded += arguments
        if not self._in_input:
            if not (start := _INPUT_START.match(self._undecoded)):
                return ""
            self._in_input = True
            self._undecoded = self._undecoded[start.end() :]
        whole = _WHOLE_CHARACTERS.match(self._undecoded)
        assert whole
        try:
            text = str(parse_json(f'"{whole[0]}"'))
        except ValueError:
            return ""
        self._undecoded = self._undecoded[whole.end() :]
        return text

    def finish(self) -> str:
        """Returns the rest, which is all of the input if the arguments began with another key."""
        if self._in_input:
            return ""
        arguments = parse_arguments(self._undecoded)
        first_value = next(iter(arguments.values()), "")
        value = arguments.get("input", first_value)
        return value if isinstance(value, str) else self._undecoded
