"""The contestants of the per-sample benchmark, each used as its own documentation advises.

A contestant takes a workload of its own, which it may alter, and returns one call for each job that
it offers. Setting up (wrapping, hooking, converting layers) is not timed.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.harness import Call
from benchmarks.workloads import LanguageModel, Recurrent, Workload, mean_loss, sample_losses

Jobs = dict[str, Call]
Tree = dict[str, Tensor]

MAX_NORM = 1.0
PROJECTION_DIM = 1024


def ours(work: Workload, wrap: Callable[[Any], Any] = lambda transform: transform) -> Jobs:
    """`functional_grads`, with every option at its default."""
    import functional_grads as fg

    f, params = fg.make_pure(work.model)

    def loss(params: Tree, x: Tensor, y: Tensor) -> Tensor:
        return mean_loss(f(params, x), y)

    reductions: dict[str, Any] = {
        "rows": None,
        "norm": fg.reduce.norm(),
        "clipped_sum": fg.reduce.clipped_sum(MAX_NORM),
        "gram": fg.reduce.gram(),
        "project": fg.reduce.project(PROJECTION_DIM),
    }
    return {
        job: partial(wrap(fg.per_sample_grad(loss, reduce=reduce)), params, work.x, work.y)
        for job, reduce in reductions.items()
    }


def replayed(work: Workload, **options: Any) -> Jobs:
    """The same through `fg.compile`. A job's first call records it."""
    import functional_grads as fg

    return ours(work, partial(fg.compile, **options))


def loop(work: Workload) -> Jobs:
    """One backward pass for each sample, keeping no more than the job needs."""
    params = dict(work.model.named_parameters())

    def gradients() -> Iterator[tuple[Tensor, ...]]:
        for x, y in zip(work.x.split(1), work.y.split(1), strict=True):
            yield torch.autograd.grad(mean_loss(work.model(x), y), list(params.values()))

    def rows() -> Tree:
        result = {name: p.new_empty(len(work.x), *p.shape) for name, p in params.items()}
        for i, row in enumerate(gradients()):
            for leaf, grad in zip(result.values(), row, strict=True):
                leaf[i] = grad
        return result

    def clipped_sum() -> Tree:
        total = {name: torch.zeros_like(p) for name, p in params.items()}
        for row in gradients():
            scale = _scales(nn.utils.get_total_norm(row))
            for leaf, grad in zip(total.values(), row, strict=True):
                leaf.addcmul_(grad, scale)
        return total

    def norm() -> Tensor:
        return torch.stack([nn.utils.get_total_norm(row) for row in gradients()])

    return {**from_rows(rows), "norm": norm, "clipped_sum": clipped_sum}


def vmap_grad(work: Workload) -> Jobs:
    """Plain `vmap(grad)`, with the attention backend that has batching rules."""
    params = {name: p.detach() for name, p in work.model.named_parameters()}

    def loss(params: Tree, x: Tensor, y: Tensor) -> Tensor:
        return mean_loss(torch.func.functional_call(work.model, params, x[None]), y[None])

    transform = torch.func.vmap(torch.func.grad(loss), in_dims=(None, 0, 0), randomness="different")

    def rows() -> Tree:
        with sdpa_kernel(SDPBackend.MATH):
            return transform(params, work.x, work.y)

    return from_rows(rows)


def compiled_vmap_grad(work: Workload) -> Jobs:
    """The same under `torch.compile`, reduction included. A job's first call compiles it."""
    torch.compiler.reset()  # all workloads share these functions, and so their limit of recompiles
    return {job: torch.compile(call) for job, call in vmap_grad(work).items()}


def opacus_rows(work: Workload, mode: str) -> Jobs:
    """Opacus's `grad_sample`, from its hooks or from ExpandedWeights."""
    from opacus.grad_sample.utils import wrap_model

    params = dict(_for_opacus(work.model).named_parameters())
    wrapped = wrap_model(work.model, grad_sample_mode=mode, loss_reduction="sum")

    def rows() -> Tree:
        sample_losses(wrapped(work.x), work.y).sum().backward()
        result = {name: p.grad_sample for name, p in params.items()}  # type: ignore[attr-defined]
        wrapped.zero_grad(set_to_none=True)
        return result

    return from_rows(rows)


def opacus_ghost(work: Workload) -> Jobs:
    """Opacus's ghost clipping, or its fast gradient clipping where weights are tied."""
    from opacus.grad_sample import GradSampleModuleFastGradientClipping
    from opacus.optimizers import DPOptimizerFastGradientClipping
    from opacus.utils.fast_gradient_clipping_utils import DPTensorFastGradientClipping

    params = dict(_for_opacus(work.model).named_parameters())
    options = {"max_grad_norm": MAX_NORM, "loss_reduction": "sum"}
    wrapped = GradSampleModuleFastGradientClipping(
        work.model, use_ghost_clipping=not isinstance(work.model, LanguageModel), **options
    )
    optimizer = DPOptimizerFastGradientClipping(
        torch.optim.SGD(params.values()), noise_multiplier=0.0, expected_batch_size=None, **options
    )

    def norm() -> Tensor:
        sample_losses(wrapped(work.x), work.y).sum().backward()
        _take(params, "grad")
        return wrapped.get_norm_sample()

    def clipped_sum() -> Tree:
        losses = sample_losses(wrapped(work.x), work.y)
        DPTensorFastGradientClipping(wrapped, optimizer, losses, "sum").backward()
        return _take(params, "grad")

    return {"norm": norm, "clipped_sum": clipped_sum}


