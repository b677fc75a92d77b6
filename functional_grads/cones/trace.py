"""Recording a function's operations without running them, for as long as that is exact.

An operation with a footprint becomes a node. Any other gets real tensors: the nodes so far are
computed, and what the function does with the results is ordinary autograd, from leaves that we
call the frontier. Where that would change the function's meaning, as when it writes to a copy and
reads the original, the trace gives up.
"""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn

from .. import torch_private, trees
from ..errors import Unsupported, mark
from ..interpreter import DefaultAutogradMode, innermost
from ..interpreter.graph import survey
from ..ops import FOOTPRINTS, Step, functions, name_of, writes
from ..ops.pointwise import as_autocast
from .cone import Node, call, compute

_EXPORTS = frozenset(functions("numpy __array__ __dlpack__ data_ptr untyped_storage"))
_ABOUT_AUTOGRAD = frozenset(
    [
        *functions(
            "register_hook retain_grad backward detach_ requires_grad_ is_leaf grad grad_fn"
        ),
        Tensor.data.__set__,  # type: ignore[attr-defined]
        torch.autograd.grad,
        torch.autograd.backward,
    ]
)
_GLOBAL = ("group_norm", "instance_norm", "batch_norm", "fft_", "lstm", "gru", "rnn_")
_ORDER_STATISTICS = ("sort", "topk", "median", "kthvalue", "quantile")
_DATA = Tensor.data.__get__  # type: ignore[attr-defined]
DECLINED = (TypeError, IndexError, ValueError, RuntimeError)
"""How a rule meets a call that it does not know: a spelling that its signature lacks, an axis that
is not there, an option that it rejects, or torch's refusal of a stand-in."""


class Crossing(NamedTuple):
    """Where gradients pass from ordinary autograd to the trace."""

    node: Node
    leaf: Tensor
    operation: str
    is_global: bool
    """Whether the operation is known to be global, and not just without a footprint."""


