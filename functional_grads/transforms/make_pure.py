"""Modules as pure functions."""

from __future__ import annotations

import copy
import weakref
from collections.abc import Callable, Mapping, Sequence
from fnmatch import fnmatchcase
from functools import partial
from operator import attrgetter
from typing import Any, Literal

import torch
from torch import Tensor, nn

from .. import torch_private
from ..errors import Retry, Signal
from ..interpreter import Context, RetryFlags, current, journal, locks, restoring, wrappers
from ..interpreter.keyed import code_of, keyed_by
from ..interpreter.pure import Method, held, pure_call
from ..interpreter.scope import members_of
from ..interpreter.thin import ThinCall
from ..parameter_names import remember
from ..sharding import models, sharded_call
from ..torch_private import shares_storage, storage_id

Select = str | Sequence[str] | Callable[[str], bool] | None


def make_pure(
    module: nn.Module,
    *,
    select: Select = None,
    batch_norm: Literal["error", "running", "batch"] = "error",
    detach: bool = True,
) -> tuple[PureFunction, dict[str, Tensor]]:
    """Split a module into a function and its trainable parameters.

    `f(params, *args, **kwargs)` is `module(*args, **kwargs)` with `params` in place of the
    module's own. It reads the module's buffers, other parameters and train/eval mode at each
    call, and never changes the module. `f.method("encode")` is the same for `module.encode`.

    `params` maps each name to a tensor of the parameter's shape. A tied weight appears once.

    Examples:
        >>> import torch, functional_grads as fg
        >>> model = torch.nn.Linear(3, 2)
        >>> f, params = fg.make_pure(model)
        >>> list(params), f(params, torch.randn(5, 3)).shape
        (['weight', 'bias'], torch.Size([5, 2]))

    Args:
        module: Any module.
        select: Glob patterns, or a predicate on names, to keep only some of the parameters.
        batch_norm: What a BatchNorm in training mode means once a batch is split into samples:
            an `"error"`, its `"running"` statistics, or the whole `"batch"`'s, held constant.
        detach: True gives detached tensors that share the module's storage, as `state_dict()`
            does. False gives the Parameters themselves, for training through a transform.

    Returns:
        `(f, params)`.
    """
    if not isinstance(module, nn.Module):
        raise TypeError(
            f"make_pure: `module` is a {type(module).__name__}, not an nn.Module. "
            "A plain function can go to a transform as it is."
        )
    if batch_norm not in ("error", "running", "batch"):
        raise ValueError(
            f'make_pure: `batch_norm` is {batch_norm!r}. Pass "error", "running" or "batch".'
        )
    with restoring(), journal.Block():
        if current() is None:  # another thread's transform may have stand-ins in the module
            locks.claim(map(id, module.modules()))
        wrappers.require_usable(module)
        if sharded_call.is_possible():
            models.register(module)
        trainable = {name: p for name, p in module.named_parameters() if p.requires_grad}
        names = _selected(module, trainable, select)
        params = {name: trainable[name].detach() if detach else trainable[name] for name in names}
    remember(params)
    return PureFunction(module, batch_norm, params), params


