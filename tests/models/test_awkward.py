"""Every awkward model through every transform."""

import copy
import io
import warnings
from functools import partial
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import functional_grads as fg
from functional_grads.cones.patch_route import PatchCones
from functional_grads.ops.recurrent import Steps
from tests.models.awkward import AWKWARD, build
from tests.models.routes import expected_routes
from tests.support import assert_matches
from tests.support.compare import ON_CUDA
from tests.support.tasks import batch_gradients, flattened, sample_rows, stacked
from tests.support.trials import TRIALS, per_sample

# Each has a rare kernel that `vmap` itself runs for one sample at a time, with a warning.
RARE_KERNELS = {
    "custom_operator",
    "embedding_bag_max",
    "masked_select_and_nonzero",
    "masked_select_that_broadcasts",
    "other_norms",
    "packed_sequences",
    "random_layers_in_eval_mode",
    "repeat_by_tensor",
    "sorting_and_scans",
    "sparse_adjacency",
    "unique_and_bincount",
    "weight_data_replaced",
}


def run(trial, name, device):
    """One trial, which must leave the model as it found it."""
    make = partial(build, name, device)
    task = make()
    before = snapshot(task)
    # On inputs so small, a cone fills its tensors and would be reported as a crop.
    as_cone = mock.patch.object(PatchCones, "runs_whole", return_value=False)
    with warnings.catch_warnings(record=True) as caught, as_cone:
        warnings.simplefilter("always")
        outcome = TRIALS[trial](make, task)
    assert name in RARE_KERNELS or not any("performance drop" in str(w.message) for w in caught)
    assert snapshot(task) == before
    return outcome


def snapshot(task):
    """The identity of everything that the modules hold, and the value of every tensor."""

    def describe(value):
        if isinstance(value, torch.Tensor):
            return (
                id(value),
                value.requires_grad,
                set(vars(value)),
                value.detach().to_dense().tolist(),
            )
        if isinstance(value, dict):
            return id(value), {key: describe(entry) for key, entry in value.items()}
        if isinstance(value, (list, tuple)):
            return id(value), [describe(entry) for entry in value]
        if isinstance(value, SimpleNamespace):
            return describe(vars(value))
        return value.get_state().tolist() if isinstance(value, torch.Generator) else value

    assert all(p.grad is None for p in task.model.parameters())
    return (
        describe(task.batch),
        describe(task.signal),
        [describe(vars(m)) for m in task.model.modules()],
    )


@pytest.mark.parametrize("trial", TRIALS)
@pytest.mark.parametrize("name", AWKWARD)
def test_transform(name, trial, device, subtests):
    if (name, trial) == ("reversible_block", "directions"):
        # Its own backward pass frees the graph that made its weights, as under plain autograd.
        with pytest.raises(RuntimeError, match="second time"):
            run(trial, name, device)
        return
    outcome = run(trial, name, device)
    assert outcome.error < (ON_CUDA if device.type == "cuda" else 1e-10)
    if (name, device.type) != ("packed_sequences", "cuda") or trial in ("rows", "norms"):
        with subtests.test("route"):  # reported apart from the values
            assert outcome.route in expected_routes(name, trial), outcome.why


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", AWKWARD)
def test_reductions_with_routes_of_their_own(name, device):
    make = partial(build, name, device)
    rows = sample_rows(make)
    flat = flattened(rows)
    along = {key: torch.randn_like(leaf[0]) for key, leaf in rows.items()}
    scales = (0.5 / flat.norm(dim=1)).clamp(max=1)
    for reduce, expected in [
        (fg.reduce.sum(), {key: leaf.sum(0) for key, leaf in rows.items()}),
        (fg.reduce.dot(along), flat @ flattened(stacked([along]))[0]),
        (fg.reduce.clipped_sum(0.5), {k: g.movedim(0, -1) @ scales.to(g) for k, g in rows.items()}),
    ]:
        transform, args = per_sample(make(), reduce, chunk_size=3)
        assert_matches(transform(*args), expected)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", AWKWARD)
def test_model_afterwards_trains_saves_and_copies_like_a_fresh_one(name, device):
    used, fresh = build(name, device), build(name, device)
    transform, args = per_sample(used, fg.reduce.norm())
    transform(*args)
    fg.input_patch_grad(used.model, fg.at[:, :2])(used.signal)
    for action in (copy.deepcopy, lambda model: torch.save(model, io.BytesIO())):
        assert raised(action, used.model) == raised(action, fresh.model)
    assert_matches(batch_gradients(used), batch_gradients(fresh))


def raised(action, model):
    try:
        action(model)
    except Exception as error:  # some of these models never could be copied or saved
        return type(error)
    return None


def test_an_lstms_steps_run_as_one_operation(device, monkeypatch):
    calls, backward = [], Steps.backward
    monkeypatch.setattr(Steps, "backward", lambda *args: calls.append(None) or backward(*args))
    assert run("rows", "lstm_deep", device).error < 1e-6 and calls
