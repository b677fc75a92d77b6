"""Whatever changes between calls, a compiled transform gives what the loop gives."""

import enum
import random
import sys
import threading
import warnings
from contextlib import nullcontext
from dataclasses import dataclass
from functools import lru_cache
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import functional_grads as fg
from functional_grads.replay.transcript import Placeholder
from tests.replay.common import Case, batch, maybe_eager, mlp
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


def test_a_tensor_in_a_cache_is_read_afresh():
    table = lru_cache(lambda: torch.randn(3))
    table()
    case = warm(logits=lambda net, x: net(x) * table())
    table.cache_clear()
    table()
    assert case.replays()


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


class Phase(str, enum.Enum):
    WARMUP = "warmup"
    MAIN = "main"


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x)
    backward = staticmethod(lambda ctx, grad: -grad)


def under(context, fn, *args):
    with context:
        return fn(*args)


def hooked(out):
    out.register_hook(lambda grad: 2 * grad)
    return out


A, B = (
    torch.tensor([1.0, 2, 3], dtype=torch.float64),
    torch.tensor([2.0, 5, 1], dtype=torch.float64),
)
# For each: the logits' function of a setting, and the setting before and after.
SETTINGS = {
    "enum": (lambda out, s: out * (0.1 if s == "warmup" else 1), Phase.WARMUP, Phase.MAIN),
    "function": (lambda out, s: s(out), torch.sin, torch.cos),
    "order": (lambda out, s: torch.sub(*(out.sin(), out.cos())[::s]), 1, -1),
    "which result": (lambda out, s: (out.sin(), out.cos())[s], 0, 1),
    "one operation more": (lambda out, s: out.sin() if s else out, False, True),
    "one operation less": (lambda out, s: out.sin() if s else out, True, False),
    "keyword": (lambda out, s: out.add(out.sin(), **s), {"alpha": 2}, {"alpha": 3}),
    "index": (lambda out, s: out[:, s], [0, 1, 2], [2, 1, 0]),
    "sign of zero": (lambda out, s: out * torch.ones(3).copysign(s), 0.0, -0.0),
    "integer or float": (lambda out, s: out * (torch.arange(3) * s).is_floating_point(), 1.0, 1),
    "array": (lambda out, s: out * torch.as_tensor(s), np.ones(3), np.arange(3.0)),
    "shared array": (lambda out, s: out * torch.from_numpy(s), np.ones(3), np.arange(3.0)),
    "tensors that were one": (lambda out, s: out * s[0] + s[1] * out.sin(), (A, A), (A, B)),
    "tensors that become one": (lambda out, s: out * s[0] + s[1] * out.sin(), (A, B), (B, B)),
    "grad mode": (lambda out, s: out + under(torch.set_grad_enabled(s), out.sin), True, False),
    "inference": (lambda out, s: out + under(torch.inference_mode(s), out.sin), False, True),
    "autocast": (
        lambda out, s: (
            out
            * under(
                torch.autocast("cpu", enabled=s), torch.mm, A[None].float() / 7, A[:, None].float()
            )
        ),
        False,
        True,
    ),
    "hook": (lambda out, s: s(out), lambda out: out, hooked),
    "custom backward": (lambda out, s: Reversed.apply(out) if s else out, False, True),
    "its alias": (lambda out, s: s(out), lambda out: out, Reversed.apply),
}


@pytest.mark.parametrize("name", SETTINGS)
def test_any_setting_is_followed(name):
    use, before, after = SETTINGS[name]
    setting = [before]
    case = warm(logits=lambda net, x: use(net(x), setting[0]))
    for setting[0] in (after, after, before):
        with maybe_eager():
            case.replays()


def test_code_that_is_replaced_and_a_module_that_is_imported_inside(monkeypatch):
    def gain():
        import its_settings

        return its_settings.gain

    monkeypatch.setitem(sys.modules, "its_settings", settings := SimpleNamespace(gain=1.0))
    case = warm(logits=lambda net, x: net(x) * gain())
    settings.gain = 2.0
    assert not case.replays()
    gain.__code__ = (lambda: 5.0).__code__
    assert not case.replays()


def test_a_draw_outside_torch_that_begins_later():
    state = SimpleNamespace(rate=0.0)
    case = warm(logits=lambda net, x: net(x) * ((state.rate and random.random() < 0.5) or 2))
    state.rate, data, found = 0.5, batch(12), []
    for transform in (case.fast, case.eager):
        random.seed(0), torch.manual_seed(0)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            found.append(transform(case.params, *data))
    assert_matches(*found)


def test_the_weights_of_a_second_pure_call_are_read_afresh():
    f, teacher = fg.make_pure(nn.Linear(5, 3))
    case = warm(logits=lambda net, x: net(x) * f(teacher, x))
    for _ in range(2):
        teacher = {name: torch.randn_like(value) for name, value in teacher.items()}
        assert case.replays()


def test_another_meaning_of_batch_norm():
    model = mlp(nn.BatchNorm1d(6))
    case = Case(model, pure={"batch_norm": "running"})
    assert [case.replays_like_eager() for _ in range(2)] == [False, True]
    case.f = fg.make_pure(model, batch_norm="batch")[0]
    assert not case.replays_like_eager()


