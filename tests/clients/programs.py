"""Runs the small programs in go/, java/ and rust/, which `.ci/clients` builds.

Each takes the same arguments, `MODE URL DATABASE STEP...`, with the login in the URL. The step `1,2,3`
inserts three rows with these numbers in one request, and the step `read` prints how many rows each table has.
"""

import asyncio
from dataclasses import dataclass

from tests.tools import need

USER, PASSWORD = "app", "s3cret"
LOGIN = {"user": USER, "password": PASSWORD}
COLUMNS = "n UInt64, s String, at DateTime64(3, 'UTC'), tags Array(String), note Nullable(String)"
"""Of the table `t`, into which all but the OpenTelemetry exporter insert."""


async def run(*command, given=None):
    pipe = asyncio.subprocess.PIPE
    process = await asyncio.create_subprocess_exec(*command, stdin=pipe, stdout=pipe, stderr=pipe)
    try:
        out, errors = await process.communicate(given)
    finally:
        if process.returncode is None:
            process.kill()
    assert process.returncode == 0, errors.decode(errors="replace")
    return out


@dataclass(frozen=True)
class Program:
    name: str
    mode: str

    def __str__(self):
        return f"{self.name} {self.mode}"

    async def run(self, url, database, *steps):
        """Returns what its `read` steps printed."""
        with_login = url.replace("://", f"://{USER}:{PASSWORD}@")
        printed = await run(need(self.name), self.mode, with_login, database.name, *steps)
        return [int(line) for line in printed.split()]
