import re
import tomllib

import pytest
from msgspec import structs

from sidecar.settings import types
from sidecar.settings.convert import convert
from tests.tools import ROOT

SECTIONS = {
    "server": types.ServerSettings,
    "log": types.LogSettings,
    "clickhouse": types.ClickHouseSettings,
    "nats": types.NatsSettings,
    "queue": types.QueueSettings,
    "dead_letters": types.DeadLetterSettings,
    "batch": types.BatchSettings,
    "backoff": types.BackoffSettings,
    "plugins": types.PluginSettings,
    'tables."db.name"': types.TableSettings,
    "tenants.NAME": types.TenantSettings,
    "tenants.NAME.jwt": types.JwtSettings,
}
NEEDED = {types.TenantSettings: {"clickhouse": {}}, types.JwtSettings: {"jwks_url": "https://login.example"}}
PAGES = [*ROOT.glob("*.md"), *(ROOT / "docs").rglob("*.md"), *ROOT.glob("plugins/*/README.md")]


@pytest.mark.parametrize("section", SECTIONS)
def test_every_setting_is_documented_with_its_default(section):
    """docs/settings.md lists the keys that exist and no others, each with the default that it has."""
    text = (ROOT / "docs/settings.md").read_text().partition(f"## `[{section}]`")[2].partition("\n## ")[0]
    listed = dict(re.findall(r"^\| `(\w+)` \| (.+?) \|", text, re.MULTILINE))
    kind = SECTIONS[section]
    assert listed.keys() == {field.name for field in structs.fields(kind)}
    given = tomllib.loads(
        "\n".join(f"{key} = {v.strip('`')}" for key, v in listed.items() if v.startswith("`"))
    )
    needed = NEEDED.get(kind, {})
    assert convert(given | needed, kind, section) == convert(needed, kind, section)


def test_links_between_pages_lead_somewhere():
    """Each relative link names a file that exists, and a heading that it has."""
    links = [
        (page, link) for page in PAGES for link in re.findall(r"\]\((?!\w+:)([^)\s]+)\)", page.read_text())
    ]
    assert len(links) > 20

    def leads(page, link):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not anchor or not target.exists():
            return target.exists()
        headings = re.findall(r"^#+ (.+)", target.read_text(), re.MULTILINE)
        return anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]

    assert [f"{page.name}: {link}" for page, link in links if not leads(page, link)] == []


def test_the_readme_lists_every_page():
    """A newcomer can find each page from the README."""
    readme = (ROOT / "README.md").read_text()
    assert [p.name for p in (ROOT / "docs").rglob("*.md") if f"({p.relative_to(ROOT)})" not in readme] == []
