"""The diagonal of an input Jacobian, from a few probes whose non-zeros lie far apart."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..rows import Layout
from .diagonal import Diagonal
from .estimate import Estimate
from .reduction import Chunk, Reduction, require_count

_POOLED = 256
"""About so many neighbouring elements share their measured errors."""


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class DiagonalEstimate(Diagonal):
    """Given rows, it reads them exactly. `Probes` makes its values without any rows."""

    exact = False
    probes: int
    seed: int

    def __repr__(self) -> str:
        return f"diagonal_estimate(probes={self.probes}, seed={self.seed})"

    def close(self, chunk: Chunk) -> list[Tensor]:
        return [chunk.pieces[0], torch.zeros_like(chunk.pieces[0])]

    def additive(self, values: list[Tensor]) -> int:
        return 1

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
        reduction: A bound one.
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
