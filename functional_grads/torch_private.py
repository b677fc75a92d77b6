"""Every private torch API that the package uses, each with its reason.

Names are looked up once, at import, and one that is missing costs only what needs it:

- a route that calls an `_optional` name steps down, and the last route refuses with that name;
- without a `_watcher`, the interpreter cannot vouch for a fast route, so calls take the loop;
- a `_look_up` with a default costs some speed, or the tidying up after an interrupt.

Attributes of objects, such as a module's `_parameters`, are those that torch's own Python rests on.
`tests/test_torch_private.py` pins the behaviour that we rely on, and removes each name in turn.
"""

from __future__ import annotations

import importlib
import itertools
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import cache, partial, reduce
from types import FrameType, SimpleNamespace
from typing import Any, NoReturn

import torch
import torch.utils.checkpoint
from torch import Tensor, nn
from torch.autograd.graph import Node

from .errors import Unsupported

NAMES: list[str] = []
"""Each name that has been looked up, as a path from `torch`."""

MISSING_WATCHERS: list[str] = []


def _look_up(path: str, default: Any = None) -> Any:
    NAMES.append(path)
    try:
        return reduce(getattr, path.split("."), torch)
    except AttributeError:
        return default


def _refuse(path: str, /, *_: Any, **__: Any) -> NoReturn:
    raise Unsupported(f"this version of torch has no `torch.{path}`")


def _optional(path: str) -> Any:
    return _look_up(path, partial(_refuse, path))


def _watcher(path: str, default: Any) -> Any:
    """`default` is what a plain forward and backward pass can do with."""
    if (found := _look_up(path)) is None:
        MISSING_WATCHERS.append(path)
    return default if found is None else found


def require_watchers() -> None:
    if MISSING_WATCHERS:
        _refuse(MISSING_WATCHERS[0])


def _nothing(*_: Any) -> None:
    pass


# Levels of torch.func. No public call says which transform is innermost, or reaches the tensor
# that holds all the samples; factors and fused kernels need both.

transform_level: Callable[[], int | None] = _watcher("_C._functorch.maybe_current_level", _nothing)
"""The depth of the innermost `torch.func` transform, or None outside them all."""

level_of: Callable[[Tensor], int] = _watcher("_C._functorch.maybe_get_level", lambda _: -1)
"""The level of the transform that wraps a tensor; -1 for a plain one."""

add_batch_axis: Callable[[Tensor, int, int], Tensor] = _optional("_C._functorch._add_batch_dim")
"""`(tensor, axis, level)`: hide an axis, as `vmap` does on the way in."""

_unwrap_batched = _optional("_C._functorch._unwrap_batched")
_pop_layer = _optional("_C._functorch.pop_dynamic_layer_stack")
_push_layer = _watcher("_C._functorch.push_dynamic_layer_stack", _nothing)
_make_dual = _optional("_make_dual")
_unwrapped = _optional("_C._functorch.get_unwrapped")
_no_transforms = _optional("_C._DisableFuncTorch")
_watcher("autograd.forward_ad._current_level", -1)
_FORWARD_AD = vars(torch.autograd.forward_ad)
_JVP = _look_up("_functorch.eager_transforms", SimpleNamespace())
_swap = _look_up("_C._swap_tensor_impl", _nothing)

custom_function_call = _optional("_functorch.autograd_function.custom_function_call")
"""What a mode sees of an `autograd.Function` under a transform, however it was called."""


def split_batch_axis(tensor: Tensor, level: int) -> tuple[Tensor, int | None]:
    """The tensor under `vmap`'s wrapper and its hidden axis, which is None if it has none."""
    return _unwrap_batched(tensor, level)


class OneLevelDown:
    """Step out of the innermost transform, where `autograd.Function`s and random draws work."""

    def __enter__(self) -> None:
        self.layer = _pop_layer()

    def __exit__(self, *_: object) -> None:
        _push_layer(self.layer)


def outside_transforms() -> AbstractContextManager[Any]:
    """Step out of every transform, for bookkeeping that is no part of the user's function."""
    return nullcontext() if transform_level() is None else _no_transforms()


