"""A transform that records the tensor operations of one call, and replays them (`replay/`)."""

from __future__ import annotations

import copy
from dataclasses import replace
from typing import Any

import torch

from ..engine import driver
from ..engine.call import Call
from ..errors import Unsupported
from ..reduce.totals import Weighted
from ..replay import replay_route
from ..replay.cache import Replays
from ..replay.recording import Request
from ..replay.replay_route import Bound, result_of
from ..sharding import sharded_call
from .over_batches import OverBatches
from .per_sample_grad import Losses
from .transform import Args, Kwargs, P, R, Transform, require_transform

_NAME = "compile"


def compile(
    transform: Transform[P, R], backend: Any = None, *, frozen: bool = False
) -> Transform[P, R]:
    """The same transform, for calling again and again: `compile(transform)(*args)` is

        transform(*args)

    The first call records its kernels, and later ones replay them. Before each replay, `fn` runs
    on placeholders, with no kernels, to show that it still does the same. If it does not, the call
    is recorded again. What cannot be recorded or checked runs eagerly, with one warning.

    Examples:
        >>> import torch, functional_grads as fg
        >>> f, params = fg.make_pure(torch.nn.Linear(3, 1))
        >>> norms = fg.compile(fg.per_sample_grad(f, reduce=fg.reduce.norm()))
        >>> [norms(params, torch.randn(5, 3)).shape for _ in range(2)]
        [torch.Size([5]), torch.Size([5])]
        >>> fg.explain(norms)(params, torch.randn(5, 3)).route
        'replay'

    Args:
        transform: What `per_sample_grad` or another transform returned.
        backend: None calls the recorded kernels one by one. `"inductor"`, or any other backend of
            `torch.compile`, hands the recording to that.
        frozen: Skip the check, as `jax.jit` does. Arguments and tensors that are written in place
            are read afresh; all else stays as it was recorded, `model.eval()` included.
    """
    require_transform(transform, _NAME)
    if not (backend is None or callable(backend) or _is_listed(backend)):
        raise (ValueError if isinstance(backend, str) else TypeError)(
            f'{_NAME}: `backend` is {backend!r}. Pass None, "inductor", or another backend of '
            "torch.compile."
        )
    if not isinstance(frozen, bool):
        raise TypeError(f"{_NAME}: `frozen` is {frozen!r}. Pass True or False.")
    if isinstance(transform, OverBatches):
        twin: Any = copy.copy(transform)
        twin._transform = twin._fn = compile(transform._transform, backend, frozen=frozen)
        return twin
    eager = transform.eager if isinstance(transform, Compiled) else transform
    return Compiled(eager, Replays(eager.__name__, backend, frozen))


def _is_listed(backend: Any) -> bool:
    return backend == "inductor" or backend in torch.compiler.list_backends(exclude_tags=())


class Compiled(Transform[P, R]):
    def __init__(self, eager: Transform[P, R], replays: Replays) -> None:
        super().__init__(eager._made_by, eager._fn, eager._settings, **eager._options)
        self.eager, self._replays, self._families = eager, replays, replay_route.Families()

    def __repr__(self) -> str:
        options = {"backend": self._replays.backend, "frozen": self._replays.frozen}
        shown = [f"{name}={value!r}" for name, value in options.items() if value]
        return f"{_NAME}({', '.join([repr(self.eager), *shown])})"

    def _run(self, args: Args, kwargs: Kwargs) -> Any:
        if self._is_sharded(args, kwargs):
            return self.eager._run(args, kwargs)
        request = Request("result", result_of, self.eager, args, kwargs)
        if not (shape := self._replays.shape_of(request)).entries:
            call = self._bind(args, kwargs)
            if call.settings.shortcut.capacity is not None:  # type: ignore[union-attr]
                return driver.result(call)
            del call
        try:
            recording, result, _ = self._replays.run(request, shape)
        except Unsupported:
            pass  # so that an error of the eager call does not come in the wake of this signal
        else:
            if recording.draws:
                request.rng.randomness = recording.randomness
                request.rng.commit()
            return result
        return self.eager._run(args, kwargs)

    def _with(self, **options: Any) -> Transform[..., Any]:
        twin: Compiled[..., Any] = copy.copy(self)
        twin.eager = self.eager._with(**options)
        twin._options = twin.eager._options
        return twin

    def _is_sharded(self, args: Args, kwargs: Kwargs) -> bool:
        if involved := sharded_call.is_involved((args, kwargs)):
            self._replays.refused(
                "its weights are sharded, and the ranks must gather them together"
            )
        return involved

    def _bind(self, args: Args, kwargs: Kwargs, shared: int | None = None) -> Call:
        call, sizes, capacity = self.eager._bind(args, kwargs, shared), None, None
        if self._is_sharded(args, kwargs):
            return call
        weighted = any(isinstance(r, Weighted) and r.weights is not None for r in call.reductions)
        if type(call) is Losses and call.arguments.obstacle() is None and not weighted:
            sizes = self._families.sizes_of(call.arguments)
            capacity = sizes.capacity(call.layout.count)
            if capacity and not replay_route.fits_the_budget(call, capacity):
                capacity = None
        bound = Bound(self._replays, self.eager, args, kwargs, shared, sizes, capacity)
        return replace(call, settings=replace(call.settings, shortcut=bound))
