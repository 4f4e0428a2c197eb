"""What a site does. `Reference` is the specification of a prepared model: op by op, under plain autograd."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..capture.ops import Call
from ..formats import substitute
from ..store import Coded
from ..torch_internals import version
from .fold import effective_weights, norm_vectors, wide
from .guard import Guard
from .levels import Levels, levels_of
from .plan import Quantizer, Site, Weights
from .windows import Windows

Forms = Sequence[tuple[Tensor, Coded]]


class Executor:
    """Runs every call as it is. This is float mode."""

    folds = False  # whether a frozen BatchNorm happens in the weights before it

    def __init__(self, live: bool) -> None:
        self.live = live  # whether a BatchNorm in train mode uses the batch's statistics
        self.tracing = torch.compiler.is_compiling()
        self.guard = Guard(self.tracing)

    def run(self, site: Site, call: Call) -> Any:
        return call.run()

    def rounded(self, x: Tensor, quantizer: Quantizer) -> Tensor:
        return x

    def isolated(self) -> "Executor":
        """The executor for a checkpointed segment. It must act the same when the segment runs again, alone."""
        return self

    def replaying(self) -> "Executor":
        """The executor for that second run."""
        return self

    def settle(self) -> None:
        """Finish deferred work, because something unplanned is about to run."""

    def expose(self, arguments: Sequence[Any], untracked: bool) -> None:
        """Unplanned code has got hold of these. `untracked` says that it may change them without a trace."""

    def finish(self) -> None:
        """The forward is over."""


class Observer(Executor):
    """Runs the float model, and shows `see` each tensor that the chip would round, once for each reader."""

    def __init__(self, see: Callable[[Tensor, Quantizer], None]) -> None:
        super().__init__(live=False)
        self.see = see

    def rounded(self, x: Tensor, quantizer: Quantizer) -> Tensor:
        self.see(x, quantizer)
        return x

    def run(self, site: Site, call: Call) -> Any:
        operands = inputs_of(site, call)
        for position, quantizer in site.inputs:
            self.rounded(operands[position], quantizer)
        if site.rule.rewrite is not None:
            site.rule.rewrite.run(
                lambda step, x: inner(site, step, x, self.rounded), call.arguments(), wide(operands[0])
            )
        return call.run() if site.result is None else self.rounded(call.run(), site.result)


def inputs_of(site: Site, call: Call) -> list[Any]:
    """The call's operands as the chip's layer gets them, before rounding."""
    operands = call.operands()
    if site.rule.rectifies:
        operands[0] = operands[0].relu()
    if site.weights is not None and site.weights.gain is not None:
        operands[0] = operands[0] / channel_factors(site.weights.gain, operands[0])
    return operands


def channel_factors(factors: tuple[float, ...], x: Tensor) -> Tensor:
    # Filled on the device: a copy from the host would wait for it.
    return torch.stack([x.new_full([1] * (x.dim() - 2), factor) for factor in factors])


def inner(site: Site, step: int, x: Tensor, rounding: Callable[[Tensor, Quantizer], Tensor]) -> Tensor:
    # On a larger image than the example, a rewrite can have more steps than were planned.
    return rounding(x, site.inner[step]) if step < len(site.inner) else x


class Context(NamedTuple):
    windows: Windows
    live: bool
    whole: bool  # whether the model itself was called, and not a part of it
    replays: bool = False  # whether this is a checkpointed segment's second run


@dataclass(slots=True)
class Held:
    """A rounded tensor, kept until its last reader has taken it."""

    source: Tensor  # what the readers have; the same as `result` if its producer rounded it
    version: int
    result: Tensor
    coded: Coded | None
    readers: int
    twin: Tensor | None = None


class Reference(Executor):
    folds = True

    def __init__(self, context: Context, outer: "Reference | None" = None) -> None:
        """`outer` marks a checkpointed segment."""
        super().__init__(context.live)
        self.context, self.windows, self.outer = context, context.windows, outer
        self.held: dict[Quantizer, Held] = {} if outer is None else outer.held
        self.unnormalized: dict[Site, tuple[Tensor, Tensor]] = {}

    def isolated(self) -> "Reference":
        return Reference(self.context, outer=self)

    def replaying(self) -> "Reference":
        return Reference(self.context._replace(windows=self.windows.replaying(), replays=True)).isolated()

    def finish(self) -> None:
        self.held.clear()
        self.unnormalized.clear()

    def expose(self, arguments: Sequence[Any], untracked: bool) -> None:
        for held in self.held.values():
            if any(x is held.source for x in arguments):
                held.twin = None  # hooks and `retain_grad` must see the whole gradient
                if untracked or (not self.tracing and held.result.is_inference()):
                    held.version = -1

    def rounded(self, x: Tensor, quantizer: Quantizer) -> Tensor:
        return self.take(x, quantizer)[0]

    def take(self, x: Tensor, quantizer: Quantizer) -> tuple[Tensor, Coded | None]:
        """x rounded, and its codes if they were made. Readers of one tensor share the work."""
        held = self.held.get(quantizer)
        if held is not None:
            held.readers -= 1
            if not held.readers:
                del self.held[quantizer]
            if held.source is x and held.version == version(x) and (self.outer is None or held.result is x):
                if self.outer is not None and quantizer.format.clips:  # the second run will save a mask here
                    return self.windows.round_through(x, quantizer, measures=False), None
                result, held.twin = held.result if held.twin is None or self.outer else held.twin, None
                return result, held.coded
        result, coded = self.round_anew(x, quantizer)
        if held is None and quantizer.readers > 1 and self.outer is None:
            self.held[quantizer] = Held(x, version(x), result, coded, quantizer.readers - 1)
        return result, coded

    def round_anew(self, x: Tensor, quantizer: Quantizer) -> tuple[Tensor, Coded | None]:
        return self.windows.round_through(x, quantizer), None

    def run(self, site: Site, call: Call) -> Any:
        if site.result is None:
            return self._computed(site, call)
        if not call.in_place:
            return self.rounded(self._computed(site, call), site.result)
        (x,) = call.operands()  # a clamp's, which may save its input for backward
        return x.copy_(self.rounded(call.run_on([x.clone()]), site.result))

    def _computed(self, site: Site, call: Call) -> Any:
        if site.folded_into is not None:
            if not call.arguments()["training"]:
                return self._normalized(site.folded_into, call.operands()[0])
            if not self.context.replays:
                return call.run()
            # The statistics decide how weights round, so a batch must not count twice.
            x, mean, variance = call.positional()[:3]
            return call.run_on([x, mean.clone(), variance.clone()])
        if not site.inputs:
            return call.run()
        operands, forms = inputs_of(site, call), []
        for position, quantizer in site.inputs:
            operands[position], coded = self.take(operands[position], quantizer)
            if coded is not None:
                forms.append((operands[position], coded))
        if site.weights is not None:
            return self.run_weighted(site, call, operands[0], forms)
        if site.rule.rewrite is None:
            result = self.invoke(call, operands, forms)
        else:
            result = self.rewritten(site, call, operands, forms)
        return call.operands()[0].copy_(result) if call.in_place else result

    def invoke(self, call: Call, operands: Sequence[Any], forms: Forms) -> Any:
        """`forms` has the codes of some operands."""
        return call.run_on(operands)

    def until_normalized(self, site: Site, y: Tensor) -> Tensor:
        """If y already has a BatchNorm applied, the model gets a view that only that BatchNorm may read."""
        if site.weights is None or site.weights.norm is None or self.outer is not None or not self.context.whole:
            return y
        shown = y.view_as(y)
        self.unnormalized[site] = (shown, y)
        self.guard.forbid(shown, site)
        return shown

    def _normalized(self, layer: Site, x: Tensor) -> Tensor:
        owner = self.outer or self
        shown, y = owner.unnormalized.pop(layer, (None, None))
        if x is shown and y is not None and self.outer is None:
            return y
        owner.guard.allow(x if shown is None else shown)
        return x

    def rewritten(self, site: Site, call: Call, operands: list[Any], forms: Forms) -> Tensor:
        """The values of the chip's layers, with the gradient of the op that they stand for."""
        rewrite, arguments, x = site.rule.rewrite, call.arguments(), operands[0]
        assert rewrite is not None
        value = rewrite.run(lambda step, y: inner(site, step, y, self.windows.round), arguments, wide(x.detach())).to(
            x.dtype
        )
        if rewrite.slope is None:
            result = self.invoke(call, operands, forms)
            return substitute(result, value.reshape(result.shape).to(result.dtype))
        if not (x.requires_grad and torch.is_grad_enabled()):
            return value
        return substitute(x * rewrite.slope(arguments, wide(x.detach())).to(x.dtype), value)

    def is_live(self, weights: Weights) -> bool:
        return self.live and weights.norm is not None and weights.norm.training

    def run_weighted(self, site: Site, call: Call, x: Tensor, forms: Forms) -> Tensor:
        assert site.weights is not None
        weight, bias = self.rounded_weights(site, call, x)
        y = self.invoke(call, [x, weight, None], forms)
        if bias is not None:  # added apart, in float32, so that the sum does not depend on the convolution's algorithm
            y = (y + (bias if site.kind == "linear" else bias.reshape(-1, *[1] * (weight.dim() - 2)))).to(y.dtype)
        return y if self.is_live(site.weights) else self.until_normalized(site, y)

    def folded_weights(self, site: Site, call: Call, x: Tensor) -> tuple[Tensor, Tensor | None]:
        """The weight and bias before rounding. A live BatchNorm is left out."""
        spec, arguments = site.weights, call.arguments()
        assert spec is not None
        gain = None if spec.gain is None else channel_factors(spec.gain, x)
        norm = None if self.is_live(spec) else spec.norm
        return effective_weights(arguments["weight"], arguments["bias"], spec.channels, norm, gain)

    def rounded_weights(self, site: Site, call: Call, x: Tensor) -> tuple[Tensor, Tensor | None]:
        """The weight, in its own type, and the bias, with gradients that lead to the parameters."""
        spec, weight = site.weights, call.arguments()["weight"]
        assert spec is not None
        folded, folded_bias = self.folded_weights(site, call, x)
        if self.is_live(spec):
            return substitute(folded, self._live_levels(site, spec, folded.detach())).to(weight.dtype), folded_bias
        levels = self.levels_for(site, folded, folded_bias)
        if folded_bias is not None and levels.bias is not None:
            folded_bias = substitute(folded_bias, levels.bias)
        return substitute(folded, levels.weight).to(weight.dtype), folded_bias

    def levels_for(self, site: Site, folded: Tensor, folded_bias: Tensor | None) -> Levels:
        spec, quantizer = site.weights, site.inputs[0][1]
        assert spec is not None
        unit = None if folded_bias is None else quantizer.format.unit(self.windows.of(quantizer))
        return levels_of(spec.format, spec.channels, folded, folded_bias, unit)

    def _live_levels(self, site: Site, spec: Weights, weight: Tensor) -> Tensor:
        """Round as the chip will, with the running statistics; then unfold, for BatchNorm to see the usual scale."""
        assert spec.norm is not None
        scale = spec.channels.per_output(norm_vectors(spec.norm, None)[0].detach(), weight)
        if self.context.replays:
            scale = self.windows.live_scales.get(site, scale)
        elif self.outer is not None:
            self.windows.live_scales[site] = scale
        levels = self.levels_for(site, weight * scale, None).weight
        # A channel that rounds to nothing keeps its float weights, or its small gamma would never get a gradient.
        return torch.where(spec.channels.any_per_output(levels), levels / scale, weight)
