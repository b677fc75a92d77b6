"""What each rank checks; `test_batches.py` starts it with torchrun."""

import sys
from pathlib import Path

import optree
import pytest
import torch
import torch.distributed as dist

import functional_grads as fg
from tests.datasets.common import Interrupted, contents, until
from tests.support import assert_matches, flat_rows
from tests.support.classifier import classifier, reductions


def check_stores(folder, transform, task, batches, expected):
    rank, size, world = dist.get_rank(), dist.get_world_size(), dist.group.WORLD

    def run(batches, path):
        return fg.over_batches(transform, batches, group=world, store=path)(task.params)

    expected = optree.tree_map(torch.Tensor.cpu, expected)
    for cut in (2, 0, 4):
        mine = batches if size == 1 else batches[cut:] if rank else batches[:cut]
        path = Path(folder, f"cut-{cut}")
        with pytest.raises((Interrupted, RuntimeError)):
            run(until(mine, 1) if mine else [], path)
        with pytest.raises(ValueError, match=f"unfinished: it holds {size if cut == 2 else 1} "):
            fg.load(path)
        before = contents(path)
        last = rank == (0 if cut == 4 else size - 1)
        with pytest.raises(ValueError if last else RuntimeError, match="batch 0 differs"):
            run(mine[::-1] if last else mine, path)
        assert contents(path) == before
        dist.barrier()
        for found in (run(mine, path), run(mine, path), fg.load(path)):
            assert_matches(found, expected)

    if size > 1:
        with pytest.raises(ValueError, match="begun by 2 rank"):
            fg.over_batches(transform, batches, store=path)(task.params)
        with pytest.raises(ValueError if rank else RuntimeError, match="the same `store`"):
            run(batches, Path(folder, f"own-{rank}"))


def check_groups(task):
    rank, size, world = dist.get_rank(), dist.get_world_size(), dist.group.WORLD
    ids = torch.tensor([5, 1, 5, 1, 9, 0, 0, 3, 3, 3, 3])
    transform = fg.per_sample_grad(
        lambda p, x, y, ids: task.loss(p, x, y), groups=lambda *args: args[3]
    )
    batches = list(zip(task.x.split([4, 7]), task.y.split([4, 7]), ids.split([4, 7]), strict=True))
    found = fg.over_batches(transform, batches[rank::size], group=world)(task.params)
    assert_matches(found, transform(*task.args, ids))
    if size > 1:
        with pytest.raises(ValueError, match="comes again in another rank"):
            fg.over_batches(transform, batches, group=world)(task.params)


def check_operators(task, batches):
    rank, size, world = dist.get_rank(), dist.get_world_size(), dist.group.WORLD
    hessian = fg.hessian_operator(task.loss)
    alone = fg.over_batches(hessian, batches)(task.params)
    v = torch.linspace(-1, 1, alone.shape[1]).to(task.x)
    for cut in (1, 0):
        mine = batches if size == 1 else batches[cut:] if rank else batches[:cut]
        H = fg.over_batches(hessian, mine, group=world)(task.params)
        assert_matches(H @ v, alone @ v)
        assert_matches(H.solve(v, 100.0), alone.solve(v, 100.0))
    with pytest.raises(RuntimeError, match="has no derivative"):
        (H @ v.clone().requires_grad_()).sum().backward()
    if size > 1:
        with pytest.raises(ValueError, match="different vectors"):
            H @ (v + rank)
        mine.reverse()
        with pytest.raises(ValueError if rank else RuntimeError, match="other data"):
            H @ v


def main(backend, kind, folder):
    dist.init_process_group(backend)
    rank, size, world = dist.get_rank(), dist.get_world_size(), dist.group.WORLD
    device = torch.device(kind, rank % torch.cuda.device_count()) if kind == "cuda" else "cpu"
    if kind == "cuda":
        torch.cuda.set_device(device)
    torch.manual_seed(0)
    task = classifier(11, device)
    batches = list(zip(task.x.split(3), task.y.split(3), strict=True))

    def with_loss(*args):
        return (task.loss(*args),) * 2

    transform = fg.per_sample_grad(with_loss, reduce=reductions(task.params), has_aux=True)
    expected = transform(*task.args)
    assert_matches(expected[0]["gram"], flat_rows(task.rows()) @ flat_rows(task.rows()).T)
    for cut in (1, 0, 4):  # uneven, and with none on either rank
        mine = batches if size == 1 else batches[cut:] if rank else batches[:cut]
        assert_matches(fg.over_batches(transform, mine, group=world)(task.params), expected)
    check_stores(folder, transform, task, batches, expected)
    check_groups(task)
    check_operators(task, batches)

    curvature = fg.per_sample_grad(task.loss, reduce=fg.reduce.kronecker())
    metric = fg.over_batches(curvature, batches[rank::size], group=world)(task.params)
    assert_matches(metric.factors, curvature(*task.args).factors)
    axes = [(name, axis) for name in ("block", "trace") for axis in (0, 1)]
    grams = {own: fg.reduce.gram(metric=metric.inverse(0.1), **dict([own])) for own in axes}
    products = fg.pixel_jacobian(task.f, in_dims=(None, 0), reduce=grams)
    own = [task.x] if size == 1 else task.x[4:].split(4) if rank else [task.x[:4]]
    found = fg.over_batches(products, own, group=world)(task.params)
    assert_matches(found, products(task.params, task.x))

    noisy = classifier(4, device, dropout=0.5)
    both = fg.per_sample_grad(noisy.loss, reduce={"f": fg.reduce.flat(), "g": fg.reduce.gram()})
    torch.manual_seed(rank)
    found = fg.over_batches(both, [(noisy.x, noisy.y)], group=world)(noisy.params)
    assert_matches(found["g"], found["f"] @ found["f"].T)

    def broken():
        yield batches[0]
        raise OSError("the disk is gone")

    last = rank == size - 1
    with pytest.raises(OSError if last else RuntimeError, match="the disk is gone"):
        fg.over_batches(transform, broken() if last else batches, group=world)(task.params)

    torch.manual_seed(0)
    trained = classifier(3, device, detach=False)
    norms = fg.per_sample_grad(trained.loss, reduce=fg.reduce.norm())
    merged = fg.over_batches(norms, [trained.args[1:]], group=world)(trained.params)
    with pytest.raises(RuntimeError, match="cannot be differentiated"):
        merged.sum().backward()

    if size > 1:
        own = {name: p + rank * (name == list(task.params)[1]) for name, p in task.params.items()}
        with pytest.raises(ValueError, match=f"different parameters.*{list(own)[1]}"):
            fg.over_batches(transform, batches, group=world)(own)

        # Only the last rank fails, and only once the results are merged.
        unsendable = fg.per_sample_grad(
            lambda *args: (task.loss(*args), (lambda: 0) if last else None), has_aux=True
        )
        with pytest.raises(AttributeError if last else RuntimeError, match="pickle"):
            fg.over_batches(unsendable, batches[:1], group=world)(task.params)

    dist.destroy_process_group()
    print("all checks passed")


if __name__ == "__main__":
    main(*sys.argv[1:])