def innermost(tensor: Tensor) -> Tensor:
    """The plain tensor under all of `torch.func`'s wrappers."""
    while level_of(tensor) != -1:
        tensor = _unwrapped(tensor)
    return tensor


def forward_ad_active() -> bool:
    """Whether the caller is inside `forward_ad.dual_level`, whose tangents must pass through."""
    return bool(_FORWARD_AD.get("_current_level", -1) >= 0)


def make_dual(primal: Tensor, tangent: Tensor) -> Tensor:
    """`forward_ad.make_dual` first scripts decompositions that we never reach, with a warning."""
    return _make_dual(primal, tangent, _FORWARD_AD["_current_level"])


def leave_dual_level() -> None:
    """Close the level of dual numbers, if an interrupt left it open, and mend `jvp`'s count."""
    _JVP.JVP_NESTING = 0
    if forward_ad_active():
        with suppress(RuntimeError):  # it may have fallen between the kernel's count and Python's
            torch.autograd.forward_ad.exit_dual_level()
        _FORWARD_AD["_current_level"] = -1


def become(tensor: Tensor, other: Tensor) -> None:
    """Give a tensor another's identity. `swap_tensors` refuses one that has a weak reference."""
    _swap(tensor, other)


# Storage and graphs.

_storage_id = _look_up("_C._storage_id", lambda tensor: id(tensor.untyped_storage()))
"""The public way is slower, and goes through every mode and subclass."""


def storage_id(tensor: Tensor) -> int:
    """A number shared by all tensors over one storage, empty and meta ones too; else 0."""
    try:
        return _storage_id(tensor if level_of(tensor) == -1 else innermost(tensor))
    except RuntimeError:  # sparse and other layouts have no single storage
        return 0


def shares_storage(a: Tensor, b: Tensor) -> bool:
    """For tensors that no transform wraps. Those with no single storage all count as sharing."""
    try:
        return bool(_storage_id(a) == _storage_id(b))
    except RuntimeError:
        return True


def is_lent(tensor: Tensor) -> bool:
    """Whether its memory came from NumPy or has gone to it, where a write leaves no trace."""
    return tensor.layout == torch.strided and not innermost(tensor).untyped_storage().resizable()


def base_of(tensor: Tensor) -> Tensor | None:
    """The tensor that this one is a view of."""
    return tensor._base


def version_of(tensor: Tensor) -> int:
    """A number that grows whenever the tensor is changed in place."""
    return tensor._version


next_node_number: Callable[[], int] = _watcher(
    "autograd._get_sequence_nr", itertools.count().__next__
)
"""The number of the next autograd node that this thread makes. Each thread counts for itself."""


def node_number(node: Node) -> int:
    """The `next_node_number` when a node was made. It tells a new graph from older ones."""
    return next_node_number() if MISSING_WATCHERS else node._sequence_nr()


will_run: Callable[[Any], bool] = _optional("_C._will_engine_execute_node")
"""Inside a backward pass: whether that very pass goes through a node."""


def function_of(node: Node) -> type[torch.autograd.Function] | None:
    """The custom `autograd.Function` behind a node, to name it and to inspect its backward."""
    return getattr(node, "_forward_cls", None)


saved_tensors_hooks = partial(
    _watcher("_C._autograd._top_saved_tensors_default_hooks", _nothing), True
)
"""The hooks that decide what autograd saves, or None. It is asked at every operation."""


def saved_tensors_packer() -> str | None:
    """The module of the first of those hooks."""
    hooks = saved_tensors_hooks()
    return None if hooks is None else str(getattr(hooks[0], "__module__", ""))


def packs_saved_tensors() -> bool:
    """Whether that hook is the user's. Torch's own lose nothing."""
    packer = saved_tensors_packer()
    known = ("torch.autograd.", "torch.utils.", "functional_grads.")
    return bool(MISSING_WATCHERS) or (packer is not None and not packer.startswith(known))


def has_hooks(tensor: Tensor) -> bool:
    """Whether `register_hook` has given a tensor any."""
    return bool(tensor._backward_hooks)


# Modes.


class _PerThread(threading.local):
    hidden_nodes = 0
    scripts_run = 0
    last_graph: Any = None


