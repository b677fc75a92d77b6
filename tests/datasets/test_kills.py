import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.skipif(sys.platform != "linux", reason="it forks")
def test_kills_and_a_full_disk_lose_nothing(tmp_path):
    done = subprocess.run(
        [sys.executable, "-m", "tests.datasets.kills", tmp_path],
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
        timeout=240,
    )
    assert done.returncode == 0 and "all checks passed" in done.stdout, done.stderr[-3000:]
