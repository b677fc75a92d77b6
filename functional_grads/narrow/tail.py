"""The narrow point, a small tensor that the outputs are sparse combinations of, and the tail of
operations after it, read off as a sparse matrix."""

from __future__ import annotations

import itertools
import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge
from torch.overrides import TorchFunctionMode

from .. import torch_private, trees
from ..cones.pixel_route import PixelCones
from ..engine.arguments import flattened
from ..engine.call import Call
from ..engine.driver import Run
from ..engine.passes import Pass
from ..errors import Unsupported
from ..forward.pushforward import Pushforward
from ..interpreter.graph import nodes_behind
from ..reduce import norm
from ..routes.pixels import PixelCall
from ..rows import Leaf, Lookup, Rows, Scattered

_ATTEMPTS = 4
_NOT_WIDE = "the last operations do not widen a small tensor linearly"
_SPARSEST = 16  # elements of a line for each entry
_LOOK_BACK = 24  # operations
_LARGEST_BOX = 1024
_SAMPLES = 6  # pixels whose rows show a box; the best cut gets more
_SAMPLES_OF_BEST = 48
_ROWS_PER_COLOUR = 4  # what reading one colour costs
_BASE = 16  # digits this small come through any floating-point format
_CHECKS = 3
_ROUNDING = {"tf32": 2.0**-10, "bf16": 2.0**-8}


