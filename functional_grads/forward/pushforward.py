"""Forward mode for a graph that autograd has built: the transpose of its backward pass.

The function is evaluated once, by plain autograd, however many directions follow. So the result
is the Jacobian of that one evaluation, and `no_grad`, `detach`, hooks and custom `backward`
methods mean just what they mean in reverse mode.
"""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import GradientEdge, get_gradient_edge
from torch.overrides import TorchFunctionMode

from .. import torch_private, trees
from ..errors import is_out_of_memory, refusable
from ..interpreter.graph import nodes_behind
from ..ops import name_of, writes
from ..torch_private import DispatchMode, autograd_below_dispatch, named_arguments
from .adjoints import RULES, Tangent, WithTranspose

Work = dict[int, float]
"""The steps of a push, by number, with their costs."""

_PERIOD = 4099  # a prime, so that a repeated pattern lines up with no axis
_LARGEST_TABLE = 2**26
# Torch's formulas for these are linear as a whole, but not step by step.
_LINEAR_IN_DISGUISE = ("LinalgMatrixExpBackward0", "LogcumsumexpBackward0")


class Pushforward:
    """`J @ tangent` for the Jacobian `J` of `outputs` for `inputs`, as reverse mode has it.

    Args:
        outputs: The ends of the graph. Those that do not require grad have a zero tangent.
        inputs: Tensors, or edges of the graph, to push tangents from.
        lenient: Go on where the backward pass is not linear, with its slope at a zero gradient.
        keep_graph: Leave the graph fit for further backward passes.

    Raises:
        NotLinear: The backward pass is not shown to be linear in its cotangent.
    """

    def __init__(
        self,
        outputs: Sequence[Tensor],
        inputs: Sequence[Tensor | GradientEdge],
        *,
        lenient: bool = False,
        keep_graph: bool = True,
    ) -> None:
        self._seeds = [_cotangent(output, lenient) for output in outputs]
        self._shadows: list[Tangent] = [None] * len(inputs)
        self._careful, self._vectorised = False, True
        tracker, ends, cotangents = CotangentTracker(lenient), [], []
        with torch.enable_grad():
            for output, seed in zip(outputs, self._seeds, strict=True):
                if output.requires_grad:
                    shadow = seed.clone()  # a hook may change its gradient in place
                    ends.append(get_gradient_edge(output))
                    cotangents.append(shadow.detach())
                    tracker.follow(cotangents[-1], shadow)
            # Edges, not tensors: given a tensor, `autograd.grad` would leave the function mode.
            starts = [get_gradient_edge(x) if isinstance(x, Tensor) else x for x in inputs]
        if not ends or not starts:
            return
        with ExitStack() as stack, refusable():
            for node in nodes_behind((end.node for end in ends), (s.node for s in starts)):
                if isinstance(node, BackwardCFunction):
                    _watch(node, tracker, stack)
                elif node.name() == "CatBackward0":
                    stack.enter_context(node.register_hook(_split_at_once))
                elif node.name() in _LINEAR_IN_DISGUISE:
                    stack.enter_context(node.register_hook(partial(_tabulated, node, tracker)))
            with Escapes(tracker), tracker:
                gradients = torch.autograd.grad(
                    ends, starts, cotangents, retain_graph=keep_graph, allow_unused=True
                )
            self._shadows = [None if g is None else tracker.shadow(g) for g in gradients]

    def __call__(self, tangents: Sequence[Tangent]) -> list[Tensor]:
        """Push `(k, *input.shape)` tangents, `None` for zero, to `(k, *output.shape)`."""
        with torch_private.without_function_modes(), refusable():
            pushed = self._batch(tangents)
            if not self._careful and _any_nan(pushed):
                self._keep_zeros()
                pushed = self._batch(tangents)
            # The shadows hold the gradients of one cotangent, which no row's NaN would escape.
            if self._careful and _any_nan(pushed) and _all_finite([*self._shadows, *tangents]):
                raise NotLinear("a tangent meets a NaN that reverse mode masks")
        return pushed

    def work(self) -> list[Work]:
        """For each input, the steps that a tangent from it alone passes through."""
        numbers: dict[tuple[Any, int], tuple[int, float, Any]] = {}
        found = []
        for shadow in self._shadows:
            work: Work = {}
            stack: list[Any] = [] if shadow is None else [(shadow.grad_fn, shadow.output_nr)]
            while stack:
                node, place = edge = stack.pop()
                if node is None:
                    continue
                if edge not in numbers:
                    numbers[edge] = len(numbers), node.metadata.get(place, 0.0), node.next_functions
                number, cost, following = numbers[edge]
                if number not in work:
                    work[number] = cost
                    stack.extend(following)
            found.append(work)
        return found

    def _batch(self, tangents: Sequence[Tangent]) -> list[Tensor]:
        count = next(len(t) for t in tangents if t is not None)
        pairs = zip(self._shadows, tangents, strict=True)
        live = [(s, t) for s, t in pairs if s is not None and t is not None]
        if not live:
            return [seed.new_zeros(count, *seed.shape) for seed in self._seeds]
        push = partial(self._one, [shadow for shadow, _ in live])
        batches = [tangent for _, tangent in live]
        if count > 1 and self._vectorised:
            try:
                return list(torch.func.vmap(push)(*batches))
            except RuntimeError as error:
                if is_out_of_memory(error):
                    raise
                self._vectorised = False
        each = [push(*(batch[k] for batch in batches)) for k in range(count)]
        return [torch.stack(ts) if count > 1 else ts[0][None] for ts in zip(*each, strict=True)]

    def _one(self, shadows: list[Tensor], *tangents: Tensor) -> tuple[Tensor, ...]:
        pushed = torch.autograd.grad(
            shadows, self._seeds, tangents, retain_graph=True, allow_unused=True
        )
        pairs = zip(pushed, self._seeds, strict=True)
        return tuple(torch.zeros_like(seed) if t is None else t for t, seed in pairs)

    def _keep_zeros(self) -> None:
        """Let a zero tangent stay zero where a slope is infinite, as in `relu(x).sqrt()`.

        Reverse mode meets the infinity first and the mask last, so it gives zero there.
        """
        self._careful = True
        for node in nodes_behind(s.grad_fn for s in self._shadows if s is not None):
            if node.name().startswith(("MulBackward", "DivBackward")):
                node.register_hook(_zero_where_zero)


