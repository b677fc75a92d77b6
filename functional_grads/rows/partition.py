"""A call's rows, sorted into blocks whose members differ only along one axis of their shape."""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor

from .. import torch_private
from .layout import Layout


class Partition:
    """Blocks are numbered like the elements of the rows' shape without that axis.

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
