"""Whatever changes between calls, a compiled transform gives what the loop gives."""

import random
import threading
import warnings
from dataclasses import dataclass
from functools import lru_cache
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

import functional_grads as fg
from tests.replay.common import Case, batch, mlp
from tests.support import assert_matches

pytestmark = pytest.mark.filterwarnings("error")

SCALE = 1.0


def warm(*args, **options):
    case = Case(*args, **options)
    assert not case.replays()
    assert case.replays()
    return case


def test_parameters_are_read_afresh():
    case = warm()
    with torch.no_grad():
        case.model[0].weight.mul_(2)
    assert case.replays()
    case.params = {name: torch.randn_like(p) for name, p in case.params.items()}
    assert case.replays()


TENSOR_CHANGES = {
    "in place": lambda owner, name: getattr(owner, name).data.mul_(3),
    "through data": lambda owner, name: setattr(t := getattr(owner, name), "data", t.data * 3),
    "rebound": lambda owner, name: setattr(
        owner, name, type(t := getattr(owner, name))(t.data * 3)
    ),
}


@pytest.mark.parametrize("change", TENSOR_CHANGES)
def test_tensors_that_are_closed_over_are_read_afresh(change):
    teacher, record = nn.Linear(5, 3), SimpleNamespace(shift=torch.randn(3))
    model = mlp(nn.BatchNorm1d(6)).eval()
    case = warm(model, lambda net, x: net(x) * teacher(x).detach() + record.shift)
    for owner, name in [(teacher, "weight"), (model[1], "running_var"), (record, "shift")]:
        TENSOR_CHANGES[change](owner, name)
        assert case.replays()


def test_a_rebound_variable_is_read_afresh():
    shift = torch.randn(3)
    case = warm(logits=lambda net, x: net(x) + shift)
    shift = torch.randn(3)
    assert case.replays()
    shift = torch.randn(1)
    assert not case.replays()


def test_a_tensor_that_was_both_an_argument_and_closed_over():
    x, y = batch()
    case = Case(logits=lambda net, own: net(own - x.mean(0)))
    case.replays(x, y)
    assert case.replays()


def test_one_tensor_that_was_two_arguments():
    fast = fg.compile(fg.per_sample_grad(lambda a, b: (a * b).sum(), in_dims=0))
    a, b = torch.randn(2, 4, 3)
    fast(a, a)
    assert_matches(fast(a, b), b)


def test_a_tensor_in_a_cache_serves_while_it_lives():
    table = lru_cache(lambda: torch.randn(3))
    table()
    case = warm(logits=lambda net, x: net(x) * table())
    table.cache_clear()
    table()
    assert not case.replays()


def test_it_warns_as_the_eager_call_does_when_params_hold_old_weights():
    case = warm()
    case.model[0].weight.data = torch.randn(6, 5)
    with pytest.warns(UserWarning, match="old weights"):
        case.replays()


class Scaled(nn.Module):
    power = 1

    def __init__(self):
        super().__init__()
        self.gain, self.options = 1.0, {"shifts": [0.0]}
        self.config, self.array = SimpleNamespace(sign=1), np.ones(6)

    def forward(self, x):
        x = (x * self.gain + self.options["shifts"][-1]) ** self.power * self.config.sign
        return x * torch.from_numpy(self.array) * (1 if self.training else 2)


MODEL_CHANGES = {
    "mode": lambda m, _: m.eval(),
    "attribute": lambda m, _: setattr(m[1], "gain", 2.0),
    "attribute that hides the class's": lambda m, _: setattr(m[1], "power", 2),
    "class attribute": lambda m, patch: patch.setattr(Scaled, "power", 2),
    "method": lambda m, patch: patch.setattr(Scaled, "forward", lambda _, x: -x),
    "list in a dict": lambda m, _: m[1].options["shifts"].append(1.0),
    "configuration": lambda m, _: setattr(m[1].config, "sign", -1),
    "array": lambda m, _: m[1].array.fill(2),
    "layer": lambda m, _: m.__setitem__(2, nn.Sigmoid()),
    "hook": lambda m, _: m[0].register_forward_hook(lambda _, __, out: 2 * out),
}


@pytest.mark.parametrize("change", MODEL_CHANGES)
def test_a_changed_model_is_recorded_again(change, monkeypatch):
    case = warm(mlp(Scaled()))
    MODEL_CHANGES[change](case.model, monkeypatch)
    assert not case.replays()
    assert case.replays()


def test_both_modes_keep_their_recordings():
    case = warm(mlp(Scaled()))
    case.model.eval()
    case.replays()
    for mode in (True, False, True):
        case.model.train(mode)
        assert case.replays()


def test_globals_closures_and_objects_are_checked(monkeypatch):
    @dataclass(slots=True)
    class Schedule:
        rate: float = 1.0
        step: int = 0

    schedule, other, sign = Schedule(), SimpleNamespace(a1=1.0), 1

    def by_name(number):
        return getattr(other, f"a{number}")

    case = warm(logits=lambda net, x: net(x) * SCALE * schedule.rate * sign * by_name(1))
    schedule.step += 1  # which it never reads
    assert case.replays()
    monkeypatch.setitem(globals(), "SCALE", 2.0)
    assert not case.replays()
    schedule.rate = 0.5
    assert not case.replays()
    other.a1 = 3.0
    assert not case.replays()
    sign = -1
    assert not case.replays()


