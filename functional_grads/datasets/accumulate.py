"""What `over_batches` keeps from each batch, and how the ranks' shares become one result."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any, TypeVar

import torch
from torch import Tensor

from .. import torch_private, trees
from ..engine.call import Call, nested
from ..engine.driver import Run
from ..engine.options import repack
from ..gram_run import attached_products, inner_products
from ..reduce.pairs import Gram
from ..reduce.reduction import Reduction
from ..reduce.sparse import stacked
from ..reduce.totals import Weighted
from ..routes.groups import Seen
from ..rows import Layout, needs_graph
from .batches import Batches
from .ranks import without_derivatives

T = TypeVar("T")


def picked(rows: Tensor, order: Tensor) -> Tensor:
    """`rows[order]`, of a sparse matrix too."""
    order = order.to(rows.device)
    if rows.layout == torch.sparse_csr:
        return rows.to_sparse_coo().index_select(0, order).to_sparse_csr()
    return rows[order]


class Gathering:
    """The results of the batches so far. `add` takes in one batch, and `result` merges them."""

    def __init__(self, batches: Batches) -> None:
        self.batches, self.ranks = batches, batches.ranks
        self.reductions = reductions = batches.reductions
        self.has_aux = has_aux = batches.transform._options.get("has_aux", False)
        self.totals = [Total(reduction) for reduction in reductions if reduction.kind == "total"]
        self.paired = [reduction for reduction in reductions if reduction.kind == "pairs"]
        self.pairs = Pairs(batches)
        self.parts: list[list[Any]] = [[] for r in reductions if r.kind == "rows"] + [[]] * has_aux
        """For each reduction with a value for each row, and then for aux: a tree for each batch."""
        self.last: Call | None = None
        self.reached, self.rows = False, 0
        self.shapes: list[torch.Size] | None = None
        """Of one row of each tensor in `parts`, aux aside."""
        self.order: Tensor | None = None
        """With `groups` whose ids do not ascend as they come: the order in which they do."""
        self.depends_on: list[Tensor] = []
        """With a process group: the tensors that the result may not be differentiated for."""

    def add(self, batch: Any, call: Call) -> None:
        parts, shares = self.evaluate(call)
        self.keep(batch, call, shares)
        for kept, part in zip(self.parts, parts, strict=True):
            kept.append(part)
        if self.ranks.groups and call.wants_graph and not self.depends_on:
            tensors = [*call.findings.closed.values(), *call.inputs]
            self.depends_on = [tensor for tensor in dict.fromkeys(tensors) if tensor.requires_grad]

    def evaluate(self, call: Call) -> tuple[list[Any], list[list[Tensor]]]:
        """A batch's entry for each of `parts`, and its share of each of `totals`."""
        self._require_rising_ids()
        own = [reduction for reduction in call.reductions if reduction.kind != "pairs"]
        runner, parts, shares = Run.of(call, own), [], []
        if own:
            runner, values = runner.differentiable_values()
            for bound, value in zip(runner.reductions, values, strict=True):
                if bound.kind == "total":
                    shares.append(value)
                else:
                    parts.append(bound.finish(call.layout, value))
        shapes = [tensor.shape[1:] for tensor in trees.tensors(parts)]
        for pair in zip(self.shapes or shapes, shapes, strict=False):
            require_alike(pair)  # now, and not after the last batch
        self.shapes = shapes
        if self.has_aux:
            parts.append(_aux_of(runner))
        if own:
            call.require_reached(finished=False)
        return parts, shares

    def keep(self, batch: Any, call: Call, shares: list[list[Tensor]]) -> None:
        """Take in all of a batch but its rows."""
        for total, share in zip(self.totals, shares, strict=True):
            total.add(share, call.layout.count)
        if self.paired:
            self.pairs.add(batch, call)
        self.last, self.rows = call, self.rows + call.layout.count
        self.reached |= call.findings.reached

    def result(self) -> Any:
        working, grams = self.merge()
        ranks, home, rows = self.ranks, self.batches.device, []
        for place, kept in enumerate(self.parts):
            kept[:] = [part for theirs in ranks.gathered(kept, home) for part in theirs]
            rows.append(joined(kept, self.is_aux(place)))
        result = self.last and self.finished(rows, grams)
        if not all(working):  # a rank with no batch does not know the result's structure
            result = ranks.sent_by(working.index(True), result, home)
        refusal = (
            "over_batches: a result merged over a `group` cannot be differentiated. Call it "
            "without `group`, and let each rank differentiate its own share."
        )
        return without_derivatives(result, self.depends_on, refusal) if ranks.groups else result

    def together(self, work: Callable[[], T]) -> T:
        """`work()`, after which every rank waits for the others to have done theirs."""
        result = work()
        self.ranks.wait()
        return result

    def merge(self) -> tuple[list[bool], list[Any]]:
        """Merge the ranks' totals. Gives which ranks had a batch, and the values of `paired`."""
        working = list(self.ranks.gathered(self.last is not None))
        if not any(working):
            raise ValueError(
                "over_batches: `batches` is empty. If it is a generator, an earlier call has used "
                "it up; pass a list or a DataLoader."
            )
        self._require_complete()
        self._order_groups()
        grams = [self.gram(number) for number in range(len(self.paired))]
        for total in self.totals if self.ranks.size > 1 else ():
            own = [value.detach() for value in total.values], total.count
            total.values, total.count = [], 0
            # In one order, so that all ranks round alike.
            for values, count in self.ranks.gathered(own, self.batches.device):
                total.add([value.clone() for value in values], count)
        return working, grams

    def gram(self, number: int) -> Any:
        return self.pairs.result(self.paired[number])

    def finished(
        self, rows: list[Any], grams: list[Any], reorder: Callable[[Tensor, Tensor], Any] = picked
    ) -> Any:
        """The result, from one tree for each of `parts` and a value for each of `paired`."""
        last, order = self.last, self.order
        assert last is not None
        aux = rows.pop() if self.has_aux else None
        if order is not None:
            rows = trees.map_tensors(lambda tensor: reorder(tensor, order), rows)
            grams = trees.map_tensors(lambda gram: gram[..., order, :][..., order], grams)
        by_kind = {
            "rows": (last.finish(tree, None) for tree in rows),
            "total": (total.result(last.layout) for total in self.totals),
            "pairs": iter(grams),
        }
        result = repack(last.reduce, [next(by_kind[r.kind]) for r in self.reductions])
        return (result, aux) if self.has_aux else result

    def is_aux(self, place: int) -> bool:
        return self.has_aux and place == len(self.parts) - 1

    def _require_rising_ids(self) -> None:
        """A weighted sum hands out its weights as the rows come, so groups must come in order."""
        weighted = any(isinstance(r, Weighted) and r.weights is not None for r in self.reductions)
        if weighted and self.batches.ids and (torch.cat(self.batches.ids).diff() < 0).any():
            raise ValueError(
                "over_batches: sum(weights) has a weight for each group in the order of their ids, "
                "but the ids do not ascend from batch to batch. Sort the data by `groups`."
            )

    def _order_groups(self) -> None:
        if self.batches.transform._options.get("groups") is None:
            return
        own, seen = torch.cat(self.batches.ids) if self.batches.ids else None, Seen()
        every = list(self.ranks.gathered(own))
        for ids in every:
            seen.add(ids, "another rank")
        ids = torch.cat([own for own in every if own is not None])
        self.order = ids.argsort() if (ids.diff() < 0).any() else None

    def _require_complete(self) -> None:
        if self.last is None:
            return
        if not (self.reached or self.paired):
            self.last.require_reached()
        self.pairs.require_intact()
        for reduction in self.reductions:
            if isinstance(reduction, Weighted):
                reduction.require_length(self.last.layout, self.rows)


