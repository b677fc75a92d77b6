"""A pure call outside any transform, for a module that needs none of the interpreter's help.

The module's state is recorded and put back, and a light mode watches for anything more: a write to
the user's tensors, a weight that is reached around its slot, or a call that needs a patch. The call
then starts over in a context. Torch's own layers do none of that, and go unwatched.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from .. import torch_private, trees
from ..errors import Retry
from ..ops.registry import may_write, writes
from ..torch_private import next_node_number, saved_tensors_hooks, saved_tensors_packer
from . import journal, locks, monkeypatches, wrappers
from .mode import METADATA
from .random import generators
from .retry_flags import RetryFlags
from .snapshot import PLAIN, SMALL, Snapshot

_FAMILIES = "activation batchnorm container conv dropout flatten linear normalization padding "
_FAMILIES += "instancenorm pixelshuffle pooling sparse transformer upsampling"
_STOCK = frozenset(
    kind
    for family in _FAMILIES.split()
    for name, kind in vars(getattr(nn.modules, family)).items()
    if isinstance(kind, type) and kind.__module__ == f"torch.nn.modules.{family}"
    if not name.startswith(("Lazy", "Sync"))
)
_ACTIVATIONS = (None, nn.functional.relu, nn.functional.gelu)
_ORDINARY = (Tensor, nn.Parameter)
_SEQUENCES = frozenset({list, tuple})
_OF_EVERY_MODULE = frozenset(vars(nn.Module()))


class ThinCall:
    """It raises `Retry` if the call needs a context. The journal holds the way back."""

    def __init__(self, root: nn.Module, params: Mapping[str, Tensor]) -> None:
        members, seen, self._stock, self._in_place = [("", root)], {id(root)}, True, False
        for prefix, module in members:
            state = module.__dict__
            if self._stock and not (type(module) in _STOCK and _runs_as_shipped(state)):
                self._stock = False
            if state.get("inplace"):
                self._in_place = True
            for name, child in torch_private.children(module).items():
                if child is not None and id(child) not in seen:
                    seen.add(id(child))
                    members.append((f"{prefix}{name}.", child))
        locks.claim(seen)
        self.tensors: dict[str, Tensor] = {}
        """The module's own, under one name for each slot."""
        updated = self._list_tensors(members)
        own, given = self.tensors, {}
        for name, tensor in params.items():
            if name not in own or type(tensor) not in _ORDINARY or tensor.is_inference():
                raise Retry
            given[id(own[name])] = tensor
        if not self._stock:
            self._record(members, given)
        for tensor in updated:
            given[id(tensor)] = given.get(id(tensor), tensor).clone()
        self.slots = {name: given[id(t)] for name, t in own.items() if id(t) in given}
        """What `functional_call` is to put in: `params`, and copies of the small buffers."""

    def inputs(self, args: Any, kwargs: Any) -> Any:
        """The arguments; copies, where a layer that goes unwatched works in place."""
        if self._stock and self._in_place:
            return trees.map_operands(Tensor.clone, (args, kwargs))
        return args, kwargs

    def tripwire(self, flags: RetryFlags, inputs: Any) -> TorchFunctionMode | None:
        if self._stock:
            return None
        own = self.tensors
        replaced = {id(own[name]) for name, new in self.slots.items() if new is not own[name]}
        if not replaced.isdisjoint(map(id, map(torch_private.base_of, own.values()))):
            raise Retry
        monkeypatches.run_compiled_code_eagerly()
        return _Tripwire(flags, replaced, (self._watched, own, inputs))

    def _list_tensors(self, members: list[tuple[str, nn.Module]]) -> list[Tensor]:
        """It returns the buffers that a kernel may update unseen."""
        updated: list[Tensor] = []
        saved: list[tuple[dict[str, Any], dict[str, Any]]] = []
        for prefix, module in members:
            parameters, buffers = torch_private.tensor_slots(module)
            for slots in (parameters, buffers):
                if type(slots) is not dict:  # as a script's are not
                    raise Retry
                if slots or not self._stock:
                    saved.append((slots, slots.copy()))
                for name, tensor in slots.items():
                    if tensor is not None:
                        if type(tensor) not in _ORDINARY or tensor.is_inference():
                            raise Retry
                        self.tensors[prefix + name] = tensor
            if buffers and (module.training or type(module) not in _STOCK):
                own = (buffer for buffer in buffers.values() if buffer is not None)
                updated += [b for b in own if self._stock or b.numel() <= SMALL]
        journal.record(_put_back, saved)
        return updated

    def _record(self, members: list[tuple[str, nn.Module]], given: dict[int, Tensor]) -> None:
        """The rest of the state, which only code of the user's changes."""
        self._watched = list(given.values())
        snapshot, dicts = Snapshot(), list[Any]()
        for _, module in members:
            if wrappers.is_special(module):
                raise Retry
            state = module.__dict__
            dicts += state, torch_private.children(module), *torch_private.forward_hooks(module)
            for name in state.keys() - _OF_EVERY_MODULE:
                if type(value := state[name]) not in PLAIN:
                    snapshot.walk(value, self._watch)
        if snapshot.keyed or snapshot.modules:
            raise Retry
        # A model may ask whether its weight is a Parameter, or keep attributes on it.
        pairs = [
            (given[id(t)], t)
            for t in self.tensors.values()
            if type(t) is nn.Parameter and type(given.get(id(t))) is Tensor
        ]
        dicts += [vars(new) for new, _ in pairs]
        snapshot.empty += [own for own in dicts if not own]
        journal.record(snapshot.restore)
        journal.record(_put_back, [(own, dict(own)) for own in dicts if own])
        for new, old in pairs:
            torch_private.pass_for_parameter(new)
            vars(new).update(vars(old))

    def _watch(self, tensor: Tensor) -> None:
        if tensor.grad_fn is not None:  # perhaps a view or a cache of a weight
            raise Retry
        self._watched.append(tensor)


