"""Dual numbers that mean what reverse mode means: one evaluation, one direction, no graph kept.

Torch's own ignore `no_grad` and custom `backward` methods. Here an operation under `no_grad`
sees no tangents, and a custom Function or an operation that is not in `native` is transposed on
its own. The inputs also require grad, with nothing saved: the function behaves as it does in
reverse mode, and code that no mode sees gives itself away by the autograd nodes that it makes.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.autograd.graph import get_gradient_edge, saved_tensors_hooks
from torch.overrides import TorchFunctionMode

from .. import torch_private, trees
from ..errors import Unsupported, is_out_of_memory
from ..interpreter import Context
from ..interpreter.tangents import without_tangents
from ..ops import writes
from .native import NEEDS_GRAPH, family_of, is_native, is_steep
from .pushforward import Pushforward
from .shortcuts import shortcut

_QUERIES = frozenset(
    "shape size dim ndim numel len dtype device is_cuda requires_grad detach".split()  # noqa: SIM905
)


def tangent_of(tensor: Tensor) -> Tensor | None:
    return forward_ad.unpack_dual(tensor).tangent if tensor.requires_grad else None


def _tracked(tensor: Tensor) -> bool:
    """Under `vmap`, only the physical tensor tells."""
    return torch_private.innermost(tensor).requires_grad


def _discard(_: Any) -> Any:
    return None


class Duals(TorchFunctionMode):
    """The mode that the function runs under, inside `context` and a `forward_ad.dual_level`.

    Raises:
        Unsupported: The function does something that needs the whole graph.
    """

    def __init__(self, context: Context, lenient: bool = False) -> None:
        super().__init__()
        self.context, self.lenient = context, lenient
        self._raw: set[int] = set()  # storages reached through `.data`
        self._busy = False

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Around one run of the function."""
        self._mark = torch_private.next_node_number()
        self.context.around_function = self._function
        with self:
            yield
        self._check_unseen()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._watched(self._operation, func, args, kwargs or {})

    def _function(self, function: Any, apply: Any, args: Any, kwargs: Any) -> Any:
        def custom(apply: Any, args: Any, kwargs: Any) -> Any:
            if not torch.is_grad_enabled():
                return apply(
                    *trees.map_operands(Tensor.detach, args),
                    **trees.map_operands(Tensor.detach, kwargs),
                )
            if self.lenient and function.jvp is not torch.autograd.Function.jvp:
                return apply(*args, **kwargs)
            return self._transposed(function.__name__, apply, args, kwargs)

        return self._watched(custom, apply, args, kwargs)

    def _watched(self, work: Any, func: Any, args: Any, kwargs: Any) -> Any:
        if self._busy:
            return func(*args, **kwargs)
        self._check_unseen()
        self._busy = True
        try:
            with torch_private.without_function_modes():
                args, values = map(self.context.resolve, (args, tuple(kwargs.values())))
            return work(func, args, dict(zip(kwargs, values, strict=True)))
        except RuntimeError as error:
            if is_out_of_memory(error):
                raise
            # As a signal, no `except` in the function can turn it into another result.
            raise Unsupported(f"`{family_of(func)}` fails on dual numbers: {error}") from error
        finally:
            self._busy, self._mark = False, torch_private.next_node_number()

    def _check_unseen(self) -> None:
        if (
            torch_private.next_node_number() != self._mark
            or self.context.hooks
            or self.context.scripted
        ):
            raise Unsupported("`fn` has hooks, or runs TorchScript or compiled extensions")

    def _operation(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name = family_of(func)
        targets = writes(func, args, kwargs)
        if name in _QUERIES and not targets and not func.__name__.endswith(("detach_", "grad_")):
            return func(*args, **kwargs)
        tracked = any(map(_tracked, trees.operands((args, kwargs))))
        if tracked and name in NEEDS_GRAPH | _QUERIES:
            raise Unsupported(f"`fn` uses `{name}`, which needs the graph")
        if any(torch_private.storage_id(target) in self._raw for target in targets):
            raise Unsupported("`fn` writes through `.data`, which changes saved tensors")
        if not tracked:
            return func(*args, **kwargs)
        if name == "data":
            self._raw.add(torch_private.storage_id(args[0]))
            return func(*args)
        if not torch.is_grad_enabled():
            return without_tangents(func, args, kwargs)
        if is_native(name, args, kwargs):
            batch = self.context.batch
            with saved_tensors_hooks(_discard, _discard):
                result = None if kwargs or targets or batch else shortcut(name, func, args)
                result = func(*args, **kwargs) if result is None else result
            if is_steep(name, args) and args and not targets:
                with self._below_vmap():
                    _keep_zeros(*trees.map_operands(self._physical, (args[0], result)))
            return result
        if not targets:
            return self._transposed(name, func, args, kwargs)
        if len(targets) > 1 or not args or targets[0] is not args[0]:
            raise Unsupported(f"`{name}` writes to a tensor other than its first")

        def on_a_copy(target: Tensor, *rest: Any, **options: Any) -> Tensor:
            func(copy := target.clone(), *rest, **options)
            return copy

        args[0].copy_(self._transposed(name, on_a_copy, args, kwargs))
        return None if name == "setitem" else args[0]

    def _physical(self, tensor: Tensor) -> Tensor:
        batch = self.context.batch
        return batch.unwrap(tensor) if batch and batch.holds(tensor) else tensor

    def _like(self, tensor: Tensor, physical: Tensor) -> Tensor:
        batch = self.context.batch
        return batch.wrap(physical) if batch and batch.holds(tensor) else physical

    @contextmanager
    def _below_vmap(self) -> Iterator[None]:
        if self.context.batch is None:
            yield
        else:
            with torch_private.OneLevelDown(), torch_private.without_function_modes():
                yield

    def _transposed(self, name: str, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """One operation by plain autograd, and its tangents from its own backward pass."""
        duals: dict[int, tuple[Tensor, Tensor]] = {}
        primals: list[Tensor] = []
        tangents: list[Tensor] = []

        def unpacked(tensor: Tensor) -> Tensor:
            with self._below_vmap():
                if tangent_of(physical := self._physical(tensor)) is None:
                    return tensor
                primal, tangent = forward_ad.unpack_dual(physical)
                primals.append(primal)
                tangents.append(tangent.detach().unsqueeze(0))
            own = self._like(tensor, primal)
            duals[id(own)] = own, tensor
            return own

        args, kwargs = trees.map_operands(unpacked, args), trees.map_operands(unpacked, kwargs)
        with self._below_vmap():
            edges = [get_gradient_edge(primal) for primal in primals]
        result = func(*args, **kwargs)
        made = [t for t in trees.operands(result) if _tracked(t) and id(t) not in duals]
        with self._below_vmap():
            if any(p.grad_fn is not edge.node for p, edge in zip(primals, edges, strict=True)):
                raise Unsupported(f"`{name}` changes its input in place")
            outputs = list(map(self._physical, made)) if primals else []
            shared = set(map(torch_private.storage_id, primals)) - {0}
            if any(torch_private.storage_id(t) in shared for t in outputs):
                raise Unsupported(f"`{name}` returns a view of its input")
        if outputs:
            with self._below_vmap():
                push = Pushforward(outputs, edges, lenient=self.lenient, keep_graph=False)
                theirs = set(map(torch_private.storage_id, tangents))
                pushed = [t[0].detach() for t in push(tangents)]
                pushed = [t.clone() if torch_private.storage_id(t) in theirs else t for t in pushed]
                outputs = list(map(torch_private.make_dual, outputs, pushed))
            for tensor, dual in zip(made, outputs, strict=True):
                duals[id(tensor)] = tensor, self._like(tensor, dual)
        return trees.map_operands(lambda t: duals[id(t)][1] if id(t) in duals else t, result)


def _keep_zeros(x: Any, y: Tensor) -> None:
    """A zero tangent stays zero where the slope is infinite, as in `relu(x).sqrt()`."""
    arriving, pushed = tangent_of(x) if isinstance(x, Tensor) else None, tangent_of(y)
    if arriving is not None and pushed is not None:
        pushed = pushed.detach()
        if pushed.is_cuda or pushed.sum().isnan():  # on a GPU the question costs more than the fill
            pushed.masked_fill_(arriving == 0, 0)
