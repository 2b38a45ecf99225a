"""Programs that some tests need. `.ci/tools` installs them into .tools/bin, which is on the tests' PATH."""

from pathlib import Path

from sidecar.testing.processes import missing, need

__all__ = ["ROOT", "TOOLS", "missing", "need"]

ROOT = Path(__file__).parent.parent
TOOLS = ROOT / ".tools"
