"""Every row's norm at once, from random tangents: `‖J_i‖² = E (J v)_i²` for signs `v`.

The error of that mean is proportional to what it measures, so the directions `Q` that the rows
share most are taken out first and counted exactly, as in Hutch++ and XDiag:

    ‖J_i‖² = ‖(J Q)_i‖² + E (J v - J Q Qᵀv)_i²

`Q = Jᵀ Uᵀ` is never stored. `U` lies in the space of the outputs, and `Qᵀv = U (J v)`.
"""

from __future__ import annotations

import random
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from .. import torch_private
from ..reduce.estimate import GramEstimate, NormEstimate
from ..rows import Leaf, Metric, spans
from .adjoints import Tangent
from .jacobian import Transposed
from .probe_groups import ProbeGroup, probe_groups
from .squares import Squares

_PILOTS = 3  # backward passes that show which leaves matter
_PROBES_PER_DIRECTION = 16
_MOST_DIRECTIONS = 24


Pushes = Callable[[int, Callable[[slice], Tensor]], Iterator[Tensor]]
"""`pushes(count, push)` calls `push` on chunks of `range(count)`."""


def size_of(leaves: Sequence[Leaf]) -> int:
    """How many real numbers they hold."""
    return sum(leaf.height * leaf.width for leaf in leaves)


def as_tangents(
    flat: Tensor, leaves: Sequence[Leaf], which: Sequence[int], metrics: Sequence[Metric] = ()
) -> list[Tangent]:
    """Real `(k, size)` vectors, dealt out to some of the leaves, from a metric's coordinates."""
    tangents: list[Tangent] = [None] * len(leaves)
    parts = flat.split([size_of([leaves[place]]) for place in which], 1)
    for place, part in zip(which, parts, strict=True):
        leaf = leaves[place]
        part = part.to(leaf.device).view(len(flat), leaf.height, leaf.width)
        part = metrics[place].colour(part) if metrics else part
        tangents[place] = leaf.restore(part.to(leaf.dtype.to_real()))
    return tangents


class Signs:
    """Vectors of ±1. Each has its own seed, so that all chunk sizes and devices agree."""

    def __init__(self, seed: int, like: Tensor) -> None:
        self.seed, self.device = seed, like.device
        bits = torch.arange(256, device=like.device)[:, None] >> torch.arange(8, device=like.device)
        self._of_byte = (1 - 2 * (bits & 1)).to(like.dtype)

    def __call__(self, name: str, span: slice, size: int) -> Tensor:
        """`(len(span), size)`: some vectors of the sequence `name`."""
        shape = span.stop - span.start, size // 64 + 1
        with torch_private.outside_transforms():
            words = torch.empty(shape, dtype=torch.long, device="cpu")
            for row, number in zip(words, range(span.start, span.stop), strict=True):
                seed = random.Random(f"{self.seed} {name} {number}").getrandbits(63)
                row.random_(-(2**63), None, generator=torch.Generator("cpu").manual_seed(seed))
            octets = words.view(torch.uint8).to(self.device).flatten().int()
        return self._of_byte.index_select(0, octets).view(len(words), -1)[:, :size]


def basis(span: slice, size: int, like: Tensor) -> Tensor:
    """`eye(size)[span]`."""
    rows = like.new_zeros(span.stop - span.start, size)
    rows.diagonal(span.start).fill_(1)
    return rows


