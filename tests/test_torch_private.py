"""What we rely on from each private torch API, so that a release which changes one fails here."""

import json
import os
import re
import subprocess
import sys
from collections import OrderedDict
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

from functional_grads import torch_private


def test_no_other_module_reaches_into_torch():
    reach = re.compile(r"\btorch(\.\w+)*\._[a-zA-Z]|from torch\S* import _|from torch\S*\._")
    for path in Path(torch_private.__file__).parent.rglob("*.py"):
        assert path.name == "torch_private.py" or not reach.search(path.read_text("utf-8")), path


def test_a_vmap_level_can_be_reached_and_left():
    x = torch.arange(6.0).view(3, 2)
    assert torch_private.transform_level() is None and torch_private.level_of(x) == -1

    def inside(row):
        level = torch_private.transform_level()
        hidden = torch_private.add_batch_axis(x, 0, level)
        assert hidden.shape == (2,)
        assert torch_private.level_of(hidden) == torch_private.level_of(row) == level
        sums, axis = torch_private.split_batch_axis(hidden.sum(), level)
        assert (sums.tolist(), axis) == ([1, 5, 9], 0)
        assert torch_private.split_batch_axis(x, level)[1] is None
        assert torch_private.innermost(hidden) is x
        for way_out in (torch_private.OneLevelDown(), torch_private.outside_transforms()):
            with way_out:
                assert torch_private.level_of(torch.rand(1)) == -1
        return hidden

    assert torch.equal(torch.func.vmap(inside)(x), x)


def test_forward_ad_active():
    with forward_ad.dual_level():
        assert torch_private.forward_ad_active()
    assert not torch_private.forward_ad_active()


def test_jvp_works_again_after_an_entry_that_was_cut_short(monkeypatch):
    monkeypatch.setattr(torch._functorch.eager_transforms, "JVP_NESTING", 1)
    torch_private.leave_dual_level()
    assert torch.func.jvp(torch.square, (torch.tensor(3.0),), (torch.tensor(1.0),))[1] == 6


def test_make_dual_carries_a_tangent():
    with forward_ad.dual_level():
        square = torch_private.make_dual(torch.tensor(3.0), torch.tensor(1.0)) ** 2
        assert forward_ad.unpack_dual(square).tangent == 6


def test_storages_views_and_versions():
    x = torch.ones(4)
    assert (
        torch_private.storage_id(x)
        == torch_private.storage_id(x[1:])
        != torch_private.storage_id(x.clone())
    )
    assert torch_private.storage_id(x.to_sparse()) == 0
    assert torch_private.base_of(x[1:]) is x and torch_private.base_of(x) is None
    before = torch_private.version_of(x)
    assert torch_private.version_of(x.add_(1)) > before


def test_nodes():
    class Twice(torch.autograd.Function):
        forward = backward = staticmethod(lambda ctx, x: 2 * x)

    old = torch.ones(1, requires_grad=True).sin()
    now = torch_private.next_node_number()
    new = Twice.apply(old)
    assert torch_private.node_number(old.grad_fn) < now <= torch_private.node_number(new.grad_fn)
    assert (
        torch_private.function_of(new.grad_fn) is Twice
        and torch_private.function_of(old.grad_fn) is None
    )


def test_function_modes_can_be_hidden_from():
    seen = []

    class Spy(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **(kwargs or {}))

    x = torch.ones(1)
    with Spy():
        with torch_private.without_function_modes():
            torch.sin(x)
        torch.cos(x)
    assert seen == [torch.cos]


def test_thread_state_puts_autograd_back_after_a_guard_that_ended_out_of_turn():
    state, keys = torch_private.ThreadState(), torch._C.DispatchKey
    for key in (keys.AutogradFunctionality, keys.AutogradOther, keys.ADInplaceOrView):
        torch._C._dispatch_tls_set_dispatch_key_excluded(key, True)
    state.restore()
    assert torch.ones(1, requires_grad=True).view(1).grad_fn is not None


