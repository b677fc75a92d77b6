"""What makes two calls the same job.

Their options and arguments must be equal. Their functions are known by running them on the same
batch: they must use equal tensors, call the same operations with the same constants, and give the
same values up to rounding. What leads to no output, such as a `print`, does not count.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from ... import trees
from ...engine.call import Call
from ...ops import name_of
from ...reduce.reduction import Reduction
from ...replay.transcript import Invocation, Name, Outside, Placeholder, Transcript, Watch
from .digest import digest, shortened

_SECTIONS = {
    "transform": "another transform or option",
    "reduce": "another reduction",
    "arguments": "other weights or arguments",
    "order": "another leaf order",
}
_CASTS = frozenset("to type type_as float double cpu cuda contiguous".split())  # noqa: SIM905
"""Whether these are needed depends on the device and the route."""
_SAMPLED = 64
T = TypeVar("T")


class Seen(NamedTuple):
    """What a function did on one batch."""

    operations: list[str]
    is_steady: bool
    """Whether those are the same on every route and device."""
    is_all: bool
    """Whether no other code of the user's ran, such as a custom `backward` or a `rule`."""
    eps: float
    """Of the coarsest dtype that it computed in."""


class Job:
    """A transform's options and its shared arguments."""

    def __init__(
        self, options: Mapping[str, Any], args: tuple[Any, ...], kwargs: Mapping[str, Any]
    ) -> None:
        options = dict(options)
        reduce, shared = options.pop("reduce", None), {f"args[{n}]": a for n, a in enumerate(args)}
        self._exact = {
            "transform": _named(options),
            "reduce": _named({"reduce": reduce}),
            "arguments": _named({**shared, **kwargs}),
            "order": {
                name: digest(trees.paths(tree))
                for name, tree in {"reduce": _keys(reduce), **shared}.items()
                if isinstance(tree, Mapping)
            },
        }
        self._replaced = {key for tree in args if isinstance(tree, Mapping) for key in tree}
        self._weights: dict[nn.Parameter, str] = {}

    def record(self, modules: Iterable[nn.Module]) -> dict[str, Any]:
        """The job as JSON, once its function has called these modules."""
        return {**self._exact, "tensors": self._held_by(modules)}

    def difference(self, stored: Mapping[str, Any]) -> str | None:
        """What makes it another job than the stored one, before its function has run."""
        for section, own in self._exact.items():
            old = stored[section]
            if names := [name for name in {**old, **own} if old.get(name) != own.get(name)]:
                return f"{_SECTIONS[section]}: {_changes(names, old, own)}"
        return None

    def other_weights(self, stored: Mapping[str, Any], modules: Iterable[nn.Module]) -> str | None:
        """The same for the modules that it has called, which may come in another order."""
        old, own = stored["tensors"], self._held_by(modules)
        known = set(old.values())
        names = [name for name in own if name in old and own[name] not in known]
        return f"other weights or buffers in `fn`: {_changes(names, old, own)}" if names else None

    def watched(self, transform: Any, call: Call, work: Callable[[Call], T]) -> tuple[T, Seen]:
        """`work(call)`, eagerly, and what the call's function does in it."""
        invocation = Invocation(transform, *call.arguments.unflatten(call.arguments.values))
        eager, outside = replace(call.settings, shortcut=None), dict[int, Tensor]()

        def run(call: Call) -> tuple[T, Watch]:
            watch = Watch(
                invocation, lambda t: id(outside.setdefault(id(t), t)), invocation.tensors
            )
            return work(replace(call, fn=watch.functions[0], settings=eager)), watch

        result, watch = run(call)
        if watch.keeps_tensors(varying=False):  # it has filled a cache, and now does less
            watch = run(call.with_inputs(call.inputs))[1]
        runs, digests = watch.transcripts, cache(lambda key: self._digest(outside.get(key)))
        operations = sorted({text for own in runs for text in _operations(own, digests)})
        nests = any(operation.inner for own in runs for operation in own.operations)
        dtypes = {tensor.dtype for own in runs for tensor in own.placeholders}
        dtypes |= {*(leaf.dtype for leaf in call.leaves), *call.autograd_state.autocast.values()}
        eps = max(torch.finfo(own).eps for own in dtypes if own.is_floating_point or own.is_complex)
        is_steady = watch.obstacle is None and not nests and call.rng.drawn <= {"torch"}
        return result, Seen(operations, is_steady, is_steady and len(watch.functions) == 1, eps)

    def _held_by(self, modules: Iterable[nn.Module]) -> dict[str, str]:
        found, roots, seen = {}, list[type](), set[nn.Module]()
        for root in modules:
            if root not in seen:
                title = type(root).__name__ + "'" * roots.count(type(root))
                roots.append(type(root))
                seen.update(root.modules())
                for name, tensor in (*root.named_parameters(), *root.named_buffers()):
                    if name not in self._replaced:
                        found[f"{title}.{name}"] = self._digest(tensor)
        return found

    def _digest(self, tensor: Tensor | None) -> str:
        """A weight is read only once."""
        if not isinstance(tensor, nn.Parameter):
            return digest(tensor)
        if tensor not in self._weights:
            self._weights[tensor] = digest(tensor)
        return self._weights[tensor]


