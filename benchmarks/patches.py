"""Patches and receptive fields, against computing and cropping and against the loop."""

from __future__ import annotations

import argparse
import functools
import importlib
import multiprocessing
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch
from torch import Tensor, nn

import functional_grads as fg
from benchmarks import harness, patch_workloads, workloads

Row = tuple[str, Any, str]
CORNER, SIDE = (101, 203), 32
PATCH = fg.at[:, :, CORNER[0] : CORNER[0] + SIDE, CORNER[1] : CORNER[1] + SIDE]
GLOBAL_NETWORKS = [
    ("resnet18-groupnorm", 224),
    ("vit_tiny", 224),
    ("efficientnet_b0", 224),
    ("efficientnet_b0", 640),
]


def network(name: str, device: torch.device) -> nn.Module:
    if name == "stem":
        return workloads.stem(device)
    from torchvision import models

    torch.manual_seed(0)
    if name == "resnet18-groupnorm":
        model = models.resnet18(norm_layer=functools.partial(nn.GroupNorm, 32))
    elif name == "resnet18-softmax":
        model = nn.Sequential(models.resnet18(), nn.LogSoftmax(1))
    elif name == "vit_tiny":
        model = importlib.import_module("timm").create_model("vit_tiny_patch16_224")
    else:
        model = models.get_model(name)
    if name == "efficientnet_b0":  # with the initial statistics its gradient underflows
        torch.optim.swa_utils.update_bn([torch.randn(4, 3, 64, 64)], model)
    return model.eval().to(device)


def image(size: int, device: torch.device) -> Tensor:
    return torch.randn(1, 3, size, size, generator=torch.Generator().manual_seed(0)).to(device)


def cropped(model: Any, x: Tensor, patch: Any = PATCH) -> Any:
    x = x.detach().requires_grad_()
    (grad,) = torch.autograd.grad(model(x).sum(), x)
    return [grad[one] for one in patch] if isinstance(patch, list) else grad[patch]


def agree(got: Any, expected: Any) -> None:
    """Loosely, since in float32 a ReLU near zero may fall on either side."""
    pairs = zip(got, expected, strict=True)
    got, expected = (torch.cat([t.flatten() for t in side]) for side in zip(*pairs, strict=True))
    error = float((got.detach() - expected).norm() / expected.norm())
    if not error < 2e-2:
        raise AssertionError(f"the result is off by {error:.1e}")


def speed_up(model: Any, x: Tensor, patch: Any, options: argparse.Namespace) -> float:
    ours = fg.input_patch_grad(model, patch)
    agree(ours(x), cropped(model, x, patch))
    calls = {"crop": lambda: cropped(model, x, patch), "ours": lambda: ours(x)}
    seconds = harness.medians(calls, options.device, options.repeats, warm_up=False)
    return seconds["crop"] / seconds["ours"]


def job(name: str, size: int, ours: bool, device: torch.device) -> harness.Call:
    model, x = network(name, device), image(size, device)
    return (
        functools.partial(fg.input_patch_grad(model, PATCH), x)
        if ours
        else lambda: cropped(model, x)
    )


def megabytes(name: str, size: int, ours: bool, device: torch.device) -> float:
    return harness.peak_memory(job, name, size, ours, device, device=device) / 1e6


def first_call(size: int, device: torch.device) -> float:
    """Run in a fresh process: the first call, against computing and cropping once it is warm."""
    harness.setup(device)
    ours, crop = job("stem", size, True, device), job("stem", size, False, device)
    if device.type == "cuda":
        crop()  # loading cuDNN is an import
    first = harness.timed(ours, device)[0]
    return harness.medians({"crop": crop}, device, 3)["crop"] / first


def patch(options: argparse.Namespace) -> Iterator[Row]:
    device, size = options.device, 1024 * options.scale
    model, x = network("stem", device), image(size, device)
    ours, run = fg.input_patch_grad(model, PATCH), range(20)
    ratio = speed_up(model, x, PATCH, options)
    calls = {"crop": lambda: cropped(model, x), "ours": lambda: [ours(x) for _ in run]}
    seconds = harness.medians(calls, device, options.repeats, warm_up=False)
    each = seconds["ours"] / len(run)
    name = f"stem, 32² of {size}², repeated call of {each * 1e3:.1f} ms"
    yield name, seconds["crop"] / each, "× faster than cropping"
    yield "the same, one call with cold caches", ratio, "× faster"
    with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn")) as pool:
        yield "the same, first call", pool.submit(first_call, size, device).result(), "× faster"


def huge(options: argparse.Namespace) -> Iterator[Row]:
    device = options.device
    calls = {size: job("stem", size, True, device) for size in (1024, 8192)}
    seconds = harness.medians(calls, device, 5 * options.repeats)
    del calls
    yield "stem, 32² of 8192²", seconds[8192] / seconds[1024], "× the time at 1024²"
    yield "the same, memory above the image", megabytes("stem", 8192, True, device), "MB"


def head(options: argparse.Namespace) -> Iterator[Row]:
    device, size = options.device, 2048 * options.scale
    for name in ("resnet18", "resnet18-softmax"):
        model, x = network(name, device), image(size, device)
        yield (
            f"{name}, 32² of {size}²",
            speed_up(model, x, PATCH, options),
            "× faster than cropping",
        )


