"""A module's call with other tensors in its slots, inside a context."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from .context import Context
from .interception import Interceptor
from .scope import Scope

Method = Callable[..., Any]
"""`method(module, *args, **kwargs)`."""


def pure_call(
    context: Context,
    module: nn.Module,
    members: Mapping[nn.Module, str],
    given: Mapping[int, Tensor],
    batch_norm: str,
    method: Method | None,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    """`given` maps the ids of the module's tensors to those that take their places."""
    modules, interceptor = context.modules, Interceptor(context)
    if not modules.scopes:
        given = {key: context.stand_ins.aliases.get(id(own), own) for key, own in given.items()}
    context.mutation.protect_inputs((*args, *kwargs.values()))
    scope = Scope(module, members, given, batch_norm, context.stand_ins, context.mutation)
    tracing = torch.jit.is_tracing()  # where `functional_call` refuses to run
    try:
        interceptor.open(scope, fills_parameters=tracing)
        if context.autograd_state is None:  # no hook will report those kept in plain containers
            for other in scope.snapshot.modules:
                interceptor.meet(other)
        if tracing:
            return Holder(module, method)(*args, **kwargs)
        root, slots = held(module, method, scope.parameters)
        return torch.func.functional_call(root, slots, args, kwargs, tie_weights=False)
    finally:
        modules.close(scope, context.has_backward_code())


def held(
    module: nn.Module, method: Method | None, slots: dict[str, Tensor]
) -> tuple[nn.Module, dict[str, Tensor]]:
    """The module and the slots in a form that `functional_call` takes."""
    if method is None and not isinstance(module, (torch.jit.ScriptModule, nn.DataParallel)):
        return module, slots
    return Holder(module, method), {f"module.{name}": own for name, own in slots.items()}


class Holder(nn.Module):
    """`functional_call` runs only `forward`, and refuses a scripted or parallel root."""

    def __init__(self, module: nn.Module, method: Method | None) -> None:
        super().__init__()
        self.module, self.method = module, method

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:  # no hook should see this module
        if self.method is None:
            return self.module(*args, **kwargs)
        return self.method(self.module, *args, **kwargs)
