"""What we rely on from each private torch API, so that a release which changes one fails here."""

import re
from collections import OrderedDict
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

from functional_grads import private


def test_no_other_module_reaches_into_torch():
    reach = re.compile(r"\btorch(\.\w+)*\._[a-zA-Z]|from torch\S* import _|from torch\S*\._")
    for path in Path(private.__file__).parent.rglob("*.py"):
        assert path.name == "private.py" or not reach.search(path.read_text("utf-8")), path


def test_a_vmap_level_can_be_opened_left_and_closed():
    x = torch.arange(6.0).view(3, 2)
    assert private.transform_level() is None and private.level_of(x) == -1
    level = private.enter_vmap(3, "error")
    try:
        hidden = private.add_batch_axis(x, 0, level)
        assert (
            hidden.shape == (2,) and private.level_of(hidden) == private.transform_level() == level
        )
        sums, axis = private.split_batch_axis(hidden.sum(), level)
        assert private.split_batch_axis(x, level)[1] is None and private.innermost(hidden) is x
        with pytest.raises(RuntimeError, match="randomness"):
            torch.rand(1)
        for way_out in (private.OneLevelDown(), private.outside_transforms()):
            with way_out:
                assert private.level_of(torch.rand(1)) == -1
    finally:
        private.exit_vmap()
    assert (sums.tolist(), axis, private.transform_level()) == ([1, 5, 9], 0, None)


def test_forward_ad_active():
    with forward_ad.dual_level():
        assert private.forward_ad_active()
    assert not private.forward_ad_active()


def test_make_dual_carries_a_tangent():
    with forward_ad.dual_level():
        square = private.make_dual(torch.tensor(3.0), torch.tensor(1.0)) ** 2
        assert forward_ad.unpack_dual(square).tangent == 6


def test_storages_views_and_versions():
    x = torch.ones(4)
    assert private.storage_id(x) == private.storage_id(x[1:]) != private.storage_id(x.clone())
    assert private.storage_id(x.to_sparse()) == 0
    assert private.base_of(x[1:]) is x and private.base_of(x) is None
    before = private.version_of(x)
    assert private.version_of(x.add_(1)) > before


def test_nodes():
    class Twice(torch.autograd.Function):
        forward = backward = staticmethod(lambda ctx, x: 2 * x)

    old = torch.ones(1, requires_grad=True).sin()
    now = private.next_node_number()
    new = Twice.apply(old)
    assert private.node_number(old.grad_fn) < now <= private.node_number(new.grad_fn)
    assert private.function_of(new.grad_fn) is Twice and private.function_of(old.grad_fn) is None


def test_function_modes_can_be_hidden_from():
    seen = []

    class Spy(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **(kwargs or {}))

    x = torch.ones(1)
    with Spy():
        with private.without_function_modes():
            torch.sin(x)
        torch.cos(x)
    assert seen == [torch.cos]


