"""What every transform is: a small callable object that binds its arguments into a `Call`."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from .. import torch_private
from ..engine import Settings, memo_for
from ..engine.heap import trimming
from ..interpreter import restoring
from .reports import Check, Plan


class Call(ABC):
    """A transform and its arguments."""

    @abstractmethod
    def run(self) -> Any: ...

    @abstractmethod
    def plan(self) -> Plan: ...

    @abstractmethod
    def check(self) -> Check: ...

    @abstractmethod
    def stream(self) -> Iterator[tuple[slice, Any]]: ...


class Transform(ABC):
    """`options` are those of its arguments that are not at their defaults, for the `repr`."""

    def __init__(self, fn: Callable[..., Any], settings: Settings, **options: Any) -> None:
        if not callable(fn):
            raise TypeError(
                f"{settings.owner}: `fn` is a {type(fn).__name__}, which cannot be called. Pass "
                f"the function, and then its arguments: {settings.owner}(fn)(params, x)."
            )
        self.fn, self.settings, self.memo = fn, settings, memo_for(fn)
        self.__name__ = settings.owner
        self._options = {
            **options,
            "chunk_size": None if settings.automatic else settings.chunk_size or "None",
            "memory": settings.memory,
        }

    @abstractmethod
    def bind(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Call: ...

    def bind_batch(self, args: tuple[Any, ...], kwargs: Mapping[str, Any], shared: int) -> Call:
        """For `over_batches`, which knows that the first `shared` arguments are not the batch's."""
        return self.bind(args, kwargs)

    def join_batches(self, results: list[Any], join: Callable[[list[Any]], Any]) -> Any:
        """For `over_batches`: the batches' results as one, where `join` joins trees on axis 0."""
        return join(results)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return uncompiled(self._run)(args, kwargs)

    def _run(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
        with restoring(), trimming(self.settings.memory, args):
            return self.bind(args, kwargs).run()

    def __repr__(self) -> str:
        fn = self.fn
        name = type(fn).__name__ if isinstance(fn, torch.nn.Module) else getattr(fn, "__name__", fn)
        shown = [
            f"{key}={_brief(value)}"
            for key, value in self._options.items()
            if value is not None and value is not False
        ]
        return f"{self.settings.owner}({', '.join([str(name), *shown])})"


class Applied:
    """Another way to call a transform, such as `explain(transform)`."""

    def __init__(self, name: str, transform: Transform, work: Callable[..., Any]) -> None:
        self.name, self.transform, self.work = name, transform, work

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return uncompiled(self._run)(args, kwargs)

    def _run(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
        with restoring():
            return self.work(*args, **kwargs)

    def __repr__(self) -> str:
        return f"{self.name}({self.transform!r})"


def uncompiled(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Routes choose their work from what they see as they run, so they cannot be traced."""
    compiling = torch.compiler.is_compiling() or torch_private.compiler_is_watching()
    return torch.compiler.disable(fn) if compiling else fn


def _brief(value: Any) -> str:
    if isinstance(value, torch.Tensor):
        return f"<tensor {tuple(value.shape)}>"
    if isinstance(value, slice):
        bounds = ["" if b is None else str(b) for b in (value.start, value.stop, value.step)]
        return ":".join(bounds).removesuffix(":")
    if type(value) is tuple and any(isinstance(part, slice) for part in value):
        return f"at[{', '.join('...' if part is ... else _brief(part) for part in value)}]"
    text = "None" if isinstance(value, str) and value == "None" else repr(value)
    return text if len(text) <= 80 else text[:77] + "..."
