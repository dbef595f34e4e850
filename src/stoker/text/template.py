"""Chat templates, rendered in a sandbox with the helpers that transformers gives them."""

import json
import re
import uuid
from collections.abc import Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import jinja2
import jinja2.ext
import jinja2.nodes
import jinja2.parser
import jinja2.sandbox

from stoker.contract.errors import RequestError, StartupError, brief
from stoker.contract.files import read_json, read_text, user_path
from stoker.contract.model_files import read_templates
from stoker.contract.settings import Settings
from stoker.text.formats import Formats
from stoker.text.history import adapt
from stoker.text.images import Photo
from stoker.text.probes import Abilities
from stoker.text.tokenizer import Tokenizer
from stoker.text.turns import ImagePart, Turn, read_turn
from stoker.text.vision import Vision


class Rendered(NamedTuple):
    text: str
    photos: list[Photo]  # in the order of their placeholders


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
    return json.dumps(value, ensure_ascii=ensure_ascii, **layout)


class _Program(NamedTuple):
    template: jinja2.Template
    abilities: Abilities
    knows_developer: bool  # most templates drop a role that they do not know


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
    ) -> Rendered:
        """`source` is a template to use in place of the model's."""
        template = (tools and self._programs.get("tool_use")) or self._programs.get("default")
        if source is not None:
            try:
                template = self._compile(source)
            except Exception as error:  # Python's own compiler has limits too
                raise RequestError(
                    f"chat_template is not valid: {brief(str(error), 200)}", "chat_template"
                ) from None
        if not template:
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
        turns = [read_turn(message) for message in messages]
        for turn in turns:
            if turn["role"] == "developer" and not template.knows_developer:
                turn["role"] = "system"
        turns = adapt(turns, template.abilities, self.formats.forced_tools)
        images = [part for turn in turns for part in turn["content"] if isinstance(part, ImagePart)]
        photos = self._vision.open([image.source for image in images])
        # To continue a turn, mark where it ends and cut off what the template puts after that. The
        # mark ends in a space, which shows whether the template trims the turn's own spaces.
        mark = uuid.uuid4().hex
        if continue_final_message:
            turns[-1]["content"] = _extended(turns[-1]["content"], mark + " ")
        given = {**self._variables, **(variables or {})}
        given |= {"tools": tools, "add_generation_prompt": add_generation_prompt}
        text = self._run(template, turns, given)
        if photos:
            photos = self._in_rendered_order(photos, template, turns, given)
        if not continue_final_message:
            return Rendered(text, photos)
        before, found, after = text.rpartition(mark)
        if not found:
            raise RequestError(
                "The chat template drops the final message.", "continue_final_message"
            )
        return Rendered(before if after.startswith(" ") else before.rstrip(), photos)

    def _compile(self, source: str) -> _Program:
        template = self._environment.from_string(source)
        knows_developer = bool(re.search("[\"']developer[\"']", source))
        return _Program(template, Abilities(template, self._variables), knows_developer)

    def _run(self, template: _Program, turns: list[Turn], given: dict[str, Any]) -> str:
        messages = [turn | {"content": self._content(template.abilities, turn)} for turn in turns]
        try:
            return template.template.render(given | {"messages": messages})
        except Exception as error:  # a template is a program, and odd messages can fail it anyhow
            raise RequestError(
                f"The chat template refused these messages: {brief(str(error), 300)}", "messages"
            ) from None

    def _content(self, template: Abilities, turn: Turn) -> Any:
        """The content as it came, if the template shows it so, and otherwise in the other form."""
        content, role = turn["content"], turn["role"]
        role = role if role in ("system", "assistant", "tool") else "user"
        form = self._content_format
        if isinstance(content, str) and form == "auto" and template.takes_strings(role):
            return content
        takes_lists = template.takes_lists(role) if form == "auto" else form == "openai"
        if isinstance(content, str):
            content = [content]
        if any(isinstance(part, ImagePart) for part in content):
            marker = self._vision.tiling.marker
            if not takes_lists or marker not in template.shown(role, "image"):
                content = [part if isinstance(part, str) else marker for part in content]
        if not takes_lists:
            return "\n".join(content)  # as vLLM joins them
        return [
            {"type": "text", "text": part} if isinstance(part, str) else {"type": "image"}
            for part in content
        ]

    def _in_rendered_order(
        self,
        photos: list[Photo],
        template: _Program,
        turns: list[Turn],
        given: dict[str, Any],
    ) -> list[Photo]:
        """A template may reorder turns, as GLM's does tool results. Labels show how it did."""
        labels = [uuid.uuid4().hex for _ in photos]
        unused = iter(labels)
        labelled = [
            turn | {"content": [p if isinstance(p, str) else next(unused) for p in turn["content"]]}
            if isinstance(turn["content"], list)
            else turn
            for turn in turns
        ]
        places = list(map(self._run(template, labelled, given).find, labels))
        if -1 in places:
            raise RequestError("The chat template drops a message with an image.", "messages")
        return [photo for _, photo in sorted(zip(places, photos, strict=True))]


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
