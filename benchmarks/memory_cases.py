"""Jobs for the memory benchmark, named `workload:kind`. Together they take every route."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

import functional_grads as fg
from benchmarks import pixel_workloads, workloads

Job = tuple[Any, tuple[Any, ...]]
REDUCTIONS: dict[str, Callable[[], Any]] = {
    "rows": lambda: None,
    "norm": fg.reduce.norm,
    "sum": fg.reduce.sum,
    "clipped_sum": partial(fg.reduce.clipped_sum, 1.0),
    "gram": fg.reduce.gram,
    "project": partial(fg.reduce.project, 1024),
    "moments": fg.reduce.moments,
    "estimate": fg.reduce.norm_estimate,
}
CASES = """
    cnn:norm cnn:gram cnn:moments lstm:rows lstm:project resnet18:clipped_sum vit:norm
    gpt2:clipped_sum segvit:norm segvit:estimate segvit:project segvit-wide:norm unet:norm unet:sum
    renderer:scalar renderer:pose stem:patches stem:fields
""".split()  # noqa: SIM905


def job(case: str, scale: int, device: torch.device, **options: Any) -> Job:
    """A transform and its arguments; `scale` multiplies the batch, the pixels or the patches."""
    name, kind = case.split(":")
    build = {"renderer": _renderer, "stem": _patches}.get(name, _pixels)
    return (_samples if name in workloads.PER_SAMPLE else build)(name, kind, scale, device, options)


def _samples(name: str, kind: str, scale: int, device: torch.device, options: Any) -> Job:
    work = workloads.per_sample(name, device, scale * workloads.batch_size(name, device))
    f, params = fg.make_pure(work.model)

    def loss(params: Any, x: Tensor, y: Tensor) -> Tensor:
        return workloads.mean_loss(f(params, x), y)

    return fg.per_sample_grad(loss, reduce=REDUCTIONS[kind](), **options), (params, work.x, work.y)


def _pixels(name: str, kind: str, scale: int, device: torch.device, options: Any) -> Job:
    model, x = getattr(pixel_workloads, name.replace("-", "_"))(device)
    f, params = fg.make_pure(model)
    if name == "segvit-wide":  # the narrow route serves whole images
        x, options = torch.randn(scale, *x.shape[1:], device=device), {**options, "in_dims": ...}
    else:
        options = {**options, "pixels": fg.at[:, :, : 2 * scale]}
    return fg.pixel_jacobian(f, reduce=REDUCTIONS[kind](), **options), (params, x)


def _renderer(name: str, kind: str, scale: int, device: torch.device, options: Any) -> Job:
    render, alpha = pixel_workloads.renderer(device, round(256 * scale**0.5))
    if kind == "scalar":
        return fg.pixel_jacobian(render, **options), (alpha,)
    return fg.pixel_jacobian(lambda pose: render(pose.mean()), **options), (alpha.repeat(6),)


def _patches(name: str, kind: str, scale: int, device: torch.device, options: Any) -> Job:
    stem = workloads.stem(device).requires_grad_(False)
    if kind == "fields":
        side = round(128 * scale**0.5)
        image = torch.randn(1, 3, side, side, device=device)
        return fg.receptive_field_grad(stem, **options), (image,)
    corners = torch.randint(2048 - 32, (16 * scale, 2)).tolist()
    patches = [fg.at[:, :, i : i + 32, j : j + 32] for i, j in corners]
    image = torch.randn(1, 3, 2048, 2048, device=device)
    return fg.input_patch_grad(stem, patches, **options), (image,)
