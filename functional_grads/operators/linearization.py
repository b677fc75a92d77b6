"""One evaluation of the function, and the products that its autograd graph gives."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Literal, TypeVar

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from .. import torch_private, trees
from ..engine.call import Call, Route, under_transform
from ..engine.passes import Evaluation, Pass
from ..engine.recompute import has_derivatives
from ..errors import Unsupported, is_out_of_memory
from ..forward.pushforward import Pushforward
from ..interpreter.graph import survey
from ..routes.loop import Loop
from ..rows import Layout
from .operator import Space

T = TypeVar("T")
Kind = Literal["jacobian", "hessian", "gauss_newton"]
Stacks = list[Tensor]
"""`k` vectors, as a `(k, *shape)` tensor for each leaf."""


@dataclass(frozen=True, eq=False, kw_only=True)
class OperatorCall(Call):
    """A call whose outputs are the tensors that a Jacobian is of, and then any loss."""

    kind: Kind

    @cached_property
    def layout(self) -> Layout:
        return self.layout_of([])  # an operator makes no rows

    def reference(self) -> Route:
        return Loop(self)

    def routes(self, *_: Any, **__: Any) -> list[Route]:
        return [self.reference()]

    def outputs(self, result: Any) -> list[Tensor]:
        if self.kind == "hessian":
            return [self._scalar(result, "result")]
        losses = []
        if self.kind == "gauss_newton":
            if not isinstance(result, (tuple, list)) or len(result) != 2:
                found = f"`fn` returned a {type(result).__name__}, and not a pair."
                self.refuse(TypeError, f"{found} Return (loss, output), such as the logits.")
            losses, result = [self._scalar(result[0], "loss")], result[1]
        elif self.findings.outputs is None:
            self.findings.outputs = trees.flatten(result)
        if not (outputs := list(filter(has_derivatives, trees.tensors(result)))):
            found = f"the output of `fn`, a {type(result).__name__}, has no floating-point tensor."
            self.refuse(TypeError, f"{found} Return one, or a tree of them.")
        return outputs + losses

    def _scalar(self, value: Any, name: str) -> Tensor:
        if isinstance(value, Tensor) and value.numel() == 1 and value.is_floating_point():
            return value
        kind, found = TypeError, type(value).__name__
        if isinstance(value, Tensor):
            kind, found = ValueError, f"{value.dtype} tensor of the shape {tuple(value.shape)}"  # type: ignore[assignment]
        self.refuse(kind, f"the {name} of `fn` is a {found}. Return one scalar: a sum or a mean.")


class Linearization:
    """The Jacobian `J` of `ends` for `leaves`. For a Hessian, the ends are the loss's gradient.

    `J v` is the transpose of the backward pass (`Pushforward`). Where a hook or a custom backward
    is not shown to be linear, `J` is made row by row, which is what reverse mode means by it.

    Args:
        create_graph: The products will be differentiated. The backward pass is taken to be linear.
    """

    def __init__(
        self, forward: Evaluation, leaves: Sequence[Tensor], outputs: Stacks, create_graph: bool
    ) -> None:
        self.forward, self.leaves, self.outputs = forward, list(leaves), outputs
        self.call: Any = forward.call
        self.create_graph, self.has_backward_code = (
            create_graph,
            forward.context.has_backward_code(),
        )
        self.found = survey(outputs, leaves)
        # `vmap` of the backward pass is wrong for cdist, and fails for a few other kernels.
        self.vectorised = not (self.found.distances or self.call.flags.only_plainly)
        self.matrix: Tensor | None = None

    @staticmethod
    def of(call: OperatorCall) -> Linearization:
        """An evaluation for products that have no graph."""
        if call.kind != "hessian":
            try:  # fused attention and recurrent kernels have no transpose
                forward = Pass(call, [0], vmap_safe=True)
            except Unsupported:
                forward = Pass(call, [0])
        else:
            detached = call.with_inputs([tensor.detach() for tensor in call.inputs])
            forward = Pass(detached, [0], create_graph=True)
            call.findings.close_over(forward.found.closed)
            call.findings.reached |= detached.findings.reached
        return Linearization(forward, forward.leaves, forward.outputs, False)

    @staticmethod
    def differentiable(call: OperatorCall, work: Callable[[Linearization], T]) -> T:
        """`work` of an evaluation whose products have their graph."""
        forward = Evaluation(call, [0], create_graph=True)

        def on(*leaves: Tensor) -> tuple[Tensor, T]:
            outputs, _ = forward(*leaves)
            forward.survey(outputs, leaves)
            return torch.zeros(()), work(Linearization(forward, leaves, outputs, True))

        if under_transform():  # there, autograd follows only the inside of another transform
            return torch.func.vjp(on, *forward.primals, has_aux=True)[2]  # type: ignore[misc]
        with forward.open_context(None):
            return on(*forward.leaves_for_autograd())[1]

    def prepare(self) -> None:
        """Do the work that all products share."""
        with self.forward.context:
            if self.call.kind == "gauss_newton":
                self._slopes  # noqa: B018
            if self.call.kind != "hessian" or self.has_backward_code:
                self._pushforward  # noqa: B018
            else:
                self.ends  # noqa: B018

    def product(self, vectors: Stacks, transposed: bool) -> Stacks:
        kind = self.call.kind
        with self.forward.context:
            if kind == "gauss_newton":
                return self._pull(self._loss_hessian(self._push(vectors)))
            symmetric = kind == "hessian" and not self.has_backward_code
            return self._pull(vectors) if transposed or symmetric else self._push(vectors)

    @cached_property
    def ends(self) -> Stacks:
        if self.call.kind != "hessian":
            return self.outputs[:-1] if self.call.kind == "gauss_newton" else self.outputs
        return self._gradient(self.leaves)

    def _push(self, vectors: Stacks) -> Stacks:
        """`J v`."""
        if self.create_graph:  # Jᵀu is linear in u, so its derivative at any u is the transpose
            seeds = [end.clone() for end in self.ends]
            with self._twice_differentiable(self.ends, self.leaves):
                grads = _vjp(self.ends, self.leaves, seeds, True)
            return self._vjps(grads, seeds, vectors)
        if self._pushforward is not None and self.matrix is None:
            with self._or_rows():
                return self._pushforward(vectors)
        assert self.matrix is not None
        flat = Space(self.leaves).joined(vectors).to(self.matrix)
        return Space(self.ends).split(flat @ self.matrix.T)

    def _pull(self, vectors: Stacks) -> Stacks:
        """`Jᵀ u`."""
        if self.create_graph:
            self.found.require_twice_differentiable()
        elif self.has_backward_code:
            self._pushforward  # noqa: B018 (it shows that the backward pass is linear)
        if self.matrix is None:
            return self._vjps(self.ends, self.leaves, vectors)
        flat = Space(self.ends).joined(vectors).to(self.matrix)
        return Space(self.leaves).split(flat @ self.matrix)

    def _loss_hessian(self, vectors: Stacks) -> Stacks:
        """`(∂²loss/∂output²) u`."""
        slopes = self._slopes
        with _without_hooks(self.ends):
            return self._vjps(slopes, self.ends, vectors)

    @cached_property
    def _slopes(self) -> Stacks:
        """`∂loss/∂output`, with its graph."""
        ends, loss = self.ends, self.outputs[-1]
        others = ((end, ends[:n] + ends[n + 1 :]) for n, end in enumerate(ends))
        if len(ends) > 1 and any(survey([end], rest).reached for end, rest in others):
            found = "one tensor of the output is computed from another, so it would count twice."
            self.call.refuse(ValueError, f"{found} Return only those that the loss takes.")
        if self.found.reached and not survey([loss], ends).reached:
            found = "the loss is not computed from the output that `fn` returns."
            remedy = "Return the very tensor that goes into the loss, and no view or copy of it."
            self.call.refuse(ValueError, f"{found} {remedy}")
        with _without_hooks(ends):
            return self._gradient(ends)

    def _gradient(self, inputs: Stacks) -> Stacks:
        """The loss's gradient, with its graph."""
        loss = self.outputs[-1]
        seed = torch.ones_like(loss)
        if self.found.functions and not under_transform():
            seed.requires_grad_()  # so that it shows if the last of them drops the graph
        with self._twice_differentiable([loss], inputs):
            return _vjp([loss], inputs, [seed], True)

    @contextmanager
    def _twice_differentiable(self, outputs: Stacks, inputs: Stacks) -> Iterator[None]:
        """A block that refuses a custom backward whose second derivative autograd would drop."""

        def check(name: str, made: Any, given: Any) -> None:
            lost = [grad for grad in made if grad is not None and not grad.requires_grad]
            followed = any(grad is not None and grad.requires_grad for grad in given)
            if followed and any(under_transform() or grad.any() for grad in lost):
                found = f"`{name}` computes its gradient with no graph, so it has no derivative."
                self.call.refuse(RuntimeError, f"{found} Write it with torch's operations.")

        with ExitStack() as hooks:
            between = survey(outputs, inputs)
            between.require_twice_differentiable()
            for node in filter(None, between.nodes):
                if isinstance(node, BackwardCFunction):
                    hooks.enter_context(node.register_hook(partial(check, node.name())))
                elif node.name() == "LogSoftmaxBackward0" and not self.create_graph:
                    hooks.enter_context(node.register_hook(partial(_through_softmax, node)))
            yield

    @cached_property
    def _pushforward(self) -> Pushforward | None:
        ends = self.ends
        with self._or_rows():
            found = Pushforward(ends, self.leaves)
            if any(leaf.grad is not None for leaf in self.leaves):
                raise Unsupported("a custom backward calls `backward` itself")
            return found
        return None

    @contextmanager
    def _or_rows(self) -> Iterator[None]:
        """If the block cannot transpose the backward pass, it ends quietly, with `matrix` made."""
        try:
            yield
        except (Unsupported, RuntimeError) as error:
            if is_out_of_memory(error):
                raise
            reason = str(error).strip().partition("\n")[0].rstrip(".")
            self.matrix = self._rows()
            if not self.call.findings.warned:
                self.call.findings.warned, settings = True, self.call.settings
                settings.warn(f"{settings.owner} makes every row, which is slow: {reason}.")

    def _rows(self) -> Tensor:
        rows, columns = Space(self.ends), Space(self.leaves)
        self.call.budget.require_result(rows.size * columns.size * columns.dtype.itemsize)
        matrix = torch.empty(rows.size, columns.size, dtype=columns.dtype, device=columns.device)
        for number, row in enumerate(matrix):
            unit = matrix.new_zeros(1, rows.size)
            unit[0, number] = 1
            for leaf in self.leaves:
                leaf.grad = None
            seeds = [seed[0] for seed in rows.split(unit)]
            pairs = zip(_vjp(self.ends, self.leaves, seeds, False), self.leaves, strict=True)
            # A custom backward may run a backward pass of its own, which fills `.grad`.
            grads = [grad if leaf.grad is None else grad + leaf.grad for grad, leaf in pairs]
            row.copy_(columns.joined([grad[None] for grad in grads])[0])
        return matrix

    def _vjps(self, outputs: Stacks, inputs: Stacks, vectors: Stacks) -> Stacks:
        """A backward pass for each vector, under `vmap` if they allow it."""

        def one(*seeds: Tensor) -> Stacks:
            return _vjp(outputs, inputs, seeds, self.create_graph)

        if len(vectors[0]) == 1:
            return [grad[None] for grad in one(*(stack[0] for stack in vectors))]
        if self.vectorised:
            try:
                return torch.func.vmap(one)(*vectors)
            except (Unsupported, RuntimeError) as error:
                if is_out_of_memory(error):
                    raise
                self.vectorised = False
        return [torch.stack(grads) for grads in zip(*map(one, *vectors), strict=True)]


