import math
import warnings

import pytest

from functional_grads.cones import pixel_route, schedule


@pytest.fixture(autouse=True)
def _no_quiet_step_down():
    """A fault in a cone would otherwise be hidden by the route below it."""
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "(input_patch|receptive_field)_grad ")
        yield


@pytest.fixture
def always_cone(monkeypatch):
    """On inputs as small as a test's, one ordinary pass would be chosen as the cheaper way."""
    monkeypatch.setattr(schedule, "WORTH", math.inf)
    monkeypatch.setattr(schedule, "LARGE", math.inf)
    monkeypatch.setattr(pixel_route, "LEAST_GAIN", 0)
    monkeypatch.setattr(pixel_route, "LEAST_WORK", 0)
