"""The table of operations. It holds up to three things for each:

- its *factors*: how to run it so that the backward pass leaves its weights' rows as factors;
- its *forms*: how to run it where torch's kernel is wrong, slow or missing, as under `vmap`;
- its *footprint*: which window of its input a window of its output needs.

An operation that has several is an `Operation`, which reads its arguments once for them all. Where
one function is all that an operation needs, `rule` or `footprint` registers it, and its own
parameters are the signature.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache, wraps
from types import FunctionType
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import torch_private
from ..errors import Unsupported

if TYPE_CHECKING:
    from ..interpreter import Context as Context
else:  # the interpreter imports the rules
    Context = Any

Func = Callable[..., Any]
Rule = TypeVar("Rule", bound=Func)
Call = TypeVar("Call")

RULES: dict[Func, list[Func]] = {}
"""Factors and forms. `rule(context, func, *args, **kwargs)` gives the operation's result, or
`NotImplemented` to leave it to the next rule and at last to torch. The interpreter does not see the
operations that a rule runs."""

FOR_WEIGHTS: set[Func] = set()
"""Methods whose only rule is for a weight that the tape knows. Most calls can pass it by."""

FOOTPRINTS: dict[Func, Func] = {}
"""An operation that is not here is global. `footprint(func, *args, **kwargs)` sees shapes, never
values, and returns

- a `Step`,
- the result itself, made of simpler operations, or
- None, where it does not know this use of the operation.
"""

_AUGMENTED = "add sub mul div truediv floordiv mod pow and or xor lshift rshift matmul"
_WRITING_OPERATORS = {"__setitem__", *(f"__i{name}__" for name in _AUGMENTED.split())}


class Operation(Generic[Call]):
    """An operation's spellings, and decorators for what we know of it.

    Args:
        signatures: Each signature, with the spellings that take it. `signature(func, *args,
            **kwargs)` gives the one record that the rules read; a `NamedTuple` will often do. If
            it gives None, or the arguments do not fit it, the call is left to torch.
    """

    def __init__(self, signatures: Mapping[Callable[..., Call | None], Iterable[Func]]) -> None:
        self._signatures = {func: own for own, funcs in signatures.items() for func in funcs}
        self._rules: list[Callable[[Context, Call], Any]] = []
        self._forms: list[Callable[[Context, Call], Any]] = []
        for func in self._signatures:
            RULES.setdefault(func, []).append(self._run)
            FOR_WEIGHTS.discard(func)

    def factors(self, tap: Rule) -> Rule:
        """`tap(context, call)` is tried before any form, where there is a tape or a batch."""
        self._rules.insert(0, tap)
        return tap

    def form(self, form: Rule) -> Rule:
        """`form(context, call)`. Several are tried in the order in which they are written."""
        self._rules.append(form)
        self._forms.append(form)
        return form

    def footprint(self, footprint: Rule) -> Rule:
        """`footprint(call)`. Its `Step` must not hold on to `call`, whose input is the trace's."""

        def of_arguments(func: Func, /, *args: Any, **kwargs: Any) -> Any:
            call = self._bind(func, args, kwargs)
            return None if call is None else footprint(call)

        FOOTPRINTS.update(dict.fromkeys(self._signatures, of_arguments))
        return footprint

    def _bind(self, func: Func, args: Any, kwargs: dict[str, Any]) -> Call | None:
        try:
            return self._signatures[func](func, *args, **kwargs)
        except (TypeError, ValueError):
            return None

    def _run(self, context: Context, func: Func, /, *args: Any, **kwargs: Any) -> Any:
        rules = self._forms if context.tape is None and context.batch is None else self._rules
        if rules and (call := self._bind(func, args, kwargs)) is not None:
            for own in rules:
                if (result := own(context, call)) is not NotImplemented:
                    return result
        return NotImplemented


def rule(*funcs: Func) -> Callable[[Rule], Rule]:
    """Register one of `RULES`. A call that does not fit its parameters is left to torch, in the
    loop: torch may take it all the same, and the rule may be what keeps `vmap` right."""

    def register(handler: Rule) -> Rule:
        @wraps(handler)
        def if_it_fits(context: Context, func: Func, /, *args: Any, **kwargs: Any) -> Any:
            try:
                return handler(context, func, *args, **kwargs)
            except TypeError as error:
                if error.__traceback__ and error.__traceback__.tb_next:  # from inside the rule
                    raise
            if context.vmap_safe:
                raise Unsupported(f"`fn` passes `{name_of(func)}` arguments that no rule knows")
            return NotImplemented

        for func in dict.fromkeys(funcs):
            RULES.setdefault(func, []).append(if_it_fits)
            FOR_WEIGHTS.discard(func)
        return handler

    return register


def rule_for_weights(*funcs: Func) -> Callable[[Rule], Rule]:
    """A `rule` that has work only where the first argument is a weight."""

    def register(handler: Rule) -> Rule:
        rule(*funcs)(handler)
        FOR_WEIGHTS.update(func for func in funcs if len(RULES[func]) == 1)
        return handler

    return register


def footprint(names: str, *funcs: Func) -> Callable[[Rule], Rule]:
    """Register one of `FOOTPRINTS`, for the `functions` of these names and any further ones."""

    def register(handler: Rule) -> Rule:
        FOOTPRINTS.update(dict.fromkeys([*functions(names), *funcs], handler))
        return handler

    return register


