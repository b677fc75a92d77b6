"""Operations in place, and models that change themselves as they run."""

import random
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from tests.models.awkward.base import awkward, padding, tokens


@awkward()
def activations_in_place(m, x):
    h = F.relu(m.a(x), inplace=True).clone()
    h += m.b(x).mul_(2)
    h[:, 0].add_(m.w)
    return h.clamp_(max=2.0)


@awkward()
def input_in_place(m, x):
    x[:, 0] = 0.0
    x *= 2
    return m.a(x)


@awkward()
def writing_into_zeros(m, x):
    out = torch.zeros(len(x), 2, 4, device=x.device)
    out[:, 0] = m.a(x).sum(1)
    out[:, 1, :2] += m.b(x)[:, 0, :2]
    return out


@awkward()
def writing_into_a_view_of_zeros(m, x):
    out = torch.zeros(len(x), 8, device=x.device)
    left = out[:, :4]
    left.copy_(m.a(x).sum(1))
    right = out.view(len(x), 2, 4)[:, 1]
    right += m.b(x).mean(1)
    return out


@awkward()
def running_total(m, x):
    total = torch.tensor(0.0, device=x.device)
    for step in m.a(x).unbind(1):
        total += step.sum()
    return total * m.w


@awkward()
def writing_into_what_a_weight_made(m, x):
    h = m.w.repeat(len(x), 6, 1)
    h += m.a(x)
    blank = m.w.new_zeros(len(x), 6, 4)
    blank[:, 1:] = h[:, :-1]
    return blank


@awkward()
def scatter_and_fill(m, x):
    ids = tokens(x)
    hot = torch.zeros(len(x), 6, 5, device=x.device).scatter_(2, ids[..., None], 1.0)
    keep = torch.ones(len(x), 6, device=x.device).masked_fill_(padding(x), 0.0)
    sums = torch.zeros(len(x), 5, device=x.device).scatter_add_(1, ids, m.a(x)[..., 0])
    return (1 + hot * keep[..., None]) * sums.cumsum(1)[:, None]


@awkward()
def out_argument(m, x):
    signs = torch.empty(x.shape, device=x.device)
    torch.sign(x.detach(), out=signs)
    return m.a(x) * signs


def _with_buffers(m):
    m.register_buffer("average", torch.ones_like(m.w))
    m.register_buffer("steps", torch.zeros((), dtype=torch.long, device=m.w.device))


@awkward(setup=_with_buffers)
def counter_buffer(m, x):
    m.steps += 1
    return m.a(x) * m.steps


@awkward(setup=_with_buffers)
def moving_average_in_place(m, x):
    h = m.a(x)
    with torch.no_grad():
        m.average.mul_(0.9).add_(h.mean((0, 1)), alpha=0.1)
    return h * m.average


@awkward(setup=_with_buffers)
def moving_average_through_data(m, x):
    h = m.a(x)
    m.average.data.lerp_(h.data.mean((0, 1)), 0.1)
    return h * m.average


@awkward(setup=_with_buffers)
def buffer_reassigned(m, x):
    m.average = 0.9 * m.average + 0.1 * m.a(x).detach().mean((0, 1))
    return m.b(x) * m.average


@awkward(calls=int, history=list, seen=dict)
def python_state(m, x):
    m.calls += 1
    m.history.append(m.a(x).detach())
    m.seen[len(m.seen)] = x.detach()
    return m.b(x) * (m.calls + len(m.history) + len(m.seen))


@awkward(total=lambda: torch.ones(()))
def plain_tensor_state(m, x):
    m.total += 1
    return m.a(x) * m.total


@awkward()
def cache_filled_at_first_call(m, x):
    if not hasattr(m, "table"):
        m.register_buffer("table", torch.arange(4.0, device=x.device), persistent=False)
    m.last = m.a(x).detach()
    return m.b(x) + m.table


@awkward()
def weight_clamped_in_no_grad(m, x):
    with torch.no_grad():
        m.a.weight.clamp_(-0.3, 0.3)
    return m.a(x)


@awkward()
def weight_masked_through_data(m, x):
    m.a.weight.data *= torch.ones(4, 4, device=x.device).tril()
    return m.a(x)


@awkward()
def weight_data_replaced(m, x):
    m.a.weight.data = torch.renorm(m.a.weight.data, p=2, dim=0, maxnorm=0.5)
    return m.a(x)


@awkward()
def activation_data_replaced(m, x):
    h = m.a(x) * 2
    h.data = h.data.sign()
    return m.b(h)


@awkward(dropout=nn.Dropout)
def mode_switched_in_forward(m, x):
    m.dropout.eval()
    return m.dropout(m.a(x))


@dataclass(slots=True)
class Slots:
    calls: int = 0


@dataclass
class Nested:
    inner: SimpleNamespace
    calls: int = 0


@awkward(
    array=lambda: np.zeros(1),
    slots=Slots,
    nested=lambda: Nested(SimpleNamespace(calls=0, rate=np.float32(1))),
    old=lambda: np.random.RandomState(0),
    new=lambda: np.random.default_rng(0),
    python=lambda: random.Random(0),
)
def state_of_other_kinds(m, x):
    m.array += 1
    for record in (m.slots, m.nested, m.nested.inner):
        record.calls += 1
    calls = float(m.array[0]) + m.slots.calls + m.nested.calls + m.nested.inner.calls
    return m.a(x) * (calls + m.old.rand() + m.new.random() + m.python.random()) / 4


@awkward(stats=lambda: nn.Buffer(torch.zeros(3)), setup=lambda m: setattr(m, "part", m.stats[1:2]))
def view_of_a_buffer(m, x):
    m.stats += 1
    return m.a(x) * m.part


@awkward()
def layer_moved_to_where_it_is(m, x):
    return m.a.to(x.device, x.dtype)(x)
