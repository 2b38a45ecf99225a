import pytest

from tests.cli.support import Command


@pytest.fixture
async def sidecar(start_sidecar, database):
    await database.create("t", "n UInt16")
    return await start_sidecar()


@pytest.fixture
def command(sidecar, tmp_path):
    return Command(tmp_path, sidecar)
