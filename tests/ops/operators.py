"""Every differentiable operator in torch's own catalogue of test inputs, through each route.

`python -m tests.ops.operators --samples 20` goes deeper than the tests do. It runs in a
process of its own, since importing the catalogue changes torch's global state.
"""

import argparse
import random
import sys
import warnings
from functools import partial

import optree
import torch

import functional_grads as fg

# Random, or with a result in lower precision, or with gradients that are not determined.
LEFT_OUT = "dropout rrelu fractional lowrank empty normal. bernoulli half bfloat multi_head cov."
# They are refused where a batch is split, or where a result does not depend on the input.
REFUSALS = ("depends on the others", "does not depend on the argument")
LARGEST, OUTPUTS, TOLERANCE = 700, 12, 1e-6


class Case:
    """One call of an operator, as a function from its differentiated operands to a short vector."""

    def __init__(self, op, sample):
        self.op = op
        self.leaves, self.spec = optree.tree_flatten((sample.input, sample.args, sample.kwargs))
        self.operands = {
            f"operand.{place}": leaf.detach().clone()
            for place, leaf in enumerate(self.leaves)
            if torch.is_tensor(leaf) and leaf.requires_grad and leaf.layout == torch.strided
        }

    def __call__(self, operands):
        leaves = [
            operands.get(f"operand.{place}", leaf.detach()) if torch.is_tensor(leaf) else leaf
            for place, leaf in enumerate(self.leaves)
        ]
        first, args, kwargs = self.spec.unflatten(leaves)
        results = filter(torch.is_tensor, optree.tree_leaves(self.op.op(first, *args, **kwargs)))
        real = [torch.view_as_real(r.resolve_conj()) if r.is_complex() else r for r in results]
        flat = torch.cat([r.reshape(-1) for r in real if r.is_floating_point()])
        return flat[:: max(1, len(flat) // OUTPUTS)]

    def scaled(self, operands, scale):
        """The first operand differs from sample to sample, and the others are weights."""
        (name, first), *_ = operands.items()
        return self({**operands, name: first * scale[0]}).sin().sum()

    def alone(self, name, x):
        return self({**self.operands, name: x[0] * 1}).sin().sum()


def joined(tensors):
    return torch.cat([tensor.flatten() for tensor in tensors])


def jacobian(fn, operands, graph=False):
    own = {name: t if graph else t.clone().requires_grad_() for name, t in operands.items()}
    options = {"retain_graph": True, "create_graph": graph, "materialize_grads": True}
    rows = [torch.autograd.grad(y, list(own.values()), **options) for y in fn(own).reshape(-1)]
    return torch.stack([joined(row) for row in rows])


def trials(case):
    """For each route: its name, our result and plain autograd's, both still to be computed."""
    operands, flat = case.operands, fg.reduce.flat()
    like = next(iter(operands.values()))
    scales = like.new_tensor([1.0, 0.97, 0.93])
    along = {name: torch.randn_like(t) for name, t in operands.items()}

    def rows(operands, graph=False):
        return torch.cat(
            [jacobian(partial(case.scaled, scale=s), operands, graph) for s in scales.split(1)]
        )

    def moved(steps):
        return case({n: t + along[n] * steps.sum() for n, t in operands.items()}).repeat(3)

    def column():
        return jacobian(case, operands) @ joined(along.values())

    def penalised(make):
        return jacobian(lambda own: make(own).square().sum(), operands)

    samples = fg.per_sample_grad(case.scaled, in_dims=(None, 0), reduce=flat)
    pixels = fg.pixel_jacobian(case, reduce=flat, mode="reverse")
    yield "samples", lambda: samples(operands, scales), lambda: rows(operands)
    yield "pixels", lambda: pixels(operands), lambda: jacobian(case, operands)
    yield "duals", lambda: fg.pixel_jacobian(case, reduce=fg.reduce.dot(along))(operands), column
    yield (
        "columns",
        lambda: fg.pixel_jacobian(moved)(like.new_zeros(2)),
        lambda: column().repeat(3)[:, None].expand(-1, 2),
    )
    if case.op.variant_test_name != "chunked":  # its backward pass only scales stored gradients
        yield (
            "penalty",
            lambda: penalised(lambda own: samples(own, scales)),
            lambda: penalised(lambda own: rows(own, graph=True)),
        )
    for name, tensor in operands.items():
        fn, x = partial(case.alone, name), torch.stack([tensor, 0.97 * tensor])
        yield (
            f"only {name}",
            lambda fn=fn, x=x: fg.per_sample_grad(fn, reduce=flat)(x),
            lambda fn=fn, x=x: torch.cat(
                [jacobian(lambda own: fn(own["x"]), {"x": one}) for one in x.split(1)]
            ),
        )


def outcomes(case):
    """For each trial that plain autograd can do: None, or what went wrong."""
    for name, ours, plain in trials(case):
        try:
            expected = plain()
        except (RuntimeError, TypeError, ValueError):
            continue
        if not expected.numel() or not expected.isfinite().all():
            continue
        try:
            error = (ours() - expected).abs().max() / expected.abs().max().clamp(min=1)
        except Exception as failure:
            if not any(refusal in str(failure) for refusal in REFUSALS):
                yield f"{name}: {type(failure).__name__}: {str(failure)[:150]}"
        else:
            yield None if error < TOLERANCE else f"{name}: off by {error:.1e}"


def cases(op, device, count):
    samples = list(op.sample_inputs(device, torch.float64, requires_grad=True))
    random.Random(0).shuffle(samples)
    found = (Case(op, sample) for sample in samples)
    small = [c for c in found if 0 < sum(t.numel() for t in c.operands.values()) < LARGEST]
    return [c for c in small if not any(t.is_complex() for t in c.operands.values())][:count]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=2, help="inputs for each operator")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--part", type=int, nargs=2, default=(0, 1), help="run part I of N")
    options = parser.parse_args()
    from torch.testing._internal.common_methods_invocations import op_db

    warnings.simplefilter("ignore")
    compared, wrong = 0, set()
    for op in op_db[options.part[0] :: options.part[1]]:
        name = f"{op.name}.{op.variant_test_name}"
        served = op.supports_autograd and torch.float64 in op.supported_dtypes(options.device)
        if served and not any(word in name for word in LEFT_OUT.split()):
            torch.manual_seed(0)
            found = [
                o for case in cases(op, options.device, options.samples) for o in outcomes(case)
            ]
            compared += len(found)
            wrong |= {f"{name} {outcome}" for outcome in found if outcome}
    print(*sorted(wrong), f"{compared} comparisons", sep="\n")
    sys.exit(bool(wrong) or not compared)


if __name__ == "__main__":
    main()
