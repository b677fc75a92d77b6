"""What each rank checks of sharded and tensor-parallel models; `test_sharding.py` starts it."""

import copy
import shutil
import sys
import tempfile
from contextlib import nullcontext
from datetime import timedelta
from itertools import cycle

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import (
    CPUOffloadPolicy,
    MixedPrecisionPolicy,
    fully_shard,
    register_fsdp_forward_method,
)
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.checkpoint import checkpoint

import functional_grads as fg
from functional_grads import trees
from tests.engine.test_groups import by_group
from tests.reduce.test_clipping import RULES, clipped
from tests.reduce.test_reductions import every_reduction, from_rows
from tests.support import assert_matches, flat_rows, loop_jacobian, loop_rows

CHECKS = []
TOTALS = ("sum", "clipped", "moments")


def check(function):
    CHECKS.append(function)
    return function


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(6), nn.Linear(6, 7), nn.Linear(7, 6)
        self.gain = nn.Parameter(torch.randn(1))  # one rank's shard is empty

    def forward(self, x):
        return x + self.gain * self.down(self.up(self.norm(x)).tanh())


class Net(nn.Module):
    """With `branches`, the first token picks the blocks, and their order."""

    def __init__(self, branches=False, checkpoints=False):
        super().__init__()
        self.branches, self.checkpoints = branches, checkpoints
        self.embed, self.head = nn.Embedding(9, 6), nn.Linear(6, 9)
        self.blocks = nn.ModuleList(Block() for _ in range(2))
        self.head.weight = self.embed.weight

    def encode(self, ids):
        x = self.embed(ids)
        for n in [(1, 0), (1,), (0, 1, 0)][int(ids[0, 0]) % 3] if self.branches else (0, 1):
            block = self.blocks[n]
            x = checkpoint(block, x, use_reentrant=False) if self.checkpoints else block(x)
        return x

    def forward(self, ids):
        return self.head(self.encode(ids)).clone()


def loss_of(net, ids):
    return F.cross_entropy(net(ids).mT, ids.flip(1))


def whole(tree):
    return trees.map_tensors(lambda t: t.full_tensor() if isinstance(t, DTensor) else t, tree)


def assert_shards(found, expected, params, tolerance=None):
    """Each tree of `found` has this rank's shards of `expected`, placed as the weights are."""
    like = cycle(params.values())
    for ours, theirs, weight in zip(
        trees.tensors(found), trees.tensors(expected), like, strict=False
    ):
        assert (ours.shape, ours.placements) == (weight.shape, weight.placements)
        shard = distribute_tensor(
            theirs.detach(), weight.device_mesh, weight.placements, src_data_rank=None
        )
        assert_matches((ours.to_local(), theirs), (shard.to_local(), theirs), tolerance)


class Task:
    """A sharded model, its plain twin, and 7 samples of which rank 0 has `cut`."""

    def __init__(self, cut=4, twin=None, select=None, shape=(2,), **options):
        torch.manual_seed(0)
        self.twin = twin or Net()
        if "mp_policy" not in options:
            self.twin.double()
        self.model = copy.deepcopy(self.twin.to(DEVICE))
        mesh = init_device_mesh(DEVICE.type, shape, mesh_dim_names=("copy", "shard")[-len(shape) :])
        for module in (*self.model.blocks, self.model):
            fully_shard(module, mesh=mesh, **options)
        self.f, self.params = fg.make_pure(self.model, select=select)
        self.ids = torch.randint(9, (7, 4)).to(DEVICE)
        self.mine = slice(cut, 7) if RANK else slice(0, cut)

    def loss(self, params, ids):
        return loss_of(lambda ids: self.f(params, ids), ids)

    def rows(self):
        rows = loop_rows(self.twin, loss_of, self.ids)
        return {name: rows[name] for name in self.params}

    def __call__(self, reduce, **options):
        transform = fg.per_sample_grad(self.loss, reduce=reduce, **options)
        return transform(self.params, self.ids[self.mine])

    def assert_right(self, keys=("norm", "clipped"), **options):
        """Totals are over both ranks, and the rest is for this rank's own rows."""
        rows, weights = self.rows(), torch.linspace(-1, 2, 7, dtype=torch.float64, device=DEVICE)
        limit = flat_rows(rows).norm(dim=1).median().item()
        plain = {name: self.twin.get_parameter(name).detach() for name in self.params}
        reduce = every_reduction(plain, weights[self.mine], limit)[1]
        reduce["dot"] = fg.reduce.dot(self.params)
        found = self({key: reduce[key] for key in keys or reduce}, **options)
        for key, expected in from_rows(rows, (7,), plain, weights, limit).items():
            if key in found and key in TOTALS:
                assert_shards(found[key], expected, self.params)
            elif key in found:
                expected = trees.map_tensors(lambda t: t[self.mine], expected)
                expected = expected[:, self.mine] if key == "gram" else expected
                assert_matches({key: found[key]}, {key: expected})

    def assert_trains(self):
        """An ordinary step, which leaves both models with the same new weights."""
        for model in (self.model, self.twin):
            loss_of(model, self.ids[:1]).backward()
            torch.optim.SGD(model.parameters(), 0.1).step()
            model.zero_grad()
        weights = dict(self.model.named_parameters())
        assert_shards(weights, list(self.twin.parameters()), weights)


