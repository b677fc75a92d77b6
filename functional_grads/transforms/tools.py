"""Other ways to call a transform: for its plan, for a check, or for its rows chunk by chunk."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

from ..engine.check import Check, Plan
from ..engine.check import check as check_call
from ..engine.check import explain as explain_call
from .transform import Applied, P, Transform, budgeted, entered


def explain(transform: Transform[P, Any]) -> Callable[P, Plan]:
    """How a transform would run on some arguments, found by making its first rows.

    The plan has `.route`, of which `"loop"` is the last resort; `.chunk_size`; `.peak_bytes`, an
    upper estimate of the memory above inputs and result; and `.why`, which names whatever forced
    a step down.

    Examples:
        >>> import torch, functional_grads as fg
        >>> f, params = fg.make_pure(torch.nn.Linear(3, 1))
        >>> plan = fg.explain(fg.per_sample_grad(f))(params, torch.randn(5, 3))
        >>> plan.route, plan.chunk_size
        ('factored', 5)

    Args:
        transform: What `per_sample_grad` or another transform returned.
    """
    return Applied("explain", transform, lambda own, a, k: explain_call(own._bind(a, k)))


def check(transform: Transform[P, Any]) -> Callable[P, Check]:
    """Compare a few rows of a transform with its plain-autograd loop.

    The report has `.ok` and `.max_error`, relative to the loop's largest value. For
    `per_sample_grad`, `.adds_up` says whether the rows' sum or mean is the gradient of the batch
    as a whole. Where it is not, the loss couples its samples or weighs them unevenly. `.cautions`
    names weights that `fn` reaches around `f`, whose gradients the loop misses too.

    Examples:
        >>> import torch, functional_grads as fg
        >>> f, params = fg.make_pure(torch.nn.Linear(3, 1))
        >>> report = fg.check(fg.per_sample_grad(f))(params, torch.randn(5, 3))
        >>> report.ok, report.adds_up
        (True, True)

    Args:
        transform: What `per_sample_grad` or another transform returned.
    """
    return Applied("check", transform, lambda own, a, k: check_call(own._bind(a, k)))


def stream(transform: Transform[P, Any]) -> Callable[P, Iterator[tuple[slice, Any]]]:
    """A transform's result chunk by chunk, for results that are too large to hold.

    It yields `(rows, result)`. `rows` is a slice of the flattened rows, and `result` has those
    rows on one leading axis. A total, such as `reduce.sum()`, is of the chunk alone.

    Examples:
        >>> import torch, functional_grads as fg
        >>> f, params = fg.make_pure(torch.nn.Linear(3, 1))
        >>> flat = fg.per_sample_grad(f, reduce=fg.reduce.flat(), chunk_size=3)
        >>> [(rows, tuple(part.shape)) for rows, part in fg.stream(flat)(params, torch.randn(5, 3))]
        [(slice(0, 3, None), (3, 4)), (slice(3, 5, None), (2, 4))]

    Args:
        transform: What `per_sample_grad` or another transform returned.
    """

    def entering(parts: Iterator[tuple[slice, Any]]) -> Iterator[tuple[slice, Any]]:
        found: list[tuple[slice, Any]]
        while found := entered(budgeted(transform, list), islice(parts, 1)):
            yield found.pop()  # no name holds it while the next chunk is made

    return Applied("stream", transform, lambda own, a, k: entering(own._stream(a, k)))
