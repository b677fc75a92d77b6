"""What only a GPU can show, in ten minutes: the CUDA tests, then the GPU-sized workloads.

Steps run one at a time, so that none disturbs another's timings. Each may use its share of the time
and what earlier steps left over; it is then stopped, and keeps the lines that it has printed.
Compiling is the slowest, and comes last. The exit status is 1 if any step failed or was stopped.
"""

from __future__ import annotations

import argparse
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import torch

ROOT = Path(__file__).parents[1]
_DISPATCH = "benchmarks.dispatch --device cuda --sections gradients --repeats 3"
_EAGER = f"{_DISPATCH} --contestants ours fg.compile vmap opacus-ghost"
# name: (share of the time, arguments of `python -m`)
STEPS = {
    "tests": (0.3, "pytest tests -k cuda -q -rfE --tb=short -n auto --maxprocesses 8"),
    "float32": (0.2, _EAGER),
    "autocast": (0.15, f"{_EAGER} --autocast"),
    "budget": (0.05, "benchmarks.memory --device cuda --sections budget --cases vit:norm"),
    "compiled": (0.3, f"{_DISPATCH} --contestants ours vmap-compiled --jobs norm"),
}


def run(arguments: str, seconds: float) -> str:
    """Run one step, and say how it ended."""
    command = [sys.executable, "-u", "-m", *arguments.split()]
    # In a group of its own, so that its test or compile workers stop with it.
    with subprocess.Popen(command, cwd=ROOT, start_new_session=True) as process:
        try:
            return "failed" if process.wait(seconds) else "done"
        except subprocess.TimeoutExpired:
            return "out of time"
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", nargs="+", choices=list(STEPS), default=list(STEPS))
    parser.add_argument("--minutes", type=float, default=9.5, help="for all steps together")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("torch sees no CUDA device; on a CPU, run `python -m benchmarks.dispatch`")
    whole = sum(STEPS[name][0] for name in options.steps)
    deadline, endings = time.monotonic(), {}
    for name in options.steps:
        share, arguments = STEPS[name]
        deadline += 60 * options.minutes * share / whole
        print(f"\n## {name}: python -m {arguments}\n", flush=True)
        endings[name] = run(arguments, deadline - time.monotonic())
    print("", *(f"{name}: {ending}" for name, ending in endings.items()), sep="\n")
    sys.exit(set(endings.values()) != {"done"})


if __name__ == "__main__":
    main()