class Entries:
    """One leaf's rows: pixel `i` has `weight[i, c]` at `flat[places[i, c]]`, inside `box`."""

    def __init__(self, leaf: Leaf, places: Tensor, weight: Tensor, box: tuple[int, ...]) -> None:
        self.leaf, self.places, self.weight = leaf, places, weight
        self.lines: Tensor | None = None
        """Where a pixel fills a few lines of the leaf's matrix well: which ones."""
        self.elements_each, height = 3 * weight.shape[1], box[0] if box else 1
        if height * leaf.width <= _SPARSEST * weight.shape[1]:
            lines = (places // leaf.width).masked_fill_(weight == 0, -1).unflatten(1, (height, -1))
            last = lines.amax(2, keepdim=True)
            if ((lines == last) | (lines < 0)).all():
                self.lines, self.elements_each = last.squeeze(2).clamp(min=0), height * leaf.width

    @staticmethod
    def of_norms(leaf: Leaf, norms: Tensor) -> Entries:
        """Rows of one entry each, with these norms."""
        return Entries(
            leaf, torch.zeros_like(norms, dtype=torch.int32)[:, None], norms[:, None], ()
        )

    def rows(self, pixels: Tensor) -> Rows:
        places, weight = self.places[pixels].long().contiguous(), self.weight[pixels].contiguous()
        if self.lines is None:
            places, order = places.sort(1)
            return Scattered(weight.gather(1, order), places, self.leaf)
        lines, width = self.lines[pixels].long(), self.leaf.width
        values, shape = weight.new_zeros(*lines.shape, width), (*lines.shape, -1)
        values.scatter_add_(2, (places % width).view(shape), weight.view(shape))
        return Lookup(lines, values, self.leaf.height)


class Tail(NamedTuple):
    """Pixel `i` moves by `Σ_c weight[i, c] * d narrow.flat[places[i, c]]`."""

    number: int
    """Which of the tensors that the function makes is the narrow one."""
    narrow: Tensor
    box: tuple[int, ...]
    places: Tensor
    weight: Tensor
    entries: dict[int, Entries]
    """The pixels' rows for each leaf after the narrow point."""


def read_tail(call: PixelCall, sample: int, norms_only: bool) -> Tail | str:
    """A sample's tail, from a plain pass of its own; or the reason why it has none.

    With `norms_only`, each row of a leaf shrinks to one entry with the same norm.

    Raises:
        NotLinear: Rows cannot be recombined, since the backward pass may not be linear.
    """
    plain = NumberedPass(call.with_inputs(call.inputs), sample)
    # A hook on the narrow tensor would run on both sides of the cut.
    recorded = () if plain.context.hooks else plain.recorder.last
    cut = find_cut(plain, recorded, by_cones=False)
    count, size = sum(map(len, plain.outputs)), call.layout.wide.itemsize + 9
    if (cut is None or 4 * cut.tensor.numel() > count) and norms_only and not call.rng.used:
        earlier = [own for own in recorded if not cut or own.tensor.numel() < cut.tensor.numel()]
        cut = find_cut(plain, earlier, by_cones=True) or cut
    plain.recorder.last.clear()
    if cut is None:
        return _NOT_WIDE
    inputs = [cut.tensor, *(plain.leaves[leaf] for leaf in cut.tail)]
    with plain.context:
        Pushforward(plain.outputs, plain.leaves)
        forward = Pushforward(plain.outputs, inputs)
    known = _norms_by_cones(call, sample, cut) if cut.by_cones else {}
    if isinstance(known, str):
        return known
    for _ in range(_ATTEMPTS):
        held = (1 if norms_only else math.prod(box) for box in cut.tail.values())
        if count * (math.prod(cut.box) + sum(held)) * size > call.budget.total() // 2:
            return "the Jacobian of the last operations does not fit in memory"
        try:
            tail = _read(call, cut, forward, [t.detach() for t in inputs], count, norms_only)
        except NoStencil as failure:
            if not widen(cut, plain, failure.outputs):
                break
        else:
            call.findings.reached = True
            return tail._replace(entries=tail.entries | known)
    return _NOT_WIDE


class _DecoderCones(PixelCones):
    def pays(self, work: float) -> bool:
        """The alternative is a backward pass through the whole network for each pixel."""
        return True


def _norms_by_cones(call: PixelCall, sample: int, cut: Cut) -> dict[int, Entries] | str:
    """The norms of the rows for a convolutional decoder's weights, or why there are none.

    A pixel reads too many of those weights for colouring. But as a function of the narrow tensor
    the decoder is local, so a pixel's backward pass need cross only its own cone of it.
    """
    values = call.arguments.of_samples([sample], detach=True)
    places, chosen = (
        [call.arguments.wrt[leaf] for leaf in cut.by_cones],
        call.findings.outputs.picks,
    )

    def decoder(weights: list[Tensor], narrow: Tensor) -> list[Tensor]:
        own = dict(zip(places, weights, strict=True))
        args, kwargs = call.arguments.unflatten([own.get(n, v) for n, v in enumerate(values)])
        with Recorder(cut.number, instead=narrow):
            result = call.fn(*args, **kwargs)
        outputs = trees.flatten(result[0] if call.has_aux else result)[0]
        return [outputs[place] for place in chosen]

    given = [values[place] for place in places], cut.tensor.detach()
    settings = replace(call.settings, chunk_size="auto", progress=False, shortcut=None)
    arguments = flattened(settings.owner, given, {}, 0)
    local = type(call).of(decoder, arguments, settings=settings, mode="reverse")
    local = replace(local, autograd_state=call.autograd_state)
    run = Run.of(local, [norm(per_leaf=True)], False)
    try:
        found = _DecoderCones(local, run.asked, math.inf).compute_all(run)
    except Unsupported as refusal:
        return f"the decoder has no cones: {refusal}"
    assert found is not None
    starts = [rows.start for rows, _ in local.layout.groups()]
    rows = torch.cat([call.layout.elements(n, sample).cpu() + at for n, at in enumerate(starts)])
    pairs = zip(cut.by_cones, found[0], strict=True)
    return {leaf: Entries.of_norms(call.leaves[leaf], norms[rows]) for leaf, norms in pairs}


def _read(
    call: PixelCall,
    cut: Cut,
    forward: Pushforward,
    inputs: list[Tensor],
    count: int,
    norms_only: bool,
) -> Tail:
    def push(place: int, tangents: Tensor) -> Tensor:
        given = [tangents if n == place else None for n in range(len(inputs))]
        return torch.cat([part.to(tangents.device) for part in forward(given)], 1)

    def read(place: int, box: tuple[int, ...]) -> tuple[Tensor, Tensor]:
        shape, device = (math.prod(box), count), inputs[place].device
        index = torch.empty(shape, dtype=torch.int32, device=device)
        weight = torch.empty(shape, dtype=call.layout.wide, device=device)
        for colour, term in enumerate(terms(partial(push, place), inputs[place], box)):
            index[colour], weight[colour] = term
        return index.T, weight.T

    def entries_of(place: int, leaf: Leaf, box: tuple[int, ...]) -> Entries:
        if not norms_only:
            return Entries(leaf, *read(place, box), box)
        norms = inputs[place].new_zeros(count, dtype=call.layout.wide)
        for _, weight in terms(partial(push, place), inputs[place], box):
            norms.hypot_(weight.to(norms))
        return Entries.of_norms(leaf, norms)

    index, weight = (part.to(call.device) for part in read(0, cut.box))
    entries = {
        leaf: entries_of(place, call.leaves[leaf], box)
        for place, (leaf, box) in enumerate(cut.tail.items(), 1)
    }
    return Tail(cut.number, inputs[0], cut.box, index, weight, entries)


# Finding the narrow point


class Made(NamedTuple):
    """The `number`th tensor that the function made, and its version then."""

    number: int
    tensor: Tensor
    version: int


class Recorder(TorchFunctionMode):
    """Numbers the tensors that a function makes, and keeps the last few or a copy of the `wanted`.

    The function goes on with `instead` in the place of the wanted one, if that is given.
    """

    def __init__(self, wanted: int | None, instead: Tensor | None = None) -> None:
        super().__init__()
        self.wanted, self.instead = wanted, instead
        self.count, self.last = 0, deque[Made](maxlen=_LOOK_BACK)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if isinstance(result, Tensor) and result.is_floating_point():
            self.count += 1
            if self.count == self.wanted and self.instead is not None:
                return self.instead.clone()
            with torch_private.without_function_modes(), torch.enable_grad():
                if self.count == self.wanted:
                    self.last.append(Made(self.count, result.clone(), 0))
                elif self.wanted is None and result.grad_fn is not None:
                    self.last.append(Made(self.count, result, torch_private.version_of(result)))
        return result


class NumberedPass(Pass):
    """A pass with a `recorder`. Given a number, it has taps, and that tensor is its only output."""

    def __init__(self, call: Call, sample: int, wanted: int | None = None) -> None:
        self.wanted = wanted
        super().__init__(call, [sample], taps=wanted is not None, vmap_safe=True)

    def evaluate(self, given: list[Any]) -> tuple[Any, Any]:
        def start() -> Recorder:
            self.recorder = Recorder(self.wanted)
            return self.recorder

        return self.evaluate_under(start, given)

    def outputs_of(self, result: Any) -> list[Tensor]:
        if self.wanted is None:
            return super().outputs_of(result)
        return [made.tensor.reshape(-1) for made in self.recorder.last]


@dataclass
class Cut:
    """Every path from the outputs to a leaf passes `tensor`, except to the leaves in `tail`."""

    number: int
    tensor: Tensor
    box: tuple[int, ...]
    """What one output depends on."""
    tail: dict[int, tuple[int, ...]]
    """The leaves after it, each with its box."""
    by_cones: Sequence[int] = ()
    """Leaves after it that are left out of `tail`, since cones give their rows."""


def find_cut(forward: Pass, recorded: Sequence[Made], by_cones: bool) -> Cut | None:
    """The recorded tensor that is the cheapest cut; of equals, the latest."""
    outputs = [output for output in forward.outputs if output.grad_fn and len(output)]
    best, least = None, math.inf
    pixels = torch.arange(sum(map(len, forward.outputs)), device="cpu")
    sizes = [made.tensor.numel() for made in recorded]
    widest = max([*sizes[-1:], sum(map(len, outputs))])
    leaves = {get_gradient_edge(leaf).node: n for n, leaf in enumerate(forward.leaves)}
    for number, tensor, version in sorted(recorded, key=lambda m: (m.tensor.numel(), -m.number)):
        if (
            not 1 < tensor.numel() < min(widest, least)
            or torch_private.version_of(tensor) != version
        ):
            continue
        node = tensor.grad_fn
        after = list(nodes_behind((output.grad_fn for output in outputs), [node]))
        places = {
            place for n in after for following, place in n.next_functions if following is node
        }
        tail = sorted(leaves[n] for n in after if n in leaves)
        if places != {tensor.output_nr} or len(tail) > _LOOK_BACK:
            continue
        before = {leaves[n] for n in nodes_behind([node]) if n in leaves}
        if not before or before.intersection(tail):
            continue
        if by_cones and (
            not tail or tensor.ndim < 3 or 2 * tensor.numel() > sum(map(len, outputs))
        ):
            continue
        boxes = {} if by_cones else {n: (1,) * forward.leaves[n].ndim for n in tail}
        cut = Cut(number, tensor, (1,) * tensor.ndim, boxes, tail if by_cones else ())
        if widen(cut, forward, pixels):
            colours = sum(map(math.prod, (cut.box, *cut.tail.values())))
            cost = tensor.numel() + _ROWS_PER_COLOUR * colours
            if cost < least and colours < sum(map(len, outputs)):
                best, least = cut, cost
    if best is None or not best.by_cones:
        return best
    return best if widen(best, forward, pixels, _SAMPLES_OF_BEST) else None


def widen(cut: Cut, forward: Pass, pixels: Tensor, count: int = _SAMPLES) -> bool:
    """Let the boxes hold what a few of `pixels` depend on, and say whether they are still small."""
    inputs = [cut.tensor, *(forward.leaves[leaf] for leaf in cut.tail)]
    boxes, source = [cut.box, *cut.tail.values()], torch.Generator("cpu").manual_seed(0)
    chosen = torch.randint(len(pixels), (count,), generator=source, device="cpu")
    everything = torch.cat([output.to(cut.tensor.device) for output in forward.outputs])
    for pixel in pixels.cpu()[chosen].tolist():
        with forward.context:
            rows = torch.autograd.grad(
                everything[pixel], inputs, retain_graph=True, materialize_grads=True
            )
        pairs = zip(boxes, rows, strict=True)
        boxes = [tuple(map(max, box, box_of(row.to_dense()))) for box, row in pairs]
        if any(math.prod(box) > _LARGEST_BOX for box in boxes):
            return False
    cut.box, cut.tail = boxes[0], dict(zip(cut.tail, boxes[1:], strict=True))
    return True


# Reading the tail's Jacobian. Each output depends on one small box of a tensor, so elements that
# lie a box apart never meet in one output, and can share a tangent: they have one *colour*. A push
# for each colour gives the weights, and a few more, with each box's number spelt in the tangent's
# values, say whose they are. Pushes of random tangents check the result.


class NoStencil(Exception):
    """Some outputs depend on more than one box."""

    def __init__(self, outputs: Tensor) -> None:
        super().__init__()
        self.outputs = outputs


def box_of(row: Tensor) -> tuple[int, ...]:
    """The sides of the smallest box that holds what is not zero in a row of the Jacobian."""
    places = row.nonzero()
    if not places.numel():
        return (1,) * row.ndim
    return tuple((places.amax(0) - places.amin(0) + 1).tolist())


def terms(
    push: Callable[[Tensor], Tensor], like: Tensor, box: Sequence[int]
) -> Iterator[tuple[Tensor, Tensor]]:
    """For each colour, `(index, weight)`: output `i` has the term `weight[i] * x.flat[index[i]]`.

    `push` takes `(k, *like.shape)` tangents to `(k, outputs)`.

    Raises:
        NoStencil: After the last colour, if the terms do not add up to the Jacobian.
    """
    places = torch.arange(like.numel(), device=like.device).view(like.shape)
    source = torch.Generator("cpu").manual_seed(0)
    trial = torch.randint(1, 128, (_CHECKS, like.numel()), generator=source, device="cpu").to(like)
    missing = push(trial.view(_CHECKS, *like.shape))
    scale = missing.abs()
    for colour in itertools.product(*map(range, box)):
        cut: Any = tuple(slice(start, None, step) for start, step in zip(colour, box, strict=True))
        members = places[cut]
        digits = math.ceil(math.log(members.numel(), _BASE) + 1e-9)
        powers = _BASE ** torch.arange(digits, device=like.device).unsqueeze(1)
        numbers = torch.arange(members.numel(), device=like.device)
        tangents = like.new_zeros(1 + digits, *like.shape)
        tangents[(0, *cut)] = 1
        tangents[(slice(1, None), *cut)] = (numbers // powers % _BASE).view(-1, *members.shape)
        pushed = push(tangents)
        weight = pushed[0].clone()
        spelt = (pushed[1:] / weight).nan_to_num(0, 0, 0).round().clamp(0, _BASE - 1).long()
        index = members.flatten()[(spelt * powers).sum(0).clamp(max=members.numel() - 1)]
        term = weight * trial[:, index]
        missing, scale = missing - term, scale + term.abs()
        yield index, weight
    tolerance = min(64 * torch.finfo(missing.dtype).eps + 4 * _rounding(like), 0.01)
    if len(wrong := (missing.abs() <= tolerance * scale).all(0).logical_not().nonzero()):
        raise NoStencil(wrong.squeeze(1))


def _rounding(like: Tensor) -> float:
    """The relative error of a factor in torch's kernels, where they keep less than float32.

    Digits and trial tangents are small integers and lose nothing, but later operands do.
    """
    backends: Any = torch.backends
    kernels = (
        [backends.cuda.matmul, backends.cudnn.conv]
        if like.is_cuda
        else [backends.mkldnn.matmul, backends.mkldnn.conv]
    )
    precisions = [kernel.fp32_precision for kernel in kernels if like.dtype == torch.float32]
    return max((_ROUNDING.get(precision, 0.0) for precision in precisions), default=0.0)
