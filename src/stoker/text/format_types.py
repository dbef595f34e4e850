"""Describes how models mark their reasoning and their tool calls.

One description drives the reply parser, the grammar of a forced call, and the writing of earlier
calls for chat templates that cannot write them. The formats themselves are in `formats.py`.
"""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

from stoker.text.markers import byte_atoms, complete_or_partial_pattern
from stoker.text.notations import Notation

# Where a reply begins: inside a reasoning block that the prompt opened ("thinking"), where the
# model may still open one ("undecided"), or in the answer.
ReasoningPhase = Literal["thinking", "undecided", "answer"]

NAME_CHARACTERS = re.compile(r"[\w.:/-]*")  # for names that are not among the request's tools

_PROMPT_TAIL = 256  # characters at the prompt's end that are searched for a reasoning marker
_LAYOUT_TAG = re.compile(r"<[^<>]+>|```")


class Channels(NamedTuple):
    """The markup of a reply that is a series of messages, each with a header and a body.

    The header says whether the body is reasoning, text or a call. The prompt ends with the first
    header's `start` and `role`. The examples are those of harmony and then of `muse_glimmer`.
    """

    selector: str  # this stands before the channel's name: `<|channel|>`; ` to=`
    reasoning: str  # the name of the channel for reasoning: `analysis`; `self`
    answers: tuple[str, ...]  # those for text, the usual one first: `final`, `commentary`; `user`
    end: str  # the end of a message that another follows: `<|end|>`; `<|eom|>`
    turn_ends: tuple[str, ...]  # the ends of the last message, at which generation stops
    tool_prefix: str = ""  # this stands between `to=` and a tool's name: `functions.`; nothing
    type_tag: str = ""  # this stands before the body's type, such as `json`: `<|constrain|>`
    start: str = "<|start|>"
    role: str = "assistant"
    body_start: str = "<|message|>"

    @property
    def header_tags(self) -> tuple[str, ...]:
        """Returns the tags that a header may hold before its `body_start`."""
        return tuple(filter(_LAYOUT_TAG.fullmatch, (self.start, self.selector, self.type_tag)))

    def header(self, channel: str) -> str:
        """Returns the header of a message on this channel, from after its `role`."""
        return self.selector + channel + self.body_start


class ReasoningFormat(NamedTuple):
    """The markers around a reasoning block."""

    start: str = "<think>"
    end: str = "</think>"
    # The chat template puts these characters inside the markers itself, so the parser trims them.
    padding: str = "\n"
    # Whether a tool call may end the reasoning without the end marker. Otherwise a call inside the
    # reasoning is just reasoning, unless the reply ends without the end marker.
    ends_at_call: bool = False
    # This text is forced into the reply when `thinking_token_budget` is spent.
    closing: str = "</think>"
    # This word follows the start marker, and is no part of the reasoning.
    label: str = ""
    # Whether the model may open a block even though the prompt ends with a closed one.
    may_reopen: bool = False
    # If this is set, the block is one message of a reply that has headers.
    channels: Channels | None = None
    # After a block of reasoning, the model puts its answer between these two tags.
    answer_start: str = ""
    answer_end: str = ""
    # This is the template's own name for `reasoning_effort`.
    effort_variable: str = "reasoning_effort"
    # The model knows these efforts, for a template that would print any word that it is given.
    efforts: tuple[str, ...] = ()
    # Whether the template may take earlier reasoning only as a `thinking` part of the content.
    is_content_part: bool = False

    def phase_after(self, prompt: str) -> ReasoningPhase:
        """Returns the phase in which the reply to this prompt begins.

        Only the prompt's very end counts, since earlier turns may quote the markers.
        """
        tail = prompt[-_PROMPT_TAIL:].rstrip()
        if tail.endswith(self.start + self.label):
            return "thinking"
        if self.channels:
            return "answer" if tail.endswith(self.channels.body_start) else "undecided"
        return "answer" if tail.endswith(self.end) and not self.may_reopen else "undecided"


