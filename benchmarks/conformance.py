"""Run the conformance suite beside plain `torch.func` and Opacus, and write its docs page."""

from __future__ import annotations

import argparse
import math
import warnings
from collections.abc import Callable
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from tqdm.auto import tqdm

from benchmarks import harness
from tests.conformance.zoo import ARCHITECTURES, build
from tests.support.tasks import Task, batch_gradients, flattened, float64, sample_rows, stacked
from tests.support.trials import TRIALS

PAGE = Path(__file__).parents[1] / "docs" / "conformance.md"
PEER_TOLERANCE = 1e-4
COLUMNS = {
    "rows": "rows",
    "norms": "norms",
    "pixels": "pixel rows",
    "pixel_norms": "pixel norms",
    "directions": "two inputs",
    "patch": "patch",
}
TEMPLATE = """\
# Conformance

{count} architectures in tiny configurations, unedited and called as their users call them: padded
batches, `labels=`, lists of targets. Every result is compared in float64 with plain `backward()`,
kept clear of [one fault in torch's BatchNorm](models.md#where-torch-itself-is-wrong).

| per-sample gradients from | right | of those, vectorised | wrong | error |
| --- | --- | --- | --- | --- |
{totals}

`python -m benchmarks.conformance` writes this page, and `pytest tests/conformance` asserts our
columns. This run: {versions}, on {device}.

## Our routes

| column | what runs |
| --- | --- |
| rows | `per_sample_grad` for all trainable parameters |
| norms | the same, reduced to norms and the Gram matrix |
| pixel rows | `pixel_jacobian` of three outputs, for the parameters and the input |
| pixel norms | the same for the parameters, reduced to norms and the Gram matrix |
| two inputs | `pixel_jacobian` for two scalars, which move the parameters and the input |
| patch | `input_patch_grad` |
| error | the largest in those six, relative to its tensor's largest value |

Errors near 1e-7 belong to models that compute a loss, a softmax or a norm in float32 whatever
their dtype.

{routes}

Per-sample gradients go through the loop for these, because of their inputs:

{loops}

## Peers on the same models

Both compute per-sample gradients of the unedited model. `torch.func` is `vmap(grad(...))` over
`functional_call`, with the MATH attention backend. Opacus is `GradSampleModule(strict=False)` with
its hooks. Opacus splits the whole batch's loss, which can weigh tokens or boxes differently from a
sample's own loss, so its rows also count as right if they average to the whole batch's gradient.
Many of these failures go away once the model or its inputs are edited, as those libraries'
documentation describes.

{peers}
"""


def plain_vmap(task: Task) -> dict[str, Tensor]:
    """Per-sample gradients by the recipe in torch's tutorial."""
    params = {name: p.detach() for name, p in task.model.named_parameters() if p.requires_grad}
    if task.batch_norm == "running":
        task.model.eval()

    def loss(params: dict[str, Tensor], *batch: Any) -> Tensor:
        def net(*args: Any, **kwargs: Any) -> Any:
            return torch.func.functional_call(task.model, params, args, kwargs)

        return task.loss(net, *batch)

    def one_sample_batches(part: Any) -> Any:
        if isinstance(part, list):
            raise TypeError("vmap cannot map over a list of samples")
        return (
            part[:, None] if isinstance(part, Tensor) else {k: v[:, None] for k, v in part.items()}
        )

    transform = torch.func.vmap(torch.func.grad(loss), (None, *[0] * len(task.batch)))
    with sdpa_kernel(SDPBackend.MATH):
        return transform(params, *map(one_sample_batches, task.batch))


def opacus_hooks(task: Task) -> dict[str, Tensor]:
    """Per-sample gradients from Opacus's hooks, on the whole batch."""
    from opacus import GradSampleModule

    if task.batch_norm == "running":
        task.model.eval()
    wrapped = GradSampleModule(task.model, strict=False)
    for module in task.model.modules():
        # Its forward hook skips a module in eval mode, so that hook alone sees training mode.
        mode = module.training
        module.register_forward_pre_hook(lambda m, _, mode=mode: setattr(m, "training", mode))
        module.register_forward_hook(lambda m, *_: setattr(m, "training", True), prepend=True)
    task.loss(wrapped, *task.batch).backward()
    rows = {}
    for name, p in task.model.named_parameters():
        found = getattr(p, "grad_sample", None)
        rows[name] = p.new_zeros(len(task.signal), *p.shape) if found is None else found
    return rows


def verdict(peer: Callable[[Task], dict[str, Tensor]], make: Callable[[], Task]) -> str:
    """Whether a peer's rows are right, and if not, how it went wrong."""
    expected = sample_rows(make)
    try:
        actual = peer(make())
    except Exception as error:
        reason = " ".join(str(error).replace("|", "/").replace("`", "").split()[:12])
        return f"error: `{type(error).__name__}: {reason[:90]}`"
    for name, rows in expected.items():
        if not isinstance(actual[name], Tensor) or actual[name].shape != rows.shape:
            return f"wrong: `{name}` has no row for each sample"
    ours, theirs = flattened(expected), flattened({name: actual[name] for name in expected})
    distance = float((theirs - ours).norm() / ours.norm())
    if peer is opacus_hooks:
        whole = flattened(stacked([batch_gradients(make())]))[0]
        distance = min(distance, float((theirs.mean(0) - whole).norm() / whole.norm()))
    if math.isnan(distance):
        return "wrong: NaN"
    return "right" if distance < PEER_TOLERANCE else f"wrong: by {100 * distance:.2g}%"


def totals(contestant: str, verdicts: list[str], vectorised: int | None = None) -> str:
    """One line of the summary table."""
    right, wrong, failed = (
        sum(v.startswith(word) for v in verdicts) for word in ("right", "wrong", "error")
    )
    cells = [contestant, right, right if vectorised is None else vectorised, wrong, failed]
    return "| " + " | ".join(map(str, cells)) + " |"


def page(device: torch.device) -> str:
    """Run everything, and return the Markdown."""
    routes, peers, ours, vectorised = [], [], [], 0
    for name, architecture in tqdm(sorted(ARCHITECTURES.items()), disable=None):
        make = partial(build, name, device)
        outcomes = {column: TRIALS[column](make, make()) for column in COLUMNS}
        error = max(outcome.error for outcome in outcomes.values())
        ours.append("right" if error < architecture.tolerance else "wrong")
        vectorised += ours[-1] == "right" and outcomes["rows"].route != "loop"
        taken = [outcome.route for outcome in outcomes.values()]
        routes.append([name, architecture.library, *taken, f"{error:.0e}"])
        peers.append([name, verdict(plain_vmap, make), verdict(opacus_hooks, make)])
    libraries = ("torch", "torchvision", "timm", "transformers", "peft", "opacus")
    summary = [
        totals("`functional_grads`", ours, vectorised),
        totals("plain `torch.func`", [line[1] for line in peers]),
        totals("Opacus", [line[2] for line in peers]),
    ]
    return TEMPLATE.format(
        count=len(ARCHITECTURES),
        totals="\n".join(summary),
        versions=", ".join(f"{name} {version(name)}" for name in libraries),
        device="a GPU" if device.type == "cuda" else "a CPU",
        routes=harness.table(["architecture", "from", *COLUMNS.values(), "error"], routes),
        loops="\n".join(f"- {n}: {a.loops}." for n, a in sorted(ARCHITECTURES.items()) if a.loops),
        peers=harness.table(["architecture", "plain `torch.func`", "Opacus"], peers),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--output", type=Path, default=PAGE)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    with float64():
        text = page(options.device)
    options.output.write_text(text)
    print(text)


if __name__ == "__main__":
    main()
