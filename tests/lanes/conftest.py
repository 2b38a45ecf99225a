import secrets

import pytest

from tests.lanes.support import joined


@pytest.fixture
async def namespace(nats_server):
    async with joined(nats_server, f"test_{secrets.token_hex(4)}") as member:
        yield member
