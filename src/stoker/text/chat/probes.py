"""Finds out what a chat template supports by rendering small test conversations.

A template is a program, so its source alone does not tell. Each probe puts marker words into a few
turns, and looks at whether the template raises and whether the words reach the prompt.
"""

import re
from enum import Enum
from functools import cache, cached_property
from typing import Any, Literal

import jinja2

from stoker.text.chat.turns import REASONING_FIELDS, Turn, with_reasoning_fields

# These marker words are in no template.
_TEXT = "f0e1d2c3"
_OTHER_TEXT = "b4a59687"
_RESULT = "a7b8c9d0"
_TOOL_NAME = "c5d6e7f8"
_DEFERRED_TOOL_NAME = "d9c8b7a6"
# Some templates insist on call ids of nine characters.
_CALL_ID = "a1b2c3d4e"
_SECOND_CALL_ID = "e4d3c2b1a"
# This shows that a template printed a list of content parts as data, and not their text.
_PRINTED_PART = re.compile(r"""["']type["']: ["'](text|image|tool_reference)""")

_ContentForm = Literal["string", "text_parts", "image_part"]


class Support(Enum):
    """What a template does with one kind of turn, or one order of turns."""

    SHOWN = "shown"
    DROPPED = "dropped"  # it renders a prompt that lacks the turn, or has it out of place
    REFUSED = "refused"  # it raises an error


