"""Our jobs with this checkout's package and with another's, side by side on a CPU.

Each package lives in a process of its own. Both run this checkout's jobs, and take turns, so that
drift touches them alike. A ratio above one means that this checkout is slower. Answers are not
checked here: the other benchmarks and the tests do that.
"""

from __future__ import annotations

import argparse
import gc
import multiprocessing
import statistics
import sys
from collections.abc import Sequence
from concurrent.futures import Executor, ProcessPoolExecutor
from pathlib import Path

import torch

from benchmarks import harness

HERE = Path(__file__).resolve().parents[1]
CPU = torch.device("cpu")
SLOWER = 1.1
QUICK = [
    "samples:mlp:norm",
    "samples:cnn:clipped_sum",
    "samples:resnet18:norm",
    "samples:vit:norm",
    "samples:gpt2:clipped_sum",
    "samples:lstm:norm",
    "pixels:renderer",
    "pixels:segvit",
    "pixels:unet:16x32",
    "patch:stem:1024",
    "patch:stem:16-patches",
    "fields:stem:224",
]
"""The jobs of `--quick`: one for each model and route."""

_call: harness.Call  # a worker's current job


def _start(checkout: Path) -> tuple[str, list[str]]:
    """In a worker: import the package from `checkout`, and give the machine and the jobs' names."""
    sys.path.insert(0, str(checkout))
    import functional_grads
    from benchmarks.our_jobs import JOBS

    if Path(functional_grads.__file__).parents[1] != checkout:
        raise ImportError(f"wanted the package in {checkout}, got {functional_grads.__file__}")
    return harness.setup(CPU), list(JOBS)


def _prepare(name: str) -> None:
    """In a worker: build a job and warm it up."""
    from benchmarks.our_jobs import JOBS

    global _call
    torch.set_num_threads(1 if name.startswith("host:") else harness.CPU_THREADS)
    _call = JOBS[name]()
    gc.collect()
    _call()


def _time() -> float:
    return harness.timed(_call, CPU)[0]


def timings(
    name: str, workers: Sequence[Executor], options: argparse.Namespace
) -> list[list[float]]:
    """Each worker's seconds for one job. They swap places at every round."""
    for worker in workers:
        worker.submit(_prepare, name).result()
    seconds: list[list[float]] = [[] for _ in workers]
    turns = list(zip(workers, seconds, strict=True))
    while len(seconds[0]) < options.repeats or sum(map(sum, seconds)) < options.seconds:
        for worker, own in turns:
            own.append(worker.submit(_time).result())
        turns.reverse()
    return seconds


def compare(names: Sequence[str], workers: Sequence[Executor], options: argparse.Namespace) -> None:
    header = ["job", "rounds", "here, least ms", "there", "ratio", "ratio of medians"]
    print(harness.table(header, []))
    ratios, failed = {}, []
    for name in names:
        try:
            here, there = timings(name, workers, options)
        except Exception as error:  # such as a job that needs a feature which one checkout lacks
            print(harness.row([name, f"failed: {error!r:.100}", "", "", "", ""]), flush=True)
            failed.append(name)
            continue
        ratios[name] = min(here) / min(there)
        of_medians = statistics.median(here) / statistics.median(there)
        cells = [name, len(here), 1e3 * min(here), 1e3 * min(there), ratios[name], of_medians]
        print(harness.row(cells), flush=True)
    slower = [name for name, ratio in ratios.items() if ratio > SLOWER]
    if ratios:
        print(f"\nGeometric mean: {statistics.geometric_mean(ratios.values()):.2f}")
        print(f"Above {SLOWER}: {' '.join(slower) or 'none'}")
    if failed:
        sys.exit(f"Failed in one checkout or both: {' '.join(failed)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("other", type=Path, help="the root of the other checkout")
    parser.add_argument("-k", nargs="+", default=[""], help="jobs whose names hold any of these")
    parser.add_argument("--quick", action="store_true", help="only a dozen jobs")
    parser.add_argument("--repeats", type=int, default=2, help="the fewest rounds for a job")
    parser.add_argument("--seconds", type=float, default=1.5, help="the least time for a job")
    options = parser.parse_args()
    if not (options.other / "functional_grads").is_dir():
        parser.error(f"{options.other} has no functional_grads folder: give a checkout's root")
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn) as here, ProcessPoolExecutor(1, spawn) as there:
        started = here.submit(_start, HERE), there.submit(_start, options.other.resolve())
        (machine, jobs), _ = (future.result() for future in started)
        jobs = QUICK if options.quick else jobs
        names = [name for name in jobs if any(part in name for part in options.k)]
        if not names:
            parser.error(f"-k matches none of: {' '.join(jobs)}")
        print(f"{machine}; host-bound jobs on one thread\n")
        compare(names, [here, there], options)


if __name__ == "__main__":
    main()
