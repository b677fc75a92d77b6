"""Each output element's derivative for the input element in the same place."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from ..rows import Layout, Rows
from ..rows.layout import PixelLayout
from ..rows.scattered import Scattered
from .reduction import Chunk, Reduction


@dataclass(frozen=True, repr=False, eq=False)
class Diagonal(Reduction):
    columns: Tensor = field(default_factory=lambda: torch.zeros(1, dtype=torch.long, device="cpu"))
    """Once bound: the entry to keep of each row. They repeat where the samples have the same."""

    def __repr__(self) -> str:
        return "diagonal()"

    def bind(self, layout: Layout) -> Reduction:
        if not isinstance(layout, PixelLayout):
            raise TypeError(
                f"reduce: {self} needs a row for each element of an output. Pass it to "
                "fg.pixel_jacobian."
            )
        _require_square(layout, repr(self))
        picks = layout.picks[0]
        columns = torch.cat(picks).cpu() if isinstance(picks, list) else layout.elements(0, 0)
        return replace(self, columns=columns) if layout.count else self

    def result_bytes(self, layout: Layout) -> int:
        return layout.count * layout.wide.itemsize

    def entries(self, values: list[Tensor]) -> tuple[Tensor, Tensor]:
        """The row and the column of each of `values[0]`."""
        rows = torch.arange(len(values[0]), device="cpu")
        return rows, self.columns[rows % len(self.columns)]

    def step(self, chunk: Chunk, leaf: int, rows: Rows) -> None:
        index, spec = chunk.index, chunk.layout.leaves[leaf]
        if isinstance(index, slice):
            index = torch.arange(index.start, index.stop, device="cpu")
        columns = self.columns[index % len(self.columns), None].to(spec.device)
        if isinstance(rows, Scattered):
            kept = torch.where(rows.columns == columns, rows.values, 0).sum(1)
        else:
            parts = rows.parts(rows.scratch)
            kept = torch.cat([p.dense().flatten(1).gather(1, columns[s])[:, 0] for s, p in parts])
        chunk.pieces[0] = kept.to(spec.dtype)

    def close(self, chunk: Chunk) -> list[Tensor]:
        return [chunk.pieces[0]]


def _require_square(layout: PixelLayout, name: str) -> None:
    outputs, inputs = list(layout.outputs), [leaf.shape for leaf in layout.leaves]

    def spelled(shapes: list[torch.Size]) -> Any:
        return tuple(shapes[0]) if len(shapes) == 1 else [tuple(shape) for shape in shapes]

    if len(inputs) > 1 or len(outputs) > 1:
        raise ValueError(
            f"reduce: {name} needs one input and one output of the same shape, but the input is "
            f"{spelled(inputs[:4])}{'...' * (len(inputs) > 4)} and the output {spelled(outputs)}. "
            "Point `argnums` at one tensor, as argnums=1 does for f(params, x), and return one."
        )
    if layout.leaves[0].dtype.is_complex:
        raise TypeError(f"reduce: {name} needs a real input. Pass torch.view_as_real of it.")
    (output,), (given,) = outputs, inputs
    if output != given and not (layout.split and output[1:] == given):
        each = "for each sample " * layout.split
        raise ValueError(
            f"reduce: {name} needs an output of the input's shape, but {each}the input is "
            f"{tuple(given)} and the output {tuple(output[layout.split :])}. Return the input's "
            "shape, or keep every entry with fg.reduce.sparse()."
        )


def diagonal() -> Reduction:
    """The diagonal of an input Jacobian: `[grad(out[i], x)[0][i] for i in elements of x]`.

    The output must have the input's shape, and so has the result; with `pixels=` it has the shape
    `R`. It is exact and differentiable. In a local network, pixels that do not see each other share
    a backward pass, so the number of passes does not depend on the image's size. Any other function
    takes a pass for each element, with a warning: see `diagonal_estimate`.

    Examples:
        >>> import torch, functional_grads as fg
        >>> x = torch.tensor([1.0, 2.0, 3.0])
        >>> fn = lambda x: x * torch.nn.functional.pad(x[:-1], (1, 0))  # x[i] * x[i - 1]
        >>> fg.pixel_jacobian(fn, reduce=fg.reduce.diagonal())(x)
        tensor([0., 1., 2.])
    """
    return Diagonal()