def _aux_of(runner: Run) -> Any:
    """A copy of a batch's aux: it may be a view of tensors that a loader may fill again."""
    call = runner.call
    aux = trees.map_tensors(Tensor.clone, runner.aux(range(call.arguments.count or 0)))
    if not call.split or (spec := call.findings.aux.spec) is None:
        return aux
    return spec.unflatten([PerSample(v) if type(v) is list else v for v in spec.flatten_up_to(aux)])


class PerSample(list[Any]):
    """An aux value that did not stack, with an entry for each sample. To `trees` it is a leaf."""


def joined(parts: list[Any], ragged: bool = False) -> Any:
    """The batches' trees, joined leaf by leaf on axis 0. It empties `parts` as it goes."""
    spec = trees.flatten(parts[0])[1]
    try:
        flattened = [spec.flatten_up_to(part) for part in parts]
    except ValueError as error:
        raise ValueError(
            f"over_batches: the batches gave results of different structures: {error}"
        ) from None
    parts.clear()
    columns = ([own.pop(0) for own in flattened] for _ in range(spec.num_leaves))
    return spec.unflatten([join(column, ragged) for column in columns])


def join(column: list[Any], ragged: bool = False) -> Any:
    """One leaf of every batch. Where `ragged` allows, rows of different shapes make a list."""
    if all(part is None for part in column):
        return None
    if any(isinstance(part, PerSample) for part in column):
        return [entry for part in column if part is not None for entry in part]
    if not all(isinstance(part, Tensor) for part in column):
        return column
    shapes = {part.shape[1:] for part in column}
    if ragged and len(shapes) > 1:
        return [entry for part in column for entry in part]
    require_alike(shapes)
    if not column[0].dim():
        return torch.stack(column)
    if column[0].layout == torch.sparse_csr:
        return stacked(column)
    if any(needs_graph(part) or part.dtype != column[0].dtype for part in column) or nested():
        return torch.cat(column)
    # Each part goes once it is copied. A host gives the result its pages only as they are written.
    lengths = [len(part) for part in column]
    out = column[0].new_empty(sum(lengths), *column[0].shape[1:])
    for place in out.split(lengths):
        place.copy_(column.pop(0))
    return out


