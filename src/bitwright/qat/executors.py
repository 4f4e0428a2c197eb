"""What a site does. `Reference` is the specification of a prepared model: op by op, under plain autograd."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..capture.ops import Call
from ..formats import substitute
from ..formats.straight_through import own_window
from ..kernels.folding import round_bias
from ..kernels.rounding import observe
from ..torch_internals import version
from .fold import effective_weights, norm_vectors, wide
from .notes import Notes
from .plan import Quantizer, Site, Weights
from .windows import Windows


class Executor:
    """Runs every call as it is. This is float mode."""

    folds = False  # whether a frozen BatchNorm happens in the weights before it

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

    def finish(self) -> None:
        """The forward is over."""


class Calibrator(Executor):
    """Measures each tensor of the float model, as the mapper does."""

    def __init__(self, seen: Tensor) -> None:
        self.seen = seen

    def rounded(self, x: Tensor, quantizer: Quantizer) -> Tensor:
        observe(self.seen, quantizer.row, x)
        return x

    def run(self, site: Site, call: Call) -> Any:
        operands = inputs_of(site, call)
        for position, quantizer in site.inputs:
            self.rounded(operands[position], quantizer)
        if site.rule.rewrite is not None:
            site.rule.rewrite.run(lambda step, x: inner(site, step, x, self.rounded), call.arguments(), operands[0])
        return call.run()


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


class Reference(Executor):
    folds = True

    def __init__(self, windows: Windows, live: bool, outer: "Reference | None" = None) -> None:
        """`live` lets a BatchNorm in train mode use the batch's statistics. `outer` marks a checkpointed segment."""
        self.windows, self.live, self.outer = windows, live, outer
        # For a tensor: its quantizer, its version, and its rounded copy, or None if it is rounded itself.
        self.done: Notes[tuple[Quantizer, int, Tensor | None]] = Notes()

    def isolated(self) -> "Reference":
        return Reference(self.windows, self.live, outer=self)

    def replaying(self) -> "Reference":
        return Reference(self.windows.replaying(), self.live).isolated()

    def finish(self) -> None:
        self.done.clear()

    def rounded(self, x: Tensor, quantizer: Quantizer) -> Tensor:
        note = (self.outer or self).done.get(x)
        if note is not None and note[0] is quantizer and note[1] == version(x):
            if note[2] is None:
                return x
            if self.outer is None:
                return note[2]
        result = self.round_anew(x, quantizer)
        if quantizer.readers > 1 and self.outer is None:
            self.done.set(x, (quantizer, version(x), result))
        return result

    def round_anew(self, x: Tensor, quantizer: Quantizer) -> Tensor:
        return substitute(x, self.windows.round(x, quantizer))

    def run(self, site: Site, call: Call) -> Any:
        if site.folded_into is not None:
            return call.run() if call.arguments()["training"] else call.operands()[0]
        if not site.inputs:
            return call.run()
        operands = inputs_of(site, call)
        for position, quantizer in site.inputs:
            operands[position] = self.rounded(operands[position], quantizer)
        if site.weights is not None:
            return self.run_weighted(site, call, operands[0])
        result = self.invoke(call, operands) if site.rule.rewrite is None else self._rewritten(site, call, operands)
        return call.operands()[0].copy_(result) if call.in_place else result

    def invoke(self, call: Call, operands: Sequence[Any]) -> Any:
        return call.run_on(operands)

    def _rewritten(self, site: Site, call: Call, operands: list[Any]) -> Tensor:
        """The values of the chip's layers, with the gradient of the op that they stand for."""
        rewrite, arguments, x = site.rule.rewrite, call.arguments(), operands[0]
        assert rewrite is not None
        value = rewrite.run(lambda step, y: inner(site, step, y, self.windows.round), arguments, wide(x.detach())).to(x.dtype)
        if rewrite.slope is None:
            result = self.invoke(call, operands)
            return substitute(result, value.reshape(result.shape).to(result.dtype))
        if not (x.requires_grad and torch.is_grad_enabled()):
            return value
        return substitute(x * rewrite.slope(arguments, wide(x.detach())).to(x.dtype), value)

    def is_live(self, weights: Weights) -> bool:
        return self.live and weights.norm is not None and weights.norm.training

    def run_weighted(self, site: Site, call: Call, x: Tensor) -> Tensor:
        weight, bias = self.rounded_weights(site, call, x)
        y = self.invoke(call, [x, weight, None])
        # The bias is added apart, in float32, so that the sum does not depend on the convolution's algorithm.
        return y if bias is None else (y + along_channels(bias, site, weight)).to(y.dtype)

    def rounded_weights(self, site: Site, call: Call, x: Tensor) -> tuple[Tensor, Tensor | None]:
        """The weight, in its own type, and the bias, with gradients that lead to the parameters."""
        spec, arguments = site.weights, call.arguments()
        assert spec is not None
        weight, bias = arguments["weight"], arguments["bias"]
        gain = None if spec.gain is None else channel_factors(spec.gain, x)
        folded, folded_bias = effective_weights(weight, bias, spec.channels, spec.norm, gain)
        z = own_window(folded, spec.format)
        levels = spec.format.round(folded, z)
        if self.is_live(spec):
            # Round as the chip will, with the running statistics; then unfold, for BatchNorm to see the usual scale.
            assert spec.norm is not None
            plain, _ = effective_weights(weight, None, spec.channels, None, gain)
            scale = spec.channels.per_output(norm_vectors(spec.norm, None)[0].detach(), weight)
            levels = torch.where(scale == 0, plain.detach(), levels / scale)
            return substitute(plain, levels).to(weight.dtype), None if bias is None else wide(bias)
        if folded_bias is not None:
            quantizer = site.inputs[0][1]
            step = spec.format.unit(z) * quantizer.format.unit(self.windows.of(quantizer))
            folded_bias = substitute(folded_bias, round_bias(folded_bias.detach(), step))
        return substitute(folded, levels).to(weight.dtype), folded_bias


def along_channels(bias: Tensor, site: Site, weight: Tensor) -> Tensor:
    return bias if site.kind == "linear" else bias.reshape(-1, *[1] * (weight.dim() - 2))
