import copy

import torch


def loop_rows(model, loss, *batch):
    """`{name: (B, *shape)}` from `loss(model, *sample).backward()` on a fresh copy for each."""
    rows = {name: [] for name, p in model.named_parameters() if p.requires_grad}
    for i in range(len(batch[0])):
        twin = copy.deepcopy(model)
        twin.zero_grad()
        loss(twin, *(part[i : i + 1] for part in batch)).sum().backward()
        for name, p in twin.named_parameters():
            if name in rows:
                rows[name].append(torch.zeros_like(p) if p.grad is None else p.grad.to_dense())
    return {name: torch.stack(own) for name, own in rows.items()}


def loop_jacobian(output, tensors):
    """`{name: (*output.shape, *shape)}` from one backward pass for each element of `output`."""
    rows = [
        torch.autograd.grad(
            pixel, list(tensors.values()), retain_graph=True, materialize_grads=True
        )
        for pixel in output.flatten()
    ]
    return {
        name: torch.stack(own).view((*output.shape, *tensors[name].shape))
        for name, own in zip(tensors, zip(*rows, strict=True), strict=True)
    }


def flat_rows(rows, axes=1):
    """A dict of rows as `(N, n_params)`; the rows take up the first `axes` axes."""
    return torch.cat([own.reshape(own.shape[:axes].numel(), -1) for own in rows.values()], 1)
