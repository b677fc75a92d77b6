"""The samples of a chunk, side by side under `vmap`."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import torch_private, trees
from ..errors import Disagreement, Unsupported
from .random.draws import PassDraws
from .random.rng import RNGState


class Batch:
    """One `vmap` level, with a way down to the *physical* tensors, whose axis 0 is the sample.

    Plain autograd records on the physical tensors. The samples cannot mix, so one ordinary
    backward pass from the sum of their losses carries each sample's own gradient.

    It is made inside the function that `torch.func.vmap` maps, with `rng.under_vmap` as that
    call's `randomness`.
    """

    def __init__(self, samples: Sequence[int], rng: RNGState) -> None:
        self.samples, self.count, self.rng = samples, len(samples), rng
        level = torch_private.transform_level()
        assert level is not None
        self.level = level
        self.replay: PassDraws | None = None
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
            if self.replay is None:
                results = list(map(one, range(self.count)))
            else:
                results = self.replay.for_each(self.samples, one)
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