class Tags(NamedTuple):
    """The tags of a format that puts each argument between tags, named by their roles.

    The examples are those of `qwen3_coder` and then of `glm47`. The parser recovers when any one
    tag is dropped, doubled or padded with white space.
    """

    call_starts: tuple[str, ...]  # `<tool_call>` and `<function=`; `<tool_call>`
    name_end: str  # `>`; empty, since the name runs up to the next tag
    key_start: str  # `<parameter=`; `<arg_key>`
    key_end: str  # `>`; `</arg_key>`
    value_start: str  # empty, since `key_end` opens the value; `<arg_value>`
    value_end: str  # `</parameter>`; `</arg_value>`
    call_ends: tuple[str, ...]  # `</function>` and `</tool_call>`; `</tool_call>`
    key_gap: str  # the white space between `key_end` and `value_start`
    argument_gap: str  # the white space after `value_end`
    value_on_own_lines: bool  # whether a line break stands on each side of a value
    # Whether names and keys are XML attributes, as in `<invoke name="f">`. Their quotes, and any
    # further attributes, are then no part of the tags.
    has_attributes: bool

    def label(self, written: str) -> str:
        """Returns the name or key in the text between a tag's start and its end."""
        if not self.has_attributes:
            return written
        text = written.strip()
        if text.startswith(('"', "'")):
            return text[1:].partition(text[0])[0]
        return text.partition(" string=")[0].removesuffix('"')

    @property
    def after_value(self) -> tuple[str, ...]:
        """Returns the tags that may follow `value_end` in a well-formed call."""
        return (self.key_start, *self.call_ends)

    @property
    def key_start_stem(self) -> str:
        """Returns what a misspelt `key_start` begins with, as in `<parameter name="path">`."""
        return self.key_start.removesuffix("=").removesuffix(" name")

    @property
    def value_end_stem(self) -> str:
        """Returns what a misspelt `value_end` begins with, as in `</parameter=path>`."""
        return self.value_end.removesuffix(">")

    @property
    def all(self) -> tuple[str, ...]:
        """Returns every tag. Without a `value_start`, `key_end` is a bare `>` and is left out."""
        inner = (self.key_end, self.value_start) if self.value_start else ()
        return (*self.call_starts, self.key_start, *inner, self.value_end, *self.call_ends)


