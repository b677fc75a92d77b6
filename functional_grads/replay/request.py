"""Work that may be recorded: what picks its recordings, and runs of it that leave no trace."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.backends import mha, mkldnn, opt_einsum

from .. import torch_private, trees
from ..engine.call import Call
from ..engine.check import relative_error
from ..engine.recompute import verifies
from ..interpreter import AutogradState, DefaultAutogradMode, RNGState
from .recorder import precision_switches
from .replayed_draws import TrialRNG
from .transcript import Invocation, attention_switches

Work = Callable[[Any, Any, Any, Callable[[Call], Call]], Any]
"""`work(transform, args, kwargs, prepared)` gives a tree of tensors, from `prepared(its call)`."""
_SAMPLED = 4096


class Request(Invocation):
    """`work` on an invocation, under the caller's switches and from a random state.

    Args:
        name: With the invocation, it says all that `work` computes.
        call: The invocation's call, if it has been bound.
    """

    def __init__(
        self,
        name: Hashable,
        work: Work,
        transform: Any,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        call: Call | None = None,
    ) -> None:
        super().__init__(transform, args, kwargs)
        self.name, self.work = name, work
        self.state = AutogradState() if call is None else call.autograd_state
        self.keeps_rows = call is not None and name != "result" and call.findings.outputs is None
        """Whether its recording is to keep what the call notes of its rows."""
        if call is not None:
            self.rng = call.rng
        self.outline += name, self.state.grad, *self.state.autocast.items(), switches()

    @cached_property
    def key(self) -> Hashable:
        """Equal for requests that the same kernels serve, if the functions do the same."""
        return self.outline, *described(self.tensors)

    @cached_property
    def rng(self) -> RNGState:
        return RNGState({tensor.device for tensor in self.tensors})


class Trial:
    """A run of a request that moves no generator and shows no progress.

    Attributes:
        call: The call that it ran.
        keeps_graph: That setting of the call.
        slow: The warnings of a slow route, which it holds back.
    """

    def __init__(self, request: Request, earlier: Trial | None = None) -> None:
        self.slow: list[str] = []
        self._request, self.rng = request, TrialRNG(request.rng)
        self.keeps_graph: bool | None = False
        self._learnt: dict[str, Any] = {}
        if earlier is not None:  # so that it need not start over, or measure again
            self._learnt = {"flags": earlier.call.flags, "measured": earlier.call.measured}
            self.rng.drawn |= earlier.rng.drawn
            self.keeps_graph = earlier.keeps_graph

    def run(self, tensors: Sequence[Tensor] = (), functions: Sequence[Any] = ()) -> Any:
        """The work's result, with these in place of the request's own if they are given."""
        request, token = self._request, verifies.set(False)
        try:
            given = request.rebuilt(tensors or request.tensors, functions or request.functions)
            with DefaultAutogradMode(request.state.grad), request.state.restored():
                return request.work(*given, self._prepared)
        finally:
            verifies.reset(token)

    def _prepared(self, call: Call) -> Call:
        self.rng.randomness = call.rng.randomness
        settings = replace(
            call.settings, progress=False, keeps_graph=self.keeps_graph, warn=self.slow.append
        )
        self.call = replace(call, rng=self.rng, settings=settings, **self._learnt)
        return self.call


def alias(tensor: Tensor) -> Tensor:
    """An argument may be another one too, or be closed over, and at the next call not be."""
    if type(tensor) is nn.Parameter:
        return nn.Parameter(tensor.detach(), tensor.requires_grad)
    return tensor.detach().requires_grad_() if tensor.requires_grad else tensor.detach()


# What kernels are chosen by


def described(tensors: Iterable[Tensor]) -> list[Hashable]:
    return [
        (
            type(t),
            t.dtype,
            t.device,
            t.requires_grad,
            (t.shape, t.stride(), t.is_conj(), t.is_neg())
            if trees.is_dense(t)
            else (t.layout, t.is_nested or t.shape),
        )
        for t in tensors
    ]


class Like:
    """A test of whether tensors are `described` as some others were. It soon takes one C call."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._described = described(tensors)
        self._quick: Callable[..., bool] | None = None

    def __call__(self, tensors: Sequence[Tensor]) -> bool:
        if self._quick is not None and self._quick(*tensors):
            return True
        if described(tensors) != self._described:
            return False
        if all(map(trees.is_dense, tensors)):
            self._quick = torch_private.alike(list(tensors))
        return True


def switches() -> Hashable:
    """Those of torch's that decide which kernels a call runs, or how their results are laid out."""
    modes, cudnn = torch_private.function_modes(), torch.backends.cudnn
    return (
        torch.get_default_dtype(),
        torch.get_num_threads(),
        torch.are_deterministic_algorithms_enabled(),
        torch_private.saved_tensors_packer(),
        (torch.get_default_device(), *map(type, modes)) if modes else None,
        torch.cuda.is_initialized() and torch.cuda.current_device(),
        (mkldnn.enabled, cudnn.enabled, cudnn.deterministic, cudnn.benchmark),  # type: ignore[attr-defined]
        (mha.get_fastpath_enabled(), opt_einsum.enabled, opt_einsum.strategy),
        (attention_switches(), *torch_private.attention_order()),
        precision_switches(),
    )


# Comparing results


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
