"""Runs the real command, in a process of its own."""

import asyncio
import contextlib
import os
import signal
import sys
from asyncio.subprocess import PIPE
from typing import NamedTuple


class Ran(NamedTuple):
    status: int
    raw: bytes
    err: str

    @property
    def out(self):
        return self.raw.decode()


class Command:
    """`await command("status")`, against `sidecar` and with its progress kept under `home`."""

    def __init__(self, home, sidecar=None):
        self.home, self.sidecar = home, sidecar

    @contextlib.asynccontextmanager
    async def running(self, *arguments, env=None, **streams):
        own = {name: value for name, value in os.environ.items() if not name.startswith("SIDECAR_")}
        if self.sidecar:
            own |= {"SIDECAR_OPS": self.sidecar.ops_url, "SIDECAR_URL": self.sidecar.url}
            own["SIDECAR_OPS_TOKEN"] = self.sidecar.ops_token
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-m", "sidecar", *map(str, arguments)),
            cwd=self.home,
            # A shell starts its background jobs with Ctrl-C ignored, and their children inherit that.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
            env=own | {"XDG_STATE_HOME": str(self.home / "state")} | (env or {}),
            **{"stdin": PIPE, "stdout": PIPE, "stderr": PIPE} | streams,
        )
        try:
            yield process
        finally:
            if process.returncode is None:
                process.kill()
            await process.wait()

    async def __call__(self, *arguments, status=0, stdin=b"", env=None):
        async with self.running(*arguments, env=env) as process:
            out, err = await process.communicate(stdin)
        ran = Ran(process.returncode, out, err.decode())
        assert ran.status == status and "Traceback" not in ran.err, ran
        return ran


def numbered(*numbers):
    return [{"n": n} for n in numbers]
