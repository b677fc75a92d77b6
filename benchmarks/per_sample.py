"""Per-sample gradients and their reductions, beside every peer.

Time and peak memory are in passes: ratios to one ordinary batched forward and backward pass.
Every contestant's answer is checked against the loop's before it is timed. Peers far behind the
best one are timed once, and marked `~`. Memory is measured for us and for the fastest peer.
"""

from __future__ import annotations

import argparse
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from benchmarks import harness, peers, per_sample_extras, workloads
from benchmarks.harness import Call
from benchmarks.peers import COMPILED, CONTESTANTS, OURS

JOBS = ("rows", "norm", "clipped_sum", "gram", "project")
SECTIONS = ("peers", *per_sample_extras.SECTIONS)
# In float32, ReLU models differ by about 2e-3 between a batch and its samples one at a time.
TOLERANCE = 2e-2
PROJECTION_TOLERANCE = 0.1  # norms from 1,024 random coordinates are good to a few per cent
NEAR_BEST = 1.4
QUICK_SECONDS = 0.5  # a first call shorter than this may be mostly start-up


@dataclass
class Entry:
    """One contestant's outcome on one job."""

    call: Call | None = None
    failure: str | None = None
    seconds: float = float("inf")
    passes: float = float("inf")
    repeated: bool = False
    memory: float | None = None

    def __str__(self) -> str:
        if self.failure:
            return self.failure.partition(":")[0]
        return ("" if self.repeated else "~") + harness.cell(self.passes)


def quieten_peers() -> None:
    """Peers warn at every call about hooks and fallbacks; our own warnings stay visible."""
    warnings.filterwarnings("ignore", module="(torch|opacus|backpack|torchjd)")
    warnings.filterwarnings("ignore", message="Full backward hook|There is a performance drop")


def prepare(name: str, contestant: str | None, job: str, device: torch.device, batch: int) -> Call:
    """One job's call on a fresh workload; with no contestant, the ordinary pass."""
    quieten_peers()
    work = workloads.per_sample(name, device, batch)
    return work.one_pass if contestant is None else CONTESTANTS[contestant](work)[job]


def digest(job: str, result: Any) -> Tensor:
    """A small tensor that two right answers share, so that no two sets of rows are held at once."""
    if job == "project":
        return result.norm(dim=1)
    if isinstance(result, Tensor):
        return result
    leaves = [result[name] for name in sorted(result)]
    if job == "clipped_sum":
        return torch.cat([leaf.flatten() for leaf in leaves])
    flat = (leaf.flatten(1) for leaf in leaves)
    return torch.stack([g @ torch.arange(g.shape[1], device=g.device).sin() for g in flat])


def expected_digests(work: workloads.Workload, jobs: Sequence[str]) -> dict[str, Tensor]:
    """The digest of each job's answer, from the loop's rows."""
    rows = peers.loop(work)["rows"]()
    calls = peers.from_rows(lambda: rows)
    return {job: calls["norm"]() if job == "project" else digest(job, calls[job]()) for job in jobs}


def screen(call: Call, job: str, expected: Tensor, device: torch.device) -> Entry:
    """Check one call's answer, and take a first timing."""
    seconds, result = harness.timed(call, device)
    error = float((digest(job, result) - expected).norm() / expected.norm())
    del result
    if not error <= (PROJECTION_TOLERANCE if job == "project" else TOLERANCE):
        return Entry(failure=f"wrong: relative error {error:.2g}")
    if seconds < QUICK_SECONDS or device.type == "cuda":
        seconds = harness.timed(call, device)[0]
    return Entry(call, seconds=seconds)


def failure(error: Exception) -> str:
    """Why a peer gave no answer: a word or two for the table, then a colon and the reason."""
    if isinstance(error, ModuleNotFoundError):
        return f"not installed: {error.name}"
    reason = str(error).strip().partition("\n")[0][:100]
    return f"fails: {type(error).__name__}: {reason}"


def enter(
    name: str, contestant: str, expected: dict[str, Tensor], device: torch.device, batch: int
) -> dict[str, Entry]:
    """Screen one contestant on each job that it offers."""
    entries: dict[str, Entry] = {}
    calls = None
    for job, answer in expected.items():
        try:
            calls = calls or CONTESTANTS[contestant](workloads.per_sample(name, device, batch))
            if job in calls:
                if contestant == COMPILED:
                    calls[job]()  # compiling is setting up
                entries[job] = screen(calls[job], job, answer, device)
        except Exception as error:
            if contestant == OURS:
                raise
            entries[job] = Entry(failure=failure(error))
            calls = None  # a failed call may leave its hooks half-way
    return entries


