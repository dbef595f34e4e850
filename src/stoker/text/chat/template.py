"""Chat templates, rendered in a sandbox with the helpers that transformers gives them."""

import json
import re
import uuid
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import jinja2
import jinja2.ext
import jinja2.nodes
import jinja2.parser
import jinja2.sandbox

from stoker.contract.errors import RequestError, StartupError, short_repr
from stoker.contract.files import read_json, read_text, user_path
from stoker.contract.model_files import read_templates
from stoker.contract.settings import Settings
from stoker.media.images import SourceImage
from stoker.media.processor import ChatPhotos, Vision
from stoker.text.chat.efforts import Efforts
from stoker.text.chat.history import recasts
from stoker.text.chat.probes import Abilities, needs
from stoker.text.chat.tool_lists import accepted_tools, as_function, with_deferral, with_references
from stoker.text.chat.turns import (
    ImagePart,
    ToolReference,
    Turn,
    read_turn,
    turn_kind,
    with_thought,
)
from stoker.text.formats import Formats
from stoker.tokenizer.tokenizer import Tokenizer


class Rendered(NamedTuple):
    text: str
    photos: list[SourceImage]  # in the order of their placeholders


class _GenerationTag(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's text for training. Here it changes nothing."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **layout: Any) -> str:
    """Jinja's own filter escapes for HTML and sorts keys, which no model was trained on."""
    if isinstance(value, Iterator):  # as `map` returns; llama.cpp's templates count on a list
        value = list(value)
    return json.dumps(value, ensure_ascii=ensure_ascii, **layout)


def _function_variables(tools: list[dict[str, Any]] | None) -> dict[str, str]:
    """FireFunction's template reads these in place of `tools` and `strftime_now`."""
    functions = _to_json(tools or [], indent=2, default=str)
    return {"functions": functions, "datetime": datetime.now().strftime("%b %d %Y")}


class _Program:
    """A compiled template, and what probing it shows."""

    def __init__(self, template: jinja2.Template, source: str, variables: dict[str, Any]) -> None:
        self.template = template
        # Most templates drop a role that they do not know, or print a name that the model lacks.
        self.knows_developer = bool(re.search("[\"']developer[\"']", source))
        self.needs_function_text = "datetime" in source and needs(
            template, variables, _function_variables(None)
        )
        if self.needs_function_text:
            variables = _function_variables(None) | variables
        self.with_tools = Abilities(template, variables, with_tools=True)
        self.without_tools = Abilities(template, variables, with_tools=False)
        self.efforts = Efforts(source, self.without_tools)


class ChatTemplate:
    def __init__(
        self, folder: Path, tokenizer: Tokenizer, vision: Vision, settings: Settings
    ) -> None:
        self._environment = environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True,
            lstrip_blocks=True,
            extensions=[jinja2.ext.loopcontrols, _GenerationTag],
        )
        environment.filters["tojson"] = _to_json
        environment.globals["raise_exception"] = _raise_exception
        environment.globals["strftime_now"] = lambda layout: datetime.now().strftime(layout)
        self._variables = {"documents": None, "tools": None, **tokenizer.named_tokens}
        self._variables |= settings.default_chat_template_kwargs
        self._vision, self._content_format = vision, settings.chat_template_content_format
        stated = settings.chat_template
        if stated is None:
            sources = read_templates(folder, tokenizer.config)
        else:
            sources = {"default": _source(stated)}
        self.formats = Formats(settings, "\n".join(sources.values()))
        try:
            self._programs = {name: self._compile(text) for name, text in sources.items()}
        except jinja2.TemplateSyntaxError as error:
            origin = f"the chat template in {folder}" if stated is None else "--chat-template"
            origin += f" {stated}" if stated and not _is_inline(stated) else ""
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
    ) -> Rendered:
        """`source` is a template to use in place of the model's.

        `effort` is a request's reasoning effort. It sets variables, unless `variables` has them.
        """
        program = (tools and self._programs.get("tool_use")) or self._programs.get("default")
        if source is not None:
            try:
                program = self._compile(source)
            except Exception as error:  # Python's own compiler has limits too
                raise RequestError(
                    f"chat_template is not valid: {short_repr(str(error), 200)}", "chat_template"
                ) from None
        if not program:
            raise RequestError(
                "This model has no chat template. Start the server with --chat-template, or send "
                "a plain prompt."
            )
        if not messages:
            raise RequestError("messages must not be empty.", "messages")
        if continue_final_message and add_generation_prompt:
            raise RequestError(
                "continue_final_message needs add_generation_prompt to be false.",
                "continue_final_message",
            )
        abilities = program.with_tools if tools else program.without_tools
        turns = [read_turn(each, argument_text=abilities.wants_argument_text) for each in messages]
        for turn in turns:
            if turn["role"] == "developer" and not program.knows_developer:
                turn["role"] = "system"
        # To continue a turn, mark where it ends and cut off what the template puts after that. The
        # mark ends in a space, which shows whether the template trims the turn's own spaces.
        mark = uuid.uuid4().hex if continue_final_message else ""
        if mark:
            turns[-1]["content"] = _extended(turns[-1]["content"], mark + " ")
        given: dict[str, Any] = dict(self._variables)
        if effort:
            given["reasoning_effort"] = program.efforts.rounded(effort)
            given["enable_thinking"] = effort != "none"
        given |= variables or {}
        given["tools"] = tools and [with_deferral(as_function(tool), abilities) for tool in tools]
        given["add_generation_prompt"] = add_generation_prompt
        if program.needs_function_text:
            given = _function_variables(given["tools"]) | given

        turns, text = self._first_accepted(program, abilities, turns, given, mark)
        photos: list[SourceImage] = []
        if images := [p for turn in turns for p in turn["content"] if isinstance(p, ImagePart)]:
            opened = self._vision.open([image.source for image in images])
            photos = self._in_rendered_order(opened, program, abilities, turns, given)
        if not mark:
            return Rendered(text, photos)
        before, _, after = text.rpartition(mark)
        return Rendered(before if after.startswith(" ") else before.rstrip(), photos)

    def _compile(self, source: str) -> _Program:
        return _Program(self._environment.from_string(source), source, self._variables)

    def _first_accepted(
        self,
        program: _Program,
        abilities: Abilities,
        turns: list[Turn],
        given: dict[str, Any],
        mark: str,
    ) -> tuple[list[Turn], str]:
        """The most faithful form of the turns that the template takes, and its prompt.

        The prompt must hold `mark`. If the template refuses the tools, `given` gets recast ones.
        """
        refusals: list[RequestError] = []
        for recast in recasts(turns, abilities, self.formats.forced_tools):
            form = with_references(recast, given["tools"], abilities)
            messages = self._messages(abilities, form)
            text = _run(program, messages, given)
            if isinstance(text, RequestError) and not refusals:
                tools = accepted_tools(given["tools"], abilities, given)
                if tools is not given["tools"]:
                    given["tools"] = tools
                    text = _run(program, messages, given)
            if isinstance(text, RequestError):
                refusals.append(text)
            elif mark in text:
                return form, text
            else:
                problem = "The chat template drops the final message."
                refusals.append(RequestError(problem, "continue_final_message"))
        raise refusals[0]

    def _messages(self, abilities: Abilities, turns: list[Turn]) -> list[dict[str, Any]]:
        if abilities.wants_thoughts:
            turns = list(map(with_thought, turns))
        return [turn | {"content": self._content(abilities, turn)} for turn in turns]

    def _content(self, abilities: Abilities, turn: Turn) -> Any:
        """The content as it came, if the template shows it so, and otherwise in the other form."""
        content, role = turn["content"], turn_kind(turn)
        role = role if role in ("system", "developer", "assistant", "calling", "tool") else "user"
        form = self._content_format
        if isinstance(content, str) and form == "auto" and abilities.takes_strings(role):
            return content
        takes_lists = abilities.takes_lists(role) if form == "auto" else form == "openai"
        if isinstance(content, str):
            content = [content]
        if any(isinstance(part, ImagePart) for part in content):
            marker = self._vision.tiling.marker
            if not (takes_lists and abilities.shows_image_as(role, marker)):
                content = [marker if isinstance(part, ImagePart) else part for part in content]
        if takes_lists or any(isinstance(part, ToolReference) for part in content):
            return list(map(_written_part, content))
        text = "\n".join(content)  # as vLLM joins them
        if form == "auto" and abilities.takes_one_part_only(role):
            return [_written_part(text)]
        return text

    def _in_rendered_order(
        self,
        photos: list[SourceImage],
        program: _Program,
        abilities: Abilities,
        turns: list[Turn],
        given: dict[str, Any],
    ) -> ChatPhotos:
        """Renders again with a label for each image, which shows where the template put it.

        A template may reorder turns, as GLM's does tool results. A placeholder that is left beside
        the labels was spelt out by some text.
        """
        labels = [uuid.uuid4().hex for _ in photos]
        unused = iter(labels)
        labelled = []
        for turn in turns:
            if isinstance(content := turn["content"], list):
                content = [next(unused) if isinstance(p, ImagePart) else p for p in content]
            labelled.append(turn | {"content": content})
        text = _run(program, self._messages(abilities, labelled), given)
        if isinstance(text, RequestError):
            raise text
        places = list(map(text.find, labels))
        if -1 in places:
            raise RequestError("The chat template drops a message with an image.", "messages")
        ordered, placeholders, start = ChatPhotos(), 0, 0
        for place, photo in sorted(zip(places, photos, strict=True)):
            placeholders += text.count(self._vision.placeholder, start, place)
            ordered.add(photo, placeholders)
            placeholders += 1
            start = place
        return ordered


