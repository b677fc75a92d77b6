"""The promises to users: names, signatures, and the map behind stored projections."""

import inspect
import subprocess
import sys

import pytest
import torch

import functional_grads as fg

COMMON = "chunk_size='auto', memory=None, progress=None"
TYPES = "Check Estimate FieldGradients Kronecker Moments Operator Plan ReceptiveField Transform"
SIGNATURES = {
    fg: {
        "make_pure": "(module, *, select=None, batch_norm='error', detach=True)",
        "per_sample_grad": "(fn, argnums=0, *, in_dims=Ellipsis, reduce=None, has_aux=False, "
        f"randomness='different', {COMMON}, groups=None)",
        "pixel_jacobian": "(fn, argnums=0, *, pixels=None, in_dims=None, mode='auto', "
        f"reduce=None, has_aux=False, {COMMON})",
        "input_patch_grad": f"(fn, patch, argnums=0, *, cotangent=None, has_aux=False, {COMMON})",
        "receptive_field_grad": f"(fn, argnums=0, *, channels='sum', {COMMON})",
        "receptive_field": "(fn, argnums=0)",
        **dict.fromkeys(
            ["jacobian_operator", "hessian_operator", "gauss_newton_operator"],
            "(fn, argnums=0, *, chunk_size='auto', memory=None)",
        ),
        "cross_gram": "(transform, *, metric=None)",
        "over_batches": "(transform, batches, *, group=None, progress=None, store=None)",
        "load": "(path, *, verify=True)",
        "compile": "(transform, backend=None, *, frozen=False)",
        "explain": "(transform)",
        "check": "(transform)",
        "stream": "(transform)",
    },
    fg.reduce: {
        "flat": "()",
        "norm": "(per_leaf=False, *, metric=None)",
        "norm_estimate": "(probes=256, seed=0, *, metric=None)",
        "dot": "(tree, *, stacked=False, metric=None)",
        "gram": "(*, metric=None, block=None, trace=None)",
        "gram_estimate": "(block, probes=256, seed=0, *, metric=None)",
        "kronecker": "(max_side=4096)",
        "diagonal": "()",
        "diagonal_estimate": "(probes=64, seed=0)",
        "sparse": "()",
        "project": "(dim, seed=0, *, metric=None)",
        "sum": "(weights=None)",
        "outer_sum": "(weights=None)",
        "clipped_sum": "(max_norm, *, rule='clip')",
        "moments": "()",
        "map": "(fn)",
    },
    fg.plot: {
        "signed_map": "(values, image=None, *, limit=None, colorbar=True, ax=None)",
        "fields": "(values, *, limit=None, colorbar=True, ax=None)",
        "heatmap": "(values, image=None, *, ax=None)",
        "layer_norms": "(norms, *, depth=None, label=None, ax=None)",
        "gram": "(matrix, labels=None, *, cosine=False, limit=None, colorbar=True, ax=None)",
    },
}


@pytest.mark.parametrize("space", SIGNATURES, ids=lambda space: space.__name__)
def test_names_and_signatures(space):
    others = {"at", "plot", "reduce", *TYPES.split()} if space is fg else set()
    assert set(space.__all__) == SIGNATURES[space].keys() | others
    for name, expected in SIGNATURES[space].items():
        function = getattr(space, name)
        parameters = inspect.signature(function).parameters.values()
        bare = inspect.Signature([p.replace(annotation=p.empty) for p in parameters])
        assert str(bare) == expected
        assert ">>>" in function.__doc__


def test_the_projection_never_changes(device):
    def energy(a, b):
        return (a.square().sum() + b.square().sum()) / 2

    a = torch.arange(12.0, device=device).view(1, 3, 4)
    project = fg.per_sample_grad(energy, (0, 1), in_dims=0, reduce=fg.reduce.project(4, seed=7))
    assert project(a, a[:, 0] + 20).tolist() == [[24.0, -35.0, -3.0, -20.0]]


def test_a_call_imports_no_extras():
    program = (
        "import sys, torch, functional_grads as fg;"
        "fg.per_sample_grad(torch.sum)(torch.ones(2, 3));"
        "print(sorted({'matplotlib', 'torchvision', 'torch._dynamo'} & sys.modules.keys()))"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stdout.strip() == "[]", done.stderr
