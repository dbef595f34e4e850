"""Writes an OpenAPI schema as the pages at /docs and /redoc."""

import json
import re
from collections.abc import Iterator
from html import escape
from typing import Any

from stoker.api.web.html_page import HtmlPage, build_page, read_files
from stoker.api.web.http import Json

_KEY_BOX = (
    '<label>API key, if the server has one <input id="key" type="password" autocomplete="off">'
    "</label>"
)
# After the required fields come these, which most requests have.
_USUAL_FIELDS = ("model", "stream", "max_tokens", "max_output_tokens", "temperature")


def reference_page(schema: Json, *, with_forms: bool) -> HtmlPage:
    """Returns /docs, whose routes are folded and have forms, or else /redoc, whose are open."""
    objects = schema["components"]["schemas"]
    operations = {
        f"{method.upper()} {path}": operation
        for path, methods in schema["paths"].items()
        for method, operation in methods.items()
    }
    routes = [
        _route_html(name, operation, objects, with_form=with_forms)
        for name, operation in operations.items()
    ]
    content = "".join(
        [
            _prose_html(schema["info"]["description"]),
            _KEY_BOX if with_forms else _contents_html(operations),
            "<h2>Routes</h2>",
            *routes,
            "<h2>Objects</h2>",
            *_linked_objects("".join(routes), objects),
        ]
    )
    html = read_files("reference/page.html").replace("<!-- content -->", content)
    style = read_files("playground/theme.css", "reference/page.css")
    scripts = [read_files("playground/common.js", "reference/forms.js")] if with_forms else []
    return build_page(html, style, scripts)


def _contents_html(operations: Json) -> str:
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
                about = _prose_html(objects[name]["description"])
                fields = _fields_html(objects[name])
                sections[name] = f'<section id="{name}"><h3>{name}</h3>{about}{fields}</section>'
                pending.append(sections[name])
    return [sections[name] for name in sorted(sections)]


def _route_html(name: str, operation: Json, objects: Json, *, with_form: bool) -> str:
    body = operation.get("requestBody", {}).get("content", {}).get("application/json")
    parts = [_prose_html(operation["description"])]
    if with_form:
        parts.append(_form_html(name, body))
    if parameters := operation.get("parameters"):
        rows = (
            _field_html(parameter["name"], parameter["schema"], required=parameter["required"])
            for parameter in parameters
        )
        parts.append(f"<h3>In the path and the query</h3><dl>{''.join(rows)}</dl>")
    if body:
        members = [objects[_referenced_name(member)] for member in body["schema"]["allOf"]]
        parts.append(f"<h3>Request</h3>{_fields_html(*members)}")
    if body and not with_form:
        parts.append(f"<h3>Example</h3><pre>{_example_html(body)}</pre>")
    parts += _replies_html(operation["responses"], objects)
    title = f"<code>{name}</code> {escape(operation['summary'])}"
    open_attribute = "" if with_form else " open"
    tag = f'<details id="{_anchor(name)}"{open_attribute}>'
    return f"{tag}<summary>{title}</summary>{''.join(parts)}</details>"


def _replies_html(responses: Json, objects: Json) -> Iterator[str]:
    content = responses["200"]["content"]
    if not content:
        yield "<h3>Reply</h3><p>It has no body.</p>"
        return
    for media_type, media in content.items():
        schema = media["schema"]
        if media_type == "text/event-stream":
            yield f"<h3>Streamed reply</h3><p>Each event is {_type_html(schema)}.</p>"
        elif media_type != "application/json":
            yield f"<h3>Reply</h3><p>Its type is <code>{media_type}</code>.</p>"
        elif "$ref" in schema:
            yield f"<h3>Reply</h3>{_fields_html(objects[_referenced_name(schema)])}"
        else:
            yield f"<h3>Reply</h3><p>It is {_type_html(schema)}.</p>"
    error = responses["default"]["content"]["application/json"]["schema"]
    yield f"<p>With any status but 200, the body is {_type_html(error)}.</p>"


def _form_html(name: str, body: Json | None) -> str:
    method, path = name.split()
    editor = ""
    if body:
        editor = (
            '<textarea name="body" rows="10" aria-label="Body" spellcheck="false">'
            f"{_example_html(body)}</textarea>"
        )
    return (
        f'<form data-method="{method}">{editor}<div class="row">'
        f'<input name="path" aria-label="Path" value="{path}" spellcheck="false">'
        '<button class="primary">Send</button>'
        '<button name="stop" type="button" disabled>Stop</button>'
        '</div><output></output><pre tabindex="0"></pre></form>'
    )


def _example_html(body: Json) -> str:
    return escape(json.dumps(body["example"], indent=2))


def _fields_html(*objects: Json) -> str:
    """Lists the fields of all these objects, the required ones first."""
    fields = {name: field for schema in objects for name, field in schema["properties"].items()}
    required = {name for schema in objects for name in schema["required"]}
    names = sorted(fields, key=lambda name: (name not in required, name not in _USUAL_FIELDS))
    rows = [_field_html(name, fields[name], required=name in required) for name in names]
    return f"<dl>{''.join(rows)}</dl>"


def _field_html(name: str, field: Json, *, required: bool) -> str:
    presence = "required" if required else "optional"
    if field.get("default") not in (None, "", [], {}):
        presence = f"default {escape(json.dumps(field['default']))}"
    about = _prose_html(field.get("description", ""))
    return (
        f"<div><dt><code>{name}</code> <small>{presence}</small></dt>"
        f'<dd><p class="type">{_type_html(field)}</p>{about}</dd></div>'
    )


def _type_html(schema: Any) -> str:
    match schema:
        case {"anyOf": options}:
            return " or ".join(map(_type_html, options))
        case {"enum": values}:
            return " or ".join(escape(json.dumps(value)) for value in values)
        case {"$ref": _}:
            return f'<a href="#{_referenced_name(schema)}">{_referenced_name(schema)}</a>'
        case {"items": items}:
            return f"list of {_member_type_html(items)}"
        case {"additionalProperties": dict(values)}:
            return f"map of {_member_type_html(values)}"
    return str(schema.get("type", "any"))


def _member_type_html(schema: Json) -> str:
    return f"({_type_html(schema)})" if "anyOf" in schema else _type_html(schema)


def _referenced_name(reference: Json) -> str:
    return str(reference["$ref"]).rpartition("/")[2]


def _prose_html(text: str) -> str:
    """Renders the two parts of Markdown that descriptions use: paragraphs and inline code."""
    marked = re.sub(r"`([^`]+)`", r"<code>\1</code>", escape(text))
    return "".join(f"<p>{paragraph}</p>" for paragraph in marked.split("\n\n") if paragraph)
