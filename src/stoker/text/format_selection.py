"""Selects a model's tool and reasoning formats from the flags and its chat template."""

import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from stoker.contract.errors import StartupError, short_repr
from stoker.contract.settings import Settings, flag
from stoker.text.format_types import Channels, ReasoningFormat, ToolFormat
from stoker.text.formats import (
    REASONING_FORMAT_VARIANTS,
    REASONING_FORMATS,
    REASONING_TEMPLATE_PATTERNS,
    TOOL_FORMAT_VARIANTS,
    TOOL_FORMATS,
    TOOL_TEMPLATE_PATTERNS,
)
from stoker.tokenizer.tokenizer import Tokenizer

_FALLBACK_TOOL_FORMAT = "hermes"


class Formats:
    """The formats that the flags name, or else those that the chat template's source shows.

    `tools` and `reasoning` are None if the model has no such format.
    """

    def __init__(self, settings: Settings, template: str) -> None:
        tool_name, self.tools = _select_tool_format(settings.tool_call_parser, template)
        reasoning_name = settings.reasoning_parser
        if reasoning_name == "auto":
            reasoning_name = _detect(REASONING_TEMPLATE_PATTERNS, template)
        _check_name("reasoning_parser", reasoning_name, REASONING_FORMATS)
        # Calls and reasoning that are messages of one reply cannot be read without each other.
        if self.tools and self.tools.channels and not _is_named(settings.reasoning_parser):
            reasoning_name = _name_with_channels(REASONING_FORMATS, self.tools.channels)
        self.reasoning = _reasoning_format(reasoning_name, template)
        channels = self.reasoning.channels if self.reasoning else None
        default_tool_name = _FALLBACK_TOOL_FORMAT
        if channels:
            default_tool_name = _name_with_channels(TOOL_FORMATS, channels)
            if settings.tool_call_parser == "auto":
                tool_name = default_tool_name
                self.tools = TOOL_FORMATS[tool_name]
        if self.tools and self.tools.channels != channels:
            raise StartupError(
                f"the tool parser {tool_name} and the reasoning parser {reasoning_name} cannot "
                f"read the same reply; check {flag('tool_call_parser')} and "
                f"{flag('reasoning_parser')}"
            )
        # A grammar can force a call into any markup, so every model has a format for forced calls.
        self.forced_tools = self.tools or TOOL_FORMATS[default_tool_name]
        # An earlier call may have to be written into a message's text, which cannot hold headers.
        self.tools_in_text = TOOL_FORMATS[_FALLBACK_TOOL_FORMAT] if channels else self.forced_tools

        # Whether a flag asked for reasoning, as opposed to its being detected.
        self.reasoning_is_named = _is_named(settings.reasoning_parser)
        if settings.reasoning_config:
            self.reasoning = _apply_reasoning_config(self.reasoning, settings.reasoning_config)
            self.reasoning_is_named = True

        # This line goes into the start-up log.
        self.summary = (
            f"tool calls {_with_origin(tool_name, settings.tool_call_parser)}, "
            f"reasoning {_with_origin(reasoning_name, settings.reasoning_parser)}"
        )

    @property
    def markup(self) -> str:
        """Returns all the markers in one string.

        A special token that occurs in this string must reach the parser as text, even under
        `skip_special_tokens`.
        """
        tools = self.forced_tools
        markers = [*tools.openers, *tools.name_ends, tools.call_layout, tools.argument_layout]
        markers += [tools.prefix, tools.separator, tools.suffix, *tools.other_closers]
        if tools.notation:
            markers.append(tools.notation.raw_quote)
        if self.reasoning:
            markers += [self.reasoning.start, self.reasoning.end]
            markers += [self.reasoning.answer_start, self.reasoning.answer_end]
        return " ".join(markers)

    def end_tokens(self, tokenizer: Tokenizer, eos_ids: set[int]) -> set[int]:
        """Returns the ids that end a reply: the model's own and the format's.

        The end of a message that another follows is never one of them.
        """
        tools = self.forced_tools
        message_ends = [tools.channels.end] if tools.channels else []
        ids = eos_ids | _single_tokens(tokenizer, tools.end_tokens)
        return ids - _single_tokens(tokenizer, message_ends)


def _single_tokens(tokenizer: Tokenizer, texts: Iterable[str]) -> set[int]:
    """Returns the ids of those texts that are one token each."""
    return {token for token in map(tokenizer.token_id, texts) if token is not None}


def _is_named(flag_value: str) -> bool:
    return flag_value not in ("auto", "none")


def _name_with_channels(
    formats: Mapping[str, ToolFormat | ReasoningFormat], channels: Channels
) -> str:
    return next(name for name, each in formats.items() if each.channels == channels)


def _select_tool_format(name: str, template: str) -> tuple[str, ToolFormat | None]:
    """Returns the format's name for the log, and the format."""
    if name == "auto":
        name = _detect(TOOL_TEMPLATE_PATTERNS, template)
        if name == "none" and "tool" in template:
            # Agents offer tools in every request, so without a format they would all be refused.
            label = f"{_FALLBACK_TOOL_FORMAT}, in place of unknown markup"
            return label, TOOL_FORMATS[_FALLBACK_TOOL_FORMAT]
    _check_name("tool_call_parser", name, TOOL_FORMATS)
    for marker, variant in TOOL_FORMAT_VARIANTS.get(name, {}).items():
        if marker in template:
            return name, variant
    return name, TOOL_FORMATS.get(name)


def _reasoning_format(name: str, template: str) -> ReasoningFormat | None:
    for marker, variant in REASONING_FORMAT_VARIANTS.get(name, {}).items():
        if marker in template:
            return variant
    return REASONING_FORMATS.get(name)


def _detect(patterns: dict[str, str], template: str) -> str:
    """Returns the name of the first pattern that occurs in the template, or "none"."""
    for name, pattern in patterns.items():
        if re.search(pattern, template):
            return name
    return "none"


def _check_name(setting: str, name: str, known: Collection[str]) -> None:
    if name != "none" and name not in known:
        raise StartupError(
            f"{flag(setting)} must be auto, none or one of {', '.join(known)}, "
            f"not {short_repr(name)}"
        )


def _with_origin(name: str, flag_value: str) -> str:
    return f"{name} (from the chat template)" if flag_value == "auto" else name


def _apply_reasoning_config(
    base: ReasoningFormat | None, config: dict[str, Any]
) -> ReasoningFormat:
    """Returns the format with the markers of --reasoning-config.

    `reasoning_end_str` may put a few words before the usual end marker. All of it is then forced
    when the thinking budget is spent, while the parser still looks for the marker alone.
    """
    base = base or ReasoningFormat()
    unknown = dict(config)
    start = unknown.pop("reasoning_start_str", base.start)
    closing = unknown.pop("reasoning_end_str", base.end)
    if unknown or not all(isinstance(text, str) and text.strip() for text in (start, closing)):
        raise StartupError(
            "--reasoning-config takes two strings, reasoning_start_str and reasoning_end_str"
        )
    end = base.end if base.end in closing else closing.strip()
    if start != base.start:
        base = base._replace(start=start.strip(), label="")
    return base._replace(end=end, closing=closing)
