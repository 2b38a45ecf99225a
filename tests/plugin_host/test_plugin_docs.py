import dataclasses
import enum
import inspect
import re
import site
import subprocess
import sysconfig
import venv
from pathlib import Path

import pytest

from sidecar import plugin
from sidecar.plugin import hooks
from sidecar.plugin_host.discovery import HOOKS
from sidecar.reload.changes import _AT_START
from tests.tools import ROOT

REFERENCE = (ROOT / "docs/plugins/hooks.md").read_text()
SECTIONS = dict(re.findall(r"^### `(.+?)`\n(.*?)(?=^##|\Z)", REFERENCE, re.MULTILINE | re.DOTALL))
IN_PROSE = {"ClickHouseError", "RowsRefused", "Unauthorized", "UserError"}
IN_PROSE |= {"Duration", "Secret", "Size", "Table"}


def signature(function):
    names = [name for name in inspect.signature(function).parameters if name != "self"]
    return f"{'await ' * inspect.iscoroutinefunction(function)}{function.__name__}({', '.join(names)})"


def members(kind):
    if kind is plugin.ResizeVerdict:
        return {name for name in plugin.__all__ if getattr(plugin, name) in kind.__subclasses__()}
    if issubclass(kind, enum.Enum):
        return {member.value for member in kind}
    if dataclasses.is_dataclass(kind):
        return {field.name for field in dataclasses.fields(kind)}
    if hasattr(kind, "__struct_fields__"):
        return set(kind.__struct_fields__)
    public = {name: value for name, value in vars(kind).items() if not name.startswith("_")}
    return {name if isinstance(value, property) else signature(value) for name, value in public.items()}


def test_the_reference_has_every_hook():
    """With its arguments, and the types that it takes and returns."""
    specs = [
        value
        for value in vars(hooks).values()
        if inspect.isfunction(value) and hasattr(value, "sidecar_spec")
    ]
    assert [spec.__name__ for spec in specs] == list(HOOKS)
    assert [title for title in SECTIONS if "(" in title] == [signature(spec) for spec in specs]
    for spec in specs:
        for name in set(re.findall(r"\w+", str(spec.__annotations__))) & set(plugin.__all__):
            assert f"`{name}`" in SECTIONS[signature(spec)]


@pytest.mark.parametrize("name", sorted(set(plugin.__all__) - members(plugin.ResizeVerdict)))
def test_the_reference_has_every_public_name(name):
    """A type's table lists exactly its fields, values or methods."""
    kind = getattr(plugin, name)
    if name in IN_PROSE or not inspect.isclass(kind):
        assert re.search(rf"`@?{name}`", REFERENCE)
        return
    first_cells = re.findall(r"^\| (`.+?) \|", SECTIONS[name], re.MULTILINE)
    assert set(re.findall(r"`(.+?)`", " ".join(first_cells))) == members(kind)


def test_the_page_on_reloading_lists_what_needs_a_restart():
    """No more and no less."""
    text = (ROOT / "docs/reload.md").read_text().partition("## What needs a restart")[2].partition("\n## ")[0]
    rows = [re.findall(r"`(\w+)`", line) for line in text.splitlines() if line.startswith("| `")]
    assert {section: tuple(keys) for section, *keys in rows} == _AT_START


def test_the_tutorial_works_as_written(tmp_path):
    """Its files, installed into a new environment, pass their own test through the entry point."""
    project, environment = tmp_path / "project", tmp_path / "venv"
    project.mkdir()
    page = (ROOT / "docs/plugins/writing.md").read_text()
    for name, code in re.findall(r"^`([\w.]+)`:\n\n```\w+\n(.*?)^```", page, re.MULTILINE | re.DOTALL):
        (project / name).write_text(code)

    # It borrows our packages, so that nothing is downloaded.
    venv.create(environment, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": environment}))
    borrow = (f"import site; site.addsitedir({path!r})\n" for path in site.getsitepackages())
    (packages / "borrowed.pth").write_text("".join(borrow))

    def run(*arguments):
        command = [environment / "bin/python", *arguments]
        done = subprocess.run(command, cwd=project, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    run("-m", "pip", "install", "--no-build-isolation", "--no-index", ".")
    (project / "github_webhook.py").unlink()  # only the installed copy can pass
    assert "1 passed" in run("-m", "pytest", f"--basetemp={tmp_path / 'pytest'}")
