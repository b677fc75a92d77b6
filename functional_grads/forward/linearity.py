"""In which arguments is an ATen operation linear?

A backward pass can be transposed only if it is linear in the cotangent. No numerical test shows
that (a clip is linear until it bites), so it is read off the operations that the pass runs.
"""

# ruff: noqa: SIM905
from __future__ import annotations

from functools import cache
from typing import Any

from ..ops import name_of

Group = tuple[str, ...]

# Linear in their first argument, with the others held fixed.
_FIRST = """
    alias as_strided clone _conj _conj_physical conj_physical detach diagonal expand _neg_view
    permute repeat reshape _reshape_alias select slice split split_with_sizes squeeze t _to_copy
    transpose unbind unfold unsafe_split unsafe_split_with_sizes _unsafe_view unsqueeze view
    view_as_complex view_as_real narrow_copy view_copy flip roll rot90 tril triu diag_embed trace
    neg sum mean cumsum div deg2rad rad2deg zero index _unsafe_index index_select gather take
    masked_select embedding _fft_c2c _fft_c2r _fft_r2c im2col col2im pixel_shuffle pixel_unshuffle
    channel_shuffle avg_pool2d avg_pool3d _adaptive_avg_pool2d _adaptive_avg_pool3d max_unpool2d
    max_unpool3d reflection_pad1d reflection_pad2d reflection_pad3d replication_pad1d
    replication_pad2d replication_pad3d upsample_nearest1d upsample_nearest2d upsample_nearest3d
    _upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d upsample_linear1d
    upsample_bilinear2d upsample_bicubic2d upsample_trilinear3d _upsample_bilinear2d_aa
    _upsample_bicubic2d_aa grid_sampler_2d grid_sampler_3d cholesky_solve triangular_solve xlogy
    special_xlog1py
""".split()

# Linear in the arguments of one group taken together: those that are constants must be zero.
_SPELT = {
    "add sub rsub where": "self other",
    "mul linalg_cross vdot": "self | other",
    "mm bmm": "self | mat2",
    "cat stack block_diag": "tensors",
    "masked_fill index_fill constant_pad_nd": "self value",
    "index_put _index_put_impl _unsafe_index_put": "self values",
    "index_add index_copy masked_scatter put": "self source",
    "scatter_add slice_scatter select_scatter diagonal_scatter as_strided_scatter": "self src",
    "linalg_solve_triangular linalg_lu_solve _linalg_solve_ex": "B",
    "scatter": "self src value",
    "complex": "real imag",
    "ormqr": "input3",
    "lerp": "self end",
    "copy": "src",
    "fill": "value",
    "dot": "self | tensor",
    "mv": "self | vec",
    "addmm": "self mat1 | self mat2",
    "addmv": "self mat | self vec",
    "addr": "self vec1 | self vec2",
    "baddbmm": "self batch1 | self batch2",
    "addcmul": "self tensor1 | self tensor2",
    "addcdiv": "self tensor1",
    "convolution": "input bias | weight bias",
    "_trilinear": "i1 | i2 | i3",
}
_GROUPS = {
    name: [tuple(group.split()) for group in groups.split("|")]
    for names, groups in _SPELT.items()
    for name in names.split()
}

# These read only the shape of `self`.
SHAPE_ONLY = frozenset(
    """empty_like zeros_like ones_like full_like rand_like randn_like new_empty new_empty_strided
    new_zeros new_ones new_full is_same_size""".split()
)


@cache
def aten_name(op: Any) -> str:
    """`add` for every overload of `aten.add` and `aten.add_`; others keep their namespace."""
    name = name_of(op).partition(".")[0].removesuffix("_")
    return name if op.namespace == "aten" else f"{op.namespace}::{name}"


def linear_group(op: Any, arguments: dict[str, Any], varying: set[str]) -> Group | None:
    """The arguments, `varying` among them, in which this call is jointly linear, if any."""
    name = aten_name(op)
    if arguments.get("rounding_mode") or arguments.get("reduce"):
        return None
    if name == "view" and "dtype" in arguments:
        return None
    if name in ("copy", "fill"):  # what `self` held is overwritten
        varying = varying - {"self"}
    if name in _GROUPS:
        groups = _GROUPS[name]
    elif name in _FIRST:
        groups = [(next(iter(arguments)),)]
    elif "backward" in name and "::" not in name and "grad_input" not in arguments:
        groups = [tuple(key for key in arguments if key.startswith("grad"))]
    else:
        groups = []
    return next((group for group in groups if varying <= set(group)), None)