class TemplateProbes:
    """What one template supports. Each probe runs when it is first needed, and is then cached.

    Many templates take another path when there are tools, so an instance speaks either for requests
    that have tools or for those that have none. A `role` may also be "calling", as in `turn_kind`.
    """

    def __init__(
        self, template: jinja2.Template, variables: dict[str, Any], *, with_tools: bool
    ) -> None:
        self._template = template
        self._variables = variables | {"add_generation_prompt": True}
        self._with_tools = with_tools
        # These caches belong to the instance, so that a request's own template can be freed.
        self._render_role = cache(self._render_role_uncached)
        self.late_role_support = cache(self._late_role_support)

    def accepts_part_lists(self, role: str) -> bool:
        """Returns whether the template shows every text part of a list, and not just the first."""
        prompt = self._render_role(role, "text_parts") or ""
        return _TEXT in prompt and _OTHER_TEXT in prompt

    def accepts_strings(self, role: str) -> bool:
        return _TEXT in (self._render_role(role, "string") or "")

    def accepts_only_parts(self, role: str) -> bool:
        """Returns whether the template shows a list's first part, but not a plain string."""
        return not self.accepts_strings(role) and self._shows_first_part(role)

    def shows_image_as(self, role: str, marker: str) -> bool:
        """Returns whether the template itself writes `marker` for an image part."""
        return marker in (self._render_role(role, "image_part") or "")

    def role_support(self, role: str) -> Support:
        """Returns the support for a turn of this role in its usual place."""
        if self.accepts_strings(role) or self._shows_first_part(role):
            return Support.SHOWN
        return Support.REFUSED if self._render_role(role, "string") is None else Support.DROPPED

    def accepts_tools(self, tools: list[dict[str, Any]] | None, variables: dict[str, Any]) -> bool:
        return self.render_user_turn(variables | {"tools": tools}) is not None

    def render_user_turn(self, variables: dict[str, Any]) -> str | None:
        """Returns the prompt for one user turn with these variables, or None if it is refused."""
        return self._probe([self._turn("user")], variables)

    def try_render(self, messages: list[Turn], variables: dict[str, Any]) -> str | None:
        """Returns the prompt, or None if the template raises."""
        try:
            return self._template.render(self._variables | variables | {"messages": messages})
        except Exception:  # a template is a program, and can raise anything
            return None

    @cached_property
    def needs_arguments_as_text(self) -> bool:
        """Returns whether a call's arguments must be JSON text. Most templates want a mapping."""
        user = self._turn("user")
        as_mapping = self._probe([user, self._call_turn_with({})])
        as_text = self._probe([user, self._call_turn_with("{}")])
        return as_mapping is None and as_text is not None

    @cached_property
    def needs_reasoning_fields(self) -> bool:
        """Returns whether every assistant turn must have reasoning, even if that is empty."""
        turns = [_message(role, ".") for role in ("user", "assistant", "user")]
        variables = {"tools": self._tools}
        without_fields = self.try_render(turns, variables)
        with_fields = self.try_render(list(map(with_reasoning_fields, turns)), variables)
        return without_fields is None and with_fields is not None

    @cached_property
    def needs_reasoning_as_part(self) -> bool:
        """Returns whether earlier reasoning is shown only as a `thinking` part of the content."""
        user = self._turn("user")
        in_fields = self._turn("assistant") | dict.fromkeys(REASONING_FIELDS, _TEXT)
        as_part = _message("assistant", [{"type": "thinking", "thinking": _TEXT}, _text_part(".")])
        if _TEXT in (self._probe([user, in_fields]) or ""):
            return False
        return _TEXT in (self._probe([user, as_part]) or "")

    @cached_property
    def thinking_switch(self) -> str:
        """Returns the variable that turns reasoning on, which some templates call `thinking`."""
        # Granite's template ignores the switch if there are tools or a system turn.
        turns = [self._turn("user")]
        variables = {"tools": None, "add_generation_prompt": True}
        when_on = self.try_render(turns, variables | {"thinking": True})
        when_off = self.try_render(turns, variables | {"thinking": False})
        return "enable_thinking" if when_on == when_off else "thinking"

    @cached_property
    def shows_tools(self) -> bool:
        """Returns whether the prompt lists the request's tools."""
        user = self._turn("user")
        prompts = (self._probe([user]), self._probe([self._turn("system"), user]))
        return any(_TOOL_NAME in (prompt or "") for prompt in prompts)

    @cached_property
    def accepts_reasoning_with_text_and_call(self) -> bool:
        """Returns False if a turn with a call may have text or reasoning, but not both."""
        user = self._turn("user")
        reasoning = dict.fromkeys(REASONING_FIELDS, ".")
        with_both = self._accepts([user, self._call_turn(text=".") | reasoning])
        return with_both or not self._accepts([user, self._call_turn() | reasoning])

    @cached_property
    def puts_text_after_results(self) -> bool:
        """Returns whether the text beside a call follows its result, and its reasoning does not."""
        reasoning = dict.fromkeys(REASONING_FIELDS, _OTHER_TEXT)
        calling = self._call_turn(text=_TEXT) | reasoning
        prompt = self._probe([self._turn("user"), calling, self._turn("tool", _RESULT)]) or ""
        return 0 <= prompt.find(_OTHER_TEXT) < prompt.find(_RESULT) < prompt.find(_TEXT)

    @cached_property
    def call_support(self) -> Support:
        return self._support_for_calls(self._call_turn())

    @cached_property
    def call_with_text_support(self) -> Support:
        """Returns the support for a turn that has both text and a call."""
        return self._support_for_calls(self._call_turn(text="."))

    @cached_property
    def parallel_call_support(self) -> Support:
        return self._support_for_calls(self._call_turn(ids=(_CALL_ID, _SECOND_CALL_ID)))

    @cached_property
    def leading_call_support(self) -> Support:
        """Returns the support for a call before any user turn.

        Llama 3's template takes the first turn for the user's, whatever its role.
        """
        return self._support_for_calls(self._call_turn(), leading=True)

    @cached_property
    def accepts_any_call_id(self) -> bool:
        call_id = f"call_{_CALL_ID}{_CALL_ID}{_CALL_ID}"
        result = self._turn("tool") | {"tool_call_id": call_id}
        return self._accepts([self._turn("user"), self._call_turn(ids=(call_id,)), result])

    @cached_property
    def accepts_nameless_results(self) -> bool:
        result = self._turn("tool")
        del result["name"]
        return self._accepts([self._turn("user"), self._call_turn(), result])

    @cached_property
    def accepts_empty_assistant_turns(self) -> bool:
        return self._accepts([self._turn("user"), self._turn("assistant", ""), self._turn("user")])

    @cached_property
    def accepts_repeated_roles(self) -> bool:
        return self._accepts_kinds("user", "user", "assistant", "assistant", "user")

    @cached_property
    def accepts_call_after_assistant(self) -> bool:
        return self._accepts_kinds("user", "assistant", "calling", "tool")

    @cached_property
    def accepts_user_after_result(self) -> bool:
        return self._accepts_kinds("user", "calling", "tool", "user")

    @cached_property
    def accepts_unpaired_calls(self) -> bool:
        """Returns whether a call may lack its result, and a result its call."""
        return self._accepts_kinds("user", "calling", "user", "assistant", "tool", "assistant")

    @cached_property
    def accepts_no_user_turn(self) -> bool:
        """Returns whether a conversation may lack a user turn, or begin with the assistant's."""
        return self._accepts_kinds("system") and self._accepts_kinds("system", "assistant")

    @cached_property
    def defers_tools(self) -> bool:
        """Returns whether a tool with `defer_loading` is hidden until a result refers to it."""
        reference = {"type": "tool_reference", "name": _DEFERRED_TOOL_NAME}
        before = self._render_tool_search(".")
        after = self._render_tool_search([reference])
        return bool(before) and _DEFERRED_TOOL_NAME not in before and _DEFERRED_TOOL_NAME in after

    @cached_property
    def shows_text_beside_references(self) -> bool:
        text = _text_part(_TEXT)
        reference = {"type": "tool_reference", "name": _DEFERRED_TOOL_NAME}
        prompt = self._render_tool_search([text, reference, text])
        return _TEXT in prompt and _DEFERRED_TOOL_NAME in prompt

    @cached_property
    def _tools(self) -> list[dict[str, Any]] | None:
        """Returns the value of `tools` in probes."""
        if self._with_tools:
            return [_tool(_TOOL_NAME)]
        # A template that is meant only for tool use loops over `tools`, and needs an empty list.
        candidates: list[list[dict[str, Any]] | None] = [None, []]
        for tools in candidates:
            for content in (".", [_text_part(".")]):
                if self.try_render([_message("user", content)], {"tools": tools}) is not None:
                    return tools
        return None

    def _shows_first_part(self, role: str) -> bool:
        return _TEXT in (self._render_role(role, "text_parts") or "")

    def _late_role_support(self, role: str) -> Support:
        """Returns the support for a system or developer turn in the middle of a conversation.

        It must be shown in its place. A template that moves it to the top spoils the prefix cache.
        """
        turns = [
            self._turn("user", _OTHER_TEXT),
            self._turn("assistant"),
            self._turn(role, _TEXT),
            self._turn("user"),
        ]
        prompt = self._probe(turns)
        if prompt is None:
            return Support.REFUSED
        is_in_place = 0 <= prompt.find(_OTHER_TEXT) < prompt.find(_TEXT)
        return Support.SHOWN if is_in_place else Support.DROPPED

    def _render_role_uncached(self, role: str, form: _ContentForm) -> str | None:
        """Returns the prompt of a short conversation with a turn of this role and content form."""
        contents = {
            "string": _TEXT,
            "text_parts": [_text_part(_TEXT), _text_part(_OTHER_TEXT)],
            "image_part": [{"type": "image"}],
        }
        turn = _message(role, contents[form])
        if role == "user":
            return self._probe([turn])
        if role in ("system", "developer"):
            return self._probe([turn, self._turn("user")])
        if role == "assistant":
            return self._probe([self._turn("user"), turn])
        if role == "calling":
            calling = self._call_turn() | {"content": turn["content"]}
            return self._probe([self._turn("user"), calling, self._turn("tool")])
        return self._probe([self._turn("user"), self._call_turn(), turn])

    def _support_for_calls(self, calling: Turn, *, leading: bool = False) -> Support:
        """Looks for the tool's name once for each call in the turn.

        The list of tools names the tool too, so only the increase over a plain prompt counts. A
        call's id will do too, since Kimi's template writes only that, and its ids hold the name.
        """
        user = self._turn("user")
        turns = [calling, user] if leading else [user, calling]
        prompt = self._probe(turns)
        if prompt is None:
            return Support.REFUSED
        # Some templates take a final turn for the start of a reply, and show only its text.
        longer_prompt = self._probe([*turns, self._turn("user", _OTHER_TEXT)]) or ""
        plain_prompt = self._probe([user]) or ""
        num_names = max(prompt.count(_TOOL_NAME), longer_prompt.count(_TOOL_NAME))
        num_shown = num_names - plain_prompt.count(_TOOL_NAME)
        calls = calling["tool_calls"]
        shows_ids = all(call["id"] in prompt for call in calls)
        return Support.SHOWN if num_shown >= len(calls) or shows_ids else Support.DROPPED

    def _render_tool_search(self, result: Any) -> str:
        """Returns the prompt after a call with this result, when one of the tools is deferred."""
        tools = [_tool(_TOOL_NAME), _tool(_DEFERRED_TOOL_NAME, defer_loading=True)]
        turns = [self._turn("user"), self._call_turn(), _message("tool", result)]
        return self._probe(turns, {"tools": tools}) or ""

    def _turn(self, role: str, text: str = ".") -> Turn:
        """Returns a turn whose content is in the form that the template accepts."""
        return _message(role, text if self.accepts_strings("user") else [_text_part(text)])

    def _call_turn(self, text: str = "", ids: tuple[str, ...] = (_CALL_ID,)) -> Turn:
        """Returns a turn with one call for each id, in the form that the template accepts."""
        return self._call_turn_with("{}" if self.needs_arguments_as_text else {}, text, ids)

    def _call_turn_with(
        self, arguments: Any, text: str = "", ids: tuple[str, ...] = (_CALL_ID,)
    ) -> Turn:
        function = {"name": _TOOL_NAME, "arguments": arguments}
        calls = [{"id": call_id, "type": "function", "function": function} for call_id in ids]
        return self._turn("assistant", text) | {"tool_calls": calls}

    def _accepts_kinds(self, *kinds: str) -> bool:
        """Returns whether the template accepts turns of these kinds in this order."""
        turns = [self._call_turn() if kind == "calling" else self._turn(kind) for kind in kinds]
        return self._accepts(turns)

    def _accepts(self, turns: list[Turn]) -> bool:
        return self._probe(turns) is not None

    def _probe(self, turns: list[Turn], variables: dict[str, Any] | None = None) -> str | None:
        """Returns the prompt, None if the template raises, or "" if it prints parts as data."""
        if self.needs_reasoning_fields:
            turns = list(map(with_reasoning_fields, turns))
        prompt = self.try_render(turns, {"tools": self._tools} | (variables or {}))
        return "" if prompt and _PRINTED_PART.search(prompt) else prompt


def needs_variables(
    template: jinja2.Template, variables: dict[str, Any], extra: dict[str, Any]
) -> bool:
    """Returns whether the template renders a user turn only if it also gets those in `extra`."""
    probes = TemplateProbes(template, variables, with_tools=True)
    turns = [_message("user", ".")]
    return probes.try_render(turns, {}) is None and probes.try_render(turns, extra) is not None


def _message(role: str, content: Any) -> Turn:
    if role in ("tool", "function"):
        return {"role": role, "content": content, "tool_call_id": _CALL_ID, "name": _TOOL_NAME}
    return {"role": role, "content": content}


def _text_part(text: str) -> dict[str, str]:
    return {"type": "text", "text": text}


def _tool(name: str, **extra_fields: Any) -> dict[str, Any]:
    properties = {"a": {"type": "string", "description": "."}}
    parameters = {"type": "object", "properties": properties, "required": []}
    function = {"name": name, "description": ".", "parameters": parameters, **extra_fields}
    return {"type": "function", "function": function}
