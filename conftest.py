import os
from pathlib import Path

pytest_plugins = ["sidecar.testing", "tests.shards", "tests.replicas"]

os.environ["PATH"] = f"{Path(__file__).parent / '.tools/bin'}{os.pathsep}{os.environ['PATH']}"
