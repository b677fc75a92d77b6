"""Every transform on every architecture, against plain autograd in float64."""

from functools import partial

import pytest

from tests.conformance.zoo import ARCHITECTURES, build
from tests.support.tasks import float64
from tests.support.trials import TRIALS

pytestmark = pytest.mark.filterwarnings("ignore")  # the libraries' own deprecations
PER_SAMPLE = ("rows", "norms")


@pytest.mark.parametrize("trial", TRIALS)
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_architecture(name, trial, device):
    architecture, make = ARCHITECTURES[name], partial(build, name, device)
    with float64():
        outcome = TRIALS[trial](make, make())
    assert outcome.error < architecture.tolerance
    if trial in PER_SAMPLE:
        assert (outcome.route == "loop") == bool(architecture.loops)
    else:
        assert outcome.route != "loop"


def test_enough_architectures_are_held_to_a_vectorised_route():
    assert len(ARCHITECTURES) >= 40
    assert sum(not architecture.loops for architecture in ARCHITECTURES.values()) >= 36
