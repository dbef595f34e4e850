"""How models mark their reasoning and their tool calls. A format is only a description.

The same description drives the parser, the grammar of a forced call, and the writing of earlier
calls for templates that cannot write them.
"""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple, TypeVar

from stoker.contract.errors import StartupError, short_repr
from stoker.contract.settings import Settings, flag
from stoker.text.markers import atoms, whole_or_begun

# Where a reply begins: inside reasoning, where the model may yet open it, or in the answer.
Stage = Literal["thinking", "undecided", "answer"]
T = TypeVar("T")

NAME = re.compile(r"[\w.:/-]*")  # the characters of a name that no offered tool vouches for


class ReasoningFormat(NamedTuple):
    start: str = "<think>"
    end: str = "</think>"
    padding: str = "\n"  # the template puts these characters inside the markers by itself
    # The model may go straight into a tool call. Otherwise a call in a thought is a draft, unless
    # the reply ends without the end marker.
    ends_at_call: bool = False
    closing: str = "</think>"  # written for the model when its budget is spent

    def stage_after(self, prompt: str) -> Stage:
        """Only the prompt's very end counts, since earlier turns may quote the markers."""
        tail = prompt[-256:].rstrip()
        if tail.endswith(self.end):
            return "answer"
        return "thinking" if tail.endswith(self.start) else "undecided"


class Tags(NamedTuple):
    """The tags of a format that puts each argument between tags, by the part that each plays.

    The parser makes good any one of them that is dropped, doubled or padded with white space.
    """

    call_starts: tuple[str, ...]  # the name follows the last of these
    name_end: str  # empty if the name runs up to the next tag
    key_start: str
    key_end: str
    value_start: str  # empty if `key_end` opens the value, and then it is no tag by itself
    value_end: str
    call_ends: tuple[str, ...]
    key_gap: str  # the white space between `key_end` and `value_start`
    argument_gap: str  # the white space after `value_end`
    value_on_lines: bool  # a line break stands on each side of a value

    @property
    def after_value(self) -> tuple[str, ...]:
        """The tags that may follow `value_end` in a well-formed call."""
        return (self.key_start, *self.call_ends)

    @property
    def key_start_stem(self) -> str:
        """What a misspelt `key_start` begins with, as `<parameter name="path">` does."""
        return self.key_start.removesuffix("=")

    @property
    def value_end_stem(self) -> str:
        """What a misspelt `value_end` begins with, as `</parameter=path>` does."""
        return self.value_end.removesuffix(">")

    @property
    def all(self) -> tuple[str, ...]:
        inner = (self.key_end, self.value_start) if self.value_start else ()
        return (*self.call_starts, self.key_start, *inner, self.value_end, *self.call_ends)


