"""Modules as pure functions."""

from __future__ import annotations

import copy
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from difflib import get_close_matches
from fnmatch import fnmatchcase
from functools import partial
from operator import attrgetter
from typing import Any, Literal

import torch
from torch import Tensor, nn

from .. import torch_private, trees
from ..errors import Signal, mark
from ..interpreter import Context, KeyWatch, RetryFlags, current, journal, restoring, wrappers
from ..interpreter.batch_norm import warn_if_left_behind
from ..interpreter.modules import Scope, members_of
from ..parameter_names import remember
from ..sharding import lazy_weights, sharded_call
from ..torch_private import shares_storage, storage_id

Select = str | Sequence[str] | Callable[[str], bool] | None
Method = Callable[..., Any]
"""`method(module, *args, **kwargs)`."""


def make_pure(
    module: nn.Module,
    *,
    select: Select = None,
    batch_norm: Literal["error", "running", "batch"] = "error",
    detach: bool = True,
) -> tuple[PureFunction, dict[str, Tensor]]:
    """Split a module into a function and its trainable parameters.

    `f(params, *args, **kwargs)` is `module(*args, **kwargs)` with `params` in place of the
    module's own. It reads the module's buffers, other parameters and train/eval mode at each
    call, and never changes the module. `f.method("encode")` is the same for `module.encode`;
    `f.upto(name)` and `f.replacing(name)` reach a hidden layer.

    `params` maps each name to a tensor of the parameter's shape. A tied weight appears once.

    Examples:
        >>> import torch, functional_grads as fg
        >>> model = torch.nn.Linear(3, 2)
        >>> f, params = fg.make_pure(model)
        >>> list(params), f(params, torch.randn(5, 3)).shape
        (['weight', 'bias'], torch.Size([5, 2]))

    Args:
        module: Any module.
        select: Glob patterns, or a predicate on names, to keep only some of the parameters.
        batch_norm: What a BatchNorm in training mode means once a batch is split into samples:
            an `"error"`, its `"running"` statistics, or the whole `"batch"`'s, held constant.
        detach: True gives detached tensors that share the module's storage, as `state_dict()`
            does. False gives the Parameters themselves, for training through a transform.

    Returns:
        `(f, params)`.
    """
    if not isinstance(module, nn.Module):
        raise TypeError(
            f"make_pure: `module` is a {type(module).__name__}, not an nn.Module. "
            "A plain function can go to a transform as it is."
        )
    if batch_norm not in ("error", "running", "batch"):
        raise ValueError(
            f'make_pure: `batch_norm` is {batch_norm!r}. Pass "error", "running" or "batch".'
        )
    with restoring(), journal.Block():
        if current() is None:  # another thread's transform may have stand-ins in the module
            journal.claim(map(id, module.modules()))
        wrappers.require_usable(module)
        if sharded_call.is_possible():
            lazy_weights.register(module)
        trainable = {name: p for name, p in module.named_parameters() if p.requires_grad}
        names = _selected(module, trainable, select)
        params = {name: trainable[name].detach() if detach else trainable[name] for name in names}
    remember(params)
    return PureFunction(module, batch_norm, params), params