def _runs_as_shipped(state: dict[str, Any]) -> bool:
    """From a stock layer's `vars`: whether it runs only torch's code, and writes to no weight."""
    return not (
        torch_private.has_added_code(state)
        or state.get("max_norm") is not None
        or state.get("activation") not in _ACTIVATIONS
    )


def _put_back(saved: list[tuple[dict[Any, Any], dict[Any, Any]]]) -> None:
    for container, contents in saved:
        container.update(contents)
        if len(container) != len(contents):
            for key in container.keys() - contents.keys():
                del container[key]


class _Tripwire(TorchFunctionMode):
    def __init__(self, flags: RetryFlags, replaced: set[int], users: Any) -> None:
        self._flags, self._replaced, self._users = flags, replaced, users
        self._storages: set[int] | None = None
        self._tripped = False
        self._before_draws: Tensor | None = None
        self._nodes = next_node_number()

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func in METADATA:
            return func(*args, **kwargs) if kwargs else func(*args)
        if next_node_number() != self._nodes or (
            saved_tensors_hooks() and saved_tensors_packer() == "torch.utils.checkpoint"
        ):
            self._flags.patches = True
            self._trip()
        values = (*args, *kwargs.values()) if kwargs else args
        if not self._replaced.isdisjoint(map(id, values)) or (
            not _SEQUENCES.isdisjoint(map(type, values)) and self._has_replaced(values)
        ):
            self._trip()
        if kwargs or _may_matter(func):
            self._inspect(func, args, kwargs or {})
        try:
            return func(*args, **kwargs) if kwargs else func(*args)
        finally:
            self._nodes = next_node_number()

    def _inspect(self, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> None:
        if func in _NEEDS_A_CONTEXT:
            self._trip()
        if targets := writes(func, args, kwargs) or (kwargs and _updated(func, args, kwargs)):
            if self._storages is None:
                self._storages = set(map(torch_private.storage_id, trees.tensors(self._users)))
            if not self._storages.isdisjoint(map(torch_private.storage_id, targets)):
                self._trip()
        name = generators.random_name(func)
        if name and self._before_draws is None and generators.draws(name, args, kwargs):
            self._before_draws = torch.get_rng_state()

    def __exit__(self, kind: Any, *details: Any) -> None:  # type: ignore[override]
        super().__exit__(kind, *details)
        if kind is None and next_node_number() != self._nodes:
            self._flags.patches, kind = True, Retry
        if kind is Retry or (self._tripped and (kind is None or issubclass(kind, Exception))):
            if self._before_draws is not None:
                torch.set_rng_state(self._before_draws)
            raise Retry

    def _trip(self) -> NoReturn:
        self._tripped = True  # a bare `except` may swallow the signal
        raise Retry

    def _has_replaced(self, values: Any) -> bool:
        for value in values:
            if id(value) in self._replaced:
                return True
            if type(value) in _SEQUENCES and self._has_replaced(value):
                return True
        return False


@lru_cache(maxsize=4096)
def _may_matter(func: Callable[..., Any]) -> bool:
    """Whether it may write, draw or need a context, even with no keyword."""
    return func in _NEEDS_A_CONTEXT or may_write(func) or bool(generators.random_name(func))


def _updated(func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    """The tensors that a layer writes to, though its name does not say so."""
    if kwargs.get("max_norm") is not None:
        return trees.operands(args[1])
    if func in _NORMS and (kwargs.get("training") or kwargs.get("use_input_stats")):
        return trees.operands([*args[1:3], kwargs.get("running_mean"), kwargs.get("running_var")])
    return []


_T: Any = Tensor  # mypy takes its properties for their values
_NORMS = frozenset({nn.functional.batch_norm, nn.functional.instance_norm})
_NEEDS_A_CONTEXT = frozenset(
    {_T.numpy, _T.__array__, _T.requires_grad_, _T.requires_grad.__set__, _T.register_hook}
    | {_T.backward, torch.autograd.backward, _T.grad_fn.__get__, _T.is_leaf.__get__}
)
