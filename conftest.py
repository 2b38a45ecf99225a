import os
from pathlib import Path

pytest_plugins = ["sidecar.testing", "tests.shards"]

os.environ["PATH"] = f"{Path(__file__).parent / '.tools/bin'}{os.pathsep}{os.environ['PATH']}"