def _run(
    program: _Program, messages: list[dict[str, Any]], given: dict[str, Any]
) -> str | RequestError:
    """The prompt, or the error to report if no other form of the messages does better."""
    try:
        return program.template.render(given | {"messages": messages})
    except Exception as error:  # a template is a program, and odd messages can fail it anyhow
        return RequestError(
            f"The chat template refused these messages: {short_repr(str(error), 300)}", "messages"
        )


def _written_part(part: str | ImagePart | ToolReference) -> dict[str, str]:
    if isinstance(part, ToolReference):
        return {"type": "tool_reference", "name": part.name}
    return {"type": "text", "text": part} if isinstance(part, str) else {"type": "image"}


def _extended(content: Any, text: str) -> Any:
    if isinstance(content, str):
        return content + text
    *earlier, last = content
    return [*earlier, last + text] if isinstance(last, str) else [*content, text]


def _is_inline(text: str) -> bool:
    return "{{" in text or "{%" in text


def _source(stated: str) -> str:
    """`--chat-template` is a file, or else the template itself."""
    if _is_inline(stated):
        return stated
    path = user_path(stated)
    is_json = path.suffix.lower() == ".json"
    source = read_json(path).get("chat_template") if is_json else read_text(path)
    if not isinstance(source, str):
        raise StartupError(f"{path} has no chat_template string")
    if not _is_inline(source):  # empty, or a web page saved in its place
        raise StartupError(f"--chat-template {path} holds no Jinja, so it would show no message")
    # Blank lines that an editor left after the last statement would end every prompt.
    return source.rstrip() if source.rstrip().endswith("%}") else source
