"""The products of a Jacobian or a curvature at some arguments, summed over any batches.

A lone evaluation is kept while it fits the budget. Otherwise each product evaluates the function
again, as it was: with the same draws, and with a check that nothing has changed.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from .. import torch_private, trees
from ..datasets.batches import Batches
from ..datasets.ranks import without_derivatives
from ..datasets.store.digest import digest
from ..engine.call import nested
from ..engine.chunks import Progress, chunks
from ..engine.memory import Budget, Cost, Meter, keep_freed_pages
from ..engine.recompute import Part, has_derivatives, pairing, recomputed
from ..interpreter import DefaultAutogradMode, RNGState
from .linearization import Linearization, OperatorCall
from .operator import Operator, Space

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class _Record(NamedTuple):
    """What a batch's first evaluation showed."""

    checksums: list[Any]
    rng: RNGState | None
    """Its random state, if it drew."""
    summary: Tensor | None
    """The sum of its outputs, and of their magnitudes."""
    peak: int
    """The bytes of its forward pass."""


_Batch = tuple[OperatorCall, _Record]


class _Reads(Meter):
    """A meter that also adds the storages of the operands that it sees to `read`."""

    def __init__(self, read: set[int]) -> None:
        super().__init__()
        self.read = read

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.read.update(map(torch_private.storage_id, trees.operands(args)))
        return super().__torch_dispatch__(func, types, args, kwargs)


