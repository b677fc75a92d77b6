"""The dense matrices that the operators stand for, by plain autograd."""

import torch


def flat(tensors):
    """One vector, with a complex number as two real ones."""
    parts = (torch.view_as_real(t.resolve_conj()) if t.is_complex() else t for t in tensors)
    return torch.cat([part.to_dense().flatten() for part in parts])


def jacobian(output, inputs, create_graph=False):
    """A backward pass for each element of `output`."""
    if not output.requires_grad:
        return output.new_zeros(output.numel(), len(flat(inputs)))
    options = {"retain_graph": True, "create_graph": create_graph, "materialize_grads": True}
    return torch.stack([flat(torch.autograd.grad(y, inputs, **options)) for y in flat([output])])


def hessian(loss, inputs, create_graph=False):
    return jacobian(jacobian(loss, inputs, True)[0], inputs, create_graph)


def gauss_newton(loss, output, inputs, create_graph=False):
    rows = jacobian(output, inputs, create_graph)
    return rows.T @ hessian(loss, [output], create_graph) @ rows
