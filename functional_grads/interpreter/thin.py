"""A pure call outside any transform, for a module that needs none of the interpreter's help.

The module's state is recorded and put back, and a light mode watches for anything more: a write to
the user's tensors, a weight that is reached around its slot, or a call that needs a patch. The call
then starts over in a context. Torch's own layers do none of that, and go unwatched.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from .. import torch_private, trees
from ..errors import Again
from ..ops import writes
from . import claims, generators, journal, patches, wrappers
from .retry_flags import RetryFlags
from .snapshot import PLAIN, SMALL, Snapshot

_FAMILIES = "activation batchnorm container conv dropout flatten linear normalization padding "
_FAMILIES += "pixelshuffle pooling upsampling"
_STOCK = frozenset(
    kind
    for family in _FAMILIES.split()
    for name, kind in vars(getattr(nn.modules, family)).items()
    if isinstance(kind, type) and kind.__module__ == f"torch.nn.modules.{family}"
    if not name.startswith(("Lazy", "Sync"))
)
_ORDINARY = (Tensor, nn.Parameter)
_OF_EVERY_MODULE = frozenset(vars(nn.Module()))


class ThinCall:
    """Each step raises `Again` if the call needs a context. The journal holds the way back."""

    def __init__(self, root: nn.Module) -> None:
        self._members, self._stock = [("", root)], True
        seen = {id(root)}
        for prefix, module in self._members:
            if type(module) not in _STOCK or torch_private.has_added_code(module):
                self._stock = False
            for name, child in torch_private.children(module).items():
                if child is not None and id(child) not in seen:
                    seen.add(id(child))
                    self._members.append((f"{prefix}{name}.", child))
        claims.claim(seen)
        self._snapshot = Snapshot()
        journal.record(self._snapshot.restore)
        self.tensors: dict[str, Tensor] = {}
        """The module's own, under one name for each slot."""
        self._state: list[str] = []
        """The names of those that a kernel may update unseen."""
        self._watched: list[Tensor] = []
        self._in_place = False
        for prefix, module in self._members:
            self._record(prefix, module)
        if self._snapshot.keyed or self._snapshot.modules:
            raise Again

    def slots(self, params: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """What `functional_call` is to put in: `params`, and copies of the small buffers."""
        own, given = self.tensors, {}
        for name, tensor in params.items():
            if name not in own or type(tensor) not in _ORDINARY or tensor.is_inference():
                raise Again
            given[id(own[name])] = tensor
            if not self._stock:
                self._disguise(tensor, own[name])
        self._watched += given.values()
        for tensor in map(own.__getitem__, self._state):
            if tensor.numel() <= SMALL and not tensor.requires_grad:
                given[id(tensor)] = given.get(id(tensor), tensor).clone()
        self._replaced = {id(t) for t in own.values() if given.get(id(t), t) is not t}
        for tensor in own.values():
            if (base := torch_private.base_of(tensor)) is not None and id(base) in given:
                raise Again
        return {name: given[id(t)] for name, t in own.items() if id(t) in given}

    def inputs(self, args: Any, kwargs: Any) -> Any:
        """The arguments; copies, where a layer that goes unwatched works in place."""
        if self._stock and self._in_place:
            return trees.map_operands(Tensor.clone, (args, kwargs))
        return args, kwargs

    def watching(self, flags: RetryFlags, inputs: Any) -> AbstractContextManager[Any]:
        if self._stock:
            return nullcontext()
        patches.run_compiled_code_eagerly()
        return _Tripwire(flags, self._replaced, (self._watched, self.tensors, inputs))

    def _record(self, prefix: str, module: nn.Module) -> None:
        state, snapshot = module.__dict__, self._snapshot
        parameters, buffers = torch_private.tensor_slots(module)
        if not self._stock:
            if wrappers.is_special(module):
                raise Again
            snapshot.save(state)
            snapshot.save(torch_private.children(module))
            for hooks in torch_private.forward_hooks(module):
                snapshot.save(hooks)
            for name in state.keys() - _OF_EVERY_MODULE:
                if type(value := state[name]) not in PLAIN:
                    snapshot.walk(value, self._watch)
        elif state.get("inplace"):
            self._in_place = True
        for slots in (parameters, buffers):
            snapshot.save(slots)
            for name, tensor in slots.items():
                if tensor is None:
                    continue
                if type(tensor) not in _ORDINARY or tensor.is_inference():
                    raise Again
                self.tensors[prefix + name] = tensor
                if slots is buffers and (module.training or type(module) not in _STOCK):
                    self._state.append(prefix + name)

    def _watch(self, tensor: Tensor) -> None:
        if tensor.grad_fn is not None:  # perhaps a view or a cache of a weight
            raise Again
        self._watched.append(tensor)

    def _disguise(self, given: Tensor, own: Tensor) -> None:
        """A model may ask whether its weight is a Parameter, or keep attributes on it."""
        if type(given) is Tensor and type(own) is nn.Parameter:
            self._snapshot.save(vars(given))
            vars(given).update(vars(own))
            torch_private.pass_for_parameter(given)


class _Tripwire(TorchFunctionMode):
    def __init__(self, flags: RetryFlags, replaced: set[int], users: Any) -> None:
        self._flags, self._replaced, self._users = flags, replaced, users
        self._storages: set[int] | None = None
        self._before_draws: Tensor | None = None
        self._nodes = torch_private.next_node_number()

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        self._look_for_unseen_calls()
        if func in _NEEDS_A_CONTEXT or self._has_replaced((*args, *kwargs.values())):
            raise Again
        if targets := writes(func, args, kwargs) or _updated(func, args, kwargs):
            if self._storages is None:
                self._storages = set(map(torch_private.storage_id, trees.tensors(self._users)))
            if not self._storages.isdisjoint(map(torch_private.storage_id, targets)):
                raise Again
        if self._before_draws is None and (name := generators.random_name(func)):  # noqa: SIM102
            if generators.draws(name, args, kwargs):
                self._before_draws = torch.get_rng_state()
        try:
            return func(*args, **kwargs)
        finally:
            self._nodes = torch_private.next_node_number()

    def __exit__(self, kind: Any, *details: Any) -> None:
        super().__exit__(kind, *details)
        if kind is None and torch_private.next_node_number() != self._nodes:
            self._flags.patches, kind = True, Again
        if kind is Again:
            if self._before_draws is not None:
                torch.set_rng_state(self._before_draws)
            raise Again

    def _look_for_unseen_calls(self) -> None:
        unseen = torch_private.next_node_number() != self._nodes
        if unseen or torch_private.saved_tensors_packer() == "torch.utils.checkpoint":
            self._flags.patches = True
            raise Again

    def _has_replaced(self, values: Any) -> bool:
        if not self._replaced.isdisjoint(map(id, values)):
            return True
        return any(self._has_replaced(own) for own in values if type(own) in (list, tuple))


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
