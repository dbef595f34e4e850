"""Describes the notations, other than JSON, in which models write a call's arguments."""

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from stoker.text.json_text import json_string

# A key stands without quotes if it matches this. Grammars use the same regex.
BARE_KEY = r"""[^\s=:,(){}\[\]<"'/`]([^\n=:,(){}\[\]<"']*[^\s=:,(){}\[\]<"'])?"""


class Notation(NamedTuple):
    """A list of arguments whose keys have no quotes. JSON is valid for any value inside it.

    The examples are those of `pythonic` and then of `gemma4`.
    """

    opening: str  # `(`; `{`
    closing: str  # `)`; `}`
    key_end: str  # `=`; `:`
    separator: str  # `, `; `,`
    # A string stands between two of these with no escapes, and the keys of nested objects have no
    # quotes either. If this is empty, strings and keys inside a value are JSON's.
    raw_quote: str = ""
    python_words: bool = False  # `True`, `False` and `None` replace JSON's words
    sorts_keys: bool = False  # the model learnt keys in alphabetical order, and not the schema's

    def in_order(self, keys: Iterable[str]) -> list[str]:
        return sorted(keys, key=str.lower) if self.sorts_keys else list(keys)

    def write_key(self, key: str, *, is_nested: bool) -> str:
        """Returns the key and what follows it, up to its value."""
        if is_nested and not self.raw_quote:
            return f"{json_string(key)}: "
        return (key if re.fullmatch(BARE_KEY, key) else json_string(key)) + self.key_end

    def write_arguments(self, arguments: Mapping[str, Any]) -> str:
        return self.opening + self._write_members(arguments, is_nested=False) + self.closing

    def write_value(self, value: Any) -> str:
        if isinstance(value, Mapping):
            return "{" + self._write_members(value, is_nested=True) + "}"
        if isinstance(value, list | tuple):
            return "[" + self.separator.join(map(self.write_value, value)) + "]"
        if isinstance(value, str) and self.raw_quote and self.raw_quote not in value:
            return self.raw_quote + value + self.raw_quote
        if self.python_words and (value is None or isinstance(value, bool)):
            return str(value)
        return json.dumps(value, ensure_ascii=False)

    def _write_members(self, members: Mapping[str, Any], *, is_nested: bool) -> str:
        return self.separator.join(
            self.write_key(key, is_nested=is_nested) + self.write_value(members[key])
            for key in self.in_order(members)
        )
