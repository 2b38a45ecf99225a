import pytest

from sidecar.api.server import ops_runner
from sidecar.testing import eventually
from tests.cli.support import numbered
from tests.servers import closed_port


async def probe(sidecar, path):
    return (await sidecar.request("GET", sidecar.ops_url + path)).status


async def test_readiness_never_depends_on_clickhouse(start_sidecar):
    """With ClickHouse away from the start, the sidecar is ready, takes rows and takes orders."""
    with closed_port() as nowhere:
        sidecar = await start_sidecar(clickhouse={"url": f"http://{nowhere}"})
        await sidecar.ingest("t", numbered(1))
        await eventually(lambda: sidecar.field("t", "scope"), "server")
        assert [await probe(sidecar, path) for path in ("/livez", "/readyz", "/metrics")] == [200] * 3
        assert (await sidecar.ops("POST", "pause", table="other")).json["confirmed"]


async def test_without_nats_it_lives_and_says_why_it_is_not_ready(start_sidecar):
    """The check still answers, since that is when it is wanted."""
    with closed_port() as nowhere:
        sidecar = await start_sidecar(nats={"url": f"nats://{nowhere}"})
        assert [await probe(sidecar, path) for path in ("/livez", "/readyz", "/metrics", "/")] == [
            200,
            503,
            200,
            200,
        ]
        status = await sidecar.ops("GET", "status")
        assert status.status == 503 and "NATS" in status.json["error"]
        findings = (await sidecar.ops("GET", "check")).json["findings"]
        assert [finding["subject"] for finding in findings if finding["severity"] == "error"] == ["NATS"]


async def test_every_ops_route_needs_the_token_and_refuses_other_sites(start_sidecar):
    """The probes, the metrics and the page's own files need none."""
    sidecar = await start_sidecar(server={"ops_token": "right"})
    foreign = {"Authorization": "Bearer right", "Origin": "http://elsewhere.example"}
    for route in ops_runner(sidecar.app.context).app.router.routes():
        path = route.resource.canonical
        statuses = [
            (await sidecar.request(route.method, sidecar.ops_url + path, headers=headers)).status
            for headers in ({}, {"Authorization": "Bearer wrong"}, foreign)
        ]
        assert statuses == ([401, 401, 403] if path.startswith("/v1/") else [200] * 3), path


@pytest.mark.parametrize(
    ("route", "params", "status", "words"),
    [
        ("reload", {"dryrun": True}, 400, "use dry_run"),
        ("reload", {"dry_run": "maybe"}, 400, "true or false"),
        ("drain", {"timeout": "nan"}, 400, "from 0 to 600"),
        ("pause", {}, 400, "name the table"),
        ("pause", {"table": ["a", "b"]}, 400, "given twice"),
        ("pause", {"table": "t", "tenant": "nobody"}, 404, "there are default"),
        ("status", {}, 405, "Method Not Allowed"),
    ],
)
async def test_a_doubtful_request_is_refused(start_sidecar, route, params, status, words):
    """It is never carried out under a guess."""
    reply = await (await start_sidecar()).ops("POST", route, **params)
    assert reply.status == status and words in reply.json["error"]
