"""Results open with `torch.load`, whether the first release saved them or this code."""

import pytest
import torch
import torch.nn.functional as F

import functional_grads as fg
from tests.support import assert_matches
from tests.support.tasks import flattened, gradients, stacked
from tests.transforms import saved


def plain_rows():
    rows = []
    for sample in saved.model_and_batch()[1].split(1):
        model, _ = saved.model_and_batch()
        rows.append(gradients(model, model(sample).sum))
    return stacked(rows)


def moments(result):
    assert isinstance(result, fg.Moments)
    rows = plain_rows()
    assert_matches(result.mean, {name: g.mean(0) for name, g in rows.items()})
    assert_matches(result.second, {name: g.square().mean(0) for name, g in rows.items()})
    assert_matches(result.variance, {name: g.var(0, correction=0) for name, g in rows.items()})


def estimate(result):
    assert isinstance(result, fg.Estimate)
    assert_matches(result.value, flattened(plain_rows()).norm(dim=1))
    assert result.stderr.shape == (3,)
    assert (result.stderr < 1e-8).all()  # rows at hand are measured exactly, up to rounding


def field_gradients(result):
    assert isinstance(result, fg.FieldGradients)
    model, x = saved.model_and_batch()
    output = model(x.requires_grad_())
    windows = []
    for i in range(4):
        (grad,) = torch.autograd.grad(output[..., i].sum(), x, retain_graph=True)
        windows.append(F.pad(grad, (1, 0))[..., 2 * i : 2 * i + 7])
    assert_matches(result.values, torch.stack(windows, 1))
    assert result.origins.tolist() == [[-1], [1], [3], [5]]


def receptive_field(result):
    assert isinstance(result, fg.ReceptiveField)
    assert (result.size, result.stride, result.offset) == ((7,), (2,), (-1,))
    assert result.made_global_by == (None,)


def plan(result):
    assert isinstance(result, fg.Plan)
    assert (result.route, result.chunk_size) == ("factored", 2)
    assert result.peak_bytes > 0
    assert "4 of 4 leaves" in result.why
    assert "factored" in repr(result)


def check(result):
    assert isinstance(result, fg.Check)
    assert result.ok and result.adds_up
    assert result.max_error < 1e-12
    assert (result.route, result.rows) == ("factored", 3)
    assert "factored" in repr(result)


def reductions(result):
    assert result.keys() == {"moments", "estimate"}
    moments(result["moments"])
    estimate(result["estimate"])


KINDS = (moments, estimate, field_gradients, receptive_field, plan, check, reductions)
LOAD_OPTIONS = pytest.mark.parametrize(
    "options", [{}, {"weights_only": False}], ids=["defaults", "pickle"]
)


def assert_all_right(results):
    assert list(results) == [kind.__name__ for kind in KINDS]
    for kind in KINDS:
        kind(results[kind.__name__])


@LOAD_OPTIONS
@pytest.mark.parametrize("assert_right", KINDS)
def test_a_result_of_the_first_release(assert_right, options):
    assert_right(torch.load(saved.FOLDER / f"{assert_right.__name__}.pt", **options))


@LOAD_OPTIONS
def test_a_dict_of_the_first_releases_results(options):
    assert_all_right(torch.load(saved.FOLDER / "all.pt", **options))


def test_results_round_trip(tmp_path):
    torch.save(saved.results(), tmp_path / "all.pt")
    assert_all_right(torch.load(tmp_path / "all.pt"))