def test_a_dry_run_leaves_nothing_on_a_model_that_begins_to_keep_state():
    class Keeping(nn.Module):
        def forward(self, x):
            if keeps:
                self.last = x
            return x

    keeps = False
    case = warm(mlp(Keeping()))
    keeps = True
    for _ in range(2):
        assert case.replays_like_eager()
        case.call(*batch())
        assert not hasattr(case.model[1], "last")


def test_a_function_that_begins_to_keep_its_tensors_gets_real_ones():
    kept, keeps = {}, False

    def fn(x):
        out = x.sin()
        kept.update({"out": out} if keeps else {})
        return out

    fast, x = fg.compile(fg.input_patch_grad(fn, fg.at[:2], chunk_size=None)), torch.randn(4)
    fast(x)
    keeps = True
    with pytest.warns(UserWarning, match="keeps a tensor"):
        assert_matches(fast(x), x.cos()[:2])
    assert type(kept["out"]) is not Placeholder


def test_the_options_are_read_afresh():
    state = SimpleNamespace(power=1)
    query = {name: torch.ones_like(p) for name, p in mlp().named_parameters()}
    metric, weights = dict.fromkeys(query, 1.0), [1.0, 2.0, 3.0, 4.0]
    reduce = {
        "dot": fg.reduce.dot(query, metric=metric),
        "sum": fg.reduce.sum(weights),
        "map": fg.reduce.map(lambda row: row["0.bias"].abs() ** state.power),
        "rule": fg.reduce.clipped_sum(1.0, rule=lambda norms, c: c / (norms + state.power)),
    }
    case = Case(reduce=reduce)
    changes = [
        lambda: query["0.bias"].data.mul_(2),
        lambda: query.update({"2.bias": torch.randn(3)}),
        lambda: metric.update({"0.weight": 3.0}),
        lambda: weights.reverse(),
        lambda: setattr(state, "power", 2),
    ]
    for change in changes:
        change()
        assert [case.replays_like_eager() for _ in range(4)][-1]


@pytest.mark.parametrize("inside", [False, True])
def test_a_switch_that_chooses_kernels_is_followed(inside):
    def attended(x):
        with sdpa_kernel(backends) if inside else nullcontext():
            return F.scaled_dot_product_attention(x, x, x)

    fast, x = fg.compile(fg.per_sample_grad(lambda x: attended(x).sum())), torch.randn(1, 1, 3, 4)
    for backends, flash in [([SDPBackend.FLASH_ATTENTION], True), ([SDPBackend.MATH], False)]:
        with nullcontext() if inside else sdpa_kernel(backends):
            fast(x), fast(x)
            with torch.profiler.profile() as profile:
                fast(x)
        assert any("flash" in event.name for event in profile.events()) == flash


def test_frozen_runs_no_python_again_and_reads_tensors_afresh():
    calls, shift = [], torch.randn(3)
    case = Case(mlp(Scaled()), lambda net, x: calls.append(None) or net(x) * shift, frozen=True)
    case.replays()
    shift.mul_(2)
    expected = case.loop(*(data := batch()))
    calls.clear()
    case.model.eval()
    assert_matches(case.call(*data)[0], expected)
    assert not calls


@pytest.mark.parametrize("frozen", [False, True])
def test_arguments_that_are_no_tensors_are_checked(frozen):
    def loss(x, power, config):
        return (x**power).sum() * config.gain

    fast = fg.compile(fg.per_sample_grad(loss, in_dims=(0, None, None)), frozen=frozen)
    x, config = torch.randn(4, 3), SimpleNamespace(gain=1)
    for power, config.gain in [(2, 1), (3, 1), (3, 5), (2, 1)]:
        assert_matches(fast(x, power, config), config.gain * power * x ** (power - 1))


def test_strides_offsets_dtypes_and_autocast():
    case = warm()
    x, y = batch(8)
    assert case.replays(x[4:], y[4:])
    assert not case.replays(x[::2], y[::2])
    case = warm()
    case.params = {name: p.float() for name, p in case.params.items()}
    x = x.float()[:4], y[:4]
    assert not case.replays(*x)
    with torch.autocast("cpu", torch.bfloat16):
        replayed = [case.replays_like_eager(*x) for _ in range(4)]
    assert not replayed[0] and replayed[-1]
    case.replays(*x)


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


@pytest.mark.parametrize("frozen", [False, True])
def test_a_value_that_a_legacy_constructor_reads_is_checked(frozen):
    gain = torch.tensor(1.0)
    case = Case(logits=lambda net, x: net(x) * torch.Tensor([gain]), frozen=frozen)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for value in (1, 1, 5):
            gain.fill_(value)
            case.replays()


def test_a_value_that_a_backward_pass_reads_is_checked():
    state = torch.ones(1)

    class Scale(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, grad: grad * state.tolist()[0])

    case = warm(logits=lambda net, x: Scale.apply(net(x)), frozen=True)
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


KEPT = []
UNRECORDABLE = {
    "NumPy": lambda t: float(np.sum(t.numpy())),
    "outside torch": lambda t: t.sum() + 0 * random.random(),
    "another thread": in_a_thread,
    "writes to a tensor": lambda t: t.clamp_(-9, 9).sum(),
    "keeps a tensor": lambda t: KEPT.append(t.sum()) or KEPT[-1],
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
    warnings.filterwarnings("ignore", ".*by its place in the batch")
    with pytest.warns(UserWarning, match="something else at each run"):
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