class Estimator:
    """`add_to` gives one evaluation's `squares` and their standard errors, for `probes` pushes.

    `like` has the dtype and device to work in. At most `room` vectors of outputs are held.
    """

    most_held = 4 * _MOST_DIRECTIONS

    def __init__(
        self,
        jacobian: Transposed,
        asked: NormEstimate | GramEstimate,
        squares: Squares,
        like: Tensor,
        pushes: Pushes,
        room: int,
    ) -> None:
        probes, seed, self.metrics = asked.probes, asked.seed, asked.metrics
        self.jacobian, self.like, self.pushes = jacobian, like, pushes
        self.most_directions = min(_MOST_DIRECTIONS, room // 4)
        self.squares, self.block = squares, _block(room, squares.least)
        self._signs = Signs(seed, like)
        everything = range(len(jacobian.leaves))
        energies = torch.zeros(len(everything), dtype=torch.float64, device="cpu")
        for pilot in range(_PILOTS):
            cotangent = self._signs("pilot", slice(pilot, pilot + 1), jacobian.count)[0]
            pulled = self._pull(cotangent, everything, 0.5)
            norms = [like.new_zeros(()) if g is None else g.abs().to(like).norm() for g in pulled]
            energies += torch.stack(norms).cpu().double().square()
        fixed = 20_000 + 8 * jacobian.count
        self.groups = probe_groups(energies.tolist(), jacobian.work(), fixed, probes)

    @staticmethod
    def vectors_held(probes: int, room: int) -> int:
        """About how many vectors of outputs it holds beside a push."""
        directions = min(probes // _PROBES_PER_DIRECTION, _MOST_DIRECTIONS, room // 4)
        return 2 * directions + 2 * _block(room) + 4

    def _pull(self, cotangent: Tensor, leaves: Sequence[int], power: float) -> list[Tangent]:
        """`M^power Jᵀ cotangent`, as one tangent."""
        found = [None if g is None else g[None] for g in self.jacobian.pull(cotangent, leaves)]
        for place, (metric, grad) in enumerate(zip(self.metrics, found, strict=False)):
            if grad is not None:
                leaf = self.jacobian.leaves[place]
                moved = metric.times(leaf.matrices(grad).to(leaf.wide), power)
                found[place] = leaf.restore(moved).to(leaf.dtype)
        return found

    def add_to(self, total: Tensor, spread: Tensor) -> None:
        for group in self.groups:
            sampled = torch.zeros_like(total)
            probes = self._add_group(group, total, sampled)
            total += sampled.div_(probes)
            for span in spans(len(total), 8 * total.shape[1:].numel()):
                spread[span] = torch.hypot(spread[span], self.squares.spread(sampled[span], probes))
            del sampled

    def _add_group(self, group: ProbeGroup, exact: Tensor, sampled: Tensor) -> int:
        """Add a group's exact part, and its other part summed over the probes that it counts."""
        size, add = size_of([self.jacobian.leaves[leaf] for leaf in group.leaves]), self.squares.add

        def pushed(make: Callable[[slice], Tensor], count: int) -> Iterator[Tensor]:
            def push(span: slice) -> Tensor:
                tangents = as_tangents(make(span), self.jacobian.leaves, group.leaves, self.metrics)
                return self.jacobian.push(tangents).to(self.like)

            return self.pushes(count, push)

        if size <= group.probes:
            for columns in pushed(partial(basis, size=size, like=self.like), size):
                add(exact, columns)
            return 1

        name = f"leaf {group.leaves[0]}"
        directions = min(group.probes // _PROBES_PER_DIRECTION, self.most_directions)
        sketch = pushed(partial(self._signs, f"{name} sketch", size=size), directions)
        reader, images = self._dominant(group, sketch, directions)
        for some in images.split(self.block) if len(images) else ():
            add(exact, some)
        probes = group.probes - round(2.5 * directions)  # a direction is two pushes and a pull
        samples = pushed(partial(self._signs, name, size=size), probes)
        for block in gathered(samples, self.block):
            if len(images):
                block = torch.addmm(block, block @ reader.T, images, alpha=-1)
            add(sampled, block)
        return probes

    def _dominant(
        self, group: ProbeGroup, sketch: Iterator[Tensor], count: int
    ) -> tuple[Tensor, Tensor]:
        """`U` and `(J Q)ᵀ`, for an orthonormal `Q = Jᵀ Uᵀ` after one step of power iteration."""
        nothing = self.like.new_zeros(0, self.jacobian.count)
        span = torch.cat([nothing, *sketch])
        if not count or not (scale := span.abs().amax()).isfinite() or not scale:
            return nothing, nothing
        span /= scale
        span = _whitener(span @ span.T) @ span
        images = torch.empty_like(span)
        for row, cotangent in enumerate(span):
            images[row] = self.jacobian.push(self._pull(cotangent, group.leaves, 1))[0]
        mix = _whitener(span @ images.T)
        span = mix @ span
        return span, mix @ images


def _block(room: int, wanted: int = 1) -> int:
    return max(1, min(max(8, wanted), room // 8))


def _whitener(gram: Tensor) -> Tensor:
    """`W` with `W gram Wᵀ = I`, without the directions that rounding has blurred."""
    if not gram.isfinite().all():
        return gram.new_zeros(0, len(gram))
    wide = gram.cpu().double()
    values, vectors = torch.linalg.eigh((wide + wide.T) / 2)
    kept = values > values[-1].clamp(min=0) * torch.finfo(gram.dtype).eps ** 0.5
    return (vectors[:, kept] * values[kept].rsqrt()).T.to(gram)


def gathered(chunks: Iterator[Tensor], least: int) -> Iterator[Tensor]:
    """Chunks joined into blocks, so that the dominant directions are read once for several."""
    waiting: list[Tensor] = []
    for chunk in chunks:
        waiting.append(chunk)
        if sum(map(len, waiting)) >= least:
            block, waiting = torch.cat(waiting) if len(waiting) > 1 else chunk, []
            yield block
    if waiting:
        yield torch.cat(waiting)
