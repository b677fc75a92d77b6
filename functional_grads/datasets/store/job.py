"""What makes two calls the same job.

Options, arguments and the tensors that the function holds must be equal. Its code and other
variables may differ, as after adding a `print`, if it still gives the same values for one batch.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ... import trees
from ...reduce.reduction import Reduction
from .closure import Closure
from .digest import digest
from .nodes import is_dense

_SECTIONS = {
    "transform": "another transform or option",
    "reduce": "another reduction",
    "arguments": "other weights or arguments",
    "order": "another leaf order",
    "tensors": "other weights, buffers or tensors in `fn`",
}
_SAMPLED = 64


class Job:
    def __init__(
        self, fn: Any, options: Mapping[str, Any], args: tuple[Any, ...], kwargs: Mapping[str, Any]
    ) -> None:
        options, self._functions = dict(options), [fn]
        reduce, shared = options.pop("reduce", None), {f"args[{n}]": a for n, a in enumerate(args)}
        self._exact = {
            "transform": self._named(options),
            "reduce": self._named({"reduce": reduce}),
            "arguments": self._named({**shared, **kwargs}),
            "order": {
                name: digest(trees.paths(tree))
                for name, tree in {"reduce": _keys(reduce), **shared}.items()
                if isinstance(tree, Mapping)
            },
        }
        self._replaced = [key for tree in args if isinstance(tree, Mapping) for key in tree]
        self._closure = Closure(self._functions, self._replaced)

    def _named(self, values: Mapping[str, Any]) -> dict[str, str]:
        """What is None or False is left out, so that a new option changes no older job."""

        def entries(name: str, value: Any) -> Iterator[tuple[str, str]]:
            if isinstance(value, Reduction):
                yield name, repr(value).partition("(")[0]
                own: Any = dataclasses.fields(value) if dataclasses.is_dataclass(value) else ()
                for field in own:
                    yield from entries(f"{name}.{field.name}", getattr(value, field.name))
            elif isinstance(value, Mapping):
                for key, child in value.items():
                    yield from entries(f"{name}[{key!r}]", child)
            elif callable(value):
                self._functions.append(value)
                yield name, "<code>"
            elif not (value is None or value is False or (type(value) is tuple and not value)):
                yield name, digest(value)

        return dict(entry for named in values.items() for entry in entries(*named))

    def record(self, met: Iterable[nn.Module]) -> dict[str, Any]:
        """The job as JSON, after the function has run and has called the modules `met`."""
        before, after = self._closure, Closure(self._functions, self._replaced)
        # What the function itself changes, such as a counter, is not an input.
        changed = {name for name, own in before.values.items() if after.values.get(name) != own}
        hidden = [m for m in met if m not in before.modules and [*m.parameters(), *m.buffers()]]
        return {
            **self._exact,
            "tensors": {name: digest(t) for name, t in _tensors(before, changed).items()},
            "code": {**before.values, **dict.fromkeys(changed)},
            "hidden": bool(hidden),
        }

    def difference(self, stored: Mapping[str, Any]) -> str | None:
        """What makes it another job than the stored one, for certain."""
        held = {n: t for n, t in _tensors(self._closure).items() if n in stored["tensors"]}
        tensors = {**stored["tensors"], **{name: digest(t) for name, t in held.items()}}
        for section, own in {**self._exact, "tensors": tensors}.items():
            old = stored[section]
            if names := [name for name in {**old, **own} if old.get(name) != own.get(name)]:
                shown = [_change(name, old.get(name), own.get(name)) for name in names[:3]]
                more = [f"and {len(names) - 3} more"] * (len(names) > 3)
                return f"{_SECTIONS[section]}: {'; '.join(shown + more)}"
        return None

    def doubts(self, stored: Mapping[str, Any]) -> list[str]:
        """What has changed that may not matter."""
        values, tensors = self._closure.values, _tensors(self._closure)
        old = {**dict.fromkeys(values, "new"), **stored["code"]}
        names = [name for name, own in old.items() if own not in (None, values.get(name, "gone"))]
        names += [name for name in stored["tensors"] if name not in tensors]
        return names + ["a module that it calls"] * stored["hidden"]


def _keys(reduce: Any) -> Any:
    return {key: _keys(own) for key, own in reduce.items()} if isinstance(reduce, Mapping) else 0


def _tensors(closure: Closure, without: Iterable[str] = ()) -> dict[str, Tensor]:
    return {
        variable.strip("`") + path: tensor
        for variable, own in closure.tensors.items()
        if variable not in without
        for path, tensor in own.items()
    }


def _change(name: str, old: str | None, new: str | None) -> str:
    if old and new and "#" in old and old.partition("#")[0] == new.partition("#")[0]:
        return f"`{name}` differs"
    return f"`{name}` was {old or 'not given'} and is now {new or 'not given'}"


def sample_of(values: Any) -> list[list[float]]:
    """A few numbers that stand for a tree: its tensors' norms, and some of their entries."""
    tensors = [t if is_dense(t) else t.values() for t in trees.tensors(values) if t.numel()]
    wide = [t.flatten().to(torch.promote_types(t.dtype, torch.float32)) for t in tensors]
    flat = [torch.view_as_real(t.resolve_conj()).flatten() if t.is_complex() else t for t in wide]
    entries = [x for t in flat for x in t[:: len(t) // _SAMPLED | 1].tolist()]
    norms = [torch.linalg.vector_norm(t).item() for t in flat]
    return [own[:: len(own) // _SAMPLED | 1] for own in (norms, entries)]


def agree(a: list[list[float]], b: list[list[float]], dtypes: Iterable[torch.dtype]) -> bool:
    """Whether two `sample_of`s differ only as another device or chunk size would make them."""
    tolerance = min(max(torch.finfo(dtype).eps for dtype in dtypes) ** 0.6, 0.02)
    if list(map(len, a)) != list(map(len, b)):
        return False
    pairs = (
        torch.tensor(pair, dtype=torch.float64, device="cpu") for pair in zip(a, b, strict=True)
    )
    return all(
        torch.allclose(x, y, 0, tolerance * x.nan_to_num(0, 0, 0).abs().max().item(), True)
        for x, y in pairs
        if len(x)
    )
