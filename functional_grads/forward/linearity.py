"""Watch one backward pass, show that it is linear in its cotangent, and keep its transpose.

No numerical test shows linearity (a clip is linear until it bites), so it is read off the ATen
operations that the pass runs. Each tensor that derives from the cotangent has a *shadow*: the same
memory, in an autograd graph of its own in which everything else is a constant. The shadows are made
below autograd, so `once_differentiable`, `no_grad` and `detach` in a `backward` cannot cut them.
"""

# ruff: noqa: SIM905
from __future__ import annotations

import weakref
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .. import trees
from ..ops import name_of, writes
from ..torch_private import DispatchMode, autograd_below_dispatch, named_arguments
from .adjoints import RULES, WithTranspose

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