def _through_softmax(node: Any, made: Any, given: Any) -> Any:
    """The gradient of `log_softmax`, in a form whose own derivative takes a quarter of the time."""
    if made[0] is None:
        return None
    (result, axis), grad = torch_private.saved_by_log_softmax(node), given[0]
    return ((grad + result.softmax(axis) * -grad.sum(axis, keepdim=True)).to(made[0].dtype),)


def _vjp(outputs: Stacks, inputs: Stacks, seeds: Sequence[Tensor], create_graph: bool) -> Stacks:
    """The gradients of `Σ ⟨seed, output⟩`, dense, with zeros where there is none."""
    live = [(y, seed) for y, seed in zip(outputs, seeds, strict=True) if y.requires_grad]
    wanted, grads = [x for x in inputs if x.requires_grad], {}
    if live and wanted:
        ys, us = zip(*live, strict=True)
        options: Any = {"retain_graph": True, "create_graph": create_graph, "allow_unused": True}
        found = torch.autograd.grad(ys, wanted, us, **options)
        pairs = ((x, g) for x, g in zip(wanted, found, strict=True) if g is not None)
        grads = {id(x): g if g.layout == torch.strided else g.to_dense() for x, g in pairs}
    return [grads[id(x)] if id(x) in grads else torch.zeros_like(x) for x in inputs]


@contextmanager
def _without_hooks(outputs: Stacks) -> Iterator[None]:
    """A hook on an output belongs to `J`, and must not act on the loss's derivatives as well."""
    handles = [output.register_hook(Tensor.clone) for output in outputs if output.requires_grad]
    hooks: list[Any] = [handle.hooks_dict_ref() for handle in handles]
    for handle in handles:
        handle.remove()
    before = [dict(own) for own in hooks]
    try:
        for own in hooks:
            own.clear()
        yield
    finally:
        for own, kept in zip(hooks, before, strict=True):
            own.update(kept)
