import re

import pytest
import yaml
from jsonschema import Draft202012Validator
from openapi_spec_validator import validate

from sidecar.api.server import ops_runner
from sidecar.model import Kind, Reason
from sidecar.testing import eventually
from tests.tools import ROOT


@pytest.fixture(scope="module")
def spec():
    return yaml.safe_load((ROOT / "docs/openapi.yaml").read_text())


def operations(spec, port):
    return {
        (method.upper(), path)
        for path, item in spec["paths"].items()
        for method in item.keys() - {"servers", "parameters"}
        if port in item[method]["tags"]
    }


def closed(spec, schema):
    """With references followed, and no field allowed that is not described."""
    if not isinstance(schema, dict):
        return schema
    if "$ref" in schema:
        kind, name = schema["$ref"].split("/")[2:]
        return closed(spec, spec["components"][kind][name])
    strict = {"additionalProperties": False} if "properties" in schema else {}
    return {key: closed(spec, value) for key, value in schema.items()} | strict


def test_the_file_is_valid_and_the_manual_agrees(spec):
    """docs/http-api.md names each route, and the lists of values are the code's."""
    validate(spec)
    manual, schemas = (ROOT / "docs/http-api.md").read_text(), spec["components"]["schemas"]
    assert not [
        route for route in operations(spec, "ops") if not re.search("`{} {}[`?]".format(*route), manual)
    ]
    assert schemas["Reason"]["enum"] == list(Reason)
    assert schemas["Lane"]["properties"]["kind"]["enum"] == [*Kind, None]


def login(sidecar, port):
    return {"Authorization": f"Bearer {sidecar.ops_token}"} if port == "ops" else {}


async def test_it_has_the_routes_and_parameters_of_both_ports(spec, start_sidecar):
    """No more and no fewer. A route's parameters are those that it offers in place of an unknown one."""
    sidecar = await start_sidecar()
    routes = {(r.method, r.resource.canonical) for r in ops_runner(sidecar.app.context).app.router.routes()}
    ops = {route for route in routes if route[0] != "HEAD" and "." not in route[1]}  # nor the page's files
    # The ingest port has no router, and ClickHouse's protocol takes any path outside /v1/.
    ingest = {
        ("POST", "/v1/ingest"),
        ("POST", "/v1/ingest/{table}"),
        ("GET", "/v1/receipt"),
        ("GET", "/"),
        ("POST", "/"),
        ("GET", "/ping"),
    }
    for port, real, url in (("ops", ops, sidecar.ops_url), ("ingest", ingest, sidecar.url)):
        assert operations(spec, port) == real
        for method, path in (route for route in real if route[1].startswith("/v1/")):
            headers = login(sidecar, port)
            reply = await sidecar.request(method, url + path, params={"nonsense": "1"}, headers=headers)
            error = reply.json["error"]
            item = spec["paths"][path]
            given = [*item.get("parameters", ()), *item[method.lower()].get("parameters", ())]
            names = {parameter["name"] for parameter in given if parameter["in"] != "header"}
            assert set(error.partition(": use ")[2].split(", ")) == (names or {"none"}), path


async def test_real_replies_fit_their_schemas(spec, start_sidecar, database):
    """Every operation is called, and no reply has a field that the file leaves out."""
    await database.create("t", "n UInt8")
    sidecar, called = await start_sidecar(defaults=True, server={"wait_timeout": "50ms"}), set()

    async def call(method, path, status=200, port="ops", body=None, **params):
        url = (sidecar.ops_url if port == "ops" else sidecar.url) + path.format(table="t")
        reply = await sidecar.request(method, url, params=params, data=body, headers=login(sidecar, port))
        assert reply.status == status, reply
        responses = spec["paths"][path][method.lower()]["responses"]
        key = next(key for key in (str(status), f"{status // 100}XX", "default") if key in responses)
        if content := closed(spec, responses[key]).get("content"):
            Draft202012Validator(content["application/json"]["schema"]).validate(reply.json)
        called.add((method, path))

    await call("POST", "/v1/ingest", port="ingest", body=b'{"n":1}{"n":300}', table="t")
    await call("POST", "/v1/ingest", 400, "ingest", b'{"n":300}', table="t")
    await call("POST", "/", port="ingest", body=b"SELECT 1")
    await call("GET", "/v1/receipt", 202, "ingest", table="t", id="other.1.1.0.1")
    await call("GET", "/ping", port="ingest")
    await eventually(sidecar.dead_letters)
    await call("POST", "/v1/ops/flush", table="t")
    await call("POST", "/v1/ops/pause", table="t")
    await call("POST", "/v1/ingest/{table}", 202, "ingest", b'{"n":2}', wait="true")
    await call("POST", "/v1/ops/flush", 202, table="t")
    await call("POST", "/v1/ops/drain", 202, timeout=0)
    await database.break_table("t", "view")
    await call("POST", "/v1/ops/resume", table="t")
    await eventually(lambda: sidecar.field("t", "state"), "backoff")
    for path in ("/", "/livez", "/readyz", "/metrics"):
        await call("GET", path)
    for route in ("status", "history", "plugins", "check", "dlq", "dlq/stats"):
        await call("GET", f"/v1/ops/{route}")
    await call("POST", "/v1/ops/skip", table="t")
    await call("POST", "/v1/ops/retire", 404, table="missing")
    await call("POST", "/v1/ops/acknowledge", 400, table="t")
    await call("POST", "/v1/ops/pause", 404, table="missing")
    for route in ("reload", "dlq/purge", "dlq/replay"):
        await call("POST", f"/v1/ops/{route}", dry_run="true")
    for by in ("cause", "sender"):
        await call("GET", "/v1/ops/dlq/stats", by=by)
    await call("POST", "/v1/ops/dlq/purge", reason="skipped")
    await call("POST", "/v1/ops/dlq/replay")
    sidecar.settings["batch"] = {"max_rows": 0}
    await call("POST", "/v1/ops/reload", 422)
    assert called == operations(spec, "ops") | operations(spec, "ingest")
