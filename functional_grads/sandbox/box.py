"""The sandbox: one forward pass of the user's function, and the backward passes after it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any, NoReturn

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node

from .. import private, trees
from ..ops import batch_norm
from ..ops.scripts import check_script
from ..signals import Again, Unsupported
from . import graph, intercept
from .ambient import Ambient, Neutral
from .draws import Draws
from .lanes import Lanes
from .mode import Mode, run
from .modules import Loan

if TYPE_CHECKING:
    from ..ops.taps import Tape

_substitutes: dict[int, Tensor] = {}


@contextmanager
def substituted(pairs: Iterable[tuple[Tensor, Tensor]]) -> Iterator[None]:
    """In every sandbox opened meanwhile, the second tensor of a pair stands for the first."""
    global _substitutes
    with intercept.LOCK:
        outer, _substitutes = _substitutes, {id(old): new for old, new in pairs}
        try:
            yield
        finally:
            _substitutes = outer


def substitutes_of(tensors: Iterable[Tensor]) -> list[Tensor]:
    return [_substitutes.get(id(tensor), tensor) for tensor in tensors]


@dataclass
class Habits:
    """What a function has shown that it needs. Passes that share this learn it only once."""

    written: set[int] = field(default_factory=set)
    """The storages of the user's that it writes to, which it gets copies of."""
    writes_anywhere: bool = False
    spread: set[torch.dtype] = field(default_factory=set)
    """The dtypes of new tensors that it fills with each sample's values."""
    differentiates: bool = False
    """Whether it takes gradients itself, whose use of a weight no tap would see."""
    inference: bool = False
    """Whether it uses tensors made in inference mode, which autograd may save only as copies."""


