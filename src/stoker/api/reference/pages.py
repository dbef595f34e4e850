"""The routes that describe the API, at the four paths that FastAPI gives vLLM.

One renderer writes both pages: /docs has forms to try the routes, and /redoc has every route
unfolded. Swagger UI and ReDoc would load their scripts from the internet, which a server's users
often cannot reach. These pages load nothing.
"""

import asyncio
from functools import cache

from starlette.requests import Request
from starlette.responses import HTMLResponse, Response

from stoker.api.routes import Route
from stoker.api.web.html_page import HtmlPage
from stoker.api.web.http import Json, json_response
from stoker.api.web.service import Service


def reference_routes(routes: list[Route]) -> list[Route]:
    # The reference is imported and built on a thread when it is first asked for, so that it delays
    # neither the start nor a stream.
    @cache
    def cached_schema(service: Service) -> Json:
        from stoker.api.reference.openapi import build_openapi

        return build_openapi(routes, service.options)

    @cache
    def cached_page(service: Service, *, with_forms: bool) -> HtmlPage:
        from stoker.api.reference.render import reference_page

        return reference_page(cached_schema(service), with_forms=with_forms)

    async def schema(service: Service, request: Request) -> Response:
        return json_response(await asyncio.to_thread(cached_schema, service))

    async def docs(service: Service, request: Request) -> Response:
        page = await asyncio.to_thread(cached_page, service, with_forms=True)
        return page.response()

    async def redoc(service: Service, request: Request) -> Response:
        page = await asyncio.to_thread(cached_page, service, with_forms=False)
        return page.response()

    async def no_oauth(service: Service, request: Request) -> Response:
        return HTMLResponse('<!doctype html><p>This server takes <a href="../docs">API keys</a>.')

    return [
        Route("GET", "/openapi.json", schema),
        Route("GET", "/docs", docs),
        Route("GET", "/redoc", redoc),
        Route("GET", "/docs/oauth2-redirect", no_oauth),
    ]
