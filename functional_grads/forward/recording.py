"""One evaluation as a pure function of the leaves, for `jacfwd` to differentiate.

`jacfwd` calls its function for every chunk, but the user's runs once: all columns and the aux
values must belong to one evaluation. So we note the operations that the gradient would flow
through. All else is a constant, as it is in reverse mode: random draws, NumPy, `no_grad`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge
from torch.overrides import TorchFunctionMode

from .. import torch_private, trees
from ..engine.call import Call
from ..engine.passes import Pass, Result
from ..interpreter import Context
from ..interpreter.graph import nodes_behind
from ..ops import writes
from .linearity_tracker import memory_of
from .native import DROPOUTS, NEEDS_GRAPH, agrees, family_of
from .unfused import UNFUSED
from .weak import WeakById


@dataclass(frozen=True)
class _Variable:
    """Stands for a tensor that depends on the leaves."""

    number: int


class _Step(NamedTuple):
    func: Callable[..., Any]
    arguments: tuple[Any, dict[str, Any]]
    results: list[_Variable]


class Recording(TorchFunctionMode):
    """Watches an evaluation. Afterwards `recording(leaves)` gives its outputs anew.

    Attributes:
        obstacle: The first thing at which forward mode may differ from reverse mode.
    """

    def __init__(self, context: Context, leaves: Sequence[Tensor]) -> None:
        super().__init__()
        self.context, self.leaves = context, [leaf.detach() for leaf in leaves]
        self.obstacle: str | None = None
        self._steps: list[_Step] = []
        self._variables, self._memories = WeakById(), WeakById()
        self._count = 0
        self._constants = [(leaf, _version(leaf)) for leaf in self.leaves]
        self._histories: list[Any] = []  # the autograd nodes that made the constants
        self._inputs = [self._define(leaf) for leaf in leaves]
        self._outputs: list[Any] = []

    def __call__(self, leaves: Sequence[Tensor]) -> list[Tensor]:
        values = dict(zip(self._inputs, leaves, strict=True))
        for step, spent in zip(self._steps, self._spent, strict=True):
            args, kwargs = trees.map_operands(values.__getitem__, step.arguments, _Variable)
            values.update(
                zip(step.results, trees.operands(step.func(*args, **kwargs)), strict=True)
            )
            for variable in spent:
                del values[variable]
        return trees.map_operands(values.__getitem__, self._outputs, _Variable)

    @cached_property
    def _spent(self) -> list[list[_Variable]]:
        """For each step, the variables that nothing reads after it."""
        last: dict[_Variable, int] = {}
        for place, step in enumerate([*self._steps, self._outputs]):
            trees.map_operands(lambda v, at=place: last.update({v: at}), step, _Variable)  # type: ignore[misc]
        spent: list[list[_Variable]] = [[] for _ in range(len(self._steps) + 1)]
        for variable, place in last.items():
            spent[place].append(variable)
        return spent[:-1]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self.obstacle is not None:
            return func(*args, **(kwargs or {}))
        args, kwargs = self.context.resolve(args), kwargs or {}
        kwargs = dict(zip(kwargs, self.context.resolve(tuple(kwargs.values())), strict=True))
        with torch_private.without_function_modes():
            name, targets = family_of(func), writes(func, args, kwargs)
            known = self._variables
            varies = any(t in known for t in trees.operands((args, kwargs)))
            flows = varies and torch.is_grad_enabled()
            if torch_private.transform_level() is not None or torch_private.forward_ad_active():
                self._refuse("`fn` runs a transform of its own")
            elif varies and (
                name in NEEDS_GRAPH or func in (Tensor.detach_, Tensor.requires_grad_)
            ):
                self._refuse(f"`fn` uses `{name}`")
            elif any(memory_of(t) in self._memories for t in targets if not (flows and t in known)):
                self._refuse(f"`{name}` writes to a tensor out of autograd's sight")
            elif flows and len(targets) == 1 and targets[0] not in known:
                self._note(Tensor.clone, (targets[0].clone(),), {}, targets)  # a canvas to fill
        if not flows or self.obstacle is not None:
            return func(*args, **kwargs)
        if name in DROPOUTS and args and kwargs.get("training") and not targets:
            mask = func(torch.ones_like(args[0]), *args[1:], **kwargs)
            func, name, args, kwargs = torch.mul, "mul", (args[0], mask), {}
        result = func(*args, **kwargs)
        with torch_private.without_function_modes():
            results = trees.operands(result)
            if targets or any(tensor.requires_grad for tensor in results):
                if agrees(name, args, kwargs, results):
                    self._note(UNFUSED.get(name, func), args, kwargs, results)
                else:
                    self._refuse(f"torch's forward rule for `{name}` may differ")
        return result

    def finish(self, outputs: list[Tensor], leaves: Sequence[Tensor]) -> None:
        """Name the outputs, and look for what no operation has shown."""
        self._outputs = trees.map_operands(self._operand, outputs)
        context, starts = self.context, {get_gradient_edge(leaf).node for leaf in leaves}
        if context.hooks or context.functions or context.scripted:
            self._refuse("`fn` has hooks, custom Functions or TorchScript")
        elif not starts.isdisjoint(nodes_behind(self._histories)):
            self._refuse("`fn` computes where no mode sees it")
        elif any(_version(t) != version for t, version in self._constants):
            self._refuse("`fn` changes a tensor after using it")
        self._histories = []

    def _refuse(self, obstacle: str) -> None:
        self.obstacle, self._steps, self._constants = self.obstacle or obstacle, [], []

    def _note(self, func: Any, args: Any, kwargs: dict[str, Any], results: list[Tensor]) -> None:
        arguments = trees.map_operands(self._operand, (args, kwargs))
        self._steps.append(_Step(func, arguments, [self._define(t) for t in results]))

    def _define(self, tensor: Tensor) -> _Variable:
        self._count += 1
        self._memories[memory_of(tensor)] = True
        self._variables[tensor] = variable = _Variable(self._count)
        return variable

    def _operand(self, tensor: Tensor) -> _Variable | Tensor:
        if tensor in self._variables:
            return self._variables[tensor]
        self._memories[memory_of(tensor)] = True
        self._histories.append(tensor.grad_fn)
        self._constants.append((constant := tensor.detach(), _version(tensor)))
        return constant


def _version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else torch_private.version_of(tensor)


class RecordedPass(Pass):
    """A pass of plain autograd that also has a `recording`."""

    def __init__(self, call: Call, sample: int) -> None:
        super().__init__(call, [sample], vmap_safe=True)

    def __call__(self, *leaves: Tensor) -> Result:
        outputs, aux = super().__call__(*leaves)
        self.recording.finish(outputs, leaves)
        return outputs, aux

    def evaluate(self, given: list[Any]) -> tuple[Any, Any]:
        def start() -> Recording:
            with torch_private.without_function_modes():
                own = [given[place] for place in self.call.arguments.wrt]
                self.recording = Recording(self.context, own)
            return self.recording

        return self.evaluate_under(start, given)

    def outputs_of(self, result: Any) -> list[Tensor]:
        with self.recording:
            return super().outputs_of(result)
