"""What a function can be seen to depend on without running it: its code, modules and variables."""

from __future__ import annotations

import inspect
import site
import sysconfig
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from functools import cache, cached_property, partial
from pathlib import Path
from types import (
    BuiltinFunctionType,
    CodeType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
)
from typing import Any

from torch import Tensor, nn

from .digest import PLAIN, digest, shortened

_NAMED = (type, BuiltinFunctionType, ModuleType)
_OF_ANY_CALLABLE = ("__call__", "__wrapped__")
_REGISTERED = ("_parameters", "_buffers", "_modules", "training")


class Closure:
    """All that is reached from some functions, through the names that the user's code mentions.

    `replaced` names the parameters that a pure call is given, in place of the module's own.

    Attributes:
        values: For each function and variable, a digest of what it holds besides tensors.
        tensors: For each module and variable, its tensors by name.
    """

    def __init__(self, functions: Iterable[Any], replaced: Iterable[str]) -> None:
        self.tensors: dict[str, dict[str, Tensor]] = defaultdict(dict)
        self.modules: set[nn.Module] = set()
        self._replaced = set(replaced)
        self._titles: dict[nn.Module, str] = {}
        self._words: dict[str, list[str]] = defaultdict(list)
        self._seen: dict[tuple[Any, ...], Any] = {}
        self._states: set[str] = set()
        """The variables that stand for a module's attributes, whose tensors may be caches."""
        for function in functions:
            self._visit(function, "`fn`", "", ())
        self.values = {name: shortened(" ".join(words)) for name, words in self._words.items()}

    def _visit(self, value: Any, variable: str, path: str, names: tuple[str, ...]) -> None:
        """`value` is at `path` in `variable`. `names` are those of the code that reads it."""
        words = self._words[variable]
        if isinstance(value, PLAIN):
            words.append(repr(value))
        elif isinstance(value, Tensor) and variable not in self._states:
            self.tensors[variable].setdefault(path, value)
            words.append(path)
        elif isinstance(value, Tensor) or type(value).__module__ == "numpy":
            words.append(digest(value) if type(value).__name__ != "memmap" else str(value.shape))
        elif self._is_new(value, names):
            for key, part in self._parts(value, variable, names):
                self._visit(part, variable, path + key, names)

    def _is_new(self, value: Any, key: Any = None) -> bool:
        new = (id(value), key) not in self._seen
        self._seen[id(value), key] = value  # alive, so that its id stays its own
        return new

    def _parts(self, value: Any, variable: str, names: tuple[str, ...]) -> Iterator[Any]:
        words, in_module = self._words[variable], variable in self._states
        if isinstance(value, FunctionType):
            self._function(value, None)
        elif isinstance(value, MethodType):
            yield "", value.__self__
            self._function(value.__func__, value.__self__)
        elif isinstance(value, partial):
            yield from [("", value.func), (".args", value.args), ("", value.keywords)]
        elif type(value).__name__ == "PureFunction":
            self._module(value.module, self._replaced)
            yield "", (value.batch_norm, value._method)
        elif isinstance(value, (set, frozenset)):
            words.append(digest({part for part in value if isinstance(part, PLAIN)}))
        elif isinstance(value, (Mapping, list, tuple)) and not hasattr(type(value), "_fields"):
            words.append(f"{len(value)}:")
            for key, part in value.items() if isinstance(value, Mapping) else enumerate(value):
                words.append(key if isinstance(key, str) else "")  # a hook's key is a serial number
                yield f"[{key!r}]", part
        else:
            if isinstance(value, nn.Module) and not (in_module and value in self.modules):
                self._module(value, set())
            words.append((value if isinstance(value, _NAMED) else type(value)).__name__)
            if not isinstance(value, ModuleType) or _is_users(vars(value).get("__file__")):
                yield from _attributes(value, (*names, *_OF_ANY_CALLABLE))

    def _function(self, function: Any, owner: Any) -> None:
        if not isinstance(function, FunctionType) or not self._is_new(function, id(owner)):
            return
        code, title = function.__code__, function.__qualname__
        own = _is_users(code.co_filename)
        words, names = _read(code) if own else (title, ())
        self._words[about := f"the code of `{title}`"].append(words)
        scope = {name: function.__globals__[name] for name in names if name in function.__globals__}
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            try:
                scope[name] = cell.cell_contents
            except ValueError:  # not yet assigned
                continue
        if own:
            scope[f"{title}.__defaults__"] = function.__defaults__, function.__kwdefaults__
        for name, value in scope.items():
            self._visit(value, f"`{name}`" if own else about, "", names)
        if own and owner is not None:
            variable = f"`{type(owner).__name__}`"
            self._states |= {variable} if isinstance(owner, nn.Module) else set()
            self._visit(owner, variable, "", names)

    def _module(self, root: nn.Module, replaced: set[str]) -> None:
        new = root not in self._titles
        title = type(root).__name__ + "'" * sum(type(m) is type(root) for m in self._titles)
        title = self._titles.setdefault(root, title)
        named = [*root.named_parameters(), *root.named_buffers()]
        self.tensors[title].update({f".{n}": tensor for n, tensor in named if n not in replaced})
        if not new:
            return
        members = list(root.modules())
        self.modules.update(members)
        self._states.add(state := f"the attributes and hooks of {title}")
        self._words[f"the train/eval mode of {title}"] += [str(m.training) for m in members]
        for module in members:
            self._words[state].append(type(module).__name__)
            self._function(inspect.getattr_static(module, "forward"), module)
            for name, value in vars(module).items():
                if name not in _REGISTERED and not (isinstance(value, (dict, set)) and not value):
                    self._visit(value, state, "", ())


def _attributes(value: Any, names: Iterable[str]) -> Iterator[tuple[str, Any]]:
    """Those that can be read without running any code."""
    for name in names:
        found = inspect.getattr_static(value, name, None)
        if isinstance(found, (property, cached_property)):
            found = found.fget if isinstance(found, property) else found.func
        if isinstance(found, (staticmethod, classmethod)):
            found = found.__func__
        elif isinstance(found, FunctionType) and hasattr(type(value), name):
            found = MethodType(found, value)
        elif name in getattr(type(value), "_fields", ()) or type(found) is MemberDescriptorType:
            found = getattr(value, name, None)
        if found is not None:
            yield f".{name}", found


def _read(code: CodeType) -> tuple[str, tuple[str, ...]]:
    """A digest of some code, and the global names and attributes that it mentions."""
    inner = [_read(const) for const in code.co_consts if isinstance(const, CodeType)]
    constants = [const for const in code.co_consts if not isinstance(const, CodeType)]
    names = tuple(dict.fromkeys([*code.co_names, *(name for _, own in inner for name in own)]))
    return digest([code.co_code, constants, names, inner]), names


@cache
def _is_users(file: str | None) -> bool:
    """Whether it is not Python's, an installed package's, or ours."""
    others = sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()
    return file is not None and not file.startswith((*others, str(Path(__file__).parents[1])))