_thread = _PerThread()
_no_function_modes = _watcher("_C.DisableTorchFunction", nullcontext)


class without_function_modes:
    """Hide our bookkeeping from `TorchFunctionMode`s, which would slow it and react to it."""

    def __enter__(self) -> None:
        self._nodes = visible_nodes()
        self._switch = _no_function_modes()
        self._switch.__enter__()

    def __exit__(self, *_: object) -> None:
        self._switch.__exit__(None, None, None)
        _thread.hidden_nodes = next_node_number() - self._nodes


def visible_nodes() -> int:
    """How many autograd nodes this thread has made, outside `without_function_modes`."""
    return next_node_number() - _thread.hidden_nodes


class unobserved(without_function_modes):
    """The same, and outside every transform."""

    def __enter__(self) -> None:
        super().__enter__()
        self._outside = outside_transforms()
        self._outside.__enter__()

    def __exit__(self, *_: object) -> None:
        self._outside.__exit__(None, None, None)
        super().__exit__()


def autocasting() -> list[str]:
    """The types of device on which autocast is on."""
    kinds = filter(torch.is_autocast_enabled, ("cpu", "cuda", "mps", "xpu", "privateuseone"))
    return [torch.device(kind).type for kind in kinds]  # a backend renames the last


class ThreadState:
    """This thread's switches and stacks. An interrupt inside a `with` statement's own entry or exit
    leaves one of them changed, and no public call reads or sets most of them."""

    def __init__(self) -> None:
        self._switches = [read() for read, _ in _SWITCHES]
        self._depths = [depth() for depth, _ in _STACKS]
        self._keys = [read() for read, _ in _KEY_SETS]
        self._hooks = saved_tensors_hooks()

    def restore(self) -> None:
        for (depth, pop), before in zip(_STACKS, self._depths, strict=True):
            for _ in range(depth() - before):
                pop()
        while _pop_hooks and self._hooks is None and saved_tensors_hooks() is not None:
            _pop_hooks()
        for (_, write), value in zip(_SWITCHES, self._switches, strict=True):
            write(value)
        for (_, write), keys in zip(_KEY_SETS, self._keys, strict=True):
            for key in _KEYS:  # these hold autocast, among others
                write(key, keys.has(key))


def _present(*rows: str, write: Callable[..., Any] | None = None) -> list[tuple[Any, Any]]:
    """Of some `"reader writer"` in `torch._C`, those that exist. `write(*writers, ...)` writes."""
    found = [[_look_up(f"_C.{name}") for name in row.split()] for row in rows]
    return [
        (read, partial(write, *rest) if write else rest[0]) for read, *rest in filter(all, found)
    ]


def _set_inference_mode(guard: Any, on: bool) -> None:
    """Its guard puts the earlier state back when it dies, so this one never does."""
    if torch.is_inference_mode_enabled() != on:
        _GUARDS.append(guard(on))
        _GUARDS[-1].__enter__()


_GUARDS: list[Any] = []
_SWITCHES = [
    *_present("is_inference_mode_enabled _InferenceMode", write=_set_inference_mode),
    *_present(
        "_autograd._saved_tensors_hooks_get_disabled_error_message "
        "_autograd._saved_tensors_hooks_enable _autograd._saved_tensors_hooks_disable",
        write=lambda enable, disable, message: enable() if message is None else disable(message),
    ),
    *_present(
        "is_grad_enabled _set_grad_enabled",
        "_is_fwd_grad_enabled _set_fwd_grad_enabled",
        "is_autocast_cache_enabled set_autocast_cache_enabled",
        "_get_torch_function_state _set_torch_function_state",
        "_functorch.get_inplace_requires_grad_allowed _functorch.set_inplace_requires_grad_allowed",
    ),
]
_STACKS = [
    *_present("_len_torch_dispatch_stack _pop_torch_dispatch_stack", write=lambda pop: pop(None)),
    *_present(
        "_len_torch_function_stack _pop_torch_function_stack",
        "_functorch.get_dynamic_layer_stack_depth _functorch.pop_dynamic_layer_stack",
    ),
]
_KEY_SETS = _present(
    "_dispatch_tls_local_include_set _dispatch_tls_set_dispatch_key_included",
    "_dispatch_tls_local_exclude_set _dispatch_tls_set_dispatch_key_excluded",
)
_pop_hooks = _look_up("_C._autograd._pop_saved_tensors_default_hooks")
_DISPATCH_KEYS = getattr(_look_up("_C.DispatchKey"), "__members__", {})
_OF_AUTOGRAD = "AutogradFunctionality", "AutogradOther", "ADInplaceOrView"
_KEYS = [
    key
    for name, key in _DISPATCH_KEYS.items()
    if name.startswith(("Autocast", "FuncTorch", *_OF_AUTOGRAD))
]


