import ast
import re
from pathlib import Path

ROOT = Path(__file__).parent.parent


def layers():
    table = (ROOT / "docs/architecture.md").read_text().partition("| In `sidecar/` |")[2]
    lines = [line.split("|")[1] for line in table.splitlines() if line.startswith("| `")]
    return {name: depth for depth, line in enumerate(lines) for name in re.findall(r"`(\w+)`", line)}


def imports():
    """Each part of the package, with each module that it imports."""
    for path in (ROOT / "sidecar").rglob("*.py"):
        part = path.relative_to(ROOT / "sidecar").parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text())) if not part.startswith("__") else ():
            if isinstance(node, ast.Import):
                yield from ((part, alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and node.module:
                yield from ((part, f"{node.module}.{alias.name}") for alias in node.names)


def test_imports_point_down():
    """No part imports from one that docs/architecture.md lists above it."""
    depth = layers()
    ours = {(part, module.split(".")[1]) for part, module in imports() if module.startswith("sidecar.")}
    assert len(ours) > 50
    assert sorted(pair for pair in ours if depth[pair[0]] > depth[pair[1]]) == []


def test_each_client_library_has_one_user():
    """Only `jetstream` touches NATS, and only `clickhouse` touches its client."""
    users = {"nats": set(), "aiochclient": set()}
    for part, module in imports():
        users.get(module.split(".")[0], set()).add(part)
    assert users == {"nats": {"jetstream"}, "aiochclient": {"clickhouse"}}
