"""Chat templates, rendered in a sandbox with the helpers that transformers gives them."""

import json
import re
import uuid
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import jinja2
import jinja2.ext
import jinja2.nodes
import jinja2.parser
import jinja2.sandbox

from stoker.contract.errors import RequestError, StartupError, brief
from stoker.contract.files import read_json, read_text
from stoker.text.images import Photo
from stoker.text.tokenizer import Tokenizer
from stoker.text.turns import ImagePart, Turn, read_turn
from stoker.text.vision import Vision

_PROBE = "f0e1d2c3"  # text that no template holds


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


class ChatTemplate:
    def __init__(self, folder: Path, tokenizer: Tokenizer, vision: Vision) -> None:
        environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True,
            lstrip_blocks=True,
            extensions=[jinja2.ext.loopcontrols, _GenerationTag],
        )
        environment.filters["tojson"] = _to_json
        environment.globals["raise_exception"] = _raise_exception
        environment.globals["strftime_now"] = lambda layout: datetime.now().strftime(layout)
        self._named_tokens, self._vision = tokenizer.named_tokens, vision
        sources = _sources(folder, tokenizer)
        # Most templates drop a role that they do not know. `developer` is OpenAI's newer `system`.
        self._knows_developer = any(re.search("[\"']developer[\"']", s) for s in sources.values())
        try:
            self._templates = {
                name: environment.from_string(text) for name, text in sources.items()
            }
        except jinja2.TemplateSyntaxError as error:
            raise StartupError(
                f"the chat template in {folder}, line {error.lineno}: {error.message}"
            ) from None

    def render(
        self,
        messages: Sequence[Mapping[str, Any]],
        *,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: list[dict[str, Any]] | None = None,
        variables: Mapping[str, Any] | None = None,
    ) -> Rendered:
        template = (tools and self._templates.get("tool_use")) or self._templates.get("default")
        if not template:
            raise RequestError("This model has no chat template. Send it a plain prompt instead.")
        if not messages:
            raise RequestError("messages must not be empty.", "messages")
        if continue_final_message and add_generation_prompt:
            raise RequestError(
                "continue_final_message needs add_generation_prompt to be false.",
                "continue_final_message",
            )
        turns = [read_turn(message) for message in messages]
        for turn in turns:
            if turn["role"] == "developer" and not self._knows_developer:
                turn["role"] = "system"
        images = [part for turn in turns for part in turn["content"] if isinstance(part, ImagePart)]
        photos = self._vision.open([image.source for image in images])
        # To continue a turn, mark where it ends and cut off what the template puts after that. The
        # mark ends in a space, which shows whether the template trims the turn's own spaces.
        mark = uuid.uuid4().hex
        if continue_final_message:
            turns[-1]["content"] = _extended(turns[-1]["content"], mark + " ")
        given = {"documents": None, **self._named_tokens, **(variables or {})}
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

    def _run(self, template: jinja2.Template, turns: list[Turn], given: dict[str, Any]) -> str:
        messages = [turn | {"content": self._content(template, turn)} for turn in turns]
        try:
            return template.render(given | {"messages": messages})
        except Exception as error:  # a template is a program, and odd messages can fail it anyhow
            raise RequestError(
                f"The chat template refused these messages: {brief(str(error), 300)}", "messages"
            ) from None

    def _content(self, template: jinja2.Template, turn: Turn) -> Any:
        """The content as it came, if the template shows it so, and otherwise in the other form."""
        content, role = turn["content"], turn["role"]
        role = role if role in ("system", "assistant", "tool") else "user"
        takes_lists = _PROBE in _probe(template, role, "text")
        if isinstance(content, str):
            if not takes_lists or _PROBE in _probe(template, role, "string"):
                return content
            content = [content]
        if any(isinstance(part, ImagePart) for part in content):
            marker = self._vision.tiling.marker
            if not takes_lists or marker not in _probe(template, role, "image"):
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
        template: jinja2.Template,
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


@cache
def _probe(template: jinja2.Template, role: str, form: str) -> str:
    """What the template makes of one kind of content: nothing, if it fails or prints a list."""
    parts = {"text": [{"type": "text", "text": _PROBE}], "image": [{"type": "image"}]}
    content = parts.get(form, _PROBE)

    def turn(name: str) -> Turn:
        other = "." if form == "string" or role == "user" else _filler(template)
        return {"role": name, "content": content if name == role else other}

    order = {"system": ["system", "user"], "user": ["user"], "assistant": ["user", "assistant"]}
    messages = list(map(turn, order.get(role, ["user", "assistant", "tool"])))
    try:
        text = template.render(messages=messages, bos_token="", eos_token="")
    except Exception:
        return ""
    return "" if re.search(r"""["']type["']: """, text) else text


def _filler(template: jinja2.Template) -> Any:
    return "." if _PROBE in _probe(template, "user", "string") else [{"type": "text", "text": "."}]


def _extended(content: Any, text: str) -> Any:
    if isinstance(content, str):
        return content + text
    *earlier, last = content
    return [*earlier, last + text] if isinstance(last, str) else [*content, text]


def _sources(folder: Path, tokenizer: Tokenizer) -> dict[str, str]:
    if (file := folder / "chat_template.jinja").exists():
        return {"default": read_text(file)}
    config = read_json(folder / "chat_template.json", optional=True) | tokenizer.config
    match config.get("chat_template"):
        case None:
            return {}
        case str(source):
            return {"default": source}
        case list(entries) if all(
            isinstance(e, dict) and {"name", "template"} <= {*e} for e in entries
        ):
            return {str(entry["name"]): str(entry["template"]) for entry in entries}
    raise StartupError(f"chat_template in {folder} must be a string or a list of named templates")
