"""Private training: clipping rules and groups against flat clipping, and a model on two ranks.

The rules and groups are timed on `vit` and `gpt2`, beside Opacus. `sharded` starts two ranks, and
sets a clipped sum against an ordinary sharded forward and backward pass. Its peaks are above the
process as it was before the model existed, so they include the rank's shards.
"""

from __future__ import annotations

import argparse
import ctypes
import tempfile
from collections.abc import Callable
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

import functional_grads as fg
from benchmarks import harness, peers, workloads
from benchmarks.harness import Call
from benchmarks.peers import MAX_NORM, Tree
from benchmarks.per_sample import quieten_peers
from benchmarks.workloads import Workload, mean_loss, sample_losses

TOLERANCE = 5e-3
TARGETS = {"per-layer": 1.05, "normalize": 1.05, "groups": 1.3}
SHARDED_PEAK, SHARDED_TIME = 1.25, 1.6
RANKS = 2
SCALES = {
    "clip": lambda norm, bound: (bound / norm).clamp(max=1),
    "normalize": lambda norm, bound: bound / (norm + 0.01),
}


def transform(model: nn.Module, reduce: Any, **options: Any) -> Callable[..., Tree]:
    f, params = fg.make_pure(model)

    def loss(params: Tree, x: Tensor, y: Tensor) -> Tensor:
        return mean_loss(f(params, x), y)

    return partial(fg.per_sample_grad(loss, reduce=reduce, **options), params)


def ragged_ids(count: int) -> Tensor:
    """Groups of 1 to 8 samples, shuffled."""
    generator = torch.Generator().manual_seed(0)
    sizes = torch.randint(1, 9, (count,), generator=generator)
    ids = torch.arange(count).repeat_interleave(sizes)[:count]
    return ids[torch.randperm(count, generator=generator)]


def by_loop(work: Workload, bounds: dict[str, float], rule: str, ids: Tensor) -> Tree:
    params = dict(work.model.named_parameters())
    total = {name: torch.zeros_like(p) for name, p in params.items()}
    matches = [[name for name in params if fnmatchcase(name, pattern)] for pattern in bounds]
    for own in (ids == one for one in ids.unique()):
        loss = sample_losses(work.model(work.x[own]), work.y[own]).sum()
        row = dict(zip(params, torch.autograd.grad(loss, list(params.values())), strict=True))
        for names, bound in zip(matches, bounds.values(), strict=True):
            scale = SCALES[rule](nn.utils.get_total_norm([row[name] for name in names]), bound)
            for name in names:
                total[name].addcmul_(row[name], scale)
    return total


def require_close(found: Tree, expected: Tree, what: str) -> None:
    ours, theirs = (torch.cat([t[n].flatten() for n in expected]) for t in (found, expected))
    if not (error := float((ours - theirs).norm() / theirs.norm())) < TOLERANCE:
        raise AssertionError(f"{what} is {error:.1e} from the loop")


def opacus_per_layer(work: Workload) -> Call:
    """Its per-layer optimiser, which bounds each tensor and needs the hooks' dense rows."""
    from opacus.grad_sample.utils import wrap_model
    from opacus.optimizers import DPPerLayerOptimizer

    params = list(peers._for_opacus(work.model).parameters())
    wrapped = wrap_model(work.model, grad_sample_mode="hooks", loss_reduction="sum")
    optimizer = DPPerLayerOptimizer(
        torch.optim.SGD(params),
        noise_multiplier=0.0,
        max_grad_norm=[MAX_NORM * len(params) ** -0.5] * len(params),
        expected_batch_size=None,
        loss_reduction="sum",
    )

    def call() -> None:
        sample_losses(wrapped(work.x), work.y).sum().backward()
        optimizer.clip_and_accumulate()
        optimizer.zero_grad(set_to_none=True)

    return call


