"""A three-node NATS cluster whose every link passes through a relay, and whose disks can be harmed."""

import contextlib
import itertools
import json
import os
import shutil
import time

import aiohttp
import nats
import psutil

from sidecar.testing import eventually
from sidecar.testing.ports import Port
from tests.chaos.relay import TcpRelay
from tests.e2e.cluster import Cluster

NODES = ("n1", "n2", "n3")
_IN_STEP_SECONDS = 180
_RECOVERY_SECONDS = 30
"""For a damaged node to become healthy."""
_MEMORY_CAP = 1 << 30
"""A flipped bit can make nats-server take all the memory that there is."""


class RelayedCluster(Cluster):
    def __init__(self, directory, binary, clients):
        super().__init__(directory, binary)
        self.damaged = None
        """The node whose files have holes. NATS does not fill them, so they stay until its disk is wiped."""
        self.replaced_disks = 0
        """Of nodes that could not run on their damaged files."""
        self._monitors = {name: Port() for name in NODES}
        self._nowhere = Port()
        self._links = {(a, b): TcpRelay(self._ports[b][1]) for a, b in itertools.permutations(NODES, 2)}
        self._links |= {(a, b): TcpRelay(self._ports[b][0]) for a in clients for b in NODES}

    async def start(self):
        for relay in self._links.values():
            await relay.start()
        await super().start()

    async def stop(self):
        await super().stop()
        for relay in self._links.values():
            await relay.stop()

    @property
    def pids(self):
        return {name: process.pid for name, process in self._nodes.items()}

    def spawn(self, name):
        super().spawn(name, f"http: {self._monitors[name].address}")
        psutil.Process(self.pids[name]).rlimit(psutil.RLIMIT_DATA, (_MEMORY_CAP, _MEMORY_CAP))

    def urls_from(self, name):
        return [relay.url for (source, _), relay in self._links.items() if source == name]

    def links(self, name, others=None):
        """The relays between this node or client and the `others`; by default, all of its relays."""
        mine = ((set(ends) - {name}, relay) for ends, relay in self._links.items() if name in ends)
        return [relay for far_end, relay in mine if others is None or far_end <= set(others)]

    async def in_step(self, *, without=None):
        """Returns once every stream has a leader, and every replica but `without` has caught up."""
        patience = time.monotonic() + _RECOVERY_SECONDS

        async def behind():
            # A leader calls a wiped replica current for some seconds more, so each node is asked.
            unwell = [name for name in NODES if name != without and not await self._is_healthy(name)]
            given_up = self.damaged in unwell and time.monotonic() > patience
            if not without and self.damaged and (given_up or not self._nodes[self.damaged].running):
                await self._replace_disk(self.damaged)
                return ["a new disk"]
            return unwell or await self._lagging_streams(without)

        await eventually(behind, [], timeout=_IN_STEP_SECONDS)

    async def elect(self, name):
        """Asks each stream to make this node its leader."""
        with contextlib.suppress(nats.errors.Error, OSError):
            for stream in (await self._ask("STREAM.NAMES")).get("streams") or ():
                await self._ask(f"STREAM.LEADER.STEPDOWN.{stream}", placement={"preferred": name})

    def wipe(self, name):
        shutil.rmtree(self._directory / name)
        self.damaged = None

    def damage(self, name, harm, rng):
        """Harms each block file of a stopped node's streams, the KV bucket's too. Returns how many."""
        found = sorted(self._directory.glob(f"{name}/jetstream/$G/streams/*/msgs/*.blk"))
        blocks = [block for block in found if block.stat().st_size]
        for block in blocks:
            harm(block, rng.randrange(block.stat().st_size))
        self.damaged = name
        return len(blocks)

    async def _is_healthy(self, name):
        with contextlib.suppress(aiohttp.ClientError, TimeoutError):
            url, timeout = f"http://{self._monitors[name].address}/healthz", aiohttp.ClientTimeout(5)
            async with aiohttp.request("GET", url, timeout=timeout) as reply:
                return reply.status == 200
        return False

    async def _lagging_streams(self, without):
        with contextlib.suppress(nats.errors.Error, OSError, KeyError):
            listed = await self._ask("STREAM.LIST")
            lagging = [s["config"]["name"] for s in listed["streams"] if not _agree(s["cluster"], without)]
            return lagging + listed.get("missing", [])
        return ["no answer"]

    async def _replace_disk(self, name):
        """What an operator does about a node that its damaged files have brought down, or keep unhealthy."""
        await self.kill(name)
        await self.in_step(without=name)
        self.wipe(name)
        self.spawn(name)
        self.replaced_disks += 1

    def _routing(self, name):
        # Nodes tell each other, and their clients, of direct addresses, which would lead around the relays.
        hidden = f'advertise: "{self._nowhere.address}", no_advertise: true'
        return f"routes: {json.dumps(self.urls_from(name))}, {hidden}"


def cut_short(block, offset):
    os.truncate(block, offset)


def flip_bit(block, offset):
    data = bytearray(block.read_bytes())
    data[offset] ^= 1 << offset % 8
    block.write_bytes(data)


def _agree(group, without):
    current = {group.get("leader"), *(peer["name"] for peer in group.get("replicas", ()) if peer["current"])}
    return group.get("leader") not in (None, without) and current >= set(NODES) - {without}
