"""The sandbox's care of tensors: stand-ins for some, and copies of those that are written to."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NoReturn, Protocol

import torch
from torch import Tensor
from torch.autograd.graph import Node

from .. import torch_private
from ..errors import Again, Unsupported
from . import graph
from .batch import Batch


@dataclass
class RetryFlags:
    """What a function has shown that it needs. Passes that share this learn it only once."""

    written: set[int] = field(default_factory=set)
    """The storages of the user's that it writes to, which it gets copies of."""
    writes_anywhere: bool = False
    writes_inputs: bool = False
    """Whether a module writes to its input, which may be a tensor that the function closes over."""
    spread: set[torch.dtype] = field(default_factory=set)
    """The dtypes of new tensors that it fills with each sample's values."""
    differentiates: bool = False
    """Whether it takes gradients itself, whose use of a weight no tap would see."""
    only_plainly: bool = False
    """Whether it has a kernel whose gradient only plain double backward differentiates rightly."""
    inference: bool = False
    """Whether it uses tensors made in inference mode, which autograd may save only as copies."""


class Recording(Protocol):
    """A trace of the function, which runs its operations later or never."""

    def before_write(self, target: Tensor) -> None: ...

    def give_up(self, reason: str) -> NoReturn: ...


class Guard:
    def __init__(self, flags: RetryFlags) -> None:
        self.flags = flags
        self.batch: Batch | None = None
        self.functions: list[type[torch.autograd.Function]] = []
        """The custom Functions called as `Function.apply`; `survey` finds any others."""
        self.shared: list[Tensor] | None = None
        """While one of those runs for each sample in turn, the tensors that they all see."""
        self.hooks: list[str] = []
        """The kinds of backward hook that were attached."""
        self.trainable: dict[int, Tensor] = {}
        """The parameters that the function's modules keep as their own, and that require grad."""
        self.trace: Recording | None = None
        self._exported: list[tuple[Tensor, Tensor]] = []
        self._watch = False
        self._older: dict[tuple[Node, int], Tensor] = {}
        self._first_node = torch_private.next_node_number()
        self._forget({})

    def _forget(self, aliases: Mapping[int, Tensor]) -> None:
        """Drop all that belongs to one run of the function."""
        self.aliases = aliases
        """The stand-ins, by the ids of the tensors that they stand for."""
        self.originals: dict[int, Tensor] = {}
        """For the twin of a parameter that the function froze or thawed, the parameter."""
        self.stale: dict[int, Callable[[], None]] = {}
        """For tensors that a module computed before the call, what to do if one is used."""
        self.kept: list[Tensor] = []
        """The tensors whose ids are keys, which hold only while they live."""
        self._protected: list[Tensor] = []
        self._inputs: set[int] = set()
        self._storages: set[int] = set()
        self._frozen: dict[int, tuple[Tensor, str]] = {}

    def own_batch(self) -> Batch | None:
        """The lanes, unless the function has opened a transform of its own above them."""
        batch = self.batch
        return (
            batch if batch is not None and torch_private.transform_level() == batch.level else None
        )

    def survey(self, outputs: Iterable[Tensor], own: Iterable[Tensor]) -> graph.Survey:
        """What `outputs` depend on: which of the route's `own` leaves, and what else."""
        own = list(own)
        if self._older and graph.survey(self._older.values(), own, {}).reached:
            self._older.clear()  # `fn` ran part of its work in a thread, which numbers nodes anew
        found = graph.survey(outputs, own, self._older)
        if self.hooks or not all(getattr(f, "is_ours", False) for f in found.functions):
            found.closed += self.trainable.values()  # the user's backward code may read any of them
        return found

    def resolve(self, values: Any) -> Any:
        """An operation's arguments, with stand-ins for the tensors that have them."""
        aliases, changed = self.aliases, None
        for place, value in enumerate(values):
            if isinstance(value, Tensor):
                new = aliases.get(id(value), value)
                if self.flags.inference and _needs_a_copy(new):
                    new = new.clone()
                if self.stale and id(value) in self.stale:
                    self.stale.pop(id(value))()
                if self._watch and (node := new.grad_fn) is not None:  # noqa: SIM102
                    if torch_private.node_number(node) < self._first_node:
                        self._older[node, new.output_nr] = new
            elif type(value) in (list, tuple):
                new = self.resolve(value)
            else:
                continue
            if new is not value:
                changed = changed or list(values)
                changed[place] = new
        return values if changed is None else type(values)(changed)

    def redirect(self, old: Tensor, new: Tensor) -> None:
        """From now on, operations get `new` wherever they would have got `old`."""
        self.kept += old, new
        aliases = {key: new if value is old else value for key, value in self.aliases.items()}
        self.aliases = {**aliases, id(old): new}

    def spread(self, target: Tensor, operation: str) -> NoReturn:
        """Start over, so that each sample has a tensor of its own where `target` is shared."""
        if target.dtype in self.flags.spread:
            raise Unsupported(f"`{operation}` writes each sample's values into one shared tensor")
        self.flags.spread.add(target.dtype)
        raise Again

    def protect(self, tensor: Tensor) -> Tensor:
        """The tensor, watched for writes; or a copy, if the function is known to write to it."""
        flags = self.flags
        if flags.writes_anywhere or (
            flags.written and torch_private.storage_id(tensor) in flags.written
        ):
            return self.copy(tensor)
        self._protected.append(tensor)
        return tensor

    def protect_inputs(self, inputs: Iterable[Any]) -> None:
        """The same for a module's inputs, bar those that the function is seen to have computed."""
        with torch_private.without_function_modes():
            for tensor in inputs:
                plain = isinstance(tensor, Tensor) and torch_private.level_of(tensor) == -1
                if not plain or tensor.requires_grad or id(tensor) in self.aliases:
                    continue
                if self.flags.writes_inputs:
                    self.redirect(tensor, self.copy(tensor))
                else:
                    self._inputs.add(torch_private.storage_id(tensor))

    def copy(self, tensor: Tensor) -> Tensor:
        batch = self.own_batch()
        if batch is not None and tensor.dtype in self.flags.spread:
            return batch.spread(tensor)
        return tensor.clone()

    def freeze(self, tensors: Iterable[Tensor], what: str) -> None:
        """Give this route up if any of these is written to."""
        self._frozen.update({torch_private.storage_id(t): (t, what) for t in tensors})

    def _is_the_users(self, storage: int) -> bool:
        self._storages.update(map(torch_private.storage_id, self._protected))
        self._protected.clear()
        return bool(storage) and storage in self._storages

    def before_export(self, tensor: Tensor) -> None:
        """NumPy is about to get a tensor's memory, and may write to it unseen."""
        if torch_private.level_of(tensor) == -1 and self._is_the_users(
            torch_private.storage_id(tensor)
        ):
            self._exported.append((tensor.detach(), tensor.detach().clone()))

    def _undo_unseen_writes(self) -> bool:
        """Whether there were any. The next run gets copies of those tensors."""
        written = False
        while self._exported:
            tensor, before = self._exported.pop()
            if not torch.allclose(tensor, before, rtol=0, atol=0, equal_nan=True):
                tensor.data.copy_(before)
                self.flags.written.add(torch_private.storage_id(tensor))
                written = True
        return written

    def before_write(self, target: Tensor) -> None:
        storage = torch_private.storage_id(target)
        if storage in self._frozen:
            raise Unsupported(f"`fn` writes to {self._frozen[storage][1]}")
        if self._is_the_users(storage):
            self.flags.written.add(storage)
            self.flags.writes_anywhere = len(self.flags.written) > 3
            raise Again
        if storage and storage in self._inputs:
            self.flags.writes_inputs = True
            raise Again
        if self.shared and storage in map(torch_private.storage_id, self.shared):
            self.spread(target, self.functions[-1].__name__)
        if self.trace is not None:
            self.trace.before_write(target)


def _needs_a_copy(tensor: Tensor) -> bool:
    plain = torch_private.level_of(tensor) == -1
    return plain and not torch.is_inference_mode_enabled() and tensor.is_inference()