def head_memory(options: argparse.Namespace) -> Iterator[Row]:
    device, size = options.device, 2048 * options.scale
    for name in ("resnet18", "resnet18-softmax"):
        ratio = megabytes(name, size, True, device) / megabytes(name, size, False, device)
        yield f"{name}, 32² of {size}²", ratio, "× the memory of cropping"


def worst(options: argparse.Namespace) -> Iterator[Row]:
    device = options.device
    for name, size in GLOBAL_NETWORKS:
        ratio = 1 / speed_up(network(name, device), image(size, device), PATCH, options)
        yield f"{name}, global throughout, {size}²", ratio, "× the time of cropping"


def scattered(size: int) -> dict[int, list[Any]]:
    """A few patches and a great many, by their number."""
    generator, found = torch.Generator().manual_seed(0), {}
    for count in (16, 1000):
        corners = torch.randint(size - 48, (count, 2), generator=generator).tolist()
        sides = torch.randint(8, 49, (count,), generator=generator).tolist()
        found[count] = [
            fg.at[:, :, top : top + side, left : left + side]
            for (top, left), side in zip(corners, sides, strict=True)
        ]
    return found


def many(options: argparse.Namespace) -> Iterator[Row]:
    device, size = options.device, 1024 * options.scale
    model, x = network("stem", device), image(size, device)
    for count, patches in scattered(size).items():
        ratio = 1 / speed_up(model, x, patches, options)
        yield f"stem, {count} patches of 8² to 48² in {size}²", ratio, "× one full pass"


def fields(options: argparse.Namespace) -> Iterator[Row]:
    device, model = options.device, network("stem", options.device)
    x, ours = image(224, device).requires_grad_(), fg.receptive_field_grad(model)
    outputs = model(x).sum(1).flatten()
    sample = range(7, len(outputs), 157)

    def loop() -> list[Tensor]:
        return [torch.autograd.grad(outputs[i], x, retain_graph=True)[0] for i in sample]

    values, origins = ours(x)
    windows = [
        nn.functional.pad(grad[0], [43] * 4)[:, top + 43 : top + 86, left + 43 : left + 86]
        for grad, (top, left) in zip(loop(), origins.flatten(0, 1)[sample].tolist(), strict=True)
    ]
    agree(values.flatten(0, 2)[sample], windows)
    del values
    seconds = harness.medians({"loop": loop, "ours": lambda: ours(x)}, device, options.repeats)
    ratio = seconds["loop"] / len(sample) * len(outputs) / seconds["ours"]
    yield "stem, all fields at 224²", ratio, f"× faster than the loop, timed on {len(sample)} rows"


def area(options: argparse.Namespace) -> Iterator[Row]:
    device = options.device
    ours = fg.receptive_field_grad(network("stem", device))
    calls = {size: functools.partial(ours, image(size, device)) for size in (224, 448, 768)}
    calls[224]()
    seconds = harness.medians(calls, device, options.repeats, warm_up=False)
    for size in (448, 768):
        ratio = seconds[size] / seconds[224] * (224 / size) ** 2
        yield f"stem, all fields at {size}²", ratio, "× the time for each pixel at 224²"


def local(options: argparse.Namespace) -> Iterator[Row]:
    """Networks that are local, but reshape, attend in windows, or end in a loss."""
    for name in options.networks or patch_workloads.WORKLOADS:
        torch.manual_seed(0)
        with options.device:
            fn, x, where = patch_workloads.WORKLOADS[name]()
        yield name, speed_up(fn, x, where, options), "× faster than cropping"


def narrow(options: argparse.Namespace) -> Iterator[Row]:
    """Cones that start from the output's end."""
    device, size = options.device, 1024 * options.scale
    model, x = network("stem", device).requires_grad_(False), image(size, device)
    pixel, cotangent = fg.at[0, 3, 50, 70], torch.zeros(1, 64, size // 4, size // 4, device=device)
    cotangent[pixel] = 1
    calls = {
        "plain": lambda: cropped(lambda x: model(x)[pixel], x, ...),
        "a one-hot cotangent": functools.partial(
            fg.input_patch_grad(model, ..., cotangent=cotangent), x
        ),
        "one pixel's row": functools.partial(fg.pixel_jacobian(model, pixels=pixel), x),
    }
    expected, *results = (call() for call in calls.values())
    agree(results, [expected] * len(results))
    seconds = harness.medians(calls, device, options.repeats, warm_up=False)
    for name in [*calls][1:]:
        yield f"stem, {name}, {size}²", seconds["plain"] / seconds[name], "× faster than backward()"


JOBS = {
    f.__name__: f
    for f in (patch, local, narrow, huge, head, head_memory, worst, many, fields, area)
}


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("jobs", nargs="*", help=f"any of {', '.join(JOBS)}; all by default")
    parser.add_argument("--scale", type=int, help="multiplies the images' sides; 2 on CUDA")
    parser.add_argument("--networks", nargs="+", choices=patch_workloads.WORKLOADS, help="of local")
    options = parser.parse_args()
    options.scale = options.scale or (2 if options.device.type == "cuda" else 1)
    print(harness.setup(options.device))
    print(harness.table(["job", "measured", ""], []))
    for name in options.jobs or JOBS:
        for row in JOBS[name](options):
            print(harness.row(row), flush=True)


if __name__ == "__main__":
    main()