def _named(values: Mapping[str, Any]) -> dict[str, str]:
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
            yield name, "<code>"
        elif not (value is None or value is False or (type(value) is tuple and not value)):
            yield name, digest(value)

    return dict(entry for named in values.items() for entry in entries(*named))


def _keys(reduce: Any) -> Any:
    return {key: _keys(own) for key, own in reduce.items()} if isinstance(reduce, Mapping) else 0


def _changes(names: list[str], before: Mapping[str, str], after: Mapping[str, str]) -> str:
    def change(name: str) -> str:
        old, new = before.get(name), after.get(name)
        if old and new and "#" in old and old.partition("#")[0] == new.partition("#")[0]:
            return f"`{name}` differs"
        return f"`{name}` was {old or 'not given'} and is now {new or 'not given'}"

    return "; ".join([*map(change, names[:3]), *[f"and {len(names) - 3} more"] * (len(names) > 3)])


# A function's operations


def _operations(transcript: Transcript, outside: Callable[[Any], str]) -> Iterator[str]:
    """Each operation that leads to an output, as in `div(_, 2.0)`.

    `outside` gives the text for the transcript's note of an outside tensor.
    """

    def text(form: Hashable) -> str:
        if type(form) in (Name, torch.device):
            return "_"
        if type(form) is Outside:
            return outside(transcript.outside[form.number])
        if type(form) is not tuple:
            return "_" if type(form) is object else shortened(str(form))
        joined = ", ".join(map(text, form[1:]))
        return shortened(f"({joined})") if issubclass(form[0], (tuple, list, slice)) else joined

    needed = set(_names_in(transcript.gives))
    for own in reversed(transcript.operations):
        made = [placeholder.label for placeholder in _placeholders_in(own.result)]
        name, operands = name_of(own.func), list(map(text, own.operands))
        if needed.isdisjoint(_names_in(own.operands[:1]) if name == "__setitem__" else made):
            continue
        needed.update(_names_in(own.operands))
        for place, keyword in enumerate(own.keywords, len(operands) - len(own.keywords)):
            operands[place] = "" if keyword == "device" else f"{keyword}={operands[place]}"
        if name not in _CASTS:
            yield f"{name}({', '.join(filter(None, operands))})"


def _placeholders_in(result: Any) -> list[Placeholder]:
    return [own for own in trees.operands(result) if type(own) is Placeholder]


def _names_in(form: Any) -> Iterator[Name]:
    if type(form) is Name:
        yield form
    elif type(form) is tuple:
        for part in form:
            yield from _names_in(part)


def other_operations(old: Iterable[str], new: Iterable[str]) -> str | None:
    """How two functions' operations differ, if they do."""
    sides = {"no longer": sorted({*old} - {*new}), "now": sorted({*new} - {*old})}
    found = [f"{when} calls {', '.join(own[:2])}" for when, own in sides.items() if own]
    return f"another function, which {' and '.join(found)}" if found else None


# A function's values


def sample_of(values: Any) -> list[list[float]]:
    """A few numbers that stand for a tree: its tensors' norms, and some of their entries."""
    tensors = [t if trees.is_dense(t) else t.values() for t in trees.tensors(values) if t.numel()]
    wide = [t.flatten().to(torch.promote_types(t.dtype, torch.float32)) for t in tensors]
    flat = [torch.view_as_real(t.resolve_conj()).flatten() if t.is_complex() else t for t in wide]
    entries = [x for t in flat for x in t[:: len(t) // _SAMPLED | 1].tolist()]
    norms = [torch.linalg.vector_norm(t).item() for t in flat]
    return [own[:: len(own) // _SAMPLED | 1] for own in (norms, entries)]


def agree(a: list[list[float]], b: list[list[float]], eps: float, strictly: bool) -> bool:
    """Whether two `sample_of`s differ only as another device or chunk size would make them.

    In float32 that moves a few entries by parts in a thousand, where a ReLU flips. `strictly` also
    asks that most entries be much closer.
    """
    if list(map(len, a)) != list(map(len, b)):
        return False
    for pair in filter(all, zip(a, b, strict=True)):
        x, y = torch.tensor(pair, dtype=torch.float64, device="cpu")
        same = (x == y) | (x.isnan() & y.isnan())
        gaps, scale = (x - y).abs().masked_fill(same, 0), x.nan_to_num(0, 0, 0).abs().max()
        if not gaps.max() <= min(eps ** (1 / 3), 0.1) * scale:
            return False
        if strictly and gaps.median() > min(eps**0.6, 0.02) * scale:
            return False
    return True