def _any_nan(tensors: Sequence[Tensor]) -> bool:
    return any(t.sum().isnan() and t.isnan().any() for t in tensors)


def _all_finite(tensors: Sequence[Tangent]) -> bool:
    return all(t is None or t.detach().to_dense().isfinite().all() for t in tensors)


def _zero_where_zero(pushed: Any, arriving: Any) -> Any:
    (tangent,) = arriving
    if tangent is None:
        return None
    return tuple(
        t.masked_fill(tangent == 0, 0) if t is not None and t.shape == tangent.shape else t
        for t in pushed
    )


def _split_at_once(pieces: Any, cotangents: Any) -> Any:
    """The transpose of one split is a `cat`; that of separate slices, a sum of padded copies."""
    (whole,) = cotangents
    if whole is None or any(p is None or p.dtype != whole.dtype or not p.numel() for p in pieces):
        return None
    for axis, size in enumerate(whole.shape):
        if size != pieces[0].shape[axis]:
            return whole.split([piece.shape[axis] for piece in pieces], axis)
    return None


def _cotangent(output: Tensor, tiny: bool) -> Tensor:
    """A cotangent with no zeros, so that a gradient which the tracker missed shows."""
    pattern = torch.arange(1, _PERIOD + 1, device=output.device).square().remainder(_PERIOD)
    pattern = (pattern / _PERIOD - 0.5).to(output.dtype)
    if tiny:
        pattern = pattern * torch.finfo(output.dtype).eps
    flat = pattern.repeat(output.numel() // _PERIOD + 1)[: output.numel()]
    return flat.view(output.shape).detach().requires_grad_()


def _watch(node: Any, tracker: CotangentTracker, stack: ExitStack) -> None:
    """Name a custom Function in what the tracker finds, and check the gradients that leave it."""

    def enter(cotangents: Any) -> None:
        name = node.name().removesuffix("Backward")
        hooked = name == "BackwardHookFunction"
        tracker.place = "a module's backward hook" if hooked else f"the backward of `{name}`"

    def leave(gradients: Any, cotangents: Any) -> Any:
        tracker.busy = True
        try:
            if tracker.escaped:
                return _tabulated(node, tracker, gradients, cotangents)
            for gradient, (following, _) in zip(gradients, node.next_functions, strict=True):
                if gradient is not None and following is not None and not tracker.follows(gradient):
                    tracker.shadow(gradient)
        except NotLinear:
            if not tracker.lenient:
                raise
            return _tabulated(node, tracker, gradients, cotangents)
        finally:
            tracker.busy, tracker.escaped, tracker.place = False, False, None
        return None

    stack.enter_context(node.register_prehook(enter))
    stack.enter_context(node.register_hook(leave))


def _tabulated(node: Any, tracker: CotangentTracker, gradients: Any, cotangents: Any) -> Any:
    """An opaque backward as a matrix, from one call for each element of the Function's output."""
    given = [c for c in cotangents if c is not None]
    made = [g for g in gradients if g is not None]
    rows, columns = sum(c.numel() for c in given), sum(g.numel() for g in made)
    if rows * columns > _LARGEST_TABLE:
        raise NotLinear(
            tracker.blame(f"leaves torch, and is too large ({rows}×{columns}) to tabulate")
        )
    backward = getattr(node, "apply", node)
    table = given[0].new_empty(rows, columns)
    for row in range(rows):
        unit = table.new_zeros(rows)
        unit[row] = 1
        pairs = zip(trees.operands(backward(*_spread(unit, cotangents))), made, strict=True)
        table[row] = torch.cat([f.sum_to_size(g.shape).reshape(-1) for f, g in pairs])
    return _spread(torch.cat([c.reshape(-1) for c in given]).to(table) @ table, gradients)


def _spread(flat: Tensor, like: Sequence[Tangent]) -> tuple[Tangent, ...]:
    pieces = iter(flat.split([t.numel() for t in like if t is not None]))
    return tuple(None if t is None else next(pieces).view(t.shape).to(t) for t in like)


# Watch one backward pass, show that it is linear in its cotangent, and keep its transpose. No
# numerical test shows linearity (a clip is linear until it bites), so it is read off the ATen
# operations that the pass runs. Each tensor that derives from the cotangent has a *shadow*: the
# same memory, in an autograd graph of its own in which everything else is a constant. The shadows
# are made below autograd, so `once_differentiable`, `no_grad` and `detach` in a `backward` cannot
# cut them.

# ruff: noqa: SIM905


Group = tuple[str, ...]

_PRODUCTS_PER_ELEMENT = 25  # multiplications that cost as much as moving one element
_OVERHEAD = 10_000  # the elements that an operation could move in the time that it takes to start

# Linear in their first argument, with the others held fixed.
_FIRST = """
    alias as_strided clone _conj _conj_physical conj_physical detach diagonal expand _neg_view
    permute repeat reshape _reshape_alias select slice split split_with_sizes squeeze t _to_copy
    transpose unbind unfold unsafe_split unsafe_split_with_sizes _unsafe_view unsqueeze view
    view_as_complex view_as_real narrow_copy view_copy flip roll rot90 tril triu diag_embed trace
    neg sum mean cumsum div deg2rad rad2deg zero index _unsafe_index index_select gather take
    masked_select embedding _fft_c2c _fft_c2r _fft_r2c im2col col2im pixel_shuffle pixel_unshuffle
    channel_shuffle avg_pool2d avg_pool3d _adaptive_avg_pool2d _adaptive_avg_pool3d max_unpool2d
    max_unpool3d reflection_pad1d reflection_pad2d reflection_pad3d replication_pad1d
    replication_pad2d replication_pad3d upsample_nearest1d upsample_nearest2d upsample_nearest3d
    _upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d upsample_linear1d
    upsample_bilinear2d upsample_bicubic2d upsample_trilinear3d _upsample_bilinear2d_aa
    _upsample_bicubic2d_aa grid_sampler_2d grid_sampler_3d cholesky_solve triangular_solve xlogy
    special_xlog1py
""".split()

# Linear in the arguments of one group taken together: those that are constants must be zero.
_SPELT = {
    "add sub rsub where": "self other",
    "mul linalg_cross vdot": "self | other",
    "mm bmm": "self | mat2",
    "cat stack block_diag": "tensors",
    "masked_fill index_fill constant_pad_nd": "self value",
    "index_put _index_put_impl _unsafe_index_put": "self values",
    "index_add index_copy masked_scatter put": "self source",
    "scatter_add slice_scatter select_scatter diagonal_scatter as_strided_scatter": "self src",
    "linalg_solve_triangular linalg_lu_solve _linalg_solve_ex": "B",
    "scatter": "self src value",
    "complex": "real imag",
    "ormqr": "input3",
    "lerp": "self end",
    "copy": "src",
    "fill": "value",
    "dot": "self | tensor",
    "mv": "self | vec",
    "addmm": "self mat1 | self mat2",
    "addmv": "self mat | self vec",
    "addr": "self vec1 | self vec2",
    "baddbmm": "self batch1 | self batch2",
    "addcmul": "self tensor1 | self tensor2",
    "addcdiv": "self tensor1",
    "convolution": "input bias | weight bias",
    "_trilinear": "i1 | i2 | i3",
}
_GROUPS = {
    name: [tuple(group.split()) for group in groups.split("|")]
    for names, groups in _SPELT.items()
    for name in names.split()
}

# These read only the shape of `self`.
_SHAPE_ONLY = frozenset(
    """empty_like zeros_like ones_like full_like rand_like randn_like new_empty new_empty_strided
    new_zeros new_ones new_full is_same_size""".split()
)


@cache
def aten_name(op: Any) -> str:
    """`add` for every overload of `aten.add` and `aten.add_`; others keep their namespace."""
    name = name_of(op).partition(".")[0].removesuffix("_")
    return name if op.namespace == "aten" else f"{op.namespace}::{name}"


def _linear_group(op: Any, arguments: dict[str, Any], varying: set[str]) -> Group | None:
    """The arguments, `varying` among them, in which this call is jointly linear, if any."""
    name = aten_name(op)
    if arguments.get("rounding_mode") or arguments.get("reduce"):
        return None
    if name == "view" and "dtype" in arguments:
        return None
    if name in ("copy", "fill"):  # what `self` held is overwritten
        varying = varying - {"self"}
    if name in _GROUPS:
        groups = _GROUPS[name]
    elif name in _FIRST:
        groups = [(next(iter(arguments)),)]
    elif "backward" in name and "::" not in name and "grad_input" not in arguments:
        groups = [tuple(key for key in arguments if key.startswith("grad"))]
    else:
        groups = []
    return next((group for group in groups if varying <= set(group)), None)


_ESCAPES = frozenset(
    {"numpy", "tolist", "data_ptr", "storage", "untyped_storage", "__array__", "__dlpack__"}
)


class NotLinear(NotImplementedError):
    """Forward mode is not known to equal reverse mode; the message names the operation."""


class _WeakById(dict[int, Any]):
    """Values by the `id` of an object, while it lives. Torch's `WeakIdKeyDictionary` runs Python
    code as a key dies, and Python drops a Ctrl-C that lands there."""

    def __init__(self) -> None:
        self._references: dict[int, weakref.ref[Any]] = {}

    def put(self, key: Any, value: Any) -> None:
        self._references[id(key)] = weakref.ref(key, partial(self.pop, id(key)))
        self[id(key)] = value


@dataclass
class _Memory:
    """What is known of a storage that holds something derived from the cotangent."""

    fault: str | None = None  # why its content is not linear: harmless until it reaches a result
    root: Tensor | None = None  # the shadow of all of it, for a buffer filled in place


def _memory_of(tensor: Tensor) -> object:
    """An object that the tensor shares with its views."""
    return tensor.untyped_storage() if tensor.layout == torch.strided else tensor


def _nonzero(value: Any) -> bool:
    if isinstance(value, Tensor):
        return bool(value.ne(0).any())
    return bool(value)


class CotangentTracker(DispatchMode):
    """Follows the cotangent through a backward pass.

    `lenient` differentiates operations that are not linear where they stand, instead of
    holding them against the result.
    """

    supports_higher_order_operators = False

    def __init__(self, lenient: bool = False) -> None:
        super().__init__()
        self.lenient = lenient
        self.place: str | None = None  # the custom Function whose backward is running
        self.busy = False
        self.escaped = False  # in lenient mode: the cotangent has left torch in this backward
        self._memories = _WeakById()
        self._shadows = _WeakById()

    def follow(self, tensor: Tensor, shadow: Tensor) -> None:
        """Take `tensor` to be linear in the cotangent, as `shadow`'s graph describes."""
        if id(memory := _memory_of(tensor)) not in self._memories:
            self._memories.put(memory, _Memory())
        self._shadows.put(tensor, shadow)

    def follows(self, tensor: Tensor) -> bool:
        return id(_memory_of(tensor)) in self._memories

    def shadow(self, tensor: Tensor) -> Tensor | None:
        """The shadow of a gradient, or `None` if it is zero for every cotangent."""
        memory = self._memories.get(id(_memory_of(tensor)))
        if memory is None:
            if _nonzero(tensor):
                raise NotLinear(self.blame("computes a gradient outside torch's operations"))
            return None
        if memory.fault:
            raise NotLinear(memory.fault)
        if id(tensor) in self._shadows:
            return self._shadows[id(tensor)]
        if memory.root is None or memory.root.dtype != tensor.dtype:
            raise NotLinear(self.blame("reads the memory of its gradient directly"))
        with torch.enable_grad():
            return memory.root.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

    def blame(self, deed: str) -> str:
        return f"{self.place or 'a gradient hook or backward formula'} {deed}"

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        busy, self.busy = self.busy, True
        try:
            return self._dispatch(op, args, kwargs or {})
        finally:
            self.busy = busy

    def _dispatch(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name = aten_name(op)
        followed = [t for t in trees.operands((args, kwargs)) if self.follows(t)]
        if not followed or name in _SHAPE_ONLY:
            result = op(*args, **kwargs)
            # A buffer that is filled piece by piece must be seen to start from zero.
            return result.zero_() if "empty" in name and result.layout == torch.strided else result
        arguments = named_arguments(op, args, kwargs)
        written = writes(op, args, kwargs)
        faults = (self._memories[id(_memory_of(t))].fault for t in followed)
        fault = next(filter(None, faults), None) or self._fault(op, arguments, written)
        if fault is None or self.lenient:
            return self._shadowed(op, args, kwargs, written)
        result = op(*args, **kwargs)
        if not trees.operands(result) or torch.Tag.dynamic_output_shape in op.tags:
            raise NotLinear(fault)  # a number or a shape can steer anything that follows
        for tensor in trees.operands(result) + written:
            self._memories.put(_memory_of(tensor), _Memory(fault))
        return result

    def _fault(self, op: Any, arguments: dict[str, Any], written: list[Tensor]) -> str | None:
        """Why this call is not linear in the cotangent, if it is not."""
        varying = {
            k for k, value in arguments.items() if any(map(self.follows, trees.operands(value)))
        }
        group = _linear_group(op, arguments, varying)
        dtype = arguments.get("dtype") or (written[0].dtype if written else torch.float32)
        through_out = written and written[0] is not next(iter(arguments.values()))
        if group is None or through_out or not (dtype.is_floating_point or dtype.is_complex):
            return self.blame(f"applies `{aten_name(op)}` to its gradient, not known to be linear")
        addends: list[Any] = [_whole(t) for t in written if not self.follows(t) and not _fills(t)]
        for key in group:
            value = arguments.get(key)
            addends += value if isinstance(value, (list, tuple)) else [value]
        if any(_nonzero(a) for a in addends if not (isinstance(a, Tensor) and self.follows(a))):
            return self.blame(f"mixes a constant into its gradient with `{aten_name(op)}`")
        return None

    def _shadowed(self, op: Any, args: Any, kwargs: dict[str, Any], written: list[Tensor]) -> Any:
        def swap(value: Any) -> Any:
            if isinstance(value, (list, tuple)):
                return [swap(item) for item in value]
            if not isinstance(value, Tensor):
                return value
            return self.shadow(value) if self.follows(value) else value.detach()

        with autograd_below_dispatch():
            for buffer in written:
                if not self.follows(buffer):
                    root = buffer.detach() if _fills(buffer) else _whole(buffer)
                    self._memories.put(_memory_of(buffer), _Memory(root=root))
                    if _fills(buffer):
                        self._shadows.put(buffer, root)
            result = _differentiably(op, swap(args), {k: swap(v) for k, v in kwargs.items()})
            _record_cost(op, args, result)
        if written:
            if torch.Tag.inplace_view in op.tags:
                op(*args, **kwargs)
            return written[0]
        if isinstance(result, (list, tuple)):
            return type(result)(map(self._released, result))
        return self._released(result)

    def _released(self, shadow: Any) -> Any:
        if not isinstance(shadow, Tensor):
            return shadow
        tensor = shadow.detach()
        if shadow.requires_grad:
            self.follow(tensor, shadow)
        return tensor


def _fills(tensor: Tensor) -> bool:
    if tensor.layout != torch.strided:
        return True
    return tensor.numel() * tensor.element_size() == tensor.untyped_storage().nbytes()


def _whole(tensor: Tensor) -> Tensor:
    return tensor.new_empty(0).set_(tensor.untyped_storage())


def _differentiably(op: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
    name = aten_name(op)
    if name == "detach":
        return args[0] if writes(op, args, kwargs) else torch.ops.aten.alias(args[0])
    if name in RULES:
        at = next(i for i, arg in enumerate(args) if isinstance(arg, Tensor) and arg.requires_grad)
        before, cotangent, after = args[:at], args[at], args[at + 1 :]
        outline = cotangent.new_empty(()).expand(cotangent.shape)  # a rule must not hold the graph
        push = RULES[name](op, named_arguments(op, [*before, outline, *after], kwargs))
        if push is not None:
            return WithTranspose.apply(lambda g: op(*before, g, *after, **kwargs), push, cotangent)
    return op(*args, **kwargs)


class Escapes(TorchFunctionMode):
    """Catches the cotangent leaving torch, which no ATen operation would show."""

    def __init__(self, tracker: CotangentTracker) -> None:
        super().__init__()
        self.tracker = tracker

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        tracker, name = self.tracker, getattr(func, "__name__", "")
        if name in _ESCAPES and not tracker.busy and tracker.follows(args[0]):
            if not (tracker.lenient and tracker.place):
                raise NotLinear(tracker.blame(f"takes its gradient out of torch with `.{name}()`"))
            tracker.escaped = True
        return func(*args, **(kwargs or {}))


def _record_cost(op: Any, args: Any, result: Any) -> None:
    """Note on each shadow's node what the transpose of `op` costs, in elements read or written.

    The estimator's choices rest on it. It is counted and never timed, so a seed fixes a result.
    """
    name = aten_name(op)
    read = sum(arg.numel() for arg in args if isinstance(arg, Tensor))
    for place, shadow in enumerate(result if isinstance(result, (tuple, list)) else [result]):
        if not isinstance(shadow, Tensor) or shadow.grad_fn is None:
            continue
        products = 0
        if name in ("mm", "bmm"):
            products = args[0].numel() * args[1].shape[-1]
        elif name == "convolution_backward" and place < 2:
            products = args[0].numel() * args[2].shape[1:].numel()
        moved = 0 if op.is_view else read + shadow.numel()
        node: Any = shadow.grad_fn
        node.metadata[shadow.output_nr] = _OVERHEAD + moved + products / _PRODUCTS_PER_ELEMENT
