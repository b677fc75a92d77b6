"""Long texts under activation checkpoints, beside an ordinary checkpointed training step.

The model is a Llama of width 256 with `gradient_checkpointing_enable()`. Times and peaks are ratios
to `loss.backward()` on the same batch; each peak, result included, comes from a fresh process.
"""

from __future__ import annotations

import argparse
import warnings
from functools import partial

import peft
import torch
import transformers as hf
from torch import Tensor, nn

import functional_grads as fg
from benchmarks import harness
from benchmarks.harness import Call

JOBS = {"norm": fg.reduce.norm(), "clipped_sum": fg.reduce.clipped_sum(1.0)}
VOCABULARY = 2048
PEAK_TARGET = 1.5
_PRELOAD = ["peft", "transformers.models.llama.modeling_llama"]
TIME_TARGETS = {"lora": {"norm": 1.2, "clipped_sum": 1.5}, "all": {"norm": 1.2, "clipped_sum": 2.2}}


def long(weights: str, texts: int, options: argparse.Namespace) -> tuple[nn.Module, Tensor]:
    torch.manual_seed(0)
    sizes = {"hidden_size": 256, "intermediate_size": 688, "num_attention_heads": 4}
    config = hf.LlamaConfig(
        vocab_size=VOCABULARY, num_hidden_layers=options.layers, use_cache=False, **sizes
    )
    model = hf.LlamaForCausalLM(config)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)  # its new name is not in older releases
        model.gradient_checkpointing_enable({"use_reentrant": options.reentrant})
    if weights == "lora":
        model = peft.get_peft_model(model, peft.LoraConfig(r=8, init_lora_weights=False))
    ids = torch.randint(VOCABULARY, (texts, options.tokens), device=options.device)
    return model.to(options.device).train(), ids


def build(job: str, weights: str, texts: int, options: argparse.Namespace) -> Call:
    torch.set_num_threads(options.threads)
    model, ids = long(weights, texts, options)
    if job == "step":

        def step() -> list[Tensor]:
            model(ids, labels=ids).loss.backward()
            grads = [p.grad for p in model.parameters() if p.grad is not None]
            model.zero_grad()
            return grads

        return step
    f, params = fg.make_pure(model)
    transform = fg.per_sample_grad(lambda p, ids: f(p, ids, labels=ids).loss, reduce=JOBS[job])
    return partial(transform, params, ids)


def require_right(weights: str, options: argparse.Namespace) -> None:
    """One text's norm is that of the ordinary gradient."""
    norm, step = (build(job, weights, 1, options)() for job in ("norm", "step"))
    torch.testing.assert_close(norm[0], nn.utils.get_total_norm(step), rtol=1e-3, atol=0)


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--weights", nargs="+", choices=list(TIME_TARGETS), default=TIME_TARGETS)
    parser.add_argument("--texts", nargs="+", type=int, default=[1, 4])
    parser.add_argument("--layers", type=int, default=24)
    parser.add_argument("--tokens", type=int, default=2048)
    parser.add_argument("--threads", type=int, default=harness.CPU_THREADS)
    parser.add_argument("--reentrant", action="store_true", help="the older kind of checkpoint")
    parser.add_argument("--measure", nargs="+", choices=["time", "peak"], default=["time", "peak"])
    parser.set_defaults(repeats=3)
    options = parser.parse_args()
    print(harness.setup(options.device, options.threads), end="\n\n")
    print(harness.table(["weights", "texts", "measure", "a step", *JOBS, "targets"], []))
    for weights in options.weights:
        require_right(weights, argparse.Namespace(**{**vars(options), "layers": 2}))
        for texts in options.texts:
            case, jobs = (weights, texts, options), ["step", *JOBS]
            if "time" in options.measure:
                calls = {job: build(job, *case) for job in jobs}
                step, *ours = harness.medians(calls, options.device, options.repeats).values()
                targets = ", ".join(map(str, TIME_TARGETS[weights].values()))
                line = ["time", f"{step:.3g} s", *(own / step for own in ours), targets]
                print(harness.row([weights, texts, *line]), flush=True)
            if "peak" in options.measure:
                peak = partial(harness.peak_memory, device=options.device, preload=_PRELOAD)
                step, *ours = (peak(build, job, *case) for job in jobs)
                line = ["peak", f"{step / 1e6:.0f} MB", *(own / step for own in ours), PEAK_TARGET]
                print(harness.row([weights, texts, *line]), flush=True)


if __name__ == "__main__":
    main()
