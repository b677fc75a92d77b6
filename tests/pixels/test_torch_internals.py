"""The private behaviour of torch that forward mode relies on."""

import torch
from torch.autograd import forward_ad

from functional_grads import private


def test_make_dual_carries_a_tangent():
    with forward_ad.dual_level():
        square = private.make_dual(torch.tensor(3.0), torch.tensor(1.0)) ** 2
        assert forward_ad.unpack_dual(square).tangent == 6


def test_a_dispatch_mode_can_name_arguments_and_record_a_graph():
    seen, weight = [], torch.ones(2, requires_grad=True)

    class Mode(private.DispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            with private.autograd_below_dispatch():
                inner = (weight * torch.arange(2))[1:]
            seen.append((private.named_arguments(op, args, kwargs or {}), inner))
            return op(*args, **(kwargs or {}))

    x = torch.ones(2)
    assert not private.dispatch_mode_active()
    with torch.no_grad(), Mode():
        assert private.dispatch_mode_active()
        torch.add(x, x, alpha=2)
    ((arguments, inner),) = seen
    assert list(arguments) == ["self", "other", "alpha"]
    assert torch.autograd.grad(inner, weight)[0].tolist() == [0, 1]
