"""The register of architectures."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F

from tests.support.tasks import Task, jitter

BATCH = 3
CLASSES = 5


@dataclass(frozen=True)
class Architecture:
    library: str
    make: Callable[[], Task]
    loops: str | None  # why it cannot be vectorised, where it cannot
    rounds: bool  # it computes in float32 somewhere, whatever its dtype

    @property
    def tolerance(self):
        return 1e-5 if self.rounds else 1e-10


ARCHITECTURES: dict[str, Architecture] = {}


def register(library, name, *, loops=None, rounds=False):
    def add(make):
        ARCHITECTURES[name] = Architecture(library, make, loops, rounds)
        return make

    return add


def classifier(model, *shape):
    """Logits from one tensor, in eval mode, under cross-entropy."""
    x, y = torch.randn(BATCH, *shape), torch.randint(CLASSES, (BATCH,))
    return Task(
        model.eval(), (x, y), lambda net, x, y: F.cross_entropy(net(x), y), x, lambda net, x: net(x)
    )


def build(name, device="cpu"):
    """The named task, in the default dtype and the same at every call."""
    torch.manual_seed(0)
    task = ARCHITECTURES[name].make()
    jitter(task.model.to(torch.get_default_dtype()))
    return task.to(device)
