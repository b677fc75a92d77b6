from collections.abc import Mapping

import torch

TOLERANCES = {
    torch.float64: 1e-9,
    torch.complex128: 1e-9,
    torch.float32: 2e-4,
    torch.complex64: 2e-4,
    torch.float16: 2e-2,
    torch.bfloat16: 8e-2,
}
ON_CUDA = 1e-6
"""For float64 there: the reference's `weight_norm` kernel takes its square root in float32."""


def _pairs(actual, expected, path=""):
    if isinstance(expected, Mapping):
        assert list(actual) == list(expected), f"keys differ at {path or 'the root'}"
        for key in expected:
            yield from _pairs(actual[key], expected[key], f"{path}[{key!r}]")
    elif isinstance(expected, (tuple, list)):
        assert len(actual) == len(expected), f"lengths differ at {path or 'the root'}"
        for place, (a, e) in enumerate(zip(actual, expected, strict=True)):
            yield from _pairs(a, e, f"{path}[{place}]")
    elif expected is None:
        assert actual is None, f"{path} should be None"
    else:
        yield path, actual.detach(), expected.detach()


def assert_matches(actual, expected, tolerance=None):
    """Two trees agree in structure, shapes and values, relative to the largest expected value."""
    pairs = list(_pairs(actual, expected))
    assert pairs, "nothing to compare"
    scale = max(
        (e.abs().nan_to_num(0, 0).max().item() for _, _, e in pairs if e.numel()), default=0
    )
    for path, a, e in pairs:
        assert a.shape == e.shape, f"{path}: shape {tuple(a.shape)}, expected {tuple(e.shape)}"
        own = tolerance or TOLERANCES.get(a.dtype, 0)
        torch.testing.assert_close(
            a.to(e.device, e.dtype),
            e,
            rtol=own,
            atol=own * scale,
            equal_nan=True,
            msg=lambda text, path=path: f"{path}: {text}",
        )
