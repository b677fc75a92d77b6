"""What the routes under `vmap` share: rows come from taps as factors, and from autograd densely."""

from __future__ import annotations

from collections.abc import Callable

from torch import Tensor

from ..engine.call import Call, Route
from ..engine.chunks import Fold
from ..engine.passes import Pass
from ..ops import Listener
from ..rows import Rows, Window, assemble
from ..rows.combined import differentiable


class Vectorised(Route):
    """It learns from each pass what to report."""

    def __init__(self, call: Call, taps: bool, create_graph: bool = False) -> None:
        self.call, self.taps, self.create_graph = call, taps, create_graph
        self.name, self.strict = "factored" if taps else "vectorised", taps
        self.tapped: set[int] = set()
        self.dense: set[int] = set()
        self.looped: set[str] = set()
        self.splits: set[str] = set()
        self.in_turn = False

    def observe(self, forward: Pass) -> None:
        self.looped |= forward.context.looped
        if forward.tape is not None:
            self.tapped |= forward.tape.uses.keys()
            self.dense |= forward.dense
            self.name = "factored" if self.tapped else "vectorised"

    def notes(self) -> list[str]:
        notes = []
        if self.tapped:
            factored, leaves = len(self.tapped - self.dense), len(self.call.leaves)
            notes.append(f"{factored} of {leaves} leaves come from factors alone")
        elif self.call.flags.differentiates:
            notes.append("dense rows under vmap: `fn` calls autograd.grad, or hooks a weight")
        elif self.taps:
            notes.append("dense rows under vmap: no leaf is the weight of a known operation")
        else:
            notes.append("dense rows under vmap")
        if self.looped:
            notes.append(f"run for each sample in turn: {', '.join(sorted(self.looped))}")
        if self.splits:
            notes.append(f"chunks split where samples differ at: {', '.join(sorted(self.splits))}")
        if self.in_turn:
            notes.append("samples that agree with few others run one at a time, with dense rows")
        return notes


def fold_rows(
    forward: Pass, count: int, backward: Callable[[], dict[int, Tensor]], fold: Fold
) -> None:
    """Run `backward`, which gives `count` dense rows, and hand each leaf on once it is whole."""
    specs, tape = forward.call.leaves, forward.tape
    waiting = set(range(len(specs)))

    def hand_on(leaf: int, uses: list[tuple[Rows, Window | None]]) -> None:
        waiting.remove(leaf)
        whole = len(uses) == 1 and uses[0][1] is None
        rows = uses[0][0] if whole else assemble(uses, specs[leaf].zeros(count))
        fold.add(leaf, differentiable(rows) if tape is not None and tape.differentiable else rows)

    if tape is None:
        grads, factors = backward(), {}
    else:
        tape.listener = Listener(tape, forward.dense, hand_on)
        try:
            grads, factors = backward(), tape.listener.terms
        finally:
            tape.listener = None
    for leaf in sorted(waiting):
        uses = factors.pop(leaf, [])
        if leaf in grads:
            uses.append((specs[leaf].rows(grads.pop(leaf)), None))
        hand_on(leaf, uses)
    fold.close()
