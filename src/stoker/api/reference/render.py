"""Writes an OpenAPI schema as the pages at /docs and /redoc."""

import json
import re
from collections.abc import Iterator
from html import escape
from typing import Any

from stoker.api.web.document import Document, assemble, read_files
from stoker.api.web.http import Json

_KEY_BOX = (
    '<label>API key, if the server has one <input id="key" type="password" autocomplete="off">'
    "</label>"
)
# After the required fields come these, which most requests have.
_USUAL_FIELDS = ("model", "stream", "max_tokens", "max_output_tokens", "temperature")


def reference_page(schema: Json, *, with_forms: bool) -> Document:
    """With forms, each route is folded and can be tried. Without, all of it is laid open."""
    objects = schema["components"]["schemas"]
    operations = {
        f"{method.upper()} {path}": operation
        for path, methods in schema["paths"].items()
        for method, operation in methods.items()
    }
    routes = [_route(name, each, objects, with_forms) for name, each in operations.items()]
    content = "".join(
        [
            _prose(schema["info"]["description"]),
            _KEY_BOX if with_forms else _contents(operations),
            "<h2>Routes</h2>",
            *routes,
            "<h2>Objects</h2>",
            *_linked_objects("".join(routes), objects),
        ]
    )
    html = read_files("reference/page.html").replace("<!-- content -->", content)
    style = read_files("playground/theme.css", "reference/page.css")
    scripts = [read_files("playground/common.js", "reference/forms.js")] if with_forms else []
    return assemble(html, style, scripts)


def _contents(operations: Json) -> str:
    links = (f'<li><a href="#{_anchor(name)}"><code>{name}</code></a></li>' for name in operations)
    return f'<ul class="contents">{"".join(links)}</ul>'


def _anchor(route: str) -> str:
    return re.sub(r"\W+", "-", route)


def _linked_objects(html: str, objects: Json) -> list[str]:
    """Returns a section for each object that links lead to from this HTML, in order of name."""
    sections: dict[str, str] = {}
    pending = [html]
    while pending:
        for name in re.findall(r'href="#(\w+)"', pending.pop()):
            if name not in sections:
                about = _prose(objects[name]["description"])
                sections[name] = (
                    f'<section id="{name}"><h3>{name}</h3>{about}{_fields(objects[name])}</section>'
                )
                pending.append(sections[name])
    return [sections[name] for name in sorted(sections)]


def _route(name: str, operation: Json, objects: Json, with_form: bool) -> str:
    body = operation.get("requestBody", {}).get("content", {}).get("application/json")
    parts = [_prose(operation["description"])]
    if with_form:
        parts.append(_form(name, body))
    if parameters := operation.get("parameters"):
        rows = (_field(each["name"], each["schema"], each["required"]) for each in parameters)
        parts.append(f"<h3>In the path and the query</h3><dl>{''.join(rows)}</dl>")
    if body:
        members = [objects[_name(each)] for each in body["schema"]["allOf"]]
        parts.append(f"<h3>Request</h3>{_fields(*members)}")
    if body and not with_form:
        parts.append(f"<h3>Example</h3><pre>{_example(body)}</pre>")
    parts += _replies(operation["responses"], objects)
    title = f"<code>{name}</code> {escape(operation['summary'])}"
    tag = f'<details id="{_anchor(name)}"{"" if with_form else " open"}>'
    return f"{tag}<summary>{title}</summary>{''.join(parts)}</details>"


def _replies(responses: Json, objects: Json) -> Iterator[str]:
    content = responses["200"]["content"]
    if not content:
        yield "<h3>Reply</h3><p>It has no body.</p>"
        return
    for media_type, media in content.items():
        schema = media["schema"]
        if media_type == "text/event-stream":
            yield f"<h3>Streamed reply</h3><p>Each event is {_type(schema)}.</p>"
        elif media_type != "application/json":
            yield f"<h3>Reply</h3><p>Its type is <code>{media_type}</code>.</p>"
        elif "$ref" in schema:
            yield f"<h3>Reply</h3>{_fields(objects[_name(schema)])}"
        else:
            yield f"<h3>Reply</h3><p>It is {_type(schema)}.</p>"
    error = responses["default"]["content"]["application/json"]["schema"]
    yield f"<p>With any status but 200, the body is {_type(error)}.</p>"


def _form(name: str, body: Json | None) -> str:
    method, path = name.split()
    editor = ""
    if body:
        editor = (
            '<textarea name="body" rows="10" aria-label="Body" spellcheck="false">'
            f"{_example(body)}</textarea>"
        )
    return (
        f'<form data-method="{method}">{editor}<div class="row">'
        f'<input name="path" aria-label="Path" value="{path}" spellcheck="false">'
        '<button class="primary">Send</button>'
        '<button name="stop" type="button" disabled>Stop</button>'
        '</div><output></output><pre tabindex="0"></pre></form>'
    )


def _example(body: Json) -> str:
    return escape(json.dumps(body["example"], indent=2))


def _fields(*objects: Json) -> str:
    """Lists the fields of them all, the required ones first."""
    fields = {name: field for each in objects for name, field in each["properties"].items()}
    required = {name for each in objects for name in each["required"]}
    names = sorted(fields, key=lambda name: (name not in required, name not in _USUAL_FIELDS))
    return f"<dl>{''.join(_field(name, fields[name], name in required) for name in names)}</dl>"


def _field(name: str, field: Json, required: bool) -> str:
    presence = "required" if required else "optional"
    if field.get("default") not in (None, "", [], {}):
        presence = f"default {escape(json.dumps(field['default']))}"
    return (
        f"<div><dt><code>{name}</code> <small>{presence}</small></dt>"
        f'<dd><p class="type">{_type(field)}</p>{_prose(field.get("description", ""))}</dd></div>'
    )


def _type(schema: Any) -> str:
    match schema:
        case {"anyOf": options}:
            return " or ".join(map(_type, options))
        case {"enum": values}:
            return " or ".join(escape(json.dumps(value)) for value in values)
        case {"$ref": _}:
            return f'<a href="#{_name(schema)}">{_name(schema)}</a>'
        case {"items": items}:
            return f"list of {_member_type(items)}"
        case {"additionalProperties": dict(values)}:
            return f"map of {_member_type(values)}"
    return str(schema.get("type", "any"))


def _member_type(schema: Json) -> str:
    return f"({_type(schema)})" if "anyOf" in schema else _type(schema)


def _name(reference: Json) -> str:
    return str(reference["$ref"]).rpartition("/")[2]


def _prose(text: str) -> str:
    """Descriptions use only two parts of Markdown: paragraphs, and code between backticks."""
    marked = re.sub(r"`([^`]+)`", r"<code>\1</code>", escape(text))
    return "".join(f"<p>{paragraph}</p>" for paragraph in marked.split("\n\n") if paragraph)