def test_arguments_that_are_no_tensors_are_checked():
    def loss(x, power, config):
        return (x**power).sum() * config.gain

    fast = fg.compile(fg.per_sample_grad(loss, in_dims=(0, None, None)))
    x, config = torch.randn(4, 3), SimpleNamespace(gain=1)
    for power, config.gain in [(2, 1), (3, 1), (3, 5), (2, 1)]:
        assert_matches(fast(x, power, config), config.gain * power * x ** (power - 1))


def test_strides_offsets_dtypes_and_autocast():
    case = warm()
    x, y = batch(8)
    assert case.replays(x[4:], y[4:])
    assert not case.replays(x[::2], y[::2])
    case.params = {name: p.float() for name, p in case.params.items()}
    x = x.float()[:4], y[:4]
    assert not case.replays(*x)
    with torch.autocast("cpu", torch.bfloat16):
        assert [case.replays_like_eager(*x) for _ in range(2)] == [False, True]
    assert case.replays(*x)


READS = {
    "branch": lambda t: 2.0 if t[0] > 0 else 3.0,
    "item": lambda t: t[0].item(),
    "tolist": lambda t: t.tolist()[0],
    "text": lambda t: len(str(t)),
    "equal": lambda t: 1 + torch.equal(t, t.abs()),
    "shape": lambda t: len(t[t > 0]),
    "tensor of tensors": lambda t: torch.tensor([t[0], t[1]]).prod(),
    "sections": lambda t: 1 + len(torch.ones(3).tensor_split((t[:1] > 0).long())[0]),
}


@pytest.mark.parametrize("read", READS)
def test_values_that_python_reads_are_checked(read):
    state = torch.tensor([1.0, 2.0])
    case = warm(logits=lambda net, x: net(x) * READS[read](state))
    state[0] = -10
    assert not case.replays()
    state[0] = 1
    assert case.replays()


def test_a_value_that_a_backward_pass_reads_is_checked():
    state = torch.ones(1)

    class Scale(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, grad: grad * state.tolist()[0])

    case = warm(logits=lambda net, x: Scale.apply(net(x)))
    state += 1
    assert not case.replays()


def test_a_model_is_told_to_leave_shortcuts_that_depend_on_values():
    def logits(net, x):
        return net(x if not torch.compiler.is_compiling() and x[0, 0] > 0 else x + 0)

    original, case = torch.compiler.is_compiling, Case(logits=logits)
    assert [case.replays() for _ in range(4)] == [False, True, True, True]
    assert torch.compiler.is_compiling is original


def test_a_model_that_then_computes_something_else_is_not_told():
    warm(logits=lambda net, x: net(x) * (1 + torch.compiler.is_compiling()))


def in_a_thread(x):
    found = []
    worker = threading.Thread(target=lambda: found.append(x.sum()))
    worker.start()
    worker.join()
    return found[0]


UNRECORDABLE = {
    "NumPy": lambda t: float(np.sum(t.numpy())),
    "outside torch": lambda t: t.sum() + 0 * random.random(),
    "another thread": in_a_thread,
    "writes to a tensor": lambda t: t.clamp_(-9, 9).sum(),
    "seeds": lambda t: t.sum() + 0 * torch.manual_seed(0).initial_seed(),
}


@pytest.mark.parametrize("reason", UNRECORDABLE)
def test_what_cannot_be_recorded_runs_eagerly_with_one_warning(reason):
    state = torch.ones(2)
    case = Case(logits=lambda net, x: net(x) * UNRECORDABLE[reason](state))
    with pytest.warns(UserWarning, match=f"runs eagerly, because .*{reason}") as caught:
        for size in (4, 4, 5):
            assert not case.replays(*batch(size))
            state += 1
    assert len(caught) == 1
    plan = fg.explain(case.fast)(case.params, *batch())
    assert plan.route != "replay"


def test_a_function_that_counts_its_calls_into_its_value_runs_eagerly():
    counter = iter(range(1, 100))
    fast = fg.compile(fg.per_sample_grad(lambda x: x.sum() * next(counter)))
    with pytest.warns(UserWarning, match="other values at each run"):
        assert fast(torch.ones(2, 1))[0] < fast(torch.ones(2, 1))[0]


@pytest.mark.parametrize("reason", ["reads values", "attributes differ"])
def test_it_stops_recording_what_is_never_replayed(reason):
    state = SimpleNamespace(gain=0)
    case = Case(logits=lambda net, x: net(x) * float(state.gain), chunk_size=None)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for step in range(1, 15):
            state.gain = torch.tensor(step) if reason == "reads values" else step
            rows, _ = case.call(*(data := batch()))
    assert len(case.runs) == 1
    assert_matches(rows, case.loop(*data))
    assert [reason in str(w.message) for w in caught] == [True]


def test_results_are_the_callers_own():
    def loss(params, x):
        return (params["w"] * x).sum(), (x, torch.ones(1))

    fast = fg.compile(fg.per_sample_grad(loss, has_aux=True))
    params, x = {"w": torch.ones(3), "unused": torch.ones(2)}, torch.randn(4, 3)
    kept = x.clone()
    for _ in range(3):
        rows, aux = fast(params, x)
        assert_matches(
            (rows, aux), ({"w": kept, "unused": torch.zeros(4, 2)}, (kept, torch.ones(4)))
        )
        for tensor in (*rows.values(), aux[0]):
            tensor += 1


def test_an_error_is_the_eager_calls_and_spoils_nothing():
    case = warm()
    x, y = batch()
    with pytest.raises((IndexError, RuntimeError), match="out of bounds"):
        case.call(x, y + 7)
    assert case.replays()
