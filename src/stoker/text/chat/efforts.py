"""Rounds a request's reasoning effort to a level that the chat template knows."""

import re
from functools import cache

from stoker.text.chat.probes import Abilities

# The levels of OpenAI's and Anthropic's dialects, from the lowest.
LEVELS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
_NO_LEVEL = "e3f4a5b6"


class Efforts:
    def __init__(self, source: str, abilities: Abilities) -> None:
        self._source = source
        self._abilities = abilities
        self._known = cache(self._find_levels)

    def rounded(self, effort: str) -> str:
        """The nearest known level, or the higher of two. A word that is no level is kept."""
        if effort not in LEVELS or "reasoning_effort" not in self._source:
            return effort
        wanted = LEVELS.index(effort)
        highest_first = reversed(self._known(thinking=effort != "none"))
        return min(highest_first, key=lambda each: abs(LEVELS.index(each) - wanted), default=effort)

    def _find_levels(self, *, thinking: bool) -> list[str]:
        """The levels that the template knows. The list is empty if it takes any word as meant."""
        prompts = {
            level: self._abilities.render_question(
                {"reasoning_effort": level, "enable_thinking": thinking}
            )
            for level in (*LEVELS, _NO_LEVEL)
        }
        fallback = prompts.pop(_NO_LEVEL)
        accepted = [level for level, prompt in prompts.items() if prompt is not None]
        if fallback is None:
            return accepted
        # The template treats every unknown word as its default level. It knows the levels that
        # change the prompt, and the default itself, whose name is in the prompt or in the source.
        alike = [level for level in accepted if prompts[level] == fallback]
        quoted = [level for level in alike if re.search(f"[\"']{level}[\"']", self._source)]
        printed = [level for level in quoted if re.search(rf"(?i)\b{level}\b", fallback)]
        if not (default := printed or quoted):
            return []
        return [level for level in accepted if level in default or level not in alike]