class PureFunction:
    """The `f` of `make_pure`."""

    def __init__(self, module: nn.Module, batch_norm: str, params: Mapping[str, Tensor]) -> None:
        self.module, self.batch_norm = module, batch_norm
        self._method: Method | None = None
        self._flags = RetryFlags()
        """What calls outside any transform have shown that the module needs."""
        self._handed_out = {name: weakref.ref(tensor) for name, tensor in params.items()}
        self._warned: set[str] = set()
        self._keyed: str | None = None
        """The caution, if any, of a dict outside the module that is keyed by its weights."""

    def __repr__(self) -> str:
        return f"make_pure({type(self.module).__name__})"

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_flags": RetryFlags(), "_handed_out": {}}

    def method(self, method: str | Method) -> PureFunction:
        """The pure function of another method than `forward`.

        Examples:
            >>> import torch, functional_grads as fg
            >>> f, params = fg.make_pure(torch.nn.Transformer(8, 2, batch_first=True))
            >>> f.method("encoder")(params, torch.randn(5, 3, 8)).shape
            torch.Size([5, 3, 8])

        Args:
            method: The name of a method or a submodule, which may have dots; or any function
                `method(module, *args, **kwargs)`.
        """
        if isinstance(method, str):
            try:
                attrgetter(method)(self.module)
            except AttributeError as error:
                raise ValueError(f"{self}.method: {error}. Name a method or a submodule.") from None
        elif not callable(method):
            raise TypeError(
                f"{self}.method: `method` is a {type(method).__name__}. Pass a name, or a "
                "function of the module and the arguments."
            )
        other = copy.copy(self)
        other._method = partial(_by_name, method) if isinstance(method, str) else method
        other._handed_out = self._handed_out
        return other

    def __call__(self, params: Mapping[str, Tensor], /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return self._compiled(params, args, kwargs)
        if (context := current()) is not None:
            try:
                return self._inside(context, params, args, kwargs)
            except Signal as signal:
                context.passing(signal)
                raise
        if self._may_be_thin(params):
            try:
                return self._thin(params, args, kwargs)
            except Retry:
                self._flags.context = True
        with restoring(), Context(flags=self._flags) as context:
            return context.call(self._inside, (context, params, args, kwargs))

    def _may_be_thin(self, params: Any) -> bool:
        """Under `torch.func`, some layers need the interpreter's forms of their operations."""
        return not (
            self._flags.context
            or self._method is not None
            or type(params) is not dict
            or torch_private.transform_level() is not None
            or torch_private.parametrization_cache()
            or torch.jit.is_tracing()
        )

    def _thin(self, params: Mapping[str, Tensor], args: Any, kwargs: Any) -> Any:
        mark = journal.mark()
        try:
            call = ThinCall(self.module, params)
            self._caution_if_stale(self._flags, call.tensors, params)
            args, kwargs = call.inputs(args, kwargs)
            run = torch.func.functional_call
            if (tripwire := call.tripwire(self._flags, (args, kwargs))) is None:
                return run(self.module, call.slots, args, kwargs, tie_weights=False)
            with restoring(), tripwire:
                return run(self.module, call.slots, args, kwargs, tie_weights=False)
        finally:
            journal.undo_to(mark)

    def _compiled(self, params: Mapping[str, Tensor], args: Any, kwargs: Any) -> Any:
        """What the compiler traces."""
        module = self.module
        own = {name: buffer.clone() for name, buffer in module.named_buffers()}
        root, slots = held(module, self._method, {**own, **params})
        return torch.func.functional_call(root, slots, args, kwargs)

    def _inside(
        self, context: Context, params: Mapping[str, Tensor], args: Any, kwargs: Any
    ) -> Any:
        members = members_of(self.module)
        locks.claim(map(id, members))
        own, given = self._named_tensors(members, params), {}
        with torch_private.without_function_modes():
            for name, tensor in params.items():
                given[id(own[name])] = tensor
                if context.autograd_state is not None:
                    context.cautions.in_pure_call(name, own[name], tensor, self._warned)
            self._caution_if_stale(context.flags, own, params)
            if self._keyed is None:
                self._keyed = keyed_by(map(own.__getitem__, params), code_of(members)) or ""
            if self._keyed:
                context.flags.caution(self._keyed, self._warned)
        return pure_call(
            context, self.module, members, given, self.batch_norm, self._method, args, kwargs
        )

    def _named_tensors(
        self, members: Mapping[nn.Module, str], params: Mapping[str, Tensor]
    ) -> dict[str, Tensor]:
        """The module's own tensors, under at least the names in `params`."""
        if not isinstance(params, Mapping):
            raise TypeError(
                f"{self}: the first argument is a {type(params).__name__}, but must be the dict "
                "of parameters. Call f(params, x)."
            )
        own: dict[str, Tensor] = {
            prefix + name: tensor
            for module, prefix in members.items()
            for name, tensor in torch_private.tensor_slots(module)[0].items()
            if tensor is not None
        }
        if not params.keys() <= own.keys():
            own = dict(self.module.named_parameters(remove_duplicate=False))
            own.update(self.module.named_buffers(remove_duplicate=False))
        for name, tensor in params.items():
            if name not in own:
                raise KeyError(
                    f"{self}: `params` has {name!r}, which is not a parameter of the module. "
                    f"Its names look like {list(own)[:3]}."
                )
            if not isinstance(tensor, Tensor):
                raise TypeError(
                    f"{self}: `params[{name!r}]` is a {type(tensor).__name__}. Pass a tensor."
                )
        return own

    def _caution_if_stale(
        self, flags: RetryFlags, own: Mapping[str, Tensor], params: Mapping[str, Tensor]
    ) -> None:
        """`module.to(...)` and `p.data = ...` give a Parameter a new storage, and `params` none."""
        for name, reference in self._handed_out.items():
            first, now = reference(), own.get(name)
            if first is None or type(now) is not nn.Parameter or shares_storage(first, now):
                continue
            if name in params and storage_id(params[name]) == storage_id(first):
                flags.caution(
                    f"{self}: params[{name!r}] no longer shares the module's storage, so it holds "
                    "old weights. Call make_pure again, or clone `params` if those are meant.",
                    self._warned,
                )
                return


def _by_name(name: str, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return attrgetter(name)(module)(*args, **kwargs)


def _selected(module: nn.Module, trainable: Mapping[str, Tensor], select: Select) -> list[str]:
    if select is None:
        return list(trainable)
    # A tied weight may be asked for by any of its names.
    first_name = {id(tensor): name for name, tensor in trainable.items()}
    known_as = {
        alias: first_name[id(tensor)]
        for alias, tensor in module.named_parameters(remove_duplicate=False)
        if id(tensor) in first_name
    }
    tests = [select] if isinstance(select, str) or callable(select) else list(select)
    chosen: set[str] = set()
    for test in tests or [""]:
        matches = {
            name
            for alias, name in known_as.items()
            if (test(alias) if callable(test) else fnmatchcase(alias, test))
        }
        if not matches:
            raise ValueError(
                f"make_pure: `select` {test!r} matches no trainable parameter. The names look like "
                f"{list(trainable)[:3]}; patterns match whole names, as in '*.weight'."
            )
        chosen |= matches
    return [name for name in trainable if name in chosen]
