"""A transform that records the tensor operations of one call, and replays them (`replay/`)."""

from __future__ import annotations

import copy
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from .. import torch_private
from ..engine import driver
from ..engine.call import Call
from ..errors import Unsupported
from ..reduce.totals import Sum
from ..replay import padding
from ..replay.cache import Replays
from ..replay.replay_route import Bound, result_of
from ..replay.request import Request
from ..sharding import sharded_call
from .over_batches import OverBatches
from .per_sample_grad import Losses
from .transform import Args, Kwargs, P, R, Transform, entered, require_transform

_NAME = "compile"


def compile(transform: Transform[P, R], backend: Any = None) -> Transform[P, R]:
    """The same transform, for calling again and again: `compile(transform)(*args)` is

        transform(*args)

    The first call records its tensor operations. Later ones replay them, with none of our Python
    or the model's. Tensors are read afresh and random draws are new; when anything else that the
    call depends on changes, it records again. What cannot be recorded runs eagerly, with one
    warning. Side effects, such as a `print`, happen only while it records.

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
    """
    require_transform(transform, _NAME)
    if not (backend is None or callable(backend) or _is_listed(backend)):
        raise (ValueError if isinstance(backend, str) else TypeError)(
            f'{_NAME}: `backend` is {backend!r}. Pass None, "inductor", or another backend of '
            "torch.compile."
        )
    if isinstance(transform, OverBatches):
        twin: Any = copy.copy(transform)
        twin._transform = twin._fn = compile(transform._transform, backend)
        return twin
    return Compiled(transform.eager if isinstance(transform, Compiled) else transform, backend)


def _is_listed(backend: Any) -> bool:
    return backend == "inductor" or backend in torch.compiler.list_backends(exclude_tags=())


class Compiled(Transform[P, R]):
    def __init__(self, eager: Transform[P, R], backend: Any) -> None:
        super().__init__(eager._made_by, eager._fn, eager._settings, **eager._options)
        self.eager, self._replays = eager, Replays(eager, backend)
        self._work, self._families = partial(result_of, eager._bind), padding.Families()

    def __repr__(self) -> str:
        backend = self._replays.backend
        return f"{_NAME}({self.eager!r}{'' if backend is None else f', backend={backend!r}'})"

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        watched = torch.compiler.is_compiling() or torch_private.compiler_is_watching()
        if watched or self._settings.memory is not None or sharded_call.is_possible():
            return super().__call__(*args, **kwargs)
        # A replay changes nothing that an error could leave changed.
        result = self._replays.again((args, kwargs))
        return self._run(args, kwargs) if result is None else result

    def _run(self, args: Args, kwargs: Kwargs) -> Any:
        if self._is_sharded(args, kwargs):
            return self.eager._run(args, kwargs)
        request = Request("result", (args, kwargs), self._work)
        if not self._replays.knows(request):
            call = entered(self._bind, args, kwargs)
            if call.settings.shortcut.capacity is not None:  # type: ignore[union-attr]
                return entered(driver.result, call)
            del call
        try:
            recording, result, _ = self._replays.run(request)
        except Unsupported:
            pass
        else:
            self._replays.expect(recording, request)
            if recording.draws:
                request.rng.randomness = recording.randomness
                request.rng.commit()
            return result
        return entered(self.eager._run, args, kwargs)

    def _with(self, **options: Any) -> Transform[..., Any]:
        twin = copy.copy(self)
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
        weighted = any(isinstance(r, Sum) and r.weights is not None for r in call.reductions)
        if type(call) is Losses and call.arguments.obstacle() is None and not weighted:
            sizes = self._families.sizes_of(call.arguments)
            capacity = sizes.capacity(call.layout.count)
            if capacity and not padding.fits_the_budget(call, capacity):
                capacity = None
        bound = Bound(self._replays, self.eager._bind, args, kwargs, shared, sizes, capacity)
        return replace(call, settings=replace(call.settings, shortcut=bound))
