"""Each transform on a task, beside plain autograd.

A trial takes `make`, which builds the same task at every call, and the task to run on. It returns
what the transform gave, what it should have given, and the route that it took and why.
"""

from functools import partial
from typing import Any, NamedTuple
from unittest import mock

import optree
import torch

import functional_grads as fg
from functional_grads.routes.factored import Vectorised
from tests.support.tasks import flattened, pull_back, sample_rows, stacked


class Outcome(NamedTuple):
    actual: Any
    expected: Any
    route: str
    why: str = ""
    dense_leaves: int | None = None
    """How many leaves of a factored route do not come from factors alone."""

    @property
    def error(self):
        """The worst leaf's largest difference, relative to that leaf's largest value.

        A leaf whose true gradient is zero holds only rounding, so the others give its scale.
        """
        actual, structure = optree.tree_flatten(self.actual)
        expected = structure.flatten_up_to(self.expected)
        assert [(a.shape, a.dtype) for a in actual] == [(e.shape, e.dtype) for e in expected]
        pairs = [(a.detach(), e) for a, e in zip(actual, expected, strict=True) if e.numel()]
        floor = 1e-2 * max(e.abs().max() for _, e in pairs)
        errors = [(a - e).abs().max() / e.abs().max().clamp(min=floor) for a, e in pairs]
        return torch.stack(errors).max().item()


def _outcome(transform, args, expected):
    actual, dense = transform(*args), []

    def notes(route, original=Vectorised.notes):
        dense.append(len(route.call.leaves) - len(route.tapped - route.dense))
        return original(route)

    with mock.patch.object(Vectorised, "notes", notes):
        plan = fg.explain(transform)(*args)
    return Outcome(actual, expected, plan.route, plan.why, *dense[-1:])


def _reductions(rows):
    """Reductions that work from factors, and their values by definition."""
    flat = flattened(rows)
    reductions = {"norm": fg.reduce.norm(), "gram": fg.reduce.gram()}
    return reductions, {"norm": flat.norm(dim=1), "gram": flat @ flat.T}


def per_sample(task, reduce=None, **options):
    """The task's `per_sample_grad`, and the arguments to call it with."""
    f, params = fg.make_pure(task.model, batch_norm=task.batch_norm)

    def loss(params, *batch):
        return task.loss(partial(f, params), *batch)

    if task.in_dims is not None:
        options["in_dims"] = task.in_dims
    return fg.per_sample_grad(loss, reduce=reduce, **options), (params, *task.batch)


def rows(make, task):
    return _outcome(*per_sample(task), sample_rows(make))


def norms(make, task):
    reductions, expected = _reductions(sample_rows(make))
    return _outcome(*per_sample(task, reductions), expected)


def _output(make):
    task = make()
    return task.output(task.model, task.signal).detach()


def _pixel_rows(make):
    """Three pixels of the flat output, and each one's gradient for parameters and for signal."""
    output = _output(make).flatten()
    pixels = torch.tensor([0, len(output) // 2, len(output) - 1], device=output.device)
    index = torch.arange(len(output), device=output.device)
    for_params, for_signal = zip(*(pull_back(make, index == i) for i in pixels), strict=True)
    return pixels, stacked(for_params), torch.stack(for_signal)


def _flat_output(task):
    f, params = fg.make_pure(task.model)
    return lambda params, signal: task.output(partial(f, params), signal).flatten(), params


def pixels(make, task):
    chosen, *expected = _pixel_rows(make)
    fn, params = _flat_output(task)
    transform = fg.pixel_jacobian(fn, (0, 1), pixels=chosen, mode="reverse")
    return _outcome(transform, (params, task.signal), tuple(expected))


def pixel_norms(make, task):
    chosen, for_params, _ = _pixel_rows(make)
    reductions, expected = _reductions(for_params)
    fn, params = _flat_output(task)
    transform = fg.pixel_jacobian(fn, pixels=chosen, reduce=reductions)
    return _outcome(transform, (params, task.signal), expected)


def directions(make, task):
    """Two inputs, so forward mode: one moves every parameter, and the other the signal."""
    chosen, for_params, for_signal = _pixel_rows(make)
    fn, params = _flat_output(task)
    along = {name: torch.randn_like(p) for name, p in params.items()}
    shift = torch.randn_like(task.signal)

    def moved(t):
        return fn({n: p + t[0] * along[n] for n, p in params.items()}, task.signal + t[1] * shift)

    columns = [
        flattened(for_params) @ flattened(stacked([along]))[0],
        for_signal.flatten(1) @ shift.flatten(),
    ]
    transform = fg.pixel_jacobian(moved, pixels=chosen)
    return _outcome(transform, (task.signal.new_zeros(2),), torch.stack(columns, 1))


def patch(make, task):
    cotangent = torch.randn_like(_output(make))
    where = (..., slice(1, 4)) if task.signal.ndim < 4 else (..., slice(2, 5), slice(1, 4))
    transform = fg.input_patch_grad(partial(task.output, task.model), where, cotangent=cotangent)
    return _outcome(transform, (task.signal,), pull_back(make, cotangent)[1][where])


TRIALS = {t.__name__: t for t in (rows, norms, pixels, pixel_norms, directions, patch)}
