import subprocess
import sys
from pathlib import Path

import pytest

PARTS = 2


@pytest.mark.parametrize("part", range(PARTS))
def test_torchs_catalogue_of_operators(part, device):
    command = [sys.executable, "-m", "tests.ops.operators", "--device", device.type]
    command += ["--part", str(part), str(PARTS)]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr[-2000:]
