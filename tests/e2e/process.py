"""A sidecar as a real process, for what only a process can show: signals, crashes and memory."""

import contextlib
import json
import os
import re
import signal
import sys
from pathlib import Path

import aiohttp
import psutil
import tomli_w

from sidecar.settings.contact import TOKEN_FILE
from sidecar.settings.load import merge
from sidecar.testing import SidecarClient, eventually
from sidecar.testing.ports import Port
from sidecar.testing.sidecars import QUICK
from tests.servers import Process

_STARTED = '"event": "started"'


class SidecarProcess(SidecarClient):
    """`async with SidecarProcess(folder, clickhouse={"url": url}) as sidecar:` runs `sidecar serve`.

    Keywords are sections of the settings, laid over `base`: by default the tests' short waits. `launcher` is
    what follows `python`. The folder gets the settings, the log and, on embedded NATS, the data.
    """

    def __init__(
        self,
        directory,
        *,
        python=sys.executable,
        launcher=("-m", "sidecar"),
        arguments=("serve",),
        base=QUICK,
        **sections,
    ):
        self._ports = ingest, ops = Port(), Port()
        super().__init__(f"http://{ingest.address}", f"http://{ops.address}")
        self.directory = Path(directory).absolute()
        self.directory.mkdir(parents=True, exist_ok=True)
        self.config = self.directory / "sidecar.toml"
        self.log = self.directory / "sidecar.log"
        server = {
            "listen": ingest.address,
            "ops_listen": ops.address,
            "data_dir": str(self.directory / "data"),
        }
        self.settings = merge(base, {"server": server, "log": {"format": "json"}})
        self.configure(**sections)
        self.process = None
        self._command = [python, "-P", *launcher, *arguments, "--config", self.config]

    async def __aenter__(self):
        try:
            await self.start()
        except BaseException:
            await self.close()
            raise
        return self

    async def __aexit__(self, *exception):
        await self.close()

    async def close(self):
        if self.process:
            await self.kill()
        await super().close()
        for port in self._ports:
            port.release()

    def configure(self, **sections):
        """Lays these sections over its settings file, which a running sidecar will notice."""
        self.settings = merge(self.settings, sections)
        draft = self.config.with_suffix(".draft")
        draft.write_text(tomli_w.dumps(self.settings))
        draft.replace(self.config)

    def spawn(self):
        """Runs it, and waits for nothing."""
        assert not self.running
        env = {name: value for name, value in os.environ.items() if not name.startswith("SIDECAR_")}
        self._starts = len(self.events(_STARTED))
        self.process = Process(self._command, self.log, env)

    async def start(self, *, ready=True, **sections):
        """Returns once both ports are open and, unless `ready` is false, it can store."""
        self.configure(**sections)
        self.spawn()

        async def is_up():
            assert self.running, f"the sidecar ended:\n{self.output[-3000:]}"
            return len(self.events(_STARTED)) > self._starts and (not ready or await self.probe() == 200)

        await eventually(is_up)
        token_file = self.directory / self.settings["server"]["data_dir"] / TOKEN_FILE
        self.ops_token = self.settings["server"].get("ops_token") or token_file.read_text()

    async def terminate(self):
        """SIGTERM. Returns its exit status."""
        self.process.signal(signal.SIGTERM)
        return await self.process.wait()

    async def kill(self):
        await self.process.kill()

    def freeze(self):
        self.process.signal(signal.SIGSTOP)

    def thaw(self):
        self.process.signal(signal.SIGCONT)

    async def probe(self, name="readyz"):
        """The status of a probe; None if nothing listens."""
        with contextlib.suppress(aiohttp.ClientError):
            return (await self.request("GET", f"{self.ops_url}/{name}")).status
        return None

    @property
    def running(self):
        return bool(self.process and self.process.running)

    @property
    def pid(self):
        return self.process.pid

    @property
    def descendants(self):
        return [child.pid for child in psutil.Process(self.pid).children(recursive=True)]

    @property
    def nats_pid(self):
        """Of its embedded NATS; None while there is none."""
        for child in psutil.Process(self.pid).children():
            with contextlib.suppress(psutil.Error):
                if child.name().startswith("nats-server") and "--config" in child.cmdline():
                    return child.pid
        return None

    @property
    def peak_rss(self):
        """The most memory that this run has had, in bytes, without its NATS. Needs Linux."""
        return _peak_rss(self.pid)

    @property
    def peak_rss_with_nats(self):
        """The sum of the two peaks, which may not have come at the same time."""
        return self.peak_rss + _peak_rss(self.nats_pid)

    @property
    def output(self):
        """All that it has written, over all its runs."""
        return self.log.read_text() if self.log.exists() else ""

    def events(self, containing=""):
        """The records of its log whose line holds this text."""
        lines = self.output.splitlines(keepends=True)
        return [json.loads(x) for x in lines if x.startswith("{") and x.endswith("}\n") and containing in x]


def _peak_rss(pid):
    return int(re.search(r"VmHWM:\s+(\d+) kB", Path(f"/proc/{pid}/status").read_text())[1]) * 1024


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