def test_a_dispatch_mode_sees_named_arguments_and_can_record_a_graph():
    seen = []

    class Spy(private.DispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            with private.autograd_below_dispatch():
                graph = torch.ones(1, requires_grad=True).sin().grad_fn
            seen.append((list(private.named_arguments(func, args, {})), graph is not None))
            return func(*args)

    x = torch.ones(1)
    with Spy():
        assert private.dispatch_mode_active()
        x * x
    assert seen == [(["self", "other"], True)] and not private.dispatch_mode_active()


def test_the_compiler_can_be_seen_and_held_off():
    graphs = []
    double = torch.compile(lambda x: 2 * x, backend=lambda graph, _: graphs.append(graph) or graph)
    assert private.compiler_loaded() and not private.compiler_is_watching()
    with private.eager_compiled_code():
        double(torch.ones(1))
    assert not graphs
    double(torch.ones(1))
    assert graphs


def test_registered_containers():
    split, join = private.registered_container(OrderedDict)
    assert join(*split(OrderedDict(a=1))) == OrderedDict(a=1)
    assert private.registered_container(set) is None


def test_slots_and_parameters():
    module, stand_in = nn.BatchNorm1d(2), torch.ones(2)
    parameters, buffers = private.tensor_slots(module)
    parameters["weight"] = buffers["running_var"] = stand_in
    assert module.weight is module.running_var is stand_in
    assert isinstance(module, private.BatchNorm) and not isinstance(stand_in, nn.Parameter)
    private.pass_for_parameter(stand_in)
    assert isinstance(stand_in, nn.Parameter)


def hooked(x):
    module = nn.Tanh()
    module.register_full_backward_hook(lambda *_: None)
    return module(x)


@pytest.mark.parametrize(
    ("place", "use"),
    [
        (private.MODULE_CALL, nn.Tanh()),
        (private.BACKWARD_HOOK, hooked),
        (private.CHECKPOINT_STEPS, lambda x: checkpoint(torch.sin, x, use_reentrant=False)),
    ],
)
def test_the_places_that_we_intercept_are_passed_through(place, use, monkeypatch):
    monkeypatch.setattr(*place, lambda *_, **__: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        use(torch.ones(1, requires_grad=True))


def test_a_tensor_without_storage():
    class Blank(torch.Tensor):
        __torch_dispatch__ = classmethod(lambda *_: NotImplemented)

    blank = private.without_storage(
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
        assert len(private.parametrization_cache()) == 1
    assert {private.weight_norm, private.pack_sequences} <= seen
    assert private.cond(True, torch.sin, torch.cos, (torch.zeros(1),)) == 0


def test_what_cdist_saves():
    x, y = torch.ones(2, 3, requires_grad=True), torch.zeros(4, 3)
    distances = torch.cdist(x, y, p=1)
    assert type(distances.grad_fn).__name__ == "CdistBackward0"
    torch.testing.assert_close(private.saved_by_cdist(distances.grad_fn), (x, y, 1.0, distances))


def test_whose_hooks_pack_saved_tensors():
    assert not private.packs_saved_tensors()
    with torch.autograd.graph.save_on_cpu():
        assert not private.packs_saved_tensors()
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.half, torch.Tensor.float):
        assert private.packs_saved_tensors()


def test_which_arguments_an_operator_writes_to():
    assert private.written_arguments(torch.ops.aten.add_.Tensor) == [(0, "self")]
    assert (
        private.written_arguments(torch.ops.aten.sin) == private.written_arguments(torch.sin) == []
    )


def test_which_nodes_a_backward_pass_will_run():
    x, y, seen = torch.ones((), requires_grad=True), torch.ones((), requires_grad=True), []
    total = (branch := x.sin()) * y
    total.register_hook(lambda _: seen.append(private.will_run(branch.grad_fn)))
    for wanted in (x, y):
        torch.autograd.grad(total, wanted, retain_graph=True)
    assert seen == [True, False]


def test_memory_that_numpy_can_reach():
    tensor = torch.ones(2)
    assert not private.is_lent(tensor)
    assert private.is_lent(torch.from_numpy(tensor.numpy())) and private.is_lent(tensor)


def test_cdist_backward():
    x, origin = torch.tensor([[3.0, 4.0]]), torch.zeros(1, 2)
    slopes = private.cdist_backward(torch.ones(1, 1), x, origin, 2.0, torch.cdist(x, origin))
    torch.testing.assert_close(slopes, x / 5)


@pytest.mark.filterwarnings("ignore:.*torch.jit", "ignore::torch.jit.TracerWarning")
def test_script_calls():
    script = torch.jit.trace(nn.Embedding(3, 2, padding_idx=1), torch.tensor([0]))
    ((kind, arguments),) = private.script_calls(script, ("aten::embedding",))
    assert (kind, arguments[:3]) == ("aten::embedding", [..., ..., 1])
