"""Every private torch API that the package uses, each with its reason.

`tests/test_private.py` pins the behaviour that we rely on, so a torch release that changes one
fails there first.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
import torch.utils.checkpoint
from torch import Tensor, nn
from torch._C import _functorch
from torch.autograd.graph import Node
from torch.utils import _pytree
from torch.utils._python_dispatch import TorchDispatchMode

# Levels of torch.func. No public call says which transform is innermost, or reaches the tensor
# that holds all the samples; factors and fused kernels need both.

transform_level: Callable[[], int | None] = _functorch.maybe_current_level
"""The depth of the innermost `torch.func` transform, or None outside them all."""

level_of: Callable[[Tensor], int] = _functorch.maybe_get_level
"""The level of the transform that wraps a tensor; -1 for a plain one."""

add_batch_axis: Callable[[Tensor, int, int], Tensor] = _functorch._add_batch_dim
"""`(tensor, axis, level)`: hide an axis, as `vmap` does on the way in."""


def split_batch_axis(tensor: Tensor, level: int) -> tuple[Tensor, int | None]:
    """The tensor under `vmap`'s wrapper and its hidden axis, which is None if it has none."""
    return _functorch._unwrap_batched(tensor, level)


class OneLevelDown:
    """Step out of the innermost transform, where `autograd.Function`s and random draws work."""

    def __enter__(self) -> None:
        self.layer = _functorch.pop_dynamic_layer_stack()

    def __exit__(self, *_: object) -> None:
        _functorch.push_dynamic_layer_stack(self.layer)


def outside_transforms() -> AbstractContextManager[Any]:
    """Step out of every transform, for bookkeeping that is no part of the user's function."""
    return nullcontext() if transform_level() is None else torch._C._DisableFuncTorch()


def innermost(tensor: Tensor) -> Tensor:
    """The plain tensor under all of `torch.func`'s wrappers."""
    while _functorch.is_functorch_wrapped_tensor(tensor):
        tensor = _functorch.get_unwrapped(tensor)
    return tensor


def forward_ad_active() -> bool:
    """Whether the caller is inside `forward_ad.dual_level`, whose tangents must pass through."""
    return torch.autograd.forward_ad._current_level >= 0


def make_dual(primal: Tensor, tangent: Tensor) -> Tensor:
    """`forward_ad.make_dual` first scripts decompositions that we never reach, with a warning."""
    return torch._make_dual(primal, tangent, torch.autograd.forward_ad._current_level)


# Storage and graphs.


def storage_id(tensor: Tensor) -> int:
    """A number shared by all tensors over one storage, empty and meta ones too; else 0."""
    try:
        return torch._C._storage_id(innermost(tensor))  # type: ignore[attr-defined]
    except RuntimeError:  # sparse and other layouts have no single storage
        return 0


def is_lent(tensor: Tensor) -> bool:
    """Whether its memory came from NumPy or has gone to it, where a write leaves no trace."""
    return tensor.layout == torch.strided and not innermost(tensor).untyped_storage().resizable()


def base_of(tensor: Tensor) -> Tensor | None:
    """The tensor that this one is a view of."""
    return tensor._base


def version_of(tensor: Tensor) -> int:
    """A number that grows whenever the tensor is changed in place."""
    return tensor._version


def next_node_number() -> int:
    """The number of the next autograd node: smaller ones were made before now."""
    return torch.autograd._get_sequence_nr()


def node_number(node: Node) -> int:
    """See `next_node_number`."""
    return node._sequence_nr()


will_run: Callable[[Any], bool] = torch._C._will_engine_execute_node  # type: ignore[attr-defined]
"""Inside a backward pass: whether that very pass goes through a node."""


def function_of(node: Node) -> type[torch.autograd.Function] | None:
    """The custom `autograd.Function` behind a node, to name it and to inspect its backward."""
    return getattr(node, "_forward_cls", None)


def packs_saved_tensors() -> bool:
    """Whether a hook of the user's decides what autograd saves. Torch's own lose nothing."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    known = ("torch.autograd.", "torch.utils.", "functional_grads.")
    return hooks is not None and not str(getattr(hooks[0], "__module__", "")).startswith(known)


# Modes.

without_function_modes: Callable[[], AbstractContextManager[Any]] = torch._C.DisableTorchFunction
"""Hide our bookkeeping from `TorchFunctionMode`s, which would slow it and react to it."""


class DispatchMode(TorchDispatchMode):
    """A mode that sees every kernel, backward ones too, and does not import the compiler."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