class DispatchMode(_look_up("utils._python_dispatch.TorchDispatchMode", nullcontext)):  # type: ignore[misc]
    """A mode that sees every kernel, backward ones too, and does not import the compiler."""

    supports_higher_order_operators = True  # such as flex_attention

    def __init__(self) -> None:
        if isinstance(self, nullcontext):
            _refuse("utils._python_dispatch.TorchDispatchMode")
        super().__init__()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


class OnKernels(DispatchMode):
    """Calls `handler(op, args, kwargs)` in the place of each kernel."""

    def __init__(self, handler: Callable[[Any, Any, dict[str, Any]], Any]) -> None:
        super().__init__()
        self.handler = handler

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.handler(op, args, kwargs or {})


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
    if not _DISPATCH_KEYS:
        _refuse("_C.DispatchKey")
    first, second, third = map(_DISPATCH_KEYS.get, _OF_AUTOGRAD)
    with (
        _exclude(first, False),
        _exclude(second, False),
        _exclude(third, False),
        torch.enable_grad(),
    ):
        yield


_exclude = _optional("_C._SetExcludeDispatchKeyGuard")
_dispatch_modes = _look_up("_C._len_torch_dispatch_stack", lambda: 1)


def dispatch_mode_active() -> bool:
    """Whether a mode such as our meter is watching, so that work done earlier would escape it."""
    return bool(_dispatch_modes())


def kernel_of(op: Any) -> Callable[..., Any]:
    """An ATen operator without its Python wrapper, which a replay would pay for at every step."""
    return op._op


def bindings_of(name: str) -> list[Callable[..., Any]]:
    """The C functions behind `torch.<name>` and its kin. They parse arguments sooner still."""
    return [getattr(space, name) for space in _BINDINGS if hasattr(space, name)]


_BINDINGS = [_look_up(f"_C.{name}") for name in ("_VariableFunctions", "_nn", "TensorBase")]


below_autograd: Callable[[], AbstractContextManager[Any]] = _optional(
    "_C._AutoDispatchBelowADInplaceOrView"
)
"""Run kernels with no autograd bookkeeping. `inference_mode` would mark their results for good."""


function_modes: Callable[[], list[Any]] = _optional("overrides._get_current_function_mode_stack")
"""The `TorchFunctionMode`s that are on, such as the one behind `set_default_device`."""


any_autocast: Callable[[], bool] = _optional("_C._is_any_autocast_enabled")
"""`bool(autocasting())`, for a dry run, which asks at every operation."""

attention_order: Callable[[], list[int]] = _optional("_C._get_sdp_priority_order")
"""The order in which attention tries its kernels. `sdpa_kernel` sets it, and nothing reads it."""


_MARKS = (
    _optional("ops.profiler._record_function_enter_new"),
    _optional("ops.profiler._record_function_exit._RecordFunction"),
)
BOOKKEEPING = (_optional("_C._set_grad_enabled"), *_MARKS)
"""What a mode sees of `no_grad` and `record_function`, which a dry run must carry out."""


def compiler_loaded() -> bool:
    """Whether anything can have been compiled. Importing the compiler to ask takes seconds."""
    return "torch._dynamo" in sys.modules


def compiler_is_watching() -> bool:
    """Whether `torch.compile` would take the next frame, as it does after a graph break."""
    return compiler_loaded() and bool(_frame_callback())


_frame_callback = _look_up("_C._dynamo.eval_frame.get_eval_frame_callback", _nothing)
_guards = _optional("_C._dynamo.guards.TensorGuards")
_containers = _look_up("utils._pytree.SUPPORTED_NODES", {})


