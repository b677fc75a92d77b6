"""The attributes and globals that some code can ask for."""

from __future__ import annotations

import dis
from collections.abc import Iterable
from types import CodeType, FunctionType, ModuleType
from typing import Any

from .reads import Profile, reads_by_any_name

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