@check
def ranks_bring_any_number_of_samples_and_their_own_chunk_sizes():
    Task(5).assert_right(None, chunk_size=(3, "auto")[RANK])
    Task(0).assert_right(("rows", "moments"))
    Task(7).assert_right(chunk_size=(4, None)[RANK])


@check
def totals_of_other_shapes_are_over_both_ranks():
    task = Task()
    (f, params), reduce = fg.make_pure(task.twin), fg.reduce.kronecker()
    alone = fg.per_sample_grad(lambda p, ids: loss_of(lambda ids: f(p, ids), ids), reduce=reduce)
    assert_matches(task(reduce, chunk_size=3).factors, alone(params, task.ids).factors)


@check
def rows_come_from_factors():
    task = Task()
    transform = fg.per_sample_grad(task.loss, reduce=fg.reduce.clipped_sum(1.0))
    plan = fg.explain(transform)(task.params, task.ids[task.mine])
    assert plan.route == "factored" and "14 of 16 leaves" in plan.why, plan
    assert fg.check(transform)(task.params, task.ids[task.mine]).ok


@check
def a_model_in_any_state():
    for options in ({}, {"reshard_after_forward": False}):
        task = Task(**options)
        task.assert_trains()
        with torch.no_grad():
            task.model(task.ids)
        if options:
            task.f, task.params = fg.make_pure(task.model)
        task.assert_right()
        task.assert_trains()


@check
def a_private_step_between_validation_passes():
    task, bounds = Task(), {"blocks.0.*": 0.3, "blocks.1.*": 0.2, "[eh]*": 0.5}
    optimisers = [torch.optim.Adam(model.parameters(), 0.1) for model in (task.model, task.twin)]
    for _ in range(2):
        with torch.no_grad():
            assert_matches(task.model(task.ids), task.twin(task.ids))
        found = task(fg.reduce.clipped_sum(bounds, rule="normalize"), chunk_size=2)
        totals = found, clipped(task.rows(), bounds, RULES["normalize"][1])
        for model, total, optimiser in zip(
            (task.model, task.twin), totals, optimisers, strict=True
        ):
            for name, p in model.named_parameters():
                p.grad = total[name]
            optimiser.step()
    assert_shards(task.params, list(task.twin.parameters()), task.params)


@check
def the_given_weights_are_used():
    task = Task()
    task.params = {name: p * 0.5 for name, p in task.params.items()}
    for p in task.twin.parameters():
        p.data *= 0.5
    task.assert_right()


@check
def ranks_take_different_branches():
    Task(4, Net(branches=True)).assert_right()


@check
def one_rank_steps_down_after_it_has_sent_some_rows():
    task = Task(6, Net(branches=True))
    task.ids[:, 0] = torch.tensor([0, 0, 0, 1, 1, 1, 0])
    inner = task.loss

    def loss(params, ids):
        if ids[0, 0] == 1:
            with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda t: t):
                return inner(params, ids)
        return inner(params, ids)

    task.loss = loss
    with nullcontext() if RANK else pytest.warns(UserWarning, match="one row at a time"):
        task.assert_right(chunk_size=None)


@check
def frozen_weights_checkpoints_and_other_placements():
    Task(0, select="*.up.*").assert_right()
    Task(twin=Net(checkpoints=True)).assert_right()
    Task(shard_placement_fn=lambda p: Shard(1) if p.shape[1:] == (6,) else None).assert_right()
    for shape in ((2, 1), (1, 2)):
        Task(shape=shape).assert_right()


