"""Gauss-Newton and Hessian products beside curvlinops and torch.func, and a renderer's JᵀJ."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import functional_grads as fg
from benchmarks import harness, workloads
from benchmarks.harness import Call
from benchmarks.workloads import Workload, mean_loss

Lines = Iterator[list[Any]]

MODELS = ("mlp", "vit", "gpt2", "resnet18")
KINDS = ("gauss_newton", "hessian")
SIDE, DISCS = 1024, 6


def ours(work: Workload, kind: str, v: Tensor) -> Call:
    f, params = fg.make_pure(work.model)

    def fn(params: Any) -> Any:
        loss = mean_loss(logits := f(params, work.x), work.y)
        return loss if kind == "hessian" else (loss, logits)

    operator = getattr(fg, f"{kind}_operator")(fn)(params)
    return lambda: operator @ v


def curvlinops(work: Workload, kind: str, v: Tensor) -> Call:
    from curvlinops import GGNLinearOperator, HessianLinearOperator

    # It wants classes on axis 1, so a language model's tokens become samples.
    model = torch.nn.Sequential(work.model, torch.nn.Flatten(0, -2))
    operator = (HessianLinearOperator if kind == "hessian" else GGNLinearOperator)(
        model,
        torch.nn.CrossEntropyLoss(),
        list(model.parameters()),
        [(work.x, work.y.flatten())],
        check_deterministic=False,
    )
    return sdpa_kernel(SDPBackend.MATH)(lambda: operator @ v)  # fused attention cannot do it


def torch_func(work: Workload, kind: str, v: Tensor) -> Call:
    """It gets the vector as a tree and gives a tree, which spares it a copy."""
    params = {name: p.detach() for name, p in work.model.named_parameters()}
    parts = v.split([p.numel() for p in params.values()])
    tree = {name: part.view_as(p) for (name, p), part in zip(params.items(), parts, strict=True)}
    grad, jvp, vjp = torch.func.grad, torch.func.jvp, torch.func.vjp

    def model(params: Any) -> Tensor:
        return torch.func.functional_call(work.model, params, work.x)

    def hessian() -> Any:
        gradient = grad(lambda params: mean_loss(model(params), work.y))
        if any(isinstance(module, torch.nn.GroupNorm) for module in work.model.modules()):
            return vjp(gradient, params)[1](tree)[0]  # its backward has no forward mode
        return jvp(gradient, (params,), (tree,))[1]

    def gauss_newton() -> Any:
        def pushed(params: Any) -> tuple[Tensor, Tensor]:  # one forward pass for both products
            return jvp(model, (params,), (tree,))

        logits, pull, tangent = vjp(pushed, params, has_aux=True)
        return pull(jvp(grad(lambda out: mean_loss(out, work.y)), (logits,), (tangent,))[1])[0]

    return sdpa_kernel(SDPBackend.MATH)(hessian if kind == "hessian" else gauss_newton)


def flat(result: Any) -> Tensor:
    parts = result.values() if isinstance(result, dict) else [result]
    return torch.cat([part.flatten() for part in parts])


def products(name: str, options: Namespace) -> Lines:
    work = workloads.per_sample(name, options.device)
    work.model.eval()
    v = torch.randn(sum(p.numel() for p in work.model.parameters()), device=options.device)
    for kind in options.kinds:
        calls = {"pass": work.one_pass, "ours": ours(work, kind, v)}
        _, found = (call() for call in calls.values())
        for peer in curvlinops, torch_func:
            with suppress(NotImplementedError):  # curvlinops' Hessian fails on GroupNorm
                expected = flat((call := peer(work, kind, v))())
                assert (found - expected).norm() < 1e-2 * expected.norm(), (name, kind)
                calls[peer.__name__] = call
        repeats = options.repeats * (10 if name == "mlp" else 1)
        seconds = harness.medians(calls, options.device, repeats, warm_up=False)
        passes = {who: own / seconds["pass"] for who, own in seconds.items()}
        columns = [passes.get(who, "fails") for who in ("ours", "curvlinops", "torch_func")]
        most = "≤ 1.35, and " * (kind == "gauss_newton" and name != "resnet18")
        yield [name, kind, *columns, f"{most}ahead"]


def render(scene: Tensor) -> Tensor:
    """Soft discs, each with a centre, a radius, a sharpness and a brightness."""
    grid = torch.linspace(-1, 1, SIDE, device=scene.device)
    image = torch.zeros(SIDE, SIDE, device=scene.device)
    for x, y, radius, sharpness, brightness in scene.view(DISCS, 5):
        distance = ((grid - x).square() + (grid[:, None] - y).square() + 1e-6).sqrt()
        image = image + brightness * torch.sigmoid(20 * sharpness * (radius - distance))
    return image


def jacobian_job(kind: str, device: torch.device) -> Call:
    """The renderer's Jacobian; its JᵀJ; or that under a budget of half the Jacobian's size."""
    scene = torch.rand(5 * DISCS, generator=torch.Generator().manual_seed(0)).to(device)
    reduce = None if kind == "jacobian" else fg.reduce.outer_sum()
    memory = SIDE**2 * scene.nbytes // 2 if kind == "budget" else None
    transform = fg.pixel_jacobian(render, reduce=reduce, memory=memory, progress=False)
    return lambda: transform(scene)


def renderer(options: Namespace) -> Lines:
    device = options.device
    calls = {kind: jacobian_job(kind, device) for kind in ("jacobian", "sum")}
    rows, found = (call() for call in calls.values())
    expected = (flat := rows.flatten(0, 1).double()).T @ flat
    seconds = harness.medians(calls, device, options.repeats, warm_up=False)
    yield ["time over the Jacobian's", seconds["sum"] / seconds["jacobian"], "≤ 1.2"]
    with harness.HighWater(device) as water:
        slow, within = harness.timed(jacobian_job("budget", device), device)
    assert all((own - expected).norm() < 1e-3 * expected.norm() for own in (found, within))
    yield ["the same in half its size, timed once", slow / seconds["jacobian"], "≤ 1.2"]
    yield ["that call's peak over the Jacobian's size", water.peak / rows.nbytes, "≤ 0.5"]


def main() -> None:
    jobs, parser = [*MODELS, "renderer"], harness.parser(__doc__)
    parser.add_argument("jobs", nargs="*", help=f"any of {', '.join(jobs)}; all by default")
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=KINDS)
    options = parser.parse_args()
    if unknown := set(options.jobs) - set(jobs):
        parser.error(f"no such job: {', '.join(sorted(unknown))}")
    print(harness.setup(options.device))
    chosen = options.jobs or jobs
    if models := [name for name in chosen if name in MODELS]:
        header = ["model", "product, in passes", "ours", "curvlinops", "torch.func", "target"]
        print(harness.table(header, []))
        for name in models:
            for line in products(name, options):
                print(harness.row(line), flush=True)
    if "renderer" in chosen:
        print("\n" + harness.table(["`outer_sum()`", "value", "target"], []))
        for line in renderer(options):  # the budget's lines take minutes
            print(harness.row(line), flush=True)


if __name__ == "__main__":
    main()
