"""Models under `fully_shard` and tensor parallelism, on two ranks: see `support/shards.py`."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch


def test_two_ranks_agree_with_the_unsharded_model(device):
    if device.type == "cuda" and torch.cuda.device_count() < 2:
        pytest.skip("one CUDA device")
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    launch += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    backend = "nccl" if device.type == "cuda" else "gloo"
    done = subprocess.run(
        [*launch, "-m", "tests.support.shards", backend, device.type],
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stdout[-1000:] + done.stderr[-5000:]
    assert done.stdout.count("all checks passed") == 2
