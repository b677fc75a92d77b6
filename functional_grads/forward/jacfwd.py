"""Columns from `torch.func.jacfwd`."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from functools import cache

import torch
from torch import Tensor

from .. import torch_private
from ..errors import Unsupported, is_out_of_memory, raise_any_interrupt
from ..interpreter import forward_ad_lock
from .adjoints import Tangent
from .jacobian import Products, joined
from .recording import RecordedPass

_ROUNDING = 64  # in units of the dtype's epsilon


class Jacfwd:
    """Products by `jacfwd` of the recorded function, until it may differ from reverse mode.

    Args:
        fallback: Gives the products of the same evaluation by other means.
    """

    def __init__(self, forward: RecordedPass, fallback: Callable[[], Products]) -> None:
        self.function, self.outputs = forward.recording, forward.outputs
        self.count = sum(len(output) for output in forward.outputs)
        self.fallback = fallback
        self._instead: Products | None = None

    def push(self, tangents: Sequence[Tangent]) -> Tensor:
        if self._instead is None:
            try:
                return self._checked(tangents)
            except (RuntimeError, Unsupported) as error:
                raise_any_interrupt(error)
                if is_out_of_memory(error):
                    raise
            self._instead = self.fallback()
        return self._instead.push(tangents)

    def _columns(self, tangents: Sequence[Tangent]) -> tuple[list[Tensor], list[Tensor]]:
        """`J V`, which is the Jacobian of `t ↦ fn(leaves + t V)` at zero, and the outputs."""

        def along(t: Tensor) -> tuple[list[Tensor], list[Tensor]]:
            leaves = [
                x.clone() if v is None else x + torch.tensordot(t.to(v), v, 1).view_as(x)
                for x, v in zip(self.function.leaves, tangents, strict=True)
            ]
            outputs = self.function(leaves)
            return outputs, outputs

        some = next(v for v in tangents if v is not None)
        return torch.func.jacfwd(along, has_aux=True)(some.new_zeros(len(some)))

    def _checked(self, tangents: Sequence[Tangent]) -> Tensor:
        _load_forward_rules()
        with forward_ad_lock(), torch_private.without_function_modes(), torch.no_grad():
            columns, outputs = self._columns(tangents)
            if not all(map(_same, outputs, self.outputs)):
                raise Unsupported("`fn` changes a tensor where torch cannot see it")
            if not all(part.sum().isfinite() for part in columns):
                raise Unsupported("a tangent meets a slope that reverse mode may mask")
            return joined([part.T for part in columns])


@cache
def _load_forward_rules() -> None:
    """On its first dual number torch scripts some rules, and warns that scripting is deprecated."""
    with forward_ad_lock(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*torch.jit.script")
        torch.func.jvp(torch.sin, *[(torch.zeros((), device="cpu"),)] * 2)


def _same(found: Tensor, expected: Tensor) -> bool:
    if torch.equal(found, expected):
        return True
    slack = _ROUNDING * torch.finfo(expected.dtype).eps * expected.abs().max()
    return bool((found - expected).abs().max() <= slack)
