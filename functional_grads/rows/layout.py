"""The shape of a result: a row's leaves, the number of rows, and the trees around them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from .. import trees
from .base import Dense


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


def _only(parts: list[Any]) -> Any:
    return parts[0]


@dataclass(frozen=True)
class Layout:
    leaves: Sequence[Leaf]
    template: Any
    """The differentiated arguments: the tree that a row has."""
    tree: Callable[[Sequence[Any]], Any]
    """Puts one value for each leaf into that tree."""
    shapes: Sequence[torch.Size]
    """The rows' shape for each of the function's outputs. Rows are numbered through them all."""
    by_output: Callable[[list[Any]], Any] = field(default=_only)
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

    def flat(self, count: int) -> Layout:
        """The layout of `count` rows on one axis."""
        return replace(self, shapes=[torch.Size([count])], by_output=_only)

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
