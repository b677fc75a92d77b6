"""What every transform is: a small callable object that binds its arguments into a `Call`."""

from __future__ import annotations

import copy
import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, Generic, ParamSpec, TypeVar

import torch

from .. import torch_private
from ..engine import driver
from ..engine.call import Call
from ..engine.memory import trimmed
from ..engine.options import Settings
from ..interpreter import restoring
from ..replay import transcript
from ..sharding import sharded_call

P = ParamSpec("P")
R = TypeVar("R", covariant=True)
T = TypeVar("T")
Args = tuple[Any, ...]
Kwargs = Mapping[str, Any]


class Transform(ABC, Generic[P, R]):
    """What `per_sample_grad` and the other transforms return. Call it with the arguments of `fn`.

    `fg.explain`, `fg.check`, `fg.stream`, `fg.over_batches` and `fg.cross_gram` take one. The
    class is for annotations and `isinstance`, and not for deriving from.
    """

    def __init__(
        self,
        made_by: Callable[..., Any],
        fn: Callable[..., Any],
        settings: Settings,
        **options: Any,
    ) -> None:
        if not callable(fn):
            raise TypeError(
                f"{settings.owner}: `fn` is a {type(fn).__name__}, which cannot be called. Pass "
                f"the function, and then its arguments: {settings.owner}(fn)(params, x)."
            )
        self._made_by, self._fn, self._settings, self._options = made_by, fn, settings, options
        self.__name__, self.__doc__ = settings.owner, made_by.__doc__

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        """The transform's result for these arguments of `fn`."""
        if (observer := transcript.observer()) is not None:  # `fg.compile` follows the caller
            return observer.on_transform(transcript.Invocation(self, args, kwargs))
        return _called(self, "call", lambda own, a, k: own._run(a, k), args, kwargs)

    def __repr__(self) -> str:
        fn, defaults = self._fn, inspect.signature(self._made_by).parameters
        name = type(fn).__name__ if isinstance(fn, torch.nn.Module) else getattr(fn, "__name__", fn)
        common = {"chunk_size": self._settings.chunk_size, "memory": self._settings.memory}
        shown = [
            f"{key}={_brief(value)}"
            for key, value in {**self._options, **common}.items()
            if _brief(value) != _brief(defaults[key].default)
        ]
        return f"{self.__name__}({', '.join([str(name), *shown])})"

    def _with(self, **options: Any) -> Transform[..., Any]:
        """The same transform with some of its options replaced."""
        twin = copy.copy(self)
        twin._options = {**self._options, **options}
        return twin

    @abstractmethod
    def _bind(self, args: Args, kwargs: Kwargs, shared: int | None = None) -> Call:
        """`over_batches` knows that the first `shared` arguments are not the batch's."""

    def _run(self, args: Args, kwargs: Kwargs) -> Any:
        return driver.result(self._bind(args, kwargs))

    def _stream(self, args: Args, kwargs: Kwargs) -> Iterator[tuple[slice, Any]]:
        return driver.stream(self._bind(args, kwargs))


class Applied:
    """Another way to call a transform, such as `explain(transform)`.

    `work` takes `(transform, args, kwargs)`.
    """

    def __init__(self, name: str, transform: Any, work: Callable[..., Any]) -> None:
        require_transform(transform, name)
        self.name, self.transform, self.work = name, transform, work

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return _called(self.transform, self.name, self.work, args, kwargs)

    def __repr__(self) -> str:
        return f"{self.name}({self.transform!r})"


def _called(transform: Any, way: str, work: Callable[..., T], args: Args, kwargs: Kwargs) -> T:
    work = budgeted(transform, work)
    if sharded_call.is_possible():
        return entered(sharded_call.run, transform, way, work, args, kwargs)
    return entered(work, transform, args, kwargs)


def budgeted(transform: Transform[..., Any], work: Callable[..., T]) -> Callable[..., T]:
    memory = transform._settings.memory
    return work if memory is None else partial(trimmed, memory, work)


def entered(work: Callable[..., T], /, *args: Any) -> T:
    """`work(*args)`, as every public call runs: whatever it changes is put back."""
    # Routes choose their work from what they see as they run, so they cannot be traced.
    compiling = torch.compiler.is_compiling() or torch_private.compiler_is_watching()
    run = torch.compiler.disable(_run) if compiling else _run
    return run(work, args)


def _run(work: Callable[..., T], args: Args) -> T:
    with restoring():
        return work(*args)


def require_transform(transform: Any, owner: str) -> None:
    if not isinstance(transform, Transform):
        raise TypeError(
            f"{owner}: `transform` is a {type(transform).__name__}. Pass a transform before it is "
            f"called, as in fg.{owner}(fg.per_sample_grad(loss))."
        )


def _brief(value: Any) -> str:
    if isinstance(value, torch.Tensor):
        return f"<tensor {tuple(value.shape)}>"
    if isinstance(value, slice):
        bounds = ["" if b is None else str(b) for b in (value.start, value.stop, value.step)]
        return ":".join(bounds).removesuffix(":")
    if type(value) is tuple and any(isinstance(part, slice) for part in value):
        return f"at[{', '.join('...' if part is ... else _brief(part) for part in value)}]"
    text = repr(value)
    return text if len(text) <= 80 else text[:77] + "..."
