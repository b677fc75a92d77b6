"""Our own calls from the per-sample, pixel and patch benchmarks, by name, for `against`.

The longest are made smaller, so that none takes more than a few seconds. A name gives the size.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

import functional_grads as fg
from benchmarks import patches, peers, per_sample, pixel_workloads, workloads
from benchmarks.harness import Call

CPU = torch.device("cpu")


def _samples(name: str, job: str) -> Call:
    return peers.ours(workloads.per_sample(name, CPU))[job]


def _renderer(**kind: bool) -> Call:
    render, alpha = pixel_workloads.renderer(CPU, **kind)
    return partial(fg.pixel_jacobian(render), alpha)


def _pixels(build: Callable, reduce: Callable = fg.reduce.norm, **options: Any) -> Call:
    model, x = build()
    f, params = fg.make_pure(model)
    return partial(fg.pixel_jacobian(f, reduce=reduce(), **options), params, x)


def _many_patches(count: int) -> Call:
    transform = fg.input_patch_grad(workloads.stem(), patches.scattered(1024)[count])
    return partial(transform, patches.image(1024, CPU))


def _fields(size: int) -> Call:
    return partial(fg.receptive_field_grad(workloads.stem()), patches.image(size, CPU))


_PATCHES = [("stem", 1024), ("stem", 4096), ("resnet18", 2048), ("resnet18-softmax", 1024)]

JOBS: dict[str, Callable[[], Call]] = {
    **{
        f"samples:{name}:{job}": partial(_samples, name, job)
        for name in workloads.PER_SAMPLE
        for job in per_sample.JOBS
    },
    **{
        f"host:{name}:{job}": partial(_samples, name, job)
        for name in workloads.HOST_BOUND
        for job in ("norm", "clipped_sum")
    },
    "pixels:renderer": _renderer,
    "pixels:renderer-custom": partial(_renderer, custom=True),
    "pixels:renderer-hooks": partial(_renderer, hook=True),
    "pixels:segvit": partial(_pixels, pixel_workloads.segvit),
    "pixels:segvit-wide": partial(_pixels, pixel_workloads.segvit_wide),
    "pixels:unet:16x32": partial(_pixels, pixel_workloads.unet, pixels=fg.at[:, :, 48:64, 48:80]),
    "pixels:segformer:128:32-probes": partial(
        _pixels, partial(pixel_workloads.segformer, size=128), partial(fg.reduce.norm_estimate, 32)
    ),
    **{
        f"patch:{name}:{size}": partial(patches.job, name, size, True, CPU)
        for name, size in _PATCHES + patches.GLOBAL_NETWORKS
    },
    **{f"patch:stem:{count}-patches": partial(_many_patches, count) for count in (16, 1000)},
    "fields:stem:224": partial(_fields, 224),
}
