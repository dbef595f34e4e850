"""Chat templates, rendered in a sandbox with the helpers that transformers gives them."""

import json
import re
import uuid
from collections.abc import Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.nodes
import jinja2.parser
import jinja2.sandbox

from stoker.contract.errors import RequestError, StartupError, brief
from stoker.contract.files import read_json, read_text
from stoker.text.tokenizer import Tokenizer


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
    def __init__(self, folder: Path, tokenizer: Tokenizer) -> None:
        environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True,
            lstrip_blocks=True,
            extensions=[jinja2.ext.loopcontrols, _GenerationTag],
        )
        environment.filters["tojson"] = _to_json
        environment.globals["raise_exception"] = _raise_exception
        environment.globals["strftime_now"] = lambda layout: datetime.now().strftime(layout)
        self._named_tokens = tokenizer.named_tokens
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
    ) -> str:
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
        turns = [_plain_turn(message) for message in messages]
        for turn in turns:
            if turn["role"] == "developer" and not self._knows_developer:
                turn["role"] = "system"
        # To continue a turn, mark where it ends and cut off what the template puts after that. The
        # mark ends in a space, which shows whether the template trims the turn's own spaces.
        mark = uuid.uuid4().hex
        if continue_final_message:
            turns[-1]["content"] += mark + " "
        fixed = {"messages": turns, "tools": tools, "add_generation_prompt": add_generation_prompt}
        try:
            text = template.render(
                {"documents": None, **self._named_tokens, **(variables or {}), **fixed}
            )
        except Exception as error:  # a template is a program, and odd messages can fail it anyhow
            raise RequestError(
                f"The chat template refused these messages: {brief(str(error), 300)}", "messages"
            ) from None
        if not continue_final_message:
            return text
        before, found, after = text.rpartition(mark)
        if not found:
            raise RequestError(
                "The chat template drops the final message.", "continue_final_message"
            )
        return before if after.startswith(" ") else before.rstrip()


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


def _plain_turn(message: Any) -> dict[str, Any]:
    """A copy without nulls, whose content is one string."""
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise RequestError("Every message must be an object with a role.", "messages")
    turn = {name: value for name, value in message.items() if value is not None}
    return turn | {"content": content_text(message)}


def content_text(message: Mapping[str, Any]) -> str:
    """Parts are joined by newlines, as vLLM joins them."""
    content = message.get("content")
    parts = content if isinstance(content, list) else [] if content is None else [content]
    return "\n".join(map(_text_of, parts))


def _text_of(part: Any) -> str:
    match part:
        case str(text) | {"type": "text" | "input_text" | "output_text", "text": str(text)}:
            return text
        case {"type": "refusal", "refusal": str(text)}:
            return text
        case {"type": str(kind)} if not kind.endswith("text"):
            raise RequestError(f"This model reads only text, not {brief(kind)} parts.", "messages")
    raise RequestError("A message's content must be a string or a list of text parts.", "messages")
