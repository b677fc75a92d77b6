"""Pixel Jacobians: `python -m benchmarks.pixels [job ...] [--device cuda]`.

Every answer is compared with plain autograd on a sample of rows before it is timed.
"""

from __future__ import annotations

import argparse
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import functional_grads as fg

from . import harness, pixel_workloads, workloads

Line = tuple[str, str, str, float, str]  # job, route, what is measured, its value, the target

SAMPLED_ROWS = 64


def some_rows(count: int, rows: int = SAMPLED_ROWS) -> list[int]:
    return torch.randperm(count, generator=torch.Generator().manual_seed(1))[:rows].tolist()


def loop_norms(output: Tensor, model: nn.Module, rows: list[int]) -> Tensor:
    """The loop: one forward pass, made beforehand, and a backward pass for each row."""
    weights, flat, norms = list(model.parameters()), output.flatten(), []
    for row in rows:
        grads = torch.autograd.grad(flat[row], weights, retain_graph=True)
        norms.append(torch.nn.utils.get_total_norm(grads))
    return torch.stack(norms)


def _norms(rows: dict[str, Tensor]) -> Tensor:
    return torch.stack([row.flatten(1).norm(dim=1) for row in rows.values()]).norm(dim=0)


def jacrev_norms(f: Callable[..., Tensor], params: Any, x: Tensor, chunk: int, rows: int) -> Tensor:
    """`jacrev(chunk_size=chunk)` of the first `rows` outputs, and then their norms."""
    with sdpa_kernel(SDPBackend.MATH):
        jacobian = torch.func.jacrev(lambda p: f(p, x).flatten()[:rows], chunk_size=chunk)
        return _norms(jacobian(params))


def vjp_norms(f: Callable[..., Tensor], params: Any, x: Tensor, chunk: int, rows: int) -> Tensor:
    """The same by hand: a `vmap` of one VJP, each chunk reduced at once so that none is stored."""
    with sdpa_kernel(SDPBackend.MATH):
        output, pull = torch.func.vjp(lambda p: f(p, x).flatten(), params)
    numbers = torch.arange(rows, device=x.device).split(chunk)
    seeds = (nn.functional.one_hot(own, len(output)).to(output) for own in numbers)
    return torch.cat([_norms(*torch.vmap(pull)(own)) for own in seeds])


def renderer(options: argparse.Namespace) -> Iterator[Line]:
    kinds = [("", {}, "≤ 3"), (", custom Function", {"custom": True}, "≤ 4.5")]
    for name, kind, target in [*kinds, (", gradient hooks", {"hook": True}, "≤ 4.5")]:
        render, alpha = pixel_workloads.renderer(options.device, options.size or 2048, **kind)
        transform = fg.pixel_jacobian(render)
        found, image = transform(alpha), render(leaf := alpha.clone().requires_grad_())
        weights = found.sign()
        (expected,) = torch.autograd.grad(image, leaf, weights)
        torch.testing.assert_close((found * weights).sum(), expected, rtol=1e-3, atol=0)
        del found, image, weights
        calls = {"ours": partial(transform, alpha), "render": partial(render, alpha)}
        seconds = harness.medians(calls, options.device, 2 * options.repeats + 1)
        ratio = seconds["ours"] / seconds["render"]
        yield f"renderer{name}", "forward", "evaluations", ratio, target


def exact_norms(name: str, target: str, options: argparse.Namespace) -> Iterator[Line]:
    model, x = getattr(pixel_workloads, name.replace("-", "_"))(options.device)
    f, params = fg.make_pure(model)
    transform, output = fg.pixel_jacobian(f, reduce=fg.reduce.norm()), model(x)
    count, rows = output.numel(), some_rows(output.numel())
    found = transform(params, x).flatten()
    torch.testing.assert_close(found[rows], loop_norms(output, model, rows), rtol=2e-3, atol=0)

    calls: dict[Any, Callable[[], Any]] = {"ours": partial(transform, params, x)}
    calls["loop"] = partial(loop_norms, output, model, rows)
    on_cpu = options.device.type == "cpu"
    chunks, sampled = ((8, 32, 128), 256) if on_cpu else ((128, 512, 2048), count)
    peers = {"chunked jacrev": jacrev_norms, "vmap(vjp), reduced chunk by chunk": vjp_norms}
    peers = peers if name == "segvit" else {}
    for peer, norms in peers.items():
        calls |= {(peer, c): partial(norms, f, params, x, c, sampled) for c in chunks}
    seconds = harness.medians(calls, options.device, options.repeats, warm_up=not on_cpu)
    route, ours = fg.explain(transform)(params, x).route, seconds["ours"]
    loop = seconds["loop"] / len(rows) * count
    yield name, route, "seconds", ours, ""
    yield name, route, "times faster than the loop", loop / ours, target
    for peer, wanted in zip(peers, ("≥ 3", ""), strict=False):
        best = min(seconds[peer, chunk] for chunk in chunks) / sampled * count
        yield name, route, f"times faster than {peer}", best / ours, wanted


