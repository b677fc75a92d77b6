"""Tensors that take the places of others in every operation, however the function reaches them."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node
from torch.nn import Parameter

from .. import torch_private
from . import journal
from .retry_flags import RetryFlags
from .snapshot import PLAIN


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


class StandIns:
    def __init__(self, flags: RetryFlags) -> None:
        self.flags = flags
        self.older: dict[tuple[Node, int], Tensor] = {}
        """The tensors that the function used, and whose graph it did not make."""
        self.finds_older = False
        self._first_node = torch_private.next_node_number()
        self.reset({})

    def reset(self, aliases: Mapping[int, Tensor] | None) -> None:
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


def _needs_a_copy(tensor: Tensor) -> bool:
    plain = torch_private.level_of(tensor) == -1
    return plain and not torch.is_inference_mode_enabled() and tensor.is_inference()