def is_global(func: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    """Whether an operation with no footprint is known to mix whole images."""
    if (name := name_of(func)) in _ORDER_STATISTICS:  # unless it runs over the channels
        place = 1 if name in ("sort", "median") else 2
        return (args[place] if len(args) > place else kwargs.get("dim")) != 1
    return name.startswith(_GLOBAL)


class Trace:
    """`with Trace(x) as trace: out = fn(trace.input())`.

    Args:
        x: The tensor whose uses are recorded.
        weights: The constants that are differentiated.
        live: Whether `x` is.
    """

    def __init__(self, x: Tensor, weights: Collection[Tensor] = (), live: bool = True) -> None:
        self.nodes: list[Node] = []
        self.frontier: list[Crossing] = []
        self.failure: str | None = None
        self.constants = Constants(x)
        self._made: list[weakref.ref[Traced]] = []
        self._exported: list[tuple[Tensor, Tensor]] = []
        self._exposed: list[Tensor] = []
        self.root = Node.of(x.detach(), live)
        self.weights = {id(weight): weight for weight in weights}
        self.open = True
        """Whether the function is still running."""
        self.operation: str | None = None
        """The function's own call that is being recorded, perhaps as several simpler ones."""
        self._is_global = False
        self._level = torch_private.transform_level()
        self._autocast_kind = "cpu" if x.device.type == "meta" else x.device.type

    def __enter__(self) -> Any:
        if (context := innermost()) is not None:
            context.trace = self
        return self

    def __exit__(self, *_: object) -> None:
        self.open = False
        if (context := innermost()) is not None:
            context.trace = None

    def input(self) -> Tensor:
        return self._new(self.root, Storage())

    def autocasts(self) -> bool:
        return torch.is_autocast_enabled(self._autocast_kind)

    # What a subclass may decide

    def met_function(self, name: str) -> None:
        """Called when a custom `autograd.Function` has taken a traced tensor."""
        self.give_up(f"`{name}` has a backward of its own")

    def fill(self, wanted: Collection[Node], operation: str) -> None:
        """Compute the `wanted` nodes at full size, since `operation` needs real values."""
        compute(self.nodes, wanted)

    def bypassed(self, func: Any, args: Any) -> Any:
        """Called for a kernel that met a traced tensor without passing through Python."""
        self.give_up(f"`{func}` is called from outside Python, by a script, a hook or a transform")

    def check_context(self, func: Callable[..., Any]) -> None:
        if torch_private.packs_saved_tensors():
            self.give_up("the function runs under `saved_tensors_hooks`")
        if func in _ABOUT_AUTOGRAD or torch_private.transform_level() != self._level:
            self.give_up(f"the function uses autograd itself, through `{name_of(func)}`")

    def step_for(self, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        rule = FOOTPRINTS.get(func)
        try:
            return None if rule is None else rule(func, *args, **kwargs)
        except DECLINED:  # the real operation will raise the real error, if there is one
            return None
        except (KeyError, ArithmeticError) as error:
            Trace.run_real(self, func, args, kwargs)  # If torch takes them, the bug is ours.
            mark(error, "final")
            raise

    def unknown_step(self, func: Callable[..., Any], args: Any, kwargs: Any) -> Step | None:
        """A step for an operation with no footprint; None runs it on real values."""
        return None

    def tracks_gradients(self) -> bool:
        return torch.is_grad_enabled()

    def carries_gradients(self, dtype: torch.dtype) -> bool:
        return dtype.is_floating_point or dtype.is_complex

    def accepts(self, node: Node) -> bool:
        """Whether to record a node. If not, its operation runs on real values."""
        return True

    # Recording operations

    def apply(self, func: Any, args: Any, kwargs: dict[str, Any], tensors: list[Tensor]) -> Any:
        """An operation on `tensors`, of which some are traced."""
        outer = self.operation
        self.operation = outer or name_of(func).removeprefix("Tensor.")
        try:
            if not (self.autocasts() and func in FOOTPRINTS):
                return self._apply(func, args, kwargs, tensors)
            try:
                args, kwargs = with_casts(func, args, kwargs, self._autocast_kind)
            except DECLINED:
                self.check_context(func)
                return self.run_real(func, args, kwargs)
            with torch.autocast(self._autocast_kind, enabled=False):
                return self._apply(func, args, kwargs, trees.operands((args, kwargs)))
        finally:
            self.operation = outer

    def _apply(self, func: Any, args: Any, kwargs: dict[str, Any], tensors: list[Tensor]) -> Any:
        asks_for_grad = func is Tensor.requires_grad_ and all([*args[1:], *kwargs.values()])
        if asks_for_grad and args[0].requires_grad:
            return args[0]
        traced = [tensor for tensor in tensors if type(tensor) is Traced]
        if any(tensor.owner is not self for tensor in traced):
            self.give_up("the function takes patch gradients itself")
        current = None not in [self.node_of(tensor) for tensor in traced]
        self.check_context(func)
        if func == _DATA:
            traced[0].memory.raw = True
        step = self.step_for(func, args, kwargs)
        if isinstance(step, Step):
            if current and (result := self.record(step, func, args, kwargs, tensors)) is not None:
                return result
        elif step is not None:
            return step
        written = set(map(id, writes(func, args, kwargs)))
        fixed = [t for t in traced if not t.requires_grad and id(t) not in written]
        if func in FOOTPRINTS and 0 < len(fixed) < len(traced):
            # Statistics or weights that the function detached from its input are just constants.
            real = {id(tensor): self.real(tensor, self.operation or "") for tensor in fixed}
            args, kwargs = trees.map_operands(lambda t: real.get(id(t), t), (args, kwargs), Traced)
            return func(*args, **kwargs)
        step = self.unknown_step(func, args, kwargs) if current else None
        result = None if step is None else self.record(step, func, args, kwargs, tensors)
        return self.run_real(func, args, kwargs) if result is None else result

    def record(
        self, step: Step, func: Any, args: Any, kwargs: dict[str, Any], tensors: list[Tensor]
    ) -> Tensor | None:
        operands, step.operands = step.operands, ()
        traced = [operand for operand in operands if type(operand) is Traced]
        constants = [tensor for tensor in tensors if type(tensor) is not Traced]
        if len(traced) + len(constants) != len(tensors) or not all(
            map(self.is_constant, constants)
        ):
            return None
        is_complex = step.dtype.is_complex or any(own.dtype.is_complex for own in operands)
        if (is_complex and not step.takes_complex) or not step.shape.numel():
            return None
        inputs = [
            t.node if type(t) is Traced else Node.of(t, id(t) in self.weights) for t in operands
        ]
        fed = any([node.live for node in inputs] + [id(t) in self.weights for t in constants])
        tracked, first = self.tracks_gradients(), operands[0]
        in_place = bool(writes(func, args, kwargs))
        live = fed and tracked and self.carries_gradients(step.dtype) and not step.detaches
        keeps_history = in_place or (step.view and not step.detaches and step.shape == first.shape)
        if keeps_history and inputs[0].live and not tracked:
            return None
        if in_place and not (
            type(first) is Traced
            and first is args[0]
            and not first.memory.exposed
            and (first.shape, first.dtype) == (step.shape, step.dtype)
        ):
            return None
        made = (func, *trees.map_operands(lambda tensor: tensor.node, (args, kwargs), Traced))
        node = Node(
            step.shape, step.dtype, self.root.device, live, None, step, inputs, made, in_place
        )
        node.name = self.operation or name_of(func)
        if not self.accepts(node):
            return None
        self.nodes.append(node)
        for tensor in constants:
            self.constants.add(tensor)
        if not in_place:
            return self._new(node, traced[0].memory if step.view else Storage())
        target = traced[0]
        target.memory.writes += 1
        target.memory.copies.clear()
        target.node, target.writes, target.copy = node, target.memory.writes, None
        return target

    def is_constant(self, tensor: Tensor) -> bool:
        if type(tensor) not in (Tensor, torch.nn.Parameter) or tensor.layout != torch.strided:
            return False
        return tensor.grad_fn is None or not self.crossings([tensor])

    def _new(self, node: Node, memory: Storage) -> Traced:
        tensor = Traced(self, node, memory)
        self._made.append(weakref.ref(tensor))
        return tensor

    # Real values, and the copies of them that the function is given

    def before_write(self, target: Tensor) -> None:
        """Autograd does not see a write through `.data`, and its backward pass reads the result."""
        if type(target) is Traced:
            if target.memory.raw:
                self.give_up("the function writes to an activation through `.data`")
            return
        self.constants.before_write(target)
        for copy in self._exposed:
            if torch_private.storage_id(copy) == torch_private.storage_id(target):
                torch.autograd.graph.increment_version(copy)

    def give_up(self, reason: str) -> NoReturn:
        self.failure = self.failure or reason  # remembered, since the function may catch anything
        raise Unsupported(self.failure)

    def verify(self) -> None:
        """Once the function has returned: check that nothing went behind the trace's back."""
        if self.failure is not None:
            self.give_up(self.failure)
        if not self.constants.unchanged():
            self.give_up("the function writes to a tensor that it has already used")
        if not all(torch.equal(copy, value) for copy, value in self._exported):
            self.give_up("the function writes to an activation from outside torch")

    def node_of(self, tensor: Tensor) -> Node | None:
        """The node that holds a tensor's present value; None if it has real values of its own."""
        if type(tensor) is not Traced or tensor.owner is not self:
            return None
        if (function := tensor.grad_fn) is not None:
            self.met_function(function.name().removesuffix("Backward"))
        if not tensor.memory.copies and tensor.writes == tensor.memory.writes:
            return tensor.node
        written = [copy for copy in tensor.memory.copies if torch_private.version_of(copy)]
        if tensor.writes != tensor.memory.writes or any(c is not tensor.copy for c in written):
            self.give_up("the function reads a tensor after writing to a view of it")
        return None if written else tensor.node

    def resolved(self, tensor: Tensor) -> Node | Tensor:
        """One of the function's results: a node, or a real tensor."""
        node = self.node_of(tensor)
        if node is not None:
            return node
        return tensor.copy if type(tensor) is Traced and tensor.copy is not None else tensor

    def crossings(self, tensors: Iterable[Tensor]) -> list[Crossing]:
        """The part of the frontier that some real tensors depend on."""
        leaves = [crossing.leaf for crossing in self.frontier]
        found = survey(tensors, leaves)
        if any(type(end) is Traced and end.owner is self for end in found.closed):
            name = found.functions[-1].__name__ if found.functions else "a custom function"
            self.give_up(f"`{name}` has a backward of its own")
        return [crossing for crossing in self.frontier if id(crossing.leaf) in found.reached]

    def held(self) -> list[Traced]:
        """The traced tensors that the function still holds."""
        tensors = [tensor for ref in self._made if (tensor := ref()) is not None]
        self._made = [weakref.ref(tensor) for tensor in tensors]
        return [tensor for tensor in tensors if tensor.writes == tensor.memory.writes]

    def real(self, tensor: Traced, operation: str) -> Tensor:
        """A copy of a traced tensor's values, for the function to do with as it likes."""
        if tensor.copy is None:
            with DefaultAutogradMode():
                if tensor.node.value is None:
                    self.verify()
                    self.fill({other.node for other in self.held()}, operation)
                value = tensor.node.value
                assert value is not None
                if (
                    tensor.node.live
                    and Trace.carries_gradients(self, value.dtype)
                    and not value.requires_grad
                ):
                    value = value.detach().requires_grad_()
                    self.frontier.append(Crossing(tensor.node, value, operation, self._is_global))
                tensor.copy = (value if tensor.node.live else value.detach()).clone()
            tensor.memory.copies.append(tensor.copy)
        return tensor.copy

    def run_real(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Run an operation on real values, and note which of them it lets the function hold."""
        name, self._is_global = self.operation or name_of(func), is_global(func, args, kwargs)
        traced = [tensor for tensor in trees.operands((args, kwargs)) if type(tensor) is Traced]
        args, kwargs = trees.map_operands(lambda t: self.real(t, name), (args, kwargs), Traced)
        result = call(func, args, kwargs)
        storages = [torch_private.storage_id(output) for output in trees.operands(result)]
        for tensor in traced:
            copy = self.real(tensor, name)
            if copy.shape != tensor.shape:
                self.give_up(f"`{name}` changes a tensor's shape in place")
            if func in _EXPORTS and tensor.node.value is not None:
                self._exported.append((copy, tensor.node.value))
            if result is copy:  # so that hooks and later writes still come through us
                return tensor
            if func in _EXPORTS or torch_private.storage_id(copy) in storages:
                tensor.memory.exposed = True
                self._exposed.append(copy)
        return result

    def afterwards(self, tensor: Traced) -> Tensor:
        """The values of a traced tensor that outlived the call."""
        if tensor.copy is None:
            if tensor.writes != tensor.memory.writes or not self.constants.unchanged():
                raise RuntimeError(
                    "This activation was kept from inside a patch or receptive-field transform, "
                    "which never computed it, and its inputs have changed since. Return it with "
                    "has_aux=True, or take it from an ordinary call of the model."
                )
            with DefaultAutogradMode():
                compute(self.nodes, [tensor.node])
            tensor.copy = tensor.node.value
        assert tensor.copy is not None
        tensor.copy = tensor.copy.detach()
        return tensor.copy


# The tensors of a trace: stand-ins with a shape and no values, and the real ones beside them.


@dataclass(eq=False)
class Storage:
    """The memory that a traced tensor would share with its views."""

    writes: int = 0
    copies: list[Tensor] = field(default_factory=list)
    """Real copies of these tensors, which operations with no footprint were given."""
    exposed: bool = False
    """Whether the function holds a view of one of the copies."""
    raw: bool = False
    """Whether the function has asked for `.data`."""


class Traced(Tensor):
    """Stands for the value of `node` while the user's function runs.

    It has no storage, so code that goes around `__torch_function__` (TorchScript, a C++
    extension) ends in `__torch_dispatch__` and never reads garbage. To autograd it is a leaf
    that requires grad, so a custom `autograd.Function` that takes it leaves a mark in the graph.
    """

    is_traced = True
    owner: Trace
    node: Node
    memory: Storage
    writes: int
    """The writes to `memory` that `node` accounts for."""
    copy: Tensor | None

    def __new__(cls, owner: Trace, node: Node, memory: Storage) -> Traced:
        self = torch_private.without_storage(cls, node.shape, node.dtype, node.device)
        self.owner, self.node, self.memory = owner, node, memory
        self.writes, self.copy = memory.writes, None
        return self

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _METADATA:
            with torch_private.without_function_modes():
                return func(*args, **kwargs)
        tensors = trees.operands((args, kwargs))
        traced = [tensor for tensor in tensors if type(tensor) is Traced]
        if any(not tensor.owner.open for tensor in traced):  # kept by a hook, say, and used later
            args, kwargs = trees.map_operands(_afterwards, (args, kwargs), Traced)
            return func(*args, **kwargs)
        if not traced:
            return NotImplemented
        return traced[0].owner.apply(func, args, kwargs, tensors)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        traced = [tensor for tensor in trees.operands((args, kwargs)) if type(tensor) is Traced]
        if all(not tensor.owner.open for tensor in traced):
            args, kwargs = trees.map_operands(_afterwards, (args, kwargs or {}), Traced)
            return func(*args, **kwargs)
        return traced[0].owner.bypassed(func, args)

    # The commonest questions skip the dispatch.

    @property
    def shape(self) -> torch.Size:  # type: ignore[override]
        return self.node.shape

    @property
    def ndim(self) -> int:  # type: ignore[override]
        return len(self.node.shape)

    @property
    def dtype(self) -> torch.dtype:  # type: ignore[override]
        return self.node.dtype

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        return self.node.device

    @property
    def requires_grad(self) -> bool:
        # `FlopCounterMode` hooks whatever requires grad, only to name the module that is running.
        if _caller() == "torch.utils.module_tracker":
            return False
        return self.node.live if self.copy is None else self.copy.requires_grad

    @requires_grad.setter
    def requires_grad(self, flag: bool) -> None:
        self.requires_grad_(flag)

    @property
    def grad_fn(self) -> Any:  # type: ignore[override]
        """A recorded result has none, and a function that asks might act on that."""
        recorded = self.owner.open and self.node.live and self.node.step is not None
        if recorded and _caller().partition(".")[0] != __name__.partition(".")[0]:
            self.owner.check_context(_GRAD_FN)
        with torch_private.without_function_modes():
            return _GRAD_FN(self)

    def dim(self) -> int:
        return len(self.node.shape)


def _caller() -> str:
    """The module whose code is reading one of a traced tensor's properties."""
    return sys._getframe(2).f_globals.get("__name__", "")


def _afterwards(tensor: Traced) -> Tensor:
    return tensor if tensor.owner.open else tensor.owner.afterwards(tensor)


_GRAD_FN = Tensor.grad_fn.__get__  # type: ignore[union-attr]
_METADATA = frozenset(
    functions(
        "shape dtype device ndim layout grad_fn output_nr itemsize is_cuda is_cpu is_mps is_meta "
        "is_nested is_sparse is_quantized is_mkldnn size dim numel nelement __len__ __hash__ "
        "is_floating_point is_complex element_size get_device is_inference"
    )
)


class Constants:
    """The real tensors that a trace has used. Nodes read them later, so they must not change."""

    def __init__(self, x: Tensor) -> None:
        self._versions = {id(x): (x, torch_private.version_of(x))}
        self._storages = {torch_private.storage_id(x)}
        self._copies: dict[int, Tensor | None] = {}
        """NumPy writes without a trace, so memory that it can reach is compared."""
        self._changed = False

    def tensors(self) -> list[Tensor]:
        return [tensor for tensor, _ in self._versions.values()]

    def add(self, tensor: Tensor) -> None:
        if id(tensor) in self._copies:
            self._changed |= not self._as_copied(id(tensor))
        elif id(tensor) not in self._versions:
            self._versions[id(tensor)] = tensor, torch_private.version_of(tensor)
            self._storages.add(torch_private.storage_id(tensor))
            if tensor.is_cpu and not isinstance(tensor, nn.Parameter):
                self._copies[id(tensor)] = (
                    tensor.detach().clone() if torch_private.is_lent(tensor) else None
                )

    def before_write(self, target: Tensor) -> None:
        """A write through `.data` moves no version counter of ours."""
        storage = torch_private.storage_id(target)
        self._changed |= bool(storage) and storage in self._storages

    def unchanged(self) -> bool:
        with torch_private.without_function_modes():
            same = all(torch_private.version_of(t) == seen for t, seen in self._versions.values())
            return same and not self._changed and all(map(self._as_copied, self._copies))

    def _as_copied(self, key: int) -> bool:
        tensor, copy = self._versions[key][0], self._copies[key]
        if copy is None:
            return not torch_private.is_lent(tensor)
        return torch.allclose(tensor, copy, rtol=0, atol=0, equal_nan=True)


# Autocast as explicit casts, which have a footprint. Its rules are asked of torch, not listed.


def _on_meta(seen: list[Any], device: str, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Run a kernel on the meta device only, and note it with its results' dtypes."""
    kwargs = {**kwargs, "device": "meta"} if "device" in kwargs else kwargs
    args, kwargs = trees.map_operands(lambda t: _blank(t, "meta"), (args, kwargs))
    result = op(*args, **kwargs)
    seen.append((op, [tensor.dtype for tensor in trees.operands(result)]))
    return trees.map_operands(lambda tensor: _blank(tensor, device), result)


def with_casts(func: Any, args: Any, kwargs: dict[str, Any], device: str) -> tuple[Any, Any]:
    """Arguments on which `func` gives without autocast what it now gives on these.

    Raises:
        RuntimeError: Autocast changes the operation, and its result does not show how.
    """
    runs = []
    for enabled in (True, False):
        given = trees.map_operands(lambda tensor: _blank(tensor, device), (args, kwargs))
        result, casting = None, torch.autocast(device, enabled=enabled, cache_enabled=False)
        kernels = torch_private.OnKernels(partial(_on_meta, seen := list[Any](), device))
        with torch.no_grad(), casting, kernels, suppress(RuntimeError, TypeError):
            result = func(*given[0], **given[1])
        runs.append((seen, result))
    (cast, result), (plain, _) = runs
    if cast == plain:
        return args, kwargs
    dtype = next((tensor.dtype.to_real() for tensor in trees.operands(result)), None)
    if dtype is None or not dtype.is_floating_point:
        raise RuntimeError("the result has no floating-point dtype")
    return as_autocast((args, kwargs), dtype)


def _blank(tensor: Tensor, device: str) -> Tensor:
    if device == "meta":
        return torch.empty(tensor.shape, dtype=tensor.dtype, device=device)
    return torch.zeros((), dtype=tensor.dtype, device=device).expand(tensor.shape)
