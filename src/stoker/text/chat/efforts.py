"""Rounds a request's reasoning effort to a level that the chat template knows."""

import re
from collections.abc import Sequence
from functools import cache

from stoker.text.chat.probes import TemplateProbes

# These are the levels of OpenAI's and Anthropic's APIs, from the lowest.
LEVELS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")

_UNKNOWN_LEVEL = "e3f4a5b6"  # a word that is in no template


class EffortLevels:
    """The values of `reasoning_effort` that one template tells apart."""

    def __init__(self, source: str, probes: TemplateProbes) -> None:
        self._source = source
        self._probes = probes
        self._known_levels = cache(self._find_known_levels)

    def nearest(self, effort: str, *, among: Sequence[str] = ()) -> str:
        """Returns the nearest known level, or the higher of two. Other words are kept as given.

        `among` are the model's levels from the lowest, if they need not be found from the template.
        """
        if effort not in LEVELS or not (among or "reasoning_effort" in self._source):
            return effort

        def distance(level: str) -> int:
            return abs(LEVELS.index(level) - LEVELS.index(effort))

        highest_first = reversed(among or self._known_levels(thinking=effort != "none"))
        return min(highest_first, key=distance, default=effort)

    def _find_known_levels(self, *, thinking: bool) -> list[str]:
        """Returns the levels that the template knows, or none if it passes any word through."""
        prompts = {
            level: self._probes.render_user_turn(
                {"reasoning_effort": level, "enable_thinking": thinking}
            )
            for level in (*LEVELS, _UNKNOWN_LEVEL)
        }
        default_prompt = prompts.pop(_UNKNOWN_LEVEL)
        accepted = [level for level, prompt in prompts.items() if prompt is not None]
        if default_prompt is None:
            return accepted
        # The template treats every unknown word as its default level. It knows the levels that
        # change the prompt, and the default itself, whose name is in the prompt or in the source.
        ignored = [level for level in accepted if prompts[level] == default_prompt]
        in_source = [level for level in ignored if re.search(f"[\"']{level}[\"']", self._source)]
        in_prompt = [level for level in in_source if re.search(rf"(?i)\b{level}\b", default_prompt)]
        defaults = in_prompt or in_source
        if not defaults:
            return []
        return [level for level in accepted if level in defaults or level not in ignored]
