"""What delivery sends with each insert."""

from sidecar.testing.proxy import writes_rows


async def test_an_insert_pins_what_the_promises_rest_on(start_sidecar, database, proxy):
    """A client's own values for them do not reach ClickHouse, and its other settings do."""
    await database.create("t")
    sidecar = await start_sidecar(clickhouse={"url": proxy.url})
    wishes = {"async_insert": 1, "distributed_foreground_insert": 0, "max_insert_block_size": 1}
    params = wishes | {"database": database.name, "date_time_input_format": "best_effort"}
    statement = "INSERT INTO t VALUES (1), (2)"
    await sidecar.request("POST", sidecar.url, params=params, data=statement, headers={"X-Sidecar-Wait": "1"})

    (insert,) = filter(writes_rows, proxy.requests)
    pinned = {"async_insert": "0", "distributed_foreground_insert": "1", "insert_keeper_max_retries": "3"}
    assert (pinned | {"date_time_input_format": "best_effort"}).items() <= insert.params.items()
    assert await database.parts_written("t") == 1
