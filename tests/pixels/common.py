"""What the pixel tests share."""

from unittest import mock

import torch

from functional_grads.engine.driver import Run

jacobian = torch.autograd.functional.jacobian


def result_and_route(transform, *args):
    """A call's result, and the route that gave it."""
    with mock.patch.object(Run, "finished", autospec=True, side_effect=Run.finished) as finished:
        result = transform(*args)
    return result, finished.call_args.args[0].route


def route_of(transform, *args):
    return result_and_route(transform, *args)[1]


def method_of(transform, *args) -> str:
    """How forward mode runs: "dual", "jacfwd" or "transposed". It fails on any other route."""
    route = route_of(transform, *args)
    assert route.name == "forward", route
    return type(route).__name__.lower()


def norms_of(rows: dict, axes: int) -> torch.Tensor:
    return sum(row.flatten(axes).square().sum(-1) for row in rows.values()).sqrt()