def named_arguments(op: Any, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """The arguments of an ATen call by name. Only its schema says which one is the gradient."""
    names = (argument.name for argument in op._schema.arguments)
    return {**dict(zip(names, args, strict=False)), **kwargs}


def written_arguments(op: Any) -> list[tuple[int, str]]:
    """The places and names of the arguments that a registered operator says it writes to."""
    schema = getattr(getattr(op, "default", op), "_schema", None)
    arguments = enumerate(schema.arguments if schema is not None else ())
    return [(n, a.name) for n, a in arguments if a.alias_info is not None and a.alias_info.is_write]


@contextmanager
def autograd_below_dispatch() -> Iterator[None]:
    """Record a graph from inside a dispatch mode. The public way back fails on factories."""
    keys = torch._C.DispatchKey
    with (
        torch._C._SetExcludeDispatchKeyGuard(keys.AutogradFunctionality, False),
        torch._C._SetExcludeDispatchKeyGuard(keys.AutogradOther, False),
        torch._C._SetExcludeDispatchKeyGuard(keys.ADInplaceOrView, False),
        torch.enable_grad(),
    ):
        yield


def dispatch_mode_active() -> bool:
    """Whether a mode such as our meter is watching, so that work done earlier would escape it."""
    return torch._C._len_torch_dispatch_stack() > 0


def compiler_loaded() -> bool:
    """Whether anything can have been compiled. Importing the compiler to ask takes seconds."""
    return "torch._dynamo" in sys.modules


def compiler_is_watching() -> bool:
    """Whether `torch.compile` would take the next frame, as it does after a graph break."""
    return compiler_loaded() and bool(torch._C._dynamo.eval_frame.get_eval_frame_callback())


def registered_container(kind: type) -> tuple[Callable[..., Any], Callable[..., Any]] | None:
    """How torch flattens and rebuilds a class; Hugging Face registers its outputs there."""
    node = _pytree.SUPPORTED_NODES.get(kind)
    return None if node is None else (node.flatten_fn, node.unflatten_fn)


# Modules. `functional_call` refuses scripted and parallel modules, and damages one that is
# registered under two names, so we fill the slots ourselves.

BatchNorm = nn.modules.batchnorm._BatchNorm
"""The base of every BatchNorm, the lazy and synchronised ones included."""


def tensor_slots(module: nn.Module) -> tuple[Any, Any]:
    """The mutable mappings that hold a module's own parameters and buffers."""
    return module._parameters, module._buffers


# Places to intercept. None of these calls reaches a `TorchFunctionMode`.

MODULE_CALL = (nn.Module, "_call_impl")
"""Runs a module's hooks and `forward`. A global hook would fire too late to swap `forward`."""

BACKWARD_HOOK = (nn.modules.module, "BackwardHook")
"""The class that attaches a module's full backward hooks to the graph."""

CHECKPOINT_STEPS = (
    torch.utils.checkpoint,
    "_checkpoint_without_reentrant_generator_impl"
    if hasattr(torch.utils.checkpoint, "_checkpoint_without_reentrant_generator_impl")
    else "_checkpoint_without_reentrant_generator",
)
"""The generator around a non-reentrant checkpoint. Users import `checkpoint` itself by name."""


@contextmanager
def eager_compiled_code() -> Iterator[None]:
    """Run compiled code eagerly, so that our calls neither reach nor spoil its caches."""
    if compiler_loaded():
        with torch.compiler.set_stance("force_eager"):
            yield
    else:
        yield


# Traces for patches and receptive fields.


def without_storage(kind: Any, shape: torch.Size, dtype: torch.dtype, device: torch.device) -> Any:
    """A tensor subclass with a shape and no data. A meta tensor could not name its device."""
    return Tensor._make_wrapper_subclass(
        kind, shape, dtype=dtype, device=device, requires_grad=dtype.is_floating_point
    )


# Layers.

weight_norm: Callable[..., Tensor] = torch._weight_norm
"""The kernel behind both kinds of `weight_norm`. It has no batching rule."""

pack_sequences: Callable[..., Any] = torch._pack_padded_sequence
"""The kernel behind `pack_padded_sequence`, whose result has no axis for the sample."""

cdist_backward: Callable[..., Tensor] = torch.ops.aten._cdist_backward
"""The gradient of `cdist`, which forward mode must follow at the norms' kinks too."""


def saved_by_cdist(node: Any) -> tuple[Tensor, Tensor, float, Tensor]:
    """What a `cdist` node holds: both sets of points, the norm's order, and the distances."""
    return node._saved_x1, node._saved_x2, node._saved_p, node._saved_result


cond: Callable[..., Any] = torch.ops.higher_order.cond
"""What a mode sees of `torch.cond`."""


def parametrization_cache() -> dict[Any, Any]:
    """What `parametrize.cached()` holds: weights computed from other parameters than ours."""
    return nn.utils.parametrize._cache


def pass_for_parameter(tensor: Tensor) -> None:
    """Make `isinstance(tensor, nn.Parameter)` true, as torch does for tensor subclasses."""
    vars(tensor)["_is_param"] = True


def script_calls(script: Any, kinds: tuple[str, ...]) -> Iterator[tuple[str, list[Any]]]:
    """A script's calls of some kernels. An argument that is not a constant is `...`."""
    is_module = isinstance(script, nn.Module)
    for code in map(script._c._get_method, script._c._method_names()) if is_module else [script]:
        graph = code.inlined_graph  # a copy
        torch._C._jit_pass_constant_propagation(graph)
        for kind in kinds:
            for node in graph.findAllNodes(kind):
                constant = [value.node().kind() == "prim::Constant" for value in node.inputs()]
                pairs = zip(node.inputs(), constant, strict=True)
                yield kind, [value.toIValue() if known else ... for value, known in pairs]
