"""The commands of the manual's step-by-step pages, run by a shell against `sidecar dev`."""

import asyncio
import os
import re
import sys

import pytest

from sidecar.testing import eventually
from tests.tools import ROOT, need


@pytest.mark.parametrize("page", ["walkthrough.md", "migrations.md"])
async def test_the_steps_work(new_process, page):
    """Each command succeeds, and prints what the comment after it says. A read may have to wait."""
    need("curl")
    sidecar = new_process(arguments=["dev"], base={}, clickhouse={"database": "default"})
    sidecar.configure(server={"data_dir": "sidecar-data"})  # the default, where the commands look
    await sidecar.start()
    await eventually(lambda: "Ctrl-C" in sidecar.output)
    clickhouse = re.search(r"curl '(\S+)' -d 'SELECT", sidecar.output)[1]
    shell = 'curl() { command curl -sS --fail-with-body "$@"; }; '
    shell += f'sidecar() {{ {sys.executable} -m sidecar "$@"; }}'

    async def run(command):
        command = command.replace("localhost:8124", sidecar.url)
        assert "localhost" not in command, "only the sidecar has a fixed port"
        process = await asyncio.create_subprocess_shell(
            f"{shell}; {command} 2>&1",
            stdout=asyncio.subprocess.PIPE,
            cwd=sidecar.directory,
            env=os.environ | {"CLICKHOUSE": clickhouse},
        )
        output = " ".join((await process.communicate())[0].decode().split())
        assert process.returncode == 0, (command, output)
        return output

    async def prints(command, expected):
        output = await run(command)
        return (output == expected if "SELECT" in command else expected in output) or output

    blocks = re.findall(r"```sh\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)
    steps = [line.partition("    # ") for block in blocks for line in block.splitlines()]
    assert len(steps) > 10
    for command, _, expected in steps:
        patience = 60 if re.search("SELECT|status|dlq list", command) else 0
        await eventually(
            lambda command=command, expected=expected: prints(command, expected), True, timeout=patience
        )
