"""A weak dictionary of tensors that loses no Ctrl-C."""

from __future__ import annotations

import weakref
from functools import partial
from typing import Any


class WeakById:
    """Torch's `WeakIdKeyDictionary` runs Python code as a key dies, and Python drops an interrupt
    that lands there. A pass frees so many tensors that one would."""

    def __init__(self) -> None:
        self._values: dict[int, Any] = {}
        self._references: dict[int, weakref.ref[Any]] = {}

    def __setitem__(self, key: Any, value: Any) -> None:
        self._references[id(key)] = weakref.ref(key, partial(self._values.pop, id(key)))
        self._values[id(key)] = value

    def __getitem__(self, key: Any) -> Any:
        return self._values[id(key)]

    def __contains__(self, key: Any) -> bool:
        return id(key) in self._values

    def get(self, key: Any) -> Any:
        return self._values.get(id(key))
