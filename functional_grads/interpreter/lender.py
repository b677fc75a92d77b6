"""The sandbox's care of modules: which are on loan, and what their calls have left on them."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import nn

from .. import torch_private
from ..errors import Again
from .autograd_state import AutogradState
from .batch_norm import Statistics
from .guard import Guard, RetryFlags
from .modules import Loan
from .scripts import check_script
from .snapshot import Contents, Snapshot


class Lender(Guard):
    def __init__(
        self, flags: RetryFlags, autograd_state: AutogradState | None, statistics: Statistics | None
    ) -> None:
        super().__init__(flags)
        self.autograd_state, self.statistics = autograd_state, statistics
        self.running = False
        self.loans: list[Loan] = []
        self.lent: set[int] = set()
        self.leftovers: list[tuple[nn.Module | None, list[Callable[[], Any]]]] = []
        """How to undo what calls left on modules; a pure call's entry names its module."""
        self.left: Contents = []
        """The modules as the function left them, which its hooks and custom backwards may read."""
        self.returned: list[Snapshot] = []
        """The state of the loans that ended before there were any of those."""
        self._called: dict[int, nn.Module] = {}
        self._turns: dict[int, int] = {}
        self.module: nn.Module | None = None
        """The module that was called last."""
        self.scripted = False
        """Whether a TorchScript module, whose operations no mode sees, was met."""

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
        with torch_private.without_function_modes():
            modules = [*self._called.values(), *(loan.root for loan in self.loans)]
            for p in {p for m in modules for p in m.parameters() if type(p) is nn.Parameter}:
                self.leftovers.append((None, [partial(setattr, p, "grad", p.grad)]))
                p.grad = None if p.grad is None else p.grad.clone()

    def meet_scripted(self, module: nn.Module, loan: Loan) -> None:
        self.scripted = True
        if not self.flags.writes_anywhere:  # its writes cannot be seen
            self.flags.writes_anywhere = True
            raise Again
        check_script(self, module, loan)

    def training(self, module: nn.Module) -> bool:
        """The module's mode at this loan of it in the call's first pass."""
        assert self.autograd_state is not None
        turn = self._turns[id(module)] = self._turns.get(id(module), -1) + 1
        return self.autograd_state.training.setdefault(
            (id(module), turn), (module, module.training)
        )[1]

    def has_backward_code(self) -> bool:
        return bool(self.hooks or self.functions)

    def _note_what_is_left(self) -> None:
        """As the function returns."""
        if self.has_backward_code():
            while self.loans:
                self.loans[-1].__exit__()
            self.left[:0] = [pair for snapshot in self.returned for pair in snapshot.present()]

    def _return_loans(self) -> None:
        while self.loans:
            self.loans[-1].__exit__()
        self.take_back()
