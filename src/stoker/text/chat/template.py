"""Renders a request's messages with the model's chat template."""

import uuid
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jinja2

from stoker.contract.errors import RequestError, StartupError, short_repr
from stoker.contract.files import read_json, read_text, user_path
from stoker.contract.model_files import read_templates
from stoker.contract.settings import Settings
from stoker.media.images import SourceImage
from stoker.media.processor import ChatImages, ImageProcessor
from stoker.text.chat.history import candidate_histories
from stoker.text.chat.jinja import (
    CompiledTemplate,
    cut_at_end_mark,
    function_variables,
    make_environment,
)
from stoker.text.chat.probes import TemplateProbes
from stoker.text.chat.tool_lists import (
    adapt_defer_loading,
    adapt_references,
    adapt_tools,
    as_function,
    write_tool_list,
)
from stoker.text.chat.turns import (
    ImagePart,
    ToolReference,
    Turn,
    read_turn,
    turn_kind,
    with_reasoning_fields,
)
from stoker.text.format_selection import Formats
from stoker.text.format_types import ReasoningFormat
from stoker.tokenizer.tokenizer import Tokenizer

# The content of any other kind of turn gets the form that the template wants of the user's.
_PROBED_KINDS = ("system", "developer", "assistant", "calling", "tool")
# A model that publishes no template gets the one here that is named after its `model_type`.
_OWN_TEMPLATES = Path(__file__).with_name("templates")


class Rendered(NamedTuple):
    text: str
    images: list[SourceImage]  # in the order of their placeholders in the text


class ChatTemplate:
    """A model's chat templates, and the tool and reasoning `formats` that go with them."""

    def __init__(
        self,
        folder: Path,
        tokenizer: Tokenizer,
        image_processor: ImageProcessor,
        settings: Settings,
        *,
        model_type: str = "",
        fallback: Mapping[str, str] = {},  # the templates to use if the tokenizer has none
    ) -> None:
        self._environment = make_environment()
        self._image_processor = image_processor
        self._content_format = settings.chat_template_content_format
        flag_value = settings.chat_template
        if flag_value is None:
            sources = read_templates(folder, tokenizer.config) or dict(fallback)
            sources = sources or _read_own_template(model_type)
        else:
            sources = {"default": _read_template_flag(flag_value)}
        self.default_source = sources.get("default")
        self.formats = Formats(settings, "\n".join(sources.values()))
        self._reasoning = self.formats.reasoning or ReasoningFormat()
        self._default_variables = {"documents": None, "tools": None, **tokenizer.named_tokens}
        self._default_variables |= settings.default_chat_template_kwargs
        try:
            self._templates = {name: self._compile(source) for name, source in sources.items()}
        except jinja2.TemplateSyntaxError as error:
            origin = _describe_origin(folder, flag_value)
            raise StartupError(f"{origin}, line {error.lineno}: {error.message}") from None

    def render(
        self,
        messages: Sequence[Mapping[str, Any]],
        *,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: list[dict[str, Any]] | None = None,
        variables: Mapping[str, Any] | None = None,
        source: str | None = None,
        effort: str | None = None,
        content_format: str = "auto",
    ) -> Rendered:
        """Returns the prompt's text and its images, or raises `RequestError`.

        `variables` are the request's `chat_template_kwargs`, and `source` is a template to use in
        place of the model's. `effort` is the request's reasoning effort. It sets `reasoning_effort`
        and `enable_thinking`, unless `variables` has them. A `content_format` other than "auto"
        replaces the settings' own.
        """
        if content_format not in ("auto", "string", "openai"):
            raise RequestError("chat_template_content_format must be auto, string or openai.")
        compiled = self._select_template(source, has_tools=bool(tools))
        if not messages:
            raise RequestError("messages must not be empty.", "messages")
        if continue_final_message and add_generation_prompt:
            raise RequestError(
                "continue_final_message needs add_generation_prompt to be false.",
                "continue_final_message",
            )
        probes = compiled.probes_with_tools if tools else compiled.probes_without_tools
        as_text = probes.needs_arguments_as_text
        turns = [read_turn(message, arguments_as_text=as_text) for message in messages]
        for turn in turns:
            if turn["role"] == "developer" and not compiled.knows_developer_role:
                turn["role"] = "system"
        # To continue a turn, mark where it ends and cut off what the template puts after that.
        end_mark = uuid.uuid4().hex if continue_final_message else ""
        if end_mark:
            turns[-1]["content"] = _append_text(turns[-1]["content"], end_mark + " ")

        asked: dict[str, Any] = {}
        if effort:
            asked["reasoning_effort"] = compiled.effort_levels.nearest(
                effort, among=self._reasoning.efforts
            )
            asked["enable_thinking"] = effort != "none"
        asked |= variables or {}
        context = self._with_own_names(self._default_variables, probes)
        context |= self._with_own_names(asked, probes)
        if tools:
            tools = [adapt_defer_loading(as_function(tool), probes) for tool in tools]
            tool_format = self.formats.forced_tools
            if tool_format.tool_list_layout and not probes.shows_tools:
                tool_list = write_tool_list(tools, tool_format)
                turns = _add_to_system_turn(turns, tool_list, field=tool_format.tool_list_field)
        context["tools"] = tools
        context["add_generation_prompt"] = add_generation_prompt
        if compiled.needs_function_variables:
            context = function_variables(tools) | context

        renderer = _Renderer(
            compiled.template,
            probes,
            context=context,
            image_processor=self._image_processor,
            content_format=self._content_format if content_format == "auto" else content_format,
            reasoning_as_part=self._reasoning.is_content_part and probes.needs_reasoning_as_part,
        )
        turns, text = renderer.render_most_faithful(turns, self.formats, end_mark=end_mark)
        images = renderer.open_images(turns)
        if end_mark:
            text = cut_at_end_mark(text, end_mark)
        return Rendered(text, images)

    def _with_own_names(
        self, variables: Mapping[str, Any], probes: TemplateProbes
    ) -> dict[str, Any]:
        """Returns the variables with those for reasoning also under the template's own names."""
        own_names = {
            "enable_thinking": probes.thinking_switch,
            "reasoning_effort": self._reasoning.effort_variable,
        }
        renamed = {own: variables[usual] for usual, own in own_names.items() if usual in variables}
        return renamed | dict(variables)

    def _select_template(self, source: str | None, *, has_tools: bool) -> CompiledTemplate:
        if source is not None:
            try:
                return self._compile(source)
            except Exception as error:  # beside Jinja's errors, Python's compiler has limits
                raise RequestError(
                    f"chat_template is not valid: {short_repr(str(error), 200)}", "chat_template"
                ) from None
        if has_tools and "tool_use" in self._templates:
            return self._templates["tool_use"]
        if "default" not in self._templates:
            raise RequestError(
                "This model has no chat template. Start the server with --chat-template, or send "
                "a plain prompt."
            )
        return self._templates["default"]

    def _compile(self, source: str) -> CompiledTemplate:
        return CompiledTemplate(self._environment, source, self._default_variables)