def rules(name: str, options: argparse.Namespace) -> list[list[Any]]:
    fresh = partial(workloads.per_sample, name, options.device)
    work = fresh()
    names = [name for name, _ in work.model.named_parameters()]
    layers = dict.fromkeys(f"{n.rpartition('.')[0]}.*" if "." in n else n for n in names)
    cases: dict[str, tuple[Any, str, Tensor | None]] = {
        "flat": (MAX_NORM, "clip", None),
        "per-layer": (dict.fromkeys(layers, MAX_NORM * len(layers) ** -0.5), "clip", None),
        "normalize": (MAX_NORM, "normalize", None),
        "groups": (MAX_NORM, "clip", ragged_ids(len(work.x))),
    }
    calls: dict[str, Call] = {}
    for case, (max_norm, rule, ids) in cases.items():
        reduce = fg.reduce.clipped_sum(max_norm, rule=rule)
        calls[case] = partial(transform(work.model, reduce, groups=ids), work.x, work.y)
        bounds = max_norm if isinstance(max_norm, dict) else {"*": max_norm}
        expected = by_loop(work, bounds, rule, torch.arange(len(work.x)) if ids is None else ids)
        require_close(calls[case](), expected, f"{name}, {case},")
    if not options.no_peers:
        # Opacus has no normalising rule. One would cost what its fastest flat clipping does.
        calls["opacus per-layer"] = opacus_per_layer(fresh())
        calls["opacus normalize"] = peers.opacus_ghost(fresh())["clipped_sum"]
    seconds = harness.medians(calls, options.device, options.repeats)
    theirs = {case: seconds.get(f"opacus {case}") for case in TARGETS}
    return [
        [
            name,
            case,
            seconds[case] / seconds["flat"],
            target,
            theirs[case] and theirs[case] / seconds[case],
        ]
        for case, target in TARGETS.items()
    ]


def large(name: str) -> tuple[Workload, nn.Module]:
    """So wide, on so few tokens, that its weights are most of its memory; and its blocks."""
    torch.manual_seed(0)
    if name == "vit":
        model, x, y = workloads._vit("base", 64, 4 * RANKS, depth=8)
        return Workload(model, x, y), model.blocks
    model, x, y = workloads._gpt2(4 * RANKS, layers=8, width=768, heads=12, words=8192, tokens=16)
    return Workload(model, x, y), model.inner.transformer.h


def on_a_rank(rank: int, name: str, options: argparse.Namespace, folder: str) -> None:
    from torch.distributed.fsdp import fully_shard

    device = torch.device("cuda", rank) if options.device.type == "cuda" else options.device
    harness.setup(device, threads=1)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    backend = "nccl" if device.type == "cuda" else "gloo"
    store = dist.FileStore(f"{folder}/store", RANKS)
    dist.init_process_group(backend, store=store, rank=rank, world_size=RANKS)
    work, blocks = large(name)
    expected = by_loop(work, {"*": MAX_NORM}, "clip", torch.arange(len(work.x)))
    mesh = dist.device_mesh.init_device_mesh(device.type, (RANKS,))
    for module in (*blocks, work.model):
        fully_shard(module, mesh=mesh)
    x, y = (t.chunk(RANKS)[rank].to(device) for t in (work.x, work.y))

    def ordinary() -> None:
        mean_loss(work.model(x), y).backward()
        work.model.zero_grad()

    ours = partial(transform(work.model, fg.reduce.clipped_sum(MAX_NORM)), x, y)
    require_close({n: t.full_tensor().cpu() for n, t in ours().items()}, expected, name)
    del expected
    calls = {"ordinary": ordinary, "ours": ours}
    seconds = harness.medians(calls, device, options.repeats)
    if device.type == "cpu":  # from now on, freed tensors go straight back to the system
        ctypes.CDLL(None).mallopt(harness._M_MMAP_THRESHOLD, 64 * 1024)
    shards, peaks = sum(p.to_local().nbytes for p in work.model.parameters()), {}
    for key, call in calls.items():
        with harness.HighWater(device) as water:
            call()
        peaks[key] = shards + water.peak
    torch.save((peaks, seconds), f"{folder}/{rank}")
    dist.destroy_process_group()


def sharded(name: str, options: argparse.Namespace) -> list[list[Any]]:
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(on_a_rank, (name, options, folder), RANKS)
        ranks = [torch.load(Path(folder, str(rank))) for rank in range(RANKS)]
    peak, taken = (max(own[n]["ours"] / own[n]["ordinary"] for own in ranks) for n in (0, 1))
    return [
        [name, "sharded: peak", peak, SHARDED_PEAK, None],
        [name, "sharded: time", taken, SHARDED_TIME, None],
    ]


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--workloads", nargs="+", default=["vit", "gpt2"], choices=["vit", "gpt2"])
    parser.add_argument("--only", choices=["rules", "sharded"], help="one half of the table")
    parser.add_argument("--no-peers", action="store_true", help="leave Opacus out")
    options = parser.parse_args()
    quieten_peers()
    print(harness.setup(options.device), end="\n\n")
    print(harness.table(["model", "case", "ratio", "at most", "Opacus' time over ours"], []))
    for part in (rules, sharded):
        for name in options.workloads if options.only in (None, part.__name__) else ():
            print(*map(harness.row, part(name, options)), sep="\n", flush=True)


if __name__ == "__main__":
    main()
