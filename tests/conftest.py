import os

import pytest
import torch
import torch.nn.functional as F

from tests.support.compare import ON_CUDA, TOLERANCES

if "PYTEST_XDIST_WORKER" in os.environ:  # the workers share the cores
    torch.set_num_threads(1)
    os.environ["OMP_NUM_THREADS"] = "1"


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(params=["cpu", "cuda"])
def device(request, monkeypatch):
    if request.param == "cuda":
        if not torch.cuda.is_available():
            pytest.skip("no CUDA device")
        monkeypatch.setitem(TOLERANCES, torch.float64, ON_CUDA)
        if torch.__version__ < "2.14":  # the references need a right kernel too: see ops/pooling.py
            pool = F.avg_pool2d
            monkeypatch.setattr(F, "avg_pool2d", lambda x, *a, **k: pool(x.contiguous(), *a, **k))
    return torch.device(request.param)


@pytest.fixture(scope="session")
def pretrained():
    """`pretrained(load)` gives `load()`, or skips if the download fails. In CI it must work."""

    def get(load):
        try:
            return load()
        except (OSError, RuntimeError) as error:
            if os.environ.get("CI"):
                raise
            pytest.skip(f"could not download pretrained weights: {error}")

    return get