@check
def blocks_on_other_meshes():
    x = torch.randn(2, 3, 6, dtype=torch.float64).to(DEVICE)[RANK, RANK:]
    both = init_device_mesh(DEVICE.type, (2, 1), mesh_dim_names=("experts", "data"))
    for mesh in both, both["data"]:
        torch.manual_seed(0)
        twin = nn.Sequential(Block(), Block()).to(DEVICE, torch.float64)
        twin[1].up.bias.data += RANK * (mesh is not both)  # each rank has an expert of its own
        model = copy.deepcopy(twin)
        fully_shard(model[1], mesh=mesh)
        fully_shard(model, mesh=init_device_mesh(DEVICE.type, (2,)))
        rows = loop_rows(twin, lambda m, x: m(x).sin().sum(), x)

        def run(reduce, select=None, model=model):
            f, params = fg.make_pure(model, select=select)
            return fg.per_sample_grad(lambda p, x: f(p, x).sin().sum(), reduce=reduce)(params, x)

        assert_matches(run(None), rows)
        if mesh is not both:
            with pytest.raises(ValueError, match="only a part of the ranks"):
                run(fg.reduce.sum())
        found = whole(run(fg.reduce.sum(), None if mesh is both else "0.*"))
        expected = {name: rows[name].sum(0) for name in found}
        for total in expected.values():
            dist.all_reduce(total)
        assert_matches(found, expected)


@check
def inputs_and_offloaded_shards_move_to_the_device():
    task = Task(offload_policy=CPUOffloadPolicy(pin_memory=False))
    assert_matches(task.f(task.params, task.ids.cpu()), task.twin(task.ids))
    task.loss = lambda params, ids: loss_of(lambda ids: task.f(params, ids.cpu()), ids)
    assert_matches(task(fg.reduce.norm()), flat_rows(task.rows()).norm(dim=1)[task.mine])


@check
def leaves_that_are_not_sharded_and_a_penalty_on_the_weights():
    task = Task(5)
    shift = torch.zeros(9, dtype=torch.float64, device=DEVICE)

    def loss(net, weights, shift, ids):
        penalty = sum(p.square().sum() for p in weights) * ids.sum()
        return loss_of(lambda ids: net(ids) + shift, ids) + 1e-3 * penalty

    def fn(params, shift, ids):
        return loss(lambda ids: task.f(params, ids), params.values(), shift, ids)

    transform = fg.per_sample_grad(fn, (0, 1), in_dims=(None, None, 0), reduce=fg.reduce.sum())
    found = transform(task.params, shift, task.ids[task.mine])
    rows = loop_rows(task.twin, lambda m, ids: loss(m, m.parameters(), shift, ids), task.ids)
    total = {name: own.sum(0) for name, own in rows.items()}
    of_shift = total["head.bias"] - 2e-3 * task.ids.sum().item() * task.twin.head.bias
    assert_matches(whole(found), (total, of_shift))


@check
def mixed_precision():
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    task, seen = Task(mp_policy=policy), set()
    for block in task.model.blocks:
        block.up.register_forward_hook(lambda _, args, out: seen.add(out.dtype))
    total = task(fg.reduce.clipped_sum(1.0))
    assert seen == {torch.bfloat16} and {t.dtype for t in total.values()} == {torch.float32}
    assert_shards(total, clipped(task.rows(), 1.0, RULES["clip"][1]), task.params, 0.15)
    task = Task(mp_policy=MixedPrecisionPolicy())
    with torch.autocast(DEVICE.type, torch.bfloat16):
        total = task(fg.reduce.clipped_sum(1.0))
    assert_shards(total, clipped(task.rows(), 1.0, RULES["clip"][1]), task.params, 0.15)


@check
def over_batches_merges_the_ranks_rows():
    task = Task()
    rows, weights = task.rows(), torch.ones(7, dtype=torch.float64, device=DEVICE)
    direction, reduce = every_reduction(dict(task.twin.named_parameters()), None, 2.0)
    expected = from_rows(rows, (7,), direction, weights, 2.0)
    reduce = {key: reduce[key] for key in ("norm", "gram", "clipped")}
    transform = fg.per_sample_grad(task.loss, reduce=reduce, chunk_size=None)
    batches = task.ids.split(3)
    for cut in (1, 0):
        mine = batches[cut:] if RANK else batches[:cut]
        found = fg.over_batches(transform, mine, group=dist.group.WORLD)(task.params)
        assert_shards(found["clipped"], expected["clipped"], task.params)
        assert_matches((found["norm"], found["gram"]), (expected["norm"], expected["gram"]))
    found = fg.over_batches(transform, batches[1:] if RANK else batches[:1])(task.params)
    assert_shards(found["clipped"], expected["clipped"], task.params)
    assert_matches(found["norm"], expected["norm"][3:] if RANK else expected["norm"][:3])


