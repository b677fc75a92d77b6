"""More per-sample measurements: call overhead, scaling with the batch, and `torch.compile`."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Callable

import torch
from torch import nn

from benchmarks import harness, peers, workloads

OVERHEAD_REPEATS = 300


def overhead(options: Namespace) -> str:
    """Two linear layers and 32 samples, where a call is nearly all bookkeeping."""
    device = options.device
    model = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 10)).to(device)
    x, y = torch.randn(32, 16, device=device), torch.randint(10, (32,), device=device)
    work = workloads.Workload(model, x, y)
    ours, plain = peers.ours(work), peers.vmap_grad(work)
    lines = []
    for job in (job for job in options.jobs if job in plain):
        torch.testing.assert_close(ours[job](), plain[job](), rtol=1e-3, atol=1e-4)
        seconds = harness.medians({"ours": ours[job], "vmap": plain[job]}, device, OVERHEAD_REPEATS)
        us, them = seconds.values()
        lines.append([job, 1e6 * us, 1e6 * them, us / them])
    return harness.table(["tiny model", "ours, µs", "vmap(grad), µs", "ratio"], lines)


def scaling(options: Namespace) -> str:
    """Our time at ten times the batch, over our time at the usual batch.

    Full rows go from a tenth of the usual batch up to it, since more would not fit in memory.
    """
    device = options.device
    lines = []
    for name in options.workloads:
        usual = options.batch or workloads.batch_size(name, device)
        ratios = []
        for job in options.jobs:
            small = max(usual // 10, 1) if job == "rows" else usual
            works = {n: workloads.per_sample(name, device, n) for n in (small, 10 * small)}
            calls = {n: peers.ours(work)[job] for n, work in works.items()}
            seconds = harness.medians(calls, device, options.repeats)
            ratios.append(seconds[10 * small] / seconds[small])
        lines.append([name, *ratios])
    return harness.table(["ten times the batch", *options.jobs], lines)


def compiled(options: Namespace) -> str:
    """The time of `torch.compile(transform)` over that of the transform itself, once warm."""
    device = options.device
    lines = []
    for name in options.workloads:
        work = workloads.per_sample(name, device, options.batch)
        eager, wrapped = peers.ours(work), peers.ours(work, torch.compile)
        ratios = []
        for job in options.jobs:
            torch.compiler.reset()
            torch.testing.assert_close(wrapped[job](), eager[job](), rtol=1e-2, atol=1e-3)
            calls = {"eager": eager[job], "compiled": wrapped[job]}
            seconds = harness.medians(calls, device, options.repeats, warm_up=False)
            ratios.append(seconds["compiled"] / seconds["eager"])
        lines.append([name, *ratios])
    return harness.table(["compiled / eager", *options.jobs], lines)


SECTIONS: dict[str, Callable[[Namespace], str]] = {
    "overhead": overhead,
    "scaling": scaling,
    "compile": compiled,
}