def functions(names: str) -> list[Func]:
    """The named operations as Python spells them: function, method, property and functional."""
    return _look_up(names, torch, Tensor, F, torch.special)


def spellings(names: str) -> list[Func]:
    """`functions`, and the kernels that an exported program calls."""
    packets = _look_up(names, torch.ops.aten)
    return functions(names) + packets + [p.default for p in packets if hasattr(p, "default")]


def other_spellings(function: Func) -> list[Func]:
    """For a function of `torch.nn.functional` whose kernel takes its arguments in another order."""
    return [func for func in spellings(function.__name__) if func is not function]


def in_place_forms(names: str) -> dict[Func, Func]:
    """Each in-place spelling of the named operations, with the one that returns a new tensor."""
    return {
        in_place: getattr(Tensor, name, None) or getattr(F, name)
        for name in names.split()
        for in_place in functions(f"{name}_")
    }


def _look_up(names: str, *owners: Any) -> list[Any]:
    found: list[Any] = [getattr(owner, name, None) for name in names.split() for owner in owners]
    return list(filter(callable, (f.__get__ if hasattr(f, "__set__") else f for f in found)))


def opened(function: Any) -> Func:
    """A mode sees a function of `torch.nn.functional` as one operation. This copy does not ask for
    modes, so we can run it under ours and see the operations inside."""
    blind = dict.fromkeys(("has_torch_function", "has_torch_function_variadic"), lambda *_: False)
    copy = FunctionType(
        function.__code__, function.__globals__ | blind, None, function.__defaults__
    )
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def name_of(func: Func) -> str:
    name = getattr(func, "__name__", repr(func))
    if name in ("__get__", "__set__"):
        return f"Tensor.{getattr(getattr(func, '__self__', None), '__name__', name)}"
    return name


def may_write(func: Func) -> bool:
    """Whether an operation writes even without `inplace=` or `out=`."""
    return _in_place(func) or bool(_declared(func))


def writes(func: Func, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    """The tensors that an operation writes to."""
    if _in_place(func) or kwargs.get("inplace"):
        target = args[0] if args else next(iter(kwargs.values()), None)
    elif places := _declared(func):
        target = [args[place] if place < len(args) else kwargs.get(name) for place, name in places]
    elif (target := kwargs.get("out")) is None:
        return []
    targets = target if isinstance(target, (list, tuple)) else [target]
    return [tensor for tensor in targets if isinstance(tensor, Tensor)]


_declared = lru_cache(maxsize=4096)(torch_private.written_arguments)


@lru_cache(maxsize=4096)
def _in_place(func: Func) -> bool:
    if func == Tensor.data.__set__:  # type: ignore[attr-defined]
        return True
    name = getattr(func, "__name__", "").partition(".")[0]
    if name.endswith("__"):
        return name in _WRITING_OPERATORS
    return name.endswith("_") and name != "requires_grad_"


# The operations that draw. Some do only where a rate is not zero and a switch is on; these are
# given by their places, where they are not passed by name.
_ALWAYS = frozenset(
    "bernoulli binomial cauchy exponential geometric log_normal multinomial normal poisson rand "  # noqa: SIM905
    "rand_like randint randint_like randn randn_like random randperm uniform gumbel_softmax "
    "standard_gamma sample_dirichlet kaiming_uniform fractional_max_pool2d fractional_max_pool3d "
    "fractional_max_pool2d_with_indices fractional_max_pool3d_with_indices".split()
)
_DROPOUTS = "dropout dropout1d dropout2d dropout3d alpha_dropout feature_alpha_dropout "
_DROPOUTS += "feature_dropout native_dropout"
_CONDITIONS: dict[str, tuple[tuple[int, ...], tuple[str, ...]]] = {
    **dict.fromkeys(_DROPOUTS.split(), ((1, 2), ("p", "training", "train"))),
    "rrelu": ((3,), ("training",)),
    "scaled_dot_product_attention": ((4,), ("dropout_p",)),
    "multi_head_attention_forward": ((10, 13), ("dropout_p", "training")),
}
_RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu")


@lru_cache(maxsize=4096)
def random_name(func: Callable[..., Any]) -> str | None:
    """The name of an operation that may draw."""
    name = getattr(func, "__name__", "").partition(".")[0].strip("_")
    return name if name in _ALWAYS or name in _CONDITIONS or name in _RECURRENT else None


def draws(name: str, args: Any, kwargs: dict[str, Any]) -> bool:
    """Whether this call of an operation with a `random_name` draws from a global generator."""
    if name in _ALWAYS:
        return kwargs.get("generator") in (None, torch.default_generator)
    if name in _RECURRENT:  # (..., layers, dropout, train, ...), after the lengths if packed
        first = 5 if len(args) > 3 and isinstance(args[3], (list, tuple)) else 4
        return len(args) > first + 2 and args[first] > 1 and all(args[first + 1 : first + 3])
    places, names = _CONDITIONS[name]
    given = [args[p] for p in places if p < len(args)] + [kwargs[n] for n in names if n in kwargs]
    return bool(given) and all(given)
