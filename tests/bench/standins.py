"""Small servers to measure against, run as `KIND PORT [ENGINE_URL]`."""

import asyncio
import re
import sys
from functools import partial

import aiohttp
import uvloop
from aiohttp import web

from sidecar.formats import get_format
from sidecar.formats.compression import compress, decompress


def bare():
    """Only reads each body."""

    async def read(request):
        await request.read()
        return web.Response()

    return [web.post("/{path:.*}", read)]


def least():
    """Frames and compresses each body, as the sidecar must, and then drops it."""
    frame = get_format("JSONEachRow").frame_as_clickhouse

    async def read(request):
        await asyncio.to_thread(compress, frame(await request.read()).data)
        return web.Response()

    return [web.post("/{path:.*}", read)]


def sink(engine_url, counts=True):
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
            return web.Response()
        # Questions about tables get the real engine's answer, for any number of tables like `events`.
        question = re.sub(rb"events_\d+", b"events", start + await request.read())
        if question not in replies:
            async with aiohttp.request("POST", engine_url, params=request.query, data=question) as reply:
                reply.raise_for_status()
                replies[question] = await reply.read()
        return web.Response(body=replies[question])

    return [web.get("/rows", count), web.post("/", post)]


if __name__ == "__main__":
    kind, port, *arguments = sys.argv[1:]
    app = web.Application(client_max_size=1 << 30)
    kinds = {"bare": bare, "least": least, "sink": sink, "void": partial(sink, counts=False)}
    app.add_routes(kinds[kind](*arguments))
    options = {"access_log": None, "auto_decompress": False, "print": None}
    web.run_app(app, host="127.0.0.1", port=int(port), loop=uvloop.new_event_loop(), **options)
