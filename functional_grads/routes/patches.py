"""What the routes of `input_patch_grad` share, and the plain one: a `vjp`, cropped."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..engine.call import Call
from ..engine.passes import Pass
from ..engine.route import Run, SelfSized, Sink, Values
from ..locality.patch import Patch
from ..locality.patches import unstacked
from ..locality.trace import Trace
from ..ops.footprints.windows import dense, volume
from ..reduce.ragged import Item


@dataclass(frozen=True, eq=False, kw_only=True)
class PatchCall(Call):
    """A call with a row for each patch. `patches[n][i]` is patch `n` of image `i`."""

    patches: Sequence[Sequence[Patch]]

    @abstractmethod
    def weighed(self, result: Any) -> list[tuple[Tensor, Any]]:
        """Each output of `fn` that counts, with its part of the cotangent."""

    @abstractmethod
    def seed(self, output: Tensor, weight: Any) -> Tensor:
        """That part in the output's shape, dtype and device."""


class PatchRoute(SelfSized):
    """`open()` runs the function; `gradients(numbers)` then gives those patches of each image."""

    def __init__(self, call: PatchCall) -> None:
        self.call, self._is_open = call, False
        self.size = call.settings.fixed_size(len(call.patches))
        self.order = list(range(len(call.patches)))
        """The patches' numbers, so that those which share a batch are next to each other."""

    @abstractmethod
    def open(self) -> None: ...

    @abstractmethod
    def gradients(self, numbers: Sequence[int]) -> list[list[Tensor]]: ...

    def notes(self) -> list[str]:
        return ["one ordinary pass over the whole input, then indexing"]

    def prepare(self) -> None:
        if not self._is_open:
            self.open()
            self._is_open = True

    def own_size(self, run: Run) -> int:
        self.prepare()
        return self.size

    def dearest(self, size: int) -> slice:
        volumes = [volume(patches[0].box) for patches in self.call.patches]
        first = max(0, min(volumes.index(max(volumes)), len(volumes) - size))
        return slice(first, first + size)

    def sizing(self, run: Run) -> tuple[int, int]:
        return self.rehearsed(run, self.call.device)

    def whole(self, run: Run) -> Values:
        size = self.own_size(run)
        return run.collect(lambda span, sink: self._give(self.order[span], sink), size)

    def fill(self, rows: slice, sink: Sink) -> None:
        self._give(range(rows.start, rows.stop), sink)

    def _give(self, numbers: Sequence[int], sink: Sink) -> None:
        for number, grads in zip(numbers, self.gradients(numbers), strict=True):
            fold = sink.open(slice(number, number + 1))
            for leaf, grad in enumerate(grads):
                fold.add(leaf, Item(grad))
            fold.close()


class Crop(PatchRoute):
    """The whole gradient, then indexing. The `plain` form, by plain autograd, is the reference."""

    name = "crop"
    warning = "computes the whole gradient and crops it, which is slow for a small patch"

    def __init__(self, call: PatchCall, create_graph: bool = False, plain: bool = False) -> None:
        super().__init__(call)
        self.create_graph, self.vjp = create_graph, None if plain else torch.func.vjp

    def open(self) -> None:
        call = self.call
        with call.budget.limited("the pass over the whole input"):
            forward = Pass(call, [0], vjp=self.vjp, create_graph=self.create_graph)
            call.require_reached()
            seeds = map(call.seed, forward.outputs, call.findings.outputs)
            grads = forward.pull(dict(enumerate(seeds)), keep=False)
        images = enumerate(call.arguments.differentiated)
        self.grads = [grads[n] if n in grads else torch.zeros_like(x) for n, x in images]

    def gradients(self, numbers: Sequence[int]) -> list[list[Tensor]]:
        return [
            [
                picked(unstacked(dense(grad), [patch.box])[0], patch)
                for grad, patch in zip(self.grads, self.call.patches[number], strict=True)
            ]
            for number in numbers
        ]


def picked(box: Tensor, patch: Patch, alone: bool = False) -> Tensor:
    """Unless the box is `alone` in its memory, a copy: results neither overlap nor keep more."""
    found = box[patch.local]
    return found if alone and found.numel() == box.numel() else found.clone()


def require_unchanged(call: Call, trace: Trace) -> None:
    if not trace.constants.unchanged():
        problem = "the input or the weights changed while the stream was being read."
        call.refuse(RuntimeError, f"{problem} Finish it first, or start again.")
