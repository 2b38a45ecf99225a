"""The status page. Its files hold no data, so they need no token; the page asks /v1/ops for the rest."""

import functools
from importlib import resources
from importlib.resources.abc import Traversable

from aiohttp import web

_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
    ),
    "X-Frame-Options": "DENY",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-cache",
}


def routes() -> list[web.RouteDef]:
    return [
        web.get("/" + file.name.removesuffix("index.html"), functools.partial(_serve, file, content_type))
        for file in resources.files(__name__).iterdir()
        if (content_type := _TYPES.get(file.name.rpartition(".")[2]))
    ]


async def _serve(file: Traversable, content_type: str, request: web.Request) -> web.Response:
    return web.Response(body=file.read_bytes(), content_type=content_type, charset="utf-8", headers=_HEADERS)
