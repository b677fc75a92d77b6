"""The operations whose forward rule in torch is the transpose of their backward rule.

Most are, but not all: `embedding` ignores `padding_idx`, and of two writes to one place only
the last counts, where reverse mode credits both. So forward mode uses the rules named here, which
the tests compare at their kinks, and transposes the backward pass of anything else. That includes
`mish` and `glu`, whose rules `vmap` can only loop over.
"""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, lru_cache
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual
from torch.overrides import TorchFunctionMode

from .. import torch_private, trees
from ..engine.passes import SEEN, Evaluation, mark, note_ungraphed
from ..errors import Retry, Unsupported, is_out_of_memory
from ..interpreter import Context, forward_ad_lock
from ..ops import name_of, writes
from ..ops.pointwise import autocasts
from ..torch_private import OneLevelDown, innermost, level_of, without_function_modes

# ruff: noqa: SIM905


SMOOTH = frozenset(
    """sin cos tan atan sinh cosh tanh exp expm1 exp2 erf erfc sigmoid square neg negative
    softplus gelu silu""".split()
)
STEEP = frozenset("sqrt rsqrt log log1p log2 log10 reciprocal acos asin".split())
KINKED = frozenset("abs relu leaky_relu sign floor ceil round frac".split())
BINARY = frozenset(
    """add sub subtract rsub mul multiply div divide true_divide truediv rdiv rtruediv radd rmul
    iadd isub imul idiv itruediv pow maximum minimum atan2""".split()
)
_OTHERS = frozenset(
    """clamp clip clamp_min clamp_max where lerp addcmul masked_fill sum mean cumsum softmax
    matmul mm bmm mv dot linear einsum conv1d conv2d conv3d avg_pool2d cat stack clone contiguous
    to float double type_as copy fill zero view view_as reshape flatten unflatten squeeze unsqueeze
    expand expand_as broadcast_to broadcast_tensors permute transpose t T mT movedim narrow select
    split chunk unbind flip roll repeat getitem index_select gather index_add reshape_as
    tensor_split split_with_sizes swapaxes moveaxis ravel meshgrid""".split()
)
_NATIVE = SMOOTH | STEEP | KINKED | BINARY | _OTHERS

# For `jacfwd` alone: dual numbers transpose these one by one.
ACTIVATIONS = frozenset(
    "elu selu celu relu6 hardtanh hardswish hardsigmoid softsign tanhshrink".split()
)
LAYERS = ACTIVATIONS | frozenset(
    """layer_norm group_norm rms_norm normalize log_softmax logsumexp var std norm
    linalg_vector_norm linalg_norm amax amin max min max_pool1d max_pool2d max_pool3d avg_pool1d
    avg_pool3d adaptive_avg_pool1d adaptive_avg_pool2d adaptive_max_pool2d interpolate pad
    pixel_shuffle pixel_unshuffle conv_transpose1d conv_transpose2d conv_transpose3d addmm baddbmm
    outer tril triu repeat_interleave rpow mse_loss l1_loss smooth_l1_loss cross_entropy nll_loss
    binary_cross_entropy_with_logits""".split()
)
_DROPOUTS = frozenset("dropout dropout1d dropout2d dropout3d".split())
NEEDS_GRAPH = frozenset("grad grad_fn backward register_hook retain_grad is_leaf set".split())


@lru_cache(maxsize=4096)
def family_of(func: Any) -> str:
    """`add` for `torch.add`, `Tensor.add_` and `Tensor.__add__`; `set` for any assignment."""
    if getattr(func, "__name__", "") == "__set__":
        return "set"
    return name_of(func).removeprefix("Tensor.").strip("_")


def jacfwd_agrees(name: str, args: Any, kwargs: dict[str, Any]) -> bool:
    """Whether `jacfwd` of this call gives reverse mode's derivative."""
    if name == "batch_norm":
        return kwargs.get("training") is False
    if name == "instance_norm":
        return kwargs.get("running_mean", ...) is None
    if name == "embedding":
        plain = all(kwargs.get(option, ...) is None for option in ("padding_idx", "max_norm"))
        return plain and not kwargs["scale_grad_by_freq"]
    return name in LAYERS or name in _DROPOUTS or is_native(name, args, kwargs)