class Products:
    """Making one evaluates the function on every batch.

    Args:
        transform: What `jacobian_operator` or one of its relatives returned.
        batches: None for a lone call, whose arguments are all in `args` and `kwargs`.
    """

    def __init__(
        self,
        transform: Any,
        args: tuple[Any, ...],
        kwargs: Mapping[str, Any],
        batches: Iterable[Any] | None = None,
        group: Any = None,
        progress: bool | None = None,
    ) -> None:
        self.transform, self.batches, self.progress = transform, batches, progress
        self.inputs = trees.tensors((args, kwargs))
        self.arguments = trees.map_tensors(lambda t: t, (args, kwargs))  # the containers may change
        source = Batches(transform, args, kwargs, group)
        self.ranks, self.domain = source.ranks, Space(transform._differentiated(args))
        self.records: list[_Record] = []
        self.first: Any = None
        """The first batch's call. Later calls share what it has found out about `fn`."""
        self.kept: Linearization | None = None
        self.read: set[int] = set()
        """The storages that `fn` has read. A module's other weights may change."""
        self.is_linear = True
        """Whether the backward pass is linear, as far as the products so far have shown."""
        if group is not None and nested():
            self._refuse(RuntimeError, "`group` cannot be used inside another transform.")
        with self.ranks.running():
            source.require_same_parameters()
            for batch in self._each_batch():
                self._begin(batch, self._like_the_first(source.call_on(batch)))
            self.ranks.finish()
        counts = self.ranks.everyones(len(self.records))
        if not any(counts):
            self._refuse(ValueError, "`batches` is empty.")
        if self.first is not None and not self.first.findings.reached and group is None:
            self.first.refuse_unreached()

        modules: list[Any] = self.first.autograd_state.modules() if self.first else []
        weights = [p for module in modules for p in module.parameters(recurse=False)]
        weights += [b for m in modules if not m.training for b in m.buffers(recurse=False)]
        weights = [t for t in weights if torch_private.storage_id(t) in self.read]
        self.closed: list[Tensor] = list(self.first.findings.closed.values()) if self.first else []
        every = [] if nested() else [*self.inputs, *self.closed, *weights]
        self.watched = list({(torch_private.storage_id(t), t.shape): t for t in every}.values())
        self.state = _state_of(self.watched)
        self.has_graph = self.first.autograd_state.grad if self.first else torch.is_grad_enabled()
        """Whether the operator was made in grad mode. If not, its weights are constants."""

    def operator(self) -> Operator:
        forward, backward = partial(self.product, False), partial(self.product, True)
        self.codomain, output = self.domain, None
        if self.first is not None and self.first.kind == "jacobian":
            output = self._output()
            self.codomain = Space(output)
        found = Operator(self.codomain, self.domain, forward, backward)
        found.output = output
        return found

    def product(self, transposed: bool, vectors: Tensor) -> Tensor:
        """The matrix, or its transpose, times each row of `vectors`."""
        return self.transform._entered(self._product, transposed, vectors)

    def _product(self, transposed: bool, vectors: Tensor) -> Tensor:
        given, made = (self.codomain, self.domain) if transposed else (self.domain, self.codomain)

        def times(own: Tensor, at: Linearization) -> Tensor:
            return made.joined(at.product(given.split(own), transposed))

        def share(batch: _Batch, span: slice, inputs: list[Tensor], seeds: list[Tensor]) -> Tensor:
            found = self._with_graph(batch, inputs[:-1], partial(times, inputs[-1][span]))
            return pairing([found], [seeds[0][span]])

        def parts() -> Iterator[Part]:
            if not self.is_linear:
                self._refuse(
                    RuntimeError,
                    "a hook or a custom backward of `fn` is not known to be linear, so a product "
                    "cannot be differentiated. Detach it.",
                )
            for call, record in self._calls():
                size = self._chunk_size(len(vectors), 3 * record.peak)
                for start in range(0, len(vectors), size):
                    yield partial(share, (call, record), slice(start, start + size))

        if nested():
            work = partial(times, vectors)
            terms = (self._with_graph(batch, self.inputs, work) for batch in self._calls())
            return sum(terms, next(terms))
        with DefaultAutogradMode(False):
            total = self._summed(times, vectors.detach(), made)
        if not torch.is_grad_enabled():
            return total
        if self.ranks.groups:
            weights = [*self.inputs, *self.closed] if self.has_graph else []
            trained = [tensor for tensor in (*weights, vectors) if tensor.requires_grad]
            refusal = "over_batches: a product that is summed over a `group` has no derivative."
            return without_derivatives(total, trained, refusal)
        return self._differentiable([total], [vectors], parts)[0]

    def _summed(self, times: Callable[..., Tensor], vectors: Tensor, made: Space) -> Tensor:
        """The sum of `times(vectors, evaluation)` over all the ranks' batches, with no graph."""
        count, total = len(vectors), None

        def zeros() -> Tensor:
            return torch.zeros(count, made.size, dtype=made.dtype, device=made.device)

        def add(at: Linearization, record: _Record) -> None:
            nonlocal total
            size = self._chunk_size(count, record.peak)
            settings = self.transform._settings if self.batches is None else at.call.settings
            for span, part in chunks(range(count), size, lambda s: times(vectors[s], at), settings):
                if total is None and len(part) == count:
                    total = part
                else:
                    total = zeros() if total is None else total
                    total[span] += part
            self.is_linear &= at.matrix is None

        keep_freed_pages()
        with self.ranks.running():
            if _state_of(self.watched) != self.state:
                self._refuse(
                    RuntimeError,
                    "the weights or arguments have changed since the operator was made. Make a "
                    "new one after each update.",
                )
            if self.kept is not None:
                add(self.kept, self.records[0])
            for call, record in () if self.kept else self._calls():
                with DefaultAutogradMode():
                    add(self._unchanged(Linearization.of(call), record), record)
            self.ranks.finish()
        if self.ranks.size > 1 and len(set(self.ranks.everyones(digest(vectors)))) > 1:
            self._refuse(
                ValueError,
                "the ranks have different vectors, whose products do not add up. Draw them from "
                "one seed, and give SciPy's solvers a start, such as `v0`.",
            )
        return self.ranks.summed([zeros() if total is None else total])[0]

    def _chunk_size(self, count: int, peak: int) -> int:
        """Vectors at once. Each takes about as much as a few forward passes, and its own copies."""
        settings, device = self.transform._settings, self.domain.device
        each = 3 * peak + 3 * (self.domain.size + self.codomain.size) * self.domain.dtype.itemsize
        size = Budget(replace(settings, memory=None), device).size(count, Cost(0, each))
        if settings.automatic and settings.memory is not None:
            size = min(size, Budget(settings, device).room_beside(2 * peak) // max(each, 1))
        return max(size, 1)

    # Evaluations

    def _each_batch(self) -> Iterator[Any]:
        wanted = self.progress if self.batches is not None and not self.ranks.rank else False
        with Progress("over_batches", len(self.records) or None, wanted, unit="batch") as progress:
            for batch in [()] if self.batches is None else self.batches:
                yield batch
                progress.advance(1)

    def _like_the_first(self, call: Any) -> Any:
        first = self.first = self.first or call
        shared = {name: getattr(first, name) for name in ("autograd_state", "flags", "findings")}
        return replace(call, **shared)

    def _begin(self, batch: Any, call: Any) -> None:
        """Evaluate a batch for the first time."""
        if call.autograd_state.grad and any(t.requires_grad for t in trees.tensors(batch)):
            self._refuse(ValueError, "a batch requires grad, and would get none. Detach it.")
        summary, peak = None, 0
        if nested():
            Linearization.differentiable(call, lambda _: [])
        else:
            with DefaultAutogradMode(), _Reads(self.read) as meter:
                at = Linearization.of(call)
                summary, peak = _summary(at), meter.main.peak
                if self.batches is None or not self.records:
                    at.prepare()
            held = meter.main.live + 3 * peak
            if self.batches is None and held <= call.budget.room_for(held):
                self.kept = at
        call.rng.commit()
        rng = call.rng if call.rng.used else None
        self.records.append(_Record(_checksums(batch), rng, summary, peak))

    def _calls(self) -> Iterator[_Batch]:
        """Each batch's call, with the draws that it had at first."""
        source, records = Batches(self.transform, *self.arguments), iter(self.records)
        for number, batch in enumerate(self._each_batch()):
            if (record := next(records, None)) is None or record.checksums != _checksums(batch):
                self._refuse_batches(f"other data than at first, in batch {number}")
            call = self._like_the_first(source.call_on(batch))
            yield replace(call, rng=record.rng or call.rng), record
        if next(records, None) is not None:
            self._refuse_batches(f"fewer than the {len(self.records)} batches that it gave first")

    def _unchanged(self, at: Linearization, record: _Record) -> Linearization:
        """An evaluation, if its outputs are those of the batch's first one."""
        if record.summary is not None and not nested():
            dtypes = [*(out.dtype for out in at.outputs), *at.call.autograd_state.autocast.values()]
            slack = record.summary[1] * max(torch.finfo(dtype).eps for dtype in dtypes) ** 0.6
            if ((_summary(at) - record.summary).abs() > slack).any():
                self._refuse(
                    RuntimeError,
                    "`fn` no longer gives what it gave when the operator was made: something "
                    "that it uses has changed. Make a new operator.",
                )
        return at

    def _with_graph(self, batch: _Batch, inputs: list[Tensor], work: Callable[..., Any]) -> Any:
        """`work` of a differentiable evaluation, on stand-ins for `self.inputs`."""
        (call, record), stand_ins = batch, dict(zip(map(id, self.inputs), inputs, strict=True))
        twin = call.with_inputs([stand_ins.get(id(tensor), tensor) for tensor in call.inputs])
        with DefaultAutogradMode():
            return Linearization.differentiable(twin, lambda at: work(self._unchanged(at, record)))

    def _differentiable(self, values: list[Tensor], more: list[Tensor], parts: Any) -> list[Tensor]:
        inputs = self.inputs if self.has_graph else [tensor.detach() for tensor in self.inputs]
        closed, states = self.closed if self.has_graph else [], [self.first.autograd_state]
        return recomputed(values, [*inputs, *more], closed, parts, states)

    def _output(self) -> Any:
        """The function's result, differentiable as the products are."""
        (leaves, spec), self.first.findings.outputs = self.first.findings.outputs, ()
        batch = next(self._calls())

        def outputs(inputs: list[Tensor]) -> list[Tensor]:
            return self._with_graph(batch, inputs, lambda at: at.outputs)

        def share(inputs: list[Tensor], seeds: list[Tensor]) -> Tensor:
            return pairing(outputs(inputs), seeds)

        if nested():
            values = iter(outputs(self.inputs))
        else:
            copies = [leaf.detach().clone() for leaf in leaves if has_derivatives(leaf)]
            values = iter(self._differentiable(copies, [], lambda: [share]))
        return spec.unflatten([next(values) if has_derivatives(own) else own for own in leaves])

    def _refuse_batches(self, given: str) -> NoReturn:
        self._refuse(
            ValueError,
            f"every product reads `batches` again, and it has given {given}. Use shuffle=False "
            "and no random augmentation, or pass list(loader).",
        )

    def _refuse(self, kind: type[Exception], message: str) -> NoReturn:
        raise kind(f"{self.transform.__name__}: {message}")


def _checksums(batch: Any) -> list[Any]:
    return [] if nested() else list(map(digest, trees.tensors(batch)))


def _summary(at: Linearization) -> Tensor:
    flat = Space(at.outputs).joined([output.detach()[None] for output in at.outputs])
    return torch.stack([flat.sum(), flat.abs().sum()])


def _state_of(tensors: list[Tensor]) -> list[Any]:
    """What changes with the tensors: their versions, and for a write through `.data`, the sum of
    their bits, which is exact in any order."""
    versions = [torch_private.version_of(t) for t in tensors if not t.is_inference()]
    plain = [t for t in tensors if trees.is_dense(t) and not t.is_complex()]
    bits = [tensor.detach().view(_INTEGERS[tensor.itemsize]) for tensor in plain]
    sums = [own.sum(dtype=own.dtype).to(bits[0].device, torch.int64) for own in bits]
    return versions + (torch.stack(sums).tolist() if sums else [])