class Sandbox:
    """`with Sandbox(...) as box: box.call(fn, args, kwargs)`, and then the backward passes.

    The function's modules and arguments are left as they were. A sandbox may be entered again,
    for more backward passes over the same graph.

    Args:
        ambient: The caller's switches. Without it, the current ones are left alone.
        draws: The call's random state. Without it, draws come from the global generators.
        sample: The one sample that this pass runs, if it is not under `lanes`.
        rewrite: Use forms of operations that work under `vmap` and in forward mode.
        twice: Use forms that can be differentiated twice.
        statistics: Given when a batch is split into samples; see `ops.batch_norm`.
    """

    def __init__(
        self,
        ambient: Ambient | None = None,
        draws: Draws | None = None,
        *,
        habits: Habits | None = None,
        sample: int | None = None,
        rewrite: bool = False,
        twice: bool = False,
        statistics: batch_norm.Statistics | None = None,
    ) -> None:
        self.ambient, self.draws, self.sample = ambient, draws, sample
        self.habits = habits or Habits()
        self.rewrite, self.statistics, self._twice = rewrite, statistics, twice
        self.lanes: Lanes | None = None
        self.tape: Tape | None = None
        self.running = False
        self.aliases: Mapping[int, Tensor] = {}
        self.originals: dict[int, Tensor] = {}
        """For the twin of a parameter that the function froze or thawed, the parameter."""
        self.shared: list[Tensor] | None = None
        """While a custom Function runs for each sample in turn, the tensors that they all see."""
        self.stale: dict[int, Callable[[], None]] = {}
        """For tensors that a module computed before the call, what to do if one is used."""
        self.loans: list[Loan] = []
        self.lent: set[int] = set()
        self.leftovers: list[tuple[nn.Module | None, list[Callable[[], Any]]]] = []
        """How to undo what calls left on modules; a pure call's entry names its module."""
        self.kept: list[Tensor] = []
        """The tensors whose ids are keys, which hold only while they live."""
        self._called: dict[int, nn.Module] = {}
        self._turns: dict[int, int] = {}
        self.module: nn.Module | None = None
        """The module that was called last."""
        self.functions: list[type[torch.autograd.Function]] = []
        """The custom Functions called as `Function.apply`; `survey` finds any others."""
        self.around_function: Callable[..., Any] | None = None
        """If set, called as `(function, apply, args, kwargs)` in place of each of those."""
        self.hooks: list[str] = []
        """The kinds of backward hook that were attached."""
        self.scripted = False
        """Whether a TorchScript module, whose operations no mode sees, was met."""
        self.looped: set[str] = set()
        self.failed_at: str | None = None
        self.calls: dict[int, int] = {}
        self._older: dict[tuple[Node, int], Tensor] = {}
        self._first_node = private.next_node_number()

    @property
    def twice(self) -> bool:
        return self._twice or self.habits.differentiates

    def __enter__(self) -> Sandbox:
        self._switches = intercept.Switches().__enter__()
        self._neutral = None if self.ambient is None else Neutral()
        if self._neutral is not None:
            self._neutral.__enter__()
        intercept.OPEN.boxes.append(self)
        return self

    def __exit__(self, *_: object) -> None:
        try:
            self._return_loans()
        finally:
            intercept.OPEN.boxes.pop()
            if self._neutral is not None:
                self._neutral.__exit__()
            self._switches.__exit__()

    def call(self, fn: Callable[..., Any], args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        """`fn(*args, **kwargs)`. It starts over if `fn` turns out to need copies of its tensors."""
        draws, ambient = self.draws, self.ambient
        self._watch = ambient is not None and ambient.grad and intercept.current() is None
        idle = self.lanes is not None and self.lanes.separate_draws
        with (
            draws.replay(self.sample, idle) if draws else nullcontext(),
            ambient.restored() if ambient and ambient.autocast else nullcontext(),
        ):
            while True:
                try:
                    result = self._attempt(fn, args, kwargs or {})
                    break
                except Again:
                    if draws is not None:
                        draws.rewind()
                    if self.lanes is not None:
                        self.lanes.streams.clear()
                    if self.tape is not None:
                        self.tape.rewind()
            if self.lanes is not None:
                if self.failed_at is not None:
                    raise Unsupported(f"`fn` caught an error from `{self.failed_at}`")
                if self.lanes.separate_draws and self.lanes.draws.shared_draw_made():
                    raise Unsupported("`fn` draws random numbers outside torch")
        return result

    def _attempt(self, fn: Callable[..., Any], args: Sequence[Any], kwargs: Any) -> Any:
        outer = intercept.current()
        self.aliases = outer.aliases if outer else _substitutes
        self._protected: list[Tensor] = []
        self._storages: set[int] = set()
        self._frozen: dict[int, tuple[Tensor, str]] = {}
        self._turns = {}
        self.failed_at, self.calls, self.originals, self.stale = None, {}, {}, {}
        leaves, spec = trees.flatten((args, kwargs))
        own = [self.protect(leaf) if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        if any(new is not old for new, old in zip(own, leaves, strict=True)):
            args, kwargs = spec.unflatten(own)
        self.running = True
        try:
            with Mode(self):
                owner = getattr(fn, "__self__", fn)
                if isinstance(owner, nn.Module):
                    self.meet(owner)
                return fn(*args, **kwargs)
        finally:
            self.running = False
            self._return_loans()
            self._protected, self._frozen, self.kept = [], {}, []

    def run(self, func: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """For rules: one operation, with the rules that apply to it."""
        return run(self, func, args, kwargs)

    def watching(self) -> Mode:
        """For rules: a context in which operations are seen again."""
        return Mode(self)

    def own_lanes(self) -> Lanes | None:
        """The lanes, unless the function has opened a transform of its own above them."""
        lanes = self.lanes
        return lanes if lanes is not None and private.transform_level() == lanes.level else None

    def survey(self, outputs: Iterable[Tensor], own: Iterable[Tensor]) -> graph.Survey:
        """What `outputs` depend on: which of the route's `own` leaves, and what else."""
        return graph.survey(outputs, own, self._older)

    # Modules

    def meet(self, module: nn.Module) -> None:
        """Borrow a module that the function closes over, until the function returns."""
        self.module = module
        if id(module) not in self.lent:
            self.loan(module).__enter__()

    def loan(self, module: nn.Module) -> Loan:
        """A loan of a module that the function calls directly."""
        self._called[id(module)] = module
        return Loan(self, module, batch_norm=self.loans[-1].batch_norm if self.loans else "error")

    def take_back(self, module: nn.Module | None = None) -> None:
        """Undo what a module's pure calls left on it; with no module, all that any call left."""
        for place in reversed(range(len(self.leftovers))):
            if module is None or self.leftovers[place][0] is module:
                for undo in reversed(self.leftovers.pop(place)[1]):
                    undo()

    def guard_gradients(self) -> None:
        """The function is about to run a backward pass of its own, which would add to `.grad`."""
        with private.without_function_modes():
            modules = [*self._called.values(), *(loan.root for loan in self.loans)]
            for p in {p for m in modules for p in m.parameters() if type(p) is nn.Parameter}:
                self.leftovers.append((None, [partial(setattr, p, "grad", p.grad)]))
                p.grad = None if p.grad is None else p.grad.clone()

    def meet_scripted(self, module: nn.Module, loan: Loan) -> None:
        self.scripted = True
        if not self.habits.writes_anywhere:  # its writes cannot be seen
            self.habits.writes_anywhere = True
            raise Again
        check_script(self, module, loan)

    def training(self, module: nn.Module) -> bool:
        """The module's mode at this loan of it in the call's first pass."""
        assert self.ambient is not None
        turn = self._turns[id(module)] = self._turns.get(id(module), -1) + 1
        return self.ambient.training.setdefault((id(module), turn), (module, module.training))[1]

    def _return_loans(self) -> None:
        while self.loans:
            self.loans[-1].__exit__()
        self.take_back()

    # Tensors

    def resolve(self, values: Any) -> Any:
        """An operation's arguments, with stand-ins for the tensors that have them."""
        aliases, changed = self.aliases, None
        for place, value in enumerate(values):
            if isinstance(value, Tensor):
                new = aliases.get(id(value), value)
                if self.habits.inference and _needs_a_copy(new):
                    new = new.clone()
                if self.stale and id(value) in self.stale:
                    self.stale.pop(id(value))()
                if self._watch and (node := new.grad_fn) is not None:  # noqa: SIM102
                    if private.node_number(node) < self._first_node:
                        self._older[node, new.output_nr] = new
            elif type(value) in (list, tuple):
                new = self.resolve(value)
            else:
                continue
            if new is not value:
                changed = changed or list(values)
                changed[place] = new
        return values if changed is None else type(values)(changed)

    def redirect(self, old: Tensor, new: Tensor) -> None:
        """From now on, operations get `new` wherever they would have got `old`."""
        self.kept += old, new
        aliases = {key: new if value is old else value for key, value in self.aliases.items()}
        self.aliases = {**aliases, id(old): new}

    def spread(self, target: Tensor, operation: str) -> NoReturn:
        """Start over, so that each sample has a tensor of its own where `target` is shared."""
        if target.dtype in self.habits.spread:
            raise Unsupported(f"`{operation}` writes each sample's values into one shared tensor")
        self.habits.spread.add(target.dtype)
        raise Again

    def protect(self, tensor: Tensor) -> Tensor:
        """The tensor, watched for writes; or a copy, if the function is known to write to it."""
        habits = self.habits
        if habits.writes_anywhere or (
            habits.written and private.storage_id(tensor) in habits.written
        ):
            return self.copy(tensor)
        self._protected.append(tensor)
        return tensor

    def copy(self, tensor: Tensor) -> Tensor:
        lanes = self.own_lanes()
        if lanes is not None and tensor.dtype in self.habits.spread:
            return lanes.spread(tensor)
        return tensor.clone()

    def freeze(self, tensors: Iterable[Tensor], operation: str) -> None:
        """Give this route up if any of these is written to."""
        self._frozen.update({private.storage_id(t): (t, operation) for t in tensors})

    def before_write(self, target: Tensor) -> None:
        storage = private.storage_id(target)
        self._storages.update(map(private.storage_id, self._protected))
        self._protected.clear()
        if storage in self._frozen:
            raise Unsupported(f"a view made by `{self._frozen[storage][1]}` is written to")
        if storage and storage in self._storages:
            self.habits.written.add(storage)
            self.habits.writes_anywhere = len(self.habits.written) > 3
            raise Again
        if self.shared and storage in map(private.storage_id, self.shared):
            self.spread(target, self.functions[-1].__name__)


def _needs_a_copy(tensor: Tensor) -> bool:
    plain = private.level_of(tensor) == -1
    return plain and not torch.is_inference_mode_enabled() and tensor.is_inference()
