"""The gradient for a patch of the input, at the patch's cost: the `vjp` of the function of the
patch alone (`locality/patch_function.py`), or of the whole function (`routes/patches.py`).
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from .. import trees
from ..cones.patch import is_several, locate
from ..cones.patch_route import Cones, Crop, PatchCall
from ..engine.binding import Argnums, checked_argnums, flattened, refuse_parameters
from ..engine.call import Call
from ..engine.meter import Cost
from ..engine.options import ChunkSize, Memory, Settings
from ..engine.recompute import has_derivatives
from ..engine.route import Route
from ..reduce.ragged import Ragged
from ..reduce.reduction import Reduction
from ..rows import Layout
from .transform import Args, Kwargs, P, Transform

_NAME = "input_patch_grad"


def input_patch_grad(
    fn: Callable[P, Any],
    patch: Any,
    argnums: Argnums = 0,
    *,
    cotangent: Any = None,
    has_aux: bool = False,
    chunk_size: ChunkSize = "auto",
    memory: Memory = None,
    progress: bool | None = None,
) -> Transform[P, Any]:
    """The gradient of a function for a patch of its input, without paying for the rest.

    It equals

        torch.autograd.grad((fn(x) * cotangent).sum(), x)[0][patch]

    and has the shape of `x[patch]`. Each operation runs only on the window that the patch can
    reach. A list of patches gives a list of gradients.

    Examples:
        >>> import torch, functional_grads as fg
        >>> from torch import nn
        >>> model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Conv2d(4, 2, 3))
        >>> image = torch.randn(1, 3, 2048, 2048)
        >>> fg.input_patch_grad(model, fg.at[:, :, 100:132, 200:232])(image).shape
        torch.Size([1, 3, 32, 32])

    Args:
        fn: A function or a module. It may return a tree of tensors.
        patch: Any index into the input, spelled with `fg.at[...]`, or a boolean mask. A list of
            tuples, slices or masks is several patches.
        argnums: Which positional argument is the input. With a tuple, each gets the same patch.
        cotangent: Weights for the output, which broadcast against it; ones by default. After a
            softmax, that default's gradient is zero. It mirrors a tree of outputs, with None to
            skip a leaf. Its zeros save work.
        has_aux: `fn` returns `(output, aux)`, and the transform `(gradient, aux)`.
        chunk_size: Patches at a time; None is all of them.
        memory: A budget above inputs and result, in bytes or as in `"2GB"`.
        progress: Show a bar; by default, once the work runs long.
    """
    settings = Settings.checked(_NAME, chunk_size, memory, progress)
    argnums = checked_argnums(argnums, _NAME)
    options = {"patch": patch, "argnums": argnums, "cotangent": cotangent, "has_aux": has_aux}
    return InputPatchGrad(input_patch_grad, fn, settings, **options)


class InputPatchGrad(Transform[P, Any]):
    def _bind(self, args: Args, kwargs: Kwargs, shared: int | None = None) -> Call:
        options = dict(self._options)
        patch, argnums = options.pop("patch"), options.pop("argnums")
        arguments = flattened(_NAME, args, kwargs, argnums)
        refuse_parameters(_NAME, args, argnums)
        several, images = is_several(patch), arguments.differentiated
        named = {f"patch[{n}]": one for n, one in enumerate(patch)} if several else {"patch": patch}
        try:
            patches = [[locate(one, x.shape, name) for x in images] for name, one in named.items()]
        except (IndexError, TypeError, ValueError) as error:
            hint = " If another argument is the image, set `argnums`." if len(args) > 1 else ""
            raise type(error)(f"{_NAME}: {error}{hint}") from None
        options.update(patches=patches, several=several, reduce=Ragged(len(images)))
        return Patches.of(self._fn, arguments, settings=self._settings, **options)


@dataclass(frozen=True, eq=False, kw_only=True)
class Patches(PatchCall):
    cotangent: Any
    several: bool

    unit = "patch"
    unreached = "Check `argnums`, and look for a detach() or no_grad on the way."

    def reference(self) -> Route:
        return Crop(self, plain=True)

    def routes(self, reductions: Sequence[Reduction], create_graph: bool) -> list[Route]:
        if create_graph:
            return [Crop(self, create_graph, plain=True)]
        x, *others = self.arguments.differentiated
        dense = type(x) in (Tensor, nn.Parameter) and x.layout == torch.strided
        local = dense and not others and x.is_floating_point() and x.numel() and x.ndim
        return [Cones(self), Crop(self)] if local else [Crop(self)]

    @cached_property
    def layout(self) -> Layout:
        return self.layout_of([torch.Size([len(self.patches)])])

    def outputs(self, result: Any) -> list[Tensor]:
        outputs, self.findings.outputs = zip(*self.weighed(result), strict=True)
        return list(outputs)

    def weighed(self, result: Any) -> list[tuple[Tensor, Any]]:
        leaves, cotangent = trees.flatten(result)[0], self.cotangent
        try:
            weights = trees.mirror(1 if cotangent is None else cotangent, result, "cotangent")
        except ValueError as error:
            self.refuse(ValueError, str(error))
        pairs = zip(leaves, weights, strict=True)
        if not (found := [(y, w) for y, w in pairs if w is not None and has_derivatives(y)]):
            problem = f"`fn` returned a {type(result).__name__} with no floating-point tensor"
            self.refuse(TypeError, f"{problem} that `cotangent` weighs.")
        return found

    def seed(self, output: Tensor, weight: Any) -> Tensor:
        if output.dtype.is_complex:
            self.refuse(
                TypeError, "`fn` returned a complex tensor. Return torch.view_as_real of it."
            )
        if isinstance(weight, (int, float)):
            weight = torch.full((), weight, dtype=output.dtype, device=output.device)
        elif not isinstance(weight, Tensor):
            problem = f"`cotangent` holds a {type(weight).__name__}."
            self.refuse(TypeError, f"{problem} Pass a tensor or a number.")
        weight = weight.to_dense() if weight.is_sparse else weight
        try:  # broadcasting takes no memory
            return weight.to(output.device, output.dtype).expand(output.shape)
        except RuntimeError:
            self.refuse(
                ValueError,
                f"`cotangent` has the shape {tuple(weight.shape)}, but the output that it weighs "
                f"has {tuple(output.shape)}. Pass that shape, or one that broadcasts to it.",
            )

    def dense_rows(self) -> Reduction:
        return self.reduce

    def finish(self, result: Any, span: slice | None) -> Any:
        return result if self.several else result[0]

    # The backward pass of a result is one ordinary double backward, for the cotangent too.

    def cost_with_graph(self, cost: Cost | None) -> Cost:
        return Cost(0, 0)

    @property
    def inputs(self) -> list[Tensor]:
        return super().inputs + trees.tensors(self.cotangent)

    def with_inputs(self, inputs: Sequence[Tensor]) -> Patches:
        count = len(super().inputs)
        weights = iter(inputs[count:])
        cotangent = trees.map_tensors(lambda _: next(weights), self.cotangent)
        return replace(super().with_inputs(inputs[:count]), cotangent=cotangent)
