"""Whether a loss is made of one term for each sample, which is what a row for each assumes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate

import torch
from torch import Tensor

from .. import torch_private
from ..errors import NeedsStatistics, Unsupported, is_out_of_memory, raise_any_interrupt
from ..reduce.whole import Whole
from .call import Call, nested
from .check import relative_error
from .driver import Run
from .memory import Budget, Meter
from .passes import plain_gradient

_REVIEWED = "the warnings of coupled samples"
_MOST_ELEMENTS = 2**20
"""How much of a gradient is compared: that of the smallest leaves."""
_UNEXPLAINED = 0.1
"""The share of a batch's gradient that rounding is not expected to reach."""

_COUPLED = (
    "`fn` couples its samples, as in-batch negatives or statistics of the batch do. A row is the "
    "gradient of its sample as a batch of one, which is then all zeros or another function's. For "
    "each sample's gradient within the batch, return a vector of the samples' losses and take "
    "fg.pixel_jacobian of that."
)
_PASS_THEM = (
    "so it seems to close over something with an entry for each sample, such as labels. A row then "
    "gets other samples' entries. Pass them to `fn` as an argument, so that they are split too."
)
_CLOSED_OVER = f"`fn` runs on all the samples but not on some of them, {_PASS_THEM}"
_BY_PLACE = f"`fn` treats a sample by its place in the batch, {_PASS_THEM}"


def review(call: Call, afresh: bool) -> None:
    """On a function's first call, caution if its samples do not stand alone."""
    if (_REVIEWED in call.memo and not afresh) or len(call.samples) < 2:
        return
    plain = all(type(t) in (Tensor, torch.nn.Parameter) for t in call.arguments.differentiated)
    if not plain or call.device.type == "meta" or nested() or torch_private.dispatch_mode_active():
        return
    warned = call.memo.setdefault(_REVIEWED, set())
    if (problem := _problem(call)) is not None:
        call.flags.caution(f"{call.settings.owner}: {problem}", warned)


