import os

import pytest
import torch


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("no CUDA device")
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
