"""What a chat template can show, found by trying it. Its source alone does not tell."""

import re
from enum import Enum
from functools import cache, cached_property
from typing import Any

import jinja2

from stoker.text.chat.turns import Turn, with_thought

# These words are in no template.
_TEXT, _OTHER, _TOOL_NAME, _DEFERRED_NAME = "f0e1d2c3", "b4a59687", "c5d6e7f8", "d9c8b7a6"
_CALL_ID, _SECOND_CALL_ID = "a1b2c3d4e", "e4d3c2b1a"  # Mistral's templates want nine characters
_PRINTED_PART = re.compile(r"""["']type["']: ["'](text|image|tool_reference)""")


class Verdict(Enum):
    """What a template does with one kind of turn, or one order of turns."""

    SHOWN = "shown"
    DROPPED = "dropped"  # it renders a prompt that lacks the turn, or has it out of place
    REFUSED = "refused"  # it raises an error


class Abilities:
    """Each probe runs when it is first needed.

    Many templates take another path when there are tools, so an instance speaks either for requests
    that have tools or for those that have none. A `role` may also be "calling", as in `turn_kind`.
    """

    def __init__(
        self, template: jinja2.Template, variables: dict[str, Any], *, with_tools: bool
    ) -> None:
        self._template = template
        self._variables = variables | {"add_generation_prompt": True}
        self._with_tools = with_tools
        self._render_role = cache(self._render_one_turn)
        self.late = cache(self._late)

    def takes_lists(self, role: str) -> bool:
        """Some templates show only the first part of a list, which does not count."""
        text = self._render_role(role, "text") or ""
        return _TEXT in text and _OTHER in text

    def takes_strings(self, role: str) -> bool:
        return _TEXT in (self._render_role(role, "string") or "")

    def takes_one_part_only(self, role: str) -> bool:
        """Whether it shows neither a string nor a whole list, but only a list's first part."""
        return not self.takes_strings(role) and _TEXT in (self._render_role(role, "text") or "")

    def shows_image_as(self, role: str, marker: str) -> bool:
        return marker in (self._render_role(role, "image") or "")

    def role(self, role: str) -> Verdict:
        """The verdict on a turn of this role in its usual place."""
        if self.takes_strings(role) or _TEXT in (self._render_role(role, "text") or ""):
            return Verdict.SHOWN
        return Verdict.REFUSED if self._render_role(role, "string") is None else Verdict.DROPPED

    def takes_tools(self, tools: list[dict[str, Any]] | None, variables: dict[str, Any]) -> bool:
        return self.render_question(variables | {"tools": tools}) is not None

    def render_question(self, variables: dict[str, Any]) -> str | None:
        """The prompt for one user's turn with these variables set, or None if that is refused."""
        return self._try([self._turn("user")], variables)

    def run(self, messages: list[Turn], variables: dict[str, Any]) -> str | None:
        """The prompt, or None if the template fails."""
        try:
            return self._template.render(self._variables | variables | {"messages": messages})
        except Exception:  # a template is a program, and can fail anyhow
            return None

    @cached_property
    def wants_argument_text(self) -> bool:
        """Whether a call's arguments must be JSON text. Most templates want a mapping."""
        question = self._turn("user")
        as_mapping = self._try([question, self._calling({})])
        as_text = self._try([question, self._calling("{}")])
        return as_mapping is None and as_text is not None

    @cached_property
    def wants_thoughts(self) -> bool:
        """Whether every turn of the assistant's must have reasoning, even if that is empty."""
        turns = [_message(role, ".") for role in ("user", "assistant", "user")]
        bare, thoughtful = (
            self.run(each, {"tools": self._tools}) for each in (turns, [*map(with_thought, turns)])
        )
        return bare is None and thoughtful is not None

    @cached_property
    def calls(self) -> Verdict:
        return self._calls_verdict(self._call_turn(), 1)

    @cached_property
    def calls_beside_text(self) -> Verdict:
        return self._calls_verdict(self._call_turn(text="."), 1)

    @cached_property
    def parallel_calls(self) -> Verdict:
        return self._calls_verdict(self._call_turn(ids=(_CALL_ID, _SECOND_CALL_ID)), 2)

    @cached_property
    def opening_calls(self) -> Verdict:
        """Llama 3's template takes the first turn for the user's, whatever its role."""
        return self._calls_verdict(self._call_turn(), 1, opening=True)

    @cached_property
    def takes_any_call_id(self) -> bool:
        call_id = "call_" + 3 * _CALL_ID
        result = self._turn("tool") | {"tool_call_id": call_id}
        return self._takes(self._turn("user"), self._call_turn(ids=(call_id,)), result)

    @cached_property
    def takes_nameless_results(self) -> bool:
        result = self._turn("tool")
        del result["name"]
        return self._takes(self._turn("user"), self._call_turn(), result)

    @cached_property
    def takes_empty_answers(self) -> bool:
        return self._takes(self._turn("user"), self._turn("assistant", ""), self._turn("user"))

    @cached_property
    def takes_repeated_roles(self) -> bool:
        question, answer = self._turn("user"), self._turn("assistant")
        return self._takes(question, question, answer, answer, question)

    @cached_property
    def takes_calls_after_answer(self) -> bool:
        turns = self._turn("user"), self._turn("assistant"), self._call_turn(), self._turn("tool")
        return self._takes(*turns)

    @cached_property
    def takes_question_after_result(self) -> bool:
        question = self._turn("user")
        return self._takes(question, self._call_turn(), self._turn("tool"), question)

    @cached_property
    def takes_unpaired_calls(self) -> bool:
        """Whether a call may lack its result, and a result its call."""
        question, answer, result = map(self._turn, ("user", "assistant", "tool"))
        return self._takes(question, self._call_turn(), question, answer, result, answer)

    @cached_property
    def takes_no_question(self) -> bool:
        """Whether a conversation may lack a user's turn, or begin with the assistant's."""
        system = self._turn("system")
        return self._takes(system) and self._takes(system, self._turn("assistant"))

    @cached_property
    def defers_tools(self) -> bool:
        """Whether a tool with `defer_loading` is hidden until a result refers to it."""
        reference = {"type": "tool_reference", "name": _DEFERRED_NAME}
        before, after = self._search("."), self._search([reference])
        return bool(before) and _DEFERRED_NAME not in before and _DEFERRED_NAME in after

    @cached_property
    def shows_text_beside_references(self) -> bool:
        text = {"type": "text", "text": _TEXT}
        reference = {"type": "tool_reference", "name": _DEFERRED_NAME}
        shown = self._search([text, reference, text])
        return _TEXT in shown and _DEFERRED_NAME in shown

    @cached_property
    def _tools(self) -> list[dict[str, Any]] | None:
        if self._with_tools:
            return [_tool(_TOOL_NAME)]
        # A template that is meant for tools alone loops over them unasked.
        for tools in (None, list[dict[str, Any]]()):
            for content in (".", [{"type": "text", "text": "."}]):
                if self.run([{"role": "user", "content": content}], {"tools": tools}) is not None:
                    return tools
        return None

    def _late(self, role: str) -> Verdict:
        """A system turn must be shown in its place. To hoist it would spoil the cached prefix."""
        turns = [("user", _OTHER), ("assistant", "."), (role, _TEXT), ("user", ".")]
        text = self._try([self._turn(*each) for each in turns])
        if text is None:
            return Verdict.REFUSED
        return Verdict.SHOWN if 0 <= text.find(_OTHER) < text.find(_TEXT) else Verdict.DROPPED

    def _render_one_turn(self, role: str, form: str) -> str | None:
        """The prompt for one message of a role, whose content is a string, text or an image."""
        parts = {
            "text": [{"type": "text", "text": _TEXT}, {"type": "text", "text": _OTHER}],
            "image": [{"type": "image"}],
        }
        turn = _message(role, parts.get(form, _TEXT))
        if role == "user":
            return self._try([turn])
        if role in ("system", "developer"):
            return self._try([turn, self._turn("user")])
        if role == "assistant":
            return self._try([self._turn("user"), turn])
        if role == "calling":
            calling = self._call_turn() | {"content": turn["content"]}
            return self._try([self._turn("user"), calling, self._turn("tool")])
        return self._try([self._turn("user"), self._call_turn(), turn])

    def _calls_verdict(self, calling: Turn, count: int, *, opening: bool = False) -> Verdict:
        """The list of tools and the results may name the tool too, so only the increase counts."""
        question = self._turn("user")
        turns = [calling, question] if opening else [question, calling]
        if (ending_there := self._try(turns)) is None:
            return Verdict.REFUSED
        # Some templates take a final turn for the start of a reply, and show only its text.
        going_on = self._try([*turns, self._turn("user", _OTHER)]) or ""
        shown = max(ending_there.count(_TOOL_NAME), going_on.count(_TOOL_NAME))
        added = shown - (self._try([question]) or "").count(_TOOL_NAME)
        return Verdict.SHOWN if added >= count else Verdict.DROPPED

    def _search(self, found: Any) -> str:
        """The prompt after a call whose result is `found`, with a deferred tool on offer."""
        tools = [_tool(_TOOL_NAME), _tool(_DEFERRED_NAME, defer_loading=True)]
        turns = [self._turn("user"), self._call_turn(), _message("tool", found)]
        return self._try(turns, {"tools": tools}) or ""

    def _turn(self, role: str, text: str = ".") -> Turn:
        as_string = self.takes_strings("user")
        return _message(role, text if as_string else [{"type": "text", "text": text}])

    def _call_turn(self, text: str = "", ids: tuple[str, ...] = (_CALL_ID,)) -> Turn:
        return self._calling("{}" if self.wants_argument_text else {}, text, ids)

    def _calling(self, arguments: Any, text: str = "", ids: tuple[str, ...] = (_CALL_ID,)) -> Turn:
        function = {"name": _TOOL_NAME, "arguments": arguments}
        calls = [{"id": each, "type": "function", "function": function} for each in ids]
        return self._turn("assistant", text) | {"tool_calls": calls}

    def _takes(self, *messages: Turn) -> bool:
        return self._try(list(messages)) is not None

    def _try(self, messages: list[Turn], variables: dict[str, Any] | None = None) -> str | None:
        """None if the template fails, and empty if it prints a list of parts as data."""
        if self.wants_thoughts:
            messages = list(map(with_thought, messages))
        text = self.run(messages, {"tools": self._tools} | (variables or {}))
        return "" if text and _PRINTED_PART.search(text) else text


def needs(template: jinja2.Template, variables: dict[str, Any], more: dict[str, Any]) -> bool:
    """Whether the template renders a question only when it also gets the variables in `more`."""
    abilities = Abilities(template, variables, with_tools=True)
    question = [_message("user", ".")]
    return abilities.run(question, {}) is None and abilities.run(question, more) is not None


def _message(role: str, content: Any) -> Turn:
    if role in ("tool", "function"):
        return {"role": role, "content": content, "tool_call_id": _CALL_ID, "name": _TOOL_NAME}
    return {"role": role, "content": content}


def _tool(name: str, **more: Any) -> dict[str, Any]:
    properties = {"a": {"type": "string", "description": "."}}
    parameters = {"type": "object", "properties": properties, "required": []}
    function = {"name": name, "description": ".", "parameters": parameters, **more}
    return {"type": "function", "function": function}
