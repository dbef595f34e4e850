"""The routes that describe the API. Their pages load nothing from outside."""

import asyncio
from functools import cache

from starlette.requests import Request
from starlette.responses import HTMLResponse, Response

from stoker.api.routes import Route
from stoker.api.web.document import Document
from stoker.api.web.http import Json, json_response
from stoker.api.web.service import Service


def page_routes(routes: list[Route]) -> list[Route]:
    # The reference is imported and built on a thread when it is first asked for, so that it delays
    # neither the start nor a stream.
    @cache
    def build_schema(service: Service) -> Json:
        from stoker.api.reference.openapi import openapi

        return openapi(routes, service.options)

    @cache
    def build_page(service: Service, *, with_forms: bool) -> Document:
        from stoker.api.reference.render import reference_page

        return reference_page(build_schema(service), with_forms=with_forms)

    async def schema(service: Service, http: Request) -> Response:
        return json_response(await asyncio.to_thread(build_schema, service))

    async def docs(service: Service, http: Request) -> Response:
        return (await asyncio.to_thread(build_page, service, with_forms=True)).response()

    async def redoc(service: Service, http: Request) -> Response:
        return (await asyncio.to_thread(build_page, service, with_forms=False)).response()

    async def no_oauth(service: Service, http: Request) -> Response:
        return HTMLResponse('<!doctype html><p>This server takes <a href="../docs">API keys</a>.')

    return [
        Route("GET", "/openapi.json", schema, "This API's schema"),
        Route("GET", "/docs", docs, "The routes, with forms to try them"),
        Route("GET", "/redoc", redoc, "The routes, on one page"),
        Route("GET", "/docs/oauth2-redirect", no_oauth, "Says that there is no OAuth"),
    ]
