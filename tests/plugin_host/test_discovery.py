import ast
import dataclasses
import re
import sys
import tomllib
import types

import pytest
from msgspec import Struct

from sidecar.model import UserError
from sidecar.plugin import Duration, Secret, hookimpl
from sidecar.plugin_host.discovery import discover
from sidecar.plugin_host.plugins import Plugins
from sidecar.settings.load import Source
from tests.tools import BUNDLED, ROOT


class Good:
    class Settings(Struct):
        every: Duration = Duration(1)
        token: Secret = Secret()

    @hookimpl
    def setup(self, host): ...


class Misspelt:
    @hookimpl
    def on_insert_eror(self, event): ...


class WrongArgument:
    @hookimpl
    def on_insert_error(self, error): ...


class Unmarked:
    def on_insert_error(self, event): ...


class Wrapper:
    @hookimpl(wrapper=True)
    def before_resize(self, event):
        return (yield)


class Exits(Good):
    def __init__(self):
        sys.exit("no licence")


class BarePlugin:
    @hookimpl
    def setup(self): ...


class OddSettings(Good):
    @dataclasses.dataclass
    class Settings:
        def __post_init__(self):
            raise KeyError("HOME")


def plan(plugin, environment=None, **section):
    overrides = {"clickhouse": {"url": "http://localhost"}, "plugins": {"enabled": ["my_own"], **section}}
    return Plugins({"my_own": plugin}).plan(Source(None, environment or {}, overrides).load())


@pytest.mark.parametrize(
    ("plugin", "section", "message"),
    [
        (Good, {"enabled": ["my_owm"]}, "'my_owm' is not installed: did you mean my_own"),
        (Good, {"enabled": ["zzz"]}, "'zzz' is not installed: install its package"),
        (Good, {"disabled": ["parkin"]}, "did you mean parking"),
        (Good, {"alert": {"window": "1m"}}, "did you mean alerts"),
        (Good, {"my_own": {"evry": "1s"}}, r"unknown setting plugins\.my_own\.evry; did you mean every"),
        (Good, {"my_own": {"every": "soon"}}, r"plugins\.my_own\.every: 'soon' is not a duration"),
        (BarePlugin, {"my_own": {"every": "1s"}}, "takes no settings"),
        (OddSettings, {}, "my_own cannot read its settings: KeyError"),
        (Misspelt, {}, "on_insert_eror, which is not a hook: did you mean on_insert_error"),
        (WrongArgument, {}, "my_own has a hook with the wrong arguments"),
        (Unmarked, {}, "my_own has no hooks: mark them"),
        (Wrapper, {}, "not as a wrapper"),
        (Exits, {}, "my_own cannot be loaded: .*no licence"),
    ],
)
def test_mistakes_are_named(plugin, section, message):
    """Each is found before anything starts, with its remedy."""
    with pytest.raises(UserError, match=message):
        plan(plugin, **section)


def test_defaults_are_on_until_disabled():
    """`enabled` adds to them, and `disabled` wins."""
    chosen = set(plan(Good, disabled=["alerts"]).plugins)
    assert chosen == {"parking", "dlq-clickhouse", "reload-guard", "my_own"}
    assert "my_own" not in plan(Good, disabled=["my_own"]).plugins


def test_settings_come_from_the_environment_and_files(tmp_path):
    """They are typed, and a secret's file is among those watched."""
    (secret := tmp_path / "token").write_text("s3cret\n")
    made = plan(Good, {"SIDECAR_PLUGINS__MY_OWN__EVERY": "2m"}, my_own={"token_file": str(secret)})
    assert made.plugins["my_own"].settings == Good.Settings(Duration(120), Secret("s3cret"))
    assert made.files == {secret}


def test_a_module_is_a_plugin_and_a_newer_hook_may_be_optional():
    """So one release of a plugin can serve older sidecars too."""
    module = types.ModuleType("mine")
    module.setup = hookimpl(lambda host: None)
    module.on_tomorrow = hookimpl(lambda event: None, optionalhook=True)
    assert list(plan(module).plugins["my_own"].hooks) == ["setup"]


def imports(folder):
    """The absolute imports of the files under `folder`."""
    for path in folder.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and not node.level:
                yield node.module


@pytest.mark.parametrize("package", sorted(ROOT.glob("plugins/*/sidecar_*/")), ids=lambda path: path.name)
def test_our_plugins_use_only_the_public_api(package):
    """They import `sidecar.plugin` alone, and themselves only relatively. Tests add `sidecar.testing`."""
    assert {name for name in imports(package) if name.startswith("sidecar")} == {"sidecar.plugin"}
    tests = package.with_name("tests")
    ours = {name for name in imports(tests) if name.startswith(("sidecar", "tests"))}
    assert {name for name in ours if not name.startswith(package.name)} <= {
        "sidecar.plugin",
        "sidecar.testing",
    }
    for path in tests.glob("*.py"):
        assert not re.search(r"\.app\b|parent\.parent\.parent|parents\[", path.read_text()), path


def test_the_wheel_carries_each_plugin_under_its_own_entry_point():
    """All but dlq-s3, whose library it does not depend on either."""
    root = tomllib.loads((ROOT / "pyproject.toml").read_text())
    points = root["project"]["entry-points"]
    expected = {}
    for source, target in root["tool"]["hatch"]["build"]["targets"]["wheel"]["force-include"].items():
        own = tomllib.loads((ROOT / source).with_name("pyproject.toml").read_text())
        for name, value in own["project"]["entry-points"]["sidecar.plugins"].items():
            expected[name] = value.replace((ROOT / source).name, target.replace("/", "."))
    assert points["sidecar.plugins"] == expected
    assert points["sidecar.default_plugins"].items() <= expected.items()
    assert expected.keys() == BUNDLED
    assert "obstore" not in repr(root["project"])


def test_another_distribution_replaces_our_copy_but_cannot_turn_itself_on(tmp_path, monkeypatch):
    """Wherever it stands on the path."""
    (info := tmp_path / "theirs-7.dist-info").mkdir()
    (info / "METADATA").write_text("Name: theirs\nVersion: 7\n")
    (info / "entry_points.txt").write_text(
        "[sidecar.plugins]\neager = theirs:Plugin\n[sidecar.default_plugins]\neager = theirs:Plugin\n"
    )
    for path in ([str(tmp_path), *sys.path], [*sys.path, str(tmp_path)]):
        monkeypatch.setattr(sys, "path", path)
        assert "eager" in discover({}) and "eager" not in plan(Good).plugins
        assert discover({})["parking"].load().__module__ == "sidecar_parking"
