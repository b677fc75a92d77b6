"""All that a call's Python can reach besides its tensor arguments: modules, closures and globals.

The tensors there become inputs of the recording. The rest makes an *outline*, which must stay the
same. The walk follows every entry of a container or an `nn.Module`, and of other objects the
attributes that the code which ran has a name for.
"""

from __future__ import annotations

import dis
import pickle
import random
import sys
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Mapping, Sequence, Sized
from contextvars import ContextVar
from dataclasses import Field
from functools import partial, partialmethod
from itertools import chain
from numbers import Number
from operator import is_
from types import CellType, CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from .. import torch_private, trees
from ..engine.arguments import is_array
from ..interpreter.snapshot import ABSENT
from ..reduce.metric import Kronecker
from .reads import Profile, is_library, reads_by_any_name
from .recorder import Unrecordable
from .request import PLAIN, described, spelled

_MOST_ENTRIES, _LARGEST_ARRAY = 500_000, 2**22
_OURS = ("torch.", "functional_grads.", "collections")
"""The classes whose attributes a library's code reads."""
_PARTS: dict[type, tuple[str, ...]] = {
    MethodType: ("__self__", "__func__"),
    partial: ("func", "args", "keywords"),
    partialmethod: ("func", "args", "keywords"),
    property: ("fget",),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    slice: ("start", "stop", "step"),
}

Entries = dict[Any, Any]
Get = Callable[[Any, Any], Any]
Steady = dict[int, tuple[Any, set[Any]]]
"""Each holder that the call itself changes, such as a counter or a log, by its id; with the keys
that the call leaves alone. The other entries are side effects, and are not followed."""