def backend_named(backend: Any) -> Callable[..., Any]:
    """What `torch.compile` calls for its `backend`. We wrap it, to learn which graphs it made."""
    return importlib.import_module("torch._dynamo").lookup_backend(backend)


def alike(tensors: list[Tensor]) -> Callable[..., bool]:
    """A test, in one C call, that as many tensors have these ones' class, shape, strides, dtype,
    device and `requires_grad`, and that autocast and inference mode are as they are now."""
    return _guards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


def registered_container(kind: type) -> tuple[Callable[..., Any], Callable[..., Any]] | None:
    """How torch flattens and rebuilds a class; Hugging Face registers its outputs there."""
    node = _containers.get(kind)
    return None if node is None else (node.flatten_fn, node.unflatten_fn)


# Modules. No public call reads or sets what a module holds without checks of its own.

BatchNorm: Any = _look_up("nn.modules.batchnorm._BatchNorm", nn.BatchNorm2d.__base__)
"""The base of every BatchNorm, the lazy and synchronised ones included."""


def tensor_slots(module: nn.Module) -> tuple[Any, Any]:
    """The mutable mappings that hold a module's own parameters and buffers."""
    return module._parameters, module._buffers


def forward_hooks(module: nn.Module) -> tuple[dict[int, Any], dict[int, Any]]:
    """The hooks that run before and after a module's `forward`."""
    return module._forward_pre_hooks, module._forward_hooks


def backward_hooks(module: nn.Module) -> tuple[dict[int, Any], dict[int, Any]]:
    """The same for its backward pass."""
    return module._backward_pre_hooks, module._backward_hooks


def global_forward_pre_hooks() -> dict[int, Any]:
    """Where a global hook can be removed even if an interrupt lost its handle."""
    return nn.modules.module._global_forward_pre_hooks


def keywords_of_call(caller: FrameType) -> dict[str, Any]:
    """From the frame that calls a global pre-hook, the keywords that no such hook is given."""
    keywords = caller.f_locals.get("kwargs")
    return keywords if isinstance(keywords, dict) else {}


# Places to intercept. None of these calls reaches a `TorchFunctionMode`.

BACKWARD_HOOK = (nn.modules.module, "BackwardHook")
"""The class that attaches a module's full backward hooks to the graph."""

CHECKPOINT_STEPS = (
    torch.utils.checkpoint,
    "_checkpoint_without_reentrant_generator_impl"
    if hasattr(torch.utils.checkpoint, "_checkpoint_without_reentrant_generator_impl")
    else "_checkpoint_without_reentrant_generator",
)
"""The generator around a non-reentrant checkpoint. Users import `checkpoint` itself by name."""


def stance_slot() -> tuple[Any, str]:
    """Where the loaded compiler keeps what `set_stance` sets, for all threads at once."""
    return sys.modules.get("torch._dynamo.eval_frame"), "_stance"


# TorchScript, which is deprecated. Where it is gone, nothing is a script.

ScriptModule: Any = _look_up("jit.ScriptModule", type("NoScript", (), {}))
ScriptFunction: Any = _look_up("jit.ScriptFunction", type("NoScript", (), {"__call__": _nothing}))
is_tracing: Callable[[], bool] = _look_up("jit.is_tracing", bool)
_last_graph = _look_up("_C._last_executed_optimized_graph", _nothing)
_compile_script = _look_up("_C.CompilationUnit", lambda _: SimpleNamespace(nothing=_nothing))
_fold_constants = _optional("_C._jit_pass_constant_propagation")


def scripts_run() -> int:
    """A number that has grown if this thread ran TorchScript since it last asked.

    The executor remembers each thread's last graph. Once the user's has been there, we leave one
    of our own, or a second run of the same script would not show.
    """
    if (graph := _last_graph()) is not None and graph is not _thread.last_graph:
        _thread.scripts_run += 1
        _empty_script()()
        _thread.last_graph = _last_graph()
    return _thread.scripts_run


@cache
def _empty_script() -> Any:
    return _compile_script("def nothing() -> int:\n    return 0\n").nothing


