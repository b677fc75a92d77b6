"""The base of every `autograd.Function` that a rule puts into the user's graph."""

import torch


class Function(torch.autograd.Function):
    is_ours = True
    """Tells the interpreter that this one needs none of the care that the user's own get."""