class Reach:
    """A walk from `roots`, and from the globals of the code that ran."""

    def __init__(self, roots: Sequence[Any], names: Names, steady: Steady) -> None:
        self._roots, self._names, self._steady = roots, names, steady
        self.outline: list[Any] = []
        self.tensors: list[Tensor] = []
        self.opaque: list[Any] = []
        """The objects that the outline knows by their ids."""
        self._found: dict[int, tuple[Any, Entries]] = {}
        roots = [*roots, *torch_private.global_module_hooks()]
        self._waiting: list[tuple[Any, Any]] = [(None, root) for root in roots]

        # What `is_current` looks at.
        self._empty: list[Sized] = []
        self._sized: list[Sized] = []
        self._iterables: list[Any] = []
        self._getters: list[Callable[[], Any]] = []
        self._readers: list[Callable[[], Any]] = []

        for scope, used in names.globals.values():
            self._entries(scope, {n: scope.get(n, ABSENT) for n in sorted(used)}, scope.get)
        self._walk()
        self._strided = [t for t in self.tensors if _has_address(t)]
        self._objects = list(chain([get() for get in self._getters], *self._iterables))
        self._lengths = list(map(len, self._sized))
        self._addresses = list(map(Tensor.data_ptr, self._strided))
        self._contents, self._described = (
            [read() for read in self._readers],
            described(self.tensors),
        )
        self.outline += self._contents, self._described

    def is_current(self, roots: Sequence[Any]) -> bool:
        """Whether a new walk would find the very same. This is far quicker than one."""
        same = all(map(is_, roots, self._roots)) and self.holds_the_same()
        return same and described(self.tensors) == self._described

    def holds_the_same(self) -> bool:
        objects = chain([get() for get in self._getters], *self._iterables)
        return (
            not any(self._empty)
            and list(map(len, self._sized)) == self._lengths
            and all(map(is_, objects, self._objects))
            and list(map(Tensor.data_ptr, self._strided)) == self._addresses
            and not (self._readers and self.has_changed_inside())
        )

    def has_changed_inside(self) -> bool:
        """Whether one of its NumPy arrays or generators has."""
        return [read() for read in self._readers] != self._contents

    def steady_since(self, earlier: Reach) -> Steady:
        steady: Steady = {}
        for key in self._found.keys() & earlier._found.keys():
            (holder, now), then = self._found[key], earlier._found[key][1]
            same = {name for name, value in now.items() if then.get(name, ABSENT) is value}
            if not len(same) == len(now) == len(then):
                shifted = isinstance(holder, (list, deque)) and len(now) != len(then)
                steady[key] = holder, set() if shifted or isinstance(holder, set) else same
        return steady

    def _walk(self) -> None:
        seen: dict[int, tuple[int, Any]] = {}
        handed_out: list[Any] = []
        for name, value in self._waiting:
            if type(value) in PLAIN or isinstance(value, Number):
                self.outline.append(spelled(value))
            elif id(value) in seen:
                self.outline.append(seen[id(value)][0])
            elif type(value) is weakref.ref and isinstance(held := value(), Tensor | None):
                handed_out += [] if held is None else [torch_private.storage_id(held)]
            else:
                seen[id(value)] = len(self.outline), value
                self.outline.append(type(value))
                self._visit(name, value)
                if len(self._waiting) > _MOST_ENTRIES:
                    raise Unrecordable(f"it can reach over {_MOST_ENTRIES:,} Python objects")
        # An eager call warns once `params` no longer share their module's storage.
        self.outline.append({*handed_out} <= {*map(torch_private.storage_id, self.tensors)})
        self._waiting = []

    def _visit(self, name: Any, value: Any) -> None:
        kind = type(value)
        if isinstance(value, Tensor):
            if kind.__torch_dispatch__ is not Tensor.__torch_dispatch__ or value.is_nested:
                raise Unrecordable(f"it holds a {kind.__name__} that has kernels of its own")
            self.tensors.append(value)
            self._container(vars(value))
        elif kind in _PARTS:
            self._waiting += [(None, getattr(value, part)) for part in _PARTS[kind]]
        elif kind is FunctionType:
            self._function(value)
        elif kind in (CellType, weakref.ref, ContextVar):
            self._entries(value, {name: _content(value, name, ABSENT)}, partial(_content, value))
        elif kind is Field:  # a declaration, of which a model's config has hundreds
            self._by_identity(value)
        elif isinstance(value, (type, ModuleType)):
            self._by_identity(value)
            if not is_library(value.__module__ if isinstance(value, type) else value.__name__):
                self._named(value, vars(value), self._names.users)
                self._waiting += [(None, value.__bases__)] if isinstance(value, type) else []
        elif (read := _reader(value)) is not None:
            self._readers.append(read)
        else:
            self._object(name, value)

    def _object(self, name: Any, value: Any) -> None:
        kind, names = type(value), self._names
        if contains := isinstance(value, (dict, list, tuple, set, frozenset, deque)):
            self._container(value)
            if kind.__module__ in ("builtins", "collections"):
                return
        self._waiting.append((None, kind))
        if kind is Kronecker:  # what we keep of a factor's eigenvalues holds for one version
            self._readers.append(partial(_versions, value))
        state = object.__getattribute__(value, "__dict__") if kind.__dictoffset__ else {}
        if isinstance(value, nn.Module):
            self._by_identity(value)
            return self._container(state, of_attributes=True)
        ours = any(str(own.__module__).startswith(_OURS) for own in kind.__mro__)
        slots = {n: d for c in kind.__mro__ if "__slots__" in vars(c) for n, d in vars(c).items()}
        slots = {n: d for n, d in slots.items() if isinstance(d, MemberDescriptorType)}
        wanted = names.everyone if ours else names.users
        if not ours and names.are_unknown_for(kind, name):
            wanted = {*state, *slots}
        self._named(value, state, wanted)
        if slots:
            get = partial(_slot, value, slots)
            self._entries(value, {n: get(n, ABSENT) for n in slots if n in wanted}, get)
        if not (contains or ours or _is_record(kind, state or slots)):
            self._by_identity(value)

    def _function(self, function: FunctionType) -> None:
        code = function.__code__
        self._by_identity(code)
        self._by_identity(function.__globals__)
        if id(code) in self._names.ran:
            self._waiting += zip(code.co_freevars, function.__closure__ or (), strict=True)
            self._waiting += [(None, function.__defaults__), (None, function.__kwdefaults__)]
        self._named(function, vars(function), self._names.users)

    def _by_identity(self, value: Any) -> None:
        self.outline.append(id(value))
        self.opaque.append(value)

    def _named(self, holder: Any, state: Mapping[str, Any], wanted: set[str]) -> None:
        self._sized.append(state)  # a new attribute may hide its class's
        self._entries(holder, {n: v for n, v in list(state.items()) if n in wanted}, state.get)

    def _container(self, holder: Any, of_attributes: bool = False) -> None:
        if isinstance(holder, dict):
            kind: Any = OrderedDict if isinstance(holder, OrderedDict) else dict
            iterables, get = [kind.keys(holder), kind.values(holder)], partial(dict.get, holder)
            entries = dict(kind.items(holder))
        else:
            iterables, get = [holder], partial(_item, holder)
            entries = dict(enumerate(holder))
        if id(holder) in self._steady:
            return self._entries(holder, entries, get)
        if not isinstance(holder, (tuple, frozenset)):
            (self._sized if entries else self._empty).append(iterables[0])
            self._iterables += iterables[of_attributes:] if entries else ()
        self._entries(holder, entries)

    def _entries(self, holder: Any, entries: Entries, get: Get | None = None) -> None:
        """With `get`, each entry is watched on its own."""
        if (steady := self._steady.get(id(holder))) is not None:
            entries = {key: value for key, value in entries.items() if key in steady[1]}
        self._found.setdefault(id(holder), (holder, {}))[1].update(entries)
        if get is not None:
            self._getters += [partial(get, key, ABSENT) for key in entries]
        self.outline.append([key if type(key) in (str, int) else None for key in entries])
        self._waiting += [(None, key) for key in entries if type(key) not in (str, int)]
        self._waiting += entries.items()