class ToolFormat(NamedTuple):
    """Layouts are as the model was trained on them. The parser lets white space vary."""

    openers: tuple[str, ...]  # any of these, anywhere in the answer, begins calls
    call: str
    argument: str = ""  # one argument; without this, `{arguments}` is a JSON object
    before: str = ""  # around and between a reply's calls
    between: str = "\n"
    after: str = ""
    bare: str = ""  # an answer that begins with this may be calls without an opener
    name_ends: tuple[str, ...] = ()  # what may follow a name that stands before its JSON
    id_length: int = 0  # if the template insists on ids of so many letters and digits
    # How a call of an offered tool is told from text when the model has dropped its opener: its
    # name stands before a tag, its JSON stands before the closing tag, or its list ends the reply.
    without_opener: Literal["by_name", "before_closer", "at_end"] | None = None

    @property
    def call_parts(self) -> list[str]:
        """What stands before the name, after it, and after the arguments."""
        return re.split(r"\{name\}|\{arguments\}", self.call)

    @property
    def argument_parts(self) -> list[str]:
        """What stands before the key, after it, and after the value."""
        return re.split(r"\{key\}|\{value\}", self.argument)

    @property
    def closers(self) -> tuple[str, ...]:
        """The tags that may end a call: the layout's, and the mirror image of an XML opener."""
        mirrored = [re.sub("^<", "</", opener) for opener in self.openers]
        return tuple(dict.fromkeys(re.findall(r"</\w+>", " ".join([self.call, *mirrored]))))

    @property
    def tags(self) -> Tags:
        """Only a format with a layout for one `argument` has these."""
        head, middle, tail = self.call_parts
        key_start, between, after = self.argument_parts
        key_end, _, rest = between.partition(">")
        value_start = rest.strip()
        return Tags(
            call_starts=tuple(head.split()),
            name_end=middle.strip(),
            key_start=key_start,
            key_end=key_end + ">",
            value_start=value_start,
            value_end=after.strip(),
            call_ends=tuple(tail.split()),
            key_gap=rest.removesuffix(value_start) if value_start else "",
            argument_gap=after.removeprefix(after.rstrip()),
            value_on_lines=between.endswith("\n"),
        )

    @property
    def signs_without_opener(self) -> tuple[str, ...]:
        """The markers in an answer at which the parser looks for a call that lost its opener."""
        match self.without_opener:
            case "by_name":
                return self.tags.after_value if self.argument else self.name_ends
            case "before_closer":
                return ('{"',)
            case "at_end":
                return ("[{",)
        return ()

    @property
    def call_start_pattern(self) -> str:
        """A regex for the start of a call, by which the worker tells one from a mere mention.

        It matches from the first opener. It also matches a beginning that reaches the text's end,
        and the group `call` is then unset.
        """
        space, name = r"\s*", r"[^\s<>\[\]{}]+"
        if self.argument:
            tags = self.tags
            head = [atom for tag in tags.call_starts[1:] for atom in (space, *atoms(tag))]
            head += [space, name, space, *atoms(tags.name_end), space]
            ways = [[*head, *atoms(tag)] for tag in tags.after_value]
        else:
            before_key = [r"[\s\[]*", r"\{", space, '"']
            keys = ("name", "arguments", "parameters", "type")
            ways = [[*before_key, *atoms(key), '"', space, ":", space, '["{]'] for key in keys]
            ways += [[space, name, *atoms(end)] for end in self.name_ends]
        opener = re.escape(self.openers[0])
        whole = "|".join("".join(way) for way in ways)
        begun = "|".join(whole_or_begun(way) for way in ways)
        return f"{opener}(?:(?P<call>{whole})|{begun})"

    def write(self, calls: Sequence[tuple[str, Mapping[str, Any]]]) -> str:
        head, middle, tail = self.call_parts
        written = [head + name + middle + self._arguments(given) + tail for name, given in calls]
        return self.before + self.between.join(written) + self.after

    def _arguments(self, given: Mapping[str, Any]) -> str:
        if not self.argument:
            return json.dumps(given, ensure_ascii=False)
        head, middle, tail = self.argument_parts
        values = [
            each if isinstance(each, str) else json.dumps(each, ensure_ascii=False)
            for each in given.values()
        ]
        return "".join(head + k + middle + v + tail for k, v in zip(given, values, strict=True))


_JSON_CALL = '{"name": "{name}", "arguments": {arguments}}'
_QWEN_CODER = ToolFormat(
    ("<tool_call>", "<function="),
    "<tool_call>\n<function={name}>\n{arguments}</function>\n</tool_call>",
    "<parameter={key}>\n{value}\n</parameter>\n",
)
TOOL_FORMATS = {
    "glm47": ToolFormat(
        ("<tool_call>",),
        "<tool_call>{name}{arguments}</tool_call>",
        "<arg_key>{key}</arg_key><arg_value>{value}</arg_value>",
        between="",
        without_opener="by_name",
    ),
    "glm45": ToolFormat(
        ("<tool_call>",),
        "<tool_call>{name}\n{arguments}</tool_call>",
        "<arg_key>{key}</arg_key>\n<arg_value>{value}</arg_value>\n",
        without_opener="by_name",
    ),
    "qwen3_coder": _QWEN_CODER,
    "qwen3_xml": _QWEN_CODER,
    "hermes": ToolFormat(
        ("<tool_call>",),
        f"<tool_call>\n{_JSON_CALL}\n</tool_call>",
        without_opener="before_closer",
    ),
    "granite": ToolFormat(
        ("<|tool_call|>", "<tool_call>"),
        _JSON_CALL,
        before="<|tool_call|>[",
        between=", ",
        after="]",
        bare="[",
        without_opener="at_end",
    ),
    "llama3_json": ToolFormat(
        ("<|python_tag|>",), '{"name": "{name}", "parameters": {arguments}}', between="; ", bare="{"
    ),
    "mistral": ToolFormat(
        ("[TOOL_CALLS]",),
        _JSON_CALL,
        before="[TOOL_CALLS][",
        between=", ",
        after="]",
        name_ends=("[CALL_ID]", "[ARGS]"),
        id_length=9,
        without_opener="at_end",
    ),
}
_NEWER_MISTRAL = TOOL_FORMATS["mistral"]._replace(
    call="[TOOL_CALLS]{name}[ARGS]{arguments}",
    before="",
    between="",
    after="",
    without_opener="by_name",
)
REASONING_FORMATS = {
    "glm45": ReasoningFormat(padding="", ends_at_call=True),
    "glm47": ReasoningFormat(padding="", ends_at_call=True),
    "qwen3": ReasoningFormat(ends_at_call=True),
    "deepseek_r1": ReasoningFormat(),
}