class ToolFormat(NamedTuple):
    """The markup of tool calls.

    The layouts are spelt exactly as the model was trained on them, and grammars enforce that
    spelling. The parser lets white space vary.
    """

    # An opener is a marker that begins tool calls wherever it occurs in the answer. The first is
    # the usual one.
    openers: tuple[str, ...]
    # The layout of one call, with the placeholders `{name}` and `{arguments}`. Between those two it
    # may have `{name}` again, and `{index}`, which counts the calls.
    call_layout: str
    # The layout of one argument, with `{key}`, `{value}` and perhaps `{is_string}`. If it is empty,
    # then `{arguments}` is in the `notation`, or else a JSON object.
    argument_layout: str = ""
    notation: Notation | None = None
    # These stand before, between and after the calls of one reply.
    prefix: str = ""
    separator: str = "\n"
    suffix: str = ""
    # An answer that begins with this character may be calls that have no opener.
    bare_start: str = ""
    # The markers that may follow a name which stands before its JSON object, and not inside it.
    name_ends: tuple[str, ...] = ()
    # If this is not 0, the chat template insists on call ids of this many letters and digits.
    id_length: int = 0
    # If this is set, the model expects earlier calls to have ids made of `{name}` and `{index}`.
    id_layout: str = ""
    # How the parser recognises a call of one of the request's tools when the model has dropped the
    # opener: its name stands before a tag ("by_name"), its JSON stands before the closing tag
    # ("before_closer"), or its JSON list ends the reply ("at_end").
    without_opener: Literal["by_name", "before_closer", "at_end"] | None = None
    # These tags may end calls too, though the layouts do not have them.
    other_closers: tuple[str, ...] = ()
    # If this is set, each call is one message of a reply that has headers.
    channels: Channels | None = None
    # These tokens end a reply, whether or not the model's config lists them.
    end_tokens: tuple[str, ...] = ()
    # This is added to the system turn if the chat template does not show the tools. `{tools}` is
    # their JSON, and `{example}` is a call.
    tool_list_layout: str = ""
    # That text goes into this field of the system turn.
    tool_list_field: str = "content"

    @property
    def has_name_in_header(self) -> bool:
        """Returns whether the name always stands between markers before untagged arguments."""
        return not (self.has_tagged_arguments or self.name_ends or '"{name}"' in self.call_layout)

    @property
    def has_tagged_arguments(self) -> bool:
        """Returns whether each argument stands between tags, and not in a JSON object."""
        return bool(self.argument_layout)

    @property
    def call_parts(self) -> list[str]:
        """Returns the text before a call's name, after the name, and after the arguments."""
        return _split_call_layout(self.call_layout)

    @property
    def name_lead(self) -> str:
        """Returns the text between the usual opener and the first call's name."""
        return (self.prefix + self.call_parts[0]).removeprefix(self.openers[0])

    @property
    def arguments_start(self) -> str:
        """Returns the bracket that opens untagged arguments."""
        return self.notation.opening if self.notation else "{"

    @property
    def argument_parts(self) -> list[str]:
        """Returns the text before an argument's key, after the key, and after the value."""
        return re.split(r"\{key\}|\{value\}", self.argument_layout)

    @property
    def closers(self) -> tuple[str, ...]:
        """Returns the tags that may end a call: the layout's, and `</x>` for an opener `<x>`."""
        mirrored = [re.sub("^<", "</", opener) for opener in self.openers]
        closing_tags = re.findall(r"</\w+>", " ".join([self.call_layout, *mirrored]))
        closing_tags += layout_tags(self.call_parts[2] + self.suffix)
        return tuple(dict.fromkeys([*closing_tags, *self.other_closers]))

    @property
    def tags(self) -> Tags:
        """Splits the layouts into their tags. The format must have tagged arguments."""
        layout = self.call_layout
        if self.channels:
            _, _, layout = layout.partition(self.channels.body_start)
        before_name, after_name, after_arguments = _split_call_layout(layout)
        before_key, after_key, after_value = self.argument_parts
        has_attributes = before_key.endswith('"')
        key_end, _, before_value = after_key.partition(">")
        call_starts = re.findall("<[^<]*", self.prefix + before_name)
        value_start = before_value.strip()
        return Tags(
            call_starts=tuple(tag.strip().removesuffix('"') for tag in call_starts),
            name_end=after_name.strip().removeprefix('"'),
            key_start=before_key.removesuffix('"'),
            key_end=">" if has_attributes else key_end + ">",
            value_start=value_start,
            value_end=after_value.strip(),
            call_ends=tuple(layout_tags(after_arguments + self.suffix)),
            key_gap=before_value.removesuffix(value_start) if value_start else "",
            argument_gap=after_value.removeprefix(after_value.rstrip()),
            value_on_own_lines=after_key.endswith("\n"),
            has_attributes=has_attributes,
        )

    @property
    def markers_without_opener(self) -> tuple[str, ...]:
        """Returns the markers at which the parser looks for a call whose opener was dropped."""
        match self.without_opener:
            case "by_name" if self.has_name_in_header:
                return (self.arguments_start,)
            case "by_name":
                return self.tags.after_value if self.has_tagged_arguments else self.name_ends
            case "before_closer" | "at_end":
                return ("[{",) if self.prefix.endswith("[") else ('{"',)
        return ()

    @property
    def call_start_pattern(self) -> str:
        """Returns a regex with which the worker tells a call from a mention of its opener.

        The regex is for UTF-8 bytes, and matches from the first opener. It also matches an
        unfinished start that reaches the end of the text, and the group `call` is then unset.
        """
        space = r"\s*"
        name = r"[^\s<>\[\]{}]+"
        if self.has_tagged_arguments:
            tags = self.tags
            header = [atom for tag in tags.call_starts[1:] for atom in (space, *byte_atoms(tag))]
            header += [space, name, space, *byte_atoms(tags.name_end), space]
            spellings = [header + byte_atoms(tag) for tag in tags.after_value]
        elif self.has_name_in_header:
            # A word that stands directly before the name, such as `call:`, counts as part of it.
            parts = re.findall(r"<[^<>]+>|\[|\w+(?=<)", self.name_lead)
            header = [atom for part in parts for atom in (space, *byte_atoms(part))]
            name_end, *_ = [*layout_tags(self.call_parts[1]), self.arguments_start]
            spellings = [[*header, space, name, space, *byte_atoms(name_end)]]
        else:
            before_key = [r"[\s\[]*", r"\{", space, '"']
            after_key = ['"', space, ":", space, '["{]']
            first_keys = ("name", "arguments", "parameters", "type")
            spellings = [before_key + byte_atoms(key) + after_key for key in first_keys]
            spellings += [[space, name, *byte_atoms(end)] for end in self.name_ends]
        opener = re.escape(self.openers[0])
        complete = "|".join("".join(spelling) for spelling in spellings)
        partial = "|".join(map(complete_or_partial_pattern, spellings))
        return f"{opener}(?:(?P<call>{complete})|{partial})"

    def write(self, calls: Sequence[tuple[str, Mapping[str, Any]]]) -> str:
        """Returns the text that the model would write for these pairs of name and arguments."""
        before_name, after_name, after_arguments = self.call_parts
        written = []
        for index, (name, arguments) in enumerate(calls):
            header = before_name + name + fill_call_layout(after_name, name=name, index=index)
            written.append(header + self._write_arguments(arguments) + after_arguments)
        return self.prefix + self.separator.join(written) + self.suffix

    def _write_arguments(self, arguments: Mapping[str, Any]) -> str:
        if self.notation:
            return self.notation.write_arguments(arguments)
        if not self.has_tagged_arguments:
            return json.dumps(arguments, ensure_ascii=False)
        before_key, after_key, after_value = self.argument_parts
        written = []
        for key, value in arguments.items():
            text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
            key_end = fill_key_end(after_key, is_string=isinstance(value, str))
            written.append(before_key + key + key_end + text + after_value)
        return "".join(written)


def fill_call_layout(layout: str, *, name: str, index: int) -> str:
    """Returns a call's id, or a part of its layout, with the placeholders filled in."""
    return layout.replace("{index}", str(index)).replace("{name}", name)


def fill_key_end(after_key: str, *, is_string: bool) -> str:
    """Returns the text after an argument's key, which may say whether its value is a string."""
    return after_key.replace("{is_string}", json.dumps(is_string))


def layout_tags(layout: str) -> list[str]:
    """Returns the whole tags and the code fences in a part of a layout."""
    return _LAYOUT_TAG.findall(layout)


def _split_call_layout(layout: str) -> list[str]:
    before_name, _, rest = layout.partition("{name}")
    after_name, _, after_arguments = rest.partition("{arguments}")
    return [before_name, after_name, after_arguments]


def is_plausible_name(text: str) -> bool:
    """Returns whether the text could name a tool or a key. A placeholder such as `...` cannot."""
    return bool(NAME_CHARACTERS.fullmatch(text)) and any(map(str.isalnum, text))