def long_norms(name: str, options: argparse.Namespace) -> Iterator[Line]:
    """Exact norms that take about a minute, timed once between two samples of the loop."""
    model, x = getattr(pixel_workloads, name.replace("-", "_"))(options.device)
    (f, params), output = fg.make_pure(model), model(x)
    rows = some_rows(output.numel(), 100 if name == "segvit-decoder" else 8)
    loop = partial(harness.timed, partial(loop_norms, output, model, rows), options.device)
    loop_norms(output, model, rows[:2])
    before, expected = loop()
    transform = fg.pixel_jacobian(f, reduce=fg.reduce.norm(), progress=False)
    seconds, found = harness.timed(partial(transform, params, x), options.device)
    torch.testing.assert_close(found.flatten()[rows], expected, rtol=2e-3, atol=0)
    passes = seconds / ((before + loop()[0]) / 2 / len(rows))
    yield name, "narrow", "seconds", seconds, ""
    if name == "segvit-decoder":
        yield name, "narrow", "times faster than the loop", output.numel() / passes, "≥ 4"
    else:
        yield name, "narrow", "over the loop of its 392 narrow elements", passes / 392, "≤ 1"


def estimate_call(device: torch.device, size: int) -> Callable[[], Any]:
    model, x = pixel_workloads.segformer(device, size)
    f, params = fg.make_pure(model)
    return partial(fg.pixel_jacobian(f, reduce=fg.reduce.norm_estimate()), params, x)


def segformer(options: argparse.Namespace) -> Iterator[Line]:
    device, size = options.device, options.size or 256
    model, x = pixel_workloads.segformer(device, size)

    def forward() -> float:
        with torch.no_grad():
            return harness.medians({0: partial(model, x)}, device, 2 * options.repeats + 1)[0]

    before = forward()
    seconds, (value, stderr) = harness.timed(estimate_call(device, size), device)
    one_pass = (before + forward()) / 2
    rows = some_rows(value.numel(), options.rows)
    exact = loop_norms(model(x), model, rows)
    error = (value.flatten()[rows] - exact).abs()
    covered = (error <= 2 * stderr.flatten()[rows]).float().mean().item()
    line = "segformer", "forward"
    yield *line, "seconds", seconds, ""
    yield *line, "forward passes", seconds / one_pass, "≤ 700"
    yield (
        *line,
        f"median error of {len(rows)} rows, %",
        100 * (error / exact).median().item(),
        "≤ 2",
    )
    yield *line, "within two standard errors, %", 100 * covered, "≥ 90"
    if options.memory:
        peak = harness.peak_memory(estimate_call, device, size, device=device)
        yield *line, "peak memory, MB", peak / 1e6, "≤ 2,000"


def tokens(options: argparse.Namespace) -> Iterator[Line]:
    work = workloads.per_sample("gpt2", options.device)
    (f, params), ids, weights = fg.make_pure(work.model), work.x, list(work.model.parameters())
    query = {name: torch.randn_like(value) for name, value in params.items()}
    mask = torch.rand(ids.shape, device=ids.device).sort().values < 0.8

    def losses(params: Any, ids: Tensor, targets: Tensor) -> Tensor:
        logits = f(params, ids).reshape(targets.numel(), -1)
        return nn.functional.cross_entropy(logits, targets.flatten(), reduction="none").view_as(ids)

    def backward(seeds: Any = 1) -> Any:
        total = (losses(dict(work.model.named_parameters()), ids, work.y) * seeds).sum()
        return torch.autograd.grad(total, weights)

    kinds = {"": {}, ", in_dims": {"in_dims": (None, 0, 0)}}
    kinds[", in_dims and a mask"] = {"in_dims": (None, 0, 0), "pixels": mask}
    calls: dict[Any, Callable[[], Any]] = {"pass": backward}
    expected = sum((g * v).sum() for g, v in zip(backward(mask), query.values(), strict=True))
    for name, kind in kinds.items():
        transform = fg.pixel_jacobian(losses, reduce=fg.reduce.dot(query), **kind)
        calls[name] = partial(transform, params, ids, work.y)
        found = calls[name]()[... if "pixels" in kind else mask]
        torch.testing.assert_close(found.sum(), expected, rtol=0, atol=1e-4 * found.norm(1).item())
    seconds = harness.medians(calls, options.device, options.repeats, warm_up=False)
    for name in kinds:
        yield (
            f"gpt2, per-token dot{name}",
            "forward",
            "passes",
            seconds[name] / seconds["pass"],
            "≤ 2",
        )


JOBS = {
    "renderer": renderer,
    "segvit": partial(exact_norms, "segvit", "≥ 8"),
    "segvit-wide": partial(exact_norms, "segvit-wide", "≥ 40"),
    "segvit-decoder": partial(long_norms, "segvit-decoder"),
    "segvit-real": partial(long_norms, "segvit-real"),
    "unet": partial(exact_norms, "unet", "≥ 40"),
    "segformer": segformer,
    "tokens": tokens,
}


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("jobs", nargs="*", help=f"any of {', '.join(JOBS)}; all by default")
    parser.add_argument("--size", type=int, help="the side of the renderer's or SegFormer's image")
    parser.add_argument("--rows", type=int, default=200, help="rows that an estimate is judged on")
    parser.add_argument("--memory", action="store_true", help="also measure peaks of memory")
    options = parser.parse_args()
    if unknown := set(options.jobs) - set(JOBS):
        parser.error(f"no such job: {', '.join(sorted(unknown))}")
    print(harness.setup(options.device))
    print(harness.table(["job", "route", "measure", "value", "target"], []))
    for job in options.jobs or JOBS:
        for line in JOBS[job](options):
            print(harness.row(line), flush=True)


if __name__ == "__main__":
    main()
