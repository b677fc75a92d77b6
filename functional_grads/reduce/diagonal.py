"""The diagonal of an input Jacobian: exact, or estimated from a few probes."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..rows import Layout, PixelLayout, Rows, Scattered
from .estimate import Estimate
from .reduction import Chunk, Reduction, require_count

_POOLED = 256
"""About so many neighbouring elements share their measured errors."""


@dataclass(frozen=True, repr=False, eq=False)
class Diagonal(Reduction):
    """Each output element's derivative for the input element in the same place."""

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


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class DiagonalEstimate(Diagonal):
    """`Probes` makes this reduction's values without any rows. Given rows, it is exact."""

    exact = False
    probes: int
    seed: int

    def __repr__(self) -> str:
        return f"diagonal_estimate(probes={self.probes}, seed={self.seed})"

    def close(self, chunk: Chunk) -> list[Tensor]:
        return [chunk.pieces[0], torch.zeros_like(chunk.pieces[0])]

    def finish(self, layout: Layout, values: list[Tensor]) -> Any:
        value, stderr = values
        eps = torch.finfo(value.dtype).eps
        rounding = value.detach().abs() * min(eps**0.6, 4 * eps + 1e-4)
        return layout.per_row([value, stderr + rounding], Estimate._make)


class Probes:
    """A probe `z` has random signs on the elements of one colour, where `z · Jᵀz` estimates the
    diagonal. Every colour has a probe. A third of them have a second, which shows the error.

    Tensors here are `(samples, elements)`.

    Args:
        reduction: The estimate, bound to the call.
        samples: Their numbers in the data set, which choose their signs.
    """

    def __init__(
        self, reduction: DiagonalEstimate, shape: torch.Size, samples: Sequence[int], like: Tensor
    ) -> None:
        self.shape, self.count = shape, reduction.probes
        self.colours = max(1, 3 * self.count // 4)
        again = self.count - self.colours
        self.colour_of = [*range(self.colours), *[n * self.colours // again for n in range(again)]]
        chosen = torch.zeros(shape.numel(), dtype=torch.bool, device="cpu")
        chosen[reduction.columns] = True
        self.lattice = torch.where(chosen, _lattice(shape, self.colours), -1).to(like.device)
        repeated = self.lattice.new_tensor(self.colour_of[self.colours :])
        self.twice = torch.isin(self.lattice, repeated)
        signs = [_signs(reduction.seed, sample, shape.numel()) for sample in samples]
        self.signs = torch.stack(signs, 1).to(like)

    def probe(self, number: int) -> Tensor:
        return self.signs[int(number >= self.colours)] * (self.lattice == self.colour_of[number])

    def share(self, probe: Tensor, pulled: Tensor) -> Tensor:
        """A probe's part of the estimate, from `pulled`, which is `Jᵀ probe`."""
        return torch.where(probe == 0, 0, probe * pulled) / (1 + self.twice)

    def estimate(self, pull: Callable[[Tensor], Tensor], numbers: Any) -> tuple[Tensor, Tensor]:
        """The value and its standard error. `numbers` goes through all the probes."""
        rounds, coupling = [torch.zeros_like(self.signs[0])] * 2, torch.zeros_like(self.signs[0])
        for number in numbers:
            probe, turn = self.probe(number), int(number >= self.colours)
            pulled = pull(probe)
            rounds[turn] = rounds[turn] + self.share(probe, pulled)
            coupling = coupling + torch.where(probe == 0, pulled.detach().square(), 0)
        first, second = rounds
        gaps = torch.where(self.twice, (first - second).detach(), 0)
        return first + second, self._variance(2 * gaps.square(), coupling).sqrt()

    def _variance(self, measured: Tensor, coupling: Tensor) -> Tensor:
        """One squared gap is an unbiased but very noisy `measured` variance of one probe. So the
        neighbours' are pooled, and shared out by each element's off-diagonal `coupling`."""
        around = self._pooled(coupling) / self._pooled(torch.ones_like(coupling))
        weight = (1 + 3 * coupling / around).nan_to_num(1)
        near = self._pooled(measured) / self._pooled(weight * self.twice)
        anywhere = measured.sum(1, keepdim=True) / (weight * self.twice).sum(1, keepdim=True)
        level = torch.where(near.isnan(), anywhere, near).nan_to_num(math.inf, math.inf)
        return level * weight / (1 + self.twice)

    def _pooled(self, values: Tensor) -> Tensor:
        """Sums over a box around each element, on the last two axes, or more if they are short."""
        shape, axes, radius = self.shape, 2, 1
        while axes < len(shape) and shape[-axes:].numel() < _POOLED:
            axes += 1
        extents = shape[-axes:]
        while math.prod(min(2 * radius + 1, n) for n in extents) < min(_POOLED, extents.numel()):
            radius += 1
        values = values.view(len(values), *shape)
        for axis in range(-len(extents), 0):
            if shape[axis] <= 2 * radius + 1:
                values = values.sum(axis, keepdim=True).expand_as(values)
            else:
                padded = F.pad(values, [0, 0] * (-axis - 1) + [radius, radius])
                values = padded.unfold(axis, 2 * radius + 1, 1).sum(-1)
        return values.reshape(len(values), -1)


def _signs(seed: int, sample: int, size: int) -> Tensor:
    """`(2, size)`. A generator on the CPU keeps only 32 bits of its seed, so the two are mixed."""
    generator = torch.Generator().manual_seed(hash((seed, sample)) % (2**32 - 5))
    return 2 * torch.randint(2, (2, size), generator=generator, dtype=torch.int8, device="cpu") - 1


def _lattice(shape: torch.Size, colours: int) -> Tensor:
    """Each element's colour, `Σ step[axis] · index[axis] mod colours`, flattened.

    From the last axis to the first, each step is the one that keeps a colour's elements farthest
    apart. So an image's plane is served first, and channels and samples take what is left.
    """
    every = torch.arange(colours, device="cpu")
    nearest = torch.where(every == 0, 0, math.inf)  # each colour's squared distance from colour 0
    found = every[:1]
    for extent in reversed(shape):
        moves = torch.arange(-min(extent - 1, colours), min(extent, colours + 1), device="cpu")
        apart = moves.square() + nearest[every[:, None] * moves % colours]
        step = int((apart[:, moves != 0] ** -2).sum(1).argmin())
        nearest = (moves.square() + nearest[(every[:, None] - step * moves) % colours]).amin(1)
        found = (step * torch.arange(extent, device="cpu")[:, None] + found).flatten() % colours
    return found


def diagonal_estimate(probes: int = 64, seed: int = 0) -> Reduction:
    """`diagonal()` from a few backward passes: `sum(z * vjp(z) for z in probes)`.

    The result has `.value` and `.stderr`, each in the input's shape. It is unbiased for any
    network, and `.value` is differentiable. Each probe has random signs on a lattice of elements
    and zeros between them, so an element's near neighbours add nothing to its error. With no more
    elements than probes it is exact. One probe cannot show its error: its `.stderr` is infinite.

    Examples:
        >>> import torch, functional_grads as fg
        >>> from torch import nn
        >>> _ = torch.manual_seed(0)
        >>> model = nn.Sequential(nn.Conv2d(1, 4, 3, 1, 1), nn.GroupNorm(2, 4), nn.Conv2d(4, 1, 1))
        >>> estimate = fg.pixel_jacobian(model, reduce=fg.reduce.diagonal_estimate())
        >>> value, stderr = estimate(torch.randn(1, 1, 32, 32))
        >>> value.shape, bool(stderr.mean() < 0.05 * value.abs().mean())
        (torch.Size([1, 1, 32, 32]), True)

    Args:
        probes: The number of backward passes.
        seed: Which signs. In training, pass a new one at each step.
    """
    owner = "diagonal_estimate"
    return DiagonalEstimate(
        probes=require_count(probes, "probes", owner), seed=require_count(seed, "seed", owner, 0)
    )
