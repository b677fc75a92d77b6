"""The diagonal and the sparse form of the denoiser's input Jacobian.

`python -m benchmarks.structure [job ...]`. Every answer is compared with plain autograd first.
"""

from __future__ import annotations

import argparse
from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor, nn

import functional_grads as fg

from . import harness
from .pixels import some_rows

Line = tuple[str, str, float, str]  # job, what is measured, its value, the target
BUDGET = 64_000_000


def denoiser(device: torch.device, size: int = 128, norm: bool = False) -> tuple[nn.Module, Tensor]:
    """Eight 3×3 convolutions of 32 channels: field 17. `norm` puts a GroupNorm in the middle."""
    torch.manual_seed(0)
    layers: list[nn.Module] = []
    for number, reads in enumerate([1] + [32] * 6):
        middle = [nn.GroupNorm(8, 32)] if norm and number == 3 else []
        layers += [nn.Conv2d(reads, 32, 3, padding=1), *middle, nn.ReLU()]
    model = nn.Sequential(*layers, nn.Conv2d(32, 1, 3, padding=1))
    return model.requires_grad_(False).to(device), torch.randn(1, 1, size, size).to(device)


def loop(output: Tensor, x: Tensor, rows: list[int]) -> Tensor:
    flat = output.flatten()
    return torch.stack([torch.autograd.grad(flat[n], x, retain_graph=True)[0] for n in rows])


def sampled(model: nn.Module, x: Tensor, count: int = 16) -> tuple[list[int], harness.Call]:
    """Some rows, and the loop over them. Its forward pass is made beforehand."""
    leaf, rows = x.clone().requires_grad_(), some_rows(x.numel(), count)
    return rows, partial(loop, model(leaf), leaf, rows)


def agree(found: Tensor, expected: Tensor) -> None:
    """Loosely, since in float32 a ReLU near zero may fall on either side."""
    if not (error := float((found - expected).norm() / expected.norm())) < 1e-2:
        raise AssertionError(f"the result is off by {error:.1e}")


def diagonal_call(device: torch.device, size: int, memory: int | None = None) -> harness.Call:
    model, x = denoiser(device, size)
    return partial(fg.pixel_jacobian(model, reduce=fg.reduce.diagonal(), memory=memory), x)


def diagonal(options: argparse.Namespace) -> Iterator[Line]:
    device = options.device
    ours, (rows, looped) = diagonal_call(device, 128), sampled(*denoiser(device))
    agree(ours().flatten()[rows], looped().flatten(1)[range(len(rows)), rows])
    seconds = harness.medians({"ours": ours, "loop": looped}, device, options.repeats, False)
    yield "diagonal, 128²", "seconds", seconds["ours"], ""
    ratio = seconds["loop"] / len(rows) * 128**2 / seconds["ours"]
    yield "diagonal, 128²", "times faster than the loop", ratio, "≥ 100"
    for size in (256, 512):
        each = harness.timed(diagonal_call(device, size), device)[0] * (128 / size) ** 2
        yield f"diagonal, {size}²", "time for a pixel, over 128²'s", each / seconds["ours"], "≈ 1"


def budget(options: argparse.Namespace) -> Iterator[Line]:
    peaks = harness.peaks_above_result(
        diagonal_call, options.device, 256, BUDGET, device=options.device
    )
    for call, peak in zip(("first", "second"), peaks, strict=True):
        yield (
            "diagonal, 256², memory=64MB",
            f"{call} call's peak over the budget",
            peak / BUDGET,
            "≤ 1",
        )


def sparse_call(device: torch.device) -> harness.Call:
    model, x = denoiser(device)
    return partial(fg.pixel_jacobian(model, reduce=fg.reduce.sparse()), x)


def sparse(options: argparse.Namespace) -> Iterator[Line]:
    device = options.device
    (model, x), ours = denoiser(device), sparse_call(device)
    matrix, (rows, looped) = ours(), sampled(model, x)
    picked = torch.eye(len(rows), device=device)
    picked = picked.new_zeros(len(rows), x.numel()).index_copy(1, x.new_tensor(rows).long(), picked)
    agree(picked @ matrix, looped().flatten(1))

    def jacrev(chunk: int) -> Tensor:
        return torch.func.jacrev(lambda x: model(x).flatten()[:64], chunk_size=chunk)(x)

    calls = {"ours": ours, **{chunk: partial(jacrev, chunk) for chunk in (2, 16)}}
    seconds = harness.medians(calls, device, min(options.repeats, 3), warm_up=False)
    ours_seconds = seconds.pop("ours")
    yield "sparse, 128²", "seconds", ours_seconds, ""
    ratio = min(seconds.values()) / 64 * x.numel() / ours_seconds
    yield "sparse, 128²", "times faster than chunked jacrev", ratio, "≥ 40"
    result = sum(t.nbytes for t in (matrix.values(), matrix.col_indices(), matrix.crow_indices()))
    peak = harness.peak_memory(sparse_call, device, device=device)
    yield "sparse, 128²", "peak over the result, one chunk included", peak / result, "≤ 3"


def estimate(options: argparse.Namespace, probes: int = 64) -> Iterator[Line]:
    model, x = denoiser(options.device, norm=True)
    rows, looped = sampled(model, x, options.rows)
    exact = looped().flatten(1)[range(len(rows)), rows]
    value, stderr = fg.pixel_jacobian(model, reduce=fg.reduce.diagonal_estimate(probes))(x)
    pull = torch.func.vjp(model, x)[1]
    signs = (torch.randint_like(x, 2) * 2 - 1 for _ in range(probes))
    plain = torch.stack([z * pull(z)[0] for z in signs]).mean(0)
    ours, theirs = (own.flatten()[rows] - exact for own in (value, plain))
    job = f"diagonal_estimate, GroupNorm, {probes} passes"
    yield job, "error over that of plain random signs", float(ours.norm() / theirs.norm()), "≤ 0.5"
    covered = (ours.abs() <= 2 * stderr.flatten()[rows]).float().mean()
    yield job, "within two standard errors, %", 100 * float(covered), "≈ 95"


JOBS = {job.__name__: job for job in (diagonal, budget, sparse, estimate)}


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("jobs", nargs="*", help=f"any of {', '.join(JOBS)}; all by default")
    parser.add_argument("--rows", type=int, default=200, help="rows that the estimate is judged on")
    options = parser.parse_args()
    if unknown := set(options.jobs) - set(JOBS):
        parser.error(f"no such job: {', '.join(sorted(unknown))}")
    print(harness.setup(options.device))
    print(harness.table(["job", "measure", "value", "target"], []))
    for job in options.jobs or JOBS:
        for line in JOBS[job](options):
            print(harness.row(line), flush=True)


if __name__ == "__main__":
    main()
