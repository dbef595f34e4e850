"""Describes how models mark their reasoning and their tool calls.

vLLM has a parser class for each format. Here a format is only data, under the name of vLLM's
parser. The same description drives the reply parser, the grammar of a forced call, and the writing
of earlier calls for chat templates that cannot write them.
"""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

from stoker.text.markers import atoms, complete_or_partial_pattern

# Where a reply begins: inside a reasoning block that the prompt opened ("thinking"), where the
# model may still open one ("undecided"), or in the answer.
ReasoningPhase = Literal["thinking", "undecided", "answer"]

NAME_CHARACTERS = re.compile(r"[\w.:/-]*")  # for names that are not among the request's tools

_PROMPT_TAIL = 256  # characters at the prompt's end that are searched for a reasoning marker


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

    def phase_after(self, prompt: str) -> ReasoningPhase:
        """Returns the phase in which the reply to this prompt begins.

        Only the prompt's very end counts, since earlier turns may quote the markers.
        """
        tail = prompt[-_PROMPT_TAIL:].rstrip()
        if tail.endswith(self.end):
            return "answer"
        return "thinking" if tail.endswith(self.start) else "undecided"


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

    @property
    def after_value(self) -> tuple[str, ...]:
        """Returns the tags that may follow `value_end` in a well-formed call."""
        return (self.key_start, *self.call_ends)

    @property
    def key_start_stem(self) -> str:
        """Returns what a misspelt `key_start` begins with, as in `<parameter name="path">`."""
        return self.key_start.removesuffix("=")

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
    # The layout of one call, with the placeholders `{name}` and `{arguments}`.
    call_layout: str
    # The layout of one argument, with `{key}` and `{value}`. If it is empty, then `{arguments}` is
    # a JSON object.
    argument_layout: str = ""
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
    # How the parser recognises a call of one of the request's tools when the model has dropped the
    # opener: its name stands before a tag ("by_name"), its JSON stands before the closing tag
    # ("before_closer"), or its JSON list ends the reply ("at_end").
    without_opener: Literal["by_name", "before_closer", "at_end"] | None = None

    @property
    def has_tagged_arguments(self) -> bool:
        """Returns whether each argument stands between tags, and not in a JSON object."""
        return bool(self.argument_layout)

    @property
    def call_parts(self) -> list[str]:
        """Returns the text before a call's name, after the name, and after the arguments."""
        return re.split(r"\{name\}|\{arguments\}", self.call_layout)

    @property
    def argument_parts(self) -> list[str]:
        """Returns the text before an argument's key, after the key, and after the value."""
        return re.split(r"\{key\}|\{value\}", self.argument_layout)

    @property
    def closers(self) -> tuple[str, ...]:
        """Returns the tags that may end a call: the layout's, and `</x>` for an opener `<x>`."""
        mirrored = [re.sub("^<", "</", opener) for opener in self.openers]
        closing_tags = re.findall(r"</\w+>", " ".join([self.call_layout, *mirrored]))
        return tuple(dict.fromkeys(closing_tags))

    @property
    def tags(self) -> Tags:
        """Splits the layouts into their tags. The format must have tagged arguments."""
        before_name, after_name, after_arguments = self.call_parts
        before_key, after_key, after_value = self.argument_parts
        key_end, _, before_value = after_key.partition(">")
        value_start = before_value.strip()
        return Tags(
            call_starts=tuple(before_name.split()),
            name_end=after_name.strip(),
            key_start=before_key,
            key_end=key_end + ">",
            value_start=value_start,
            value_end=after_value.strip(),
            call_ends=tuple(after_arguments.split()),
            key_gap=before_value.removesuffix(value_start) if value_start else "",
            argument_gap=after_value.removeprefix(after_value.rstrip()),
            value_on_own_lines=after_key.endswith("\n"),
        )

    @property
    def markers_without_opener(self) -> tuple[str, ...]:
        """Returns the markers at which the parser looks for a call whose opener was dropped."""
        match self.without_opener:
            case "by_name":
                return self.tags.after_value if self.has_tagged_arguments else self.name_ends
            case "before_closer":
                return ('{"',)
            case "at_end":
                return ("[{",)
        return ()

    @property
    def call_start_pattern(self) -> str:
        """Returns a regex with which the worker tells a call from a mention of its opener.

        The regex matches from the first opener. It also matches an unfinished start that reaches
        the end of the text, and the group `call` is then unset.
        """
        space = r"\s*"
        name = r"[^\s<>\[\]{}]+"
        if self.has_tagged_arguments:
            tags = self.tags
            header = [atom for tag in tags.call_starts[1:] for atom in (space, *atoms(tag))]
            header += [space, name, space, *atoms(tags.name_end), space]
            spellings = [header + atoms(tag) for tag in tags.after_value]
        else:
            before_key = [r"[\s\[]*", r"\{", space, '"']
            after_key = ['"', space, ":", space, '["{]']
            first_keys = ("name", "arguments", "parameters", "type")
            spellings = [before_key + atoms(key) + after_key for key in first_keys]
            spellings += [[space, name, *atoms(end)] for end in self.name_ends]
        opener = re.escape(self.openers[0])
        complete = "|".join("".join(spelling) for spelling in spellings)
        partial = "|".join(map(complete_or_partial_pattern, spellings))
        return f"{opener}(?:(?P<call>{complete})|{partial})"

    def write(self, calls: Sequence[tuple[str, Mapping[str, Any]]]) -> str:
        """Returns the text that the model would write for these pairs of name and arguments."""
        before_name, after_name, after_arguments = self.call_parts
        written = [
            before_name + name + after_name + self._write_arguments(arguments) + after_arguments
            for name, arguments in calls
        ]
        return self.prefix + self.separator.join(written) + self.suffix

    def _write_arguments(self, arguments: Mapping[str, Any]) -> str:
        if not self.has_tagged_arguments:
            return json.dumps(arguments, ensure_ascii=False)
        before_key, after_key, after_value = self.argument_parts
        written = []
        for key, value in arguments.items():
            text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
            written.append(before_key + key + after_key + text + after_value)
        return "".join(written)


