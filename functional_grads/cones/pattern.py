"""Where an input Jacobian may be non-zero, and which of its rows can share a backward pass."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..errors import Unsupported
from ..ops.steps import Link, Table
from ..ops.windows import Window
from .cone import Node, last_uses
from .geometry import Cause, Chain, Digit, End, ends_of


class Reads(NamedTuple):
    """Position `i` of an axis's `end` in the output reads `sizes[i]` inputs from `starts[i]` on.

    The run may wrap around the input's end, as it does in a periodic simulation. Where `end` is
    None there is one run, for every output.
    """

    end: End | None
    starts: Tensor
    sizes: Tensor


class Pattern:
    """What each element of `output` reads of `root`: a run along each of the input's axes.

    Raises:
        Unsupported: An axis other than the channels is global.
    """

    def __init__(self, nodes: Sequence[Node], root: Node, output: Node) -> None:
        self.inputs, self.outputs = root.shape, output.shape
        ends = ends_of(nodes, root, output, in_runs=True)
        _require_local(ends, root.shape)
        self.reads = [
            Reads(None, _range(1), _range(1) + extent)
            if isinstance(end, Cause) or extent == 1
            else _reads(end, output)
            for end, extent in zip(ends, root.shape, strict=True)
        ]
        self.width = math.prod(int(own.sizes.max()) for own in self.reads)
        """The most entries that a row has."""

    def colours(self, elements: Tensor, diagonal: bool) -> Tensor:
        """For some elements of the flattened output. Those of one colour read no input in common,
        or if only the `diagonal` is wanted, do not read each other's place."""
        along, front = unravelled(elements, self.outputs), len(self.outputs) - len(self.inputs)
        found, used = torch.zeros_like(elements), list[Digit]()
        for axis, (own, extent) in enumerate(zip(self.reads, self.inputs, strict=True)):
            if own.end is None or (
                diagonal and own.end.digits != (Digit(axis + front, 1, extent),)
            ):
                continue
            colours = _unseen(own, extent) if diagonal else _disjoint(own, extent)
            found = found * (int(colours.max()) + 1) + colours[own.end.positions(along)]
            used += own.end.digits
        # Elements that differ in anything else, such as their channel, differ in colour.
        rest, others = elements, self.outputs.numel()
        flat = [(s * self.outputs[axis + 1 :].numel(), extent) for axis, s, extent in used]
        for stride, extent in sorted(flat, reverse=True):
            rest, others = rest // (stride * extent) * stride + rest % stride, others // extent
        return found * others + rest

    def entries(self, elements: Tensor, window: Window, diagonal: bool) -> tuple[Tensor, Tensor]:
        """For each element, the columns that it reads, in rising order, and their places in a
        flattened `window` of the input. A place is negative where there is no entry."""
        runs: list[tuple[Tensor, Tensor | bool]]
        if diagonal:
            runs = [(own[:, None], True) for own in unravelled(elements, self.inputs)]
        else:
            places = unravelled(elements, self.outputs)
            runs = [
                _run(own, _range(1) if own.end is None else own.end.positions(places), extent)
                for own, extent in zip(self.reads, self.inputs, strict=True)
            ]
        columns = local = elements.new_zeros(len(elements), 1)
        beyond = -math.prod(span.size for span in window)  # so that no later axis makes up for it
        for (run, read), ((start,), size), extent in zip(runs, window, self.inputs, strict=True):
            inside = torch.where((run >= start) & (run < start + size) & read, run - start, beyond)
            columns = (columns[:, :, None] * extent + run[:, None]).flatten(1)
            local = (local[:, :, None] * size + inside[:, None]).flatten(1).clamp_(min=-1)
        return columns, local


