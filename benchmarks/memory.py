"""The memory budget: does it hold, is the plan's estimate right, and is "auto" fast?

`budget` measures the peak above inputs and result, at the usual size and at ten times it.
`chunks` times "auto" against hand-picked chunk sizes. `texts` runs a pretrained language model over
a data set under a budget.
"""

from __future__ import annotations

import argparse
import inspect
import re
import sys
import tempfile
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils.data import DataLoader

import functional_grads as fg
from benchmarks import harness, workloads
from benchmarks.harness import Call
from benchmarks.memory_cases import CASES, job

TIMED_CASES = "mlp:norm cnn:norm lstm:norm resnet18:clipped_sum vit:norm gpt2:norm segvit:norm"
LANGUAGE_MODEL, TEXTS, TOKENS = "distilbert/distilgpt2", 512, 64


def _budgeted(case: str, scale: int, device: torch.device, memory: str) -> Call:
    transform, args = job(case, scale, device, memory=memory)
    return partial(transform, *args)


def budget(options: argparse.Namespace) -> str:
    device, lines = options.device, []
    for case in options.cases or CASES:
        for scale in (1, 10):
            transform, args = job(case, scale, device, memory=options.memory)
            plan = fg.explain(transform)(*args)
            del transform, args
            arguments = case, scale, device, options.memory
            first, second = harness.peaks_above_result(
                _budgeted, *arguments, device=device, preload=workloads.LIBRARIES
            )
            limit = 1e6 * float(options.memory.removesuffix("MB"))
            ratios = max(first, second) / limit, plan.peak_bytes / max(second, 1)
            lines.append([case, scale, plan.route, plan.chunk_size, first / 1e6, second / 1e6])
            lines[-1] += ratios
            print(*map(harness.cell, lines[-1]), file=sys.stderr, flush=True)  # this takes minutes
    header = ["case", "scale", "route", "chunk", "first call, MB", "second, MB"]
    header += ["larger / budget", "plan / second"]
    return harness.table(header, lines)


def chunks(options: argparse.Namespace) -> str:
    device, lines = options.device, []
    for case in options.cases or TIMED_CASES.split():
        scale = 2 if case.partition(":")[0] in ("resnet18", "vit", "gpt2", "segvit") else 10
        transform, args = job(case, scale, device)
        chosen = fg.explain(transform)(*args).chunk_size
        calls: dict[Any, Call] = {"auto": partial(transform, *args)}
        for size in {max(1, chosen // 4), max(1, chosen // 2), 2 * chosen, 4 * chosen}:
            transform, args = job(case, scale, device, chunk_size=size)
            calls[size] = partial(transform, *args)
        seconds = harness.medians(calls, device, options.repeats)
        auto = seconds.pop("auto")
        best = min(seconds, key=seconds.__getitem__)
        lines.append([case, scale, chosen, best, auto / seconds[best]])
    return harness.table(["case", "scale", "auto", "best other", "auto's time / best"], lines)


def real_texts() -> list[str]:
    """English paragraphs that every installation has: those of torch's own docstrings."""
    docs = (
        inspect.getdoc(value) or "" for space in (torch, torch.nn) for value in vars(space).values()
    )
    paragraphs = (" ".join(part.split()) for doc in docs for part in doc.split("\n\n"))
    return sorted({p for p in paragraphs if re.match(r"[A-Z][a-z]+ [a-z]+ ", p) and len(p) > 60})[
        :TEXTS
    ]


def over_texts(device: torch.device, chosen: list[str], group: Any = None) -> Call:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(LANGUAGE_MODEL, pad_token="<|endoftext|>")
    f, params = fg.make_pure(AutoModelForCausalLM.from_pretrained(LANGUAGE_MODEL).to(device))

    def loss(params: Any, batch: Any) -> Tensor:
        labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
        return f(params, **batch, labels=labels, use_cache=False).loss

    encode = partial(
        tokenizer, padding=True, truncation=True, max_length=TOKENS, return_tensors="pt"
    )
    loader = DataLoader(chosen, batch_size=32, collate_fn=encode)  # type: ignore[arg-type]
    reduce = {"norm": fg.reduce.norm(), "project": fg.reduce.project(1024)}
    transform = fg.per_sample_grad(loss, reduce=reduce, memory="2GB")
    return partial(fg.over_batches(transform, loader, group=group), params)


def _rank(rank: int, device: torch.device, chosen: list[str], folder: str) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    cut = len(chosen) // 3  # uneven, and not at the edge of a batch
    result = over_texts(device, chosen[cut:] if rank else chosen[:cut], dist.group.WORLD)()
    torch.save(result, f"{folder}/{rank}")
    dist.destroy_process_group()


def texts(options: argparse.Namespace) -> str:
    device, chosen = options.device, real_texts()
    call = over_texts(device, chosen)
    sum(p.sum() for p in call.args[0].values())  # type: ignore[attr-defined]  # reads the weights in
    with harness.HighWater(device) as water:
        result = call()
    error = (result["project"].norm(dim=1) / result["norm"] - 1).abs().median().item()
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(_rank, (device, chosen[: options.shared], folder), nprocs=2)
        merged = [torch.load(f"{folder}/{rank}") for rank in range(2)]
    gap = max(
        ((own[key] - one[: options.shared]).norm() / one[: options.shared].norm()).item()
        for own in merged
        for key, one in result.items()
    )
    lines = [
        ["texts", len(result["norm"])],
        ["peak, MB", water.peak / 1e6],
        ["median error of a projection's norm", error],
        [f"two ranks against one, on {len(merged[0]['norm'])} texts", gap],
    ]
    return harness.table([LANGUAGE_MODEL, ""], lines)


SECTIONS = {"budget": budget, "chunks": chunks, "texts": texts}


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--sections", nargs="+", choices=SECTIONS, default=["budget", "chunks"])
    parser.add_argument("--cases", nargs="+", help="such as cnn:norm, segvit:norm or stem:patches")
    parser.add_argument("--memory", default="256MB", help="the budget, in MB")
    parser.add_argument("--shared", type=int, default=TEXTS, help="texts for the two ranks")
    options = parser.parse_args()
    print(harness.setup(options.device))
    for section in options.sections:
        print(f"\n{SECTIONS[section](options)}", flush=True)


if __name__ == "__main__":
    main()
