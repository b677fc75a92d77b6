"""Making a tape shorter. Each pass keeps the order of the steps, and so the peak of memory."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from .tape import NO_GUARD, Memory, Step, Value, aten, values_in

_LARGEST_CONSTANT, _ALL_CONSTANTS = 2**16, 2**22
"""In bytes. Constants stay in memory between calls."""


def substituted(tree: Any, values: Mapping[Value, Any]) -> Any:
    if isinstance(tree, (list, tuple)):
        return [substituted(part, values) for part in tree]
    if isinstance(tree, dict):
        return {name: substituted(part, values) for name, part in tree.items()}
    return values.get(tree, tree) if isinstance(tree, Value) else tree


def without_dead_steps(steps: Sequence[Step], outputs: Sequence[Value]) -> list[Step]:
    """The steps that the outputs or a guard depend on, and those that only check their input."""
    needed, memories, kept = set(outputs), {value.memory for value in outputs}, []
    for step in reversed(steps):
        made = values_in(step.results)
        checks = step.expected is not NO_GUARD or not (made or step.writes)
        if checks or not needed.isdisjoint(made) or not memories.isdisjoint(step.writes):
            kept.append(step)
            needed.update(reads := step.reads())
            memories.update(value.memory for value in reads)
    return kept[::-1]


def with_direct_views(
    steps: Sequence[Step], outputs: Sequence[Value]
) -> tuple[list[Step], list[Value]]:
    """A chain of views becomes one `as_strided` of the tensor that it began with, or nothing."""
    same: dict[Value, Value] = {}
    bases: dict[Value, Value] = {}
    views: dict[Any, Value] = {}
    kept: list[Step] = []
    for step in steps:
        step = replace(
            step, args=substituted(step.args, same), kwargs=substituted(step.kwargs, same)
        )
        made, source = values_in(step.results), step.args[0] if step.args else None
        base = bases.get(source, source) if isinstance(source, Value) else None
        if base is None or step.host or not made or not all(_shows(v, base) for v in made):
            kept.append(step)
            continue
        for view in made:
            assert view.strides is not None and base.strides is not None
            if view.strides == base.strides:
                same[view] = base
            elif (known := views.setdefault((base, view.strides), view)) is not view:
                same[view] = known
            else:
                shape, strides, offset = view.strides
                where = [shape, strides] + [offset] * (offset != base.strides.offset)
                op = aten.as_strided.default
                kept.append(Step(op, [base, *where], results=view, quick=torch.as_strided))
                bases[view] = base
    return kept, substituted(outputs, same)


def _shows(view: Value, base: Value) -> bool:
    if view.memory is not base.memory or view.dtype != base.dtype:
        return False
    if view.strides is None or base.strides is None:
        return False
    # Another call's input may start elsewhere in its storage.
    return not base.memory.given or view.strides.offset == base.strides.offset


def with_constants(steps: Sequence[Step]) -> tuple[list[Step], dict[Value, Any]]:
    """Steps that depend on no input run now, and once."""
    constants: dict[Value, Any] = {}
    held: set[Memory] = set()
    kept, room = [], _ALL_CONSTANTS
    for step in steps:
        if not step.host and not step.writes and all(v in constants for v in step.reads()):
            if step.expected is not NO_GUARD:
                continue
            memories = {value.memory for value in values_in(step.results)} - held
            nbytes = sum(memory.nbytes for memory in memories)
            if nbytes <= min(room, _LARGEST_CONSTANT) and not any(m.written for m in memories):
                args, kwargs = (substituted(own, constants) for own in (step.args, step.kwargs))
                _assign(constants, step.results, step.op(*args, **kwargs))
                held |= memories
                room -= nbytes
                continue
        kept.append(step)
    return kept, constants


def _assign(constants: dict[Value, Any], results: Any, found: Any) -> None:
    if isinstance(results, Value):
        constants[results] = found
    elif results is not None:
        for pair in zip(results, found, strict=True):
            _assign(constants, *pair)
