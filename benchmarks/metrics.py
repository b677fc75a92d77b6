"""Metrics, blocks and curvature: `python -m benchmarks.metrics [job ...] [--device cuda]`.

Every answer is compared with plain autograd on a sample of rows before it is timed.
"""

from __future__ import annotations

import argparse
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

import functional_grads as fg

from . import harness, pixel_workloads, workloads

Line = tuple[str, str, str, float, str]  # job, route, what is measured, its value, the target
Params = dict[str, Tensor]


def diagonal(params: Params) -> Params:
    return {name: torch.rand_like(p) + 0.5 for name, p in params.items()}


def factors(params: Params) -> dict[str, tuple[Tensor, Tensor]]:
    def factor(side: int, like: Tensor) -> Tensor:
        root = torch.randn(side, side, device=like.device)
        return root @ root.T / side

    return {name: (factor(len(p), p), factor(p[0].numel(), p)) for name, p in params.items()}


def loop_blocks(
    output: Tensor, model: nn.Module, times: Callable[[str, Tensor], Tensor] | None = None
) -> Tensor:
    """`(n, K, K)` from `(n, K)` outputs: a backward pass for each, and `times(name, rows)`."""
    weights, blocks = dict(model.named_parameters()), []
    for pixel in output:
        rows = [torch.autograd.grad(y, [*weights.values()], retain_graph=True) for y in pixel]
        leaves = zip(weights, map(torch.stack, zip(*rows, strict=True)), strict=True)
        blocks.append(
            sum(g.flatten(1) @ (times(k, g) if times else g).flatten(1).T for k, g in leaves)
        )
    return torch.stack(blocks)


def require_close(found: Tensor, expected: Tensor) -> None:
    torch.testing.assert_close(found, expected, rtol=0, atol=2e-3 * float(expected.abs().max()))


def some_pixels(output: Tensor, count: int) -> tuple[Tensor, Tensor]:
    height, width = output.shape[2:]
    chosen = torch.randperm(height * width, generator=torch.Generator().manual_seed(1))[:count]
    return chosen // width, chosen % width


def unet(options: argparse.Namespace) -> Iterator[Line]:
    model, x = pixel_workloads.unet(options.device)
    (f, params), output = fg.make_pure(model), model(x)
    weights, pairs = diagonal(params), factors(params)

    def damped(name: str, rows: Tensor) -> Tensor:
        (a, u), (b, v) = (torch.linalg.eigh(factor) for factor in pairs[name])
        return u @ (u.T @ rows.view(len(rows), len(u), -1) @ v / (a.outer(b) + 0.1)) @ v.T

    metrics = {
        "diagonal": (weights, lambda name, rows: rows * weights[name]),
        "Kronecker": (fg.Kronecker(pairs).inverse(0.1), damped),
    }
    square = torch.cartesian_prod(*[torch.arange(56, 72)] * 2).unbind(1)
    for kind, (ys, xs) in {"scattered": some_pixels(output, 256), "adjacent": square}.items():
        of = partial(fg.pixel_jacobian, f, pixels=fg.at[:, :, ys, xs])
        transforms = {"norm": of(reduce=fg.reduce.norm()), "gram()": of(reduce=fg.reduce.gram())}
        for name, (metric, times) in metrics.items():
            blocks = transforms[f"{name} blocks"] = of(
                reduce=fg.reduce.gram(block=1, metric=metric)
            )
            expected = loop_blocks(output[0, :, ys[:3], xs[:3]].T, model, times)
            require_close(blocks(params, x)[0, :3], expected)
        calls = {name: partial(transform, params, x) for name, transform in transforms.items()}
        seconds = harness.medians(calls, options.device, options.repeats)
        for name, transform in list(transforms.items())[1:]:
            route, target = fg.explain(transform)(params, x).route, "≤ 2" * ("blocks" in name)
            ratio = seconds[name] / seconds["norm"]
            yield f"unet, 256 {kind} pixels", route, f"{name} over norm()", ratio, target


def segvit_wide(options: argparse.Namespace) -> Iterator[Line]:
    model, x = pixel_workloads.segvit_wide(options.device)
    (f, params), output = fg.make_pure(model), model(x)
    metric, (ys, xs) = diagonal(params), some_pixels(output, 12)
    transform = fg.pixel_jacobian(f, reduce=fg.reduce.gram(block=1, metric=metric))

    def loop() -> Tensor:
        return loop_blocks(output[0, :, ys, xs].T, model, lambda name, rows: rows * metric[name])

    before = harness.medians({0: loop}, options.device, options.repeats)[0]
    seconds, found = harness.timed(partial(transform, params, x), options.device)
    after = harness.medians({0: loop}, options.device, options.repeats)[0]
    require_close(found[0, ys, xs], loop())
    ratio = (before + after) / 2 / len(ys) * output[0, 0].numel() / seconds
    route = fg.explain(transform)(params, x).route
    yield "segvit-wide, all blocks", route, "times faster than the loop", ratio, "≥ 40"