@check
def stored_and_compiled():
    task, path = Task(), [tempfile.mkdtemp() if not RANK else None]
    dist.broadcast_object_list(path)
    norms, batches = flat_rows(task.rows()).norm(dim=1), [task.ids[task.mine]]
    transform = fg.per_sample_grad(task.loss, reduce=fg.reduce.norm(), chunk_size=None)
    options = {"group": dist.group.WORLD, "store": f"{path[0]}/norms"}
    for _ in range(2):
        assert_matches(fg.over_batches(transform, batches, **options)(task.params), norms)
    with pytest.raises(ValueError, match="other weights"):
        fg.over_batches(transform, batches, **options)({n: p + 1 for n, p in task.params.items()})
    with pytest.raises(ValueError, match="`store` cannot keep a sum"):
        total = fg.per_sample_grad(task.loss, reduce=fg.reduce.sum())
        fg.over_batches(total, batches, **options)(task.params)
    if not RANK:
        shutil.rmtree(path[0])
    with pytest.warns(UserWarning, match="eager"):
        assert_matches(fg.compile(transform)(task.params, *batches), norms[task.mine])


@check
def a_model_that_is_the_function():
    torch.manual_seed(0)
    twin = nn.Sequential(Block(), nn.Linear(6, 1)).to(DEVICE, torch.float64)
    model = fully_shard(copy.deepcopy(twin), mesh=init_device_mesh(DEVICE.type, (2,)))
    x = torch.randn(1 + RANK, 6, dtype=torch.float64).to(DEVICE)
    expected = torch.func.grad(lambda x: twin(x).sum())(x)
    assert_matches(fg.per_sample_grad(model)(x), expected)
    assert_matches(fg.pixel_jacobian(model)(x).sum((0, 1)), expected)


@check
def groups_stay_on_one_rank():
    task, users = Task(), torch.tensor([5, 1, 5, 5, 3, 2, 3])
    reduce = fg.reduce.clipped_sum(1.0)
    found = task(reduce, groups=users[task.mine], chunk_size=2)
    assert_matches(whole(found), clipped(by_group(task.rows(), users), 1.0, RULES["clip"][1]))
    users[5] = 1
    with pytest.raises(ValueError, match="id 1 comes again in another rank"):
        task(reduce, groups=users[task.mine])
    transform = fg.per_sample_grad(task.loss, reduce=reduce, groups=users[task.mine])
    with pytest.raises(ValueError, match="id 1 comes again in another rank"):
        fg.over_batches(transform, [task.ids[task.mine]], group=dist.group.WORLD)(task.params)


@check
def streams_pixels_and_plain_calls():
    task = Task(5)
    register_fsdp_forward_method(task.model, "encode")
    flat, mine = flat_rows(task.rows())[task.mine], task.ids[task.mine]
    transform = fg.per_sample_grad(task.loss, reduce=fg.reduce.flat(), chunk_size=2)
    assert_matches(torch.cat([part for _, part in fg.stream(transform)(task.params, mine)]), flat)
    for span, part in fg.stream(transform)(task.params, mine):
        assert_matches(part, flat[span])
        if not RANK:
            break
    metric = {name: torch.full_like(p, 2) for name, p in task.params.items()}
    with torch.inference_mode():
        products = fg.cross_gram(transform, metric=metric)(*[(task.params, mine)] * 2)
    assert_matches(products, 2 * flat @ flat.T)

    out = task.twin.encode(mine[:1])[:, :2, :3]
    rows = loop_jacobian(out, dict(task.twin.named_parameters()))
    found = fg.pixel_jacobian(lambda p, ids: task.f.method("encode")(p, ids)[:, :2, :3])
    assert_matches(found(task.params, mine[:1]), rows)

    assert_matches(task.f(task.params, mine), task.twin(mine))
    trained = fg.make_pure(task.model, detach=False)[1]
    grads = torch.autograd.grad(task.loss(trained, task.ids[RANK, None]), list(trained.values()))
    assert_matches(whole(grads), [own[:2].mean(0) for own in task.rows().values()])
    task.assert_trains()


