"""The gradient for a patch of the input: `torch.func.vjp` of the function of the patch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from .. import trees
from ..cones.patch_route import RUNS_WHOLE, PatchCall, PatchCones
from ..engine.arguments import Argnums, checked_argnums, flattened, refuse_parameters
from ..engine.call import Call, Reductions, Route, Routes
from ..engine.chunks import Sink
from ..engine.driver import Run
from ..engine.memory import Cost, measure
from ..engine.options import ChunkSize, Memory, Settings
from ..engine.passes import Pass, Result
from ..engine.recompute import has_derivatives
from ..indexing import is_several, locate
from ..ops import windows as w
from ..reduce.reduction import Reduction
from ..reduce.whole import Ragged
from ..rows import Layout
from .transform import Args, Kwargs, P, Transform

_NAME = "input_patch_grad"

ACCELERATORS = [PatchCones]
"""The routes that are tried before `PatchVjp`. Without them the numbers are the same."""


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


class FunctionOfPatch(Pass):
    """`fn` as a function of one box of each input, with the rest of that input as a constant."""

    def __init__(self, call: Call, boxes: Sequence[w.Window], **options: Any) -> None:
        self.boxes = dict(zip(call.arguments.wrt, map(w.slices, boxes), strict=True))
        super().__init__(call, [0], **options)

    def primal(self, place: int) -> Tensor:
        return self.values[place][self.boxes[place]]

    def run(self, values: Sequence[Any], leaves: Sequence[Tensor]) -> Result:
        images = [values[place].clone() for place in self.boxes]
        for image, box, patch in zip(images, self.boxes.values(), leaves, strict=True):
            image[box] = patch
        return super().run(values, images)


class PatchVjp(Route):
    """The general route: one `torch.func.vjp`, for the box around all the patches.

    With `plain` it is the reference: the whole gradient by `torch.autograd.grad`, then indexing.
    """

    name = "crop"
    grads: list[w.Block] | None = None

    def __init__(self, call: Patches, plain: bool = False, create_graph: bool = False) -> None:
        self.call, self.plain, self.create_graph = call, plain, create_graph

    def notes(self) -> list[str]:
        return ["one ordinary pass over the whole input"]

    def prepare(self) -> None:
        if self.grads is not None:
            return
        call, images = self.call, self.call.arguments.differentiated
        with call.budget.limited("the pass over the whole input"):
            if self.plain or any(x.layout != torch.strided for x in images):
                boxes = [w.whole(x.shape) for x in images]
                forward = Pass(call, [0], create_graph=self.create_graph)
            else:
                boxes = [
                    w.around([w.box(p.bounds) for p in own])
                    for own in zip(*call.patches, strict=True)
                ]
                forward = FunctionOfPatch(call, boxes, vjp=torch.func.vjp)
            call.require_reached()
            seeds = map(call.seed, forward.outputs, call.findings.outputs)
            grads = forward.pull(dict(enumerate(seeds)), keep=False)
        self.grads = [
            w.Block((grads[n] if n in grads else x.new_zeros(w.sizes(box)))[None], box)
            for n, (x, box) in enumerate(zip(images, boxes, strict=True))
        ]

    def own_size(self, run: Run) -> int:
        self.prepare()
        return self.call.settings.fixed_size(len(self.call.patches))

    def plan(self, run: Run) -> tuple[int, int]:
        peak = self.call.budget.peak(measure(self.prepare), 0)
        return self.own_size(run), peak

    def fill(self, rows: slice, sink: Sink) -> None:
        assert self.grads is not None
        for number in range(rows.start, rows.stop):
            pairs = zip(self.call.patches[number], self.grads, strict=True)
            self.call.give(
                sink, number, [p.picked(w.move(grad, w.box(p.bounds))[0]) for p, grad in pairs]
            )


@dataclass(frozen=True, eq=False, kw_only=True)
class Patches(PatchCall):
    """One call of `input_patch_grad`. `several` says whether `patch` was a list."""

    cotangent: Any
    several: bool

    unit = "patch"
    unreached = "Check `argnums`, and look for a detach() or no_grad on the way."

    def reference(self) -> Route:
        return PatchVjp(self, plain=True)

    def routes(self, reductions: Reductions, create_graph: bool) -> Routes:
        general = PatchVjp(self, plain=create_graph, create_graph=create_graph)
        for accelerator in () if create_graph else ACCELERATORS:
            yield (route := accelerator(self))
            if route.is_missed:
                general.warning = RUNS_WHOLE
        yield general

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
