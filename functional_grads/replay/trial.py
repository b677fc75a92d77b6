"""Runs of a request's work that leave no trace, and the comparison of what they give."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from .. import trees
from ..engine.call import Call
from ..engine.check import relative_error
from .draws import TrialRNG
from .request import Request

_SAMPLED = 4096


class Trial:
    """`trial.run()` moves no generator and shows no progress. `trial.call` is the call it ran."""

    def __init__(self, request: Request, earlier: Trial | None = None) -> None:
        self.slow: list[str] = []
        """The warnings of a slow route, which it holds back."""
        self._request, self.rng = request, TrialRNG(request.rng)
        self._learnt: dict[str, Any] = {}
        if earlier is not None:  # so that it need not start over, or measure again
            self._learnt = {"flags": earlier.call.flags, "measured": earlier.call.measured}
            self.rng.drawn |= earlier.rng.drawn

    def run(self, arguments: Any = None) -> Any:
        return self._request.run(arguments or self._request.arguments, self._prepared)

    def _prepared(self, call: Call) -> Call:
        self.rng.randomness = call.rng.randomness
        settings = replace(call.settings, progress=False, warn=self.slow.append)
        self.call = replace(call, rng=self.rng, settings=settings, **self._learnt)
        return self.call


def digest(result: Any) -> list[Tensor]:
    """Some entries of each tensor, so that two results need not be held at once."""
    dense = (
        t if t.layout == torch.strided else t.to_sparse_coo().coalesce().values()
        for t in trees.tensors(result)
    )
    return [t.detach().flatten()[:: t.numel() // _SAMPLED | 1].clone() for t in dense]


def difference(ours: list[Tensor], theirs: list[Tensor]) -> float:
    same = [t.shape for t in ours] == [t.shape for t in theirs]
    return relative_error(ours, theirs) if same else float("inf")


def tolerance(dtypes: Iterable[torch.dtype | None]) -> float:
    """Between two runs in these dtypes. Some kernels add up in any order."""
    eps = max((torch.finfo(d).eps for d in dtypes if d and d.is_floating_point), default=0.0)
    return 1e-6 if eps < 1e-10 else 1e-3 if eps < 1e-4 else 0.15
