import math

import pytest

from functional_grads.locality import schedule


@pytest.fixture
def always_cone(monkeypatch):
    """On inputs as small as a test's, one ordinary pass would be chosen as the cheaper way."""
    monkeypatch.setattr(schedule, "WORTH", math.inf)
    monkeypatch.setattr(schedule, "LARGE", math.inf)
