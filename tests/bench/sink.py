"""A ClickHouse that discards its rows, run as `counts|forgets PORT ENGINE_URL`."""

import re
import sys

import aiohttp
import uvloop
from aiohttp import web

from sidecar.formats.compression import decompress

_AS_CLICKHOUSE = {"X-ClickHouse-Server-Display-Name": "sink"}


def sink(engine_url, counts):
    """Counts rows and discards them. Unless it `counts`, it keeps no body either."""
    rows, frames, replies = 0, [], {}

    async def count(request):
        """Compressed bodies are only counted now, when the clock has stopped."""
        nonlocal rows
        while frames:
            rows += decompress(frames.pop()).count(b"\n")
        return web.Response(text=str(rows))

    async def post(request):
        nonlocal rows
        start = b"" if "query" in request.query else await request.content.readline()
        if not start or start.startswith(b"INSERT"):  # a peer may put its statement on the first line
            if counts and "Content-Encoding" in request.headers:
                frames.append(await request.read())
            else:
                async for data in request.content.iter_any():
                    rows += data.count(b"\n")
            return web.Response(headers=_AS_CLICKHOUSE)
        # Questions about tables get the real engine's answer, for any number of tables like `events`.
        question = re.sub(rb"events_\d+", b"events", start + await request.read())
        if question not in replies:
            async with aiohttp.request("POST", engine_url, params=request.query, data=question) as reply:
                reply.raise_for_status()
                replies[question] = await reply.read()
        return web.Response(body=replies[question], headers=_AS_CLICKHOUSE)

    return [web.get("/rows", count), web.post("/", post)]


if __name__ == "__main__":
    kind, port, engine_url = sys.argv[1:]
    app = web.Application(client_max_size=1 << 30)
    app.add_routes(sink(engine_url, counts=kind == "counts"))
    options = {"access_log": None, "auto_decompress": False, "print": None}
    web.run_app(app, host="127.0.0.1", port=int(port), loop=uvloop.new_event_loop(), **options)