def is_native(name: str, args: Any, kwargs: dict[str, Any]) -> bool:
    if name.startswith(("clamp", "clip")) and len(trees.operands((args, kwargs))) > 1:
        return False  # in torch 2.11 the two modes part where a tensor bound is met exactly
    if name == "setitem":
        return _writes_once(args[1])
    return name in _NATIVE


def is_steep(name: str, args: Any) -> bool:
    """Whether the slope of an elementwise operation is infinite somewhere."""
    if name == "pow":
        return len(args) == 2 and isinstance(args[1], (int, float)) and args[1] < 1
    return name in STEEP


def _writes_once(index: Any) -> bool:
    parts = index if isinstance(index, tuple) else (index,)
    basic = (int, slice, type(None), type(Ellipsis), Tensor)
    return all(isinstance(part, basic) for part in parts) and all(
        part.dtype == torch.bool or part.numel() == 1 for part in trees.operands(parts)
    )


# Keep a function under `torch.func.jacfwd` to the derivative that reverse mode gives it. Torch's
# forward mode ignores `no_grad`, hooks and a custom `backward`. So the guard admits only the
# operations of `native.py`, and anything else makes the route step down. A tensor *varies* if it
# comes from the inputs by those operations. Others stay outside the transform, for NumPy to read.

# ruff: noqa: SIM905


_METADATA = frozenset("shape size dim ndim numel len dtype device".split())
_OF_AUTOGRAD = NEEDS_GRAPH | {"requires_grad"}
_NO_TANGENT = frozenset(
    """detach zeros_like ones_like empty_like full_like rand_like randn_like new_zeros new_ones
    new_empty new_full""".split()
)
_CANVASES = _NO_TANGENT - {"detach"} | frozenset("zeros ones empty full eye clone".split())
_WITH_SCALAR = {
    name: getattr(torch.ops.aten, name).Scalar for name in "add sub rsub mul div".split()
}


class GuardedEvaluation(Evaluation):
    """An evaluation for `jacfwd` to differentiate, inside `with forward_level():`."""

    def evaluate(self, given: list[Any]) -> tuple[Any, Any]:
        context, findings, guard = self.context, self.call.findings, JacfwdGuard(self.context)
        result, aux = self.evaluate_under(lambda: guard.starting_from(given), given)
        if context.hooks or context.functions or context.scripted:
            raise Unsupported("`fn` has hooks, custom Functions or TorchScript")
        findings.reached |= guard.varies(trees.tensors(result))
        for place, leaf in enumerate(trees.flatten(aux)[0]):
            if isinstance(leaf, Tensor) and (guard.varies([leaf]) or leaf.requires_grad):
                findings.aux.differentiable.add(place)
        self.note_constants(trees.tensors((result, aux)))
        return result, trees.map_tensors(Tensor.detach, aux)

    def outputs_of(self, result: Any) -> list[Tensor]:
        with torch.no_grad():
            return super().outputs_of(result)


