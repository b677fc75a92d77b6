"""Our time over that of the `torch.func` line that we replace, on one thread:
`python -m benchmarks.one_liners [job ...]`.

A *step* is the value, and the backward pass of its mean square to the weights. Every answer is
compared with the line's before it is timed.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import optree
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.func import functional_call, grad, hessian, jacfwd, jacrev, jvp, vmap

import functional_grads as fg

from . import harness, pixel_workloads, workloads

Wrap = Callable[[Any], Any]
"""What is done to our transform before it is called: nothing, or `fg.compile`."""


class Job(NamedTuple):
    ours: harness.Call
    line: harness.Call
    name_of_line: str


def mlp(inputs: int, outputs: int, device: torch.device) -> nn.Module:
    layers = [nn.Linear(inputs, 128), nn.Tanh(), nn.Linear(128, 128), nn.Tanh()]
    return nn.Sequential(*layers, nn.Linear(128, outputs)).to(device)


def step(model: nn.Module, value: Callable[[], Tensor]) -> harness.Call:
    weights = list(model.parameters())
    return lambda: torch.autograd.grad(value().square().mean(), weights, materialize_grads=True)


def jacobian(device: torch.device, wrap: Wrap) -> Job:
    model, x = mlp(256, 64, device).requires_grad_(False), torch.randn(256, device=device)
    return Job(partial(wrap(fg.pixel_jacobian(model)), x), partial(jacrev(model), x), "jacrev")


def penalty(device: torch.device, wrap: Wrap) -> Job:
    model, x = mlp(64, 1, device), torch.randn(1024, 64, device=device)
    ours, line = wrap(fg.per_sample_grad(model)), vmap(jacrev(model))
    return Job(step(model, partial(ours, x)), step(model, partial(line, x)), "vmap(jacrev)")


def divergence(samples: int, width: int, device: torch.device, wrap: Wrap) -> Job:
    model, x = mlp(width, width, device), torch.randn(samples, width, device=device)
    ours = wrap(fg.pixel_jacobian(model, in_dims=0, reduce=fg.reduce.diagonal()))
    line = vmap(jacrev(model))
    return Job(
        step(model, lambda: ours(x).sum(1)),
        step(model, lambda: line(x).diagonal(dim1=1, dim2=2).sum(1)),
        "vmap(jacrev)",
    )


def log_determinant(samples: int, width: int, device: torch.device, wrap: Wrap) -> Job:
    model, x = mlp(width, width, device), torch.randn(samples, width, device=device)

    def flow(x: Tensor) -> Tensor:
        return x + model(x)

    def of(jacobians: Callable[[Tensor], Tensor]) -> harness.Call:
        return step(model, lambda: jacobians(x).slogdet().logabsdet)

    return Job(of(wrap(fg.pixel_jacobian(flow, in_dims=0))), of(vmap(jacrev(flow))), "vmap(jacrev)")


def laplacian(device: torch.device, wrap: Wrap) -> Job:
    model, x = mlp(3, 1, device), torch.randn(4096, 3, device=device)
    slopes, line = fg.per_sample_grad(model), vmap(hessian(lambda x: model(x)[0]))
    ours = wrap(fg.pixel_jacobian(slopes, in_dims=0, reduce=fg.reduce.diagonal()))
    return Job(
        step(model, lambda: ours(x).sum(1)),
        step(model, lambda: line(x).diagonal(dim1=1, dim2=2).sum(1)),
        "vmap(hessian)",
    )


def simulator(device: torch.device, wrap: Wrap) -> Job:
    simulate, rates = pixel_workloads.simulator(device)
    ours = wrap(fg.pixel_jacobian(simulate))
    return Job(partial(ours, rates), partial(jacfwd(simulate), rates), "jacfwd")


def hessian_product(device: torch.device, wrap: Wrap) -> Job:
    work = workloads.per_sample("mlp", device)
    f, params = fg.make_pure(work.model)
    along = {name: torch.randn_like(value) for name, value in params.items()}
    leaves = {name: value.detach().requires_grad_() for name, value in params.items()}

    def loss(params: Any, x: Tensor, y: Tensor) -> Tensor:
        return F.cross_entropy(f(params, x), y)

    def total(params: Any) -> Tensor:
        logits = functional_call(work.model, params, (work.x,))
        return F.cross_entropy(logits, work.y, reduction="sum")

    dots = wrap(fg.per_sample_grad(loss, reduce=fg.reduce.dot(along)))
    frozen = {name: value.detach() for name, value in params.items()}
    return Job(
        lambda: torch.autograd.grad(dots(leaves, work.x, work.y).sum(), list(leaves.values())),
        lambda: tuple(jvp(grad(total), (frozen,), (along,))[1].values()),
        "jvp(grad)",
    )


def ragged(device: torch.device, wrap: Wrap) -> Job:
    model = mlp(32, 1, device)
    (f, params), weights = fg.make_pure(model), list(model.parameters())
    bags, lengths = torch.randn(64, 72, 32, device=device), 8 + torch.randperm(64, device=device)

    def loss(params: Any, bag: Tensor, length: Tensor) -> Tensor:
        return f(params, bag[:, : int(length)]).mean()

    def loop() -> Tensor:
        losses = (model(bag[: int(n)]).mean() for bag, n in zip(bags, lengths, strict=True))
        rows = (torch.autograd.grad(own, weights) for own in losses)
        return torch.stack([nn.utils.get_total_norm(row) for row in rows])

    ours = wrap(fg.per_sample_grad(loss, reduce=fg.reduce.norm()))
    return Job(partial(ours, params, bags, lengths), loop, "the loop")


JOBS: dict[str, tuple[Callable[[torch.device, Wrap], Job], float]] = {
    "jacobian": (jacobian, 1.2),
    "penalty": (penalty, 1.2),
    "divergence": (partial(divergence, 256, 64), 1.2),
    "divergence-2d": (partial(divergence, 4096, 2), 1.2),
    "log-determinant": (partial(log_determinant, 256, 64), 1.2),
    "log-determinant-2d": (partial(log_determinant, 4096, 2), 1.2),
    "laplacian": (laplacian, 1.2),
    "simulator": (simulator, 1.2),
    "hessian-product": (hessian_product, 1.2),
    "ragged": (ragged, 1.5),
}
_SECONDS = 0.3  # a quick job is repeated until it has run for about this long


def require_close(ours: Any, theirs: Any) -> None:
    """As whole vectors: in float32, a ReLU near its kink may flip a few elements."""
    ours, theirs = (torch.cat([t.flatten() for t in optree.tree_leaves(x)]) for x in (ours, theirs))
    if not (error := (ours - theirs).norm() / theirs.norm()) < 1e-2:
        raise AssertionError(f"our answer differs from the line's by {error:.2g}")


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("jobs", nargs="*", help=f"any of {', '.join(JOBS)}; all by default")
    parser.add_argument("--compile", action="store_true", help="put ours under fg.compile")
    options = parser.parse_args()
    if unknown := set(options.jobs) - set(JOBS):
        parser.error(f"no such job: {', '.join(sorted(unknown))}")
    print(harness.setup(options.device, threads=1))
    print(harness.table(["job", "the line", "its ms", "our ms", "ratio", "target"], []))
    for name in options.jobs or JOBS:
        build, target = JOBS[name]
        job = build(options.device, fg.compile if options.compile else lambda ours: ours)
        job.ours()
        require_close(job.ours(), job.line())
        repeats = max(options.repeats, int(_SECONDS / harness.timed(job.line, options.device)[0]))
        calls = {"line": job.line, "ours": job.ours}
        line, ours = harness.medians(calls, options.device, repeats, warm_up=False).values()
        figures = 1e3 * line, 1e3 * ours, ours / line, "" if options.compile else f"≤ {target}"
        print(harness.row([name, job.name_of_line, *figures]), flush=True)


if __name__ == "__main__":
    main()
