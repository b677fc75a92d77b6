"""Modules as pure functions."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any, Literal

from torch import Tensor, nn

from ..interpreter import LOCK, Context, current
from ..interpreter.modules import Loan, uninitialised

Select = str | Sequence[str] | Callable[[str], bool] | None

_handed_out: set[tuple[str, tuple[int, ...]]] = set()


def make_pure(
    module: nn.Module,
    *,
    select: Select = None,
    batch_norm: Literal["error", "running", "batch"] = "error",
    detach: bool = True,
) -> tuple[Callable[..., Any], dict[str, Tensor]]:
    """Split a module into a function and its trainable parameters.

    `f(params, *args, **kwargs)` is `module(*args, **kwargs)` with `params` in place of the
    module's own. It reads the module's buffers, other parameters and train/eval mode at each
    call, and never changes the module.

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
    with LOCK:
        if any(map(nn.parameter.is_lazy, [*module.parameters(), *module.buffers()])):
            raise uninitialised(module)
        trainable = {name: p for name, p in module.named_parameters() if p.requires_grad}
        names = _selected(module, trainable, select)
        params = {name: trainable[name].detach() if detach else trainable[name] for name in names}
    _handed_out.update((name, tuple(tensor.shape)) for name, tensor in params.items())
    return PureFunction(module, batch_norm), params


class PureFunction:
    """The `f` of `make_pure`."""

    def __init__(self, module: nn.Module, batch_norm: str) -> None:
        self.module, self.batch_norm = module, batch_norm

    def __repr__(self) -> str:
        return f"make_pure({type(self.module).__name__})"

    def __call__(self, params: Mapping[str, Tensor], /, *args: Any, **kwargs: Any) -> Any:
        if (context := current()) is not None:
            return self._inside(context, params, args, kwargs)
        with Context() as context:
            return context.call(self._inside, (context, params, args, kwargs))

    def _inside(
        self, context: Context, params: Mapping[str, Tensor], args: Any, kwargs: Any
    ) -> Any:
        context.protect_inputs((*args, *kwargs.values()))
        with Loan(context, self.module, self._slots(context, params), self.batch_norm):
            return self.module(*args, **kwargs)

    def _slots(self, context: Context, params: Mapping[str, Tensor]) -> dict[int, Tensor]:
        """`params`, keyed by the ids of the tensors that they replace."""
        if not isinstance(params, Mapping):
            raise TypeError(
                f"{self}: the first argument is a {type(params).__name__}, but must be the dict "
                "of parameters. Call f(params, x)."
            )
        own: dict[str, Tensor] = dict(self.module.named_parameters(remove_duplicate=False))
        if not params.keys() <= own.keys():
            own.update(self.module.named_buffers(remove_duplicate=False))
        given = {}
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
            given[id(own[name])] = (
                context.aliases.get(id(tensor), tensor) if not context.loans else tensor
            )
        return given


def are_parameters(tree: Any) -> bool:
    """Whether a dict looks like a module's parameters, perhaps after some training steps."""
    return isinstance(tree, Mapping) and all(
        isinstance(name, str)
        and isinstance(tensor, Tensor)
        and ("." in name or (name, tuple(tensor.shape)) in _handed_out)
        for name, tensor in tree.items()
    )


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
