"""Paths as people type them, folders as they find them, and the format as it is promised."""

import errno
import json
import mmap
import os
import shutil
import stat
import sys
import threading
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch

import functional_grads as fg
from functional_grads.datasets.store import files
from functional_grads.datasets.store.folder import Finishing, Part

from .common import assert_identical, contents, interrupt

X = torch.arange(12.0).view(6, 2)
EXAMPLES = Path(__file__).parent / "examples"
TRANSFORM = fg.per_sample_grad(
    lambda x: x.square().sum() / 2, reduce={"rows": None, "sum": fg.reduce.sum()}
)
EXPECTED = {"rows": X, "sum": X.sum(0)}


def run(path, batches=None):
    return fg.over_batches(TRANSFORM, batches or X.split(2), store=path)()


def test_paths(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("USERPROFILE", str(tmp_path / "home"))
    for path in ("a", "no/such/parent/", "~/b", Path("é [1].npy"), os.fsencode("c")):
        assert_identical(run(path), EXPECTED)
        assert_identical(fg.load(path), EXPECTED)
    assert (tmp_path / "home" / "b" / "manifest.json").exists()
    for path, message in [
        ("", "local or mounted"),
        ("s3://b/k", "local or mounted"),
        (True, "bool"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            run(path)
    with pytest.raises(ValueError, match="is a file"):
        fg.load("a/manifest.json")
    with pytest.raises(FileNotFoundError, match="does not exist"):
        fg.load("missing")
    assert not Path("missing").exists()


def test_a_store_may_be_moved_and_littered(tmp_path):
    (first := tmp_path / "first").mkdir()
    for name in (".DS_Store", "Thumbs.db"):
        (first / name).write_text("litter")
    interrupt(TRANSFORM, X.split(2), 1, first)
    (first / "notes.txt").write_text("mine")
    moved = first.rename(tmp_path / "moved")
    assert_identical(run(moved), EXPECTED)
    assert_identical(run(shutil.copytree(moved, tmp_path / "copied")), EXPECTED)
    assert (moved / "notes.txt").read_text() == "mine"


def test_a_finished_store_is_only_read(tmp_path):
    run(tmp_path)
    (tmp_path / "rank-0.lock").unlink(missing_ok=True)
    before = {path: path.stat().st_mtime_ns for path in [tmp_path, *tmp_path.iterdir()]}
    assert_identical(run(tmp_path), EXPECTED)
    assert {path: path.stat().st_mtime_ns for path in [tmp_path, *tmp_path.iterdir()]} == before


@pytest.mark.parametrize("name", ["thesis.tex", "manifest.json"])
def test_a_folder_that_holds_something_else(tmp_path, name):
    (tmp_path / name).write_text("{}")
    for use in (run, fg.load):
        with pytest.raises(ValueError, match=f"not a store.*{name}"):
            use(tmp_path)
    assert contents(tmp_path) == {name: b"{}"}


def test_a_second_writer(tmp_path):
    def batches():
        yield X[:2]
        before = contents(tmp_path)
        with pytest.raises(RuntimeError, match=r"another writer.*stale: delete .*rank-0\.lock"):
            run(tmp_path)
        with pytest.raises(ValueError, match="unfinished: it holds 1 batches, with 2 rows"):
            fg.load(tmp_path)
        assert contents(tmp_path) == before
        yield from X[2:].split(2)

    assert_identical(run(tmp_path, batches()), EXPECTED)


@pytest.mark.parametrize("finished", [False, True])
def test_a_truncated_or_missing_file(tmp_path, finished):
    run(tmp_path) if finished else interrupt(TRANSFORM, X.split(2), 2, tmp_path)
    for name, data in contents(tmp_path).items():
        for size in (0, len(data) // 2, len(data) - 2) if data else ():
            (tmp_path / name).write_bytes(data[:size])
            before = contents(tmp_path)
            for use in (run, fg.load) if finished else (run,):
                with pytest.raises(ValueError, match=f"{name} is truncated"):
                    use(tmp_path)
            assert contents(tmp_path) == before
        if name.endswith((".npy", ".jsonl")):
            (tmp_path / name).unlink()
            with pytest.raises(ValueError, match=f"{name} is missing"):
                run(tmp_path)
        (tmp_path / name).write_bytes(data)
    assert_identical(run(tmp_path), EXPECTED)


@pytest.mark.parametrize("finished", [False, True])
def test_a_flipped_bit(tmp_path, finished):
    run(tmp_path) if finished else interrupt(TRANSFORM, X.split(2), 2, tmp_path)
    for name, data in contents(tmp_path).items():
        if not name.endswith((".npy", ".jsonl")):
            continue
        (tmp_path / name).write_bytes(data[:-3] + bytes([data[-3] ^ 16]) + data[-2:])
        for use in (run, fg.load) if finished else (run,):
            with pytest.raises(ValueError, match=f"{name} does not match its checksum"):
                use(tmp_path)
        assert not finished or fg.load(tmp_path, verify=False).keys() == EXPECTED.keys()
        (tmp_path / name).write_bytes(data)
    assert_identical(run(tmp_path), EXPECTED)
    path = tmp_path / "manifest.json"
    path.write_text(path.read_text().replace('"sum"', '"sun"'))
    with pytest.raises(ValueError, match=r"manifest\.json does not match its checksum"):
        fg.load(tmp_path)


def test_finishing_waits_for_files_that_are_slow_to_show(tmp_path):
    """Rank 0 finishes with another's part, whose progress file it never sees."""
    for name, rows in (("own", X[:2]), ("other", X[2:])):
        interrupt(fg.per_sample_grad(lambda x: x.square().sum() / 2), [rows], 1, tmp_path / name)
    folder, state = (
        tmp_path / "own",
        json.loads((tmp_path / "other/rank-0.json").read_text().replace("rank-0", "rank-1")),
    )

    def show():
        for name in ("rows-0.npy", "jsonl"):
            (tmp_path / "other" / f"rank-0.{name}").rename(folder / f"rank-1.{name}")

    threading.Timer(0.3, show).start()
    writer = Finishing(folder, [Part(folder, 0).state, state], rank=0)
    writer.write(writer.joined(0, list))
    assert_identical(fg.load(folder), X)


def test_a_folder_that_cannot_be_synced(tmp_path, monkeypatch):
    def fsync(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(errno.EINVAL, "Invalid argument")

    monkeypatch.setattr(os, "fsync", fsync)
    assert_identical(run(tmp_path), EXPECTED)


@pytest.mark.skipif(sys.platform != "linux", reason="other systems have no such names")
def test_a_name_that_is_not_utf8(tmp_path):
    path = os.fsencode(tmp_path) + b"/caf\xe9"
    interrupt(TRANSFORM, X.split(2), 1, path)
    assert_identical([run(path), run(path), fg.load(path)], [EXPECTED] * 3)


def test_rows_that_windows_cannot_map(tmp_path, monkeypatch):
    def refuse(*args, **kwargs):
        raise OSError("[WinError 1455] The paging file is too small")

    run(tmp_path)
    monkeypatch.setattr(files, "_LARGE", 0)
    monkeypatch.setattr(mmap, "mmap", refuse)
    with pytest.raises(OSError, match=r"rows-0\.npy cannot be mapped.*page file"):
        fg.load(tmp_path)


def test_a_manifest_that_another_program_has_saved(tmp_path):
    run(tmp_path)
    path = tmp_path / "manifest.json"
    manifest = json.loads(path.read_text())
    for encoding in ("utf-8-sig", "utf-16"):
        path.write_text(json.dumps(manifest, indent=2, sort_keys=True), encoding, newline="\r\n")
        assert_identical(fg.load(tmp_path), EXPECTED)
    for message, change in {
        "version 2.*Upgrade": {"version": 2},
        "outside the folder": {"files": {"../rows.npy": 0}},
        "in place of": {"result": {**manifest["result"]["dict"][0][1], "shape": [2, 6]}},
    }.items():
        path.write_text(json.dumps({**manifest, **change}))
        with pytest.raises(ValueError, match=message):
            fg.load(tmp_path)


def test_numpy_alone_reads_a_store(tmp_path):
    run(tmp_path)
    manifest = json.loads((tmp_path / "manifest.json").read_text())
    for name, node in manifest["result"]["dict"]:
        array = np.load(tmp_path / node["file"], mmap_mode="r", allow_pickle=False)
        assert np.array_equal(array, EXPECTED[name])
        assert zlib.crc32(array) == manifest["checksums"][node["file"]]


def test_an_example_of_version_1():
    """It has every kind of node. Never write it anew: later releases must open this one."""
    result, aux = fg.load(EXAMPLES / "version-1")
    x = torch.tensor([[3.0, 4.0], [0.0, 2.0], [-1.0, 0.0]])
    assert list(result) == ["rows", "moments", "kronecker", "sparse", 7]
    assert_identical(result["rows"], {"w": x})
    assert type(result["moments"]) is fg.Moments and type(result[7]) is fg.Estimate
    torch.testing.assert_close(result["moments"].mean, {"w": x.mean(0)})
    torch.testing.assert_close(result["kronecker"].factors["w"][0], x.T @ x / 3)
    assert_identical(result["sparse"].to_dense(), x)
    torch.testing.assert_close(result[7].value, x.norm(dim=1))
    assert_identical(aux, [x.bfloat16(), [row[row > 0] for row in x], ["+", "+", "-"], None])
    with pytest.raises(ValueError, match="holds 1 of 2 batches, with 2 rows"):
        fg.load(EXAMPLES / "version-1-unfinished")
