"""Copies of the Python state that a forward pass may change, and the way back to them."""

from __future__ import annotations

import random
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import fields, is_dataclass
from functools import partial
from itertools import chain, filterfalse
from operator import is_
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from .. import torch_private
from . import journal

CONTAINERS = frozenset({dict, OrderedDict, defaultdict, Counter, list, set, deque})
PLAIN = frozenset({bool, int, float, str, type(None), torch.dtype, torch.device, torch.Size})
ABSENT = object()
_DATA = CONTAINERS | PLAIN | {tuple}
# A vocabulary or a data set kept on a model is not state, and is too large to walk at every pass.
_DEPTH, _WIDTH = 4, 256
# Kernels that update state (BatchNorm's, a quantisation observer's) do not look in-place, so
# buffers up to this size are always copied. Larger ones are copied once a write is seen.
SMALL = 2**16


Contents = list[tuple[Any, Any]]
"""Containers, each with a copy of its entries."""


def contents_of(containers: Iterable[Any]) -> Contents:
    return [(container, _contents(container)) for container in containers]


class Snapshot:
    """The entries of some containers as they were, and calls that undo other changes."""

    def __init__(self) -> None:
        self.generators: list[torch.Generator] = []
        self.modules: list[nn.Module] = []
        """Those that a walk came across."""
        self.keyed: list[Any] = []
        """The dicts and sets that a walk came across, whose keys may be tensors or their ids."""
        self._saved: list[tuple[Any, Any]] = []
        self._dicts: list[dict[Any, Any]] = []
        self._copies: list[dict[Any, Any]] = []
        self.empty: list[Any] = []
        """Containers to leave empty. A module has a dozen, so callers add them directly."""
        self._undo: list[Callable[[], Any]] = []
        self._seen: set[int] = set()

    def save(self, container: Any) -> None:
        """A container's entries, but not what is inside them."""
        if not container:
            self.empty.append(container)
        else:
            self._saved.append((container, _contents(container)))

    def save_dicts(self, dicts: list[dict[Any, Any]]) -> None:
        """`save` for many plain dicts, before any other call saves them."""
        self.empty += filterfalse(None, dicts)
        dicts = list(filter(None, dicts))
        self._copies[len(self._dicts) :] = map(dict.copy, dicts)
        self._dicts += dicts

    def _pairs(self) -> Contents:
        return [*zip(self._dicts, self._copies, strict=False), *self._saved]

    def _suspects(self) -> Contents:
        """`_pairs`, less the plain dicts if one sweep finds them all unchanged."""
        dicts, copies, joined = self._dicts, self._copies, chain.from_iterable
        same = (
            list(map(len, dicts)) == list(map(len, copies))
            and all(map(is_, joined(map(dict.values, dicts)), joined(map(dict.values, copies))))
            and all(map(is_, joined(dicts), joined(copies)))
        )
        return self._saved if same else self._pairs()

    def later(self, undo: Callable[..., Any], *args: Any) -> None:
        self._undo.append(partial(undo, *args))

    def walk(self, value: Any, on_tensor: Callable[[Tensor], Any], depth: int = _DEPTH) -> None:
        """Save all the containers, records and generators in a value, and report its tensors."""
        if id(value) in self._seen or (type(value) is tuple and PLAIN.issuperset(map(type, value))):
            return
        self._seen.add(id(value))
        inside: Collection[Any] = ()
        if isinstance(value, Tensor):
            on_tensor(value)
        elif isinstance(value, tuple):
            inside = tuple.__getitem__(value, slice(None))  # a subclass's own methods may raise
        elif isinstance(value, nn.Module):
            self.modules.append(value)
        elif type(value) in CONTAINERS:
            self.save(value)
            if isinstance(value, (dict, set)) and value and _may_name_a_tensor(next(iter(value))):
                self.keyed.append(value)
            inside = value.values() if isinstance(value, dict) else value
        elif isinstance(value, torch.Generator):
            self.generators.append(value)
            self.later(value.set_state, value.get_state())
        elif type(value) is random.Random:
            self.later(value.setstate, value.getstate())
        elif _is_record(value):
            self.save(vars(value))
            inside = vars(value).values()
        elif is_dataclass(type(value)) and not type(value).__dictoffset__:  # one with slots
            own = {f.name: getattr(value, f.name) for f in fields(value) if hasattr(value, f.name)}
            for name, entry in own.items():
                self.later(object.__setattr__, value, name, entry)
            inside = own.values()
        elif type(value).__module__.startswith("numpy"):
            self._save_numpy(value)
        if depth and len(inside) <= _WIDTH:
            for entry in inside:
                if type(entry) not in PLAIN:
                    self.walk(entry, on_tensor, depth - 1)

    def _save_numpy(self, value: Any) -> None:
        numpy = sys.modules["numpy"]
        if type(value) is numpy.ndarray:
            if value.size <= SMALL and value.flags.writeable:
                self.later(numpy.copyto, value, value.copy())
        elif type(value) is numpy.random.RandomState:
            self.later(value.set_state, value.get_state(legacy=False))
        elif type(value) is numpy.random.Generator:
            self.later(setattr, value.bit_generator, "state", value.bit_generator.state)

    def present(self) -> Contents:
        """What its containers hold now."""
        return contents_of([*self.empty, *(container for container, _ in self._pairs())])

    def bring(self, contents: Contents) -> None:
        """Fill containers as they once were, until `restore`."""
        for container, own in contents:
            self._saved.append((container, _contents(container)))
            _refill(container, own)

    def restore(self) -> None:
        for container in filter(None, self.empty):
            container.clear()
        for container, contents in reversed(self._suspects()):
            _refill(container, contents)
        for undo in reversed(self._undo):
            undo()

    def spare(self, keeps: Mapping[int, Callable[[Any, Any], bool]]) -> None:
        """Leave a saved dict's entries as they are now, where `keeps[id(dict)](before, now)`."""
        for container, before in self._pairs():
            if (keep := keeps.get(id(container))) is not None:
                for key, value in list(before.items()):
                    if keep(value, now := container.get(key, ABSENT)):
                        put_back(before, key, now, value)

    def changes(self) -> list[Callable[[], Any]]:
        """Calls that, last first, take back what has changed so far, and spare later changes."""
        pairs: list[tuple[Any, Any]] = [
            (c, {} if isinstance(c, dict) else []) for c in filter(None, self.empty)
        ]
        pairs += [(c, before) for c, before in self._suspects() if not _same(c, before)]
        return self._undo + [partial(_revert, c, before, _contents(c)) for c, before in pairs]


