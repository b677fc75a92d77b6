"""Kills writers, and fills their disk; `test_kills.py` starts it, in a process that may fork."""

import errno
import itertools
import os
import random
import resource
import signal
import sys
import time
from pathlib import Path

import pytest
import torch

import functional_grads as fg
from functional_grads.datasets.store.folder import Part
from tests.datasets.common import assert_identical, batches_of
from tests.support.classifier import classifier

torch.set_num_threads(1)
torch.manual_seed(0)
task = classifier(24, dropout=0.3)
batches = batches_of(task, 2)
seen = []
reduce = {
    "flat": fg.reduce.flat(),
    "moments": fg.reduce.moments(),
    "kronecker": fg.reduce.kronecker(),
    "seen": fg.reduce.map(lambda row: seen.append(1) or row["4.bias"]),
}
transform = fg.per_sample_grad(task.loss, reduce=reduce, chunk_size=None)


def run(path, batches=batches):
    torch.manual_seed(1)
    seen.clear()
    return fg.over_batches(transform, batches, store=path)(task.params)


def in_a_child(work, kill_after=None):
    """Whether `work` ran to its end."""
    if not (child := os.fork()):
        try:
            work()
        except BaseException:
            sys.excepthook(*sys.exc_info())
            os._exit(1)
        os._exit(0)
    if kill_after is not None:
        time.sleep(kill_after)
        os.kill(child, signal.SIGKILL)
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert code in (0, -signal.SIGKILL)
    return code == 0


def stored(path, batches=batches):
    try:
        fg.load(path)
    except (ValueError, FileNotFoundError) as error:
        assert "damaged" not in str(error)
        return Part(path, 0).batches
    return len(batches)


def resumes(path, expected, batches=batches):
    left = len(batches) - stored(path, batches)
    assert_identical(run(path, batches), expected)
    assert 2 * left <= len(seen) <= 2 * (left + 4)


def at_random_times(folder, expected):
    start, rng, partial = time.monotonic(), random.Random(0), 0
    in_a_child(lambda: run(folder / "timed"))
    seconds = time.monotonic() - start
    for trial in range(50):  # the machine's speed may change
        path, done = folder / f"random-{trial}", 0
        for _ in range(3):
            in_a_child(lambda path=path: run(path), rng.uniform(0, 0.6 * seconds))
            before, done = done, stored(path)
            assert done >= before
            partial += 0 < done < len(batches)
        resumes(path, expected)
        if partial >= 6:
            break
    assert partial


def at_every_write(folder):
    """Random times seldom fall between two writes, so each of those gaps gets a kill too."""
    rows, few = {"flat": reduce["flat"], "seen": reduce["seen"]}, batches[:2]
    small = {name: task.params[name] for name in ["4.bias"]}
    over = fg.per_sample_grad(task.loss, reduce={**rows, "sum": fg.reduce.sum()}, chunk_size=None)

    def work(path, fatal=None):
        if fatal is not None:
            syncs, sync = itertools.count(), os.fsync
            os.fsync = lambda fd: os.kill(os.getpid(), 9) if next(syncs) == fatal else sync(fd)
        torch.manual_seed(1)
        return fg.over_batches(over, few, store=path)(small)

    expected = work(None)
    for fatal in itertools.count():
        path = folder / f"write-{fatal}"
        survived = in_a_child(lambda path=path, fatal=fatal: work(path, fatal))
        assert_identical(work(path), expected)
        if survived:
            break
    assert fatal > 15


def with_a_full_disk(folder, expected):
    """No file may grow past a limit, which cuts a write short as a full disk does."""

    def work(limit):
        resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))
        with pytest.raises(OSError, match="finished batches are kept") as caught:
            run(path)
        assert caught.value.errno == errno.EFBIG

    largest = max(file.stat().st_size for file in (folder / "timed").iterdir())
    path = folder / "full"
    for limit in (10, largest // 2, largest - 200, largest - 1):
        assert in_a_child(lambda limit=limit: work(limit))
    assert stored(path) == len(batches) - 1
    resumes(path, expected)


if __name__ == "__main__":
    folder, expected = Path(sys.argv[1]), run(None)
    at_random_times(folder, expected)
    at_every_write(folder)
    with_a_full_disk(folder, expected)
    print("all checks passed")
