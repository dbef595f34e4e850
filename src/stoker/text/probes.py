"""What a chat template can show, found by trying it. Its source alone does not tell."""

import re
from functools import cache, cached_property
from typing import Any

import jinja2

from stoker.text.turns import Turn

_TEXT, _OTHER = "f0e1d2c3", "b4a59687"  # words that no template holds
_CALL_ID = "a1b2c3d4e"


class Abilities:
    def __init__(self, template: jinja2.Template, variables: dict[str, Any]) -> None:
        self._template, self._variables = template, variables
        self.shown = cache(self._shown)

    def takes_lists(self, role: str) -> bool:
        return _TEXT in self.shown(role, "text")

    def takes_strings(self, role: str) -> bool:
        return _TEXT in self.shown(role, "string")

    @cached_property
    def shows_calls(self) -> bool:
        return _TEXT in self._try(self._turn("user"), self._calling(_TEXT), self._turn("tool"))

    @cached_property
    def shows_results(self) -> bool:
        return self.takes_strings("tool") or self.takes_lists("tool")

    @cached_property
    def shows_late_system(self) -> bool:
        """In its place, that is. To hoist it to the top would spoil the cached prefix."""
        turns = [("user", _OTHER), ("assistant", "."), ("system", _TEXT), ("user", ".")]
        text = self._try(*(self._turn(*each) for each in turns))
        return 0 <= text.find(_OTHER) < text.find(_TEXT)

    def _shown(self, role: str, form: str) -> str:
        """The prompt for one message of a role, whose content is a string, text or an image."""
        parts = {"text": [{"type": "text", "text": _TEXT}], "image": [{"type": "image"}]}
        turn = {"role": role, "content": parts.get(form, _TEXT), "tool_call_id": _CALL_ID}
        if role == "user":
            return self._try(turn)
        if role == "system":
            return self._try(turn, self._turn("user"))
        return self._try(
            self._turn("user"), *([self._calling("f")] if role == "tool" else []), turn
        )

    def _turn(self, role: str, text: str = ".") -> Turn:
        content = text if self.takes_strings("user") else [{"type": "text", "text": text}]
        return {"role": role, "content": content, "tool_call_id": _CALL_ID}

    def _calling(self, name: str) -> Turn:
        call = {"id": _CALL_ID, "type": "function", "function": {"name": name, "arguments": {}}}
        return self._turn("assistant", "") | {"tool_calls": [call]}

    def _try(self, *messages: Turn) -> str:
        """Nothing, if the template fails or prints the list of parts itself."""
        try:
            text = self._template.render(self._variables | {"messages": list(messages)})
        except Exception:
            return ""
        return "" if re.search(r"""["']type["']: ["'](text|image)""", text) else text