def backpack(work: Workload) -> Jobs:
    """BackPACK's `BatchGrad` and `BatchL2Grad` extensions."""
    import backpack as library
    from backpack.extensions import BatchGrad, BatchL2Grad

    model = library.extend(_for_hooks(work.model))
    params = dict(model.named_parameters())

    def run(extension: Any) -> Tree:
        with library.backpack(extension):
            sample_losses(model(work.x), work.y).sum().backward()
        _take(params, "grad")
        if missing := [name for name, p in params.items() if not hasattr(p, extension.savefield)]:
            raise NotImplementedError(f"no result for {missing[0]}")
        return _take(params, extension.savefield)

    def norm() -> Tensor:
        return torch.stack(list(run(BatchL2Grad()).values())).sum(0).sqrt()

    return {**from_rows(lambda: run(BatchGrad())), "norm": norm}


def torchjd(work: Workload) -> Jobs:
    """TorchJD's Gramian engine. It takes recurrent layers only with `batch_dim=None`."""
    from torchjd.autogram import Engine

    model = _for_hooks(work.model)
    engine = Engine(model, batch_dim=None if isinstance(model, Recurrent) else 0)

    def gram() -> Tensor:
        return engine.compute_gramian(sample_losses(model(work.x), work.y))

    def clipped_sum() -> Tree:
        losses = sample_losses(model(work.x), work.y)
        losses.backward(_scales(engine.compute_gramian(losses).diagonal().sqrt()))
        return _take(dict(model.named_parameters()), "grad")

    return {"gram": gram, "norm": lambda: gram().diagonal().sqrt(), "clipped_sum": clipped_sum}


def from_rows(rows: Callable[[], Tree]) -> Jobs:
    """Every job from stored rows, leaf by leaf, as Opacus's optimizer clips them."""

    def norms(tree: Tree) -> Tensor:
        return torch.stack([g.flatten(1).norm(dim=1) for g in tree.values()]).norm(dim=0)

    def clipped_sum() -> Tree:
        tree = rows()
        scales = _scales(norms(tree))
        return {name: torch.einsum("i,i...", scales, g) for name, g in tree.items()}

    def gram() -> Tensor:
        flat = (g.flatten(1) for g in rows().values())
        return torch.stack([g @ g.T for g in flat]).sum(0)

    return {"rows": rows, "norm": lambda: norms(rows()), "clipped_sum": clipped_sum, "gram": gram}


def _scales(norms: Tensor) -> Tensor:
    return (MAX_NORM / norms).clamp(max=1.0)


def _take(params: dict[str, nn.Parameter], field: str) -> Tree:
    """Move results off the parameters, so that one call leaves nothing for the next."""
    result = {name: getattr(p, field) for name, p in params.items()}
    for p in params.values():
        setattr(p, field, None)
    return result


def _for_hooks(model: nn.Module) -> nn.Module:
    """Module hooks need operations out of place, and a batch axis on every module's input."""
    for module in model.modules():
        if isinstance(module, nn.ReLU):
            module.inplace = False
        if isinstance(module, LanguageModel):
            module.batched_positions = True
        if type(module).__name__ == "BasicBlock":
            module.forward = partial(_residual_out_of_place, module)  # type: ignore[method-assign]
    return model


def _residual_out_of_place(block: Any, x: Tensor) -> Tensor:
    branch = block.bn2(block.conv2(block.relu(block.bn1(block.conv1(x)))))
    return torch.relu(branch + (x if block.downsample is None else block.downsample(x)))


def _for_opacus(model: nn.Module) -> nn.Module:
    from opacus.validators import ModuleValidator

    if isinstance(model, Recurrent):
        device = model.head.weight.device
        model.lstm = ModuleValidator.fix(model.lstm).to(device)  # its DPLSTM
    return _for_hooks(model)


OURS, COMPILED = "ours", "vmap-compiled"
REPLAYED = {
    "fg.compile": replayed,
    "frozen": partial(replayed, frozen=True),
    "inductor": partial(replayed, backend="inductor", frozen=True),
}
CONTESTANTS: dict[str, Callable[[Workload], Jobs]] = {
    OURS: ours,
    "loop": loop,
    "vmap": vmap_grad,
    COMPILED: compiled_vmap_grad,
    "opacus-hooks": partial(opacus_rows, mode="hooks"),
    "opacus-ew": partial(opacus_rows, mode="ew"),
    "opacus-ghost": opacus_ghost,
    "backpack": backpack,
    "torchjd": torchjd,
}
LIBRARIES = ("opacus", "backpack", "torchjd.autogram")
