"""A *call* is a function, its arguments and its rows. A *route* is one way to make those rows."""

from __future__ import annotations

import types
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import groupby
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, NoReturn, TypeVar

import torch
from torch import Tensor

from .. import torch_private
from ..errors import NeedsStatistics, Unsupported, mark
from ..interpreter import AutogradState, Context, KeyWatch, RetryFlags, RNGState, current
from ..interpreter.batch_norm import Statistics
from ..reduce.reduction import Reduction
from ..reduce.whole import Whole
from ..rows import Layout, Leaf
from .arguments import Arguments, Aux
from .chunks import Sink, Values
from .memory import Budget, Cost
from .options import Settings, unpack
from .recompute import Part, Witness, recomputed

if TYPE_CHECKING:
    from .driver import Run


C = TypeVar("C", bound="Call")
Reductions = Sequence[Reduction]
Routes = Iterator["Route"]

_memos: dict[tuple[int, ...], tuple[dict[Hashable, Any], list[weakref.ref[Any]]]] = {}
_PATCHES = "whether an evaluation has needed the patches"


def under_transform() -> bool:
    """Whether a transform of torch's is following this call."""
    return torch_private.transform_level() is not None or torch_private.forward_ad_active()


def nested() -> bool:
    """Whether any transform is following this call, which must then keep its graph."""
    return under_transform() or current() is not None


def _memo_of(fn: Any) -> dict[Hashable, Any]:
    """The notes on a function, while it lives. A method or a lambda that a training loop makes
    anew at each step, of the same code and objects, is the same function."""
    choices = [[fn]]
    if isinstance(fn, types.MethodType):
        choices.insert(0, [fn.__func__, fn.__self__])
    elif isinstance(fn, types.FunctionType) and not (fn.__defaults__ or fn.__kwdefaults__):
        with suppress(ValueError):  # an empty cell
            choices.insert(0, [fn.__code__, *(cell.cell_contents for cell in fn.__closure__ or ())])
    for parts in choices:
        if (key := tuple(map(id, parts))) not in _memos:
            try:  # in a callback written in Python, an interrupt would be lost
                _memos[key] = {}, [weakref.ref(part, partial(_memos.pop, key)) for part in parts]
            except TypeError:  # no weak references
                continue
        return _memos[key][0]
    return {}


class Segment(NamedTuple):
    """A rectangle of rows: some pixels of one output, for some samples."""

    output: int
    samples: range
    pixels: range
    first: int
    """The number of the output's first row."""
    per_sample: int

    def number(self, sample: int, pixel: int) -> int:
        return self.first + sample * self.per_sample + pixel


@dataclass
class EvaluationResults:
    """What only running the function shows. Each evaluation adds to it."""

    aux: Aux
    reached: bool = False
    """Whether an output depends on a differentiated argument."""
    closed: dict[int, Tensor] = field(default_factory=dict)
    """Tensors that require grad and that the function closes over."""
    warned: bool = False
    """Whether the user has been told why this call is slow."""
    alone: bool | None = None
    """Whether the samples run one at a time, since those of earlier calls disagreed."""
    outputs: Any = None
    """What the transform notes of the result's structure, where its rows depend on that."""

    def close_over(self, tensors: Iterable[Tensor]) -> None:
        self.closed.update({id(tensor): tensor for tensor in tensors})


