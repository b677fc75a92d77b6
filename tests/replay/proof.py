"""A compiled transform, recorded on a task and then called on other weights and inputs."""

import warnings
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch

import functional_grads as fg
from tests.replay.common import Runs
from tests.support.tasks import flattened, jitter, pull_back, sample_rows, stacked
from tests.support.trials import Outcome


class Proof(NamedTuple):
    error: float
    replayed: bool
    """Whether the second call ran the model only on placeholders, if at all."""
    warnings: list[str]


def moved(task):
    """The task with its weights moved in place, and with other samples."""
    torch.manual_seed(1)
    jitter(task.model)

    def other(value):
        if isinstance(value, list):
            return value[1:] + value[:1]
        if not isinstance(value, torch.Tensor):
            return value
        value = value.roll(-1, 0)
        return value * (1 - 0.1 * torch.rand_like(value)) if value.is_floating_point() else value

    def every(tree):
        if isinstance(tree, tuple):
            return tuple(map(every, tree))
        return (
            type(tree)({k: every(v) for k, v in tree.items()})
            if hasattr(tree, "items")
            else other(tree)
        )

    return replace(task, batch=every(task.batch), signal=other(task.signal))


def norms(make, task, ran):
    f, params = fg.make_pure(task.model, batch_norm=task.batch_norm)

    def loss(params, *batch):
        ran.note(params)
        return task.loss(partial(f, params), *batch)

    options = {} if task.in_dims is None else {"in_dims": task.in_dims}
    reduce = {"norm": fg.reduce.norm(), "sum": fg.reduce.clipped_sum(1e-3)}
    rows = sample_rows(make)
    lengths = flattened(rows).norm(dim=1)
    scales = (1e-3 / lengths).clamp(max=1)
    total = {name: leaf.movedim(0, -1) @ scales.to(leaf) for name, leaf in rows.items()}
    transform = fg.per_sample_grad(loss, reduce=reduce, **options)
    return transform, lambda task: (params, *task.batch), {"norm": lengths, "sum": total}


def _output(make):
    task = make()
    return task.output(task.model, task.signal).detach()


def pixels(make, task, ran, forward=False):
    """Two pixels' gradients for the parameters; or in forward mode, along the parameters."""
    f, params = fg.make_pure(task.model)
    index = torch.arange(_output(make).numel(), device=task.signal.device)
    chosen = index[[0, -1]]
    rows = stacked([pull_back(make, index == pixel)[0] for pixel in chosen])

    def fn(params, signal):
        ran.note(signal)
        return task.output(partial(f, params), signal).flatten()

    along = {name: torch.randn_like(p) for name, p in params.items()}
    reduce = fg.reduce.dot(along) if forward else None
    expected = flattened(rows) @ flattened(stacked([along]))[0] if forward else rows
    transform = fg.pixel_jacobian(fn, pixels=chosen, reduce=reduce)
    return transform, lambda task: (params, task.signal), expected


def patch(make, task, ran):
    cotangent = torch.randn_like(_output(make))
    where = (..., slice(1, 4)) if task.signal.ndim < 4 else (..., slice(2, 5), slice(1, 4))

    def fn(signal):
        ran.note(signal)
        return task.output(task.model, signal)

    transform = fg.input_patch_grad(fn, where, cotangent=cotangent)
    return transform, lambda task: (task.signal,), pull_back(make, cotangent)[1][where]


TRIALS = {
    "norms": norms,
    "pixels": pixels,
    "directions": partial(pixels, forward=True),
    "patch": patch,
}


def prove(make, trial, frozen=False):
    """The error is against plain autograd, on a model that is built anew."""
    task, ran = make(), Runs()
    transform, arguments, expected = TRIALS[trial](lambda: moved(make()), task, ran)
    fast = fg.compile(transform, frozen=frozen)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        fast(*arguments(task))
        ran.clear()
        actual = fast(*arguments(moved(task)))
    told = [str(w.message) for w in caught if str(w.message).startswith("compile:")]
    parts = (
        zip(actual.values(), expected.values(), strict=True)
        if trial == "norms"
        else [(actual, expected)]
    )
    return Proof(max(Outcome(*pair, "").error for pair in parts), not ran, told)
