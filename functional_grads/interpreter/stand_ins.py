"""The tensors that the function gets in place of the user's, however it reaches them.

An *alias* replaces a tensor in every operation: a module's weight by the one in `params`, say. A
*copy* keeps a write from the user's tensor: the first write is stopped, and the function starts
over with a copy.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

import torch
from torch import Tensor
from torch.autograd.graph import Node
from torch.nn import Parameter

from .. import torch_private
from ..errors import Retry, Unsupported
from . import journal
from .batch import Batch
from .snapshot import PLAIN

if TYPE_CHECKING:
    from .context import RetryFlags

_MOST_RETRIES = 3


class _Substitutes(threading.local):
    def __init__(self) -> None:
        self.stack: list[dict[int, Tensor]] = [{}]


_substitutes = _Substitutes()


class substituted(journal.Block):
    """In this thread's contexts meanwhile, a pair's second tensor stands for its first."""

    def __init__(self, pairs: Iterable[tuple[Tensor, Tensor]]) -> None:
        self._pairs = {id(old): new for old, new in pairs}

    def start(self) -> None:
        journal.append(_substitutes.stack, self._pairs)


def substitutes_of(tensors: Iterable[Tensor]) -> list[Tensor]:
    return [_substitutes.stack[-1].get(id(tensor), tensor) for tensor in tensors]


class _Watch(NamedTuple):
    """Why a storage must not be written to."""

    tensor: Tensor
    """It keeps the storage alive, whose id could otherwise pass to another."""
    turns: list[int]
    """If it is the user's: which calls of `protect` it came to. Addresses differ between runs."""
    frozen: list[str]
    """If no copy would do: what it is. With neither, it is a module's input."""


