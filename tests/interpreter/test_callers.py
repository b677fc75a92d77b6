"""Who calls, and from where: wrappers, threads, and torch's global switches."""

import contextlib
import copy
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn

import functional_grads as fg
from tests.models.awkward import build
from tests.support import assert_matches, loop_rows
from tests.support.tasks import sample_rows
from tests.support.trials import per_sample


def loss_of(net, x):
    return net(x).sin().sum()


def transform_of(model, **options):
    f, params = fg.make_pure(model)
    return fg.per_sample_grad(lambda p, x: loss_of(partial(f, p), x), **options), params


def mlp(device):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 2))
    return model.to(device), torch.randn(3, 4, device=device)


CONTEXTS = {
    "no_grad": torch.no_grad,
    "inference_mode": torch.inference_mode,
    "meta as default device": lambda: torch.device("meta"),
    "anomaly detection": lambda: torch.autograd.set_detect_anomaly(True),
    "saved tensor hooks": torch.autograd.graph.save_on_cpu,
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "name", ["reused", "gru", "branch_where_samples_differ", "numpy_inside_no_grad"]
)
@pytest.mark.parametrize("context", CONTEXTS)
def test_caller_inside(context, name, device):
    task = build(name, device)

    def everything():
        x = task.signal.clone()  # under inference mode, an inference tensor
        return [
            per_sample(task)[0](fg.make_pure(task.model)[1], x),
            per_sample(task, fg.reduce.clipped_sum(1.0))[0](fg.make_pure(task.model)[1], x),
            fg.pixel_jacobian(task.model, pixels=fg.at[0, 1], mode="reverse")(x),
            fg.pixel_jacobian(lambda t: task.model(x * t))(x.new_ones(())),
            fg.input_patch_grad(task.model, fg.at[:, :2])(x),
        ]

    expected = everything()
    assert_matches(expected[0], sample_rows(partial(build, name, device)))
    with CONTEXTS[context]():
        actual = everything()
    assert_matches(actual, expected)


def test_model_made_inside_inference_mode(device):
    expected = loop_rows(mlp(device)[0], loss_of, mlp(device)[1])
    with torch.inference_mode():
        model, x = mlp(device)
        transform, params = transform_of(model)
        assert_matches(transform(params, x), expected)


def test_set_default_device(device):
    task = build("lstm", device)
    transform, args = per_sample(task)
    torch.set_default_device("meta")
    try:
        actual = transform(*args)
    finally:
        torch.set_default_device(None)
    assert_matches(actual, sample_rows(partial(build, "lstm", device)))


@pytest.mark.parametrize("name", ["spectral_norm", "gradient_reversal", "python_state"])
def test_threads_on_one_model(name, device):
    task = build(name, device)
    transform, (params, x) = per_sample(task, chunk_size=1)
    calls = [
        partial(transform, {k: p * (1 + i / 8) for k, p in params.items()}, x) for i in range(6)
    ]
    calls += [partial(fg.input_patch_grad(task.model, fg.at[:, i]), x) for i in range(3)]
    expected = [call() for call in calls]
    with ThreadPoolExecutor(4) as pool:
        assert_matches(list(pool.map(lambda call: call(), calls * 2)), expected * 2)


@contextlib.contextmanager
def process_group(folder):
    store = dist.FileStore(str(folder / "store"), 1)
    dist.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        yield
    finally:
        dist.destroy_process_group()


def test_distributed_data_parallel_between_training_steps(tmp_path, device):
    model, x = mlp(device)
    twin = copy.deepcopy(model)
    expected = {f"module.{name}": g for name, g in loop_rows(model, loss_of, x).items()}
    with process_group(tmp_path):
        wrapped = nn.parallel.DistributedDataParallel(model)
        transform, params = transform_of(wrapped)
        for _ in range(2):
            loss_of(wrapped, x).backward()
            loss_of(twin, x).backward()
            assert_matches(transform(params, x), expected)
            patch = fg.input_patch_grad(wrapped, fg.at[:, :2])(x)
            assert_matches(patch, torch.func.grad(lambda x: twin(x).sum())(x)[:, :2])
        assert fg.explain(transform)(params, x).route != "loop"
    assert_matches([p.grad for p in model.parameters()], [p.grad for p in twin.parameters()])


