"""Does with a rendered pod what a kubelet would, with folders for volumes and processes for containers."""

import asyncio
import contextlib
import os
import re
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from sidecar.testing import SidecarClient, eventually
from sidecar.testing.ports import Port
from tests.deploy.charts import settings
from tests.servers import Process


class Pod(SidecarClient):
    def __init__(self, root, programs=None):
        """`programs` are the folders that stand for the image's PATH."""
        self._ingest, self._ops = Port(), Port()
        super().__init__(f"http://{self._ingest.address}", f"http://{self._ops.address}")
        self.root = root
        self.log = root / "log"
        self._path = os.pathsep.join([*map(str, programs or [Path(sys.executable).parent]), os.defpath])

    def listening(self, host="127.0.0.1"):
        """Values that make the chart use this pod's ports."""
        return settings(
            server={"listen": f"{host}:{self._ingest.number}", "ops_listen": f"0.0.0.0:{self._ops.number}"}
        )

    def mount(self, release, secrets):
        """Writes the projected volume, or updates it by swapping one link, as a kubelet does."""
        self.release = release
        self._mounts = {mount["name"]: mount["mountPath"] for mount in release.sidecar["volumeMounts"]}
        for path in self._mounts.values():
            Path(self.outside(path)).mkdir(parents=True, exist_ok=True)
        volume = Path(self.outside(self._mounts["sidecar-settings"]))
        version = Path(tempfile.mkdtemp(prefix="..", dir=volume))
        config = release.objects["ConfigMap"]
        stored = {
            "configMap": {
                config["metadata"]["name"]: {k: self.outside(v) for k, v in config["data"].items()}
            },
            "secret": secrets,
        }
        for source in release.volumes["sidecar-settings"]["projected"]["sources"]:
            ((kind, reference),) = source.items()
            for item in reference["items"]:
                (version / item["path"]).parent.mkdir(parents=True, exist_ok=True)
                (version / item["path"]).write_text(stored[kind][reference["name"]][item["key"]])
        (volume / "..new").symlink_to(version.name)
        (volume / "..new").replace(volume / "..data")
        for entry in version.iterdir():
            if not (volume / entry.name).is_symlink():
                (volume / entry.name).symlink_to(f"..data/{entry.name}")

    def outside(self, text):
        """`text`, with each path in a mounted volume moved to where that volume is here."""
        mounted = "|".join(map(re.escape, self._mounts.values()))
        return re.sub(rf'(^|")({mounted})\b', lambda found: f"{found[1]}{self.root}{found[2]}", text)

    @contextlib.asynccontextmanager
    async def run(self):
        """Runs the init containers, starts the sidecar, and waits for its start-up probe."""
        sidecar = self.release.sidecar
        command = [self.outside(word) for word in sidecar["args"]]
        try:
            for container in self.release.pod.get("initContainers", ()):
                if container is not sidecar:
                    done = await self.exec(*container["args"], container=container)
                    assert done.returncode == 0, done.stderr
            with Process(command, self.log, self._environment(sidecar)) as process:
                self.process = process

                async def started():
                    assert process.running, self.log.read_text()
                    return await self.passes("startupProbe")

                await eventually(started)
                yield
                process.signal(signal.SIGTERM)
                grace = self.release.pod["terminationGracePeriodSeconds"]
                assert await process.wait(grace) == 0, self.log.read_text()
        finally:
            await self.close()

    async def exec(self, *command, container=None):
        return await asyncio.to_thread(
            subprocess.run,
            [self.outside(word) for word in command],
            env=self._environment(container or self.release.sidecar),
            cwd=self.root,
            capture_output=True,
            text=True,
        )

    async def is_ready(self):
        """The start-up probe passes a moment before rows can be stored."""
        return (await self.request("GET", f"{self.ops_url}/readyz")).status == 200

    async def passes(self, name):
        probe = self.release.sidecar[name]
        if "exec" in probe:
            return (await self.exec(*probe["exec"]["command"])).returncode == 0
        with contextlib.suppress(OSError):
            url = "{scheme}://127.0.0.1:{port}{path}".format(**probe["httpGet"])
            return (
                await self.request("GET", url, ssl=False)
            ).status == 200  # a kubelet checks no certificate
        return False

    def _environment(self, container):
        return {variable["name"]: self.outside(variable["value"]) for variable in container["env"]} | {
            "PATH": self._path,
            "SIDECAR_SERVER__LISTEN": self._ingest.address,
            "SIDECAR_SERVER__OPS_LISTEN": self._ops.address,
            # What Kubernetes sets for Services named sidecar and sidecar-ops.
            "SIDECAR_PORT": "tcp://127.0.0.1:1",
            "SIDECAR_OPS_SERVICE_HOST": "127.0.0.1",
        }
