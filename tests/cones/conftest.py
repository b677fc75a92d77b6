import warnings

import pytest

from .networks import prefer_cones


@pytest.fixture(autouse=True)
def _no_quiet_step_down():
    """A fault in a cone would otherwise be hidden by the route below it."""
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "(input_patch|receptive_field)_grad ")
        yield


@pytest.fixture
def always_cone(monkeypatch):
    prefer_cones(monkeypatch)
