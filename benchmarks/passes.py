"""What norms and a clipped sum cost in passes, beside the speed of the processor's two kernels.

`training` is the ordinary gradient, the loss and every norm from one call. `lora` is a clipped sum
for distilgpt2 with adapters of rank 8 on padded texts, beside Opacus.
"""

from __future__ import annotations

import argparse
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import functional_grads as fg
from benchmarks import harness, peers, per_sample, workloads
from benchmarks.harness import Call
from benchmarks.peers import Tree
from benchmarks.workloads import mean_loss

MODELS = ("resnet18", "convnext", "vit", "llama")
TARGETS = {"norm": 1.0, "clipped_sum": 1.3, "training": 1.3, "training, bfloat16": 1.5}


def kernels(device: torch.device) -> str:
    """The speed of one product as `mm`, and as a 1×1 convolution."""
    x, weight = torch.randn(2048, 768, device=device), torch.randn(768, 768, device=device)
    image = x.view(1, -1, 1, 768).permute(0, 3, 1, 2)
    calls = {
        "mm": partial(F.linear, x, weight),
        "convolution": partial(F.conv2d, image, weight[:, :, None, None]),
    }
    seconds, work = harness.medians(calls, device, 15), 2 * x.numel() * len(weight)
    return ", ".join(f"{name} at {work / own / 1e9:.0f} GFLOP/s" for name, own in seconds.items())


def training(work: workloads.Workload, half: bool) -> tuple[Call, Call]:
    """An ordinary pass, and our call that also gives each sample's loss and norm."""
    f, params = fg.make_pure(work.model)
    cast = partial(torch.autocast, work.x.device.type, torch.bfloat16, enabled=half)

    def ordinary() -> tuple[Tensor, ...]:
        with cast():
            loss = mean_loss(work.model(work.x), work.y)
        return torch.autograd.grad(loss, list(work.model.parameters()))

    def loss(params: Tree, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        with cast():
            value = mean_loss(f(params, x), y)
        return value, value

    reduce = {"gradient": fg.reduce.sum(), "norms": fg.reduce.norm()}
    ours = partial(fg.per_sample_grad(loss, reduce=reduce, has_aux=True), params, work.x, work.y)
    found = [leaf / len(work.x) for leaf in ours()[0]["gradient"].values()]
    require_close(found, ordinary(), 0.1 if half else per_sample.TOLERANCE)
    return ordinary, ours


def require_close(found: Any, expected: Any, tolerance: float) -> None:
    ours, theirs = (torch.cat([t.flatten() for t in own]) for own in (found, expected))
    if not (error := float((ours - theirs).norm() / theirs.norm())) < tolerance:
        raise AssertionError(f"the answer is {error:.1e} from autograd's")


def passes(name: str, options: argparse.Namespace) -> list[Any]:
    work = workloads.per_sample(name, options.device)
    calls, loop = peers.ours(work), peers.loop(work)
    require_close([calls["norm"]()], [loop["norm"]()], per_sample.TOLERANCE)
    totals = (own["clipped_sum"]().values() for own in (calls, loop))
    require_close(*totals, per_sample.TOLERANCE)
    calls = {job: calls[job] for job in ("norm", "clipped_sum")}
    calls["pass"], calls["training"] = training(work, half=False)
    if options.bfloat16:
        calls["half"], calls["training, bfloat16"] = training(work, half=True)
    seconds = harness.medians(calls, options.device, options.repeats, warm_up=False)
    jobs = [job for job in TARGETS if job in seconds]
    return [name, *(seconds[job] / seconds["half" if "16" in job else "pass"] for job in jobs)]


def lora_task(options: argparse.Namespace) -> tuple[Any, Tensor, Callable[..., Tensor]]:
    """A model of distilgpt2's shape, padded texts, and each text's loss from a model's call."""
    from peft import LoraConfig, get_peft_model
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(0)
    inner = GPT2LMHeadModel(GPT2Config(n_layer=6, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0))
    adapters = LoraConfig(
        r=8, target_modules=["c_attn"], fan_in_fan_out=True, init_lora_weights=False
    )
    ids = torch.randint(50257, (options.texts, 128))
    labels = ids.masked_fill(torch.arange(128) >= torch.randint(32, 129, (len(ids), 1)), -100)

    def losses(model: Callable[..., Any], labels: Tensor) -> Tensor:
        logits = model(labels.clamp(min=0), attention_mask=labels >= 0, use_cache=False).logits
        wanted = F.pad(labels[:, 1:], (0, 1), value=-100)
        each = F.cross_entropy(logits.flatten(0, 1), wanted.flatten(), reduction="none")
        return each.view(wanted.shape).sum(1) / (wanted >= 0).sum(1)

    return get_peft_model(inner, adapters).to(options.device), labels.to(options.device), losses


def lora(options: argparse.Namespace) -> str:
    from opacus.grad_sample.utils import wrap_model

    def opacus(mode: str) -> Call:
        own = lora_task(options)[0]
        weights = {name: p for name, p in own.named_parameters() if p.requires_grad}
        wrapped = wrap_model(own, grad_sample_mode=mode, loss_reduction="sum")

        def rows() -> Tree:
            losses(wrapped, labels).sum().backward()
            found = {name: p.grad_sample for name, p in weights.items()}
            wrapped.zero_grad(set_to_none=True)
            return found

        return peers.from_rows(rows)["clipped_sum"]

    model, labels, losses = lora_task(options)
    f, params = fg.make_pure(model)
    weights = [p for p in model.parameters() if p.requires_grad]
    reduce = fg.reduce.clipped_sum(peers.MAX_NORM)
    ours = fg.per_sample_grad(lambda p, labels: losses(partial(f, p), labels), reduce=reduce)
    calls = {
        "pass": lambda: torch.autograd.grad(losses(model, labels).mean(), weights),
        "ours": partial(ours, params, labels),
        **{f"opacus-{mode}": opacus(mode) for mode in options.modes},
    }
    for mode in options.modes:
        require_close(calls["ours"]().values(), calls[f"opacus-{mode}"]().values(), 1e-3)
    seconds = harness.medians(calls, options.device, options.repeats, warm_up=False)
    unit = seconds.pop("pass")
    return harness.table(["", *seconds], [["lora", *(own / unit for own in seconds.values())]])


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument(
        "--workloads", nargs="+", choices=[*MODELS, "lora"], default=[*MODELS, "lora"]
    )
    parser.add_argument("--bfloat16", action="store_true", help="very slow if it is emulated")
    parser.add_argument("--texts", type=int, default=16, help="lora's batch")
    modes = ["hooks", "ew", "functorch"]  # its ghost clipping takes a second backward pass
    parser.add_argument("--modes", nargs="+", choices=modes, default=["hooks"], help="Opacus'")
    options = parser.parse_args()
    per_sample.quieten_peers()
    print(f"{harness.setup(options.device)}; {kernels(options.device)}\n")
    print(harness.table(["passes", *TARGETS], [["at most", *TARGETS.values()]]))
    for name in options.workloads:
        print(
            f"\n{lora(options)}" if name == "lora" else harness.row(passes(name, options)),
            flush=True,
        )


if __name__ == "__main__":
    main()
