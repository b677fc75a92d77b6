"""Norms and clipped sums where Python and dispatch matter: host-bound models, and GPU-sized ones.

Time is in passes, with the number of ATen operations in brackets; compiled code has no such number.
Answers are checked against the loop with dropout off. The default workloads are the host-bound ones
on a CPU, with one thread, and the GPU-sized ones on CUDA, with torch's default precision switches.
"""

from __future__ import annotations

import argparse
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor, nn

import functional_grads as fg
from benchmarks import harness, peers, workloads
from benchmarks.harness import Call
from benchmarks.peers import COMPILED, OURS, REPLAYED
from benchmarks.per_sample import TOLERANCE, digest, failure, quieten_peers

JOBS = ("norm", "clipped_sum")
AUTOCAST_TOLERANCE = 0.1
FORWARD_REPEATS = 200
CONTESTANTS = peers.CONTESTANTS | REPLAYED
SLOW_TO_BUILD = ["inductor", COMPILED]
REPLAY_TARGETS = {"fg.compile": 1.0, "frozen": 0.75}
"""In passes, for the norms of the host-bound transformers."""
GPU_TARGETS = {"norm": 1.15, "clipped_sum": 1.35}


def target(name: str, contestant: str, job: str) -> float | None:
    if name in workloads.GPU_SIZED:
        return GPU_TARGETS[job] if contestant == OURS else None
    return REPLAY_TARGETS.get(contestant) if job == "norm" and name.startswith("thin") else None


@contextmanager
def without_dropout(model: nn.Module) -> Iterator[None]:
    """Rates of zero, since Opacus does nothing in eval mode."""
    rates = {module: module.p for module in model.modules() if isinstance(module, nn.Dropout)}
    for module in rates:
        module.p = 0.0
    try:
        yield
    finally:
        for module, rate in rates.items():
            module.p = rate


def build(name: str, contestant: str, job: str, options: argparse.Namespace) -> tuple[Call, Tensor]:
    """A contestant's call on a workload of its own, and the digest of its answer."""

    def made() -> tuple[nn.Module, Call]:
        work = workloads.per_sample(name, options.device, options.batch)
        return work.model, with_precision(CONTESTANTS[contestant](work)[job], options)

    model, call = made()
    with without_dropout(model):
        answer = digest(job, call()).float()
    # A frozen recording would keep the rates of zero.
    drops = any(module.p for module in model.modules() if isinstance(module, nn.Dropout))
    return made()[1] if drops else call, answer


def with_precision(call: Call, options: argparse.Namespace) -> Call:
    return torch.autocast(options.device.type, torch.bfloat16)(call) if options.autocast else call


def race(name: str, job: str, options: argparse.Namespace) -> tuple[list[object], list[str]]:
    """One line of the table, and the reason for each failure in it."""
    work = workloads.per_sample(name, options.device, options.batch)
    calls, failures = {"pass": with_precision(work.one_pass, options)}, {}
    expected = build(name, "loop", job, options)[1]
    for contestant in options.contestants:
        try:
            call, answer = build(name, contestant, job, options)
            call()  # with dropout on again
        except Exception as error:
            if contestant == OURS or contestant in REPLAYED:
                raise
            failures[contestant] = failure(error)
            continue
        distance = float((answer - expected).norm() / expected.norm())
        if distance <= (AUTOCAST_TOLERANCE if options.autocast else TOLERANCE):
            calls[contestant] = call
        else:
            failures[contestant] = f"wrong: relative error {distance:.2g}"
    seconds = harness.medians(calls, options.device, options.repeats)

    def cell(contestant: str, unit: float) -> str:
        if contestant in failures:
            return failures[contestant].partition(":")[0]
        time = harness.cell(seconds[contestant] / unit)
        if contestant not in SLOW_TO_BUILD:
            time += f" ({harness.operations(calls[contestant]):,})"
        goal = target(name, contestant, job)
        return time if goal is None else f"{time}, target {goal:.3g}"

    line = [name, job, cell("pass", 1e-3), *(cell(c, seconds["pass"]) for c in options.contestants)]
    return line, [f"- {name}, {job}, {c} {why}" for c, why in failures.items()]


def gradients(options: argparse.Namespace) -> None:
    print(harness.table(["workload", "job", "a pass, ms", *options.contestants], []))
    failures = []
    for name in options.workloads:
        for job in options.jobs:
            line, reasons = race(name, job, options)
            print(harness.row(line), flush=True)
            failures += reasons
    print("", *failures, sep="\n")


def forward(options: argparse.Namespace) -> None:
    """`f(params, x)` on its own, against the `functional_call` that it stands for."""
    lines = []
    for name in options.workloads:
        work = workloads.per_sample(name, options.device, options.batch)
        f, params = fg.make_pure(work.model)
        calls = {
            "ours": partial(f, params, work.x),
            "plain": partial(torch.func.functional_call, work.model, params, work.x),
        }
        calls = {key: with_precision(call, options) for key, call in calls.items()}
        with without_dropout(work.model):
            torch.testing.assert_close(calls["ours"](), calls["plain"]())
        repeats = FORWARD_REPEATS if name in workloads.HOST_BOUND else options.repeats
        ours, plain = harness.medians(calls, options.device, repeats).values()
        counts = map(harness.operations, calls.values())
        lines.append([name, 1e6 * ours, 1e6 * plain, ours / plain, *counts])
    header = ["`f(params, x)`, µs", "`functional_call`, µs", "ratio", "our operations", "its"]
    print(harness.table(["workload", *header], lines))


def disagreement(options: argparse.Namespace) -> None:
    """Norms of a mixture of experts, in which no two samples have the same shapes."""
    lines = []
    for width in (16, 256):
        work = workloads.mixture(width, options.device)
        calls = {name: CONTESTANTS[name](work)["norm"] for name in (OURS, "loop")}
        torch.testing.assert_close(*(call() for call in calls.values()), rtol=TOLERANCE, atol=0)
        ours, loop = harness.medians(calls, options.device, 5).values()
        lines.append([f"mixture of width {width}", 1e3 * ours, 1e3 * loop, ours / loop, 1.5])
    print(
        harness.table(["workload", "ours, ms", "the loop, ms", "ratio", "target"], lines),
        end="\n\n",
    )


SECTIONS = {own.__name__: own for own in (gradients, disagreement, forward)}


def main() -> None:
    parser = harness.parser(__doc__)
    for option, choices, default in [
        ("--workloads", workloads.ALL, None),
        ("--jobs", JOBS, JOBS),
        ("--contestants", CONTESTANTS, [OURS, "fg.compile", "frozen", "vmap"]),
        ("--sections", SECTIONS, SECTIONS),
    ]:
        parser.add_argument(option, nargs="+", choices=list(choices), default=default)
    parser.add_argument("--batch", type=int, help="instead of each workload's usual batch")
    parser.add_argument("--inductor", action="store_true", help="add both compilers; takes minutes")
    parser.add_argument("--autocast", action="store_true", help="run under bfloat16 autocast")
    parser.set_defaults(repeats=15)
    options = parser.parse_args()
    options.contestants += SLOW_TO_BUILD * options.inductor
    usual = workloads.GPU_SIZED if options.device.type == "cuda" else workloads.HOST_BOUND
    options.workloads = options.workloads or list(usual)
    machine = harness.setup(options.device, threads=1, tf32=True)
    print(machine + (" under bfloat16 autocast" if options.autocast else ""), end="\n\n")
    quieten_peers()
    for section in options.sections:
        SECTIONS[section](options)


if __name__ == "__main__":
    main()
