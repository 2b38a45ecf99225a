import itertools

import pytest

from sidecar.settings.load import merge
from tests.e2e.process import SidecarProcess


@pytest.fixture
async def new_process(database, tmp_path):
    """Makes sidecar processes, not yet started, each on embedded NATS of its own unless told otherwise."""
    made, numbers = [], itertools.count(1)

    def new(**options):
        name = f"sidecar-{next(numbers)}"
        base = {"server": {"name": name}, "clickhouse": {"url": database.url, "database": database.name}}
        made.append(SidecarProcess(tmp_path / name, **merge(base, options)))
        return made[-1]

    yield new
    for sidecar in made:
        await sidecar.close()
    assert [sidecar.output for sidecar in made if "Traceback" in sidecar.output] == []


@pytest.fixture
def start_process(new_process):
    async def start(*, ready=True, **options):
        sidecar = new_process(**options)
        await sidecar.start(ready=ready)
        return sidecar

    return start