def unravelled(elements: Tensor, shape: torch.Size) -> list[Tensor]:
    return [elements // shape[axis + 1 :].numel() % extent for axis, extent in enumerate(shape)]


def _range(count: int) -> Tensor:
    return torch.arange(count, device="cpu")


def _run(reads: Reads, places: Tensor, extent: int) -> tuple[Tensor, Tensor]:
    """`(places, longest)`: the inputs from each run's start on, sorted, and which it has."""
    steps = _range(max(int(reads.sizes.max()), 1))
    run, order = ((reads.starts[places, None] + steps) % extent).sort()
    return run, order < reads.sizes[places, None]


def _require_local(found: list[End | Cause], shape: torch.Size) -> None:
    """The channels may be global. They are axis 1, or else the first or the last."""
    causes = {axis: own for axis, own in enumerate(found) if isinstance(own, Cause)}
    channels = next((axis for axis in (1, len(shape) - 1, 0) if axis in causes), None)
    if any(extent > 1 and axis not in causes for axis, extent in enumerate(shape)):
        causes.pop(channels, None)  # type: ignore[arg-type]
    if causes := {axis: cause for axis, cause in causes.items() if shape[axis] > 1}:
        raise Unsupported(str(max(causes.values(), key=lambda cause: cause.order)))


# Colours along one axis


def _disjoint(reads: Reads, extent: int) -> Tensor:
    order = reads.sizes.nonzero()[:, 0]
    order = order[reads.starts[order].argsort(stable=True)]
    starts, colours = reads.starts[order], torch.zeros_like(reads.starts)
    if len(order):
        ends = starts + reads.sizes[order]
        met = torch.searchsorted(torch.cat([starts, starts + extent]), ends) - _range(len(order))
        colours[order] = _in_turn(len(order), int(met.max()), bool(ends.max() > extent))
    return colours


def _unseen(reads: Reads, extent: int) -> Tensor:
    wraps, first = bool((reads.starts + reads.sizes).max() > extent), reads.starts - _range(extent)
    if wraps:
        first = first - (first + reads.sizes // 2 + extent // 2) // extent * extent
    farthest = torch.maximum(-first, first + reads.sizes - 1) * (reads.sizes > 0)
    return _in_turn(extent, int(farthest.max()) + 1, wraps)


def _in_turn(count: int, gap: int, wraps: bool) -> Tensor:
    """Colours that repeat no sooner than after `gap`, even around the end if it `wraps`."""
    if not wraps:
        return _range(count) % gap
    turns = max(count // gap, 1)
    return _range(count) - (_range(count) * turns // count * count + turns - 1) // turns


# Runs along one axis, as `(2, positions)`: starts and sizes


def _reads(end: End, output: Node) -> Reads:
    """What each position reads of the input's axis that has this `end`."""
    path = end.path
    extent, last = path.root.shape[path.axis], last_uses(list(path.chains))

    def carried(chain: Chain, runs: Tensor) -> Tensor:
        for link, count in chain:
            runs = _through(link, runs, count, extent)
        return runs

    runs = {path.root: torch.stack([_range(extent), torch.ones_like(_range(extent))])}
    for node, operands in path.chains.items():
        for operand, chain in operands:
            own = carried(chain, runs[operand])
            runs[node] = _joined(runs[node], own, extent) if node in runs else own
        for operand, _ in operands:
            if last[operand] is node and operand is not output:
                runs.pop(operand, None)
    starts, sizes = carried(end.chain, runs[output])
    return Reads(end, torch.where(sizes < extent, starts % extent, 0), sizes.clamp(max=extent))


def _through(link: Link, runs: Tensor, count: int, extent: int) -> Tensor:
    """The runs of an operation's `count` outputs, from those of its operand."""
    if isinstance(link, Table):
        first, *others = torch.tensor(link.taps.copy(), device="cpu").long().T
        found = runs[:, first]
        for taps in others:
            found = _joined(found, runs[:, taps], extent)
        return found
    needed = link.need(_range(count), _range(count) + 1)  # type: ignore[arg-type]
    low, high = map(torch.as_tensor, needed)
    before, least = max(-int(low[0]), 0), int((high - low).min())
    runs, width = F.pad(runs, (before, max(int(high[-1]) - runs.shape[1], 0))), 1
    while width < least:  # each position takes in the next `width`
        step = min(width, least - width)
        runs, width = _joined(runs[:, :-step], runs[:, step:], extent), width + step
    return _joined(runs[:, low + before], runs[:, high + before - least], extent)


def _joined(a: Tensor, b: Tensor, extent: int) -> Tensor:
    """Runs that hold both, by the shorter way around. A size of zero is padding."""
    apart = 2 * (b[0] - a[0]) + b[1] - a[1]
    start = b[0] - (apart + extent) // (2 * extent) * extent
    low, high = torch.minimum(a[0], start), torch.maximum(a[0] + a[1], start + b[1])
    return torch.where(a[1] == 0, b, torch.where(b[1] == 0, a, torch.stack([low, high - low])))