is_optimising_scripts: Callable[[], bool] = _look_up("_C._get_graph_executor_optimize", bool)
optimise_scripts: Callable[[bool], None] = _look_up("_C._set_graph_executor_optimize", _nothing)
"""`torch.jit.optimized_execution` for this thread, in a form that the journal can undo."""


def script_calls(script: Any, kinds: tuple[str, ...]) -> Iterator[tuple[str, list[Any]]]:
    """A script's calls of some kernels. An argument that is not a constant is `...`."""
    is_module = isinstance(script, nn.Module)
    for code in map(script._c._get_method, script._c._method_names()) if is_module else [script]:
        graph = code.inlined_graph  # a copy
        _fold_constants(graph)
        for kind in kinds:
            for node in graph.findAllNodes(kind):
                constant = [value.node().kind() == "prim::Constant" for value in node.inputs()]
                pairs = zip(node.inputs(), constant, strict=True)
                yield kind, [value.toIValue() if known else ... for value, known in pairs]


# Traces for patches and receptive fields.

_wrapper_subclass = _optional("Tensor._make_wrapper_subclass")


def without_storage(kind: Any, shape: torch.Size, dtype: torch.dtype, device: torch.device) -> Any:
    """A tensor subclass with a shape and no data. A meta tensor could not name its device."""
    return _wrapper_subclass(
        kind, shape, dtype=dtype, device=device, requires_grad=dtype.is_floating_point
    )


# Sharded weights. A stand-in has a weight's shape and no memory, which no public constructor gives,
# and FSDP has no public way to read a module's policy back.


def without_memory(kind: Any, like: Tensor, device: torch.device) -> Any:
    """An instance of a subclass with `__torch_dispatch__`, laid out as `like` is."""
    return _wrapper_subclass(
        kind, like.shape, like.stride(), like.storage_offset(), dtype=like.dtype, device=device
    )


as_view: Callable[..., Any] = _optional("utils._python_dispatch.return_and_correct_aliasing")
"""`(func, args, kwargs, result)`: give such a result the storage of the tensor that it views."""


def precision_policy(sharded: Any) -> Any:
    """The `mp_policy` that `fully_shard` was given for a module."""
    return sharded._get_fsdp_state()._mp_policy


# Layers.

weight_norm: Callable[..., Tensor] = _optional("_weight_norm")
"""The kernel behind both kinds of `weight_norm`. It has no batching rule."""

onednn_linear = _look_up("ops.mkldnn._linear_pointwise")
"""oneDNN's float32 `(x, weight, bias, "none", [], "")`, or None. Public products go to MKL."""

pack_sequences: Callable[..., Any] = _optional("_pack_padded_sequence")
"""The kernel behind `pack_padded_sequence`, whose result has no axis for the sample."""

to_copy: Callable[..., Tensor] = _optional("ops.aten._to_copy.default")
"""The kernel behind `Tensor.to` and autocast, which a gathered weight must put off."""

cdist_backward: Callable[..., Tensor] = _optional("ops.aten._cdist_backward")
"""The gradient of `cdist`, which forward mode must follow at the norms' kinks too."""


def saved_by_cdist(node: Any) -> tuple[Tensor, Tensor, float, Tensor]:
    """What a `cdist` node holds: both sets of points, the norm's order, and the distances."""
    return node._saved_x1, node._saved_x2, node._saved_p, node._saved_result


def saved_by_log_softmax(node: Any) -> tuple[Tensor, int]:
    """The result and the axis that a `log_softmax` node holds, for its closed-form curvature."""
    axis = node._saved_dim  # unsigned, so a negative one has wrapped around
    return node._saved_result, axis - 2**64 * (axis >= 2**63)


cond: Callable[..., Any] = _optional("ops.higher_order.cond")
"""What a mode sees of `torch.cond`."""


def parametrization_cache() -> dict[Any, Any]:
    """What `parametrize.cached()` holds: weights computed from other parameters than ours."""
    return getattr(nn.utils.parametrize, "_cache", {})


def pass_for_parameter(tensor: Tensor) -> None:
    """Make `isinstance(tensor, nn.Parameter)` true, as torch does for tensor subclasses."""
    vars(tensor)["_is_param"] = True