class _Renderer:
    """Renders the turns of one request. `context` has the template's variables but `messages`."""

    def __init__(
        self,
        template: jinja2.Template,
        probes: TemplateProbes,
        *,
        context: dict[str, Any],
        image_processor: ImageProcessor,
        content_format: str,
        reasoning_as_part: bool,
    ) -> None:
        self._template = template
        self._probes = probes
        self._context = context
        self._image_processor = image_processor
        self._content_format = content_format
        self._reasoning_as_part = reasoning_as_part

    def render_most_faithful(
        self, turns: list[Turn], formats: Formats, *, end_mark: str
    ) -> tuple[list[Turn], str]:
        """Returns the most faithful version of the turns that the template accepts, and its prompt.

        The prompt must contain `end_mark`. If no version works, the first one's error is raised.
        """
        errors: list[RequestError] = []
        for history in candidate_histories(turns, self._probes, formats.tools_in_text):
            candidate = adapt_references(history, self._context["tools"], self._probes)
            messages = self._to_messages(candidate)
            result = self._try_render(messages)
            # The first failure may be due to the tools, and not to the turns.
            if isinstance(result, RequestError) and not errors and self._adapt_tools():
                result = self._try_render(messages)
            if isinstance(result, RequestError):
                errors.append(result)
            elif end_mark in result:
                return candidate, result
            else:
                problem = "The chat template drops the final message."
                errors.append(RequestError(problem, "continue_final_message"))
        raise errors[0]

    def open_images(self, turns: list[Turn]) -> list[SourceImage]:
        """Fetches the turns' images, and returns them in the order in which the prompt has them.

        A template may reorder turns, such as tool results. So the turns are rendered again with a
        unique label in place of each image, which shows where the template put it.
        """
        parts = [part for turn in turns for part in turn["content"] if isinstance(part, ImagePart)]
        if not parts:
            return []
        images = self._image_processor.open([part.source for part in parts])
        labels = [uuid.uuid4().hex for _ in images]
        text = self._try_render(self._to_messages(_label_images(turns, labels)))
        if isinstance(text, RequestError):
            raise text
        positions = list(map(text.find, labels))
        if -1 in positions:
            raise RequestError("The chat template drops a message with an image.", "messages")
        ordered = ChatImages()
        num_placeholders = 0
        counted_up_to = 0
        for position, image in sorted(zip(positions, images, strict=True)):
            # A placeholder that is left beside the labels is one that a message's text spells out.
            num_placeholders += text.count(
                self._image_processor.placeholder, counted_up_to, position
            )
            ordered.add(image, num_placeholders)
            num_placeholders += 1
            counted_up_to = position
        return ordered

    def _adapt_tools(self) -> bool:
        """Simplifies the tools that the template refuses. Returns whether any were replaced."""
        original = self._context["tools"]
        self._context["tools"] = adapt_tools(original, self._probes, self._context)
        return self._context["tools"] is not original

    def _try_render(self, messages: list[dict[str, Any]]) -> str | RequestError:
        """Returns the prompt, or the error to report if no other version of the turns works."""
        try:
            return self._template.render(self._context | {"messages": messages})
        except Exception as error:  # a template is a program, and can raise anything
            reason = short_repr(str(error), 300)
            return RequestError(f"The chat template refused these messages: {reason}", "messages")

    def _to_messages(self, turns: list[Turn]) -> list[dict[str, Any]]:
        if self._probes.needs_reasoning_fields:
            turns = list(map(with_reasoning_fields, turns))
        messages = [turn | {"content": self._content_of(turn)} for turn in turns]
        return list(map(_with_reasoning_part, messages)) if self._reasoning_as_part else messages

    def _content_of(self, turn: Turn) -> Any:
        """Returns the content as a string or as a list of parts.

        Under the content format "auto" it keeps its own form, if the template shows that.
        """
        probes = self._probes
        content = turn["content"]
        kind = turn_kind(turn)
        if kind not in _PROBED_KINDS:
            kind = "user"
        is_auto = self._content_format == "auto"
        if isinstance(content, str) and is_auto and probes.accepts_strings(kind):
            return content
        as_parts = probes.accepts_part_lists(kind) if is_auto else self._content_format == "openai"
        parts = [content] if isinstance(content, str) else content
        if any(isinstance(part, ImagePart) for part in parts):
            marker = self._image_processor.tiling.marker
            if not (as_parts and probes.shows_image_as(kind, marker)):
                parts = [marker if isinstance(part, ImagePart) else part for part in parts]
        if as_parts or any(isinstance(part, ToolReference) for part in parts):
            return list(map(_template_part, parts))
        text = "\n".join(parts)  # as vLLM joins them
        if is_auto and probes.accepts_only_parts(kind):
            return [_template_part(text)]
        return text