@dataclass(frozen=True, eq=False, kw_only=True)
class Call(ABC):
    """A transform and its arguments. A subclass says what the rows are and which routes make them.

    Rows are numbered by output, then by sample, then by pixel. A loss is one pixel.
    """

    fn: Callable[..., Any]
    arguments: Arguments
    settings: Settings
    reduce: Any = None
    has_aux: bool = False
    offset: int | None = None
    """The rows that came before, if this is one batch of many."""

    # What makes every evaluation the same function
    autograd_state: AutogradState
    rng: RNGState
    flags: RetryFlags
    statistics: Statistics | None

    findings: EvaluationResults
    memo: dict[Hashable, Any]
    """Notes on `fn` that outlive the call: costs measured and warnings given, never a value."""
    measured: dict[Hashable, Cost] = field(default_factory=dict)
    """The costs that this call goes by. Whenever it runs again, it takes the same chunks."""

    paired_run: ClassVar[type[Run]]
    """The kind of run for reductions that pair rows, if the transform takes reductions."""
    unit: ClassVar[str] = "row"
    unreached: ClassVar[str] = (
        "If `fn` calls model(x), call f(params, x) instead, with `f` from make_pure; also look for "
        "a detach() or no_grad on the way."
    )

    @classmethod
    def of(
        cls: type[C],
        fn: Callable[..., Any],
        arguments: Arguments,
        randomness: str = "different",
        **options: Any,
    ) -> C:
        """The call, under torch's state as it is now."""
        split, memo = arguments.count is not None, _memo_of(fn)
        flags = RetryFlags(patches=memo.get(_PATCHES, False))
        flags.key_watch = KeyWatch.of(fn, arguments.differentiated)
        devices = {tensor.device for tensor in arguments.tensors()}
        rng = RNGState(devices, randomness if split else "same")
        call = cls(
            fn=fn,
            autograd_state=AutogradState(),
            arguments=arguments.saveable(),
            rng=rng,
            flags=flags,
            statistics=Statistics() if split else None,
            findings=EvaluationResults(Aux(split)),
            memo=memo,
            **options,
        )
        flags.independent = any(own.needs_independent_samples for own in call.reductions)
        if arguments.doubt and not call.runs_on(3 if arguments.count == 2 else 2):
            raise ValueError(arguments.doubt)
        return call

    def with_inputs(self: C, inputs: Sequence[Tensor]) -> C:
        """The same call, random draws included, on stand-ins for `self.inputs`."""
        findings = replace(self.findings, aux=Aux(self.split), closed={})
        twin = replace(self, arguments=self.arguments.with_tensors(inputs), findings=findings)
        vars(twin)["budget"] = self.budget
        return twin

    # What each transform says

    @property
    @abstractmethod
    def layout(self) -> Layout: ...

    @abstractmethod
    def outputs(self, result: Any) -> list[Tensor]:
        """The tensors to differentiate, from one evaluation's result."""

    @abstractmethod
    def reference(self) -> Route:
        """The plain-autograd route that defines the transform."""

    @abstractmethod
    def routes(self, reductions: Reductions, create_graph: bool) -> Iterable[Route]:
        """From the fastest to the surest."""

    # What it may say

    def side_by_side(self, samples: Sequence[int], **options: bool) -> Any:
        """One `Pass` over these samples under `vmap`, if the transform has samples."""
        raise NotImplementedError

    def finish(self, result: Any, span: slice | None) -> Any:
        """What the user gets, from a reduction's result for a stream's `span`, or for all rows."""
        return result

    def dense_rows(self) -> Reduction:
        """The reduction that keeps everything."""
        return Whole()

    def adds_up(self, tolerance: float) -> bool | None:
        """For `check`: whether the rows add up to the gradient of the whole batch."""
        return None

    def review(self, afresh: bool = False) -> None:  # noqa: B027
        """Caution against rows that may not be what the user means: once for `fn`, or `afresh`."""

    def family(self) -> tuple[Hashable, list[int]] | None:
        """A signature that calls of other lengths share, and the sizes that it leaves out."""
        return None

    def full_cost(self, cost: Cost) -> Cost:
        """A chunk's cost, with whatever measuring a row does not show."""
        return cost

    def cost_with_graph(self, cost: Cost | None) -> Cost:
        """A guess at a chunk under `create_graph`, which cannot be measured inside a transform."""
        return Cost(0, 4 * self.layout.row_bytes + (3 * cost.per_row if cost else 2**20))

    def backward_parts(self, span: slice) -> Iterable[Part] | None:
        """The pieces of a result's backward pass, if chunks of rows are not the best ones."""
        return None

    def forget_evaluations(self) -> None:  # noqa: B027
        """Drop any work that an earlier route left for the next."""

    # What follows from those

    @cached_property
    def reductions(self) -> list[Reduction]:
        return unpack(self.reduce, self.settings.owner)

    @cached_property
    def leaves(self) -> list[Leaf]:
        return self.arguments.leaves()

    @cached_property
    def device(self) -> torch.device:
        return self.arguments.differentiated[0].device

    @cached_property
    def budget(self) -> Budget:
        return Budget(self.settings, self.device)

    @property
    def inputs(self) -> list[Tensor]:
        """Every tensor that the result depends on, besides those that `fn` closes over."""
        return self.arguments.tensors()

    @property
    def split(self) -> bool:
        """Whether `fn` sees one-sample batches."""
        return self.arguments.count is not None

    @property
    def samples(self) -> range:
        """One for each evaluation."""
        return range(self.arguments.count or 1)

    @property
    def wants_graph(self) -> bool:
        """Whether the result must be differentiable."""
        closed = self.findings.closed
        return self.autograd_state.grad and bool(
            closed or any(t.requires_grad for t in self.inputs)
        )

    def signature(self) -> Hashable:
        """What the cost of a row depends on, as far as the arguments tell."""
        arguments, autocast = self.arguments, self.autograd_state.autocast.values()
        shapes = [(t.numel() if t.is_nested else t.shape, t.dtype) for t in arguments.tensors()]
        return *shapes, *arguments.axes, *arguments.wrt, *autocast, self.device

    def layout_of(
        self, shapes: Sequence[torch.Size], by_output: Callable[[list[Any]], Any] | None = None
    ) -> Layout:
        tree = self.arguments.tree
        layout = Layout(self.leaves, tree(self.arguments.differentiated), tree, shapes)
        return replace(layout, by_output=by_output or layout.by_output, offset=self.offset)

    def segments(self, rows: slice) -> Iterator[Segment]:
        for output, (own, _) in enumerate(self.layout.groups()):
            start = max(rows.start, own.start) - own.start
            stop = min(rows.stop, own.stop) - own.start
            each = (own.stop - own.start) // len(self.samples)
            while start < stop:
                sample, pixel = divmod(start, each)
                whole = 0 if pixel else (stop - start) // each
                pixels = range(each) if whole else range(pixel, min(each, pixel + stop - start))
                taken = range(sample, sample + max(whole, 1))
                yield Segment(output, taken, pixels, own.start, each)
                start += len(taken) * len(pixels)

    def differentiable(
        self, values: Sequence[Tensor], parts: Callable[[], Iterable[Part]], witness: Witness
    ) -> list[Tensor]:
        """`values`, whose backward pass runs `parts` on stand-ins for the inputs."""
        closed = list(self.findings.closed.values())
        return recomputed(values, self.inputs, closed, parts, [self.autograd_state], witness)

    def context(self, **options: Any) -> Context:
        return Context(
            self.autograd_state, self.rng, flags=self.flags, statistics=self.statistics, **options
        )

    def evaluate(self, context: Context, values: Sequence[Any]) -> tuple[Any, Any]:
        """`fn`'s result and its aux, from the arguments' leaves."""
        args, kwargs = self.arguments.unflatten(values)
        try:
            result = context.call(self.fn, args, kwargs)
        except Exception as error:  # if it is the user's own slip, the loop will raise it again
            mark(error, "refusal")
            raise
        if self.flags.patches:  # so that later calls are spared the retry
            self.memo[_PATCHES] = True
        if not self.has_aux:
            return result, None
        if not isinstance(result, (tuple, list)) or len(result) != 2:
            self.refuse(
                TypeError,
                "with has_aux=True, `fn` must return a pair (result, aux), but it returned a "
                f"{type(result).__name__}.",
            )
        return result[0], result[1]

    def as_one_batch(self: C, randomness: str = "same") -> C:
        """A twin to `evaluate` on several samples as one batch. Each evaluation draws the same."""
        return replace(self, rng=RNGState({tensor.device for tensor in self.inputs}, randomness))

    def runs_on(self, count: int) -> bool:
        """Whether `fn` takes a batch of this many samples."""
        whole, samples = self.as_one_batch(), [n % len(self.samples) for n in range(count)]
        try:
            with whole.context() as context, torch.no_grad():
                whole.evaluate(context, self.arguments.of_samples(samples, detach=True))
        except (Exception, Unsupported, NeedsStatistics):
            return False
        return True

    def refuse(self, kind: type[Exception], message: str) -> NoReturn:
        """An error for the user, which no other route would avoid."""
        raise mark(kind(f"{self.settings.owner}: {message}"), "final") from None

    def require_reached(self, finished: bool = True) -> None:
        """Rows of zeros from a function that ignores its argument are a slip, not a result.

        Before the end, a later sample may still reach it, unless the slip is plain to see.
        """
        if self.findings.reached or not self.layout.count:
            return
        storages = set(map(torch_private.storage_id, self.arguments.differentiated))
        closed = map(torch_private.storage_id, self.findings.closed.values())
        if finished or not storages.isdisjoint(closed):
            self.refuse_unreached()

    def refuse_unreached(self) -> NoReturn:
        cause = "the result of `fn` does not depend on the argument that `argnums` picks"
        self.refuse(ValueError, f"{cause}. {self.unreached}")


