"""What the tests of the embedded servers share."""

import subprocess
from typing import NamedTuple

import aiohttp


class RawReply(NamedTuple):
    status: int
    headers: dict
    body: bytes

    @property
    def code(self):
        return int(self.headers.get("X-ClickHouse-Exception-Code", 0))


async def ask(url, query=None, body=None, *, method="POST", headers=None, **params):
    if query is not None:
        params["query"] = query
    async with aiohttp.request(method, url, params=params, data=body, headers=headers) as reply:
        return RawReply(reply.status, reply.headers, await reply.read())


async def sql(url, query, body=None, **options):
    reply = await ask(url, query, body, **options)
    assert reply.status == 200, reply.body
    return reply.body.decode().removesuffix("\n")


def group_members(leader):
    """The live processes in the group that `leader` leads or led."""
    table = subprocess.check_output(["ps", "-A", "-o", "pid=,pgid=,stat="], text=True)
    rows = map(str.split, table.splitlines())
    return [int(pid) for pid, group, state in rows if int(group) == leader and not state.startswith("Z")]
