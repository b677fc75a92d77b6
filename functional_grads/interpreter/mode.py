"""The one `TorchFunctionMode` that the user's function runs under."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .. import torch_private, trees
from ..errors import Unsupported, is_out_of_memory, mark
from ..ops import RULES, name_of, writes
from ..ops.registry import FOR_WEIGHTS, Func, draws, may_write, random_name
from ..torch_private import saved_tensors_hooks, saved_tensors_packer, visible_nodes
from .batch import FACTORIES, Constants
from .snapshot import PLAIN

if TYPE_CHECKING:
    from .context import Context


class Mode(TorchFunctionMode):
    """For each operation: swap in stand-ins, protect the user's tensors, and try our rules."""

    def __init__(self, context: Context, under_jvp: bool) -> None:
        super().__init__()
        self.context, self._under_jvp = context, under_jvp
        self.failed_at: str | None = None
        """The last operation that raised."""
        self.missed_nodes = False
        """Whether code that no mode sees has made autograd nodes, as a custom Function does."""
        self.constants: Constants | None = None
        self.nodes = visible_nodes()

    def __torch_function__(self, func: Func, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        stand_ins = (context := self.context).stand_ins
        if func in METADATA and id(args[0]) not in stand_ins.aliases:
            return func(*args, **kwargs) if kwargs else func(*args)
        try:
            if visible_nodes() != self.nodes or saved_tensors_hooks() is not None:
                self.look_for_unseen_calls()
            args = stand_ins.resolve(args)
            if not kwargs:
                kwargs = {}
            elif not PLAIN.issuperset(map(type, kwargs.values())):
                values = stand_ins.resolve(tuple(kwargs.values()))
                kwargs = dict(zip(kwargs, values, strict=True))
            ignored = self._under_jvp and not torch.is_grad_enabled()
            if ignored and name_of(func) not in _OF_AUTOGRAD:
                result = without_tangents(partial(context.run, func), args, kwargs)
            else:
                result = run(context, func, args, kwargs)
            stand_ins.made.add(id(result))
            if self.constants is not None or func in FACTORIES:
                self._note_constants(func, args, result)
            return result
        except Exception as error:
            if "Inference tensors cannot be saved" in str(error):
                context.flags.require("inference")
            self.failed_at = error.__dict__.setdefault("operation", name_of(func))
            raise
        except BaseException as signal:
            context.passing(signal)
            context.modules.cut_short()
            raise
        finally:
            self.nodes = visible_nodes()

    def look_for_unseen_calls(self) -> None:
        """Start over with the patches if there are signs of a call that needs them."""
        context = self.context
        if visible_nodes() != self.nodes:
            self.missed_nodes = True
            context.flags.require("patches")
        if context.checkpoints is not None and context.checkpoints.open is not None:
            context.checkpoints.open.grad = torch.is_grad_enabled()
        if (packer := saved_tensors_packer()) is not None:
            if packer == "torch.utils.checkpoint":
                context.flags.require("patches")
            if context.vmap_safe and torch_private.packs_saved_tensors():
                raise Unsupported("`fn` runs under `saved_tensors_hooks`")

    def __enter__(self) -> Any:
        self.nodes = visible_nodes()
        return super().__enter__()

    def _note_constants(self, func: Func, args: Any, result: Any) -> None:
        if self.constants is None and (batch := self.context.own_batch()) is not None:
            self.constants = Constants(batch)
        if self.constants is not None:
            self.constants.note(func, args, result)


def run(context: Context, func: Func, args: Any, kwargs: dict[str, Any]) -> Any:
    """One operation, by the first rule that takes it or else as it stands."""
    name, writing, rules = _traits(func)
    if name is not None and context.draws is not None and draws(name, args, kwargs):
        return context.draws.draw(partial(_dispatch, context, func, args, kwargs, True, rules))
    if func in FOR_WEIGHTS and not (args and context.tape and id(args[0]) in context.tape.known):
        rules = ()
    if rules or writing or kwargs or context.flags.spread:
        return _dispatch(context, func, args, kwargs, writing, rules)
    try:  # most operations
        return func(*args)
    except RuntimeError as error:
        if context.own_batch() is None or is_out_of_memory(error):
            raise
    return _loop_over_samples(context, func, args, kwargs, [])


@lru_cache(maxsize=4096)
def _traits(func: Func) -> tuple[str | None, bool, Sequence[Callable[..., Any]]]:
    """An operation's name if it may draw, whether it writes with no keyword, and its rules."""
    return random_name(func), may_write(func), RULES.get(func, ())


def _dispatch(
    context: Context,
    func: Func,
    args: Any,
    kwargs: dict[str, Any],
    writing: bool,
    rules: Sequence[Callable[..., Any]],
) -> Any:
    writing = writing or kwargs.get("inplace") or "out" in kwargs
    if targets := writes(func, args, kwargs) if writing else []:
        if func == _SET_DATA and args[0] is args[1]:  # as `module.to(...)` does
            return None
        for target in targets:
            context.before_write(target)
    for rule in rules:
        try:
            result = rule(context, func, *args, **kwargs)
        except Exception as error:
            if isinstance(error, TypeError) and not getattr(error.__traceback__, "tb_next", None):
                continue  # a spelling that the rule does not know, or a slip that torch will name
            mark(error, "fault")
            raise
        if result is not NotImplemented:
            return result
    batch = context.own_batch()
    if batch is None:
        return func(*args, **kwargs)
    if targets and args and "out" not in kwargs and any(t is not args[0] for t in targets):
        shared = [target for target in targets if not batch.holds(target)]
        if shared and any(map(batch.holds, trees.tensors((args, kwargs)))):
            raise Unsupported(f"`{name_of(func)}` writes to a tensor that the samples share")
    try:
        result = func(*args, **kwargs)
    except RuntimeError as error:
        if is_out_of_memory(error):
            raise
    else:
        if context.flags.spread and not targets:
            return _spread_if_new(context, result, (args, kwargs))
        return result
    return _loop_over_samples(context, func, args, kwargs, targets)


def _loop_over_samples(
    context: Context, func: Func, args: Any, kwargs: Any, targets: list[Tensor]
) -> Any:
    """Run for each sample an operation that `vmap` refuses: `.item()`, a mask, a random draw."""
    batch, name = context.own_batch(), name_of(func)
    assert batch is not None
    if isinstance(out := kwargs.get("out"), Tensor):
        result = run(context, func, args, {key: v for key, v in kwargs.items() if key != "out"})
        if result.shape != out.shape:
            raise Unsupported(f"`{name}` resizes the tensor that it is given as `out=`")
        return run(context, Tensor.copy_, (out, result), {})
    context.looped.add(name)
    if targets and not args:  # `nn.init` passes its target by name
        args, kwargs = (targets[0],), dict(list(kwargs.items())[1:])
    # A module's own generator is part of the state that every sample starts from.
    starts = [(g, g.get_state()) for s in context.modules.scopes for g in s.snapshot.generators]

    def rewind() -> None:
        for generator, state in starts:
            generator.set_state(state)

    def plain(_: int, own: Any) -> Any:
        rewind()
        result = func(*own[0], **own[1])
        inputs = set(map(torch_private.storage_id, trees.tensors(own)))
        viewed.extend(t for t in trees.tensors(result) if torch_private.storage_id(t) in inputs)
        return result

    def on_a_copy(_: int, own: Any) -> Tensor:
        (target, *rest), options = own
        target = target.clone()
        rewind()
        func(target, *rest, **options)
        return target

    if not targets:
        viewed: list[Tensor] = []
        result = batch.each(name, plain, (args, kwargs))
        if viewed:  # the joined result is a copy, so a write to either would miss the other
            context.freeze([*viewed, *trees.tensors(result)], f"a view made by `{name}`")
        return result
    if len(targets) > 1 or targets[0] is not args[0]:
        raise Unsupported(f"`{name}` writes its result through `out=`")
    target = targets[0]
    if not batch.holds(target):
        context.stand_ins.spread(target, name)
    target.copy_(batch.each(name, on_a_copy, (args, kwargs)))
    return None if name == "__setitem__" else target


def _spread_if_new(context: Context, result: Any, arguments: Any) -> Any:
    """Give each sample its own copy of a new tensor, since the function may write into it."""
    batch = context.own_batch()
    assert batch is not None
    spreads = type(result) is Tensor and result.dtype in context.flags.spread
    if not spreads or batch.holds(result):
        return result
    storage = torch_private.storage_id(result)
    if not storage or storage in map(torch_private.storage_id, trees.tensors(arguments)):
        return result
    return batch.spread(result)


def without_tangents(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Run an operation under `no_grad` in forward mode, which would otherwise ignore `no_grad`.

    An operation that returns its argument keeps that argument's history.
    """
    originals: dict[int, Tensor] = {}

    def detached(tensor: Tensor) -> Tensor:
        originals[id(own := tensor.detach())] = tensor
        return own

    args, kwargs = trees.map_operands(detached, (args, kwargs))
    return trees.map_operands(
        lambda tensor: originals.get(id(tensor), tensor), func(*args, **kwargs)
    )


METADATA = frozenset(
    [getattr(Tensor, name).__get__ for name in ("shape", "dtype", "device", "ndim", "is_cuda")]
    + [Tensor.size, Tensor.dim, Tensor.numel, Tensor.__len__, Tensor.is_floating_point]
)
_OF_AUTOGRAD = frozenset(
    [f"Tensor.{name}" for name in ("requires_grad", "grad", "grad_fn", "is_leaf", "data")]
    + ["requires_grad_", "detach_", "register_hook", "retain_grad", "grad", "backward"]
)
_SET_DATA = Tensor.data.__set__  # type: ignore[attr-defined]
