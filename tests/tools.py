"""Programs that some tests need. `.ci/tools` installs them into .tools/bin, which is on the tests' PATH."""

from pathlib import Path

from sidecar.testing.processes import missing, need

__all__ = ["BUNDLED", "ROOT", "TOOLS", "missing", "need"]

ROOT = Path(__file__).parent.parent
TOOLS = ROOT / ".tools"
BUNDLED = {path.parent.name for path in ROOT.glob("plugins/*/pyproject.toml")} - {"dlq-s3"}
"""The plugins that the wheel carries."""
