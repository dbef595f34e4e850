"""Writes a query and a document as one text, for a reranker that is a language model.

As in vLLM and sentence-transformers, a score template is a chat template whose messages have the
roles `query` and `document`.
"""

import re
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any

import jinja2.meta

from stoker.contract.errors import RequestError, short_repr
from stoker.text.chat.jinja import make_environment

# Qwen3-Reranker was trained on this wording, and scores almost at random without it.
_QWEN3_OPENING = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and "
    'the Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n'
    "<|im_start|>user\n"
)
_QWEN3_CLOSING = "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
_QWEN3_INSTRUCTION = "Given a web search query, retrieve relevant passages that answer the query"

Render = Callable[[str, str], str]  # writes a query and a document as one text


def qwen3_renderer(variables: Mapping[str, Any]) -> Render:
    instruction = variables.get("instruction") or variables.get("instruct") or _QWEN3_INSTRUCTION

    def render(query: str, document: str) -> str:
        fields = f"<Instruct>: {instruction}\n<Query>: {query}\n<Document>: {document}"
        return _QWEN3_OPENING + fields + _QWEN3_CLOSING

    return render


def unless_written_out(render: Render) -> Render:
    """Only joins a pair whose client has put Qwen3's template round it, as its model card does."""

    def render_once(query: str, document: str) -> str:
        return query + document if query.startswith(_QWEN3_OPENING) else render(query, document)

    return render_once


def is_score_template(source: str) -> bool:
    """Tells a score template from the chat template that many rerankers inherit unused."""
    return all(re.search(f"[\"']{role}[\"']", source) for role in ("query", "document"))


def template_renderer(source: str, variables: Mapping[str, Any]) -> Render:
    """Returns a function of a query and a document. Both raise `RequestError` for a bad template.

    A template that does not read the variable `instruction` gets it as a system message.
    """
    try:
        template, used_variables = _compile(source)
    except Exception as error:  # beside Jinja's errors, Python's compiler has limits
        reason = short_repr(str(error), 200)
        raise RequestError(f"chat_template is not valid: {reason}", "chat_template") from None
    opening = []
    if variables.get("instruction") and "instruction" not in used_variables:
        opening = [{"role": "system", "content": variables["instruction"]}]

    def render(query: str, document: str) -> str:
        pair = [{"role": "query", "content": query}, {"role": "document", "content": document}]
        try:
            return template.render(variables, messages=opening + pair)
        except Exception as error:  # a template is a program, and can raise anything
            reason = short_repr(str(error), 300)
            raise RequestError(f"The score template refused this pair: {reason}") from None

    trial = render("the-query", "the-document")
    if "the-query" not in trial or "the-document" not in trial:
        raise RequestError(
            "The chat template cannot score, since it drops a message whose role is query or "
            "document.",
            "chat_template",
        )
    return render


@lru_cache(4)
def _compile(source: str) -> tuple[jinja2.Template, set[str]]:
    environment = make_environment()
    used_variables = jinja2.meta.find_undeclared_variables(environment.parse(source))
    return environment.from_string(source), used_variables
