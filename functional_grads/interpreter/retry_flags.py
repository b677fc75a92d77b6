"""What a function has shown that it needs. It is run again with each flag that it earns."""

from __future__ import annotations

from dataclasses import dataclass, field

import torch
from torch import nn

from ..errors import Retry, warn


@dataclass
class RetryFlags:
    """The passes of one call share these, so they learn each need only once."""

    written: set[int] = field(default_factory=set)
    """The user's tensors that it writes to and gets copies of, numbered as they are met."""
    retries_for_writes: int = 0
    writes_anywhere: bool = False
    writes_inputs: bool = False
    """Whether a module writes to its input, which may be a tensor that the function closes over."""
    spread: set[torch.dtype] = field(default_factory=set)
    """The dtypes of new tensors that it fills with each sample's values."""
    differentiates: bool = False
    """Whether it takes gradients itself, whose use of a weight no tap would see."""
    hooks_tensors: bool = False
    """Whether it registers hooks on tensors. A small tap would miss their effect."""
    only_plainly: bool = False
    """Whether it has a kernel whose gradient only plain double backward differentiates rightly."""
    inference: bool = False
    """Whether it uses tensors made in inference mode, which autograd may save only as copies."""
    patches: bool = False
    """Whether it makes calls that only `patches` can see."""
    context: bool = False
    """Whether a pure call on its own needs a context, and cannot be thin."""
    plain_autograd: bool = False
    """Whether it cannot run under `torch.func.vjp`."""
    wrappers: list[nn.Module] = field(default_factory=list)
    """Modules that it calls directly, and whose `forward` must be replaced before the call."""
    cautions: list[str] = field(default_factory=list)
    """The ways in which its gradients may not be what the user means."""

    def require(self, flag: str) -> None:
        """Start over with a flag set, unless it already is."""
        if not getattr(self, flag):
            setattr(self, flag, True)
            raise Retry from None

    def caution(self, message: str, warned: set[str]) -> None:
        """Record a message for `check`, and warn of it unless it is among the `warned`."""
        if message in self.cautions:
            return
        self.cautions.append(message)
        if message not in warned:
            warn(message)
            warned.add(message)