def require_alike(shapes: Iterable[torch.Size]) -> None:
    if len(found := sorted(set(map(tuple, shapes)))) > 1:
        raise ValueError(
            f"over_batches: the batches' rows have different shapes, {found[:2]}, so they "
            "cannot be joined. Pad the batches to one shape, pass a `reduce=` that gives every row "
            "the same, or take them one by one with fg.stream(fg.over_batches(...))."
        )


class Total:
    """A running total of one reduction, over `count` rows."""

    def __init__(self, reduction: Reduction) -> None:
        self.reduction, self.count = reduction, 0
        self.values: list[Tensor] = []

    def add(self, values: list[Tensor], count: int) -> None:
        if self.values and values:
            if [v.shape for v in values] != [v.shape for v in self.values]:
                raise ValueError(
                    f"over_batches: the batches' rows have different shapes, so {self.reduction} "
                    "cannot add them up. Pad the batches to one shape."
                )
            # A total that was resumed from a store is on the CPU.
            own = [old.to(new.device) for old, new in zip(self.values, values, strict=True)]
            values = self.reduction.merge(own, self.count, values, count)
        self.values, self.count = values or self.values, self.count + count

    def result(self, layout: Layout) -> Any:
        return self.reduction.finish(replace(layout.flat(self.count), offset=None), self.values)


# Inner products between the rows of several calls.


