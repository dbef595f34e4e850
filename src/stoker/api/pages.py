"""The OpenAPI schema, and two pages made from it. They load nothing from outside."""

import json
from html import escape
from typing import Any

import msgspec
from starlette.requests import Request
from starlette.responses import HTMLResponse, Response

from stoker.api.http import Json, json_response
from stoker.api.routes import OPEN_PATHS, Route
from stoker.api.service import Service
from stoker.contract.settings import version

_STYLE = """
body { font: 15px/1.5 system-ui; max-width: 60em; margin: 2em auto; padding: 0 1em;
  color-scheme: light dark }
details { border-top: 1px solid #8884; padding: .4em 0 } summary { cursor: pointer }
td, th { text-align: left; vertical-align: top; padding: 0 1em 0 0 }
textarea { width: 100%; height: 12em } pre { white-space: pre-wrap; overflow-wrap: anywhere }
"""
_SCRIPT = """
for (const form of document.forms) form.onsubmit = async event => {
  event.preventDefault();
  const shown = form.querySelector("pre"), key = document.getElementById("key").value;
  const headers = {"Content-Type": "application/json", ...key && {Authorization: "Bearer " + key}};
  try {
    const reply = await fetch("." + form.elements.path.value,
      {method: form.dataset.method, headers, body: form.elements.body?.value});
    shown.textContent = reply.status + "\\n";
    const reader = reply.body.pipeThrough(new TextDecoderStream()).getReader();
    for (let part; !(part = await reader.read()).done;) shown.append(part.value);
  } catch (error) { shown.textContent = error; }
};
"""


def page_routes(routes: list[Route]) -> list[Route]:
    async def schema(service: Service, http: Request) -> Response:
        return json_response(openapi(routes, service))

    async def docs(service: Service, http: Request) -> Response:
        key = '<p><label>API key, if the server has one: <input id="key" type="password"></label>'
        return _page(f"{key}{_sections(routes, forms=True)}<script>{_SCRIPT}</script>")

    async def redoc(service: Service, http: Request) -> Response:
        return _page(_sections(routes, forms=False))

    async def no_oauth(service: Service, http: Request) -> Response:
        return HTMLResponse('<!doctype html><p>This server takes <a href="../docs">API keys</a>.')

    return [
        Route("GET", "/openapi.json", schema, "This API's schema"),
        Route("GET", "/docs", docs, "The routes, with forms to try them"),
        Route("GET", "/redoc", redoc, "The routes, on one page"),
        Route("GET", "/docs/oauth2-redirect", no_oauth, "Says that there is no OAuth"),
    ]


def openapi(routes: list[Route], service: Service) -> Json:
    paths: Json = {}
    references, components = _schemas(routes)
    for route in routes:
        operation: Json = {
            "summary": route.summary,
            "responses": {
                "200": {"description": "The reply; server-sent events if a stream was asked for"},
                "default": {"description": "An error, in the dialect's own shape"},
            },
        }
        if "{response_id}" in route.path:
            where = {"name": "response_id", "in": "path", "required": True}
            operation["parameters"] = [where | {"schema": {"type": "string"}}]
        if route.body.schemas:
            content = {"schema": {"allOf": [references[body] for body in route.body.schemas]}}
            media = {"application/json": content | {"example": route.body.example}}
            operation["requestBody"] = {"required": True, "content": media}
        if service.options.api_key and route.path not in OPEN_PATHS:
            operation["security"] = [{"key": []}]
        paths.setdefault(route.path, {})[route.method.lower()] = operation
    return {
        "openapi": "3.1.0",
        "info": {"title": "Stoker", "version": version()},
        "servers": [{"url": service.options.root_path or "/"}],
        "paths": paths,
        "components": {
            "schemas": components,
            "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}},
        },
    }


def _schemas(routes: list[Route]) -> tuple[dict[type, Json], Json]:
    bodies = list(dict.fromkeys(body for route in routes for body in route.body.schemas))
    references, components = msgspec.json.schema_components(
        bodies, ref_template="#/components/schemas/{name}"
    )
    return dict(zip(bodies, references, strict=True)), components


def _page(content: str) -> Response:
    return HTMLResponse(
        f'<!doctype html><html lang="en"><meta charset="utf-8"><title>Stoker API</title>'
        f'<style>{_STYLE}</style><h1>Stoker API</h1><p><a href="docs">Try it</a> · '
        f'<a href="redoc">Reference</a> · <a href="openapi.json">OpenAPI schema</a>{content}'
    )


def _sections(routes: list[Route], *, forms: bool) -> str:
    _, components = _schemas(routes)
    sections = []
    for route in routes:
        content = _table([components[body.__name__] for body in route.body.schemas])
        if forms:
            example = escape(json.dumps(route.body.example, indent=2))
            content = (
                f'<form data-method="{route.method}"><input name="path" size="50" '
                f'aria-label="Path" value="{route.path}"> <button>Send</button>'
                + (f'<textarea name="body">{example}</textarea>' if route.body.schemas else "")
                + f"<pre></pre></form>{content}"
            )
        title = f"<code>{route.method} {route.path}</code> {escape(route.summary)}"
        sections.append(
            f"<details{' open' * (not forms)}><summary>{title}</summary>{content}</details>"
        )
    bodies = {body.__name__ for route in routes for body in route.body.schemas}
    return (
        "".join(sections)
        + "<h2>Objects</h2>"
        + "".join(
            f"<h3>{name}</h3>{_table([each])}"
            for name, each in components.items()
            if name not in bodies
        )
    )


def _table(schemas: list[Json]) -> str:
    rows = [
        f"<tr><td><code>{name}</code><td>{escape(_type(field))}<td>"
        + ("required" if name in schema["required"] else escape(json.dumps(field.get("default"))))
        for schema in schemas
        for name, field in schema["properties"].items()
    ]
    return f"<table><tr><th>Field<th>Type<th>Default{''.join(rows)}</table>" if rows else ""


def _type(schema: Any) -> str:
    match schema:
        case {"anyOf": options}:
            return " or ".join(_type(each) for each in options if each != {"type": "null"})
        case {"enum": values}:
            return " or ".join(map(json.dumps, values))
        case {"$ref": reference}:
            return str(reference).rpartition("/")[2]
        case {"items": items}:
            return f"[{_type(items)}]"
    return str(schema.get("type", "any"))