def is_plausible_name(text: str) -> bool:
    """Returns whether the text could name a tool or a key. A placeholder such as `...` cannot."""
    return bool(NAME_CHARACTERS.fullmatch(text)) and any(map(str.isalnum, text))


_JSON_CALL = '{"name": "{name}", "arguments": {arguments}}'
_QWEN3_CODER = ToolFormat(
    openers=("<tool_call>", "<function="),
    call_layout="<tool_call>\n<function={name}>\n{arguments}</function>\n</tool_call>",
    argument_layout="<parameter={key}>\n{value}\n</parameter>\n",
)

# The values of --tool-call-parser.
TOOL_FORMATS = {
    "glm47": ToolFormat(
        openers=("<tool_call>",),
        call_layout="<tool_call>{name}{arguments}</tool_call>",
        argument_layout="<arg_key>{key}</arg_key><arg_value>{value}</arg_value>",
        separator="",
        without_opener="by_name",
    ),
    "glm45": ToolFormat(
        openers=("<tool_call>",),
        call_layout="<tool_call>{name}\n{arguments}</tool_call>",
        argument_layout="<arg_key>{key}</arg_key>\n<arg_value>{value}</arg_value>\n",
        without_opener="by_name",
    ),
    "qwen3_coder": _QWEN3_CODER,
    "qwen3_xml": _QWEN3_CODER,
    "hermes": ToolFormat(
        openers=("<tool_call>",),
        call_layout=f"<tool_call>\n{_JSON_CALL}\n</tool_call>",
        without_opener="before_closer",
    ),
    "granite": ToolFormat(
        openers=("<|tool_call|>", "<tool_call>"),
        call_layout=_JSON_CALL,
        prefix="<|tool_call|>[",
        separator=", ",
        suffix="]",
        bare_start="[",
        without_opener="at_end",
    ),
    "llama3_json": ToolFormat(
        openers=("<|python_tag|>",),
        call_layout='{"name": "{name}", "parameters": {arguments}}',
        separator="; ",
        bare_start="{",
    ),
    "mistral": ToolFormat(
        openers=("[TOOL_CALLS]",),
        call_layout=_JSON_CALL,
        prefix="[TOOL_CALLS][",
        separator=", ",
        suffix="]",
        name_ends=("[CALL_ID]", "[ARGS]"),
        id_length=9,
        without_opener="at_end",
    ),
}

# One parser name can cover several markups. Each variant here replaces the named format when its
# key occurs in the chat template's source.
TOOL_FORMAT_VARIANTS = {
    "mistral": {
        "[ARGS]": TOOL_FORMATS["mistral"]._replace(
            call_layout="[TOOL_CALLS]{name}[ARGS]{arguments}",
            prefix="",
            separator="",
            suffix="",
            without_opener="by_name",
        ),
    },
}

# The values of --reasoning-parser.
REASONING_FORMATS = {
    "glm45": ReasoningFormat(padding="", ends_at_call=True),
    "glm47": ReasoningFormat(padding="", ends_at_call=True),
    "qwen3": ReasoningFormat(ends_at_call=True),
    "deepseek_r1": ReasoningFormat(),
}

# `auto` chooses the first format whose regex occurs in the chat template's source.
TOOL_TEMPLATE_PATTERNS = {
    "glm45": r"</arg_key>(\n|\\n)<arg_value>",
    "glm47": "<arg_key>",
    "qwen3_coder": "<parameter=",
    "granite": r"<\|tool_call\|>",
    "mistral": r"\[TOOL_CALLS\]",
    "hermes": "<tool_call>",
    "llama3_json": r"(?s)^(?=.*ipython).*\"parameters\": ",
}
REASONING_TEMPLATE_PATTERNS = {
    "glm45": r"(?s)^(?=.*\[gMASK\]).*</think>",
    "qwen3": r"(?s)^(?=.*<\|im_start\|>).*</think>",
    "deepseek_r1": "</?think>",
}
