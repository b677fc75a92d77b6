"""Budgets, running out of memory, interrupts, progress bars and leaks."""

import gc
import random
import weakref

import pytest
import torch
from torch import nn

import functional_grads as fg
from functional_grads.engine import chunks
from functional_grads.engine.memory import Meter, free_on_host
from functional_grads.engine.options import Settings
from functional_grads.rows import Outer
from tests.support import assert_matches
from tests.support.classifier import classifier, reductions

CPU = torch.device("cpu")


@pytest.mark.parametrize(
    ("given", "nbytes"),
    [(5, 5), ("2GB", 2 * 10**9), ("1.5 MiB", 3 * 2**19), ("256mb", 256 * 10**6)],
)
def test_sizes(given, nbytes):
    assert Settings.checked("", "auto", given, None).memory == nbytes


@pytest.mark.parametrize(
    ("folder", "files"),
    [
        ("job", {"max": "3000", "current": "2500", "stat": "inactive_file 300\nactive_file 200"}),
        ("memory", {"limit_in_bytes": "3000", "usage_in_bytes": "2000", "stat": "active_file 9"}),
    ],
)
def test_a_containers_limit_counts_and_its_page_cache_does_not(tmp_path, folder, files):
    (tmp_path / "proc/self").mkdir(parents=True)
    (tmp_path / "proc/self/cgroup").write_text("0::/job/step\n")
    assert free_on_host(tmp_path) > 10**6
    (group := tmp_path / "sys/fs/cgroup" / folder).mkdir(parents=True)
    for name, text in files.items():
        (group / f"memory.{name}").write_text(text)
    assert free_on_host(tmp_path) == 1000


def test_the_meter_counts_storages_while_they_live():
    given = torch.ones(1000)
    with Meter() as meter:
        first = given[:500] + 1
        second = (given * 2).view(10, 100)
        del first
    assert (meter.main.live, meter.main.peak) == (second.nbytes, 6000)


@pytest.mark.parametrize(("dtype", "each"), [(torch.float64, 25 * 8), (torch.float32, 15 * 4)])
def test_the_meter_allows_for_a_convolutions_own_buffers(dtype, each):
    if dtype == torch.float32 and not torch.backends.mkldnn.is_available():
        pytest.skip("no oneDNN")
    x, weight = torch.ones(2, 1, 14, 14, dtype=dtype), torch.ones(1, 1, 5, 5, dtype=dtype)
    with Meter() as meter:
        out = torch.conv2d(x, weight)
    assert meter.main.peak - out.nbytes == each * out.numel()


def convnet(device):
    layers = [nn.Conv2d(3, 8, 3), nn.Tanh(), nn.Conv2d(8, 8, 3), nn.Flatten(), nn.Linear(1152, 16)]
    f, params = fg.make_pure(nn.Sequential(*layers).to(device))
    return lambda p, x: f(p, x).square().sum(), params


@pytest.mark.parametrize("name", ["norm", "project", "gram", "sum", "clipped", "moments", "map"])
def test_the_tensors_of_a_call_stay_inside_the_budget(name, device):
    loss, params = convnet(device)
    x, memory = torch.randn(160, 3, 16, 16, device=device), 2 * 10**6
    transform = fg.per_sample_grad(loss, reduce=reductions(params)[name], memory=memory)
    plan = fg.explain(transform)(params, x)
    with Meter() as meter:
        result = transform(params, x)
    assert 1 < plan.chunk_size < 160 and plan.peak_bytes <= memory
    assert meter.main.peak - meter.main.live <= memory
    assert_matches(
        result, fg.per_sample_grad(loss, reduce=reductions(params)[name])(params, x), 1e-3
    )


def test_what_cannot_fit_says_what_it_needs(monkeypatch):
    loss, params = convnet(CPU)
    x = torch.randn(4, 3, 16, 16)
    with pytest.raises(MemoryError, match=r"one row needs about \d+.* but `memory` is 1 kB"):
        fg.per_sample_grad(loss, memory="1kB")(params, x)
    monkeypatch.setattr("functional_grads.engine.memory.free_bytes", lambda device: 10**9)
    with pytest.raises(MemoryError, match=r"77 GB.*reduce=.*stream"):
        fg.per_sample_grad(loss)(params, x[:1].expand(10**6, -1, -1, -1))


@pytest.mark.parametrize("name", ["rows", "sum", "moments", "clipped", "gram"])
def test_work_goes_on_after_running_out_of_memory(name, device, monkeypatch):
    """It runs out in the middle of a backward pass, once some leaves have been reduced."""
    task = classifier(16, device, dropout=0.5)
    transform = fg.per_sample_grad(task.loss, reduce=reductions(task.params)[name])
    torch.manual_seed(1)
    expected, after = transform(*task.args), torch.rand(1)
    made, original = [], Outer.__init__

    def failing(self, left, *rest):
        if left.shape[2] == 6:  # the first layer, which comes last
            if len(left) > (8 if sum(made) < 8 else 2) and name != "gram":
                raise torch.OutOfMemoryError("out of memory")
            if len(left) > 8:
                raise MemoryError
            made.append(len(left))
        original(self, left, *rest)

    monkeypatch.setattr(Outer, "__init__", failing)
    torch.manual_seed(1)
    assert_matches(transform(*task.args), expected)
    assert torch.rand(1) == after
    assert made[:5] == [8, 2, 2, 2, 2] or name == "gram"
    with pytest.raises((torch.OutOfMemoryError, MemoryError)):
        fg.per_sample_grad(task.loss, chunk_size=16)(*task.args)