def test_compiled_module_stays_compiled(device):
    model, x = mlp(device)
    runs = []

    def backend(graph, _):
        return lambda *args: runs.append(1) or graph(*args)

    torch.compiler.reset()
    compiled = torch.compile(model, backend=backend)
    transform, params = transform_of(compiled)
    rows = transform(params, x)
    assert_matches(list(rows.values()), list(loop_rows(model, loss_of, x).values()))
    runs.clear()
    compiled(x)
    assert runs == [1]


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("warm_ups", [0, 3])
def test_scripted_module_in_forward_mode_and_then_per_sample(warm_ups, device):
    model, x = mlp(device)
    scripted = torch.jit.script(copy.deepcopy(model))
    for _ in range(warm_ups):
        scripted(x).sum().backward()
    jacobian = fg.pixel_jacobian(lambda t: scripted(x * t))(x.new_ones(()))
    assert_matches(jacobian, torch.func.jacrev(lambda t: model(x * t))(x.new_ones(())))
    transform, params = transform_of(scripted)
    assert_matches(transform(params, x), loop_rows(model, loss_of, x))


def test_time_major_batch(device):
    model, x = nn.GRU(4, 3).to(device), torch.randn(5, 3, 4, device=device)
    f, params = fg.make_pure(model)
    transform = fg.per_sample_grad(lambda p, x: f(p, x)[0].sin().sum(), in_dims=(None, 1))
    expected = loop_rows(model, lambda m, x: m(x.transpose(0, 1))[0].sin().sum(), x.transpose(0, 1))
    assert_matches(transform(params, x), expected)
    assert fg.explain(transform)(params, x).route != "loop"


def test_lazy_module_is_refused_and_left_lazy(device):
    model, x = nn.LazyLinear(2, device=device), torch.randn(3, 4, device=device)
    with pytest.raises(ValueError, match=r"lazy.*example batch"):
        fg.make_pure(model)
    with pytest.raises(ValueError, match=r"lazy.*example batch"):
        fg.input_patch_grad(model, fg.at[:, :2])(x)
    assert model.has_uninitialized_params()
    model(x)
    transform, params = transform_of(model)
    assert_matches(transform(params, x), loop_rows(model, loss_of, x))


@pytest.mark.parametrize("kind", [ZeroDivisionError, KeyboardInterrupt])
def test_error_in_the_model_surfaces_and_leaves_nothing_behind(kind, device):
    task = build("spectral_norm_hook", device)
    before = [torch.autograd.Function.apply, nn.Module._call_impl, torch.get_rng_state().tolist()]

    def fail(*_):
        raise kind("mine")

    handle = task.model.b.register_forward_hook(fail)
    transform, args = per_sample(task)
    with pytest.raises(kind, match="mine"):
        transform(*args)
    handle.remove()
    assert before == [
        torch.autograd.Function.apply,
        nn.Module._call_impl,
        torch.get_rng_state().tolist(),
    ]
    assert_matches(transform(*args), sample_rows(partial(build, "spectral_norm_hook", device)))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("name", "cause"),
    [("numpy_inside_no_grad", "numpy"), ("packed_sequences", "pack_padded_sequence")],
)
def test_explain_names_what_forced_the_loop(name, cause, device):
    transform, args = per_sample(build(name, device))
    plan = fg.explain(transform)(*args)
    assert plan.route == "loop"
    assert cause in str(plan)


@pytest.mark.parametrize("name", ["channels_last", "embedding_padding_idx", "lstm"])
def test_empty_batch(name, device):
    transform, (params, x) = per_sample(build(name, device), chunk_size=2)
    shapes = {key: g.shape for key, g in transform(params, x[:0]).items()}
    assert shapes == {key: (0, *p.shape) for key, p in params.items()}


@pytest.mark.filterwarnings("ignore:.*one row at a time")
def test_a_write_through_numpy_does_not_reach_the_callers_weights():
    class Halving(nn.Linear):
        def forward(self, x):
            self.weight.detach().numpy()[0] *= 0.5
            return super().forward(x)

    model = Halving(3, 1)
    before = model.weight.detach().clone()
    rows = fg.per_sample_grad(model)(torch.ones(2, 3))
    assert_matches(rows, before.expand(2, 3) / 2)
    assert torch.equal(model.weight, before)
