"""Three real nats-servers on loopback, as one JetStream cluster."""

import asyncio
import base64
import contextlib
import json
import secrets

import nats

from sidecar.jetstream.state import decode
from sidecar.lanes.members import Member
from sidecar.testing import eventually
from sidecar.testing.ports import Port
from tests.servers import Process

_CONFIG = """
server_name: {name}
listen: {client}
authorization {{ token: "t{token}" }}
jetstream {{ store_dir: {name}, sync_interval: always }}
cluster {{ name: test, listen: {route}, {routing} }}
{more}
"""


class Cluster:
    def __init__(self, directory, binary):
        self._directory, self._binary = directory, binary
        self._ports = {name: (Port(), Port()) for name in ("n1", "n2", "n3")}
        self._nodes = {}
        self._token = secrets.token_hex(16)
        self.urls = [f"nats://{client.address}" for client, _ in self._ports.values()]

    def settings(self, namespace):
        """A sidecar's `[nats]`."""
        return {"url": self.urls, "token": f"t{self._token}", "namespace": namespace, "replicas": 3}

    async def start(self):
        """Starts each node that is not running, and returns once all three are in step."""
        for name in self._ports.keys() - self._nodes.keys():
            self.spawn(name)
        await eventually(self._is_whole)

    def spawn(self, name, more=""):
        """`more` is added to its config."""
        client, route = self._ports[name]
        config = self._directory / f"{name}.conf"
        facts = {"client": client.address, "route": route.address, "routing": self._routing(name)}
        config.write_text(_CONFIG.format(name=name, token=self._token, more=more, **facts))
        self._nodes[name] = Process([self._binary, "--config", config], config.with_suffix(".log"))

    def _routing(self, name):
        """The lines of this node's config that say how it reaches the others."""
        return "routes: " + json.dumps([f"nats://{route.address}" for _, route in self._ports.values()])

    async def stop(self):
        await asyncio.gather(*map(self.kill, list(self._nodes)))
        for client, route in self._ports.values():
            client.release()
            route.release()

    async def kill(self, name):
        await self._nodes.pop(name).kill()

    async def streams(self, namespace):
        """What JetStream says of each stream of a namespace's lanes."""
        return (await self._ask("STREAM.LIST", subject=f"sidecar.{namespace}.>"))["streams"]

    async def members(self, namespace):
        """The sidecars whose heartbeats are in the namespace's bucket."""
        bucket, pattern = f"KV_sidecar_{namespace}", f"$KV.sidecar_{namespace}.member.*"
        keys = (await self._ask(f"STREAM.INFO.{bucket}", subjects_filter=pattern))["state"]["subjects"]
        found = [await self._ask(f"STREAM.MSG.GET.{bucket}", last_by_subj=key) for key in keys]
        return [decode(base64.b64decode(item["message"]["data"]), Member) for item in found]

    async def _is_whole(self):
        with contextlib.suppress(nats.errors.Error, OSError):
            info = await self._ask("STREAM.CREATE.canary", name="canary", num_replicas=3)
            return [replica["current"] for replica in info.get("cluster", {}).get("replicas", ())] == [
                True
            ] * 2
        return False

    async def _ask(self, call, **body):
        async def ignore(error):
            pass

        options = {"max_reconnect_attempts": 1, "reconnect_time_wait": 0.1, "error_cb": ignore}
        async with await nats.connect(list(self.urls), token=f"t{self._token}", **options) as client:
            return json.loads((await client.request(f"$JS.API.{call}", json.dumps(body).encode(), 5)).data)