class JacfwdGuard(TorchFunctionMode):
    """The mode that the function runs under.

    No graph is kept of what varies, so memory does not grow with a simulation's steps.
    """

    def __init__(self, context: Context) -> None:
        super().__init__()
        self.context, self.level = context, torch_private.transform_level()
        self._fills_canvases = False

    def starting_from(self, arguments: list[Any]) -> JacfwdGuard:
        with without_function_modes():
            mark([t for t in self.context.resolve(trees.operands(arguments)) if level_of(t) != -1])
        return self

    def varies(self, tensors: list[Tensor]) -> bool:
        found = False
        for tensor in tensors:
            if level_of(tensor) == -1:
                continue
            if SEEN in vars(tensor):
                found = True
            elif innermost(tensor).requires_grad or unpack_dual(tensor).tangent is not None:
                self._refuse("`fn` computes where no mode sees it")
        return found

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = family_of(func), kwargs or {}
        if name in _METADATA:
            return func(*args, **kwargs)
        if torch_private.transform_level() != self.level:
            self._refuse("`fn` runs a transform or a custom Function of its own")
        with without_function_modes():
            args = self.context.resolve(args)
            if kwargs:
                kwargs = dict(zip(kwargs, self.context.resolve([*kwargs.values()]), strict=True))
            varies = self.varies(operands := trees.operands((args, kwargs) if kwargs else args))
            if flows := varies and name not in _NO_TANGENT and torch.is_grad_enabled():
                note_ungraphed(self.context, operands)
            targets = writes(func, args, kwargs)
            if flows and not targets and is_native(name, args, kwargs):  # the context has no say
                own = func if kwargs else _with_scalar(name, func, args)
                return self._differentiated(name, own, args, kwargs, [])
            writes_varying = self.varies(targets)
        if name == "data" or (varies and name in _OF_AUTOGRAD):
            self._refuse(f"`fn` uses `{name}`, which needs the graph")
        if not flows:
            if writes_varying:
                self._refuse(f"`{name}` writes to a tensor out of autograd's sight")
            return self._constant(name, func, args, kwargs)
        if targets and not writes_varying:
            if self._fills_canvases:
                self._refuse(f"`{name}` writes into a tensor that `jacfwd` cannot give a tangent")
            self._fills_canvases = True  # from the next attempt on, new tensors vary
            self.context.passing(retry := Retry())
            raise retry
        return self._differentiated(name, func, args, kwargs, targets)

    def _differentiated(
        self, name: str, func: Any, args: Any, kwargs: dict[str, Any], targets: list[Tensor]
    ) -> Any:
        try:
            with torch.no_grad():  # which stops the graph, and not the tangents
                result = func(*args, **kwargs)
        except RuntimeError as error:
            if is_out_of_memory(error):
                raise
            self._refuse(f"`{name}` fails under jacfwd")
        with without_function_modes():
            made = trees.operands(result) + targets
            inexact = [tensor for tensor in made if tensor.is_floating_point()]
            ordinary = all(map(_is_ordinary, made)) and kwargs.get("out") is None
            if not ordinary or (inexact and not jacfwd_agrees(name, args, kwargs)):
                self._refuse(f"torch's forward rule for `{name}` may differ from reverse mode")
            if len(mark(inexact)) == len(made):
                return result
            return trees.map_operands(lambda t: t if SEEN in vars(t) else innermost(t), result)

    def _constant(self, name: str, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Run an operation on plain values. One that returns its argument keeps that tangent."""
        originals: dict[int, Tensor] = {}

        def plain(tensor: Tensor) -> Tensor:
            if level_of(tensor) == -1:
                return tensor
            originals[id(own := innermost(tensor).detach())] = tensor
            return own

        with OneLevelDown(), OneLevelDown():  # out of `jvp`, and out of `vmap`
            with without_function_modes():
                args, kwargs = trees.map_operands(plain, (args, kwargs))
            result = func(*args, **kwargs)
        if self._fills_canvases and name in _CANVASES and torch.is_grad_enabled():
            with without_function_modes(), torch.no_grad():
                if result.is_floating_point() and not result.requires_grad:
                    return mark([result.clone()])[0]
        return trees.map_operands(lambda tensor: originals.get(id(tensor), tensor), result)

    def _refuse(self, reason: str) -> NoReturn:
        self.context.passing(signal := Unsupported(reason))
        raise signal from None


def _with_scalar(name: str, func: Any, args: Any) -> Any:
    """The form of `tensor * 2` that gives the number no tangent: torch takes long to make one."""
    if name in _WITH_SCALAR and len(args) == 2 and type(args[1]) in (int, float):
        return _WITH_SCALAR[name] if type(args[0]) is Tensor else func
    return func


def _is_ordinary(tensor: Tensor) -> bool:
    plain = type(tensor) is Tensor and trees.is_dense(tensor)
    return plain and not (tensor.is_complex() or autocasts(tensor))


@contextmanager
def forward_level() -> Iterator[None]:
    """Around a call of `jacfwd`: torch has one level of dual numbers for all threads."""
    with forward_ad_lock():
        _load_forward_rules()
        yield


@cache
def _load_forward_rules() -> None:
    """On its first dual number torch scripts some rules, and warns that scripting is deprecated."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*torch.jit.script")
        torch.func.jvp(torch.sin, *[(torch.zeros((), device="cpu"),)] * 2)
