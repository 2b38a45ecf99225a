"""No container engine is needed: the Dockerfile's own install steps are run in a fresh folder."""

import fnmatch
import json
import os
import re
import shutil
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest

from sidecar.plugin_host.discovery import defaults
from sidecar.testing import eventually
from tests.deploy.charts import CLAIM, render, settings
from tests.deploy.pod import Pod
from tests.tools import BUNDLED, ROOT

DOCKERFILE = (ROOT / "Dockerfile").read_text().replace("\\\n", "")
NATS_STAGE, BUILD_STAGE, LAST_STAGE = re.split(r"^FROM ", DOCKERFILE, flags=re.M)[1:]
VENV = "/opt/sidecar"

PLUGIN = {
    "extra.py": "from sidecar.plugin import hookimpl\n\n@hookimpl\ndef on_insert_error(event): ...\n",
    "extra-1.dist-info/METADATA": (
        "Metadata-Version: 2.1\nName: extra\nVersion: 1\nRequires-Dist: ingest-sidecar\n"
    ),
    "extra-1.dist-info/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    "extra-1.dist-info/entry_points.txt": "[sidecar.plugins]\nextra = extra\n",
    "extra-1.dist-info/RECORD": "",
}


def instructions(stage, name):
    return re.findall(rf"^{name} (.*)", stage, re.M)


def is_ignored(path):
    """As Docker reads .dockerignore: the last pattern that matches the path or a parent decides."""
    ignored = False
    for line in (ROOT / ".dockerignore").read_text().split():
        if any(fnmatch.fnmatch(str(each), line.lstrip("!")) for each in (path, *path.parents[:-1])):
            ignored = not line.startswith("!")
    return ignored


def build(folder):
    """Follows the build stage, and returns the folders of the last stage's PATH."""
    source, venv, tools = folder / "src", folder / "venv", folder / "bin"
    for line in instructions(BUILD_STAGE, "COPY"):
        *names, target = line.split()
        for name in names:
            files = [p for p in (ROOT / name, *(ROOT / name).rglob("*")) if p.is_file()]
            sent = [p for p in files if not is_ignored(p.relative_to(ROOT))]
            assert sent, name
            for path in sent:
                copy = source / target / (path.name if path == ROOT / name else path.relative_to(ROOT / name))
                copy.parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(path, copy)
    tools.mkdir()
    (tools / "python").symlink_to(Path(sys.executable).resolve())
    (tools / "nats-server").symlink_to(Path(sys.executable).parent / "nats-server")
    environment = os.environ | {"PATH": f"{tools}{os.pathsep}{os.defpath}", "PIP_COMPILE": "false"}
    for line in instructions(BUILD_STAGE, "RUN"):
        command = line.replace(VENV, str(venv))
        done = subprocess.run(
            command, shell=True, cwd=source, env=environment, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout + done.stderr
    shutil.rmtree(source)
    return [venv / "bin", tools]


@pytest.fixture
def programs(tmp_path):
    return build(tmp_path)


@pytest.mark.timeout(900)
async def test_the_install_steps_give_a_working_sidecar_that_takes_extra_plugins(
    programs, tmp_path, database
):
    """It delivers a row with our plugins aboard, and one that the chart's init container installed."""
    wheel = tmp_path / "wheels/extra-1-py3-none-any.whl"
    wheel.parent.mkdir()
    with zipfile.ZipFile(wheel, "w") as archive:
        for name, text in PLUGIN.items():
            archive.writestr(name, text)
    table, pod = await database.create("events"), Pod(tmp_path, programs)
    release = render(
        "example",
        CLAIM,
        pod.listening(),
        {
            "plugins": {"install": ["--no-index", f"/wheels/{wheel.name}"]},
            "extraVolumes": [{"name": "wheels", "configMap": {"name": "wheels"}}],
            "extraVolumeMounts": [{"name": "wheels", "mountPath": "/wheels"}],
        },
        settings(
            clickhouse={"url": database.url, "user": "default", "database": database.name},
            plugins={"enabled": ["extra"]},
        ),
    )
    pod.mount(release, {"clickhouse": {"password": ""}})
    async with pod.run():
        await eventually(pod.is_ready)
        await pod.ingest(table, [{"n": 1}], wait=True)
        assert await database.column("events") == [1]
        listed = await pod.exec("sidecar", "plugins", "--json")
        plugins = {plugin["name"]: plugin["enabled"] for plugin in json.loads(listed.stdout)["plugins"]}
        assert plugins == {name: name in defaults() for name in (*BUNDLED, "dlq-s3")} | {"extra": True}


def test_the_image_runs_the_tested_nats_under_an_init_as_the_charts_user():
    """The parts of the last stage that cannot be run here agree with the rest of the project."""
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert NATS_STAGE.startswith(f"nats:{extras['embedded'][0].partition('==')[2]}-")
    assert f"--from=build {VENV} {VENV}" in instructions(LAST_STAGE, "COPY")
    assert json.loads(instructions(LAST_STAGE, "ENTRYPOINT")[0])[0] == "tini"
    container = render("example", CLAIM).sidecar
    assert instructions(LAST_STAGE, "USER") == [
        "{runAsUser}:{runAsGroup}".format(**container["securityContext"])
    ]
    assert json.loads(instructions(LAST_STAGE, "CMD")[0]) == container["args"][:2]
