"""A small classifier whose loss counts its real runs, so that a test can tell a replay."""

import warnings
from contextlib import contextmanager
from functools import partial

import torch
import torch.nn.functional as F
from torch import nn

import functional_grads as fg
from functional_grads import trees
from functional_grads.replay.transcript import Placeholder
from tests.support import assert_matches


def mlp(*middle):
    return nn.Sequential(nn.Linear(5, 6), *middle, nn.Tanh(), nn.Linear(6, 3))


def batch(size=4):
    return torch.randn(size, 5), torch.randint(3, (size,))


@contextmanager
def maybe_eager():
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "compile: .* runs eagerly")
        yield


class Runs(list):
    """`runs.note(arguments)` counts a run of a function, unless it is a dry one."""

    def note(self, *arguments):
        if not any(type(leaf) is Placeholder for leaf in trees.tensors(arguments)):
            self.append(None)


class Case:
    """`logits(net, x)` may use more than the model."""

    def __init__(
        self,
        model=None,
        logits=lambda net, x: net(x),
        backend=None,
        pure=None,
        frozen=False,
        **options,
    ):
        self.model = mlp() if model is None else model
        self.f, self.params = fg.make_pure(self.model, **(pure or {}))
        self.logits, self.runs = logits, Runs()
        self.eager = fg.per_sample_grad(self.loss, **options)
        self.fast = fg.compile(self.eager, backend, frozen=frozen)

    def loss(self, params, x, y):
        self.runs.note(x)
        return F.cross_entropy(self.logits(partial(self.f, params), x), y)

    def loop(self, x, y):
        """Each sample's gradient, by plain autograd."""
        own = {name: p.detach().requires_grad_() for name, p in self.params.items()}
        net = partial(torch.func.functional_call, self.model, own)
        losses = (
            F.cross_entropy(self.logits(net, a[None]), b[None]) for a, b in zip(x, y, strict=True)
        )
        rows = [torch.autograd.grad(loss, list(own.values())) for loss in losses]
        return dict(zip(own, map(torch.stack, zip(*rows, strict=True)), strict=True))

    def call(self, *args):
        """The compiled result, and whether it came with no real run of the loss."""
        self.runs.clear()
        return self.fast(self.params, *args), not self.runs

    def replays(self, *args):
        """Whether a call is a replay. Its rows must be the loop's either way."""
        args = args or batch()
        rows, replayed = self.call(*args)
        assert_matches(rows, self.loop(*args))
        return replayed

    def replays_like_eager(self, *args):
        """The same for any options, against the eager call from the same seed."""
        args, start = args or batch(), torch.get_rng_state()
        result, replayed = self.call(*args)
        end = torch.get_rng_state()
        torch.set_rng_state(start)
        assert_matches(result, self.eager(self.params, *args))
        assert torch.equal(torch.get_rng_state(), end)
        return replayed
