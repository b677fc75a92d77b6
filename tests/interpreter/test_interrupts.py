"""Ctrl-C at any line, and other threads' random numbers."""

import random
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest
import torch
from torch import nn

import functional_grads as fg
from functional_grads import torch_private
from tests.support import assert_matches


def interrupted(call, at):
    """Run `call` with an interrupt at its `at`-th event, and count the events."""
    count = 0

    def profile(frame, event, _):
        nonlocal count
        if event in ("call", "c_return"):  # where Python looks for signals
            count += 1
            if count == at:
                raise KeyboardInterrupt

    try:
        sys.setprofile(profile)
        call()
    except KeyboardInterrupt:
        pass
    finally:
        sys.setprofile(None)
    return count


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("place", ["__enter__", "__exit__"])
def test_an_interrupt_that_breaks_a_transforms_exit_is_not_a_reason_to_step_down(place):
    f, params = fg.make_pure(nn.Conv2d(1, 2, 3))
    norms = fg.per_sample_grad(lambda p, x: f(p, x).sum(), reduce=fg.reduce.norm())
    x, code = torch.randn(3, 1, 5, 5), getattr(torch_private.OneLevelDown, place).__code__
    expected = norms(params, x)

    def profile(frame, event, _):
        if frame.f_code is code and event == ("c_return" if place == "__enter__" else "call"):
            raise KeyboardInterrupt

    try:
        with pytest.raises(KeyboardInterrupt):
            sys.setprofile(profile)
            norms(params, x)
    finally:
        sys.setprofile(None)
    assert torch.equal(norms(params, x), expected)


@pytest.mark.filterwarnings("ignore:.*one row at a time")
def test_a_call_may_step_down_while_its_caller_handles_an_interrupt():
    def loss(w, x):
        return (w * float(x.numpy().sum())).sum() if x.sum() else w.no_such_method()

    try:
        raise KeyboardInterrupt
    except KeyboardInterrupt:
        rows = fg.per_sample_grad(loss)(torch.ones(1), torch.ones(3, 2))
        with pytest.raises(AttributeError):
            fg.per_sample_grad(loss)(torch.ones(1), torch.zeros(3, 2))
    assert rows.tolist() == [[2.0]] * 3


def test_a_block_that_an_interrupt_abandons_ends_with_the_call():
    ended = []

    @contextmanager
    def block():
        try:
            yield
        finally:
            ended.append(True)

    def profile(frame, event, _):
        if frame.f_code is type(block()).__exit__.__code__:
            raise KeyboardInterrupt

    def loss(x):
        with block():
            sys.setprofile(profile)

    try:
        with pytest.raises(KeyboardInterrupt) as held:
            fg.per_sample_grad(loss)(torch.ones(2, 1))
    finally:
        sys.setprofile(None)
    assert ended and held.tb is not None


def test_forward_mode_runs_no_code_as_a_tensor_dies():
    """Python would drop an interrupt there."""
    model, x, files = nn.Conv2d(1, 2, 3), torch.randn(1, 1, 9, 9), set()
    try:
        sys.setprofile(lambda frame, *_: files.add(frame.f_code.co_filename))
        fg.pixel_jacobian(lambda a: model(x * a))(torch.ones(1))
    finally:
        sys.setprofile(None)
    assert torch.nn.modules.conv.__file__ in files and torch.utils.weak.__file__ not in files


def state(model):
    return (
        torch.is_grad_enabled(),
        str(torch._C._dispatch_tls_local_exclude_set()),
        torch.is_autocast_enabled("cpu"),
        torch.is_inference_mode_enabled(),
        torch.autograd.forward_ad._current_level,
        torch._functorch.eager_transforms.JVP_NESTING,
        torch._C._functorch.maybe_current_level(),
        torch._C._len_torch_function_stack(),
        torch._C._len_torch_dispatch_stack(),
        torch.backends.cuda.flash_sdp_enabled(),
        len(nn.modules.module._global_forward_pre_hooks),
        [(id(t), t.tolist()) for t in model.state_dict(keep_vars=True).values()],
        [(sorted(vars(m)), len(m._forward_hooks)) for m in model.modules()],
    )


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["pure", "samples", "pixels", "forward", "patch"])
def test_an_interrupt_anywhere_leaves_everything_as_it_was(name):
    model = nn.Sequential(nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2), nn.Conv2d(2, 1, 3)).double()
    model.train(name == "pure")
    (f, params), x = fg.make_pure(model), torch.randn(2, 1, 12, 12, dtype=torch.float64)
    call = {
        "pure": lambda: f(params, x),
        "samples": lambda: fg.per_sample_grad(lambda p, x: f(p, x).sum())(params, x),
        "pixels": lambda: fg.pixel_jacobian(f, pixels=fg.at[0, 0, 0])(params, x),
        "forward": lambda: fg.pixel_jacobian(lambda a: model(x * a))(x.new_ones(1)),
        "patch": lambda: fg.input_patch_grad(model, fg.at[:, :, 3:5, 3:5])(x),
    }[name]
    expected, before = call(), state(model)
    events = interrupted(call, None)
    for at in random.Random(0).sample(range(1, events), 60):
        interrupted(call, at)
        assert state(model) == before, at
    assert_matches(call(), expected)


@pytest.mark.parametrize("dropout", [0.0, 0.5])
def test_another_threads_draws_are_not_rewound(dropout):
    draws = []

    def augment():
        draws.append((random.random(), np.random.rand(), torch.rand(()).item()))

    model = nn.Sequential(nn.Dropout(dropout), nn.Linear(4, 1))
    f, params = fg.make_pure(model)
    with ThreadPoolExecutor(1) as prefetcher:
        prefetcher.submit(augment).result()
        model.register_forward_hook(lambda *_: prefetcher.submit(augment).result())
        for _ in range(3):
            fg.per_sample_grad(f, chunk_size=2)(params, torch.ones(6, 4))
            prefetcher.submit(augment).result()
    assert [len(set(own)) for own in zip(*draws, strict=True)] == [len(draws)] * 3
