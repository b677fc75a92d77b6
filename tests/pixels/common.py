"""What the pixel tests share."""

import torch

import functional_grads as fg

jacobian = torch.autograd.functional.jacobian


def why(transform, *args) -> str:
    """The forward route's account of itself; it fails if another route would run."""
    plan = fg.explain(transform)(*args)
    assert plan.route == "forward", plan
    return plan.why.splitlines()[0]


def norms_of(rows: dict, axes: int) -> torch.Tensor:
    return sum(row.flatten(axes).square().sum(-1) for row in rows.values()).sqrt()