def _problem(call: Call) -> str | None:
    """Take two slots of a batch, with two choices of samples for each. If the loss is a sum of the
    samples' terms, under any normaliser and with any term of the weights alone, the four batches'
    gradients are linearly dependent. Dropout does not matter: a slot always draws the same."""
    count, arguments = len(call.samples), call.arguments
    if count >= 4:
        a, b, c, d = ([n, n + 4] if count >= 16 else [n] for n in range(4))
        batches = [a + b, a + c, d + b, d + c]
    else:  # where nothing tells the slots apart, [1, 0] would explain any [0, 1]
        batched = any(arguments.axes[place] is not None for place in arguments.wrt)
        batches = [[0, 1], [0, 0], [1, 1], *[[1, 0]] * (call.rng.used or batched)]
    sizes = sorted((leaf.shape.numel(), n) for n, leaf in enumerate(call.leaves))
    ends = accumulate(size for size, _ in sizes)
    chosen = [n for (_, n), end in zip(sizes, ends, strict=True) if end <= _MOST_ELEMENTS]
    if sizes[0][0] > 16 * _MOST_ELEMENTS:  # such as a table, whose rows are never dense
        return None
    chosen, half = chosen or [sizes[0][1]], len(batches[0]) // 2
    whole, found, losses = call.as_one_batch("different"), [], []
    try:
        with call.budget.limited("two samples"):
            for samples in batches:
                loss, grads = _gradient(whole, samples, chosen)
                flat = [g.flatten()[:: g.numel() // _MOST_ELEMENTS | 1].cpu() for g in grads]
                real = (torch.view_as_real(g).flatten() if g.is_complex() else g for g in flat)
                found.append(torch.cat([g.float() for g in real]))
                losses.append(loss)
            swapped = _gradient(whole, batches[0][half:] + batches[0][:half], chosen[:1])[0]
    except (Exception, Unsupported, NeedsStatistics) as error:
        raise_any_interrupt(error)
        if found or is_out_of_memory(error) or count <= len(batches[0]):
            return None
    else:
        values = torch.stack(losses).cpu()
        if _is_independent(found, values.abs().max().item()):
            return _COUPLED
        return _BY_PLACE if not call.rng.used and _depends_on_order(values, swapped) else None
    return _CLOSED_OVER if _takes_only_all(call, len(batches[0])) else None


def _is_independent(vectors: list[Tensor], loss: float) -> bool:
    """Whether no combination of the vectors vanishes, by a margin."""
    gram = torch.stack([torch.stack([a @ b for b in vectors]) for a in vectors]).double()
    sizes = gram.diagonal().sqrt()
    if not gram.isfinite().all() or sizes.max() <= 1e-4 * loss:  # they may be rounding alone
        return False
    if len(vectors) == 3:  # a sample beside itself may have no gradient at all
        others = torch.linalg.pinv(gram[1:, 1:], rtol=1e-5, hermitian=True)
        return bool(
            gram[0, 0] - gram[0, 1:] @ others @ gram[1:, 0] > (_UNEXPLAINED * sizes.max()) ** 2
        )
    cosines = (gram / sizes / sizes[:, None]).nan_to_num(0)
    return bool(sizes.min() > 0 and torch.linalg.eigvalsh(cosines)[0] > _UNEXPLAINED**2)


def _depends_on_order(losses: Tensor, swapped: Tensor) -> bool:
    """Whether the first batch's loss changes with its slots swapped. Code that was written for
    one sample, and reads only one slot, gives two of the batches the same loss."""
    rounding = max(1e-4, 4 * torch.finfo(losses.dtype).eps) * losses.abs().max()
    least = rounding + _UNEXPLAINED * (losses.max() - losses.min())
    return len(losses.unique()) == len(losses) and bool(abs(swapped - losses[0]) > least)


def _takes_only_all(call: Call, few: int) -> bool:
    """Whether `fn` refuses a few samples and takes them all, as far as memory lets us try."""
    with Meter() as meter:
        if call.runs_on(few):
            return False
    room = call.budget.total()
    if 4 * meter.main.peak * len(call.samples) > room * few:
        return False
    with Budget(replace(call.settings, memory=room), call.device).meter("the whole batch"):
        return call.runs_on(len(call.samples))


def _gradient(
    whole: Call, samples: Sequence[int], leaves: Sequence[int]
) -> tuple[Tensor, list[Tensor]]:
    """`fn` on these samples as one batch, and its gradient for some of the leaves."""
    with whole.context(sample=0) as context:
        values = whole.arguments.of_samples(samples, detach=True)
        every = [values[place].requires_grad_() for place in whole.arguments.wrt]
        loss = whole.evaluate(context, values)[0].sum()
        grads = torch.autograd.grad(loss, [every[n] for n in leaves], materialize_grads=True)
    return loss.detach(), list(map(plain_gradient, grads))


def adds_up(call: Call, tolerance: float) -> bool | None:
    """Whether the first few rows add up to the gradient of `fn` on those samples together."""
    arguments, count = call.arguments, min(call.arguments.count or 0, 4)
    if count < 2 or call.rng.used:
        return None
    run = Run(call, [Whole()], keeps=False)
    with run.working():
        try:
            _, whole = _gradient(call, range(count), range(len(call.leaves)))
        except (RuntimeError, ValueError, TypeError, IndexError):  # it takes only one
            return None
        (rows,) = run.values_of(slice(0, count))
    axes = [arguments.axes[place] for place in arguments.wrt]
    sums = [
        own.movedim(0, axis) if isinstance(axis, int) else own.sum(0)
        for own, axis in zip(rows, axes, strict=True)
    ]
    means = [own / count for own in sums]
    return min(relative_error(sums, whole), relative_error(means, whole)) <= tolerance
