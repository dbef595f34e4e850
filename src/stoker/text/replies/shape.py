"""What a request allows its reply to contain."""

from typing import Literal, NamedTuple

from stoker.text.format_types import Channels, ReasoningFormat, ReasoningPhase, ToolFormat
from stoker.text.tools import Tool


class ReplyShape(NamedTuple):
    """What a reply may contain. By default it is only text."""

    reasoning: ReasoningFormat | None = None  # None if reasoning is not parsed
    phase: ReasoningPhase = "answer"  # where the reply begins
    tool_format: ToolFormat | None = None  # None if calls are not parsed
    tools: dict[str, Tool] = {}  # noqa: RUF012
    parallel: bool = True  # whether there may be more than one call
    # What a grammar holds the answer to, if there is one:
    # - "calls": only calls, because `tool_choice` demands one.
    # - "format": the request's structured output, or else calls.
    # - "strict": free text, which may be followed by calls that are valid.
    constraint: Literal["calls", "format", "strict"] | None = None

    @property
    def has_free_text(self) -> bool:
        """Returns whether the answer may hold any text, and so may hold malformed markup."""
        return self.constraint in (None, "strict")

    @property
    def channels(self) -> Channels | None:
        """Returns the markup of the reply's messages, if it is a series of those."""
        any_format = self.reasoning or self.tool_format
        return any_format.channels if any_format else None

    @property
    def begins_in_text(self) -> bool:
        """Returns whether the prompt ends inside a message for the user, and not in a header."""
        return self.reasoning is not None and self.phase == "answer"