def test_a_dispatch_mode_sees_named_arguments_and_can_record_a_graph():
    seen = []

    class Spy(torch_private.DispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            with torch_private.autograd_below_dispatch():
                graph = torch.ones(1, requires_grad=True).sin().grad_fn
            seen.append((list(torch_private.named_arguments(func, args, {})), graph is not None))
            return func(*args)

    x = torch.ones(1)
    with Spy():
        assert torch_private.dispatch_mode_active()
        x * x
    assert seen == [(["self", "other"], True)] and not torch_private.dispatch_mode_active()


def test_the_compiler_can_be_seen_and_held_off(monkeypatch):
    graphs = []
    double = torch.compile(lambda x: 2 * x, backend=lambda graph, _: graphs.append(graph) or graph)
    assert torch_private.compiler_loaded() and not torch_private.compiler_is_watching()
    with monkeypatch.context() as patch:
        stance = getattr(*torch_private.stance_slot())
        patch.setattr(*torch_private.stance_slot(), type(stance)("force_eager"))
        double(torch.ones(1))
    assert not graphs
    double(torch.ones(1))
    assert graphs


def test_registered_containers():
    split, join = torch_private.registered_container(OrderedDict)
    assert join(*split(OrderedDict(a=1))) == OrderedDict(a=1)
    assert torch_private.registered_container(set) is None


def test_slots_and_parameters():
    module, stand_in = nn.BatchNorm1d(2), torch.ones(2)
    parameters, buffers = torch_private.tensor_slots(module)
    parameters["weight"] = buffers["running_var"] = stand_in
    assert module.weight is module.running_var is stand_in
    assert isinstance(module, torch_private.BatchNorm) and not isinstance(stand_in, nn.Parameter)
    torch_private.pass_for_parameter(stand_in)
    assert isinstance(stand_in, nn.Parameter)


def hooked(x):
    module = nn.Tanh()
    module.register_full_backward_hook(lambda *_: None)
    return module(x)


@pytest.mark.parametrize(
    ("place", "use"),
    [
        (torch_private.BACKWARD_HOOK, hooked),
        (torch_private.CHECKPOINT_STEPS, lambda x: checkpoint(torch.sin, x, use_reentrant=False)),
    ],
)
def test_the_places_that_we_intercept_are_passed_through(place, use, monkeypatch):
    monkeypatch.setattr(*place, lambda *_, **__: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        use(torch.ones(1, requires_grad=True))


def test_a_tensor_without_storage():
    class Blank(torch.Tensor):
        __torch_dispatch__ = classmethod(lambda *_: NotImplemented)

    blank = torch_private.without_storage(
        Blank, torch.Size([2**20] * 2), torch.float32, torch.device("cpu")
    )
    assert blank.shape == (2**20, 2**20) and blank.is_cpu and blank.requires_grad


def test_layers_call_the_kernels_that_we_name():
    seen = set()

    class Spy(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            seen.add(func)
            return func(*args, **(kwargs or {}))

    layer = nn.utils.parametrizations.weight_norm(nn.Linear(2, 2))
    with Spy(), nn.utils.parametrize.cached():
        nn.utils.rnn.pack_padded_sequence(layer(torch.ones(1, 1, 2)), [1])
        assert len(torch_private.parametrization_cache()) == 1
    assert {torch_private.weight_norm, torch_private.pack_sequences} <= seen
    assert torch_private.cond(True, torch.sin, torch.cos, (torch.zeros(1),)) == 0


def test_what_cdist_saves():
    x, y = torch.ones(2, 3, requires_grad=True), torch.zeros(4, 3)
    distances = torch.cdist(x, y, p=1)
    assert type(distances.grad_fn).__name__ == "CdistBackward0"
    torch.testing.assert_close(
        torch_private.saved_by_cdist(distances.grad_fn), (x, y, 1.0, distances)
    )


def test_what_log_softmax_saves():
    y = torch.randn(2, 3, requires_grad=True).log_softmax(-1)
    result, axis = torch_private.saved_by_log_softmax(y.grad_fn)
    assert torch.equal(result, y) and axis in (-1, 1)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="no oneDNN")
def test_onednn_linear_takes_any_strides():
    x, weight, bias = torch.randn(5, 3, 8).transpose(0, 1), torch.randn(8, 6).T, torch.randn(6)
    found = torch_private.onednn_linear(x, weight, bias, "none", [], "")
    torch.testing.assert_close(found, x @ weight.T + bias)


def test_whose_hooks_pack_saved_tensors():
    assert not torch_private.packs_saved_tensors()
    with torch.autograd.graph.save_on_cpu():
        assert not torch_private.packs_saved_tensors()
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.half, torch.Tensor.float):
        assert torch_private.packs_saved_tensors()


def test_which_arguments_an_operator_writes_to():
    assert torch_private.written_arguments(torch.ops.aten.add_.Tensor) == [(0, "self")]
    assert (
        torch_private.written_arguments(torch.ops.aten.sin)
        == torch_private.written_arguments(torch.sin)
        == []
    )


def test_which_nodes_a_backward_pass_will_run():
    x, y, seen = torch.ones((), requires_grad=True), torch.ones((), requires_grad=True), []
    total = (branch := x.sin()) * y
    total.register_hook(lambda _: seen.append(torch_private.will_run(branch.grad_fn)))
    for wanted in (x, y):
        torch.autograd.grad(total, wanted, retain_graph=True)
    assert seen == [True, False]


def test_memory_that_numpy_can_reach():
    tensor = torch.ones(2)
    assert not torch_private.is_lent(tensor)
    assert torch_private.is_lent(torch.from_numpy(tensor.numpy())) and torch_private.is_lent(tensor)


def test_cdist_backward():
    x, origin = torch.tensor([[3.0, 4.0]]), torch.zeros(1, 2)
    slopes = torch_private.cdist_backward(torch.ones(1, 1), x, origin, 2.0, torch.cdist(x, origin))
    torch.testing.assert_close(slopes, x / 5)


@pytest.mark.filterwarnings("ignore:.*torch.jit", "ignore::torch.jit.TracerWarning")
def test_script_calls():
    script = torch.jit.trace(nn.Embedding(3, 2, padding_idx=1), torch.tensor([0]))
    ((kind, arguments),) = torch_private.script_calls(script, ("aten::embedding",))
    assert (kind, arguments[:3]) == ("aten::embedding", [..., ..., 1])


def test_a_tensor_without_memory_has_a_layout_and_views():
    class Hollow(torch.Tensor):
        @classmethod
        def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
            result = torch_private.without_memory(cls, func(meta), torch.device("cpu"))
            return torch_private.as_view(func, args, {}, result)

    meta = torch.empty(2, 3, device="meta")
    whole = torch_private.without_memory(Hollow, meta, torch.device("cpu"))
    assert whole.is_cpu and whole.t().stride() == (1, 3)
    assert torch_private.shares_storage(whole, whole.t())


def test_thread_state_puts_switches_and_stacks_back():
    state = torch_private.ThreadState()
    torch.set_grad_enabled(False)
    torch.set_autocast_enabled("cpu", True)
    TorchFunctionMode().__enter__()
    state.restore()
    assert torch.is_grad_enabled() and not torch_private.autocasting()
    assert not torch.overrides.has_torch_function((torch.ones(1),))


def test_a_tensor_becomes_another():
    tensor = torch.zeros(2)
    torch_private.become(tensor, torch.ones(3))
    assert tensor.tolist() == [1, 1, 1]


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_script_that_ran_is_noticed():
    script, before = torch.jit.trace(torch.sin, torch.ones(1)), torch_private.scripts_run()
    assert torch_private.scripts_run() == before
    script(torch.ones(1))
    assert torch_private.scripts_run() > before


def test_a_modules_hooks_and_the_keywords_of_its_call():
    module, seen = nn.Identity(), []

    def hook(*_):
        seen.append(list(torch_private.keywords_of_call(sys._getframe(1))))

    with nn.modules.module.register_module_forward_pre_hook(hook):
        assert hook in torch_private.global_forward_pre_hooks().values()
        module(input=0)
    module.register_forward_hook(hook), module.register_full_backward_hook(hook)
    assert seen == [["input"]]
    assert torch_private.forward_hooks(module)[1] and torch_private.backward_hooks(module)[1]
    weight = torch.ones(1, requires_grad=True)
    with weight.register_hook(hook):
        assert torch_private.has_hooks(weight)


def test_a_cast_reaches_the_dispatcher_as_one_kernel():
    seen = []

    class Watching(torch_private.DispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **(kwargs or {}))

    x = torch.ones(2)
    with Watching():
        x.half()
    assert seen == [torch_private.to_copy]


def test_the_switches_that_a_dry_run_reads():
    before = torch_private.attention_order()
    assert not torch_private.any_autocast()
    with torch.autocast("cpu"), sdpa_kernel([SDPBackend.MATH], set_priority=True):
        assert torch_private.any_autocast() and torch_private.attention_order() != before


def test_what_a_mode_sees_of_no_grad_and_record_function():
    seen = set()

    class Spy(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            seen.add(func)
            return func(*args, **(kwargs or {}))

    with Spy(), torch.no_grad(), torch.profiler.record_function("block"):
        pass
    assert seen == set(torch_private.BOOKKEEPING)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="a process for each name would take minutes")
def test_a_missing_name_costs_only_the_route_that_needs_it(tmp_path):
    names = list(dict.fromkeys(torch_private.NAMES))
    program = [sys.executable, "-m", "tests.interpreter.without_a_name", tmp_path, *names]
    output = subprocess.run(program, check=True, capture_output=True, text=True).stdout
    outcomes = dict(zip(names, map(json.loads, output.splitlines()), strict=True))
    metered = outcomes.pop("utils._python_dispatch.TorchDispatchMode").values()  # every route is
    assert all(own == "right" or "has no `torch.utils._python_dispatch" in own for own in metered)
    assert {name: own for name, own in outcomes.items() if set(own.values()) != {"right"}} == {}


def test_no_call_runs_torchscript():
    program = """
import torch, functional_grads as fg
model, x = torch.nn.Linear(3, 2), torch.ones(2, 3)
fg.per_sample_grad(lambda x: model(x).sum())(x), fg.pixel_jacobian(lambda a: x * a)(torch.ones(()))
assert torch._C._last_executed_optimized_graph() is None
"""
    subprocess.run([sys.executable, "-c", program], check=True)
