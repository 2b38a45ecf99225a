import pytest

from sidecar.control.remedies import remedy
from sidecar.model import Failure, Kind, Table
from sidecar.testing import eventually
from tests.cli.support import numbered


async def test_the_remedy_for_a_read_only_table_mends_it(start_sidecar, database):
    """Status counts the waiting rows, also after a restart, and its remedy can be run as it stands."""
    await database.create("my table")
    sidecar = await start_sidecar()
    await database.break_table("my table")
    await sidecar.ingest("my table", numbered(1, 2))
    await eventually(lambda: sidecar.field("my table", "state"), "backoff")
    await sidecar.ingest("my table", numbered(3))
    await sidecar.restart()
    lane = await sidecar.status("my table")
    assert (lane["backlog_rows"], lane["scope"], lane["code"]) == (3, "table", 774)
    assert lane["backlog_bytes"] > 0 and lane["oldest_seconds"] > 0
    await database.query(lane["remedy"])
    await eventually(lambda: sidecar.field("my table", "delivered_total"), 3)
    lane = await sidecar.status("my table")
    assert (lane["state"], lane["backlog_rows"], lane["last_error"], lane["remedy"]) == ("ok", 0, None, None)


async def test_the_rows_of_a_removed_tenant_stay_in_sight(start_sidecar, database):
    """With the remedy that brings them home."""
    await database.create("t")
    sidecar = await start_sidecar(tenants={"acme": {}})
    await database.break_table("t")
    await sidecar.ingest("t", numbered(1), headers={"X-Tenant-ID": "acme"})
    del sidecar.settings["tenants"]
    await sidecar.restart()
    lane = await sidecar.status("t", "acme")
    assert lane["backlog_rows"] == 1 and "add the tenant again" in lane["remedy"]


@pytest.mark.parametrize("kind", Kind)
def test_every_kind_of_failure_has_a_remedy(kind):
    """Also with a code that is not known."""
    assert remedy(Failure(kind, 99999, ""), Table("d", "t"))


def test_a_fault_in_a_views_target_is_not_blamed_on_the_source():
    """The ALTER that would mend the target must not be offered for another table."""
    failure = Failure(Kind.TABLE, 774, "Table is in readonly mode: target of materialized view d.v")
    assert "`t`" not in remedy(failure, Table("d", "t"))


async def test_sidecars_of_one_name_report_a_lane_once(start_sidecar, database):
    """Two on one host have the same name, and the sum of their gauges must still be true."""
    await database.create("t")
    both = [await start_sidecar(), await start_sidecar(server={"role": "ingest"})]
    await database.break_table("t")
    await both[0].ingest("t", numbered(1))
    await eventually(lambda: both[1].field("t", "state"), "backoff")
    await eventually(lambda: both[1].field("t", "worker"))
    assert [await sidecar.metric("sidecar_backlog_rows") for sidecar in both] == [1, 0]