def put_back(entries: dict[Any, Any], key: Any, before: Any, after: Any) -> None:
    """Undo one entry's change, unless it has changed again."""
    if entries.get(key, ABSENT) is after:
        if before is ABSENT:
            entries.pop(key, None)
        else:
            entries[key] = before


def _contents(container: Any) -> Any:
    return dict(container) if isinstance(container, dict) else list(container)


def _same_keys(container: Any, contents: Any) -> bool:
    return len(container) == len(contents) and all(map(is_, container, contents))


def _same(container: Any, contents: Any) -> bool:
    if not _same_keys(container, contents):
        return False
    return type(contents) is list or all(map(is_, container.values(), contents.values()))


def _refill(container: Any, contents: Any) -> None:
    if type(container) is dict and _same_keys(container, contents):
        container.update(contents)  # never empty meanwhile, for a thread that is looking
        return
    container.clear()
    (container.extend if type(container) in (list, deque) else container.update)(contents)


def _revert(container: Any, before: Any, after: Any) -> None:
    if not isinstance(container, dict) or _same(container, after):
        _refill(container, before)
    else:
        for key in before.keys() | after.keys():
            put_back(container, key, before.get(key, ABSENT), after.get(key, ABSENT))


def _may_name_a_tensor(key: Any) -> bool:
    return isinstance(key, Tensor) or (type(key) is int and key > SMALL)


def _is_record(value: Any) -> bool:
    """An object that holds only data. A logger, a queue or a file is not ours to rewind."""
    state = vars(value) if type(value).__dictoffset__ else None  # never through its `__getattr__`
    if type(state) is not dict or callable(value) or isinstance(value, ModuleType):
        return False
    return _is_declared_data(value) or all(map(_is_data, state.values()))


def _is_data(value: Any) -> bool:
    if type(value) in _DATA or isinstance(value, Tensor):
        return True
    return type(value).__module__ == "numpy" or _is_declared_data(value)


def _is_declared_data(value: Any) -> bool:
    return type(value) is SimpleNamespace or is_dataclass(type(value))


class ModuleState:
    """Modules as a call left them, for the passes that its result's backward pass makes later.

    An ordinary forward pass in between moves buffers, such as those of `spectral_norm`.
    """

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        self._contents: Contents = []
        modules = list(modules)
        self._ids = list(map(id, modules))
        with journal.Block():
            journal.claim(self._ids)  # another thread's transform may have its stand-ins in them
            self._record(modules)

    def _record(self, modules: list[nn.Module]) -> None:
        copies: dict[int, Tensor] = {}

        def kept(value: Any) -> Any:
            """A copy of a small tensor of state. Views of one tensor stay views of one."""
            if type(value) is not Tensor or value.numel() > SMALL or value.requires_grad:
                return value
            if id(value) not in copies:
                base = torch_private.base_of(value)
                viewed = base is not None and shows_small_state(value, base)
                copies[id(value)] = viewed_again(value, kept(base)) if viewed else value.clone()
            return copies[id(value)]

        for module in modules:
            parameters, buffers = torch_private.tensor_slots(module)
            self._contents += contents_of(filter(None, [parameters]))
            for state in filter(None, (vars(module), buffers)):
                self._contents.append((state, {name: kept(own) for name, own in state.items()}))

    def restored(self) -> journal.Block:
        """A block in which the modules are as they were, and this thread's alone."""
        return _Restored(self._ids, self._contents)


class _Restored(journal.Block):
    def __init__(self, ids: list[int], contents: Contents) -> None:
        self._ids, self._contents = ids, contents

    def start(self) -> None:
        bring_back(self._ids, self._contents)


def bring_back(ids: Iterable[int], contents: Contents) -> None:
    """Fill the containers of the modules with these ids, until the journal is undone."""
    journal.claim(ids)
    now = Snapshot()
    journal.record(now.restore)
    now.bring(contents)


def shows_small_state(view: Tensor, base: Any) -> bool:
    """Whether a view can be made again over the base's copy, so that a write reaches both."""
    plain = type(base) is Tensor and base.is_contiguous() and base.dtype == view.dtype
    return (
        plain
        and base.numel() <= SMALL
        and not (base.requires_grad or view.requires_grad or view.is_conj())
    )


def viewed_again(view: Any, copy: Tensor) -> Tensor:
    """What `view` shows of its base, of a `copy` of that base."""
    start = view.storage_offset() - torch_private.base_of(view).storage_offset()  # type: ignore[union-attr]
    return copy.view(-1)[start:].as_strided(view.shape, view.stride())