# A pattern that gives a format away in a template's source. The first match wins.
_TOOL_SIGNS = {
    "glm45": r"</arg_key>(\n|\\n)<arg_value>",
    "glm47": "<arg_key>",
    "qwen3_coder": "<parameter=",
    "granite": r"<\|tool_call\|>",
    "mistral": r"\[TOOL_CALLS\]",
    "hermes": "<tool_call>",
    "llama3_json": r"(?s)^(?=.*ipython).*\"parameters\": ",
}
_REASONING_SIGNS = {
    "glm45": r"(?s)^(?=.*\[gMASK\]).*</think>",
    "qwen3": r"(?s)^(?=.*<\|im_start\|>).*</think>",
    "deepseek_r1": "</?think>",
}


class Formats:
    """The formats that the flags name, or else those that the chat template shows."""

    def __init__(self, settings: Settings, template: str) -> None:
        tool_name, self.tools = _choose(
            "tool_call_parser", settings.tool_call_parser, TOOL_FORMATS, _TOOL_SIGNS, template
        )
        if tool_name == "mistral" and "[ARGS]" in template:
            self.tools = _NEWER_MISTRAL
        if settings.tool_call_parser == "auto" and not self.tools and "tool" in template:
            # Agents offer tools in every request, so to refuse `auto` would refuse them all.
            tool_name, self.tools = "hermes, in place of unknown markup", TOOL_FORMATS["hermes"]
        named = settings.reasoning_parser
        reasoning_name, self.reasoning = _choose(
            "reasoning_parser", named, REASONING_FORMATS, _REASONING_SIGNS, template
        )
        if settings.reasoning_config:
            self.reasoning = _configured(self.reasoning, settings.reasoning_config)
        self.reasoning_is_named = named not in ("auto", "none") or bool(settings.reasoning_config)
        # A call that is forced can be forced into any markup, so every model has one for that.
        self.forced_tools = self.tools or TOOL_FORMATS["hermes"]
        self.summary = ", ".join(
            f"{job} {name}" + (" (from the chat template)" if given == "auto" else "")
            for job, name, given in (
                ("tool calls", tool_name, settings.tool_call_parser),
                ("reasoning", reasoning_name, named),
            )
        )

    @property
    def markup(self) -> str:
        """Every marker. A special token that occurs in here has to reach the parser as text."""
        tools, reasoning = self.forced_tools, self.reasoning
        markers = [*tools.openers, *tools.name_ends, tools.call, tools.argument]
        return " ".join(markers + ([reasoning.start, reasoning.end] if reasoning else []))


def is_name(text: str) -> bool:
    """Whether this could name a tool or a key, as a placeholder such as `...` could not."""
    return bool(NAME.fullmatch(text)) and any(map(str.isalnum, text))


def _choose(
    setting: str, name: str, formats: dict[str, T], signs: dict[str, str], template: str
) -> tuple[str, T | None]:
    if name == "auto":
        name = next((each for each, sign in signs.items() if re.search(sign, template)), "none")
    if name != "none" and name not in formats:
        raise StartupError(
            f"{flag(setting)} must be auto, none or one of {', '.join(formats)}, not {short_repr(name)}"
        )
    return name, formats.get(name)


def _configured(usual: ReasoningFormat | None, config: dict[str, Any]) -> ReasoningFormat:
    """`reasoning_end_str` may put a few words before the usual marker."""
    usual = usual or ReasoningFormat()
    stated = {"reasoning_start_str": usual.start, "reasoning_end_str": usual.end} | config
    start, closing, *unknown = stated.values()
    if unknown or not all(isinstance(text, str) and text.strip() for text in (start, closing)):
        raise StartupError(
            "--reasoning-config takes two strings, reasoning_start_str and reasoning_end_str"
        )
    end = usual.end if usual.end in closing else closing.strip()
    return usual._replace(start=start.strip(), end=end, closing=closing)
