"""Activation checkpoints: what a block saves for the backward pass is dropped, and made again.

Torch's own checkpoint calls the block's Python a second time, by when `vmap` has ended and the
module has its own weights back. So we list the *kernels* that the block runs, on the physical
tensors, and the backward pass runs those again. The graph, with its taps, is the first run's.

Tensors are known by their storage, so views need no steps. Whatever we cannot be sure to make
again is held instead: the function's work under `no_grad`, as in a custom Function, and memory that
code outside torch may have written to.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from .. import torch_private, trees
from ..ops.registry import writes
from ..torch_private import is_lent
from . import journal
from .draws import TorchSource

if TYPE_CHECKING:
    from .context import Context


@dataclass(eq=False)
class _Slot:
    """A storage that one of the block's kernels made."""

    storage: weakref.ref[Any]
    blank: bool
    """Whether it is as `empty` or `zeros` left it, so that an extension may have filled it."""
    writes: int = 0
    saves: int = 0


class _Operand:
    """What a step has in the place of a tensor."""


@dataclass(eq=False)
class _View(_Operand):
    """A tensor in a slot."""

    slot: _Slot
    dtype: torch.dtype
    layout: tuple[Any, Any, Any]

    def of(self, base: Tensor) -> Tensor:
        if base.dtype != self.dtype:
            count = base.untyped_storage().nbytes() // base.itemsize
            count -= count % max(1, self.dtype.itemsize // base.itemsize)
            base = base.as_strided((count,), (1,), 0).view(self.dtype)
        return base.as_strided(*self.layout)


@dataclass(eq=False)
class _Held(_Operand):
    """A tensor that the block keeps, with the version that it must still have."""

    tensor: Any
    version: int

    def get(self) -> Tensor:
        if _version(self.tensor) != self.version:
            raise RuntimeError(
                "a tensor that a checkpoint needs for the backward pass has been modified by an "
                "inplace operation. Write to a clone of it."
            )
        return self.tensor


class _Step(NamedTuple):
    kernel: Callable[..., Any]
    operands: tuple[Any, dict[str, Any]]
    results: list[_View | None]
    written: list[_Slot]
    random_state: tuple[TorchSource, Any] | None


class Checkpoints:
    """The checkpoints of one run of the function."""

    def __init__(self) -> None:
        self.open: _Block | None = None
        self.held: dict[int, weakref.WeakSet[_Held]] = {}
        self.made: list[Any] = [None, {}]
        """A block's token and its slots' tensors. One block at a time keeps what it made again."""

    def before_write(self, target: Tensor) -> None:
        """Blocks that have read this memory get copies of what they read."""
        for held in self.held.pop(torch_private.storage_id(target), ()):
            with torch_private.unobserved(), torch.no_grad():
                held.tensor = held.tensor.clone()
            held.version = _version(held.tensor)


@contextmanager
def checkpointed(context: Context) -> Iterator[None]:
    """A checkpoint's block. Inside another, or where no plain graph is made, it just runs."""
    if context.checkpoints is None:
        context.checkpoints = Checkpoints()
    checkpoints = context.checkpoints
    other_mode = context.trace or context.around_function or torch_private.forward_ad_active()
    with ExitStack() as stack:
        if torch.is_grad_enabled() and not (other_mode or checkpoints.open or context.flags.inline):
            block = _Block(checkpoints)
            try:
                stack.enter_context(saved_tensors_hooks(block.pack, lambda make: make()))
            except RuntimeError:  # `torch.func.vjp` forbids them
                pass
            else:
                checkpoints.open = block
                stack.callback(block.close)
                stack.enter_context(torch_private.OnKernels(block.run))
        yield


class _Block:
    def __init__(self, checkpoints: Checkpoints) -> None:
        self._checkpoints: Checkpoints | None = checkpoints
        self._made, self._token = checkpoints.made, object()
        self.grad = True
        """The grad mode of the function's last operation. A rule may run its kernels without."""
        self._slots: dict[int, _Slot] = {}
        self._steps: list[_Step] = []
        self._saved: list[_Slot] = []
        self._versions: list[_Held] = []
        """For each saved tensor of the slots, an empty one that shares its version."""

    # The forward pass

    def run(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        with torch_private.without_function_modes():
            return self._listed(func, args, kwargs)

    def _listed(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Run a kernel, and list it if it can be run again."""
        assert self._checkpoints is not None
        if getattr(func, "is_view", False):
            return func(*args, **kwargs)
        targets = writes(func, args, kwargs)
        written = [slot for slot in map(self._slot_of, targets) if slot is not None]
        for target in targets:
            self._checkpoints.before_write(target)
        again = self.grad and getattr(func, "namespace", None) in ("aten", "mkldnn")
        own_generator = any(isinstance(own, torch.Generator) for own in (*args, *kwargs.values()))
        if not again or own_generator or len(written) < len(targets):
            for target in targets:
                self._slots.pop(torch_private.storage_id(target), None)
            return func(*args, **kwargs)
        for slot in written:
            slot.blank = False
        name, tensors = func.__name__.partition(".")[0], trees.operands((args, kwargs))
        operands = trees.map_operands(self._operand, (args, kwargs))
        source = _source(func, tensors, kwargs)
        state = source and source.read()
        result = func(*args, **kwargs)
        for slot in written:
            slot.writes += 1
        old = set(map(torch_private.storage_id, tensors))
        blank = "empty" in name or "zeros" in name
        results = [self._result(tensor, old, blank) for tensor in trees.operands(result)]
        drew = (source, state) if source and source.read() != state else None
        self._steps.append(_Step(func, operands, results, written, drew))
        return result

    def _slot_of(self, tensor: Tensor) -> _Slot | None:
        slot = self._slots.get(torch_private.storage_id(tensor))
        if slot is None or not _is_plain(tensor) or slot.storage() is not tensor.untyped_storage():
            return None
        return slot if _version(tensor) <= slot.writes else None  # or a write went unseen

    def _view(self, tensor: Tensor) -> _View | None:
        slot = self._slot_of(tensor)
        return None if slot is None or slot.blank else _View(slot, tensor.dtype, _layout(tensor))

    def _operand(self, tensor: Tensor) -> _View | _Held:
        if (view := self._view(tensor)) is not None:
            return view
        assert self._checkpoints is not None
        with torch_private.autograd_below_dispatch():  # so that it shares the version
            held = _Held(tensor.detach(), _version(tensor))
        storage = torch_private.storage_id(tensor)
        self._checkpoints.held.setdefault(storage, weakref.WeakSet()).add(held)
        return held

    def _result(self, tensor: Tensor, old: set[int], blank: bool) -> _View | None:
        storage = torch_private.storage_id(tensor)
        if storage in old or not _is_plain(tensor) or tensor.storage_offset():
            return None
        old.add(storage)
        slot = self._slots[storage] = _Slot(weakref.ref(tensor.untyped_storage()), blank)
        return _View(slot, tensor.dtype, _layout(tensor))

    def pack(self, tensor: Tensor) -> Callable[[], Tensor]:
        with torch_private.unobserved():
            held = _Held(tensor.detach(), _version(tensor))
            if (view := self._view(tensor)) is None:
                return held.get
            held.tensor.data = tensor.new_empty(0)  # it keeps the version, and frees the memory
        self._versions.append(held)
        self._saved.append(view.slot)
        return lambda: self._again(view, held)

    def close(self) -> None:
        assert self._checkpoints is not None
        self._checkpoints.open, self._checkpoints = None, None
        with torch_private.unobserved():
            for held in self._versions:  # a later write does no harm: the values are made again
                held.tensor, held.version = None, held.version - _version(held.tensor)
        self._steps, self._slots, self._versions = self._needed_steps(), {}, []

    def _needed_steps(self) -> list[_Step]:
        needed, steps = set(self._saved), []
        for step in reversed(self._steps):
            if not needed.isdisjoint([*step.written, *(v.slot for v in step.results if v)]):
                steps.append(step)
                needed.update(view.slot for view in trees.operands(step.operands, _View))
        return steps[::-1]

    # The backward pass

    def _again(self, view: _View, version: _Held) -> Tensor:
        version.get()  # it raises if the block wrote to what it had saved
        made, slot = self._made, view.slot
        with torch_private.unobserved():
            if made[0] is not self._token or slot not in made[1] or self._checkpoints:
                made[:] = None, {}
                made[:] = self._token if self._checkpoints is None else None, self._run_again()
            slot.saves -= 1
            return view.of(made[1][slot] if slot.saves else made[1].pop(slot))

    def _run_again(self) -> dict[_Slot, Tensor]:
        steps, values = self._needed_steps(), dict[_Slot, Tensor]()
        last_use = {
            view.slot: step for step in steps for view in trees.operands(step.operands, _View)
        }
        for slot in self._saved:
            slot.saves = 0
        for slot in self._saved:
            slot.saves += 1

        def value(operand: Any) -> Tensor:
            return operand.get() if isinstance(operand, _Held) else operand.of(values[operand.slot])

        with torch.no_grad(), ExitStack() as stack:
            for kind in torch_private.autocasting():  # its casts are among the steps
                stack.enter_context(torch.autocast(kind, enabled=False))
            for step in steps:
                args, kwargs = trees.map_operands(value, step.operands, _Operand)
                with journal.Block():
                    if step.random_state is not None:
                        source, state = step.random_state
                        journal.claim([journal.GENERATORS])
                        journal.record(source.write, source.read())
                        source.write(state)
                    results = trees.operands(step.kernel(*args, **kwargs))
                for view, tensor in zip(step.results, results, strict=True):
                    if view and (view.slot.saves or view.slot in last_use):
                        values[view.slot] = _laid_out(tensor, view)
                for view in trees.operands(step.operands, _View):
                    if last_use[view.slot] is step and not view.slot.saves:
                        values.pop(view.slot, None)
        return values


def _is_plain(tensor: Tensor) -> bool:
    """Whether its storage and layout say all about it, and NumPy cannot write to it."""
    lazy = tensor.is_quantized or tensor.is_conj() or tensor.is_neg()
    return type(tensor) is Tensor and trees.is_dense(tensor) and not (lazy or is_lent(tensor))


def _layout(tensor: Tensor) -> tuple[Any, Any, Any]:
    return tensor.shape, tensor.stride(), tensor.storage_offset()


def _laid_out(tensor: Tensor, view: _View) -> Tensor:
    """A kernel's result as its first run laid it out."""
    if _layout(tensor) == view.layout:
        return tensor
    return tensor.new_empty_strided(*view.layout[:2]).copy_(tensor)


def _version(tensor: Tensor | None) -> int:
    return 0 if tensor is None or tensor.is_inference() else torch_private.version_of(tensor)


def _source(func: Any, tensors: list[Tensor], kwargs: dict[str, Any]) -> TorchSource | None:
    """The generators that a kernel may draw from."""
    if torch.Tag.nondeterministic_seeded not in func.tags:
        return None
    return TorchSource(filter(None, [kwargs.get("device"), *(t.device for t in tensors)]))