class Pairs:
    """The batches that `gram` keeps: their rows are made again for the blocks between them."""

    def __init__(self, batches: Batches) -> None:
        self.source = batches
        self.batches: list[tuple[Any, Call]] = []
        self.versions: list[tuple[Tensor, int]] = []

    def add(self, batch: Any, call: Call) -> None:
        self.batches.append((batch, call))
        tensors = [t for t in trees.tensors(batch) if not t.is_inference()]
        self.versions += [(tensor, torch_private.version_of(tensor)) for tensor in tensors]

    def require_intact(self) -> None:
        if any(torch_private.version_of(tensor) != seen for tensor, seen in self.versions):
            raise ValueError(
                "over_batches: `batches` has overwritten an earlier batch, which gram() still "
                "needs. Yield a clone of each tensor."
            )

    def result(self, reduction: Reduction, multiply: Callable[..., Tensor] | None = None) -> Any:
        """The inner products of all the ranks' rows. `multiply` takes the place of `products`."""
        multiply = multiply or products
        assert isinstance(reduction, Gram)
        mine, ranks = [call for _, call in self.batches], self.source.ranks
        if ranks.size == 1:
            gram, every = multiply(reduction, mine, None, "over_batches"), mine
        else:
            # Batches are far smaller than their rows, so each rank gets them all.
            own = [(b, call.rng.origin(), call.rng.offset) for b, call in self.batches]
            every = [self._call(*entry) for theirs in ranks.gathered(own) for entry in theirs]
            strip = [multiply(reduction, mine, every, "over_batches").detach()] if mine else []
            strips = ranks.gathered(strip, self.source.device)
            gram = torch.cat([block for theirs in strips for block in theirs], -2)
        if mine and not any(call.findings.reached for call in (*mine, *every)):
            mine[0].require_reached()
        for call in mine[:1]:
            call.rng.commit()
        layouts = [call.layout for call in every]
        gram = gram if reduction.block is not None else in_leaf_order(gram, layouts)
        bound = replace(reduction, metric=None).bind(layouts[0])
        return bound.finish(layouts[0], bound.share(bound.values(gram)))

    def _call(self, batch: Any, origin: Any, offset: int) -> Call:
        """Any rank's call on a batch, with the random draws that it had there."""
        call = self.source.call_on(batch)
        call.rng.follow(origin, offset)
        return call


def products(gram: Gram, left: Sequence[Call], right: Sequence[Call] | None, owner: str) -> Tensor:
    """The inner products of two lists of calls' rows, or of one list's with themselves."""
    calls = [*left, *(right or ())]
    orders = {tuple(trees.paths(call.layout_of([]).template)) for call in calls}
    if len(orders) > len(set(map(frozenset, orders))):
        raise ValueError(
            f"{owner}: the differentiated dicts have the same keys in different orders. Put them "
            "in one order, as in {name: other[name] for name in params}."
        )
    shapes = {tuple(leaf.shape for leaf in call.leaves) for call in calls}
    if len(shapes) > 1:
        a, b = ([tuple(shape) for shape in own[:4]] for own in list(shapes)[:2])
        raise ValueError(
            f"{owner}: some rows have leaves of the shapes {a} and others {b}, so they have no "
            "inner product. Differentiate the same parameters on both sides."
        )
    runners: list[Any] = [Run.of(call, [gram], keeps=False) for call in calls]
    for runner in runners:
        runner.crosses = True
    with runners[0].working():
        sides = [(runner, runner.grams[0]) for runner in runners]
        _require_same_groups(sides, owner)
        down, across = sides[: len(left)], sides[len(left) :] if right is not None else None
        if not runners[0].create_graph:
            return attached_products(inner_products(down, across), down, across)
        rows = [own.grouped(Run.of(r.call, [own.flat()]).values()[0][0]) for r, own in sides]
        strips = rows[: len(left)], rows[len(left) :] or rows
        return sides[0][1].products(*(torch.cat(strip, 1) for strip in strips))


def _require_same_groups(sides: Sequence[tuple[Run, Gram]], owner: str) -> None:
    def groups(gram: Gram) -> Any:
        if gram.blocks:
            return tuple(map(tuple, gram.blocks.layout.shapes))
        return gram.traces and gram.traces.size

    if len(found := {groups(gram) for _, gram in sides}) > 1:
        raise ValueError(
            f"{owner}: {sides[0][1]} pairs rows that agree along some axes, but the batches have "
            f"the sizes {' and '.join(map(str, found))} there. Pad them to one shape."
        )


def in_leaf_order(gram: Tensor, layouts: Sequence[Layout]) -> Tensor:
    """Rows come batch by batch; where `fn` has several outputs, they belong output by output."""
    if len(layouts[0].shapes) == 1:
        return gram
    firsts = [0, *accumulate(layout.count for layout in layouts)]
    runs = [
        [range(first + rows.start, first + rows.stop) for rows, _ in layout.groups()]
        for first, layout in zip(firsts, layouts, strict=False)
    ]
    order = [row for output in zip(*runs, strict=True) for run in output for row in run]
    return gram[order][:, order]