@check
def an_error_on_one_rank_raises_on_both():
    task = Task()
    reduce, good = fg.reduce.clipped_sum(1.0), task.loss

    def failing(params, ids):
        loss = good(params, ids)
        if RANK and ids.equal(task.ids[6:]):
            raise OSError("the disk is gone")
        return loss

    task.loss = failing
    with pytest.raises(OSError if RANK else RuntimeError, match="the disk is gone"):
        task(reduce, chunk_size=1)
    transform = fg.per_sample_grad(failing, reduce=reduce)
    with pytest.raises(OSError if RANK else RuntimeError, match="the disk is gone"):
        fg.over_batches(transform, task.ids[task.mine].split(1), group=dist.group.WORLD)(
            task.params
        )
    task.loss = good
    with pytest.raises(RuntimeError if RANK else ValueError, match="`groups` has the shape"):
        task(reduce, groups=[0, 1, 2])
    with pytest.raises(ValueError, match="the same call on every rank"):
        task(reduce if RANK else fg.reduce.norm())
    task.assert_right()
    task.assert_trains()


@check
def what_cannot_work_is_refused():
    task = Task()
    x = torch.ones(2, 1, dtype=torch.float64, device=DEVICE)
    for net in (task.model, lambda ids: task.f(task.params, ids)):
        with pytest.raises(ValueError, match="pass `params` to the transform"):
            fg.per_sample_grad(lambda x, net=net: x * loss_of(net, task.ids))(x)
    with pytest.warns(UserWarning, match="module's own weights in the block of `embed"):
        fg.per_sample_grad(lambda p, ids: task.loss(p, ids) + task.model.head.bias.sum())(
            task.params, task.ids
        )
    task.params = dict(task.model.named_parameters())
    found = task({"norm": fg.reduce.norm(), "sum": fg.reduce.sum()})
    assert_matches(whole(found["sum"]), {name: own.sum(0) for name, own in task.rows().items()})
    with pytest.raises(RuntimeError, match="cannot be differentiated"):
        found["norm"].sum().backward()
    task.assert_trains()


@check
def tensor_parallel_weights():
    torch.manual_seed(0)
    layers = nn.LayerNorm(5), nn.Linear(5, 8), nn.Tanh(), nn.Linear(8, 3)
    twin, x = (
        nn.Sequential(*layers).to(DEVICE, torch.float64),
        torch.randn(4, 5).to(DEVICE).double(),
    )
    plan = {"1": ColwiseParallel(), "3": RowwiseParallel()}
    model = parallelize_module(copy.deepcopy(twin), init_device_mesh(DEVICE.type, (2,)), plan)
    f, params = fg.make_pure(model)
    rows, weights = loop_rows(twin, lambda m, x: m(x).sin().sum(), x), x[:, 0]
    reduce = every_reduction(whole(params), weights, 1.0)[1] | {"dot": fg.reduce.dot(params)}
    transform = fg.per_sample_grad(lambda p, x: f(p, x).sin().sum(), reduce=reduce)
    with pytest.warns(UserWarning, match="DTensors"), torch.inference_mode():
        found = transform(params, x)
    assert_matches(whole(found), from_rows(rows, (4,), whole(params), weights, 1.0))
    report = fg.check(transform)(params, x)
    assert report.ok and report.adds_up
    for name, p in model.named_parameters():
        p.grad = found["clipped"][name]
    torch.optim.Adam(model.parameters()).step()

    mesh = init_device_mesh(DEVICE.type, (1, 2), mesh_dim_names=("data", "tensor"))
    both = fully_shard(parallelize_module(twin, mesh["tensor"], plan), mesh=mesh["data"])
    with pytest.raises(ValueError, match="both sharded by fully_shard and tensor-parallel"):
        fg.make_pure(both)


if __name__ == "__main__":
    backend, kind, *chosen = sys.argv[1:]
    dist.init_process_group(backend, timeout=timedelta(seconds=60))
    RANK = dist.get_rank()
    DEVICE = torch.device(kind, RANK) if kind == "cuda" else torch.device(kind)
    for function in CHECKS:
        if not chosen or any(word in function.__name__ for word in chosen):
            torch.manual_seed(0)
            function()
            print(function.__name__, "passed", flush=True)
    dist.destroy_process_group()
    print("all checks passed")
