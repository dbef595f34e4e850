"""A custom tool takes free text. The model calls it as a function with one string, `input`."""

import re

from stoker.text.json_text import parse_arguments, parse_json

_INPUT_BEGINS = re.compile(r'\{\s*"input"\s*:\s*"')
_WHOLE_CHARACTERS = re.compile(
    r'(?i)(?:[^"\\]|\\["\\/bfnrt]|\\ud[89ab]\w\w\\u\w{4}|\\u(?!d[89ab])\w{4})*+'
)


class CustomInput:
    """Decodes one call's input as its JSON arguments arrive. The parts join to the whole input."""

    def __init__(self) -> None:
        self._unread = ""  # arguments that have not become input yet
        self._in_input = False

    def feed(self, arguments: str) -> str:
        """The next part of the input. It holds back an escape that is not whole."""
        self._unread += arguments
        if not self._in_input:
            if not (begun := _INPUT_BEGINS.match(self._unread)):
                return ""
            self._in_input, self._unread = True, self._unread[begun.end() :]
        whole = _WHOLE_CHARACTERS.match(self._unread)
        assert whole
        try:
            text = str(parse_json(f'"{whole[0]}"'))
        except ValueError:
            return ""
        self._unread = self._unread[whole.end() :]
        return text

    def finish(self) -> str:
        """The last part, which is all of the input if the model wrote other arguments than it."""
        if self._in_input:
            return ""
        arguments = parse_arguments(self._unread)
        given = arguments.get("input", next(iter(arguments.values()), ""))
        return given if isinstance(given, str) else self._unread