class StandIns:
    """One context's aliases, and its watches on the user's tensors."""

    def __init__(self, flags: RetryFlags) -> None:
        self.flags = flags
        self.older: dict[tuple[Node, int], Tensor] = {}
        """The tensors that the function used, and whose graph it did not make."""
        self.finds_older = False
        self._first_node = torch_private.next_node_number()
        self.reset({}, None)

    def reset(self, aliases: Mapping[int, Tensor] | None, batch: Batch | None) -> None:
        """Drop all that belongs to one run of the function. None starts from the substitutes."""
        self.aliases = _substitutes.stack[-1] if aliases is None else aliases
        """The stand-ins, by the ids of the tensors that they stand for."""
        self.originals: dict[int, Tensor] = {}
        """For the twin of a parameter that the function froze or thawed, the parameter."""
        self.on_use: dict[int, Callable[[], None]] = {}
        """What to do when an operation first gets the tensor with this id."""
        self.parameters: dict[int, Tensor] = {}
        """The Parameters that operations got as they are."""
        self.made: set[int] = set()
        """The ids of operations' results. An older tensor has lived throughout, and has none."""
        self.kept: list[Tensor] = []
        """The tensors whose ids are keys, which hold only while they live."""
        self._batch = batch
        self._watched: dict[int, _Watch] = {}
        self._turn = 0
        self._unlisted: list[tuple[int, Tensor]] = []
        """Most functions write only to tensors of their own, so these get their watches late."""
        self._storages: set[int] = set()
        self._looked_up = 0
        """How many of those have their storages in that set."""
        self._exported: list[tuple[Tensor, Tensor]] = []
        self.shared: tuple[str, list[Tensor]] | None = None
        """While a custom Function runs for each sample in turn: its name, and what they all see."""

    def resolve(self, values: Any) -> Any:
        """An operation's arguments, with stand-ins for the tensors that have them."""
        aliases, changed = self.aliases, None
        for place, value in enumerate(values):
            if (kind := type(value)) in PLAIN:
                continue
            if kind is Tensor or isinstance(value, Tensor):
                new = aliases.get(id(value), value)
                if type(new) is Parameter:
                    self.parameters[id(new)] = new
                if self.flags.inference and _needs_a_copy(new):
                    new = new.clone()
                if self.on_use and id(value) in self.on_use:
                    self.on_use.pop(id(value))()
                unknown = self.finds_older and id(new) not in self.made
                if unknown and (node := new.grad_fn) and not self._is_new(node):
                    self.older[node, new.output_nr] = new
            elif (kind is tuple or kind is list) and not PLAIN.issuperset(map(type, value)):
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

    def _is_new(self, node: Node) -> bool:
        """Each thread numbers its own nodes, so only the stretch that this one used is new.

        Another thread's older node may fall in it. A survey then walks on to that node's leaves,
        which get the same gradients.
        """
        number = torch_private.node_number(node)
        return self._first_node <= number < torch_private.next_node_number()

    # Writes

    def protect(self, tensor: Tensor) -> Tensor:
        """The tensor, watched for writes; or a copy, if the function is known to write to it."""
        self._turn += 1
        if self.flags.writes_anywhere or self._turn in self.flags.written:
            return self.copy(tensor)
        self._unlisted.append((self._turn, tensor))
        return tensor

    def protect_inputs(self, inputs: Iterable[Any]) -> None:
        """Protect a module's inputs, bar those that the function is seen to have computed."""
        with torch_private.without_function_modes():
            for tensor in inputs:
                plain = isinstance(tensor, Tensor) and torch_private.level_of(tensor) == -1
                if not plain or tensor.requires_grad or id(tensor) in self.aliases:
                    continue
                if self.flags.writes_inputs:
                    self.redirect(tensor, self.copy(tensor))
                else:
                    self._watch(tensor)

    def freeze(self, tensors: Iterable[Tensor], what: str) -> None:
        """Give this route up if any of these is written to."""
        for tensor in tensors:
            self._watch(tensor).frozen.append(what)

    def copy(self, tensor: Tensor) -> Tensor:
        batch = self._batch
        if batch is not None and tensor.dtype in self.flags.spread and batch.is_innermost():
            return batch.spread(tensor)
        return tensor.clone()

    def before_write(self, target: Tensor) -> None:
        storage = torch_private.storage_id(target)
        if (watch := self._watch_on(storage)) is not None:
            if watch.frozen:
                raise Unsupported(f"`fn` writes to {watch.frozen[-1]}")
            if storage and watch.turns:
                self._copy_from_now_on(watch)
                raise Retry
            if storage:
                self.flags.require("writes_inputs")
        if self.shared and storage in map(torch_private.storage_id, self.shared[1]):
            self.spread(target, self.shared[0])

    def spread(self, target: Tensor, operation: str) -> NoReturn:
        """Start over, so that each sample has a tensor of its own where `target` is shared."""
        if target.dtype in self.flags.spread:
            raise Unsupported(f"`{operation}` writes each sample's values into one shared tensor")
        self.flags.spread.add(target.dtype)
        raise Retry

    def before_export(self, tensor: Tensor) -> None:
        """NumPy is about to get a tensor's memory, and may write to it unseen."""
        storage = torch_private.storage_id(tensor) if torch_private.level_of(tensor) == -1 else 0
        if storage and (watch := self._watch_on(storage)) is not None and watch.turns:
            self._exported.append((tensor.detach(), tensor.detach().clone()))

    def undo_unseen_writes(self) -> bool:
        """Whether NumPy made any. The next run gets copies of those tensors."""
        written = False
        while self._exported:
            tensor, before = self._exported[-1]
            if not torch.allclose(tensor, before, rtol=0, atol=0, equal_nan=True):
                tensor.data.copy_(before)
                self._copy_from_now_on(self._watch(tensor))
                written = True
            self._exported.pop()
        return written

    def _watch(self, tensor: Tensor) -> _Watch:
        return self._watched.setdefault(torch_private.storage_id(tensor), _Watch(tensor, [], []))

    def _watch_on(self, storage: int) -> _Watch | None:
        if len(self._unlisted) > self._looked_up:
            new, self._looked_up = self._unlisted[self._looked_up :], len(self._unlisted)
            self._storages.update(
                map(torch_private.storage_id, {id(t): t for _, t in new}.values())
            )
        if storage in self._storages:
            while self._unlisted:
                turn, tensor = self._unlisted.pop()
                self._watch(tensor).turns.append(turn)
            self._looked_up = 0
        return self._watched.get(storage)

    def _copy_from_now_on(self, watch: _Watch) -> None:
        flags = self.flags
        flags.written.update(watch.turns)
        flags.retries_for_writes += 1
        flags.writes_anywhere |= flags.retries_for_writes > _MOST_RETRIES


def _needs_a_copy(tensor: Tensor) -> bool:
    plain = torch_private.level_of(tensor) == -1
    return plain and not torch.is_inference_mode_enabled() and tensor.is_inference()