def global_state():
    return (
        torch.get_rng_state().tolist(),
        random.getstate(),
        torch.is_grad_enabled(),
        torch.is_autocast_enabled("cpu"),
        torch.autograd.is_multithreading_enabled(),
        torch.overrides.has_torch_function((torch.ones(1),)),
        torch._C._functorch.maybe_current_level(),
        vars(nn.Module)["_call_impl"],
        vars(torch.autograd.Function)["apply"],
        vars(torch.jit.ScriptFunction)["__call__"],
        torch.set_rng_state,
    )


@pytest.mark.parametrize("where", ["forward", "backward"])
@pytest.mark.parametrize("error", [KeyboardInterrupt, ZeroDivisionError])
def test_an_interrupt_leaves_everything_as_it_was(error, where):
    task = classifier(6, dropout=0.5)
    calls = []

    def fail(*_):
        calls.append(None)
        if len(calls) > 2:
            raise error

    def hook(module, args, out):
        module.seen = out
        fail() if where == "forward" else out.register_hook(fail)

    task.model[-1].register_forward_hook(hook)
    weights, before = list(task.model.parameters()), global_state()
    with pytest.raises(error):
        fg.per_sample_grad(task.loss, chunk_size=2)(*task.args)
    assert global_state() == before
    assert all(a is b for a, b in zip(task.model.parameters(), weights, strict=True))
    assert not hasattr(task.model[-1], "seen")


def test_progress(capsys, monkeypatch):
    task = classifier(6)
    transform = fg.per_sample_grad(task.loss, chunk_size=2)
    fg.per_sample_grad(task.loss, chunk_size=2, progress=True)(*task.args)
    assert "6/6 [" in capsys.readouterr().err
    fg.over_batches(transform, [task.args[1:]] * 2, progress=True)(task.params)
    assert "2/2 [" in capsys.readouterr().err

    monkeypatch.setattr(chunks, "_PATIENCE", -1)
    transform(*task.args)
    assert capsys.readouterr().err == ""
    monkeypatch.setattr(chunks, "_is_watched", lambda: True)
    transform(*task.args)
    assert "/6 [" in capsys.readouterr().err


def test_a_step_down_warns_once_and_names_its_cause(recwarn):
    def loss(x):
        return (x * float(x.detach().numpy().sum())).sum()

    x = torch.randn(4, 2)
    for _ in range(2):
        assert_matches(fg.per_sample_grad(loss)(x), x.sum(1, keepdim=True).expand(4, 2))
    assert ["numpy" in str(w.message) and w.filename for w in recwarn] == [__file__]
    plan = fg.explain(fg.per_sample_grad(loss))(x)
    assert plan.route == "loop" and "numpy" in plan.why


@pytest.mark.parametrize("kind", ["samples", "pixels"])
def test_a_call_frees_its_tensors_without_the_garbage_collector(kind, device):
    loss, params = convnet(device)
    x = torch.randn(6, 3, 16, 16, device=device)
    transform = fg.per_sample_grad(loss, reduce=reductions(params), chunk_size=4)
    if kind == "pixels":
        transform = fg.pixel_jacobian(lambda p, x: loss(p, x).expand(3), reduce=fg.reduce.norm())
    transform(params, x)
    gc.disable()
    try:
        with Meter() as meter:
            own = x.clone()
            transform(params, own)
            alive = weakref.ref(own)
            del own
        assert alive() is None and meter.main.live == 0
    finally:
        gc.enable()


def test_many_calls_leak_nothing():
    task = classifier(4, detach=False)

    def objects_after(calls):
        for _ in range(calls):
            fg.per_sample_grad(lambda *args: task.loss(*args), chunk_size=4)(*task.args)
        gc.collect()
        return len(gc.get_objects())

    before = objects_after(20)
    assert objects_after(1000) - before < 100


@pytest.mark.parametrize(("name", "rows"), [("gram", 3000), ("project", 300)])
def test_large_values_count_against_the_budget(name, rows, device):
    f, params = fg.make_pure(nn.Linear(4, 4).to(device))
    reduce, memory = fg.reduce.gram() if name == "gram" else fg.reduce.project(8192), 8 * 10**6
    transform = fg.per_sample_grad(
        lambda p, x: f(p, x).square().sum(), reduce=reduce, memory=memory
    )
    x = torch.randn(rows, 4, device=device)
    with Meter() as meter:
        result = transform(params, x)
    assert meter.main.peak - result.nbytes <= memory
