"""What `fg.compile` costs and gains beyond `benchmarks.dispatch`, and its proof on every model.

`proof` is not among the default jobs, since it takes several minutes for each trial.
"""

from __future__ import annotations

import argparse
import warnings
from collections.abc import Iterator
from functools import partial

import torch
from torch import nn

import functional_grads as fg
from benchmarks import harness, patches, peers, workloads
from tests.conformance import zoo
from tests.models import awkward
from tests.replay.proof import TRIALS, prove
from tests.support.tasks import float64

Row = tuple[str, object, str]
POISSON_STEPS, POISSON_MEAN, POISSON_POPULATION = 200, 32, 3200
LENGTH_STEPS = 200


def recording(options: argparse.Namespace) -> Iterator[Row]:
    for name in workloads.HOST_BOUND:
        work = workloads.per_sample(name, options.device, None)
        eager = harness.medians(peers.ours(work), options.device, options.repeats)["norm"]
        first = harness.timed(peers.ours(work, wrap=fg.compile)["norm"], options.device)[0]
        yield f"{name}, the first call in eager calls", first / eager, "≤ 50"


def poisson(options: argparse.Namespace) -> Iterator[Row]:
    device, runs = options.device, []
    f, params = fg.make_pure(workloads.per_sample("tiny-mlp", device, None).model)

    def loss(params: dict[str, torch.Tensor], x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        runs.append(None)
        return nn.functional.cross_entropy(f(params, x), y)

    x, y = torch.randn(POISSON_POPULATION, 16), torch.randint(4, (POISSON_POPULATION,))
    masks = torch.rand(POISSON_STEPS, len(x)) < POISSON_MEAN / len(x)
    batches = [(x[mask].to(device), y[mask].to(device)) for mask in masks]
    eager = fg.per_sample_grad(loss, reduce=fg.reduce.clipped_sum(1.0))
    fast, recorded = fg.compile(eager, options.backend), 0
    for batch in batches:
        runs.clear()
        fast(params, *batch)
        recorded += len(runs) > 1  # a replay has one dry run
    yield f"tiny-mlp, of {POISSON_STEPS} Poisson batches, not replayed", recorded, "a few"
    calls = {own: lambda own=own: [own(params, *b) for b in batches[:50]] for own in (eager, fast)}
    seconds = harness.medians(calls, device, options.repeats)
    yield "the same, × faster than eager", seconds[eager] / seconds[fast], ""


def lengths(options: argparse.Namespace) -> Iterator[Row]:
    """An epoch in which each batch is padded to its longest text, with a new function each time."""
    model = workloads.thin_gpt2(1, tokens=64)[0].to(options.device)
    f, params = fg.make_pure(model)

    def batch() -> torch.Tensor:
        sizes = torch.randint(8, 65, (8, 1))
        ids = torch.randint(64, (8, int(sizes.max())))
        return ids.masked_fill(torch.arange(ids.shape[1]) >= sizes, -100).to(options.device)

    def new_transform() -> fg.Transform:
        def loss(params: dict[str, torch.Tensor], labels: torch.Tensor) -> torch.Tensor:
            return workloads.mean_loss(f(params, labels.clamp(min=0))[:, :-1], labels[:, 1:])

        return fg.per_sample_grad(loss, reduce=fg.reduce.norm())

    batches, known = [batch() for _ in range(LENGTH_STEPS)], new_transform()
    for own in batches:
        known(params, own)
    transforms = known, new_transform(), fg.compile(new_transform(), options.backend)
    seconds = torch.zeros(len(transforms))
    for own in batches:
        runs = [harness.timed(partial(t, params, own), options.device) for t in transforms]
        torch.testing.assert_close(runs[2][1], runs[0][1], rtol=1e-3, atol=0)
        seconds += torch.tensor([time for time, _ in runs])
    again, first, compiled = seconds.tolist()
    yield "free lengths, a first epoch over a later one", first / again, "≤ 1.1"
    yield "the same, compiled over eager", compiled / first, "≤ 1.15"


def physics(options: argparse.Namespace) -> Iterator[Row]:
    layers = nn.Linear(2, 32), nn.Tanh(), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 1)
    model, x = nn.Sequential(*layers).to(options.device), torch.randn(256, 2).to(options.device)
    eager = fg.per_sample_grad(model)
    fast = fg.compile(eager, options.backend)
    calls = {own: lambda own=own: own(x).square().mean().backward() for own in (eager, fast)}
    seconds = harness.medians(calls, options.device, 4 * options.repeats)
    yield "a PINN step, backward pass included, × faster", seconds[eager] / seconds[fast], ""


def patch(options: argparse.Namespace) -> Iterator[Row]:
    device, run = options.device, range(20)
    harness.setup(device)
    model, x = patches.network("stem", device), patches.image(1024, device)
    fast = fg.compile(fg.input_patch_grad(model, patches.PATCH), options.backend)
    patches.agree(fast(x), patches.cropped(model, x))
    calls = {"crop": lambda: patches.cropped(model, x), "ours": lambda: [fast(x) for _ in run]}
    seconds = harness.medians(calls, device, options.repeats, warm_up=False)
    ratio = seconds["crop"] / seconds["ours"] * len(run)
    yield "stem, 32² of 1024², × faster than cropping", ratio, "≥ 200"


def proof(options: argparse.Namespace) -> Iterator[Row]:
    """Recorded on one task, then called on other weights and inputs, against plain autograd."""
    collections = {
        "awkward models": (awkward.build, dict.fromkeys(awkward.AWKWARD, 1e-9)),
        "architectures": (zoo.build, {n: own.tolerance for n, own in zoo.ARCHITECTURES.items()}),
    }
    for trial in options.trials:
        for label, (build, tolerances) in collections.items():
            with float64(), warnings.catch_warnings():
                warnings.simplefilter("ignore")
                found = {n: prove(partial(build, n, options.device), trial) for n in tolerances}
            wrong = [name for name, own in found.items() if not own.error < tolerances[name]]
            eager = [name for name, own in found.items() if not own.replayed]
            target = "≥ 42" if (label, trial) == ("architectures", "norms") else ""
            yield f"{label}, {trial}: wrong", ", ".join(wrong) or "none", "none"
            yield f"the same, replayed of {len(found)}", len(found) - len(eager), target
            yield "the same, not replayed", ", ".join(eager), ""


JOBS = {job.__name__: job for job in (recording, poisson, lengths, physics, patch, proof)}


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("jobs", nargs="*", help=f"any of {', '.join(JOBS)}")
    parser.add_argument("--backend", help="a backend of torch.compile, such as inductor")
    parser.add_argument("--trials", nargs="+", choices=TRIALS, default=["norms"], help="to prove")
    options = parser.parse_args()
    print(harness.setup(options.device, threads=1), "(the patch has the usual threads)\n")
    print(harness.table(["job", "result", "target"], []))
    for name in options.jobs or list(JOBS)[:-1]:
        harness.setup(options.device, threads=1)
        for row in JOBS[name](options):
            print(harness.row(row), flush=True)


if __name__ == "__main__":
    main()
