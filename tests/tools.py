"""Programs that some tests need beside Python. `.ci/tools` installs them into .tools/."""

import os
import shutil
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
TOOLS = ROOT / ".tools"


def need(name):
    """The program's path. Without it the test is skipped; under `.ci/run` it fails."""
    found = shutil.which(name, path=os.pathsep.join([str(TOOLS / "bin"), os.environ["PATH"]]))
    return found or missing(name)


def missing(name):
    message = f"{name} is not installed: run .ci/tools"
    if os.environ.get("SIDECAR_TEST_REQUIRE_TOOLS"):
        pytest.fail(message)
    pytest.skip(message)
