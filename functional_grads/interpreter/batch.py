"""The samples of a chunk, side by side under `vmap`."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import torch_private, trees
from ..errors import Disagreement, Unsupported
from ..ops.registry import spellings
from .draws import PassDraws, RNGState

_NAMES = "new_ones new_zeros new_full new_empty new_tensor new ones_like zeros_like full_like "
FACTORIES = frozenset(spellings(_NAMES + "empty_like"))


class Batch:
    """One `vmap` level, with a way down to the *physical* tensors, whose axis 0 is the sample.

    Plain autograd records on the physical tensors. The samples cannot mix, so one ordinary
    backward pass from the sum of their losses carries each sample's own gradient.

    It is made inside the function that `torch.func.vmap` maps, with `rng.under_vmap` as that
    call's `randomness`.
    """

    def __init__(self, samples: Sequence[int], rng: RNGState) -> None:
        self.samples, self.count, self.rng = samples, len(samples), rng
        torch_private.require_watchers()
        level = torch_private.transform_level()
        assert level is not None
        self.level = level
        self.draws: PassDraws | None = None
        """The draws of the pass that is running."""

    def is_innermost(self) -> bool:
        """False where the function has opened a transform of its own above this one."""
        return torch_private.transform_level() == self.level

    def holds(self, tensor: Any) -> bool:
        """Whether a tensor has a value for each sample."""
        return isinstance(tensor, Tensor) and torch_private.level_of(tensor) == self.level

    def wrap(self, physical: Tensor) -> Tensor:
        return torch_private.add_batch_axis(physical, 0, self.level)

    def unwrap(self, tensor: Tensor) -> Tensor:
        """`(samples, *tensor.shape)`. A tensor that the samples share is expanded."""
        physical, axis = torch_private.split_batch_axis(tensor, self.level)
        if axis is None:
            return physical.expand(self.count, *physical.shape)
        return physical.movedim(axis, 0) if axis else physical

    def spread(self, tensor: Tensor) -> Tensor:
        """A copy in which each sample can write its own values."""
        return self.wrap(self.unwrap(tensor).clone(memory_format=torch.contiguous_format))

    def each(self, name: str, work: Callable[[int, Any], Any], arguments: Any) -> Any:
        """Loop over the samples for one operation: `work(place, arguments of that sample)`."""
        leaves, spec = trees.flatten(arguments)
        columns = [self._column(leaf) for leaf in leaves]

        def one(place: int) -> tuple[list[Any], trees.Spec]:
            return trees.flatten(work(place, spec.unflatten([own[place] for own in columns])))

        with torch_private.OneLevelDown():
            if self.draws is None:
                results = list(map(one, range(self.count)))
            else:
                results = self.draws.for_each(self.samples, one)
            self.agree(name, [(str(form), *map(_key, parts)) for parts, form in results])
            across = list(zip(*(parts for parts, _ in results), strict=True))
            joined = [torch.stack(c) if isinstance(c[0], Tensor) else c[0] for c in across]
        return results[0][1].unflatten(
            [self.wrap(part) if isinstance(part, Tensor) else part for part in joined]
        )

    def agree(self, name: str, keys: Sequence[Hashable]) -> None:
        if len(set(keys)) > 1:
            raise Disagreement(name, keys)

    def _column(self, leaf: Any) -> Sequence[Any]:
        if isinstance(leaf, slice):
            bounds = map(self._column, (leaf.start, leaf.stop, leaf.step))
            return [slice(*own) for own in zip(*bounds, strict=True)]
        return self.unwrap(leaf).unbind() if self.holds(leaf) else [leaf] * self.count


def _key(part: Any) -> Hashable:
    """What samples must share for a result to stand for them all."""
    if isinstance(part, Tensor):
        return part.shape, part.dtype
    if part is None or isinstance(part, (bool, int, float, complex, str, torch.Size)):
        return repr(part)
    raise Unsupported(f"a value of each sample leaves torch as a {type(part).__name__}")


class Constants:
    """Constants that the function makes under `vmap` and keeps, such as a table of positions.

    `x.new_ones(4)` has a value for each sample, so it would be unusable once `vmap` ends. Those
    that outlive the function, and that all samples agree on, become plain tensors.
    """

    def __init__(self, batch: Batch) -> None:
        self._batch = batch
        self._candidates: dict[int, weakref.ref[Tensor]] = {}
        """With no callbacks, inside which Python would swallow an interrupt."""

    def note(self, func: Any, args: Any, result: Any) -> None:
        """Note an operation's result, which may be constant if its positional arguments are."""
        holds, known = self._batch.holds, self._candidates
        operands = args[0] if args and type(args[0]) in (list, tuple) else args
        if func in FACTORIES or all(map(self._is_candidate, filter(holds, operands))):
            for tensor in result if type(result) in (list, tuple) else (result,):
                if holds(tensor):
                    known[id(tensor)] = weakref.ref(tensor)

    def _is_candidate(self, tensor: Tensor) -> bool:
        return id(tensor) in self._candidates and self._candidates[id(tensor)]() is tensor

    def make_plain(self) -> None:
        with torch_private.without_function_modes():
            alive = [reference() for reference in self._candidates.values()]
            for tensor in (tensor for tensor in alive if tensor is not None):
                physical = self._batch.unwrap(tensor)
                plain = torch_private.level_of(physical) == -1 and physical.layout == torch.strided
                if plain and not physical.requires_grad and not physical.is_meta:
                    with torch_private.outside_transforms():
                        if torch.equal(physical, physical[:1].expand_as(physical)):
                            torch_private.become(tensor, physical[0].clone())