# What a route is: one way to make a call's rows.


class Backward(NamedTuple):
    """How to differentiate one reduction's values."""

    tensors: list[Tensor]
    """What the parts make again."""
    parts: Callable[[], Iterable[Part]]
    finish: Callable[[list[Tensor]], list[Tensor]] | None = None
    """The values, from the tensors. Without it, the tensors are the first of the values."""


class Route(ABC):
    """One way to make a call's rows. It needs only a `name` and `fill`.

    It raises `Unsupported` if it cannot run, and the driver then takes the next.
    """

    name: str
    """What `explain` calls it."""
    warning: str | None = None
    """What it costs to have stepped down to this route, if that is worth a warning."""
    explains = True
    """Whether a later route's warning may give this one's refusal as its cause."""
    strict = False
    """Whether it must run whatever the next route can, so that a refusal of its own is a fault."""

    @abstractmethod
    def fill(self, rows: slice, sink: Sink) -> None:
        """Give the sink these rows, in one fold or several."""

    def fill_some(self, numbers: Sequence[int], sink: Sink) -> None:
        """`fill` of any rows. Those that are neighbours in `numbers` are best given in one fold."""
        for _, run in groupby(enumerate(sorted(numbers)), lambda pair: pair[1] - pair[0]):
            own = [number for _, number in run]
            self.fill(slice(own[0], own[-1] + 1), sink)

    def prepare(self) -> None:  # noqa: B027
        """Do the work that all chunks share. It may be called more than once."""

    def notes(self) -> list[str]:
        """For `explain`: what the route does, once it has run."""
        return []

    # For a route that has a way to the values other than row by row, in order

    def compute_all(self, run: Run) -> Values | None:
        """The values for all the rows."""
        return None

    def backward(self, run: Run, place: int, values: list[Tensor]) -> Backward | None:
        """How to differentiate the `values` of `run.reductions[place]`, if not by rows."""
        return None

    def plan(self, run: Run) -> tuple[int, int] | None:
        """For `explain`: the chunk size and the peak bytes, if not those of the driver's rows."""
        return None

    # The chunk size. By default the driver measures a few rows, and takes as many as fit.

    probe_rows = 1
    """How many rows to measure."""
    rows_per_pass = 1
    """How many rows share the memory that was measured for one."""
    rows_like: Callable[[int], int] | None = None
    """Set by the driver where `uneven` and under a budget: how many rows like this one fit."""

    @property
    def uneven(self) -> bool:
        """Whether later rows may cost more than the first."""
        return False

    def own_size(self, run: Run) -> int | None:
        """The chunk size, if the route keeps to the budget by itself."""
        return None

    def fastest_rows(self, cost: Cost) -> int | None:
        """The chunk size beyond which the route only gets slower."""
        return None


class AllAtOnce(Route):
    """A route that has only `compute_all`."""

    def prepare(self) -> None:
        raise Unsupported("it gives all the values at once, and makes no rows")

    def fill(self, rows: slice, sink: Sink) -> None:
        self.prepare()
