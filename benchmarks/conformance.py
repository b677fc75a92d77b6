"""Run the conformance suite beside plain `torch.func` and Opacus, and write its docs page."""

from __future__ import annotations

import argparse
import warnings
from collections import Counter
from collections.abc import Callable
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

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
JOBS = {
    "rows": "`per_sample_grad`",
    "norms": "the same, as norms and a Gram matrix",
    "pixels": "`pixel_jacobian` of three outputs, for weights and input",
    "pixel_norms": "the same for weights, as norms and a Gram matrix",
    "directions": "`pixel_jacobian` for two scalars that move weights and input",
    "patch": "`input_patch_grad`",
}
TEMPLATE = """\
# Tested architectures

{count} architectures in tiny configurations, unedited and called as their users call them: padded
batches, `labels=`, lists of targets. Every result is compared in float64 with plain `backward()`,
kept clear of [one fault in torch's BatchNorm](models.md#where-torch-itself-is-wrong).

{totals}

`python -m benchmarks.conformance` writes this page, and `pytest tests/conformance` asserts our
part. This run: {versions}, on {device}.

{libraries}

## Our routes

{routes}

The largest error is {error:.0e} of its tensor's largest value. Errors near 1e-7 belong to models
that compute a loss, a softmax or a norm in float32 whatever their dtype. These take the loop
because of their inputs:

{loops}

## Peers

`torch.func` is `vmap(grad(...))` over `functional_call`, with the MATH attention backend. Opacus is
`GradSampleModule(strict=False)` with its hooks. It splits the whole batch's loss, so its rows also
count as right if they average to the batch's gradient. Many of these failures go away once the
model or its inputs are edited, as those libraries' documentation describes.

{peers}
"""


class Result(NamedTuple):
    """How one architecture fared. Each verdict is "right", "wrong" or "error"."""

    routes: dict[str, str]
    error: float
    func: str
    opacus: str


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
    """Whether a peer's rows are "right" or "wrong", or it raised an "error"."""
    expected = sample_rows(make)
    try:
        actual = peer(make())
    except Exception:
        return "error"
    if any(getattr(actual[name], "shape", None) != rows.shape for name, rows in expected.items()):
        return "wrong"
    ours, theirs = flattened(expected), flattened({name: actual[name] for name in expected})
    distance = float((theirs - ours).norm() / ours.norm())
    if peer is opacus_hooks:
        whole = flattened(stacked([batch_gradients(make())]))[0]
        distance = min(distance, float((theirs.mean(0) - whole).norm() / whole.norm()))
    return "right" if distance < PEER_TOLERANCE else "wrong"


def measure(name: str, device: torch.device) -> Result:
    make = partial(build, name, device)
    outcomes = {job: TRIALS[job](make, make()) for job in JOBS}
    routes = {job: outcome.route for job, outcome in outcomes.items()}
    error = max(outcome.error for outcome in outcomes.values())
    return Result(routes, error, verdict(plain_vmap, make), verdict(opacus_hooks, make))


def by_answer(answers: dict[str, str]) -> str:
    """Name the architectures that gave each answer, but only count those of the commonest."""
    (usual, count), *others = Counter(answers.values()).most_common()
    parts = [
        f"**{answer}**: " + "; ".join(name for name in answers if answers[name] == answer)
        for answer, _ in reversed(others)
    ]
    return ". ".join([*parts, f"**{usual}**: {'the other' if others else 'all'} {count}"])


def page(results: dict[str, Result], device: torch.device) -> str:
    """The Markdown of the docs page."""
    right = [r for name, r in results.items() if r.error < ARCHITECTURES[name].tolerance]
    vectorised = sum(r.routes["rows"] != "loop" for r in right)
    totals = [["`functional_grads`", len(right), vectorised, len(results) - len(right), 0]]
    peers = {
        "Plain `torch.func`": {name: r.func for name, r in results.items()},
        "Opacus": {name: r.opacus for name, r in results.items()},
    }
    for peer, verdicts in peers.items():
        counts = Counter(verdicts.values())
        totals.append([peer, counts["right"], counts["right"], counts["wrong"], counts["error"]])
    libraries: dict[str, list[str]] = {}
    for name in results:
        libraries.setdefault(ARCHITECTURES[name].library, []).append(name)
    routes = [
        [what, by_answer({name: r.routes[job] for name, r in results.items()})]
        for job, what in JOBS.items()
    ]
    packages = ("torch", "torchvision", "timm", "transformers", "peft", "opacus")
    return TEMPLATE.format(
        count=len(results),
        totals=harness.table(["per-sample rows", "right", "vectorised", "wrong", "error"], totals),
        versions=", ".join(f"{name} {version(name)}" for name in packages),
        device="a GPU" if device.type == "cuda" else "a CPU",
        libraries=harness.table(
            ["from", "architectures"], [[key, "; ".join(names)] for key, names in libraries.items()]
        ),
        routes=harness.table(["job", "route"], routes),
        error=max(r.error for r in results.values()),
        loops="\n".join(f"- {n}: {a.loops}." for n, a in sorted(ARCHITECTURES.items()) if a.loops),
        peers=harness.table(
            ["peer", "result"], [[peer, by_answer(verdicts)] for peer, verdicts in peers.items()]
        ),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--output", type=Path, default=PAGE)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    with float64():
        names = tqdm(sorted(ARCHITECTURES), disable=None)
        text = page({name: measure(name, options.device) for name in names}, options.device)
    options.output.write_text(text)
    print(text)


if __name__ == "__main__":
    main()