def best_peer(entries: dict[str, Entry]) -> str | None:
    """The fastest contestant other than us that gave the right answer."""
    right = [name for name, entry in entries.items() if name != OURS and not entry.failure]
    return min(right, key=lambda name: entries[name].seconds, default=None)


def race(entries: dict[str, Entry], one_pass: Call, options: argparse.Namespace) -> None:
    """Time us, the peers near the best and the pass, in turns."""
    best = best_peer(entries)
    limit = NEAR_BEST * entries[best].seconds if best else 0.0
    calls = {
        name: entry.call
        for name, entry in entries.items()
        if entry.call and (name == OURS or entry.seconds <= limit)
    }
    seconds = harness.medians({"pass": one_pass, **calls}, options.device, options.repeats, False)
    for name, entry in entries.items():
        entry.repeated = name in calls
        entry.seconds = seconds.get(name, entry.seconds)
        entry.passes = entry.seconds / seconds["pass"]


def measure(name: str, options: argparse.Namespace) -> dict[str, dict[str, Entry]]:
    """Every chosen contestant on one workload: `{job: {contestant: entry}}`."""
    device = options.device
    batch = options.batch or workloads.batch_size(name, device)
    work = workloads.per_sample(name, device, batch)
    expected = expected_digests(work, options.jobs)
    results: dict[str, dict[str, Entry]] = {job: {} for job in options.jobs}
    for contestant in options.contestants:
        for job, entry in enter(name, contestant, expected, device, batch).items():
            results[job][contestant] = entry
    work.one_pass()
    for entries in results.values():
        race(entries, work.one_pass, options)
        for entry in entries.values():
            entry.call = None

    def peak(contestant: str | None, job: str) -> int:
        libraries = (*workloads.LIBRARIES, *peers.LIBRARIES)
        arguments = (name, contestant, job, device, batch)
        return harness.peak_memory(prepare, *arguments, device=device, preload=libraries)

    summary = f"{name}: batch {batch}, a pass takes"
    summary += f" {1e3 * harness.timed(work.one_pass, device)[0]:.1f} ms"
    if options.memory:
        unit = peak(None, "")
        rows = batch * sum(p.nbytes for p in work.model.parameters())
        summary += f" and {unit / 1e6:.0f} MB; the rows are {rows / unit:.3g} passes of memory"
        for job, entries in results.items():
            for contestant in {OURS, best_peer(entries)} & entries.keys():
                entries[contestant].memory = peak(contestant, job) / unit
    print(f"- {summary}", flush=True)
    return results


def report(results: dict[str, dict[str, dict[str, Entry]]], options: argparse.Namespace) -> None:
    """Print one table for each job, then the reason for each failure."""
    failures: dict[str, None] = {}
    for job in options.jobs:
        lines = []
        for name, jobs in results.items():
            entries = jobs[job]
            best = best_peer(entries)
            us, peer = entries.get(OURS, Entry()), entries[best] if best else Entry()
            lead = peer.seconds / us.seconds if us.repeated and best else None
            times = [entries.get(contestant) for contestant in options.contestants]
            lines.append([name, *times, best, lead, us.memory, peer.memory])
            failures |= {
                f"- {name}, {c} {e.failure}": None for c, e in entries.items() if e.failure
            }
        header = [*options.contestants, "best peer", "our lead", "our memory", "its memory"]
        print(f"\n{harness.table([job, *header], lines)}")
    print("", *failures, sep="\n")


def main() -> None:
    parser = harness.parser(__doc__)
    for option, choices in [
        ("--workloads", list(workloads.PER_SAMPLE)),
        ("--jobs", list(JOBS)),
        ("--contestants", list(CONTESTANTS)),
    ]:
        parser.add_argument(option, nargs="+", choices=choices, default=choices)
    parser.add_argument("--sections", nargs="+", choices=SECTIONS, default=["peers", "overhead"])
    parser.add_argument("--batch", type=int, help="instead of each workload's usual batch")
    parser.add_argument("--no-memory", dest="memory", action="store_false")
    parser.set_defaults(repeats=3)
    options = parser.parse_args()
    print(harness.setup(options.device), end="\n\n")
    quieten_peers()
    for section in options.sections:
        if section == "peers":
            report({name: measure(name, options) for name in options.workloads}, options)
        else:
            print(per_sample_extras.SECTIONS[section](options), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
