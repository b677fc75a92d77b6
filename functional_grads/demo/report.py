"""Time each question both ways, compare the answers and print a table."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from .. import trees
from ..engine.check import relative_error
from ..transforms.tools import explain
from .problems import PROBLEMS, Question

_ROW = "   {:<24}{:<21}{:<12}{:>7}{:>10}{:>11}{:>13}"
_TOLERANCE = 1e-4


def main(problems: Sequence[Callable[[], Iterator[Question]]] = PROBLEMS) -> int:
    """Print the table. The result is an exit status: 1 if any answer differs from its loop's."""
    print(f"torch {torch.__version__}, CPU threads: {torch.get_num_threads()}, float32\n")
    print(_ROW.format("wanted", "result", "route", "error", "time", "loop", "speed-up"))
    wrong = []
    for number, problem in enumerate(problems, 1):
        torch.manual_seed(0)
        print(f"\n{number}. {problem.__doc__}", flush=True)
        wrong += [question.wanted for question in problem() if not _answer(question)]
    print("\nThe error is the largest difference from plain autograd, over its largest value.")
    if wrong:
        print(f"FAILED: the error is above {_TOLERANCE:g} for {', '.join(wrong)}.")
        return 1
    print(f"Every error is below {_TOLERANCE:g}.")
    return 0


def _answer(question: Question) -> bool:
    """Print one question's line, and say whether the two answers agree."""
    transform, args, sample = question.transform, question.args, question.sample
    route = explain(transform)(*args).route
    result, seconds = _timed(lambda: transform(*args))
    expected, loop_seconds = _timed(question.loop)

    leaves = trees.tensors(result)
    shape = str(tuple(leaves[0].shape)) if len(leaves) == 1 else f"{len(leaves)} tensors"
    about = ""
    if sample is not None:
        once = _timed(question.forward)[1] if question.forward else 0.0
        loop_seconds = once + (loop_seconds - once) * result.numel() / len(sample)
        leaves, about = [result.flatten()[sample]], "~"
    error = relative_error(leaves, trees.tensors(expected))

    ratio = loop_seconds / seconds
    speed_up = f"{ratio:.1f}x" if ratio < 10 else f"{float(f'{ratio:.2g}'):,.0f}x"
    times = _spelled(seconds), about + _spelled(loop_seconds), about + speed_up
    print(_ROW.format(question.wanted, shape, route, f"{error:.0e}", *times), flush=True)
    if sample is not None:
        print(
            f"   ~ the loop made {len(sample)} of {result.numel():,} rows; its time is extrapolated"
        )
    return error <= _TOLERANCE


def _timed(work: Callable[[], Any]) -> tuple[Any, float]:
    """The result and the best time of up to five runs. A second of runs is enough."""
    times: list[float] = []
    while len(times) < 2 or (len(times) < 5 and sum(times) < 1):
        result, start = None, time.perf_counter()
        result = work()
        times.append(time.perf_counter() - start)
    return result, min(times)


def _spelled(seconds: float) -> str:
    if seconds < 1:
        return f"{seconds * 1e3:.0f} ms"
    return f"{seconds:.1f} s" if seconds < 3600 else f"{seconds / 3600:.0f} h"
