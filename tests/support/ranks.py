"""What each rank checks; `test_batches.py` starts it with torchrun."""

import sys

import pytest
import torch
import torch.distributed as dist

import functional_grads as fg
from tests.support import assert_matches, flat_rows
from tests.support.classifier import classifier, reductions


def main(backend, kind):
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
