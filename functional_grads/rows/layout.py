"""The shape of a result: a row's leaves, the number of rows, and the trees around them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from .. import torch_private, trees
from .dense import Dense


class Leaf:
    """One differentiated tensor, and the real matrix that reductions see it as."""

    __slots__ = ("device", "dtype", "height", "shape", "width")

    def __init__(self, shape: torch.Size, dtype: torch.dtype, device: torch.device) -> None:
        self.shape, self.dtype, self.device = shape, dtype, device
        self.height = shape[0] if shape else 1
        self.width = shape[1:].numel() * (2 if dtype.is_complex else 1)

    @property
    def wide(self) -> torch.dtype:
        """The dtype that reductions work in."""
        return torch.float64 if self.dtype in (torch.float64, torch.complex128) else torch.float32

    @property
    def nbytes(self) -> int:
        return self.shape.numel() * self.dtype.itemsize

    def matrices(self, tensors: Tensor) -> Tensor:
        """`(n, *shape) -> (n, height, width)`, as a view where it can be."""
        if self.dtype.is_complex:
            tensors = torch.view_as_real(tensors.to(self.dtype).resolve_conj())
        return tensors.reshape(tensors.shape[0], self.height, self.width)

    def rows(self, tensors: Tensor) -> Dense:
        return Dense(self.matrices(tensors.to_dense() if tensors.is_sparse else tensors))

    def restore(self, matrices: Tensor) -> Tensor:
        """`(..., height, width) -> (..., *shape)`."""
        shape = (*matrices.shape[:-2], *self.shape)
        if self.dtype.is_complex:
            return torch.view_as_complex(matrices.reshape(*shape, 2).contiguous())
        return matrices.reshape(shape)

    def zeros(self, count: int) -> Tensor:
        """`count` matrices of zeros that take no memory."""
        zero = torch.zeros((), dtype=self.wide, device=self.device)
        return zero.expand(count, self.height, self.width)


@dataclass(frozen=True)
class Layout:
    """How many rows a call has, which leaves each row has, and the trees that the user sees."""

    leaves: Sequence[Leaf]
    template: Any
    """The differentiated arguments: the tree that a row has."""
    tree: Callable[[Sequence[Any]], Any]
    """Puts one value for each leaf into that tree."""
    shapes: Sequence[torch.Size]
    """The rows' shape for each of the function's outputs. Rows are numbered through them all."""
    by_output: Callable[[list[Any]], Any] = itemgetter(0)
    """Puts one value for each output into the outputs' tree."""
    offset: int | None = None
    """Where these rows start, if they are one batch of many."""

    @cached_property
    def count(self) -> int:
        return sum(shape.numel() for shape in self.shapes)

    @cached_property
    def device(self) -> torch.device:
        return self.leaves[0].device

    @cached_property
    def wide(self) -> torch.dtype:
        double = any(leaf.wide == torch.float64 for leaf in self.leaves)
        return torch.float64 if double else torch.float32

    @cached_property
    def row_bytes(self) -> int:
        return sum(leaf.nbytes for leaf in self.leaves)

    @cached_property
    def starts(self) -> list[int]:
        """Where each leaf starts in a flat row, and then that row's length."""
        return [0, *accumulate(leaf.shape.numel() for leaf in self.leaves)]

    def flat(self, count: int) -> Layout:
        """The layout of `count` rows on one axis."""
        return replace(self, shapes=[torch.Size([count])], by_output=itemgetter(0))

    def groups(self) -> Iterator[tuple[slice, torch.Size]]:
        """Each output's rows and their shape."""
        start = 0
        for shape in self.shapes:
            yield slice(start, start + shape.numel()), shape
            start += shape.numel()

    def per_row(self, values: Sequence[Tensor], build: Callable[[list[Tensor]], Any]) -> Any:
        """Tensors of `(count, ...)` as `build` of their `(*R, ...)` parts, for each output."""

        def part(value: Tensor, rows: slice, shape: torch.Size) -> Tensor:
            value = value if len(self.shapes) == 1 else value[rows]
            return value if len(shape) == 1 else value.reshape((*shape, *value.shape[1:]))

        return self.by_output(
            [build([part(value, *group) for value in values]) for group in self.groups()]
        )

    def by_leaf(self, tree: Any, name: str) -> list[tuple[str, Any]]:
        """Each leaf's path, and what a tree that mirrors a row has there."""
        given = trees.mirror(tree, self.template, name)
        places = zip(
            trees.paths(self.template), trees.flatten(self.template)[0], given, strict=True
        )
        return [(path, value) for path, leaf, value in places if leaf is not None]

    def like_a_row(self, tree: Any, name: str, stack: tuple[int, ...] = ()) -> list[Tensor]:
        """The leaves of a tree that must have a row's structure, and its shapes behind `stack`."""
        found = self.by_leaf(tree, name)
        for leaf, (path, value) in zip(self.leaves, found, strict=True):
            if not isinstance(value, Tensor) or value.shape != (*stack, *leaf.shape):
                arrived = tuple(value.shape) if isinstance(value, Tensor) else type(value).__name__
                remedy = "Pass a tree like the differentiated argument."
                if stack:
                    remedy = f"With stacked=True, pass {(*stack, *leaf.shape)}: one for each query."
                elif isinstance(value, Tensor) and value.shape[1:] == leaf.shape:
                    remedy += " For several of them on a first axis, pass stacked=True."
                raise ValueError(
                    f"reduce: `{name}{path}` is {arrived}, but a row has a tensor of shape "
                    f"{tuple(leaf.shape)} there. {remedy}"
                )
        return [value for _, value in found]


