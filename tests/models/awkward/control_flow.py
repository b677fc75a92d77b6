"""Python that reads tensors, and shapes that depend on them."""

import numpy as np
import torch
import torch.nn.functional as F

from tests.models.awkward.base import awkward, lengths, padding, tokens


@awkward()
def branch_where_samples_agree(m, x):
    h = m.a(x)
    assert torch.isfinite(h).all()
    return m.b(h) if h.abs().sum() > 0 else h


@awkward()
def branch_where_samples_differ(m, x):
    return m.a(x) if x[0, 0, 0] > 0 else m.b(x)


@awkward()
def nested_branches(m, x):
    h = m.a(x)
    if h[0, 0, 0] > 0:
        h = m.b(h) if h[0, 1, 0] > 0 else h * m.w
    return h


@awkward()
def while_loop(m, x):
    h, steps = x, lengths(x).max()
    while steps > 3:
        h, steps = m.a(h).tanh(), steps - 1
    return m.b(h)


@awkward()
def item(m, x):
    return m.a(x) * lengths(x).max().item() + int(lengths(x).min()) + float(lengths(x)[0])


@awkward()
def item_that_differs_for_every_sample(m, x):
    h = m.a(x)
    return h / h.abs().max().item()


@awkward()
def item_of_a_parameter(m, x):
    return m.a(x) * m.w * m.w[0].item()


@awkward()
def tolist(m, x):
    h = m.a(x)
    return torch.stack([h[i, :n].sum(0) for i, n in enumerate(lengths(x).tolist())])


@awkward()
def slice_by_tensor(m, x):
    return m.a(x)[:, : lengths(x).max()].sum(1)


@awkward()
def index_by_tensor(m, x):
    return m.a(x)[:, lengths(x).min() - 1] * m.w[lengths(x).min() - 3]


@awkward()
def size_from_tensor(m, x):
    n = lengths(x).max()
    ramp = torch.arange(n, device=x.device).sum() + torch.ones(n, device=x.device).sum()
    return sum(m.a(x)[:, i] for i in range(n)) * ramp / 20 + x.narrow(1, 0, n).sum(1)


@awkward()
def comparisons_that_return_bool(m, x):
    same = torch.equal(tokens(x), tokens(-x)) and not torch.allclose(x, -x)
    return m.a(x) if same and 4 in tokens(x) else m.b(x)


@awkward()
def formatted_tensor(m, x):
    h = m.a(x)
    assert f"{lengths(x).max():d}" in "3456"
    return h


@awkward()
def boolean_mask(m, x):
    return m.b(m.a(x)[~padding(x)]).mean(0, keepdim=True)


@awkward()
def masked_select_and_nonzero(m, x):
    h = m.a(x)
    rows, columns = torch.where(~padding(x))
    first = (x > 0).nonzero()[:, 1].sum()
    return (h.masked_select(x > -1).sum() + h[rows, columns].square().sum() / first) * m.w


@awkward()
def assignment_through_a_mask(m, x):
    h = m.a(x)
    h[padding(x)] = 0.0
    h[x > 1] = m.b(x)[x > 1]
    h[x < -1] *= 2
    return h


@awkward()
def one_hot(m, x):
    return (m.a(x) + F.one_hot(tokens(x), 5)[..., :4]) * F.one_hot(tokens(x)).shape[-1]


@awkward()
def unique_and_bincount(m, x):
    ids = tokens(x).flatten()
    return m.a(x) * len(ids.unique()) + m.w * torch.bincount(ids, minlength=5)[:4]


@awkward()
def repeat_by_tensor(m, x):
    return m.a(x).repeat_interleave(tokens(x)[0], dim=1).sum(1)


@awkward()
def experts(m, x):
    h = x.flatten(0, 1)
    gate, choice = (h * m.w)[:, :2].softmax(-1).max(-1)
    out = torch.zeros_like(h)
    for i, expert in enumerate([m.a, m.b]):
        (rows,) = torch.nonzero(choice == i, as_tuple=True)
        out.index_add_(0, rows, expert(h[rows]) * gate[rows, None])
    return out.view_as(x)


@awkward()
def distribution_that_validates(m, x):
    return torch.distributions.Normal(m.a(x), m.w.exp()).log_prob(x)


@awkward()
def model_that_catches_errors(m, x):
    try:
        return m.a(x) if x[0, 0, 0] > 0 else m.a(x) * m.w
    except Exception:
        return m.b(x)


@awkward(loops=True)
def numpy_inside_no_grad(m, x):
    h = m.a(x)
    with torch.no_grad():
        order = np.argsort(h.detach().cpu().numpy(), axis=1)
    return m.b(h.gather(1, torch.as_tensor(order, device=x.device)))


@awkward(loops=True)
def numpy_behind_a_fallback(m, x):
    try:
        scale = float(np.abs(x.detach().cpu().numpy()).max())
    except RuntimeError:
        scale = 1.0
    return m.a(x) / scale


@awkward(loops=True)
def numpy_on_a_weight(m, x):
    return m.a(x) / float(np.linalg.norm(m.a.weight.detach().cpu().numpy(), 2))


@awkward()
def tensor_from_a_list_of_tensors(m, x):
    return m.a(x) * torch.tensor([lengths(x).max(), 1, 2, 3], device=x.device)
