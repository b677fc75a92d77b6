"""Every transform on every architecture, against plain autograd in float64."""

from dataclasses import replace
from functools import cache, partial
from itertools import product

import pytest
import torch

import functional_grads as fg
from tests.conformance.routes import expected_route, most_dense_leaves
from tests.conformance.zoo import ARCHITECTURES, build
from tests.support import assert_matches
from tests.support.tasks import flattened, float64, sample_rows
from tests.support.trials import TRIALS, per_sample

pytestmark = pytest.mark.filterwarnings("ignore")  # the libraries' own deprecations


@pytest.fixture(scope="module", params=list(product(ARCHITECTURES, TRIALS)), ids="-".join)
def case(request):
    """An architecture and a trial. With this scope, a case's two tests run one after the other."""
    return request.param


@cache
def run(name, trial, device):
    """A trial's error, and its outcome without the tensors."""
    make = partial(build, name, device)
    with float64():
        outcome = TRIALS[trial](make, make())
    return outcome.error, outcome._replace(actual=None, expected=None)


def test_values(case, device):
    error, _ = run(*case, device)
    assert error < ARCHITECTURES[case[0]].tolerance


def test_route(case, device):
    _, outcome = run(*case, device)
    assert outcome.route == expected_route(*case), outcome.why
    if case[1] in ("norms", "pixel_norms") and outcome.route == "factored":
        assert outcome.dense_leaves <= most_dense_leaves(*case), outcome.why


@pytest.mark.parametrize(
    "name", ["BERT", "EfficientNet, train mode", "GPT-2", "SegFormer", "Swin", "T5"]
)
def test_training_mode_with_dropout_and_batch_statistics(name, device):
    with float64():
        task = replace(build(name, device), batch_norm="batch")
        task.model.train()
        transform, args = per_sample(task, fg.reduce.norm())
        assert fg.check(transform)(*args).ok
        assert fg.explain(transform)(*args).route == "factored"


@pytest.mark.parametrize("name", ["BERT", "LeViT", "Llama", "ResNet", "ViT", "Whisper"])
def test_autocast(name, device):
    make = partial(build, name, device)
    with torch.autocast(device.type, torch.bfloat16):
        transform, args = per_sample(make(), fg.reduce.norm())
        norms, route = transform(*args), fg.explain(transform)(*args).route
    assert_matches(norms, flattened(sample_rows(make)).norm(dim=1), 0.1)
    assert route == "factored"


def test_experts_in_one_grouped_product(device):
    """The default implementation of a mixture of experts, which has no float64 kernel."""

    def make():
        task = build("Mixtral (mixture of experts)", device)
        task.model.set_experts_implementation("grouped_mm")
        return task

    outcome = TRIALS["norms"](make, make())
    assert outcome.error < 1e-3
    assert outcome.route == "factored"


def test_enough_architectures_are_held_to_a_vectorised_route():
    assert len(ARCHITECTURES) >= 40
    assert sum(not architecture.loops for architecture in ARCHITECTURES.values()) >= 36
