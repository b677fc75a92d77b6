"""Any function of a row."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from .. import trees
from ..rows import Layout, Rows
from .reduction import Chunk, Reduction


@dataclass(repr=False, eq=False)
class Map(Reduction):
    holds = True
    fn: Callable[[Any], Any]
    spec: trees.Spec | None = None
    """Once it has run: the structure of `fn`'s result."""

    def __repr__(self) -> str:
        return f"map({getattr(self.fn, '__name__', self.fn)})"

    def bind(self, layout: Layout) -> Reduction:
        return replace(self)

    def step(self, chunk: Chunk, leaf: int, rows: Rows) -> None:
        chunk.pieces[leaf] = rows.compact()

    def close(self, chunk: Chunk) -> list[Tensor]:
        layout, results = chunk.layout, []
        for number in range(chunk.count):
            row = [
                leaf.restore(chunk.pieces[place][number : number + 1].dense()[0])
                for place, leaf in enumerate(layout.leaves)
            ]
            own = [t.to(leaf.dtype, copy=True) for t, leaf in zip(row, layout.leaves, strict=True)]
            parts, self.spec = trees.flatten(self.fn(layout.tree(own)))
            # A copy: a slice of the row would keep all of it alive.
            results.append([_as_tensor(part, layout.device).clone() for part in parts])
        return [torch.stack(column) for column in zip(*results, strict=True)]

    def finish(self, layout: Layout, values: list[Tensor]) -> Any:
        assert self.spec is not None
        return layout.per_row(values, self.spec.unflatten)


def _as_tensor(value: Any, device: torch.device) -> Tensor:
    if isinstance(value, Tensor):
        return value
    double = type(value) is float and device.type != "mps"  # which has no float64
    return torch.tensor(value, dtype=torch.float64 if double else None, device=device)


def map(fn: Callable[[Any], Any]) -> Reduction:
    """`torch.stack([fn(row) for row in rows])`, with one dense row alive at a time.

    `fn` gets a tree like the differentiated argument, and returns a tensor or a tree of them.
    Each comes back as `(*R, *shape)`.

    Examples:
        >>> import torch, functional_grads as fg
        >>> x = torch.tensor([[3.0, -4.0], [0.0, 1.0]])
        >>> largest = fg.reduce.map(lambda row: row.abs().max())
        >>> fg.per_sample_grad(lambda x: x.square().sum() / 2, reduce=largest)(x)
        tensor([4., 1.])

    Args:
        fn: Any Python function of one row.
    """
    if not callable(fn):
        raise TypeError(f"map: `fn` is a {type(fn).__name__}. Pass a function of one row.")
    return Map(fn)
