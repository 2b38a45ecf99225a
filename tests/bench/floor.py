"""The least that any such sidecar must do, run as `PORT [NATS_URL]`. Its speed bounds ours.

It reads each request and answers as the sidecar does. With NATS, it first compresses the body and stores it
in a stream for its URL. It parses, checks and delivers nothing.
"""

import asyncio
import itertools
import sys

import nats
import uvloop
from aiohttp import web

from sidecar.api.connection import Acknowledgement, ClientConnection
from sidecar.formats.compression import compress
from sidecar.tasks import offload


async def main(port, nats_url=None):
    client = nats_url and await nats.connect(nats_url)
    streams, ids = {}, itertools.count()

    async def handle(request):
        if request.method == "GET":
            return web.Response()
        body = await request.content.read()
        if client:
            if request.raw_path not in streams:
                name = f"s{len(streams)}"
                streams[request.raw_path] = asyncio.ensure_future(client.jetstream().add_stream(name=name))
            subject = (await streams[request.raw_path]).config.name
            frame = await offload(len(body), compress, body, thread_from=128 << 10)
            reply = await client.request(subject, frame, 10, headers={"Nats-Msg-Id": str(next(ids))})
            assert b'"error"' not in reply.data
        return Acknowledgement({})

    server, loop = web.Server(handle), asyncio.get_running_loop()
    await loop.create_server(
        lambda: ClientConnection(server, loop=loop, access_log=None), "127.0.0.1", int(port)
    )
    await asyncio.Future()


if __name__ == "__main__":
    uvloop.run(main(*sys.argv[1:]))