def segformer(options: argparse.Namespace) -> Iterator[Line]:
    model, x = pixel_workloads.segformer(options.device, options.size)
    (f, params), seconds = fg.make_pure(model), []
    for reduce in (fg.reduce.norm_estimate(), fg.reduce.gram_estimate(1)):
        transform = fg.pixel_jacobian(f, reduce=reduce)
        took, found = harness.timed(partial(transform, params, x), options.device)
        seconds.append(took)
    output = model(x)
    ys, xs = some_pixels(output, 6)
    exact, value = loop_blocks(output[0, :, ys, xs].T, model), found.value[0, ys, xs]
    error = ((value - exact) / exact).diagonal(dim1=1, dim2=2).abs()
    covered = ((value - exact).abs() <= 2 * found.stderr[0, ys, xs]).float().mean()
    line = "segformer, gram_estimate", "forward"
    yield *line, "over norm_estimate", seconds[1] / seconds[0], "≤ 1.3"
    yield *line, f"median error of {error.numel()} variances, %", 100 * error.median().item(), "≤ 5"
    yield *line, "entries within two standard errors, %", 100 * covered.item(), "≥ 90"


def curvature(name: str, options: argparse.Namespace) -> Iterator[Line]:
    from curvlinops import KFACLinearOperator

    job = workloads.per_sample(name, options.device)
    layers = [m for m in job.model.modules() if isinstance(m, (nn.Linear, nn.Conv2d))]
    supported = [p for layer in layers for p in layer.parameters()]
    names = [key for key, p in job.model.named_parameters() if any(p is q for q in supported)]
    f, params = fg.make_pure(job.model, select=names)
    transform = fg.per_sample_grad(
        lambda params, x, y: workloads.mean_loss(f(params, x), y), reduce=fg.reduce.kronecker()
    )

    def kfac() -> None:
        KFACLinearOperator(
            job.model,
            nn.CrossEntropyLoss(),
            supported,
            [(job.x, job.y)],
            check_deterministic=False,
            fisher_type="empirical",
            num_per_example_loss_terms=1,
            num_data=len(job.x),
        ).compute_kronecker_factors()

    weight, key = supported[-2], names[-2]
    losses = workloads.sample_losses(job.model(job.x), job.y)
    rows = torch.stack([torch.autograd.grad(y, weight, retain_graph=True)[0] for y in losses])
    require_close(transform(params, job.x, job.y).factors[key][0], (rows @ rows.mT).mean(0))
    calls = {"ours": partial(transform, params, job.x, job.y), "kfac": kfac}
    seconds = harness.medians(calls, options.device, options.repeats)
    route, ratio = (
        fg.explain(transform)(params, job.x, job.y).route,
        seconds["ours"] / seconds["kfac"],
    )
    yield f"{name}, kronecker()", route, "over curvlinops' KFAC", ratio, "≤ 1"


def queries(options: argparse.Namespace) -> Iterator[Line]:
    from peft import LoraConfig, get_peft_model

    job = workloads.per_sample("gpt2", options.device)
    lora = LoraConfig(r=8, target_modules=["c_attn"], fan_in_fan_out=True, init_lora_weights=False)
    job.model.inner = get_peft_model(job.model.inner, lora)
    f, params = fg.make_pure(job.model)
    stack = {name: torch.randn(32, *p.shape, device=p.device) for name, p in params.items()}

    def scores(tree: Params, **stacked: Any) -> Any:
        reduce = fg.reduce.dot(tree, **stacked)
        return fg.per_sample_grad(lambda p, x, y: workloads.mean_loss(f(p, x), y), reduce=reduce)

    many, one = scores(stack, stacked=True), scores({k: own[0] for k, own in stack.items()})
    loss, weights = (
        workloads.mean_loss(job.model(job.x[:1]), job.y[:1]),
        job.model.named_parameters(),
    )
    row = torch.autograd.grad(loss, [p for name, p in weights if name in params])
    expected = sum(q.flatten(1) @ g.flatten() for q, g in zip(stack.values(), row, strict=True))
    require_close(many(params, job.x, job.y)[0], expected)
    calls = {n: partial(transform, params, job.x, job.y) for n, transform in enumerate((many, one))}
    seconds = harness.medians(calls, options.device, options.repeats)
    route = fg.explain(many)(params, job.x, job.y).route
    yield "gpt2 with LoRA, 32 queries", route, "over one dot", seconds[0] / seconds[1], "≤ 1.5"


JOBS = {
    "unet": unet,
    "segvit-wide": segvit_wide,
    "segformer": segformer,
    **{name: partial(curvature, name) for name in ("mlp", "resnet18", "vit")},
    "queries": queries,
}


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("jobs", nargs="*", help=f"any of {', '.join(JOBS)}; all by default")
    parser.add_argument("--size", type=int, default=256, help="the side of SegFormer's image")
    parser.set_defaults(repeats=3)
    options = parser.parse_args()
    if unknown := set(options.jobs) - set(JOBS):
        parser.error(f"no such job: {', '.join(sorted(unknown))}")
    print(harness.setup(options.device))
    lines = [line for job in options.jobs or JOBS for line in JOBS[job](options)]
    print(harness.table(["job", "route", "measure", "value", "target"], lines))


if __name__ == "__main__":
    main()
