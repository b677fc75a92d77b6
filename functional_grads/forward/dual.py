"""Dual numbers that mean what reverse mode means: one evaluation, one direction, no graph kept.

Torch's own ignore `no_grad` and custom `backward` methods. Here an operation under `no_grad`
sees no tangents, and a custom Function or an operation that is not in `native` is transposed on
its own. The inputs also require grad, with nothing saved: the function behaves as it does in
reverse mode, and code that no mode sees gives itself away by the autograd nodes that it makes.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.autograd.graph import get_gradient_edge, saved_tensors_hooks
from torch.overrides import TorchFunctionMode

from .. import torch_private, trees
from ..engine.call import AllAtOnce, Call, Reductions, Routes
from ..engine.chunks import Values
from ..engine.driver import Run
from ..engine.memory import measure
from ..engine.passes import Pass, Result
from ..errors import Unsupported, is_out_of_memory
from ..interpreter import Context, forward_ad_lock, without_tangents
from ..ops import writes
from ..ops.taps import WithBackward
from ..routes.pixels import PixelCall, joined
from .adjoints import Tangent
from .columns import ByColumns
from .guards import NEEDS_GRAPH, family_of, is_native, is_steep
from .pushforward import Pushforward
from .tangent_basis import TangentBasis, bases_of, columns_needed

_PLAIN = {"radd": "add", "rmul": "mul", "truediv": "div"}
_SHORTCUTS = frozenset({"add", "sub", "rsub", "mul", "div", "pow", "sqrt"})
_QUERIES = frozenset(
    "shape size dim ndim numel len dtype device is_cuda requires_grad detach".split()  # noqa: SIM905
)


def dual_routes(call: PixelCall, reductions: Reductions, create_graph: bool) -> Routes:
    """Dual numbers, where one column of one evaluation is all that the reduction needs."""
    plain = call.mode != "reverse" and not create_graph and (Dual, type(call)) not in call.memo
    if plain and len(reductions) == 1 and columns_needed(reductions, call.leaves) == (1, True):
        yield Dual(call, reductions)


class Dual(ByColumns, AllAtOnce):
    """One column, from one evaluation on dual numbers."""

    def notes(self) -> list[str]:
        return ["1 column, from one evaluation on dual numbers"]

    def compute_all(self, run: Run) -> Values:
        if self.call.settings.memory is not None:
            self.plan(run)
        else:
            self._evaluate()
        return self.values(run)

    def plan(self, run: Run) -> tuple[int, int]:
        cost, budget = measure(self._evaluate), self.call.budget
        return budget.size(1, cost), budget.peak(cost, 1)

    def _evaluate(self) -> None:
        call = self.call
        if self.asked[0].paired:
            raise Unsupported("blocks need the rows' shape beforehand")
        layout = call.layout_of([])  # the rows' shape is not known yet
        bases = bases_of(self.asked[0].bind(layout), layout)
        (tangents,) = [basis.tangents(slice(0, 1)) for basis in bases if basis.columns]
        try:
            parts = [DualPass(call, n, tangents, lenient=False).pushed for n in call.samples]
            pushed = parts[0]
            if len(parts) > 1:
                pushed = pushed.new_empty(1, call.layout.count)
                for sample, part in enumerate(parts):
                    for rows, own in call.rows_of(sample):
                        pushed[:, rows] = part[:, own]
            if pushed.sum().isnan():
                raise Unsupported("a tangent is NaN")
        except (Exception, Unsupported):  # the fallback decides whether it steps down
            call.findings.aux.forget(range(call.arguments.count or 1))
            call.memo[Dual, type(call)] = "fails"
            raise
        self._read = [[(r, _kept(r, pushed[: r.columns].to(layout.device))) for r in bases]]


def _kept(basis: TangentBasis, pushed: Tensor) -> Tensor:
    pushed = pushed.to(basis.dtype)
    return pushed.square().sum(0) if basis.squared else pushed.T.contiguous()


class DualPass(Pass):
    """An evaluation on dual numbers. `pushed` is `(1, count)`, for `(1, *leaf.shape)` tangents."""

    def __init__(self, call: Call, sample: int, tangents: Sequence[Tangent], lenient: bool) -> None:
        self.tangents, self.lenient = tangents, lenient
        super().__init__(call, [sample], vmap_safe=True)

    def evaluate(self, given: list[Any]) -> tuple[Any, Any]:
        try:
            return self.evaluate_under(Duals(self.context, self.lenient).watching, given)
        finally:
            self.context.around_function = None

    def __call__(self, *leaves: Tensor) -> Result:
        with forward_ad_lock(), forward_ad.dual_level():  # torch has one level for all threads
            pairs = zip(leaves, self.tangents, strict=True)
            duals = [x if t is None else torch_private.make_dual(x, t[0].clone()) for x, t in pairs]
            outputs, aux = super().__call__(*duals)
            found = [(output, _tangent_of(output)) for output in outputs]
            parts = [torch.zeros_like(o) if t is None else t.detach() for o, t in found]
        self.pushed = joined(parts).detach().unsqueeze(0)
        return outputs, aux


def _tangent_of(tensor: Tensor) -> Tensor | None:
    return forward_ad.unpack_dual(tensor).tangent if tensor.requires_grad else None


def _tracked(tensor: Tensor) -> bool:
    """Under `vmap`, only the physical tensor tells."""
    return torch_private.innermost(tensor).requires_grad


class Duals(TorchFunctionMode):
    """The mode that the function runs under, inside `context` and a `forward_ad.dual_level`.

    Raises:
        Unsupported: The function does something that needs the whole graph.
    """

    def __init__(self, context: Context, lenient: bool = False) -> None:
        super().__init__()
        self.context, self.lenient = context, lenient
        self._raw: set[int] = set()  # storages reached through `.data`
        self._busy = False

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Around one run of the function."""
        self._mark = torch_private.next_node_number()
        self.context.around_function = self._function
        with self:
            yield
        self._check_unseen()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._watched(self._operation, func, args, kwargs or {})

    def _function(self, function: Any, apply: Any, args: Any, kwargs: Any) -> Any:
        def custom(apply: Any, args: Any, kwargs: Any) -> Any:
            if not torch.is_grad_enabled():
                return apply(
                    *trees.map_operands(Tensor.detach, args),
                    **trees.map_operands(Tensor.detach, kwargs),
                )
            if self.lenient and function.jvp is not torch.autograd.Function.jvp:
                return apply(*args, **kwargs)
            return self._transposed(function.__name__, apply, args, kwargs)

        return self._watched(custom, apply, args, kwargs)

    def _watched(self, work: Any, func: Any, args: Any, kwargs: Any) -> Any:
        if self._busy:
            return func(*args, **kwargs)
        self._check_unseen()
        self._busy = True
        try:
            with torch_private.without_function_modes():
                args, values = map(self.context.resolve, (args, tuple(kwargs.values())))
            return work(func, args, dict(zip(kwargs, values, strict=True)))
        except RuntimeError as error:
            if is_out_of_memory(error):
                raise
            # As a signal, no `except` in the function can turn it into another result.
            raise Unsupported(f"`{family_of(func)}` fails on dual numbers: {error}") from error
        finally:
            self._busy, self._mark = False, torch_private.next_node_number()

    def _check_unseen(self) -> None:
        if (
            torch_private.next_node_number() != self._mark
            or self.context.hooks
            or self.context.scripted
        ):
            raise Unsupported("`fn` has hooks, or runs TorchScript or compiled extensions")

    def _operation(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name = family_of(func)
        targets = writes(func, args, kwargs)
        if name in _QUERIES and not targets and not func.__name__.endswith(("detach_", "grad_")):
            return func(*args, **kwargs)
        tracked = any(map(_tracked, trees.operands((args, kwargs))))
        if tracked and name in NEEDS_GRAPH | _QUERIES:
            raise Unsupported(f"`fn` uses `{name}`, which needs the graph")
        if any(torch_private.storage_id(target) in self._raw for target in targets):
            raise Unsupported("`fn` writes through `.data`, which changes saved tensors")
        if not tracked:
            return func(*args, **kwargs)
        if name == "data":
            self._raw.add(torch_private.storage_id(args[0]))
            return func(*args)
        if not torch.is_grad_enabled():
            return without_tangents(func, args, kwargs)
        if is_native(name, args, kwargs):
            return self._native(name, func, args, kwargs, bool(targets))
        if not targets:
            return self._transposed(name, func, args, kwargs)
        if len(targets) > 1 or not args or targets[0] is not args[0]:
            raise Unsupported(f"`{name}` writes to a tensor other than its first")

        def on_a_copy(target: Tensor, *rest: Any, **options: Any) -> Tensor:
            func(copy := target.clone(), *rest, **options)
            return copy

        args[0].copy_(self._transposed(name, on_a_copy, args, kwargs))
        return None if name == "setitem" else args[0]

    def _native(self, name: str, func: Any, args: Any, kwargs: Any, in_place: bool) -> Any:
        """One operation by torch's own forward rule. Its node would keep the tangents of what it
        saves, and a simulation those of every step, so an empty node takes its place."""
        saved: list[None] = []
        with saved_tensors_hooks(lambda _: saved.append(None), lambda _: _):
            result = (
                None if kwargs or in_place or self.context.batch else _shortcut(name, func, args)
            )
            if result is not None:
                saved.clear()
            result = func(*args, **kwargs) if result is None else result
        if in_place or not isinstance(result, Tensor):
            return result
        with self._below_vmap():
            y, *operands = map(self._physical, trees.operands((result, args, kwargs)))
            if is_steep(name, args):
                _keep_zeros(operands[0], y)
            if not saved or (tangent := _tangent_of(y)) is None:
                return result
            value, *inputs = (_parts(tensor)[0] for tensor in (y, *operands))
            y = torch_private.make_dual(
                WithBackward.apply([value], None, *inputs), tangent.detach()
            )
        return self._like(result, y)

    def _physical(self, tensor: Tensor) -> Tensor:
        batch = self.context.batch
        return batch.unwrap(tensor) if batch and batch.holds(tensor) else tensor

    def _like(self, tensor: Tensor, physical: Tensor) -> Tensor:
        batch = self.context.batch
        return batch.wrap(physical) if batch and batch.holds(tensor) else physical

    @contextmanager
    def _below_vmap(self) -> Iterator[None]:
        if self.context.batch is None:
            yield
        else:
            with torch_private.OneLevelDown(), torch_private.without_function_modes():
                yield

    def _transposed(self, name: str, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """One operation by plain autograd, and its tangents from its own backward pass."""
        duals: dict[int, tuple[Tensor, Tensor]] = {}
        primals: list[Tensor] = []
        tangents: list[Tensor] = []

        def unpacked(tensor: Tensor) -> Tensor:
            with self._below_vmap():
                if _tangent_of(physical := self._physical(tensor)) is None:
                    return tensor
                primal, tangent = forward_ad.unpack_dual(physical)
                primals.append(primal)
                tangents.append(tangent.detach().unsqueeze(0))
            own = self._like(tensor, primal)
            duals[id(own)] = own, tensor
            return own

        args, kwargs = trees.map_operands(unpacked, args), trees.map_operands(unpacked, kwargs)
        with self._below_vmap():
            edges = [get_gradient_edge(primal) for primal in primals]
        result = func(*args, **kwargs)
        made = [t for t in trees.operands(result) if _tracked(t) and id(t) not in duals]
        with self._below_vmap():
            if any(p.grad_fn is not edge.node for p, edge in zip(primals, edges, strict=True)):
                raise Unsupported(f"`{name}` changes its input in place")
            outputs = list(map(self._physical, made)) if primals else []
            shared = set(map(torch_private.storage_id, primals)) - {0}
            if any(torch_private.storage_id(t) in shared for t in outputs):
                raise Unsupported(f"`{name}` returns a view of its input")
        if outputs:
            with self._below_vmap():
                push = Pushforward(outputs, edges, lenient=self.lenient, keep_graph=False)
                theirs = set(map(torch_private.storage_id, tangents))
                pushed = [t[0].detach() for t in push(tangents)]
                pushed = [t.clone() if torch_private.storage_id(t) in theirs else t for t in pushed]
                outputs = list(map(torch_private.make_dual, outputs, pushed))
            for tensor, dual in zip(made, outputs, strict=True):
                duals[id(tensor)] = tensor, self._like(tensor, dual)
        return trees.map_operands(lambda t: duals[id(t)][1] if id(t) in duals else t, result)


def _keep_zeros(x: Tensor, y: Tensor) -> None:
    """A zero tangent stays zero where the slope is infinite, as in `relu(x).sqrt()`."""
    arriving, pushed = _tangent_of(x), _tangent_of(y)
    if arriving is not None and pushed is not None:
        pushed = pushed.detach()
        if pushed.is_cuda or pushed.sum().isnan():  # on a GPU the question costs more than the fill
            pushed.masked_fill_(arriving == 0, 0)


def _shortcut(name: str, func: Callable[..., Any], args: Any) -> Tensor | None:
    """`func(*args)` with its tangent, or None to leave it to torch.

    It makes one new tensor for the tangent, where torch's rules make several. On a large image the
    time goes into passes over memory, and these operations are most of a renderer's.
    """
    name = _PLAIN.get(name, name)
    if name not in _SHORTCUTS or len(args) != (1 if name == "sqrt" else 2):
        return None
    if not all(isinstance(arg, (int, float)) or _is_plain(arg) for arg in args):
        return None
    (a, da), (b, db) = map(_parts, (args[0], args[-1]))
    if (da is None and db is None) or (name in ("div", "pow") and db is not None):
        return None
    if name == "pow" and (isinstance(b, Tensor) or b != 2):
        return None
    y = func(*(a, b)[: len(args)])
    with torch.no_grad():
        tangent = _tangent(name, a, da, b, db, y)
        if tangent.shape != y.shape or tangent.dtype != y.dtype or tangent is da or tangent is db:
            tangent = torch.empty_like(y).copy_(tangent)
    return torch_private.make_dual(y, tangent)


def _is_plain(value: Any) -> bool:
    return isinstance(value, Tensor) and value.layout == torch.strided and not value.is_complex()


def _parts(value: Any) -> tuple[Any, Any]:
    if isinstance(value, Tensor) and value.requires_grad:
        return forward_ad.unpack_dual(value)
    return value, None


def _tangent(name: str, a: Any, da: Any, b: Any, db: Any, y: Tensor) -> Tensor:
    if name == "sqrt":
        return torch.addcdiv(da.new_zeros(()), da, y, value=0.5)
    if name == "pow":
        return torch.addcmul(da.new_zeros(()), da, a, value=2)
    if name == "div":
        return da / b
    if name == "mul":
        if da is None or db is None:
            return da * b if db is None else db * a
        return (da * b).addcmul_(db, a)
    if name == "rsub":
        da, db = db, da
    if db is None:
        return da
    if name == "add":
        return db if da is None else da + db
    return -db if da is None else da - db
