"""Work that may be recorded: the key that picks its recordings, and runs that leave no trace."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.backends import cuda, cudnn, mkldnn

from .. import torch_private, trees
from ..engine.call import Call
from ..engine.check import relative_error
from ..interpreter import AutogradState, DefaultAutogradMode, RNGState
from .replayed_draws import TrialRNG

PLAIN = frozenset({bool, int, float, complex, str, bytes, range, type(None), type(...)})
PLAIN |= {torch.dtype, torch.device, torch.layout, torch.memory_format, torch.Size}

Work = Callable[[Any, Callable[[Call], Call]], Any]
"""`work(arguments, prepared)` gives a tree of tensors. It runs `prepared(call)` for its call."""


class Request:
    """`work` on a tree of arguments, under the caller's switches and from a random state.

    Args:
        name: With the arguments, it says all that `work` computes.
        rng: Left out, the generators' present state.
    """

    keeps_rows = False
    """Whether its recording is to keep what the call has noted of its rows."""

    def __init__(
        self,
        name: Hashable,
        arguments: Any,
        work: Work,
        state: AutogradState | None = None,
        rng: RNGState | None = None,
    ) -> None:
        self.name, self.arguments, self.work = name, arguments, work
        self.state = state or AutogradState()
        if rng is not None:
            self.rng = rng
        self._leaves, self._spec = trees.flatten(arguments)
        self.tensors: list[Tensor] = []
        self.objects: list[Any] = []
        """The arguments that only a walk can compare."""
        others: list[Any] = []
        for leaf in self._leaves:
            if isinstance(leaf, Tensor):
                self.tensors.append(leaf)
            elif type(leaf) in PLAIN:
                others += len(self.tensors), spelled(leaf)
            else:
                others += len(self.tensors), None
                self.objects.append(leaf)
        state_now = self.state.grad, *self.state.autocast.items(), switches()
        self.key = name, self._spec, *described(self.tensors), *others, state_now

    @cached_property
    def rng(self) -> RNGState:
        return RNGState({tensor.device for tensor in self.tensors})

    @property
    def only_tensors(self) -> trees.Spec | None:
        """The structure of the arguments, if they are all strided tensors."""
        plain = all(t.layout is torch.strided for t in self.tensors)
        return self._spec if plain and len(self.tensors) == len(self._leaves) else None

    def with_tensors(self, tensors: Iterable[Tensor]) -> Any:
        """The arguments, with others in place of their tensors."""
        own = iter(tensors)
        leaves = [next(own) if isinstance(leaf, Tensor) else leaf for leaf in self._leaves]
        return self._spec.unflatten(leaves)

    def run(self, arguments: Any, prepared: Callable[[Call], Call]) -> Any:
        with DefaultAutogradMode(self.state.grad), self.state.restored():
            return self.work(arguments, prepared)


def spelled(value: Any) -> Hashable:
    """Unlike `==`, this tells 1 from 1.0 and 0.0 from -0.0, and finds NaN equal to itself."""
    kind: Any = type(value)
    return kind, value if kind in PLAIN and kind not in (float, complex) else repr(value)


def described(tensors: Iterable[Tensor]) -> list[Hashable]:
    """All that kernels are chosen by."""
    strided = torch.strided
    return [
        (
            type(t),
            t.dtype,
            t.device,
            t.requires_grad,
            (t.shape, t.stride(), t.is_conj(), t.is_neg())
            if t.layout is strided and not t.is_nested
            else (t.layout, t.is_nested or t.shape),
        )
        for t in tensors
    ]


def switches() -> Hashable:
    """Those of torch's that decide which kernels a call runs, or how their results are laid out."""
    modes = torch_private.function_modes()
    return (
        torch.get_default_dtype(),
        torch.get_num_threads(),
        torch.are_deterministic_algorithms_enabled(),
        torch_private.saved_tensors_packer(),
        (torch.get_default_device(), *map(type, modes)) if modes else None,
        mkldnn.enabled,  # type: ignore[attr-defined]
        mkldnn.matmul.fp32_precision,  # type: ignore[attr-defined]
        cuda.flash_sdp_enabled(),
        cuda.math_sdp_enabled(),
        torch.cuda.is_initialized()
        and (
            torch.cuda.current_device(),
            cudnn.enabled,
            cuda.matmul.fp32_precision,
            cuda.mem_efficient_sdp_enabled(),
            cuda.cudnn_sdp_enabled(),
        ),
    )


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
