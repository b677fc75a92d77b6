"""Stores that the first release wrote still resume, and serve the call that made them.

`examples/first-release.zip` holds what `begin` wrote under that release. Never write it anew.
"""

import shutil
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import functional_grads as fg
from tests.support import assert_matches

from .common import interrupt


def numbers(*shape):
    return (torch.arange(torch.Size(shape).numel(), dtype=torch.float64) % 7 - 3).view(shape) / 4


class Job:
    """Its data is sorted by class, and `gain` bears only on the second class."""

    def __init__(self):
        self.model = nn.Sequential(nn.Linear(2, 3), nn.Dropout(), nn.Linear(3, 3)).double()
        for p in self.model.parameters():
            p.data = numbers(*p.shape)
        f, self.params = fg.make_pure(self.model, select="0.*")
        self.batches = list(
            zip(numbers(8, 2).split(2), (torch.arange(8) // 4).split(2), strict=True)
        )
        self.gain = 1.0

        def loss(params, x, y):
            return F.cross_entropy(f(params, x), y) * torch.where(y == 1, self.gain, 1).sum()

        factors = {"0.weight": (3, 2), "0.bias": (3, 1)}
        curvature = fg.Kronecker(
            {k: tuple(torch.eye(n) for n in own) for k, own in factors.items()}
        )
        reduce = {
            "flat": fg.reduce.flat(),
            "norm": fg.reduce.norm(metric=curvature.inverse(0.5)),
            "leaves": fg.reduce.norm(per_leaf=True, metric=dict.fromkeys(self.params, 2.0)),
            "estimate": fg.reduce.norm_estimate(),
            "dot": fg.reduce.dot(self.params),
            "project": fg.reduce.project(3, seed=1),
            "map": fg.reduce.map(lambda row: row["0.bias"].max()),
            "sparse": fg.reduce.sparse(),
            "gram": fg.reduce.gram(),
            "sum": fg.reduce.sum(numbers(8)),
            "clipped": fg.reduce.clipped_sum(0.5),
            "apart": fg.reduce.clipped_sum({"*.weight": 0.5, "*.bias": 0.1}, rule="normalize"),
            "moments": fg.reduce.moments(),
            "kronecker": fg.reduce.kronecker(),
        }
        self.transform = fg.per_sample_grad(loss, reduce=reduce)

    def run(self, store):
        torch.manual_seed(0)
        found = fg.over_batches(self.transform, self.batches, store=store)(self.params)
        return {
            **found,
            "sparse": found["sparse"].to_dense(),
            "kronecker": found["kronecker"].factors,
        }


def others():
    conv, x = nn.Conv1d(1, 1, 3, padding=1).double(), numbers(4, 1, 6)
    conv.weight.data, conv.bias.data = numbers(1, 1, 3), numbers(1)
    diagonals = {"exact": fg.reduce.diagonal(), "probed": fg.reduce.diagonal_estimate(2)}
    transforms = {
        "pixels": fg.pixel_jacobian(conv, in_dims=0, pixels=fg.at[..., 1:3]),
        "diagonals": fg.pixel_jacobian(conv, in_dims=0, reduce=diagonals),
        "patch": fg.input_patch_grad(conv, fg.at[..., 2:4]),
        "fields": fg.receptive_field_grad(conv),
    }
    return transforms, x.split(2)


def begin(folder):
    job = Job()
    job.run(folder / "finished")
    torch.manual_seed(0)
    interrupt(job.transform, job.batches, 3, folder / "unfinished", job.params)
    transforms, batches = others()
    for name, transform in transforms.items():
        interrupt(transform, batches, 1, folder / name)


@pytest.fixture
def folder(tmp_path):
    shutil.unpack_archive(Path(__file__).parent / "examples" / "first-release.zip", tmp_path)
    return tmp_path


@pytest.mark.parametrize("name", ["finished", "unfinished"])
def test_every_reduction(folder, name):
    job, path = Job(), folder / name
    job.model[2].bias.data[0] += 1e-12
    with pytest.raises(ValueError, match=r"2\.bias` differs"):
        job.run(path)
    job = Job()
    job.gain = 2.0
    with pytest.raises(ValueError, match="another function"):
        job.run(path)
    job.gain = 1.0
    for _ in range(2):
        assert_matches(job.run(path), job.run(None))
    assert_matches(fg.load(path)["flat"], job.run(None)["flat"])


def test_other_transforms(folder):
    transforms, batches = others()
    for name, transform in transforms.items():
        found = fg.over_batches(transform, batches, store=folder / name)()
        assert_matches(found, fg.over_batches(transform, batches)())