def _template_part(part: str | ImagePart | ToolReference) -> dict[str, str]:
    """Returns a part of a turn's content in the form that templates read."""
    if isinstance(part, ToolReference):
        return {"type": "tool_reference", "name": part.name}
    return {"type": "text", "text": part} if isinstance(part, str) else {"type": "image"}


def _with_reasoning_part(message: dict[str, Any]) -> dict[str, Any]:
    """Returns an assistant's message with its reasoning as the first part of its content."""
    reasoning = message.get("reasoning")
    if message["role"] != "assistant" or not reasoning or not isinstance(reasoning, str):
        return message
    content = message["content"]
    parts = [_template_part(content)] if isinstance(content, str) else content
    return message | {"content": [{"type": "thinking", "thinking": reasoning}, *parts]}


def _add_to_system_turn(turns: list[Turn], text: str, *, field: str) -> list[Turn]:
    first, *rest = turns
    if first["role"] != "system":
        return [{"role": "system", "content": ""} | {field: text.lstrip()}, *turns]
    value = _append_text(first["content"], text) if field == "content" else text
    return [first | {field: value}, *rest]


def _label_images(turns: list[Turn], labels: list[str]) -> list[Turn]:
    """Returns the turns with the labels, in order, in place of their images."""
    unused = iter(labels)
    labelled = []
    for turn in turns:
        content = turn["content"]
        if isinstance(content, list):
            content = [next(unused) if isinstance(part, ImagePart) else part for part in content]
        labelled.append(turn | {"content": content})
    return labelled


def _append_text(content: Any, text: str) -> Any:
    if isinstance(content, str):
        return content + text
    *earlier, last = content
    return [*earlier, last + text] if isinstance(last, str) else [*content, text]


def _contains_jinja(text: str) -> bool:
    return "{{" in text or "{%" in text


def _read_own_template(model_type: str) -> dict[str, str]:
    paths = {path.stem: path for path in _OWN_TEMPLATES.glob("*.jinja")}
    return {"default": read_text(paths[model_type])} if model_type in paths else {}


def _read_template_flag(value: str) -> str:
    """Returns the source for --chat-template, whose value is a file or the template itself."""
    if _contains_jinja(value):
        return value
    path = user_path(value)
    is_json = path.suffix.lower() == ".json"
    source = read_json(path).get("chat_template") if is_json else read_text(path)
    if not isinstance(source, str):
        raise StartupError(f"{path} has no chat_template string")
    if not _contains_jinja(source):  # the file is empty, or a web page was saved in its place
        raise StartupError(f"--chat-template {path} holds no Jinja, so it would show no message")
    # Blank lines that an editor left after the last statement would end every prompt.
    return source.rstrip() if source.rstrip().endswith("%}") else source


def _describe_origin(folder: Path, flag_value: str | None) -> str:
    """Says where the template came from, for an error message."""
    if flag_value is None:
        return f"the chat template in {folder}"
    return "--chat-template" if _contains_jinja(flag_value) else f"--chat-template {flag_value}"
