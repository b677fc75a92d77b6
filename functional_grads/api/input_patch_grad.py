"""The gradient for a patch of the input, at the patch's cost."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from .. import trees
from ..engine import Fallback, Settings, chunks, nested, recomputed
from ..engine.budget import ChunkSize, Memory
from ..engine.recompute import pairing
from ..engine.rehearsal import rehearsed
from ..interpreter import Neutral
from ..locality.patch import Patch, is_several, locate
from ..ops.footprints.windows import volume
from ..routes.cone_function import LocalFunction, WholePass, kind_of
from ..routes.cone_patches import Cones, Crop, PatchRoute, TracedCrop
from .base import Call, Transform
from .binding import Argnums, bind, checked_argnums
from .make_pure import are_parameters
from .reports import Check, Plan, relative_error, tolerance_for

T = TypeVar("T")

_NAME = "input_patch_grad"
_CHECKED_PATCHES = 4


def input_patch_grad(
    fn: Callable[..., Any],
    patch: Any,
    argnums: Argnums = 0,
    *,
    cotangent: Any = None,
    has_aux: bool = False,
    chunk_size: ChunkSize = "auto",
    memory: Memory = None,
    progress: bool | None = None,
) -> Transform:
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
    return InputPatchGrad(fn, settings, patch, checked_argnums(argnums, _NAME), cotangent, has_aux)


class InputPatchGrad(Transform):
    def __init__(
        self,
        fn: Callable[..., Any],
        settings: Settings,
        patch: Any,
        argnums: Argnums,
        cotangent: Any,
        has_aux: bool,
    ) -> None:
        options = {"argnums": argnums or None, "cotangent": cotangent, "has_aux": has_aux}
        super().__init__(fn, settings, patch=patch, **options)
        self.patch, self.argnums, self.cotangent, self.has_aux = patch, argnums, cotangent, has_aux

    def bind(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> PatchCall:
        arguments = bind(_NAME, args, kwargs, self.argnums)
        refuse_parameters(_NAME, args, self.argnums)
        function = LocalFunction(self.fn, arguments, self.settings, self.memo, self.has_aux)
        several = is_several(self.patch)
        named = [(f"patch[{n}]", one) for n, one in enumerate(self.patch)] if several else []
        try:
            patches = [
                [locate(index, image.shape, name) for image in function.images]
                for name, index in named or [("patch", self.patch)]
            ]
        except (IndexError, TypeError, ValueError) as error:
            hint = " If another argument is the image, set `argnums`." if len(args) > 1 else ""
            raise type(error)(f"{_NAME}: {error}{hint}") from None
        return PatchCall(function, patches, several, self.cotangent)


def refuse_parameters(owner: str, args: Sequence[Any], argnums: Argnums) -> None:
    for number in [argnums] if isinstance(argnums, int) else argnums:
        tree = args[number]
        if isinstance(tree, Tensor):
            continue
        if are_parameters(tree) or all(isinstance(t, nn.Parameter) for t in trees.tensors(tree)):
            raise TypeError(
                f"{owner}: argument {number} holds a module's parameters, but it should be the "
                "image. Say which argument that is: argnums=1 for f(params, x)."
            )


class PatchCall(Call):
    """`patches[n][i]` is patch `n` of image `i`."""

    def __init__(
        self, function: LocalFunction, patches: list[list[Patch]], several: bool, cotangent: Any
    ) -> None:
        self.function, self.patches, self.several = function, patches, several
        self.cotangent, self.create_graph = cotangent, nested()

    def seeds(self, result: Any) -> list[tuple[Tensor, Tensor, bool]]:
        leaves, given = trees.flatten(result)[0], self.cotangent is not None
        try:
            weights = (
                trees.mirror(self.cotangent, result, "cotangent") if given else [1] * len(leaves)
            )
            seeds = [
                (leaf, _seed(leaf, weight), isinstance(weight, Tensor))
                for leaf, weight in zip(leaves, weights, strict=True)
                if weight is not None and _is_differentiable(leaf)
            ]
        except (TypeError, ValueError) as error:
            raise self.function.refusal(type(error), str(error)) from None
        if not seeds:
            problem = f"`fn` returned a {kind_of(result)} with no floating-point tensor"
            raise self.function.refusal(TypeError, f"{problem} that `cotangent` weighs.")
        return seeds

    def fallback(self) -> Fallback[PatchRoute]:
        function = self.function
        x, *others = function.images
        plain = type(x) in (Tensor, nn.Parameter) and x.layout == torch.strided
        local = plain and not others and x.is_floating_point() and x.numel() and x.ndim
        kinds = [TracedCrop] if self.create_graph else [Cones, Crop] if local else [Crop]
        routes = (kind(function, self.patches, self.seeds) for kind in kinds)
        return Fallback(routes, _NAME, function.memo)

    def climbed(self, then: Callable[[PatchRoute], T]) -> T:
        """`then` of the first route that opens and gets through it."""
        fallback = self.fallback()

        def work(route: PatchRoute) -> T:
            with Neutral(self.function.autograd_state.grad or not self.create_graph):
                route.open()
            return then(route)

        found = fallback.climb(work)
        fallback.warn("computes the whole gradient and crops it, which is slow for a small patch")
        self.function.rng.commit()
        return found

    def gradients(self, route: PatchRoute, numbers: Sequence[int]) -> list[list[Tensor]]:
        with Neutral(self.function.autograd_state.grad and self.create_graph):
            return route.gradients(numbers)

    def run(self) -> Any:
        return self.climbed(self.everything)

    def everything(self, route: PatchRoute) -> Any:
        found: dict[int, list[Tensor]] = {}
        for span, grads in chunks(
            range(len(self.patches)),
            route.size,
            lambda span: self.gradients(route, route.order[span]),
            self.function.settings,
            "patch",
        ):
            found.update(zip(route.order[span], grads, strict=True))
        numbers = range(len(self.patches))
        return self.result(route, numbers, [found[number] for number in numbers])

    def stream(self) -> Iterator[tuple[slice, Any]]:
        route, numbers = self.climbed(lambda route: route), range(len(self.patches))

        def work(span: slice) -> Any:
            return self.result(route, numbers[span], self.gradients(route, numbers[span]))

        yield from chunks(numbers, route.size, work, self.function.settings, "patch")

    def result(self, route: PatchRoute, numbers: range, grads: list[list[Tensor]]) -> Any:
        function, aux = self.function, route.aux
        values = [grad for own in grads for grad in own]
        if not self.create_graph:
            values = self.differentiable(values, partial(self.share, numbers))
            extras = [tensor.detach() for tensor in trees.tensors(aux)]
            own = iter(self.differentiable(extras, self.aux_share) if extras else ())
            aux = trees.map_tensors(lambda _: next(own), aux)
        count = len(function.images)
        each = [
            function.arguments.tree(values[n : n + count]) for n in range(0, len(values), count)
        ]
        result = each if self.several else each[0]
        return (result, aux) if function.has_aux else result

    # The backward pass of a result is an ordinary double backward, made only if it is asked for.

    def differentiable(self, values: list[Tensor], share: Callable[..., Tensor]) -> list[Tensor]:
        function = self.function
        if not function.autograd_state.grad or not any(map(_is_differentiable, values)):
            return values
        inputs = function.arguments.tensors() + trees.tensors(self.cotangent)
        closed = list(function.closed.values())
        return recomputed(values, inputs, closed, lambda: [share], [function.autograd_state])

    def with_inputs(self, inputs: list[Tensor]) -> PatchCall:
        twin, count = copy.copy(self), len(self.function.arguments.tensors())
        twin.function, weights = self.function.with_inputs(inputs[:count]), iter(inputs[count:])
        twin.cotangent = trees.map_tensors(lambda _: next(weights), self.cotangent)
        return twin

    def share(self, numbers: range, inputs: list[Tensor], cotangents: list[Tensor]) -> Tensor:
        twin = self.with_inputs(inputs)
        route = TracedCrop(twin.function, twin.patches, twin.seeds)
        route.open()
        return pairing([grad for own in route.gradients(numbers) for grad in own], cotangents)

    def aux_share(self, inputs: list[Tensor], cotangents: list[Tensor]) -> Tensor:
        twin = self.with_inputs(inputs)
        whole = WholePass(
            twin.function, lambda out: [o for o, _, _ in twin.seeds(out)], create_graph=True
        )
        pairs = zip(trees.tensors(whole.aux), cotangents, strict=True)
        return pairing(*zip(*[pair for pair in pairs if _is_differentiable(pair[0])], strict=True))

    def plan(self) -> Plan:
        fallback = self.fallback()

        def largest_batch(route: PatchRoute) -> list[list[Tensor]]:
            with Neutral():
                route.open()
            sizes = [volume(self.patches[number][0].box) for number in route.order]
            first = max(0, min(sizes.index(max(sizes)), len(sizes) - route.size))
            return self.gradients(route, route.order[first : first + route.size])

        peak = rehearsed(lambda: fallback.climb(largest_batch), self.function.images[0].device)
        route = fallback.route
        return Plan(route.label, route.size, peak, "\n".join(route.notes() + fallback.reasons()))

    def check(self) -> Check:
        function, fallback = self.function, self.fallback()
        numbers = range(0, len(self.patches), -(-len(self.patches) // _CHECKED_PATCHES))
        reference = Crop(function.without_budget(), self.patches, self.seeds)
        with Neutral():
            fallback.climb(lambda route: route.open())
            reference.open()
        ours, theirs = (self.gradients(route, numbers) for route in (fallback.route, reference))
        dtypes = [x.dtype for x in function.images] + list(
            function.autograd_state.autocast.values()
        )
        error = max(map(relative_error, ours, theirs))
        return Check(error, tolerance_for(dtypes), fallback.route.label, len(numbers))


def _is_differentiable(leaf: Any) -> bool:
    return isinstance(leaf, Tensor) and (leaf.dtype.is_floating_point or leaf.dtype.is_complex)


def _seed(output: Tensor, weight: Any) -> Tensor:
    """A cotangent in the output's shape, dtype and device. Broadcasting takes no memory."""
    if output.dtype.is_complex:
        raise TypeError("`fn` returned a complex tensor. Return torch.view_as_real of it.")
    if isinstance(weight, (int, float)):
        weight = torch.full((), weight, dtype=output.dtype, device=output.device)
    elif not isinstance(weight, Tensor):
        raise TypeError(f"`cotangent` holds a {kind_of(weight)}. Pass a tensor or a number.")
    weight = weight.to_dense() if weight.is_sparse else weight
    try:
        return weight.to(output.device, output.dtype).expand(output.shape)
    except RuntimeError:
        raise ValueError(
            f"`cotangent` has the shape {tuple(weight.shape)}, but the output that it weighs has "
            f"{tuple(output.shape)}. Pass that shape, or one that broadcasts to it."
        ) from None