class Partition:
    """A call's rows, sorted into blocks whose members differ only along one axis of their shape.

    Blocks are numbered like the elements of the rows' shape without that axis.

    Args:
        name: What to call the axis in a message.

    Attributes:
        layout: The layout that has one row for each block.
    """

    def __init__(self, rows: Layout, axis: int, name: str) -> None:
        shapes = [tuple(shape) for shape in rows.shapes]
        if not all(-len(shape) <= axis < len(shape) for shape in shapes):
            raise ValueError(
                f"{name} is {axis}, but the rows have the shape {', '.join(map(str, shapes))}. "
                "Pass one of its axes; an integer in `pixels` drops an axis."
            )
        if len({shape[axis] for shape in shapes}) > 1:
            raise ValueError(
                f"{name} is {axis}, and the outputs' shapes {shapes} differ along that axis. "
                "Choose the outputs that agree with `pixels=`, and the others in a second call."
            )
        self.rows, self.size = rows, shapes[0][axis]
        self.axes = [axis % len(shape) for shape in shapes]
        rest = [s[:a] + s[a + 1 :] for s, a in zip(shapes, self.axes, strict=True)]
        self.layout = replace(rows, shapes=list(map(torch.Size, rest)))
        self.count = self.layout.count

    @cached_property
    def numbers(self) -> Tensor:
        """`(count, size)`: each block's rows, on the CPU."""
        with torch_private.outside_transforms():
            parts = [
                torch.arange(own.start, own.stop, device="cpu").view(shape).movedim(axis, -1)
                for (own, shape), axis in zip(self.rows.groups(), self.axes, strict=True)
            ]
            return torch.cat([part.flatten() for part in parts]).view(self.count, self.size)

    @cached_property
    def _places(self) -> Tensor:
        with torch_private.outside_transforms():
            places = torch.arange(self.rows.count, device="cpu")
            return torch.empty_like(places).scatter_(0, self.numbers.flatten(), places)

    def locate(self, rows: slice | Tensor) -> tuple[Tensor, Tensor]:
        """Some rows' blocks, and their places in those."""
        places = self._places[rows]
        return places // self.size, places % self.size

    def among(self, spans: list[tuple[slice, slice]]) -> tuple[Tensor, Tensor]:
        """The blocks that some spans of rows make up, and `(n, size)`, their members' numbers in a
        second numbering. Each span comes in both."""
        places, order = torch.cat([self._places[rows] for rows, _ in spans]).sort()
        own = torch.cat([torch.arange(own.start, own.stop, device="cpu") for _, own in spans])
        return places[:: self.size] // self.size, own[order].view(-1, self.size)


Picks = Tensor | list[Tensor] | None
"""The chosen elements of a flattened output: some, a list of each sample's own, or all."""


@dataclass(frozen=True)
class PixelLayout(Layout):
    """The layout of rows that belong to elements of a function's outputs."""

    outputs: Sequence[torch.Size] = ()
    """For each output that has rows, its shape in one evaluation."""
    picks: Sequence[Picks] = ()
    split: bool = False
    """Whether each sample has an evaluation of its own."""

    @property
    def ragged(self) -> bool:
        """Whether the samples differ in which elements have rows."""
        return any(isinstance(picks, list) for picks in self.picks)

    def elements(self, output: int, sample: int) -> Tensor:
        """The element that each of one evaluation's rows belongs to, on the CPU."""
        picks = self.picks[output]
        if picks is None:
            return torch.arange(self.outputs[output].numel(), device="cpu")
        return (picks[sample] if isinstance(picks, list) else picks).cpu()