class PureFunction:
    """The `f` of `make_pure`."""

    def __init__(self, module: nn.Module, batch_norm: str, params: Mapping[str, Tensor]) -> None:
        self.module, self.batch_norm = module, batch_norm
        self._method: Method | None = None
        self._flags = RetryFlags()
        """What calls outside any transform have shown that the module needs."""
        self._handed_out = {name: weakref.ref(tensor) for name, tensor in params.items()}
        self._warned: set[str] = set()
        self._key_watch = KeyWatch()

    def __repr__(self) -> str:
        return f"make_pure({type(self.module).__name__})"

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_flags": RetryFlags(), "_handed_out": {}}

    def method(self, method: str | Method) -> PureFunction:
        """The pure function of another method than `forward`.

        Examples:
            >>> import torch, functional_grads as fg
            >>> f, params = fg.make_pure(torch.nn.Transformer(8, 2, batch_first=True))
            >>> f.method("encoder")(params, torch.randn(5, 3, 8)).shape
            torch.Size([5, 3, 8])

        Args:
            method: The name of a method or a submodule, which may have dots; or any function
                `method(module, *args, **kwargs)`.
        """
        if isinstance(method, str):
            try:
                attrgetter(method)(self.module)
            except AttributeError as error:
                raise ValueError(f"{self}.method: {error}. Name a method or a submodule.") from None
        elif not callable(method):
            raise TypeError(
                f"{self}.method: `method` is a {type(method).__name__}. Pass a name, or a "
                "function of the module and the arguments."
            )
        return self._with(partial(_by_name, method) if isinstance(method, str) else method)

    def upto(self, name: str) -> PureFunction:
        """The pure function of a submodule's output. The forward pass stops there.

        Examples:
            >>> import torch, functional_grads as fg
            >>> layers = torch.nn.Linear(3, 8), torch.nn.ReLU(), torch.nn.Linear(8, 2)
            >>> f, params = fg.make_pure(torch.nn.Sequential(*layers))
            >>> f.upto("1")(params, torch.randn(5, 3)).shape
            torch.Size([5, 8])

        Args:
            name: The submodule's name in `module.named_modules()`. It must run exactly once.
        """
        _submodule(self.module, name, where := f"{self}.upto")
        return self._with(partial(_upto, where, name, self._method))

    def replacing(self, name: str) -> PureFunction:
        """`g(params, h, *args)` is `f(params, *args)`, with `h` as a submodule's output.

        Examples:
            >>> import torch, functional_grads as fg
            >>> layers = torch.nn.Linear(3, 8), torch.nn.ReLU(), torch.nn.Linear(8, 2)
            >>> f, params = fg.make_pure(torch.nn.Sequential(*layers))
            >>> x = torch.randn(5, 3)
            >>> h, head = f.upto("1")(params, x), f.replacing("1")
            >>> fg.per_sample_grad(lambda h, x: head(params, h, x)[:, 0], in_dims=0)(h, x).shape
            torch.Size([5, 8])

        Args:
            name: The submodule's name in `module.named_modules()`. It must run exactly once.
        """
        _submodule(self.module, name, where := f"{self}.replacing")
        return self._with(partial(_replacing, where, name, self._method))

    def _with(self, method: Method) -> PureFunction:
        other = copy.copy(self)
        other._method, other._handed_out = method, self._handed_out
        other._key_watch = KeyWatch()
        return other

    def __call__(self, params: Mapping[str, Tensor], /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return self._compiled(params, args, kwargs)
        if (context := current()) is not None:
            try:
                return self._inside(context, params, args, kwargs)
            except Signal as signal:
                context.passing(signal)
                raise
        with restoring(), Context(flags=self._flags) as context:
            return context.call(self._inside, (context, params, args, kwargs))

    def _compiled(self, params: Mapping[str, Tensor], args: Any, kwargs: Any) -> Any:
        """What the compiler traces."""
        module = self.module
        own = {name: buffer.clone() for name, buffer in module.named_buffers()}
        root, slots = _held(module, self._method, {**own, **params})
        return torch.func.functional_call(root, slots, args, kwargs)

    def _inside(
        self, context: Context, params: Mapping[str, Tensor], args: Any, kwargs: Any
    ) -> Any:
        if context.around_pure_call is not None:
            root = _held(self.module, self._method, {})[0]
            return context.around_pure_call(self, params, partial(root, *args, **kwargs))
        members = members_of(self.module)
        journal.claim(map(id, members))
        own, given = self._named_tensors(members, params), {}
        with torch_private.without_function_modes():
            for name, tensor in params.items():
                given[id(own[name])] = tensor
                if context.autograd_state is not None:
                    context.cautions.in_pure_call(name, own[name], tensor, self._warned)
            self._caution_if_stale(context.flags, own, params)
            if context.statistics is not None and context.statistics.recording:
                warn_if_left_behind(self.module, params.values())
        if self._key_watch.clean:
            return self._call(context, members, given, args, kwargs)
        self._key_watch.ids = {key for key, tensor in given.items() if key != id(tensor)}
        with self._key_watch.watching(context.flags):
            return self._call(context, members, given, args, kwargs)

    def _call(
        self,
        context: Context,
        members: Mapping[nn.Module, str],
        given: Mapping[int, Tensor],
        args: Any,
        kwargs: Any,
    ) -> Any:
        """`functional_call`, with `given[id(tensor)]` in the place of each of the module's."""
        module, modules, stand_ins = self.module, context.modules, context.stand_ins
        if not modules.scopes:
            given = {key: stand_ins.aliases.get(id(own), own) for key, own in given.items()}
        stand_ins.protect_inputs((*args, *kwargs.values()))
        scope = Scope(module, members, given, self.batch_norm, stand_ins)
        tracing = torch_private.is_tracing()  # where `functional_call` refuses to run
        try:
            context.open(scope, fills_parameters=tracing)
            if context.autograd_state is None:  # no hook will report those in plain containers
                for other in scope.snapshot.modules:
                    context.meet(other)
            if tracing:
                return _Holder(module, self._method)(*args, **kwargs)
            root, slots = _held(module, self._method, scope.parameters)
            return torch.func.functional_call(root, slots, args, kwargs, tie_weights=False)
        finally:
            modules.close(scope, context.has_backward_code())

    def _named_tensors(
        self, members: Mapping[nn.Module, str], params: Mapping[str, Tensor]
    ) -> dict[str, Tensor]:
        """The module's own tensors, under at least the names in `params`."""
        if not isinstance(params, Mapping):
            raise TypeError(
                f"{self}: the first argument is a {type(params).__name__}, but must be the dict "
                "of parameters. Call f(params, x)."
            )
        own: dict[str, Tensor] = {
            prefix + name: tensor
            for module, prefix in members.items()
            for name, tensor in torch_private.tensor_slots(module)[0].items()
            if tensor is not None
        }
        if not params.keys() <= own.keys():
            own = dict(self.module.named_parameters(remove_duplicate=False))
            own.update(self.module.named_buffers(remove_duplicate=False))
        for name, tensor in params.items():
            if name not in own:
                raise KeyError(
                    f"{self}: `params` has {name!r}, which is not a parameter of the module. "
                    f"{_hint(name, list(own))}"
                )
            if not isinstance(tensor, Tensor):
                raise TypeError(
                    f"{self}: `params[{name!r}]` is a {type(tensor).__name__}. Pass a tensor."
                )
        return own

    def _caution_if_stale(
        self, flags: RetryFlags, own: Mapping[str, Tensor], params: Mapping[str, Tensor]
    ) -> None:
        """`module.to(...)` and `p.data = ...` give a Parameter a new storage, and `params` none."""
        for name, reference in self._handed_out.items():
            first, now = reference(), own.get(name)
            if first is None or type(now) is not nn.Parameter or shares_storage(first, now):
                continue
            if name in params and storage_id(params[name]) == storage_id(first):
                flags.caution(
                    f"{self}: params[{name!r}] no longer shares the module's storage, so it holds "
                    "old weights. Call make_pure again, or clone `params` if those are meant.",
                    self._warned,
                )
                return


def _held(
    module: nn.Module, method: Method | None, slots: dict[str, Tensor]
) -> tuple[nn.Module, dict[str, Tensor]]:
    """The module and the slots in a form that `functional_call` takes."""
    if method is None and not isinstance(module, (torch_private.ScriptModule, nn.DataParallel)):
        return module, slots
    return _Holder(module, method), {f"module.{name}": own for name, own in slots.items()}


class _Holder(nn.Module):
    """`functional_call` runs only `forward`, and refuses a scripted or parallel root."""

    def __init__(self, module: nn.Module, method: Method | None) -> None:
        super().__init__()
        self.module, self.method = module, method

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:  # no hook should see this module
        if self.method is None:
            return self.module(*args, **kwargs)
        return self.method(self.module, *args, **kwargs)


def _by_name(name: str, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return attrgetter(name)(module)(*args, **kwargs)


# Hidden layers


class _Reached(BaseException):
    """Ends the forward pass of `f.upto`."""


def _submodule(module: nn.Module, name: str, where: str) -> nn.Module:
    if not isinstance(name, str):
        raise TypeError(f"{where}: `name` is a {type(name).__name__}. Pass a submodule's name.")
    named = dict(module.named_modules(remove_duplicate=False))
    if name not in named:
        hint = _hint(name, list(filter(None, named)))
        raise ValueError(f"{where}: the module has no submodule {name!r}. {hint}")
    if isinstance(named[name], torch_private.ScriptModule):
        raise ValueError(
            f"{where}: {name!r} is scripted, which hides its output. Use the source model."
        )
    return named[name]


def _hint(name: Any, names: list[str]) -> str:
    close = get_close_matches(str(name), names, n=1)
    return f"The nearest name is {close[0]!r}." if close else f"Its names look like {names[:3]}."


@contextmanager
def _run_once(
    where: str, name: str, layer: nn.Module, change: Callable[[Any], Any]
) -> Iterator[list[Any]]:
    """A block in which `layer` must run once, and gives `change(output)`. It yields that output."""
    outputs: list[Any] = []

    def hook(_: nn.Module, args: Any, output: Any) -> Any:
        if outputs:
            problem = f"{name!r} runs more than once, so it has no single output"
            raise mark(ValueError(f"{where}: {problem}. Name a submodule beside it."), "final")
        outputs.append(output)
        return change(output)

    with layer.register_forward_hook(hook):
        yield outputs
    if not outputs:
        raise ValueError(
            f"{where}: {name!r} never ran. Name a submodule that the forward pass calls: a "
            "ModuleList's entry, say, and not the list."
        )


def _copied(output: Any) -> Any:
    """What the rest of the forward pass gets, since it may write to it."""
    return trees.map_tensors(lambda tensor: tensor.clone(), output)


def _upto(
    where: str, name: str, method: Method | None, module: nn.Module, /, *args: Any, **kwargs: Any
) -> Any:
    """Once the layer has run, the call of the next module ends the pass."""
    layer = _submodule(module, name, where)
    passed = {*layer.modules(), *_may_come_between(module, name)}

    def stop(*_: Any) -> None:
        if outputs:
            raise _Reached

    with (
        _run_once(where, name, layer, _copied) as outputs,
        ExitStack() as hooks,
        suppress(_Reached),
    ):
        for other in module.modules():
            if other not in passed and not isinstance(other, torch_private.ScriptModule):
                hooks.enter_context(other.register_forward_pre_hook(stop, prepend=True))
        (method or _call)(module, *args, **kwargs)
    return outputs[0]


def _may_come_between(module: nn.Module, name: str) -> Iterable[nn.Module]:
    """The modules that `f.upto` lets run, to see whether the layer then runs again. A block often
    uses one activation after each of its layers, and a `Sequential` lists its repeats."""
    layer, parent = module.get_submodule(name), module.get_submodule(name.rpartition(".")[0])
    if isinstance(parent, nn.Sequential):
        return parent.modules() if sum(own is layer for own in parent) > 1 else ()
    if next(layer.parameters(), None) is not None:
        return ()
    if parent is module:  # its stages are costly, and an activation is not shared across them
        return [child for child in parent.children() if next(child.children(), None) is None]
    return parent.modules()


def _replacing(
    where: str, name: str, method: Method | None, module: nn.Module, /, *args: Any, **kwargs: Any
) -> Any:
    if len(args) + len(kwargs) < 2 or not args:
        raise TypeError(f"{where}: call it as g(params, h, x), with `h` before the model's inputs.")
    with _run_once(where, name, _submodule(module, name, where), lambda _: _copied(args[0])):
        return (method or _call)(module, *args[1:], **kwargs)


def _call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return module(*args, **kwargs)


def _selected(module: nn.Module, trainable: Mapping[str, Tensor], select: Select) -> list[str]:
    if select is None:
        return list(trainable)
    # A tied weight may be asked for by any of its names.
    first_name = {id(tensor): name for name, tensor in trainable.items()}
    known_as = {
        alias: first_name[id(tensor)]
        for alias, tensor in module.named_parameters(remove_duplicate=False)
        if id(tensor) in first_name
    }
    tests = [select] if isinstance(select, str) or callable(select) else list(select)
    chosen: set[str] = set()
    for test in tests or [""]:
        matches = {
            name
            for alias, name in known_as.items()
            if (test(alias) if callable(test) else fnmatchcase(alias, test))
        }
        if not matches:
            raise ValueError(
                f"make_pure: `select` {test!r} matches no trainable parameter. The names look like "
                f"{list(trainable)[:3]}; patterns match whole names, as in '*.weight'."
            )
        chosen |= matches
    return [name for name in trainable if name in chosen]