def _has_address(tensor: Tensor) -> bool:
    return torch_private.level_of(tensor) == -1 and bool(torch_private.storage_id(tensor))


def _is_record(kind: type, attributes: Any) -> bool:
    """Whether an object's attributes are all that there is to it, as far as we can tell."""
    plain = kind.__module__ in ("types", "argparse") or not is_library(kind.__module__)
    return plain and bool(attributes)


def _content(box: Any, _: Any, default: Any) -> Any:
    try:
        if type(box) is CellType:
            return box.cell_contents
        return box() if callable(box) else box.get()
    except (ValueError, LookupError):  # it is empty
        return default


def _item(sequence: Any, place: int, default: Any) -> Any:
    return sequence[place] if place < len(sequence) else default


def _slot(holder: Any, slots: Entries, name: str, default: Any) -> Any:
    try:
        return slots[name].__get__(holder)
    except AttributeError:
        return default


def _versions(tree: Any) -> Any:
    return [(id(t), t.is_inference() or torch_private.version_of(t)) for t in trees.tensors(tree)]


def _reader(value: Any) -> Callable[[], Any] | None:
    """For an object that changes inside: a function that gives its present contents."""
    if isinstance(value, torch.Generator):
        return lambda: value.get_state().tolist()
    if type(value) is random.Random:
        return value.getstate
    if not type(value).__module__.startswith("numpy") and not is_array(value):
        return None
    numpy = sys.modules["numpy"]
    if is_array(value) and value.nbytes > _LARGEST_ARRAY:
        raise Unrecordable("it holds a NumPy array that is too large to check at every call")
    if isinstance(value, (numpy.ndarray, numpy.generic)):
        return lambda: (value.shape, value.dtype, value.tobytes())
    if isinstance(value, (numpy.random.Generator, numpy.random.RandomState)):
        return partial(pickle.dumps, value)
    return None


_OUR_NOTES = frozenset({"_flags", "_warned", "_replays"})


class Names:
    """Of the code in a profile.

    Attributes:
        users: The names and strings in the code that is no library's.
        everyone: The names in all of it.
        globals: Each scope of that code, with the names that it loads.
    """

    def __init__(self, profile: Profile) -> None:
        self.ran, self._opened = profile.code, profile.opened
        self.users, self.everyone, self._holders = {"__call__", "forward"}, set[str](), set[str]()
        self.globals: dict[int, tuple[dict[str, Any], set[str]]] = {}
        for code, scope in profile.code.values():
            self.everyone.update(code.co_names)
            if scope is not None:
                self.users.update(code.co_names, _strings(code.co_consts), [code.co_name])
                self.globals.setdefault(id(scope), (scope, set()))[1].update(_globals(code, scope))
                if reads_by_any_name(code):
                    self._holders.update(code.co_names, code.co_freevars)
        self.everyone = (self.everyone | self.users) - _OUR_NOTES

    def are_unknown_for(self, kind: type, name: Any) -> bool:
        """Whether an object, found under this name, may have been given to `getattr` or `vars`."""
        return kind in self._opened or (isinstance(name, str) and name in self._holders)


def _strings(constants: Iterable[Any]) -> Iterable[str]:
    for constant in constants:
        if isinstance(constant, str):
            yield constant
        elif isinstance(constant, (tuple, frozenset)):
            yield from _strings(constant)


def _globals(code: CodeType, scope: dict[str, Any]) -> Iterable[str]:
    """An attribute may share its name with a global. Telling them apart takes time."""
    names = [name for name in code.co_names if name in scope]
    if all(isinstance(scope[name], (FunctionType, type, ModuleType)) for name in names):
        return names
    return {i.argval for i in dis.get_instructions(code) if i.opname == "LOAD_GLOBAL"} & {*names}
